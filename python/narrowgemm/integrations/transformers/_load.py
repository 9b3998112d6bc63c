"""Loads a checkpoint: transformers takes the wide tensors, and we take the quantised ones."""

import itertools
import warnings
from collections import defaultdict
from logging import getLogger
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm._log import PerformanceWarning
from narrowgemm.checkpoints import _companions, _stored
from narrowgemm.checkpoints._files import Checkpoint
from narrowgemm.checkpoints._schemes import Scheme, Schemes
from narrowgemm.checkpoints._stored import Stored
from narrowgemm.integrations.transformers._load_wide import WideTensors
from narrowgemm.integrations.transformers._outline import Outline, Place
from narrowgemm.nn import Fp8Experts, LinearExperts, _wide, shard
from narrowgemm.nn._convert import install

_HALVES = _wide.EXPERT_PARTS[:2]
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_log = getLogger("narrowgemm")


def load_model(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Do the work of `from_pretrained`."""
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype}; it should be bfloat16, float16 or float32")
    with torch.no_grad():
        return _Loader(checkpoint, device, dtype).load()


class _Loader:
    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None
    ) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.schemes, self.outline = Schemes(checkpoint), Outline(checkpoint)
        declared = self.outline.config.dtype
        self.dtype = dtype or (declared if declared in _DTYPES else torch.bfloat16)
        self.layers = _stored.group_by_layer(checkpoint.files)
        self.places = {layer: self.outline.place(layer) for layer in self.layers}
        self.rounds_otherwise = False

    def load(self) -> Any:
        self._forget_placeholders()
        # The stored layers of each module that we replace. Experts are replaced as a whole.
        ours: dict[tuple[str, ...], dict[str, Place]] = defaultdict(dict)
        replaced = {p.modules for layer, p in self.places.items() if p and self._is_ours(layer, p)}
        parted = set(itertools.chain.from_iterable(replaced))
        wide = WideTensors(self.checkpoint, self.outline, self.dtype)
        for layer, place in self.places.items():
            roles, is_narrow = self.layers[layer], self._is_narrow(layer)
            if place and not is_narrow:
                foreign = {x: key for x, key in roles.items() if not self.outline.find(key)}
                _stored.refuse_extras(self.checkpoint, foreign, wide=True)
            if place and place.modules in replaced:
                ours[place.modules][layer] = place
                if "bias" in roles and place.expert is None:
                    wide.add(roles["bias"], place)
            elif place and parted & {*place.modules}:
                raise ValueError(f"{layer} is stored both fused and apart")
            elif not is_narrow:
                for name in roles.values():
                    wide.add(name, place)
            elif any(map(self.outline.find, (f"{layer}.weight", layer, *roles.values()))):
                raise ValueError(
                    f"{layer} is quantised, but in this model it is no plain linear layer or expert"
                )
            else:
                wide.unused += roles.values()
        for name in itertools.chain.from_iterable(ours):
            wide.stand_in_for(name)

        model = wide.load()
        for names, places in ours.items():
            modules = [model.get_submodule(name) for name in names]
            build = self._experts if _wide.is_experts(modules[0]) else self._linears
            for name, module in zip(names, build(modules, places), strict=True):
                install(model, name, module)
        if self.schemes.declared_in and not ours:
            _log.warning("No weight is quantised, despite %s", self.schemes.declared_in)
        if slow := [x for x, module in model.named_modules() if isinstance(module, LinearExperts)]:
            warnings.warn(_wide.one_by_one(slow), PerformanceWarning, stacklevel=4)
        if _companions.has_adapter(self.checkpoint):
            _log.warning(
                "The adapter in %s is not applied; load it with narrowgemm.Adapters",
                self.checkpoint.folder,
            )
        if self.rounds_otherwise:
            _log.warning(
                "The experts' activations get exact scales, not the powers of two that %s declares",
                self.schemes.declared_in,
            )
        return model.to(self.device)

    def _is_narrow(self, layer: str) -> bool:
        return _stored.is_quantized(self.checkpoint, self.layers[layer])

    def _is_ours(self, layer: str, place: Place) -> bool:
        """Wide experts are ours too where they are stored singly and transformers needs stacks."""
        is_unplaced = place.expert is not None and not self.outline.find(f"{layer}.weight")
        return is_unplaced or self._is_narrow(layer)

    def _forget_placeholders(self) -> None:
        """transformers leaves a weight wide if blocks do not divide it, yet saves unset scales."""
        firsts = {(p.modules, p.part): x for x, p in self.places.items() if p and p.expert == 0}
        for layer, place in list(self.places.items()):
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
                del roles["weight_scale_inv"]
                roles.pop("activation_scale", None)
                if not roles:
                    del self.places[layer]

    def _read(self, layer: str) -> Stored:
        return Stored.read(self.checkpoint, layer, self.layers[layer])

    def _scheme(self, stored: Stored, place: Place) -> Scheme:
        names, parents = place.modules, []
        if place.part:
            part = "gate_proj" if place.part == "gate_up_proj" else place.part
            names = (f"{place.modules[0]}.{place.expert or 0}.{part}",)
            parents = [stored.layer.rsplit(".", 1 + (place.expert is not None))[0], *place.modules]
        classes = [base.__name__ for base in type(self.outline.modules[place.modules[0]]).__mro__]
        return self.schemes.of(
            stored.layer, *names, parents=parents, classes=classes, format=stored.format
        )

    def _parts(self, stored: Stored, place: Place, rows: list[int]) -> list[Any] | None:
        """Return a layer for each of `rows`, without biases, if they cannot be held as one."""
        if not self._is_narrow(stored.layer):
            return None
        scheme, k = self._scheme(stored, place), self.outline.sizes(place)[1]
        parts = stored.parts(rows, scheme)
        if parts is None:
            return None
        pairs = zip(parts, rows, strict=True)
        return [part.to_layer(n, k, scheme, None, self.device) for part, n in pairs]

    def _layer(self, stored: Stored, place: Place, bias: Tensor | None) -> Any:
        rows, k = self.outline.sizes(place)
        if self._is_narrow(stored.layer):
            return stored.to_layer(sum(rows), k, self._scheme(stored, place), bias, self.device)
        # A wide expert among quantised ones.
        if stored.codes.shape != (sum(rows), k):
            raise ValueError(f"{stored.layer} should have {sum(rows)} outputs and {k} inputs")
        linear = torch.nn.Linear(k, sum(rows), bias=bias is not None, device="meta")
        state = {"weight": stored.codes} | ({} if bias is None else {"bias": bias})
        linear.load_state_dict(state, assign=True)
        return linear.to(self.device, self.dtype).requires_grad_(False)

    def _linears(self, wide: list[Any], places: dict[str, Place]) -> list[Module]:
        if len(places) > 1:
            raise ValueError(f"{' and '.join(places)} are the same layer of the model")
        ((layer, place),) = places.items()
        stored = self._read(layer)
        # Packed codes run along K, so they are `[N, K / 2]` even for a transposed layer.
        if _wide.is_conv1d(wide[0]) and stored.codes.dtype != torch.uint8:
            stored = stored.transposed()
        rows = self.outline.sizes(place)[0]
        if parts := self._parts(stored, place, rows):
            for part, module in zip(parts, wide, strict=True):
                part.bias = None if module.bias is None else module.bias.requires_grad_(False)
            return parts
        # Of layers that are stored fused, only some may have a bias.
        biases = [module.bias for module in wide]
        if len({each is None for each in biases}) > 1:
            raise ValueError(f"{layer} fuses layers of which only some have a bias")
        whole = self._layer(stored, place, None if biases[0] is None else torch.cat(biases))
        if len(wide) == 1:
            return [whole]
        edges = [0, *itertools.accumulate(rows)]
        return [shard(whole, 0, start, stop) for start, stop in itertools.pairwise(edges)]

    def _gather_codes(
        self, scales: Stored, places: dict[str, Place], count: int
    ) -> tuple[Stored, dict[str, Place]]:
        """transformers saves its FP8 experts' weights singly, but leaves their scales stacked."""
        stack = places[scales.layer].part
        parts = _HALVES if stack == "gate_up_proj" else (stack,)
        singles = {(place.expert, place.part): layer for layer, place in places.items()}
        layers = [singles.get((expert, part), "") for expert in range(count) for part in parts]
        codes = [self._read(layer).codes for layer in layers if layer]
        kinds = {(each.shape, each.dtype) for each in codes}
        if not all(layers) or len(kinds) > 1 or codes[0].ndim != 2:
            raise ValueError(f"{scales.layer} has scales, but not a like weight for every expert")
        for layer in filter(lambda single: len(self.layers[single]) > 1, layers):
            raise ValueError(f"{layer} has more than a weight, though {scales.layer} has scales")
        tensors = scales.tensors | {"weight": torch.cat(codes).unflatten(0, (count, -1))}
        rest = {layer: place for layer, place in places.items() if layer not in layers}
        return Stored(scales.layer, tensors, scales.names | {"weight": scales.layer}), rest

    def _experts(self, modules: list[Any], places: dict[str, Place]) -> list[Module]:
        (wide,) = modules
        count = len(wide.down_proj)
        stacks = {layer: self._read(layer) for layer, p in places.items() if p.expert is None}
        for layer, stack in stacks.items():
            if not stack.has_codes:
                stacks[layer], places = self._gather_codes(stack, places, count)
        # One of the two stacks may be square, but not both.
        upright = all(
            stack.has_shape(sum(rows), k)
            for layer, stack in stacks.items()
            for rows, k in [self.outline.sizes(places[layer])]
        )
        in_halves = _wide.has_single_form(wide)
        parts: list[dict[str, Module]] = [{} for _ in range(count)]

        def put(layer: str, expert: int, part: str, module: Module) -> None:
            clashes = {"gate_up_proj": _HALVES, **dict.fromkeys(_HALVES, ("gate_up_proj",))}
            if parts[expert].keys() & {part, *clashes.get(part, ())}:
                raise ValueError(f"{layer} holds a weight that is also stored under another name")
            parts[expert][part] = module

        for layer, place in places.items():
            if place.expert is None:
                for index in range(count):
                    stored = stacks[layer].expert(index, count)
                    stored = stored if upright else stored.transposed()
                    inner = self.outline.sizes(place)[0][0] // 2
                    fused = in_halves and place.part == "gate_up_proj"
                    if fused and (halves := self._parts(stored, place, [inner, inner])):
                        for part, half in zip(_HALVES, halves, strict=True):
                            put(layer, index, part, half)
                    else:
                        bias = _wide.bias_of(wide, place.part, index)
                        put(layer, index, place.part, self._layer(stored, place, bias))
            elif place.expert >= count:
                raise ValueError(f"{layer} is beyond the {count} experts of config.json")
            elif not in_halves:
                raise ValueError(f"{layer} is stored singly, but this model needs stacked experts")
            elif "bias" in self.layers[layer]:
                raise ValueError(f"{layer} has a bias, but this model's experts have none")
            else:
                put(layer, place.expert, place.part, self._layer(self._read(layer), place, None))
        return [self._join(wide, next(iter(places.values())).modules[0], parts)]

    def _join(self, wide: Module, name: str, parts: list[dict[str, Module]]) -> Module:
        gate_up = []
        for index, found in enumerate(parts):
            first = ["gate_up_proj"] if "gate_up_proj" in found else _HALVES
            if missing := [part for part in (*first, "down_proj") if part not in found]:
                raise ValueError(f"{self.checkpoint.folder} has no {name}.{index}.{missing[0]}")
            gate_up.append([found[part] for part in first])
        down = [found["down_proj"] for found in parts]
        experts = _wide.replace_experts(wide, gate_up, down)
        if isinstance(experts, Fp8Experts):
            self.rounds_otherwise |= getattr(down[0], "pow2_scales", False)
        return experts
