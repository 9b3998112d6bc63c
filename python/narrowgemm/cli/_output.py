"""What the commands print with."""

import enum
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import rich.box
import rich.table
import typer
from rich.console import Console

from narrowgemm.bench._tables import Table
from narrowgemm.cli._plain import plain

DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")
]
ModelArgument = Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face Hub.")]

_WIDTH_OF_A_LOG = 200


class FormatName(enum.Enum):
    """The formats of `quantize_`, as choices."""

    FP8_BLOCK = "fp8-block"
    FP8_CHANNEL = "fp8-channel"
    NVFP4 = "nvfp4"
    MXFP4 = "mxfp4"
    MXFP8 = "mxfp8"
    INT4 = "int4"


def with_home(command: Callable[..., Any]) -> Callable[..., Any]:
    """Expand `~` in a command's paths. A shell leaves it in `--json=~/a`, and in quotes."""

    @functools.wraps(command)
    def expanded(**values: Any) -> Any:
        paths = {name: x.expanduser() for name, x in values.items() if isinstance(x, Path)}
        return command(**values | paths)

    return expanded


def console() -> Console:
    """Return a console that takes text literally, and that keeps rows whole in a file or pipe."""
    width = None if sys.stdout.isatty() else _WIDTH_OF_A_LOG
    return Console(width=width, markup=False, emoji=False, highlight=False)


def show(table: Table) -> None:
    """Print a table, with columns of numbers aligned to the right."""
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, *cells in zip(table.header, *table.rows, strict=True):
        is_text = any(cell[:1].isalpha() and cell not in ("failed", "wrong") for cell in cells)
        drawn.add_column(plain(name), justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(plain, row))
    console().print(f"\n{plain(table.title)}", style="bold")
    console().print(drawn)
