"""`narrowgemm bench`."""

import importlib.util
import re
import signal
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from narrowgemm.bench import Case, Options, Results, _report, run
from narrowgemm.bench._run import SUITES
from narrowgemm.bench._tables import describe
from narrowgemm.cli._output import DeviceOption, show
from narrowgemm.cli._plain import say

_COUNT = "[1-9][0-9]*"


def bench(
    suites: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(SUITES)}. By default dense.")
    ] = None,
    tokens: Annotated[str, typer.Option(help="Values of M, such as 1,16,4096.")] = "",
    shapes: Annotated[str, typer.Option(help="Weights' NxK, such as 576x7168,7168x2048.")] = "",
    variants: Annotated[
        bool, typer.Option("--variants", help="Time our configurations, and not the peers.")
    ] = False,
    limit: Annotated[
        int | None,
        typer.Option(min=0, help="Time this many, and each kernel's best; 0 is all of them."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Replays behind each median.")] = 5,
    device: DeviceOption = None,
    json: Annotated[Path, typer.Option(help="Where to write the results.")] = Path("bench.json"),
    load: Annotated[Path | None, typer.Option(help="Show this JSON, and run nothing.")] = None,
    markdown: Annotated[Path | None, typer.Option(help="Also write the tables here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Plot time against M to a PNG or SVG.")] = None,
) -> None:
    """Race our kernels against each peer that can be imported."""
    for option, path in (("--json", json), ("--markdown", markdown), ("--plot", plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{option} is {path}; it should be a file in a folder that exists")
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; install narrowgemm[plots]")
    if load:
        results = Results.load(load)
    else:
        options = Options(
            device=device,
            tokens=[int(m) for m in _split("--tokens", tokens, _COUNT, "1,16,4096")],
            shapes=[
                (int(shape.partition("x")[0]), int(shape.partition("x")[2]))
                for shape in _split("--shapes", shapes, f"{_COUNT}x{_COUNT}", "576x7168,7168x2048")
            ],
            variants=variants,
            limit=limit,
            rounds=rounds,
        )
        results = _run_with_progress(suites or ["dense"], options, json)

    say(_report.headline(results))
    for table in _report.tables(results):
        show(table)
    if markdown:
        markdown.write_text(_report.markdown(results), encoding="utf-8")
    if not load:
        say(f"\nWrote {json} after {results.environment['seconds']} s.")
        if results.stopped:
            raise RuntimeError(f"the run stopped early: {results.stopped}")
    if plot:
        from narrowgemm.bench._plot import plot as draw  # Matplotlib is optional.

        draw(results, plot)


def _split(option: str, text: str, pattern: str, example: str) -> list[str]:
    items = text.replace(",", " ").split()
    if not all(re.fullmatch(pattern, item) for item in items):
        raise ValueError(f"{option} is {text!r}; it should be positive sizes, such as {example}")
    return items


def _run_with_progress(suites: list[str], options: Options, path: Path) -> Results:
    # It redraws between cases only: a thread of its own would disturb the host's times.
    stderr = Console(stderr=True)
    progress = Progress(
        SpinnerColumn(),
        "{task.completed} done: {task.description}",
        TimeElapsedColumn(),
        console=stderr,
        auto_refresh=False,
        transient=True,
        disable=not stderr.is_terminal,
    )
    task = progress.add_task("starting", total=None)

    def advance(case: Case) -> None:
        progress.update(task, advance=1, description=f"{case.suite} {describe(case)}", refresh=True)

    # Being ended by `timeout` or a scheduler should keep the results, as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress:
            return run(suites, options, path=path, on_case=advance)
    finally:
        signal.signal(signal.SIGTERM, before)
