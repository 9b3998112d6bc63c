"""SGLang's description of a batch, and the segments that each family of its kernels reads in it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from narrowgemm._errors import InvalidArgumentError

_SMALLEST_CHUNK = 16

# The members of ng_lora_batch, in order.
Batch = tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor | None, int]


@dataclass
class LoRABatchInfo:
    """Which adapter serves which tokens. Any object with these attributes will do."""

    use_cuda_graph: bool
    bs: int
    num_segments: int | None
    seg_indptr: Tensor
    weight_indices: Tensor
    lora_ranks: Tensor
    scalings: Tensor
    max_len: int | None
    seg_lens: Tensor | None
    permutation: Tensor | None = None
    expected_tokens: int | None = None
    has_active_lora: bool = False
    is_prefill: bool = False
    req_seg_indptr: Tensor | None = None
    req_weight_indices: Tensor | None = None
    moe_lora_info: Any = None


def by_lengths(info: LoRABatchInfo, permuted: bool = True) -> Batch:
    """The `triton` back end's segments. Those from `bs` on are stale."""
    permutation = info.permutation if permuted else None
    return (
        info.seg_indptr,
        info.seg_lens,
        info.weight_indices,
        info.lora_ranks,
        permutation,
        info.bs,
    )


def by_chunks(info: LoRABatchInfo, tokens: Tensor) -> Batch:
    """The `csgmv` back end's. A graph covers as many chunks as `tokens` can make."""
    if info.use_cuda_graph:
        most = (tokens.shape[0] if tokens.ndim else 0) // _SMALLEST_CHUNK + info.lora_ranks.numel()
        return _by_edges(info, min(info.weight_indices.numel(), most))
    if info.num_segments is None:
        raise InvalidArgumentError(
            "batch_info.num_segments is None; outside a graph it should be a count"
        )
    return _by_edges(info, info.num_segments)


def by_either(info: LoRABatchInfo) -> Batch:
    """Either back end's, as the MLA steps read them."""
    count = info.weight_indices.numel() if info.use_cuda_graph else info.num_segments or info.bs
    return _by_edges(info, count)


def _by_edges(info: LoRABatchInfo, count: int) -> Batch:
    return info.seg_indptr, None, info.weight_indices, info.lora_ranks, info.permutation, count
