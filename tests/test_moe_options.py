"""`ng.moe` as each model needs it: known values, and random sets of options against FP64."""

import random

import pytest
import torch

import narrowgemm as ng
import quantize_reference
from graphs import capture, grid_sizes
from matmul_cases import BF16, FP16, FP32, Int4, random_operand
from narrowgemm._expert_checker import LayerReference
from narrowgemm._steps import FUNCTIONS
from operands import FP8

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

BLOCKINGS = {"fp8-token": ("row", 128), "fp8-group": ("group", 128), "fp8-group32": ("group", 32)}
# The weights' formats, and what the input becomes by default.
INPUTS = dict.fromkeys((BF16, "nvfp4", "mxfp4", Int4(32, BF16, symmetric=False)), BF16)
INPUTS |= dict.fromkeys(("fp8-channel", "fp8-tensor"), "fp8-token")
INPUTS |= dict.fromkeys(("fp8-block", "fp8-group"), "fp8-group")
INPUTS |= dict.fromkeys(("fp8-block32", "mxfp8"), "fp8-group32")


def one_expert(device, x, gate_up, weight=1.0, **keywords):
    """A layer of scalars, in FP16."""
    x, weights = torch.tensor([[[x]], [[weight]]], dtype=FP16, device=device)
    first = torch.tensor(gate_up, dtype=FP16, device=device).view(1, -1, 1)
    ids = torch.zeros(1, 1, dtype=torch.int32, device=device)
    return float(ng.moe(x, ids, weights, first, torch.ones_like(first[:, :1]), **keywords))


@pytest.mark.parametrize(
    ("activation", "gate_up", "expected"),
    [
        ("swiglu", (12, -11), -131.9992),
        (ng.Activation("swiglu", limit=10), (12, -11), -99.9955),
        (ng.Activation("swiglu", limit=10), (-12, 11), -7.373e-4),
        ("gpt-oss", (12, -11), -41.9997),
        ("situ", (12, -11), -41.1596),
        ("geglu", (1, 2), 1.68269),
        ("geglu-tanh", (1, 2), 1.68238),
        ("relu2", (3,), 9),
        ("relu2", (-3,), 0),
    ],
)
def test_known_activations(device, activation, gate_up, expected):
    assert one_expert(device, 1, gate_up, activation=activation) == torch.tensor(expected).half()


def test_the_weight_multiplies_the_result_or_the_input(device):
    assert one_expert(device, 2, (1, 1), 0.5) == pytest.approx(1.7616, abs=5e-4)
    assert one_expert(device, 2, (1, 1), 0.5, weigh_input=True) == pytest.approx(0.7311, abs=3e-4)


def test_up_has_a_scale_of_its_own(device):
    scale = torch.tensor([2.0], device=device)
    assert one_expert(device, 1, (1, 1), up_scale=scale) == pytest.approx(1.4621, abs=5e-4)


def test_down_biases_are_weighted(device):
    zeros = torch.zeros(2, 64, 32, dtype=BF16, device=device)
    routing = torch.tensor([[0, 1]], device=device), torch.tensor([[0.75, 0.25]], device=device)
    bias = torch.tensor([[4.0], [8.0]], device=device).expand(2, 32)
    activation = ng.Activation("gpt-oss", interleaved=True)
    out = ng.moe(
        zeros[0, :1], *routing, zeros, zeros[:, :32], activation=activation, down_bias=bias
    )
    assert out.tolist() == [[5] * 32]


@pytest.mark.parametrize("format", [each for each in INPUTS if isinstance(each, str)])
def test_a_last_block_of_k_may_be_half_full(device, format):
    gate_up, down = (
        ng.quantize(torch.ones(1, rows, k, device=device), format)
        for rows, k in ((32, 2880), (2880, 32))
    )
    x = torch.ones(1, 2880, dtype=BF16, device=device)
    routing = torch.zeros_like(x[:, :1]).int(), torch.ones_like(x[:, :1]) / 32
    out = ng.moe(x, *routing, gate_up, down, activation="relu2")
    assert torch.equal(out, torch.full_like(x, 2880**2))


class Layer:
    """Random options, of which `fixed` names some."""

    def __init__(self, seed, device, **fixed):
        draw, self.device = random.Random(seed), device
        self.generator = torch.Generator().manual_seed(seed)

        def option(name, *choices):
            return fixed.get(name, draw.choice(choices or (False, False, True)))

        tokens, top_k = option("tokens", 1, 5, 17, 70), option("top_k", 1, 2, 6, 11, 34)
        hidden, width = option("hidden", 96, 160, 704), option("width", 96, 192, 256)
        self.experts = experts = option("experts", 1, 3, 7)
        name = option("activation", *FUNCTIONS)
        has_gate = name != "relu2"
        limit = 1.5 if has_gate and option("limit") else None
        activation = ng.Activation(name, limit, has_gate and option("interleaved"))
        rows, format = width * (1 + has_gate), option("format", *INPUTS)
        formats = format, draw.choice(list(INPUTS)) if option("mixed") else format
        self.stacks, self.values = zip(
            *(
                random_operand(each, (experts, n, k), self.generator, device, gain=k**-0.5)
                for each, n, k in zip(formats, (rows, hidden), (hidden, width), strict=True)
            ),
            strict=True,
        )
        self.inputs = [INPUTS[each] for each in formats]
        is_w4a8 = formats == ("mxfp4",) * 2 and option("w4a8")
        self.inputs = ["fp8-group"] * 2 if is_w4a8 else self.inputs
        all_fp8 = not is_w4a8 and all(each in BLOCKINGS for each in self.inputs)
        self.x = self.normal(tokens, hidden).to(
            option("dtype", BF16, FP32, FP16 if all_fp8 else BF16)
        )
        self.ids = torch.randint(-1, experts + 3, (tokens, top_k), generator=self.generator).to(
            device
        )
        self.ids = self.ids.to(option("index", torch.int32, torch.int64))
        self.weights = self.normal(tokens, top_k).to(draw.choice((FP32, BF16))).sigmoid()

        self.options = options = {"activation": activation, "weigh_input": option("weigh_input")}
        options["scale"] = option("scale", 1.0, 2.5)
        for key, shape in (("gate_up_bias", (experts, rows)), ("down_bias", (experts, hidden))):
            options[key] = (
                self.normal(*shape).to(draw.choice((FP32, BF16))) if option(key) else None
            )
        if option("addend"):
            options["addend"] = self.normal(tokens, hidden).to(draw.choice((FP32, self.x.dtype)))
        if option("up_scale"):
            options["up_scale"] = self.sizes(option("by_expert"))
        if option("mapped"):
            options["expert_map"] = torch.randperm(experts + 2, generator=self.generator).to(device)
        scales = option("scales", "default", "default", "fp8-token", "fp8-tensor", "static", "pow2")
        if is_w4a8:
            options["activations"] = "fp8-group"
        elif all_fp8 and scales == "static":
            options["gate_up_input_scale"] = self.sizes(option("by_expert")) / 32
            options["down_input_scale"] = self.sizes(option("by_expert"))
        elif all_fp8 and scales == "pow2":
            options["pow2_scales"] = True
        elif all_fp8 and scales != "default":
            options["activations"], self.inputs = scales, ["fp8-token"] * 2

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device)

    def sizes(self, by_expert):
        return 0.5 + 1.5 * self.normal(self.experts if by_expert else 1).sigmoid()

    def run(self, **keywords):
        return ng.moe(self.x, self.ids, self.weights, *self.stacks, **self.options | keywords)

    def local_ids(self):
        places = self.options.get("expert_map", torch.arange(self.experts, device=self.device))
        known = (self.ids >= 0) & (self.ids < len(places))
        ids = places[self.ids.long().where(known, 0)].where(known, -1)
        return ids.where(ids < self.experts, -1)

    def seen(self, ids):
        """What the first GEMM sees of each slot."""
        x = self.x.unsqueeze(1).expand(*ids.shape, -1)
        if self.options["weigh_input"]:
            x = (x.float() * self.weights.float().unsqueeze(2)).to(x.dtype)
        if (given := self.options.get("gate_up_input_scale")) is not None:
            scale = given.expand(self.experts)[ids].unsqueeze(2)
            return (x.float() / scale).clamp(-448, 448).to(FP8).double() * scale
        if self.inputs[0] not in BLOCKINGS:
            return x.to(self.inputs[0])
        blocking, pow2 = BLOCKINGS[self.inputs[0]], "pow2_scales" in self.options
        parts = quantize_reference.quantize(x.flatten(0, 1).cpu(), *blocking, pow2=pow2)
        return quantize_reference.dequantize(*parts, *blocking).to(self.device).view(x.shape)

    def fault(self, out):
        options, ids, (gate_up, down) = self.options, self.local_ids(), self.values
        activation, bias = options["activation"], options["gate_up_bias"]
        if "up_scale" in options:
            rows = torch.arange(gate_up.shape[1], device=self.device)
            is_up = rows % 2 == 1 if activation.interleaved else rows >= len(rows) - down.shape[2]
            factors = options["up_scale"].double().view(-1, 1).where(is_up, 1)
            gate_up, bias = gate_up * factors.unsqueeze(2), None if bias is None else bias * factors
        weights = torch.ones_like(self.weights) if options["weigh_input"] else self.weights
        reference = LayerReference(
            self.seen(ids),
            ids,
            weights.double() * options["scale"],
            self.experts,
            lambda e: (gate_up[e], down[e]),
            FP8 if self.inputs[1] in BLOCKINGS else self.inputs[1],
            activation=activation,
            gate_up_bias=bias,
            down_bias=options["down_bias"],
        )
        reference.value += options.get("addend", 0)
        return reference.fault(out)


@pytest.mark.parametrize("first_seed", range(0, 120, 20))
def test_random_options(device, first_seed):
    layers = {seed: Layer(seed, device) for seed in range(first_seed, first_seed + 20)}
    faults = {seed: layer.fault(layer.run()) for seed, layer in layers.items()}
    assert not {seed: fault for seed, fault in faults.items() if fault}


EVERYTHING = dict.fromkeys(("gate_up_bias", "down_bias", "addend", "up_scale", "mapped"), True)
EVERYTHING |= {"format": "fp8-channel", "mixed": False, "scales": "static", "by_expert": True}
EVERYTHING |= {"weigh_input": True, "activation": "situ", "tokens": 17, "top_k": 2, "experts": 7}
PLAIN = dict.fromkeys(EVERYTHING, False) | {"limit": False, "interleaved": False, "dtype": BF16}
PLAIN |= {"activation": "swiglu", "scales": "default", "hidden": 512, "width": 256, "top_k": 4}


@pytest.mark.parametrize(
    "name", ["gate_up_bias", "down_bias", "addend", "up_scale", "expert_map", "weigh_input"]
)
def test_the_reference_misses_no_option(name):
    layer = Layer(0, "cpu", **EVERYTHING)
    assert layer.fault(layer.run()) is None
    assert layer.fault(layer.run(**{name: None}))


@pytest.mark.parametrize("format", ["fp8-channel", "fp8-block", "fp8-block32"])
@pytest.mark.parametrize("scales", ["default", "fp8-token", "static", "pow2"])
def test_each_expert_has_the_bits_of_mlp(device, format, scales):
    ng.configure(batch_invariant=True)
    fixed = {"format": format, "scales": scales, "dtype": BF16, "top_k": 1, "interleaved": True}
    fixed |= dict.fromkeys(("addend", "up_scale", "mapped", "weigh_input"), False)
    layer = Layer(1, device, **EVERYTHING | fixed | {"scale": 1.0})
    layer.weights.fill_(1)
    out = layer.run()
    for expert in range(layer.experts):
        own = {
            name: each[expert] if torch.is_tensor(each) else each
            for name, each in layer.options.items()
            if name not in ("scale", "weigh_input")
        }
        tokens = layer.ids[:, 0] == expert
        expected = ng.mlp(layer.x[tokens], *(w[expert] for w in layer.stacks), **own)
        assert torch.equal(out[tokens], expected)


@pytest.mark.parametrize("scales", ["static", "fp8-tensor"])
def test_padding_tokens_of_nan_reach_no_other(device, scales):
    layer = Layer(2, device, **EVERYTHING | {"scales": scales})
    clean = layer.run()
    layer.x[::2], layer.weights[::2], layer.options["addend"][::2] = torch.nan, torch.nan, torch.nan
    assert torch.equal(layer.run()[1::2], clean[1::2])


def test_the_input_the_addend_and_the_output_may_be_one_tensor(device):
    layer = Layer(3, device, **EVERYTHING)
    expected = layer.run(addend=layer.x.clone())
    assert torch.equal(layer.run(addend=layer.x), expected)
    x, ids, weights = (each.unsqueeze(0) for each in (layer.x, layer.ids, layer.weights))
    ng.moe(x, ids, weights, *layer.stacks, **layer.options | {"addend": x}, out=x)
    assert torch.equal(layer.x, expected)


def test_every_option_compiles(device):
    layer = Layer(4, device, **EVERYTHING)
    compiled = torch.compile(layer.run, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(), layer.run())


@pytest.mark.parametrize("ranks", [2, 4])
def test_shards_of_the_width_add_up_with_one_down_bias(device, ranks):
    """Some shards start inside a scale block, along N in gate and up, and along K in down."""
    fixed = {"format": "fp8-block", "width": 384, "tokens": 9, "experts": 3, "dtype": FP32}
    layer = Layer(5, device, **PLAIN | fixed | {"down_bias": True, "hidden": 160})
    (gate_up, down), size = layer.stacks, 384 // ranks
    row_scales = gate_up.scale.repeat_interleave(128, 1)
    total = 0
    for start in range(0, 384, size):
        rows = [*range(start, start + size), *range(384 + start, 384 + start + size)]
        codes = gate_up.codes.view(torch.uint8)[:, rows].view(FP8)
        first = ng.Operand(codes, row_scales[:, rows], "fp8-group")
        scale = down.scale[..., start // 128 : (start + size + 127) // 128]
        second = ng.Operand(
            down.codes[..., start : start + size], scale, "fp8-block", offset=(0, start)
        )
        options = layer.options | ({"down_bias": None} if start else {})
        total += ng.moe(layer.x, layer.ids, layer.weights, first, second, **options)
    assert layer.fault(total) is None


def test_wrong_options_are_named():
    layer = Layer(0, "cpu", **PLAIN | {"format": "fp8-block", "experts": 3, "tokens": 2})
    for message, keywords in {
        "activation is 'gelu'": {"activation": "gelu"},
        r"\[3, 256, 512\], which is \[E, I, H\] .* no gate": {"activation": "relu2"},
        r"gate_up_bias has shape \[3, 256\]": {"gate_up_bias": torch.zeros(3, 256)},
        "down_bias has 1 dimension": {"down_bias": torch.zeros(512)},
        r"up_scale has shape \[2\]": {"up_scale": torch.ones(2)},
        "down_input_scale has dtype bfloat16": {"down_input_scale": torch.ones(3).bfloat16()},
        r"addend has shape \[1, 512\]": {"addend": torch.zeros(1, 512)},
    }.items():
        with pytest.raises(ng.InvalidArgumentError, match=message):
            layer.run(**keywords)
    layer = Layer(0, "cpu", **PLAIN | {"format": "nvfp4", "experts": 3, "tokens": 2})
    with pytest.raises(ng.UnsupportedError, match="NVFP4 experts take 16-bit activations"):
        layer.run(down_input_scale=torch.ones(1))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8-block", "fp8-channel", BF16, "nvfp4"], ids=str)
@pytest.mark.parametrize("tokens", [1, 16, 17, 128, 2500])
def test_a_replay_follows_routing_from_one_expert_to_none(format, tokens):
    layer = Layer(
        6,
        "cuda",
        **PLAIN | {"index": torch.int32, "format": format, "tokens": tokens, "experts": 12},
    )
    out = layer.run()
    replay = capture(lambda: layer.run(out=out), "cuda")
    even = layer.ids.clone()
    skewed = (layer.normal(*even.shape).abs() * 2).long()
    for ids in (torch.full_like(even, 11), skewed, even, even * 5, torch.full_like(even, -1)):
        layer.ids.copy_(ids)
        replay()
        assert layer.fault(out) is None
        assert torch.equal(layer.run(), out)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_the_launches_do_not_grow_with_the_experts(tokens):
    fixed = EVERYTHING | {"tokens": tokens, "hidden": 96, "width": 96}
    for experts in (2, 700):
        layer = Layer(7, "cuda", **fixed | {"experts": experts})
        layer.run()
        assert len(grid_sizes(layer.run)) <= 5
