"""The lora suite of the benchmark."""

import pytest
import torch

from narrowgemm import bench
from narrowgemm.bench import Options, Timing, _report
from narrowgemm.bench._adapted_layers import AdaptedExperts, AdaptedLinear
from narrowgemm.bench._expert_layers import LayerWeights, Model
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


def test_the_time_that_adapters_add_is_each_ones_less_its_own_layers():
    results = bench.run(["adapters"], Options("cpu", tokens=(9,), rounds=1))
    assert results.stopped is None
    assert len(results.cases) == 6 + 1
    for case in results.cases:
        assert all(timing.valid_us for timing in case.times.values()), case
        case.times |= {"narrowgemm": Timing(12), "ours, no adapters": Timing(10)}
        if "their layer, no adapters" in case.times:
            times = {"their layer, no adapters": 20, "triton_v2": 25, "csgmv": 28}
            case.times |= {name: Timing(us) for name, us in times.items()}
    assert "| fastest peer / narrowgemm | M ≤ 128 | 6 of 6 | 2.50 |" in _report.markdown(results)


def test_a_layer_that_loses_its_adapters_is_wrong():
    cpu = torch.device("cpu")
    harness, batch = Harness(cpu, 1), Batch(8, 2, 16, False, cpu)
    linear = AdaptedLinear(harness, batch, 128, (32, 16))
    experts = AdaptedExperts(harness, batch, LayerWeights(harness, Model("small", 8, 2, 256, 128)))
    for layer in (linear, experts):
        (adapted, alone, *_), last = layer.ours(), layer.rotation.indices()[-1]
        assert adapted.check(adapted.call(last)) is None
        assert adapted.check(alone.call(last))
    peer = linear.contender("peer", linear.call(sglang, 16))
    assert peer.check(peer.call(0)) is None
