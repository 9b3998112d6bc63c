"""The command line. Run it in the repository's root, as `python -m tools.fit_planner`."""

import argparse
import tempfile
import time
from pathlib import Path

from tools.fit_planner import __doc__ as description
from tools.fit_planner import tables

# Each command imports what it alone needs: SciPy to fit, Triton to measure, and torch only once the
# clock of `--seconds` is running.


def _measure(arguments: argparse.Namespace) -> None:
    """Time candidates on a Hopper GPU, and write every sample to a new file."""
    deadline = time.monotonic() + arguments.seconds
    from tools.fit_planner.measure import measure

    measure(arguments.run, deadline)


def _keep(arguments: argparse.Namespace) -> None:
    """Replace the kept timings by those of a run."""
    from tools.fit_planner.timings import keep

    keep(arguments.run)


def _fit(arguments: argparse.Namespace) -> None:
    """Fit the tables of costs, and rewrite them if they choose no worse on held-out shapes."""
    from tools.fit_planner import fit, judge, probe, timings

    if not timings.KEPT.exists():
        raise SystemExit("There are no timings in a model's order: run `measure` and `keep` first.")
    every_table = tables.find()
    chosen = [table for table in every_table if table.variable in arguments.tables]
    free = [
        (table.variable, index)
        for table in chosen
        for index, name in enumerate(table.values)
        if not arguments.only or any(word in name for word in arguments.only)
    ]
    if not free:
        raise SystemExit(
            f"No constant of those tables has {' or '.join(arguments.only)} in its name."
        )
    races = timings.every_race()
    problems = [race.problem for race in races]
    with tempfile.TemporaryDirectory() as folder:
        planner = fit.Planner(probe.Probe(probe.build(Path(folder)), every_table, timings.CARD))
    old = planner.ranking(problems)
    fit.fit(planner, races, free)
    new = planner.ranking(problems)
    print(judge.report(races, {"old": old, "new": new}))
    if objections := judge.objections(races, old, new):
        raise SystemExit("\n".join(["The source stays as it is:", *objections]))
    for table in chosen:
        values = planner.probe.constants[table.variable].tolist()
        table.rewrite(dict(zip(table.values, values, strict=True)))
        print(f"Rewrote {table.path.relative_to(tables.ROOT)}")
    print("Now run `make format build`.")


def _report(_: argparse.Namespace) -> None:
    """Judge the built library's choices on the kept timings. It needs no GPU."""
    from tools.fit_planner import judge, timings

    print(judge.report(timings.every_race(), {"built": judge.built_library()}))


def main() -> None:
    """Run a command."""
    parser = argparse.ArgumentParser(prog="python -m tools.fit_planner", description=description)
    commands = parser.add_subparsers(required=True)
    measure, keep, fit, _ = parsers = [
        commands.add_parser(run.__name__[1:], help=run.__doc__, description=run.__doc__)
        for run in (_measure, _keep, _fit, _report)
    ]
    for each, run in zip(parsers, (_measure, _keep, _fit, _report), strict=True):
        each.set_defaults(command=run)
    measure.add_argument("run", type=Path, help="the file to make, of JSON lines")
    measure.add_argument("--seconds", type=float, default=90, help="when to stop (default: 90)")
    keep.add_argument("run", type=Path, help="what `measure` wrote")
    names = [table.variable for table in tables.find()]
    fit.add_argument("--tables", nargs="+", choices=names, default=names, help="default: all")
    fit.add_argument(
        "--only", nargs="+", metavar="WORD", help="fit the constants with one of these in the name"
    )
    arguments = parser.parse_args()
    arguments.command(arguments)


if __name__ == "__main__":
    main()
