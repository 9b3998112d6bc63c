"""The programs that read our checkpoints."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal, get_args

Reader = Literal["narrowgemm", "transformers", "vllm", "sglang"]
READERS: tuple[Reader, ...] = get_args(Reader)
ENGINES = ("vllm", "sglang")
UNPACKED_TO_BF16 = ("nvfp4", "mxfp4", "mxfp8")
"""transformers decodes these to BF16, which a model of another dtype cannot multiply."""

_TITLES = {"vllm": "vLLM", "sglang": "SGLang"}


@dataclass(frozen=True)
class Obstacle:
    """Why some programs cannot read a layer in a format."""

    readers: tuple[str, ...]
    cause: str
    is_fatal: bool = True
    """If not, the format is still written when it is asked for by name."""

    def among(self, readers: Collection[str]) -> "Obstacle":
        """Return the obstacle as far as it concerns these programs."""
        return replace(self, readers=tuple(name for name in self.readers if name in readers))

    def __str__(self) -> str:
        *others, last = (_TITLES.get(reader, reader) for reader in self.readers)
        who = f"{', '.join(others)} and {last}" if others else last
        return f"{who} cannot read {self.cause}"


def options_without(readers: Collection[str], obstacles: Iterable[Obstacle]) -> str:
    """Return the command's options for the readers that none of these obstacles concerns."""
    dropped = {"narrowgemm", *(name for each in obstacles for name in each.readers)}
    rest = [name for name in READERS if name in readers and name not in dropped]
    return " ".join(f"--for {name}" for name in rest or ["narrowgemm"])
