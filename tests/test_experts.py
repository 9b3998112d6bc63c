"""The expert layer, against FP64 and against the same steps made of dense calls."""

import dataclasses
from dataclasses import dataclass

import pytest
import torch

import narrowgemm as ng
from graphs import capture
from narrowgemm import bench
from narrowgemm._checker import decode_blocks
from narrowgemm._expert_checker import LayerReference
from narrowgemm.bench._report import tables
from operands import Guarded, lay_out
from sweep import families

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")


@dataclass
class Layer:
    x: torch.Tensor
    expert_ids: torch.Tensor
    expert_weights: torch.Tensor
    w_gate_up: torch.Tensor
    w_gate_up_scale: torch.Tensor
    w_down: torch.Tensor
    w_down_scale: torch.Tensor

    def run(self, **keywords):
        return ng.fp8_experts(**vars(self) | keywords)

    def explain(self, **keywords):
        return ng.explain(ng.fp8_experts, **vars(self) | keywords)

    def reference(self):
        gate_up = decode_blocks(self.w_gate_up, self.w_gate_up_scale, (128, 128))
        down = decode_blocks(self.w_down, self.w_down_scale, (128, 128))
        x = decode_blocks(*ng.quantize_fp8(self.x, "group"))
        routing = self.expert_ids, self.expert_weights
        return LayerReference(x, *routing, len(down), lambda e: (gate_up[e], down[e]))

    def assert_right(self, out):
        assert self.reference().fault(out) is None

    def from_dense_calls(self):
        """The documented steps, with each rounding where it is said to be."""
        rows = self.x.new_zeros(*self.expert_ids.shape, self.x.shape[1], dtype=torch.float32)
        for expert in range(len(self.w_down)):
            tokens, choices = (self.expert_ids == expert).nonzero(as_tuple=True)
            first = self.w_gate_up[expert], self.w_gate_up_scale[expert]
            second = self.w_down[expert], self.w_down_scale[expert]
            wide = ng.fp8_block_gemm(*ng.quantize_fp8(self.x[tokens], "group"), *first)
            gate, up = wide.float().chunk(2, dim=1)
            activations = ng.quantize_fp8((torch.nn.functional.silu(gate) * up).bfloat16(), "group")
            rows[tokens, choices] = ng.fp8_block_gemm(*activations, *second).float()
        return sum((rows * self.expert_weights.unsqueeze(2)).unbind(1))


def make(device, tokens, top_k=3, experts=5, hidden=272, intermediate=144, dtype=torch.bfloat16):
    """Ids repeat within a token, and some are outside the experts."""
    generator = torch.Generator().manual_seed(tokens)

    def normal(*shape):
        return torch.randn(*shape, generator=generator).to(device)

    return Layer(
        normal(tokens, hidden).to(dtype),
        torch.randint(-1, experts + 1, (tokens, top_k), generator=generator).to(device),
        normal(tokens, top_k),
        *ng.quantize_fp8(normal(experts, 2 * intermediate, hidden) / hidden**0.5, "block"),
        *ng.quantize_fp8(normal(experts, hidden, intermediate) / intermediate**0.5, "block"),
    )


SHAPES = {
    "one_token": {"tokens": 1, "top_k": 8},
    "decode": {"tokens": 33},
    "one_expert": {"tokens": 300, "top_k": 1, "experts": 1},
    "many_choices": {"tokens": 5, "top_k": 37},
    "wide": {"tokens": 3, "hidden": 4400, "intermediate": 32, "experts": 2},
    "ragged": {"tokens": 7, "hidden": 131, "intermediate": 77},
    "many_experts": {"tokens": 40, "experts": 1100, "hidden": 32, "intermediate": 32},
    "prefill": {"tokens": 4096, "top_k": 8, "experts": 512, "hidden": 32, "intermediate": 32},
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(device, name):
    layer = make(device, **SHAPES[name])
    out = layer.run()
    assert out.dtype == torch.bfloat16
    layer.assert_right(out)
    assert torch.equal(layer.run(), out)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", ["padded", "odd_transposed"])
def test_types_and_strides(device, dtype, layout):
    layer = make(device, 9, dtype=dtype)
    layer.x = lay_out(layer.x, layout, device)
    layer.expert_ids = lay_out(layer.expert_ids.int(), layout, device)
    layer.expert_weights = lay_out(layer.expert_weights.to(dtype), layout, device)
    guarded = Guarded(1, layer.x.shape, dtype, layout, device)
    layer.assert_right(layer.run(out=guarded.matrices[0]))
    assert not guarded.stray_writes().any()


@pytest.mark.parametrize("family", families(grouped=True), indirect=True)
def test_every_kernel_takes_the_routing(family):
    layer = make(family.device, 150 if family.device == "cuda" else 9)
    kernels = {c.kernel for c in layer.explain().candidates if c.kernel.startswith(family.name)}
    if not kernels:
        pytest.skip(f"{family.name} does not run here")
    reference = layer.reference()
    for kernel in kernels:
        assert reference.fault(layer.run(kernel=kernel)) is None, kernel


def test_it_rounds_as_the_separate_calls_do(device):
    ng.configure(batch_invariant=True)
    layer = make(device, 40, dtype=torch.float32)
    out, expected = layer.run(), layer.from_dense_calls()
    # The exponentials differ in their last bits, which now and then tips a rounding.
    assert (out == expected).float().mean() > 0.9
    assert (out - expected).norm() < 2e-3 * expected.norm()


def test_the_reference_rejects_a_dropped_choice_and_swapped_halves():
    layer = make("cpu", 9)
    layer.expert_ids.clamp_(0, 4)
    reference = layer.reference()
    assert reference.fault(layer.run(expert_ids=layer.expert_ids.triu(-7)))
    swapped = layer.w_gate_up.view(torch.uint8).roll(144, 1).view(layer.w_gate_up.dtype)
    assert reference.fault(layer.run(w_gate_up=swapped))


def test_other_ids_add_nothing_even_under_nan(device):
    layer = make(device, 6)
    limits = torch.iinfo(torch.int64)
    layer.expert_ids[0] = torch.tensor([limits.min, limits.max, 2**32 + 1])
    layer.expert_ids[1] = torch.tensor([2, -1, 5])
    layer.expert_weights[(layer.expert_ids < 0) | (layer.expert_ids >= 5)] = torch.nan
    layer.x[0] = torch.nan
    out = layer.run()
    assert (out[0] == 0).all()
    layer.assert_right(out)
    assert (layer.run(expert_ids=torch.full_like(layer.expert_ids, -1)) == 0).all()


def test_a_nan_token_spoils_no_other(device):
    layer = make(device, 20)
    layer.expert_ids.clamp_(0, 4)
    clean = layer.run()
    layer.x[7, 100] = torch.nan
    out = layer.run()
    assert out[7].isnan().all()
    out[7] = clean[7]
    assert torch.equal(out, clean)


def test_shards_of_the_experts_add_up(device):
    ng.configure(batch_invariant=True)
    layer = make(device, 20, dtype=torch.float32)
    stacks = {name: value for name, value in vars(layer).items() if name.startswith("w_")}
    parts = [
        layer.run(first_expert=part.start, **{name: w[part] for name, w in stacks.items()})
        for part in (slice(0, 2), slice(2, 5))
    ]
    torch.testing.assert_close(sum(parts), layer.run(), rtol=0, atol=1e-5)


def test_a_token_has_the_same_bits_in_any_batch(device):
    ng.configure(batch_invariant=True)
    layer = make(device, 200)
    whole = layer.run()
    for count in (1, 33):
        batch = {name: vars(layer)[name][-count:] for name in ("x", "expert_ids", "expert_weights")}
        assert torch.equal(layer.run(**batch), whole[-count:])


@pytest.mark.parametrize("sms", [0, 1, 5])
def test_a_replay_follows_the_new_routing(device, sms):
    ng.configure(dependent_launch=True, constant_weights=True, num_sms=sms)
    layer = make(device, 50)
    hidden, out = layer.run(), layer.run()
    replay = capture(lambda: layer.run(x=layer.run(out=hidden), out=out), device)
    for ids in (layer.expert_ids.flip(0), torch.full_like(layer.expert_ids, 3)):
        layer.expert_ids.copy_(ids)
        replay()
        layer.assert_right(hidden)
        dataclasses.replace(layer, x=hidden).assert_right(out)


def test_no_tokens(device):
    assert make(device, 0).run().shape == (0, 272)


def test_scratch_follows_the_slots_and_not_the_experts():
    def scratch(tokens, experts):
        layer = make("cpu", tokens, 8, experts, hidden=128, intermediate=16)
        return layer.explain(device="h100").scratch_bytes

    assert 3.5 < scratch(1024, 8) / scratch(256, 8) < 4.1
    assert scratch(256, 256) < 1.05 * scratch(256, 8)


def test_it_compiles_as_one_graph():
    layer = make("cpu", 4)
    compiled = torch.compile(ng.fp8_experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**vars(layer)), layer.run())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x.double(), "x has dtype"),
        ("x", lambda x: x[:3], r"expert_ids has shape \[4, 3\]; it should be \[3, 3\]"),
        ("x", lambda x: x[:, :256], "w_down has shape"),
        ("expert_ids", lambda ids: ids.float(), "expert_ids has dtype float32"),
        ("expert_weights", lambda weights: weights[:, :2], "expert_weights has shape"),
        ("w_gate_up", lambda w: w[:, :286], "w_gate_up has shape"),
        ("w_gate_up_scale", lambda scale: scale[:, :2], "w_gate_up_scale has shape"),
        ("w_down_scale", lambda scale: scale[0], "w_down_scale has 2 dimensions"),
    ],
)
def test_a_wrong_argument_is_named(name, change, message):
    layer = make("cpu", 4)
    with pytest.raises(RuntimeError, match=message):
        layer.run(**{name: change(vars(layer)[name])})


def test_the_output_may_be_the_input():
    layer = make("cpu", 4)
    expected = layer.run()
    assert layer.run(out=layer.x) is layer.x and torch.equal(layer.x, expected)


@pytest.mark.parametrize("variants", [False, True])
@pytest.mark.parametrize(("suite", "contenders"), [("grouped", 2), ("experts", 4)])
def test_the_suites_check_and_time_their_contenders(suite, contenders, variants):
    options = bench.Options("cpu", [5], [(128, 256)], variants=variants, limit=2, rounds=1)
    results = bench.run([suite], options)
    assert results.stopped is None
    assert results.cases
    for case in results.cases:
        assert len(case.variants if variants else case.times) >= (2 if variants else contenders)
        assert all(timing.valid_us for timing in (*case.times.values(), *case.variants)), case
    assert tables(results)
