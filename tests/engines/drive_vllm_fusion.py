"""Tests of our pass on vLLM's real norms, activations and linear layers."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm_ranks as ranks
from driving import DEVICE
from vllm import distributed, envs, ir
from vllm.compilation.backends import VllmBackend
from vllm.compilation.passes.inductor_pass import CallableInductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm_ranks import HIDDEN, on_rank

from graph_passes import compiled_with
from narrowgemm.integrations.vllm import _graph_cache
from narrowgemm.integrations.vllm._fusion_pass import FusionPass

EPS = 0.25  # So large that it shows in the result.
TANH = SimpleNamespace(approximate="tanh")  # Building the module needs vLLM's own extension.


def loaded_layer(config, checkpoint="fp8-block"):
    model = ranks.build(config, ranks.row)
    ranks.load_linear(model.layer, checkpoint, HIDDEN, HIDDEN)
    ranks.finish_loading(config, model)
    return model.layer


def with_weights(norm):
    if isinstance(norm.weight, torch.nn.Parameter):
        norm.weight.data.uniform_(0.5, 1.5)
    return norm.to(DEVICE, torch.bfloat16)


@pytest.fixture(autouse=True)
def as_when_vllm_compiles():
    torch.manual_seed(0)
    # vLLM makes this one the plain operator before its passes run.
    plain = mock.patch.object(ir.ops.fused_add_rms_norm, "maybe_inplace", ir.ops.fused_add_rms_norm)
    with plain, ir.enable_torch_wrap(), torch.no_grad():
        yield


def gelu_and_mul(x):
    return GeluAndMul.forward_native(TANH, x)


def quarters(*shape):
    """Their sums are exact in bfloat16."""
    return torch.randint(-8, 9, shape, device=DEVICE).bfloat16() / 4


@pytest.mark.parametrize("checkpoint", ["fp8-block", "fp8-static", "compressed-nvfp4"])
@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_block(family, checkpoint):
    with on_rank(checkpoint) as config:
        layer, is_gemma = loaded_layer(config, checkpoint), family == "gemma"
        norm = with_weights((GemmaRMSNorm if is_gemma else RMSNorm)(HIDDEN, EPS))
        activation = gelu_and_mul if is_gemma else SiluAndMul.forward_native

        def block(x, residual, gate_up):
            y, total = norm.forward_native(x, residual)
            steps = norm.forward_native(x), y, activation(gate_up)
            return [layer(each) for each in steps], total

        x, residual, gate_up = quarters(9, HIDDEN), quarters(9, HIDDEN), quarters(9, 2 * HIDDEN)
        fusion = FusionPass()
        results, total = compiled_with(fusion, block)(x, residual, gate_up)

        assert fusion.counts == {"norm": 2, "activation": 1, "piece": 1}
        assert total.equal(x + residual)
        # vLLM's own formulas, in a type so wide that they round once, as ours do.
        norm.float()
        steps = [norm.forward_native(each.float()) for each in (x, total)]
        steps.append(activation(gate_up.float()))
        torch.testing.assert_close(results, [layer(each.bfloat16()) for each in steps])


@pytest.mark.parametrize("checkpoint", ["fp8-block", "fp8-static", "compressed-nvfp4"])
def test_an_mlp_before_an_all_reduce_is_one_call(checkpoint):
    with on_rank(checkpoint, 1, 2) as config:
        model = ranks.build(config, ranks.merged)
        model["down"] = ranks.build(config, ranks.row).layer
        for part in range(2):
            ranks.load_linear(model.layer, checkpoint, 256, HIDDEN, part)
        ranks.load_linear(model.down, checkpoint, HIDDEN, 256)
        ranks.finish_loading(config, model)
        norm, calls = with_weights(RMSNorm(HIDDEN, EPS)), []

        def block(x, residual):
            y, total = norm.forward_native(x, residual)
            return model.down(SiluAndMul.forward_native(model.layer(y))), total

        def fuse(graph):
            FusionPass()(graph)
            calls.extend(str(node.args[0]) for node in graph.nodes if "out" in node.kwargs)

        x, residual = quarters(9, HIDDEN), quarters(9, HIDDEN)
        with mock.patch.object(distributed.get_tp_group(), "all_reduce", torch.neg):
            out, total = compiled_with(fuse, block)(x, residual)
            both = model.layer(norm.float().forward_native(total.float()).bfloat16())
            expected = model.down(SiluAndMul.forward_native(both.float()).bfloat16())
        assert calls == ["narrowgemm.mlp.default"]
        assert total.equal(x + residual)
        assert (out - expected).float().norm() < 0.02 * expected.float().norm()


@pytest.mark.parametrize("option", [{"var_hidden_size": 128}, {"has_weight": False}])
def test_other_norms_stay(option):
    with on_rank("fp8-block") as config:
        layer, norm = loaded_layer(config), with_weights(RMSNorm(HIDDEN, EPS, **option))
        fusion = FusionPass()
        function = compiled_with(fusion, lambda x: layer(norm.forward_native(x)))
        x = quarters(9, HIDDEN)
        assert function(x).equal(layer(norm.forward_native(x)))
        assert fusion.counts == {"piece": 1}


def test_the_pass_follows_a_users_own():
    own = CallableInductorPass(lambda graph: None, uuid="own")
    with on_rank("fp8-block") as config:
        loaded_layer(config)
        passes = config.compilation_config.inductor_compile_config
        with (
            mock.patch.dict(passes, post_grad_custom_post_pass=own),
            mock.patch.object(PostGradPassManager, "configure"),
        ):
            backend = VllmBackend(config)
            backend.configure_post_pass()
    first, second = backend.pass_manager.passes
    assert first is own and isinstance(second, FusionPass)


def test_the_switch_changes_the_key_of_the_compile_cache(monkeypatch):
    keys = []
    for setting in "101":
        monkeypatch.setenv("NARROWGEMM_FUSION", setting)
        with on_rank("fp8-block") as config, mock.patch.object(_graph_cache, "_taken", []):
            loaded_layer(config)
            keys.append(envs.compile_factors()["NARROWGEMM_LAYERS"])
    assert keys[0] == keys[2] != keys[1]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q", "-rs", "-p", "no:cacheprovider", *sys.argv[2:]]))
