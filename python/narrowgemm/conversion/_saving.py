"""Gives transformers' `save_pretrained` the tensors and the scheme of a quantised model."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from logging import getLogger
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowgemm._errors import UnsupportedError
from narrowgemm._formats import PLAIN
from narrowgemm._spellings import GPT_OSS
from narrowgemm.checkpoints._describe import describe, group_of
from narrowgemm.conversion._engines import spellings
from narrowgemm.conversion._family import Family, is_built_singly
from narrowgemm.conversion._hints import add_hints
from narrowgemm.conversion._readers import UNPACKED_TO_BF16, Obstacle
from narrowgemm.nn import Fp8BlockLinear, Fp8ScaledLinear, GroupedExperts, QuantizedLinear, _wide
from narrowgemm.nn._block_linear import BLOCK
from narrowgemm.nn._experts import layers_of
from narrowgemm.nn._module import QuantizedModule

METHOD = "narrowgemm"

_FP8 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
_log = getLogger("narrowgemm")


class Saver(HfQuantizer):  # type: ignore[misc]
    """What transformers asks of a model's quantiser once the model exists."""

    is_trainable, is_compileable = False, True

    def is_serializable(self, *_: object) -> bool:
        """Whether `save_pretrained` may go on."""
        return True

    def get_state_dict_and_metadata(self, model: Any, *_: object) -> tuple[Any, dict[str, str]]:
        """Return the tensors as a checkpoint holds them, and declare their scheme."""
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return None, {}
        if getattr(model, "_device_mesh", None) is not None:
            raise UnsupportedError("a quantised model is saved from one process, not from shards")
        if model.config.model_type != type(model.config).model_type:
            # transformers saves the type of the class, whose tensors have the model's own names.
            model._weight_conversions = []
        ours = dict(_outermost(model))
        if all(
            module.spelling == GPT_OSS for module in ours.values()
        ):  # It has a method of its own.
            wide = [name for name, module in model.named_modules() if _wide.is_linear(module)]
            model.config.quantization_config = {
                "quant_method": "mxfp4",
                "modules_to_not_convert": wide,
            }
            return model.state_dict(), {}
        export = _Export(model, self.quantization_config.readers)
        model.config.quantization_config = export.settings
        return export.tensors, {}


def make_savable(model: Module, readers: Collection[str]) -> None:
    """Give a quantiser to each transformers model in `model` that holds a module of ours."""
    settings = object.__new__(QuantizationConfigMixin)
    settings.quant_method, settings.readers = METHOD, list(readers)
    for each in model.modules():
        is_ours = (isinstance(module, QuantizedModule) for module in each.modules())
        if isinstance(each, PreTrainedModel) and any(is_ours):
            each.hf_quantizer = Saver(settings)


class _Export:
    """A model's tensors under its own names, which transformers then turns into the stored ones."""

    def __init__(self, model: Any, readers: Collection[str]) -> None:
        with torch.device("meta"):
            self._skeleton = type(model)._from_config(copy.deepcopy(model.config))
        self._family, self._wide = Family(self._skeleton, ""), dict(self._skeleton.named_modules())
        self._ours = dict(_outermost(model))
        for name in self._ours.keys() - self._wide.keys():
            raise UnsupportedError(
                f"{name} is not in the model that the configuration describes; save an adapter "
                "with its PeftModel, or unload it first"
            )
        self._format = self._main_format()
        owners = re.compile("|".join(re.escape(f"{name}.") for name in self._ours))
        self.tensors: dict[str, Tensor] = {
            key: tensor for key, tensor in model.state_dict().items() if not owners.match(key)
        }
        self._groups: dict[str, list[str]] = defaultdict(list)
        """The layers of each of compressed-tensors' groups, which is given as JSON."""
        self._extras: set[tuple[bool, float | None]] = set()
        self._unquantised: list[str] = []
        for name, module in self._ours.items():
            for path, layer in self._layers(name, module):
                self._add(path, layer, _wide.is_conv1d(self._wide[name]))
        self._part_wide_experts()

        obstacles = self._obstacles(readers)
        is_misread = any(x.is_fatal and "transformers" in x.readers for x in obstacles)
        self.settings = self._describe(is_misread)
        for obstacle, names in obstacles.items():
            _log.warning("%s, as in %s", obstacle, _wide.some(names))
        self._warn_of_layers(readers)
        is_unpacked = self._format in UNPACKED_TO_BF16 and "transformers" in readers
        if is_unpacked and not is_misread and model.dtype != torch.bfloat16:
            _log.warning(
                "transformers unpacks %s only to BF16, so give it dtype=torch.bfloat16",
                self._format,
            )
        if is_misread:
            _log.warning(
                "So config.json names no quant_method, and only narrowgemm loads it. For an "
                "engine, quantise with readers that leave transformers out"
            )

    def _main_format(self) -> Any:
        """That of `narrowgemm quantize` whose readers' needs apply."""
        formats = {
            getattr(w, "format", "")
            for x in self._ours.values()
            for w in ([x.gate_up, x.down] if isinstance(x, GroupedExperts) else [x._description])
        }
        if formats <= {"fp8-block", "fp8-group", "fp8-block32"} and formats != {"fp8-group"}:
            return "fp8-block"
        others = (name for name in ("nvfp4", "mxfp4", "int4", "mxfp8") if name in formats)
        return next(others, "fp8-channel")

    def _layers(self, name: str, module: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(module, QuantizedLinear):
            own = module.state_dict().items()
            stored = module._write().keys()
            self.tensors |= {f"{name}.{key}": x for key, x in own if key not in stored}
            yield name, module
            return
        wide = self._wide[name]
        parts = self._family.expert_parts(name, wide, self._format) or _wide.parts_of(wide)
        for expert, layers in layers_of(module, in_halves=len(parts) == 3):
            yield from ((f"{name}.{expert}.{x}", y) for x, y in zip(parts, layers, strict=True))
        for ours, theirs in zip(_wide.STACKS, _wide.stack_names(wide), strict=True):
            if (bias := module._buffers[f"{ours}_bias"]) is not None:
                self.tensors[f"{name}.{theirs}_bias"] = bias

    def _add(self, path: str, layer: Any, is_transposed: bool) -> None:
        if not isinstance(layer, QuantizedLinear):
            self.tensors[f"{path}.weight"] = layer.weight.detach().to("cpu", copy=True)
            self._unquantised.append(path)
            return
        group, tensors = _spell(layer)
        self._groups[json.dumps(group)].append(path)
        self._extras.add(
            (layer.pow2_scales and "fp8-" in layer._description.format, layer.input_limit)
        )
        # Packed codes run along K, so only FP8 keeps the orientation of a transposed layer.
        flip = is_transposed and "fp8" in layer._description.format
        for role, tensor in tensors.items():
            tensor = tensor.T if flip and tensor.ndim == 2 else tensor
            self.tensors[f"{path}.{role}"] = tensor.to("cpu", copy=True).contiguous()

    def _part_wide_experts(self) -> None:
        for name, module in self._wide.items():
            if name not in self._ours and is_built_singly(module, self._format):
                first, down = (self.tensors.pop(f"{name}.{stack}").mT for stack in _wide.STACKS)
                for part, stack in zip(_wide.EXPERT_PARTS, (*first.chunk(2, 1), down), strict=True):
                    keys = (f"{name}.{expert}.{part}.weight" for expert in range(len(stack)))
                    self.tensors |= zip(keys, (w.contiguous().clone() for w in stack), strict=True)

    def _obstacles(self, readers: Collection[str]) -> dict[Obstacle, list[str]]:
        found = defaultdict(list)
        is_mixed = any(_wide.is_experts(m) for x, m in self._wide.items() if x not in self._ours)
        for name in self._ours:
            wide = self._wide[name]
            for obstacle in self._family.obstacles(name, wide, self._format, False, is_mixed):
                found[obstacle.among(readers)].append(name)
            if len(self._groups) > 1 and _wide.is_experts(wide):
                cause = "experts in a model of several schemes"
                found[Obstacle(("transformers",), cause).among(readers)].append(name)
        return {obstacle: names for obstacle, names in found.items() if obstacle.readers}

    def _warn_of_layers(self, readers: Collection[str]) -> None:
        """Whoever quantised a part of the model did not know what its readers need."""
        others, found = {*readers} - {"narrowgemm"}, defaultdict(list)
        for name in self._ours if others else ():
            wide = self._wide[name]
            if reason := self._family.reason_to_stay_wide(name, wide, self._format, others):
                found[reason].append(name)
        for reason, names in found.items():
            _log.warning("Other readers need %s wide, since %s", _wide.some(names), reason)

    def _names(self, name: str) -> set[str]:
        both = name, self._family.stored_name(name, self._wide[name])
        return {x for each in both for x in spellings(each, self._skeleton.config, self._format)}

    def _describe(self, is_misread: bool) -> dict[str, Any]:
        left = {name: m for name, m in self._wide.items() if name not in self._ours}
        stacks = {n: m for n, m in left.items() if _wide.is_experts(m) or n.endswith(".experts")}
        matrices = (n for n, m in left.items() if getattr(getattr(m, "weight", 0), "ndim", 0) > 1)
        wide = {x for name in matrices for x in self._names(name)} | {*self._unquantised}
        experts = {
            x: (_wide.count_of(m), self._family.expert_parts(n, m, self._format) or ())
            for n, m in stacks.items()
            if not any(map(_wide.is_linear, m.modules()))
            for x in self._names(n)
        }
        by_size = sorted(self._groups, key=lambda group: -len(self._groups[group]))
        groups = [json.loads(group) for group in by_size]
        (pow2_scales, limit), *others = self._extras
        weights, inputs = groups[0]["weights"], groups[0]["input_activations"] or {}
        is_uniform = len(groups) == 1 and not others

        if (
            is_uniform
            and weights["strategy"] == "block"
            and inputs.get("dynamic")
            and not is_misread
        ):
            for path in self._groups[by_size[0]]:
                self.tensors[f"{path}.weight_scale_inv"] = self.tensors.pop(f"{path}.weight_scale")
            settings = describe("fp8-block", wide, experts)
            settings["weight_block_size"] = weights["block_structure"]
            settings |= {"scale_fmt": "ue8m0"} if pow2_scales else {}
        elif is_uniform and limit is not None:
            return {"quant_method": "fbgemm_fp8", "activation_scale_ub": limit} | {
                "modules_to_not_convert": sorted({*wide, *experts})
            }
        else:
            settings = describe("fp8-channel", wide, experts)
            for group, key in zip(groups[1:], by_size[1:], strict=True):
                group["targets"] = self._groups[key]
            settings["config_groups"] = {f"group_{i}": group for i, group in enumerate(groups)}
            packings = {group["format"] for group in groups}
            settings["format"] = packings.pop() if len(packings) == 1 else "mixed-precision"
            if any(pow2_scales for pow2_scales, _ in self._extras):
                _log.warning("compressed-tensors cannot ask for activation scales in powers of two")
        add_hints(settings, self._skeleton, self._ours, self._format)
        if (
            is_misread
        ):  # transformers passes over a method that it does not know, but not over none.
            del settings["quant_method"]
        return settings


def _outermost(model: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    for name, child in model._modules.items():
        if isinstance(child, QuantizedModule):
            yield prefix + name, child
        elif child is not None:
            yield from _outermost(child, f"{prefix}{name}.")


def _spell(layer: QuantizedLinear) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a layer's group and its tensors, as compressed-tensors has them."""
    format, is_static = layer._description.format, layer.input_scale is not None
    if not format.startswith("fp8-"):
        group = group_of(layer.operand)
        if format == "nvfp4" and is_static:
            group["input_activations"] = group["weights"] | {"dynamic": "local"}
        return group, QuantizedLinear(layer.operand, input_scale=layer.input_scale)._write()

    codes, scale, _, static = layer._held()
    inputs: dict[str, Any] = {"strategy": "token", "dynamic": True}
    if isinstance(layer, Fp8ScaledLinear):
        weights: dict[str, Any] = {"strategy": format.removeprefix("fp8-")}
        scale = layer.weight_scale
    else:
        assert isinstance(layer, Fp8BlockLinear) and not any(layer.offset)
        height, width = layer.block_size
        # Stacked experts have a row of scales for each of their own where blocks would not align.
        firsts = scale[::BLOCK]
        if height == 1 and torch.equal(firsts.repeat_interleave(BLOCK, 0)[: len(scale)], scale):
            height, scale = BLOCK, firsts
        weights = {"strategy": "block", "block_structure": [height, width]}
        weights = {"strategy": "group", "group_size": width} if height == 1 else weights
        inputs = {"strategy": "group", "group_size": width, "dynamic": True}
    inputs = {"strategy": "tensor"} if is_static else inputs
    group = {
        "targets": ["Linear"],
        "output_activations": None,
        "format": "float-quantized",
        "weights": _FP8 | weights,
        "input_activations": None if layer.activations == PLAIN else _FP8 | inputs,
    }
    tensors = {"weight": codes, "weight_scale": scale}
    return group, tensors | {"input_scale": static} if is_static else tensors
