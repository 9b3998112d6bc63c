"""`ng.linear`, `ng.mlp` and `ng.moe` with adapters. Each stage is judged on its real input."""

import itertools

import pytest
import torch

import narrowgemm as ng
import test_moe_options as options
from graphs import capture
from matmul_cases import BF16, FP16, random_operand
from public_calls import assert_same
from test_linear import SCHEMES, make
from test_mlp import Block

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

RANKS = (3, 24, None, 9)  # Slot 2 is empty.
SLOTS, MAX_RANK = len(RANKS), 24
NO_SLOTS = (-1, SLOTS, -(2**63), 2**32)


class Adapters:
    """A pool in which all that is not an adapter's is NaN. Slot 3 leaves the first layer alone."""

    def __init__(self, device, k, widths, dtype=BF16, experts=None, shared=None, seed=0):
        sizes, place = (k, widths, MAX_RANK), {"dtype": dtype, "device": device}
        if experts is None:
            self.pool = ng.LoraPool(SLOTS, *sizes, **place)
        else:
            self.pool = ng.ExpertLoraPool(SLOTS, experts, *sizes, shared=shared, **place)
        self.pool._factors.a.fill_(torch.nan), self.pool._factors.b.fill_(torch.nan)
        self.sizes, self.place, self.factors = sizes, place, {}
        self.stacks = [() if experts is None or shared == each else (experts,) for each in "ab"]
        for slot, rank in enumerate(RANKS):
            if rank:
                self.load(slot, rank, seed + slot)

    def load(self, slot, rank, seed):
        (k, widths, _), random = self.sizes, torch.Generator().manual_seed(seed)

        def draw(*shape):
            return (torch.randn(shape, generator=random) * shape[-1] ** -0.5).to(**self.place)

        a = [draw(*self.stacks[0], rank, k) for _ in widths]
        b = [draw(*self.stacks[1], n, rank) for n in widths]
        if slot == 3 and len(widths) > 1:
            a[0] = b[0] = None
        self.factors[slot] = a, b, [0.5 + i for i in range(len(widths))]
        self.pool.load(slot, *self.factors[slot])

    def of_expert(self, expert):
        pool = ng.LoraPool(SLOTS, *self.sizes, **self.place)
        for slot, (*factors, scalings) in self.factors.items():
            own = ([x if x is None or x.ndim == 2 else x[expert] for x in xs] for xs in factors)
            pool.load(slot, *own, scalings)
        return pool

    def assert_added(self, out, base, x, slots):
        """To within the roundings of the shrink, of the update and of the sum."""
        update, spread = torch.zeros(2, *out.shape, dtype=torch.float64, device=out.device)
        edges = list(itertools.pairwise([0, *itertools.accumulate(self.sizes[1])]))
        for slot, factors in self.factors.items():
            for a, b, scaling, (begin, end) in zip(*factors, edges, strict=True):
                if a is not None:
                    shrunk, up = x[slots == slot].double() @ a.double().T, scaling * b.double().T
                    update[slots == slot, begin:end] = shrunk @ up
                    spread[slots == slot, begin:end] = (shrunk.abs() + 1e-3) @ up.abs()
        expected, half_ulp = base.double() + update, torch.finfo(out.dtype).eps / 2
        bound = 1.02 * half_ulp * (spread + update.abs() + expected.abs()) * (spread > 0)
        assert ((out.double() - expected).abs() <= bound).all()
        assert not torch.equal(out, base)


def slots_for(tokens, device, shift=0):
    choices = torch.tensor([1, 0, 3, 2, *NO_SLOTS], device=device)
    return choices[(torch.arange(tokens, device=device) * 3 + shift) % len(choices)]


@pytest.fixture
def invariant():
    """Calls with adapters and without may otherwise split K differently."""
    ng.configure(batch_invariant=True)


def checked_layer(layer, adapters, x, slots, step=None, **terms):
    values = x
    if step is not None:
        is_norm = isinstance(step, ng.RMSNorm)
        values = ng.rms_norm(x, step.weight, step.eps) if is_norm else ng.activate(x, step)
    base = layer(values, **terms)
    layer.assert_right(base, values, **terms)
    out = layer(x, before=step, lora=adapters.pool, adapters=slots, **terms)
    adapters.assert_added(out, base, values, slots)
    return out


@pytest.mark.memcheck
@pytest.mark.usefixtures("invariant")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_and_count_of_tokens(device, scheme):
    block = Block(device, scheme)
    first, second = Adapters(device, 288, [160, 160]), Adapters(device, 160, [288], seed=9)
    for m in (1, 7, 130):
        x, residual, slots = block.tokens(m), block.tokens(m, seed=1), slots_for(m, device)
        middle = checked_layer(block.gate_up, first, x + residual, slots, block.norm)
        out = checked_layer(block.down, second, middle, slots, "swiglu")
        pools = {"gate_up_lora": first.pool, "down_lora": second.pool, "adapters": slots}
        assert_same(block(x, norm=block.norm, residual=residual, **pools), (out, x + residual))
    assert block(x[:0], **pools | {"adapters": slots[:0]}).shape == (0, 288)


@pytest.mark.usefixtures("invariant")
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_stacked_projections_with_a_bias_and_an_addend(device, dtype):
    layer, adapters = make(device, "block"), Adapters(device, 288, [72, 24, 40], dtype)
    x, slots = layer.tokens(24, dtype), slots_for(24, device)
    terms = {"bias": x[0, :136], "addend": x[:, 100:236]}
    out = checked_layer(layer, adapters, x, slots, **terms)

    place = terms["addend"].clone().view(2, 3, 4, 136)
    plan, terms["addend"] = ng.LoraPlan(slots.view(2, 3, 4), SLOTS), place
    assert (
        layer(x.view(2, 3, 4, -1), lora=adapters.pool, adapters=plan, out=place, **terms) is place
    )
    assert_same(place.view(24, 136), out)


@pytest.mark.usefixtures("invariant")
def test_an_mlp_may_have_one_pool(device):
    block, slots = Block(device, "block"), slots_for(5, device)
    x, first, second = block.tokens(5), Adapters(device, 288, [320]), Adapters(device, 160, [288])
    middle = block.gate_up(x, lora=first.pool, adapters=slots)
    assert_same(
        block(x, gate_up_lora=first.pool, adapters=slots), block.down(middle, before="swiglu")
    )
    expected = block.down(block.gate_up(x), before="swiglu", lora=second.pool, adapters=slots)
    assert_same(block(x, down_lora=second.pool, adapters=slots), expected)


class Experts(options.Layer):
    def __init__(self, device, shared=(None, None), **fixed):
        plain = {"tokens": 17, "top_k": 1, "experts": 7, "hidden": 160, "width": 96, "scale": 1.0}
        super().__init__(1, device, **options.PLAIN | plain | {"format": "fp8-block"} | fixed)
        hidden, width = self.values[1].shape[1:]
        widths, dtype = [width] * (self.values[0].shape[1] // width), self.x.dtype
        widths = [sum(widths)] if self.options["activation"].interleaved else widths
        self.first = Adapters(device, hidden, widths, dtype, self.experts, shared[0])
        self.second = Adapters(device, width, [hidden], dtype, self.experts, shared[1], seed=9)
        self.slots = slots_for(len(self.x), device)

    def run(self, **keywords):
        pools = {"gate_up_lora": self.first.pool, "down_lora": self.second.pool}
        return super().run(**pools | {"adapters": self.slots} | keywords)

    def by_mlp(self):
        """Each choice's result in float64, weighted."""
        ids, rows = self.local_ids(), self.x.new_zeros(*self.ids.shape, self.x.shape[1])
        for expert in range(self.experts):
            own = {
                name: each[expert] if torch.is_tensor(each) else each
                for name, each in self.options.items()
                if name not in ("scale", "weigh_input", "expert_map")
            }
            own["gate_up_lora"] = self.first.of_expert(expert)
            own["down_lora"] = self.second.of_expert(expert)
            tokens, stacks = (ids == expert).nonzero()[:, 0], (w[expert] for w in self.stacks)
            rows[ids == expert] = ng.mlp(
                self.x[tokens], *stacks, adapters=self.slots[tokens], **own
            )
        return rows.double() * self.weights.double()[..., None]

    def assert_right(self, out):
        terms = self.by_mlp()
        bound = torch.finfo(out.dtype).eps / 2 * terms.sum(1).abs() + terms.abs().sum(1) / 2**20
        assert ((out.double() - terms.sum(1)).abs() <= bound + 2**-25).all()


@pytest.mark.memcheck
@pytest.mark.usefixtures("invariant")
@pytest.mark.parametrize(
    "fixed",
    [
        {"top_k": 6, "tokens": 70, "mapped": True},
        {"top_k": 2, "tokens": 1, "experts": 1, "dtype": FP16},
        {"top_k": 2, "shared": ("a", "b"), "activation": "gpt-oss", "interleaved": True},
        {"top_k": 2, "shared": ("b", "a"), "format": "fp8-block32"},
        {"format": "fp8-channel", "gate_up_bias": True, "down_bias": True, "activation": "relu2"},
        {"format": "fp8-channel", "scales": "static", "by_expert": True, "dtype": FP16},
    ],
    ids=str,
)
def test_each_expert_is_an_mlp_with_its_own_adapters(device, fixed):
    layer = Experts(device, **fixed)
    layer.ids[0] = 0
    layer.assert_right(out := layer.run())
    assert not torch.equal(out, layer.run(gate_up_lora=None))
    assert not torch.equal(out, layer.run(down_lora=None))


@pytest.mark.parametrize("format", [BF16, "nvfp4", "mxfp4", options.Int4(32, BF16, False)], ids=str)
@pytest.mark.parametrize("up_scale", [False, True])
def test_experts_equal_those_that_hold_the_sum(device, format, up_scale):
    """Where activations keep their 16 bits. `up_scale` multiplies the weights alone."""
    fixed = {"up_scale": up_scale, "by_expert": True, "weigh_input": up_scale, "w4a8": False}
    layer = Experts(device, ("a", "b"), format=format, top_k=2, **fixed)
    out, (gate_up, down) = layer.run(), layer.values
    if up_scale:
        gate, up = gate_up.chunk(2, dim=1)
        gate_up = torch.cat([gate, up * layer.options.pop("up_scale")[:, None, None]], dim=1)
    for slot in (0, 1, 3):
        layer.values = []
        for w, adapters in ((gate_up, layer.first), (down, layer.second)):
            parts = zip(w.split(adapters.sizes[1], dim=1), *adapters.factors[slot], strict=True)
            sums = [w if a is None else w + s * b.double() @ a.double() for w, a, b, s in parts]
            layer.values.append(torch.cat(sums, dim=1))
        expected = ng.moe(
            layer.x, layer.ids, layer.weights, *(w.to(BF16) for w in layer.values), **layer.options
        )
        rows = (layer.slots == slot) & (layer.local_ids() >= 0).any(1)
        errors = (out[rows] - expected[rows]).abs() / expected[rows].abs().amax(1, keepdim=True)
        assert errors.max() < 0.02


def layers(device):
    """A function of the tokens and their slots for each call, with its tokens and last pool."""
    block, experts = Block(device, "block"), Experts(device, top_k=2, tokens=16)
    first, second = Adapters(device, 288, [160, 160]), Adapters(device, 160, [288])

    def linear(x, slots):
        return block.gate_up(x, before=block.norm, lora=first.pool, adapters=slots)

    def mlp(x, slots):
        return block(x, gate_up_lora=first.pool, down_lora=second.pool, adapters=slots)

    def moe(x, slots):
        routing = experts.ids[: len(x)], experts.weights[: len(x)]
        pools = {"gate_up_lora": experts.first.pool, "down_lora": experts.second.pool}
        return ng.moe(x, *routing, *experts.stacks, **pools, adapters=slots)

    x = block.tokens(16)
    return {
        "linear": (linear, x, first),
        "mlp": (mlp, x, second),
        "moe": (moe, experts.x, experts.second),
    }


@pytest.mark.usefixtures("invariant")
@pytest.mark.parametrize("name", ["linear", "mlp", "moe"])
def test_neighbours_change_no_bit(device, name):
    run, x, _ = layers(device)[name]
    slots = slots_for(16, device)
    expected = run(x, slots)
    assert_same(run(x[:3], slots[:3]), expected[:3])
    for others in (-1, 0, 1):
        x[1::2], slots[1::2] = torch.nan, others
        assert_same(run(x, slots)[::2], expected[::2])


@pytest.mark.parametrize("name", ["linear", "mlp", "moe"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_graph_follows_the_slots_and_the_pool(device, name, compiled):
    run, x, adapters = layers(device)[name]
    traced = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    slots = slots_for(16, device)
    out = traced(x, slots)
    before, replay = out.clone(), capture(lambda: out.copy_(traced(x, slots)), device)
    slots.copy_(slots_for(16, device, shift=1))
    adapters.load(2, 17, seed=5)
    adapters.pool.unload(1)
    replay()
    assert_same(out, run(x, slots))
    assert not torch.equal(out, before)


@pytest.mark.parametrize("model", ["h100", "a100"])
@pytest.mark.parametrize("m", [1, 16, 512])
def test_adapters_leave_the_gemm_its_kind_of_kernel(model, m):
    w, _ = random_operand("fp8-block", (1024, 2048), torch.Generator(), "cpu")
    x, pool = torch.zeros(m, 2048, dtype=BF16), ng.LoraPool(2, 2048, 1024, 16)
    plain = ng.explain(ng.linear, x, w, device=model)
    plan = ng.explain(ng.linear, x, w, lora=pool, adapters=slots_for(m, "cpu"), device=model)
    assert plan.kernel.split("_")[:2] == plain.kernel.split("_")[:2]
    assert plan.scratch_bytes >= plain.scratch_bytes + m * 16 * 2


X, W, SOME = torch.zeros(2, 32, dtype=BF16), torch.zeros(16, 32, dtype=BF16), torch.zeros(2).long()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"adapters": None}, "lora is given; so should adapters be"),
        ({"lora": None}, "adapters is given; so should lora be"),
        ({"lora": ng.ExpertLoraPool(2, 2, 32, 16, 8)}, "lora is of type ExpertLoraPool"),
        ({"lora": ng.LoraPool(2, 48, 16, 8)}, "lora.a has 48 columns; it should have 32"),
        ({"lora": ng.LoraPool(2, 32, 8, 8)}, "lora.b has 8 rows; it should have 16"),
        ({"lora": ng.LoraPool(2, 32, 16, 8, dtype=FP16)}, "x has dtype bfloat16; with adapters"),
        ({"out_dtype": torch.float32}, "out has dtype float32; with adapters"),
        ({"adapters": [0, 0]}, "adapters is a list"),
        ({"adapters": SOME.float()}, "it should be of int32 or int64"),
        ({"adapters": SOME[:1]}, r"adapters has shape \[1\]; it should be \[2\]"),
        ({"adapters": ng.LoraPlan(SOME, 3)}, "a plan for 3 slots"),
    ],
)
def test_linear_names_what_is_wrong(keywords, words):
    with pytest.raises(ng.InvalidArgumentError, match=words):
        ng.linear(X, W, **{"lora": ng.LoraPool(2, 32, 16, 8), "adapters": SOME} | keywords)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"adapters": None}, "gate_up_lora is given; so should adapters be"),
        ({"down_lora": ng.LoraPool(2, 8, 32, 8)}, "down_lora is of type LoraPool"),
        ({"down_lora": ng.ExpertLoraPool(2, 4, 8, 32, 8)}, "down_lora.a has 4 experts"),
        ({"down_lora": ng.ExpertLoraPool(5, 3, 8, 32, 8)}, "has 5 slots of bfloat16; it should"),
        ({"gate_up_lora": ng.ExpertLoraPool(2, 3, 32, 16, 8, dtype=FP16)}, "adapters are float16"),
        ({"up_scale": torch.ones(1)}, "up's rows as a slice of their own"),
        ({"adapters": SOME[None]}, r"adapters has shape \[1, 2\]"),
    ],
)
def test_moe_names_what_is_wrong(keywords, words):
    given = {"gate_up_lora": ng.ExpertLoraPool(2, 3, 32, 16, 8), "adapters": SOME} | keywords
    stacks = W.expand(3, 16, 32), W.T[:, :8].expand(3, 32, 8)
    with pytest.raises((ng.InvalidArgumentError, ng.UnsupportedError), match=words):
        ng.moe(X, SOME[:, None], X[:, :1], *stacks, **given)


def test_slices_cannot_be_interleaved():
    given = {"activation": ng.Activation("swiglu", interleaved=True), "adapters": SOME}
    words, down = "gate_up_lora.a has 2 slices; with an interleaved", W.T[:, :8]
    with pytest.raises(ng.InvalidArgumentError, match=words):
        ng.mlp(X, W, down, gate_up_lora=ng.LoraPool(2, 32, [8, 8], 8), **given)
    given["gate_up_lora"] = ng.ExpertLoraPool(2, 1, 32, [8, 8], 8)
    with pytest.raises(ng.InvalidArgumentError, match=words):
        ng.moe(X, SOME[:, None], X[:, :1], W[None], down[None], **given)


@pytest.mark.parametrize(
    ("make_and_load", "words"),
    [
        (lambda: ng.ExpertLoraPool(65, 256, 8, 8, 8), "with 256 experts it should be at most 64"),
        (lambda: ng.ExpertLoraPool(1, 0, 8, 8, 8), "experts is 0"),
        (lambda: ng.ExpertLoraPool(1, 2, 8, [8, 16], 8), "the widths should be equal"),
        (lambda: ng.ExpertLoraPool(1, 2, 8, 8, 8, shared="both"), "shared is 'both'"),
        (lambda: ng.ExpertLoraPool(1, 2, 32, 16, 8).load(0, X, W), r"be \[2, rank, 32\]"),
        (lambda: ng.ExpertLoraPool(1, 3, 32, 16, 8, shared="a").load(0, X, W), r"\[3, 16, 2\]"),
    ],
)
def test_a_pool_of_experts_names_what_is_wrong(make_and_load, words):
    with pytest.raises(ng.InvalidArgumentError, match=words):
        make_and_load()
