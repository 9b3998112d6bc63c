"""The quantisers under the names of DeepGEMM and AngelSlim, each with its own convention."""

import math
import re

import pytest
import torch

import quantize_reference as reference
from narrowgemm.compat import deep_gemm
from narrowgemm.compat.angelslim import fp8_per_block_quant_triton
from quantize_reference import DTYPES, assert_same_bits, assert_same_result, from_bits

NAN = math.nan
FLOOR = from_bits(0x346FACAD)
ONE_448TH = from_bits(0x3B124925)
CASTS = {"group": deep_gemm.per_token_cast_to_fp8, "block": deep_gemm.per_block_cast_to_fp8}

# A block, then its scale and codes under DeepGEMM, DeepGEMM with UE8M0, and AngelSlim.
WORKED = [
    ([0], (FLOOR, [0]), (2**-22, [0]), (1, [0])),
    ([1e-6], (FLOOR, [4.5]), (2**-22, [4]), (2.2321429e-9, [448])),
    ([1, 0.3], (ONE_448TH, [448, 128]), (2**-8, [256, 80]), (ONE_448TH, [448, 128])),
    ([448], (1, [448]), (1, [448]), (1, [448])),
    ([449], (1.0022322, [448]), (2, [224]), (1.0022322, [448])),
    ([3], (from_bits(0x3BDB6DB8), [448]), (2**-7, [384]), (from_bits(0x3BDB6DB7), [448])),
    ([13, 9.75], (13 * ONE_448TH, [448, 320]), (2**-5, [416, 320]), (13 / 448, [448, 320])),
    ([NAN, 1], (NAN, [NAN, NAN]), (2.0**127, [NAN, 0]), (NAN, [NAN, NAN])),
    ([224 * 2**-149], (FLOOR, [0]), (2**-22, [0]), (1, [0])),
    ([600 * 2**-149], (FLOOR, [0]), (2**-22, [0]), (2**-149, [448])),
]


@pytest.mark.parametrize(("block", "plain", "ue8m0", "angelslim"), WORKED)
def test_worked_numbers(device, block, plain, ue8m0, angelslim):
    x = torch.tensor([block], dtype=torch.float32, device=device)
    results = [(fp8_per_block_quant_triton(x), angelslim)]
    for cast in CASTS.values():
        results += [(cast(x, False), plain), (cast(x, True), ue8m0)]
    for (codes, scale), (expected_scale, expected_codes) in results:
        assert_same_bits(scale, torch.tensor([[expected_scale]], dtype=torch.float32))
        assert_same_bits(codes.float(), torch.tensor([expected_codes], dtype=torch.float32))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [32, 128])
def test_each_name_follows_its_own_rule(device, size, dtype):
    for shape in ((130, 200), (0, 200), (3, 0)):
        x = reference.random_values(shape, dtype)
        results = [
            (
                cast(x.to(device), use_ue8m0=pow2, gran_k=size),
                reference.quantize(x, granularity, size, pow2=pow2, deep_gemm=True),
            )
            for granularity, cast in CASTS.items()
            for pow2 in (False, True)
        ]
        angelslim = fp8_per_block_quant_triton(x.to(device), block_size=size)
        for actual, expected in [*results, (angelslim, reference.quantize(x, "block", size))]:
            assert_same_result(actual, expected)
            assert all(tensor.is_contiguous() for tensor in actual)


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_packed_scales(device, rows):
    x = reference.random_values((rows, 1000), torch.bfloat16)
    codes, packed = deep_gemm.per_token_cast_to_fp8(x.to(device), True, use_packed_ue8m0=True)
    assert (packed.dtype, packed.shape) == (torch.int32, (rows, 2))
    assert packed.is_contiguous()
    exponents = (packed.cpu().unsqueeze(-1) >> torch.tensor([0, 8, 16, 24]) & 0xFF).flatten(1)
    scale = (2 ** (exponents.double() - 127)).float()
    assert_same_result((codes, scale), reference.quantize(x, "group", pow2=True, deep_gemm=True))


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("shape", [(256, 40), (70, 3), (0, 8)], ids=str)
def test_per_channel_scales_run_down_the_columns(device, shape, pow2):
    x = reference.random_values(shape, torch.bfloat16)
    codes, scale = deep_gemm.per_channel_cast_to_fp8(x.to(device), use_ue8m0=pow2, gran_k=32)
    assert codes.is_contiguous() and scale.is_contiguous()
    expected = reference.quantize(x.T, "group", 32, pow2=pow2, deep_gemm=True)
    assert_same_result((codes.T, scale.T), expected)


def nibbles(packed):
    assert packed.dtype == torch.int8 and packed.is_contiguous()
    return [[byte >> shift & 15 for byte in row for shift in (0, 4)] for row in packed.tolist()]


def nearest_e2m1(value):
    """Of two that are as near, `min` takes the first, which is the smaller."""
    code = min(range(8), key=lambda i: abs(abs(value) - (0, 0.5, 1, 1.5, 2, 3, 4, 6)[i]))
    return code + 8 * (value < 0 and code > 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("pow2", [False, True])
def test_fp4_codes_are_the_nearest(device, dtype, pow2):
    x = reference.random_values((5, 70), dtype)
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.5])
    x[0], x[1, :32] = 0, torch.cat([ties, -ties]).repeat(2)
    amax = torch.stack([part.abs().amax(1) for part in x.float().split(32, 1)], 1)
    expected = amax.clamp_min(1e-4) * from_bits(0x3E2AAAAB)
    expected = reference.next_power_of_two(expected) if pow2 else expected
    scaled = x.float() * reference.spread(1 / expected, x.shape, "group", 32)
    codes, scale = deep_gemm.per_token_cast_to_fp4(x.to(device).T.contiguous().T, pow2, gran_k=32)
    assert_same_bits(scale, expected)
    assert nibbles(codes) == [[nearest_e2m1(value) for value in row] for row in scaled.tolist()]


def test_packed_fp4_scales_are_padded_with_ones(device):
    x = torch.tensor([[12.0] * 32 + [1.0] * 2], device=device)
    codes, packed = deep_gemm.per_token_cast_to_fp4(x, True, 32, use_packed_ue8m0=True)
    assert packed.tolist() == [[0x7F7F7D80]] and nibbles(codes) == [[7] * 32 + [6] * 2]


def test_transpose_packed_fp4(device):
    packed = torch.randint(-128, 128, (6, 5), dtype=torch.int8, device=device)
    transposed = deep_gemm.transpose_packed_fp4(packed)
    assert nibbles(transposed) == torch.tensor(nibbles(packed)).T.tolist()


def test_ceil_to_ue8m0(device):
    special = [0, -0.0, 1e-45, 2**-126, 1, -1.0000001, 2.0**127, 3e38, math.inf, NAN, -NAN]
    x = torch.cat([torch.tensor(special), reference.random_values((500,), torch.float32) ** 9])
    for dtype in DTYPES:
        expected = reference.next_power_of_two(x.to(dtype).float())
        assert_same_bits(deep_gemm.ceil_to_ue8m0(x.to(device, dtype)), expected)


def test_pack_ue8m0_to_int(device):
    x = torch.tensor([[1, 2, 0.5, 2**-8], [0, 0, 0, 2]], device=device)
    for layout in (x, x.t().contiguous().t()):
        assert deep_gemm.pack_ue8m0_to_int(layout).tolist() == [[0x777E807F], [-(2**31)]]


def test_integer_helpers():
    assert [deep_gemm.ceil_div(x, 4) for x in (0, 4, 5)] == [0, 1, 2]
    assert [deep_gemm.align(x, 4) for x in (0, 4, 5)] == [0, 4, 8]


X = torch.ones(4, 256)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("x has shape [256]", lambda: deep_gemm.per_token_cast_to_fp8(X[0], False)),
        ("x has shape [1, 4, 256]", lambda: deep_gemm.per_block_cast_to_fp8(X[None], False)),
        ("x has shape [1, 4, 256]", lambda: fp8_per_block_quant_triton(X[None])),
        ("gran_k is 100", lambda: deep_gemm.per_block_cast_to_fp8(X, False, 100)),
        ("block_size is 8", lambda: fp8_per_block_quant_triton(X, 8)),
        ("use_ue8m0 is False", lambda: deep_gemm.per_token_cast_to_fp8(X, False, 64, True)),
        ("x has 2 scales", lambda: deep_gemm.per_token_cast_to_fp8(X, True, 128, True)),
        ("x has shape [256]", lambda: deep_gemm.per_channel_cast_to_fp8(X[0], False)),
        ("with an even K", lambda: deep_gemm.per_token_cast_to_fp4(X[:, :3], False)),
        ("with an even M", lambda: deep_gemm.transpose_packed_fp4(X[:3].to(torch.int8))),
        ("power of two", lambda: deep_gemm.pack_ue8m0_to_int(X * 3)),
        ("power of two", lambda: deep_gemm.pack_ue8m0_to_int(-X)),
        ("x has shape [4, 3]", lambda: deep_gemm.pack_ue8m0_to_int(X[:, :3])),
        ("x has dtype torch.float16", lambda: deep_gemm.pack_ue8m0_to_int(X.half())),
    ],
)
def test_bad_arguments_are_named(message, call):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        call()


def test_compiles_as_one_graph(device):
    def casts(x):
        packed = deep_gemm.per_token_cast_to_fp8(x, True, 32, True)
        return [*packed, *deep_gemm.per_block_cast_to_fp8(x, False), *fp8_per_block_quant_triton(x)]

    x = reference.random_values((5, 256), torch.bfloat16).to(device)
    compiled = torch.compile(casts, fullgraph=True, backend="aot_eager")
    for actual, expected in zip(compiled(x), casts(x), strict=True):
        assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))
