"""Fits the tables of costs to the races of the training shapes.

What counts is the order of a problem's candidates. So the main terms of the objective are the
time that a choice loses, and each estimate's error apart from what its problem's have in common.
A small term keeps the constants near where they were.
"""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import optimize, sparse

from tools.fit_planner.judge import Ranking
from tools.fit_planner.probe import Floats, Numbers, Probe
from tools.fit_planner.problems import Problem
from tools.fit_planner.tables import literal
from tools.fit_planner.timings import AFTER_ITSELF, IN_ORDER, WITH_PDL, Race

_ORDER_WEIGHTS = {IN_ORDER: 1.0, AFTER_ITSELF: 0.3, WITH_PDL: 2.0}  # The last has few races.
_CONTENTION = 0.15  # A candidate that loses this much counts 1 / e as much as the fastest.
_SOFTNESS = 0.01  # Estimates that differ by this share are nearly a tie.
_SMALL_LOSS = 0.01  # Below it a loss counts by its square, and above it by itself.
_UNTIMED_LOSS = 0.08
_RIVALS = 32  # So many of a problem's first candidates take part even without a time.
_LOSS_WEIGHT = 0.2
_PRIOR_WEIGHT = 3e-5
_REACH = np.log(30)  # Of a constant in one fit.
_STEP = 1e-5
_EVALUATIONS = 40

Free = Sequence[tuple[str, int]]
"""The constants to fit, each as its table's variable and its index there."""


class Planner:
    """Ranks candidates by the probe's estimates."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.numbers = functools.cache(probe.add)

    def ranking(self, problems: Sequence[Problem]) -> Ranking:
        """Return these problems' ranking under the constants as they are now."""
        ranked = {}
        for problem in dict.fromkeys(problems):
            labels, numbers = zip(*self.numbers(problem).items(), strict=True)
            order = self.probe.estimate(np.array(numbers)).argsort(kind="stable")
            ranked[problem] = [labels[i] for i in order]
        return ranked.__getitem__


class _Estimates:
    """The logarithms of some candidates' estimates, as a function of those of the constants."""

    def __init__(self, probe: Probe, free: Free, numbers: Numbers) -> None:
        self._probe, self._numbers = probe, numbers
        # A constant of 0 switches its term off, and stays.
        places = [(probe.constants[name], i) for name, i in free]
        self._places = [(table, i) for table, i in places if table[i]]
        self.start = np.log([table[i] for table, i in self._places])
        before = self(self.start)
        nudged = self.start + np.diag(np.full(len(self.start), 0.5))
        self._readers = [np.flatnonzero(self(logs) != before) for logs in nudged]

    def __call__(self, logs: Floats, only: Numbers | slice = slice(None)) -> Floats:
        for (table, i), value in zip(self._places, np.exp(logs), strict=True):
            table[i] = value
        return np.log(self._probe.estimate(self._numbers[only]))

    def jacobian(self, logs: Floats) -> Floats:
        here, slopes = self(logs), np.zeros((len(self._numbers), len(logs)))
        for column, nudged in enumerate(logs + _STEP * np.eye(len(logs))):
            rows = self._readers[column]
            slopes[rows, column] = (self(nudged, rows) - here[rows]) / _STEP
        return slopes


def _loop(label: str) -> str:
    return label.split("_")[1]


def _us(race: Race, label: str) -> float:
    """Return a candidate's time. One without is taken to be slow, so that no fit drifts to it."""
    return race.us.get(label) or min(race.us.values()) * (1 + _UNTIMED_LOSS)


class _Objective:
    """The residuals and their Jacobian. An entry is one candidate's time in one race."""

    def __init__(self, planner: Planner, races: Sequence[Race], free: Free) -> None:
        ranking = planner.ranking([race.problem for race in races])
        # Timings that are older than a loop say nothing against it.
        known = {(race.order, _loop(label)) for race in races for label in race.us}
        entries = [
            (index, planner.numbers(race.problem)[label], label in race.us, _us(race, label))
            for index, race in enumerate(races)
            for rank, label in enumerate(ranking(race.problem))
            if label in race.us or (rank < _RIVALS and (race.order, _loop(label)) in known)
        ]
        self._race, numbers, timed, us = map(np.array, zip(*entries, strict=True))
        self._log_us = np.log(us)
        distinct, self._candidate = np.unique(numbers, return_inverse=True)
        self.estimates = _Estimates(planner.probe, free, distinct)
        self._starts = np.flatnonzero(np.diff(self._race, prepend=-1))
        self._loss = self._above_least(self._log_us)
        share = self._normalised(timed * np.exp(-self._loss / _CONTENTION))
        self._mean = self._sums(share)
        weight = np.array([_ORDER_WEIGHTS[race.order] for race in races]) / len(races)
        self._error_scale = np.sqrt(weight[self._race] * share)
        self._loss_scale = np.sqrt(weight * _LOSS_WEIGHT)
        self._prior_scale = np.sqrt(_PRIOR_WEIGHT)

    def _above_least(self, values: Floats) -> Floats:
        least: Floats = np.minimum.reduceat(values, self._starts)[self._race]
        return values - least

    def _normalised(self, values: Floats) -> Floats:
        total: Floats = np.add.reduceat(values, self._starts)[self._race]
        return values / total

    def _sums(self, factors: Floats) -> sparse.csr_array:
        """Return the matrix that adds up each race's entries, times their factors."""
        return sparse.csr_array((factors, (self._race, np.arange(len(factors)))))

    def _choice(self, estimates: Floats) -> tuple[Floats, Floats]:
        """Return each entry's chance of being chosen, and each race's expected loss."""
        chance = self._normalised(np.exp(-self._above_least(estimates) / _SOFTNESS))
        return chance, self._sums(chance) @ self._loss

    def residuals(self, logs: Floats) -> Floats:
        estimates = self.estimates(logs)[self._candidate]
        error = estimates - self._log_us
        level, (_, loss) = self._mean @ error, self._choice(estimates)
        return np.concatenate(
            [
                self._error_scale * (error - level[self._race]),
                self._loss_scale * loss / np.sqrt(loss + _SMALL_LOSS),
                self._prior_scale * (logs - self.estimates.start),
            ]
        )

    def jacobian(self, logs: Floats) -> Floats:
        chance, loss = self._choice(self.estimates(logs)[self._candidate])
        slopes = self.estimates.jacobian(logs)[self._candidate]
        level = self._mean @ slopes
        of_loss = self._sums(chance * (loss[self._race] - self._loss) / _SOFTNESS) @ slopes
        outer = (loss / 2 + _SMALL_LOSS) / (loss + _SMALL_LOSS) ** 1.5
        return np.vstack(
            [
                self._error_scale[:, None] * (slopes - level[self._race]),
                (self._loss_scale * outer)[:, None] * of_loss,
                self._prior_scale * np.eye(len(logs)),
            ]
        )


def fit(planner: Planner, races: Sequence[Race], free: Free) -> None:
    """Change those constants in the planner's probe to the values that fit best."""
    objective = _Objective(planner, [race for race in races if not race.held_out], free)
    start = objective.estimates.start
    result = optimize.least_squares(
        objective.residuals,
        start,
        objective.jacobian,
        bounds=(start - _REACH, start + _REACH),
        ftol=1e-4,
        max_nfev=_EVALUATIONS,
    )
    objective.estimates(result.x)
    for name, i in free:
        table = planner.probe.constants[name]
        table[i] = float(literal(table[i]))
