"""Writes a quantised copy of a checkpoint, a shard at a time."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from narrowgemm.checkpoints import _describe, _files, _output, _schemes, _stored
from narrowgemm.checkpoints._files import CONFIG, INDEX, WEIGHTS, Checkpoint
from narrowgemm.integrations.transformers._outline import Outline, Place
from narrowgemm.nn import _convert, _wide
from narrowgemm.nn._block_linear import BLOCK
from narrowgemm.nn._convert import Format


@dataclass
class Report:
    """What became of a checkpoint."""

    bytes_read: int = 0
    bytes_written: int = 0
    errors: dict[str, float] = field(default_factory=dict)
    """For each quantised weight, the norm of its change over its own."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Job:
    """A stored tensor to quantise."""

    layer: str
    place: Place
    transposed: bool

    @property
    def is_stack(self) -> bool:
        return bool(self.place.part) and self.place.expert is None


class Quantizer:
    """Checks the input and the output, and decides each tensor's fate before it writes anything."""

    def __init__(
        self, source: str, out: Path, format: Format, skip: Sequence[str], overwrite: bool
    ) -> None:
        self._checkpoint = checkpoint = Checkpoint(source)
        self._origin = str(checkpoint.folder.resolve()) if Path(source).is_dir() else source
        self._out, self._format = out, format
        _output.check_output(out, checkpoint, overwrite)
        self._layers = _stored.group_by_layer(checkpoint.files)
        narrow = (x for x, roles in self._layers.items() if _stored.is_quantized(checkpoint, roles))
        if sign := _schemes.Schemes(checkpoint).declared_in or next(narrow, None):
            raise ValueError(f"{source} is already quantised, as {sign} shows")
        self._outline = Outline(checkpoint)
        self._report = Report()
        self._jobs = self._plan(skip)
        if not self._jobs:
            raise ValueError(f"{source} holds no layer to quantise as {format}")
        self._amaxes: dict[str, float] = {}

    @property
    def steps(self) -> int:
        """How often `run` reports progress."""
        return len(self._checkpoint.files) + (len(self._jobs) if self._format == "nvfp4" else 0)

    def _plan(self, skip: Sequence[str]) -> dict[str, _Job]:
        outline = self._outline
        stored = (layer for layer, roles in self._layers.items() if "weight" in roles)
        places = {layer: place for layer in stored if (place := outline.place(layer))}
        aliases = defaultdict(list)
        for layer, place in places.items():
            for name in place.modules:
                aliases[name].append(layer)
        chosen = _convert.select(outline.model, self._format, skip, aliases)
        for name in chosen:
            # A weight that transformers rearranges has no place, and stays wide.
            if name not in aliases and not outline.is_stored(name, self._checkpoint.files):
                raise ValueError(f"{self._checkpoint.folder} has no tensor for {name}")

        jobs = {}
        for layer, place in places.items():
            if not all(module in chosen for module in place.modules):
                continue
            module, key = chosen[place.modules[0]], self._layers[layer]["weight"]
            job = _Job(layer, place, _wide.is_conv1d(module))
            if job.is_stack:
                if self._format != "fp8-block" and hasattr(module, "down_proj_bias"):
                    continue  # compressed-tensors holds experts singly, and has no such form.
                upright = all(
                    self._fits(other, places[other]) for other in aliases[place.modules[0]]
                )
                job = _Job(layer, place, not upright)
            if not self._fits(layer, place, job.transposed):
                rows, k = outline.sizes(place)
                raise ValueError(
                    f"{key} has shape {list(self._checkpoint.shapes[key])}; "
                    f"by {CONFIG} it should have {sum(rows)} outputs and {k} inputs"
                )
            jobs[key] = job
        return jobs

    def _fits(self, layer: str, place: Place, transposed: bool = False) -> bool:
        rows, k = self._outline.sizes(place)
        shape: tuple[int, ...] = (k, sum(rows)) if transposed else (sum(rows), k)
        if place.part and place.expert is None:
            shape = (len(_wide.stacks_of(self._outline.modules[place.modules[0]])[0]), *shape)
        return self._checkpoint.shapes[self._layers[layer]["weight"]] == shape

    def run(self, advance: Callable[[], None]) -> Report:
        """Write the checkpoint."""
        shards = defaultdict(list)
        for name, path in self._checkpoint.files.items():
            shards[path].append(name)
        if self._format == "nvfp4":
            self._find_amaxes(list(shards.values()), advance)
        weight_map: dict[str, str] = {}
        with _output.draft_of(self._out) as draft:
            for number, names in enumerate(shards.values(), start=1):
                numbered = f"model-{number:05}-of-{len(shards):05}.safetensors"
                file = numbered if len(shards) > 1 else WEIGHTS
                weight_map |= dict.fromkeys(self._write_shard(names, draft / file, advance), file)
            _files.copy_companions(self._checkpoint.folder, draft)
            if len(shards) > 1:
                metadata = {"total_size": self._report.bytes_written}
                _files.write_json(draft / INDEX, {"metadata": metadata, "weight_map": weight_map})
            wide = self._wide_modules()
            config = _schemes.without_schemes(self._checkpoint.config)
            config |= {"_name_or_path": self._origin}
            config |= {_schemes.KEY: _describe.describe(self._format, wide)}
            _files.write_json(draft / CONFIG, config)
        self._warn(wide)
        return self._report

    def _find_amaxes(self, shards: list[list[str]], advance: Callable[[], None]) -> None:
        """Layers that share a global scale may lie in different shards, so all are read first."""
        amaxes: dict[str, float] = {}
        for names in shards:
            for key in (name for name in names if name in self._jobs):
                amaxes |= {
                    layer: _convert.largest_magnitude(key, weight)
                    for layer, weight in self._matrices(key, self._checkpoint.tensor(key))
                }
                advance()
            self._checkpoint.release()
        self._amaxes = _convert.share_within_groups(amaxes)

    def _write_shard(self, names: list[str], path: Path, advance: Callable[[], None]) -> list[str]:
        tensors: dict[str, Tensor] = {}
        for key in names:
            tensor = self._checkpoint.tensor(key)
            self._report.bytes_read += tensor.nbytes
            tensors |= self._quantize(key, tensor) if key in self._jobs else {key: tensor}
            advance()
        self._report.bytes_written += sum(tensor.nbytes for tensor in tensors.values())
        try:
            safetensors.torch.save_file(tensors, path, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"{self._out / path.name} could not be written: {error}") from None
        self._checkpoint.release()
        return list(tensors)

    def _matrices(self, key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Give a tensor's `[N, K]` weights, with the names of their layers in the output."""
        job = self._jobs[key]
        tensor = tensor.mT if job.transposed else tensor
        if not job.is_stack:
            yield job.layer, tensor
            return
        parent, _, stack = job.layer.rpartition(".")
        is_split = stack == "gate_up_proj" and self._format != "fp8-block"
        parts = ("gate_proj", "up_proj") if is_split else (stack,)
        for expert, weight in enumerate(tensor):
            for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                yield f"{parent}.{expert}.{part}", rows

    def _quantize(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        job = self._jobs[key]
        states = {}
        for name, weight in self._matrices(key, tensor):
            amax = max(_convert.largest_magnitude(key, weight), self._amaxes.get(name, 0))
            layer = _convert.quantize_weight(weight, self._format, amax)
            norm = float(
                torch.linalg.vector_norm(
                    weight, dtype=torch.promote_types(weight.dtype, torch.float32)
                )
            )
            self._report.errors[name] = float(layer.dequantize().sub_(weight).norm()) / (norm or 1)
            states[name] = state = layer.state_dict()
            if self._format == "fp8-channel":
                state["weight_scale"] = state["weight_scale"].to(weight.dtype).view(-1, 1)

        if job.is_stack and self._format == "fp8-block":
            stacks = {
                name: torch.stack([state[role] for state in states.values()])
                for name, role in ((key, "weight"), (f"{key}_scale_inv", "weight_scale_inv"))
            }
            return {name: t.mT.contiguous() if job.transposed else t for name, t in stacks.items()}
        # Packed codes run along K, so only FP8 can keep the orientation of a transposed layer.
        flip = job.transposed and not job.is_stack and self._format != "nvfp4"
        return {
            f"{name}.{role}": value.T.contiguous() if flip else value
            for name, state in states.items()
            for role, value in state.items()
        }

    def _wide_modules(self) -> list[str]:
        """Readers match the names in the files or those in the model, so both are listed."""
        shapes = self._checkpoint.shapes
        weights = {
            layer: roles["weight"] for layer, roles in self._layers.items() if "weight" in roles
        }
        stored = (x for x, key in weights.items() if key not in self._jobs and len(shapes[key]) > 1)
        done = self._replaced()
        modules = (
            name
            for name, module in self._outline.modules.items()
            if name not in done
            and (isinstance(module, torch.nn.Linear) or _wide.is_experts(module))
        )
        return sorted({*stored, *modules})

    def _replaced(self) -> set[str]:
        return set(itertools.chain.from_iterable(job.place.modules for job in self._jobs.values()))

    def _warn(self, wide: list[str]) -> None:
        def warn(layers: list[str], what: str) -> None:
            if layers:
                self._report.warnings.append(
                    f"{len(layers)} layers, such as {layers[0]}, {what}. "
                    "narrowgemm reads them correctly."
                )

        jobs = self._jobs
        conv1d = [job.layer for job in jobs.values() if job.transposed and not job.is_stack]
        warn(conv1d, "are transposed (Conv1D), which transformers misreads when they are quantised")
        if self._format == "nvfp4":
            warn(
                [job.layer for job in jobs.values() if job.place.part],
                "are NVFP4 experts, whose global scales some releases of transformers drop",
            )
        if self._format != "fp8-block":
            return
        shapes = {job.layer: self._checkpoint.shapes[key][-2:] for key, job in jobs.items()}
        warn(
            [name for name, shape in shapes.items() if any(n > BLOCK and n % BLOCK for n in shape)],
            f"have a size that is no multiple of {BLOCK}, "
            "which some releases of transformers refuse or silently misread",
        )
        prefixes = tuple(wide)
        warn(
            sorted(name for name in self._replaced() if name.startswith(prefixes)),
            "have a name that starts with a wide module's, so transformers may skip them too",
        )
