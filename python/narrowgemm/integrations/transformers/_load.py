"""Loads a checkpoint: transformers takes the wide tensors, and we take the quantised ones."""

import itertools
from collections import defaultdict
from logging import getLogger
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module

from narrowgemm.checkpoints import _stored
from narrowgemm.checkpoints._files import Checkpoint, read_json
from narrowgemm.checkpoints._schemes import Schemes
from narrowgemm.checkpoints._stored import Stored
from narrowgemm.integrations.transformers._outline import Outline, Place
from narrowgemm.nn import _wide, shard
from narrowgemm.nn._convert import install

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

    def load(self) -> Any:
        # The stored layers of each module that we replace. Experts are replaced as a whole.
        ours: dict[tuple[str, ...], dict[str, Place]] = defaultdict(dict)
        replaced = {p.modules for layer, p in self.places.items() if p and self._is_narrow(layer)}
        state: dict[str, Tensor] = {}
        for layer, place in self.places.items():
            if place and place.modules in replaced:
                ours[place.modules][layer] = place
                if "bias" in self.layers[layer] and place.expert is None:
                    state |= self._wide_tensor(self.layers[layer]["bias"], place)
            elif not self._is_narrow(layer):
                for name in self.layers[layer].values():
                    state |= self._wide_tensor(name, place)
            elif self.outline.find(f"{layer}.weight") or self.outline.find(layer):
                raise ValueError(
                    f"{layer} is quantised, but in this model it is no plain linear layer or expert"
                )
        for name in itertools.chain.from_iterable(ours):
            state |= self._stand_ins(name)

        model = self._load_wide(state)
        for names, places in ours.items():
            modules = [model.get_submodule(name) for name in names]
            build = self._experts if _wide.is_experts(modules[0]) else self._linears
            for name, module in zip(names, build(modules, places), strict=True):
                install(model, name, module)
        return model.to(self.device)

    def _is_narrow(self, layer: str) -> bool:
        return _stored.is_quantized(self.checkpoint, self.layers[layer])

    def _wide_tensor(self, key: str, place: Place | None) -> dict[str, Tensor]:
        tensor, role = self.checkpoint.tensor(key), key.rpartition(".")[2]
        if place and len(place.modules) > 1 and role in ("weight", "bias"):
            rows = self.outline.sizes(place)[0]
            if tensor.shape[:1] != (sum(rows),):
                raise ValueError(f"{key} has shape {list(tensor.shape)}, not {sum(rows)} rows")
            names = (f"{module}.{role}" for module in place.modules)
            return dict(zip(names, tensor.split(rows), strict=True))
        found = self.outline.find(key)
        if found and not found[2] and tensor.shape != self.outline.tensors[found[1]].shape:
            raise ValueError(
                f"{key} has shape {list(tensor.shape)}; "
                f"by config.json it should be {list(self.outline.tensors[found[1]].shape)}"
            )
        return {found[0] if found else key: tensor}

    def _stand_ins(self, module: str) -> dict[str, Tensor]:
        """Weights that take no memory, so that transformers neither allocates nor misses them."""
        zero = torch.zeros((), dtype=self.dtype)
        names = (f"{module}.{leaf}" for leaf in ("weight", *_wide.STACKS))
        tensors = self.outline.tensors
        return {name: zero.expand(tensors[name].shape) for name in names if name in tensors}

    def _load_wide(self, state: dict[str, Tensor]) -> Any:
        folder, logging = self.checkpoint.folder, transformers.utils.logging
        generation, settings = None, folder / "generation_config.json"
        if settings.exists():
            generation = transformers.GenerationConfig.from_dict(read_json(settings))
        # Its bar would cover only the wide tensors, and its report is given below in one line.
        had_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
        logging.disable_progress_bar()
        logging.set_verbosity_error()
        try:
            model, report = type(self.outline.model).from_pretrained(
                None,
                config=self.outline.config,
                state_dict=state,
                dtype=self.dtype,
                generation_config=generation
                or self.outline.model.__dict__.get("generation_config"),
                output_loading_info=True,
            )
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()
        for name in sorted(report["missing_keys"]):
            raise ValueError(f"{folder} has no tensor for {name}")
        if unused := sorted(report["unexpected_keys"]):
            _log.warning(
                "The model ignores %d tensors of %s: %s, ...", len(unused), folder, unused[0]
            )
        model.name_or_path = model.config.name_or_path = str(folder)
        return model

    def _read(self, layer: str) -> Stored:
        return Stored.read(self.checkpoint, layer, self.layers[layer])

    def _layer(self, stored: Stored, place: Place, bias: Tensor | None) -> Any:
        rows, k = self.outline.sizes(place)
        if self._is_narrow(stored.layer):
            scheme = self.schemes.of(stored.layer, *place.modules)
            return stored.to_layer(sum(rows), k, scheme, bias, self.device)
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
        bias = None if wide[0].bias is None else torch.cat([module.bias for module in wide])
        whole = self._layer(stored, place, bias)
        if len(wide) == 1:
            return [whole]
        edges = [0, *itertools.accumulate(self.outline.sizes(place)[0])]
        return [shard(whole, 0, start, stop) for start, stop in itertools.pairwise(edges)]

    def _gather_codes(
        self, scales: Stored, places: dict[str, Place], count: int
    ) -> tuple[Stored, dict[str, Place]]:
        """transformers saves its FP8 experts' weights singly, but leaves their scales stacked."""
        stack = places[scales.layer].part
        parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        singles = {(place.expert, place.part): layer for layer, place in places.items()}
        layers = [singles.get((expert, part), "") for expert in range(count) for part in parts]
        codes = [self._read(layer).codes for layer in layers if layer]
        if not all(layers) or len({(each.shape, each.dtype) for each in codes}) > 1:
            raise ValueError(f"{scales.layer} has scales, but not a like weight for every expert")
        tensors = scales.tensors | {"weight": torch.cat(codes).unflatten(0, (count, -1))}
        rest = {layer: place for layer, place in places.items() if layer not in layers}
        return Stored(scales.layer, tensors, scales.names | {"weight": scales.layer}), rest

    def _experts(self, modules: list[Any], places: dict[str, Place]) -> list[Module]:
        (wide,) = modules
        count = len(wide.down_proj)
        stacks = {layer: self._read(layer) for layer, p in places.items() if p.expert is None}
        for layer, stack in stacks.items():
            if not stack.tensors.keys() & {"weight", "weight_packed"}:
                stacks[layer], places = self._gather_codes(stack, places, count)
        # One of the two stacks may be square, but not both.
        upright = all(
            stack.has_shape(sum(rows), k)
            for layer, stack in stacks.items()
            for rows, k in [self.outline.sizes(places[layer])]
        )
        parts: list[dict[str, Module]] = [{} for _ in range(count)]
        for layer, place in places.items():
            if place.expert is None:
                for index in range(count):
                    stored = stacks[layer].expert(index, count)
                    stored = stored if upright else stored.transposed()
                    bias = _wide.bias_of(wide, place.part, index)
                    parts[index][place.part] = self._layer(stored, place, bias)
            elif place.expert >= count:
                raise ValueError(f"{layer} is beyond the {count} experts of config.json")
            elif hasattr(wide, "down_proj_bias") or not getattr(wide, "is_concatenated", True):
                raise ValueError(f"{layer} is stored singly, but this model needs stacked experts")
            elif "bias" in self.layers[layer]:
                raise ValueError(f"{layer} has a bias, but this model's experts have none")
            else:
                parts[place.expert][place.part] = self._layer(self._read(layer), place, None)

        gate_up = []
        for index, found in enumerate(parts):
            first = ["gate_up_proj"] if "gate_up_proj" in found else ["gate_proj", "up_proj"]
            if missing := [part for part in (*first, "down_proj") if part not in found]:
                name = next(iter(places.values())).modules[0]
                raise ValueError(f"{self.checkpoint.folder} has no {name}.{index}.{missing[0]}")
            gate_up.append([found[part] for part in first])
        return [_wide.replace_experts(wide, gate_up, [found["down_proj"] for found in parts])]
