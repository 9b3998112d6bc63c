"""`narrowgemm eval`."""

import json
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import narrowgemm as ng
from narrowgemm.bench._environment import pick_device
from narrowgemm.bench._tables import MISSING, Table
from narrowgemm.checkpoints import _stored
from narrowgemm.checkpoints._files import Checkpoint
from narrowgemm.cli._output import DeviceOption, FormatName, ModelArgument, show
from narrowgemm.integrations.transformers._text import longest_context, perplexity


def evaluate(
    model: ModelArgument,
    text: Annotated[Path, typer.Argument(help="A text file.")],
    format: Annotated[
        list[FormatName] | None,
        typer.Option(help="What to quantise a wide MODEL to, in memory. By default each format."),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(help="A quantised MODEL's original. By default the one it names.")
    ] = None,
    context: Annotated[int, typer.Option(min=1, help="Tokens in each window.")] = 1024,
    tokens: Annotated[int | None, typer.Option(min=2, help="Use only the first so many.")] = None,
    device: DeviceOption = None,
) -> None:
    """Report a quantised model's perplexity on a text, beside the unquantised model's."""
    from narrowgemm.integrations.transformers._config import load_tokenizer
    from narrowgemm.integrations.transformers._load import load_model

    words, place, checkpoint = _read_text(text), pick_device(device), Checkpoint(model)
    original = _original(checkpoint, model, baseline, bool(format))
    ids = torch.tensor(load_tokenizer(checkpoint)(words, verbose=False).input_ids[:tokens])
    if len(ids) < 2:
        raise ValueError(f"{text} gives {len(ids)} tokens; it should give 2 or more")

    def measure(source: Checkpoint, format: FormatName | None = None) -> tuple[float, int]:
        network: Any = load_model(source, place, torch.bfloat16)
        if not network.can_generate() or network.config.is_encoder_decoder:
            raise ValueError(f"{source.folder} holds no causal language model")
        if ids.max() >= network.get_input_embeddings().num_embeddings:
            raise ValueError(f"the tokenizer of {model} has tokens that {source.folder} lacks")
        if format:
            ng.quantize_(network, format.value)
        size = sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers()))
        return perplexity(network, ids, longest_context(network, context)), size

    results = {"unquantised (BF16)": measure(original)} if original else {}
    if original is checkpoint:
        results |= {name.value: measure(checkpoint, name) for name in format or FormatName}
    else:
        results["quantised"] = measure(checkpoint)
    first = next(iter(results.values()))[0]
    rows = [
        [name, f"{size / 1e6:,.1f}", f"{value:.3f}", f"{value / first - 1:+.2%}"]
        for name, (value, size) in results.items()
    ]
    rows[0][-1] = MISSING
    title = f"{model} on {len(ids):,} tokens of {text}"
    show(Table(title, ("weights", "MB", "perplexity", "change"), rows))
    if not original:
        typer.echo("\nThe unquantised model is not at hand; name it with --baseline to compare.")


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    # A byte-order mark or zero bytes reveal UTF-16 and 32, as they do for JSON.
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not Unicode text; save it as UTF-8 ({error})") from None


def _is_quantized(checkpoint: Checkpoint) -> bool:
    layers = _stored.group_by_layer(checkpoint.files).values()
    return any(_stored.is_quantized(checkpoint, roles) for roles in layers)


def _original(
    checkpoint: Checkpoint, name: str, baseline: str | None, has_formats: bool
) -> Checkpoint | None:
    """Return the unquantised model. One that was not asked for is never downloaded."""
    if not _is_quantized(checkpoint):
        if baseline is not None:
            raise ValueError(f"{name} is not quantised, so it is its own --baseline")
        return checkpoint
    if has_formats:
        raise ValueError(f"{name} is already quantised, so --format does not apply")
    if baseline is not None:
        original = Checkpoint(baseline)
        if _is_quantized(original):
            raise ValueError(f"--baseline {baseline} is quantised; it should be the original")
        return original
    named = checkpoint.config.get("_name_or_path")
    try:
        found = Checkpoint(named, download=False) if named and isinstance(named, str) else None
    except ValueError:
        return None
    return None if found is None or _is_quantized(found) else found
