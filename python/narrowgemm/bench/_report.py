"""A run's results as tables and as Markdown."""

from collections import defaultdict

from narrowgemm.bench._results import Results
from narrowgemm.bench._run import SUITES
from narrowgemm.bench._tables import Table, describe
from narrowgemm.bench.server import _tables as _server

_LISTED_FAILURES = 30


def headline(results: Results) -> str:
    """Return the device, the date and the versions."""
    environment = results.environment
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    return f"{environment['device']['name']}, {environment['date']}: {versions}"


def _failures(results: Results) -> Table:
    """List each contender that failed once, with its first error."""
    failed = defaultdict(list)
    for case in results.cases:
        for name, timing in (*case.times.items(), *((v.label, v) for v in case.variants)):
            if timing.error:
                failed[str(name)].append((describe(case), timing.error))
    rows = [[name, str(len(errors)), *errors[0]] for name, errors in failed.items()]
    title = f"Contenders that failed or were wrong: {len(rows)}"
    return Table(title, ["contender", "problems", "first", "error"], rows[:_LISTED_FAILURES])


def tables(results: Results) -> list[Table]:
    """Return every table that has rows."""
    found = [table for suite in SUITES.values() for table in suite.tables(results.cases)]
    return [
        table
        for table in (*found, *_server.tables(results.cases), _failures(results))
        if table.rows
    ]


def markdown(results: Results) -> str:
    """Return the tables under headings, ready to paste into a page."""
    lines = [headline(results)]
    for table in tables(results):
        lines += ["", f"### {table.title}", ""]
        for row in (table.header, ["---"] * len(table.header), *table.rows):
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |")
    return "\n".join(lines) + "\n"
