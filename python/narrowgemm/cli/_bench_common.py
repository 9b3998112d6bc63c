"""What `narrowgemm bench` and `narrowgemm bench server` share."""

import contextlib
import re
import signal
from collections.abc import Iterator
from pathlib import Path

from narrowgemm.bench import Results, _report
from narrowgemm.cli._output import show
from narrowgemm.cli._plain import say

COUNT = "[1-9][0-9]*"


def check_outputs(paths: dict[str, Path | None]) -> None:
    """Refuse before the run a file that could not be written after it."""
    for option, path in paths.items():
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{option} is {path}; it should be a file in a folder that exists")


def split(option: str, text: str, pattern: str, example: str) -> list[str]:
    """Return the items of a list of sizes."""
    items = text.replace(",", " ").split()
    if not all(re.fullmatch(pattern, item) for item in items):
        raise ValueError(f"{option} is {text!r}; it should be positive sizes, such as {example}")
    return items


@contextlib.contextmanager
def interrupted_by_sigterm() -> Iterator[None]:
    """Being ended by `timeout` or a scheduler should keep the results, as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def show_results(results: Results, markdown: Path | None, *, written: Path | None) -> None:
    """Print the tables. A run that has just been `written` fails if it stopped early."""
    say(_report.headline(results))
    for table in _report.tables(results):
        show(table)
    if markdown:
        markdown.write_text(_report.markdown(results), encoding="utf-8")
    if written:
        say(f"\nWrote {written} after {results.environment['seconds']} s.")
        if results.stopped:
            raise RuntimeError(f"the run stopped early: {results.stopped}")
