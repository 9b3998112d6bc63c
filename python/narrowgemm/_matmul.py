"""The GEMM, for operands of any format."""

import math

import torch
from torch import Tensor

from narrowgemm._arguments import autocast_plain, format_of, members, named_tensors, word
from narrowgemm._autocast import any_autocast
from narrowgemm._errors import InvalidArgumentError, UnsupportedError
from narrowgemm._formats import either, formats_that_meet
from narrowgemm._gemm import _output
from narrowgemm._leading import Shape, leading_shape, merge, merge_output, restore
from narrowgemm._nvfp4_check import check_on_first_use
from narrowgemm._operand import Operand, assemble, describe
from narrowgemm._operation import operation
from narrowgemm._options import Options

run_matmul = operation("matmul")


def matmul(
    x: Operand | Tensor,
    w: Operand | Tensor,
    *,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    addend: Tensor | None = None,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
    indices: Tensor | None = None,
    expected_rows: int = 0,
    fast_accumulation: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor:
    """Compute `alpha * x @ w.mT + bias + addend`. Weights are `[N, K]`, as for `F.linear`.

    Sums are FP32 and the result is rounded once. With one matrix `w`, `x` has any leading
    dimensions. With a stack, `x` is a stack too, or one of `offsets`, `counts` and `indices` gives
    each row's group. They are int32 or int64, are read on the device, and may hold any values.
    Autocast casts plain tensors as for `F.linear`, unless `out` or `out_dtype` is given.

    Args:
        x: Activations: an `Operand`, or a tensor of bfloat16 or float16.
        w: Weights, likewise. "fp8-block" and "fp8-group" meet `x` in "fp8-group", and "fp8-block32"
            and "fp8-group32" in "fp8-group32"; "fp8-channel" and "fp8-tensor" meet "fp8-token" or
            "fp8-tensor"; "mxfp8" is "fp8-group32" with other scales. The 4-bit formats meet a
            tensor; "nvfp4" also meets "nvfp4", and "mxfp4" meets FP8 in groups. A tensor meets a
            tensor of its dtype.
        bias: `[N]`, or one such row for each matrix of a stack `w`.
        alpha: Multiplies the product, and not `bias` or `addend`.
        addend: Of the result's shape. Pass `out` itself to accumulate in place.
        offsets: `[G]`, the cumulative sum of the groups' sizes, for `x` of `[M, K]`. Rows past the
            last are not written.
        counts: `[G]`, the leading rows of each `x[g]` that hold tokens. Others are not written.
        indices: `[M]`, each row's group. A row of no group, such as -1, gives zeros.
        expected_rows: A typical group's size, for the planner only. 0 assumes that all rows count.
        fast_accumulation: As for `fp8_scaled_gemm`. Other formats ignore it.
        out: To write into, with the shape of `x` but N for K.
        out_dtype: bfloat16, float16 or float32. By default float16 if `x` is, else bfloat16.
        kernel: Forces a kernel, by its name or by a label from `explain`.
        options: This call's own settings.

    Returns:
        `out`, or a new tensor.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
        UnsupportedError: No kernel takes this pair of formats.
    """
    if out is None and out_dtype is None and any_autocast():
        x, w = autocast_plain(x), autocast_plain(w)
    x_format, w_format = format_of("x", x), format_of("w", w)
    if x_format not in formats_that_meet(w_format):
        raise UnsupportedError(
            f"no kernel multiplies x in {word(x)} by w in {word(w)}; with that w, x should be "
            f"{either(formats_that_meet(w_format))}"
        )
    if isinstance(x, Operand) and x.offset != (0, 0):
        raise InvalidArgumentError(f"x has offset {x.offset}; only w should have one")
    if isinstance(alpha, Tensor):
        raise InvalidArgumentError("alpha is a tensor; it should be a number")

    # Leading dimensions become rows, or where they must stay apart, one dimension of matrices.
    is_batched = w.ndim > 2 or (x_format == "nvfp4" and x.ndim > 2)
    kept, leading, whole = 1 + is_batched, None, out
    if x.ndim != kept + 1 and offsets is None and counts is None and indices is None:
        leading = _leading(x, w, kept)
        if out is not None:
            out = merge_output("out", out, leading, named_tensors(x=x, w=w, bias=bias), kept)
        if addend is not None:
            addend = out if addend is whole else merge("addend", addend, leading, kept)
        if w.ndim > 2:
            w = _merge("w", w, leading, kept)
            if bias is not None and bias.ndim > 1:
                bias = merge("bias", bias, leading)
        x = _merge("x", x, leading, kept)

    tokens, weights = members(x), members(w)
    if out is None or out_dtype is not None:
        default = torch.float16 if tokens[0].dtype == torch.float16 else torch.bfloat16
        out = _output(tokens[0], weights[0], out, out_dtype, default)
    if x_format == "nvfp4":
        check_on_first_use(tokens[0])
    run_matmul(
        *tokens[:5],
        *weights,
        offsets,
        counts,
        indices,
        bias,
        addend,
        out,
        alpha,
        expected_rows,
        bool(fast_accumulation),
        kernel,
        options,
    )
    return out if leading is None else restore(out, leading, whole)


def _leading(x: Operand | Tensor, w: Operand | Tensor, kept: int) -> Shape:
    """The dimensions of `x` before the last `kept`."""
    if w.ndim > 2 and tuple(x.shape[:-2]) != tuple(w.shape[:-2]):
        raise InvalidArgumentError(
            f"x has shape {list(x.shape)} and w {list(w.shape)}; x should be a like stack of "
            "matrices, or else one of offsets, counts and indices should be given"
        )
    codes = x.codes if isinstance(x, Operand) else x
    return leading_shape("x", codes) if kept == 1 else tuple(codes.shape[:-2])


def _merge(name: str, operand: Operand | Tensor, leading: Shape, kept: int) -> Operand | Tensor:
    """`merge` for an operand. With a global scale, only a vector becomes rows."""
    if not isinstance(operand, Operand):
        return merge(name, operand, leading, kept)
    scale, third = operand.scale, operand.global_scale
    if operand.format == "fp8-tensor" and kept == 1:
        scale = scale.expand(*leading, 1)
    if kept == 2 or operand.scale_layout in (None, "linear"):
        scale = merge(f"{name}_scale", scale, leading, kept)
    if operand.zero_point is not None:
        third = merge(f"{name}_zero_point", operand.zero_point, leading, kept)
    elif kept == 2 and third is not None:
        third = third.reshape(math.prod(leading))
    codes = merge(name, operand.codes, leading, kept)
    return assemble(describe(operand), codes, scale, third)
