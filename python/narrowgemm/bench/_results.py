"""What a benchmark records, and its JSON form."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Timing:
    """One contender's time per call on one problem."""

    us: float | None = None
    label: str | None = None
    """Our kernel and its configuration, or the setting that was best for a peer."""
    estimated_us: float | None = None
    """What the planner expected."""
    error: str | None = None
    """Why there is no time, or why the result was wrong. A wrong result's time is never ranked."""
    relative_error: float | None = None
    """The norm of the error over that of the exact result, where that is what was measured."""

    @property
    def valid_us(self) -> float | None:
        """The time, if the result was right."""
        return None if self.error else self.us


@dataclass
class Case:
    """One problem, and the contenders' times on it."""

    suite: str
    problem: dict[str, Any]
    """Its sizes, such as "m", "n" and "k", and whatever else tells it from the suite's others."""
    times: dict[str, Timing] = field(default_factory=dict)
    variants: list[Timing] = field(default_factory=list)
    """A quick time for each of our configurations that was tried."""
    details: dict[str, Any] | None = None
    """What else each contender gave, such as its profile."""

    def us(self, name: str) -> float | None:
        """Return a contender's time, if it ran and was right."""
        return self.times[name].valid_us if name in self.times else None


@dataclass
class Results:
    """A run: the card, versions and method, then every case."""

    environment: dict[str, Any]
    cases: list[Case] = field(default_factory=list)
    stopped: str | None = "unfinished"
    """Why the run ended early; None if it did not."""

    def save(self, path: Path) -> None:
        """Write JSON with a case to a line. Being killed meanwhile leaves the old file whole."""
        cases = ",\n".join(json.dumps(case, default=_given_fields) for case in self.cases)
        draft = path.with_name(path.name + ".part")
        draft.write_text(
            f'{{"environment": {json.dumps(self.environment, indent=1)},\n'
            f'"stopped": {json.dumps(self.stopped)},\n"cases": [\n{cases}\n]}}\n'
        )
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        """Read what `save` wrote."""
        try:
            data = json.loads(path.read_text())
            cases = [
                Case(
                    case["suite"],
                    case["problem"],
                    {name: Timing(**timing) for name, timing in case.get("times", {}).items()},
                    [Timing(**timing) for timing in case.get("variants", [])],
                    case.get("details"),
                )
                for case in data["cases"]
            ]
            return cls(dict(data["environment"]), cases, data["stopped"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a benchmark's JSON ({error!r})") from error


def _given_fields(record: object) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if value not in (None, [])}
