"""The `deep_gemm` of `narrowgemm run`: alone, and over a module that records what it is handed."""

import logging
import os
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch

import narrowgemm as ng
from front_support import assert_product, product
from narrowgemm._checker import FP32_SUMS, Reference
from narrowgemm.compat.deep_gemm.utils import layout
from narrowgemm.integrations import _deep_gemm, _environment, _report, _routing

UE8M0 = "VLLM_USE_DEEP_GEMM_E8M0"  # vLLM requantises weights for DeepGEMM unless this is 0.
REAL_NAMES = (
    "fp8_gemm_nt",
    "m_grouped_fp8_gemm_nt_contiguous",
    "bf16_gemm_nt",
    "fp8_mqa_logits",
    "get_mk_alignment_for_contiguous_layout",
    "set_num_sms",
    "set_pdl",
    "use_deterministic_algorithms",
)


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "narrowgemm")
    monkeypatch.setattr(_report, "logger", lambda: logging.getLogger("narrowgemm"))
    monkeypatch.setattr(_report, "_served", set())
    monkeypatch.setattr(_report, "_handed_back", set())
    monkeypatch.setattr(_routing, "_is_ours", {})
    monkeypatch.setattr(_deep_gemm, "_compile_mode", 0)
    monkeypatch.setattr(layout, "_alignment", 128)
    monkeypatch.setenv("NARROWGEMM_ENGINES", "force")
    loaded = {name: each for name, each in sys.modules.items() if name.startswith("deep_gemm")}
    with mock.patch.dict(os.environ):
        os.environ.pop(UE8M0, None)
        yield
    _deep_gemm._forget()
    sys.modules.update(loaded)


def imported():
    assert _deep_gemm.replace(None)
    return sys.modules["deep_gemm"]


def recorder(name="deep_gemm"):
    """A module, and the mocks that are its functions."""
    module, functions = ModuleType(name), {each: mock.Mock() for each in REAL_NAMES}
    vars(module).update(functions, __file__="real.py")
    return module, SimpleNamespace(**functions)


@pytest.fixture
def over():
    module, real = recorder()
    _deep_gemm.attach(module)
    return module, real


def arguments(device="cpu"):
    x, x_scale, w, w_scale = product(device)
    return (x, x_scale), (w, w_scale), torch.zeros(5, 192, dtype=torch.bfloat16, device=device)


def test_required_names_raise_and_probed_ones_are_undefined(monkeypatch):
    deep_gemm = imported()
    for name in ("fp8_einsum", "tf32_hc_prenorm_gemm", "SymmBuffer", "fp8_paged_mqa_logits"):
        with pytest.raises(NotImplementedError, match=f"deep_gemm.{name} is outside"):
            getattr(deep_gemm, name)(1, two=2)
    assert not hasattr(deep_gemm, "get_paged_sparse_mqa_logits_metadata")
    with pytest.raises(TypeError, match="signal"):
        deep_gemm.fp8_m_grouped_gemm_nt_masked(*arguments(), None, 1, signal=None)
    monkeypatch.setitem(sys.modules, "sglang", ModuleType("sglang"))
    assert not hasattr(imported(), "tf32_hc_prenorm_gemm")


def test_compile_mode_checks_and_writes_nothing(device):
    deep_gemm, (a, b, d) = imported(), arguments(device)
    deep_gemm.set_compile_mode(1)
    assert deep_gemm.get_compile_mode() == 1
    deep_gemm.fp8_gemm_nt(a, b, d)
    with pytest.raises(RuntimeError, match="out has shape"):
        deep_gemm.fp8_gemm_nt(a, b, d[:2])
    assert not d.any() and not _report._served
    deep_gemm.set_compile_mode(0)
    deep_gemm.fp8_gemm_nt(a, b, d)
    assert_product(d, *a, *b)


@pytest.mark.parametrize("m", [3, 200])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_bf16_products(device, m, dtype):
    deep_gemm = imported()
    a, b = (torch.randn(rows, 256, device=device).bfloat16() for rows in (m, 64))
    c, d = (torch.randn(m, 64, device=device).to(dtype) for _ in range(2))
    deep_gemm.bf16_gemm_nn(a, b.T, d)
    assert Reference(a, b).check(d, FP32_SUMS).passed
    reference = Reference(a, b, addend=c)
    deep_gemm.bf16_gemm_nt(a, b, c, c)
    assert reference.check(c, FP32_SUMS).passed


def test_it_compiles():
    deep_gemm, (a, b, d) = imported(), arguments()
    torch.compile(lambda: deep_gemm.fp8_gemm_nt(a, b, d), fullgraph=True, backend="eager")()
    assert_product(d, *a, *b)
    assert _report._served == {"fp8_gemm_nt"}


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def test_only_tuned_devices_are_taken_unless_forced(over, monkeypatch, where):
    monkeypatch.setenv("NARROWGEMM_ENGINES", "1")
    (module, real), (a, b, d) = over, arguments(where)
    module.fp8_gemm_nt(a, b, d)
    assert real.fp8_gemm_nt.called == (where == "cpu") == (not d.any())


def test_tuned_cards():
    tuned = [
        capability for capability in (0, 80, 89, 90, 100, 120) if _routing.is_tuned(capability)
    ]
    assert tuned == ([90] if "90a" in ng.cuda_architectures() else [])


@pytest.mark.parametrize("compile_mode", [0, 1])
@pytest.mark.parametrize("outside", ["dtype", "recipe", "keyword", "operand"])
def test_the_real_one_gets_what_is_outside_our_scope(over, caplog, outside, compile_mode):
    (module, real), (a, b, d) = over, arguments()
    module.set_compile_mode(compile_mode)
    args, options = {
        "dtype": ((a, (b[0].view(torch.int8), b[1]), d), {}),
        "recipe": ((a, b, d), {"recipe": (1, 1, 64)}),
        "keyword": ((a, b, d), {"alpha": 2.0}),
        "operand": ((a[0], b[0], d), {}),
    }[outside]
    for _ in range(2):
        module.fp8_gemm_nt(*args, **options)
    assert real.fp8_gemm_nt.call_args_list == [mock.call(*args, **options)] * 2
    assert caplog.text.count("leaves to the original") == 1 - compile_mode
    assert not d.any()

    module.set_compile_mode(0)
    module.fp8_gemm_nt(a, b, d=d)
    assert real.fp8_gemm_nt.call_count == 2
    assert_product(d, *a, *b)


@pytest.mark.parametrize("refusal", [None, RuntimeError("Assertion error: gran_k == 128")])
def test_blocks_of_32_are_ours_only_if_the_real_one_refuses_them(over, refusal):
    module, real = over
    real.fp8_gemm_nt.side_effect = refusal
    codes, scale, d = torch.ones(4, 64).to(torch.float8_e4m3fn), torch.ones(4, 2), torch.zeros(4, 4)
    module.fp8_gemm_nt((codes, scale), (codes, scale[:1]), d, recipe=(1, 32, 32))
    assert real.fp8_gemm_nt.call_count == 1 and d.eq(64 if refusal else 0).all()


def test_the_real_one_keeps_its_names_and_large_bf16_products(over):
    module, real = over
    assert module.fp8_mqa_logits is real.fp8_mqa_logits
    assert not hasattr(module, "fp8_einsum") and not hasattr(module, "fp8_fp4_gemm_nt")
    a, d = torch.ones(17, 8, dtype=torch.bfloat16), torch.zeros(17, 17)
    module.bf16_gemm_nt(a, a, d)
    module.bf16_gemm_nt(a[:16], a, d[:16])
    assert real.bf16_gemm_nt.call_count == 1
    assert d[:16].eq(8).all() and not d[16].any()


def test_settings_reach_both(over):
    module, real = over
    module.set_num_sms(40)
    module.set_pdl(True)
    module.use_deterministic_algorithms(True)
    real.set_num_sms.assert_called_once_with(40)
    real.set_pdl.assert_called_once_with(True)
    real.set_num_sms.side_effect = RuntimeError
    with pytest.raises(RuntimeError):
        module.set_num_sms(999)
    now = ng.settings()
    assert (now.num_sms, now.dependent_launch, now.batch_invariant) == (40, True, True)


def test_groups_start_at_the_real_alignment(over):
    module, real = over
    real.get_mk_alignment_for_contiguous_layout.return_value = 16
    x, x_scale, *first = product("cpu", 20)
    second = product("cpu", seed=1)[2:]
    w = torch.stack([first[0].view(torch.uint8), second[0].view(torch.uint8)]).view(x.dtype)
    d, ends = torch.zeros(20, 192), torch.tensor([3, 20], dtype=torch.int32)
    b = (w, torch.stack([first[1], second[1]]))
    module.m_grouped_fp8_gemm_nt_contiguous((x, x_scale), b, d, ends, use_psum_layout=True)
    assert_product(d[16:], x[16:], x_scale[16:], *second)


@pytest.mark.parametrize(
    "variable", ["VLLM_BATCH_INVARIANT", "SGLANG_ENABLE_DETERMINISTIC_INFERENCE"]
)
@pytest.mark.parametrize("value", ["0", "1"])
def test_deterministic_engines_get_batch_invariance(monkeypatch, variable, value):
    deep_gemm = imported()
    monkeypatch.setenv(variable, value)
    deep_gemm.fp8_gemm_nt(*arguments())
    assert ng.settings().batch_invariant == (value == "1")


def test_the_copy_inside_vllm_is_the_real_one(monkeypatch):
    imported()
    vendored, real = recorder("vllm.third_party.deep_gemm")
    monkeypatch.setitem(sys.modules, "vllm", ModuleType("vllm"))
    monkeypatch.setitem(sys.modules, vendored.__name__, vendored)
    _deep_gemm.reconsider()
    assert "deep_gemm" not in sys.modules
    assert imported() is vendored
    assert vendored.fp8_gemm_nt is not real.fp8_gemm_nt
    assert UE8M0 not in os.environ


@pytest.mark.parametrize(("given", "expected"), [(None, "0"), ("1", "1")])
def test_the_stand_in_does_not_make_vllm_requantise(monkeypatch, given, expected):
    monkeypatch.setitem(sys.modules, "vllm", ModuleType("vllm"))
    if given is not None:
        os.environ[UE8M0] = given
    imported()
    assert os.environ[UE8M0] == expected


def test_an_engine_that_we_do_not_know_keeps_its_own(over):
    module, real = over
    os.environ[_environment.STOOD_ASIDE] = "1"
    module.fp8_gemm_nt(*arguments())
    assert real.fp8_gemm_nt.call_count == 1
    assert not _deep_gemm.replace(None)


def test_an_engine_is_not_lured_onto_untuned_kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", ModuleType("sglang"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    assert _deep_gemm.replace(None)
    monkeypatch.setenv("NARROWGEMM_ENGINES", "1")
    assert not _deep_gemm.replace(None)


@pytest.mark.parametrize(("major", "stands_in"), [(9, True), (10, False), (12, False)])
def test_the_stand_in_does_not_make_sglang_requantise(monkeypatch, major, stands_in):
    monkeypatch.setitem(sys.modules, "sglang", ModuleType("sglang"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    assert _deep_gemm.replace(None) == stands_in
