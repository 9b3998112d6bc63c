"""What `fp8_scaled_gemm` and `gemm` accept, refuse and choose."""

import pytest
import torch

import narrowgemm as ng
from block_gemm_cases import BF16, FP16, FP32
from operands import FP8
from unblocked_gemm_cases import ScaledProblem, case_of

M, N, K = 4, 24, 32


def arguments(kind, device):
    problem = case_of(kind, M, N, K, bias=FP32).build(device)
    names = ("x", "x_scale", "w", "w_scale", "bias")
    given = {name: getattr(problem, name) for name in names if getattr(problem, name) is not None}
    return problem.function, given | {"out": torch.full((M, N), 7.0, device=device)}


@pytest.mark.parametrize(
    ("kind", "name", "shape", "dtype", "message"),
    [
        ("fp8", "x", (M, K), BF16, "x has dtype bfloat16; it should be float8_e4m3fn"),
        ("fp8", "w", (K, N), FP8, r"w has shape \[32, 24\]"),
        ("fp8", "x_scale", (M + 1,), FP32, r"x_scale has shape \[5\]; it should be \[4\]"),
        ("fp8", "x_scale", (M, 2), FP32, r"x_scale has shape \[4, 2\]; it should be \[4, 1\]"),
        ("fp8", "x_scale", (0,), FP32, r"x_scale has shape \[0\]"),
        ("fp8", "x_scale", (M,), BF16, "x_scale has dtype bfloat16; it should be float32"),
        ("fp8", "w_scale", (1, N), FP32, r"w_scale has shape \[1, 24\]; it should be \[24, 1\]"),
        ("fp8", "w_scale", (N, 1, 1), FP32, "w_scale has 3 dimensions"),
        ("fp8", "bias", (M,), FP32, r"bias has shape \[4\]; it should be \[24\]"),
        ("bf16", "x", (M, K), FP32, "x has dtype float32; it should be float16 or bfloat16"),
        ("bf16", "x", (1, M, K), BF16, r"out has .* leading dimensions, \[1, 4\]"),
        ("bf16", "w", (N, K), FP16, "w has dtype float16; it should be bfloat16"),
        ("bf16", "w", (N, K + 1), BF16, r"w has shape \[24, 33\]"),
        ("bf16", "bias", (N,), torch.int32, "bias has dtype int32"),
        ("bf16", "out", (N, M), FP32, r"out has shape \[24, 4\]; it should be \[4, 24\]"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(
    device, kind, name, shape, dtype, message
):
    function, given = arguments(kind, device)
    given[name] = torch.full(shape, 7.0, device=device).to(dtype)
    with pytest.raises(RuntimeError, match=message):
        function(**given)
    assert (given["out"] == 7).all()


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_an_output_may_not_overlap_an_input(device, kind):
    function, given = arguments(kind, device)
    with pytest.raises(RuntimeError, match="out overlaps bias"):
        function(**given | {"bias": given["out"][1]})


@pytest.mark.parametrize("x_granularity", ["row", "tensor"])
@pytest.mark.parametrize("w_granularity", ["row", "tensor"])
def test_the_quantisers_scales_fit_as_they_come(device, x_granularity, w_granularity):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(rows, 128, generator=generator).to(device) for rows in (M, N))
    x, w = ng.quantize_fp8(x, x_granularity), ng.quantize_fp8(w, w_granularity)
    out = ng.fp8_scaled_gemm(*x, *w)
    assert out.dtype == BF16
    ScaledProblem(*x, *w).assert_right(out)
    assert torch.equal(ng.fp8_scaled_gemm(x[0], x[1].flatten(), w[0], w[1].flatten()), out)


@pytest.mark.parametrize("kind", ["bf16", "fp16"])
def test_the_output_takes_the_operands_dtype(device, kind):
    problem = case_of(kind, M, N, K).build(device)
    out = ng.gemm(*problem.operands)
    assert out.dtype == problem.x.dtype
    problem.assert_right(out)
    assert ng.gemm(*problem.operands, out_dtype=FP32).dtype == FP32


@pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")
@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("shape", [(0, N, K), (M, 0, K), (M, N, 0)], ids=["m", "n", "k"])
def test_empty_sizes(device, kind, shape):
    problem = case_of(kind, *shape, bias=FP32).build(device, lambda each, _, to: each.to(to))
    out = problem.function(*problem.operands, bias=problem.bias, out_dtype=FP32)
    assert torch.equal(out, problem.bias.expand(problem.shape))


def offers_fast_kernels(**keywords):
    problem = case_of("fp8", 1024, 256, 128).build("cpu")
    plan = ng.explain(ng.fp8_scaled_gemm, *problem.operands, device="h100", **keywords)
    return any("fast" in candidate.kernel for candidate in plan.candidates)


def test_fast_accumulation_is_for_those_who_ask():
    assert offers_fast_kernels(fast_accumulation=True)
    assert not offers_fast_kernels()
    for setting in ({"allow_fast_accumulation": False}, {"batch_invariant": True}):
        with ng.configure(**setting):
            assert not offers_fast_kernels(fast_accumulation=True)
    torch.use_deterministic_algorithms(True)
    assert not offers_fast_kernels(fast_accumulation=True)


def test_a_kernel_may_serve_several_operations():
    (reference,) = (kernel for kernel in ng.kernels() if kernel.name == "cpu_reference")
    assert {"fp8_block_gemm", "fp8_scaled_gemm", "gemm"} <= set(reference.operations)
    assert reference in ng.kernels("gemm")
    ng.configure(kernel="cpu_reference")
    for kind in ("fp8", "bf16"):
        assert case_of(kind, M, N, K).build("cpu").explain().kernel == "cpu_reference"
    # "gemm" is a part of the other operation's name, and must not match it.
    stranger = next(each for each in ng.kernels("fp8_block_gemm") if each.name.startswith("sm90"))
    assert stranger not in ng.kernels("gemm")
    with pytest.raises(RuntimeError, match="a kernel of fp8_block_gemm; it should be one of gemm"):
        case_of("bf16", M, N, K).build("cpu").run(kernel=stranger.name)
