"""DeepGEMM's quantisers, with its scale rule: `max(amax, 1e-4) * (1 / the largest code)`."""

from itertools import pairwise

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._quantize import check_block_size, quantize_matrix_like_deep_gemm

__all__ = [
    "align",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "transpose_packed_fp4",
]

_MANTISSA_BITS = 23
_MANTISSA = (1 << _MANTISSA_BITS) - 1
_EXPONENT = 0xFF << _MANTISSA_BITS
_LARGEST_POWER = 254 << _MANTISSA_BITS

_LEAST_AMAX = 1e-4
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_E2M1_SIGN = 8


def ceil_div(x: int, y: int) -> int:
    """Divide, rounding up."""
    return (x + y - 1) // y


def align(x: int, y: int) -> int:
    """Round `x` up to a multiple of `y`."""
    return ceil_div(x, y) * y


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Return the least float32 power of two from 2^-126 to 2^127 that is at least `abs(x)`.

    Anything larger, and NaN, gives 2^127.
    """
    magnitude = x.float().resolve_neg().view(torch.int32) & (_EXPONENT | _MANTISSA)
    return ((magnitude.clamp(1, _LARGEST_POWER) + _MANTISSA) & _EXPONENT).view(torch.float32)


def as_bare_exponents(x: Tensor) -> Tensor:
    """Put each byte of `float8_e8m0fnu` into a float32's exponent field. All else stays.

    The values of the bytes 0 and 255 have a mantissa bit, which packing would refuse.
    """
    if x.dtype != torch.float8_e8m0fnu:
        return x
    return (x.view(torch.uint8).int() << _MANTISSA_BITS).view(torch.float32)


def _pack_exponents(x: Tensor) -> Tensor:
    exponents = (x.view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8)
    # A view as a wider type needs plain strides, which only the flat tensor is sure to have.
    words = exponents.reshape(-1, 4).contiguous().view(-1).view(torch.int32)
    return words.view(*x.shape[:-1], x.shape[-1] // 4)


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """Pack the exponents of float32 powers of two along the last dimension, four to an int32.

    Nothing is rounded. A set sign or mantissa bit raises on the CPU, and is a device assertion on
    CUDA, where a check on the host would have to synchronise.
    """
    x = as_bare_exponents(x.resolve_neg())
    if x.dtype != torch.float32:
        raise InvalidArgumentError(f"x has dtype {x.dtype}; it should be float32")
    if x.ndim == 0 or x.shape[-1] % 4:
        raise InvalidArgumentError(f"x has shape {list(x.shape)}; it should end in a multiple of 4")
    torch._assert_async(
        ((x.view(torch.int32) & ~_EXPONENT) == 0).all(),
        "a scale has a sign or mantissa bit set; each should be a positive power of two",
    )
    return _pack_exponents(x)


def _check_arguments(x: Tensor, gran_k: int, packed: bool = False, use_ue8m0: bool = True) -> None:
    if x.ndim != 2:
        raise InvalidArgumentError(f"x has shape {list(x.shape)}; it should be [M, K]")
    check_block_size("gran_k", gran_k)
    if packed and not use_ue8m0:
        raise InvalidArgumentError("use_ue8m0 is False; it should be True, as use_packed_ue8m0 is")


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantise `[M, K]`, with row-major scales `[M, ceil(K / gran_k)]`.

    `use_ue8m0` rounds the scales up to powers of two, and `use_packed_ue8m0` then packs them.
    """
    _check_arguments(x, gran_k, use_packed_ue8m0, use_ue8m0)
    if use_packed_ue8m0 and ceil_div(x.shape[1], gran_k) % 4:
        raise InvalidArgumentError(
            f"x has {ceil_div(x.shape[1], gran_k)} scales in a row; for use_packed_ue8m0 it should "
            "have a multiple of 4"
        )
    codes, scale = quantize_matrix_like_deep_gemm(x, "group", gran_k, bool(use_ue8m0))
    return codes, _pack_exponents(scale) if use_packed_ue8m0 else scale


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """Quantise `[M, K]` in square blocks, with scales `[ceil(M / gran_k), ceil(K / gran_k)]`.

    `use_ue8m0` rounds the scales up to powers of two.
    """
    _check_arguments(x, gran_k)
    return quantize_matrix_like_deep_gemm(x, "block", gran_k, bool(use_ue8m0))


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """Quantise `[K, N]` down its columns, with row-major scales `[ceil(K / gran_k), N]`."""
    _check_arguments(x, gran_k)
    codes, scale = per_token_cast_to_fp8(x.T.contiguous(), use_ue8m0, gran_k)
    return codes.T.contiguous(), scale.T.contiguous()


def _pack_nibbles(codes: Tensor) -> Tensor:
    return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous().view(torch.int8)


def per_token_cast_to_fp4(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantise `[M, K]` to int8 pairs of E2M1, with scales as `per_token_cast_to_fp8` has them.

    A tie rounds towards zero, and no code is -0. Packed scales are padded with ones.
    """
    _check_arguments(x, gran_k, use_packed_ue8m0, use_ue8m0)
    k = x.shape[1]
    if k % 2 or not x.is_floating_point():
        raise InvalidArgumentError(
            f"x is {x.dtype} {list(x.shape)}; it should be floating point, with an even K"
        )
    padded = torch.nn.functional.pad(x.float(), (0, -k % gran_k))
    blocks = padded.unflatten(1, (ceil_div(k, gran_k), gran_k))
    scale = (blocks.abs().amax(2).clamp_min(_LEAST_AMAX) * (1 / _E2M1[-1])).contiguous()
    if use_ue8m0:
        scale = ceil_to_ue8m0(scale)
    values = (blocks * scale.reciprocal().unsqueeze(2)).flatten(1)[:, :k]
    magnitudes, midpoints = values.abs(), [(low + high) / 2 for low, high in pairwise(_E2M1)]
    codes = (values < -midpoints[0]).byte() * _E2M1_SIGN
    for midpoint in midpoints:
        codes += magnitudes > midpoint
    if use_packed_ue8m0:
        scale = _pack_exponents(torch.nn.functional.pad(scale, (0, -scale.shape[1] % 4), value=1))
    return _pack_nibbles(codes), scale


def transpose_packed_fp4(a: Tensor) -> Tensor:
    """Turn int8 pairs of E2M1 `[M, N / 2]` into those of the transpose, `[N, M / 2]`."""
    if a.dtype != torch.int8 or a.ndim != 2 or len(a) % 2:
        raise InvalidArgumentError(
            f"a is {a.dtype} {list(a.shape)}; it should be int8 [M, N / 2], with an even M"
        )
    pairs = a.view(torch.uint8).T
    return _pack_nibbles(torch.stack([pairs & 15, pairs >> 4], 1).flatten(0, 1))
