"""The planner's choices on the kept timings, and the tool that fits its constants to them."""

import json
import random
import subprocess

import pytest

from tools.fit_planner import judge, measure, probe, tables, timings
from tools.fit_planner.problems import Problem
from tools.fit_planner.timings import AFTER_ITSELF, IN_ORDER, WITH_PDL, Race


@pytest.fixture(scope="module")
def built():
    return judge.built_library()


@pytest.fixture(scope="module")
def held_out():
    return [race for race in timings.every_race() if race.held_out]


@pytest.mark.parametrize(
    ("order", "kind", "mean", "worst"),
    [(IN_ORDER, "block", 1.02, 1.25), (WITH_PDL, "block", 1.02, 1.15)],
)
def test_choices_on_held_out_shapes_are_near_the_fastest(built, held_out, order, kind, mean, worst):
    races = [race for race in held_out if (race.order, race.problem.kind) == (order, kind)]
    score = judge.score(races, built)
    assert score.mean <= mean
    assert max(score.losses) <= worst


def test_a_choice_is_the_first_candidate_that_was_timed():
    race = Race(IN_ORDER, Problem("block", 1, 128, 128), {"a": 10.0, "b": 10.5})
    score = judge.score([race], lambda _: ["c", "b", "a"])
    assert (score.losses, score.untimed) == ([1.05], 1)
    assert (score.within(0.03), score.within(0.07)) == (0, 1)


def test_constants_that_choose_worse_are_objected_to():
    problem = Problem("block", 1, 576, 7168)
    races = [Race(order, problem, {"a": 10.0, "b": 10.05}) for order in (IN_ORDER, AFTER_ITSELF)]
    better, worse = (lambda _: "ab"), (lambda _: "ba")
    assert judge.objections(races, worse, better) == []
    assert judge.objections(races, better, worse) == [
        "block, in a model's order: the new choices are 0.5% slower"
    ]


def test_a_run_is_reduced_to_the_times_of_the_right_steps(tmp_path):
    problems = [Problem("block", 8, 256, 512), Problem("block", 8, 512, 256)]
    labels = [["a:1", "b:1", "b:2"], ["a:2", "c:1"]]
    us = {"a:1": 3, "b:1": 4, "b:2": 5, "a:2": 6, "c:1": 7}
    rounds = [measure.deal(labels, random.Random(seed)) for seed in range(4)]

    def replay(graph):
        # A call takes 1 µs more after another than after itself, and a stamp takes 2.
        calls = [lambda kernel: kernel] * 2
        ran = [step() for step in measure.steps_of(calls, labels, graph)]
        before = [None, *ran[:-1]]
        return [1000 * (us[a] + (a != b) + 2) for a, b in zip(ran, before, strict=True)]

    ns = [[[0] * len(replay(graph)), replay(graph)] for graph in rounds]
    lines = [
        {"stamp_ns": [2000]},
        {"problems": problems, "labels": labels, "rounds": rounds, "ns": ns},
    ]
    (tmp_path / "run").write_text("\n".join(map(json.dumps, lines)))
    timings.keep(tmp_path / "run", tmp_path / "kept")
    assert timings.load(tmp_path / "kept") == [
        Race(order, problem, {label: us[label] + more for label in each})
        for problem, each in zip(problems, labels, strict=True)
        for order, more in ((IN_ORDER, 1), (AFTER_ITSELF, 0))
    ]


def test_rewriting_a_table_changes_its_values_alone(tmp_path):
    text = (
        "struct Other {\n  double a = 1;\n};\n"
        "struct Costs {\n  double a = %s;  // Not b = 2;\n\n  double b = %s;\n};\n"
        "NG_FITTED Costs kCosts{};\n"
    )
    (tmp_path / "costs.hpp").write_text(text % ("1.5", "2e-5"))
    (table,) = tables.find(tmp_path)
    assert (table.variable, table.values) == ("kCosts", {"a": 1.5, "b": 2e-5})
    table.rewrite({"a": 1234.5, "b": 3.14159e-7})
    assert (tmp_path / "costs.hpp").read_text() == text % ("1230", "3.14e-7")


def test_every_member_of_every_table_is_found():
    found = tables.find()
    assert {"kStreamCosts", "kTileCosts", "kRaggedCosts"} <= {table.variable for table in found}
    for table in found:
        assert len(table.values) == table.path.read_text().count("\n  double ")


def test_the_probe_fits_the_planners_sources():
    subprocess.run([*probe.COMPILER, "-fsyntax-only", probe.SOURCE], check=True)
