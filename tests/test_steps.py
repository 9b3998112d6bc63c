"""`ng.rms_norm` and `ng.activate`: every kernel against FP64 and plain torch's quantiser."""

import math

import pytest
import torch

import narrowgemm as ng
import quantize_reference
from matmul_cases import BF16, FP16, FP32
from narrowgemm._step_checker import StepReference, exact_step
from operands import bits, lay_out
from quantize_reference import assert_same_bits, assert_same_result

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

ACTIVATIONS = {
    "swiglu": ng.Activation("swiglu"),
    "clamped": ng.Activation("swiglu", limit=2.5),
    "interleaved": ng.Activation("swiglu", interleaved=True),
    "gpt-oss": ng.Activation("gpt-oss", interleaved=True),
    "gpt-oss-alpha": ng.Activation("gpt-oss", alpha=1.25, limit=3),
    "situ": ng.Activation("situ", beta=3, linear_beta=5),
    "situ-plain-up": ng.Activation("situ", linear_beta=None),
    "geglu": ng.Activation("geglu"),
    "geglu-tanh": ng.Activation("geglu-tanh"),
    "relu2": ng.Activation("relu2"),
}
MAIN = ("norm", "add", "swiglu")
# The call's keywords, and the reference's granularity and group size.
FORMATS = {
    "group": ({"format": "fp8-group"}, "group", 128),
    "group32": ({"format": "fp8-group32"}, "group", 32),
    "token": ({"format": "fp8-token"}, "row", 0),
    "pow2": ({"format": "fp8-group", "pow2_scales": True}, "group", 128),
    "static": ({"format": "fp8-tensor", "scale": 0.011}, "tensor", 0),
}


class Step:
    """A step with random inputs, whose sizes differ by token and along K."""

    def __init__(self, device, name, m, k, dtype=BF16, layout="padded"):
        random = torch.Generator().manual_seed(k)

        def draw(columns):
            x = torch.randn(m, columns, generator=random) * torch.linspace(0.2, 4, columns)
            return lay_out(
                (x * (torch.rand(m, 1, generator=random) + 0.3)).to(dtype), layout, device
            )

        self.step, self.residual = ACTIVATIONS.get(name), None
        self.x = draw(2 * k if self.step and name != "relu2" else k)
        if not self.step:
            weight = torch.randn(1, k, generator=random).to(FP32 if name == "gemma" else dtype)
            self.step = ng.RMSNorm(lay_out(weight, layout, device)[0], 0.01, name == "gemma")
            self.residual = None if name == "norm" else draw(k)

    def __call__(self, rows=slice(None), **keywords):
        x, step = self.x[rows], self.step
        if "scale" in keywords:
            keywords["scale"] = torch.tensor(keywords["scale"], device=x.device)
        if isinstance(step, ng.Activation):
            return ng.activate(x, step, **keywords)
        if self.residual is None:
            return ng.rms_norm(x, step.weight, step.eps, gemma=step.gemma, **keywords)
        keywords |= {"residual": self.residual[rows], "gemma": step.gemma}
        result, total = ng.rms_norm(x, step.weight, step.eps, **keywords)
        assert_same_bits(total, self.input()[rows], "the sum")
        return result

    def input(self):
        return self.x.cpu() if self.residual is None else self.x.cpu() + self.residual.cpu()

    def labels(self, **keywords):
        return [each.label for each in ng.explain(self, **keywords).candidates]

    def assert_right(self, formats=FORMATS):
        reference = StepReference(exact_step(self.input(), self.step), self.x.dtype)
        plain = {label: self(kernel=label) for label in self.labels()}
        for label, values in plain.items():
            assert (values.dtype, values.shape) == (self.x.dtype, reference.exact.shape)
            assert reference.check_values(values) is None, label
        for name in formats:
            keywords = FORMATS[name][0]
            for label in self.labels(**keywords):
                # All of a GPU's kernels give the same bits.
                values = plain[label] if label in plain else self()
                result = self(kernel=label, **keywords)
                assert_quantized(result, values.cpu(), name, f"{name} by {label}")


def assert_quantized(result, values, name, what):
    keywords, granularity, size = FORMATS[name]
    if "scale" in keywords:
        scale = torch.tensor([[keywords["scale"]]])
        expected = quantize_reference.encode(values.float() / scale), scale
    else:
        pow2 = "pow2_scales" in keywords
        expected = quantize_reference.quantize(values, granularity, size, pow2=pow2)
    assert result.format == keywords["format"]
    assert_same_result((result.codes, result.scale), expected, what)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("name", ["norm", "add", "gemma", *ACTIVATIONS])
def test_every_step_kernel_and_format(device, name, dtype):
    Step(device, name, 11, 296, dtype).assert_right()


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("k", [0, 1, 8, 131, 4096, 4104, 8192, 8200, 32768, 33000])
def test_widths_around_each_limit(device, name, k):
    Step(device, name, 2, k).assert_right(("group", "group32", "token"))


@pytest.mark.parametrize("k", [6144, 6152, 24576, 24584])
def test_widths_around_the_other_activations_limits(device, k):
    Step(device, "swiglu", 2, k).assert_right(("token",))
    Step(device, "geglu-tanh", 2, k).assert_right(("token",))


@pytest.mark.parametrize("name", ["gemma", "gpt-oss", "swiglu"])
@pytest.mark.parametrize("layout", ["odd_pitch", "misaligned", "odd_transposed", "strided"])
def test_any_strides(device, name, layout):
    Step(device, name, 5, 264, layout=layout).assert_right(("group", "token"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("num_sms", [0, 3])
def test_many_tokens(name, num_sms):
    with ng.configure(num_sms=num_sms):
        Step("cuda", name, 777, 1160).assert_right(("group", "token"))


@pytest.mark.parametrize("name", ["add", "swiglu", "geglu-tanh"])
def test_a_rows_bits_depend_on_neither_the_batch_nor_the_kernel(device, name):
    step = Step(device, name, 700 if device == "cuda" else 9, 5128)
    whole = step()
    for label in [None, *(step.labels() if device == "cuda" else [])]:
        assert_same_bits(step(slice(7, 8), kernel=label), whole[7:8], label)
        assert torch.equal(bits(step(kernel=label)), bits(whole)), label


@pytest.mark.parametrize("name", ["add", *ACTIVATIONS])
def test_nan_and_inf_stay_in_their_token(device, name):
    step = Step(device, name, 9, 136)
    clean = step().cpu()
    step.x[1, 3], step.x[3, -1], step.x[5, 4] = math.nan, math.nan, math.inf
    others = [0, 2, 4, 6, 7, 8]
    for label in step.labels():
        values = step(kernel=label).cpu()
        assert_same_bits(values[others], clean[others], label)
        assert values[[1, 3]].isnan().any(1).all(), label
        for format in ("group", "token", "pow2", "static"):
            keywords = FORMATS[format][0]
            kernel = label if label in step.labels(**keywords) else None
            assert_quantized(
                step(kernel=kernel, **keywords), values, format, f"{format} by {label}"
            )


@pytest.mark.parametrize(
    ("activation", "pair", "expected"),
    [
        ("swiglu", (12, -11), -131.9992),
        (ng.Activation("swiglu", limit=10), (12, -11), -99.9955),
        (ng.Activation("swiglu", limit=10), (-12, 11), -7.3730e-4),
        ("gpt-oss", (12, -11), -41.9997),
        ("situ", (12, -11), -41.1596),
        ("geglu", (1, 2), 1.68269),
        ("geglu-tanh", (1, 2), 1.68238),
        ("swiglu", (-200, 3), 0),
        ("geglu-tanh", (1e20, 1), 1e20),
    ],
)
def test_known_values(device, activation, pair, expected):
    result = ng.activate(torch.tensor(pair, dtype=FP32, device=device), activation)
    assert result.item() == pytest.approx(expected, rel=1e-5)


def test_the_reference_agrees_with_torch_and_sees_one_wrong_element():
    step = Step("cpu", "norm", 4, 256)
    exact = exact_step(step.x, step.step)
    weight = step.step.weight.double()
    assert torch.allclose(exact, torch.rms_norm(step.x.double(), [256], weight, 0.01))
    reference, values, operand = StepReference(exact, BF16), step(), step(format="fp8-group")
    assert reference.check_quantized(operand.codes, operand.scale, 128) is None
    assert "scales" in reference.check_quantized(operand.codes, operand.scale * 1.01, 128)
    bits(values)[2, 5] ^= 2
    bits(operand.codes)[2, 5] ^= 2
    assert "1 of 1024 values" in reference.check_values(values)
    assert "1 of 1024 codes" in reference.check_quantized(operand.codes, operand.scale, 128)


@pytest.mark.parametrize("format", [None, "fp8-group", "fp8-token", "fp8-tensor", "nvfp4"])
@pytest.mark.parametrize("leading", [(), (0,), (2, 3), (2, 1, 3)])
def test_leading_dimensions_and_every_format(device, format, leading):
    x = torch.randn(*leading, 288, device=device).bfloat16()
    weight = torch.randn(288, device=device).bfloat16()
    rows = x.reshape(-1, 288)
    normed, total = ng.rms_norm(x, weight, residual=x, format=format)
    assert torch.equal(total, x + x)
    for result, values in (
        (normed, ng.rms_norm(rows + rows, weight).view(x.shape)),
        (ng.activate(x, format=format), ng.activate(rows).view(*leading, 144)),
    ):
        if format is None:
            assert_same_bits(result, values)
        else:
            expected = ng.quantize(values, format)
            assert_same_result((result.codes, result.scale), (expected.codes, expected.scale))


@pytest.mark.parametrize("target", ["x", "residual"])
def test_the_operator_writes_the_sum_in_place(device, target):
    step = Step(device, "add", 5, 4104)
    total, expected = step.input(), step()
    for label in step.labels():
        given = {"x": step.x.clone(), "residual": step.residual.clone()}
        out = torch.empty_like(expected)
        norm = step.step.weight, given["residual"], given[target], 0.01, False
        torch.ops.narrowgemm.rms_norm(given["x"], *norm, out, None, None, 0, False, label)
        assert_same_bits(given[target], total, label)
        assert_same_bits(out, expected, label)


def test_the_planner_takes_one_chunk_for_few_tokens_and_four_for_many():
    def label(m, k):
        x = torch.empty(m, k, dtype=BF16)
        return ng.explain(ng.rms_norm, x, x[0], format="fp8-group", device="h200").label

    assert label(1, 4096) == "portable_prologue_vector:chunks=1,threads=512"
    assert label(4096, 4096) == "portable_prologue_vector:chunks=4,threads=128"
    assert label(1, 33000) == label(1, 131) == "portable_prologue_scalar"


X, WEIGHT = torch.ones(2, 32, dtype=BF16), torch.ones(32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ng.rms_norm(X.double(), WEIGHT), "x has dtype torch.float64"),
        (lambda: ng.rms_norm(X, WEIGHT[:8]), r"weight has shape \[8\]; it should be \[32\]"),
        (lambda: ng.rms_norm(X, None), "weight"),
        (lambda: ng.rms_norm(X, WEIGHT, -1), "eps is -1"),
        (lambda: ng.rms_norm(X, WEIGHT, "a"), "eps is 'a'"),
        (lambda: ng.rms_norm(X, WEIGHT, residual=X.float()), "residual has dtype float32"),
        (lambda: ng.rms_norm(X, WEIGHT, residual=X[:1]), r"residual has shape \[1, 32\]"),
        (lambda: ng.rms_norm(X, WEIGHT, format="fp8"), "format is 'fp8'"),
        (lambda: ng.rms_norm(X, WEIGHT, format="fp8-token", scale=WEIGHT[0]), "with a scale"),
        (lambda: ng.rms_norm(X, WEIGHT, format="fp8-tensor", scale=WEIGHT), "has 32 elements"),
        (lambda: ng.activate(X, pow2_scales=True), "pow2_scales"),
        (lambda: ng.activate(X, "silu"), """activation is 'silu'; it should be "swiglu", """),
        (lambda: ng.activate(X[:, :7]), "x has 7 columns"),
        (lambda: ng.activate(X, ng.Activation("swiglu", limit=0)), "limit is 0"),
        (lambda: ng.activate(X, ng.Activation("situ", beta=math.nan)), "beta is nan"),
        (lambda: ng.activate(X, ng.Activation("relu2", interleaved=True)), "interleaved is set"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(ng.InvalidArgumentError, match=message):
        call()
