"""What `ng.matmul` makes of its arguments. `test_matmul_kernels` sweeps its kernels."""

import itertools

import pytest
import torch

import narrowgemm as ng
from matmul_cases import BF16, FP16, FP32, PAIRS, random_operand
from narrowgemm._checker import FP8_TENSOR_CORES, FP32_SUMS, Reference
from narrowgemm._formats import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

N, K = 24, 160


def operands(device, pair, x_shape, w_shape=(N, K), **options):
    """x, w, and the values of each."""
    random = torch.Generator().manual_seed(0)
    parts = [
        random_operand(format, shape, random, device, **options)
        for format, shape in zip(PAIRS[pair], (x_shape, w_shape), strict=False)
    ]
    return [*itertools.chain(*zip(*parts, strict=True))]


def assert_right(out, pair, *values, **epilogue):
    is_coarse = out.is_cuda and "fp8" in str(PAIRS[pair][0])
    verdict = Reference(*values, **epilogue).check(
        out, FP8_TENSOR_CORES if is_coarse else FP32_SUMS
    )
    assert verdict.passed, verdict


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("stacked", [False, True], ids=["one_w", "stacked_w"])
@pytest.mark.parametrize("leading", [(), (3,), (2, 3)], ids=str)
def test_leading_dimensions(device, pair, stacked, leading):
    stack = leading if stacked else ()
    x, w, *values = operands(device, pair, (*leading, 5, K), (*stack, N, K))
    out = ng.matmul(x, w)
    assert out.dtype == (FP16 if PAIRS[pair][0] == FP16 else BF16)
    assert_right(out, pair, *values)

    bias = torch.randn(*stack, N, device=device)
    total = torch.randn(N, 5, *reversed(leading), device=device).permute(*range(x.ndim)[::-1])
    before = total.clone()
    assert ng.matmul(x, w, bias=bias, alpha=2, addend=total, out=total) is total
    assert_right(total, pair, *values, alpha=2, bias=bias.unsqueeze(-2), addend=before)


@pytest.mark.parametrize("pair", ["bf16", "channel", "tensor", "block", "w4_bf16", "w4a4"])
def test_a_single_token_needs_no_dimension_of_its_own(device, pair):
    _, w, tokens, weights = operands(device, pair, (1, K))
    format = PAIRS[pair][0]
    x = tokens[0].to(BF16)
    if format != BF16:
        x = ng.quantize(x, format)
        tokens = x.dequantize()[None]
    out = ng.matmul(x, w)
    assert out.shape == (N,)
    assert_right(out[None], pair, tokens, weights)


def test_the_released_functions_are_its_short_forms(device):
    def same(pair, short, **keywords):
        x, w, *_ = operands(device, pair, (5, K))
        plan, out = ng.explain(ng.matmul, x, w, **keywords), ng.matmul(x, w, **keywords)
        parts = [x, w] if pair == "bf16" else [x.codes, x.scale, w.codes, w.scale]
        assert plan == ng.explain(short, *parts, **keywords)
        assert torch.equal(out, short(*parts, **keywords))

    same("bf16", ng.gemm)
    same("block", ng.fp8_block_gemm, alpha=0.3, out_dtype=FP32)
    same("channel", ng.fp8_scaled_gemm, fast_accumulation=True)


def test_a_kernel_and_options_reach_the_planner():
    x, w, *_ = operands("cpu", "w4_bf16", (2, 2048, K), (4096, K))
    assert ng.explain(ng.matmul, x, w, kernel="cpu_reference").kernel == "cpu_reference"
    options = ng.Options(num_sms=2)
    plans = [ng.explain(ng.matmul, x, w, options=each, device="h100") for each in (None, options)]
    assert plans[0].kernel.startswith("sm90_nvfp4")
    assert plans[1].candidates[0].estimated_us > 2 * plans[0].candidates[0].estimated_us


def test_every_pair_runs_or_is_refused_by_both_names():
    values = torch.ones(N, K, dtype=BF16)
    kinds = {format: ng.quantize(values, format) for format in FORMATS} | {str(BF16): values}
    kinds["int4"] = ng.quantize(values * 15, "int4", symmetric=False)
    ran = set()
    for (x_name, x), (w_name, w) in itertools.product(kinds.items(), repeat=2):
        try:
            assert (ng.matmul(x, w) == K * (15 if w_name == "int4" else 1)).all()
            ran.add((x_name, w_name))
        except ng.UnsupportedError as error:
            assert f"x in {x_name} by w in {w_name};" in str(error).replace('"', "")
    assert ran >= {(str(x), str(w)) for x, w, _ in PAIRS.values() if x != FP16}
    assert ("fp8-token", "fp8-block") not in ran and (str(BF16), "fp8-block") not in ran


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"x": (a["x"].codes, a["x"].scale)}, "x is a tuple"),
        (lambda a: {"x": operands("cpu", "block", (5, 128))[0]}, r"x\.codes has shape"),
        (lambda a: {"offsets": None}, "one of offsets, counts and indices"),
        (lambda a: {"indices": torch.zeros(5).int()}, "2 of offsets, counts and indices"),
        (lambda a: {"offsets": a["offsets"][:1]}, r"offsets has shape \[1\]"),
        (lambda a: {"w": a["w"][0]}, r"w\.codes has 2 dimensions"),
        (lambda a: {"w": a["w"].to("meta")}, "w is on meta"),
        (lambda a: {"bias": torch.ones(3, N)}, "bias has shape"),
        (lambda a: {"alpha": torch.ones(())}, "alpha is a tensor"),
        (lambda a: {"out": a["out"][:4]}, "out has shape"),
        (lambda a: {"out_dtype": BF16}, "out has dtype"),
        (
            lambda a: {"x": ng.Operand(a["x"].codes, a["x"].scale, "fp8-group", offset=(0, 64))},
            "x has offset",
        ),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    x, w, *_ = operands("cpu", "block", (5, K), (2, N, K))
    arguments = {"x": x, "w": w, "offsets": torch.tensor([2, 5]), "out": torch.ones(5, N)}
    with pytest.raises(ng.InvalidArgumentError, match=message):
        ng.matmul(**arguments | change(arguments))
    assert (arguments["out"] == 1).all()


def test_an_output_with_odd_strides_may_not_overlap_a_scale():
    x, w, *_ = operands("cpu", "group", (2, 3, K), (6, K))
    with pytest.raises(ng.InvalidArgumentError, match="out overlaps w_scale"):
        memory = torch.ones(3, 2, 6)
        w = ng.Operand(w.codes, memory.view(-1, 2)[:6], w.format)
        ng.matmul(x, w, out=memory.transpose(0, 1))
