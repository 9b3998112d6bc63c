"""SGLang's twelve LoRA kernels. Hints that only size its grids are accepted and not needed."""

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._lora import run_expand, run_lookup, run_shrink
from narrowgemm.compat.sglang._lora_batch import (
    Batch,
    LoRABatchInfo,
    by_chunks,
    by_either,
    by_lengths,
)


def _output_shape(x: Tensor, weights: Tensor) -> tuple[int, ...]:
    # An operand of the wrong rank is left for the library to refuse.
    return (*x.shape[:-1], *weights.shape[-2:-1])


def _shrink(x: Tensor, weights: Tensor, slices: int, batch: Batch) -> Tensor:
    out = x.new_empty(_output_shape(x, weights))
    run_shrink(x, weights, out, slices, *batch, None)
    return out


def _expand(
    x: Tensor,
    weights: Tensor,
    out: Tensor | None,
    info: LoRABatchInfo,
    batch: Batch,
    slices: int = 1,
    offsets: Tensor | None = None,
) -> Tensor:
    if out is None:
        out = x.new_zeros(_output_shape(x, weights))
    run_expand(x, weights, out, info.scalings, offsets, slices, *batch, None)
    return out


def _look_up(
    ids: Tensor, weights: Tensor, batch: Batch, vocab_size: int | None, extra: Tensor | None = None
) -> Tensor:
    _require_three_dimensions(weights=weights)
    out = weights.new_empty((ids.numel(), weights.shape[1]))
    vocabulary = weights.shape[2] if vocab_size is None else vocab_size
    run_lookup(ids, weights, extra, out, vocabulary, vocab_size is not None, *batch, None)
    return out


def _require_three_dimensions(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.ndim != 3:
            raise InvalidArgumentError(
                f"{name} has shape {list(tensor.shape)}; it should have 3 dimensions"
            )


def _rows_by_head(weights: Tensor, heads: int, each: int, first: int, count: int) -> Tensor:
    """View `count` of each head's rows, from `first` on, as [L, H, count, R]."""
    if min(first, count) < 0 or first + count > each or weights.shape[1] < heads * each:
        raise InvalidArgumentError(
            f"B_buf has {weights.shape[1]} rows, {each} to a head; it should have {heads} heads, "
            f"each with rows {first} to {first + count - 1}"
        )
    return torch.unflatten(weights[:, : heads * each], 1, (heads, each)).narrow(2, first, count)


def sgemm_lora_a_fwd(
    x: Tensor, weights: Tensor, batch_info: LoRABatchInfo, stack_num: int = 1
) -> Tensor:
    """Shrink `x` [S, K] by `weights` [L, stack_num * R, K], into a new [S, stack_num * R]."""
    return _shrink(x, weights, stack_num, by_lengths(batch_info))


def chunked_sgmv_lora_shrink_forward(
    x: Tensor,
    weights: Tensor,
    batch_info: LoRABatchInfo,
    num_slices: int,
    split_k: int | None = None,
) -> Tensor:
    """Shrink as `sgemm_lora_a_fwd` does, over chunks. The planner chooses its own split of K."""
    if split_k is not None and split_k < 1:
        raise ValueError(f"split_k is {split_k}; it should be 1 or more")
    return _shrink(x, weights, num_slices, by_chunks(batch_info, x))


def sgemm_lora_b_fwd(
    x: Tensor, weights: Tensor, batch_info: LoRABatchInfo, base_output: Tensor | None = None
) -> Tensor:
    """Expand `x` [S, R] by `weights` [L, N, R], and add that to `base_output` or to zeros."""
    return _expand(x, weights, base_output, batch_info, by_lengths(batch_info))


def qkv_lora_b_fwd(
    x: Tensor,
    qkv_lora_b: Tensor,
    batch_info: LoRABatchInfo,
    output_offset: Tensor,
    max_qkv_out_dim: int,
    base_output: Tensor | None = None,
    n_slices: int = 3,
) -> Tensor:
    """Expand `x` [S, n_slices * R] into the slices that `output_offset` bounds."""
    batch = by_lengths(batch_info)
    return _expand(x, qkv_lora_b, base_output, batch_info, batch, n_slices, output_offset)


def gate_up_lora_b_fwd(
    x: Tensor,
    gate_up_lora_b: Tensor,
    batch_info: LoRABatchInfo,
    output_dim: int,
    base_output: Tensor | None = None,
) -> Tensor:
    """Expand `x` [S, 2 * R] into two slices of `output_dim` columns each."""
    _require_three_dimensions(gate_up_lora_b=gate_up_lora_b)
    rows = gate_up_lora_b.shape[1]
    if not 0 <= 2 * output_dim <= rows:
        raise InvalidArgumentError(
            f"output_dim is {output_dim}; it should be half of the {rows} rows of gate_up_lora_b"
        )
    weights = gate_up_lora_b if rows == 2 * output_dim else gate_up_lora_b[:, : 2 * output_dim]
    return _expand(x, weights, base_output, batch_info, by_lengths(batch_info), 2)


def chunked_sgmv_lora_expand_forward(
    x: Tensor,
    weights: Tensor,
    batch_info: LoRABatchInfo,
    slice_offsets: Tensor,
    max_slice_size: int,
    base_output: Tensor | None,
    slice_offsets_cpu: Tensor | None = None,
) -> Tensor:
    """Expand over chunks, into the slices that `slice_offsets` bounds."""
    batch, slices = by_chunks(batch_info, x), slice_offsets.numel() - 1
    return _expand(x, weights, base_output, batch_info, batch, slices, slice_offsets)


def embedding_lora_a_fwd(
    input_ids: Tensor,
    weights: Tensor,
    batch_info: LoRABatchInfo,
    vocab_size: int,
    extra_embeddings: Tensor | None = None,
) -> Tensor:
    """Copy each id's column of `weights` [L, R, V] into a new [S, R] that is otherwise zero."""
    batch = by_lengths(batch_info, permuted=False)
    return _look_up(input_ids, weights, batch, vocab_size, extra_embeddings)


def chunked_embedding_lora_a_forward(
    input_ids: Tensor, weights: Tensor, batch_info: LoRABatchInfo, vocab_size: int
) -> Tensor:
    """Look up as `embedding_lora_a_fwd` does, over chunks and whatever `vocab_size` is."""
    return _look_up(input_ids, weights, by_chunks(batch_info, input_ids), None)


def step_a_q_fwd(
    q_nope: Tensor, B_buf: Tensor, batch_info: LoRABatchInfo, full_K_per_head: int
) -> Tensor:
    """Shrink `q_nope` [S, H, P] by each head's key rows of `B_buf`, into a new [S, H, R]."""
    _require_three_dimensions(q_nope=q_nope, B_buf=B_buf)
    keys = _rows_by_head(B_buf, q_nope.shape[1], full_K_per_head, 0, q_nope.shape[2])
    return _shrink(q_nope, keys.mT, 1, by_either(batch_info))


def step_b_q_fwd(
    q_lora_a: Tensor, A_buf: Tensor, batch_info: LoRABatchInfo, base_output: Tensor
) -> Tensor:
    """Expand `q_lora_a` [S, H, R] by `A_buf` [L, R, C], adding to `base_output` [S, H, C]."""
    _require_three_dimensions(q_lora_a=q_lora_a, A_buf=A_buf)
    return _expand(q_lora_a, A_buf.mT, base_output, batch_info, by_either(batch_info))


def step_a_v_fwd(attn_output: Tensor, A_buf: Tensor, batch_info: LoRABatchInfo) -> Tensor:
    """Shrink `attn_output` [S, H, C] by `A_buf` [L, R, C], into a new [S, H, R]."""
    _require_three_dimensions(attn_output=attn_output, A_buf=A_buf)
    return _shrink(attn_output, A_buf, 1, by_either(batch_info))


def step_b_v_fwd(
    attn_lora_a: Tensor,
    B_buf: Tensor,
    batch_info: LoRABatchInfo,
    base_output: Tensor,
    qk_nope_head_dim: int,
    v_head_dim: int,
) -> Tensor:
    """Expand `attn_lora_a` [S, H, R] by each head's value rows, adding to `base_output`."""
    _require_three_dimensions(attn_lora_a=attn_lora_a, B_buf=B_buf)
    each = qk_nope_head_dim + v_head_dim
    values = _rows_by_head(B_buf, attn_lora_a.shape[1], each, qk_nope_head_dim, v_head_dim)
    return _expand(attn_lora_a, values, base_output, batch_info, by_either(batch_info))
