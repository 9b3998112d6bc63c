"""The quantised modules, their shards, and `quantize_`."""

import copy
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import Linear, Sequential

import narrowgemm as ng
from graphs import capture
from narrowgemm import _checker
from narrowgemm._expert_checker import LayerReference

N, K = 200, 336
KINDS = ("block", "block-static", "64x64", "32x256", "channel", "tensor-static", "w4a16", "w4a4")
BLOCKS = {
    "64x64": (64, 64),
    "32x256": (32, 256),
    "channel": (1, 4096),
    "tensor-static": (4096,) * 2,
}


def make(kind, device="cpu", n=N, k=K, seed=0):
    """A layer of random codes and scales, and its weight in FP64."""
    torch.manual_seed(seed)
    bias = torch.randn(n).bfloat16()
    if kind.startswith("w4"):
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8)
        scale = torch.randint(0x30, 0x50, (n, k // 16), dtype=torch.uint8)
        divisor, static = torch.tensor(50.0 + seed), torch.tensor(512.0) if kind == "w4a4" else None
        layer = ng.nn.Nvfp4Linear(
            codes, scale.view(torch.float8_e4m3fn), divisor, bias, input_global_scale=static
        )
        return layer.to(device), _checker.decode_nvfp4(codes, scale) / divisor
    rows, columns = block = BLOCKS.get(kind, (128, 128))
    codes = torch.randn(n, k).to(torch.float8_e4m3fn)
    scale = torch.rand(-(-n // rows), -(-k // columns)) + 0.1
    # Small enough to clip, so that dynamic scales could not pass for it.
    static = torch.tensor(2.0**-8) if kind.endswith("static") else None
    if kind in ("channel", "tensor-static"):
        layer = ng.nn.Fp8ScaledLinear(codes, scale, bias, input_scale=static)
    else:
        layer = ng.nn.Fp8BlockLinear(codes, scale, bias, input_scale=static, block_size=block)
    each = scale.double()[torch.arange(n) // rows][:, torch.arange(k) // columns]
    return layer.to(device), codes.double() * each


def as_quantized(kind, x):
    """The values that the layer should multiply in place of `x`."""
    if kind == "w4a16":
        return (x.bfloat16() if x.dtype == torch.float32 else x).double()
    if kind == "w4a4":
        return _checker.decode_nvfp4(*ng.quantize_nvfp4(x, 512.0, layout="linear")) / 512
    if kind.endswith("static"):
        return (x.float() * 256).clamp(-448, 448).to(torch.float8_e4m3fn).double() / 256
    runs = x.float().split({"channel": x.shape[1], "64x64": 32}.get(kind, 128), dim=1)
    scales = [run.abs().amax(1, keepdim=True) / 448 for run in runs]
    pairs = zip(runs, scales, strict=True)
    return torch.cat([(run / s).to(torch.float8_e4m3fn).double() * s for run, s in pairs], dim=1)


def assert_right(out, x, weight, bias):
    reference = _checker.Reference(x, weight, bias=None if bias is None else bias.cpu())
    sum_error = _checker.FP8_TENSOR_CORES if out.is_cuda else _checker.FP32_SUMS
    verdict = reference.check(out.cpu(), sum_error)
    assert verdict.passed, verdict


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", KINDS)
def test_every_element_is_right(device, kind, dtype):
    layer, weight = make(kind, device)
    x = torch.randn(2, 5, K).to(dtype)
    out = layer(x.to(device))
    assert (out.shape, out.dtype) == ((2, 5, N), dtype)
    assert_right(out.view(10, N), as_quantized(kind, x.view(10, K)), weight, layer.bias)
    torch.testing.assert_close(layer.dequantize().cpu(), weight.float(), rtol=1e-6, atol=0)
    assert layer(x[:, :0].to(device)).shape == (2, 0, N)
    assert layer(x[0, 0].to(device)).shape == (N,)


@pytest.mark.parametrize("kind", KINDS)
def test_casts_spare_codes_and_scales_and_state_dict_carries_them(device, kind):
    layer, _ = make(kind)
    before = copy.deepcopy(layer.state_dict())
    layer.half().to(device, torch.bfloat16).float()
    assert layer.bias.dtype == torch.float32
    for name, tensor in layer.state_dict().items():
        assert name == "bias" or tensor.dtype == before[name].dtype
        assert torch.equal(tensor.cpu().float(), before[name].float())

    x = torch.randn(3, K, device=device)
    other, empty = make(kind, device, seed=1)[0], make(kind, "meta", seed=1)[0]
    assert not torch.equal(other(x), layer(x))
    other.load_state_dict(layer.state_dict())
    empty.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(other(x), layer(x))
    assert torch.equal(empty(x), layer(x))


def make_experts(kind, device):
    """Four experts, and a function that gives each one's weights in FP64."""
    torch.manual_seed(0)
    gate_up = ng.quantize_fp8(torch.randn(4, 384, 256) / 16, "block")
    down = ng.quantize_fp8(torch.randn(4, 256, 192) / 14, "block")
    module = ng.nn.Fp8Experts(*gate_up, *down)
    if kind == "linear":
        first, last = (list(map(ng.nn.Fp8BlockLinear, *stack)) for stack in (gate_up, down))
        module = ng.nn.LinearExperts([[layer] for layer in first], last)

    def weights_of(e):
        return [_checker.decode_blocks(w[e], s[e], (128, 128)) for w, s in (gate_up, down)]

    return module.to(device), weights_of


def route(seed, device):
    """Tokens with their experts. 4 is no expert, and repeats count twice."""
    torch.manual_seed(seed)
    tensors = torch.randn(6, 256).bfloat16(), torch.randint(5, (6, 2)), torch.rand(6, 2)
    return [tensor.to(device) for tensor in tensors]


@pytest.mark.parametrize("mode", ["eager", "graph", "compiled"])
@pytest.mark.parametrize("kind", ["fused", "linear"])
def test_experts_are_right(device, kind, mode):
    module, weights_of = make_experts(kind, device)
    run = torch.compile(module, fullgraph=True, backend="eager") if mode == "compiled" else module
    inputs = route(0, device)
    out = run(*inputs)
    replay = capture(lambda: out.copy_(run(*inputs)), device if mode == "graph" else "cpu")
    x, ids, weights = route(1, "cpu")
    for target, source in zip(inputs, (x, ids, weights), strict=True):
        target.copy_(source)
    replay()
    reference = LayerReference(as_quantized("block", x), ids, weights, 4, weights_of)
    assert reference.fault(out.cpu()) is None


def test_compiled_and_captured_layers_give_the_eager_bits(device):
    layers = [make(kind, device)[0] for kind in KINDS]

    def run(x):
        return torch.cat([layer(x) for layer in layers], dim=1)

    x = torch.randn(5, K, device=device).bfloat16()
    out = run(x)
    assert torch.equal(torch.compile(run, fullgraph=True, backend="aot_eager")(x), out)
    replay = capture(lambda: out.copy_(run(x)), device)
    x.normal_()
    replay()
    assert torch.equal(out, run(x))


@pytest.mark.parametrize("kind", [*KINDS, "fused", "linear"])
def test_a_backward_pass_raises(kind):
    module = make(kind)[0] if kind in KINDS else make_experts(kind, "cpu")[0]
    x, *rest = [torch.randn(2, K)] if kind in KINDS else route(0, "cpu")
    out = module(x.requires_grad_(), *rest)
    with pytest.raises(RuntimeError, match="for inference and have no gradient"):
        (out.sum() + x.sum()).backward()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dim", "edges"),
    [(0, [0, 64, 256, 832]), (1, [0, 64, 256, 832]), (0, [0, 7, 150]), (1, [0, 48, 208])],
)
def test_shards_keep_their_values_wherever_they_are_cut(device, kind, dim, edges):
    layer, weight = make(kind, device, *([edges[-1], K] if dim == 0 else [N, edges[-1]]))
    for start, stop in itertools.pairwise(edges):
        part = ng.nn.shard(layer, dim, start, stop)
        values = weight.narrow(dim, start, stop - start)
        assert torch.equal(part.dequantize(), layer.dequantize().narrow(dim, start, stop - start))
        assert all(b.untyped_storage().nbytes() == b.nbytes for b in part.buffers())
        # Each of these is exact in FP8 however the activations are grouped.
        x = torch.randn(3, values.shape[1]).sign()
        bias = layer.bias[start:stop] if dim == 0 else None if start else layer.bias
        assert_right(part(x.to(device)), as_quantized(kind, x), values, bias)
        again = ng.nn.shard(part, dim, 0 if stop - start < 32 else 16, stop - start)
        assert torch.equal(
            again.dequantize().flip(0, 1)[:3, :3], part.dequantize().flip(0, 1)[:3, :3]
        )


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("width", [64, 192, 576])
def test_shards_that_cut_a_block_run_on_the_tuned_kernels(width, dim):
    part = ng.nn.shard(make("block", "cpu", 1152, 1152)[0], dim, width, 2 * width)
    assert (part.block_size, part.offset[dim]) == ((128, 128), 64)
    for m in (1, 16, 512):
        x = ng.quantize_fp8(torch.zeros(m, part.in_features), "group")
        operands = (*x, part.operand.codes, part.weight_scale_inv)
        plan = ng.explain(ng.fp8_block_gemm, *operands, w_offset=part.offset, device="h100")
        assert plan.kernel.startswith("sm90_")


def test_the_example_runs_on_two_gloo_ranks():
    example = Path(__file__).parents[1] / "examples" / "tensor_parallel_mlp.py"
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [sys.executable, *command, "--nproc-per-node", "2", example],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "held 192:384" in done.stdout


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda layer: layer(torch.zeros(2, 7)), r"x has shape \[2, 7\]"),
        (lambda layer: ng.nn.shard(layer, 2, 0, 1), "dim is 2"),
        (lambda layer: ng.nn.shard(layer, 0, 8, N + 1), "stop <= 200"),
        (lambda layer: ng.nn.shard(layer, 1, 8, 64), "multiples of 16"),
        (lambda _: ng.nn.shard(make("w4a16")[0], 1, 0, 24), "multiples of 16"),
        (lambda _: ng.nn.shard(Linear(4, 4), 0, 0, 1), "layer is a Linear"),
        (lambda layer: ng.nn.Fp8BlockLinear(layer.weight_codes, torch.ones(3, 2)), r"be \[2, 3\]"),
        (lambda layer: ng.nn.Fp8ScaledLinear(layer.weight, torch.ones(1)), "float8"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(RuntimeError, match=words):
        call(make("block")[0])


def test_a_module_leaves_the_settings_alone(device):
    before = ng.settings()
    layer = make("block")[0].to(device)
    layer(torch.randn(3, layer.in_features, device=device).bfloat16())
    assert ng.settings() == before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("format", ["fp8-block", "fp8-channel", "nvfp4"])
def test_quantize_rounds_each_weight_to_a_neighbour(device, format, dtype):
    torch.manual_seed(0)
    twice = Linear(144, 144)
    model = Sequential(Linear(40, 144), twice, twice, Linear(144, 16), Linear(16, 4))
    weight = twice.weight.data
    weight[:128, :128], weight[3], weight[4] = 0, 0, weight[4] * 1e-3
    torch.nn.init.zeros_(model[4].weight)
    weight = model.to(device, dtype)[1].weight.float()
    assert ng.quantize_(model, format, skip=["3"]) is model
    assert [type(layer) is Linear for layer in model] == [format == "nvfp4", 0, 0, 1, 0]
    assert model[1] is model[2]
    assert not model[4].dequantize().any()
    error = (model[1].dequantize() - weight).abs()
    if format == "nvfp4":
        largest = weight.abs().unflatten(1, (-1, 16)).amax(2).repeat_interleave(16, 1)
        assert (error <= largest / 5).all()
    else:
        assert (error <= weight.abs() / 16 + 2e-7).all()


def test_quantize_changes_nothing_if_it_refuses():
    model = Sequential(Linear(16, 16), Linear(16, 16))
    model[1].weight.data[3, 3] = torch.nan
    for options, words in [
        ({}, "1 holds NaN"),
        ({"format": "int3"}, "format is 'int3'"),
        ({"skip": ["mpl"]}, "'mpl' to skip matches no"),
        ({"skip": ["*"]}, "no layer to quantise"),
    ]:
        with pytest.raises(ValueError, match=words):
            ng.quantize_(model, **options)
        assert type(model[0]) is Linear
    with pytest.raises(ValueError, match="already quantised"):
        ng.quantize_(ng.quantize_(Sequential(Linear(16, 16))))
