"""The `narrowgemm` command."""

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import narrowgemm as ng
from narrowgemm.cli._bench import BenchCommand, bench
from narrowgemm.cli._demo import demo
from narrowgemm.cli._eval import evaluate
from narrowgemm.cli._inspect import explain, info
from narrowgemm.cli._output import with_home
from narrowgemm.cli._plain import say
from narrowgemm.cli._quantize import quantize
from narrowgemm.cli._run import CONTEXT, run
from narrowgemm.cli._selftest import selftest

__all__ = ["main"]

_MODEL_PACKAGES = ("transformers", "huggingface_hub", "filelock", "greenlet", "regex")
_INTERRUPTED = 130

_app = typer.Typer(help="Low-precision matrix products for LLM inference.", add_completion=False)
for _command in (demo, info, selftest, explain):
    _app.command()(with_home(_command))
_app.command(cls=BenchCommand)(with_home(bench))
_app.command()(with_home(quantize))
_app.command("eval")(with_home(evaluate))
_app.command(context_settings=CONTEXT)(run)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"narrowgemm {ng.__version__}")
        raise typer.Exit


@_app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Take the options that come before a command."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 if it failed, and 2 if it was misspelt."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        command = typer.main.get_command(_app)
        with command.make_context("narrowgemm", list(arguments) or ["--help"]) as context:
            status = command.invoke(context)
    except KeyboardInterrupt:
        return _fail("interrupted", _INTERRUPTED)
    except BaseException as error:
        # Typer's usage errors have no public base class, nor has a panic in a Rust library.
        if hasattr(error, "format_message"):
            return _fail(error.format_message(), 2)
        if isinstance(error, typer.Exit):
            return error.exit_code
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        return _fail(_describe(error), 1)
    return status if isinstance(status, int) else 0


def _describe(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in _MODEL_PACKAGES:
        return f"this needs {error.name}; install narrowgemm[models]"
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, (ValueError, RuntimeError, OSError, ImportError)) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _fail(message: str, status: int) -> int:
    with contextlib.suppress(OSError):
        say(f"narrowgemm: {' '.join(message.split())}", err=True)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            # A closed pipe or a full disk would fail again, and noisily, when Python exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return status
