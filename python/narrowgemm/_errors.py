"""The ways in which a call fails. A failed allocation is torch's `OutOfMemoryError`."""

import torch


class InvalidArgumentError(RuntimeError):
    """An argument or a setting is wrong. Nothing has been written."""


class UnsupportedError(RuntimeError):
    """This build, device or forced kernel cannot run a valid call. Nothing has been written."""


class LaunchError(RuntimeError):
    """CUDA or the operating system failed. The outputs may be partly written."""


# After these, and no others, the call may be given to another library.
REFUSALS = (InvalidArgumentError, UnsupportedError)

BY_STATUS: tuple[type[RuntimeError], ...] = (
    RuntimeError,  # NG_OK
    InvalidArgumentError,
    UnsupportedError,
    InvalidArgumentError,  # NG_SCRATCH_TOO_SMALL
    LaunchError,
    torch.OutOfMemoryError,
)
