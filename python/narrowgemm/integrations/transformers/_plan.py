"""Decides what becomes of each tensor of a checkpoint, before anything is written."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from narrowgemm.checkpoints import _stored
from narrowgemm.checkpoints._describe import describe
from narrowgemm.checkpoints._files import CONFIG, Checkpoint
from narrowgemm.conversion._choice import choose
from narrowgemm.conversion._engines import spellings
from narrowgemm.conversion._family import is_built_singly
from narrowgemm.conversion._hints import add_hints
from narrowgemm.conversion._readers import UNPACKED_TO_BF16, Obstacle, options_without
from narrowgemm.integrations.transformers._outline import Outline, Place
from narrowgemm.nn import _wide
from narrowgemm.nn._convert import Format

_EXPERT = re.compile(r"(.*\.experts)\.(?:(\d+)\.)?(\w+)")
_FOREIGN = (
    "transformers rearranges them as it loads them. To quantise them, load the model with a "
    "NarrowGemmConfig and save it"
)


@dataclass(frozen=True)
class Job:
    """A stored tensor that is not copied as it is."""

    layer: str
    place: Place
    transposed: bool
    is_wide: bool = False
    """It is only taken apart."""
    parts: tuple[str, ...] = ()
    """For a stack that is written an expert at a time, the projections that each gives."""

    @property
    def is_stack(self) -> bool:
        """Whether the tensor holds a matrix for each expert."""
        return bool(self.place.part) and self.place.expert is None


class Plan:
    """The jobs by their tensors' names, and the configuration that describes the result."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        format: Format | None,
        skip: Sequence[str],
        readers: Collection[str],
    ) -> None:
        self._checkpoint, self._outline = checkpoint, Outline(checkpoint)
        layers = _stored.group_by_layer(checkpoint.files)
        self._keys = {
            layer: roles["weight"] for layer, roles in layers.items() if "weight" in roles
        }
        self._places = {x: place for x in self._keys if (place := self._outline.place(x))}
        self._stored: dict[str, list[str]] = defaultdict(list)
        for layer, place in self._places.items():
            for name in place.modules:
                self._stored[name].append(layer)

        model, kept = self._outline.model, dict.fromkeys(self._foreign_experts(layers), _FOREIGN)
        self.choice = choose(model, format, skip, readers, self._stored, is_written=True, kept=kept)
        if not self.choice.modules:
            raise ValueError(f"{checkpoint.folder} {self.choice.why_empty()}")
        obstacles = self.choice.obstacles
        for obstacle, names in obstacles.items():
            if obstacle.is_fatal or (format is None and "transformers" in obstacle.readers):
                raise ValueError(self._refusal(obstacle, names, readers))
        for name in self.choice.modules:
            if name not in self._stored:
                raise ValueError(f"{checkpoint.folder} has no tensor for {name}")
        self.warnings = [f"{o}, as in {_wide.some(names)}" for o, names in obstacles.items()]
        self.warnings += self.choice.warnings_of_experts()
        self.jobs = self._find_jobs()
        self.needs_bfloat16 = format in UNPACKED_TO_BF16 and "transformers" in readers

    def _foreign_experts(self, layers: dict[str, dict[str, str]]) -> list[str]:
        """Return the experts that are stored, but in a form that only transformers can undo."""
        keys = (
            key for x, roles in layers.items() if x not in self._places for key in roles.values()
        )
        tensors = (found[1] for found in map(self._outline.find, keys) if found)
        names = {x.removesuffix(".down_proj") for x in tensors if x.endswith(".down_proj")}
        return [
            x for x in names - self._stored.keys() if _wide.is_experts(self._outline.modules[x])
        ]

    def _refusal(self, obstacle: Obstacle, names: list[str], readers: Collection[str]) -> str:
        options = options_without(readers, [obstacle, *self.choice.obstacles])
        way = (
            "Choose another format"
            if obstacle.is_fatal
            else f"Pass --format {self.choice.format} to write it anyway"
        )
        return (
            f"{self._outline.config.model_type} is not written as {self.choice.format}: "
            f"{obstacle}, as in {_wide.some(names)}. "
            f"{way}, or choose other readers with {options}"
        )

    def _find_jobs(self) -> dict[str, Job]:
        chosen, modules = self.choice.modules, self._outline.modules
        jobs = {
            self._keys[layer]: self._job(layer, place, is_wide=False)
            for layer, place in self._places.items()
            if all(name in chosen for name in place.modules)
        }
        # Engines expect all of a model's experts in one form.
        any_single = any(job.parts for job in jobs.values())
        for layer, place in self._places.items():
            if place.part and place.expert is None and self._keys[layer] not in jobs:
                experts = modules[place.modules[0]]
                is_single = any_single and _wide.has_single_form(experts)
                if is_single or is_built_singly(experts, self.choice.format):
                    jobs[self._keys[layer]] = self._job(layer, place, is_wide=True)
        return jobs

    def _job(self, layer: str, place: Place, is_wide: bool) -> Job:
        name = place.modules[0]
        module = self._outline.modules[name]
        job = Job(layer, place, _wide.is_conv1d(module))
        if job.is_stack:
            upright = all(self._fits(other, self._places[other]) for other in self._stored[name])
            parts = self._outline.names.expert_parts(name) or _wide.parts_of(module)
            parts = parts[-1:] if place.part == "down_proj" else parts[:-1]
            if not _wide.has_single_form(module) and (is_wide or self.choice.format == "fp8-block"):
                parts = ()
            written = layer if layer.endswith(f"experts.{place.part}") else f"{name}.{place.part}"
            job = Job(written, place, not upright, is_wide, parts)
        if not self._fits(layer, place, job.transposed):
            key, (rows, k) = self._keys[layer], self._outline.sizes(place)
            raise ValueError(
                f"{key} has shape {list(self._checkpoint.shapes[key])}; "
                f"by {CONFIG} it should have {sum(rows)} outputs and {k} inputs"
            )
        return job

    def _fits(self, layer: str, place: Place, transposed: bool = False) -> bool:
        rows, k = self._outline.sizes(place)
        shape: tuple[int, ...] = (k, sum(rows)) if transposed else (sum(rows), k)
        if place.part and place.expert is None:
            shape = (len(_wide.stacks_of(self._outline.modules[place.modules[0]])[0]), *shape)
        return self._checkpoint.shapes[self._keys[layer]] == shape

    def extra_layers(self) -> list[str]:
        """Return the stored matrices that the model lacks, as for multi-token prediction."""
        shapes, keys = self._checkpoint.shapes, self._keys.items()
        return [
            x
            for x, key in keys
            if len(shapes[key]) > 1 and x not in self._places and not self._outline.find(key)
        ]

    def quantization_config(self) -> dict[str, Any]:
        """Readers match the names in the files or those in the model, so both are listed."""
        narrow = {key for key, job in self.jobs.items() if not job.is_wide}
        wide = set(self.choice.wide)
        counts: dict[str, int] = defaultdict(int)
        parts: dict[str, set[str]] = defaultdict(set)
        for key, shape in self._checkpoint.shapes.items():
            layer = key.removesuffix(".weight")
            if key in narrow or len(shape) < 2 or layer.endswith("bias"):
                continue
            match = _EXPERT.fullmatch(layer)
            if match and (match[2] or len(shape) == 3):
                count = int(match[2]) + 1 if match[2] else shape[0]
                counts[match[1]] = max(counts[match[1]], count)
                parts[match[1]] |= {match[3]} if match[2] else set()
            if layer in self._keys and not (match and match[2]):
                wide.add(layer)
        for name in self.choice.wide_experts:
            counts[name] = _wide.count_of(self._outline.modules[name])

        experts = {
            x: (count, parts[name]) for name, count in counts.items() for x in self._spellings(name)
        }
        names = {x for name in wide for x in self._spellings(name)}
        settings = describe(self.choice.format, names, experts, self.choice.group_size)
        add_hints(settings, self._outline.model, self.choice.modules, self.choice.format)
        return settings

    def _spellings(self, name: str) -> set[str]:
        return spellings(name, self._outline.config, self.choice.format)
