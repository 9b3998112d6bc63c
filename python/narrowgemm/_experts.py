"""Grouped products, and the mixture-of-experts layer."""

import torch
from torch import Tensor

from narrowgemm._autocast import any_autocast, autocast
from narrowgemm._gemm import _output
from narrowgemm._leading import leading_shape, merge, merge_output, restore
from narrowgemm._operation import operation
from narrowgemm._options import Options

run_fp8_grouped_gemm = operation("fp8_grouped_gemm")
_run_fp8_experts = operation("fp8_experts")


def fp8_grouped_gemm(
    x: Tensor,
    x_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    *,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
    indices: Tensor | None = None,
    expected_rows: int = 0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor:
    """Multiply each row of `x` by its own group's `w[g].T`, as `fp8_block_gemm` would.

    Exactly one of `offsets`, `counts` and `indices` gives the groups. It is int32 or int64, is
    read on the device, and may hold any values. Rows past the last offset or a group's count are
    not written.

    Args:
        x: `[M, K]` activations, or `[G, M, K]` with `counts`; `float8_e4m3fn`.
        x_scale: `[M, ceil(K / 128)]`, or `[G, M, ceil(K / 128)]`.
        w: `[G, N, K]` weights, `float8_e4m3fn`.
        w_scale: `[G, ceil(N / 128), ceil(K / 128)]`, or `[G, N, ceil(K / 128)]`.
        offsets: `[G]`, the cumulative sum of the groups' sizes, whose rows follow one another.
        counts: `[G]`, the number of leading rows of `x[g]` that hold tokens.
        indices: `[M]`, each row's group. A row of no group, such as -1, gives zeros.
        expected_rows: A typical group's size, for the planner only. 0 assumes that all rows count.
        out: `[M, N]` or `[G, M, N]`, to write into.
        out_dtype: bfloat16 (the default), float16 or float32.
        kernel: Forces a kernel of `fp8_block_gemm`, by its name or by a label from `explain`.
        options: Settings for this call alone.

    Returns:
        `out`, or a new tensor.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
    """
    out = _output(x, w, out, out_dtype, torch.bfloat16)
    run_fp8_grouped_gemm(
        x,
        x_scale,
        w,
        w_scale,
        offsets,
        counts,
        indices,
        out,
        1,
        False,
        expected_rows,
        kernel,
        options,
    )
    return out


def fp8_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_gate_up: Tensor,
    w_gate_up_scale: Tensor,
    w_down: Tensor,
    w_down_scale: Tensor,
    *,
    first_expert: int = 0,
    expected_rows: int = 0,
    out: Tensor | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor:
    """Compute each token's weighted sum of `down(silu(gate(x)) * up(x))` over its experts.

    Both products take their input quantised in groups of 128, and round to bfloat16. The sum is
    FP32, in top-k order. An id outside the local experts adds nothing. T stands for any number of
    leading dimensions. Autocast casts `x` as for `F.linear`, unless `out` is given.

    Args:
        x: `[T, H]` tokens; bfloat16, float16 or float32.
        expert_ids: `[T, top_k]`, int32 or int64.
        expert_weights: `[T, top_k]`, of any type that `x` may have.
        w_gate_up: `[E, 2 * I, H]`, `float8_e4m3fn`, the gate's rows first.
        w_gate_up_scale: Its scales, as for `fp8_grouped_gemm`.
        w_down: `[E, H, I]`, `float8_e4m3fn`.
        w_down_scale: Its scales.
        first_expert: The id of the expert whose weights come first, under expert parallelism.
        expected_rows: A typical expert's tokens, for the planner only. 0 assumes that every id is
            local.
        out: `[T, H]`, to write into. It may be `x` itself.
        kernel: Forces a kernel of `fp8_block_gemm` on both products.
        options: Settings for this call alone.

    Returns:
        `out`, or a new tensor of the shape and type of `x`.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
    """
    if out is None and any_autocast():
        x = autocast(x)
    weights = (w_gate_up, w_gate_up_scale, w_down, w_down_scale)
    if x.ndim != 2:
        leading = leading_shape("x", x)
        inputs = {"expert_ids": expert_ids, "expert_weights": expert_weights}
        inputs |= {} if out is x else {"x": x}
        rows = fp8_experts(
            merge("x", x, leading),
            merge("expert_ids", expert_ids, leading),
            merge("expert_weights", expert_weights, leading),
            *weights,
            first_expert=first_expert,
            expected_rows=expected_rows,
            out=None if out is None else merge_output("out", out, leading, inputs),
            kernel=kernel,
            options=options,
        )
        return restore(rows, leading, out)
    if out is None:
        out = x.new_empty(x.shape)
    _run_fp8_experts(
        x, expert_ids, expert_weights, *weights, out, first_expert, expected_rows, kernel, options
    )
    return out
