"""The linear layer of NVFP4."""

from typing import Any

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._linear import linear
from narrowgemm._nvfp4 import as_bytes, convert_nvfp4_scales, dequantize_nvfp4
from narrowgemm._nvfp4_layouts import BLOCK, check_layout
from narrowgemm._operand import assemble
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

    weight_packed: Tensor
    weight_scale: Tensor
    weight_global_scale: Tensor
    input_global_scale: Tensor | None

    def __init__(
        self,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_global_scale: Tensor,
        bias: Tensor | None = None,
        *,
        input_global_scale: Tensor | None = None,
    ) -> None:
        weight_packed = as_bytes(weight_packed)
        require("weight_packed", weight_packed, torch.uint8, "N", "K / 2")
        super().__init__(weight_packed.shape[0], 2 * weight_packed.shape[1], bias)
        if self.in_features % BLOCK:
            raise InvalidArgumentError(
                f"K is {self.in_features}; it should be a multiple of {BLOCK}"
            )
        self._hold(
            weight_packed=weight_packed,
            weight_scale=self._tiled("weight_scale", weight_scale),
            weight_global_scale=single("weight_global_scale", weight_global_scale),
            input_global_scale=single("input_global_scale", input_global_scale),
        )

    def dequantize(self) -> Tensor:
        """Return the weight's values as a new `[N, K]` tensor of float32."""
        return dequantize_nvfp4(self.weight_packed, self.weight_scale, self.weight_global_scale)

    def _tiled(self, name: str, scale: Tensor) -> Tensor:
        check_layout(name, scale, "linear")
        scale = scale.view(torch.float8_e4m3fn) if scale.dtype == torch.uint8 else scale
        require(name, scale, torch.float8_e4m3fn, self.out_features, self.in_features // BLOCK)
        shape = (self.out_features, self.in_features)
        return convert_nvfp4_scales(scale.contiguous(), shape, "linear", "128x4")

    def _linear_scale(self) -> Tensor:
        shape = (self.out_features, self.in_features)
        return convert_nvfp4_scales(self.weight_scale, shape, "128x4", "linear")

    def _multiply(self, x: Tensor) -> Tensor:
        parts = self.weight_packed, self.weight_scale, self.weight_global_scale
        w = assemble(("nvfp4", "128x4", (0, 0)), *parts)
        return linear(x, w, bias=self.bias, input_scale=self.input_global_scale, out_dtype=x.dtype)

    def _cut(self, rows: slice, columns: slice, bias: Tensor | None) -> QuantizedLinear:
        start, stop = columns.start, columns.stop
        if start % BLOCK or stop % BLOCK:
            raise InvalidArgumentError(
                f"start and stop are {start} and {stop}; they should be multiples of {BLOCK}"
            )
        return Nvfp4Linear(
            self.weight_packed[rows, start // 2 : stop // 2],
            self._linear_scale()[rows, start // BLOCK : stop // BLOCK],
            self.weight_global_scale,
            bias,
            input_global_scale=self.input_global_scale,
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight_scale"] = self._linear_scale()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **named: Any) -> None:
        key = prefix + "weight_scale"
        if key in state_dict:
            state_dict = {**state_dict, key: self._tiled(key, state_dict[key])}
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)
