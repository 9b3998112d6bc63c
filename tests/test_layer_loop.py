"""The layer loop: whole layers of few tokens, which must give the bits of the separate kernels."""

import functools
import itertools
import random
import re

import pytest
import torch

import narrowgemm as ng
import test_moe_options
from graphs import capture, grid_sizes
from matmul_cases import BF16, FP16, FP32
from narrowgemm._steps import FUNCTIONS
from operands import FP8, Guarded, bits
from public_calls import assert_same
from sweep import LAYER_LOOP, family_of
from test_linear import make
from test_mlp import Block

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

SCHEMES = ["block", "block", "block_pow2", "block_token", "block_static"]
SCHEMES += ["channel", "channel", "channel_static"]
APART = {"block": "fp8-group", "channel": "fp8-token"}


def configurations(call, draw):
    """Of each kernel in each form, one that does not split, and some that may."""
    kernels = {each.kernel for each in ng.explain(call).candidates}
    for kernel in sorted(each for each in kernels if family_of(each) == LAYER_LOOP):
        splits = 1, draw.randint(2, 4), draw.randint(5, 8)
        for values in itertools.product(splits, (0, 1), (0, 1)):
            try:
                plan = ng.explain(
                    call, kernel=kernel + ":split={},quantises={},ordered={}".format(*values)
                )
            except ng.UnsupportedError:
                continue
            yield draw.choice(plan.candidates).label


def split_in(label):
    """Labels with the same one give the same bits."""
    return 1 if "ordered=1" in label else int(re.search(r"split=(\d+)|$", label)[1] or 1)


def other_loop(call):
    """An unsplit configuration of another loop."""
    plan = ng.explain(call, options=ng.Options(batch_invariant=True))
    return next(each.label for each in plan.candidates if family_of(each.kernel) == "sm90_tile")


def random_activation(draw):
    name = draw.choice(sorted(FUNCTIONS))
    has_gate = name != "relu2"
    return ng.Activation(name, interleaved=has_gate and draw.random() < 0.4), 1 + has_gate


def normal(draw, *shape, dtype):
    generator = torch.Generator().manual_seed(draw.randrange(2**31))
    return torch.randn(shape, generator=generator).to("cuda", dtype)


@pytest.mark.hopper
@pytest.mark.parametrize("seed", range(48))
def test_random_linear_layers(seed):
    draw = random.Random(seed)
    # On few SMs a cluster takes several tiles in turn, and laps its ring.
    ng.configure(num_sms=draw.choice((0, 0, 8)))
    m, dtype = draw.choice((1, 2, 3, 8, 9, 13, 16)), draw.choice((BF16, FP16))
    n, k = draw.choice((8, 136, 1100)), draw.choice((128, 272, 1168, 2880, 4096))
    layer = make("cuda", draw.choice(SCHEMES), n, k, seed)
    x = values = layer.tokens(m, dtype)
    step, terms = {}, {}
    if seed % 3 == 1:
        norm = ng.RMSNorm(normal(draw, k, dtype=draw.choice((dtype, FP32))) / 4, gemma=seed % 2)
        step = {"before": norm, "residual": draw.choice((None, layer.tokens(m, dtype, seed=1)))}
        total = x if step["residual"] is None else x + step["residual"]
        values = ng.rms_norm(total, norm.weight, gemma=norm.gemma)
    elif seed % 3 == 2:
        step["before"], width = random_activation(draw)
        x = normal(draw, m, width * k, dtype=dtype)
        values = ng.activate(x, step["before"])
    if draw.random() < 0.5:
        terms["bias"] = normal(draw, n, dtype=draw.choice((dtype, FP32)))
    if draw.random() < 0.5:
        terms["addend"] = normal(draw, m, n, dtype=draw.choice((dtype, FP32)))

    call = functools.partial(layer, x, **step, **terms)
    labels = list(configurations(call, draw))
    out_dtype = draw.choice((dtype, FP32))
    outputs = Guarded(len(labels), (m, n), out_dtype, "packed", x.device)
    unsplit = layer(values, out_dtype=out_dtype, kernel=other_loop(call), **terms)
    judge = layer.judge(values, **terms)
    for label, out in zip(labels, outputs.matrices, strict=True):
        result = call(kernel=label, out=out)
        if step.get("residual") is not None:
            assert_same(result[1], total)
        assert (verdict := judge(out)).passed, (label, verdict)
        if split_in(label) == 1:
            assert torch.equal(out, unsplit), label
    assert labels and not outputs.stray_writes().any()


@pytest.mark.hopper
@pytest.mark.parametrize("seed", range(24))
def test_random_mlps(seed):
    draw = random.Random(seed)
    ng.configure(num_sms=draw.choice((0, 0, 8)))
    activation, width = random_activation(draw)
    hidden, inner = draw.choice((272, 1168)), draw.choice((48, 704, 1280))
    block = Block("cuda", draw.choice(SCHEMES), hidden=hidden, inner=inner, gate=width)
    x = block.tokens(draw.choice((1, 5, 8, 11, 16)))
    bias = draw.choice((None, normal(draw, width * inner, dtype=BF16)))
    call = functools.partial(block, x, activation=activation, norm=block.norm, gate_up_bias=bias)
    labels = list(configurations(call, draw))
    for label in labels:
        any_rows = re.sub(r"rows=\d+,", "", label)
        middle = block.gate_up(x, before=block.norm, bias=bias, kernel=any_rows)
        block.gate_up.assert_right(middle, ng.rms_norm(x, block.norm.weight, 1e-5), bias=bias)
        block.down.assert_right(call(kernel=any_rows), ng.activate(middle, activation))
    assert labels
    ng.configure(batch_invariant=True)
    assert_same(call(), call(kernel=other_loop(call)))


@pytest.mark.hopper
@pytest.mark.parametrize("seed", range(48))
def test_random_expert_layers(seed):
    draw = random.Random(seed)
    ng.configure(num_sms=draw.choice((0, 0, 8)))
    fixed = dict.fromkeys(("mixed", "weigh_input", "up_scale", "down_bias", "by_expert"), False)
    fixed |= {"format": draw.choice(("fp8-block", "fp8-channel")), "top_k": draw.choice((1, 4, 15))}
    fixed |= {"tokens": draw.choice((1, 3, 8, 9, 16)), "experts": draw.choice((1, 7, 40))}
    layer = test_moe_options.Layer(seed, "cuda", **fixed)
    if seed % 8 < 2:  # All slots on one expert, or none on any.
        layer.ids.fill_(seed % 8 - 1)
    labels = list(configurations(layer.run, draw))
    sorted_layer = layer.run(
        kernel=f"sm90_tile_{'channel' if is_by_row(layer) else 'block'}_128x128:split=1"
    )
    for label in labels:
        out = layer.run(kernel=label)
        assert layer.fault(out) is None, label
        if split_in(label) == 1:
            assert torch.equal(out, sorted_layer), label
    assert labels


def is_by_row(layer):
    return layer.stacks[0].format == "fp8-channel"


@pytest.mark.hopper
@pytest.mark.parametrize("scheme", APART)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_values_of_every_size_get_the_quantisers_codes(scheme, dtype):
    """An identity shows each code, times its scale."""
    k, limits = 256, torch.finfo(dtype)
    w = ng.quantize(torch.eye(k, device="cuda"), f"fp8-{scheme}")
    exponents = torch.arange(-135.0, 129.0) if dtype == BF16 else torch.arange(-26.0, 17.0, 0.25)
    x = torch.rand(len(exponents), k, generator=torch.Generator().manual_seed(0)).double() - 0.5
    x = (x * exponents.double().exp2().unsqueeze(1)).clamp(limits.min, limits.max).to("cuda", dtype)
    x[3, 5], x[20, 200], x[37] = torch.nan, torch.inf, 0
    expected = ng.matmul(ng.quantize(x, APART[scheme]), w, out_dtype=FP32)
    for rows, wanted in zip(x.split(8), expected.split(8), strict=True):
        assert len(grid_sizes(lambda rows=rows: ng.linear(rows, w))) == 1
        out = ng.linear(rows, w, out_dtype=FP32)
        torch.testing.assert_close(out, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.hopper
@pytest.mark.parametrize("scheme", APART)
@pytest.mark.parametrize("m", [1, 7, 16])
@pytest.mark.parametrize(("hidden", "inner"), [(2048, 6144), (7168, 288), (576, 7168)])
def test_by_default_a_layer_has_the_bits_of_its_parts(scheme, m, hidden, inner):
    block = Block("cuda", scheme, hidden=hidden, inner=inner)
    x, format = block.tokens(m), APART[scheme]
    tokens = ng.rms_norm(x, block.norm.weight, 1e-5, format=format)
    middle = ng.matmul(tokens, block.gate_up.w)
    assert_same(block.gate_up(x, before=block.norm), middle)
    assert_same(block.gate_up(x), ng.matmul(ng.quantize(x, format), block.gate_up.w))
    expected = ng.matmul(ng.activate(middle, format=format), block.down.w)
    assert_same(block(x, norm=block.norm), expected)


@pytest.mark.hopper
@pytest.mark.parametrize("split", [1, 2])
def test_zeros_come_out_as_from_the_other_loops(split):
    """A scale of 0 must not reach the padding of K, and a sum's zero keeps its sign."""
    w = ng.quantize(torch.rand(64, 144, device="cuda"), "fp8-channel")
    w = ng.Operand(w.codes, -w.scale, "fp8-channel")
    x = torch.rand(2, 144, device="cuda").bfloat16() + 1
    call = functools.partial(ng.linear, x, w, input_scale=torch.zeros(1, device="cuda"))
    fused = call(kernel=f"sm90_layer_channel_8x64:split={split},quantises=1,ordered=0")
    assert not fused.any()
    assert torch.equal(bits(fused), bits(call(kernel=f"sm90_stream_channel_16x64:split={split}")))


@pytest.mark.hopper
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_graph_of_expert_layers_follows_its_routing(tokens):
    options = test_moe_options.PLAIN | {"format": "fp8-block", "tokens": tokens, "experts": 24}
    layer = test_moe_options.Layer(0, "cuda", **options)
    assert len(grid_sizes(layer.run)) == 2
    source, out = layer.ids.clone(), torch.empty_like(layer.x)

    def work():
        for _ in range(3):
            layer.ids.copy_(source)
            layer.run(out=out)

    replay = capture(work, "cuda")
    for limit in (24, 1, 0, 5):
        source.copy_(torch.randint(-1, limit, source.shape, generator=layer.generator))
        replay()
        assert layer.fault(out) is None


def weights(*shape):
    codes = torch.empty(shape, dtype=FP8)
    scale = torch.empty(*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128))
    return ng.Operand(codes, scale, "fp8-block")


@pytest.mark.parametrize("card", ["h100", "h200"])
@pytest.mark.parametrize("shape", [(2112, 7168), (7168, 2048), (24576, 1536), (6144, 4096)])
@pytest.mark.parametrize("m", [1, 4, 16])
def test_a_decode_layer_is_one_kernel_with_no_workspace(card, shape, m):
    plan = ng.explain(ng.linear, torch.empty(m, shape[1], dtype=BF16), weights(*shape), device=card)
    assert family_of(plan.label) == LAYER_LOOP
    assert "quantises=1" in plan.label and plan.scratch_bytes == 0


@pytest.mark.parametrize("seed", range(40))
def test_every_form_of_a_gemm_splits_k_alike(seed):
    draw = random.Random(seed)
    m, n, k = draw.randint(1, 20), 256 * draw.randint(1, 48), 128 * draw.randint(1, 64)
    x, w = torch.zeros(m, k, dtype=BF16), weights(n, k)
    norm = ng.RMSNorm(x[0].clone())
    explain = functools.partial(ng.explain, device=draw.choice(("h100", "h200")))
    plans = [
        explain(ng.matmul, ng.quantize(x, "fp8-group"), w),
        explain(ng.linear, x, w),
        explain(ng.linear, x, w, before=norm),
        explain(ng.linear, x.repeat(1, 2), w, before="swiglu"),
        explain(ng.mlp, x, w, weights(k, n // 2), norm=norm),
    ]
    assert len({split_in(plan.label) for plan in plans}) == 1, [plan.label for plan in plans]


def test_an_expert_layer_of_one_token_keeps_only_its_activations():
    routing = torch.zeros(1, 8, dtype=torch.int32), torch.ones(1, 8)
    stacks = weights(16, 1536, 2048), weights(16, 2048, 768)
    x = torch.empty(1, 2048, dtype=BF16)
    plan = ng.explain(ng.moe, x, *routing, *stacks, device="h200")
    assert family_of(plan.label) == LAYER_LOOP
    assert plan.scratch_bytes <= 8 * 768 * 2 + 256
    weighed = ng.explain(ng.moe, x, *routing, *stacks, weigh_input=True, device="h200")
    assert family_of(weighed.label) != LAYER_LOOP
