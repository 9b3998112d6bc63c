"""Gives each image, video or sound the adapter of the sequence that holds its placeholders.

Towers tile, flatten and reorder their inputs, each in its own way. But the rows of their features
replace the batch's placeholder tokens in order. So a tower runs once for each slot, and every row
of features is taken from the run for its placeholder's slot.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

KINDS = ("image", "video", "audio")


def encode(
    run: Callable[[int], Any], kind: str, config: Any, ids: Tensor | None, slots: Sequence[int]
) -> Any:
    """Return the features, or None if their owners are unknown. `run` encodes all with one slot."""
    tokens = {name: getattr(config, f"{name}_token_id", None) for name in KINDS}
    if ids is None or ids.ndim != 2 or ids.is_floating_point() or tokens[kind] is None:
        return None
    ids = ids.cpu()
    each = torch.tensor(slots).repeat_interleave(len(ids) // len(slots))[:, None].expand_as(ids)
    # Some families mark one kind with another's token.
    known = torch.tensor([token for token in tokens.values() if token is not None])
    candidates = each[torch.isin(ids, known)].unique().tolist()
    if len(candidates) == 1:
        return run(candidates[0])
    owners = each[ids == tokens[kind]]
    runs = {slot: run(slot) for slot in owners.unique().tolist()}
    if not runs:
        return None
    first = next(iter(runs.values()))
    if not isinstance(first, Mapping):
        return _merge(runs, owners)
    # A field that is not laid out as the features are, and differs by slot, is left out.
    fields = {key: _merge({slot: out[key] for slot, out in runs.items()}, owners) for key in first}
    if not _is_features(fields.get("pooler_output"), owners):
        return None
    return type(first)(**fields)


def _count(features: Tensor) -> int:
    return features.shape[:-1].numel()


def _is_features(value: Any, owners: Tensor) -> bool:
    leaves = tree_leaves(value)
    is_float = all(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in leaves)
    return is_float and sum(map(_count, leaves)) == len(owners)


def _merge(runs: dict[int, Any], owners: Tensor) -> Any:
    first, *rest = runs.values()
    if _is_features(first, owners):
        shares = iter(owners.split([_count(leaf) for leaf in tree_leaves(first)]))

        def pick(*versions: Tensor) -> Tensor:
            merged = versions[0]
            share = next(shares).to(merged.device).view(*merged.shape[:-1], 1)
            for slot, version in itertools.islice(zip(runs, versions, strict=True), 1, None):
                merged = torch.where(share == slot, version, merged)
            return merged

        return tree_map(pick, first, *rest)
    if isinstance(first, (list, tuple)):  # Features from several depths.
        parts = [
            _merge(dict(zip(runs, versions, strict=True)), owners)
            for versions in zip(*runs.values(), strict=True)
        ]
        return None if any(part is None for part in parts) else type(first)(parts)
    is_same = isinstance(first, Tensor) and all(torch.equal(first, other) for other in rest)
    return first if is_same else None
