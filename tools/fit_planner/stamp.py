"""A Triton kernel that notes the time. Import this module only where Triton is installed."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer


@triton.jit(do_not_specialize=["slot"])  # type: ignore[untyped-decorator]
def _stamp(times, slot) -> None:  # type: ignore[no-untyped-def]
    tl.store(times + slot, globaltimer())


def stamp(times: Tensor, slot: int) -> None:
    """Write the GPU's time in ns to `times[slot]`, which is int64."""
    _stamp[(1,)](times, slot, num_warps=1)
