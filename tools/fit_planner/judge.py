"""How close a planner's choices come to the fastest candidates that were timed."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

import narrowgemm as ng
from tools.fit_planner.operands import Operands
from tools.fit_planner.problems import Problem
from tools.fit_planner.timings import CARD, IN_ORDER, Race

_NOISE = 0.001
_PRICE_OF_ORDER = 0.01  # What a GEMM that follows itself may lose.

Ranking = Callable[[Problem], Sequence[str]]
"""Gives a problem's candidates by their labels, best first."""


@dataclass(frozen=True)
class Score:
    """A loss is a choice's time over the fastest's. The first timed candidate is the choice."""

    losses: list[float]
    untimed: int
    """The races in which the planner would really take another, whose time is not known."""

    def within(self, share: float) -> float:
        """Return the share of the choices that lose no more than `share`."""
        return sum(loss <= 1 + share for loss in self.losses) / len(self.losses)

    @property
    def mean(self) -> float:
        """The geometric mean of the losses."""
        return statistics.geometric_mean(self.losses)


def score(races: Sequence[Race], ranking: Ranking) -> Score:
    """Judge a planner on some races."""
    losses, untimed = [], 0
    for race in races:
        labels = ranking(race.problem)
        choice = next((label for label in labels if label in race.us), None)
        if choice is None:
            raise ValueError(f"the planner offers none of the timed candidates of {race.problem}")
        losses.append(race.us[choice] / min(race.us.values()))
        untimed += choice != labels[0]
    return Score(losses, untimed)


def objections(races: Sequence[Race], old: Ranking, new: Ranking) -> list[str]:
    """Say on which held-out races the new ranking is worse than the old."""
    classes = defaultdict(list)
    for race in races:
        if race.held_out:
            classes[race.order, race.problem.kind].append(race)
    found = []
    for (order, kind), members in classes.items():
        slowdown = score(members, new).mean / score(members, old).mean - 1
        if slowdown > (_NOISE if order == IN_ORDER else _PRICE_OF_ORDER):
            found.append(f"{kind}, {order}: the new choices are {slowdown:.1%} slower")
    return found


def built_library() -> Ranking:
    """Return the ranking of the library that is installed."""
    operands = Operands(torch.device("cpu"), blank=True)

    @functools.cache
    def ranking(problem: Problem) -> list[str]:
        return [each.label for each in ng.explain(operands.call(problem), device=CARD).candidates]

    return ranking


def report(races: Sequence[Race], rankings: dict[str, Ranking]) -> str:
    """Return a Markdown table of each ranking's scores."""
    classes = defaultdict(list)
    for race in races:
        shapes = "held out" if race.held_out else "training"
        classes[race.order, race.problem.kind, shapes].append(race)
    header = "Order|Product|Shapes|Problems|Constants|Within 3%|Within 7%|Mean|Worst|Untimed"
    rows = [header.split("|"), ["---"] * 10]
    for key, members in classes.items():
        for name, ranking in rankings.items():
            result = score(members, ranking)
            shares = (f"{result.within(share):.1%}" for share in (0.03, 0.07))
            losses = f"{result.mean:.4f}", f"{max(result.losses):.2f}"
            rows.append([*key, str(len(members)), name, *shares, *losses, str(result.untimed)])
    rows[2:] = sorted(rows[2:], key=lambda row: row[:3])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
