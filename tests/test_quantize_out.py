"""The conversions write into given tensors, and NVFP4's scales remember their layout."""

import pytest
import torch

import narrowgemm as ng
import nvfp4_reference
import quantize_reference
from narrowgemm.compat import flashinfer
from public_calls import assert_same

FP8 = torch.float8_e4m3fn
SHAPES = [(5, 160), (2, 5, 160), (2, 3, 5, 160)]


def blank(like, device, strided=False):
    """Strided, its dimensions are stored in reverse order, with gaps."""
    if not strided:
        return torch.full(like.shape, 7, device=device).to(like.dtype)
    stored = torch.full((*like.shape[::-1], 2), 7, device=device).to(like.dtype)
    return stored[..., 0].permute(tuple(reversed(range(like.ndim))))


def assert_written(results, out, expected):
    assert all(result is given for result, given in zip(results, out, strict=True))
    assert_same(tuple(each.cpu() for each in out), tuple(expected))


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("granularity", ["block", "group", "row", "tensor"])
def test_fp8(device, granularity, shape, strided):
    x = torch.randn(shape)
    expected = quantize_reference.quantize(x, granularity, 128)
    out = tuple(blank(each, device, strided) for each in expected)
    assert_written(ng.quantize_fp8(x.to(device), granularity, out=out), out, expected)
    values = quantize_reference.dequantize(*expected, granularity, 128).half()
    target = blank(values, device, strided)
    assert_written([ng.dequantize_fp8(*out, granularity, out=target)], [target], [values])


@pytest.mark.parametrize("shape", [(), (160,), *SHAPES], ids=str)
def test_fp8_with_a_given_scale(device, shape):
    x, scale = torch.randn(shape), torch.tensor([0.25])
    expected, given = (quantize_reference.encode(x * 4), scale), scale.to(device)
    for second in (given, blank(scale, device)):
        out = blank(expected[0], device, strided=True), second
        assert_written(ng.quantize_fp8(x.to(device), "tensor", scale=given, out=out), out, expected)


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("layout", nvfp4_reference.LAYOUTS)
def test_nvfp4(device, layout, shape, strided):
    x = torch.randn(shape)
    codes, linear = nvfp4_reference.quantize(x, 64.0)
    expected = codes, nvfp4_reference.tile(linear, layout)
    out = tuple(blank(each, device, strided) for each in expected)
    assert_written(ng.quantize_nvfp4(x.to(device), 64.0, layout=layout, out=out), out, expected)

    target = blank(expected[1], device, strided)
    result = ng.convert_nvfp4_scales(linear.to(device), shape, "linear", layout, out=target)
    assert_written([result], [target], expected[1:])

    pair, target = (out[0], out[1].contiguous()), blank(x, device, strided)
    values = ng.dequantize_nvfp4(*pair, 64.0, layout=layout).cpu()
    result = ng.dequantize_nvfp4(*pair, 64.0, layout=layout, out=target)
    assert_written([result], [target], [values])


def test_nvfp4_into_torchs_own_dtypes_and_flat_scales(device):
    x = torch.randn(2, 3, 5, 32, device=device)
    codes, scale = ng.quantize_nvfp4(x, 64.0)
    out = torch.zeros_like(codes).view(torch.float4_e2m1fn_x2), torch.zeros_like(scale).view(FP8)
    ng.quantize_nvfp4(x, 64.0, out=(out[0], out[1].flatten()))
    assert_same(tuple(each.view(torch.uint8) for each in out), (codes, scale))


def _within(memory, like):
    return memory.view(-1).view(like.dtype)[: like.numel()].view(like.shape)


SPOILED = {
    "a pair": lambda x, codes, scale: codes,
    "codes has shape": lambda x, codes, scale: (codes.transpose(0, 1), scale),
    "scale has shape": lambda x, codes, scale: (codes, scale.transpose(0, 1)),
    "codes has dtype": lambda x, codes, scale: (codes.half(), scale),
    "scale has dtype": lambda x, codes, scale: (codes, scale.half()),
    "codes overlaps x": lambda x, codes, scale: (_within(x, codes), scale),
    "scale overlaps x": lambda x, codes, scale: (codes, _within(x, scale)),
    "overlaps (codes|scale)": lambda x, codes, scale: (codes, _within(codes, scale)),
    "codes overlaps itself": lambda x, codes, scale: (codes[:1].expand_as(codes), scale),
}


@pytest.mark.parametrize("message", SPOILED)
@pytest.mark.parametrize("shape", [(130, 512), (2, 3, 130, 512)], ids=str)
@pytest.mark.parametrize("call", [(ng.quantize_fp8, "group"), (ng.quantize_nvfp4, 1.0)])
def test_a_wrong_out_is_refused_before_anything_is_written(device, call, shape, message):
    (quantize, argument), x = call, torch.full(shape, 7.0, device=device)
    codes, scale = (blank(each, device) for each in quantize(x, argument))
    with pytest.raises(RuntimeError, match=message):
        quantize(x, argument, out=SPOILED[message](x, codes, scale))
    assert all((each.float() == 7).all() for each in (x, codes, scale))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("layout", ["linear", "8x4"])
def test_scales_of_another_layout_and_the_same_shape_are_refused(device, layout, inference):
    with torch.inference_mode(inference):
        x, one = torch.randn(128, 64, device=device), torch.ones(1, device=device)
        codes, tiled = ng.quantize_nvfp4(x, 1.0)
        _, scale = ng.quantize_nvfp4(x, 1.0, layout=layout)
        assert scale.shape == tiled.shape
        for call in (
            lambda: ng.dequantize_nvfp4(codes, scale),
            lambda: ng.nvfp4_gemm(codes, scale, codes, tiled),
            lambda: ng.nvfp4_gemm(x.half(), None, codes, scale),
            lambda: ng.convert_nvfp4_scales(scale, x.shape, "128x4", "linear"),
            lambda: flashinfer.mm_fp4(codes, codes.T, scale, tiled.T),
            lambda: flashinfer.fp4_gemm(codes, codes, tiled, scale, one, x @ x.T, one[:0], 0),
            lambda: ng.nn.Nvfp4Linear(codes, tiled, one),
        ):
            with pytest.raises(RuntimeError, match=r"was written in the .* layout"):
                call()


def test_scales_that_are_written_again_lose_their_old_layout(device):
    x = torch.randn(128, 64, device=device)
    expected = ng.dequantize_nvfp4(*ng.quantize_nvfp4(x, 1.0))
    codes, scale = ng.quantize_nvfp4(x, 1.0, layout="linear")
    scale.copy_(ng.convert_nvfp4_scales(scale, x.shape, "linear", "128x4"))
    assert_same(ng.dequantize_nvfp4(codes, scale), expected)
    ng.quantize_nvfp4(x, 1.0, layout="8x4", out=(codes, scale))
    assert_same(ng.dequantize_nvfp4(codes, scale, layout="8x4"), expected)
