"""Writes a quantised copy of a checkpoint, a shard at a time."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from narrowgemm.calibration._model import Calibration
from narrowgemm.calibration._progress import progress_bar
from narrowgemm.calibration._samples import windows_of
from narrowgemm.calibration._spill import Spill
from narrowgemm.calibration._static import check_static
from narrowgemm.calibration._tokens import Text
from narrowgemm.checkpoints import (
    _companions,
    _files,
    _origin,
    _output,
    _private,
    _schemes,
    _stored,
)
from narrowgemm.checkpoints._describe import make_static
from narrowgemm.checkpoints._files import CONFIG, INDEX, WEIGHTS, Checkpoint
from narrowgemm.conversion._readers import ENGINES
from narrowgemm.integrations.transformers._config import empty_model, load_tokenizer
from narrowgemm.integrations.transformers._hollow import HollowModel
from narrowgemm.integrations.transformers._plan import Job, Plan
from narrowgemm.nn import QuantizedLinear, _convert, _wide
from narrowgemm.nn._convert import Format


@dataclass
class Report:
    """What became of a checkpoint."""

    format: Format
    wide: dict[str, list[str]]
    """The layers that stayed wide, by their reasons."""
    warnings: list[str]
    tokens: int = 0
    """Those of calibration."""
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
        self._readers, self._is_static, self._device = readers, False, torch.device("cpu")
        self._batches: Sequence[Tensor] = ()
        self._calibration: Calibration | None = None

    def calibrate(
        self, text: Text, name: str, tokens: int, is_static: bool, device: torch.device
    ) -> None:
        """Have `run` round the weights by a text, which is read and checked now."""
        choice, checkpoint = self._plan.choice, self._checkpoint
        if is_static:
            check_static(self._format, choice.modules, {*self._readers} & {*ENGINES})
        model, tokenizer = empty_model(checkpoint), load_tokenizer(checkpoint)
        self._batches = windows_of(model, tokenizer, text, name, tokens)
        self._is_static, self._device = is_static, device
        self._report.tokens = sum(window.numel() for window in self._batches)

    def run(self) -> Report:
        """Write the checkpoint."""
        checkpoint, shards = self._checkpoint, defaultdict(list)
        for name, path in checkpoint.files.items():
            shards[path].append(name)
        with _output.draft_of(self._out, checkpoint, self._overwrite) as draft:
            if self._format == "nvfp4" or self._batches:
                self._find_amaxes(list(shards.values()))
            # The system's folder for temporary files may be small, or in memory.
            with tempfile.TemporaryDirectory(dir=draft) as scratch:
                if self._batches:
                    self._calibrate(Path(scratch))
                weight_map = self._write_shards(list(shards.values()), draft)
            _companions.copy_companions(checkpoint, draft)
            if len(shards) > 1:
                metadata = {"total_size": self._report.bytes_written}
                _files.write_json(draft / INDEX, {"metadata": metadata, "weight_map": weight_map})
            config = checkpoint.config | _origin.record(checkpoint, self._source)
            config = _private.without_paths(_schemes.without_schemes(config))
            if self._plan.needs_bfloat16:
                config = _in_bfloat16(config) | {"dtype": "bfloat16"}
            config[_schemes.KEY] = self._plan.quantization_config()
            if self._is_static:
                make_static(config[_schemes.KEY]["config_groups"].values())
            _files.write_json(draft / CONFIG, config)
        return self._report

    def _find_amaxes(self, shards: list[list[str]]) -> None:
        """Layers that share a global scale may lie in different shards, so all are read first."""
        with progress_bar("Reading", len(self._jobs)) as advance:
            for names in shards:
                for key in (name for name in names if name in self._jobs):
                    job = self._jobs[key]
                    matrices = () if job.is_wide else _matrices(job, self._checkpoint.tensor(key))
                    for _, expert, weight in matrices:
                        group = self._group(job, expert)
                        amax = _convert.largest_magnitude(key, weight)
                        self._amaxes[group] = max(self._amaxes[group], amax)
                    advance()
                self._checkpoint.release()

    def _calibrate(self, scratch: Path) -> None:
        choice, hollow = self._plan.choice, HollowModel(self._checkpoint, self._plan, self._device)
        amaxes = {name: self._amaxes[x, None, False] for name, x in choice.scale_groups.items()}
        calibration = Calibration(self._format, choice.group_size, self._is_static, Spill(scratch))
        self._report.warnings += calibration.run(
            hollow.model, hollow.layers, self._batches, amaxes, hollow.weights
        )
        self._calibration = calibration

    def _write_shards(self, shards: list[list[str]], draft: Path) -> dict[str, str]:
        """Return each tensor's file."""
        metadata = {"format": "pt"}
        weight_map: dict[str, str] = {}
        # These weights can lie further from the original than their nearest values do.
        if self._batches or self._format in ("mxfp4", "int4"):
            metadata |= _origin.fingerprint(self._checkpoint)
        with progress_bar("Quantising", len(self._checkpoint.files)) as advance:
            for number, names in enumerate(shards, start=1):
                numbered = f"model-{number:05}-of-{len(shards):05}.safetensors"
                file = numbered if len(shards) > 1 else WEIGHTS
                written = self._write_shard(names, draft / file, metadata, advance)
                weight_map |= dict.fromkeys(written, file)
        return weight_map

    def _group(self, job: Job, expert: int | None) -> tuple[object, ...]:
        """The same for the matrices that share a global scale."""
        module = self._plan.choice.scale_groups[job.place.modules[0]]
        return module, expert, job.place.part == "down_proj"

    def _write_shard(
        self, names: list[str], path: Path, metadata: dict[str, str], advance: Callable[[], None]
    ) -> list[str]:
        tensors: dict[str, Tensor] = {}
        for key in names:
            tensor = self._checkpoint.tensor(key)
            self._report.bytes_read += tensor.nbytes
            tensors |= self._convert(key, tensor) if key in self._jobs else {key: tensor}
            advance()
        self._report.bytes_written += sum(tensor.nbytes for tensor in tensors.values())
        try:
            safetensors.torch.save_file(tensors, path, metadata)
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
        for index, (name, expert, weight) in enumerate(_matrices(job, tensor)):
            amax = max(
                _convert.largest_magnitude(key, weight), self._amaxes[self._group(job, expert)]
            )
            layer = self._layer(job, expert, index, weight, amax)
            exact = torch.promote_types(weight.dtype, torch.float32)
            norm = float(torch.linalg.vector_norm(weight, dtype=exact))
            self._report.errors[name] = float(layer.dequantize().sub_(weight).norm()) / (norm or 1)
            states[name] = state = layer.state_dict()
            if self._format == "fp8-channel":
                state["weight_scale"] = state["weight_scale"].to(weight.dtype).view(-1, 1)
                if self._is_static:
                    state["input_scale"] = state["input_scale"].to(weight.dtype)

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

    def _layer(
        self, job: Job, expert: int | None, index: int, weight: Tensor, amax: float
    ) -> QuantizedLinear:
        """Quantise the matrix of this index in a job's tensor."""
        choice, part = self._plan.choice, job.place.part
        if self._calibration is None:
            return _convert.quantize_weight(weight, self._format, amax, None, choice.group_size)
        parts = _wide.parts_of(choice.modules[job.place.modules[0]]) if part else ("",)
        if part in parts:
            parts = (part,)
        elif len(job.parts) > 1:
            parts = (parts[index % len(job.parts)],)
        else:
            parts = parts[:-1]
        matrices = [(name, expert, each) for name in job.place.modules for each in parts]
        return self._calibration.layer(matrices, weight, amax, None)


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
