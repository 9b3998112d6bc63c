"""The peers' expert layers in block FP8, each from BF16 tokens to their weighted sums."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

import narrowgemm as ng
from narrowgemm.bench import _peers
from narrowgemm.bench._block_operands import BLOCK
from narrowgemm.bench._expert_layers import Layer
from narrowgemm.bench._harness import Contender, Outputs

SGLANG = "SGLang"
HPC_OPS = "hpc-ops"
NAMES = (SGLANG, HPC_OPS)


def contenders(layer: Layer) -> list[Contender]:
    """Return every peer that this machine has, once for each of its settings."""
    if not layer.x.is_cuda:
        return []
    sglang, hpc = _peers.load(_peers.SGLANG_MOE), _peers.load(_peers.HPC_OPS)
    return [*(_sglang(sglang, layer) if sglang else ()), *([_hpc_ops(hpc, layer)] if hpc else ())]


def _sglang(module: ModuleType, layer: Layer) -> list[Contender]:
    (gate_up, gate_up_scale), (down, down_scale) = layer.weights.fp8

    def call(i: int) -> Outputs:
        out = module.fused_moe.fused_experts_impl(
            layer.x,
            gate_up,
            down,
            layer.gates,
            layer.ids[i],
            use_fp8_w8a8=True,
            w1_scale=gate_up_scale,
            w2_scale=down_scale,
            block_shape=[BLOCK, BLOCK],
            filter_expert=False,
        )
        return (out,)

    # SGLang stacks a shared expert on the others, so some of its tuning is filed under one more.
    return [
        Contender(
            SGLANG,
            call,
            layer.check,
            functools.partial(_as_tuned_for, module, layer, experts),
            f"configuration for {experts} experts",
        )
        for experts in (len(down), len(down) + 1)
    ]


@contextlib.contextmanager
def _as_tuned_for(module: ModuleType, layer: Layer, experts: int) -> Iterator[None]:
    """Stand in for a server of one rank, and pick the Triton kernels' configurations."""
    runtime = importlib.import_module("sglang.srt.runtime_context")
    group = SimpleNamespace(rank_in_group=0, world_size=1)
    shapes: list[Any] = [(experts, *codes.shape[1:]) for codes, _ in layer.weights.fp8]
    with (
        runtime.get_context().override_server_args(),
        runtime.get_parallel().override(tp_group=group),
    ):
        config, (down_config, _) = module.try_get_optimal_moe_config(
            *shapes,
            layer.weights.model.top_k,
            "fp8_w8a8",
            len(layer.x),
            block_shape=[BLOCK, BLOCK],
            return_down_config=True,
        )
        with module.override_config(config, down_config):
            yield


def _hpc_ops(module: ModuleType, layer: Layer) -> Contender:
    """It starts from FP8, so it gets our quantiser. Its rows of weight scales come in fours."""
    stacks = []
    for codes, scale in layer.weights.fp8:
        stacks += [codes, torch.nn.functional.pad(scale, (0, -scale.shape[-1] % 4))]
    x = torch.empty_like(layer.x, dtype=torch.float8_e4m3fn)
    x_scale = layer.gates.new_empty(len(x), x.shape[1] // BLOCK)
    experts = layer.weights.model.experts

    def call(i: int) -> Outputs:
        ng.quantize_fp8(layer.x, "group", out=(x, x_scale))
        routing = layer.ids[i], layer.gates
        return (module.fuse_moe_blockwise(x, x_scale, *stacks, *routing, 0, experts),)

    return Contender(HPC_OPS, call, layer.check)
