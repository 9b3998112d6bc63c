"""Starts the contenders' engines, and times them in turns."""

import dataclasses
import importlib.util
import re
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from narrowgemm.bench import _environment
from narrowgemm.bench._harness import Harness
from narrowgemm.bench._results import Results
from narrowgemm.bench.server import _kernels, _verdict
from narrowgemm.bench.server._models import Model
from narrowgemm.bench.server._options import OURS, STOCK, Contender, Options
from narrowgemm.bench.server._process import EngineError, Process
from narrowgemm.bench.server._record import (
    DECODE,
    ENGINE,
    FIRST_ANSWER,
    LOGPROBS,
    PREFILL,
    Measure,
    Record,
)
from narrowgemm.bench.server._worker import workloads


@dataclasses.dataclass
class _Engine:
    model: Model
    contender: Contender
    process: Process
    folder: Path
    has_room: bool = True

    def __str__(self) -> str:
        return f"{self.model.name}, {self.contender.name}"


def run(
    models: Sequence[Model],
    contenders: Sequence[Contender] = (STOCK, OURS),
    options: Options | None = None,
    *,
    path: Path | str,
    on_event: Callable[[str], None] = lambda text: None,
) -> Results:
    """Race the contenders on each model, writing JSON to `path` and logs to a folder beside it.

    An engine that fails is recorded and the run goes on. If the run is interrupted, the results so
    far are returned, and their `stopped` says so.
    """
    options, path = options or Options(), Path(path)
    for names in ([model.name for model in models], [each.name for each in contenders]):
        if len(set(names)) < len(names):
            raise ValueError(f"a name comes twice among {'; '.join(names)}")
    record = Record(_describe(options), path)
    logs = path.with_name(f"{path.stem}-logs")
    logs.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="narrowgemm-", ignore_cleanup_errors=True) as scratch:
        race = _Race(options, record, (options.caches or Path(scratch)).resolve(), logs, on_event)
        try:
            race.run(models, contenders)
            record.results.stopped = None
        except KeyboardInterrupt:
            record.results.stopped = "interrupted"
        finally:
            race.kill()
            _verdict.judge(record, contenders)
            record.save()
    return record.results


def _describe(options: Options) -> dict[str, Any]:
    if options.engine == Options.engine and importlib.util.find_spec("vllm") is None:
        raise ValueError("the server benchmark needs vLLM, in the same environment as narrowgemm")
    if not options.cpu and not torch.cuda.is_available():
        raise ValueError("the server benchmark found no GPU; for vLLM's CPU build, give --cpu")
    device = _environment.pick_device("cpu" if options.cpu else "cuda")
    return _environment.describe(Harness(device, options.rounds)) | {
        "method": {
            "timer": "host clock",
            "rounds": options.rounds,
            "statistic": "median",
            "prompt_tokens": workloads.PROMPT,
            "timed_steps": workloads.TIMED_STEPS,
            "engine_options": dict(options.engine_options),
        }
    }


def _file_name(model: Model, contender: Contender) -> str:
    """Return a name that is safe and readable, and that differs where the originals do."""
    whole = f"{model.name} {contender.name}"
    readable = re.sub(r"[^A-Za-z0-9]+", "-", whole)[-80:].strip("-")
    return f"{readable}-{zlib.crc32(whole.encode(errors='replace')) % 65536:04x}"


class _Race:
    def __init__(
        self, options: Options, record: Record, work: Path, logs: Path, say: Callable[[str], None]
    ) -> None:
        self._options, self._record, self._work, self._logs = options, record, work, logs
        self._say = say
        self._is_over = False
        self._processes: list[Process] = []
        self._timed: list[Measure] = [(DECODE, n) for n in options.sequences]
        self._timed.append((PREFILL, options.prefill))

    def run(self, models: Sequence[Model], contenders: Sequence[Contender]) -> None:
        entries = [
            [(model, each) for each in contenders if model.name in (each.models or [model.name])]
            for model in models
        ]
        if self._options.side_by_side:
            engines = [self._launch(*entry) for of_model in entries for entry in of_model]
            self._together(self._start, engines)
            self._measure(engines)
            return
        self._read_from_disk(contenders[0])
        for of_model in entries:
            engines = []
            for entry in of_model:
                # Engines that fit on the GPU together take turns, so that drift hits them alike.
                if engines and (entry[1].unquantised or not engines[-1].has_room):
                    self._measure(engines)
                    engines = []
                engines.append(self._launch(*entry))
                self._start(engines[-1])
            self._measure(engines)

    def kill(self) -> None:
        self._is_over = True
        for process in self._processes:
            process.kill()

    def _read_from_disk(self, contender: Contender) -> None:
        """Import the engine once, or the first to start would alone pay for a cold file cache."""
        self._say("importing the engine")
        process = Process(contender, self._work / "import", self._logs / "import.log")
        self._processes.append(process)
        try:
            process.ask("load", self._options.engine, timeout=self._options.timeout)
        except EngineError as error:
            raise RuntimeError(f"the engine cannot be imported: {error}") from None
        process.kill()

    def _launch(self, model: Model, contender: Contender) -> _Engine:
        name = _file_name(model, contender)
        folder = self._work / name
        model.write(folder / "model", unquantised=contender.unquantised)
        process = Process(contender, folder, self._logs / f"{name}.log")
        self._processes.append(process)
        engine = _Engine(model, contender, process, folder / "model")
        self._note(
            engine,
            (ENGINE, None),
            options=dict(contender.options),
            unquantised=contender.unquantised,
            side_by_side=self._options.side_by_side,
            had_caches=process.had_caches,
        )
        self._say(f"{engine}: starting")
        return engine

    def _start(self, engine: _Engine) -> None:
        options = self._options
        settings = {
            "sequences": list(options.sequences),
            "prefill": options.prefill,
            "cache_bytes": engine.model.cache_bytes(max(options.sequences), options.prefill),
            "adapters": list(map(str, engine.model.adapter_folders(engine.folder))),
            "rank": engine.model.rank,
            "options": {**options.engine_options, **engine.contender.options},
        }
        start = ("start", options.engine, str(engine.folder), settings)
        facts = None
        if answered := self._ask(engine, (ENGINE, None), *start):
            seconds = answered - engine.process.started
            self._say(f"{engine}: first answer after {seconds:.0f} s")
            if not engine.contender.unquantised:
                self._time(engine, (FIRST_ANSWER, None), seconds * 1e6)
            left = options.timeout - (time.time() - engine.process.started)
            facts = self._ask(engine, (ENGINE, None), "warm_up", timeout=left)
        if facts is None:
            engine.process.kill()
            return
        self._record.add_versions(facts.pop("versions"))
        engine.has_room = facts.pop("room")
        self._note(engine, (ENGINE, None), **facts)

    def _measure(self, engines: list[_Engine]) -> None:
        timed = [engine for engine in engines if not engine.contender.unquantised]
        for done in range(self._options.rounds if timed else 0):
            self._say(f"round {done + 1} of {self._options.rounds}")
            for measure in self._timed:
                for engine in reversed(timed) if done % 2 else timed:
                    if us := self._ask(engine, measure, *_request("time", measure)):
                        self._time(engine, measure, us)
        self._say("comparing log-probabilities")
        self._together(self._score, engines)
        # Last, because a process that has been profiled launches more slowly from then on.
        for engine in timed:
            self._say(f"{engine}: profiling")
            for measure in self._timed:
                if kernels := self._ask(engine, measure, *_request("profile", measure)):
                    self._note(engine, measure, kernels=list(map(_kernels.annotate, kernels)))
        self._together(lambda engine: engine.process.stop(), engines)

    def _score(self, engine: _Engine) -> None:
        if found := self._ask(engine, (LOGPROBS, None), "logprobs"):
            self._note(engine, (LOGPROBS, None), **found)

    def _together(self, job: Callable[[_Engine], None], engines: list[_Engine]) -> None:
        with ThreadPoolExecutor(max(len(engines), 1)) as pool:
            try:
                list(pool.map(job, engines))
            except BaseException:
                self.kill()  # Leaving the pool waits for its threads, which wait for the engines.
                raise

    def _ask(
        self, engine: _Engine, measure: Measure, *request: Any, timeout: float | None = None
    ) -> Any:
        """Return the answer, or record why there is none and return None."""
        if engine.process.is_stopped:
            return None
        try:
            return engine.process.ask(*request, timeout=timeout or self._options.timeout)
        except EngineError as error:
            if not self._is_over:
                self._record.fail(engine.model.name, measure, engine.contender.name, str(error))
                self._say(f"{engine}: {error}")
            return None

    def _note(self, engine: _Engine, measure: Measure, **details: Any) -> None:
        self._record.note(engine.model.name, measure, engine.contender.name, **details)

    def _time(self, engine: _Engine, measure: Measure, us: float) -> None:
        self._record.time(engine.model.name, measure, engine.contender.name, us)


def _request(verb: str, measure: Measure) -> tuple[Any, ...]:
    name, size = measure
    return (f"{verb}_decode", size) if name == DECODE else (f"{verb}_prefill",)
