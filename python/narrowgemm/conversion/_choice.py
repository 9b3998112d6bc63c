"""Chooses a format, and the layers that get it."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import torch
from torch.nn import Module

from narrowgemm._formats import find_format
from narrowgemm.conversion._engines import fused_groups
from narrowgemm.conversion._install import can_become_ours
from narrowgemm.conversion._readers import ENGINES, READERS, Obstacle, options_without
from narrowgemm.conversion._weight_reads import read_layers
from narrowgemm.nn import _wide
from narrowgemm.nn._convert import FORMATS, Format
from narrowgemm.nn._module import QuantizedModule

if TYPE_CHECKING:
    from narrowgemm.conversion._family import Family

_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|head|score|classifier)(\.|$)")
_ROUTER = re.compile(r"(^|\.)(gate|router|(moe|v)_router|(shared_expert|image|audio)_gate)(\.|$)")
_ADAPTER = re.compile(r"\.lora_[AB]\.")
_SHARED_EXPERT = re.compile(r"(.*)\.shared_experts?\.\w+")
_PARTS = {*_wide.STACKS, *_wide.EXPERT_PARTS}
# Block FP8 is the more accurate, so it is the default unless it covers clearly fewer weights.
_NEARLY_ALL = 0.97
_LONGEST_GROUP = 128


@dataclass
class Choice:
    """The fate of each of a model's linear layers and layers of experts, by name."""

    format: Format
    modules: dict[str, Module]
    """Those to quantise."""
    wide: dict[str, str]
    """The others, each with its reason."""
    wide_experts: list[str]
    scale_groups: dict[str, str]
    """The same value for the modules that share a global scale."""
    obstacles: dict[Obstacle, list[str]]
    """What keeps a reader from the result, and the modules that it concerns."""
    group_size: int | None = None
    """Of INT4. SGLang gives fused layers the scheme of their class, so all layers share one."""

    def reasons(self) -> dict[str, list[str]]:
        """Return the wide modules by their reasons."""
        names = defaultdict(list)
        for name, reason in self.wide.items():
            names[reason].append(name)
        return names

    def why_empty(self) -> str:
        """Finish a sentence about a model in which nothing was chosen."""
        causes = (f"; {_wide.some(names)}: {reason}" for reason, names in self.reasons().items())
        return f"holds no layer to quantise as {self.format}{''.join(causes)}"

    def warnings_of_experts(self) -> list[str]:
        """Experts are most of a model, so these matter more than the other reasons."""
        wide = self.wide_experts
        return (
            [f"the experts in {_wide.some(wide)} stay wide: {self.wide[wide[0]]}"] if wide else []
        )


def require_options(format: Format | None, readers: Collection[str]) -> None:
    """Refuse an unknown format or reader."""
    if format is not None and format not in FORMATS:
        raise ValueError(f"format is {format!r}; it should be one of {', '.join(FORMATS)}")
    if isinstance(readers, str) or not set(readers) <= set(READERS):
        raise ValueError(f"readers is {readers!r}; it should be a list from {', '.join(READERS)}")


def choose(
    model: Module,
    format: Format | None,
    skip: Sequence[str],
    readers: Collection[str] = READERS,
    aliases: Mapping[str, Iterable[str]] | None = None,
    is_written: bool = False,
    kept: Mapping[str, str] | None = None,
) -> Choice:
    """Decide what becomes of a model. It may be on the meta device, and is not changed.

    With a format, the obstacles in the result are the caller's to weigh. Without one, the layers
    that a reader cannot take stay wide, unless that would leave none to quantise.

    Args:
        model: Any module.
        format: None chooses one.
        skip: Patterns of modules to keep wide.
        readers: The programs that should be able to read the result.
        aliases: More names of modules, to which `skip` applies too.
        is_written: The result is a checkpoint, so experts that a reader would misread stay wide.
        kept: More modules to keep wide, each with its reason.
    """
    require_options(format, readers)
    survey = _Survey(model, skip, set(readers) - {"narrowgemm"}, aliases or {}, kept or {})
    if format is not None:
        return survey.choice(format, survey.misread_experts(format) if is_written else {})

    block, channel = survey.readable("fp8-block"), survey.readable("fp8-channel")
    if _size(block) < _NEARLY_ALL * _size(channel):
        return channel
    return block if _size(block) else survey.choice("fp8-block", {})


def _size(choice: Choice) -> int:
    return sum(w.numel() for module in choice.modules.values() for w in _wide.weights_of(module))


def _family_of(model: Module) -> "Family | None":
    """Find a transformers model, which PEFT or `torch.compile` may have wrapped."""
    if "transformers.modeling_utils" not in sys.modules:
        return None
    from transformers import PreTrainedModel

    from narrowgemm.conversion._family import Family

    found = ((n, m) for n, m in model.named_modules() if isinstance(m, PreTrainedModel))
    return next((Family(module, name and f"{name}.") for name, module in found), None)


def _holds_experts(name: str, module: Module) -> bool:
    """Whether it has the weights of several experts, in any form but layers of their own."""
    if isinstance(module, QuantizedModule):
        return False
    if name.endswith(".experts"):
        has_matrices = any(weight.ndim > 1 for weight in module.parameters())
        return has_matrices and not any(map(_wide.is_linear, module.modules()))
    is_named = "expert" in name or "Expert" in type(module).__name__
    return is_named and any(p.ndim == 3 for p in module.parameters(recurse=False))


class _Survey:
    """What is known of a model's layers whatever the format."""

    def __init__(
        self,
        model: Module,
        skip: Sequence[str],
        readers: set[str],
        aliases: Mapping[str, Iterable[str]],
        kept: Mapping[str, str],
    ) -> None:
        self._readers, self._family = readers, _family_of(model)
        modules = dict(model.named_modules())
        self._experts = [
            n for n, m in modules.items() if _holds_experts(n, m) or _wide.is_experts(m)
        ]
        linears = (name for name, module in modules.items() if _wide.is_linear(module))
        wanted = {*linears, *self._experts} - {""}
        self._layers = {name: module for name, module in modules.items() if name in wanted}
        self._stored = {
            name: family.stored_name(name, module) if (family := self._family_at(name)) else name
            for name, module in self._layers.items()
        }
        self._groups = self._find_groups()
        skipped = self._skipped(modules, [skip] if isinstance(skip, str) else skip, aliases)
        self._always = {**kept, **self._unfit(model)} | dict.fromkeys(skipped, "it was skipped")

    def _family_at(self, name: str) -> "Family | None":
        return self._family if self._family and self._family.holds(name) else None

    def _find_groups(self) -> dict[str, frozenset[str]]:
        """Join the groups that overlap, under the model's names and under the stored ones."""
        groups = {name: frozenset([name]) for name in self._layers}
        for names in ({name: name for name in groups}, {v: k for k, v in self._stored.items()}):
            for members in fused_groups(names):
                joined = frozenset().union(*(groups[names[member]] for member in members))
                groups |= dict.fromkeys(joined, joined)
        return groups

    def _skipped(
        self, modules: Iterable[str], patterns: Sequence[str], aliases: Mapping[str, Iterable[str]]
    ) -> set[str]:
        names = {
            name: {name, self._stored.get(name, name), *aliases.get(name, ())} for name in modules
        }
        for name in self._experts if patterns else ():
            module, family = self._layers[name], self._family_at(name)
            parts = (*_PARTS, *((family and family.expert_parts(name, module, "fp8-block")) or ()))
            count = _wide.count_of(module)
            places = ["", *(f".{expert}" for expert in range(count))]
            parents = {name, self._stored[name]}
            names[name] |= {f"{x}{at}.{part}" for x in parents for at in places for part in parts}
        skipped = set()
        for pattern in patterns:
            found = {
                name
                for name, spellings in names.items()
                if any(fnmatchcase(f".{x}.", f"*.{pattern}.*") for x in spellings)
            }
            if not found:
                raise ValueError(f"the pattern {pattern!r} to skip matches no module's name")
            skipped |= found
        return skipped & self._layers.keys()

    def _unfit(self, model: Module) -> dict[str, str]:
        """Return the layers that stay wide in every format and for every reader."""
        head = getattr(model, "get_output_embeddings", lambda: None)()
        tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
        read = read_layers(model)

        def reason(name: str, module: Module) -> str | None:
            if module is head or _HEAD.search(name) or id(getattr(module, "weight", 0)) in tables:
                return "it is a head"
            if _ROUTER.search(name):
                return "it is a router"
            if _ADAPTER.search(name):
                return "it is an adapter's factor"
            if name in self._experts:
                return None if _wide.is_experts(module) else "narrowgemm has no layer of their form"
            if not can_become_ours(module):
                return "it computes more than a plain linear layer"
            if name in read:
                return "another module reads its weight"
            return None if _wide.weight_of(module).numel() else "it is empty"

        return {name: why for name, m in self._layers.items() if (why := reason(name, m))}

    def readable(self, format: Format) -> Choice:
        """Keep wide whatever meets an obstacle."""
        obstacles = self.choice(format, {}).obstacles.items()
        return self.choice(format, {name: str(o) for o, names in obstacles for name in names})

    def misread_experts(self, format: Format) -> dict[str, str]:
        """Return the experts that a reader cannot take, with reasons that say how to get them."""
        fatal = {o: names for o, names in self.choice(format, {}).obstacles.items() if o.is_fatal}
        options = options_without(self._readers, fatal)
        return {
            name: f"{obstacle}. To quantise them, pass {options}"
            for obstacle, names in reversed(fatal.items())
            for name in names
            if name in self._experts
        }

    def choice(self, format: Format, more: dict[str, str]) -> Choice:
        """Apply a format to all but `more`, and the layers that must stay wide in it."""
        wide = self._always | more
        for name, module in self._layers.items():
            if name not in wide and (reason := self._reason_in(format, name, module)):
                wide[name] = reason
        while spread := self._spread(wide, format):
            wide |= spread

        modules = {name: module for name, module in self._layers.items() if name not in wide}
        depths = (w.shape[-1] for module in modules.values() for w in _wide.weights_of(module))
        return Choice(
            format,
            modules,
            {name: wide[name] for name in self._layers if name in wide},
            [name for name in self._experts if name in wide],
            {name: min(self._groups[name]) for name in modules},
            self._obstacles(modules, format),
            math.gcd(_LONGEST_GROUP, *depths) if format == "int4" else None,
        )

    def _reason_in(self, format: Format, name: str, module: Module) -> str | None:
        block = 1 if format.startswith("fp8-") else find_format(format).extent[1]
        if any(w.shape[-1] % block for w in _wide.weights_of(module)):
            return f"its K is no multiple of {block}"
        family = self._family_at(name)
        return family.reason_to_stay_wide(name, module, format, self._readers) if family else None

    def _spread(self, wide: Collection[str], format: Format) -> dict[str, str]:
        """Return the layers that a reader cannot tell from those that are wide."""
        others = [name for name in self._layers if name not in wide]
        found: dict[str, str] = {}
        if not self._readers.isdisjoint(ENGINES):
            fused = (name for name in others if not self._groups[name].isdisjoint(wide))
            found |= dict.fromkeys(fused, "engines fuse it with a layer that stays wide")
        if format != "fp8-block" or not self._family:
            return found
        if "transformers" in self._readers:
            ends = tuple(wide)
            alike = (name for name in others if name.startswith(ends) or name.endswith(ends))
            found |= dict.fromkeys(alike, "transformers takes its name for a wide layer's")
        if "sglang" in self._readers:
            for pair in self._shared_experts():
                if not pair.isdisjoint(wide):
                    reason = "SGLang gives routed and shared experts one format"
                    found |= {name: reason for name in pair if name not in wide}
        return found

    def _shared_experts(self) -> Iterable[set[str]]:
        """Pair each layer of a shared expert with routed experts of its size beside it."""
        for name, module in self._layers.items():
            match = _SHARED_EXPERT.fullmatch(name)
            routed = self._layers.get(f"{match[1]}.experts") if match else None
            if match and routed and _wide.is_experts(routed) and _wide.is_linear(module):
                shape = _wide.stacks_of(routed)[1].shape[1:]
                if sorted(shape) == sorted(_wide.weight_of(module).shape):
                    yield {name, f"{match[1]}.experts"}

    def _obstacles(self, modules: dict[str, Module], format: Format) -> dict[Obstacle, list[str]]:
        found, is_mixed = defaultdict(list), not modules.keys() >= {*self._experts}
        for name, module in modules.items():
            family, is_fused = self._family_at(name), len(self._groups[name]) > 1
            for obstacle in (
                family.obstacles(name, module, format, is_fused, is_mixed) if family else ()
            ):
                found[obstacle.among(self._readers)].append(name)
        return {obstacle: names for obstacle, names in found.items() if obstacle.readers}
