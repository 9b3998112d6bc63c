"""The lora suite of the benchmark."""

import pytest
import torch

from narrowgemm import bench
from narrowgemm.bench import Options, Timing, _report
from narrowgemm.bench._harness import Harness
from narrowgemm.bench._lora_batch import Batch
from narrowgemm.bench._lora_work import Layer
from narrowgemm.compat import sglang


def test_the_suite_checks_and_times_both_forms():
    results = bench.run(["lora"], Options("cpu", tokens=(9, 520), rounds=1))
    assert results.stopped is None
    assert len(results.cases) == 2 * (6 + 5)
    for case in results.cases:
        decode, us = case.problem["m"] == 9, case.us("narrowgemm")
        assert all(timing.valid_us for timing in case.times.values()), case
        assert len(case.times) == (4 if decode else 2)
        case.times |= {"triton_v2": Timing(us * (3 if decode else 2)), "csgmv": Timing(us * 2.5)}
    text = _report.markdown(results)
    assert "| fastest peer / narrowgemm | decode | 6 of 6 | 2.50 |" in text
    assert "| fastest peer / narrowgemm | prefill | 6 of 6 | 2.00 |" in text


def test_variants_force_each_half_in_turn():
    results = bench.run(["lora"], Options("cpu", tokens=(5,), variants=True, limit=2, rounds=1))
    assert results.stopped is None
    assert len(results.cases) == 12
    for case in results.cases:
        half = case.problem["work"].split()[-1]
        assert all(variant.valid_us and half in variant.label for variant in case.variants), case


@pytest.mark.parametrize("fault", [1.0, torch.nan])
def test_the_check_finds_one_wrong_element(fault):
    cpu = torch.device("cpu")
    layer = Layer(Harness(cpu, 1), Batch(8, 2, 16, False, cpu), 64, (32, 16))
    right = layer.call(sglang, 16)

    def wrong(i, out):
        right(i, out)[3, 40] += fault
        return out

    assert layer.contender("right", right).check(()) is None
    assert layer.contender("wrong", wrong).check(()) == "1 of 384 elements are wrong"
