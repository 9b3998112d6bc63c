"""The benchmark's `model`, `linear`, `mlp` and `decode` suites."""

import pytest
import torch

import narrowgemm as ng
from narrowgemm import bench
from narrowgemm.bench import Options, _decode, _peers, _report
from narrowgemm.compat import deep_gemm


@pytest.fixture
def results_of(monkeypatch):
    monkeypatch.setattr(_decode, "_LLAMA", _decode._TINY)

    def run(suite, device):
        results = bench.run([suite], Options(device, tokens=[3], shapes=[(192, 512)], rounds=1))
        assert results.stopped is None
        return results

    return run


def failed(results):
    return {name for case in results.cases for name in case.times if not case.us(name)}


@pytest.mark.parametrize(("suite", "words"), [("linear", "3 x 192 x 512"), ("decode", "| nvfp4 |")])
def test_every_contender_is_right_and_tabled(results_of, device, suite, words):
    results = results_of(suite, device)
    assert not failed(results)
    assert words in _report.markdown(results)


def test_decode_reports_smaller_weights_for_narrower_formats(results_of):
    sizes = {
        name: c.problem["weight_bytes"]
        for c in results_of("decode", "cpu").cases
        for name in c.times
    }
    assert 0.5 < sizes["fp8-block"] / sizes["BF16"] < 0.55
    assert 0.28 < sizes["nvfp4"] / sizes["BF16"] < 0.35


@pytest.mark.parametrize(
    ("suite", "names"),
    [
        ("linear", {"narrowgemm", "constant weights", "no dependent launch"}),
        ("decode", {"fp8-block"}),
    ],
)
def test_a_wrong_layer_is_not_ranked(results_of, monkeypatch, suite, names):
    right = ng.nn.Fp8BlockLinear.forward
    monkeypatch.setattr(ng.nn.Fp8BlockLinear, "forward", lambda *given: right(*given) * 0.9)
    assert failed(results_of(suite, "cpu")) == names


def test_an_mlp_that_loses_its_residual_is_not_ranked(results_of, monkeypatch):
    right = ng.mlp
    monkeypatch.setattr(ng, "mlp", lambda *given, add_input=False, **more: right(*given, **more))
    assert failed(results_of("mlp", "cpu")) == {"narrowgemm"}


@pytest.mark.parametrize("suite", ["linear", "mlp"])
def test_deep_gemm_races_after_our_quantisers(results_of, monkeypatch, suite):
    monkeypatch.setattr(_peers, "load", {"deep_gemm": deep_gemm}.get)
    (case,) = results_of(suite, "cpu").cases
    assert case.us("DeepGEMM")


LAYER = [(128, 256), (256, 128), (384, 256), (256, 384)]


def spy_on_gemms(monkeypatch, after):
    right = ng.fp8_block_gemm

    def gemm(x, x_scale, w, w_scale, **options):
        out = right(x, x_scale, w, w_scale, **options)
        after(w, out)
        return out

    monkeypatch.setattr(ng, "fp8_block_gemm", gemm)


def test_a_layers_gemms_take_turns_with_and_without_a_kernel_before_each(monkeypatch):
    log, logs, add = [], {}, torch.Tensor.add_

    def keep(case):
        logs[case.suite] = log.copy()
        log.clear()

    spy_on_gemms(monkeypatch, lambda w, _: log.append(tuple(w.shape)))
    monkeypatch.setattr(torch.Tensor, "add_", lambda *given: log.append("add") or add(*given))
    results = bench.run(["model"], Options("cpu", [3], LAYER, rounds=1), on_case=keep)
    assert results.stopped is None
    assert not failed(results)
    # The peer's 16 GEMMs come last, and only their additions are logged.
    assert logs["model"][-32:-16] == [step for shape in LAYER for step in ("add", shape)] * 2
    assert logs["model, back to back"][-8:] == LAYER * 2


def test_one_wrong_gemm_of_a_layer_is_named(monkeypatch):
    spy_on_gemms(monkeypatch, lambda w, out: out.neg_() if w.shape == LAYER[2] else None)
    results = bench.run(["model"], Options("cpu", [3], LAYER, rounds=1))
    assert failed(results) == {"narrowgemm", "narrowgemm, PDL"}
    assert all(case.times["narrowgemm"].error.startswith("GEMM 3:") for case in results.cases)
