"""The MLP block: a norm, two GEMMs and the activation between them in one call."""

from typing import Any, overload

import torch
from torch import Tensor

from narrowgemm._arguments import autocast_plain, format_of, members
from narrowgemm._autocast import any_autocast, autocast
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._gemm import _output
from narrowgemm._linear import activations_code, as_16_bit, merge_layer, restore_layer
from narrowgemm._lora import LoraPlan
from narrowgemm._lora_arguments import lora_members
from narrowgemm._lora_pool import LoraPool
from narrowgemm._nvfp4_check import check_on_first_use
from narrowgemm._operand import Operand
from narrowgemm._operand_quantize import require_values
from narrowgemm._operation import eager_layer, is_eager, operation
from narrowgemm._options import Options
from narrowgemm._steps import Activation, RMSNorm, activation_members, find_activation, norm_members

_run_mlp, _run_eagerly = operation("mlp"), eager_layer("mlp")
_run_adapted = operation("lora_mlp")


@overload
def mlp(
    x: Tensor,
    w_gate_up: Operand | Tensor,
    w_down: Operand | Tensor,
    *,
    activation: Activation | str = ...,
    norm: RMSNorm | None = ...,
    residual: None = ...,
    add_input: bool = ...,
    addend: Tensor | None = ...,
    gate_up_bias: Tensor | None = ...,
    down_bias: Tensor | None = ...,
    gate_up_lora: LoraPool | None = ...,
    down_lora: LoraPool | None = ...,
    adapters: Tensor | LoraPlan | None = ...,
    activations: str | None = ...,
    gate_up_input_scale: Tensor | None = ...,
    down_input_scale: Tensor | None = ...,
    pow2_scales: bool = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    kernel: str | None = ...,
    options: Options | None = ...,
) -> Tensor: ...
@overload
def mlp(
    x: Tensor,
    w_gate_up: Operand | Tensor,
    w_down: Operand | Tensor,
    *,
    activation: Activation | str = ...,
    norm: RMSNorm | None = ...,
    residual: Tensor,
    add_input: bool = ...,
    addend: Tensor | None = ...,
    gate_up_bias: Tensor | None = ...,
    down_bias: Tensor | None = ...,
    gate_up_lora: LoraPool | None = ...,
    down_lora: LoraPool | None = ...,
    adapters: Tensor | LoraPlan | None = ...,
    activations: str | None = ...,
    gate_up_input_scale: Tensor | None = ...,
    down_input_scale: Tensor | None = ...,
    pow2_scales: bool = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    kernel: str | None = ...,
    options: Options | None = ...,
) -> tuple[Tensor, Tensor]: ...
def mlp(
    x: Tensor,
    w_gate_up: Operand | Tensor,
    w_down: Operand | Tensor,
    *,
    activation: Activation | str = "swiglu",
    norm: RMSNorm | None = None,
    residual: Tensor | None = None,
    add_input: bool = False,
    addend: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_lora: LoraPool | None = None,
    down_lora: LoraPool | None = None,
    adapters: Tensor | LoraPlan | None = None,
    activations: str | None = None,
    gate_up_input_scale: Tensor | None = None,
    down_input_scale: Tensor | None = None,
    pow2_scales: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `down(activation(gate_up(norm(x))))`, with the bits of two calls of `linear`.

    Args:
        x: `[..., H]`; bfloat16, float16 or float32, with any strides.
        w_gate_up: `[2 * I, H]`, the gate's rows first unless the activation is interleaved, or
            `[I, H]` for an activation without a gate. An `Operand`, or a 16-bit tensor.
        w_down: `[N, I]`, in any format.
        activation: An `Activation`, or the name of one.
        norm: Is applied to `x` first.
        residual: Like `x`, to which it is added before the norm.
        add_input: Adds `x`, or `x + residual`, to the result, as a block's skip connection does.
        addend: Is added to the result instead. It may be `out` itself.
        gate_up_bias: One for each row of `w_gate_up`.
        down_bias: `[N]`.
        gate_up_lora: The first GEMM's `lora`, as in `linear`.
        down_lora: The second one's.
        adapters: As in `linear`, for both.
        activations: As in `linear`, the format to which the inputs of both GEMMs are quantised.
        gate_up_input_scale: The first GEMM's `input_scale`, as in `linear`.
        down_input_scale: The second one's.
        pow2_scales: Rounds each FP8 scale that is found up to a power of two.
        out: To write into, with the shape of `x` but N for H.
        out_dtype: bfloat16, float16 or float32. By default that of `x`.
        kernel: Forces the kernel of both GEMMs. `explain` describes the first.
        options: This call's own settings.

    Returns:
        `out`, or a new tensor. With `residual`, a pair of that and the new tensor `x + residual`.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
        UnsupportedError: No kernel takes a pair of formats.
    """
    is_new = out is None and out_dtype is None
    if is_new and any_autocast() and isinstance(x, Tensor):
        x = autocast(x) if norm is None else x
        w_gate_up, w_down = autocast_plain(w_gate_up), autocast_plain(w_down)
    require_values("x", x)
    if norm is not None and not isinstance(norm, RMSNorm):
        raise InvalidArgumentError(f"norm is a {type(norm).__name__}; it should be an RMSNorm")
    function = activation_members(find_activation("activation", activation))
    first, second = format_of("w_gate_up", w_gate_up), format_of("w_down", w_down)
    code = activations_code(activations, "w_gate_up", w_gate_up, first)
    activations_code(activations, "w_down", w_down, second)
    if (first == "nvfp4" and gate_up_input_scale is not None) or (
        second == "nvfp4" and down_input_scale is not None
    ):
        check_on_first_use(x)
    down, quantizer = members(w_down), (code, bool(pow2_scales))
    scales, biases = (gate_up_input_scale, down_input_scale), (gate_up_bias, down_bias)
    layers = (*function, *members(w_gate_up), *down, *scales, *biases)

    adapted: tuple[Any, ...] = ()
    if gate_up_lora is not None or down_lora is not None or adapters is not None:
        adapted = lora_members(x, adapters, gate_up_lora=gate_up_lora, down_lora=down_lora)
    elif is_new and x.dtype != torch.float32 and is_eager():
        step = norm_members(norm, x, residual, None)
        out = _run_eagerly(
            x, *step, *layers, addend, None, *quantizer, bool(add_input), kernel, options
        )
        if out is not None:
            return out if residual is None else (out, step[2])

    leading, whole = None, out
    if x.ndim != 2:
        x, addend, out, leading = merge_layer(
            x,
            addend,
            out,
            w_gate_up=w_gate_up,
            w_down=w_down,
            residual=residual,
            norm_weight=None if norm is None else norm.weight,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            gate_up_input_scale=gate_up_input_scale,
            down_input_scale=down_input_scale,
        )

    out = _output(x, down[0], out, out_dtype, x.dtype)
    if norm is None and gate_up_input_scale is None:
        if add_input and addend is None and x.shape == out.shape:
            addend, add_input = x, False  # Before x loses any bits.
        x = as_16_bit(x, w_gate_up, first)
    step = norm_members(norm, x, residual, leading)
    run = _run_adapted if adapted else _run_mlp
    run(x, *step, *layers, addend, out, *quantizer, bool(add_input), *adapted, kernel, options)
    return restore_layer(out, step[2], leading, whole)
