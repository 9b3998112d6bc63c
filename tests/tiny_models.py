"""Tiny random models, and checkpoints written and decoded by torch alone."""

import copy
import functools
import json

import safetensors.torch
import tokenizers
import torch
import transformers

import narrowgemm as ng
from narrowgemm._checker import decode_nvfp4
from narrowgemm.cli import main

FORMATS = ("fp8-block", "fp8-channel", "nvfp4")
INDEX = "model.safetensors.index.json"
E4M3 = torch.float8_e4m3fn
LETTERS = "?etaoinshrdlucmw"

_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4, "intermediate_size": 128}
KINDS = {
    "llama": ("llama", {"intermediate_size": 384}),
    "ragged": (
        "llama",
        {
            "hidden_size": 192,
            "intermediate_size": 336,
            "attention_bias": True,
            "tie_word_embeddings": True,
        },
    ),
    "gpt2": ("gpt2", {"hidden_size": 192}),
    "qwen3": ("qwen3", {"intermediate_size": 512}),
    "phi3": ("phi3", {"intermediate_size": 192}),
    "moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    ),
    "shared": (
        "qwen2_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 192,
            "shared_expert_intermediate_size": 128,
        },
    ),
    "mixtral": ("mixtral", _EXPERTS),
    "llama4": ("llama4_text", {**_EXPERTS, "intermediate_size_mlp": 128, "head_dim": 64}),
    "gpt_oss": ("gpt_oss", {**_EXPERTS, "head_dim": 64}),
    "deepseek": (
        "deepseek_v3",
        {
            "intermediate_size": 128,
            "moe_intermediate_size": 128,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
            "q_lora_rank": 64,
            "kv_lora_rank": 128,
            "num_key_value_heads": 4,
        },
    ),
}
TOKENS = torch.randint(len(LETTERS), (3, 9), generator=torch.Generator().manual_seed(0))


@functools.cache
def _build(kind, layers, **changes):
    family, sizes = KINDS[kind]
    common = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(LETTERS),
        num_hidden_layers=layers,
        max_position_embeddings=64,
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=None,
        **common | sizes | changes,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
            elif parameter.ndim > 1:
                # Uneven rows and columns, so that a scale in the wrong place shows.
                rows, columns = (torch.linspace(0.5, 1.5, n) for n in parameter.shape[-2:])
                parameter.normal_(std=0.02).mul_(rows[:, None] * columns)
    return model.eval().requires_grad_(False)


def build(kind, layers=2, **changes):
    return copy.deepcopy(_build(kind, layers, **changes))


def save(model, folder, **options):
    vocabulary = {letter: index for index, letter in enumerate(LETTERS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder, **options)
    return folder


def quantize(source, out, format, *options):
    assert main(["quantize", str(source), str(out), "--format", format, *options]) == 0
    return out


def read(folder):
    """A checkpoint's tensors and its configuration."""
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        tensors |= safetensors.torch.load(path.read_bytes())
    return tensors, json.loads((folder / "config.json").read_text())


def write(folder, tensors, config, shards=1):
    """Deal the tensors in their order, one to a shard, which parts each weight from its scale."""
    folder.mkdir(exist_ok=True)
    places = {name: f"part {i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        part = {k: v.contiguous().clone() for k, v in tensors.items() if places[k] == file}
        safetensors.torch.save_file(part, folder / file, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def spread(scale, shape, block):
    """Each element's scale."""
    rows, columns = (torch.arange(n) // b for n, b in zip(shape[-2:], block, strict=True))
    return scale.double()[..., rows, :][..., columns]


def to_blocks(weight, block=(128, 128), round_scale=lambda scale: scale):
    """Codes, scales and the values that they mean."""
    pool = torch.nn.functional.max_pool2d
    scale = round_scale(pool(weight.float().abs()[None], block, ceil_mode=True)[0] / 448)
    each = spread(scale, weight.shape, block)
    codes = (weight / each).clamp(-448, 448).float().to(E4M3)
    return codes, scale, codes.double() * each


def decode(tensors):
    """The wide checkpoint that one of ours means, in FP64."""
    wide = {}
    for name, tensor in tensors.items():
        layer = name.rpartition(".")[0]
        if name.endswith("weight_packed"):
            values = decode_nvfp4(tensor, tensors[f"{layer}.weight_scale"].view(torch.uint8))
            wide[f"{layer}.weight"] = values / tensors[f"{layer}.weight_global_scale"].double()
        elif f"{name}_scale_inv" in tensors:
            scale = spread(tensors[f"{name}_scale_inv"], tensor.shape, (128, 128))
            wide[name] = tensor.double() * scale
        elif f"{name}_scale" in tensors:
            wide[name] = tensor.double() * tensors[f"{name}_scale"].double()
        elif "_scale" not in name:
            wide[name] = tensor
    return wide


def experts_of(module):
    """The values of both stacks."""
    stacks = [None, None]
    for group in (module, *getattr(module, "others", ())):
        first, down = (
            w.dequantize() if isinstance(w, ng.Operand) else w.float()
            for w in (group.gate_up, group.down)
        )
        if group.up_scale is not None:
            first[:, down.shape[2] :] *= group.up_scale[:, None, None]
        places = group._expert_map
        for index, values in enumerate((first, down)):
            if stacks[index] is None:
                stacks[index] = values.new_zeros(module.num_experts, *values.shape[1:])
            stacks[index][slice(None) if places is None else places >= 0] = values
    return stacks


def widened(model, like):
    """A float32 copy of the wide model `like`, with the values of the quantised `model`."""
    twin = copy.deepcopy(like).float()
    ours = model.state_dict()
    for name, target in twin.state_dict().items():
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        if isinstance(module, ng.nn.QuantizedLinear) and leaf == "weight":
            is_conv1d = isinstance(twin.get_submodule(owner), transformers.Conv1D)
            target.copy_(module.dequantize().T if is_conv1d else module.dequantize())
        elif isinstance(module, ng.nn.GroupedExperts) and not leaf.endswith("bias"):
            stack = experts_of(module)[leaf == "down_proj"]
            transposed = like.config.model_type in ("llama4_text", "gpt_oss")
            target.copy_(stack.mT if transposed else stack)
        else:
            target.copy_(ours[name])
    return twin


def assert_same_weights(actual, expected, rtol=1e-6):
    expected = expected.state_dict()
    for name, tensor in actual.state_dict().items():
        torch.testing.assert_close(
            tensor.double(), expected[name].double(), rtol=rtol, atol=0, msg=name
        )


def load_wide(tensors, like):
    """A float32 model of wide tensors, whose names transformers itself resolves."""
    state = {name: tensor.float() for name, tensor in tensors.items()}
    model, report = type(like).from_pretrained(
        None, config=like.config, state_dict=state, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device), use_cache=False).logits.float().cpu()


def distance(actual, expected):
    """The median token's, since a router's near tie may send a few tokens elsewhere."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def narrow_layers(model):
    kinds = (ng.nn.QuantizedLinear, ng.nn.GroupedExperts)
    return {name: m for name, m in model.named_modules() if isinstance(m, kinds)}
