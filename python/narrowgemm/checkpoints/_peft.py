"""Reads a LoRA adapter that PEFT has saved."""

import math
import re
import reprlib
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from narrowgemm.checkpoints._files import Source, find_folder, open_tensors, read_json
from narrowgemm.checkpoints._patterns import Patterns

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])(?:\.default)?\.weight|embedding_([AB])(?:\.default)?)")
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
# The other initialisations take the factors out of the base weights, which then differ from ours.
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_TASKS = "CAUSAL_LM SEQ_2_SEQ_LM SEQ_CLS TOKEN_CLS QUESTION_ANS FEATURE_EXTRACTION"
# Records, and settings of training or of an option that is checked on its own.
_WITHOUT_EFFECT = """
    auto_mapping base_model_name_or_path peft_version revision inference_mode runtime_config
    lora_dropout fan_in_fan_out merge_weights megatron_core qalora_group_size
    astra_config corda_config eva_config loftq_config lora_ga_config monteclora_config velora_config
"""


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and abs(value) <= sys.float_info.max


def _is_empty(value: Any) -> bool:
    return value is None or value is False or value in ("", [], {})


def _one_or_list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: value is None or all(isinstance(item, kind) for item in _listed(value))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_stack(name: Any) -> bool:
    return str(name).rpartition(".")[2] in ("gate_up_proj", "up_proj", "down_proj")


def _is_plain_start(value: Any) -> bool:
    return value in (True, False, None) or str(value).lower() in _PLAIN_STARTS


# The values with which each option leaves LoRA plain. Any other option must be empty.
_PLAIN: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_WITHOUT_EFFECT.split(), lambda _: True),
    # Their values are checked as they are used.
    **dict.fromkeys(("r", "lora_alpha"), lambda _: True),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), lambda v: not v or isinstance(v, dict)),
    **dict.fromkeys(("use_rslora", "ensure_weight_tying"), lambda v: v in (True, False, None)),
    **dict.fromkeys(
        ("target_modules", "exclude_modules", "layers_pattern", "modules_to_save"),
        _one_or_list_of(str),
    ),
    # An empty object turns these on, with their defaults.
    **dict.fromkeys(("arrow_config", "kasa_config", "use_bdlora"), lambda v: v in (None, False)),
    "peft_type": lambda value: value == "LORA",
    "task_type": lambda value: value in (None, *_TASKS.split()),
    "target_parameters": lambda value: all(
        str(name).endswith(".weight") or _is_stack(name) for name in _listed(value)
    ),
    "init_lora_weights": _is_plain_start,
    "layers_to_transform": _one_or_list_of(int),
    # It matters only where there are biases, and then they are among the tensors.
    "bias": lambda value: value in (None, "none", "all", "lora_only"),
}


@dataclass(frozen=True)
class Update:
    """One layer's `scaling * b @ a`."""

    a: Tensor
    b: Tensor
    scaling: float


class Adapter:
    """A folder or a Hub repository. What plain LoRA cannot do is refused by name.

    Methods take a module's `names`: the model's, then the file's, which an older release of
    transformers may have spelt otherwise. The configuration's patterns may be written for either.
    """

    def __init__(self, source: Source) -> None:
        folder = find_folder(source, (_CONFIG, _WEIGHTS))
        self.path, self._config_path = folder / _WEIGHTS, folder / _CONFIG
        if not self._config_path.exists():
            inner = sorted(str(path.parent) for path in folder.glob(f"*/{_CONFIG}"))
            hint = f"; these folders hold an adapter: {', '.join(inner)}" if inner else ""
            raise ValueError(f"{self._config_path} is missing{hint}")
        self.config = read_json(self._config_path)
        self._patterns = Patterns()
        for key, value in ({"peft_type": None} | self.config).items():
            if not _PLAIN.get(key, _is_empty)(value):
                raise self.refusal(key)
        self.factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        """A and B by module."""
        self.others: dict[str, Tensor] = {}
        """The remaining tensors, by their names in the model."""
        self._read_tensors()

    def _read_tensors(self) -> None:
        if not self.path.exists():
            raise ValueError(
                f"{self.path} is missing; pickled weights are never read, so load an "
                "adapter_model.bin that you trust with PEFT, and save it again"
            )
        file = open_tensors(self.path)
        for key in file.keys():  # noqa: SIM118 (It is no dict.)
            name = key.replace("_orig_mod.", "").removeprefix("base_model.model.")
            tensor = file.get_tensor(key)
            if match := _FACTOR.fullmatch(name):
                is_matrix = tensor.ndim == 2 and tensor.numel() and tensor.is_floating_point()
                if not is_matrix or not tensor.float().isfinite().all():
                    raise ValueError(f"{key} in {self.path} should be a matrix of finite numbers")
                if self.factors[match[1]].setdefault(match[2] or match[3], tensor) is not tensor:
                    raise ValueError(f"{self.path} holds {key} under two names")
            elif not _TRAINING_STATE.search(name):
                self.others[name.replace(".base_layer.", ".")] = tensor
        if not self.factors:
            raise ValueError(f"{self.path} holds no lora_A or lora_B")
        for name, pair in self.factors.items():
            if len(pair) != 2:
                raise ValueError(f"{name} in {self.path} has only one of lora_A and lora_B")

    def refusal(self, key: str) -> ValueError:
        """Return the error for an option that makes this more than plain LoRA."""
        value = reprlib.repr(self.config.get(key))
        return ValueError(f"{self._config_path} has {key} = {value}; only plain LoRA is supported")

    def replaces(self, name: str) -> bool:
        """Whether PEFT would put a trained copy in this module's place."""
        return name.endswith(tuple(_listed(self.config.get("modules_to_save"))))

    def ties_head(self) -> bool:
        """Whether a head that is tied to the embedding takes the embedding's factors."""
        targets, tied = self.config.get("target_modules"), ("embed_tokens", "lm_head")
        if not self.config.get("ensure_weight_tying"):
            return False
        if isinstance(targets, str):
            return any(self._matches("target_modules", targets, name) for name in tied)
        return any(target.rpartition(".")[2] in tied for target in targets or ())

    def targets_weight(self, names: Sequence[str]) -> bool:
        """Whether PEFT would adapt a module's weight as a parameter."""
        return self.targets_parameter([f"{name}.weight" for name in names])

    def targets_parameter(self, names: Sequence[str]) -> bool:
        """Whether PEFT would adapt the parameter that has these names."""
        tails = tuple(f".{tail}" for tail in _listed(self.config.get("target_parameters")))
        return any(f".{name}".endswith(tails) for name in names)

    def targets_stacks(self) -> bool:
        """Whether it is meant for stacks of experts."""
        return any(map(_is_stack, _listed(self.config.get("target_parameters"))))

    def targets(self, names: Sequence[str], *, is_inner_linear: bool) -> bool:
        """Whether PEFT would adapt a module. It ignores the factors of any other."""
        targets = self.config.get("target_modules")
        if any(self._selects("exclude_modules", name) for name in names):
            return False
        if isinstance(targets, str) and targets.lower() == "all-linear":
            return is_inner_linear
        if isinstance(targets, str):
            return any(self._selects("target_modules", name) for name in names)
        return any(
            name in (targets or ())
            or (
                (targets is None or self._selects("target_modules", name)) and self._in_layers(name)
            )
            for name in names
        )

    def update(self, names: Sequence[str], a: Tensor, b: Tensor) -> Update:
        """Give a module's factors their scaling."""
        rank = self._setting("r", "rank_pattern", names)
        if not len(a) == b.shape[1] == rank:
            raise ValueError(
                f"{names[-1]} in {self.path} has factors of {list(a.shape)} and "
                f"{list(b.shape)}, but {_CONFIG} gives it rank {rank}"
            )
        alpha = self._setting("lora_alpha", "alpha_pattern", names)
        return Update(a, b, alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank))

    def _selects(self, key: str, name: str) -> bool:
        """A string is a pattern for the whole name, and a list holds tails of names."""
        value = self.config.get(key) or []
        if isinstance(value, str):
            return self._matches(key, value, name)
        return f".{name}".endswith(tuple(f".{tail}" for tail in value))

    def _in_layers(self, name: str) -> bool:
        """A module's layer is the first number that follows a stack's name."""
        layers = _listed(self.config.get("layers_to_transform"))
        if not layers:
            return True
        parts = name.split(".")
        for stack in _listed(self.config.get("layers_pattern") or r".*\.[^.]*"):
            for i, part in enumerate(parts[:-1]):
                before = ".".join(parts[:i])
                if part.isdecimal() and self._matches("layers_pattern", _tail(stack), before):
                    return int(part) in layers
        return False

    def _setting(self, key: str, overrides: str, names: Sequence[str]) -> float:
        """The first pattern that matches a name, or a tail of it after a dot, overrides `key`."""
        matching = (
            value
            for name in dict.fromkeys(names)
            for pattern, value in (self.config.get(overrides) or {}).items()
            if self._matches(overrides, _tail(pattern), name)
        )
        value: float = next(matching, self.config.get(key, 8))  # PEFT's default for both.
        if not _is_number(value):
            raise ValueError(
                f"{self._config_path} gives {names[-1]} {key} = {reprlib.repr(value)}; "
                "it should be a number"
            )
        return value

    def _matches(self, key: str, pattern: str, name: str) -> bool:
        try:
            return self._patterns.fullmatch(pattern, name)
        except ValueError as error:
            raise ValueError(f"{self._config_path} has an unusable {key}: {error}") from None


def _tail(pattern: str) -> str:
    return rf"(.*\.)?({pattern})"
