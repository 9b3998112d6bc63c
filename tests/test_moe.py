"""`ng.moe` in each format, against FP64 and against a plain loop over the experts."""

import copy
import dataclasses
from dataclasses import dataclass

import pytest
import torch

import narrowgemm as ng
import quantize_reference
from graphs import capture
from matmul_cases import BF16, FP16, FP32, PAIRS, on_each_family, random_operand
from narrowgemm._expert_checker import LayerReference
from operands import FP8, Guarded, lay_out

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

FORMATS = ["bf16", "fp16", "channel", "tensor", "block", "group", "w4_bf16", "w4_fp16"]
FORMATS += ["block32", "group32", "mx_bf16", "int4_fp16"]
KINDS = ("bf16", "channel", "block", "w4_bf16")
BLOCKINGS = {"fp8-token": ("row", 128), "fp8-group": ("group", 128), "fp8-group32": ("group", 32)}


@dataclass
class Layer:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    stacks: tuple
    values: tuple
    inner: object  # The format in which activations meet the weights.

    def run(self, **keywords):
        return ng.moe(self.x, self.ids, self.weights, *self.stacks, **keywords)

    def reference(self):
        if self.inner in BLOCKINGS:
            blocking = BLOCKINGS[self.inner]
            parts = quantize_reference.quantize(self.x.cpu(), *blocking)
            x, inner = quantize_reference.dequantize(*parts, *blocking).to(self.x.device), FP8
        else:
            x, inner = self.x.to(self.inner), self.inner
        gate_up, down = self.values
        routing = self.ids, self.weights
        return LayerReference(x, *routing, len(down), lambda e: (gate_up[e], down[e]), inner)

    def assert_right(self, out):
        assert self.reference().fault(out) is None

    def in_a_loop(self):
        rows = self.x.new_zeros(*self.ids.shape, self.x.shape[1], dtype=FP32)
        for expert, (gate_up, down) in enumerate(zip(*self.stacks, strict=True)):
            tokens, choices = (self.ids == expert).nonzero(as_tuple=True)
            rows[tokens, choices] = ng.mlp(self.x[tokens], gate_up, down).float()
        return sum((rows * self.weights.unsqueeze(2)).unbind(1))


def make(device, pair, tokens, top_k=3, experts=5, hidden=288, width=160, dtype=None):
    """Ids repeat within a token, and some are outside the experts."""
    inner, format, _ = PAIRS[pair]
    inner = "fp8-token" if inner == "fp8-tensor" else inner
    random = torch.Generator().manual_seed(tokens)
    stacks = [
        random_operand(format, (experts, n, k), random, device, gain=k**-0.5)
        for n, k in ((2 * width, hidden), (hidden, width))
    ]
    x = torch.randn(tokens, hidden, generator=random).to(dtype or (FP16 if inner == FP16 else BF16))
    ids = torch.randint(-1, experts + 1, (tokens, top_k), generator=random)
    weights = torch.randn(tokens, top_k, generator=random)
    return Layer(
        x.to(device), ids.to(device), weights.to(device), *zip(*stacks, strict=True), inner
    )


SHAPES = {
    "one_token": {"tokens": 1, "top_k": 8},
    "decode": {"tokens": 33},
    "one_expert": {"tokens": 300, "top_k": 1, "experts": 1, "width": 32},
    "ragged": {"tokens": 7, "hidden": 144, "width": 48},
    "many_experts": {"tokens": 40, "experts": 300, "hidden": 32, "width": 32},
    "no_tokens": {"tokens": 0},
}


@pytest.mark.parametrize("pair", FORMATS)
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(device, pair, name):
    sizes = SHAPES[name]
    if name == "ragged" and PAIRS[pair][2] == "w4_gemm":
        sizes = sizes | {"hidden": 96, "width": 96}
    layer = make(device, pair, **sizes)
    out = layer.run()
    assert (out.shape, out.dtype) == (layer.x.shape, layer.x.dtype)
    layer.assert_right(out)
    assert torch.equal(layer.run(), out)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 128, 1024])
def test_nvfp4_at_a_models_sizes(tokens):
    layer = make("cuda", "w4_bf16", tokens, top_k=4, experts=6, hidden=2048, width=768)
    layer.assert_right(layer.run())


@on_each_family(*KINDS, "w4_fp16")
def test_every_kernel_takes_the_routing(family, pair):
    layer = make(family.device, pair, 150 if family.device == "cuda" else 9)
    candidates = ng.explain(layer.run).candidates
    kernels = {each.kernel for each in candidates if each.kernel.startswith(family.name)}
    if not kernels:
        pytest.skip(f"{family.name} does not run here")
    reference = layer.reference()
    faults = {kernel: reference.fault(layer.run(kernel=kernel)) for kernel in kernels}
    assert not {kernel: fault for kernel, fault in faults.items() if fault}


@pytest.mark.parametrize("pair", FORMATS)
def test_it_rounds_as_a_loop_of_dense_calls_does(device, pair):
    ng.configure(batch_invariant=True)
    layer = make(device, pair, 40)
    out, expected = layer.run(out=torch.empty_like(layer.x, dtype=FP32)), layer.in_a_loop()
    assert torch.equal(out, expected)


def test_the_16_bit_reference_rejects_a_global_scale_that_is_a_little_off():
    layer = make("cpu", "w4_bf16", 9)
    layer.stacks[1].global_scale[2] *= 1.03
    assert layer.reference().fault(layer.run())


@pytest.mark.memcheck
@pytest.mark.parametrize("pair", ["bf16", "channel", "w4_bf16"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("layout", ["padded", "odd_transposed"])
def test_types_and_strides(device, pair, dtype, layout):
    layer = make(device, pair, 9, dtype=dtype)
    if pair == "w4_bf16" and dtype == FP16:
        layer.inner = FP16
    layer.x = lay_out(layer.x, layout, device)
    layer.ids = lay_out(layer.ids.int(), layout, device)
    guarded = Guarded(1, layer.x.shape, dtype, layout, device)
    layer.assert_right(layer.run(out=guarded.matrices[0]))
    assert not guarded.stray_writes().any()


@pytest.mark.parametrize("pair", KINDS)
def test_nan_and_other_ids_reach_no_token_but_their_own(device, pair):
    layer = make(device, pair, 20)
    limits = torch.iinfo(torch.int64)
    layer.ids[0], layer.ids[7] = torch.tensor([limits.min, limits.max, 2**32 + 1]), 2
    clean = layer.run()
    layer.weights[(layer.ids < 0) | (layer.ids >= 5)] = torch.nan
    layer.x[0], layer.x[7, 100] = torch.nan, torch.nan
    out = layer.run()
    assert (out[0] == 0).all() and out[7].isnan().all()
    out[7] = clean[7]
    assert torch.equal(out, clean)


@pytest.mark.parametrize("pair", KINDS)
def test_shards_of_the_experts_add_up(device, pair):
    layer = make(device, pair, 20, dtype=FP32)
    parts = [
        dataclasses.replace(layer, stacks=[w[part] for w in layer.stacks]).run(first_expert=start)
        for start, part in ((0, slice(2)), (2, slice(2, None)))
    ]
    layer.assert_right(sum(parts))


@pytest.mark.memcheck
@pytest.mark.parametrize("pair", KINDS)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_map_of_any_values_gives_the_bits_of_local_ids(device, pair, dtype):
    layer, limits = make(device, pair, 40), torch.iinfo(dtype)
    places = [3, -1, 0, limits.max, 4, 5, 3, limits.min, 1, -2, 2]
    strangers = [-1, len(places), limits.min, limits.max, limits.max // 2 + 3]
    choices = torch.tensor([*range(len(places)), *strangers], dtype=dtype)
    ids = choices[torch.randint(len(choices), (40, 3), generator=torch.Generator().manual_seed(0))]
    local = dict(enumerate(places))
    layer.ids = torch.tensor([[local.get(id, -1) for id in row] for row in ids.tolist()]).to(device)
    expected = layer.run(expected_rows=9)
    layer.assert_right(expected)

    # Its neighbours in memory would send a token to expert 0.
    expert_map = torch.zeros(2 * len(places) + 3, dtype=dtype, device=device)[2:-1:2]
    expert_map.copy_(torch.tensor(places))
    layer.ids = ids.to(device)
    assert torch.equal(layer.run(expert_map=expert_map, expected_rows=9), expected)
    assert not layer.run(expert_map=expert_map[:0]).any()


def test_a_replay_follows_the_new_map(device):
    layer = make(device, "block", 700, hidden=128, width=32)
    ids, expert_map = layer.ids.clamp(0, 4), torch.arange(5, dtype=torch.int32, device=device)
    mapped, out = dataclasses.replace(layer, ids=ids), layer.run()
    replay = capture(lambda: mapped.run(expert_map=expert_map, out=out), device)
    for places in ([4, -1, 2, -1, 0], [-1] * 5, [1] * 5):
        expert_map.copy_(torch.tensor(places))
        replay()
        dataclasses.replace(layer, ids=expert_map[ids]).assert_right(out)


def test_a_map_tells_the_planner_how_few_rows_are_local():
    layer = make("cpu", "block", 512, top_k=8, experts=4, hidden=256, width=128)
    expert_map = torch.zeros(256, dtype=torch.int32)

    def plan(**keywords):
        return ng.explain(layer.run, device="h100", **keywords).candidates

    assert plan(expert_map=expert_map) == plan(expected_rows=512 * 8 // 256) != plan()


@pytest.mark.parametrize("pair", ["block", "w4_bf16"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_the_scale_comes_before_the_rounding(device, pair, dtype):
    layer = make(device, pair, 9)
    layer.weights = layer.weights.to(dtype)
    sums = layer.run(out=torch.empty_like(layer.x, dtype=FP32))
    layer.assert_right(sums)
    assert torch.equal(layer.run(scale=2.7), (sums * 2.7).to(BF16))
    assert torch.equal(layer.run(scale=-2), (sums * -2).to(BF16))


@pytest.mark.parametrize("pair", KINDS)
def test_the_output_may_be_the_input(device, pair):
    layer = make(device, pair, 200 if device == "cuda" else 12)
    x, expected = layer.x.clone(), layer.run()
    assert torch.equal(layer.run(out=layer.x[:]), expected)

    routed = [each.unflatten(0, (2, -1)) for each in (layer.ids, layer.weights)]
    x = x.unflatten(0, (2, -1)).transpose(0, 1).contiguous().transpose(0, 1)
    assert ng.moe(x, *routed, *layer.stacks, out=x) is x
    assert torch.equal(x.flatten(0, 1), expected)


def test_a_map_a_scale_and_an_output_in_place_compile(device):
    layer = make(device, "block", 6)
    keywords = {"expert_map": torch.tensor([4, -1, 0, 1], device=device), "scale": 2.5}
    expected = layer.run(**keywords)
    compiled = torch.compile(ng.moe, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(layer.x, layer.ids, layer.weights, *layer.stacks, **keywords, out=layer.x)
    assert torch.equal(layer.x, expected)


def test_a_wrong_map_scale_or_overlap_is_named():
    layer, expert_map = make("cpu", "block", 4), torch.arange(5)
    rows = torch.cat([layer.x, layer.x])
    layer.x = rows[:4]
    for message, keywords in {
        "with expert_map it should be 0": {"expert_map": expert_map, "first_expert": 1},
        "expert_map has dtype float32": {"expert_map": expert_map.float()},
        "expert_map has 2 dimensions": {"expert_map": expert_map[None]},
        "scale is a tensor": {"scale": torch.ones(1)},
        "out overlaps x": {"out": rows[1:5]},
    }.items():
        with pytest.raises(ng.InvalidArgumentError, match=message):
            layer.run(**keywords)
    with pytest.raises(ng.InvalidArgumentError, match="out overlaps x"):
        layer.run(out=layer.x.view(FP16))


@pytest.mark.parametrize("pair", KINDS)
def test_a_token_has_the_same_bits_in_any_batch(device, pair):
    ng.configure(batch_invariant=True)
    layer = make(device, pair, 200 if device == "cuda" else 50)
    whole = layer.run()
    for count in (1, 33):
        last = {name: getattr(layer, name)[-count:] for name in ("x", "ids", "weights")}
        assert torch.equal(dataclasses.replace(layer, **last).run(), whole[-count:])


@pytest.mark.parametrize("pair", KINDS)
@pytest.mark.parametrize("sms", [0, 5])
def test_a_replay_follows_the_new_routing(device, pair, sms):
    options = ng.Options(constant_weights=True, num_sms=sms)
    layer = make(device, pair, 50)
    second = dataclasses.replace(layer, x=layer.run())
    out = second.run()

    def both():
        layer.run(out=second.x, options=options)
        second.run(out=out, options=options)

    replay = capture(both, device)
    for ids in (layer.ids.flip(0), torch.full_like(layer.ids, 3)):
        layer.ids.copy_(ids)
        replay()
        layer.assert_right(second.x)
        second.assert_right(out)


def test_leading_dimensions(device):
    layer = make(device, "w4_bf16", 6)
    routed = [each.unflatten(0, (2, 3)) for each in (layer.x, layer.ids, layer.weights)]
    out = layer.x.new_empty(3, 2, 288).transpose(0, 1)
    assert ng.moe(*routed, *layer.stacks, out=out) is out
    layer.assert_right(out.flatten(0, 1))
    assert torch.equal(ng.moe(*routed, *layer.stacks), out)


def test_wrong_weights_are_named():
    layer = make("cpu", "w4_bf16", 4)
    routed, (gate_up, down) = (layer.x, layer.ids, layer.weights), layer.stacks
    with pytest.raises(ng.InvalidArgumentError, match="down is a tuple"):
        ng.moe(*routed, gate_up, (down.codes, down.scale))
    for stacks in ((down, gate_up), (gate_up[:4], down), (gate_up[0], down[0])):
        with pytest.raises(ng.InvalidArgumentError, match=r"(gate_up|down)\b.* has .*should"):
            ng.moe(*routed, *stacks)


@pytest.mark.parametrize("pair", ["block", "tensor", "w4_bf16"])
def test_the_module_moves_and_keeps_its_state(device, pair):
    layer = make("cpu", pair, 6, hidden=256, width=128)
    stacks = [w.to_layout("linear") if w.scale_layout else w for w in layer.stacks]
    module = ng.nn.GroupedExperts(*stacks).half().to(device)
    routed = [each.to(device) for each in (layer.x, layer.ids, layer.weights)]
    out = module(*routed)
    layer.assert_right(out.cpu())
    assert f"hidden=256, intermediate=128, format={stacks[0].format}" in repr(module)

    state = module.state_dict()
    assert torch.equal(state["down_proj_scale"].cpu().float(), stacks[1].scale.float())
    other = ng.nn.GroupedExperts(*make(device, pair, 7, hidden=256, width=128).stacks)
    empty = copy.deepcopy(other).to("meta")
    assert not torch.equal(other(*routed), out)
    other.load_state_dict(state)
    empty.load_state_dict(state, assign=True)
    assert torch.equal(other(*routed), out) and torch.equal(empty(*routed), out)


def test_the_module_refuses_stacks_that_do_not_fit():
    gate_up, down = make("cpu", "w4_bf16", 1).stacks
    with pytest.raises(ng.InvalidArgumentError, match=r"should be \[E, 2 \* I, H\]"):
        ng.nn.GroupedExperts(down, gate_up)
    with pytest.raises(ng.InvalidArgumentError, match="down is a Tensor"):
        ng.nn.GroupedExperts(gate_up, down.codes)
