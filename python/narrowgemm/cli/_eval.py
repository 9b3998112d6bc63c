"""`narrowgemm eval`."""

import enum
import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import narrowgemm as ng
from narrowgemm.bench._environment import pick_device
from narrowgemm.bench._tables import MISSING, Table
from narrowgemm.calibration._tokens import longest_context, open_text, read_tokens, start_of
from narrowgemm.checkpoints._files import Checkpoint
from narrowgemm.cli._output import DeviceOption, FormatName, ModelArgument, show
from narrowgemm.cli._plain import plain, say
from narrowgemm.integrations.transformers._divergence import Divergence
from narrowgemm.integrations.transformers._text import perplexity

_USUAL = (FormatName.FP8_BLOCK, FormatName.FP8_CHANNEL, FormatName.NVFP4)


class DtypeName(enum.Enum):
    """The types of the activations, as choices."""

    BF16 = "bfloat16"
    FP32 = "float32"


def evaluate(
    model: ModelArgument,
    text: Annotated[Path, typer.Argument(help="A text file.")],
    format: Annotated[
        list[FormatName] | None,
        typer.Option(help="What to quantise a wide MODEL to. By default both FP8s and nvfp4."),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(help="A quantised MODEL's original. By default it is looked for.")
    ] = None,
    context: Annotated[int, typer.Option(min=1, help="Tokens in each window.")] = 1024,
    tokens: Annotated[int | None, typer.Option(min=2, help="Use only the first so many.")] = None,
    dtype: Annotated[
        DtypeName, typer.Option(help="Of the activations. float32 is faster on most CPUs.")
    ] = DtypeName.BF16,
    device: DeviceOption = None,
) -> None:
    """Report a quantised model's perplexity on a text, and its KL divergence from the original."""
    from narrowgemm.cli import _baseline
    from narrowgemm.integrations.transformers._config import load_tokenizer
    from narrowgemm.integrations.transformers._load import load_model

    with open_text(text) as file:
        place, checkpoint = pick_device(device), Checkpoint(model)
        tokenizer = load_tokenizer(checkpoint)
        ids = read_tokens(tokenizer, file, tokens)
    if len(ids) < 2:
        raise ValueError(f"{text} gives {len(ids)} tokens; it should give 2 or more")

    def measure(
        source: Checkpoint, format: FormatName | None, divergence: Divergence | None
    ) -> tuple[int, float, float | None]:
        network: Any = load_model(source, place, getattr(torch, dtype.value))
        if not network.can_generate() or network.config.is_encoder_decoder:
            raise ValueError(f"{source.folder} holds no causal language model")
        if ids.max() >= network.get_input_embeddings().num_embeddings:
            raise ValueError(f"the tokenizer of {model} has tokens that {source.folder} lacks")
        if format:
            ng.quantize_(network, format.value)
        size = sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers()))
        observe = divergence.add if divergence else None
        value = perplexity(
            network, ids, start_of(tokenizer, ids), longest_context(network, context), observe
        )
        return size, value, divergence.finish() if divergence else None

    note, wide = None, f"unquantised ({dtype.name})"
    runs: dict[str, tuple[Checkpoint, FormatName | None]]
    if not _baseline.is_quantized(checkpoint):
        if baseline is not None:
            raise ValueError(f"{model} is not quantised, so it is its own --baseline")
        runs = {wide: (checkpoint, None)}
        runs |= {name.value: (checkpoint, name) for name in format or _USUAL}
    elif format:
        raise ValueError(f"{model} is already quantised, so --format does not apply")
    else:
        original, note = _baseline.choose(checkpoint, baseline, tokenizer, ids)
        runs = {wide: (original, None)} if original else {}
        runs["quantised"] = (checkpoint, None)
    with tempfile.TemporaryFile() as logits:
        divergence = Divergence(logits, len(ids) - 1) if wide in runs else None
        results = {name: measure(*run, divergence) for name, run in runs.items()}
    first = next(iter(results.values()))[1]
    rows = [
        [
            name,
            f"{size / 1e6:,.1f}",
            f"{value:.3f}",
            f"{value / first - 1:+.2%}" if index else MISSING,
            MISSING if kl is None else f"{kl:.5f}",
        ]
        for index, (name, (size, value, kl)) in enumerate(results.items())
    ]
    title = plain(f"{model} on {len(ids):,} tokens of {text}")
    show(Table(title, ("weights", "MB", "perplexity", "change", "KL"), rows))
    if divergence and divergence.tokens < len(ids) - 1:
        say(f"\nKL is the mean over a sample of {divergence.tokens:,} tokens.")
    if note:
        say(f"\n{note}")
