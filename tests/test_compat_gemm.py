"""DeepGEMM's dense products and settings, and tokenspeed's wrapper."""

import pytest
import torch

import narrowgemm as ng
from front_support import assert_product, product
from narrowgemm._checker import FP8_TENSOR_CORES, FP32_SUMS, Reference, decode_blocks, decode_mxfp4
from narrowgemm.compat import deep_gemm
from narrowgemm.compat.deep_gemm.testing import calc_diff
from narrowgemm.compat.deep_gemm.utils import (
    per_block_cast_to_fp8,
    per_token_cast_to_fp4,
    per_token_cast_to_fp8,
    transpose_packed_fp4,
)
from narrowgemm.compat.tokenspeed import deep_gemm_mm_fp8_blockscale
from operands import OUT_DTYPES, ones, pack_ue8m0, random_codes

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")


def transposed(operand, row_major):
    return tuple(tensor.T.contiguous() if row_major else tensor.T for tensor in operand)


@pytest.mark.parametrize("row_major", [False, True])
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_every_layout(device, layout, row_major):
    operands = product(device, m=33, n=131, k=400)
    a, b = operands[:2], operands[2:]
    a = transposed(a, row_major) if layout[0] == "t" else a
    b = transposed(b, row_major) if layout[1] == "n" else b
    function = getattr(deep_gemm, f"fp8_gemm_{layout}")
    assert function is getattr(deep_gemm, f"fp8_fp4_gemm_{layout}")
    c = torch.randn(33, 131, device=device).bfloat16()
    d = torch.empty_like(c)
    assert function(a=a, b=b, d=d, c=c, compiled_dims="", disable_ue8m0_cast=True) is None
    assert_product(d, *operands, addend=c)


@pytest.mark.parametrize("dtype", OUT_DTYPES)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("rows", "recipe"),
    [
        (128, {}),
        (128, {"recipe": (1, 128, 128)}),
        (128, {"recipe_a": (1, 128), "recipe_b": [128, 128]}),
        (1, {"recipe": [1, 1, 128]}),
        (1, {"recipe_a": (1, 128), "recipe_b": (1, 128)}),
    ],
)
def test_every_recipe_accumulates_in_place(device, rows, recipe, packed, dtype):
    x, x_scale, w, w_scale = product(device, k=640, rows_per_w_scale=rows)
    if packed:
        x_scale, w_scale = (
            pack_ue8m0(torch.randint(118, 123, scale.shape)).to(device)
            for scale in (x_scale, w_scale)
        )
    d = torch.randn(5, 192, device=device).to(dtype)
    addend = d.clone()
    deep_gemm.fp8_gemm_nt((x, x_scale), (w, w_scale), d, d, **recipe)
    assert_product(d, x, x_scale, w, w_scale, addend=addend)


@pytest.mark.parametrize("scales", ["float", "e8m0", "packed"])
@pytest.mark.parametrize(
    ("rows", "recipe"),
    [
        (32, {"recipe": (1, 32, 32)}),
        (32, {"recipe_a": (1, 32), "recipe_b": (32, 32)}),
        (1, {"recipe": (1, 1, 32)}),
        (1, {"recipe_a": [1, 32], "recipe_b": [1, 32]}),
    ],
)
def test_a_scale_for_each_32(device, rows, recipe, scales):
    def operand(count, height):
        codes = random_codes("gaussian", count, 280, torch.Generator().manual_seed(count))
        exponents = torch.randint(116, 124, (-(-count // height), 9), dtype=torch.uint8)
        powers = exponents.view(torch.float8_e8m0fnu)
        uneven = powers.float() * (torch.rand(powers.shape) + 1)
        scale = {"float": uneven, "e8m0": powers, "packed": pack_ue8m0(exponents)}[scales]
        values = decode_blocks(codes, uneven if scales == "float" else powers.float(), (height, 32))
        return (codes.to(device), scale.to(device)), values.to(device)

    (a, x), (b, w) = operand(11, 1), operand(72, rows)
    for function, given in (("nt", (a, b)), ("tn", (transposed(a, True), transposed(b, True)))):
        d = torch.randn(11, 72, device=device)
        reference = Reference(x, w, addend=d.clone())
        getattr(deep_gemm, f"fp8_gemm_{function}")(*given, d, d, **recipe)
        verdict = reference.check(d, FP32_SUMS)
        assert verdict.passed, verdict


@pytest.mark.parametrize("accumulate", [False, True])
def test_the_cublas_baseline(device, accumulate):
    a, _, b, _ = product(device)
    d = torch.randn(5, 192, device=device).to(torch.float32 if accumulate else torch.bfloat16)
    reference = Reference(a.double(), b.double(), addend=d.clone() if accumulate else None)
    deep_gemm.cublaslt_gemm_nt(a, b, d, c=d if accumulate else None)
    verdict = reference.check(d, FP8_TENSOR_CORES)
    assert verdict.passed, verdict
    with pytest.raises(ng.InvalidArgumentError, match=r"d has shape \[2, 5, 192\]"):
        deep_gemm.cublaslt_gemm_nt(a, b, d.expand(2, -1, -1))


def test_packed_scales_per_row_need_no_recipe(device):
    x, x_scale, w, _ = product(device)
    w_scale = pack_ue8m0(torch.randint(118, 123, (192, 3))).to(device)
    d = torch.empty(5, 192, device=device)
    deep_gemm.fp8_gemm_nt((x, x_scale), (w, w_scale), d)
    assert_product(d, x, x_scale, w, w_scale)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (1, {}, "sfb.* 192 entries"),
        (128, {"recipe": (1, 1, 128)}, "sfb.* 2 entries"),
        (1, {"recipe": (1, 1, 64)}, r"recipe is \(1, 1, 64\)"),
        (1, {"recipe": (1, 1, 32)}, r"in a, scale has shape \[5, 3\].* \[5, 12\]"),
        (128, {"recipe": (1, 32, 32)}, "sfb.* 2 entries.* needs 6"),
        (128, {"recipe_a": (128, 128), "recipe_b": (128, 128)}, "recipe_a is"),
        (1, {"recipe_a": (1, 128), "recipe_b": (1, 32)}, "recipe_b is"),
        (128, {"recipe_a": (1, 128)}, "together"),
        (1, {"recipe": (1, 1, 128), "recipe_a": (1, 128), "recipe_b": (1, 128)}, "without recipe"),
        (128, {"c": torch.zeros(5, 191)}, "addend has shape.*addend is c"),
    ],
)
def test_a_bad_call_leaves_d_alone(rows, options, message):
    x, x_scale, w, w_scale = product("cpu", rows_per_w_scale=rows)
    d = torch.zeros(5, 192)
    with pytest.raises(RuntimeError, match=message):
        deep_gemm.fp8_gemm_nt((x, x_scale), (w, w_scale), d, **options)
    assert not d.any()


def in_fp4(rows, k, depth, device, packed=False):
    """Codes and scales as DeepGEMM's tests make them, and their values."""
    x = torch.randn(rows, k, generator=torch.Generator().manual_seed(rows))
    codes, scale = per_token_cast_to_fp4(x, True, depth)
    ones = torch.full((rows, k // 32), 127)
    values = decode_mxfp4(codes.view(torch.uint8), ones) * scale.repeat_interleave(depth, 1)[:, :k]
    scale = per_token_cast_to_fp4(x, True, depth, True)[1] if packed else scale
    return (codes.to(device), scale.to(device)), values.to(device)


@pytest.mark.parametrize(
    ("a_is_fp4", "depths", "packed", "layout"),
    [
        (False, (128, 32), False, "nt"),
        (False, (128, 32), True, "nn"),
        (False, (32, 32), True, "nt"),
        (False, (128, 128), False, "nn"),
        (True, (32, 32), False, "nt"),
    ],
)
def test_fp4_operands(device, a_is_fp4, depths, packed, layout):
    (codes, scale), weights = in_fp4(40, 352, depths[1], device, packed)
    if a_is_fp4:
        a, tokens = in_fp4(5, 352, depths[0], device)
    else:
        a = per_token_cast_to_fp8(torch.randn(5, 352, device=device), False, depths[0])
        tokens = decode_blocks(*a, (1, depths[0]))
    b = (codes, scale) if layout == "nt" else (transpose_packed_fp4(codes), scale.T)
    d, recipes = torch.ones(5, 40, device=device), [(1, depth) for depth in depths]
    reference = Reference(tokens, weights, addend=d.clone())
    getattr(deep_gemm, f"fp8_fp4_gemm_{layout}")(a, b, d, d, None, *recipes)
    verdict = reference.check(d, FP8_TENSOR_CORES)
    assert verdict.passed, verdict


def test_fp4_experts(device):
    (codes, scale), weights = in_fp4(48, 96, 32, device)
    a, d = per_token_cast_to_fp8(torch.randn(6, 96, device=device), True), torch.zeros(6, 24)
    b, d = (codes.view(2, 24, 48), scale.view(2, 24, 3)), d.to(device)
    groups = torch.tensor([1, 1, 0, 0, 0, 1], dtype=torch.int32, device=device)
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(a, b, d, groups, None, (1, 128), (1, 32))
    tokens = decode_blocks(*a).unsqueeze(1)
    verdict = Reference(tokens, weights.view(2, 24, 96)[groups]).check(d[:, None], FP8_TENSOR_CORES)
    assert verdict.passed, verdict


def test_fp4_scales_are_never_rounded():
    (codes, scale), _ = in_fp4(8, 64, 32, "cpu")
    a = per_token_cast_to_fp8(torch.ones(2, 64), True, 32)
    with pytest.raises(RuntimeError, match="power of two"):
        deep_gemm.fp8_fp4_gemm_nt(a, (codes, scale * 1.5), torch.zeros(2, 8), recipe=(1, 1, 32))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 128), (4, 0, 128), (4, 8, 0)])
def test_an_empty_product_ignores_the_scales_but_checks_the_rest(device, m, n, k):
    a, b = (ones(m, k, device), torch.empty(0)), (ones(n, k, device), torch.empty(0))
    c, d = torch.randn(m, n, device=device), torch.ones(m, n, device=device)
    deep_gemm.fp8_gemm_nt(a, b, d)
    assert not d.any()
    deep_gemm.fp8_gemm_nt(a, b, d, c)
    assert torch.equal(d, c)
    with pytest.raises(RuntimeError, match="out has shape"):
        deep_gemm.fp8_gemm_nt(a, b, torch.ones(m + 1, n, device=device))


def test_the_number_of_sms(device):
    count = deep_gemm.get_num_sms()
    assert count == ng.device_info("cuda" if torch.cuda.is_available() else "h100").sm_count
    odd = (count - 2) | 1
    deep_gemm.set_num_sms(odd)
    for bad in (-1, count + 1):
        with pytest.raises(RuntimeError, match=f"is {bad};"):
            deep_gemm.set_num_sms(bad)
    assert deep_gemm.get_num_sms() == ng.settings().num_sms == odd

    operands, d = product(device), torch.empty(5, 192, device=device)
    deep_gemm.fp8_gemm_nt(operands[:2], operands[2:], d)
    assert_product(d, *operands)
    deep_gemm.set_num_sms(0)
    assert deep_gemm.get_num_sms() == count


def test_dependent_launch():
    assert deep_gemm.get_pdl() is False
    deep_gemm.set_pdl(True)
    assert deep_gemm.get_pdl() is ng.settings().dependent_launch is True


@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_tokenspeeds_acceptance_case(device, use_ue8m0):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 128, 256, generator=generator).bfloat16().to(device)
    x, x_scale = per_token_cast_to_fp8(a, use_ue8m0=use_ue8m0, gran_k=128)
    w, w_scale = per_block_cast_to_fp8(b, use_ue8m0=use_ue8m0, gran_k=128)
    out = deep_gemm_mm_fp8_blockscale(x, w, x_scale, w_scale, torch.bfloat16, block_size=[128, 128])
    assert calc_diff(out, a.float() @ b.float().T) < 0.001
    assert_product(out, x, x_scale, w, w_scale)


@pytest.mark.parametrize("dtype", OUT_DTYPES)
@pytest.mark.parametrize("alpha", [0.375, torch.tensor([0.375])])
def test_tokenspeed_applies_alpha_and_rounds_once(device, alpha, dtype):
    x, x_scale, w, w_scale = product(device)
    out = torch.empty(5, 192, dtype=dtype, device=device)
    result = deep_gemm_mm_fp8_blockscale(
        x, w, x_scale, w_scale, dtype, alpha=alpha, out=out, enable_pdl=True
    )
    assert result is out and deep_gemm.get_pdl()
    assert_product(out, x, x_scale, w, w_scale, alpha=0.375)


@pytest.mark.parametrize(
    "change", [{"A_scales": None}, {"block_size": [1, 32]}, {"alpha": torch.ones(192)}]
)
def test_tokenspeed_refuses_what_it_cannot_apply(change):
    names = ("A", "A_scales", "B", "B_scales")
    arguments = dict(zip(names, product("cpu"), strict=True)) | change
    with pytest.raises(RuntimeError, match=f"^{next(iter(change))} is"):
        deep_gemm_mm_fp8_blockscale(**arguments, out_dtype=torch.bfloat16)
