"""What the engines' adapters share, with plain modules in place of an engine's layers."""

import logging
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

import narrowgemm as ng
from engines.stored_layers import CHECKPOINTS, matrix, tokens
from narrowgemm._checker import FP8_TENSOR_CORES, FP32_SUMS, Reference
from narrowgemm._expert_checker import LayerReference
from narrowgemm.integrations import _environment, _report
from narrowgemm.integrations.backend import Experts, Linear, Summary, Weights, hooks_are_in_place

BLOCKS = Weights("weight", "weight_scale_inv", block=(128, 128))
WEIGHTS = {
    "fp8-block": BLOCKS,
    "modelopt-block": replace(BLOCKS, scale="weight_scale"),
    "fp8-tensor": Weights("weight", "weight_scale"),
    "fp8-static": Weights("weight", "weight_scale"),
    "compressed-channel": Weights("weight", "weight_scale"),
    "compressed-nvfp4": Weights(
        "weight_packed", "weight_scale", global_scale="weight_global_scale"
    ),
    "modelopt-nvfp4": Weights(
        "weight", "weight_scale", global_scale="weight_scale_2", global_scale_divides=False
    ),
}
needs_hopper_kernels = pytest.mark.skipif(
    "90a" not in ng.cuda_architectures(), reason="needs a build with Hopper's kernels"
)


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "narrowgemm")
    monkeypatch.setattr(_report, "logger", lambda: logging.getLogger("narrowgemm"))
    torch.manual_seed(0)
    with mock.patch.dict(os.environ, NARROWGEMM_ENGINES="force"):
        yield


def fused(checkpoint, parts, k=256):
    """The parts' tensors joined as the engines join them, and their values."""
    stored, values = zip(*(matrix(CHECKPOINTS[checkpoint], n, k) for n in parts), strict=True)
    joined = {
        name: torch.cat([torch.atleast_1d(each[name]) for each in stored]) for name in stored[0]
    }
    return joined, torch.cat(values)


def module_of(tensors, device="cpu"):
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        setattr(module, name, torch.nn.Parameter(tensor.to(device), requires_grad=False))
    return module


def linear_layer(checkpoint, parts=(128, 72), k=256, device="cpu"):
    tensors, values = fused(checkpoint, parts, k)
    activations = "static" if CHECKPOINTS[checkpoint].is_static else "dynamic"
    description = Linear(replace(WEIGHTS[checkpoint], parts=parts), torch.bfloat16, activations)
    return description, module_of(tensors, device), values.to(device)


def expert_layer(checkpoint, device="cpu"):
    """Three experts, of H = 256 and I = 128."""
    tensors, values, weights = {}, [], []
    for prefix, parts, k in (("up_", (128, 128), 256), ("down_", (256,), 128)):
        stored, each = zip(*(fused(checkpoint, parts, k) for _ in range(3)), strict=True)
        tensors |= {prefix + name: torch.stack([one[name] for one in stored]) for name in stored[0]}
        values.append(torch.stack(each).to(device))
        own = WEIGHTS[checkpoint]
        names = {key: prefix + name for key, name in vars(own).items() if isinstance(name, str)}
        weights.append(replace(own, parts=parts, **names))
    return Experts(*weights, torch.bfloat16), module_of(tensors, device), values


def assert_linear(call, module, values, bias=None):
    x = tokens(5, values.shape[1]).to(values.device)
    error = FP8_TENSOR_CORES if x.is_cuda else FP32_SUMS
    verdict = Reference(x, values, bias=bias).check(call(module, x, bias), error)
    assert verdict.passed, verdict


@pytest.mark.parametrize("checkpoint", WEIGHTS)
def test_a_linear_layer_keeps_its_codes(device, checkpoint):
    description, module, values = linear_layer(checkpoint, device=device)
    codes = getattr(module, description.weights.codes)
    address, stored = codes.data_ptr(), codes.view(torch.uint8).clone()
    assert description.kind(module) == f"{CHECKPOINTS[checkpoint].format} linear"
    assert description.refusal(module) is None
    assert_linear(description.prepare(module), module, values, torch.randn(200, device=device))
    codes = getattr(module, description.weights.codes)
    assert codes.data_ptr() == address and codes.view(torch.uint8).equal(stored)


@pytest.mark.parametrize(
    "checkpoint", ["fp8-block", "fp8-tensor", "compressed-channel", "modelopt-nvfp4"]
)
def test_an_expert_layer(device, checkpoint):
    description, module, (gate_up, down) = expert_layer(checkpoint, device)
    assert description.refusal(module) is None
    x, weights = tokens(9, 256).to(device), torch.rand(9, 2, device=device)
    ids = torch.randint(5, (9, 2), device=device)
    places = torch.tensor([2, -1, 0, -1, 1], dtype=torch.int32, device=device)
    out = description.prepare(module)(module, x, ids, weights, expert_map=places, scale=2.0)
    inner = x.dtype if "nvfp4" in checkpoint else torch.float8_e4m3fn
    reference = LayerReference(
        x, places[ids], 2 * weights, 3, lambda e: (gate_up[e], down[e]), inner
    )
    assert reference.fault(out) is None


def test_a_call_follows_the_module():
    description, module, _ = linear_layer("fp8-block")
    call = description.prepare(module)
    _, other, values = linear_layer("fp8-block")
    module.weight, module.weight_scale_inv = other.weight, other.weight_scale_inv
    assert_linear(call, module, values)


def test_parts_that_share_one_loaded_scale():
    description, module, values = linear_layer("fp8-tensor", (200,))
    unloaded = torch.tensor([torch.finfo(torch.float32).min])
    module.weight_scale.data = torch.cat([module.weight_scale, unloaded])
    description = replace(description, weights=replace(description.weights, parts=(128, 72)))
    assert_linear(description.prepare(module), module, values)


def test_the_largest_static_scale_serves_all_parts():
    description, module, values = linear_layer("fp8-static")
    module.input_scale[0] /= 4
    assert_linear(description.prepare(module), module, values)


@pytest.mark.parametrize(
    ("weights", "layer", "reason"),
    [
        ({"block": (64, 64)}, {}, "the scale blocks are 64 x 64"),
        ({"parts": (72, 128)}, {}, "a fused part ends inside a scale block"),
        ({"codes": "weight_scale_inv"}, {}, "we have no kernel for this format"),
        ({"scale": "weight"}, {}, "scale has shape [200, 256]"),
        ({}, {"dtype": torch.float32}, "the model runs in torch.float32"),
        ({}, {"activations": None}, "the checkpoint keeps activations in 16 bits"),
        ({}, {"activations": "static"}, "the activations have static scales"),
    ],
)
def test_linear_layers_that_we_would_get_wrong(weights, layer, reason):
    description, module, _ = linear_layer("fp8-block")
    description = replace(description, weights=replace(description.weights, **weights), **layer)
    assert description.refusal(module).startswith(reason)


def test_nvfp4_that_no_operand_holds():
    description, module, _ = linear_layer("modelopt-nvfp4")
    module.weight_scale.view(torch.uint8)[3, 3] = 0x7F
    assert description.refusal(module) == "some scales are NaN"
    module.weight_scale_2[1] *= 2
    assert description.refusal(module) == "the fused parts have different global scales"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"activation": "mish"}, "the activation is mish"),
        ({"weighs_input": True, "biases": ("a", "b")}, "they weigh the input, and have biases"),
    ],
)
def test_expert_layers_that_we_would_get_wrong(change, reason):
    description, module, _ = expert_layer("fp8-tensor")
    assert replace(description, **change).refusal(module) == reason


@needs_hopper_kernels
@pytest.mark.parametrize(
    ("k", "card", "reason"),
    [
        (256, "h100", None),
        (264, "h100", "no tuned kernel takes N = 200, K = 264"),
        (256, "a100", "this device has no tuned kernels, and --force is not given"),
        (256, "cpu", "this device has no tuned kernels, and --force is not given"),
    ],
)
def test_only_tuned_kernels_take_a_layer_unless_forced(k, card, reason):
    description, module, _ = linear_layer("fp8-block", k=k)
    assert description.refusal(module, card) is None
    os.environ["NARROWGEMM_ENGINES"] = "1"
    assert description.refusal(module, card) == reason


@needs_hopper_kernels
@pytest.mark.parametrize("checkpoint", ["fp8-block", "compressed-channel", "modelopt-nvfp4"])
def test_hopper_has_tuned_kernels_for_experts(checkpoint):
    description, module, _ = expert_layer(checkpoint)
    os.environ["NARROWGEMM_ENGINES"] = "1"
    assert description.refusal(module, "h100") is None


@needs_hopper_kernels
@pytest.mark.parametrize(
    ("checkpoint", "weights", "is_taken"),
    [
        ("compressed-mxfp4", Weights("weight_packed", "weight_scale", packing="mxfp4"), True),
        ("modelopt-mxfp8", Weights("weight", "weight_scale", packing="mxfp8"), False),
        ("gptq", Weights("qweight", "scales", packing="gptq"), False),
    ],
)
def test_slow_formats_stay_with_the_engine_unless_forced(checkpoint, weights, is_taken):
    module = module_of(matrix(CHECKPOINTS[checkpoint], 256, 256)[0])
    description = Linear(weights, torch.bfloat16)
    assert description.refusal(module, "h100") is None
    os.environ["NARROWGEMM_ENGINES"] = "1"
    reason = "our kernels for them are slow in prefill, and --force is not given"
    assert description.refusal(module, "h100") == (None if is_taken else reason)


def test_the_summary_has_a_line_for_each_reason(caplog, tmp_path):
    os.environ[_environment.RECORD] = str(tmp_path / "record")
    summary = Summary("Engine 1.0")
    for _ in range(40):
        summary.note("fp8-block linear", None)
        summary.note("fp8-block expert", "a reason")
    summary.note("nvfp4 linear", None)
    summary.note("nvfp4 expert", "a reason")
    summary.publish()
    summary.publish(is_first_rank=False)
    assert caplog.messages == [
        "Engine 1.0: took 40 fp8-block linear layers, 1 nvfp4 linear layer",
        "Engine 1.0: left 40 fp8-block expert layers, 1 nvfp4 expert layer: a reason",
    ]
    assert (tmp_path / "record").read_text() == "fp8-block linear layers\nnvfp4 linear layers\n"


@pytest.mark.parametrize(
    ("hook", "fault"),
    [
        ({"json.gone:loads": ()}, "json.gone:loads is gone"),
        ({"json:gone": ()}, "json:gone is gone"),
        ({"json:loads": ("s", "text")}, "json:loads has no text"),
        ({"json:JSONDecoder": ("decode", "parse")}, "json:JSONDecoder has no parse"),
    ],
)
def test_a_moved_hook_is_reported_once(caplog, hook, fault):
    in_place = {"json:dumps": ("obj",), "json": ("load",), "narrowgemm:Settings": ("kernel",)}
    assert hooks_are_in_place("Engine 9", in_place) and not _environment.has_stood_aside()
    for _ in range(2):
        assert not hooks_are_in_place("Engine 9", in_place | hook)
    (line,) = caplog.messages
    assert line.startswith(f"Engine 9 keeps all its layers, because {fault}")
