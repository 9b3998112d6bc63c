"""The linear layer: a step, a quantiser and a GEMM in one call."""

from typing import Any, overload

import torch
from torch import Tensor

from narrowgemm._arguments import autocast_plain, format_of, members, named_tensors, word
from narrowgemm._autocast import any_autocast, autocast
from narrowgemm._errors import InvalidArgumentError, UnsupportedError
from narrowgemm._formats import FORMATS, PLAIN, either, formats_that_meet
from narrowgemm._gemm import _output
from narrowgemm._leading import Shape, leading_shape, merge, merge_output, restore
from narrowgemm._lora import LoraPlan
from narrowgemm._lora_arguments import lora_members
from narrowgemm._lora_pool import LoraPool
from narrowgemm._nvfp4_check import check_on_first_use
from narrowgemm._operand import Operand
from narrowgemm._operand_quantize import require_values
from narrowgemm._operation import eager_layer, is_eager, operation
from narrowgemm._options import Options
from narrowgemm._steps import (
    NO_ACTIVATION,
    NO_NORM,
    Activation,
    RMSNorm,
    activation_members,
    find_activation,
    norm_members,
    require_no_residual,
)

_OPERATORS = ("linear", "norm_linear", "activation_linear")
_RUNS = {name: operation(name) for name in _OPERATORS}
_EAGER_RUNS = {name: eager_layer(name) for name in _OPERATORS}
_run_adapted = operation("lora_linear")

# The values of `ng_activations`, by a format's granularity.
_DEFAULT, _ACTIVATIONS = 0, {"group": 2, "row": 3, "tensor": 4, None: 5}


@overload
def linear(
    x: Tensor,
    w: Operand | Tensor,
    *,
    before: RMSNorm | Activation | str | None = ...,
    residual: None = ...,
    bias: Tensor | None = ...,
    addend: Tensor | None = ...,
    lora: LoraPool | None = ...,
    adapters: Tensor | LoraPlan | None = ...,
    activations: str | None = ...,
    input_scale: Tensor | None = ...,
    pow2_scales: bool = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    kernel: str | None = ...,
    options: Options | None = ...,
) -> Tensor: ...
@overload
def linear(
    x: Tensor,
    w: Operand | Tensor,
    *,
    before: RMSNorm | Activation | str | None = ...,
    residual: Tensor,
    bias: Tensor | None = ...,
    addend: Tensor | None = ...,
    lora: LoraPool | None = ...,
    adapters: Tensor | LoraPlan | None = ...,
    activations: str | None = ...,
    input_scale: Tensor | None = ...,
    pow2_scales: bool = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    kernel: str | None = ...,
    options: Options | None = ...,
) -> tuple[Tensor, Tensor]: ...
def linear(
    x: Tensor,
    w: Operand | Tensor,
    *,
    before: RMSNorm | Activation | str | None = None,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    lora: LoraPool | None = None,
    adapters: Tensor | LoraPlan | None = None,
    activations: str | None = None,
    input_scale: Tensor | None = None,
    pow2_scales: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Quantise `x` as the weights need it, and compute `x @ w.T + bias + addend`.

    It is `quantize` and then `matmul`, as one call whose kernels overlap. Autocast casts plain
    tensors as for `F.linear`, unless `out` or `out_dtype` is given. It leaves the input of a
    step as it is.

    Args:
        x: `[..., K]`; bfloat16, float16 or float32, with any strides.
        w: `[N, K]`: an `Operand`, or a tensor of bfloat16 or float16.
        before: A step that replaces `x` by the result of `rms_norm` or `activate`, inside the
            quantiser's kernel: an `RMSNorm`, an `Activation`, or the name of one. With a gate, `x`
            is `[..., 2 * K]`.
        residual: Like `x`, to which it is added before the norm.
        bias: `[N]`.
        addend: Of the result's shape, such as a residual. Pass `out` itself to accumulate in place.
        lora: A pool of adapters, whose updates of the unquantised input are added to the rounded
            result. `x` and the result then have its dtype.
        adapters: With `lora`: each token's slot or -1, in the shape of `x` without K; or a
            `LoraPlan` of that, which saves a sort.
        activations: The format to which `x` is quantised: one that `w` meets in `matmul`, or for
            any FP8 weights "fp8-token" or "fp8-tensor". By default FP8 weights get a scale for each
            token and each of their blocks of K, and other weights get `x` in 16 bits.
        input_scale: One float32 element: the static scale of "fp8-tensor", or the global scale
            that "nvfp4" needs. With it, that format is the default.
        pow2_scales: Rounds each FP8 scale that is found from `x` up to a power of two.
        out: To write into, with the shape of `x` but N for K.
        out_dtype: bfloat16, float16 or float32. By default that of `x`.
        kernel: Forces the GEMM's kernel, by its name or by a label from `explain`.
        options: This call's own settings.

    Returns:
        `out`, or a new tensor. With `residual`, a pair of that and the new tensor `x + residual`.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
        UnsupportedError: No kernel takes this pair of formats.
    """
    is_new = out is None and out_dtype is None
    if is_new and any_autocast() and isinstance(x, Tensor):
        x, w = autocast(x) if before is None else x, autocast_plain(w)
    require_values("x", x)
    w_format = format_of("w", w)
    code = activations_code(activations, "w", w, w_format)
    weights, quantizer = members(w), (code, bool(pow2_scales))
    meets_nvfp4 = w_format == "nvfp4" and input_scale is not None
    if meets_nvfp4:
        check_on_first_use(x)

    adapted = None
    if lora is not None or adapters is not None:
        adapted = lora_members(x, adapters, lora=lora)
    elif is_new and x.dtype != torch.float32 and is_eager():
        name, step = _step(before, x, residual, None)
        out = _EAGER_RUNS[name](
            x, *step, *weights, input_scale, bias, addend, None, *quantizer, kernel, options
        )
        if out is not None:
            return out if residual is None else (out, step[2])

    leading, whole = None, out
    if x.ndim != 2:
        x, addend, out, leading = merge_layer(
            x,
            addend,
            out,
            w=w,
            bias=bias,
            input_scale=input_scale,
            residual=residual,
            norm_weight=before.weight if isinstance(before, RMSNorm) else None,
        )

    if out is None or out_dtype is not None:
        out = _output(x, weights[0], out, out_dtype, x.dtype)
    if before is None and not meets_nvfp4:
        x = as_16_bit(x, w, w_format)
    name, step = _step(before, x, residual, leading)
    layer = (*weights, input_scale, bias, addend, out, *quantizer)
    if adapted is None:
        _RUNS[name](x, *step, *layer, kernel, options)
    else:
        norm = step if name == "norm_linear" else NO_NORM
        function = step if name == "activation_linear" else NO_ACTIVATION
        _run_adapted(x, *norm, *function, *layer, *adapted, kernel, options)
    return restore_layer(out, None if residual is None else step[2], leading, whole)


def _step(
    before: RMSNorm | Activation | str | None,
    x: Tensor,
    residual: Tensor | None,
    leading: Shape | None,
) -> tuple[str, tuple[Any, ...]]:
    """The operator for a layer with this step, and the step's arguments."""
    if isinstance(before, RMSNorm):
        return "norm_linear", norm_members(before, x, residual, leading)
    require_no_residual(residual)
    if before is None:
        return "linear", ()
    return "activation_linear", activation_members(find_activation("before", before))


def merge_layer(
    x: Tensor, addend: Tensor | None, out: Tensor | None, **inputs: Operand | Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None, Shape]:
    """Make matrices of a layer's tensors, and also return their leading shape.

    `inputs` are its other operands, which `out` may not overlap.
    """
    leading, whole = leading_shape("x", x), out
    if out is not None:
        out = merge_output("out", out, leading, named_tensors(x=x, **inputs))
    if addend is not None:
        addend = out if addend is whole else merge("addend", addend, leading)
    return merge("x", x, leading), addend, out, leading


def restore_layer(
    out: Tensor, total: Tensor | None, leading: Shape | None, whole: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    """Undo any `merge_layer`, and pair the result with `x + residual` if there is one."""
    if leading is not None:
        out = restore(out, leading, whole)
        total = None if total is None else restore(total, leading)
    return out if total is None else (out, total)


def as_16_bit(x: Tensor, w: Operand | Tensor, w_format: str) -> Tensor:
    """Round float32 input for weights that meet it in 16 bits."""
    if x.dtype != torch.float32 or PLAIN not in formats_that_meet(w_format):
        return x
    return x.half() if isinstance(w, Tensor) and w.dtype == torch.float16 else x.bfloat16()


def activations_code(activations: str | None, name: str, w: Operand | Tensor, w_format: str) -> int:
    """The value of `ng_activations`, if the weights of this name meet that format."""
    if activations is None:
        return _DEFAULT
    if not isinstance(activations, str) or activations not in FORMATS:
        raise InvalidArgumentError(f"activations is {activations!r}; it should name a format")
    choices = formats_that_meet(w_format)
    if groups := [each for each in choices if each.startswith("fp8-group")]:
        choices = (groups[0], "fp8-token", "fp8-tensor")
    if activations not in choices:
        names = tuple(each for each in choices if each != PLAIN)
        raise UnsupportedError(
            f'activations is "{activations}"; with {name} in {word(w)} it should be '
            f"{either(names) + ', or else ' if names else ''}None"
        )
    return _ACTIVATIONS[FORMATS[activations].granularity]
