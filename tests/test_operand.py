"""`ng.Operand` and `ng.quantize`, alone and under torch's compiler, exporter and containers."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

import narrowgemm as ng
import nvfp4_reference
import quantize_reference
from graphs import capture
from matmul_cases import BF16, random_operand
from narrowgemm._checker import FP8_TENSOR_CORES, Reference, decode_blocks
from narrowgemm._formats import FORMATS
from operands import FP8, bits, pack_ue8m0

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

# test_micro_scaled.py has the others.
every_format = pytest.mark.parametrize(
    "format", [name for name, row in FORMATS.items() if row.scales in ("float32", "e4m3")]
)
PAIRS = [("fp8-group", "fp8-block"), ("fp8-tensor", "fp8-channel"), ("nvfp4", "nvfp4")]
every_pair = pytest.mark.parametrize(("x_format", "w_format"), PAIRS)


def draw(format, *shape, device="cpu", seed=0, **options):
    return random_operand(format, shape, torch.Generator().manual_seed(seed), device, **options)


def gaussian(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(device)


def assert_values(operand, values):
    assert operand.shape == values.shape
    torch.testing.assert_close(operand.dequantize().double(), values, rtol=2**-22, atol=0)


def assert_same(operand, expected):
    assert type(operand) is ng.Operand and repr(operand) == repr(expected)
    for part, wanted in zip(*map(pytree.tree_leaves, (operand, expected)), strict=True):
        assert part.dtype == wanted.dtype and torch.equal(bits(part), bits(wanted))


@every_format
@pytest.mark.parametrize("shape", [(130, 272), (3, 5, 144), (2, 2, 5, 32)], ids=str)
def test_an_operand_means_its_values(device, format, shape):
    operand, values = draw(format, *shape, device=device)
    assert_values(operand, values)
    assert (operand.ndim, len(operand), operand.device) == (len(shape), shape[0], values.device)
    assert torch.equal(operand.dequantize(BF16), operand.dequantize().to(BF16))


@every_format
def test_each_matrix_is_quantised_as_the_definition_says(device, format):
    x = gaussian(3, 130, 272) * torch.tensor([1e-3, 0, 50]).view(3, 1, 1)
    stack = ng.quantize(x.to(device), format)
    for matrix, part in zip(x, stack, strict=True):
        if format == "nvfp4":
            amax = float(matrix.abs().max())
            divisor = torch.tensor(2688 / amax if amax else 1.0)
            codes, linear = nvfp4_reference.quantize(matrix, divisor)
            scale = nvfp4_reference.tile(linear, "128x4")
            wanted = ng.Operand(codes, scale, format, global_scale=divisor, scale_layout="128x4")
        else:
            size = 32 if format.endswith("32") else 128
            parts = quantize_reference.quantize(matrix, FORMATS[format].granularity, size)
            wanted = ng.Operand(*parts, format)
        assert_same(part.to("cpu"), wanted)
        assert_same(ng.quantize(matrix.to(device), format).to("cpu"), wanted)


@every_format
@pytest.mark.parametrize("shape", [(32,), (0, 32), (2, 0, 32), (0, 3, 32), (4, 0)], ids=str)
def test_vectors_and_empty_tensors(format, shape):
    x = gaussian(*shape)
    if format.startswith("fp8-block") and len(shape) == 1:
        with pytest.raises(ng.InvalidArgumentError, match=r"should be \[..., R, K\]"):
            ng.quantize(x, format)
        return
    made = ng.quantize(x, format)
    extras = {"global_scale": made.global_scale, "scale_layout": made.scale_layout}
    assert_same(ng.Operand(made.codes, made.scale, format, **extras), made)
    torch.testing.assert_close(made.dequantize(), x, rtol=0.25, atol=0.2)


def test_given_scales_are_kept(device):
    x, divisors = gaussian(2, 5, 64, device=device), torch.tensor([30.0, 500], device=device)
    made = ng.quantize(x, "nvfp4", global_scale=divisors, scale_layout="linear")
    codes, linear = nvfp4_reference.quantize(x, divisors[:, None].expand(2, 5))
    assert torch.equal(made.codes.cpu(), codes) and torch.equal(
        bits(made.scale).cpu(), bits(linear)
    )
    assert_same(ng.quantize(x[0], "nvfp4", global_scale=30), made[0].to_layout("128x4"))
    static = ng.quantize(x, "fp8-tensor", scale=divisors[:1])
    assert torch.equal(static.dequantize(), (x / divisors[:1]).to(FP8).float() * 30)
    assert (ng.quantize(x, "fp8-group", pow2_scales=True).scale.frexp().mantissa == 0.5).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_matrix_alone(device, value):
    x = gaussian(2, 3, 32, device=device)
    clean = ng.quantize(x, "nvfp4")
    x[0, 1, 2] = value
    made = ng.quantize(x, "nvfp4")
    assert not made[0].dequantize()[1, 2].isfinite()
    assert_same(made[1], clean[1])


@pytest.mark.parametrize("format", ["fp8-block", "fp8-group"])
@pytest.mark.parametrize("scales", ["float", "e8m0", "packed"])
def test_a_shard_may_start_inside_a_block(device, format, scales):
    height = FORMATS[format].extent[0]
    codes = draw(format, 384, 640)[0].codes
    exponents = torch.randint(120, 130, (384 // height, 5), dtype=torch.uint8)
    whole = exponents.view(torch.float8_e8m0fnu)
    values = decode_blocks(codes, whole.float(), (height, 128))[192:, 64:600].to(device)
    own = whole[192 // height :]
    own = {"float": own.float(), "e8m0": own, "packed": pack_ue8m0(own.view(torch.uint8))}[scales]
    shard = ng.Operand(codes[192:, 64:600].contiguous(), own, format, offset=(192, 64)).to(device)
    assert_values(shard, values)
    x, tokens = draw("fp8-group", 3, 536, device=device)
    verdict = Reference(tokens, values).check(ng.matmul(x, shard), FP8_TENSOR_CORES)
    assert verdict.passed, verdict


@pytest.mark.parametrize("layout", nvfp4_reference.LAYOUTS)
def test_a_layout_travels_with_its_scales(layout):
    operand, values = draw("nvfp4", 128, 64, layout=layout)
    for other in nvfp4_reference.LAYOUTS:
        assert_values(operand.to_layout(other), values)
    codes, scale = ng.quantize_nvfp4(values.float(), 1.0, layout=layout)
    other = "8x4" if layout == "linear" else "linear"
    with pytest.raises(ng.InvalidArgumentError, match=f'written in the "{layout}" layout'):
        ng.Operand(codes, scale, "nvfp4", global_scale=1.0, scale_layout=other)


@every_format
def test_stacks_are_indexed_and_joined(device, format):
    stack, values = draw(format, 4, 9, 48, device=device)
    chosen = torch.tensor([3, 0], device=device)
    for index in (2, -1, slice(1, 3), slice(None, None, 2), [1, 1], chosen, chosen[0]):
        assert_values(stack[index], values[index])
    assert stack[1:].codes.data_ptr() == stack.codes[1].data_ptr()
    assert_same(ng.Operand.stack(stack), stack)
    with pytest.raises(ng.InvalidArgumentError, match=r"operands\[1\] .* like the first"):
        ng.Operand.stack([stack[0], draw(format, 10, 48, device=device)[0]])
    for operand, index in ((stack[0], 0), (stack, (0, 0))):
        with pytest.raises(ng.InvalidArgumentError, match="only a stack"):
            operand[index]


def test_it_moves_and_is_neither_cast_nor_changed(device):
    operand, values = draw("nvfp4", 2, 9, 48)
    assert_values(operand.to(device), values.to(device))
    assert [x.device.type for x in pytree.tree_leaves(operand.to("meta"))] == ["meta"] * 3
    assert repr(operand) == "Operand('nvfp4', shape=[2, 9, 48], scale_layout='128x4', device='cpu')"
    assert operand.nbytes == 2 * (9 * 24 + 128 * 4 + 4)
    for target in (torch.float16, values):
        with pytest.raises(ng.InvalidArgumentError, match="never cast"):
            operand.to(target)
    with pytest.raises(dataclasses.FrozenInstanceError):
        operand.format = "fp8-block"


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("fp8-block", {"format": "fp8"}, """format is 'fp8'; it should be "fp8-block", """),
        ("fp8-block", {"format": "fp8-group"}, r"scale has shape \[2, 1, 2\].* be \[2, 9, 2\]"),
        ("fp8-block", {"format": "nvfp4"}, "codes has dtype torch.float8_e4m3fn"),
        ("fp8-block", {"scale": torch.ones(2, 1, 2).half()}, "scale has dtype torch.float16"),
        ("fp8-block", {"scale": torch.ones(2, 1, 2, device="meta")}, "scale is on meta"),
        ("fp8-block", {"scale": 1.0}, "scale is a float"),
        ("fp8-block", {"offset": (0, 16)}, "offset is"),
        ("fp8-block", {"offset": (0, 64)}, r"scale has shape .* should be \[2, 1, 3\]"),
        ("fp8-block", {"global_scale": 2.0}, "global_scale is given"),
        ("fp8-channel", {"scale": torch.ones(9)}, r"scale has shape \[9\]"),
        ("fp8-tensor", {"scale": torch.ones(2, 9)}, r"scale has shape \[2, 9\]"),
        ("nvfp4", {"scale_layout": None}, "scale_layout is None"),
        ("nvfp4", {"scale_layout": "linear"}, r"scale has shape \[2, 128, 16\]"),
        ("nvfp4", {"scale": torch.ones(2, 16, 128).byte().mT}, "scale has strides"),
        ("nvfp4", {"global_scale": None}, "global_scale is None"),
        ("nvfp4", {"global_scale": 0.0}, "global_scale is 0.0"),
        ("nvfp4", {"global_scale": torch.ones(3)}, r"global_scale has shape \[3\]"),
        ("nvfp4", {"codes": torch.ones(2, 9, 12).byte()}, "codes has K = 24"),
    ],
)
def test_a_wrong_part_is_named(format, change, message):
    with pytest.raises(ng.InvalidArgumentError, match=message):
        dataclasses.replace(draw(format, 2, 9, 256)[0], **change)


@pytest.mark.parametrize(
    ("format", "keywords", "message"),
    [
        ("nvfp4", {"x": torch.ones(2, 24)}, "x has K = 24"),
        ("nvfp4", {"x": torch.ones(2, 32).double()}, "x has dtype torch.float64"),
        ("nvfp4", {"scale_layout": "tiled"}, "scale_layout is 'tiled'"),
        ("nvfp4", {"pow2_scales": True}, "pow2_scales is given"),
        ("fp8-block", {"global_scale": 1.0}, "global_scale is given"),
        ("fp8-token", {"scale": torch.ones(1)}, "scale is given"),
    ],
)
def test_a_wrong_request_is_named(format, keywords, message):
    with pytest.raises(ng.InvalidArgumentError, match=message):
        ng.quantize(**{"x": torch.ones(2, 32), "format": format} | keywords)


@every_format
def test_copies_and_containers_keep_it(device, format):
    operand = ng.quantize(gaussian(2, 9, 48, device=device), format)
    file = io.BytesIO()
    torch.save(operand, file)
    file.seek(0)
    leaves, spec = pytree.tree_flatten({"w": operand})
    twins = [
        copy.deepcopy(operand),
        pickle.loads(pickle.dumps(operand)),
        torch.load(file, weights_only=True),
        pytree.tree_map(torch.clone, operand),
    ]
    for twin in twins:
        assert_same(twin, operand)
        assert twin.codes.data_ptr() != operand.codes.data_ptr()
    spec = pytree.treespec_loads(pytree.treespec_dumps(spec))
    assert_same(pytree.tree_unflatten(leaves, spec)["w"], operand)


class Layer(torch.nn.Module):
    """It holds an operand, takes one, makes some and returns one."""

    def __init__(self, x_format, w):
        super().__init__()
        self.x_format, self.w = x_format, w

    def forward(self, x, stack):
        hidden = ng.quantize(ng.matmul(ng.quantize(x, self.x_format), self.w), self.x_format)
        return hidden, ng.matmul(hidden, stack[1])


def layer_of(device, x_format, w_format):
    w, stack = (gaussian(*shape, device=device) for shape in ((64, 160), (2, 24, 64)))
    return Layer(x_format, ng.quantize(w, w_format)), ng.quantize(stack, w_format)


def assert_like_eager(function, layer, *arguments):
    (hidden, out), expected = function(*arguments), layer(*arguments)
    assert_same(hidden, expected[0])
    assert torch.equal(out, expected[1])


@every_pair
def test_one_compiled_graph_serves_every_batch(device, x_format, w_format):
    torch.compiler.reset()
    layer, stack = layer_of(device, x_format, w_format)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_like_eager(compiled, layer, gaussian(5, 160, device=device), stack)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(compiled, layer, gaussian(41, 160, device=device), stack)


def test_inductor(device):
    torch.compiler.reset()
    layer, stack = layer_of(device, "nvfp4", "nvfp4")
    compiled = torch.compile(layer, fullgraph=True)
    assert_like_eager(compiled, layer, gaussian(2, 5, 160, device=device), stack)


def test_compiled_code_builds_operands_and_notices_another_layout(device):
    def rebuild(x, w):
        extras = {"global_scale": w.global_scale, "scale_layout": w.scale_layout}
        twin = ng.Operand(w.codes, w.scale, w.format, **extras).to(device)
        return ng.Operand.stack([twin, w]), ng.matmul(x, twin), twin.dequantize()

    torch.compiler.reset()
    compiled = torch.compile(rebuild, fullgraph=True, backend="aot_eager")
    x = gaussian(3, 64, device=device).to(BF16)
    for layout in ("128x4", "linear"):  # At this size, their scales have one shape.
        w = draw("nvfp4", 128, 64, device=device, layout=layout, strides=None)[0]
        stack, out, values = compiled(x, w)
        assert_same(stack[0], w)
        assert torch.equal(out, ng.matmul(x, w)) and torch.equal(values, w.dequantize())


@every_pair
def test_export(device, x_format, w_format):
    layer, stack = layer_of(device, x_format, w_format)
    program = torch.export.export(layer, (gaussian(5, 160, device=device), stack))
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    other = ng.quantize(stack.dequantize().flip(0), w_format)
    for each in (program, torch.export.load(file)):
        assert_like_eager(each.module(), layer, -gaussian(5, 160, device=device), other)


@every_pair
def test_a_replay_finds_new_scales(device, x_format, w_format):
    layer, stack = layer_of(device, x_format, w_format)
    x = gaussian(5, 160, device=device)
    out = layer(x, stack)[1]
    replay = capture(lambda: out.copy_(layer(x, stack)[1]), device)
    x.mul_(1000)
    replay()
    assert torch.equal(out, layer(x, stack)[1])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_runs_over_a_stack(device):
    stack, _ = draw("nvfp4", 3, 9, 48, device=device)
    x = gaussian(3, 4, 48, device=device).to(BF16)
    out = torch.func.vmap(ng.matmul)(x, stack)
    assert torch.equal(out, torch.stack(list(map(ng.matmul, x, stack))))
