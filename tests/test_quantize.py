"""`quantize_fp8` and `dequantize_fp8` as a caller meets them."""

import math
import re

import pytest
import torch

import narrowgemm as ng
import quantize_reference as reference
from quantize_reference import FP8, assert_same_bits, assert_same_result, random_values

GRANULARITIES = ["block", "group", "row", "tensor"]
BF16 = torch.bfloat16


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_any_rank_and_empty_tensors(device, granularity):
    shapes = [(5, 200), (2, 130, 40), (2, 3, 1, 2, 130), (0, 128), (3, 0), (0, 4, 8), (2, 0, 1, 8)]
    shapes += [(300,)] * (granularity != "block") + [()] * (granularity == "tensor")
    for shape in shapes:
        x = random_values(shape, BF16)
        codes, scale = ng.quantize_fp8(x.to(device), granularity)
        assert codes.is_contiguous()
        assert_same_result((codes, scale), reference.quantize(x, granularity), shape)
        out = ng.dequantize_fp8(codes, scale, granularity)
        assert_same_bits(out, reference.dequantize(codes, scale, granularity), shape)


def test_keywords_reach_the_kernel(device):
    x = random_values((70, 100), torch.float16).t()
    result = ng.quantize_fp8(x.to(device), "block", block_size=32, pow2_scales=True)
    assert_same_result(result, reference.quantize(x, "block", 32, pow2=True))
    out = ng.dequantize_fp8(*result, "block", block_size=32, out_dtype=BF16)
    assert_same_bits(out, reference.dequantize(*result, "block", 32, BF16))


def test_broadcast_input(device):
    x = random_values((1, 256), BF16).to(device).expand(5, 256)
    assert_same_result(ng.quantize_fp8(x, "group"), reference.quantize(x, "group"))


@pytest.mark.parametrize("shape", [(5, 384), (2, 3, 384), (3, 1, 2, 384)])
def test_group_scales_have_the_layout_of_the_gemm(device, shape):
    _, scale = ng.quantize_fp8(torch.ones(shape, device=device), "group")
    assert scale.view(-1, 3).stride() == (1, 8)


def test_a_given_scale_is_kept_and_saturates(device):
    scale = torch.tensor([0.5], device=device)
    x = torch.tensor([[1.0, -1000.0, math.inf]], device=device)
    codes, returned = ng.quantize_fp8(x, "tensor", scale=scale)
    assert returned is scale
    assert scale.item() == 0.5
    assert codes.float().tolist() == [[2, -448, 448]]


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_zeros_stay_zeros(device, granularity):
    x = torch.zeros(256, 256, dtype=BF16, device=device)
    x[200, 3] = 1
    codes, scale = ng.quantize_fp8(x, granularity)
    assert scale.isfinite().all()
    assert torch.equal(ng.dequantize_fp8(codes, scale, granularity, out_dtype=BF16), x)


@pytest.mark.parametrize("granularity", ["group", "row"])
@pytest.mark.parametrize("bad", [3e38, math.inf, math.nan])
def test_a_bad_row_spoils_no_other(device, granularity, bad):
    x = random_values((8, 256), BF16).to(device)
    x[7] = bad
    codes, scale = ng.quantize_fp8(x, granularity)
    assert_same_result((codes[:7], scale[:7]), reference.quantize(x[:7], granularity))


X = torch.ones(4, 256)
CODES = torch.ones(4, 256).to(FP8)
ONE = torch.ones(())
OPS = torch.ops.narrowgemm


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("granularity is 'token'", lambda: ng.quantize_fp8(X, "token")),
        ("block_size is 48", lambda: ng.quantize_fp8(X, "block", block_size=48)),
        ("block_size is 0", lambda: ng.quantize_fp8(X, "group", block_size=0)),
        ("x has shape [256]", lambda: ng.quantize_fp8(X[0], "block")),
        ("x has shape []", lambda: ng.quantize_fp8(ONE, "row")),
        ("x has dtype int32", lambda: ng.quantize_fp8(X.int(), "row")),
        ("x has dtype", lambda: ng.quantize_fp8(X.double(), "row")),
        ('granularity is "row"', lambda: ng.quantize_fp8(X, "row", scale=ONE)),
        ("pow2_scales is", lambda: ng.quantize_fp8(X, "tensor", scale=ONE, pow2_scales=True)),
        ("scale is 0.5", lambda: ng.quantize_fp8(X, "tensor", scale=0.5)),
        ("scale has 2 elements", lambda: ng.quantize_fp8(X, "tensor", scale=torch.ones(2))),
        ("scale has dtype float16", lambda: ng.quantize_fp8(X, "tensor", scale=ONE.half())),
        ('kernel is "none"', lambda: ng.quantize_fp8(X, "row", kernel="none")),
        ("codes has dtype float32", lambda: ng.dequantize_fp8(X, ONE, "tensor")),
        ("should be [4, 2]", lambda: ng.dequantize_fp8(CODES, torch.ones(2, 4), "group")),
        ("should be [1, 2]", lambda: ng.dequantize_fp8(CODES, torch.ones(4, 2), "block")),
        ("scale has 1 dimension", lambda: ng.dequantize_fp8(CODES, torch.ones(4), "row")),
        ("out_dtype is", lambda: ng.dequantize_fp8(CODES, ONE, "tensor", out_dtype=torch.int8)),
        (
            "scale has shape [4, 1, 1, 1]",
            lambda: ng.dequantize_fp8(CODES.view(2, 2, 1, 256), torch.ones(4, 1, 1, 1), "row"),
        ),
    ],
)
def test_bad_arguments_are_named(message, call):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        call()


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("granularity is 4", lambda a: {"granularity": 4}),
        ("block_size is 512", lambda a: {"block_size": 512}),
        ("rule is 3", lambda a: {"rule": 3}),
        ("scale is given", lambda a: {"rule": 2}),
        ("pow2_scales is set", lambda a: {"rule": 2, "granularity": 3, "pow2_scales": True}),
        ("x has 4 dimensions", lambda a: {"x": a["x"][None, None]}),
        ("codes has shape [3, 256]", lambda a: {"codes": a["codes"][:3]}),
        ("scale has shape [4, 1]", lambda a: {"scale": a["scale"][:, :1]}),
        ("scale overlaps x", lambda a: {"scale": a["x"][:, :2]}),
        ("scale overlaps itself", lambda a: {"scale": a["scale"][:1].expand(4, 2)}),
        ("codes overlaps x", lambda a: {"codes": a["x"].view(FP8)[:, :256]}),
    ],
)
def test_a_refused_call_writes_nothing(device, message, change):
    tensors = {"x": X, "codes": CODES, "scale": torch.ones(4, 2)}
    tensors = {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
    arguments = {**tensors, "granularity": 1, "block_size": 128, "rule": 0, "pow2_scales": False}
    with pytest.raises(RuntimeError, match=re.escape(message)):
        OPS.quantize_fp8(**{**arguments, **change(arguments)})
    assert all((tensor.float() == 1).all() for tensor in tensors.values())


@pytest.mark.gpu
def test_a_scale_on_another_device_is_refused():
    with pytest.raises(RuntimeError, match="scale is on cpu"):
        ng.quantize_fp8(X.cuda(), "tensor", scale=ONE)


def every_form(x, scale):
    results = [ng.quantize_fp8(x, granularity) for granularity in GRANULARITIES]
    outs = [ng.dequantize_fp8(*pair, g) for pair, g in zip(results, GRANULARITIES, strict=True)]
    return [*sum(results, ()), *outs, ng.quantize_fp8(x, "tensor", scale=scale)[0]]


def test_compiles_as_one_graph_with_any_number_of_rows(device):
    compiled = torch.compile(every_form, fullgraph=True, backend="aot_eager")
    scale = torch.tensor(0.1, device=device)
    for rows in (5, 131):
        x = random_values((rows, 264), BF16).to(device)
        for actual, expected in zip(compiled(x, scale), every_form(x, scale), strict=True):
            assert_same_bits(actual, expected)
            assert actual.stride() == expected.stride()


@pytest.mark.gpu
@pytest.mark.parametrize("dependent_launch", [False, True])
def test_a_cuda_graph_reads_its_inputs_at_replay(dependent_launch):
    x = torch.zeros(131, 264, dtype=BF16, device="cuda")
    scale = torch.ones((), device="cuda")
    graph = torch.cuda.CUDAGraph()
    with ng.configure(dependent_launch=dependent_launch), torch.cuda.graph(graph):
        results = every_form(x, scale)
    for seed in (1, 2):
        x.copy_(random_values(x.shape, BF16, seed) / 10**seed)
        scale.fill_(0.01 * seed)
        graph.replay()
        for actual, expected in zip(results, every_form(x.cpu(), scale.cpu()), strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_ordinary_calls_move_whole_chunks_on_a_gpu(granularity, dtype):
    for shape in ((1, 7168), (577, 2048)):
        plan = ng.explain(
            ng.quantize_fp8, torch.empty(shape, dtype=dtype), granularity, device="h100"
        )
        assert "vector=1" in plan.label
        assert (plan.scratch_bytes > 0) == (granularity == "tensor")
