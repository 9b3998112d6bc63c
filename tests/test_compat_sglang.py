"""SGLang's three dense functions, and its registry."""

import copy
import dataclasses

import pytest
import torch

import narrowgemm as ng
from block_gemm_cases import BF16, FP16, FP32
from graphs import capture, copy_inputs
from narrowgemm.compat import sglang
from narrowgemm.compat.sglang import CapabilityRequirement, KernelBackend, KernelSpec, PlatformInfo
from operands import FP8
from unblocked_gemm_cases import case_of

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

N, K = 24, 128


def scaled_mm(problem):
    x, x_scale, w, w_scale = problem.operands
    return sglang.fp8_scaled_mm(x, w.T, x_scale, w_scale, problem.out_dtype, problem.bias)


def fused_a(problem):
    return sglang.dsv3_fused_a_gemm(problem.x, problem.w.T)


def router(problem):
    return sglang.dsv3_router_gemm(problem.x, problem.w, out_dtype=FP32)


def build(function, device, m, **options):
    if function is scaled_mm:
        return case_of("fp8", m, N, K, **{"bias": BF16} | options).build(device)
    return case_of("bf16", m, N, K, **options).build(device)


every_function = pytest.mark.parametrize("function", [scaled_mm, fused_a, router])


@every_function
@pytest.mark.parametrize("m", [1, 17, 200])
@pytest.mark.parametrize("layout", ["packed", "padded", "transposed"])
def test_any_batch_and_layout(device, function, m, layout):
    problem = build(function, device, m, x_layout=layout, w_layout=layout)
    out = function(problem)
    assert out.dtype == (FP32 if function is router else BF16)
    assert out.is_contiguous()
    problem.assert_right(out)


@every_function
def test_no_tokens(device, function):
    problem = build(function, device, 2)
    x_scale = None if problem.x_scale is None else problem.x_scale[:0]
    assert function(dataclasses.replace(problem, x=problem.x[:0], x_scale=x_scale)).shape == (0, N)
    problem.assert_right(function(problem))


@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (1, -1), (2, -1), (1, -1, 1)])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_scales_go_by_their_count_and_not_their_shape(device, shape, dtype):
    # With M = N, broadcasting by shape would run, and be wrong.
    problem = build(scaled_mm, device, N, out_dtype=dtype, bias=dtype)
    changes = {name: getattr(problem, name).reshape(shape) for name in ("x_scale", "w_scale")}
    out = scaled_mm(dataclasses.replace(problem, **changes))
    assert out.dtype == dtype
    problem.assert_right(out)


@pytest.mark.parametrize("per_tensor", ["x", "w", "xw"])
def test_a_single_scale_serves_a_whole_operand(device, per_tensor):
    problem = build(scaled_mm, device, 5, per_tensor=per_tensor)
    problem.assert_right(scaled_mm(problem))


@pytest.mark.parametrize("m", [128, 129, 2048])
def test_no_batch_gets_fast_accumulation(m):
    def offers_it(function, *arguments, **keywords):
        plan = ng.explain(function, *arguments, device="h100", **keywords)
        return any("fast" in candidate.kernel for candidate in plan.candidates)

    problem = case_of("fp8", m, 256, K).build("cpu")
    assert offers_it(ng.fp8_scaled_gemm, *problem.operands, fast_accumulation=True)
    assert not offers_it(scaled_mm, problem)


def test_a_long_sum_of_one_sign_is_accurate(device):
    """Fast accumulation would lose several percent of it."""
    m, n, k = (2048, 2048, 8192) if device == "cuda" else (130, 8, 8192)
    x, w = (torch.rand(rows, k, device=device).add(1).to(FP8) for rows in (m, n))
    one = torch.ones(1, device=device)
    out = sglang.fp8_scaled_mm(x, w.T, one, one, FP32)
    torch.testing.assert_close(out.double(), x.double() @ w.double().T, rtol=2**-9, atol=0)


def test_a_given_output_is_returned_and_decides_the_dtype(device):
    problem = build(router, device, 3)
    x, w = problem.operands
    assert sglang.dsv3_router_gemm(x, w).dtype == BF16
    for dtype, call in (
        (BF16, lambda output: sglang.dsv3_fused_a_gemm(x, w.T, output=output)),
        (FP32, lambda output: sglang.dsv3_router_gemm(x, w, BF16, output)),
    ):
        output = torch.full((3, N), torch.nan, dtype=dtype, device=device)
        assert call(output) is output
        problem.assert_right(output)


VALID = {
    "fp8_scaled_mm": {
        "mat_a": ((3, K), FP8),
        "mat_b": ((K, N), FP8),
        "scales_a": ((3,), FP32),
        "scales_b": ((N,), FP32),
        "bias": ((N,), BF16),
    },
    "dsv3_fused_a_gemm": {
        "mat_a": ((3, K), BF16),
        "mat_b": ((K, N), BF16),
        "output": ((3, N), BF16),
    },
    "dsv3_router_gemm": {
        "hidden_states": ((3, K), BF16),
        "router_weights": ((N, K), BF16),
        "output": ((3, N), FP32),
    },
}


@pytest.mark.parametrize("fault", ["shape", "dtype"])
@pytest.mark.parametrize(("function", "name"), [(f, name) for f in VALID for name in VALID[f]])
def test_errors_use_sglangs_names(function, name, fault):
    shape, dtype = VALID[function][name]
    spoilt = ((2, *shape), dtype) if fault == "shape" else (shape, torch.int32)
    given = {
        key: torch.full(shape, 7.0).to(dtype)
        for key, (shape, dtype) in (VALID[function] | {name: spoilt}).items()
    }
    options = {"out_dtype": BF16} if function == "fp8_scaled_mm" else {}
    with pytest.raises(RuntimeError, match=f"^{name} has"):
        getattr(sglang, function)(**given, **options)
    assert "output" not in given or (given["output"] == 7).all()


@every_function
def test_compiled_without_graph_breaks(device, function):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (5, 9, 200):
        problem = build(function, device, m, x_layout="packed", w_layout="packed")
        tensors = {k: v.clone() for k, v in vars(problem).items() if isinstance(v, torch.Tensor)}
        problem.assert_right(compiled(dataclasses.replace(problem, **tensors)))


@pytest.mark.gpu
@every_function
def test_a_replay_sees_new_data(function):
    problem, other = (build(function, "cuda", 5, seed=seed) for seed in (0, 1))
    outs = []
    replay = capture(lambda: outs.append(function(problem)), "cuda")
    names = [name for name, value in vars(other).items() if isinstance(value, torch.Tensor)]
    copy_inputs(other, problem, names)
    replay()
    other.assert_right(outs[0])


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(sglang.registry, "_specs", copy.deepcopy(sglang.registry._specs))
    yield sglang.registry
    sglang.clear_cache()


def test_the_group_has_16_specs_that_are_our_functions():
    specs = sglang.registry.all_specs()
    assert (len(specs), len(sglang.registry.ops())) == (16, 15)
    assert sglang.registry.ops() == sorted({spec.op for spec in specs})
    assert sum(spec.backend == KernelBackend.TRITON for spec in specs) == 12
    for spec in specs:
        assert spec.group == "gemm"
        assert spec.capability.requires_cuda == (spec.backend == "cuda_jit")
        assert sglang.get_kernel(spec.op, spec.backend) is getattr(sglang, spec.name)


def test_selection_neither_ranks_nor_consults_capability():
    assert sglang.select_kernel("gemm.dsv3_router_gemm").backend is KernelBackend.CUDA_JIT
    with pytest.raises(ValueError, match=r"cuda_aot.*cuda_jit"):
        sglang.select_kernel("gemm.dsv3_fused_a_gemm")
    with pytest.raises(KeyError, match=r"gemm\.nothing"):
        sglang.get_kernel("gemm.nothing")
    with pytest.raises(KeyError, match="triton"):
        sglang.select_kernel("gemm.fp8_scaled_mm", KernelBackend.TRITON)
    assert sglang.registry.get("gemm.nothing") == []
    assert not sglang.registry.has("gemm.nothing")


def test_a_second_spec_replaces_the_first_but_not_in_the_cache(registry):
    op, backend = "gemm.fp8_scaled_mm", KernelBackend.CUDA_AOT
    assert sglang.get_kernel(op, backend) is sglang.fp8_scaled_mm
    spec = KernelSpec(op, backend, "torch:mm")
    assert sglang.register_kernel(spec) is spec
    assert registry.get(op) == [spec]
    assert registry.get_backend(op, backend) is spec
    assert sglang.get_kernel(op, backend) is sglang.fp8_scaled_mm
    sglang.clear_cache()
    assert sglang.get_kernel(op, backend) is torch.mm
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.target = "torch:bmm"


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("no_such_module:f", ImportError),
        ("torch:no_such_function", AttributeError),
        ("torch.mm", ValueError),
        (":mm", ValueError),
        ("torch:", ValueError),
    ],
)
def test_a_bad_target_fails_only_when_loaded(registry, target, error):
    spec = registry.register(KernelSpec("toy.op", KernelBackend.TORCH, target))
    assert sglang.select_kernel("toy.op") is spec
    with pytest.raises(error):
        spec.load()


@pytest.mark.parametrize(
    ("needs", "expected"),
    [
        ({}, "cpu hip 80 90 100"),
        ({"requires_cuda": True}, "80 90 100"),
        ({"requires_hip": True}, "hip"),
        ({"min_cuda_arch": (9, 0)}, "cpu hip 90 100"),
        ({"requires_cuda": True, "min_cuda_arch": (8, 9), "max_cuda_arch": (9, 0)}, "90"),
    ],
)
def test_capabilities(needs, expected):
    platforms = {"cpu": PlatformInfo(), "hip": PlatformInfo("hip")}
    platforms |= {f"{major}0": PlatformInfo("cuda", major, 0) for major in (8, 9, 10)}
    spec = KernelSpec("toy.op", KernelBackend.TORCH, "a:b", CapabilityRequirement(**needs))
    assert [name for name, each in platforms.items() if spec.is_available(each)] == expected.split()


def test_detecting_the_platform_never_raises(monkeypatch):
    assert PlatformInfo.detect().device_type == ("cuda" if torch.cuda.is_available() else "cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: 1 / 0)
    assert PlatformInfo.detect() == PlatformInfo()
