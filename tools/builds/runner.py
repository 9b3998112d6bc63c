"""One build's side of `race_builds`. It works only when asked, and leaves the GPU idle after."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm.bench._harness import Contender, Harness, Outputs, _Graph, _Loop
from tools.builds.problems import Work, problems

_CACHED_BYTES = 16 << 30  # The other build needs its share of the memory.


def fingerprint(tensor: Tensor) -> int:
    """Hash on the device. Each word has an odd factor of its own, so any one change shows."""
    words = tensor.contiguous().view(-1).view(torch.uint8)
    if len(words) % 4 == 0:
        words = words.view(torch.int32)
    factors = torch.arange(len(words), device=words.device).mul_(0x1E3779B97F4A7C16).add_(1)
    return int(factors.mul_(words).sum())


class Runner:
    """Holds one problem at a time, with a graph for each setting."""

    def __init__(self, device: str | None) -> None:
        default = "cuda" if torch.cuda.is_available() else "cpu"
        self.harness = Harness(torch.device(device or default), rounds=1)
        self._problems = problems(self.harness)
        self._loops: dict[str, _Loop] = {}
        self._work: Work
        ng.configure(num_sms=0, constant_weights=False, batch_invariant=False, kernel="")

    def describe(self) -> tuple[str, list[tuple[str, str]]]:
        """Say what runs where, and list the problems."""
        return f"{ng.__path__[0]} on {ng.device_info(self.harness.device).name}", [*self._problems]

    def load(self, problem: tuple[str, str]) -> list[str]:
        """Make a problem's operands, and return the planner's label for each of its steps."""
        self._loops.clear()
        vars(self).pop("_work", None)
        if self.harness.on_gpu and torch.cuda.memory_reserved() > _CACHED_BYTES:
            torch.cuda.empty_cache()
        self._work = self._problems[problem]()
        with ng.configure(dependent_launch=False, kernel=self._work.kernel):
            return [ng.explain(step, 0).label for step in self._work.steps]

    def _call(self, labels: Sequence[str] | None, i: int) -> Outputs:
        outputs: list[Tensor] = []
        for number, step in enumerate(self._work.steps):
            with ng.configure(kernel=labels[number] if labels else self._work.kernel):
                outputs += step(i)
        return outputs

    def fingerprints(self, labels: Sequence[str] | None) -> list[int]:
        """Hash the outputs, without PDL and with it."""
        hashes = []
        for pdl in (False, True):
            with ng.configure(dependent_launch=pdl):
                # Some calls leave rows unwritten, and some add to their output.
                for output in self._call(labels, 0):
                    output.zero_()
                hashes += [fingerprint(output) for output in self._call(labels, 0)]
        return hashes

    def capture(self, setting: str, pdl: bool | None, labels: Sequence[str] | None) -> None:
        """Make the graph of a setting, and replay it once. `pdl` is None for the default."""
        # Outputs are kept for a turn, or the allocator would hand back memory that is still in L2.
        kept: dict[int, Outputs] = {}

        def call(i: int) -> Outputs:
            kept[i] = self._call(labels, i)
            return kept[i]

        configure = functools.partial(ng.configure, dependent_launch=pdl)
        contender = Contender(setting, call, lambda _: None, configure)
        loop = (_Graph if self.harness.on_gpu else _Loop)(contender, self._work.rotation)
        loop.replay_us()
        self._loops[setting] = loop

    def replay(self, setting: str) -> tuple[float, int]:
        """Return the time of one call in microseconds, and the number of calls."""
        return self._loops[setting].replay_us(), self._work.rotation.calls
