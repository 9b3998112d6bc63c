"""Scales in `float8_e8m0fnu` count as their float32 values."""

import pytest
import torch

import narrowgemm as ng
from narrowgemm.compat import deep_gemm
from public_calls import as_tuple, assert_same, copies, public_call

E8M0 = torch.float8_e8m0fnu


def e8m0(scale):
    """From float32 powers of two."""
    return (scale.view(torch.int32) >> 23).to(torch.uint8).view(E8M0)


@pytest.mark.parametrize(
    "name",
    [
        *("fp8_block_gemm", "fp8_scaled_gemm", "fp8_grouped_gemm", "fp8_experts", "dequantize_fp8"),
        *("quantize_fp8-static", "deep_gemm", "deep_gemm-grouped", "tokenspeed"),
    ],
)
def test_functions(device, name):
    function, arguments = public_call(name, device)
    expected = function(**copies(arguments))
    narrow = {key: e8m0(tensor) for key, tensor in arguments.items() if key.endswith("scale")}
    for change in (narrow, *({key: tensor} for key, tensor in narrow.items())):
        result = function(**copies(arguments) | change)
        assert_same(as_tuple(result)[0], as_tuple(expected)[0])


@pytest.mark.parametrize("name", ["Fp8BlockLinear", "Fp8ScaledLinear", "Fp8Experts"])
def test_modules(device, name):
    layer, arguments = public_call(name, device)
    buffers = [each if each.itemsize == 1 else e8m0(each) for each in layer.buffers()]
    twin = type(layer)(*buffers, *layer.parameters())
    assert_same(twin(**arguments), layer(**arguments))
    assert_same(tuple(twin.state_dict().values()), tuple(layer.state_dict().values()))


def test_every_byte(device):
    scale = torch.arange(256, dtype=torch.uint8, device=device).view(E8M0)[:, None]
    expected = torch.tensor([*(2.0 ** (e - 127) for e in range(255)), torch.nan], device=device)
    codes = torch.ones(256, 1, device=device).to(torch.float8_e4m3fn)
    assert_same(ng.dequantize_fp8(codes, scale, "row")[:, 0], expected)
    one = torch.ones(1, 1, device=device)
    product = ng.fp8_block_gemm(codes, scale, codes[:1], one, out_dtype=torch.float32)
    assert_same(product[:, 0], expected)

    assert_same(deep_gemm.get_mn_major_tma_aligned_tensor(scale)[:, 0], expected)
    wide = deep_gemm.transform_sf_into_required_layout(scale, 256, 128, (1, 128))
    assert_same(wide[:, 0], expected)
    packed = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scale)
    assert packed[:, 0].tolist() == list(range(256))


def test_compiled(device):
    torch.compiler.reset()
    function, arguments = public_call("fp8_block_gemm", device)
    narrow = arguments | {key: e8m0(arguments[key]) for key in ("x_scale", "w_scale")}
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same(compiled(**narrow), function(**arguments))
