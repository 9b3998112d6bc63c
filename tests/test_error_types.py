"""The type of each error on every way to an operation, and when an engine falls back."""

import functools
from unittest import mock

import pytest
import torch

import narrowgemm as ng
from front_support import product
from narrowgemm import _library
from narrowgemm.compat import deep_gemm, flashinfer, sglang
from narrowgemm.integrations import _report, _routing

FP8 = torch.float8_e4m3fn


def wrong_shape():
    return ng.gemm, (torch.zeros(2, 8).bfloat16(), torch.zeros(2, 9).bfloat16())


def wrong_dtype():
    return ng.gemm, (torch.zeros(2, 8).double(), torch.zeros(2, 8).double())


def kernel_of_a_gpu():
    return functools.partial(ng.fp8_block_gemm, kernel="portable_mma"), product("cpu")


def vast_workspace():
    """A layer of repeated elements, whose workspace is larger than the address space."""

    def repeated(dtype, *shape):
        return torch.zeros((), dtype=dtype).expand(shape)

    def weights(n, k):
        return repeated(FP8, 1, n, k), repeated(torch.float32, 1, n // 128, k // 128)

    tokens, top_k, inner = 2**16, 32, 2**25
    x = repeated(torch.bfloat16, tokens, 128)
    routing = repeated(torch.int32, tokens, top_k), repeated(torch.float32, tokens, top_k)
    return ng.fp8_experts, (x, *routing, *weights(2 * inner, 128), *weights(128, inner))


FAULTS = [
    (wrong_shape, ng.InvalidArgumentError),
    (wrong_dtype, ng.InvalidArgumentError),
    (kernel_of_a_gpu, ng.UnsupportedError),
    (vast_workspace, torch.OutOfMemoryError),
]


def under_a_mode(function):
    """Which takes it through the dispatcher."""

    def call(*arguments):
        with torch.device("cpu"):
            return function(*arguments)

    return call


def compiled(function):
    torch.compiler.reset()
    return torch.compile(lambda *args: function(*args), backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("way", [functools.partial, under_a_mode, compiled])
@pytest.mark.parametrize(("fault", "expected"), FAULTS)
def test_an_error_keeps_its_type(way, fault, expected):
    function, arguments = fault()
    with pytest.raises(RuntimeError) as caught:
        way(function)(*arguments)
    assert caught.type is expected


def test_an_operator_raises_the_same_types():
    _, (x, w) = wrong_shape()
    for operator in (torch.ops.narrowgemm.gemm, torch.ops.narrowgemm.gemm.default):
        with pytest.raises(ng.InvalidArgumentError, match="w has shape"):
            operator(x, w, None, x.new_empty(2, 2))
        with pytest.raises(ng.InvalidArgumentError, match="'out'"):
            operator(x, x, None, "out")


def test_a_failure_of_cuda_is_a_launch_error():
    with pytest.raises(ng.LaunchError):
        _library.check(4)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ng.gemm(x, x, out_dtype=torch.int8),
        lambda x: ng.gemm(x[None], x, out=x),
        lambda x: ng.quantize_fp8(x, "column"),
        lambda x: ng.quantize_nvfp4(x, 1.0, layout="tiled"),
        lambda x: ng.LoraPool(0, 8, 8, 8),
        lambda x: ng.nn.Fp8BlockLinear(x, x),
        lambda x: ng.configure(num_sms=-1),
        lambda x: ng.configure(dependent_launch="always"),
        lambda x: ng.configure(kernel="nothing"),
        lambda x: deep_gemm.fp8_gemm_nt((x, x), (x, x[:1]), x),
        lambda x: deep_gemm.set_num_sms(-1),
        lambda x: flashinfer.mm_fp4(x, x, x, x),
        lambda x: sglang.dsv3_router_gemm(x, x.half()),
    ],
)
def test_a_bad_argument_is_an_invalid_argument(call):
    with pytest.raises(ng.InvalidArgumentError):
        call(torch.zeros(16, 16, dtype=torch.bfloat16))


FAILURES = [ng.LaunchError, torch.OutOfMemoryError]


@pytest.mark.parametrize("error", [ng.InvalidArgumentError, ng.UnsupportedError, *FAILURES])
def test_compat_keeps_the_type(monkeypatch, error):
    failing = mock.Mock(side_effect=error("no"))
    monkeypatch.setattr(deep_gemm._dense, "run_fp8_block_gemm", failing)
    monkeypatch.setattr(deep_gemm._grouped, "run_fp8_grouped_gemm", failing)
    monkeypatch.setattr(ng, "quantize_nvfp4", failing)
    x, x_scale, w, w_scale = product("cpu")
    for call in (
        lambda: deep_gemm.fp8_gemm_nt((x, x_scale), (w, w_scale), x),
        lambda: deep_gemm.m_grouped_fp8_gemm_nt_contiguous((x, x_scale), (w, w_scale), x, x),
        lambda: flashinfer.fp4_quantize(x, x_scale),
    ):
        with pytest.raises(error):
            call()


@pytest.fixture
def original(monkeypatch):
    monkeypatch.setenv("NARROWGEMM_ENGINES", "force")
    monkeypatch.setattr(_routing, "_is_ours", {})
    monkeypatch.setattr(_report, "handed_back", mock.Mock())
    return mock.Mock()


@pytest.mark.parametrize("fault", [wrong_shape, wrong_dtype, kernel_of_a_gpu])
def test_an_engine_gets_a_refused_call_back(original, fault):
    function, arguments = fault()
    assert _routing.hook("ours", function)(original, *arguments) is original.return_value


def test_an_engine_gets_a_call_with_an_unknown_keyword_back(original):
    around = _routing.hook("ours", ng.fp8_block_gemm)
    assert around(original, *product("cpu"), signal=None) is original.return_value


def test_an_engine_does_not_get_a_failed_allocation_back(original):
    function, arguments = vast_workspace()
    with pytest.raises(torch.OutOfMemoryError, match="bytes of workspace"):
        _routing.hook("ours", function)(original, *arguments)
    original.assert_not_called()


@pytest.mark.parametrize("error", [*FAILURES, RuntimeError, TypeError, ValueError])
def test_an_engine_gets_no_other_failure_back(original, error):
    def ours(x):
        raise error

    with pytest.raises(error):
        _routing.hook("ours", ours)(original, x=torch.zeros(1))
    original.assert_not_called()
