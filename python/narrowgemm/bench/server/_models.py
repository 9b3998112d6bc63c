"""The configurations that the server benchmark fills with weights."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from narrowgemm.bench.server._adapters import write_adapters
from narrowgemm.bench.server._worker.workloads import CONTEXT
from narrowgemm.checkpoints import _files, _scheme_modelopt
from narrowgemm.checkpoints._describe import describe
from narrowgemm.checkpoints._schemes import KEY, without_schemes

Config = dict[str, Any]

_QWEN3 = {
    "dtype": "bfloat16",
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "vocab_size": 151936,
}
BUILT_IN: dict[str, Config] = {
    "qwen3-8b": {
        **_QWEN3,
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        **_QWEN3,
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
    },
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "dtype": "bfloat16",
        "head_dim": 64,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_experts_per_tok": 4,
        "num_hidden_layers": 24,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "vocab_size": 201088,
        KEY: {"quant_method": "mxfp4"},
    },
}
WITH = ", with "  # In a name, between a model and its adapters.
DEFAULTS = ("qwen3-8b", "qwen3-30b-a3b")

# Routers and gates, which published checkpoints leave in 16 bits.
_WIDE = (
    *("mlp.gate", "mlp.router", "mlp.shared_expert_gate", "block_sparse_moe.gate"),
    *("feed_forward.router", *(f"linear_attn.in_proj_{part}" for part in ("a", "b", "ba"))),
)
_DEPTH = "num_hidden_layers"
_STATE_BYTES = 8 << 20  # Bounds a sequence's state in one recurrent layer.


@dataclass(frozen=True)
class Model:
    """A quantised model's configuration, and its name in the results."""

    name: str
    config: Config
    modelopt: Config | None = None
    """The file in which ModelOpt declares the quantisation, if there is one."""
    adapters: int = 0
    """How many LoRA adapters the sequences take in turn."""
    rank: int = 16

    def with_adapters(self, count: int, rank: int = 16) -> "Model":
        """Return the same model under another name, with adapters on all its linear layers."""
        name = f"{self.name}{WITH}{count} adapter{'s' * (count != 1)} of rank {rank}"
        return replace(self, name=name, adapters=count, rank=rank)

    def write(self, folder: Path, *, unquantised: bool) -> None:
        """Make a folder that an engine can start from."""
        folder.mkdir(parents=True, exist_ok=True)
        config = without_schemes(self.config) if unquantised else self.config
        _files.write_json(folder / _files.CONFIG, config)
        (folder / _scheme_modelopt.FILE).unlink(missing_ok=True)
        if self.modelopt and not unquantised:
            _files.write_json(folder / _scheme_modelopt.FILE, self.modelopt)
        if self.adapters:
            write_adapters(without_schemes(self.config), self.adapter_folders(folder), self.rank)

    def adapter_folders(self, folder: Path) -> list[Path]:
        """Return where `write` puts them."""
        return [folder.with_name(f"adapter-{index}") for index in range(self.adapters)]

    def cache_bytes(self, sequences: int, prefill: int) -> int:
        """Return enough KV cache for the workloads, and little enough to share the GPU."""
        text = _text_part(self.config)
        heads = text.get("num_attention_heads") or 1
        width = text.get("head_dim") or (text.get("hidden_size") or 4096) // heads
        values = text.get("kv_lora_rank") or (text.get("num_key_value_heads") or heads) * width
        layer = 4 * values * (max(prefill, 4096, sequences * CONTEXT * 3 // 4) + 2 * CONTEXT)
        if any(re.match("mamba|ssm|linear_(attn|key)", key) for key in text):
            layer += max(sequences, 16) * _STATE_BYTES
        return int(layer * text.get(_DEPTH, 64))


def _text_part(config: Config) -> Config:
    part = config.get("text_config")
    return part if isinstance(part, dict) else config


def _read(source: str) -> tuple[Config, Config | None]:
    path = Path(source).expanduser()
    if path.is_file():
        folder = path.parent
    else:
        folder = _files.find_folder(source, (_files.CONFIG, _scheme_modelopt.FILE))
        path = folder / _files.CONFIG
    beside = folder / _scheme_modelopt.FILE
    config = _files.read_json(path)
    if not isinstance(config.get("model_type"), str):
        raise ValueError(f"{path} has no model_type, so it is no model's configuration")
    return config, _files.read_json(beside) if beside.is_file() else None


def _depth(source: str, text: Config) -> int:
    depth = text.get(_DEPTH)
    if type(depth) is not int or not 0 < depth <= 4096:
        raise ValueError(f"{source} has {depth!r} as {_DEPTH}; it should be a number of layers")
    return depth


def load_model(source: str, *, format: str | None = None, layers: int | None = None) -> Model:
    """Read a built-in name, a config.json, its folder, or a name on the Hugging Face Hub.

    `format` replaces the configuration's quantisation, and `layers` keeps only the first layers.
    """
    name = ", ".join(filter(None, (source, format, f"{layers} layers" if layers else "")))
    if source in BUILT_IN:
        config, modelopt = dict(BUILT_IN[source]), None
        format = format or (None if KEY in config else "fp8-block")
    else:
        config, modelopt = _read(source)
    if layers:
        text = _text_part(config)
        depth = _depth(source, text)
        if layers > depth:
            raise ValueError(f"{source} has {depth} layers, which is fewer than {layers}")
        for key, value in text.items():
            if isinstance(value, list) and len(value) == depth and "layer" in key:
                text[key] = value[:layers]
        text[_DEPTH] = layers
    if format:
        prefix = "model.language_model" if "text_config" in config else "model"
        numbers = range(_depth(source, _text_part(config)))
        wide = ["lm_head", *(f"{prefix}.layers.{i}.{part}" for i in numbers for part in _WIDE)]
        return Model(name, without_schemes(config) | {KEY: describe(format, wide, {})})
    if not modelopt and not any(part.get(KEY) for part in (config, _text_part(config))):
        raise ValueError(f"{source} is not quantised; choose a format with --format")
    return Model(name, config, modelopt)
