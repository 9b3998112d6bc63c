"""Who takes part in the server benchmark, and what they are asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from narrowgemm.bench import _tables


@dataclass(frozen=True)
class Contender:
    """One way to start the engine. The first of a run is the one that the others are held to."""

    name: str
    run: Sequence[str] | None = None
    """The options of `narrowgemm run`; None starts the engine without it."""
    environment: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """The engine's options, over those of the whole run."""
    unquantised: bool = False
    """It has the model from before quantisation, and gives only log-probabilities."""
    models: Sequence[str] | None = None
    """The names of the models that it takes part in. By default all."""


STOCK = Contender("stock")
OURS = Contender(_tables.OURS, run=())
UNQUANTISED = Contender("unquantised", options={"enforce_eager": True}, unquantised=True)


@dataclass(frozen=True)
class Options:
    """What to measure."""

    sequences: Sequence[int] = (1, 16, 64)
    prefill: int = 4096
    rounds: int = 5
    """The number of turns behind each median."""
    engine_options: Mapping[str, Any] = field(default_factory=dict)
    side_by_side: bool = False
    """Start every model's engines at once. They are still timed one at a time."""
    caches: Path | None = None
    """Keep the engines' caches here between runs. By default each starts with none."""
    timeout: float = 1800
    """Seconds that an engine may take to start, and then for each request."""
    cpu: bool = False
    """Expect the engine's build for the CPU."""
    engine: str = ".vllm_engine"
    """The module with the `Engine` class, by its name in the engine's process."""
