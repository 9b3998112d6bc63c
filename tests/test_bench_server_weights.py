"""The server benchmark's weights, in modules that hold them as an engine does while it loads."""

import copy

import pytest
import torch
import transformers
from torch import nn

from narrowgemm.bench.server._worker import inspection
from narrowgemm.bench.server._worker.weights import fill

E4M3, U8, F32 = torch.float8_e4m3fn, torch.uint8, torch.float32
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
N, K = 200, 320


def layer(**tensors):
    module = nn.Module()
    for name, (dtype, *shape) in tensors.items():
        poison = torch.full(shape, 255 if dtype == U8 else torch.nan).to(dtype)
        module.register_parameter(name, nn.Parameter(poison, requires_grad=False))
    return module


def filled(**tensors):
    module = layer(**tensors)
    fill(module, lambda module: 0)
    return module


def spread(scales, rows, columns):
    return scales.float().repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :N, :K]


def nibbles(codes):
    return E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]


# The tensors, how a reader decodes them, and the error of rounding Gaussians in that way.
FORMATS = {
    "block": (
        {"weight": (E4M3, N, K), "weight_scale_inv": (F32, 2, 3)},
        lambda x: x.weight.float() * spread(x.weight_scale_inv, 128, 128),
        0.026,
    ),
    "channel": (
        {"weight_scale": (F32, N, 1), "weight": (E4M3, N, K)},
        lambda x: x.weight.float() * x.weight_scale,
        0.026,
    ),
    "tensor": (
        {"weight": (E4M3, N, K), "weight_scale": (F32, 1), "input_scale": (F32, 1)},
        lambda x: x.weight.float() * x.weight_scale,
        0.026,
    ),
    "nvfp4": (
        {
            "weight_packed": (U8, N, K // 2),
            "weight_scale": (E4M3, N, K // 16),
            "weight_global_scale": (F32, 1),
            "input_global_scale": (F32, 1),
        },
        lambda x: nibbles(x.weight_packed) * spread(x.weight_scale, 1, 16) / x.weight_global_scale,
        0.095,
    ),
    "modelopt": (
        {"weight": (U8, N, K // 2), "weight_scale": (E4M3, N, K // 16), "weight_scale_2": (F32, 1)},
        lambda x: nibbles(x.weight) * spread(x.weight_scale, 1, 16) * x.weight_scale_2,
        0.095,
    ),
    "mxfp4": (
        {"weight": (U8, N, K // 2), "weight_scale": (U8, N, K // 32)},
        lambda x: nibbles(x.weight) * (spread(x.weight_scale, 1, 32) - 127).exp2(),
        0.115,
    ),
}


@pytest.mark.parametrize("experts", [(), (3,)], ids=["linear", "experts"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_rounds_the_same_gaussians(format, experts):
    tensors, decode, error = FORMATS[format]
    module = filled(
        **{
            name: (dtype, *experts, *shape) if len(shape) == 2 else (dtype, *shape)
            for name, (dtype, *shape) in tensors.items()
        }
    )
    assert all(parameter.float().isfinite().all() for parameter in module.parameters())
    wide = filled(weight=(F32, *experts, N, K)).weight
    assert wide.std() == pytest.approx(K**-0.5, rel=0.02)
    difference = decode(module) - wide
    assert difference.norm() / wide.norm() == pytest.approx(error, rel=0.05)
    assert difference.abs().max() < 11 * error * wide.std()


def test_the_checksum_tells_models_apart():
    sums = [fill(layer(weight=(F32, N, K)), lambda module, rank=rank: rank) for rank in (0, 0, 1)]
    assert sums[0] == sums[1] != sums[2]


def test_integer_weights_are_refused():
    model = nn.Sequential(nn.Module())
    model[0].qweight = nn.Parameter(torch.zeros(8, 8, dtype=torch.int32), requires_grad=False)
    with pytest.raises(ValueError, match=r"0 is torch\.int32; only FP8, FP4 and floats"):
        fill(model, lambda module: 0)


def test_the_model_is_well_conditioned():
    sizes = {"hidden_size": 128, "moe_intermediate_size": 16, "vocab_size": 512, "head_dim": 32}
    counts = {"num_hidden_layers": 24, "num_attention_heads": 4, "num_experts": 32}
    config = transformers.AutoConfig.for_model(
        "qwen3_moe",
        **sizes,
        **counts,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        tie_word_embeddings=True,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    model.lm_head.num_embeddings = 512  # As in an engine, whose head is an embedding.
    fill(model, lambda module: 0)
    tokens = torch.randint(512, (1, 256), generator=torch.Generator().manual_seed(0))
    out = model(tokens, output_router_logits=True)
    assert out.logits.std() == pytest.approx(2, rel=0.1)
    assert (out.logits.argmax(-1) == tokens).float().mean() < 0.1
    loads = out.router_logits[-1].topk(8).indices.flatten().bincount(minlength=32)
    assert 0 < loads.min() <= loads.max() < 2.5 * loads.float().mean()

    def distance_after(pattern, change):
        other = copy.deepcopy(model)
        for name, parameter in other.named_parameters():
            if pattern in name:
                parameter.copy_(change(parameter))
        return (other(tokens).logits - out.logits).std() / out.logits.std()

    assert distance_after("proj", lambda x: (x * 256).to(E4M3).float() / 256) < 0.2
    assert distance_after("down_proj", lambda x: x.roll(1, 0)) > 0.6
    assert distance_after("o_proj", lambda x: x.roll(1, 0)) > 0.3


def test_layers_are_counted_by_what_runs_them():
    def method(name, module, **held):
        made = type(name, (), {"__module__": module})()
        vars(made).update(held)
        return made

    def block(down):
        parts = {name: layer(weight=(F32, 1, 1)) for name in ("down", "up", "gate")}
        parts["down"].quant_method = down
        parts["up"].quant_method = method("Compressed", "vllm")
        parts["up"].scheme = method("Scheme", "vllm", kernel=method("MarlinKernel", "vllm"))
        parts["gate"].quant_method = method("UnquantizedLinearMethod", "vllm")
        return nn.ModuleDict(parts)

    blocks = [block(method("Ours", "narrowgemm.x")), block(method("Fp8", "vllm"))]
    model = nn.ModuleDict({"layers": nn.ModuleList(blocks)})
    found = inspection.facts(model, torch.device("cpu"))["layers"]
    assert [tuple(each.values()) for each in found] == [
        ("down", 1, "Ours", True),
        ("up", 2, "MarlinKernel", False),
        ("down", 1, "Fp8", False),
    ]
