"""The SGLang back end under SGLang's own layers, loaders and plugin hooks."""

import dataclasses
import functools
import logging
import os
from unittest import mock

import pytest
import torch

pytest.importorskip("sglang")

from sglang.kernels.ops.gemm import tiny_gemm
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.topk import BypassedTopKOutput, PackedTopKOutput
from sglang.srt.layers.quantization import modelopt_quant
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_executor.model_runner_components import weight_updater
from sglang.srt.utils import is_cuda

import narrowgemm as ng
import sglang_support as support
from graphs import capture
from narrowgemm._checker import FP8_TENSOR_CORES, Reference
from narrowgemm._expert_checker import LayerReference
from narrowgemm.integrations import _routing
from narrowgemm.integrations._sglang import _decision, _experts, _linear, _plugin
from packed_checkpoints import store_mxfp4
from sglang_support import ATTENTION, EXPERTS, HIDDEN, MLP, STEP, server, tokens
from tiny_models import E4M3, FORMATS

STATIC = ("fp8 static", "compressed static", "modelopt fp8")
NVFP4 = ("nvfp4", "compressed w4a4", "modelopt w4a4", "modelopt w4a16")
DYNAMIC = ("fp8-block", "fp8-channel", "fp8 by tensor", "fp8 ue8m0", "w8a8_fp8", "compressed block")
INT4 = ("compressed int4", "compressed int4 with zeros", "gptq", "gptq by row", "awq")
PACKED = (*INT4, "compressed mxfp4", "mxfp8", "fp8 in blocks of 32")
FORCED = ("compressed int4 with zeros", "compressed mxfp4", "compressed mxfp8", "deepseek mxfp4")
MARLIN = {"moe_runner_backend": "marlin"}  # SGLang's own choice for NVFP4 on Hopper.
FLASHINFER = {"moe_runner_backend": "flashinfer_mxfp4"}  # And for DeepSeek V4.

device, read = support.device, support.read


@pytest.fixture
def report(caplog):
    """Give the lines that a server would print for a model of these layers."""
    logger = logging.getLogger("narrowgemm")

    def lines(*layers):
        caplog.clear()
        with (
            mock.patch.multiple(logger, handlers=[caplog.handler], propagate=False),
            caplog.at_level(logging.DEBUG, logger.name),  # For ranks other than the first.
        ):
            _decision.conclude("SGLang", torch.nn.ModuleList(layers))
        return [message.removeprefix("SGLang: ") for message in caplog.messages]

    return lines


def qkv_values(source, rank=0, ranks=1):
    return torch.cat([source.values[f"{ATTENTION}.{x}_proj"].chunk(ranks)[rank] for x in "qkv"])


def assert_linear(out, x, values, bias=None):
    reference = Reference(x.flatten(0, -2), values.to(x.device), bias=bias)
    verdict = reference.check(out.flatten(0, -2), FP8_TENSOR_CORES)
    assert verdict.passed, verdict
    assert out.shape[:-1] == x.shape[:-1]


def assert_experts(out, x, topk, source, factor=1.0, tp=(0, 1), local=range(EXPERTS), **options):
    is_gated = options.get("activation") != ng.Activation("relu2")

    def weights_of(expert):
        gate, up, down = (
            source.values[f"{MLP}.{expert}.{name}_proj"]
            .to(x.device, torch.float64)
            .chunk(tp[1], dim)[tp[0]]
            for name, dim in (("gate", 0), ("up", 0), ("down", 1))
        )
        return torch.cat([gate, up]) if is_gated else gate, down

    ids = topk.topk_ids.where((topk.topk_ids >= local.start) & (topk.topk_ids < local.stop), -1)
    leaves = (tensor for name, tensor in source.tensors.items() if name.endswith("proj.weight"))
    is_fp8 = any(tensor.dtype in (E4M3, torch.bfloat16) for tensor in leaves)
    weights, inner = topk.topk_weights * factor, E4M3 if is_fp8 else x.dtype
    assert LayerReference(x, ids, weights, EXPERTS, weights_of, inner, **options).fault(out) is None


def experts_server(spelling, device, **arguments):
    resolved = {"deepseek mxfp4": FLASHINFER}.get(spelling, MARLIN if spelling in NVFP4 else None)
    return server(device, resolved=resolved, is_forced=spelling in FORCED, **arguments)


@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (1, 2)])
@pytest.mark.parametrize("spelling", [*DYNAMIC, *STATIC, *NVFP4, *PACKED, "compressed mxfp8"])
def test_linear_layers(read, report, device, spelling, rank, ranks):
    source = read(spelling)
    limit = 448 * STEP / (2 if spelling in STATIC else 1)
    with server(device, rank, is_forced=spelling in FORCED, tp_size=ranks):
        qkv, output = support.qkv_layer(source, device), support.output_layer(source, device)
        (line,) = report(qkv, output)
        assert line.startswith("took ") and "no layer" not in line
        for count in (0, 1, 7, 200):
            x = tokens(count, HIDDEN, device)
            assert_linear(
                qkv(x)[0], x.clamp(-limit, limit), qkv_values(source, rank, ranks), qkv.bias
            )
        x = tokens(6, HIDDEN // ranks, device).view(2, 3, -1)
        values = source.values[f"{ATTENTION}.o_proj"].chunk(ranks, 1)[rank]
        assert_linear(output(x)[0], x.clamp(-limit, limit), values)


@pytest.mark.parametrize("spelling", FORMATS)
def test_float16(read, device, spelling):
    source, x, topk = read(spelling), tokens(9, HIDDEN, device).half(), support.routing(9, device)
    with experts_server(spelling, device):
        qkv = support.qkv_layer(source, device, torch.float16)
        product = qkv(x)[0]
        routed = support.expert_layer(source, device, torch.float16)(x.clone(), topk)
    assert product.dtype == routed.dtype == torch.float16
    assert_linear(product, x, qkv_values(source), qkv.bias)
    assert_experts(routed, x, topk, source)


def test_weights_that_sglang_quantises_as_it_loads(read, report, device):
    source, x = read("fp8 on loading"), tokens(9, HIDDEN, device)
    with server(device):
        qkv, experts = support.qkv_layer(source, device), support.expert_layer(source, device)
        assert len(report(qkv, experts)) == 1
        values = qkv.weight.double().T * qkv.weight_scale.double().reshape(-1, 1)
        assert_linear(qkv(x)[0], x, values, qkv.bias)

        decoded = {}
        for e in range(EXPERTS):
            gate, up = (experts.w13_weight[e].double() * experts.w13_weight_scale[e]).chunk(2)
            down = experts.w2_weight[e].double() * experts.w2_weight_scale[e]
            named = {"gate": gate, "up": up, "down": down}
            decoded |= {f"{MLP}.{e}.{name}_proj": each for name, each in named.items()}
        topk = support.routing(9, device)
        assert_experts(experts(x.clone(), topk), x, topk, source._replace(values=decoded))


def test_a_ue8m0_checkpoint_gets_scales_that_are_powers_of_two(read, device):
    source, x = read("fp8 ue8m0"), tokens(9, HIDDEN, device)
    x[:, ::32] *= 9 / 8  # Only a scale that is a power of two still keeps the other values.
    rounded = (x / (2 * STEP)).to(E4M3).double() * (2 * STEP)
    with server(device):
        qkv = support.qkv_layer(source, device)
        assert_linear(qkv(x)[0], rounded, qkv_values(source), qkv.bias)


@pytest.mark.parametrize(
    "spelling", ["fp8-block", "fp8 in blocks of 32", "fp8-channel", "fp8 static", "modelopt fp8"]
)
def test_tokens_that_a_fused_kernel_has_quantised(read, device, spelling):
    source, codes = read(spelling), (tokens(12, HIDDEN, device) / STEP).to(E4M3)
    with server(device):
        qkv = support.qkv_layer(source, device)
        scale = {
            "fp8-block": torch.rand(2, 12, device=device).T / 64,
            "fp8 in blocks of 32": torch.rand(8, 12, device=device).T / 64,
            "fp8-channel": torch.rand(12, 1, device=device) / 64,
        }.get(spelling, getattr(qkv, "input_scale", None))
        forms = {"fp8-block": (codes, scale), "modelopt fp8": codes}
        out = qkv(forms.get(spelling, (codes, scale, torch.bfloat16)))[0]
    each = scale.repeat_interleave(HIDDEN // scale.shape[1], 1) if "block" in spelling else scale
    assert out.dtype == torch.bfloat16
    assert_linear(out, codes.double() * each, qkv_values(source), qkv.bias)


@pytest.mark.parametrize("spelling", ["compressed block", "fp8-channel", "nvfp4"])
def test_the_callers_output(read, device, spelling):
    source, x = read(spelling), tokens(5, HIDDEN, device)
    out = torch.full_like(x, torch.nan)
    with server(device):
        support.output_layer(source, device)(x, output_tensor=out)
    assert_linear(out, x, source.values[f"{ATTENTION}.o_proj"])


@pytest.mark.parametrize("split", ["whole", "tp", "ep"])
@pytest.mark.parametrize("spelling", [*DYNAMIC, *NVFP4, *PACKED, "deepseek mxfp4"])
def test_expert_layers(read, report, device, spelling, split):
    source, is_scaled_by_router = read(spelling), "mxfp4" in spelling
    arguments, shard = {
        "whole": ({}, {}),
        "tp": ({"rank": 1, "tp_size": 2}, {"tp": (1, 2)}),
        "ep": ({"rank": 1, "tp_size": 2, "ep_size": 2}, {"local": range(2, 4)}),
    }[split]
    with experts_server(spelling, device, **arguments):
        layer = support.expert_layer(
            source, device, routed_scaling_factor=2.5, serves_fused_mxfp4=False
        )
        (line,) = report(layer)
        assert line.startswith("took 1 ")
        assert layer.should_fuse_routed_scaling_factor_in_topk == is_scaled_by_router
        factor = 1 if is_scaled_by_router else 2.5
        for count in (0, 1, 7, 200):
            x, topk = tokens(count, HIDDEN, device), support.routing(count, device)
            topk.topk_ids[5:6] = -1  # Padding.
            assert_experts(layer(x.clone(), topk), x, topk, source, factor, **shard)


@pytest.mark.parametrize(
    ("ranks", "format"), [(2, "fp8-block"), (6, "fp8-block"), (4, "fp8-block32")]
)
def test_shards_that_cut_through_blocks(report, device, ranks, format):
    source = support.experts_of_width("fp8 by block", 384)
    x, topk = tokens(9, HIDDEN, device), support.routing(9, device)
    for rank in range(ranks):
        with server(device, rank, is_forced=True, tp_size=ranks):
            layer = support.expert_layer(source, device)
            assert report(layer) == [f"took 1 {format} expert layer"]
            assert_experts(layer(x.clone(), topk), x, topk, source, tp=(rank, ranks))
            assert weight_updater._unsupported_derived_weight_cache_error(layer)
            # Tokens that come quantised still reach SGLang's kernel, with the scales of its blocks.
            info = layer.quant_method.get_triton_quant_info(layer)
            assert info.w13_scale.shape[1] * info.block_shape[0] == 2 * 384 // ranks


@pytest.mark.parametrize("resolved", [None, MARLIN], ids=["triton", "marlin"])
@pytest.mark.parametrize("ranks", [1, 4])
def test_kimi_k3s_experts(report, device, resolved, ranks):
    """As its model builds them. SGLang pads the shards of 96."""
    source = support.experts_of_width("kimi mxfp4", 384)
    x, topk = tokens(9, HIDDEN, device), support.routing(9, device)
    options = {"gemm1_alpha": 0.5, "gemm1_clamp_limit": 2.0, "gate_up_interleaved": False}
    with server(device, ranks - 1, resolved, is_forced=True, tp_size=ranks):
        layer = support.expert_layer(
            source, device, activation="situ", routed_scaling_factor=2.5, **options
        )
        assert report(layer) == ["took 1 mxfp4 expert layer"]
        assert layer.should_fuse_routed_scaling_factor_in_topk == bool(resolved)
        out, situ = layer(x.clone(), topk), ng.Activation("situ", beta=0.5, linear_beta=2.0)
    assert_experts(
        out, x, topk, source, 1 if resolved else 2.5, (ranks - 1, ranks), activation=situ
    )


@pytest.mark.parametrize("is_bypassed", [False, True])
def test_deepseek_v4s_experts(read, device, is_bypassed):
    """With its clamp, and with a router that leaves its work to FlashInfer's runner."""
    source, x, topk = read("deepseek mxfp4"), tokens(9, HIDDEN, device), support.routing(9, device)
    given = BypassedTopKOutput(x, topk.router_logits, None) if is_bypassed else topk
    with (
        server(device, resolved=FLASHINFER, is_forced=True),
        mock.patch.object(BypassedTopKOutput, "to_standard", lambda _: topk),
    ):
        out = support.expert_layer(source, device, swiglu_limit=0.25)(x, given)
    assert_experts(out, x, topk, source, activation=ng.Activation("swiglu", 0.25))


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "gelu"}, ng.Activation("geglu")),
        ({"activation": "gelu_tanh"}, ng.Activation("geglu-tanh")),
        ({"activation": "relu2", "is_gated": False}, ng.Activation("relu2")),
        ({"swiglu_limit": 0.25}, ng.Activation("swiglu", 0.25)),
        ({"gemm1_alpha": 3.0, "gemm1_clamp_limit": 0.5}, ng.Activation("gpt-oss", 0.5, True, 3.0)),
        (
            {"gemm1_alpha": 3.0, "gemm1_clamp_limit": 0.5, "gate_up_interleaved": False},
            ng.Activation("gpt-oss", 0.5, alpha=3.0),
        ),
        (
            {"activation": "situ", "gemm1_alpha": 0.25, "gemm1_clamp_limit": 0.5},
            ng.Activation("situ", beta=0.25, linear_beta=0.5),
        ),
    ],
)
def test_the_activations_of_experts(read, report, device, options, activation):
    source, x, topk = read("fp8-block"), tokens(9, HIDDEN, device), support.routing(9, device)
    with server(device, 1, tp_size=2):
        layer = support.expert_layer(source, device, **options)
        assert report(layer) == ["took 1 fp8-block expert layer"]
        assert_experts(layer(x.clone(), topk), x, topk, source, tp=(1, 2), activation=activation)


def test_experts_with_biases(read, device):
    source, x, topk = read("fp8-block"), tokens(9, HIDDEN, device), support.routing(9, device)
    with server(device):
        layer = support.expert_layer(source, device, with_bias=True)
        biases = {"gate_up_bias": layer.w13_weight_bias, "down_bias": layer.w2_weight_bias}
        for bias in biases.values():
            bias.normal_()
        assert_experts(layer(x.clone(), topk), x, topk, source, **biases)


def test_experts_that_weigh_their_input(read, device):
    source, x, topk = read("fp8-block"), tokens(9, HIDDEN, device), support.routing(9, device)
    weights = 2.0 ** -torch.randint(1, 4, topk.topk_ids.shape, device=device)
    with server(device):
        layer = support.expert_layer(source, device, apply_router_weight_on_input=True)
        out = layer(x.clone(), topk._replace(topk_weights=weights))
    ones = topk._replace(topk_weights=torch.ones_like(weights))
    assert_experts(out, x[:, None] * weights[..., None], ones, source)


@pytest.mark.parametrize("spelling", STATIC)
def test_experts_with_static_scales(read, report, device, spelling):
    source, x, topk = read(spelling), tokens(9, HIDDEN, device), support.routing(9, device)
    with server(device):
        layer = support.expert_layer(source, device)
        assert report(layer)[0].startswith("took 1 ")
        out = layer(x.clone(), topk)
    assert_experts(out, x.clamp(-224 * STEP, 224 * STEP), topk, source)


@pytest.mark.parametrize("ranks", [1, 2])
def test_gpt_oss_experts_with_padding_and_biases(report, device, ranks):
    hidden, inner, count = 320, 96, EXPERTS // ranks
    options = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}
    x, topk = tokens(9, hidden, device), support.routing(9, device)
    with server(device, ranks - 1, MARLIN, tp_size=ranks, ep_size=ranks), support.building(device):
        config, values, biases = Mxfp4Config.from_config({"quant_method": "mxfp4"}), [], []
        layer = support.FusedMoE(
            EXPERTS, hidden, inner, 0, 2, quant_config=config, prefix=MLP, **options
        )
        for stack, shape in (("w13", (2 * inner, hidden)), ("w2", (hidden, inner))):
            stored, each = store_mxfp4(torch.randn(count * shape[0], shape[1], device="cpu") / 16)
            stored["weight_bias"] = torch.randn(count * shape[0])
            for suffix, tensor in stored.items():
                parameter, name = getattr(layer, f"{stack}_{suffix}"), f"{stack}_{suffix}"
                parameter.weight_loader(
                    parameter, tensor.unflatten(0, (count, -1)), name, None, None
                )
            values.append(each.view(count, *shape).to(device, torch.float64))
            biases.append(stored["weight_bias"].view(count, -1))
        assert report(support.processed(layer, device)) == ["took 1 mxfp4 expert layer"]
        out = layer(x, topk)
    reference = LayerReference(
        x,
        topk.topk_ids - (EXPERTS - count),
        topk.topk_weights,
        count,
        lambda expert: (values[0][expert], values[1][expert]),
        x.dtype,
        activation=ng.Activation("gpt-oss", interleaved=True),
        gate_up_bias=biases[0],
        down_bias=biases[1],
    )
    assert reference.fault(out) is None


def test_on_the_cpu_the_model_applies_the_routed_scaling_factor(read, device):
    source, x, topk = read("fp8-block"), tokens(9, HIDDEN, device), support.routing(9, device)
    with server(device):
        layer = support.expert_layer(source, device, routed_scaling_factor=2.5)
        _experts.leave_scaling_to_the_model(layer)
        assert_experts(layer(x.clone(), topk), x, topk, source)


def test_a_fused_shared_expert_is_on_every_rank(read, device):
    source, x, topk = read("fp8-block"), tokens(9, HIDDEN, device), support.routing(9, device)
    topk.topk_ids[:, 0], topk.topk_ids[:, 1] = torch.arange(9) % 3, 3
    with server(device, 2, tp_size=3, ep_size=3):
        layer = support.expert_layer(
            source, device, num_fused_shared_experts=1, routed_scaling_factor=2.5
        )
        assert_experts(layer(x.clone(), topk), x, topk, source, 2.5, local=range(2, 4))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("spelling", ["fp8-block", "nvfp4"])
def test_tokens_are_overwritten_only_where_sglang_would(read, device, spelling, inplace):
    source, x, topk = read(spelling), tokens(9, HIDDEN, device), support.routing(9, device)
    given = x.clone()
    with experts_server(spelling, device):
        out = support.expert_layer(source, device, inplace=inplace)(given, topk)
    assert_experts(out, x, topk, source)
    assert given.equal(out if inplace and spelling == "fp8-block" else x)


def test_packed_routing(read, device):
    source, x, topk = read("nvfp4"), tokens(9, HIDDEN, device), support.routing(9, device)
    weights = topk.topk_weights.bfloat16()
    packed = PackedTopKOutput(topk.topk_ids << 16 | weights.view(torch.int16), topk.router_logits)
    with experts_server("nvfp4", device):
        out = support.expert_layer(source, device)(x, packed)
    assert_experts(out, x, topk._replace(topk_weights=weights.float()), source)


def test_quantised_tokens_go_to_sglangs_expert_kernel(read, device):
    x, topk = tokens(9, HIDDEN, device), support.routing(9, device)
    with server(device):
        layer = support.expert_layer(read("fp8-block"), device)
        layer.runner.fused_func = lambda dispatched, *_: dispatched
        given = (x.to(E4M3), torch.ones(9, 2, device=device))
        dispatched = layer._dispatch_with_pre_quant(x, topk, given)
        assert layer.run_moe_core(dispatched) is dispatched


@pytest.mark.parametrize("spelling", [*FORMATS, "fp8 by tensor"])
@pytest.mark.parametrize("compiled", [False, True])
def test_graphs_and_the_compiler(read, device, spelling, compiled):
    source, x, topk = read(spelling), tokens(9, HIDDEN, device), support.routing(9, device)
    with experts_server(spelling, device, rank=1, tp_size=2, ep_size=2):
        qkv, experts = support.qkv_layer(source, device), support.expert_layer(source, device)

        def step(x, topk):
            return qkv(x)[0], experts(x.clone(), topk)

        if compiled:
            torch.compiler.reset()
            step(x, topk)  # A server too runs once before it compiles.
            step = torch.compile(step, fullgraph=True, backend="aot_eager")
        results = [step(x, topk)]
        replay = capture(lambda: results.append(step(x, topk)), device)
        x.copy_(tokens(9, HIDDEN, device))
        topk.topk_ids.copy_(support.routing(9, device).topk_ids)
        replay()
    assert_linear(results[-1][0], x, qkv_values(source, 1, 2), qkv.bias)
    assert_experts(results[-1][1], x, topk, source, local=range(2, 4))


@pytest.mark.parametrize("spelling", ["fp8-block", "fp8-channel"])
def test_sglangs_own_expert_kernel_means_the_same(read, device, spelling):
    if not is_cuda():
        pytest.skip("SGLang's kernel needs a GPU")
    source, x, topk = read(spelling), tokens(40, HIDDEN, device), support.routing(40, device)
    for runner in ("triton", "auto"):
        with server(device, 1, tp_size=2, ep_size=2, moe_runner_backend=runner):
            layer = support.expert_layer(source, device, routed_scaling_factor=2.5)
            assert (_decision.call_of(layer) is None) == (runner == "triton")
            assert_experts(layer(x.clone(), topk), x, topk, source, 2.5, local=range(2, 4))


def test_block_weights_stay_as_stored_and_can_be_updated(read, device):
    first, second = read("fp8 ue8m0"), read("fp8-block")
    x, topk = tokens(9, HIDDEN, device), support.routing(9, device)
    with server(device):
        qkv, experts = support.qkv_layer(first, device), support.expert_layer(first, device)
        model = torch.nn.ModuleList([qkv, experts])
        places = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
        assert weight_updater._unsupported_derived_weight_cache_error(model) is None
        results = [(qkv(x)[0], experts(x.clone(), topk))]
        replay = capture(lambda: results.append((qkv(x)[0], experts(x.clone(), topk))), device)
        support.load_qkv(qkv, second)
        support.load_experts(experts, second)
        support.processed(model, device)
        replay()
    assert places == {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    stored = second.tensors[f"{ATTENTION}.q_proj.weight"]
    assert qkv.weight[:HIDDEN].cpu().view(torch.uint8).equal(stored.view(torch.uint8))
    assert_linear(results[-1][0], x, qkv_values(second), qkv.bias)
    assert_experts(results[-1][1], x, topk, second)


@pytest.mark.parametrize(
    ("spelling", "build"),
    [
        ("nvfp4", support.qkv_layer),
        ("nvfp4", support.expert_layer),
        ("fp8 by tensor", support.expert_layer),
    ],
)
def test_rearranged_scales_are_never_overwritten(read, device, spelling, build):
    with experts_server(spelling, device):
        layer = build(read(spelling), device)
        before = {name: tensor.data_ptr() for name, tensor in layer.state_dict().items()}
        support.processed(layer, device)
    assert before == {name: tensor.data_ptr() for name, tensor in layer.state_dict().items()}
    assert "restart the server" in weight_updater._unsupported_derived_weight_cache_error(layer)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "gelu", "is_gated": False}, "the activation is gelu without a gate"),
        ({"gemm1_clamp_limit": 7.0}, "the activation is silu with a limit or a factor of its own"),
        ({"no_combine": True, "inplace": False}, "the model sets no_combine"),
    ],
)
def test_experts_of_another_kind_stay_with_sglang(read, report, device, options, reason):
    x, topk = tokens(3, HIDDEN, device), support.routing(3, device)
    with server(device):
        layer = support.expert_layer(read("fp8-block"), device, **options)
        assert report(layer) == ["took no layer", f"left 1 fp8-block expert layer: {reason}"]
        layer.runner.fused_func = lambda *_: "SGLang's"
        assert layer.run_moe_core(layer.dispatcher.dispatch(x, topk)) == "SGLang's"


def test_an_option_of_a_later_release_keeps_the_experts_with_sglang(read, report, device):
    later = dataclasses.make_dataclass("Later", [("novelty", int, 0)], bases=(MoeRunnerConfig,))
    where = "sglang.srt.layers.moe.fused_moe_triton.layer.MoeRunnerConfig"
    for novelty, ending in ((0, "took 1 fp8-block expert layer"), (1, "the model sets novelty")):
        with server(device), mock.patch(where, functools.partial(later, novelty=novelty)):
            assert report(support.expert_layer(read("fp8-block"), device))[-1].endswith(ending)


@pytest.mark.parametrize(
    ("spelling", "arguments", "linear", "experts"),
    [
        ("fp8-block", {"fp8_gemm_runner_backend": "triton"}, "--fp8-gemm-backend is triton", None),
        ("fp8-block", {"moe_runner_backend": "triton"}, None, "--moe-runner-backend is triton"),
        ("fp8-block", {"resolved": {"fp8_gemm_runner_backend": "triton"}}, None, None),
        ("fp8-block", {"resolved": {"moe_runner_backend": "triton"}}, None, None),
        ("fp8-block", {"load_format": "sharded_state"}, None, None),
        ("fp8 in blocks of 64", {}, "the scale blocks are 64 x 64", "the scale blocks are 64 x 64"),
    ],
)
def test_settings(read, report, device, spelling, arguments, linear, experts):
    with server(device, **arguments):
        for build, reason in ((support.qkv_layer, linear), (support.expert_layer, experts)):
            lines = report(build(read(spelling), device))
            assert [line.partition(": ")[2] for line in lines[1:]] == ([reason] if reason else [])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"actorder": "group"}, "they have 8 bits, or permute K"),
        ({"num_bits": 8, "packed_factor": 4}, "they have 8 bits, or permute K"),
        ({"sym": False}, "SGLang has its own order of zero points"),
    ],
)
def test_other_int4_experts_stay_with_sglang(read, device, change, reason):
    with server(device):
        layer, process = support.expert_layer(read("compressed int4"), device), mock.Mock()
        vars(layer.scheme).update(change)
        assert _experts.judge(layer.scheme, layer, process).refusal == reason
    process.assert_called_once()


@pytest.mark.parametrize(
    ("spelling", "arguments", "options", "reason"),
    [
        ("gptq", {"tp_size": 2}, {}, "a shard ends inside a group"),
        (
            "gptq",
            {},
            {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0},
            "their method has its own order of gate and up",
        ),
        (
            "compressed mxfp4",
            {"resolved": {"device": "cpu"}},
            {"routed_scaling_factor": 2.5, "serves_fused_mxfp4": False},
            "on the CPU, models apply their scaling factor a second time",
        ),
        (
            "deepseek mxfp4",
            {"resolved": FLASHINFER, "flashinfer_mxfp4_moe_precision": "fp8"},
            {},
            "--flashinfer-mxfp4-moe-precision is fp8",
        ),
        (
            "deepseek mxfp4",
            {"resolved": FLASHINFER, "tp_size": 3, "ep_size": 3},
            {"num_fused_shared_experts": 1},
            "their ids are global, and every rank has the shared experts",
        ),
    ],
)
def test_packed_experts_that_we_would_get_wrong(device, spelling, arguments, options, reason):
    source, process = support.experts_of_width(spelling, 384), mock.Mock()
    with server(device, **arguments), mock.patch.object(support, "processed", lambda x, _: x):
        layer = support.expert_layer(source, device, **options)
        assert _experts.judge(layer.scheme or layer.quant_method, layer, process).refusal == reason
    process.assert_called_once()


@pytest.mark.parametrize(
    ("spelling", "arguments", "options"),
    [
        ("fp8 by block", {"tp_size": 2}, {}),
        ("kimi mxfp4", {}, {}),
        ("kimi mxfp4", {"resolved": MARLIN}, {"routed_scaling_factor": 2.5}),
        ("deepseek mxfp4", {"resolved": FLASHINFER}, {}),
    ],
)
def test_experts_that_need_force(device, spelling, arguments, options):
    source = support.experts_of_width(spelling, 384)
    with server(device, **arguments), mock.patch.object(support, "processed", lambda x, _: x):
        os.environ["NARROWGEMM_ENGINES"] = "1"
        layer = support.expert_layer(source, device, **options)
        names = set(layer.state_dict())
        refusal = _experts.judge(layer.quant_method, layer, mock.Mock()).refusal
    assert refusal.endswith("have not been timed on a GPU, and --force is not given")
    assert set(layer.state_dict()) == names


def test_deepseek_v4s_linear_layers_need_force(read, report, device):
    source = read("fp8 ue8m0")
    source = source._replace(config=source.config | {"expert_dtype": "fp4"})
    with server(device, is_forced=True):
        assert report(support.qkv_layer(source, device)) == ["took 1 fp8-block linear layer"]
        os.environ["NARROWGEMM_ENGINES"] = "1"
        assert "have not been timed" in report(support.qkv_layer(source, device))[1]


@pytest.mark.parametrize("change", [{"desc_act": True}, {"bits": 8}])
def test_other_gptq_stays_with_sglang(read, device, change):
    source, process = read("gptq"), mock.Mock()
    source = source._replace(config=source.config | change, tensors={})
    with server(device), mock.patch.object(support, "processed", lambda layer, _: layer):
        for build, module in ((support.qkv_layer, _linear), (support.expert_layer, _experts)):
            layer = build(source, device)
            decision = module.judge(layer.scheme, layer, process)
            assert decision.refusal == "they have 8 bits, or permute K"
    assert process.call_count == 2


def test_zero_points_that_nobody_reads(read, device):
    with (
        server(device, is_forced=True, moe_runner_backend="marlin"),
        pytest.raises(NotImplementedError, match="leaves them: --moe-runner-backend is marlin"),
    ):
        support.expert_layer(read("compressed int4 with zeros"), device)


def test_only_force_lets_sglang_load_what_it_cannot_run(read, device):
    with server(device, is_forced=True):
        config = support.quant_config(read("mxfp8"))
        assert config.get_min_capability() == 80
        os.environ["NARROWGEMM_ENGINES"] = "1"
        assert config.get_min_capability() == 100
        with pytest.raises(NotImplementedError, match="mxfp8"):
            support.qkv_layer(read("compressed mxfp8"), device)
        with pytest.raises(RuntimeError, match="size of tensor"):
            support.expert_layer(read("compressed int4 with zeros"), device)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"fp4_gemm_runner_backend": "marlin"}, "--fp4-gemm-backend is marlin"),
        ({"load_format": "sharded_state"}, "--load-format is sharded_state"),
    ],
)
def test_nvfp4_that_we_leave_goes_to_marlin(read, report, device, arguments, reason):
    with (
        server(device, **arguments),
        mock.patch.object(modelopt_quant, "prepare_nvfp4_layer_for_marlin") as repack,
    ):
        layer = support.qkv_layer(read("modelopt w4a16"), device)
        assert report(layer)[1] == f"left 1 nvfp4 linear layer: {reason}"
    repack.assert_called_once_with(layer)


@pytest.mark.parametrize(("runner", "is_ours"), [("auto", True), ("deep_gemm", False)])
def test_gemms_of_the_layers_that_we_leave(report, device, runner, is_ours):
    place = torch.device(device)
    with server(device, moe_runner_backend=runner):
        report()
        assert not _routing.takes("fp8_gemm_nt", place, True)
        assert not _routing.takes("fp8_scaled_mm", place, True)
        assert _routing.takes("m_grouped_fp8_gemm_nt_contiguous", place, True) == is_ours


def test_a_device_without_tuned_kernels_keeps_its_layers(read, report, device):
    with (
        server(device),
        mock.patch.dict(os.environ, NARROWGEMM_ENGINES="1"),
        mock.patch.object(_routing, "is_tuned", lambda capability: False),
    ):
        lines = report(support.qkv_layer(read("fp8-block"), device))
    assert lines[0] == "took no layer"
    assert lines[1].endswith("no tuned kernels, and --force is not given")


def test_deterministic_inference(read, device):
    x, topk = tokens(300, HIDDEN, device) * 0.7, support.routing(300, device)
    with server(device), mock.patch.dict(os.environ, SGLANG_ENABLE_DETERMINISTIC_INFERENCE="1"):
        source = read("fp8-block")
        qkv, experts = support.qkv_layer(source, device), support.expert_layer(source, device)
        assert ng.settings().batch_invariant
        few = type(topk)(*(each[:3] for each in topk))
        assert qkv(x[:3])[0].equal(qkv(x)[0][:3])
        assert experts(x[:3].clone(), few).equal(experts(x.clone(), topk)[:3])


def test_a_routers_rows_round_alike_in_any_batch(device):
    x, w = torch.randn(64, 7168, device=device).bfloat16(), torch.randn(144, 7168).bfloat16()
    w = w.to(device)
    with server(device):
        gates = [tiny_gemm.tiny_gemm_bf16(x[:m], w, out_dtype=torch.float32) for m in (1, 9, 64)]
    assert_linear(gates[-1], x, w)
    assert all(each.equal(gates[-1][: len(each)]) for each in gates)


def test_sglangs_pdl_switch_is_not_ours(device):
    deep_gemm = mock.Mock(
        set_pdl=mock.Mock(side_effect=lambda on: ng.configure(dependent_launch=on))
    )
    with (
        server(device),
        mock.patch.object(deep_gemm_wrapper.entrypoint, "deep_gemm", deep_gemm, create=True),
        mock.patch.object(deep_gemm_wrapper.entrypoint, "compile_utils"),
    ):
        deep_gemm_wrapper.update_deep_gemm_config(0)
    deep_gemm.set_pdl.assert_called_once_with(True)
    assert ng.settings().dependent_launch == "auto"


@pytest.mark.parametrize(
    ("target", "later", "ending"),
    [
        ("moe.moe_runner.runner.MoeRunner.run", lambda self, tokens: None, "quant_info"),
        (
            "quantization.fp8.Fp8LinearMethod.apply",
            lambda self, layer, x, bias, addend: None,
            "now takes addend",
        ),
    ],
)
def test_a_moved_hook_changes_nothing(monkeypatch, caplog, target, later, ending):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(logging.getLogger("narrowgemm"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("narrowgemm"), "propagate", False)
    monkeypatch.setattr(_plugin, "_hook", pytest.fail)
    monkeypatch.setattr(_plugin, "_hook_layers", _plugin._hook_layers.__wrapped__)
    monkeypatch.setattr(f"sglang.srt.layers.{target}", later)
    _plugin.install.__wrapped__()
    (line,) = caplog.messages
    assert "keeps all its layers" in line
    assert line.endswith(ending)


def test_a_layer_that_has_changed_stays_with_sglang(read, report, device):
    with server(device), mock.patch.object(support, "processed", lambda layer, _: layer):
        layer = support.expert_layer(read("fp8-block"), device)
        del layer.with_bias
        with mock.patch.object(layer.dispatcher, "set_quant_config") as sglangs_last_step:
            layer.quant_method.process_weights_after_loading(layer)
        assert "this release has changed them" in report(layer)[1]
    sglangs_last_step.assert_called_once()
