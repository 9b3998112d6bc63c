"""A family skips the cases that it refuses, so these tests plan the sweeps for a described H100."""

import collections
import inspect
import itertools

import pytest

import block_gemm_cases
import dense_checks
import narrowgemm as ng
import test_experts
import test_grouped_gemm
import unblocked_gemm_cases
from grouped_cases import GroupedProblem, build, of_sizes
from sweep import DENSE_LOOP, GATED, families, family_of, swept_kernels

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

GROUPED_SWEEPS = {
    name: test
    for name, test in vars(test_grouped_gemm).items()
    if name.startswith("test_") and "family" in inspect.signature(test).parameters
}
ON_GPU = {each.values[0] for each in families(grouped=True) if each.marks}


def offered_families(call):
    return {family_of(each.kernel) for each in call.explain(device="h100").candidates}


class Planner:
    """Stands in for a family of GPU kernels, and only counts who would take each problem."""

    name, device = "h100", "cpu"

    def __init__(self):
        self.problems, self.taken = 0, collections.Counter()

    def labels(self, problem):
        return []

    def assert_right(self, problem, judge=None, labels=None):
        self.problems += 1
        self.taken.update(offered_families(problem))


def cases_of(test):
    axes = dict(mark.args for mark in getattr(test, "pytestmark", []) if mark.name == "parametrize")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


@pytest.mark.parametrize("sweep", GROUPED_SWEEPS)
def test_every_family_takes_most_cases_of_a_grouped_sweep(sweep, monkeypatch):
    monkeypatch.setattr(GroupedProblem, "exactly", lambda self: None)
    planner = Planner()
    for case in cases_of(GROUPED_SWEEPS[sweep]):
        GROUPED_SWEEPS[sweep](planner, **case)
    assert {name for name, count in planner.taken.items() if 2 * count > planner.problems} == ON_GPU


def test_the_kernels_that_the_dense_sweeps_leave_out_are_in_the_grouped_ones():
    left_out = {each.name for each in ng.kernels("fp8_block_gemm") if GATED not in each.name}
    left_out -= set(swept_kernels("fp8_block_gemm"))
    problem = build(of_sizes("offsets", test_grouped_gemm.RAGGED), "cpu")
    assert "sm90_ragged_block_256x128" in left_out
    assert left_out <= {each.kernel for each in problem.explain("h100").candidates}


def test_every_family_takes_the_expert_layer():
    assert offered_families(test_experts.make("cpu", 150)) - {GATED} == ON_GPU


DENSE_SWEEPS = {
    "block": ("fp8_block_gemm", block_gemm_cases.CASES),
    "block-memcheck": ("fp8_block_gemm", block_gemm_cases.MEMCHECK_CASES),
    "channel": ("fp8_scaled_gemm", unblocked_gemm_cases.CASES["fp8"]),
}


@pytest.mark.parametrize(("operation", "cases"), DENSE_SWEEPS.values(), ids=DENSE_SWEEPS)
def test_every_kernel_of_the_dense_loop_takes_all_of_its_cases(operation, cases):
    kernels = {name for name in swept_kernels(operation) if family_of(name) == DENSE_LOOP}
    pairs = dense_checks.pairings(cases, [DENSE_LOOP])
    assert kernels and pairs
    for pair in pairs:
        _, case = pair.values
        ng.configure(num_sms=case.num_sms)
        offered = {each.kernel for each in case.build("cpu").explain("h100").candidates}
        assert kernels <= offered, pair.id
