"""Tests of vLLM's real layers on our back end. Importing vLLM changes torch, so they run apart."""

import contextlib
import inspect
import os
import sys
from unittest import mock

import pytest
import torch
import vllm_checks
import vllm_ranks as ranks
from driving import DEVICE
from stored_layers import CHECKPOINTS, matrix, tokens
from vllm import envs
from vllm.config import LoRAConfig
from vllm.forward_context import set_forward_context
from vllm.lora.layers import RowParallelLinearWithLoRA
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import (
    GroupedTopKRouter,
    grouped_topk,
)
from vllm.model_executor.layers.fusion.quant_activation import expose_input_quant_key
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    get_and_maybe_dequant_weights,
)
from vllm.model_executor.model_loader import reload
from vllm.model_executor.warmup import deep_gemm_warmup
from vllm.platforms.interface import DeviceCapability
from vllm_checks import assert_experts, assert_linear, left, routed
from vllm_ranks import EXPERTS, HIDDEN, IS_RECENT, TOP_K, build, finish_loading, forward, on_rank

import narrowgemm as ng
from graphs import capture
from narrowgemm.integrations import _report, _routing
from narrowgemm.integrations.vllm import _absent_kernels, _takeover

said = vllm_checks.said
WITH_EXPERTS = (
    "fp8-block",
    "fp8-block32",
    "fp8-tensor",
    "compressed-block",
    "compressed-channel",
    "compressed-nvfp4",
    "modelopt-nvfp4",
    "compressed-mxfp4",
    "compressed-mxfp8",
    "modelopt-mxfp8",
    "minimax-mxfp8",
    "kimi-k3",
    "gptq",
    "awq",
    *(("compressed-int4", "compressed-int4-zeros") if IS_RECENT else ()),
)
LINEAR = [name for name in CHECKPOINTS if name not in ("gpt-oss", "kimi-k3")]
ONE_OF_EACH = ("fp8-block", "fp8-static", "compressed-nvfp4", "modelopt-nvfp4")


def eagerly_and_replayed(work, x):
    """Yield the result for `x`, and then that of a graph after `x` has changed."""
    yield work()
    results = []
    replay = capture(lambda: results.append(work()), DEVICE)
    x.neg_()
    replay()
    yield results[-1]


def loaded_row(config, checkpoint, **arguments):
    model = build(config, lambda quant_config: ranks.row(quant_config, **arguments))
    values = ranks.load_linear(model.layer, checkpoint, HIDDEN, HIDDEN)
    finish_loading(config, model)
    return model, values


@pytest.mark.parametrize(("rank", "count"), [(0, 1), (1, 2)])
@pytest.mark.parametrize("checkpoint", LINEAR)
def test_fused_columns(said, checkpoint, rank, count):
    with on_rank(checkpoint, rank, count) as config:
        model = build(config, ranks.qkv)
        layer, sizes = model.layer, {"q": 512, "k": 256, "v": 256}
        parts = [ranks.load_linear(layer, checkpoint, n, HIDDEN, part) for part, n in sizes.items()]
        layer.bias.data.normal_()
        name = next(each for each in ("qweight", "weight_packed", "weight") if hasattr(layer, each))
        codes = getattr(layer, name)
        address, stored = codes.data_ptr(), codes.data.view(torch.uint8).clone()
        finish_loading(config, model)

        assert said == [f"took 1 {CHECKPOINTS[checkpoint].format} linear layer"]
        if name != "qweight":  # GPTQ's and AWQ's codes are repacked.
            assert getattr(layer, name).data_ptr() == address
            assert getattr(layer, name).data.view(torch.uint8).equal(stored)
        values = torch.cat([part.chunk(count)[rank] for part in parts])
        for x in (tokens(3, HIDDEN).to(DEVICE), tokens(200, HIDDEN).to(DEVICE)):
            for out in eagerly_and_replayed(lambda x=x: forward(config, layer, x), x):
                assert_linear(out, x, values, layer.bias.data)


@pytest.mark.parametrize("checkpoint", LINEAR)
def test_a_shard_of_rows(checkpoint):
    with on_rank(checkpoint, 1, 2) as config:
        model, values = loaded_row(config, checkpoint)
        x = tokens(10, HIDDEN // 2).to(DEVICE)
        out = forward(config, model.layer, x.view(2, 5, -1))
        assert_linear(out.flatten(0, 1), x, values.chunk(2, 1)[1])


@pytest.mark.parametrize("checkpoint", ONE_OF_EACH)
def test_parts_that_the_checkpoint_has_fused(checkpoint):
    with on_rank(checkpoint) as config:
        model = build(config, ranks.merged)
        values = ranks.load_linear(model.layer, checkpoint, 512, HIDDEN)
        finish_loading(config, model)
        x = tokens(3, HIDDEN).to(DEVICE)
        assert_linear(forward(config, model.layer, x), x, values)


@pytest.mark.parametrize("checkpoint", ONE_OF_EACH)
def test_a_ragged_last_part(checkpoint):
    with on_rank(checkpoint) as config:
        model = build(config, lambda quant_config: ranks.merged(quant_config, (128, 64)))
        parts = [
            ranks.load_linear(model.layer, checkpoint, n, HIDDEN, index)
            for index, n in enumerate((128, 64))
        ]
        finish_loading(config, model)
        x = tokens(3, HIDDEN).to(DEVICE)
        assert_linear(forward(config, model.layer, x), x, torch.cat(parts))


@pytest.mark.parametrize("checkpoint", ONE_OF_EACH)
def test_a_compiled_layer_is_one_operator(checkpoint):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    with on_rank(checkpoint) as config, torch.inference_mode():
        model, values = loaded_row(config, checkpoint)
        torch._dynamo.reset()
        compiled = torch.compile(model.layer, backend=backend, fullgraph=True)
        for count in (7, 300):
            x = tokens(count, HIDDEN).to(DEVICE)
            torch._dynamo.mark_dynamic(x, 0)
            assert_linear(compiled(x), x, values)
    (graph,) = graphs
    assert sum("narrowgemm" in str(node.target) for node in graph.graph.nodes) == 1


@pytest.mark.parametrize("placement", ["whole", "tensor", "linear", "round_robin"])
@pytest.mark.parametrize("checkpoint", WITH_EXPERTS)
def test_experts(said, checkpoint, placement):
    rank, count = (0, 1) if placement == "whole" else (1, 2)
    parallel, grouped = {}, {}
    if placement in ("linear", "round_robin"):
        parallel = {"enable_expert_parallel": True, "expert_placement_strategy": placement}
        grouped = {"num_expert_group": 2}
    with on_rank(checkpoint, rank, count, **parallel) as config:
        model = build(config, lambda quant_config: ranks.experts(quant_config, **grouped))
        values = ranks.load_experts(model.layer, checkpoint)
        finish_loading(config, model)

        assert said == [f"took 1 {CHECKPOINTS[checkpoint].format} expert layer"]
        layer = model.layer.routed_experts
        if parallel:
            own = {"linear": [3, 4, 5], "round_robin": [1, 3, 5]}[placement]
            assert layer.expert_map.ge(0).nonzero().flatten().tolist() == own
        for x, logits, weights, ids in (routed(2), routed(70)):
            work = lambda x=x, logits=logits: forward(config, model.layer, x, logits)  # noqa: E731
            for out in eagerly_and_replayed(work, x):
                assert_experts(layer, values, out, x, ids, weights, rank, count)


@pytest.mark.parametrize(
    ("arguments", "activation"),
    [
        ({"activation": "gelu"}, ng.Activation("geglu")),
        ({"activation": "gelu_pytorch_tanh"}, ng.Activation("geglu-tanh")),
        (
            {"activation": "relu2_no_mul", "ckpt_names": ("up", "down", None)},
            ng.Activation("relu2"),
        ),
        ({"swiglu_limit": 0.5}, ng.Activation("swiglu", 0.5)),
        ({"activation": "swigluoai"}, ng.Activation("gpt-oss", interleaved=True)),
        (
            {"activation": "swigluoai_uninterleave"}
            | {"swiglu_limit": 0.5, "swiglu_alpha": 3.0, "swiglu_beta": 1.0},
            ng.Activation("gpt-oss", 0.5, alpha=3.0),
        ),
    ],
)
@pytest.mark.parametrize("checkpoint", ["fp8-tensor", "modelopt-nvfp4"])
def test_the_activations_of_experts(checkpoint, arguments, activation):
    if activation.name == "relu2" and DEVICE == "cpu" and not IS_RECENT:
        pytest.skip("release 0.26 builds experts without a gate only on a GPU")
    with on_rank(checkpoint, 1, 2) as config:
        model = build(config, lambda quant_config: ranks.experts(quant_config, **arguments))
        values = ranks.load_experts(model.layer, checkpoint)
        finish_loading(config, model)
        x, logits, weights, ids = routed(9)
        out, layer = forward(config, model.layer, x, logits), model.layer.routed_experts
        assert_experts(layer, values, out, x, ids, weights, 1, 2, activation=activation)


@pytest.mark.parametrize("checkpoint", ["compressed-nvfp4", "modelopt-nvfp4"])
def test_a_gate_and_an_up_with_their_own_global_scales(checkpoint):
    with on_rank(checkpoint) as config:
        model = build(config, ranks.experts)
        values = ranks.load_experts(model.layer, checkpoint, up_divisor=4)
        finish_loading(config, model)
        x, logits, weights, ids = routed(9)
        out = forward(config, model.layer, x, logits)
        assert_experts(model.layer.routed_experts, values, out, x, ids, weights)


@pytest.mark.parametrize("checkpoint", ["fp8-static", "compressed-static", "modelopt-static"])
def test_experts_with_static_scales(checkpoint):
    with on_rank(checkpoint) as config:
        model = build(config, ranks.experts)
        values, layer = ranks.load_experts(model.layer, checkpoint), model.layer.routed_experts
        layer.w2_input_scale.data.fill_(2.0**-14)[0] = 2.0**-9  # Only the largest holds all.
        finish_loading(config, model)
        x, logits, weights, ids = routed(9)
        out = forward(config, model.layer, 2 * x, logits)
        assert_experts(layer, values, out, (2 * x).clamp(-x.max(), x.max()), ids, weights)


def test_experts_that_weigh_their_input():
    with on_rank("fp8-block") as config:
        model = build(config, lambda each: ranks.experts(each, apply_router_weight_on_input=True))
        values, layer = ranks.load_experts(model.layer, "fp8-block"), model.layer.routed_experts
        finish_loading(config, model)
        x, _, _, ids = routed(9)
        weights = 2.0 ** -torch.randint(1, 4, ids.shape, device=DEVICE)
        out, slots = layer.forward_modular(x, weights, ids), x[:, None] * weights[..., None]
        assert_experts(layer, values, out, slots, ids, torch.ones_like(weights))


def test_gpt_oss_experts_with_padding_and_biases(said):
    hidden, inner, activation = HIDDEN, 96, ng.Activation("gpt-oss", interleaved=True)
    with on_rank("gpt-oss") as config:
        options = {"activation": "swigluoai", "has_bias": True}
        model = build(config, lambda each: ranks.experts(each, inner, **options))
        layer, values, biases = model.layer.routed_experts, [], {}
        for stack, name, shape in (
            ("w13", "gate_up", (2 * inner, hidden)),
            ("w2", "down", (hidden, inner)),
        ):
            parts, each = zip(
                *(matrix(CHECKPOINTS["gpt-oss"], *shape) for _ in range(EXPERTS)), strict=True
            )
            biases[f"{name}_bias"] = torch.randn(EXPERTS, shape[0], device=DEVICE).bfloat16()
            values.append(torch.stack(each).to(DEVICE))
            for suffix, tensor in {
                "weight": torch.stack([part["weight_packed"] for part in parts]),
                "weight_scale": torch.stack([part["weight_scale"] for part in parts]),
                "bias": biases[f"{name}_bias"],
            }.items():
                parameter = getattr(layer, f"{stack}_{suffix}")
                parameter.weight_loader(parameter, tensor, f"{stack}_{suffix}", None, None)
        finish_loading(config, model)
        assert said == ["took 1 mxfp4 expert layer"]
        x, logits, weights, ids = routed(9)
        out, values = forward(config, model.layer, x, logits), list(zip(*values, strict=True))
        assert_experts(layer, values, out, x, ids, weights, activation=activation, **biases)


GROUPED = {"num_expert_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}
SIGMOID = {"scoring_func": "sigmoid", "e_score_correction_bias": torch.linspace(0.3, -0.3, EXPERTS)}


@pytest.mark.parametrize("has_gate", [False, True])
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (FusedTopKRouter, {}),
        (FusedTopKRouter, {"scoring_func": "sigmoid", "renormalize": False}),
        (FusedTopKBiasRouter, SIGMOID | {"routed_scaling_factor": 2.5}),
        (GroupedTopKRouter, GROUPED),
        (GroupedTopKRouter, GROUPED | SIGMOID),
    ],
)
def test_routing(said, kind, arguments, has_gate):
    """vLLM's rule in plain torch is the reference, and one group is no grouping."""
    arguments = {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in arguments.items()}
    with on_rank("fp8-block") as config:
        gate = build(config, lambda _: ReplicatedLinear(HIDDEN, EXPERTS)).layer
        options = {"router": kind(TOP_K, EXPERTS, **arguments), "gate": gate if has_gate else None}
        model = build(config, lambda quant_config: ranks.experts(quant_config, **options))
        values = ranks.load_experts(model.layer, "fp8-block")
        gate.weight.data.normal_(std=0.1)
        gate.bias.data.normal_()
        x = tokens(9, HIDDEN).to(DEVICE)
        logits = torch.nn.functional.linear(x.float(), gate.weight.float(), gate.bias.float())
        with mock.patch.object(gate.quant_method, "process_weights_after_loading"):  # For the CPU.
            finish_loading(config, model)

        assert said[1:] == ["took 1 router"]
        rule = {"renormalize": True, "num_expert_group": 1, "topk_group": 1} | arguments
        with mock.patch.dict(os.environ, VLLM_USE_FUSED_MOE_GROUPED_TOPK="0"):
            weights, ids = inspect.unwrap(grouped_topk)(x, logits, TOP_K, **rule)
        out = forward(config, model.layer, x, x if has_gate else logits)
        assert_experts(model.layer.routed_experts, values, out, x, ids, weights)


def test_a_router_with_another_rule_stays(said):
    router = FusedTopKBiasRouter(TOP_K, EXPERTS, hash_indices_table=torch.zeros(9, TOP_K).int())
    with on_rank("fp8-block") as config:
        finish_loading(config, build(config, lambda each: ranks.experts(each, router=router)))
    assert said == ["took 1 fp8-block expert layer"]


@pytest.mark.skipif(not IS_RECENT, reason="release 0.26 routes padding too")
def test_padding_tokens_get_no_experts():
    router, padding = FusedTopKRouter(TOP_K, EXPERTS), torch.arange(9, device=DEVICE) > 5
    with on_rank("fp8-block") as config:
        finish_loading(config, build(config, lambda each: ranks.experts(each, router=router)))
        with set_forward_context(None, config, is_padding=padding):
            _, ids = router.select_experts(*routed(9)[:2])
    assert (ids < 0).all(1).equal(padding)


@pytest.mark.parametrize("count", [2, 300])  # On a GPU, few tokens take a second stream.
def test_shared_experts(said, count):
    with on_rank("fp8-block") as config:
        model = build(config, lambda each: ranks.experts(each, shared_experts=ranks.row(each)))
        shared, layer = model.layer.shared_experts._layer, model.layer.routed_experts
        values = ranks.load_experts(model.layer, "fp8-block")
        shared_values = ranks.load_linear(shared, "fp8-block", HIDDEN, HIDDEN)
        finish_loading(config, model)

        assert said == ["took 1 fp8-block expert layer, 1 fp8-block linear layer"]
        x, logits, weights, ids = routed(count)
        for out in eagerly_and_replayed(lambda: forward(config, model.layer, x, logits), x):
            own, others = forward(config, shared, x), layer.forward_modular(x, weights, ids)
            assert_linear(own, x, shared_values)
            assert_experts(layer, values, others, x, ids, weights)
            assert out.equal(own + others)


@contextlib.contextmanager
def reloading(config, model, way):
    """Weights that are loaded in here replace the model's, at the addresses that graphs hold."""
    addresses = {name: each.data_ptr() for name, each in model.named_parameters()}
    if way == "direct":
        direct = pytest.importorskip("vllm.model_executor.model_loader.reload.direct")
        direct.begin_direct_reload(model)
        yield
        direct.finish_direct_reload(model, config.model_config, torch.device(DEVICE))
    else:
        with torch.device(DEVICE):
            reload.initialize_layerwise_reload(model)
        yield
        reload.finalize_layerwise_reload(model, config.model_config)
    assert {name: each.data_ptr() for name, each in model.named_parameters()} == addresses


@pytest.mark.parametrize("way", ["layerwise", "direct"])
@pytest.mark.parametrize("checkpoint", [*ONE_OF_EACH, "modelopt-block", "compressed-int4", "awq"])
def test_reloading_a_linear_layer(checkpoint, way):
    def load(divisor):
        arguments = (model.layer, checkpoint, 256, HIDDEN)
        return torch.cat([ranks.load_linear(*arguments, i, divisor=divisor) for i in range(2)])

    with on_rank(checkpoint) as config:
        model = build(config, ranks.merged)
        load(512.0)
        finish_loading(config, model)
        for divisor in (256.0, 1024.0):
            with reloading(config, model, way):
                values = load(divisor)
            x = tokens(3, HIDDEN).to(DEVICE)
            assert_linear(forward(config, model.layer, x), x, values)


@pytest.mark.parametrize("way", ["layerwise", "direct"])
@pytest.mark.parametrize(
    "checkpoint", ["fp8-block", "fp8-tensor", "modelopt-nvfp4", "modelopt-mxfp8", "gptq", "awq"]
)
def test_reloading_experts(checkpoint, way):
    with on_rank(checkpoint) as config:
        model = build(config, ranks.experts)
        ranks.load_experts(model.layer, checkpoint)
        finish_loading(config, model)
        with reloading(config, model, way):
            values = ranks.load_experts(model.layer, checkpoint)
        x, logits, weights, ids = routed(9)
        out = forward(config, model.layer, x, logits)
        assert_experts(model.layer.routed_experts, values, out, x, ids, weights)


@pytest.mark.skipif(not IS_RECENT, reason="release 0.26 refuses such shards")
@pytest.mark.parametrize(
    ("count", "format"), [(2, "fp8-block"), (6, "fp8-block"), (4, "fp8-block32")]
)
def test_shards_of_experts_that_cut_through_blocks(monkeypatch, said, count, format):
    monkeypatch.setenv("NARROWGEMM_ENGINES", "1")
    with on_rank("fp8-block", 0, count) as config:
        model = build(config, lambda quant_config: ranks.experts(quant_config, 384))
        assert left(config, model, said).startswith("shards that cut through scale blocks have not")
    monkeypatch.setenv("NARROWGEMM_ENGINES", "force")
    for rank in range(count):
        with on_rank("fp8-block", rank, count) as config:
            model = build(config, lambda quant_config: ranks.experts(quant_config, 384))
            layer, values = (
                model.layer.routed_experts,
                ranks.load_experts(model.layer, "fp8-block", 384),
            )
            finish_loading(config, model)
            assert said[-1] == f"took 1 {format} expert layer"
            x, logits, weights, ids = routed(9)
            for way in ("layerwise", "direct", None):
                out = forward(config, model.layer, x, logits)
                assert_experts(layer, values, out, x, ids, weights, rank, count)
                if way:
                    with reloading(config, model, way):
                        values = ranks.load_experts(model.layer, "fp8-block", 384)


def test_parameters_that_are_overwritten_in_place():
    with on_rank("fp8-block") as config:
        model, values = loaded_row(config, "fp8-block")
        model.layer.weight_scale_inv.data.mul_(2)
        x = tokens(3, HIDDEN).to(DEVICE)
        assert_linear(forward(config, model.layer, x), x, 2 * values)


@pytest.mark.parametrize("checkpoint", ["fp8-block", "compressed-channel", "compressed-nvfp4"])
def test_mla_recovers_the_weights(checkpoint):
    with on_rank(checkpoint) as config:
        model, values = loaded_row(config, checkpoint, prefix="kv_b_proj")
        weights = get_and_maybe_dequant_weights(model.layer, out_dtype=torch.bfloat16)
        assert_linear(weights.T, torch.eye(HIDDEN, device=DEVICE).bfloat16(), values)


@pytest.mark.parametrize("checkpoint", ONE_OF_EACH)
def test_lora_adds_to_our_result(checkpoint):
    with on_rank(checkpoint) as config:
        model, values = loaded_row(config, checkpoint)
        layer = RowParallelLinearWithLoRA(model.layer)
        layer.create_lora_weights(1, LoRAConfig(max_lora_rank=8, lora_dtype=torch.bfloat16))
        layer.set_mapping(mock.Mock(add_lora_linear=lambda y, *_, **__: y.neg_()))
        x = tokens(3, HIDDEN).to(DEVICE)
        assert_linear(forward(config, layer, x), x, -values)


def test_models_stop_quantising_the_input_beforehand():
    with on_rank("fp8-block") as config:
        model = build(config, ranks.row)
        expose_input_quant_key(model.layer, mock.Mock())
        finish_loading(config, model)
        assert not [name for name in dir(model.layer) if "quant_key" in name]


def test_nothing_is_compiled_for_our_layers():
    with on_rank("fp8-block") as config:
        model = build(config, lambda each: ranks.experts(each, shared_experts=ranks.row(each)))
        ranks.load_experts(model.layer, "fp8-block")
        finish_loading(config, model)
        assert deep_gemm_warmup._count_warmup_iterations(model, 256) == 0


def test_the_key_of_the_compile_cache(tmp_path):
    keys = [envs.compile_factors()["NARROWGEMM_LAYERS"]]
    with on_rank("fp8-block") as config:
        with mock.patch.object(config.compilation_config, "cache_dir", str(tmp_path)):
            loaded_row(config, "fp8-block")
            assert config.compilation_config.cache_dir.startswith(f"{tmp_path}/narrowgemm-")
        keys.append(envs.compile_factors()["NARROWGEMM_LAYERS"])
    with ng.configure(batch_invariant=True):
        keys.append(envs.compile_factors()["NARROWGEMM_LAYERS"])
    assert len(set(keys)) == 3


def test_batch_invariance(monkeypatch):
    with on_rank("fp8-block") as config, ng.configure(batch_invariant=False):
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        model, _ = loaded_row(config, "fp8-block")
        x = torch.randn(300, HIDDEN, device=DEVICE).bfloat16()
        assert ng.settings().batch_invariant
        assert forward(config, model.layer, x)[:1].equal(forward(config, model.layer, x[:1]))


@pytest.mark.parametrize(
    ("major", "given", "rounds"), [(9, None, False), (9, "1", True), (10, None, True)]
)
def test_deep_gemm_gets_the_weights_as_stored(monkeypatch, major, given, rounds):
    if "90a" not in ng.cuda_architectures():
        pytest.skip("needs a build with Hopper's kernels")
    with on_rank("fp8-block"):
        capability = mock.Mock(return_value=DeviceCapability(major, 0))
        monkeypatch.setattr(type(ranks.current_platform), "get_device_capability", capability)
        monkeypatch.delenv("VLLM_USE_DEEP_GEMM_E8M0", raising=False)
        if given is not None:
            monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", given)
        assert envs.VLLM_USE_DEEP_GEMM_E8M0 is rounds


def test_layers_that_we_leave_get_the_real_deep_gemm(monkeypatch):
    monkeypatch.setattr(_routing, "_given_back", set())
    call = ("fp8_gemm_nt", torch.device(DEVICE), True)
    assert _routing.takes(*call)
    with on_rank("fp8-block") as config:
        loaded_row(config, "fp8-block")
    assert not _routing.takes(*call)


@pytest.mark.parametrize(
    ("checkpoint", "arguments", "reason"),
    [
        ("fp8-block", {"activation": "swiglustep"}, "the activation is swiglustep"),
        ("fp8-block", {"swiglu_alpha": 2.0}, "the activation is silu with a limit or a factor"),
        ("fp8-block", {"has_bias": True, "apply_router_weight_on_input": True}, "they weigh"),
    ],
)
def test_experts_that_we_would_get_wrong(said, checkpoint, arguments, reason):
    with on_rank(checkpoint) as config:
        model = build(config, lambda quant_config: ranks.experts(quant_config, **arguments))
        assert left(config, model, said).startswith(reason)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda moe: setattr(moe, "moe_backend", "triton"), "--moe-backend is triton"),
        (lambda moe: setattr(moe.moe_parallel_config, "enable_eplb", True), "EPLB moves"),
        (lambda moe: setattr(moe.moe_parallel_config, "dp_size", 2), "the ranks exchange tokens"),
    ],
)
def test_experts_that_need_vllm(said, change, reason):
    with on_rank("fp8-block") as config:
        model = build(config, ranks.experts)
        change(model.layer.moe_config)
        assert left(config, model, said).startswith(reason)


@pytest.mark.skipif(not IS_RECENT, reason="release 0.26 has neither")
def test_experts_that_the_model_runs_or_finishes(said):
    with on_rank("kimi-k3", 1, 2) as config:
        model = build(config, ranks.experts)
        with mock.patch.object(config.kernel_config, "monokernel", True):
            assert left(config, model, said) == "the specialised decode reads them"
        said.clear()
        model.layer.moe_config.defer_moe_finalize(8)
        assert left(config, model, said) == "the model sums their results itself"


def test_a_linear_back_end_that_the_user_names(said):
    with on_rank("fp8-block") as config:
        model = build(config, ranks.row)
        with mock.patch.object(config.kernel_config, "linear_backend", "cutlass"):
            assert left(config, model, said) == "--linear-backend is cutlass"


@pytest.mark.parametrize(
    ("make", "variable"),
    [
        (ranks.row, "VLLM_DISABLED_KERNELS"),
        (ranks.row, "VLLM_USE_DEEP_GEMM"),
        (ranks.experts, "VLLM_MOE_USE_DEEP_GEMM"),
    ],
)
def test_a_variable_that_the_user_sets(monkeypatch, said, make, variable):
    with on_rank("fp8-block") as config:
        model = build(config, make)
        monkeypatch.setenv(variable, "0")
        assert left(config, model, said) == f"{variable} is set"


def test_parts_with_different_global_scales(said):
    with on_rank("compressed-nvfp4") as config:
        model = build(config, ranks.merged)
        for index, divisor in enumerate((256.0, 512.0)):
            ranks.load_linear(model.layer, "compressed-nvfp4", 256, HIDDEN, index, divisor=divisor)
        assert left(config, model, said) == "the fused parts have different global scales"


def test_mla_weights_under_a_static_scale(said):
    with on_rank("fp8-static") as config:
        model = build(config, lambda quant_config: ranks.row(quant_config, prefix="kv_b_proj"))
        assert left(config, model, said) == "the model reads these weights itself"


def test_a_model_with_kernels_of_its_own(said):
    with on_rank("fp8-block") as config:
        model = build(config, ranks.row)
        model["own"] = type("Own", (torch.nn.Module,), {"__module__": "vllm.models.later.model"})()
        assert left(config, model, said) == "this model's own kernels read the weights"


def test_a_method_of_someone_else(said):
    with on_rank("fp8-block") as config:
        model = build(config, ranks.row)
        method = model.layer.quant_method
        method.__class__ = type("Fp8LinearMethod", (type(method),), {"__module__": __name__})
        assert left(config, model, said) == "we do not serve Fp8LinearMethod"


def test_layers_that_have_changed_in_a_later_release(monkeypatch):
    monkeypatch.setattr(_report.logger(), "warning", warning := mock.Mock())
    with on_rank("fp8-block") as config, mock.patch.dict(os.environ):
        model = build(config, ranks.row)
        model["later"] = build(config, ranks.row).layer
        del model.later.logical_widths
        method = model.layer.quant_method
        _takeover.take_layers("vLLM", model, torch.device(DEVICE))
    assert model.layer.quant_method is method
    assert warning.call_count == 1 and "logical_widths" in warning.call_args.args[-1]


def test_a_layer_that_nobody_serves():
    with on_rank("compressed-nvfp4") as config:
        model = build(
            config, lambda quant_config: ranks.experts(quant_config, activation="swiglustep")
        )
        if not issubclass(model.layer._quant_method.experts_cls, _absent_kernels.Absent):
            pytest.skip("vLLM has a kernel for it")
        with pytest.raises(NotImplementedError, match="cannot take the layer: the activation is"):
            finish_loading(config, model)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q", "-rs", "-p", "no:cacheprovider", *sys.argv[2:]]))
