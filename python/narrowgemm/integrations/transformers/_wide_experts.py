"""`experts_implementation="narrowgemm"`, which runs experts that are not quantised on `moe`."""

import inspect
from typing import Any

import torch
from torch import Tensor

from narrowgemm._moe import moe
from narrowgemm.nn import _wide


def forward(module: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """Apply 16-bit experts. Those that `moe` cannot run get their own `forward`."""
    if "_narrowgemm_activation" not in vars(module):
        module._narrowgemm_activation = _wide.is_experts(module) and _wide.known_activation(module)
    if not module._narrowgemm_activation or module.down_proj.dtype == torch.float32:
        return inspect.unwrap(type(module).forward)(module, x, top_k_index, top_k_weights)
    first, down = (getattr(module, f"{name}_bias", None) for name in _wide.stack_names(module))
    options = {
        "activation": module._narrowgemm_activation,
        "gate_up_bias": first,
        "down_bias": down,
    }
    stacks = (getattr(module, name) for name in _wide.stack_names(module))
    upright = (stack.mT if _wide.is_transposed(module) else stack for stack in stacks)
    return moe(x, top_k_index, top_k_weights, *upright, **options)
