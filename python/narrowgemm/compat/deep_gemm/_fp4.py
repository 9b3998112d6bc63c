"""DeepGEMM's FP4 operands: pairs of E2M1 codes along whichever dimension is contiguous."""

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._nibbles import MX_BLOCK, pack, unpack
from narrowgemm.compat.deep_gemm.utils.math import pack_ue8m0_to_int

_DTYPES = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)


def is_fp4(codes: Tensor) -> bool:
    """Whether these are such pairs."""
    return codes.dtype in _DTYPES and codes.ndim > 1


def _along_k(codes: Tensor) -> bool:
    return codes.stride(-1) == 1 or codes.stride(-2) != 1


def as_fp8(codes: Tensor) -> Tensor:
    """Return a copy of FP4 codes in E4M3, which holds each of them. Other codes stay."""
    if not is_fp4(codes):
        return codes
    pairs = codes.view(torch.uint8)
    nibbles = unpack(pairs) if _along_k(codes) else unpack(pairs.mT).mT.contiguous()
    size = nibbles & 7
    magnitudes = torch.where(size < 2, size * 0x30, 0x30 + size * 4)
    return (magnitudes | (nibbles & 8) << 4).view(torch.float8_e4m3fn)


def as_mxfp4(codes: Tensor, scale: Tensor) -> ng.Operand:
    """Return B, whose recipe is (1, 32). As in DeepGEMM, float32 scales are powers of two."""
    pairs = codes.view(torch.uint8)
    if not _along_k(codes):
        pairs = pack(unpack(pairs.mT).mT).contiguous()
    blocks = 2 * pairs.shape[-1] // MX_BLOCK
    is_packed = scale.dtype == torch.int32
    wanted = [*pairs.shape[:-1], (blocks + 3) // 4 if is_packed else blocks]
    if list(scale.shape) != wanted:
        raise InvalidArgumentError(
            f"sfb, the scales of b, has shape {list(scale.shape)}; it should be {wanted}"
        )
    if scale.dtype == torch.float32:
        scale = pack_ue8m0_to_int(torch.nn.functional.pad(scale, (0, -blocks % 4), value=1))
    if scale.dtype == torch.int32:
        scale = scale.flatten().view(torch.uint8).view(*wanted[:-1], -1)[..., :blocks]
    elif scale.stride(-1) != 1:
        scale = scale.contiguous()
    return ng.Operand(pairs, scale, "mxfp4", scale_layout="linear")
