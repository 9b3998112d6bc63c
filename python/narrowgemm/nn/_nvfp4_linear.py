"""The linear layer of NVFP4."""

from typing import Any

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._nvfp4 import as_bytes
from narrowgemm._nvfp4_layouts import BLOCK, check_layout
from narrowgemm._operand import Operand
from narrowgemm.nn._linear import QuantizedLinear
from narrowgemm.nn._module import require, single


class Nvfp4Linear(QuantizedLinear):
    """NVFP4 weights, whose elements mean `code * weight_scale / weight_global_scale`.

    The module keeps `weight_scale` in the GEMM's tiled layout. Its `state_dict` has the linear one.

    Args:
        weight_packed: `[N, K / 2]`, uint8, with K a multiple of 16.
        weight_scale: `[N, K / 16]` in the linear layout, `float8_e4m3fn` or uint8.
        weight_global_scale: One float32 element.
        bias: `[N]`.
        input_global_scale: One float32 element, under which activations are quantised to NVFP4
            too. Without it they stay at 16 bits, and float32 ones are rounded to bfloat16.
    """

    def __init__(
        self,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_global_scale: Tensor,
        bias: Tensor | None = None,
        *,
        input_global_scale: Tensor | None = None,
    ) -> None:
        codes, scale = as_bytes(weight_packed), weight_scale
        require("weight_packed", codes, torch.uint8, "N", "K / 2")
        if (k := 2 * codes.shape[1]) % BLOCK:
            raise InvalidArgumentError(f"K is {k}; it should be a multiple of {BLOCK}")
        check_layout("weight_scale", scale, "linear")
        scale = scale.view(torch.float8_e4m3fn) if scale.dtype == torch.uint8 else scale
        require("weight_scale", scale, torch.float8_e4m3fn, len(codes), k // BLOCK)
        whole = single("weight_global_scale", weight_global_scale)
        w = Operand(codes, scale.contiguous(), "nvfp4", global_scale=whole, scale_layout="linear")
        super().__init__(w, bias, input_scale=single("input_global_scale", input_global_scale))

    @property
    def weight_packed(self) -> Tensor:
        """The codes."""
        return self.get_buffer("weight_codes")

    @property
    def weight_scale(self) -> Tensor:
        """The blocks' scales, tiled."""
        return self.get_buffer("weight_scales")

    @property
    def weight_global_scale(self) -> Tensor:
        """`[1]`."""
        return self.get_buffer("weight_third").view(1)

    @property
    def input_global_scale(self) -> Any:
        """`[1]`, or None."""
        return self._buffers["input_scale"]
