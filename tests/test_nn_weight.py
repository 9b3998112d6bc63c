"""A quantised layer is a `Linear` to whatever reads it, derives from it, or calls it as a block."""

import copy

import pytest
import safetensors.torch
import torch
from torch.nn import Linear, Sequential
from torch.nn.functional import gelu, linear, silu

import families
import narrowgemm as ng
import tiny_models as tiny
from narrowgemm.nn import _mlp
from test_nn import KINDS, K, N, make


@pytest.mark.parametrize("kind", KINDS)
def test_the_weight_has_its_values_shape_and_dtype(device, kind):
    layer, values = make(kind, device)
    weight, x = layer.half().weight, torch.randn(3, K, device=device).half()
    assert isinstance(layer, Linear)
    assert (weight.shape, weight.dtype, weight.device.type) == ((N, K), torch.float16, device)
    for read in (weight * 1, weight.data.clone(), weight.T.contiguous().T, torch.cat([weight])):
        torch.testing.assert_close(read.cpu().double(), values, rtol=2**-11, atol=2**-24)
    assert torch.equal(weight[3, 5:9].float(), (weight * 1)[3, 5:9].float())
    assert torch.equal(linear(x, weight, layer.bias), layer(x))
    assert torch.equal(x @ weight.T, linear(x, weight))
    compiled = torch.compile(lambda: layer.weight * 1, fullgraph=True, backend="eager")
    assert torch.equal(compiled(), weight * 1)


@pytest.mark.parametrize(
    "statement",
    [
        "layer.weight.data += 1",
        "layer.weight.data = ones",
        "layer.weight = torch.nn.Parameter(ones)",
        "layer.weight[0] = 0",
        "layer.weight.view(-1)[:4].zero_()",
        "layer.weight.T.mul_(2)",
        "torch.add(ones, ones, out=layer.weight)",
        "layer.reset_parameters()",
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_write_to_the_weight_is_lost_in_silence(statement, mode):
    names = {"torch": torch, "layer": make("block")[0], "ones": torch.ones(N, K).bfloat16()}
    with mode(), pytest.raises(ng.UnsupportedError, match="no wide memory"):
        exec(statement, names)


class Scaled(Linear):
    def __init__(self):
        super().__init__(128, 128)
        self.scale = torch.nn.Parameter(torch.linspace(1, 9, 128))

    def forward(self, x, shift=0):
        return super().forward(x) * self.scale + shift


class Transposing(Linear):
    def forward(self, x):
        return (self.weight @ x.mT).mT.relu()


def test_a_derived_class_keeps_its_behaviour(device):
    torch.manual_seed(0)
    wide = Sequential(Scaled(), Transposing(128, 64)).to(device)
    model, x = ng.quantize_(copy.deepcopy(wide), "fp8-block"), torch.randn(5, 128, device=device)
    assert [isinstance(x, type(y)) for x, y in zip(model, wide, strict=True)] == [True, True]
    assert len(tiny.narrow_layers(model)) == 2
    assert tiny.distance(model(x).detach(), wide(x).detach()) < 0.06
    assert torch.equal(model[0](x, shift=2), model[0](x) + 2)
    twin = copy.deepcopy(model)
    twin[0].scale.data.zero_()
    twin.load_state_dict(model.state_dict())
    assert torch.equal(twin(x), model(x))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "int4", "fp8-block32", "fp8-tensor"])
def test_one_module_holds_shards_and_saves_any_format(device, format):
    torch.manual_seed(0)
    first, second = (ng.quantize(torch.randn(96, 256, device=device), format) for _ in range(2))
    layer, other = ng.nn.QuantizedLinear(first), ng.nn.QuantizedLinear(second)
    x = torch.randn(3, 256, device=device).bfloat16()
    other.load_state_dict(layer.float().state_dict())
    assert torch.equal(other(x), ng.linear(x, first, pow2_scales=format == "mxfp8"))
    for dim, start, stop in ((0, 7, 50), (1, 96, 224)):
        part = ng.nn.shard(layer, dim, start, stop)
        assert torch.equal(part.dequantize(), first.dequantize().narrow(dim, start, stop - start))


@pytest.fixture
def calls(monkeypatch):
    """The activation of each call of `mlp` by a model."""
    seen = []

    def watch(*arguments, **options):
        seen.append(options["activation"])
        return ng.mlp(*arguments, **options)

    monkeypatch.setattr(_mlp, "mlp", watch)
    return seen


def in_layers(block, x):
    """A hook makes the block call its layers."""
    with next(block.children()).register_forward_hook(lambda *_: None):
        return block(x)


@pytest.mark.parametrize(
    ("family", "format", "activation"),
    [
        ("llama", "fp8-block", "swiglu"),
        ("llama", "nvfp4", "swiglu"),
        ("gemma2", "fp8-channel", "geglu-tanh"),
        ("phi3", "fp8-block", "swiglu"),
        ("arcee", "nvfp4", "relu2"),
    ],
)
def test_a_block_is_one_call_with_one_copy_of_its_weights(
    device, calls, family, format, activation
):
    block = ng.quantize_(families.build(family), format).to(device).model.layers[0].mlp
    x = torch.randn(2, 3, 256, device=device).bfloat16()
    assert tiny.distance(block(x).float(), in_layers(block, x).float()) < 0.04
    assert [each.name for each in calls] == [activation]
    tensors = [*block.buffers(), block._call.gate_up.codes, block._call.gate_up.scale]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    assert sum(storages.values()) == sum(t.nbytes for t in block.buffers())


@pytest.mark.parametrize("format", tiny.FORMATS)
def test_the_layers_of_a_block_are_saved_apart(tmp_path, device, format):
    layers = ng.quantize_(tiny.build("llama"), format).to(device).model.layers
    block, other = (layer.mlp for layer in layers)
    safetensors.torch.save_model(block, tmp_path / "block")
    safetensors.torch.load_model(other, tmp_path / "block")
    x = torch.randn(3, 256, device=device).bfloat16()
    assert torch.equal(other(x), block(x))
    codes = next(iter(block.up_proj.state_dict().values()))
    assert codes.data_ptr() == block.up_proj.operand.codes.data_ptr()


def test_a_block_follows_its_layers(calls):
    block, other = (layer.mlp for layer in ng.quantize_(tiny.build("llama"), "nvfp4").model.layers)
    x, address = torch.randn(3, 256).bfloat16(), block.gate_proj.operand.codes.data_ptr()
    assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))
    block.to(torch.bfloat16).load_state_dict(other.state_dict())
    assert block.gate_proj.operand.codes.data_ptr() == address
    assert torch.equal(block(x), other(x))
    with block.up_proj.register_forward_hook(lambda *_: torch.zeros(3, 384).bfloat16()):
        assert not block(x).any()
    block.act_fn = torch.nn.ReLU()
    assert torch.equal(block(x), block.down_proj(block.gate_proj(x).relu() * block.up_proj(x)))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.down(silu(m.gate(x)) * m.up(x)) * 1.01,
        lambda m, x: m.down(silu(m.gate(x)) * m.up(x)) + x,
        lambda m, x: m.down(silu(m.gate(x)) * m.up(x * 2)),
        lambda m, x: m.down(silu(m.gate(x)).clamp(max=500) * m.up(x)),
        lambda m, x: m.down(gelu(m.gate(x)) * m.up(x).flip(-1)),
        lambda m, x: m.down(silu(m.gate(x.mul_(2))) * m.up(x)),
    ],
)
def test_a_block_that_is_another_function_is_left_alone(forward):
    def fused(forward):
        block = type("Block", (torch.nn.Module,), {"forward": forward})().eval()
        block.up, block.down, block.gate = (Linear(128, 128, bias=False) for _ in range(3))
        layers = ng.quantize_(Sequential(block.up, block.down, block.gate), "fp8-block")
        block.up, block.down, block.gate = layers
        _mlp.fuse(block)
        return getattr(block, "_layer_names", None)

    assert fused(lambda m, x: m.down(m.up(x) * silu(m.gate(x)))) == ["gate", "up", "down"]
    assert fused(forward) is None


@pytest.mark.parametrize("format", ["fp8-block", "fp8-channel", "mxfp8"])
@pytest.mark.parametrize("part", ["self_attn", "mlp.experts"])
def test_a_wide_state_dict_is_never_taken_for_codes(part, format):
    model = ng.quantize_(tiny.build("moe", 1), format, readers=["narrowgemm"])
    expected, state = tiny.logits(model), copy.deepcopy(model.state_dict())
    wide = {key: x for key, x in tiny.build("moe", 1).state_dict().items() if part in key}
    report = model.load_state_dict(wide, strict=False)
    assert any(part in key and "scale" in key for key in report.missing_keys)
    with pytest.raises(ng.InvalidArgumentError, match=f"{part}.* are no .* codes"):
        model.load_state_dict(state | wide)
    assert torch.equal(tiny.logits(model), expected)
    if format != "mxfp8":  # Codes that were only cast are still codes.
        model.load_state_dict(state | {key: state[key].bfloat16() for key in wide})
        assert torch.equal(tiny.logits(model), expected)
