"""Models of the transformers library. It is imported only when one is loaded."""

import os
from typing import Any

import torch

from narrowgemm.integrations.transformers._adapters import Adapters

__all__ = ["Adapters", "from_pretrained"]


def from_pretrained(
    path_or_name: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    **options: Any,
) -> Any:
    """Load a checkpoint into a transformers model whose quantised layers run on our kernels.

    It reads quantised checkpoints and wide ones. Weights stay quantised in memory, nothing is
    unpickled, and no code from the checkpoint is run unless `trust_remote_code` says so.

    Args:
        path_or_name: A folder, or a repository on the Hugging Face Hub.
        device: Where the whole model goes. By default the CPU.
        dtype: Of the activations and the wide weights: bfloat16, float16 or float32. By default
            that in the checkpoint's configuration, or else bfloat16.
        **options: Those of transformers' `from_pretrained`, such as `device_map`, `revision`,
            `attn_implementation` and `tp_plan`. `quantization_config` takes a `NarrowGemmConfig`.

    Returns:
        The model, in evaluation mode.

    Raises:
        ValueError: The checkpoint is damaged or unsupported. The message names the file or tensor.
    """
    from narrowgemm.integrations.transformers._load import load_model, open_checkpoint

    return load_model(open_checkpoint(path_or_name, options), device, dtype, **options)
