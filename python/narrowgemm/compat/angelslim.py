"""AngelSlim's block quantiser."""

from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._quantize import quantize_fp8

__all__ = ["fp8_per_block_quant_triton"]


def fp8_per_block_quant_triton(x: Tensor, block_size: int = 128) -> tuple[Tensor, Tensor]:
    """Quantise `[M, N]` in square blocks, with scales `[ceil(M / size), ceil(N / size)]`.

    A scale is `amax / 448`, or 1 if that is 0, and a code is `x / scale`. Any strides work, and
    Triton is not needed.
    """
    if x.ndim != 2:
        raise InvalidArgumentError(f"x has shape {list(x.shape)}; it should be [M, N]")
    return quantize_fp8(x, "block", block_size=block_size)
