"""What the workloads need of an engine. Each engine has a module with such an `Engine`."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

Tokens = list[int]


class Engine(Protocol):
    """A running engine. The prompts of one call reach its scheduler together."""

    vocabulary: int

    def __init__(
        self,
        model: str,
        *,
        sequences: Sequence[int],
        tokens: int,
        context: int,
        cache_bytes: int,
        adapters: Sequence[str],
        rank: int,
        options: dict[str, Any],
    ) -> None:
        """Start on the folder's configuration, with the weights of `weights.fill`.

        It has graphs for these numbers of sequences, and takes `tokens` in one step. `adapters` are
        PEFT's folders. A prompt takes the one of its first token's number, modulo their count.
        """

    def facts(self) -> dict[str, Any]:
        """Return its `versions`, and those of `inspection.facts` on the first rank."""

    def prefill(self, prompt: Tokens) -> None:
        """Return after the answer's first token."""

    def decode(self, prompts: list[Tokens], steps: int) -> Iterator[None]:
        """Yield after each of `steps` decode steps in which all the sequences took part."""

    def score(self, prompts: list[Tokens]) -> list[list[float]]:
        """Return the log-probabilities of each prompt's tokens, from the second."""

    def repeat(self, prompts: list[Tokens], times: int) -> list[list[float]]:
        """Make each answer repeat its prompt's first token, and return the log-probabilities."""

    def start_profile(self) -> None:
        """Start a `profile.Profile`."""

    def stop_profile(self) -> list[dict[str, Any]]:
        """Return the first rank's kernels."""
