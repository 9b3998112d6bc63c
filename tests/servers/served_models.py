"""The wide models that the servers' checkpoints are made from."""

from functools import partial
from pathlib import Path

import torch
import transformers

import lora_files
import tiny_models

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = Path(__file__).parents[1] / "data" / "passage.txt"
_ROUTED_BY = 4


def _even_smollm2(folder):
    """SmolLM2 with its third group of heads held twice, each copy adding half of its output.

    That is the same function, in 12 heads and 4 KV heads, which two ranks can share.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2).requires_grad_(False)
    for layer in model.model.layers:
        attention = layer.self_attn
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            *others, third = projection.weight.chunk(3)
            projection.weight.data = torch.cat([*others, third, third])
        *others, third = attention.o_proj.weight.chunk(3, 1)
        attention.o_proj.weight.data = torch.cat([*others, third / 2, third / 2], 1)
    model.config.update({"num_attention_heads": 12, "num_key_value_heads": 4})
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return folder


def _tiny(kind, folder, **sizes):
    """A random model in which a misplaced scale outweighs FP8's rounding, and no router wavers."""
    model = tiny_models.build(kind, head_dim=128, **sizes)  # Shards are then whole blocks.
    generator = torch.Generator().manual_seed(0)
    for name, weights in model.named_parameters():
        if ".mlp." in name and "_proj" in name:
            blocks = weights.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
            blocks.mul_(8 ** torch.rand(blocks[..., :1, :, :1].shape, generator=generator))
        # Routers read only channels that no layer writes, so rounding changes no choice.
        if "o_proj" in name or "down_proj" in name:
            weights[..., :_ROUTED_BY, :] = 0
        elif name.endswith("mlp.gate.weight"):
            weights.mul_(64)[:, _ROUTED_BY:] = 0
    return tiny_models.save(model, folder)


# Each is given a folder that it may write, and returns what `narrowgemm quantize` is to read.
SOURCES = {
    "smollm2": lambda folder: SMOLLM2,
    "even-smollm2": _even_smollm2,
    "dense": partial(_tiny, "llama", intermediate_size=512),
    "qwen3": partial(_tiny, "qwen3"),
    "experts": partial(_tiny, "moe"),
    "cut-experts": partial(_tiny, "moe", moe_intermediate_size=384),
    "shared-experts": partial(
        _tiny, "shared", moe_intermediate_size=256, shared_expert_intermediate_size=256
    ),
}


def write_adapter(checkpoint, folder, rank):
    """For queries, values, MLPs and experts. Without the queries, SGLang drops the values."""
    torch.manual_seed(rank)
    targets, factors = ["q_proj", "v_proj", "gate_proj", "up_proj", "down_proj"], {}
    for name, weight in tiny_models.read(checkpoint)[0].items():
        layer, _, role = name.rpartition(".")
        if role == "weight" and layer.endswith(tuple(targets)):
            factors |= lora_files.factors(layer, *weight.shape, rank=rank)
            if layer.endswith("down_proj"):
                factors[f"{layer}.lora_B.weight"][:_ROUTED_BY] = 0
    factors = {name: factor / 2 for name, factor in factors.items()}
    return lora_files.write_adapter(folder, factors, target_modules=targets, r=rank)


def prompts(checkpoint):
    """Two of different lengths, so that their tokens must be told apart in the batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokens = tokenizer(PASSAGE.read_text()).input_ids
    return [tokens[:33], tokens[100:110]]
