"""`narrowgemm quantize`."""

import enum
import signal
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from narrowgemm.bench._tables import Table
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
) -> None:
    """Write a quantised copy of a model, in a format that other programs read too."""
    from narrowgemm.integrations.transformers._quantize import Quantizer

    names = [reader.value for reader in readers or ReaderName]
    quantizer = Quantizer(
        model, out, format.value if format else None, skip or (), names, overwrite
    )
    stderr = Console(stderr=True)
    # Being ended by `timeout` or a scheduler should remove the draft, as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
            task = progress.add_task("Quantising", total=quantizer.steps)
            report = quantizer.run(lambda: progress.advance(task))
    finally:
        signal.signal(signal.SIGTERM, before)

    saved = report.bytes_read - report.bytes_written
    say(
        f"Wrote {out} with {len(report.errors)} weights in {report.format}: "
        f"{report.bytes_written / 1e6:,.1f} MB for {report.bytes_read / 1e6:,.1f} MB, "
        f"which saves {saved / 1e6:,.1f} MB ({saved / report.bytes_read:.0%})."
    )
    worst = sorted(report.errors.items(), key=lambda item: -item[1])[:_LISTED_LAYERS]
    rows = [[name, f"{error:.2%}"] for name, error in worst]
    show(Table("The largest errors, as shares of a weight's norm", ("layer", "error"), rows))
    if report.wide:
        rows = [[some(layers), reason] for reason, layers in report.wide.items()]
        show(Table("Left wide", ("layers", "why"), rows))
    for warning in report.warnings:
        say(f"narrowgemm: warning: {warning}", err=True)
