"""Keeps the server benchmark's figures as `Results`, and on disk as they come."""

import statistics
import threading
import time
from pathlib import Path
from typing import Any

from narrowgemm.bench._results import Case, Results, Timing

SUITE = "server"

# The measures. Each model has a case for each, and for each size of the timed ones.
ENGINE = "engine"
FIRST_ANSWER = "first answer"
DECODE = "decode"
PREFILL = "prefill"
LOGPROBS = "log-probabilities"

Measure = tuple[str, int | None]


class Record:
    """Takes figures from any thread."""

    def __init__(self, environment: dict[str, Any], path: Path) -> None:
        self.results = Results(environment)
        self._path = path
        self._lock = threading.RLock()
        self._began = time.monotonic()
        self.save()

    def case(self, model: str, measure: Measure) -> Case:
        """Return the case, which is made at its first mention."""
        name, size = measure
        problem = {"model": model, "measure": name, **({"size": size} if size else {})}
        with self._lock:
            if not any(case.problem == problem for case in self.results.cases):
                self.results.cases.append(Case(SUITE, problem))
            return next(case for case in self.results.cases if case.problem == problem)

    def _details(self, model: str, measure: Measure, contender: str) -> dict[str, Any]:
        case = self.case(model, measure)
        case.details = case.details or {}
        own: dict[str, Any] = case.details.setdefault(contender, {})
        return own

    def note(self, model: str, measure: Measure, contender: str, **details: Any) -> None:
        """Add to a contender's details."""
        with self._lock:
            self._details(model, measure, contender).update(details)
            self.save()

    def time(self, model: str, measure: Measure, contender: str, us: float) -> None:
        """Add a round's time. The contender's figure is the median so far."""
        with self._lock:
            rounds = self._details(model, measure, contender).setdefault("rounds", [])
            rounds.append(round(us, 1))
            timing = self.case(model, measure).times.setdefault(contender, Timing())
            timing.us = round(statistics.median(rounds), 1)
            self.save()

    def fail(self, model: str, measure: Measure, contender: str, error: str) -> None:
        """Note a failure, unless this case has one already."""
        with self._lock:
            timing = self.case(model, measure).times.setdefault(contender, Timing())
            timing.error = timing.error or error
            self.save()

    def add_versions(self, versions: dict[str, str]) -> None:
        """Name an engine's releases, where an earlier engine has not."""
        with self._lock:
            for name, version in versions.items():
                self.results.environment["versions"].setdefault(name, version)

    def save(self) -> None:
        """Write what there is."""
        with self._lock:
            self.results.environment["seconds"] = round(time.monotonic() - self._began, 1)
            self.results.save(self._path)
