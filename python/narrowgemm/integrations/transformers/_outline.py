"""A checkpoint's model without weights, and where in it each stored layer belongs."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from narrowgemm.checkpoints._files import Checkpoint
from narrowgemm.conversion._names import NUMBERED_PARTS, StoredNames
from narrowgemm.integrations.transformers._config import empty_model
from narrowgemm.nn import _wide

_EXPERT_PART = re.compile(r"(.*experts)\.(?:(\d+)\.)?(\w+)")
_PARTS = dict(zip(NUMBERED_PARTS, _wide.EXPERT_PARTS, strict=True))
_KNOWN_PARTS = (*_wide.EXPERT_PARTS, "gate_up_proj")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@dataclass(frozen=True)
class Place:
    """What a stored layer is in the model."""

    modules: tuple[str, ...]
    """One module, or the linear layers whose rows are stored together."""
    part: str = ""
    """Among experts: gate_proj, up_proj, gate_up_proj or down_proj."""
    expert: int | None = None
    """None for a stack of all."""


class Outline:
    """The model on the meta device."""

    def __init__(
        self, source: "Checkpoint | torch.nn.Module", rules: list[Any] | None = None
    ) -> None:
        """`rules` are transformers' conversions of the tensors, if they are not the usual ones."""
        self.model: Any = empty_model(source) if isinstance(source, Checkpoint) else source
        self.config: Any = self.model.config
        self.names = StoredNames(self.model, rules)
        self.tensors, self.find = self.names.tensors, self.names.find
        self.modules: dict[str, torch.nn.Module] = dict(self.model.named_modules())
        self._experts = {name for name, m in self.modules.items() if _wide.is_experts(m)}

    def place(self, layer: str) -> Place | None:
        """Return where a stored layer goes, if that is a module that ours can replace."""
        if match := _EXPERT_PART.fullmatch(layer):
            part = _PARTS.get(match[3], match[3])
            found = self.find(f"{match[1]}.down_proj")
            module = found[1].rpartition(".")[0] if found else ""
            if module in self._experts and part not in _KNOWN_PARTS:
                # Saving reverses each renaming, also one that was meant for another `gate_proj`.
                part = self.names.renamed(layer).rpartition(".")[2] if match[2] else part
            if module in self._experts and part in _KNOWN_PARTS:
                return Place((module,), part, None if match[2] is None else int(match[2]))
        # A family may store its stacks as the weights of layers with other names.
        if (found := self.find(f"{layer}.weight")) and not found[2]:
            module, _, part = found[1].rpartition(".")
            if module in self._experts:
                return Place((module,), part)
        if linear := self._linear(layer):
            return Place((linear,))
        parent, _, leaf = layer.rpartition(".")
        linears = tuple(self._linear(f"{parent}.{part}") for part in _FUSED.get(leaf, ()))
        return Place(linears) if linears and all(linears) else None

    def _linear(self, layer: str) -> str:
        found = self.find(f"{layer}.weight")
        if found is None or found[2]:
            return ""
        name = found[1].rpartition(".")[0]
        return name if _wide.is_linear(self.modules[name]) else ""

    def sizes(self, place: Place) -> tuple[list[int], int]:
        """Return the N of each of a place's modules, and K."""
        modules = [self.modules[name] for name in place.modules]
        if not place.part:
            shapes = [_wide.weight_of(module).shape for module in modules]
            return [shape[0] for shape in shapes], shapes[0][1]
        _, hidden, inner = _wide.stacks_of(modules[0])[1].shape
        if place.part == "down_proj":
            return [hidden], inner
        return [2 * inner if place.part == "gate_up_proj" else inner], hidden
