"""The `narrowgemm` command."""

import sys
from collections.abc import Sequence

import typer

from narrowgemm.cli._bench import bench
from narrowgemm.cli._demo import demo
from narrowgemm.cli._eval import evaluate
from narrowgemm.cli._inspect import explain, info
from narrowgemm.cli._quantize import quantize
from narrowgemm.cli._run import CONTEXT, run
from narrowgemm.cli._selftest import selftest

__all__ = ["main"]

_MODEL_PACKAGES = ("transformers", "huggingface_hub")

_app = typer.Typer(help="Low-precision matrix products for LLM inference.", add_completion=False)
for _command in (demo, info, selftest, explain, bench, quantize):
    _app.command()(_command)
_app.command("eval")(evaluate)
_app.command(context_settings=CONTEXT)(run)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 if it failed, and 2 if it was misspelt."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        status = _app(list(arguments) or ["--help"], prog_name="narrowgemm", standalone_mode=False)
    except Exception as error:
        # Typer's usage errors have no public base class.
        if hasattr(error, "format_message"):
            return _fail(error.format_message(), 2)
        if isinstance(error, ModuleNotFoundError) and error.name in _MODEL_PACKAGES:
            return _fail(f"this needs {error.name}; install narrowgemm[models]", 1)
        if isinstance(error, (ValueError, RuntimeError, OSError, ImportError)):
            return _fail(str(error), 1)
        raise
    return status if isinstance(status, int) else 0


def _fail(message: str, status: int) -> int:
    typer.echo(f"narrowgemm: {' '.join(message.split())}", err=True)
    return status
