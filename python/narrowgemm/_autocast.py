"""Gives an operation the inputs that `torch.autocast` would give `F.linear`."""

import torch
from torch import Tensor

_ELIGIBLE = (torch.float32, torch.bfloat16, torch.float16)

# Much quicker than asking about a tensor's device, so callers ask this first.
any_autocast = torch._C._is_any_autocast_enabled


def autocast(x: Tensor) -> Tensor:
    """Cast `x` if autocast is on for its device."""
    device = x.device.type
    if x.dtype in _ELIGIBLE and device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x
