"""Counts and times kernels with torch's profiler."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.profiler import ProfilerActivity


def exclusive_times(spans: Iterable[tuple[float, float, str]]) -> dict[str, float]:
    """Share the time in which any kernel ran among the names of these (start, end, name).

    With PDL a kernel starts early and waits, so the time of an overlap goes to the one that ends
    first.
    """
    times: dict[str, float] = {}
    reached = float("-inf")
    for start, end, name in sorted(spans, key=lambda span: span[1]):
        times[name] = times.get(name, 0) + end - max(start, reached)
        reached = end
    return times


class Profile:
    """Records the GPU's kernels from now on, or on a CPU torch's operators."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        activity = ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU
        self._profiler = torch.profiler.profile(activities=[activity])
        self._wait()
        self._profiler.start()

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def stop(self) -> list[dict[str, Any]]:
        """Return each kernel's name, launches and microseconds, the longest first."""
        self._wait()
        self._profiler.stop()
        events = [event for event in self._profiler.events() if not event.is_user_annotation]
        if self._on_gpu:
            events = [event for event in events if event.device_type.name == "CUDA"]
            times = exclusive_times((e.time_range.start, e.time_range.end, e.name) for e in events)
        else:
            times = dict.fromkeys((event.name for event in events), 0.0)
            for event in events:
                times[event.name] += event.self_cpu_time_total
        launches = Counter(event.name for event in events)
        return [
            {"name": name, "launches": launches[name], "us": round(us, 2)}
            for name, us in sorted(times.items(), key=lambda item: -item[1])
        ]
