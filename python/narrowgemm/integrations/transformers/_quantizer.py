"""Our quantiser for transformers' `from_pretrained`. Importing this module registers it.

transformers loads the wide tensors, and decides each module's device and each rank's part. We then
read the tensors of our modules from the files, one module at a time. Its own conversions would keep
every file mapped to the end, and cannot cut packed codes or blocks of scales.
"""

import functools
from collections.abc import Collection, Sequence
from logging import getLogger
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowgemm._errors import UnsupportedError
from narrowgemm.checkpoints._files import CONFIG, Checkpoint, read_json
from narrowgemm.conversion import _in_place
from narrowgemm.conversion._choice import Choice, choose, require_options
from narrowgemm.conversion._install import become, can_become_ours, fuse_blocks
from narrowgemm.conversion._readers import READERS, Reader
from narrowgemm.conversion._saving import METHOD, Saver, make_savable
from narrowgemm.integrations.transformers import _reader, _sharding, _wide_experts
from narrowgemm.integrations.transformers._claims import Claims
from narrowgemm.integrations.transformers._outline import Outline, Place
from narrowgemm.nn import QuantizedLinear, _wide
from narrowgemm.nn._convert import Format
from narrowgemm.nn._experts import replace_experts

_TAKEN, _ROOM = "taken_by_narrowgemm", "quantized_room"
_OFF_DEVICE = ("cpu", "disk")
_BYTES_PER_WEIGHT = {"nvfp4": 9 / 16, "mxfp4": 17 / 32, "int4": 9 / 16, "mxfp8": 33 / 32}

ALL_EXPERTS_FUNCTIONS.register(METHOD, _wide_experts.forward)


@register_quantization_config(METHOD)
class NarrowGemmConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """As `quantization_config` of transformers' `from_pretrained`, quantises a model as it loads.

    The arguments are those of `quantize_`, and so is the result.
    """

    def __init__(
        self,
        format: Format | None = None,
        *,
        skip: Sequence[str] = (),
        readers: Collection[Reader] = READERS,
        quant_method: str = METHOD,
    ) -> None:
        require_options(format, readers)
        self.quant_method, self.format = quant_method, format
        self.skip, self.readers = [skip] if isinstance(skip, str) else list(skip), list(readers)


class Opened(NarrowGemmConfig):
    """Loads a checkpoint that is open, as it is or quantised as `wanted`."""

    __slots__ = ("checkpoint", "device", "wanted")  # So that they are no part of its settings.

    def __init__(
        self, checkpoint: Checkpoint, wanted: NarrowGemmConfig | None, device: torch.device | None
    ) -> None:
        super().__init__()
        self.checkpoint, self.wanted, self.device = checkpoint, wanted, device

    def __deepcopy__(self, _: object) -> "Opened":
        return self


class _Respelling(WeightRenaming):  # type: ignore[misc]
    """Renames tensors by a table, which no pattern could do quickly."""

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__(_TAKEN, _TAKEN)
        self.names = names

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.names.get(source_key, source_key), None


@register_quantizer(METHOD)
class Quantizer(Saver):
    """Serves one call of `from_pretrained`."""

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        self._model, self._wanted = model, self.quantization_config
        self._checkpoint: Checkpoint | None = None
        self._claims: Claims | None = None
        self._sizes: dict[str, float] = {}
        self._device: torch.device | None = None
        if isinstance(self._wanted, Opened):
            self._device = self._wanted.device
            self._checkpoint, self._wanted = self._wanted.checkpoint, self._wanted.wanted
        elif checkpoint_files and all(str(x).endswith(".safetensors") for x in checkpoint_files):
            self._checkpoint = Checkpoint.of_files(checkpoint_files)
            if (path := self._checkpoint.folder / CONFIG).is_file():
                self._checkpoint.config = read_json(path)

    def update_weight_conversions(self, rules: list[Any], *_: Any) -> list[Any]:
        """Keep transformers from the tensors that we read. This precedes its plans of devices."""
        model, wanted = self._model, self._wanted
        self._choice: Choice | None = None
        if wanted is not None:
            self._choice = choose(model, wanted.format, wanted.skip, wanted.readers)
            if not self._choice.modules:
                raise ValueError(f"the model {self._choice.why_empty()}")
        if self._checkpoint is None:
            return rules
        chosen = self._choice.modules if self._choice else ()
        self._claims = claims = Claims(self._checkpoint, Outline(model, rules), chosen)
        narrow = [x for places in claims.modules.values() for x in places if claims.is_narrow(x)]
        if narrow and wanted is not None:
            raise ValueError(
                f"{self._checkpoint.folder} is already quantised, as {narrow[0]} shows; load it "
                "with narrowgemm.from_pretrained and no quantization_config"
            )
        if claims.schemes.declared_in and not narrow:
            log = getLogger("narrowgemm")
            log.warning("No weight is quantised, despite %s", claims.schemes.declared_in)

        distributed = getattr(model.config, "distributed_config", None)
        if claims.modules and (getattr(distributed, "fsdp_size", None) or 1) > 1:
            raise UnsupportedError("FSDP cannot shard quantised layers; use tp_plan or device_map")
        for names, places in claims.modules.items():
            for name in names:
                self._hide(name, is_planned=distributed is not None)
                self._sizes[f"{name}.{_ROOM}"] = self._size(name, places) / len(names)
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            _TAKEN,
        }
        return [_Respelling(claims.respelt | dict.fromkeys(claims.taken(), _TAKEN)), *rules]

    def _size(self, name: str, places: dict[str, Place]) -> float:
        assert self._claims is not None and self._checkpoint is not None
        if self._choice and name in self._choice.modules:
            count = sum(map(torch.numel, _wide.weights_of(self._choice.modules[name])))
            return count * _BYTES_PER_WEIGHT.get(self._choice.format, 1)
        keys = (key for layer in places for key in self._claims.layers[layer].values())
        return sum(self._checkpoint.nbytes(key) for key in keys)

    def _hide(self, name: str, is_planned: bool) -> None:
        """Leave a module no weights to load, and a buffer that takes their room in a device map."""
        module = self._model.get_submodule(name)
        is_linear = _wide.is_linear(module)
        if is_linear and not can_become_ours(module):
            raise ValueError(f"{name} is quantised, but computes more than a plain linear layer")
        hidden = ("weight", "bias") if is_linear else list(module._parameters)
        module.register_buffer(_ROOM, torch.empty(1, device="meta"), persistent=False)
        module._is_hf_initialized = True
        if is_planned:
            # The plan shards these, and wraps the `forward` that it finds.
            module._register_state_dict_hook(functools.partial(_drop, hidden))
            module.forward = functools.partial(_forward_of_class, module)
            module._hf_quantized_needs_local_tp = True
        else:  # accelerate would want values for parameters.
            vars(module).update({key: module._parameters.pop(key) for key in hidden})
        module._hidden = hidden

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """Return the bytes that each element will take."""
        return self._sizes.get(param_name) or param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        claims, choice, names = self._claims, self._choice, []
        with torch.no_grad():
            if claims:
                names = self._fill(model, claims)
            if choice:
                _in_place.report(choice)
                rest = {x: m for x, m in choice.modules.items() if _is_in(model, x, m)}
                choice.modules = {x: module for x, module in rest.items() if x not in names}
                _in_place.convert(model, choice)
            fuse_blocks(model, names)
        # With `is_quantized`, transformers refuses `half` and `float`, which our modules take.
        del model.hf_quantizer, model.is_quantized, model.quantization_method
        del model.config.quantization_config
        # With this, some families take another route, so as not to read a layer's weight.
        for part in (x for x in model.modules() if isinstance(x, PreTrainedModel)):
            vars(part.config).pop("_is_quantized", None)
        if self._wanted is not None:
            model.config.quantization_config = self._wanted
        make_savable(model, self._wanted.readers if self._wanted else READERS)

    def _fill(self, model: Any, claims: Claims) -> list[str]:
        dtype, filled = model.config.dtype, []
        in_float32 = model._get_dtype_plan(dtype)
        homes = {}
        for name in (name for names in claims.modules for name in names):
            module = claims.outline.modules[name]
            homes[name] = _reveal(model, name, module)
            if self._device is not None:
                homes[name] = self._device, self._device
        reader = _reader.Reader(claims, self._choice, dtype)
        for names, places in tqdm(claims.modules.items(), desc="Loading quantised layers"):
            modules = [claims.outline.modules[name] for name in names]
            if not _is_in(model, names[0], modules[0]):  # Another stage of a pipeline has it.
                continue
            home, runs_on = homes[names[0]]
            if _wide.is_linear(modules[0]):
                layers = reader.linears(places, home)
                for name, module, layer in zip(names, modules, layers, strict=True):
                    layer = _sharding.local_linear(name, module, layer)
                    is_kept = any(f".{part}." in f".{name}.weight." for part in in_float32)
                    _put(module, layer, torch.float32 if is_kept else dtype)
            else:
                (module,), local = modules, _sharding.LocalExperts(names[0], modules[0])
                experts = map(local.cut, reader.experts(places, local.ids, home))
                weight = module.get_parameter("down_proj")
                become(module, replace_experts(module, experts, len(local.ids)), dtype)
                _sharding.mark_sharded(module, weight, home)
            for module in modules if home != runs_on else ():
                _Visit(module, runs_on)
            filled += names
        claims.checkpoint.release()
        return filled


def _drop(names: Sequence[str], _module: Any, state: Any, prefix: str, _metadata: Any) -> None:
    for name in names:
        state.pop(prefix + name, None)


def _forward_of_class(module: Any, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _is_in(model: Any, name: str, module: Any) -> bool:
    found = model
    for part in name.split("."):
        found = found._modules.get(part) if found is not None else None
    return found is module


def _reveal(model: Any, name: str, module: Any) -> tuple[torch.device, torch.device]:
    """Undo `_hide`. Return where the module's tensors belong, and where it runs."""
    state = vars(module)
    module._parameters.update({x: state.pop(x) for x in state.pop("_hidden") if x in state})
    for key, hook in list(module._state_dict_hooks.items()):
        if getattr(hook, "func", None) is _drop:
            del module._state_dict_hooks[key]
    if getattr(state.get("forward"), "func", None) is _forward_of_class:
        del state["forward"]
    device = module._buffers.pop(_ROOM).device
    module._non_persistent_buffers_set.discard(_ROOM)
    if not (places := getattr(model, "hf_device_map", None)):
        return device, device
    place = places[max((x for x in places if f"{name}.".startswith(x and f"{x}.")), key=len)]
    if place not in _OFF_DEVICE:
        return torch.device(place), torch.device(place)
    if state.pop("_hf_hook", None):  # It would look for the tensors among those that were loaded.
        del state["forward"], state["_old_forward"]
    main = next((x for x in places.values() if x not in _OFF_DEVICE), "cpu")
    return torch.device("cpu"), torch.device(main)


def _put(module: Any, layer: Any, dtype: torch.dtype) -> None:
    if isinstance(layer, QuantizedLinear):
        # One tensor in a file's memory would keep all that was read from that file.
        for name, tensor in layer.named_buffers():
            setattr(layer, name, tensor.clone() if tensor.is_cpu else tensor)
        become(module, layer, dtype)
        return
    weight = _sharding.like(module.weight, layer.weight.clone())
    module.weight, module.bias = torch.nn.Parameter(weight), layer.bias


class _Visit:
    """Brings an offloaded module's tensors to the device for each call."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._device = device
        self._homes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        module.register_forward_pre_hook(self._arrive)
        module.register_forward_hook(self._leave, always_call=True)

    def _arrive(self, module: Any, _: object) -> None:
        holders = (holder for x in module.modules() for holder in (x._buffers, x._parameters))
        self._homes = [(holder, holder.copy()) for holder in holders]
        for holder, tensors in self._homes:
            holder.update({x: t.to(self._device) for x, t in tensors.items() if t is not None})

    def _leave(self, *_: object) -> None:
        for holder, tensors in self._homes:
            holder.update(tensors)
