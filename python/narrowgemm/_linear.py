"""The linear layer: a quantiser and a GEMM in one call."""

import torch
from torch import Tensor

from narrowgemm._arguments import autocast_plain, format_of, members, named_tensors, word
from narrowgemm._autocast import any_autocast, autocast
from narrowgemm._errors import InvalidArgumentError, UnsupportedError
from narrowgemm._formats import FORMATS, PLAIN, either, formats_that_meet
from narrowgemm._gemm import _output
from narrowgemm._leading import leading_shape, merge, merge_output, restore
from narrowgemm._nvfp4_check import check_on_first_use
from narrowgemm._operand import Operand
from narrowgemm._operand_checks import require_tensor
from narrowgemm._operation import operation
from narrowgemm._options import Options

run_linear = operation("linear")

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# The values of `ng_activations`, by a format's granularity.
_DEFAULT, _ACTIVATIONS = 0, {"group": 2, "row": 3, "tensor": 4, None: 5}


def linear(
    x: Tensor,
    w: Operand | Tensor,
    *,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    activations: str | None = None,
    input_scale: Tensor | None = None,
    pow2_scales: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor:
    """Quantise `x` as the weights need it, and compute `x @ w.T + bias + addend`.

    It is `quantize` and then `matmul`, as one call whose kernels overlap. Autocast casts plain
    tensors as for `F.linear`, unless `out` or `out_dtype` is given.

    Args:
        x: `[..., K]`; bfloat16, float16 or float32, with any strides.
        w: `[N, K]`: an `Operand`, or a tensor of bfloat16 or float16.
        bias: `[N]`.
        addend: Of the result's shape, such as a residual. Pass `out` itself to accumulate in place.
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
        `out`, or a new tensor.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
        UnsupportedError: No kernel takes this pair of formats.
    """
    require_tensor("x", x)
    if out is None and out_dtype is None and any_autocast():
        x, w = autocast(x), autocast_plain(w)
    dtype, w_format = x.dtype, format_of("w", w)
    if dtype not in _DTYPES:
        raise InvalidArgumentError(
            f"x has dtype {dtype}; it should be bfloat16, float16 or float32"
        )
    code = _DEFAULT if activations is None else _activations_code(activations, w, w_format)

    leading, whole = None, out
    if x.ndim != 2:
        leading = leading_shape("x", x)
        if out is not None:
            inputs = named_tensors(x=x, w=w, bias=bias, input_scale=input_scale)
            out = merge_output("out", out, leading, inputs)
        if addend is not None:
            addend = out if addend is whole else merge("addend", addend, leading)
        x = merge("x", x, leading)

    weights = members(w)
    if out is None or out_dtype is not None:
        out = _output(x, weights[0], out, out_dtype, dtype)
    if w_format == "nvfp4" and input_scale is not None:
        check_on_first_use(x)
    elif dtype == torch.float32 and PLAIN in formats_that_meet(w_format):
        x = x.half() if weights[0].dtype == torch.float16 else x.bfloat16()
    run_linear(
        x, *weights, input_scale, bias, addend, out, code, bool(pow2_scales), kernel, options
    )
    return out if leading is None else restore(out, leading, whole)


def _activations_code(activations: str, w: Operand | Tensor, w_format: str) -> int:
    if not isinstance(activations, str) or activations not in FORMATS:
        raise InvalidArgumentError(f"activations is {activations!r}; it should name a format")
    choices = formats_that_meet(w_format)
    if w_format != PLAIN and FORMATS[w_format].granularity in ("block", "group"):
        choices += ("fp8-token", "fp8-tensor")
    if activations not in choices:
        names = tuple(name for name in choices if name != PLAIN)
        raise UnsupportedError(
            f'activations is "{activations}"; with w in {word(w)} it should be '
            f"{either(names) + ', or else ' if names else ''}None"
        )
    return _ACTIVATIONS[FORMATS[activations].granularity]
