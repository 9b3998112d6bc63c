"""A Triton kernel that only reads memory. Import this module only where Triton is installed."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit  # type: ignore[untyped-decorator]
def _sum_blocks(  # type: ignore[no-untyped-def]
    words, sums, count, block: tl.constexpr, dependent: tl.constexpr
) -> None:
    if dependent:
        gdc_wait()
        gdc_launch_dependents()
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(words + offsets, offsets < count, 0)))


def sum_blocks(words: Tensor, sums: Tensor, block: int, warps: int, dependent: bool) -> None:
    """Write the wrapping sum of each `block` of int32 `words`, which keeps the loads alive."""
    _sum_blocks[(len(sums),)](
        words, sums, len(words), block, dependent, num_warps=warps, launch_pdl=dependent
    )
