"""`narrowgemm quantize`."""

import contextlib
import enum
import signal
from pathlib import Path
from typing import Annotated

import typer

from narrowgemm.bench._environment import pick_device
from narrowgemm.bench._tables import Table
from narrowgemm.calibration._samples import DEFAULT_TOKENS, FEWEST_TOKENS
from narrowgemm.calibration._tokens import open_text
from narrowgemm.cli._output import FormatName, ModelArgument, show
from narrowgemm.cli._plain import say
from narrowgemm.nn._wide import some

_LISTED_LAYERS = 5


class ReaderName(enum.Enum):
    """The programs that read our checkpoints, as choices."""

    NARROWGEMM = "narrowgemm"
    TRANSFORMERS = "transformers"
    VLLM = "vllm"
    SGLANG = "sglang"


def quantize(
    model: ModelArgument,
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    format: Annotated[
        FormatName | None,
        typer.Option(
            help="By default an FP8 that all readers take. 4 bits are for the weights alone."
        ),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(help="Keep these modules wide, as in down_proj or 'layers.0.*'. Repeatable."),
    ] = None,
    readers: Annotated[
        list[ReaderName] | None,
        typer.Option("--for", help="Who must read OUT correctly. By default all. Repeatable."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint that OUT holds.")
    ] = False,
    calibrate: Annotated[
        Path | None,
        typer.Option(metavar="TEXT", help="Round the weights by the model's run on a text file."),
    ] = None,
    calibration_tokens: Annotated[
        int | None,
        typer.Option(
            min=FEWEST_TOKENS, help=f"Use the text's first so many. By default {DEFAULT_TOKENS}."
        ),
    ] = None,
    static_activations: Annotated[
        bool,
        typer.Option(
            "--static-activations",
            help="Calibrate a scale for each layer's input, in fp8-channel or nvfp4 (W4A4).",
        ),
    ] = False,
    device: Annotated[
        str | None,
        typer.Option(help="Where to calibrate: cpu, cuda or cuda:N. By default a GPU, if any."),
    ] = None,
) -> None:
    """Write a quantised copy of a model, in a format that other programs read too."""
    from narrowgemm.integrations.transformers._quantize import Quantizer

    if calibrate is None and (static_activations or calibration_tokens or device):
        raise typer.BadParameter(
            "--static-activations, --calibration-tokens and --device need --calibrate"
        )
    names = [reader.value for reader in readers or ReaderName]
    with open_text(calibrate) if calibrate else contextlib.nullcontext() as text:
        quantizer = Quantizer(
            model, out, format.value if format else None, skip or (), names, overwrite
        )
        if text:
            tokens = calibration_tokens or DEFAULT_TOKENS
            quantizer.calibrate(
                text, str(calibrate), tokens, static_activations, pick_device(device)
            )
    # Being ended by `timeout` or a scheduler should remove the draft, as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = quantizer.run()
    finally:
        signal.signal(signal.SIGTERM, before)

    saved = report.bytes_read - report.bytes_written
    say(
        f"Wrote {out} with {len(report.errors)} weights in {report.format}: "
        f"{report.bytes_written / 1e6:,.1f} MB for {report.bytes_read / 1e6:,.1f} MB, "
        f"which saves {saved / 1e6:,.1f} MB ({saved / report.bytes_read:.0%})."
    )
    if report.tokens:
        say(f"Calibrated on {report.tokens:,} tokens, for the least error in each layer's output.")
    worst = sorted(report.errors.items(), key=lambda item: -item[1])[:_LISTED_LAYERS]
    rows = [[name, f"{error:.2%}"] for name, error in worst]
    show(Table("The largest errors, as shares of a weight's norm", ("layer", "error"), rows))
    if report.wide:
        rows = [[some(layers), reason] for reason, layers in report.wide.items()]
        show(Table("Left wide", ("layers", "why"), rows))
    for warning in report.warnings:
        say(f"narrowgemm: warning: {warning}", err=True)
