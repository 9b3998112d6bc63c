"""Norms and activations that move into our layers, in SGLang's own decoder layers and MLPs."""

import functools
import logging
import os
import pkgutil
from unittest import mock

import pytest
import torch
import transformers

pytest.importorskip("sglang")

from sglang.srt.layers import layer_boundary
from sglang.srt.layers.layer_boundary.residual.stream import ResidualStream
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

import narrowgemm as ng
import sglang_support as support
from narrowgemm.integrations._sglang import _fusion
from narrowgemm.integrations.backend import _layers
from sglang_support import HIDDEN, INNER, server

device, read = support.device, support.read

EPS = 0.25  # So large that it shows in the result.
SPELLINGS = ("fp8-block", "fp8-channel", "fp8 static", "nvfp4")


@pytest.fixture
def calls(monkeypatch):
    """Our calls by name, each followed by its steps."""
    made = []

    def spy(function, *args, **kwargs):
        steps = [name for name in ("before", "norm", "residual") if kwargs.get(name) is not None]
        made.append(" ".join([function.__name__, *steps]))
        return function(*args, **kwargs)

    for name in ("linear", "mlp"):
        monkeypatch.setattr(_layers, name, functools.partial(spy, getattr(_layers, name)))
    return made


def assert_near(out, expected, share=0.04):
    """SGLang's steps round more often than ours, which moves some FP8 codes to their neighbours."""
    assert out.shape == expected.shape
    assert (out - expected).float().norm() < share * expected.float().norm()


def mlp_of(name, source, device):
    gelu = "gelu_pytorch_tanh"
    activation = {"Gemma2MLP": (gelu, gelu), "Gemma3MLP": (gelu,)}.get(
        name.split(".")[-1], ["silu"]
    )
    with support.building(device):
        mlp = pkgutil.resolve_name(name)(
            HIDDEN, INNER, *activation, support.quant_config(source), prefix=f"{support.MLP}.0"
        )
    support.load_mlp(mlp, source)
    return support.processed(mlp, device)


@pytest.mark.parametrize(
    ("name", "spelling"),
    [(name, SPELLINGS[i % len(SPELLINGS)]) for i, name in enumerate(_fusion._MLPS)],
)
def test_an_mlp_is_one_call_before_its_all_reduce(read, device, calls, name, spelling):
    x = support.tokens(9, HIDDEN, device)
    with server(device, 1, tp_size=2):
        support.runtime_context.get_parallel().tp_group.all_reduce = torch.neg
        mlp = mlp_of(name, read(spelling), device)
        expected = mlp(x)
        _fusion.conclude("SGLang", mlp)
        calls.clear()
        assert_near(mlp(x), expected)
        assert calls == ["mlp"]
        assert mlp(x[:0]).shape == (0, HIDDEN)


def test_a_compiled_mlp(read, device):
    x, graphs = support.tokens(9, HIDDEN, device), []
    with server(device):
        mlp = mlp_of("sglang.srt.models.qwen2.Qwen2MLP", read("fp8-channel"), device)
        _fusion.conclude("SGLang", mlp)
        torch.compiler.reset()
        compiled = torch.compile(mlp, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
        assert compiled(x).equal(mlp(x))
    assert graphs[0].code.count("torch.ops.narrowgemm.") == 1


def test_a_clamped_mlp(read, device):
    x = support.tokens(9, HIDDEN, device)
    with server(device):
        mlp = mlp_of("sglang.srt.models.deepseek_v2.DeepseekV2MLP", read("fp8-block"), device)
        gate, up = mlp.gate_up_proj(x)[0].float().chunk(2, 1)
        limit = mlp.swiglu_limit = float(up.std()) / 2
        activated = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        _fusion.conclude("SGLang", mlp)
        assert_near(mlp(x), mlp.down_proj(activated.bfloat16())[0])


class Values(torch.nn.Module):
    """Stands for attention, which needs a server's cache."""

    def forward(self, q, k, v, *_, **__):
        return v.contiguous()


class NoRope(torch.nn.Module):
    def forward(self, positions, q, k, **_):
        return q, k


def rounding_as_ours(module, ours):
    """Through two layers of FP8, SGLang's other roundings would grow to hide a small fault."""
    own = module.forward_native

    def forward(x, residual=None, addition=None):
        operands = {} if residual is None else {"residual": residual}
        result = ours(x, **operands)
        torch.testing.assert_close(result, own(x, **operands), rtol=2**-6, atol=1e-6)
        return result

    module._forward_method = forward


def decoder(name, source, device):
    family = name.split(".")[-1].removesuffix("DecoderLayer")
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, rms_norm_eps=EPS)
    make = functools.partial(pkgutil.resolve_name(name), quant_config=support.quant_config(source))
    no_rope = mock.patch(f"{name.rpartition('.')[0]}.get_rope", lambda *_, **__: NoRope())
    with support.building(device), no_rope, layer_boundary.layer_stack():
        layers = torch.nn.ModuleList(make(config, i, prefix="model.layers.0") for i in range(2))
    for layer in layers:
        attention = layer.self_attn
        support.load_qkv(attention.qkv_proj, source)
        support.load_whole(attention.o_proj, source, f"{support.ATTENTION}.o_proj")
        support.load_mlp(layer.mlp, source)
        attention.attn = Values()
        if attention.qkv_proj.bias is not None:
            attention.qkv_proj.bias.normal_()
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            weight = norm.weight.uniform_(0.5, 1.5)
            rounding_as_ours(norm, functools.partial(ng.rms_norm, weight=weight, eps=EPS))
        rounding_as_ours(layer.mlp.act_fn, ng.activate)
    return support.processed(layers, device)


def run(layers, x, **options):
    positions, x = torch.arange(len(x), device=x.device), x.clone()
    batch = ForwardBatch(
        forward_mode=ForwardMode.EXTEND,
        batch_size=1,
        seq_lens_sum=len(x),
        **dict.fromkeys(("input_ids", "req_pool_indices", "seq_lens", "out_cache_loc"), positions),
    )
    batch.residual_stream = ResidualStream()
    for layer in layers:
        x = layer(positions, x, batch, **options)
    return torch.stack([batch.residual_stream.complete(x), batch.residual_stream.residual])


@pytest.mark.parametrize("name", _fusion._DECODER_LAYERS)
def test_a_decoder_layer_is_three_calls(read, device, calls, name):
    x = support.tokens(9, HIDDEN, device)
    with server(device):
        layers = decoder(name, read("fp8-block"), device)
        expected = run(layers, x)
        _fusion.conclude("SGLang", layers)
        calls.clear()
        for out, wanted in zip(run(layers, x), expected, strict=True):
            assert_near(out, wanted, 0.01)
    rest = ["linear", "mlp norm residual"]
    assert calls == ["linear before", *rest, "linear before residual", *rest]


def test_a_draft_model_captures_the_finished_residual(read, device):
    x, seen = support.tokens(9, HIDDEN, device), []
    with server(device):
        layers = decoder("sglang.srt.models.llama.LlamaDecoderLayer", read("fp8-block"), device)
        for _ in range(2):
            run(layers, x, capture_output=lambda value, owned=False: seen.append(value.clone()))
            _fusion.conclude("SGLang", layers)
    assert_near(seen[3], seen[1], 0.01)


@pytest.mark.parametrize(
    ("arguments", "variables", "line"),
    [
        ({}, {}, "fused 0 norms and 1 activation"),
        ({"enable_lora": True}, {}, "LoRA reads their results"),
        ({"forward_hooks": [{}]}, {}, "hooks read their results"),
        ({}, {"NARROWGEMM_FUSION": "0"}, "NARROWGEMM_FUSION is 0"),
    ],
)
def test_what_stops_the_fusion(read, device, arguments, variables, line):
    with (
        server(device, **arguments),
        mock.patch.dict(os.environ, variables),
        mock.patch.object(logging.getLogger("narrowgemm"), "log") as log,
    ):
        mlp = mlp_of("sglang.srt.models.llama.LlamaMLP", read("fp8-block"), device)
        _fusion.conclude("SGLang", mlp)
    assert log.call_args.args[-1].endswith(line)
    assert ("forward" in vars(mlp)) == line.startswith("fused")
