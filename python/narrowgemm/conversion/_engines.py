"""What vLLM 0.36 and SGLang 1.0 demand of a checkpoint, by the names that they give its layers."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from narrowgemm.conversion._readers import ENGINES
from narrowgemm.nn._convert import FORMATS, Format

# SGLang builds these families, and all with towers, without the leading "model.".
_UNPREFIXED = ("mixtral", "gemma4_text")
_QKV = "q_proj k_proj v_proj"
# Layers of one parent that an engine runs as one GEMM. A group applies where its first layer is
# present. One that only some families fuse does no harm in the others.
_FUSED = [
    group.split()
    for group in (
        f"{_QKV} g_proj output_gate_proj index_q_proj index_k_proj index_v_proj",
        "k_proj v_proj",
        f"f_a_proj {_QKV} b_proj g_a_proj",
        f"f_proj {_QKV} b_proj",
        "f_b_proj g_b_proj",
        "q_a_proj kv_a_proj_with_mqa g_proj",
        "q_a_proj kv_proj",
        "wq wk wv",
        "wq_a wkv",
        "wgate wkv",
        "weights_proj wk",
        "wq_du wk_dv wv_dv wr_du gate_attn attn_sink_proj",
        "query key value",
        "q k v",
        "linear_q linear_k linear_v",
        "query_net key_net value_net",
        "key_proj value_proj",
        "key_value_projection key_gate_projection",
        "linear_q_down_proj linear_kv_proj",
        "linear_q_up_proj gate_proj",
        "linear_wgate linear_wkv",
        "in_proj_qkv in_proj_z",
        "in_proj_b in_proj_a",
        "gate_proj up_proj dense_h_to_4h",
        "w1 w3",
        "fc3 fc1",
        "c_fc_0 c_fc_1",
        "wi_0 wi_1",
    )
]


def spellings(name: str, config: Any, format: str) -> set[str]:
    """Return the names by which an engine may ask about a layer of a model so configured."""
    found = {name}
    if config.model_type.startswith("gemma4") and name.endswith(".experts"):
        found.add(f"{name.removesuffix('experts')}moe.experts")
    is_unprefixed = "text_config" in config.sub_configs or config.model_type in _UNPREFIXED
    if is_unprefixed and format != "fp8-block":
        found |= {spelling.removeprefix("model.") for spelling in found}
    return found


def fused_groups(names: Collection[str]) -> Iterator[list[str]]:
    """Give the groups of these layers that must share one format and one global scale."""
    for name in names:
        parent, dot, leaf = name.rpartition(".")
        for group in (group for group in _FUSED if group[0] == leaf):
            yield [member for part in group if (member := parent + dot + part) in names]


@dataclass(frozen=True)
class _Rule:
    """Layers that must stay wide, by a pattern for the end of their names."""

    layers: str
    reason: str
    engines: tuple[str, ...] = ENGINES
    formats: tuple[Format, ...] = FORMATS
    families: str = ".*"


_WIDE = "engines build it wide"
_RAW = "SGLang reads its weight without the scales"
_PERMUTED = "engines permute its rows without their scales"
_SGLANG = ("sglang",)
_BLOCK: tuple[Format, ...] = ("fp8-block",)
_BY_ROW: tuple[Format, ...] = tuple(name for name in FORMATS if name != "fp8-block")

_RULES = (
    _Rule(r"weights_proj|wgate|sparse_indexer_\w|(indexer|compressor)\.wkv?", _WIDE),
    _Rule(r"(self_attn|indexer)\.linear_gate|[fg]_b_proj|gate_(down|up)_lowrank", _WIDE),
    _Rule(r"\w*res_proj|input_mix_weight_\w+|block_inject_weight|\w+_coefs", _WIDE),
    _Rule(r"routed_latent_\w+|(pre|post)_expert_proj|routed_expert_\w+_proj", _WIDE),
    _Rule(r"eh_proj|fc_embedding|fc_hidden|mtp_linear_proj", _WIDE),
    _Rule(r"b_proj", _WIDE, _SGLANG, families=r"kimi.*|glm5_next.*|bailing.*"),
    _Rule(r"g_proj", _WIDE, _SGLANG, families=r"step3p.*|spark2_5.*|bailing.*"),
    _Rule(r"mamba\.\w+", _WIDE, _SGLANG, families="falcon_h1"),
    _Rule(r"self_attn\.\w+", _WIDE, _SGLANG, families="gpt_oss|olmo|stablelm|xllm|step5.*"),
    _Rule(r"in_proj_(a|b|ba)", "engines fuse only whole blocks of 128 rows", formats=_BLOCK),
    _Rule(r"query_key_value", _PERMUTED, formats=_BLOCK),
    _Rule(r"self_attn\.[qk]_proj", _PERMUTED, _SGLANG, _BY_ROW, "llama4.*"),
    _Rule(r"kv_b_proj", _RAW, _SGLANG, _BY_ROW),
    _Rule(r"kv_b_proj", _RAW, _SGLANG, families="kimi_linear"),
    _Rule(r"q_a_proj", "SGLang cannot fuse its global scale", _SGLANG, ("nvfp4",)),
)


def reason_to_stay_wide(
    names: Collection[str], family: str, format: Format, readers: Collection[str]
) -> str | None:
    """Say why one of `readers` would misread the layer of these names, were it quantised."""
    for rule in _RULES:
        applies = format in rule.formats and any(engine in readers for engine in rule.engines)
        if applies and re.fullmatch(rule.families, family):
            pattern = re.compile(rf"(.*\.)?({rule.layers})")
            if any(map(pattern.fullmatch, names)):
                return rule.reason
    return None
