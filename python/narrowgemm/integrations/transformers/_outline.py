"""A checkpoint's model without weights, and where in it each stored layer belongs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from narrowgemm.checkpoints._files import Checkpoint
from narrowgemm.integrations.transformers._config import empty_model, read_config
from narrowgemm.nn import _wide

_EXPERT_PART = re.compile(r"(.*experts)\.(?:(\d+)\.)?(\w+)")
_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_PREFIXES = (("model.language_model.", "model."), ("model.", "model.language_model."))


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

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = read_config(checkpoint)
        self.model = empty_model(checkpoint)
        self.tensors: dict[str, torch.Tensor] = self.model.state_dict()
        self.modules: dict[str, torch.nn.Module] = dict(self.model.named_modules())
        self._experts = {name for name, m in self.modules.items() if _wide.is_experts(m)}
        rules = get_model_conversion_mapping(self.model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def find(self, key: str) -> tuple[str, str, bool] | None:
        """Look for a stored tensor in the model.

        Returns:
            The spelling of `key` that transformers understands, the model's name for the tensor,
            and whether transformers rearranges it on the way.
        """
        others = [new + key.removeprefix(old) for old, new in _PREFIXES if key.startswith(old)]
        for spelling in (key, *others):
            name, converter = rename_source_key(
                spelling,
                self._renamings,
                self._converters,
                self.model.base_model_prefix,
                self.tensors,
            )
            if name in self.tensors:
                return spelling, name, converter is not None
            if spelling in self.tensors:
                return spelling, spelling, False
        return None

    def place(self, layer: str) -> Place | None:
        """Return where a stored layer goes, if that is a module that ours can replace."""
        if match := _EXPERT_PART.fullmatch(layer):
            part = _PARTS.get(match[3], match[3])
            found = self.find(f"{match[1]}.down_proj")
            module = found[1].rpartition(".")[0] if found else ""
            if module in self._experts and part in (*_PARTS.values(), "gate_up_proj"):
                return Place((module,), part, None if match[2] is None else int(match[2]))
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

    def is_stored(self, module: str, keys: Iterable[str]) -> bool:
        """Whether a module's weight is among `keys`, or may be made from them by transformers."""
        found = [match for key in keys if (match := self.find(key))]
        parent = module.rpartition(".")[0]
        return f"{module}.weight" in self.model.all_tied_weights_keys or any(
            rearranged and name.startswith(f"{parent}.") for _, name, rearranged in found
        )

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
