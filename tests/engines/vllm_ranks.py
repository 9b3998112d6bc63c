"""Builds vLLM's own layers as one rank would, and loads them through vLLM's weight loaders."""

import contextlib
import functools
import importlib
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch
from driving import DEVICE

if DEVICE == "cpu":
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

from vllm.platforms import current_platform

if not current_platform.device_type:  # Release 0.26 takes the CPU only if it was built for it.
    current_platform.__class__ = importlib.import_module("vllm.platforms.cpu").CpuPlatform

from stored_layers import CHECKPOINTS, matrix
from vllm import EngineArgs, __version__, distributed
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import layer as moe_layer
from vllm.model_executor.model_loader import base_loader, reload
from vllm.utils.torch_utils import current_stream, set_default_torch_dtype

from narrowgemm.integrations.backend import _tuning

IS_RECENT = not __version__.startswith("0.26")
HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 256, 256, 6, 2
MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "num_hidden_layers": 1,
    "max_position_embeddings": 512,
}
_folder = tempfile.TemporaryDirectory()


@functools.cache
def config_of(checkpoint):
    path = Path(_folder.name, checkpoint)
    path.mkdir(exist_ok=True)
    quantization = {"quantization_config": CHECKPOINTS[checkpoint].config}
    path.joinpath("config.json").write_text(json.dumps(MODEL | quantization))
    arguments = EngineArgs(model=str(path), skip_tokenizer_init=True, enforce_eager=True)
    return arguments.create_engine_config()


@functools.cache
def _start_groups():
    if DEVICE == "cuda":
        current_stream()  # The first call moves to a new stream, without waiting for the old one.
    backend = "gloo"  # No test has a second process to talk to.
    distributed.init_distributed_environment(1, 0, f"file://{_folder.name}/group", 0, backend)
    distributed.ensure_model_parallel_initialized(1, 1, backend=backend)


@contextlib.contextmanager
def on_rank(checkpoint, rank=0, ranks=1, **parallel):
    """Give the config. An all-reduce returns this rank's own share."""
    config = config_of(checkpoint)
    config.compilation_config.static_forward_context.clear()
    config.compilation_config.static_all_moe_layers.clear()
    with contextlib.ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(mock.patch.object(_tuning, "_SLOW_FORMATS", ()))
        _start_groups()
        share = {"rank_in_group": rank, "world_size": ranks, "all_reduce": lambda x: x}
        stack.enter_context(mock.patch.multiple(distributed.get_tp_group(), **share))
        for name, value in parallel.items():
            stack.enter_context(mock.patch.object(config.parallel_config, name, value))
        yield config


def build(config, make):
    """A model of one layer, as vLLM has it before any weights arrive."""
    with set_default_torch_dtype(torch.bfloat16), torch.device(DEVICE):
        model = torch.nn.ModuleDict({"layer": make(config.quant_config)})
    reload.record_metadata_for_reloading(model)
    return model


def finish_loading(config, model):
    base_loader.process_weights_after_loading(model, config.model_config, torch.device(DEVICE))


def forward(config, layer, *inputs):
    with torch.inference_mode(), set_forward_context(None, config):
        return layer(*inputs)


def qkv(quant_config, bias=True, prefix="qkv_proj"):
    """Of 4 + 2 + 2 heads of 128."""
    return linear.QKVParallelLinear(
        HIDDEN, 128, 4, 2, bias=bias, quant_config=quant_config, prefix=prefix, return_bias=False
    )


def merged(quant_config, parts=(256, 256), k=HIDDEN, prefix="gate_up_proj"):
    return linear.MergedColumnParallelLinear(
        k, list(parts), bias=False, quant_config=quant_config, prefix=prefix, return_bias=False
    )


def row(quant_config, n=HIDDEN, k=HIDDEN, prefix="down_proj"):
    return linear.RowParallelLinear(
        k, n, bias=False, quant_config=quant_config, prefix=prefix, return_bias=False
    )


def load_linear(layer, checkpoint, n, k, *shard, **arguments):
    """Load a whole matrix, or a fused layer's part, and return its values."""
    stored, values = matrix(CHECKPOINTS[checkpoint], n, k, **arguments)
    for name, tensor in stored.items():
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, tensor, *shard)
    return values


def route(hidden_states, gating_output, topk, renormalize):
    weights, ids = gating_output.float().softmax(-1).topk(topk)
    return weights, ids.int()


def experts(quant_config, intermediate=INTERMEDIATE, **arguments):
    make = getattr(moe_layer, "FusedMoEFactory", None) or moe_layer.FusedMoE
    return make(
        EXPERTS,
        TOP_K,
        HIDDEN,
        intermediate,
        quant_config=quant_config,
        prefix="model.layers.0.mlp.experts",
        **{"custom_routing_function": route, **arguments},
    )


def load_experts(runner, checkpoint, intermediate=INTERMEDIATE, up_divisor=1):
    """Offer every expert to the layer, and return the values of their gate, up and down."""
    layer, values = runner.routed_experts, []
    shapes = dict.fromkeys(("w1", "w3")[: 1 + layer.activation.is_gated], (intermediate, HIDDEN))
    for expert in range(EXPERTS):
        values.append([])
        for shard, shape in (shapes | {"w2": (HIDDEN, intermediate)}).items():
            divisor = 2.0 ** (8 + expert % 3 + (shard == "w2")) * (
                up_divisor if shard == "w3" else 1
            )
            stored, each = matrix(CHECKPOINTS[checkpoint], *shape, divisor)
            values[-1].append(each.to(DEVICE))
            for suffix, tensor in stored.items():
                name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor, name, shard, expert)
    return values
