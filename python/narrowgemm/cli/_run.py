"""`narrowgemm run`."""

import enum
import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from narrowgemm.integrations import _child, _environment

# The options after the command's name are its own, with or without `--`.
CONTEXT = {"allow_interspersed_args": False}


class LogLevel(str, enum.Enum):
    """How much the program's processes say."""

    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"


def run(
    command: Annotated[list[str], typer.Argument(help="A program and its arguments, after --.")],
    force: Annotated[
        bool, typer.Option("--force", help="Also take devices and formats without fast kernels.")
    ] = False,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Make a row's bits independent of its batch.")
    ] = False,
    log_level: Annotated[
        LogLevel | None, typer.Option(help="debug shows each new shape's kernel. By default info.")
    ] = None,
) -> int:
    """Run an unchanged program, such as a vLLM or SGLang server, on narrowgemm's kernels."""
    environment = dict(os.environ)
    paths = (str(_environment.STARTUP), environment.get("PYTHONPATH"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    environment[_environment.ENGINES] = "force" if force or _environment.is_forced() else "1"
    if batch_invariant:
        environment["NARROWGEMM_BATCH_INVARIANT"] = "1"
    if log_level is None:
        _environment.log_level()  # A bad value should stop us here, and not be missed in a worker.
        _environment.fuses()
    else:
        environment[_environment.LOG_LEVEL] = log_level.value

    # A server may outlive the cleaning of temporary files, so the record is read where it is open.
    handle, record = tempfile.mkstemp(prefix="narrowgemm-")
    with os.fdopen(handle) as file:
        try:
            status = _child.run(command, {**environment, _environment.RECORD: record})
        finally:
            Path(record).unlink(missing_ok=True)
        served = sorted(set(file.read().splitlines()))
    if served:
        typer.echo(f"narrowgemm: this run used {', '.join(served)}", err=True)
    else:
        typer.echo(
            "narrowgemm: this run made no call of ours through an engine or deep_gemm", err=True
        )
    return status
