"""Reads a LoRA adapter that PEFT has saved."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from narrowgemm.checkpoints._files import Source, find_folder, open_tensors, read_json

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_UNSUPPORTED = (
    "use_dora",
    "modules_to_save",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
_REWRITES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")


@dataclass(frozen=True)
class Update:
    """One layer's `scaling * b @ a`."""

    a: Tensor
    b: Tensor
    scaling: float


@dataclass(frozen=True)
class Adapter:
    """An adapter's updates by module, and its file's other tensors by their names in the model."""

    path: Path
    updates: dict[str, Update]
    others: dict[str, Tensor]


def read_adapter(source: Source) -> Adapter:
    """Read a folder or a Hub repository, and refuse by name what plain LoRA cannot do."""
    folder = find_folder(source, (_CONFIG, _WEIGHTS))
    config, path = read_json(folder / _CONFIG), folder / _WEIGHTS
    _check_config(config, folder / _CONFIG)
    if not path.exists():
        raise ValueError(f"{path} is missing; pickled weights are never read")
    file = open_tensors(path)
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    others = {}
    for key in file.keys():  # noqa: SIM118 (It is no dict.)
        name, tensor = key.removeprefix("base_model.model."), file.get_tensor(key)
        if match := _FACTOR.fullmatch(name):
            if tensor.ndim != 2 or not tensor.isfinite().all():
                raise ValueError(f"{key} in {path} should be a matrix of finite numbers")
            factors[match[1]][match[2] or match[3]] = tensor
        else:
            others[name.replace(".base_layer.", ".")] = tensor
    if not factors:
        raise ValueError(f"{path} holds no lora_A or lora_B")

    updates = {}
    for name, pair in factors.items():
        if len(pair) != 2:
            raise ValueError(f"{name} in {path} has only one of lora_A and lora_B")
        rank = _setting(config, "r", "rank_pattern", name, folder)
        if not len(pair["A"]) == pair["B"].shape[1] == rank:
            raise ValueError(
                f"{name} in {path} has factors of {list(pair['A'].shape)} and "
                f"{list(pair['B'].shape)}, but {_CONFIG} gives it rank {rank}"
            )
        alpha = _setting(config, "lora_alpha", "alpha_pattern", name, folder)
        scaling = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        updates[name] = Update(pair["A"], pair["B"], scaling)
    return Adapter(path, updates, others)


def _check_config(config: dict[str, Any], path: Path) -> None:
    faults = [key for key in _UNSUPPORTED if config.get(key)]
    if config.get("bias") not in ("none", None):
        faults.append("bias")
    if str(config.get("init_lora_weights")).lower().startswith(_REWRITES_THE_BASE):
        faults.append("init_lora_weights")
    if not isinstance(config.get("use_rslora") or False, bool):
        faults.append("use_rslora")
    if config.get("peft_type") != "LORA":
        faults = ["peft_type"]
    if faults:
        raise ValueError(
            f"{path} has {faults[0]} = {config.get(faults[0])!r}; only plain LoRA is supported"
        )


def _setting(config: dict[str, Any], key: str, overrides: str, name: str, folder: Path) -> float:
    """The first pattern that matches the name, or a tail of it after a dot, overrides `key`."""
    try:
        patterns = (config.get(overrides) or {}).items()
        matching = (v for pattern, v in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
        value = next(matching, config.get(key))
    except (re.error, AttributeError) as error:
        raise ValueError(f"{folder / _CONFIG} has a malformed {overrides}: {error}") from None
    if not isinstance(value, (int, float)) or not math.isfinite(value):
        raise ValueError(
            f"{folder / _CONFIG} gives {name} {key} = {value!r}; it should be a number"
        )
    return value
