"""A checkpoint's model that leaves the weights of the layers to quantise in their files."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowgemm.calibration._layer import Weights
from narrowgemm.checkpoints._files import Checkpoint
from narrowgemm.integrations.transformers._load import quiet
from narrowgemm.integrations.transformers._outline import Outline
from narrowgemm.integrations.transformers._plan import Plan
from narrowgemm.nn import _wide


class HollowModel:
    """In the place of each such weight it has a single zero, expanded to the weight's shape."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan, device: torch.device) -> None:
        self._checkpoint, self._jobs, self._outline = checkpoint, plan.jobs, Outline(checkpoint)
        self._device = device
        # Most CPUs are many times slower in 16 bits.
        self._dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        self._keys: dict[tuple[str, int | None, bool], list[str]] = defaultdict(list)
        # A gate's rows come before those of its up projection.
        for key, job in sorted(plan.jobs.items(), key=lambda item: item[1].place.part):
            for name in () if job.is_wide else job.place.modules:
                self._keys[name, job.place.expert, job.place.part == "down_proj"].append(key)

        self.model = self._load(list(plan.choice.modules))
        self.layers = {name: self.model.get_submodule(name) for name in plan.choice.modules}
        values = functools.lru_cache(1)(self._values)
        for name, layer in self.layers.items():
            if _wide.is_linear(layer):
                layer._parameters = _OnDemand(layer._parameters, functools.partial(values, name))

    def weights(self, name: str) -> Weights:
        """Map a layer's weights, and unmap those of earlier layers."""
        self._checkpoint.release()
        read = functools.lru_cache(2)(self._checkpoint.tensor)

        def part(key: str, expert: int | None) -> Tensor:
            job = self._jobs[key]
            tensor = read(key).mT if job.transposed else read(key)
            if job.place.part:
                return tensor[expert] if job.is_stack else tensor
            parts: tuple[Tensor, ...] = tensor.split(self._outline.sizes(job.place)[0])
            return parts[job.place.modules.index(name)]

        def weight(expert: int | None, is_down: bool) -> Tensor:
            keys = self._keys.get((name, expert, is_down)) or self._keys[name, None, is_down]
            parts = [part(key, expert) for key in keys]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        return weight

    def _values(self, name: str) -> Tensor:
        weight = self.weights(name)(None, False).to(self._device, self._dtype)
        return weight.T if _wide.is_conv1d(self.layers[name]) else weight

    def _load(self, names: list[str]) -> Any:
        outline, zero = self._outline, torch.zeros((), dtype=self._dtype)
        hollow = {
            f"{name}.{leaf}"
            for name in names
            for module in [outline.modules[name]]
            for leaf in (("weight",) if _wide.is_linear(module) else _wide.stack_names(module))
        }
        # Calibration ends before the head.
        head, tied = outline.model.get_output_embeddings(), outline.model.all_tied_weights_keys
        heads = {f"{name}.weight" for name, module in outline.modules.items() if module is head}
        hollow |= (heads & outline.tensors.keys()) - {*tied, *tied.values()}

        state = {name: zero.expand(outline.tensors[name].shape) for name in hollow}
        for key in self._checkpoint.files:
            if key not in self._jobs or self._jobs[key].is_wide:
                state = self._entries(key, hollow) | state
        with quiet():
            model, report = type(outline.model).from_pretrained(
                None,
                config=outline.config,
                state_dict=state,
                dtype=self._dtype,
                output_loading_info=True,
            )
        for name in sorted(report["missing_keys"]):
            raise ValueError(f"{self._checkpoint.folder} has no tensor for {name}")
        return model._apply(self._moved)

    def _entries(self, key: str, hollow: set[str]) -> dict[str, Tensor]:
        layer, _, role = key.rpartition(".")
        if (place := self._outline.place(layer)) and len(place.modules) > 1:
            parts = self._checkpoint.tensor(key).split(self._outline.sizes(place)[0])
            return {f"{name}.{role}": x for name, x in zip(place.modules, parts, strict=True)}
        found = self._outline.find(key)
        return {found[0]: self._checkpoint.tensor(key)} if found and found[1] not in hollow else {}

    def _moved(self, tensor: Tensor) -> Tensor:
        if tensor.numel() and not any(tensor.stride()):
            return tensor.as_strided((), ()).to(self._device).expand(tensor.shape)
        return tensor.to(self._device)


class _OnDemand(dict[str, Any]):
    """A layer's parameters. A parent that reads its `weight` gets the values from the file."""

    def __init__(self, parameters: dict[str, Any], load: Callable[[], Tensor]) -> None:
        super().__init__(parameters)
        self._load = load

    def __getitem__(self, name: str) -> Any:
        return self._load() if name == "weight" else super().__getitem__(name)
