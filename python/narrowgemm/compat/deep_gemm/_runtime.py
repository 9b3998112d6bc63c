"""DeepGEMM's settings, which are views of narrowgemm's own."""

import functools

import torch

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._registry import device_info
from narrowgemm._settings import DEPENDENT_LAUNCH, NUM_SMS, get_option, set_option


@functools.cache
def _sm_count_of(device: int | str) -> int:
    return device_info(device).sm_count


def current_gpu() -> int | str:
    """Without a GPU an H100 stands in, so that a caller's arithmetic still works."""
    return torch.cuda.current_device() if torch.cuda.is_available() else "h100"


def _sm_count() -> int:
    return _sm_count_of(current_gpu())


def get_num_sms() -> int:
    """Return the number of SMs that kernels may use on the current device."""
    count = _sm_count()
    return min(get_option(NUM_SMS), count) or count


def set_num_sms(n: int, /) -> None:
    """Limit kernels to `n` SMs, odd or even; 0 restores all."""
    if n != 0 and not 0 < n <= _sm_count():
        raise InvalidArgumentError(
            f"the number of SMs is {n}; it should be from 0 to {_sm_count()}"
        )
    set_option(NUM_SMS, n)


def get_pdl() -> bool:
    """Return whether programmatic dependent launch is on beside any kernel, and not only ours."""
    return get_option(DEPENDENT_LAUNCH) == 1


def set_pdl(flag: bool, /) -> None:
    """Turn programmatic dependent launch on or off for later calls."""
    set_option(DEPENDENT_LAUNCH, bool(flag))
