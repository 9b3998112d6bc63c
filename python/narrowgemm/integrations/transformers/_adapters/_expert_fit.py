"""Deals an adapter's factors out to routed experts."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.nn import Module

from narrowgemm.checkpoints._peft import Adapter, Update
from narrowgemm.integrations.transformers._adapters._expert_layer import (
    Place,
    expert_sizes,
    is_interleaved,
    is_routed,
)
from narrowgemm.nn import GroupedExperts, _wide

# A module's name is followed by PEFT's wrappers of whole stacks, or by one expert's layer.
_STACK = re.compile(r"(.+?)((?:\.base_layer)*)")
_SINGLE = re.compile(r"(.+)\.(\d{1,9})\.(\w+)")
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class ExpertFactors:
    """One pair of an adapter's factors, which belongs to a module of experts."""

    def __init__(self, adapter: Adapter, match: re.Match[str], name: str, module: Any) -> None:
        self._adapter, self._match, self._module = adapter, match, module
        self.name, self._saved = name, match[0]
        if not isinstance(module, GroupedExperts):
            raise self._refusal("among wide experts; only quantised ones take adapters")
        if not is_routed(module):
            raise self._refusal("among experts that are not told their tokens' routing")
        if hasattr(module, "rank_mark"):
            raise self._refusal("among experts that are sharded over several ranks")
        self.sizes = expert_sizes(module)

    @classmethod
    def find(
        cls,
        adapter: Adapter,
        saved: str,
        find: Callable[[str], str | None],
        modules: Mapping[str, Module],
    ) -> "ExpertFactors | None":
        """Return None for the factors of any other module."""
        for form in (_STACK, _SINGLE):
            if (match := form.fullmatch(saved)) and (name := find(match[1])):
                module = modules[name]
                if isinstance(module, GroupedExperts) or _wide.is_experts(module):
                    return cls(adapter, match, name, module)
        return None

    def updates(self) -> dict[Place, Update]:
        """Return what PEFT would apply, which is nothing if the configuration leaves it out."""
        return dict(self._of_one() if self._match.re is _SINGLE else self._of_stack())

    def _of_one(self) -> Iterator[tuple[Place, Update]]:
        expert, part = int(self._match[2]), self._match[3]
        count, slices, _, _ = self.sizes["gate_up"]
        places = {"up_proj": ("gate_up", expert, slices - 1), "down_proj": ("down", expert, 0)}
        if slices == 2:
            places["gate_proj"] = "gate_up", expert, 0
        place = places.get(_MIXTRAL.get(part, part))
        if (
            place is None
            or expert >= count
            or (is_interleaved(self._module) and place[0] == "gate_up")
        ):
            raise self._refusal(f"no layer of the {count} experts here")
        aliases, pair = (f"{self.name}.{expert}.{part}", self._saved), self._pair()
        if self._adapter.targets(aliases, is_inner_linear=True):
            yield place, self._adapter.update(aliases, *pair)

    def _of_stack(self) -> Iterator[tuple[Place, Update]]:
        gemm, aliases = self._stack()
        (count, slices, n, k), (a, b) = self.sizes[gemm], self._pair()
        if (len(b), a.shape[1]) != (slices * n, k) or len(a) % count or len(a) != b.shape[1]:
            raise self._refusal(
                f"a stack of {count} matrices of {[slices * n, k]}, with factors of "
                f"{list(a.shape)} and {list(b.shape)}"
            )
        if slices * n == k and not self._is_upright():
            raise self._refusal("a stack of square matrices, whose factors may be transposed")
        # A's rows go expert by expert, and B's columns rank by rank.
        for expert, own in enumerate(a.chunk(count)):
            whole = self._adapter.update(aliases, own, b[:, expert::count])
            for i, rows in enumerate(whole.b.chunk(slices)):
                yield (gemm, expert, i), Update(own, rows, whole.scaling)

    def _stack(self) -> tuple[str, list[str]]:
        """PEFT wraps the module once for each stack that it adapts, the last one outermost."""
        has_gate = self._module.gate_up.shape[1] > self._module.intermediate_size
        first = "gate_up_proj" if has_gate else "up_proj"
        stacks = [
            (gemm, [f"{name}.{stack}" for name in (self.name, self._match[1])])
            for gemm, stack in (("down", "down_proj"), ("gate_up", first))
        ]
        targeted = [stack for stack in stacks if self._adapter.targets_parameter(stack[1])]
        depth = self._match[2].count(".")
        if depth >= len(targeted):
            raise self._refusal("no stack that target_parameters names")
        return targeted[depth]

    def _is_upright(self) -> bool:
        """Whether A is known to take the inputs, where the shapes do not show it."""
        is_transposed = getattr(self._module, "is_transposed", None)
        numbers = re.findall(r"\d{1,9}", str(self._adapter.config.get("peft_version")))
        version = tuple(map(int, numbers[:3]))
        # Before 0.19 PEFT took every stack for `[E, K, N]`, and 0.19.0 mistook both kinds.
        if is_transposed:
            return version != (0, 19, 0)
        return is_transposed is not None and version > (0, 19, 0)

    def _pair(self) -> tuple[Any, Any]:
        pair = self._adapter.factors[self._saved]
        return pair["A"], pair["B"]

    def _refusal(self, what: str) -> ValueError:
        return ValueError(f"{self._adapter.path} adapts {self._saved}, which is {what}")
