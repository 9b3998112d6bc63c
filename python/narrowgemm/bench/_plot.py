"""The dense suite's times against M: us, the peers and the read floor."""

from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from narrowgemm.bench import _block_peers, _dense, _floor
from narrowgemm.bench._results import Results
from narrowgemm.bench._tables import OURS, PDL, of_suite

_COLUMNS = 4


def plot(results: Results, path: Path) -> None:
    """Draw a panel for each weight shape. The file's suffix picks its format."""
    shapes = defaultdict(list)
    for case in sorted(of_suite(results.cases, _dense.NAME), key=lambda case: case.problem["m"]):
        shapes[case.problem["n"], case.problem["k"]].append(case)
    if not shapes:
        raise ValueError("the plot needs results of the dense suite, and these hold none")

    floors = _floor.times(results.cases)
    panels = len(shapes) + 1  # The last one holds the legend.
    rows, columns = -(-panels // _COLUMNS), min(panels, _COLUMNS)
    figure = Figure(figsize=(3.2 * columns, 2.9 * rows), layout="constrained")
    lines = {}
    for index, ((n, k), cases) in enumerate(shapes.items()):
        axes = figure.add_subplot(rows, columns, index + 1, xscale="log", yscale="log")
        for colour, name in enumerate((OURS, OURS + PDL, *_block_peers.NAMES)):
            if points := [(case.problem["m"], us) for case in cases if (us := case.us(name))]:
                (lines[name],) = axes.plot(
                    *zip(*points, strict=True), "o-", color=f"C{colour}", markersize=3
                )
        if floor := floors.get((n, k)):
            lines[_floor.FLOOR] = axes.axhline(floor, color="grey", linestyle="--")
        axes.set(title=f"N = {n}, K = {k}", xlabel="tokens (M)", ylabel="µs per call")
        axes.xaxis.set_major_locator(LogLocator(base=4))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FormatStrFormatter("%g"))
            axis.set_minor_formatter(NullFormatter())
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.grid(alpha=0.3)

    legend = figure.add_subplot(rows, columns, panels)
    legend.axis("off")
    title = results.environment["device"]["name"]
    legend.legend(lines.values(), lines.keys(), loc="center", title=title, frameon=False)
    figure.savefig(path, dpi=110)
