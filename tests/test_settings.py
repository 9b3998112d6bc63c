"""Settings, the registry, `explain` and the log."""

import dataclasses
import logging
import warnings

import pytest
import torch

import narrowgemm as ng
from front_support import assert_product, product, run_python
from narrowgemm import _log
from narrowgemm.compat import deep_gemm

CHANGES = {
    "num_sms": 7,
    "dependent_launch": True,
    "constant_weights": True,
    "batch_invariant": True,
    "allow_fast_accumulation": False,
    "kernel": "cpu_reference",
}


@pytest.mark.parametrize("name", CHANGES)
def test_configure_changes_one_setting_and_restores_it(name):
    before = ng.settings()
    with pytest.raises(KeyError), ng.configure(**{name: CHANGES[name]}):
        assert ng.settings() == dataclasses.replace(before, **{name: CHANGES[name]}) != before
        raise KeyError
    assert ng.settings() == before


def test_configure_lasts_without_a_with_statement():
    ng.configure(**CHANGES)
    assert ng.settings() == ng.Settings(**CHANGES)


@pytest.mark.parametrize("bad", [{"num_sms": -1}, {"num_sms": 2**64}, {"kernel": "nothing"}])
def test_a_refused_value_changes_nothing(bad):
    before = ng.settings()
    with pytest.raises(RuntimeError, match=str(*bad.values())):
        ng.configure(**CHANGES | bad)
    assert ng.settings() == before


def test_the_environment_gives_the_first_settings():
    code = "import narrowgemm as ng; print(ng.settings().batch_invariant, ng.settings().kernel)"
    printed = run_python(code, NARROWGEMM_BATCH_INVARIANT="1", NARROWGEMM_KERNEL="cpu_reference")
    assert printed == "True cpu_reference"


def test_the_environment_can_forbid_fast_accumulation():
    assert ng.settings().allow_fast_accumulation
    code = "import narrowgemm as ng; print(ng.settings().allow_fast_accumulation)"
    assert run_python(code, NARROWGEMM_ALLOW_FAST_ACCUMULATION="0") == "False"


def test_kernels():
    gemms = {kernel.name: kernel for kernel in ng.kernels("fp8_block_gemm")}
    assert set(gemms.values()) < set(ng.kernels())
    assert gemms["cpu_threaded"].built
    assert gemms["cpu_threaded"].priority > gemms["cpu_reference"].priority
    assert gemms["portable_mma"].built == bool(ng.cuda_architectures())
    with pytest.raises(RuntimeError, match=r"'fp8'.*fp8_block_gemm"):
        ng.kernels("fp8")


def test_device_info(device):
    capability = 0
    if device == "cuda":
        properties = torch.cuda.get_device_properties(device)
        capability = properties.major * 10 + properties.minor
        assert ng.device_info(0).sm_count == properties.multi_processor_count
    assert ng.device_info(device) == ng.device_info(torch.device(device))
    assert ng.device_info(device).capability == capability


def test_device_info_of_a_model():
    h100 = ng.device_info("h100")
    assert (h100.capability, h100.sm_count, h100.clusters[1]) == (90, 132, 66)
    with pytest.raises(RuntimeError, match=r"h1000.*a100"):
        ng.device_info("h1000")


def test_explain_writes_nothing_and_its_label_can_be_forced(device):
    operands, out = product(device), torch.zeros(5, 192, device=device)
    explanation = ng.explain(ng.fp8_block_gemm, *operands, out=out)
    assert not out.any()
    assert explanation.candidates[0].label == explanation.label
    assert explanation.label in str(explanation)
    heard = {candidate.kernel for candidate in explanation.candidates} | set(explanation.refused)
    assert heard == {kernel.name for kernel in ng.kernels("fp8_block_gemm")}
    ng.fp8_block_gemm(*operands, out=out, kernel=explanation.label)
    assert_product(out, *operands)


def test_explain_follows_forcing():
    def chosen(**options):
        return ng.explain(ng.fp8_block_gemm, *product("cpu"), **options).kernel

    assert chosen() == "cpu_threaded"
    assert chosen(kernel="cpu_reference") == "cpu_reference"
    with ng.configure(kernel="cpu_reference"):
        assert chosen() == "cpu_reference"
        assert chosen(kernel="cpu_threaded") == "cpu_threaded"


@pytest.mark.parametrize(("model", "prefix"), [("h100", "sm90_"), ("a100", "portable_")])
def test_explain_a_peers_function_for_an_absent_card(model, prefix):
    x, x_scale, w, w_scale = product("cpu")
    d = torch.zeros(5, 192)
    explanation = ng.explain(deep_gemm.fp8_gemm_nt, (x, x_scale), (w, w_scale), d, device=model)
    assert explanation.kernel.startswith(prefix)
    assert "cpu_threaded" in explanation.refused
    assert not d.any()


def test_explain_an_empty_product():
    explanation = ng.explain(ng.fp8_block_gemm, *product("cpu", m=0))
    assert (explanation.label, str(explanation)) == ("", "nothing to compute")


def test_calls_run_again_after_explain_fails():
    x, x_scale, w, w_scale = product("cpu")
    with pytest.raises(RuntimeError, match="x_scale has shape"):
        ng.explain(ng.fp8_block_gemm, x, x_scale[1:], w, w_scale)
    with pytest.raises(RuntimeError, match="called no operation"):
        ng.explain(torch.ones, 3)
    with pytest.raises(TypeError):
        ng.explain(ng.fp8_block_gemm, x)
    assert_product(ng.fp8_block_gemm(x, x_scale, w, w_scale), x, x_scale, w, w_scale)


def test_a_new_problem_is_logged_once(caplog):
    operands = product("cpu", m=3, n=211, k=97)
    with caplog.at_level(logging.DEBUG, "narrowgemm"):
        ng.fp8_block_gemm(*operands)
        ng.fp8_block_gemm(*operands)
    (message,) = caplog.messages
    assert "211" in message and "cpu_threaded" in message


def test_a_form_that_is_only_tried_is_not_logged(caplog):
    x = torch.ones(2, 208, dtype=torch.bfloat16)
    stacks = (ng.quantize(torch.ones(3, *shape), "fp8-block") for shape in ((96, 208), (208, 48)))
    arguments = x, x[:, :1].int(), x[:, :1], *stacks
    with caplog.at_level(logging.DEBUG, "narrowgemm"):
        ng.moe(*arguments)
    assert [" runs cpu_" in message for message in caplog.messages] == [True, True]


@pytest.fixture
def _nothing_reported(monkeypatch):
    monkeypatch.setattr(_log, "_reported", set())


@pytest.mark.usefixtures("_nothing_reported")
def test_each_reason_warns_once_at_the_caller():
    with pytest.warns(ng.PerformanceWarning) as caught:
        for reason in (b"pitch", b"base", b"pitch"):
            _log._handler(1, reason)
    assert [str(warning.message) for warning in caught] == ["pitch", "base"]
    assert caught[0].filename == __file__


@pytest.mark.usefixtures("_nothing_reported")
def test_a_warning_turned_into_an_error_reaches_python():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        _log._handler(1, b"pitch")
    with pytest.raises(ng.PerformanceWarning, match="pitch"):
        ng.fp8_block_gemm(*product("cpu"))


@pytest.mark.hopper
@pytest.mark.usefixtures("_nothing_reported")
def test_a_layout_that_misses_the_tuned_kernels_warns():
    cases = [product("cuda", m=m, n=213, k=203) for m in (3, 4)]
    with pytest.warns(ng.PerformanceWarning) as caught:
        outputs = [ng.fp8_block_gemm(*operands) for operands in cases]
    assert len(caught) == 1
    assert_product(outputs[1], *cases[1])
