"""The adapters of a step's tokens, where vLLM's Punica wrapper keeps them."""

import functools
from typing import Any

from torch import Tensor
from vllm.lora.ops.triton_ops.lora_kernel_metadata import LoRAKernelMeta

from narrowgemm._lora import Segments


class Batch:
    """Its tensors stay in place, so CUDA graphs follow them."""

    def __init__(self, punica: Any, slots: int) -> None:
        self._slots: Tensor = punica._token_lora_indices
        if not hasattr(punica, "token_mapping_meta"):
            _keep_sorted(punica, slots)
        sorted_ = punica.token_mapping_meta
        self._is_idle: Tensor = sorted_.no_lora_flag_cpu
        self.segments = Segments(
            sorted_.lora_token_start_loc,
            sorted_.num_tokens_per_lora,
            sorted_.active_lora_ids,
            sorted_.token_indices_sorted_by_lora_ids,
            len(sorted_.active_lora_ids),
        )

    def is_idle(self) -> bool:
        """Whether no token has an adapter. vLLM replays a graph made so only for such steps."""
        return bool(self._is_idle)

    def slots(self, tokens: int) -> Tensor:
        """Each token's. Those of padding are stale."""
        return self._slots[:tokens]


def _keep_sorted(punica: Any, slots: int) -> None:
    """Only the GPU's wrapper sorts the tokens by adapter."""
    indices, update = punica._token_lora_indices, punica.update_metadata
    punica.token_mapping_meta = LoRAKernelMeta.make(slots, len(indices), indices.device)

    @functools.wraps(update)
    def update_and_sort(*args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        punica.token_mapping_meta.prepare_tensors(punica.token_lora_indices)

    punica.update_metadata = update_and_sort
