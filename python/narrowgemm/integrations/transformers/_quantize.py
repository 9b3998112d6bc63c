"""Writes a quantised copy of a checkpoint, a shard at a time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from narrowgemm.checkpoints import (
    _companions,
    _files,
    _origin,
    _output,
    _private,
    _schemes,
    _stored,
)
from narrowgemm.checkpoints._files import CONFIG, INDEX, WEIGHTS, Checkpoint
from narrowgemm.integrations.transformers._plan import Job, Plan
from narrowgemm.nn import _convert
from narrowgemm.nn._convert import Format


@dataclass
class Report:
    """What became of a checkpoint."""

    format: Format
    wide: dict[str, list[str]]
    """The layers that stayed wide, by their reasons."""
    warnings: list[str]
    bytes_read: int = 0
    bytes_written: int = 0
    errors: dict[str, float] = field(default_factory=dict)
    """For each quantised weight, the norm of its change over its own."""


class Quantizer:
    """Checks the input and the output, and decides each tensor's fate before it writes anything."""

    def __init__(
        self,
        source: str,
        out: Path,
        format: Format | None,
        skip: Sequence[str],
        readers: Collection[str],
        overwrite: bool,
    ) -> None:
        self._checkpoint = checkpoint = Checkpoint(source)
        self._source, self._out, self._overwrite = source, out, overwrite
        _output.check_output(out, checkpoint, overwrite)
        layers = _stored.group_by_layer(checkpoint.files)
        narrow = (x for x, roles in layers.items() if _stored.is_quantized(checkpoint, roles))
        if sign := _schemes.Schemes(checkpoint).declared_in or next(narrow, None):
            raise ValueError(f"{source} is already quantised, as {sign} shows")
        self._plan = plan = Plan(checkpoint, format, skip, readers)
        self._format, self._jobs = plan.choice.format, plan.jobs
        wide = plan.choice.reasons()
        if extra := plan.extra_layers():
            wide["transformers' model does not use it"] = extra
        self._report = Report(self._format, wide, plan.warnings)
        self._amaxes: dict[tuple[object, ...], float] = defaultdict(float)

    @property
    def steps(self) -> int:
        """How often `run` reports progress."""
        return len(self._checkpoint.files) + (len(self._jobs) if self._format == "nvfp4" else 0)

    def run(self, advance: Callable[[], None]) -> Report:
        """Write the checkpoint."""
        checkpoint, shards = self._checkpoint, defaultdict(list)
        for name, path in checkpoint.files.items():
            shards[path].append(name)
        weight_map: dict[str, str] = {}
        with _output.draft_of(self._out, checkpoint, self._overwrite) as draft:
            if self._format == "nvfp4":
                self._find_amaxes(list(shards.values()), advance)
            for number, names in enumerate(shards.values(), start=1):
                numbered = f"model-{number:05}-of-{len(shards):05}.safetensors"
                file = numbered if len(shards) > 1 else WEIGHTS
                weight_map |= dict.fromkeys(self._write_shard(names, draft / file, advance), file)
            _companions.copy_companions(checkpoint, draft)
            if len(shards) > 1:
                metadata = {"total_size": self._report.bytes_written}
                _files.write_json(draft / INDEX, {"metadata": metadata, "weight_map": weight_map})
            config = checkpoint.config | _origin.record(checkpoint, self._source)
            config = _private.without_paths(_schemes.without_schemes(config))
            if self._plan.needs_bfloat16:
                config = _in_bfloat16(config) | {"dtype": "bfloat16"}
            config[_schemes.KEY] = self._plan.quantization_config()
            _files.write_json(draft / CONFIG, config)
        return self._report

    def _find_amaxes(self, shards: list[list[str]], advance: Callable[[], None]) -> None:
        """Layers that share a global scale may lie in different shards, so all are read first."""
        for names in shards:
            for key in (name for name in names if name in self._jobs):
                job = self._jobs[key]
                matrices = () if job.is_wide else _matrices(job, self._checkpoint.tensor(key))
                for _, expert, weight in matrices:
                    group, amax = self._group(job, expert), _convert.largest_magnitude(key, weight)
                    self._amaxes[group] = max(self._amaxes[group], amax)
                advance()
            self._checkpoint.release()

    def _group(self, job: Job, expert: int | None) -> tuple[object, ...]:
        """The same for the matrices that share a global scale."""
        module = self._plan.choice.scale_groups[job.place.modules[0]]
        return module, expert, job.place.part == "down_proj"

    def _write_shard(self, names: list[str], path: Path, advance: Callable[[], None]) -> list[str]:
        tensors: dict[str, Tensor] = {}
        for key in names:
            tensor = self._checkpoint.tensor(key)
            self._report.bytes_read += tensor.nbytes
            tensors |= self._convert(key, tensor) if key in self._jobs else {key: tensor}
            advance()
        self._report.bytes_written += sum(tensor.nbytes for tensor in tensors.values())
        try:
            safetensors.torch.save_file(tensors, path, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"{self._out / path.name} could not be written: {error}") from None
        self._checkpoint.release()
        return list(tensors)

    def _convert(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        job = self._jobs[key]
        if job.is_wide:
            copies = _matrices(job, tensor)
            return {f"{name}.weight": weight.contiguous().clone() for name, _, weight in copies}
        states = {}
        for name, expert, weight in _matrices(job, tensor):
            amax = max(
                _convert.largest_magnitude(key, weight), self._amaxes[self._group(job, expert)]
            )
            layer = _convert.quantize_weight(
                weight, self._format, amax, None, self._plan.choice.group_size
            )
            exact = torch.promote_types(weight.dtype, torch.float32)
            norm = float(torch.linalg.vector_norm(weight, dtype=exact))
            self._report.errors[name] = float(layer.dequantize().sub_(weight).norm()) / (norm or 1)
            states[name] = state = layer.state_dict()
            if self._format == "fp8-channel":
                state["weight_scale"] = state["weight_scale"].to(weight.dtype).view(-1, 1)

        if job.is_stack and not job.parts:
            stacks = {
                name: torch.stack([state[role] for state in states.values()])
                for name, role in ((key, "weight"), (f"{key}_scale_inv", "weight_scale_inv"))
            }
            return {name: t.mT.contiguous() if job.transposed else t for name, t in stacks.items()}
        # Packed codes run along K, so only FP8 can keep the orientation of a transposed layer.
        flip = job.transposed and not job.is_stack and "fp8" in self._format
        return {
            f"{name}.{role}": value.T.contiguous() if flip else value
            for name, state in states.items()
            for role, value in state.items()
        }


def _in_bfloat16(config: dict[str, Any]) -> dict[str, Any]:
    """Change the dtype that a configuration and its parts declare."""
    parts = {key: _in_bfloat16(part) for key, part in config.items() if isinstance(part, dict)}
    return config | parts | {key: "bfloat16" for key in ("dtype", "torch_dtype") if config.get(key)}


def _matrices(job: Job, tensor: Tensor) -> Iterator[tuple[str, int | None, Tensor]]:
    """Give a tensor's `[N, K]` weights, each after its name in the output and its expert."""
    tensor = tensor.mT if job.transposed else tensor
    if not job.is_stack:
        yield job.layer, job.place.expert, tensor
        return
    parent, _, stack = job.layer.rpartition(".")
    parts = job.parts or (stack,)
    for expert, weight in enumerate(tensor):
        for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
            yield f"{parent}.{expert}.{part}", expert, rows
