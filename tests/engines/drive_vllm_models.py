"""Tests of the expert blocks of DeepSeek V4, V4.1 and Kimi K3, as vLLM's models build them."""

import contextlib
import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm_checks
import vllm_ranks as ranks
from driving import DEVICE
from stored_layers import tokens
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm_checks import assert_experts, assert_linear, left
from vllm_ranks import EXPERTS, HIDDEN, INTERMEDIATE, TOP_K, build, finish_loading, forward, on_rank

import narrowgemm as ng
from narrowgemm._checker import decode_blocks
from operands import random_codes

FACTOR, LIMIT = 1.5, 0.5
COMMON = {
    "hidden_size": HIDDEN,
    "moe_intermediate_size": INTERMEDIATE,
    "routed_scaling_factor": FACTOR,
}
DEEPSEEK = COMMON | {
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "n_shared_experts": None,
    "swiglu_limit": LIMIT,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "num_hash_layers": 0,
    "expert_dtype": "fp4",
}
KIMI = COMMON | {
    "num_experts": EXPERTS,
    "num_experts_per_token": TOP_K,
    "num_shared_experts": None,
    "routed_expert_hidden_size": None,
    "latent_moe_use_norm": False,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "use_grouped_topk": True,
    "num_expert_group": 1,
    "topk_group": 1,
    "hidden_act": "situ",
    "activation_situ_beta": 0.5,
    "activation_situ_linear_beta": 2.0,
    "min_moe_intermediate_per_partition": 0,
}
GPU = SimpleNamespace(is_cpu=lambda: False)  # Whose routers we know.
PREFIX = "model.layers.0.ffn"
said = vllm_checks.said


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    monkeypatch.setenv("NARROWGEMM_ENGINES", "force")


def module_of(package, name="nvidia.model"):
    if importlib.util.find_spec(f"vllm.models.{package}") is None:
        pytest.skip("this release lacks the model")
    return importlib.import_module(f"vllm.models.{package}.{name}")


@contextlib.contextmanager
def deepseek(package, rank=0, count=1, **settings):
    """Give the config, with the model's own method for its checkpoint."""
    side = 32 if package == "deepseek_v41" else 128
    stored = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}
    kind = module_of(package, "quant_config").DeepseekV4FP8Config
    with (
        on_rank("fp8-block", rank, count) as config,
        mock.patch.multiple(config.model_config.hf_config, create=True, **DEEPSEEK | settings),
        mock.patch.object(
            config, "quant_config", kind.from_config(stored | {"weight_block_size": [side, side]})
        ),
    ):
        yield config


def deepseek_block(package, config):
    kind = module_of(package).DeepseekV4MoE
    is_told = package == "deepseek_v4" and ranks.IS_RECENT
    options = {"num_hash_layers": 0} if is_told else {}
    with (
        mock.patch("vllm.distributed.parallel_state._EP", ranks.distributed.get_tp_group()),
        mock.patch.object(router_factory, "current_platform", GPU, create=True),
    ):
        return build(config, lambda _: kind(config, PREFIX, **options))


def assert_block(config, model, checkpoint, score, rank, count, activation):
    """Select by the score and the bias, and weigh by the score alone."""
    block, x = model.layer, tokens(9, HIDDEN).to(DEVICE)
    values = ranks.load_experts(block.experts, checkpoint)
    block.gate.weight.data.normal_(std=0.1)
    block.gate.e_score_correction_bias.data.normal_(std=0.3)
    scores = score(x.double() @ block.gate.weight.double().T)
    ids = (scores + block.gate.e_score_correction_bias).topk(TOP_K).indices
    weights = FACTOR * scores.gather(1, ids) / scores.gather(1, ids).sum(1, keepdim=True)
    with mock.patch.object(block.gate.quant_method, "process_weights_after_loading"):
        block.gate.cpu_linear = torch.nn.functional.linear  # vLLM's own needs its CPU build.
        finish_loading(config, model)
    out, layer = forward(config, block, x), block.experts.routed_experts
    assert_experts(layer, values, out, x, ids, weights, rank, count, activation=activation)


def root_of_softplus(logits):
    return torch.nn.functional.softplus(logits).sqrt()


@pytest.mark.parametrize(("rank", "count"), [(0, 1), (1, 2)])
@pytest.mark.parametrize("package", ["deepseek_v4", "deepseek_v41"])
def test_deepseeks_experts(said, package, rank, count):
    with deepseek(package, rank, count) as config:
        model, clamped = deepseek_block(package, config), ng.Activation("swiglu", LIMIT)
        assert_block(config, model, "kimi-k3", root_of_softplus, rank, count, clamped)
    assert said == ["took 1 mxfp4 expert layer", "took 1 router"]


@pytest.mark.parametrize("package", ["deepseek_v4", "deepseek_v41"])
def test_they_stay_with_vllm_unless_forced(monkeypatch, said, package):
    with deepseek(package) as config:
        model = deepseek_block(package, config)
        monkeypatch.setenv("NARROWGEMM_ENGINES", "1")
        assert left(config, model, said).startswith("ours beside this model's own kernels have not")


def test_nvidias_export_of_deepseek_v4(said):
    with deepseek("deepseek_v4", quantization_config={"moe_quant_algo": "NVFP4"}) as config:
        model, clamped = deepseek_block("deepseek_v4", config), ng.Activation("swiglu", LIMIT)
        assert_block(config, model, "modelopt-nvfp4", root_of_softplus, 0, 1, clamped)
    assert said[0] == "took 1 nvfp4 expert layer"


def test_deepseek_v4s_linear_layers_have_e8m0_scales(said):
    with deepseek("deepseek_v4") as config:
        kind = module_of("deepseek_v4").DeepseekV4MLP
        model = build(config, lambda each: kind(HIDDEN, INTERMEDIATE, "silu", quant_config=each))
        layer, x = model.layer.down_proj, tokens(3, INTERMEDIATE).to(DEVICE)
        codes = random_codes("gaussian", HIDDEN, INTERMEDIATE, None)
        scale = 2.0 ** -torch.arange(8, 12).view(2, 2)
        layer.weight.weight_loader(layer.weight, codes)
        layer.weight_scale_inv.weight_loader(layer.weight_scale_inv, scale.to(torch.float8_e8m0fnu))
        finish_loading(config, model)
        assert_linear(forward(config, layer, x)[0], x, decode_blocks(codes, scale, (128, 128)))
    assert said == ["took 2 fp8-block linear layers"]


def test_deepseek_v41_keeps_its_linear_layers(said):
    with deepseek("deepseek_v41") as config:
        model = build(config, ranks.row)
        model["own"] = type("Own", (torch.nn.Module,), {"__module__": "vllm.models.deepseek_v41"})()
        assert left(config, model, said) == "this model's own kernels read the weights"


@pytest.mark.parametrize(("rank", "count"), [(0, 1), (1, 2)])
def test_kimi_k3s_experts(said, rank, count):
    kind, situ = module_of("kimi_k3").KimiMoE, ng.Activation("situ", beta=0.5, linear_beta=2.0)
    with on_rank("kimi-k3", rank, count) as config:
        model = build(config, lambda each: kind(SimpleNamespace(**KIMI), config, each, PREFIX))
        assert_block(config, model, "kimi-k3", torch.sigmoid, rank, count, situ)
    assert said[0] == "took 1 mxfp4 expert layer"


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q", "-rs", "-p", "no:cacheprovider", *sys.argv[2:]]))
