"""Times kernels by name, where DeepGEMM's names stand for what runs here in their place."""

import os
import re
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from narrowgemm._errors import InvalidArgumentError

# DeepGEMM's kernels on Hopper. Callers give any part of such a name.
_GEMMS = ("deep_gemm::sm90_fp8_gemm_1d1d_impl", "deep_gemm::sm90_fp8_gemm_1d2d_impl")
_LAYOUTS = ("deep_gemm::transpose_fp32", "deep_gemm::transpose_and_pack_fp32_into_ue8m0")
_OURS = re.compile(r"\bng::|^_ZN2ng")  # The profiler leaves a name mangled if it must.

# Several times any L2. It is filled as complex numbers, so that its kernel is known by its name.
_FLUSH_BYTES = 2**28
_FLUSH_NAME = "complex"
_BARRIER_CYCLES = 20_000_000  # About 10 ms, in which every rank can queue its call.


class Launch(NamedTuple):
    """One run of a kernel, with its times in microseconds."""

    start: float
    end: float
    name: str


def _busy_us(launches: Sequence[Launch]) -> float:
    """Under PDL two kernels overlap, and that time counts once."""
    total, reached = 0.0, float("-inf")
    for start, end, _ in sorted(launches):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def seconds_of(name: str, launches: Sequence[Launch], calls: int, may_be_several: bool) -> float:
    """The time that `name` stands for in a profile of `calls` calls, or 0 if nothing."""
    ours = [each for each in launches if _OURS.search(each.name)]
    if ours and any(name in kernel for kernel in _GEMMS):
        return _busy_us(ours) / calls / 1e6
    named = [each for each in launches if name in each.name]
    if not named and any(name in kernel for kernel in _LAYOUTS):
        return _busy_us([each for each in launches if _FLUSH_NAME not in each.name]) / calls / 1e6
    kernels = sorted({each.name for each in named})
    if len(kernels) > 1 and not may_be_several:
        # As in DeepGEMM, whose tests catch this type.
        raise AssertionError(f"{name!r} is in the names of {len(kernels)} kernels: {kernels}")
    return sum(each.end - each.start for each in named) / max(len(named), 1) / 1e6


def _profile(
    fn: Callable[[], object],
    calls: int,
    trace_path: str | None,
    flush_l2: bool,
    barrier: Callable[[], object] | None,
) -> list[Launch]:
    flush = torch.empty(_FLUSH_BYTES // 8 if flush_l2 else 0, dtype=torch.complex64, device="cuda")
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(calls):
            flush.fill_(1j)
            if barrier is not None:
                torch.cuda._sleep(_BARRIER_CYCLES)
                barrier()
            fn()
        torch.cuda.synchronize()
    if trace_path is not None:
        profiler.export_chrome_trace(trace_path)
    return [
        Launch(event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events()
        if event.device_type.name == "CUDA"
    ]


def _wall_seconds(fn: Callable[[], object], calls: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        fn()
    wait()
    return (time.perf_counter() - start) / calls


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> float | tuple[float, ...]:
    """Return the mean seconds of the kernel whose name contains each of `kernel_names`, or 0.

    The name of a GEMM of DeepGEMM's gives the time of all of our kernels in a call of `fn`, and
    that of a layout kernel the time of all its kernels. Without a GPU, or beside another profiler
    (`DG_USE_NVIDIA_TOOLS=1`), every name gives the wall time of a call. `suppress_kineto_output`
    has no effect.
    """
    if num_tests < 1:
        raise InvalidArgumentError(f"num_tests is {num_tests}; it should be 1 or more")
    names = (kernel_names,) if isinstance(kernel_names, str) else kernel_names
    fn()
    if torch.cuda.is_available() and os.environ.get("DG_USE_NVIDIA_TOOLS", "0") == "0":
        launches = _profile(fn, num_tests, trace_path, flush_l2, barrier)
        times = tuple(seconds_of(x, launches, num_tests, with_multiple_kernels) for x in names)
    else:
        times = (_wall_seconds(fn, num_tests),) * len(names)
    return times[0] if isinstance(kernel_names, str) else times
