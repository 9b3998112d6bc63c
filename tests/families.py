"""A small random model of any family that transformers has, shrunk from its default sizes."""

import copy
import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 256
TOKENS = torch.randint(8, 128, (2, 16), generator=torch.Generator().manual_seed(0))
EXPERTS = r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num"
_MOST_PARAMETERS = 43e6
_DEPTH = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|depth|num_blocks"

# The first pattern that matches the whole name of a setting gives its value.
SIZES = {
    r"hidden_size|d_model|n_embd|emb(ed|edding)?_(dim|size)|word_embed_proj_dim|dim": 256,
    r"(out|text)_hidden_size|(in|out)put_embedding_size|lru_width|projection_dim": 256,
    r"hidden_size_global|adapter_(in_dim|out_dim|input_size)": 256,
    r"downsample_hidden_size": 16,
    r"(num|n)_(attention_)?heads?|(de|en)coder_attention_heads|num_decoder_attention_heads": 2,
    r"\w*(num_key_value|kv_n|num_kv|n_kv|num_global_key_value)_heads|\w+_num_attention_heads": 2,
    r"linear_num_(key_|value_)?heads|index_(n|num)_heads|o_groups": 2,
    r"(global_|swa_|index_|linear_(key_|value_)?|v_|attention_)?head_dim|d_head|kv_channels": 128,
    r"qk_(rope|nope)_head_dim|rotary_dim|mamba_(d_head|head_dim)": 64,
    r"\w+_lora_rank|moe_latent_size|hidden_size_per_layer_input": 128,
    r"\w*intermediate_(size|dim)\w*|\w*ffn_(dim|hidden_size)|d_ff|dff|n_inner|d_inner": 256,
    EXPERTS: 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"mamba_n_groups|n_groups": 1,
    r"mamba_(n|num)_heads": 8,
    r"mamba_d_ssm": 512,
    r"mamba_d_state|ssm_state_size|state_size|(mamba_)?chunk_size": 16,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"\w*vocab_size(_per_layer_input)?": VOCABULARY,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 256,
    r"(pad|bos|eos|decoder_start|sep|mask)_(token_id|index)": 1,
}

# What a family needs beyond those rules.
_SPECIAL = {
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 256, "ffn_hidden_size": 256, "moe_num_experts": 4},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 64},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xlstm": {"chunk_size": 64},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def causal_families():
    return sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _shrunk(config, layers, lists):
    """The settings of a small copy. Lists with an entry for each layer keep one of each kind."""
    settings = {}
    depth = getattr(config, "num_hidden_layers", None)
    for field in dataclasses.fields(config):
        name, value = (
            field.name,
            config.__dict__.get(config.attribute_map.get(field.name, field.name)),
        )
        size = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            small = _shrunk(value, layers, lists)
            settings[name] = type(value)(**small)
        elif re.fullmatch(_DEPTH, name) and type(value) is int:
            settings[name] = layers
        elif (
            size is not None
            and type(value) is int
            and (value > 0 or not re.search("lora|rope", name))
        ):
            is_derived = field.default is None and lists == "derive"
            settings[name] = None if is_derived else size
        elif isinstance(value, list) and len(value) == depth and lists != "derive":
            kinds = [entry for i, entry in enumerate(value) if entry not in value[:i]]
            kinds = kinds if size is None else [size]
            settings[name] = (kinds * layers)[:layers]
        elif size is not None and isinstance(value, list) and "token" in name:
            settings[name] = size
    return settings


def _config(family, layers, lists, sizes):
    default = transformers.AutoConfig.for_model(family)
    small = _shrunk(default, layers, lists)
    return type(default)(**small | copy.deepcopy(_SPECIAL.get(family, {})) | sizes)


def logits(model):
    names = [
        "input_ids",
        *["decoder_input_ids"] * isinstance(model, transformers.T5PreTrainedModel),
    ]
    with torch.no_grad():
        inputs = dict.fromkeys(names, TOKENS.to(model.device))
        return model(**inputs, use_cache=False).logits.float().cpu()


def build(family, auto=transformers.AutoModelForCausalLM, **sizes):
    """Return the model, or raise LookupError if no small configuration of it runs."""
    faults = []
    for layers, lists in ((2, "keep"), (2, "derive"), (4, "keep"), (4, "derive"), (6, "derive")):
        try:
            config = _config(family, layers, lists, sizes)
            with torch.device("meta"):
                count = auto.from_config(copy.deepcopy(config)).num_parameters()
            if count > _MOST_PARAMETERS:
                raise ValueError(f"it has {count:,} parameters")
            torch.manual_seed(0)
            model = auto.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
            _vary(model)
            if not logits(model).isfinite().all():
                raise ValueError("its logits are not finite")
            return model
        except Exception as error:
            faults.append(f"{error!r:.200}")
    raise LookupError(f"no small {family} runs: {' | '.join(dict.fromkeys(faults))}")


def _vary(model):
    """Make every matrix count, with uneven rows and columns so that a misplaced scale shows."""
    for name, parameter in model.named_parameters():
        if parameter.ndim in (2, 3) and min(parameter.shape[-2:]) >= 16 and "A_log" not in name:
            rows, columns = (torch.linspace(0.5, 1.5, n) for n in parameter.shape[-2:])
            parameter.normal_(std=0.02).mul_(rows[:, None] * columns)
        elif parameter.ndim == 1:  # A vector that is lost would be initialised to the same values.
            parameter.mul_(torch.linspace(0.8, 1.2, len(parameter)))


def saved(family, folder):
    """Save a small model, and return it as transformers loads it from there."""
    model = build(family)
    transformers.utils.logging.disable_progress_bar()
    try:
        model.save_pretrained(folder)
        again = type(model).from_pretrained(folder, dtype=torch.bfloat16).requires_grad_(False)
        torch.testing.assert_close(logits(again), logits(model), rtol=0.1, atol=0.1)
    except Exception as error:
        raise LookupError(f"transformers cannot load its own {family}: {error!r:.200}") from None
    return again
