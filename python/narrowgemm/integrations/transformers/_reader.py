"""Makes layers of the stored tensors that are ours, a module or an expert at a time."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm.checkpoints._files import CONFIG
from narrowgemm.checkpoints._schemes import Scheme
from narrowgemm.checkpoints._stored import Stored
from narrowgemm.conversion._choice import Choice
from narrowgemm.conversion._in_place import quantize_expert, rounding
from narrowgemm.integrations.transformers._claims import Claims
from narrowgemm.integrations.transformers._outline import Place
from narrowgemm.nn import _wide
from narrowgemm.nn._convert import largest_magnitude, quantize_weight
from narrowgemm.nn._experts import Expert
from narrowgemm.nn._layers import part_of, wide_layer

_HALVES = _wide.EXPERT_PARTS[:2]
# A stored layer. If it is a stack of scales alone, also the layers that hold an expert's codes.
_Source = tuple[str, list[str]]


class Reader:
    """Its layers may still share the memory of the files."""

    def __init__(self, claims: Claims, choice: Choice | None, dtype: torch.dtype) -> None:
        self._claims, self._choice, self._dtype = claims, choice, dtype
        self._checkpoint, self._outline = claims.checkpoint, claims.outline
        self._chosen = choice.scale_groups if choice else {}
        self._amaxes: dict[str, float] = defaultdict(float)
        # Layers that share a global scale are read apart, so their largest is found first.
        for names, places in claims.modules.items() if choice and choice.format == "nvfp4" else ():
            for layer in (x for x, p in places.items() if not p.part and names[0] in self._chosen):
                group, weight = self._chosen[names[0]], self._read(layer).codes.to(dtype)
                self._amaxes[group] = max(self._amaxes[group], largest_magnitude(layer, weight))

    def linears(self, places: dict[str, Place], device: torch.device) -> list[Any]:
        """Return a layer for each of the modules that one stored layer holds."""
        if len(places) > 1:
            raise ValueError(f"{' and '.join(places)} are the same layer of the model")
        ((layer, place),) = places.items()
        wide = [self._outline.modules[name] for name in place.modules]
        stored, (rows, _) = self._read(layer), self._outline.sizes(place)
        # Packed codes run along K, so they are `[N, K / 2]` even for a transposed layer.
        if _wide.is_conv1d(wide[0]) and stored.codes.dtype != torch.uint8:
            stored = stored.transposed()
        has_bias = {module.bias is not None for module in wide}
        if len(has_bias) > 1:
            raise ValueError(f"{layer} fuses layers of which only some have a bias")
        bias = self._bias(layer, (sum(rows),), device) if has_bias.pop() else None
        layers = self._layers(stored, place, rows, device)
        for index, own in enumerate(() if bias is None else bias.split(rows)):
            layers[index].bias = torch.nn.Parameter(own, requires_grad=False)
        if self._choice is None or not all(name in self._chosen for name in place.modules):
            return layers
        own_amax = max(largest_magnitude(layer, each.weight) for each in layers)
        amax = max(own_amax, self._amaxes[self._chosen[place.modules[0]]])
        format, size = self._choice.format, self._choice.group_size
        return [quantize_weight(x.weight, format, amax, x.bias, size) for x in layers]

    def experts(
        self, places: dict[str, Place], ids: Sequence[int], device: torch.device
    ) -> Iterator[Expert]:
        """Give the layers of some of a module's experts."""
        (name,) = next(iter(places.values())).modules
        wide = self._outline.modules[name]
        count, stacks = _wide.count_of(wide), _wide.stack_names(wide)
        sources, biases = self._sources(name, places, count), []
        for stack, weights in zip(stacks, _wide.stacks_of(wide), strict=True):
            named = (x for x, p in places.items() if (p.part, p.expert) == (stack, None))
            has_bias = hasattr(wide, f"{stack}_bias")
            layer = next(named, f"{name}.{stack}")
            biases.append(self._bias(layer, weights.shape[:2], device) if has_bias else None)
        # One of the two stacks may be square, but not both, unless there is no gate.
        shapes = [
            (self._read(layer), *self._outline.sizes(place))
            for layer, place in places.items()
            if place.expert is None
        ]
        upright = all(x.has_shape(sum(n), k) for x, n, k in shapes if x.has_codes)
        del shapes

        for expert in ids:
            layers = []
            for layer, singles in sources[expert]:
                place, stored = places[layer], self._read(layer)
                if place.expert is None:
                    stored = stored.expert(expert, count)
                    stored = stored if upright else stored.transposed()
                if singles:
                    stored = self._with_codes(stored, singles)
                (n,), _ = self._outline.sizes(place)
                is_halved = place.part == "gate_up_proj" and _wide.has_single_form(wide)
                layers += self._layers(stored, place, [n // 2] * 2 if is_halved else [n], device)
            own = [None if bias is None else bias[expert] for bias in biases]
            if self._choice and name in self._chosen:
                *firsts, down = (layer.weight for layer in layers)
                make = rounding(self._choice)
                yield quantize_expert(name, wide, expert, firsts, down, own, make)
                continue
            for layer, bias in zip((layers[0], layers[-1]), own, strict=True):
                layer.bias = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)
            yield layers[:-1], layers[-1]

    def _sources(self, name: str, places: dict[str, Place], count: int) -> list[list[_Source]]:
        """Return each expert's stored layers, in their order."""
        wide, roles = self._outline.modules[name], self._claims.layers
        found: list[dict[str, str]] = [{} for _ in range(count)]
        # transformers saves its FP8 experts' weights singly, but leaves their scales stacked.
        scales: dict[str, str] = {}
        for layer, place in places.items():
            if place.expert is None and not self._read(layer).has_codes:
                scales |= {place.part: layer} if roles[layer].keys() - {"bias"} else {}
                continue
            if place.expert is not None and place.expert >= count:
                raise ValueError(f"{layer} is beyond the {count} experts of {CONFIG}")
            if place.part in _HALVES and place.part not in _wide.parts_of(wide):
                raise ValueError(
                    f"{layer} is stored apart, but this model's experts have no such part"
                )
            if place.expert is not None and "bias" in roles[layer]:
                raise ValueError(f"{layer} has a bias of its own, which this model's experts lack")
            clashes = {"gate_up_proj": _HALVES, **dict.fromkeys(_HALVES, ("gate_up_proj",))}
            for parts in found if place.expert is None else [found[place.expert]]:
                if parts.keys() & {place.part, *clashes.get(place.part, ())}:
                    raise ValueError(
                        f"{layer} holds a weight that is also stored under another name"
                    )
                parts[place.part] = layer

        sources = []
        for expert, parts in enumerate(found):
            wanted = _wide.stack_names(wide) if "gate_up_proj" in parts else _wide.parts_of(wide)
            if missing := [part for part in wanted if part not in parts]:
                raise ValueError(f"{self._checkpoint.folder} has no {name}.{expert}.{missing[0]}")
            own: list[_Source] = []
            for stack, each in zip(
                _wide.stack_names(wide), (wanted[:-1], wanted[-1:]), strict=True
            ):
                layers = [parts[part] for part in each]
                own += [(scales[stack], layers)] if stack in scales else [(x, []) for x in layers]
            sources.append(own)
        return sources

    def _with_codes(self, scales: Stored, layers: list[str]) -> Stored:
        for layer in filter(lambda single: len(self._claims.layers[single]) > 1, layers):
            raise ValueError(f"{layer} has more than a weight, though {scales.layer} has scales")
        codes = [self._read(layer).codes for layer in layers]
        if len({(each.shape, each.dtype) for each in codes}) > 1 or codes[0].ndim != 2:
            raise ValueError(f"{scales.layer} has scales, but not a like weight for every expert")
        tensors = scales.tensors | {"weight": torch.cat(codes)}
        return Stored(scales.layer, tensors, scales.names | {"weight": scales.layer})

    def _read(self, layer: str) -> Stored:
        self._checkpoint.release_if_full()
        return Stored.read(self._checkpoint, layer, self._claims.layers[layer])

    def _bias(self, layer: str, shape: Sequence[int], device: torch.device) -> Tensor:
        key = self._claims.layers.get(layer, {}).get("bias")
        if key is None:
            raise ValueError(f"{self._checkpoint.folder} has no tensor for the bias of {layer}")
        self._claims.require_wide(key, shape)
        return self._checkpoint.tensor(key).to(device, self._dtype, copy=True)

    def _scheme(self, stored: Stored, place: Place) -> Scheme:
        names, parents = place.modules, []
        if place.part:
            is_halved = place.part == "gate_up_proj" and place.expert is None
            names = (f"{names[0]}.{place.expert or 0}.{'gate_proj' if is_halved else place.part}",)
            parents = [stored.layer.rsplit(".", 1 + (place.expert is not None))[0], *place.modules]
        classes = [base.__name__ for base in type(self._outline.modules[place.modules[0]]).__mro__]
        return self._claims.schemes.of(
            stored.layer, *names, parents=parents, classes=classes, format=stored.format
        )

    def _layers(
        self, stored: Stored, place: Place, rows: list[int], device: torch.device
    ) -> list[Any]:
        """Return layers without biases for the stored rows. An expert's stay as one if they can."""
        n, k = sum(rows), self._outline.sizes(place)[1]
        if self._claims.is_narrow(stored.layer):
            scheme = self._scheme(stored, place)
            if parts := stored.parts(rows, scheme):
                return [
                    x.to_layer(own, k, scheme, None, device)
                    for x, own in zip(parts, rows, strict=True)
                ]
            whole: Any = stored.to_layer(n, k, scheme, None, device)
        elif stored.codes.shape == (n, k):
            whole = wide_layer(stored.codes.to(device, self._dtype))
        else:
            raise ValueError(
                f"{stored.layer} has shape {list(stored.codes.shape)}; "
                f"by {CONFIG} it should have {n} outputs and {k} inputs"
            )
        if len(rows) == 1 or place.part:
            return [whole]
        edges = [0, *itertools.accumulate(rows)]
        return [part_of(whole, 0, start, stop) for start, stop in itertools.pairwise(edges)]
