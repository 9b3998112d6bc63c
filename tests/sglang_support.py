"""SGLang's real layers, built as one rank of a server and loaded from tiny checkpoints."""

import contextlib
import copy
import functools
import itertools
import os
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers
from sglang.srt import runtime_context
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.layers import linear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs

import tiny_models
from narrowgemm._checker import decode_nvfp4
from narrowgemm.integrations import _routing, _sglang
from narrowgemm.integrations.backend import _tuning
from packed_checkpoints import store_int4, store_mxfp4, store_mxfp8
from tiny_models import E4M3

HIDDEN, INNER, EXPERTS, TOP_K = 256, 256, 4, 2
ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp.experts"
STEP = 2.0**-7  # The scale that any quantiser finds for `tokens`.


@functools.cache
def wide_model():
    config = copy.deepcopy(tiny_models.build("moe", 1).config)
    config.num_key_value_heads = config.num_attention_heads  # So that each half is a whole block.
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


class Checkpoint(NamedTuple):
    method: str
    config: dict
    tensors: dict
    values: dict
    """What each layer's weights mean, in FP64."""


def _block(weight, scale_name="weight_scale_inv", block=(128, 128), **options):
    codes, scale, values = tiny_models.to_blocks(weight, block, **options)
    return {"weight": codes, scale_name: scale}, values


def _channel(weight):
    return _block(weight, "weight_scale", (1, weight.shape[1]))


def _tensor(weight, is_static=False):
    tensors, values = _block(weight, "weight_scale", weight.shape)
    tensors["weight_scale"] = tensors["weight_scale"].reshape(())
    # Half of what the tokens need, so that the largest saturate.
    return tensors | ({"input_scale": torch.tensor(STEP / 2)} if is_static else {}), values


def _nvfp4(weight, is_modelopt=False, is_calibrated=False):
    n, k = weight.shape
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8)
    scale = (torch.rand(n, k // 16) * 400 + 1).to(E4M3)
    values = decode_nvfp4(codes, scale) / 2**15
    if is_modelopt:
        tensors = {"weight": codes, "weight_scale_2": torch.tensor(2.0**-15)}
        extra = {"input_scale": torch.tensor(0.01)}
    else:
        tensors = {"weight_packed": codes, "weight_global_scale": torch.tensor([2.0**15])}
        extra = {"input_global_scale": torch.tensor([100.0])}
    return tensors | {"weight_scale": scale} | (extra if is_calibrated else {}), values


def _power_of_two(scale):
    return scale.log2().ceil().exp2()


def _int4(packing, is_symmetric, size=128):
    return lambda weight: store_int4(
        weight.float(), packing, size or weight.shape[1], is_symmetric, torch.bfloat16
    )


def _deepseek_mxfp4(weight):
    dtypes = torch.int8, torch.float8_e8m0fnu
    return store_mxfp4(weight.float(), scale="weight_scale_inv", dtypes=dtypes)


def _fp8(scheme="dynamic", **more):
    return "fp8", {"quant_method": "fp8", "activation_scheme": scheme, **more}


def _compressed(weights, activations, bits=8, format="float-quantized"):
    def arguments(given):
        return {"num_bits": bits, "type": "float", "symmetric": True, "dynamic": False, **given}

    group = {
        "weights": arguments(weights),
        "input_activations": activations and arguments(activations),
    }
    groups = {"group_0": {"targets": ["Linear"], **group}}
    return "compressed-tensors", {"format": format, "config_groups": groups, "ignore": []}


_BY_TOKEN = {"strategy": "token", "dynamic": True}
_BY_128 = {"strategy": "group", "group_size": 128}
_BY_16 = {"strategy": "tensor_group", "group_size": 16}
_BY_32 = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
_static = functools.partial(_tensor, is_static=True)
# Other libraries' spellings: SGLang's name for the method, its configuration, and a quantiser.
_SPELLINGS = {
    "fp8 by tensor": (*_fp8(), _tensor),
    "fp8 static": (*_fp8("static"), _static),
    "fp8 ue8m0": (
        *_fp8(weight_block_size=[128, 128], scale_fmt="ue8m0"),
        functools.partial(_block, round_scale=_power_of_two),
    ),
    "fp8 in blocks of 32": (
        *_fp8(weight_block_size=[32, 32], scale_fmt="ue8m0"),
        functools.partial(_block, block=(32, 32), round_scale=_power_of_two),
    ),
    "fp8 by block": (*_fp8(weight_block_size=[128, 128]), _block),
    "mxfp8": (
        "mxfp8",
        {"quant_method": "mxfp8", "activation_scheme": "dynamic"},
        lambda weight: store_mxfp8(weight.float(), "weight_scale_inv"),
    ),
    "compressed mxfp8": (
        *_compressed(_BY_32, {**_BY_32, "dynamic": True}, 8, "mxfp8-quantized"),
        lambda weight: store_mxfp8(weight.float()),
    ),
    "deepseek mxfp4": (*_fp8(weight_block_size=[128, 128], expert_dtype="fp4"), _deepseek_mxfp4),
    "kimi mxfp4": ("mxfp4", {"quant_method": "mxfp4"}, lambda weight: store_mxfp4(weight.float())),
    "gptq": ("gptq_marlin", _GPTQ, _int4("gptq", True)),
    "gptq by row": ("gptq_marlin", _GPTQ | {"group_size": -1}, _int4("gptq_v2", True, None)),
    "awq": ("awq_marlin", _AWQ, _int4("awq", False)),
    "fp8 in blocks of 64": (
        *_fp8(weight_block_size=[64, 64]),
        functools.partial(_block, block=(64, 64)),
    ),
    "fp8 on loading": ("fp8", None, lambda weight: ({"weight": weight}, weight.double())),
    "w8a8_fp8": ("w8a8_fp8", {"quant_method": "w8a8_fp8"}, _channel),
    "compressed block": (
        *_compressed(
            {"strategy": "block", "block_structure": [128, 128]},
            {"strategy": "group", "group_size": 128, "dynamic": True},
        ),
        functools.partial(_block, scale_name="weight_scale"),
    ),
    "compressed static": (*_compressed({"strategy": "tensor"}, {"strategy": "tensor"}), _static),
    "compressed w4a4": (
        *_compressed(_BY_16, {**_BY_16, "dynamic": "local"}, 4, "nvfp4-pack-quantized"),
        functools.partial(_nvfp4, is_calibrated=True),
    ),
    "compressed int4": (
        *_compressed({"type": "int", **_BY_128}, None, 4, "pack-quantized"),
        _int4("compressed-tensors", True),
    ),
    "compressed int4 with zeros": (
        *_compressed({"type": "int", "symmetric": False, **_BY_128}, None, 4, "pack-quantized"),
        _int4("compressed-tensors", False),
    ),
    "compressed mxfp4": (
        *_compressed({"strategy": "group", "group_size": 32}, None, 4, "mxfp4-pack-quantized"),
        lambda weight: store_mxfp4(weight.float(), "weight_packed"),
    ),
    "modelopt fp8": ("modelopt_fp8", {"quant_algo": "FP8"}, _static),
    "modelopt w4a4": (
        "modelopt_fp4",
        {"quant_algo": "NVFP4"},
        functools.partial(_nvfp4, is_modelopt=True, is_calibrated=True),
    ),
    "modelopt w4a16": (
        "modelopt_fp4",
        {"quant_algo": "W4A16_NVFP4"},
        functools.partial(_nvfp4, is_modelopt=True),
    ),
}


def checkpoint(spelling, folder):
    """One of `_SPELLINGS`, or a format of `narrowgemm quantize`."""
    if not (folder / "wide").exists():
        tiny_models.save(wide_model(), folder / "wide")
    if spelling in tiny_models.FORMATS:
        tensors, config = tiny_models.read(
            tiny_models.quantize(folder / "wide", folder / spelling, spelling, "--for", "sglang")
        )
        values = {k.removesuffix(".weight"): v for k, v in tiny_models.decode(tensors).items()}
        config = config["quantization_config"]
        return Checkpoint(config["quant_method"], config, tensors, values)
    method, config, quantize = _SPELLINGS[spelling]
    tensors, values = {}, {}
    torch.manual_seed(0)
    for name, weight in tiny_models.read(folder / "wide")[0].items():
        if (layer := name.removesuffix(".weight")).endswith("_proj"):
            parts, values[layer] = quantize(weight)
            tensors |= {f"{layer}.{leaf}": part for leaf, part in parts.items()}
    return Checkpoint(method, config, tensors, values)


def experts_of_width(spelling, inner):
    """Only experts, whose blocks differ enough in size for a misplaced scale to show."""
    method, config, quantize = _SPELLINGS[spelling]
    tensors, values = {}, {}
    for expert, name in itertools.product(range(EXPERTS), ("gate", "up", "down")):
        shape = (HIDDEN, inner) if name == "down" else (inner, HIDDEN)
        sizes = 8 ** torch.rand(shape[0] // 128, 1, shape[1] // 128, 1) / 64
        weight = (torch.randn(len(sizes), 128, sizes.shape[2], 128) * sizes).view(shape)
        layer = f"{MLP}.{expert}.{name}_proj"
        parts, values[layer] = quantize(weight.bfloat16())
        tensors |= {f"{layer}.{leaf}": part for leaf, part in parts.items()}
    return Checkpoint(method, config, tensors, values)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def device(request):
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("SGLang has one platform in a process")
    return request.param


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    return functools.cache(lambda spelling: checkpoint(spelling, folder))


def _pretend_hopper(stack):
    """SGLang's configurations choose their methods by the GPU."""
    layers = "sglang.srt.layers"
    for target, value in {
        "torch.cuda.get_device_capability": lambda *_: (9, 0),
        f"{layers}.moe.token_dispatcher.standard.get_device": lambda: "cpu",
        f"{layers}.quantization.marlin_utils._is_cuda": True,
        f"{layers}.quantization.marlin_utils.get_device_capability": lambda: (9, 0),
        f"{layers}.quantization.modelopt_quant._worker_device_capability": lambda: (9, 0),
        f"{layers}.quantization.mxfp4_flashinfer_cutlass_moe.is_flashinfer_available": lambda: True,
    }.items():
        stack.enter_context(mock.patch(target, value))
    stack.enter_context(runtime_context.override_platform(is_sm90=True))


@contextlib.contextmanager
def server(device, rank=0, resolved=None, is_forced=False, **arguments):
    """One rank under our plugin. `resolved` holds what SGLang chose, and `arguments` the user."""
    with contextlib.ExitStack() as stack:
        mode = "force" if is_forced or device == "cpu" else "1"
        stack.enter_context(mock.patch.dict(os.environ, NARROWGEMM_ENGINES=mode))
        stack.enter_context(mock.patch.object(_routing, "_given_back", set()))
        stack.enter_context(mock.patch.object(_tuning, "_SLOW_FORMATS", ()))
        if device == "cpu":
            _pretend_hopper(stack)
        _sglang.register()
        HookRegistry.apply_hooks()

        stack.callback(runtime_context.reset_context)
        server_args = ServerArgs(model_path="dummy", **arguments)
        server_args.resolve_once()
        declare_resolution(server_args, "test", **resolved or {})
        ranks = runtime_context.SpawnRanks(world_rank=rank)
        runtime_context.publish(server_args, role="test", ranks=ranks)
        group = SimpleNamespace(rank_in_group=rank, world_size=server_args.tp_size)
        runtime_context.get_parallel().override_permanently(tp_group=group, attn_tp_group=group)
        initialize_moe_config()
        initialize_fp8_gemm_config()
        initialize_fp4_gemm_config()
        with torch.no_grad():
            yield


def quant_config(source):
    kind = {"mxfp4": Mxfp4Config, **QUANTIZATION_METHODS}[source.method]
    packed = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    if source.config is None:
        return kind()
    config = kind.from_config(source.config | {"packed_modules_mapping": packed})
    if source.config.get("expert_dtype") == "fp4":  # SGLang's loader does this.
        config.is_fp4_experts = True
    return config


def _common(source, dtype):
    return {"quant_config": quant_config(source), "params_dtype": dtype}


@contextlib.contextmanager
def building(device):
    with torch.device(device), set_default_torch_dtype(torch.bfloat16):
        yield


def _parts(source, layer):
    for name, tensor in source.tensors.items():
        if name.startswith(f"{layer}."):
            yield name.rpartition(".")[2], tensor


def load_whole(layer, source, name, *shard):
    for leaf, tensor in _parts(source, name):
        parameter = getattr(layer, leaf)
        parameter.weight_loader(parameter, tensor, *shard)


def load_qkv(layer, source):
    for shard in "qkv":
        load_whole(layer, source, f"{ATTENTION}.{shard}_proj", shard)


def load_mlp(mlp, source):
    """With the first expert's weights."""
    for shard, name in enumerate(("gate", "up")):
        load_whole(mlp.gate_up_proj, source, f"{MLP}.0.{name}_proj", shard)
    load_whole(mlp.down_proj, source, f"{MLP}.0.down_proj")


def load_experts(layer, source):
    for expert in range(EXPERTS):
        for name, stack, shard in (
            ("gate", "w13", "w1"),
            ("up", "w13", "w3"),
            ("down", "w2", "w2"),
        )[:: 1 if layer.moe_runner_config.is_gated else 2]:
            for leaf, tensor in _parts(source, f"{MLP}.{expert}.{name}_proj"):
                parameter = getattr(layer, f"{stack}_{leaf}")
                full_name = f"{MLP}.{stack}_{leaf}"
                parameter.weight_loader(parameter, tensor, full_name, shard, expert)


def processed(layer, device):
    DefaultModelLoader.postprocess_weights(layer, torch.device(device))
    return layer


def qkv_layer(source, device, dtype=torch.bfloat16):
    with torch.device(device):
        layer = linear.QKVParallelLinear(
            HIDDEN, 64, 4, prefix=f"{ATTENTION}.qkv_proj", **_common(source, dtype)
        )
    load_qkv(layer, source)
    layer.bias.normal_()
    return processed(layer, device)


def output_layer(source, device):
    prefix = f"{ATTENTION}.o_proj"
    with torch.device(device):
        layer = linear.RowParallelLinear(
            HIDDEN,
            HIDDEN,
            bias=False,
            reduce_results=False,
            prefix=prefix,
            **_common(source, torch.bfloat16),
        )
    load_whole(layer, source, prefix)
    return processed(layer, device)


def expert_layer(source, device, dtype=torch.bfloat16, **options):
    inner = len(source.values[f"{MLP}.0.gate_proj"])
    with torch.device(device):
        layer = FusedMoE(
            EXPERTS, HIDDEN, inner, 0, TOP_K, prefix=MLP, **_common(source, dtype), **options
        )
    load_experts(layer, source)
    return processed(layer, device)


def tokens(count, width, device, dtype=torch.bfloat16):
    """Values that FP8 holds exactly, with scales by group, token or tensor."""
    codes = (torch.randn(count, width) * 128).clamp(-448, 448).to(E4M3).float()
    codes[:, ::32] = 448
    return (codes * STEP).to(device, dtype)


def routing(count, device):
    logits = torch.randn(count, EXPERTS, device=device)
    weights, ids = logits.softmax(-1).topk(TOP_K)
    return StandardTopKOutput(weights, ids.int(), logits)
