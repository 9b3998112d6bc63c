"""What every engine is asked to do, on the same seeded tokens."""

import contextlib
import gc
import importlib
import itertools
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any

from .engine import Engine, Tokens

PROMPT = 64
SETTLING_STEPS = 8
TIMED_STEPS = 64
CONTEXT = 256  # A decoding sequence stays shorter than this.

_PREFILLS = 3
_PROFILED_STEPS = 4
# Batches of 16, 64 and 1024 tokens, as in the timings, spare an engine the compiling of others.
_SHORT = 16
_BATCH = 1024
_SCORED_SEQUENCES = 48
_REPEATS = 3


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Workloads:
    """Each public method answers the request of its name."""

    _engine: Engine

    def load(self, engine: str) -> None:
        """Import the engine, and no more."""
        self._module = importlib.import_module(engine, __package__)

    def start(self, engine: str, model: str, settings: dict[str, Any]) -> float:
        """Start the engine, and return the time of day of its first answer."""
        self.load(engine)
        self._sequences, prefill = settings["sequences"], settings["prefill"]
        self._adapters = len(settings["adapters"])
        self._engine = self._module.Engine(
            model,
            sequences=self._sequences,
            tokens=max(prefill, _BATCH),
            context=max(prefill, _BATCH) + CONTEXT,
            cache_bytes=settings["cache_bytes"],
            adapters=settings["adapters"],
            rank=settings["rank"],
            options=settings["options"],
        )
        self._engine.prefill(self._prompts(1, PROMPT)[0])
        answered = time.time()
        (self._long_prompt,) = self._prompts(1, prefill)
        return answered

    def warm_up(self) -> dict[str, Any]:
        """Run each timed shape, so that nothing compiles later, and return the engine's facts."""
        self._engine.prefill(self._long_prompt)
        for sequences in self._sequences:
            list(self._engine.decode(self._prompts(sequences, PROMPT), SETTLING_STEPS))
        return self._engine.facts()

    def time_decode(self, sequences: int) -> float:
        """Return the median microseconds of a step, which a stall of the host does not move."""
        steps = self._engine.decode(self._prompts(sequences, PROMPT), SETTLING_STEPS + TIMED_STEPS)
        with _without_collector():
            ends = [time.perf_counter() for _ in steps]
        timed = itertools.pairwise(ends[-1 - TIMED_STEPS :])
        return statistics.median(end - start for start, end in timed) * 1e6

    def time_prefill(self) -> float:
        """Return the median microseconds to the first token, once the GPU is under load."""
        times = []
        with _without_collector():
            for _ in range(1 + _PREFILLS):
                start = time.perf_counter()
                self._engine.prefill(self._long_prompt)
                times.append(time.perf_counter() - start)
        return statistics.median(times[1:]) * 1e6

    def profile_decode(self, sequences: int) -> list[dict[str, Any]]:
        """Return the kernels of one step, as the mean of a few."""
        prompts = self._prompts(sequences, PROMPT)
        first = SETTLING_STEPS + TIMED_STEPS // 2  # Attention grows with the position.
        kernels = []
        for done, _ in enumerate(self._engine.decode(prompts, first + _PROFILED_STEPS), start=1):
            if done == first:
                self._engine.start_profile()
            elif done == first + _PROFILED_STEPS:
                kernels = self._engine.stop_profile()
        return [
            kernel | {key: round(kernel[key] / _PROFILED_STEPS, 2) for key in ("launches", "us")}
            for kernel in kernels
        ]

    def profile_prefill(self) -> list[dict[str, Any]]:
        """Return the kernels of the prefill."""
        self._engine.start_profile()
        self._engine.prefill(self._long_prompt)
        return self._engine.stop_profile()

    def logprobs(self) -> dict[str, dict[str, list[float]]]:
        """Return each workload's `values`, and the first of them `regrouped` into other batches."""
        short = self._prompts(_BATCH // _SHORT, _SHORT)
        batch = self._prompts(_BATCH // PROMPT, PROMPT)
        (long,) = self._prompts(1, _BATCH)
        found = {
            f"prompts of {_SHORT}": (self._alone(short[:16]), self._together(short)),
            f"{len(batch)} prompts of {PROMPT}": (self._together(batch), self._alone(batch[:4])),
            f"a prompt of {_BATCH}": (self._alone([long]), self._alone([long[:PROMPT]])),
            **{f"decode, {n}": self._decoded(n) for n in self._sequences},
        }
        return {name: {"values": a, "regrouped": b} for name, (a, b) in found.items()}

    def _decoded(self, sequences: int) -> tuple[list[float], list[float]]:
        """Score forced answers in decode steps, and then as parts of prompts."""
        prompts = self._prompts(-(-_SCORED_SEQUENCES // sequences) * sequences, PROMPT)
        decoded = [
            value
            for first in range(0, len(prompts), sequences)
            for answer in self._engine.repeat(prompts[first : first + sequences], _REPEATS)
            for value in answer[1:]  # The first token comes from the prefill.
        ]
        answered = [prompt + prompt[:1] * PROMPT for prompt in prompts[:_SCORED_SEQUENCES]]
        count = _BATCH // (2 * PROMPT)
        return decoded, [
            value
            for first in range(0, len(answered), count)
            for scores in self._engine.score(answered[first : first + count])
            for value in scores[PROMPT : PROMPT + _REPEATS - 1]
        ]

    def _together(self, prompts: list[Tokens]) -> list[float]:
        return [value for scores in self._engine.score(prompts) for value in scores]

    def _alone(self, prompts: list[Tokens]) -> list[float]:
        return [value for prompt in prompts for value in self._together([prompt])]

    def _prompts(self, count: int, length: int) -> list[Tokens]:
        draw = random.Random(length)
        prompts = [draw.choices(range(self._engine.vocabulary), k=length) for _ in range(count)]
        if self._adapters:  # A first token chooses the adapter.
            for index, prompt in enumerate(prompts):
                prompt[0] = index
        return prompts
