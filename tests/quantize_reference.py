"""The quantisers in plain torch on the CPU, and what their tests share."""

import math

import torch

FP8 = torch.float8_e4m3fn
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def from_bits(bits):
    return torch.tensor(bits, dtype=torch.int32).view(torch.float32).item()


def spread(scale, shape, granularity, size):
    """One scale for each element."""
    if granularity in ("block", "group"):
        scale = scale.repeat_interleave(size, -1)[..., : shape[-1]]
    if granularity == "block":
        scale = scale.repeat_interleave(size, -2)[..., : shape[-2], :]
    return scale.expand(shape)


def _amax(x, granularity, size):
    pad = torch.nn.functional.pad
    if granularity == "tensor":
        return pad(x.abs().flatten(), (0, 1)).amax()
    if granularity == "row":
        return pad(x.abs(), (0, 1)).amax(-1, keepdim=True)
    amax = x.abs()
    for dim in (-1, -2) if granularity == "block" else (-1,):
        moved = amax.movedim(dim, -1)
        count = math.ceil(moved.shape[-1] / size)
        padded = pad(moved, (0, count * size - moved.shape[-1]))
        amax = padded.unflatten(-1, (count, size)).amax(-1).movedim(-1, dim)
    return amax


def next_power_of_two(x):
    powers = torch.tensor([2.0**exponent for exponent in range(-126, 128)], dtype=torch.float32)
    finite = x.abs().nan_to_num(nan=2.0**127).clamp(max=2.0**127)
    return powers[torch.bucketize(finite.flatten(), powers)].view(x.shape)


def encode(scaled):
    """Some versions of torch do not saturate, and torch keeps the sign of a NaN."""
    codes = scaled.clamp(-448, 448).to(FP8).view(torch.uint8)
    return codes.masked_fill(scaled.isnan(), 0x7F).view(FP8)


def quantize(x, granularity, size=128, *, pow2=False, deep_gemm=False):
    x = x.cpu().float()
    amax = _amax(x, granularity, size)
    if deep_gemm:
        scale = amax.clamp(min=1e-4) * from_bits(0x3B124925)
    else:
        scale = amax / torch.full_like(amax, 448)
        scale = scale.masked_fill(scale == 0, 1)
    scale = next_power_of_two(scale) if pow2 else scale
    each = spread(scale, x.shape, granularity, size).contiguous()
    return encode(x * each.reciprocal() if deep_gemm else x / each), scale


def dequantize(codes, scale, granularity, size=128, dtype=torch.float32):
    return (codes.cpu().float() * spread(scale.cpu(), codes.shape, granularity, size)).to(dtype)


def _bits(tensor):
    tensor = tensor.cpu()
    if tensor.dtype == FP8:
        return tensor.view(torch.uint8)
    wide = tensor.float()
    return wide.masked_fill(wide.isnan(), math.nan).view(torch.int32)


def assert_same_bits(actual, expected, what=""):
    """Every element agrees, in the sign of a zero too. Only the payload of a wide NaN is free."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    wrong = (_bits(actual) != _bits(expected)).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        got, wanted = actual.cpu().float()[at].item(), expected.cpu().float()[at].item()
        raise AssertionError(f"{what}: {len(wrong)} differ; at {at}, {got!r} and not {wanted!r}")


def assert_same_result(actual, expected, what=""):
    assert_same_bits(actual[1], expected[1], f"{what} scales")
    assert_same_bits(actual[0], expected[0], f"{what} codes")


def random_values(shape, dtype, seed=0):
    """Magnitudes vary widely, so that neighbouring blocks have different scales."""
    generator = torch.Generator().manual_seed(seed)
    normal, spread_out = (torch.randn(shape, generator=generator) for _ in range(2))
    return (normal * spread_out.exp()).to(dtype)
