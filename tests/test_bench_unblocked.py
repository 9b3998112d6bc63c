"""The benchmark's `scaled` and `skinny` suites."""

import pytest

import narrowgemm as ng
from narrowgemm import bench
from narrowgemm.bench import Options, _report

SUITES = {"scaled": "fp8_scaled_gemm", "skinny": "gemm"}


def run(suite, device, **changes):
    shape = (72, 256) if device == "cpu" else (2112, 7168)
    options = Options(device, tokens=[4, 130], shapes=[shape], rounds=1, **changes)
    results = bench.run([suite], options)
    assert results.stopped is None
    return results


def errors(results):
    timings = [each for case in results.cases for each in (*case.times.values(), *case.variants)]
    return [timing.error for timing in timings if timing.error]


@pytest.mark.parametrize("suite", SUITES)
def test_every_contender_is_right_and_tabled(device, suite):
    results = run(suite, device)
    assert not errors(results)
    assert all(case.us("narrowgemm") for case in results.cases if case.suite == suite)
    assert "130 x " in _report.markdown(results)


@pytest.mark.parametrize(("suite", "problems"), [("scaled", 3), ("skinny", 2)])
def test_variants(suite, problems):
    results = run(suite, "cpu", variants=True, limit=2)
    assert not errors(results)
    assert [len(case.variants) for case in results.cases] == [2] * problems


@pytest.mark.parametrize("suite", SUITES)
def test_a_wrong_product_is_caught(monkeypatch, suite):
    right = getattr(ng, SUITES[suite])
    monkeypatch.setattr(ng, SUITES[suite], lambda *args, **kwargs: right(*args, **kwargs).neg_())
    assert all(c.times["narrowgemm"].error for c in run(suite, "cpu").cases if c.suite == suite)
