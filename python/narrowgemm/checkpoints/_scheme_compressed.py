"""Reads the configuration of compressed-tensors, which llm-compressor and AngelSlim write."""

import dataclasses
import re
from typing import Any

from narrowgemm.checkpoints._scheme import (
    MXFP4,
    MXFP8,
    WHOLE,
    Activations,
    Scheme,
    Settings,
    block_of,
    int4_groups,
    one_of,
    refusal,
)

_UNROUNDED_FORMATS = ("dense", "fakequant")
_FORMATS = (
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "pack-quantized",
    "mixed-precision",
    *_UNROUNDED_FORMATS,
    None,
)
_UNROUNDED_STATES = ("calibration", "frozen", "decompressed")
_W4A16 = Scheme("int4", "wide", (1, 128), packing="compressed-tensors")
_PRESETS = {
    "FP8": Scheme("fp8", "static", unblocked=True),
    "FP8_DYNAMIC": Scheme("fp8", "dynamic", unblocked=True),
    "FP8_BLOCK": Scheme("fp8", "dynamic", (128, 128)),
    "NVFP4": Scheme("nvfp4", "static"),
    "NVFP4A16": Scheme("nvfp4", "wide"),
    "MXFP4": MXFP4,
    "MXFP4A16": MXFP4,
    "MXFP8": MXFP8,
    "MXFP8A16": dataclasses.replace(MXFP8, activations="wide"),
    "W4A16": _W4A16,
    "W4A16_ASYM": dataclasses.replace(_W4A16, symmetric=False),
    "UNQUANTIZED": None,
}
_GROUP_KEYS = {"targets", "weights", "input_activations", "output_activations", "format"}
_ARGUMENT_KEYS = {
    *("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure", "dynamic"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}
# Targets whose activations are quantised for the KV cache, which stays wide here.
_ATTENTION = re.compile(r"(Attention|attention|attn)\$?$")
_KEY_OR_VALUE = re.compile(r"[kv]_proj\$?$")


def read_compressed_tensors(settings: Settings) -> dict[str, Scheme]:
    """Return each target's scheme. Of two groups with the same target, the later has it."""
    sparsity = settings.get("sparsity_config") or {}
    one_of("sparsity_config.format", sparsity.get("format"), ("dense", None))
    pruning = settings.get("moe_sparsity_config") or {}
    one_of("moe_sparsity_config.method", pruning.get("method"), ("prune", None))
    settings = settings.get("quantization_config") or settings  # Early releases nest it.
    format = one_of("format", settings.get("format"), _FORMATS)
    state = settings.get("quantization_status")
    state = one_of(
        "quantization_status", state, ("compressed", *_UNROUNDED_STATES, "initialized", None)
    )
    targets: dict[str, Scheme] = {}
    for name, group in (settings.get("config_groups") or {}).items():
        if isinstance(group, list):
            scheme, group = _PRESETS[one_of("a preset", name, _PRESETS)], {"targets": group}
        else:
            scheme = _group(name, group)
        own_format = one_of(f"{name}.format", group.get("format"), _FORMATS) or format
        if scheme is not None:
            unrounded = state in _UNROUNDED_STATES or (
                state == "compressed" and own_format in _UNROUNDED_FORMATS
            )
            scheme = dataclasses.replace(scheme, unrounded=unrounded)
            targets |= dict.fromkeys(_targets(name, group), scheme)
    return targets


def _targets(name: str, group: Settings) -> list[str]:
    targets = group.get("targets")
    targets = [targets] if isinstance(targets, str) else targets
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise refusal(f"{name}.targets", targets, "a list of names, patterns and classes")
    return targets


def _only_known(name: str, settings: Settings, known: set[str]) -> None:
    for key, value in settings.items():
        if key not in known and value not in (None, False, {}, []):
            raise refusal(f"{name}.{key}", value, "absent")


def _group(name: str, group: Settings) -> Scheme | None:
    _only_known(name, group, _GROUP_KEYS)
    weights, inputs = group.get("weights"), group.get("input_activations")
    targets = _targets(name, group)
    for_cache = all(_ATTENTION.search(target) for target in targets)
    if not for_cache and not all(_KEY_OR_VALUE.search(target) for target in targets):
        one_of(f"{name}.output_activations", group.get("output_activations") or None, (None,))
    if weights is None:
        if inputs is not None and not for_cache:
            raise ValueError(f"{name} quantises input_activations alone, which is not supported")
        return None

    one_of(f"{name}.weights.dynamic", weights.get("dynamic"), (False, None))
    one_of(f"{name}.weights.actorder", weights.get("actorder"), ("weight", "static", False, None))
    if weights.get("type", "int") == "int" and weights.get("num_bits") == 4:
        return _int4(name, weights, inputs)
    _check(f"{name}.weights", weights, (8, 4))
    bits = weights.get("num_bits", 8)
    is_mxfp4 = bits == 4 and weights["group_size"] == 32
    if inputs is not None:
        _check(f"{name}.input_activations", inputs, (4, 8) if is_mxfp4 else (bits,))
    if is_mxfp4:
        one_of(
            f"{name}.input_activations.dynamic", inputs is None or inputs.get("dynamic"), (True,)
        )
        return MXFP4
    if bits == 4:
        return Scheme("nvfp4", "wide" if inputs is None else "static")
    scheme = _fp8(name, weights, inputs)
    return dataclasses.replace(scheme, pow2_scales=inputs is not None and _has_exponents(inputs))


def _has_exponents(arguments: Settings) -> bool:
    return str(arguments.get("scale_dtype")).removeprefix("torch.") in ("uint8", "float8_e8m0fnu")


def _check(name: str, arguments: Settings, widths: tuple[int, ...]) -> None:
    """Check what floating-point weights and activations have in common."""
    if str(arguments.get("type", "int")).lower() != "float":
        raise refusal(
            f"{name}.type", arguments.get("type", "int"), "'float', unless weights are INT4"
        )
    one_of(f"{name}.symmetric", arguments.get("symmetric"), (True, None))
    bits = one_of(f"{name}.num_bits", arguments.get("num_bits", 8), widths)
    _only_known(name, arguments, _ARGUMENT_KEYS)
    if bits == 4:
        sizes = (32,) if _has_exponents(arguments) else (16, 32)
        one_of(f"{name}.group_size", arguments.get("group_size"), sizes)
        one_of(f"{name}.strategy", arguments.get("strategy"), ("tensor_group", "group", None))


def _int4(name: str, weights: Settings, inputs: Settings | None) -> Scheme:
    if inputs is not None:
        raise ValueError(f"{name} has INT4 weights and input_activations, which is not supported")
    _only_known(f"{name}.weights", weights, _ARGUMENT_KEYS)
    in_groups = _strategy(f"{name}.weights", weights, ("group", "channel")) == "group"
    block = int4_groups(
        f"{name}.weights.group_size", weights.get("group_size") if in_groups else -1
    )
    return dataclasses.replace(_W4A16, block=block, symmetric=weights.get("symmetric") is not False)


def _strategy(name: str, arguments: Settings, known: tuple[str, ...]) -> Any:
    size = arguments.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    return one_of(f"{name}.strategy", arguments.get("strategy") or implied, known)


def _fp8(name: str, weights: Settings, inputs: Settings | None) -> Scheme:
    activations: Activations = "wide"
    in_groups = False
    if inputs is not None:
        role = f"{name}.input_activations"
        dynamic = one_of(f"{role}.dynamic", inputs.get("dynamic"), (True, False, None))
        activations = "dynamic" if dynamic else "static"
        known = ("token", "group", "tensor") if dynamic else ("tensor",)
        in_groups = _strategy(role, inputs, known) == "group"

    strategy = _strategy(f"{name}.weights", weights, ("tensor", "channel", "block", "group"))
    if strategy == "block":
        sizes = weights.get("block_structure")
        if isinstance(sizes, str) and re.fullmatch(r"\d{1,18}x\d{1,18}", sizes):
            sizes = [int(size) for size in sizes.split("x")]
        block = block_of(f"{name}.weights.block_structure", sizes)
    elif strategy == "group":
        block = block_of(f"{name}.weights.group_size", [1, weights.get("group_size")])
    elif in_groups:  # It takes a layer of blocks to quantise activations in groups.
        block = (1 if strategy == "channel" else WHOLE, WHOLE)
    else:
        return Scheme("fp8", activations, unblocked=True)
    return Scheme("fp8", activations, block)
