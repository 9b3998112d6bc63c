"""Finds the transformers models of which a module is a part, so that they can be saved whole."""

import gc
import sys
from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from narrowgemm.conversion._choice import choose


def models_around(part: Module) -> list[Module]:
    """Return the transformers models that hold this module, the innermost first."""
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return []
    return [x for x in _holders(part) if isinstance(x, modeling.PreTrainedModel)]


def needed_wide(part: Module, models: Iterable[Module]) -> dict[str, str]:
    """Return the part's layers that no format could quantise in these models, with the reasons."""
    reasons = {
        id(model.get_submodule(name)): reason
        for model in models
        for name, reason in choose(model, "fp8-channel", (), ["narrowgemm"]).wide.items()
    }
    return {name: reasons[id(x)] for name, x in part.named_modules() if id(x) in reasons}


def _holders(part: Module) -> list[Module]:
    """A module does not know its parents, but the garbage collector does."""

    def referrers(objects: list[Any], *kinds: type) -> list[Any]:
        found = gc.get_referrers(*objects) if objects else []
        return [x for x in found if issubclass(type(x), kinds)]

    holders: dict[int, Module] = {}
    level = [part]
    while level:
        # A parent holds its dictionary of children directly, or in one of its attributes.
        owners = referrers(referrers(level, dict), dict, Module)
        owners += referrers([x for x in owners if isinstance(x, dict) and "_modules" in x], Module)
        below = {id(module) for module in level}
        level = [
            x
            for x in owners
            if isinstance(x, Module)
            and id(x) not in holders
            and not below.isdisjoint(map(id, x.children()))
        ]
        holders |= {id(module): module for module in level}
    return list(holders.values())
