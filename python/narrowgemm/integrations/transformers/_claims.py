"""Shares a checkpoint's tensors out between our modules and transformers' loader."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import torch

from narrowgemm.checkpoints import _stored
from narrowgemm.checkpoints._files import CONFIG, Checkpoint
from narrowgemm.checkpoints._schemes import Schemes
from narrowgemm.integrations.transformers._outline import Outline, Place
from narrowgemm.nn import _wide

_SCALE_SUFFIXES = ("_scale", "_scale_inv", "_weight_scale")


class Claims:
    """The stored layers of each module that we fill. Experts are filled as a whole.

    Those are the quantised layers, the wide ones that transformers cannot place, and the wide ones
    of the `chosen` modules, which are quantised as they are read.
    """

    def __init__(self, checkpoint: Checkpoint, outline: Outline, chosen: Collection[str]) -> None:
        self.checkpoint, self.outline, self.schemes = checkpoint, outline, Schemes(checkpoint)
        self.layers = _stored.group_by_layer(checkpoint.files)
        self.modules: dict[tuple[str, ...], dict[str, Place]] = defaultdict(dict)
        self.respelt: dict[str, str] = {}
        """The names under which transformers finds tensors that it would not by their own."""
        self._sources: dict[str, str] = {}
        self._parameters = {x for x, _ in outline.model.named_parameters(remove_duplicate=False)}
        self._singles: Counter[str] = Counter()

        places = {layer: outline.place(layer) for layer in self.layers}
        self._forget_placeholders(places)
        ours = {p.modules for x, p in places.items() if p and self._is_ours(x, p, chosen)}
        parted = set(itertools.chain.from_iterable(ours))
        for layer, place in places.items():
            roles, is_narrow = self.layers[layer], self.is_narrow(layer)
            if place and not is_narrow:
                foreign = {x: key for x, key in roles.items() if not outline.find(key)}
                _stored.refuse_extras(checkpoint, foreign, wide=True)
            if place and place.modules in ours:
                self.modules[place.modules][layer] = place
                self._leave_own_tensors(layer, place)
            elif place and parted & {*place.modules}:
                raise ValueError(f"{layer} is stored both fused and apart")
            elif not is_narrow:
                for key in roles.values():
                    self._leave(key, place)
            elif any(map(outline.find, (f"{layer}.weight", layer, *roles.values()))):
                raise ValueError(
                    f"{layer} is quantised, but in this model it is no plain linear layer or expert"
                )
        if len(parted) != sum(map(len, ours)):
            raise ValueError(f"{max(ours, key=len)[0]} is stored both fused and apart")
        for name, count in self._singles.items():
            wide = outline.modules[name]
            if count != (wanted := _wide.count_of(wide) * len(_wide.parts_of(wide))):
                raise ValueError(f"{name} has {count} stored weights; by {CONFIG} it has {wanted}")
        checkpoint.release()

    def taken(self) -> set[str]:
        """Return the names of the tensors that transformers is to leave alone."""
        layers = (layer for places in self.modules.values() for layer in places)
        return (
            {key for layer in layers for key in self.layers[layer].values()}
            | {
                key
                for key in filter(_stored.is_cache_scale, self.checkpoint.files)
                if not self.outline.find(key)
            }
            | self._unset
        )

    def is_narrow(self, layer: str) -> bool:
        """Whether a stored layer is quantised."""
        return _stored.is_quantized(self.checkpoint, self.layers[layer])

    def _is_ours(self, layer: str, place: Place, chosen: Collection[str]) -> bool:
        is_apart = place.expert is not None or len(place.modules) > 1
        is_unplaced = is_apart and not self.outline.find(f"{layer}.weight")
        return is_unplaced or self.is_narrow(layer) or all(x in chosen for x in place.modules)

    def _leave_own_tensors(self, layer: str, place: Place) -> None:
        """A class derived from `Linear` may have more parameters than its weight and its bias."""
        roles = self.layers[layer]
        for role in [x for x in roles if x not in ("weight", "bias") and not place.part]:
            if self.outline.find(roles[role]):
                self._leave(roles.pop(role), place)

    def _leave(self, key: str, place: Place | None) -> None:
        """Check a tensor for what transformers would take without a word, or report unclearly."""
        if place and place.expert is not None and key.endswith(".weight"):
            (n,), k = self.outline.sizes(place)
            self._require_shape(key, (n, k))
            if place.expert >= (count := _wide.count_of(self.outline.modules[place.modules[0]])):
                raise ValueError(f"{key} is beyond the {count} experts of {CONFIG}")
            self._singles[place.modules[0]] += 1
        if (found := self.outline.find(key)) is None:
            return
        spelling, name, is_rearranged = found
        if spelling != key:
            self.respelt[key] = spelling
        if name in self._parameters and self.outline.tensors[name].is_floating_point():
            self._require_wide(key, place)
        tensor = self.checkpoint.tensor(key)
        other = self._sources.setdefault(spelling if is_rearranged else name, key)
        if other != key and not torch.equal(self.checkpoint.tensor(other).to(tensor.dtype), tensor):
            raise ValueError(f"{other} and {key} are the same tensor of the model")
        self.checkpoint.release_if_full()

    def require_wide(self, key: str, shape: Sequence[int]) -> None:
        """Refuse a tensor of another shape, or of codes."""
        self._require_shape(key, tuple(shape))
        self._require_wide(key, Place(()))

    def _require_shape(self, key: str, shape: tuple[int, ...]) -> None:
        if (given := self.checkpoint.shapes[key]) != shape:
            raise ValueError(
                f"{key} has shape {list(given)}; by {CONFIG} it should be {list(shape)}"
            )

    def _require_wide(self, key: str, place: Place | None) -> None:
        """transformers would cast codes to the model's type, and leave out their scales."""
        dtype = self.checkpoint.dtypes[key]
        if dtype not in _stored.WIDE_DTYPES:
            raise ValueError(f"{key} has dtype {dtype}, but only linear layers may be quantised")
        for scale in () if place else (key + suffix for suffix in _SCALE_SUFFIXES):
            if scale in self.checkpoint.files and not self.outline.find(scale):
                raise ValueError(f"{key} has {scale}, but only linear layers may be quantised")

    def _forget_placeholders(self, places: dict[str, Place | None]) -> None:
        """transformers leaves a weight wide if blocks do not divide it, yet saves unset scales."""
        self._unset: set[str] = set()
        firsts = {(p.modules, p.part): x for x, p in places.items() if p and p.expert == 0}
        for layer, place in list(places.items()):
            roles = self.layers[layer]
            if place is None or "weight_scale_inv" not in roles:
                continue
            first = firsts.get((place.modules, place.part.replace("gate_up", "gate")), layer)
            key = roles.get("weight") or self.layers[first].get("weight")
            if key is None or self.checkpoint.dtypes[key] not in _stored.WIDE_DTYPES:
                continue
            rows, k = self.outline.sizes(place)
            block = self.schemes.of(layer, *place.modules).block or ()
            if not any(size % side for size in (sum(rows), k) for side in block):
                continue
            # Codes that were cast to a wide type still need their scales.
            weight = self.checkpoint.tensor(key)
            if not torch.equal(weight.to(torch.float8_e4m3fn).to(weight.dtype), weight):
                self._unset |= {
                    roles.pop(x) for x in {"weight_scale_inv", "activation_scale"} & {*roles}
                }
                if not roles:
                    del places[layer]
