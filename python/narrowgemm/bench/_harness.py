"""The one way in which every suite checks and times its contenders.

A contender's calls are captured in a CUDA graph, so that the gaps between launches count and the
host's time does not. Call `i` uses copy `i` of the weights, which together outgrow the L2 cache.
On the CPU a loop stands in for the graph.
"""

import contextlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowgemm.bench._results import Timing

ROTATED_BYTES = 256 << 20
PAUSE_S = 0.02
MIN_CALLS = 20
MIN_CALLS_OF_LARGEST = 4
_LARGEST_FLOPS = 2e11
_MAX_COPIES = 512  # Weights below 0.5 MB would otherwise need graphs of thousands of calls.
_LONG_REPLAY_US = 3000  # From here on, a first replay's extra cost is lost in its length.
_HANG_S = 20.0
# About 0.5 ms of spinning, during which the host submits the graph. Otherwise the start event
# would fire on an idle card, and the submission would be timed too: after a pause it takes 0.2 ms.
_HEAD_START_CYCLES = 1_000_000

Outputs = Sequence[Tensor]


class DeviceLostError(Exception):
    """A kernel hung or faulted, so that nothing more can run in this process."""


@dataclass(frozen=True)
class Contender:
    """One way to do a problem. Contenders of the same name are settings of one peer."""

    name: str
    call: Callable[[int], Outputs]
    """Does the work on copy `i` of the operands, and returns what it wrote."""
    check: Callable[[Outputs], str | None]
    """Says what is wrong with those outputs, if anything."""
    setting: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
    """Is in force during the calls."""
    label: str | None = None
    rotation: "Rotation | None" = None
    """In place of the race's, for weights of another size."""


@dataclass(frozen=True)
class Rotation:
    """How many calls a graph holds, and over how many copies of the weights."""

    copies: int
    calls: int

    def indices(self) -> list[int]:
        """Return the copy that each call uses."""
        return [call % self.copies for call in range(self.calls)]


class _Loop:
    """A contender's calls, ready to be repeated."""

    def __init__(self, contender: Contender, rotation: Rotation) -> None:
        self.contender = contender
        self.rotation = rotation
        with contender.setting():
            self.outputs = contender.call(0)

    def issue(self) -> None:
        for index in self.rotation.indices():
            self.outputs = self.contender.call(index)

    def replay_us(self) -> float:
        """Run all the calls, and return the time of one."""
        with self.contender.setting():
            start = time.perf_counter()
            self.issue()
            return (time.perf_counter() - start) * 1e6 / self.rotation.calls


class _Graph(_Loop):
    def __init__(self, contender: Contender, rotation: Rotation) -> None:
        # The eager call lets a peer compile and allocate, which it may not do while capturing.
        super().__init__(contender, rotation)
        self.start, self.end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._finish()
        # torch.cuda.graph() would also collect garbage and empty the allocator's cache, which
        # takes longer than all the rest.
        self.graph = torch.cuda.CUDAGraph()
        with contender.setting():
            self.graph.capture_begin()
            try:
                self.issue()
            finally:
                self.graph.capture_end()

    def replay_us(self) -> float:
        torch.cuda._sleep(_HEAD_START_CYCLES)
        self.start.record()
        self.graph.replay()
        self._finish()
        return float(self.start.elapsed_time(self.end)) * 1e3 / self.rotation.calls

    def _finish(self) -> None:
        """Wait by polling, so that a signal is heard and a hung kernel is named."""
        name = " ".join(filter(None, (self.contender.name, self.contender.label)))
        deadline = time.monotonic() + _HANG_S
        try:
            self.end.record()
            while not self.end.query():
                if time.monotonic() > deadline:
                    raise DeviceLostError(f"{name} did not finish in {_HANG_S:.0f} s")
        except RuntimeError as error:
            raise DeviceLostError(f"{name} faulted: {summarise(error)}") from error


class Harness:
    """Checks and times contenders on one device. Use it within `running()`."""

    def __init__(self, device: torch.device, rounds: int) -> None:
        self.device = device
        self.rounds = rounds
        self.on_gpu = device.type == "cuda"

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Move all work to a side stream, since the default one cannot be captured."""
        if not self.on_gpu:
            yield
            return
        torch.cuda.synchronize(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(torch.cuda.Stream(self.device)):
            yield
            torch.cuda.synchronize()

    def copies(self, weight_bytes: int) -> int:
        """Return how many copies of the weights keep each of them out of the cache."""
        return min(math.ceil(ROTATED_BYTES / weight_bytes), _MAX_COPIES) if self.on_gpu else 2

    def rotation(self, copies: int, flops: float = 0) -> Rotation:
        """Make whole turns only, so that a replay never starts on the copy that was read last."""
        least = MIN_CALLS if self.on_gpu and flops < _LARGEST_FLOPS else MIN_CALLS_OF_LARGEST
        return Rotation(copies, math.ceil(least / copies) * copies)

    def race(
        self, contenders: Sequence[Contender], rotation: Rotation, *, brisk: bool = False
    ) -> dict[str, Timing]:
        """Replay the contenders in turn, each at its best setting, and take the medians.

        The pause between replays lets the card's clocks recover. If `brisk`, it is cut to four
        times a replay's own length, where that is shorter.
        """
        settings = defaultdict(list)
        for contender in contenders:
            settings[contender.name].append(self._prepare(contender, rotation))
        entries = {name: _fastest(options) for name, options in settings.items()}

        samples = defaultdict(list)
        pause_s = PAUSE_S
        for _ in range(self.rounds):
            for name, (loop, _timing) in entries.items():
                if loop is None:
                    continue
                if self.on_gpu:
                    time.sleep(pause_s)
                samples[name].append(loop.replay_us())
                if brisk:
                    pause_s = min(PAUSE_S, 4e-6 * samples[name][-1] * rotation.calls)
        for name, times in samples.items():
            entries[name][1].us = round(statistics.median(times), 3)
        return {name: timing for name, (_loop, timing) in entries.items()}

    def sample(self, contender: Contender, rotation: Rotation) -> Timing:
        """Check and time one contender without pauses, which takes a few milliseconds."""
        loop, timing = self._prepare(contender, rotation)
        if loop and timing.us and timing.us * rotation.calls < _LONG_REPLAY_US:
            timing.us = round(min(loop.replay_us(), loop.replay_us()), 3)
        return timing

    def synchronize(self) -> None:
        """Wait for the work that has been issued."""
        if self.on_gpu:
            torch.cuda.synchronize()

    def _prepare(self, contender: Contender, rotation: Rotation) -> tuple[_Loop | None, Timing]:
        """Capture the calls, time a first replay, and check what it wrote."""
        timing = Timing(label=contender.label)
        try:
            loop = (_Graph if self.on_gpu else _Loop)(contender, contender.rotation or rotation)
            spoil(loop.outputs)
            first_us = loop.replay_us()
            timing.error = contender.check(loop.outputs)
            timing.us = round(first_us, 3)
        except DeviceLostError:
            raise
        except Exception as error:  # A peer may raise anything, and the others should still run.
            timing.error = summarise(error)
            return None, timing
        return loop, timing


def spoil(outputs: Outputs) -> None:
    """Overwrite outputs, so that one contender cannot pass on what another left there."""
    for output in outputs:
        output.fill_(math.nan if output.is_floating_point() else -1)


def summarise(error: BaseException) -> str:
    """Return an exception in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _fastest(options: list[tuple[_Loop | None, Timing]]) -> tuple[_Loop | None, Timing]:
    right = [(loop, timing) for loop, timing in options if loop and not timing.error]
    if len(right) < 2:
        return right[0] if right else options[0]
    turns = [[loop.replay_us() for loop, _ in right] for _ in range(3)]
    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    return right[medians.index(min(medians))]
