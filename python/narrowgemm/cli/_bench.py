"""`narrowgemm bench`."""

import importlib.util
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from narrowgemm.bench import Case, Options, Results, run
from narrowgemm.bench._run import SUITES
from narrowgemm.bench._tables import describe
from narrowgemm.cli import _bench_common as common
from narrowgemm.cli._bench_common import COUNT, split
from narrowgemm.cli._bench_server import bench_server
from narrowgemm.cli._output import DeviceOption, with_home

_SERVER = "server"


class BenchCommand(typer.core.TyperCommand):
    """Hands `bench server`, which has arguments and options of its own, to its command."""

    def make_context(
        self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any
    ) -> Any:
        """Parse the arguments, as those of the command that they are for."""
        if args[:1] != [_SERVER]:
            return super().make_context(info_name, args, parent, **extra)
        app = typer.Typer(add_completion=False)
        app.command()(with_home(bench_server))
        command = typer.main.get_command(app)
        return command.make_context(f"{info_name} {_SERVER}", args[1:], parent, **extra)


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
    brief: Annotated[
        bool, typer.Option("--brief", help="Race only our defaults, against peers in FP8.")
    ] = False,
    device: DeviceOption = None,
    json: Annotated[Path, typer.Option(help="Where to write the results.")] = Path("bench.json"),
    load: Annotated[Path | None, typer.Option(help="Show this JSON, and run nothing.")] = None,
    markdown: Annotated[Path | None, typer.Option(help="Also write the tables here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Plot time against M to a PNG or SVG.")] = None,
) -> None:
    """Race our kernels against each peer that can be imported.

    `bench server` races whole engines, and has its own --help.
    """
    if _SERVER in (suites or ()):
        raise ValueError("server has options of its own, and comes first: narrowgemm bench server")
    common.check_outputs({"--json": json, "--markdown": markdown, "--plot": plot})
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; install narrowgemm[plots]")
    if load:
        results = Results.load(load)
    else:
        options = Options(
            device=device,
            tokens=[int(m) for m in split("--tokens", tokens, COUNT, "1,16,4096")],
            shapes=[
                (int(shape.partition("x")[0]), int(shape.partition("x")[2]))
                for shape in split("--shapes", shapes, f"{COUNT}x{COUNT}", "576x7168,7168x2048")
            ],
            variants=variants,
            limit=limit,
            rounds=rounds,
            brief=brief,
        )
        results = _run_with_progress(suites or ["dense"], options, json)

    common.show_results(results, markdown, written=None if load else json)
    if plot:
        from narrowgemm.bench._plot import plot as draw  # Matplotlib is optional.

        draw(results, plot)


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

    with common.interrupted_by_sigterm(), progress:
        return run(suites, options, path=path, on_case=advance)
