"""MXFP4, INT4 and MXFP8: their operands, their quantisers, and what is hard about their GEMMs."""

import copy
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

import narrowgemm as ng
from matmul_cases import BF16, FP16, FP32, Int4, build, groups_of, on_each_family
from narrowgemm._checker import (
    FP8_TENSOR_CORES,
    FP32_SUMS,
    Reference,
    decode_blocks,
    decode_int4,
    decode_mxfp4,
)
from nvfp4_reference import LAYOUTS, nearest_code, pack, tile
from sweep import best_and_worst

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

KINDS = {
    "mxfp4": {"format": "mxfp4"},
    "int4": {"format": "int4", "group_size": 32},
    "int4_zeros": {"format": "int4", "group_size": -1, "symmetric": False},
    "mxfp8": {"format": "mxfp8"},
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def values(*shape, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def hexadecimal(text, repeat=1):
    return torch.tensor([list(bytes.fromhex(text * repeat))], dtype=torch.uint8)


def mxfp4(codes, scale, device="cpu"):
    return ng.Operand(codes, scale, "mxfp4", scale_layout="linear").to(device).to_layout("128x4")


def int4(codes, scale, zero_point=None, device="cpu"):
    size = 2 * codes.shape[-1] // scale.shape[-1]
    extras = {"scale_layout": "linear", "group_size": size, "zero_point": zero_point}
    return ng.Operand(codes, scale, "int4", **extras).to(device).to_layout("128x4")


def results(family, x, w):
    """The product, from each of the family's kernels."""
    x, out = x.to(family.device), torch.empty(len(x), len(w), device=family.device)
    plan = ng.explain(ng.matmul, x, w, out=out)
    labels = [each.label for each in plan.candidates if each.label.startswith(family.name)]
    if not labels:
        pytest.skip("the family has no kernel for these formats")
    for label in best_and_worst(labels):
        yield label, ng.matmul(x, w, out=out.fill_(-77), kernel=label).cpu()


def test_bytes_mean_what_checkpoints_say():
    w = mxfp4(hexadecimal("21f7", 8), hexadecimal("7c"))
    assert w.dequantize()[0, :4].tolist() == [0.0625, 0.125, 0.75, -0.75]
    w = int4(hexadecimal("1073a8f9", 4), torch.tensor([[0.5]], dtype=FP16))
    assert w.dequantize()[0, :8].tolist() == [-4, -3.5, -2.5, -0.5, 0, 1, 0.5, 3.5]
    w = ng.Operand(hexadecimal("38c47e01").view(torch.float8_e4m3fn), hexadecimal("78"), "mxfp8")
    assert w.dequantize()[0].tolist() == [2**-7, -3 * 2**-7, 3.5, 2**-16]


def test_every_mxfp4_code_and_scale_is_dequantised():
    codes = pack(torch.arange(32).remainder(16).expand(256, 32))
    scale = torch.arange(256, dtype=torch.uint8)[:, None]
    found = mxfp4(codes, scale.view(torch.float8_e8m0fnu)).dequantize()
    torch.testing.assert_close(
        found, decode_mxfp4(codes, scale).float(), rtol=0, atol=0, equal_nan=True
    )


@on_each_family("mx_bf16", "mx_fp16", "mx_fp8")
@pytest.mark.parametrize("tokens", [8, 40])
def test_every_mxfp4_code_and_scale_is_multiplied(family, pair, tokens):
    """Row e has scale e in its second block, between blocks of zeros under extreme scales."""
    codes = pack(torch.cat([torch.zeros(32), torch.arange(32) % 16, torch.full([32], 8)]).byte())
    scale = torch.tensor([[254, e, 0] for e in range(256)], dtype=torch.uint8)
    w = mxfp4(codes.repeat(256, 1), scale, family.device)
    x = torch.zeros(tokens, 96, dtype=FP16 if pair == "mx_fp16" else BF16)
    x[:, :32] = x[:, 64:] = 1024
    x[range(tokens), [32 + 7 * token % 32 for token in range(tokens)]] = 1
    wanted = (x.double() @ decode_mxfp4(codes.repeat(256, 1), scale).T).float()
    x = ng.quantize(x, "fp8-group", pow2_scales=True) if pair == "mx_fp8" else x
    rows = [*range(253), 255]  # Above these, some weights are beyond float32.
    for label, out in results(family, x, w):
        torch.testing.assert_close(
            out[:, rows], wanted[:, rows], rtol=0, atol=2**-126, equal_nan=True, msg=label
        )


@on_each_family("mx_bf16", "mx_fp16", "mx_fp8")
@pytest.mark.parametrize(("small", "wanted"), [("73", 0.01171875), ("70", 3 * 2**-11)])
def test_a_block_far_below_its_row_is_not_rounded_again(family, pair, small, wanted):
    w = mxfp4(hexadecimal("77" * 16 + "33" * 16), hexadecimal("7f" + small), family.device)
    x = torch.arange(64).ge(32).to(FP16 if pair == "mx_fp16" else BF16)[None]
    x = ng.quantize(x, "fp8-group", pow2_scales=True) if pair == "mx_fp8" else x
    for label, out in results(family, x, w):
        assert out.item() == wanted, label


@on_each_family("mx_fp8")
def test_the_padding_of_scales_changes_no_bit(family, pair):
    x = ng.quantize(values(5, 256), "fp8-group")
    w = ng.quantize(values(21, 256), "mxfp4")
    is_padding = tile(torch.zeros(21, 8, dtype=torch.uint8), "128x4", 1).bool()
    far_apart = (torch.arange(w.scale.numel()) % 2 * 200).byte().view_as(w.scale)
    spoilt = ng.Operand(
        w.codes, far_apart.where(is_padding, w.scale), "mxfp4", scale_layout="128x4"
    )
    both = [results(family, x, each.to(family.device)) for each in (w, spoilt)]
    for (label, wanted), (_, out) in zip(*both, strict=True):
        assert torch.equal(out, wanted), label


@on_each_family("mxfp8")
@pytest.mark.parametrize("tokens", [5, 70])
def test_every_mxfp8_scale_is_multiplied(family, pair, tokens):
    """Row e has scale e in block e % 4, and x has a scale for each token and block."""
    rows, ones = torch.arange(256), torch.ones(256, 128).to(torch.float8_e4m3fn)
    codes = (torch.arange(128) == 32 * (rows[:, None] % 4)).to(ones.dtype)
    scale = torch.full((256, 4), 127, dtype=torch.uint8)
    scale[rows, rows % 4] = rows.byte()
    x = ng.Operand(
        ones[:tokens], 0.5 ** (torch.arange(4.0 * tokens) % 7).view(-1, 4), "fp8-group32"
    )
    wanted = (x.dequantize().double() @ decode_blocks(codes, scale, (1, 32)).T).float()
    for label, out in results(family, x, ng.Operand(codes, scale, "mxfp8").to(family.device)):
        torch.testing.assert_close(out, wanted, rtol=0, atol=0, equal_nan=True, msg=label)


@on_each_family("mx_bf16")
def test_k_may_end_inside_a_word_of_scales(family, pair):
    codes, scale = hexadecimal("22", 1440).repeat(9, 1), hexadecimal("7f", 90).repeat(9, 1)
    for label, out in results(
        family, torch.ones(3, 2880, dtype=BF16), mxfp4(codes, scale, family.device)
    ):
        assert out.eq(2880).all(), label


@on_each_family("int4_bf16")
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_an_int4_weight_is_never_rounded_to_16_bits(family, pair, dtype):
    w = int4(hexadecimal("ff", 16), torch.tensor([[1.0078125]], dtype=BF16), None, family.device)
    for label, out in results(family, torch.eye(32, dtype=dtype), w):
        assert out.eq(7.0546875).all(), label


@on_each_family("int4_bf16")
@pytest.mark.parametrize("layout", ["128x4", "linear"])
@pytest.mark.parametrize(
    ("x", "w", "k"),
    [
        (BF16, Int4(32, FP16, symmetric=False), 704),
        (FP16, Int4(32, BF16), 2880),
        (BF16, Int4(64, BF16, symmetric=False), 768),
        (FP16, Int4(64, FP16), 704),
        (BF16, Int4(96, FP16, symmetric=False), 384),
        (BF16, Int4(128, FP16, symmetric=False), 1664),
        (FP16, Int4(128, FP16), 1024),
        (BF16, Int4(128, FP32, symmetric=False), 640),
        (BF16, Int4(32, FP32), 352),
        (FP16, Int4(256, BF16, symmetric=False), 1280),
        (BF16, Int4(512, BF16, symmetric=False), 2560),
        (BF16, Int4(2880, BF16, symmetric=False), 2880),
    ],
    ids=str,
)
def test_int4_in_groups_of_any_size(family, pair, layout, x, w, k):
    n = 20 if family.device == "cpu" else 200
    for m in (3, 21):
        problem = build(family.device, (x, w), groups_of("dense", [m]), n, k, layouts=(layout,) * 2)
        family.assert_right(problem, problem.judge(family.name), family.labels(problem))


def test_mxfp4_is_the_nearest_code_under_a_scale_that_clips_below_7(device):
    x = values(3, 40, 96, dtype=FP32) * torch.logspace(-30, 30, 40)[:, None]
    w = ng.quantize(x.to(device), "mxfp4", scale_layout="linear").to("cpu")
    quotients = x.double() / (2.0 ** (w.scale.double() - 127)).repeat_interleave(32, -1)
    amax = quotients.abs().unflatten(-1, (-1, 32)).amax(-1)
    assert ((amax >= 3.5) & (amax < 7)).all()
    assert torch.equal(w.codes, pack(nearest_code(quotients.abs()) | x.signbit().byte() << 3))
    assert torch.equal(ng.quantize(w.dequantize(), "mxfp4").dequantize(), w.dequantize())


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_int4_moves_no_value_by_more_than_half_a_step(device, symmetric, dtype):
    x = ((values(12, 192, dtype=FP32) + 1) * torch.logspace(-7, 4, 12)[:, None]).to(dtype)
    w = ng.quantize(x.to(device), "int4", symmetric=symmetric, scale_layout="linear").to("cpu")
    assert w.group_size == 64 and (w.zero_point is None) == symmetric
    decoded = decode_int4(w.codes, w.scale, w.zero_point)
    assert torch.equal(w.dequantize().double(), decoded)
    groups, step = x.double().unflatten(-1, (-1, 64)), w.scale.double()
    assert ((decoded - x).abs() <= step.repeat_interleave(64, -1) * 0.500001).all()
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    span = 2 * groups.abs().amax(-1) if symmetric else high - low
    assert ((step <= span / 15 * 1.008 + 2**-24) | (span == 0)).all()


def test_mxfp8_takes_the_least_scale_that_does_not_clip(device):
    x = values(5, 96) * torch.logspace(-9, 9, 5, dtype=BF16)[:, None]
    w = ng.quantize(x.to(device), "mxfp8").to("cpu")
    amax = x.double().abs().unflatten(-1, (-1, 32)).amax(-1)
    assert torch.equal(w.scale, (127 + (amax / 448).log2().ceil()).byte())
    steps = (2.0 ** (w.scale.double() - 127)).repeat_interleave(32, -1)
    assert torch.equal(w.codes.float(), (x / steps).to(w.codes.dtype).float())
    assert torch.equal(w.dequantize().double(), decode_blocks(w.codes, w.scale, (1, 32)))


@each_kind
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_zeros_stay_zeros_and_a_bad_value_spoils_only_its_row(kind, bad):
    x = torch.zeros(2, 64)
    x[1, 5] = bad
    found = ng.quantize(x, **kind).dequantize()
    assert not found[0].any() and not found[1, 5].isfinite()


@each_kind
@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (64,), (2, 0, 32), (2, 3, 5, 96)], ids=str)
def test_any_shape(kind, shape):
    w = ng.quantize(values(*shape), **kind)
    assert w.shape == w.dequantize(BF16).shape == shape


@each_kind
def test_a_transposed_weight_gets_rows_that_the_tuned_kernels_read(kind):
    x = values(96, 40).T
    w = ng.quantize(x, **kind)
    assert w.codes.is_contiguous()
    assert torch.equal(w.dequantize(), ng.quantize(x.contiguous(), **kind).dequantize())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_orders_the_bytes_of_scales_and_zero_points(layout):
    x = values(2, 130, 96)
    linear = ng.quantize(x, "int4", group_size=32, symmetric=False, scale_layout="linear")
    w = linear.to_layout(layout)
    assert torch.equal(w.scale.view(torch.uint8), tile(linear.scale.view(torch.uint8), layout))
    assert torch.equal(w.zero_point, tile(linear.zero_point, layout))
    assert torch.equal(w.dequantize(), linear.dequantize())


@each_kind
def test_an_operand_survives_what_a_tensor_does(kind):
    x = values(3, 10, 96)
    w = ng.quantize(x, **kind)
    stacked = ng.Operand.stack(ng.quantize(matrix, **kind) for matrix in x)
    leaves, spec = pytree.tree_flatten(w)
    loaded = pytree.tree_unflatten(leaves, pytree.treespec_loads(pytree.treespec_dumps(spec)))
    for other in (stacked, loaded, copy.deepcopy(w), pickle.loads(pickle.dumps(w)), w.to("cpu")):
        assert repr(other) == repr(w) and torch.equal(other.dequantize(), w.dequantize())
    assert torch.equal(w[[2, 0]].dequantize(), w.dequantize()[[2, 0]])


@pytest.mark.parametrize("kind", ["mxfp4", "int4", "int4_zeros"])
def test_a_layer_meets_the_weights_in_16_bits(device, kind):
    w = ng.quantize(values(40, 96).to(device), **KINDS[kind])
    x, bias = values(2, 3, 96).to(device), values(40).to(device)
    verdict = Reference(x, w.dequantize(), bias=bias).check(ng.linear(x, w, bias=bias), FP32_SUMS)
    assert verdict.passed, verdict
    assert torch.equal(
        torch.compile(ng.linear, fullgraph=True, backend="eager")(x, w), ng.linear(x, w)
    )


@pytest.mark.parametrize("activations", ["fp8-group", "fp8-token"])
def test_mxfp4_meets_fp8_where_the_caller_asks(device, activations):
    x, w = values(5, 288).to(device), ng.quantize(values(40, 288).to(device), "mxfp4")
    reference = Reference(ng.quantize(x, activations).dequantize(), w.dequantize())
    verdict = reference.check(ng.linear(x, w, activations=activations), FP8_TENSOR_CORES)
    assert verdict.passed, verdict


CODES, HALVES = torch.zeros(4, 48, dtype=torch.uint8), torch.ones(4, 3, dtype=FP16)


def linear_int4(scale=HALVES, **rest):
    return ng.Operand(CODES, scale, "int4", **{"scale_layout": "linear", "group_size": 32} | rest)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ng.quantize(values(4, 48), "mxfp4"), "K = 48; .* multiple of 32"),
        (lambda: ng.quantize(values(4, 96), "int4", group_size=64), "group_size is 64; .* K = 96"),
        (lambda: ng.quantize(values(4, 96), "int4", group_size=16), "group_size is 16"),
        (lambda: ng.quantize(values(4, 96), "mxfp4", group_size=32), "group_size is given"),
        (lambda: ng.quantize(values(4, 96), "mxfp4", symmetric=False), "symmetric is False"),
        (lambda: ng.quantize(values(4, 96), "mxfp4", global_scale=2.0), "global_scale is given"),
        (lambda: ng.Operand(CODES, HALVES, "mxfp4", scale_layout="linear"), "float8_e8m0fnu or"),
        (lambda: ng.Operand(CODES, HALVES.byte(), "mxfp4"), "scale_layout is None"),
        (lambda: linear_int4(group_size=None), "group_size is None"),
        (lambda: linear_int4(HALVES.double()), "bfloat16 or float16"),
        (lambda: linear_int4(group_size=96), r"scale has shape \[4, 3\]; .* \[4, 1\]"),
        (lambda: linear_int4(zero_point=HALVES), "zero_point has dtype"),
        (lambda: linear_int4(zero_point=CODES), "zero_point has shape"),
        (lambda: ng.matmul(linear_int4(), linear_int4()), "x should be a 16-bit tensor"),
        (
            lambda: ng.linear(values(1, 96), linear_int4(), activations="fp8-group"),
            "should be None",
        ),
    ],
)
def test_a_mistake_is_named(call, words):
    with pytest.raises((ng.InvalidArgumentError, ng.UnsupportedError), match=words):
        call()
