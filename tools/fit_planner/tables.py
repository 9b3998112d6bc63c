"""Reads and rewrites the tables of costs in the source. `fitted.hpp` gives their form."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_TABLE = re.compile(r"^struct (\w+) \{\n((?: .*\n|\n)*)\};\nNG_FITTED \1 (\w+)\{\};", re.M)
_MEMBER = re.compile(r"^(  double (\w+) =\s+)([^;]+);", re.M)


@dataclass(frozen=True)
class Table:
    """A struct of constants, and the variable by which a cost model reads it."""

    path: Path
    variable: str
    values: dict[str, float]

    def rewrite(self, values: dict[str, float]) -> None:
        """Put these values in the source."""
        text = self.path.read_text()
        (table,) = (each for each in _TABLE.finditer(text) if each[3] == self.variable)
        members = _MEMBER.sub(lambda member: f"{member[1]}{literal(values[member[2]])};", table[2])
        self.path.write_text(text[: table.start(2)] + members + text[table.end(2) :])


def literal(value: float) -> str:
    """Return a constant as it is kept, which is to three digits."""
    return f"{float(f'{value:.3g}'):g}".replace("e-0", "e-")


def find(folder: Path = ROOT / "src") -> list[Table]:
    """Return every table under a folder."""
    return [
        Table(
            path, table[3], {member[2]: float(member[3]) for member in _MEMBER.finditer(table[2])}
        )
        for path in sorted(folder.rglob("*.hpp"))
        for table in _TABLE.finditer(path.read_text())
    ]
