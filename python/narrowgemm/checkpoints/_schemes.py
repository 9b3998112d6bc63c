"""Reads `quantization_config`.

The tensors decide which modules are quantised, so skip lists are never read. A configuration only
says what the tensors cannot, and reveals schemes that would be misread.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowgemm.checkpoints._files import CONFIG, Checkpoint, read_json

KEY = "quantization_config"
_KEYS = (KEY, "compression_config")
_MODELOPT_FILE = "hf_quant_config.json"

# Whether each of ModelOpt's algorithms has static activation scales.
_MODELOPT = {
    "FP8": True,
    "FP8_PER_CHANNEL_PER_TOKEN": False,
    "FP8_PB_WO": False,
    "NVFP4": True,
    "W4A16_NVFP4": False,
    "MIXED_PRECISION": None,
}
_COMPRESSED_FORMATS = (
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
    "dense",
)
_STRATEGIES = {8: ("tensor", "channel", "block", "group"), 4: ("tensor_group",)}


@dataclass(frozen=True)
class Scheme:
    """What is declared about a quantised layer. None leaves it to the tensors."""

    block: tuple[int, int] | None = None
    static: bool | None = None
    """Whether activations have a stored scale."""
    pow2_scales: bool = False


class Schemes:
    """A checkpoint's schemes, each with the modules that it is for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        path = checkpoint.folder / CONFIG
        settings = _find(checkpoint.config)
        if settings is None and (checkpoint.folder / _MODELOPT_FILE).exists():
            path = checkpoint.folder / _MODELOPT_FILE
            settings = {"quant_method": "modelopt", **read_json(path)}
        self.declared_in: Path | None = None if settings is None else path
        try:
            self._targets = {} if settings is None else _parse(settings)
        except (ValueError, re.error) as error:
            raise ValueError(f"{path}: {error}") from None
        except (TypeError, AttributeError, KeyError) as error:
            raise ValueError(f"{path}: its {KEY} is malformed ({error!r})") from None

    def of(self, *names: str) -> Scheme:
        """Return the scheme of the layer with these names: by name, else pattern, else class."""
        for name in names:
            if name in self._targets:
                return self._targets[name]
        for target, scheme in self._targets.items():
            if target.startswith("re:") and any(re.match(target[3:], name) for name in names):
                return scheme
        if "Linear" in self._targets:
            return self._targets["Linear"]
        # Targets may be spelt with another prefix, which does not matter if all agree.
        schemes = set(self._targets.values())
        if len({scheme.block for scheme in schemes} - {None, (128, 128)}) and len(schemes) > 1:
            raise ValueError(f"{names[0]} is quantised, but is no target in {self.declared_in}")
        return schemes.pop() if len(schemes) == 1 else Scheme()


def _find(config: dict[str, Any]) -> Any:
    nested = [value for value in config.values() if isinstance(value, dict)]
    return next((part[key] for part in (config, *nested) for key in _KEYS if part.get(key)), None)


def without_schemes(config: dict[str, Any]) -> dict[str, Any]:
    """Return a model's configuration as if it were not quantised."""
    return {
        key: without_schemes(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _KEYS
    }


def _one_of(name: str, value: Any, known: Sequence[Any]) -> Any:
    if value not in known:
        wanted = ", ".join(repr(option) for option in known if option is not None)
        raise ValueError(f"{name} is {value!r}, which is not supported; it should be {wanted}")
    return value


def _block(name: str, value: Any) -> tuple[int, int]:
    sizes = value if isinstance(value, list) else []
    if len(sizes) != 2 or not all(type(n) in (int, float) and n >= 1 and n % 1 == 0 for n in sizes):
        raise ValueError(f"{name} is {value!r}; it should be two sizes, such as [128, 128]")
    return int(sizes[0]), int(sizes[1])


def _parse(settings: dict[str, Any]) -> dict[str, Scheme]:
    method = settings.get("quant_method")
    if method is None and ("quant_algo" in settings or "quantization" in settings):
        method = "modelopt"
    parsers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "modelopt": _modelopt}
    method = method.lower() if isinstance(method, str) else method
    return parsers[_one_of("quant_method", method, list(parsers))](settings)


def _fp8(settings: dict[str, Any]) -> dict[str, Scheme]:
    _one_of("fmt", settings.get("fmt"), ("e4m3", "float8_e4m3fn", None))
    activations = settings.get("activation_scheme")
    _one_of("activation_scheme", activations, ("dynamic", "static", None))
    scales = _one_of("scale_fmt", settings.get("scale_fmt"), ("ue8m0", "float", None))
    size = settings.get("weight_block_size")
    block = None if size is None else _block("weight_block_size", size)
    static = None if activations is None else activations == "static"
    return {"Linear": Scheme(block, static, scales == "ue8m0")}


def _modelopt(settings: dict[str, Any]) -> dict[str, Scheme]:
    settings = settings.get("quantization", settings)

    def scheme(entry: dict[str, Any]) -> Scheme:
        # Without an algorithm, only the KV cache is quantised.
        algorithm = _one_of("quant_algo", entry.get("quant_algo"), [*_MODELOPT, None])
        return Scheme(static=_MODELOPT.get(algorithm))

    layers = settings.get("quantized_layers") or {}
    return {"Linear": scheme(settings), **{name: scheme(entry) for name, entry in layers.items()}}


def _compressed_tensors(settings: dict[str, Any]) -> dict[str, Scheme]:
    _one_of("format", settings.get("format"), (*_COMPRESSED_FORMATS, None))
    sparsity = (settings.get("sparsity_config") or {}).get("format")
    _one_of("sparsity_config.format", sparsity, ("dense", None))
    transforms = settings.get("transform_config") or {}
    if transforms.get("config_groups", transforms):
        raise ValueError("transform_config holds rotations, which are not supported")
    targets = {}
    for name, group in (settings.get("config_groups") or {}).items():
        weights, inputs = group.get("weights"), group.get("input_activations")
        if weights is None:
            continue
        for role, part in (("weights", weights), ("input_activations", inputs)):
            if part is not None:
                _one_of(f"{name}.{role}.type", part.get("type", "int"), ("float",))
                _one_of(f"{name}.{role}.symmetric", part.get("symmetric", True), (True,))
        bits = _one_of(f"{name}.weights.num_bits", weights.get("num_bits", 8), list(_STRATEGIES))
        strategy = _one_of(f"{name}.weights.strategy", weights["strategy"], _STRATEGIES[bits])
        block = None
        if strategy == "block":
            block = _block(f"{name}.weights.block_structure", weights.get("block_structure"))
        elif strategy == "group":
            block = _block(f"{name}.weights.group_size", [1, weights.get("group_size")])
        static = inputs is not None and inputs.get("dynamic", False) in (False, "local")
        for target in group["targets"]:
            re.compile(target[3:] if target.startswith("re:") else "")
            targets[target] = Scheme(block, static)
    return targets
