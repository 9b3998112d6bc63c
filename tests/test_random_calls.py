"""Every call gives the reference's answer or a named error, and changes no other byte.

`--random-calls` sets their number. `--first-seed S --random-calls 1` repeats the call of seed S.
"""

import collections

import pytest
import torch

import narrowgemm as ng
import trials
from random_calls import OPERATORS, random_call
from trials import Batch

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

CALLS_PER_TEST = 50


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        first, count = map(metafunc.config.getoption, ("--first-seed", "--random-calls"))
        seeds = range(first, first + count)
        parts = [seeds[at : at + CALLS_PER_TEST] for at in range(0, count, CALLS_PER_TEST)]
        metafunc.parametrize("seeds", parts, ids=lambda part: f"from{part[0]}")


def test_random_calls(device, seeds, record_property, lost_contexts):
    # Once the GPU has faulted, waiting for each call tells which one does it.
    parts = [[seed] for seed in seeds] if lost_contexts else [seeds]
    tally = collections.Counter()
    for part in parts:
        batch = Batch({seed: random_call(seed) for seed in part}, device)
        batch.launch()
        faults = batch.faults()
        tally[f"random calls on {device}"] += len(part)
        tally[f"random calls on {device}, refused"] += sum(bool(t.error) for t in batch.trials)
        tally[f"random calls on {device}, faults"] += len(faults)
        if faults:
            break
    record_property("tally", dict(tally))
    if faults:
        pytest.fail("\n".join(faults[:5]), pytrace=False)


def test_every_operator_has_a_recipe():
    names = torch._C._dispatch_get_all_op_names()
    registered = {name.split("::")[1] for name in names if name.startswith("narrowgemm::")}
    assert {name for kernel in ng.kernels() for name in kernel.operations} <= {
        *OPERATORS,
        "w4_gemm",
    }
    public = {name for name in registered if not name.startswith("_")}
    assert public - {"nvfp4_gemm_with_tactic"} == OPERATORS.keys()


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("harm", ["no launch", "stray byte", "error", "accepted"])
def test_a_fault_is_seen_and_described(monkeypatch, operator, harm):
    fixed = {"m": 9, "n": 48, "k": 32, "rank": 8, "wild": False, "all_tokens": True}
    call = random_call(1, operator, invalid=harm == "accepted", offsets=False, **fixed)
    batch, real = Batch({1: call}, "cpu"), trials.launch

    def launch(*arguments):
        if harm == "error":
            raise RuntimeError("x is unlucky; it should not be")
        if harm == "stray byte":
            real(*arguments)
            batch.memory[-1] = 0

    monkeypatch.setattr(trials, "launch", launch)
    batch.launch()
    (fault,) = batch.faults()
    assert f"seed 1: {operator}" in fault
