"""What a suite is, and what it is given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from narrowgemm.bench._harness import Harness
from narrowgemm.bench._results import Case
from narrowgemm.bench._tables import Table

Shape = tuple[int, int]
Problem = tuple[int, int, int]

_CPU_TOKENS = (1, 16, 64)
_CPU_SHAPES = ((576, 1024), (1024, 512))


@dataclass(frozen=True)
class Options:
    """What to run."""

    device: str | None = None
    """By default the GPU, if there is one."""
    tokens: Sequence[int] = ()
    """Values of M, in place of the suite's own."""
    shapes: Sequence[Shape] = ()
    """(N, K) of the weights, in place of the suite's own."""
    variants: bool = False
    """Time our configurations against each other, in place of the race with the peers."""
    limit: int | None = None
    """How many configurations to time, best estimate first, beside each kernel's best; 0 is all."""
    rounds: int = 5
    """The number of replays behind each median."""
    brief: bool = False
    """Race only our default settings against the peers of the same format."""

    def shapes_or(self, harness: Harness, shapes: Sequence[Shape]) -> Sequence[Shape]:
        """Return the shapes asked for, else the suite's own, which a CPU swaps for small ones."""
        return self.shapes or (shapes if harness.on_gpu else _CPU_SHAPES)

    def tokens_or(self, harness: Harness, tokens: Sequence[int]) -> Sequence[int]:
        """Likewise return the values of M."""
        return self.tokens or (tokens if harness.on_gpu else _CPU_TOKENS)

    def problems(
        self, harness: Harness, tokens: Sequence[int], shapes: Sequence[Shape]
    ) -> list[Problem]:
        """Likewise return every (M, N, K), those of one weight together."""
        tokens = self.tokens_or(harness, tokens)
        return [(m, n, k) for n, k in self.shapes_or(harness, shapes) for m in tokens]


@dataclass(frozen=True)
class Suite:
    """A family of problems with its contenders."""

    cases: Callable[[Harness, Options], Iterator[Case]]
    tables: Callable[[Sequence[Case]], list[Table]]
    """Lays out its own cases, given all of a run's."""
