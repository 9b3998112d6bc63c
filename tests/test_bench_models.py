"""The benchmark's `linear` and `decode` suites."""

import pytest

import narrowgemm as ng
from narrowgemm import bench
from narrowgemm.bench import Options, _decode, _report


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
    right = ng.nn.Fp8BlockLinear._multiply
    monkeypatch.setattr(ng.nn.Fp8BlockLinear, "_multiply", lambda *given: right(*given) * 0.9)
    assert failed(results_of(suite, "cpu")) == names
