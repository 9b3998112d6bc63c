"""GEMMs that apply the activation. They must give the bits of the kernels that they replace."""

import functools

import pytest
import torch

import narrowgemm as ng
import test_moe
from graphs import capture
from matmul_cases import random_operand
from operands import Guarded
from public_calls import assert_same
from sweep import GATED, family_of
from test_mlp import Block, checked_layer

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

# On the CPU, the reference applies it when it is forced.
each_device = pytest.mark.parametrize(
    "where", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)]
)
SWIGLU = ng.Activation("swiglu")

# Those of the first GEMM and the second, whose input the first then writes.
SCHEMES = [
    ("block", "block"),
    ("block_pow2", "block_pow2"),
    ("block_static", "block_static"),
    ("channel", "channel"),
    ("channel_static", "channel_static"),
    ("channel", "block"),
    ("block", "block32"),
    ("block", "w4a16"),
    ("block", "w4a4"),
    ("tensor", "tensor"),
]
ACTIVATIONS = [
    ng.Activation("swiglu", limit=3),
    ng.Activation("swiglu", interleaved=True),
    ng.Activation("gpt-oss", interleaved=True),
    *map(ng.Activation, ("situ", "geglu", "geglu-tanh", "relu2")),
]


def gated_labels(call, *arguments, device=None, **keywords):
    plan = ng.explain(call, *arguments, device=device, **keywords)
    return [each.label for each in plan.candidates if family_of(each.kernel) == GATED]


def assert_every_kernel(block, x, activation=SWIGLU, bias=None):
    """The stages are judged against FP64, and each fused configuration against them."""
    ng.configure(batch_invariant=True)
    forced = {} if x.is_cuda else {"kernel": "cpu_reference"}
    middle = block.gate_up(x, bias=bias, **forced)
    finite = x.isfinite().all(1)
    block.gate_up.assert_right(middle[finite], x[finite], bias=bias)
    checked_layer(block.down, middle[finite], activation)
    expected = block.down(middle, before=activation, **forced)

    call = functools.partial(block, x, activation=activation, gate_up_bias=bias)
    labels = gated_labels(call) if x.is_cuda else ["cpu_reference"]
    outputs = Guarded(len(labels), expected.shape, x.dtype, "packed", x.device)
    for label, out in zip(labels, outputs.matrices, strict=True):
        call(kernel=label, out=out)
    assert labels and not outputs.stray_writes().any()
    same = (outputs.matrices == expected) | (outputs.matrices.isnan() & expected.isnan())
    wrong = (~same).flatten(1).sum(1).tolist()
    assert not any(wrong), dict(zip(labels, wrong, strict=True))


@each_device
@pytest.mark.memcheck
@pytest.mark.parametrize(("first", "second"), SCHEMES)
def test_every_format_of_the_result(where, first, second):
    if where == "cuda" and first == "block_static":
        first = "block"  # The dense loop does not broadcast a scale along the tokens.
    block = Block(where, first, second, inner=384)
    assert_every_kernel(block, block.tokens(3 if where == "cpu" else 270))


@each_device
@pytest.mark.parametrize("scheme", ["block", "channel"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_every_activation_after_a_bias(where, scheme, activation):
    gate = 1 if activation.name == "relu2" else 2
    block = Block(where, scheme, inner=512 // gate, gate=gate)
    bias = torch.randn(512, generator=torch.Generator().manual_seed(0)).to(where)
    assert_every_kernel(block, block.tokens(2 if where == "cpu" else 301), activation, bias)


@pytest.mark.hopper
@pytest.mark.parametrize("scheme", ["block", "channel"])
@pytest.mark.parametrize("num_sms", [0, 2, 6])
@pytest.mark.parametrize("hidden", [48, 4240])
def test_any_count_of_tokens_and_of_tiles_in_a_block(scheme, num_sms, hidden):
    block = Block("cuda", scheme, hidden=hidden, inner=640)
    ng.configure(num_sms=num_sms)
    for m in (1, 5, 64, 65, 193, 777):
        assert_every_kernel(block, block.tokens(m))


@each_device
def test_a_nan_stays_in_its_token(where):
    block = Block(where, "block", inner=256)
    x = block.tokens(7)
    x[2, 5], x[4, 0], x[5] = torch.nan, torch.inf, 0
    assert_every_kernel(block, x)


@pytest.mark.hopper
@pytest.mark.parametrize("m", [40, 300, 2100])
def test_a_graph_of_blocks_has_the_bits_of_the_separate_calls(m):
    block = Block("cuda", "block", hidden=2048, inner=6144)
    x, out = block.tokens(m), block.tokens(m)

    def work():
        value = x
        for _ in range(3):
            value = block(value, norm=block.norm, add_input=True)
        out.copy_(value)

    replay = capture(work, "cuda")
    expected = x.copy_(block.tokens(m, seed=1))
    replay()
    for _ in range(3):
        middle = block.gate_up(expected, before=block.norm)
        expected = block.down(middle, before=SWIGLU, addend=expected)
    assert_same(out, expected)


def assert_every_expert_kernel(layer, **keywords):
    ng.configure(batch_invariant=True)
    call = functools.partial(layer.run, **keywords)
    if not layer.x.is_cuda:
        # The CPU's kernels add in different orders, so only FP64 can judge.
        layer.assert_right(call(kernel="cpu_reference"))
        return
    expected = call(kernel="sm90_ragged_block_256x128")
    if not keywords:
        layer.assert_right(expected)
    labels = gated_labels(call)
    assert len(labels) == (2 if keywords.get("weigh_input") or layer.x.shape[1] % 128 else 3)
    for label in labels:
        out = call(kernel=label)
        assert torch.equal(out, expected), (label, int((out != expected).sum()))


@each_device
@pytest.mark.memcheck
@pytest.mark.parametrize("hidden", [128, 272])
def test_an_expert_layer(where, hidden):
    tokens = 5 if where == "cpu" else 450
    assert_every_expert_kernel(test_moe.make(where, "block", tokens, hidden=hidden, width=128))


@pytest.mark.hopper
@pytest.mark.parametrize("num_sms", [0, 2, 6])
@pytest.mark.parametrize("hidden", [256, 1024, 2432])
def test_experts_of_every_height_in_turn(num_sms, hidden):
    counts = torch.tensor([256, 1, 200, 130, 0, 64, 500, 65, 255, 17, 193, 128, 900, 3])
    layer = test_moe.make("cuda", "block", int(counts.sum()), 1, len(counts), hidden, 384)
    ids = torch.repeat_interleave(counts)
    layer.ids.copy_(ids[torch.randperm(len(ids)), None])
    ng.configure(num_sms=num_sms)
    assert_every_expert_kernel(layer)


@pytest.mark.hopper
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_experts_with_every_activation(activation):
    layer = test_moe.make("cuda", "block", 500, hidden=384, width=256)
    if activation.name == "relu2":
        up, _ = random_operand("fp8-block", (5, 256, 384), torch.Generator(), "cuda", gain=0.05)
        layer.stacks = up, layer.stacks[1]
    assert_every_expert_kernel(layer, activation=activation, pow2_scales=activation.name == "situ")
    assert_every_expert_kernel(layer, activation=activation, weigh_input=True)


@pytest.mark.hopper
def test_a_graph_of_experts_follows_its_routing():
    layer = test_moe.make("cuda", "block", 700, hidden=1152, width=256)
    layer.x[3] = torch.nan
    labels = gated_labels(layer.run)
    outs = layer.x.new_empty(len(labels), *layer.x.shape)
    replay = capture(
        lambda: [layer.run(kernel=label, out=out) for label, out in zip(labels, outs, strict=True)],
        "cuda",
    )
    for ids in (layer.ids.clone(), 2, -1, layer.ids * 2**40, layer.ids.flip(0)):
        layer.ids[:] = ids
        replay()
        expected = layer.run(kernel="sm90_ragged_block_256x128")
        assert labels and expected[4:].isfinite().all()
        assert_same(outs, expected.expand_as(outs))


def test_an_expert_prefill_gathers_and_stores_only_the_second_result():
    tokens, top_k, hidden, inner = 4096, 8, 7168, 256

    def weights(n, k):
        codes = torch.empty(256, n, k, dtype=torch.float8_e4m3fn)
        return ng.Operand(codes, torch.empty(256, n // 128, k // 128), "fp8-block")

    x, ids = torch.empty(tokens, hidden, dtype=torch.bfloat16), torch.zeros(tokens, top_k).int()
    stacks = weights(2 * inner, hidden), weights(hidden, inner)
    plan = ng.explain(ng.moe, x, ids, ids.float(), *stacks, device="h100")
    assert plan.label.startswith("sm90_gated_gather")
    assert plan.scratch_bytes < 1.03 * tokens * top_k * 2 * hidden


def plan_of(m, hidden, inner, format="fp8-block", dtype=torch.bfloat16):
    def weights(n, k):
        scale = torch.empty((n // 128, k // 128) if format == "fp8-block" else (n, 1))
        return ng.Operand(torch.empty(n, k, dtype=torch.float8_e4m3fn), scale, format)

    arguments = torch.empty(m, hidden, dtype=dtype), weights(2 * inner, hidden)
    return ng.explain(ng.mlp, *arguments, weights(hidden, inner), device="h100")


def test_a_prefill_is_fused_and_never_stores_the_first_result():
    m, hidden, inner = 4096, 2048, 6144
    plan = plan_of(m, hidden, inner)
    assert family_of(plan.label) == GATED
    assert plan.scratch_bytes < 1.04 * m * (hidden + inner)


def test_what_the_kernels_refuse_is_composed():
    plan = plan_of(4096, 2048, 6144, dtype=torch.float16)
    assert family_of(plan.label) != GATED
    assert "BF16" in plan.refused["sm90_gated_dense_block_256x128"]


def test_a_gemm_that_would_split_k_is_not_fused():
    refused = plan_of(32, 16384, 128).refused
    assert "split K" in refused["sm90_gated_dense_block_64x128"]
