"""How transformers gets from the names in a checkpoint to those in a model."""

import re
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from narrowgemm.nn._wide import EXPERT_PARTS

_PREFIXES = (("model.language_model.", "model."), ("model.", "model.language_model."))

# Mixtral's names for `EXPERT_PARTS`.
NUMBERED_PARTS = ("w1", "w3", "w2")


class StoredNames:
    """The renamings and conversions of one transformers model."""

    def __init__(self, model: Any, rules: list[Any] | None = None) -> None:
        self.tensors: dict[str, Tensor] = model.state_dict()
        self._prefix = model.base_model_prefix
        rules = get_model_conversion_mapping(model) if rules is None else rules
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._reversed = [rule.reverse_transform() for rule in reversed(self._renamings)]

    def find(self, key: str) -> tuple[str, str, bool] | None:
        """Look for a stored tensor in the model.

        Returns:
            The spelling of `key` that transformers understands, the model's name for the tensor,
            and whether transformers rearranges it on the way.
        """
        others = [new + key.removeprefix(old) for old, new in _PREFIXES if key.startswith(old)]
        for spelling in (key, *others):
            name, converter = rename_source_key(
                spelling, self._renamings, self._converters, self._prefix, self.tensors
            )
            if name in self.tensors:
                return spelling, name, converter is not None
            if spelling in self.tensors:
                return spelling, spelling, False
        return None

    def renamed(self, key: str) -> str:
        """Return a stored name after the renamings, whether or not the model has such a tensor."""
        for rule in self._renamings:
            key = rule.rename_source_key(key)[0]
        return key

    def stored(self, module: str, tensor: str = "weight") -> str:
        """Return a module's name in the family's own checkpoints."""
        return self._key(f"{module}.{tensor}").removesuffix(".weight").removesuffix(f".{tensor}")

    def _key(self, name: str) -> str:
        for rule in self._reversed:
            name = rule.rename_source_key(name)[0]
        return name

    def rearranged(self) -> list[str]:
        """Return patterns for the tensors that transformers joins, splits or permutes."""
        return [target for rule in self._converters for target in rule.target_patterns]

    def splits_weights(self) -> bool:
        """Whether transformers makes several tensors of one stored `weight`."""
        return any(
            len(rule.target_patterns) > 1 and rule.source_patterns[0].endswith(".weight")
            for rule in self._converters
        )

    def renames_scales(self) -> bool:
        """Whether a tensor that is stored as `scale` has another name in the model."""
        return any(".scale" in (key := self._key(name)) and key != name for name in self.tensors)

    def is_rearranged(self, module: str) -> bool:
        """Whether a linear layer is stored as anything but a plain `weight` of its own."""
        return not self._key(f"{module}.weight").endswith(".weight") or any(
            re.search(target, f"{module}.weight")
            for rule in self._converters
            if (rule.scope_prefix or "") in module
            for target in rule.target_patterns
        )

    def expert_parts(self, experts: str) -> tuple[str, ...] | None:
        """Return the names under which transformers takes a layer's experts singly, if it does."""
        parent = self.stored(experts, "down_proj")
        for parts in (EXPERT_PARTS, NUMBERED_PARTS, EXPERT_PARTS[1:]):
            found = self.find(f"{parent}.0.{parts[0]}.weight")
            if found and found[1] == f"{experts}.{'gate_up' if len(parts) == 3 else 'up'}_proj":
                return parts
        return None
