"""`ng.linear` in each format, against FP64 on activations that plain torch has quantised."""

from dataclasses import dataclass

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import narrowgemm as ng
import nvfp4_reference
import quantize_reference
from graphs import capture
from matmul_cases import BF16, FP16, FP32, random_operand
from narrowgemm._checker import FP8_TENSOR_CORES, FP32_SUMS, Reference, decode_nvfp4
from operands import Guarded, bits, lay_out
from sweep import best_and_worst

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

# The weights' format, the call's keywords, and what x then becomes. The static scale clips some.
SCHEMES = {
    "block": ("fp8-block", {}, "group"),
    "block_pow2": ("fp8-block", {"pow2_scales": True}, "group"),
    "block_token": ("fp8-block", {"activations": "fp8-token"}, "row"),
    "block_static": ("fp8-block", {"input_scale": 0.011}, "static"),
    "group": ("fp8-group", {"activations": "fp8-group"}, "group"),
    "block32": ("fp8-block32", {}, "group32"),
    "group32_token": ("fp8-group32", {"activations": "fp8-token"}, "row"),
    "channel": ("fp8-channel", {}, "row"),
    "channel_static": (
        "fp8-channel",
        {"activations": "fp8-tensor", "input_scale": 0.011},
        "static",
    ),
    "tensor": ("fp8-tensor", {"activations": "fp8-tensor"}, "tensor"),
    "w4a16": ("nvfp4", {}, "wide"),
    "w4a4": ("nvfp4", {"input_scale": 300.0}, "nvfp4"),
    "bf16": (BF16, {}, "wide"),
}
MAIN = ("block", "channel", "w4a16", "w4a4")
QUANTISING = ("block", "block_static", "channel", "tensor", "w4a4")


@dataclass
class Layer:
    w: object
    values: torch.Tensor
    keywords: dict
    rule: str

    def __call__(self, x, **keywords):
        return ng.linear(x, self.w, **self.keywords, **keywords)

    def tokens(self, m, dtype=BF16, seed=0):
        """Their sizes differ by token and along K, so that a misplaced scale shows."""
        k, random = self.values.shape[1], torch.Generator().manual_seed(m + seed)
        x = torch.randn(m, k, generator=random) * torch.linspace(0.2, 2, k)
        return (x * (torch.rand(m, 1, generator=random) + 0.3)).to(self.values.device, dtype)

    def seen(self, x):
        """The values that meet the weights."""
        x, scale = x.cpu(), self.keywords.get("input_scale", torch.ones(())).cpu()
        if self.rule == "wide":
            return x.to(FP16 if x.dtype == FP16 else BF16)
        if self.rule == "nvfp4":
            return decode_nvfp4(*nvfp4_reference.quantize(x, scale)) / scale.double()
        if self.rule == "static":
            return quantize_reference.encode(x.float() / scale).double() * scale.double()
        pow2 = self.keywords.get("pow2_scales", False)
        rule, size = ("group", 32) if self.rule == "group32" else (self.rule, 128)
        codes, scale = quantize_reference.quantize(x, rule, size, pow2=pow2)
        return codes.double() * quantize_reference.spread(scale, x.shape, rule, size).double()

    def judge(self, x, **terms):
        reference = Reference(self.seen(x).to(x.device), self.values, **terms)
        is_fp8 = self.rule not in ("wide", "nvfp4")
        return lambda out: reference.check(
            out, FP8_TENSOR_CORES if is_fp8 and x.is_cuda else FP32_SUMS
        )

    def assert_right(self, out, x, **terms):
        verdict = self.judge(x, **terms)(out)
        assert verdict.passed, verdict


def make(device, scheme, n=136, k=288, seed=0):
    format, keywords, rule = SCHEMES[scheme]
    w, values = random_operand(format, (n, k), torch.Generator().manual_seed(seed), device)
    if "input_scale" in keywords:
        keywords = keywords | {"input_scale": torch.tensor(keywords["input_scale"], device=device)}
    return Layer(w, values, keywords, rule)


@pytest.mark.memcheck
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_and_count_of_tokens(device, scheme):
    layer = make(device, scheme)
    for m in (1, 2, 7, 33, 130):
        x = layer.tokens(m)
        out = layer(x)
        assert out.dtype == BF16
        layer.assert_right(out, x)
    assert layer(x[:0]).shape == (0, 136)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", QUANTISING)
@pytest.mark.parametrize("m", [1, 15, 67, 515])
def test_every_kernel_reads_the_workspace(scheme, m):
    layer = make("cuda", scheme, n=640, k=2048)
    x = layer.tokens(m)
    labels = best_and_worst([each.label for each in ng.explain(layer, x).candidates])
    judge = layer.judge(x)
    verdicts = {label: judge(layer(x, kernel=label)) for label in labels}
    assert verdicts and not {label: each for label, each in verdicts.items() if not each.passed}


@pytest.mark.memcheck
@pytest.mark.parametrize("scheme", MAIN)
@pytest.mark.parametrize("layout", ["padded", "odd_transposed", "strided"])
def test_types_strides_and_terms(device, scheme, layout):
    layer = make(device, scheme)
    bias, addend = torch.randn(136, device=device), torch.randn(9, 136, device=device).half()
    for dtype in (BF16, FP16, FP32):
        x = lay_out(layer.tokens(9, dtype), layout, device)
        assert layer(x).dtype == dtype
        guarded = Guarded(1, (9, 136), dtype, layout, device)
        out = layer(x, bias=bias, addend=addend, out=guarded.matrices[0])
        layer.assert_right(out, x, bias=bias, addend=addend)
        assert not guarded.stray_writes().any()
    repeated = x[:1].expand(9, -1)
    layer.assert_right(layer(repeated, out_dtype=FP16), repeated)


@pytest.mark.parametrize("scheme", ["block", "channel", "channel_static"])
def test_a_k_that_is_odd_or_zero(device, scheme):
    layer = make(device, scheme, k=131)
    x = layer.tokens(5)
    layer.assert_right(layer(x), x)
    empty = ng.quantize(torch.empty(136, 0, device=device), SCHEMES[scheme][0])
    bias = torch.randn(136, device=device).to(BF16)
    assert ng.linear(x[:, :0], empty, bias=bias, **layer.keywords).equal(bias.expand(5, -1))


def test_packed_scales_and_a_shard(device):
    layer = make(device, "block", n=256, k=512)
    scale = torch.randint(118, 124, (2, 4), device=device, dtype=torch.uint8).view(torch.int32)
    codes = layer.w.codes[64:, 64:]
    layer.w = ng.Operand(codes, scale, "fp8-block", offset=(64, 64))
    layer.values = layer.w.dequantize().double()
    x = layer.tokens(21)
    layer.assert_right(layer(x), x)


@pytest.mark.parametrize("scheme", MAIN)
def test_leading_dimensions_and_a_residual_in_place(device, scheme):
    layer = make(device, scheme)
    x, out = layer.tokens(6), torch.randn(3, 2, 136, device=device).transpose(0, 1)
    addend = out.flatten(0, 1).clone()
    assert layer(x.view(2, 3, -1), addend=out, out=out) is out
    layer.assert_right(out.flatten(0, 1), x, addend=addend)
    layer.assert_right(layer(x[0]).unsqueeze(0), x[:1])


@pytest.mark.parametrize("scheme", MAIN)
def test_a_token_has_the_same_bits_in_any_batch(device, scheme):
    ng.configure(batch_invariant=True)
    layer = make(device, scheme)
    x = layer.tokens(70)
    alone = layer(x[-3:])
    x[5, 100], x[6, 0] = torch.nan, torch.inf
    assert layer(x)[-3:].equal(alone)


@pytest.mark.parametrize("scheme", QUANTISING)
@pytest.mark.parametrize("dependent_launch", ["auto", True, False])
def test_weights_that_the_kernel_before_writes(device, scheme, dependent_launch):
    """The GEMM loads them early. Our quantiser, held to one SM, takes long to write them."""
    n, k = (1536, 2048) if device == "cuda" else (24, 256)
    layer, options = make(device, scheme, n, k), ng.Options(dependent_launch=dependent_launch)
    w, slowly = layer.w, ng.Options(dependent_launch=dependent_launch, num_sms=1)
    wide = torch.zeros(n, k, device=device)
    xs = [layer.tokens(m) for m in (3, 130)]
    outs = [x.new_empty(len(x), n) for x in xs]
    granularity = {"fp8-block": "block", "fp8-channel": "row", "fp8-tensor": "tensor"}

    def work():
        for x, out in zip(xs, outs, strict=True):
            bits(w.codes).zero_()
            if w.format == "nvfp4":
                ng.quantize_nvfp4(wide, w.global_scale, out=(w.codes, w.scale), options=slowly)
            else:
                target = w.codes, w.scale
                ng.quantize_fp8(wide, granularity[w.format], out=target, options=slowly)
            layer(x, out=out, options=options)

    work()
    for seed, run in enumerate([work, capture(work, device)] * 2):
        wide.normal_()
        for x in xs:
            x.copy_(layer.tokens(len(x), seed=seed))
        run()
        layer.values = w.dequantize().double()
        for x, out in zip(xs, outs, strict=True):
            layer.assert_right(out, x)


@pytest.mark.parametrize("m", [4, 200])
def test_a_replayed_chain_reuses_its_workspace_safely(device, m):
    size = 2048 if device == "cuda" else 128
    w = ng.quantize(torch.randn(size, size, device=device) / size**0.5, "fp8-block")
    x = torch.randn(m, size, device=device).to(BF16)
    out = torch.empty_like(x)

    def chain(step):
        y = x
        for _ in range(8):
            y = step(y)
        return y

    def work():
        out.copy_(chain(lambda y: ng.linear(y, w)))

    work()
    replay = capture(work, device)
    ng.configure(dependent_launch=False)
    for _ in range(3):
        x.normal_()
        replay()
        assert out.equal(chain(lambda y: ng.matmul(ng.quantize(y, "fp8-group"), w)))


@pytest.mark.parametrize("scheme", MAIN)
def test_a_graph_has_one_operator_and_no_guard_on_the_tokens(device, scheme):
    layer = make(device, scheme)

    def tokens(m):
        return layer.tokens(2 * m).view(m, 2, 288)

    traced = make_fx(lambda x: layer(x), tracing_mode="symbolic", _allow_non_fake_inputs=True)
    graph = traced(tokens(5))
    ours = [str(node.target) for node in graph.graph.nodes if "narrowgemm" in str(node.target)]
    assert ours == ["narrowgemm.linear.default"]
    # An engine drops the guards, and then runs the graph on any count.
    for m in (1, 40):
        layer.assert_right(graph(tokens(m)).flatten(0, 1), tokens(m).flatten(0, 1))
    assert graph(tokens(0)).shape == (0, 2, 136)


def test_inductor_serves_every_count_of_tokens_with_one_graph(device):
    torch.compiler.reset()
    layer = make(device, "block")

    @torch.compile(fullgraph=True)
    def compiled(x, residual):
        return layer(x[:, 16:304], addend=residual)

    for m in (5, 0, 1, 41):
        x = torch.nn.functional.pad(layer.tokens(m), (16, 16))
        residual = torch.randn(m, 136, device=device)
        if m == 5:
            for each in (x, residual):
                torch._dynamo.decorators.mark_unbacked(each, 0)
        with torch.compiler.set_stance("default" if m == 5 else "fail_on_recompile"):
            out = compiled(x, residual)
        assert out.shape == (m, 136)
        if m:
            layer.assert_right(out, x[:, 16:304], addend=residual)


def test_the_plan_is_the_gemms_with_room_for_the_input():
    layer = make("cpu", "block", n=512, k=1024)
    x = layer.tokens(33)
    plan = ng.explain(layer, x, device="h100")
    assert plan.kernel.startswith("sm90") and plan.scratch_bytes >= 33 * (1024 + 4 * 8)
    assert not any("quantize" in name for name in plan.refused)
    assert ng.explain(layer, x, kernel="cpu_reference").kernel == "cpu_reference"
    assert ng.explain(make("cpu", "w4a16", k=1024), x, device="h100").scratch_bytes == 0


ONE = torch.ones(1)
INVALID, UNSUPPORTED = ng.InvalidArgumentError, ng.UnsupportedError


@pytest.mark.parametrize(
    ("scheme", "change", "error", "message"),
    [
        ("block", {"x": torch.ones(4, 288, dtype=torch.int32)}, INVALID, "x has dtype torch.int32"),
        ("block", {"x": torch.ones(4, 256)}, INVALID, r"w.codes has shape .*K of x"),
        ("block", {"x": [1.0]}, INVALID, "x is a list"),
        ("block", {"w": torch.ones(2, 136, 288).to(BF16)}, INVALID, "w.codes has 3 dimensions"),
        ("block", {"activations": "fp8"}, INVALID, "activations is 'fp8'"),
        ("block", {"activations": "nvfp4"}, UNSUPPORTED, 'it should be "fp8-group", "fp8-token"'),
        ("channel", {"activations": "fp8-group"}, UNSUPPORTED, 'with w in "fp8-channel"'),
        ("bf16", {"activations": "fp8-token"}, UNSUPPORTED, "it should be None"),
        ("bf16", {"x": torch.ones(4, 288).half()}, UNSUPPORTED, "x is FP16; with BF16 weights"),
        ("bf16", {"input_scale": ONE}, INVALID, "input_scale is given"),
        (
            "block",
            {"activations": "fp8-group", "input_scale": ONE},
            INVALID,
            "input_scale is given",
        ),
        ("block", {"input_scale": torch.ones(4)}, INVALID, "input_scale has 4 elements"),
        ("block", {"input_scale": ONE.half()}, INVALID, "input_scale has dtype float16"),
        ("block", {"input_scale": 0.5}, INVALID, "input_scale"),
        ("block", {"input_scale": ONE, "pow2_scales": True}, INVALID, "pow2_scales is set"),
        ("w4a16", {"activations": "nvfp4"}, INVALID, "input_scale is absent"),
        ("block", {"bias": torch.ones(4, 136)}, INVALID, "bias has 2 dimensions"),
        ("block", {"addend": torch.ones(3, 136)}, INVALID, r"addend has shape \[3, 136\]"),
        ("block", {"kernel": "cpu_quantize_reference"}, INVALID, "cpu_quantize_reference"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(scheme, change, error, message):
    layer, out = make("cpu", scheme), torch.zeros(4, 136)
    with pytest.raises(error, match=message):
        ng.linear(**{"x": layer.tokens(4), "w": layer.w, "out": out} | change)
    assert not out.any()


def test_the_output_may_not_be_the_input():
    layer = make("cpu", "block", n=288)
    x = layer.tokens(4)
    with pytest.raises(INVALID, match="out overlaps x"):
        layer(x, out=x)
