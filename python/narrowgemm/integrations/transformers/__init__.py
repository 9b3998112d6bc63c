"""Models of the transformers library. It is imported only when one is loaded."""

import os
from typing import Any

import torch

from narrowgemm.integrations.transformers._adapters import Adapters

__all__ = ["Adapters", "from_pretrained"]


def from_pretrained(
    path_or_name: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
) -> Any:
    """Load a checkpoint into a transformers model whose quantised layers run on our kernels.

    It reads FP8 and NVFP4 checkpoints, and unquantised ones. Weights stay quantised in memory,
    nothing is unpickled, and no code from the checkpoint is run.

    Args:
        path_or_name: A folder, or a repository on the Hugging Face Hub.
        device: Where the model goes.
        dtype: Of the activations and the wide weights: bfloat16, float16 or float32. By default
            that in the checkpoint's configuration, or else bfloat16.

    Returns:
        The model, in evaluation mode.

    Raises:
        ValueError: The checkpoint is damaged or unsupported. The message names the file or tensor.
    """
    from narrowgemm.checkpoints._files import Checkpoint
    from narrowgemm.integrations.transformers._load import load_model

    return load_model(Checkpoint(path_or_name), torch.device(device), dtype)
