"""Every kernel and configuration of the NVFP4 product."""

import contextlib
import dataclasses
import itertools

import pytest
import torch

import narrowgemm as ng
from graphs import capture, grid_sizes
from narrowgemm._checker import FP32_SUMS
from nvfp4_cases import FP4, MODES, build, from_parts, random_operand
from nvfp4_reference import pack
from operands import bits
from sweep import TAKE_EVERYTHING, Exactly, Family, WithinBound, best_and_worst, families, kernel_of

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

CASES = {
    "one_block": {"m": 1, "n": 1, "k": 16},
    "no_k": {"m": 3, "n": 5, "k": 0, "bias": FP32},
    "one_token": {"m": 1, "n": 200, "k": 1184, "alpha": 0.37},
    "half_a_word": {"m": 7, "n": 131, "k": 464, "strides": "padded", "out_layout": "odd_pitch"},
    "few_tokens": {"m": 17, "n": 136, "k": 2336, "bias": BF16, "out_dtype": FP16},
    "many_tokens": {"m": 261, "n": 264, "k": 160, "bias": FP32, "out_layout": "padded"},
    "more_tokens_than_rows": {"m": 389, "n": 280, "k": 288, "layouts": ("8x4", "128x4")},
    "long_tiles": {"m": 130, "n": 72, "k": 1312, "out_dtype": FP32},
    "linear": {"m": 33, "n": 70, "k": 320, "layouts": ("linear", "linear")},
    "linear_ragged": {"m": 9, "n": 70, "k": 96, "layouts": ("linear", "linear")},
    "linear_pitch": {"m": 9, "n": 70, "k": 80, "layouts": ("linear",) * 2, "strides": "padded"},
    "8x4": {"m": 19, "n": 141, "k": 224, "layouts": ("8x4", "128x4"), "out_layout": "transposed"},
    "8x4_weights": {"m": 70, "n": 29, "k": 224, "layouts": ("linear", "8x4")},
    "batch": {"m": 5, "n": 136, "k": 288, "batch": (3,), "alpha": "each", "bias": FP16},
    "tall_batch": {"m": 131, "n": 40, "k": 160, "batch": (2,), "layouts": ("128x4", "8x4")},
    "tall_shared": {"m": 150, "n": 152, "k": 96, "batch": (2,), "shared": True, "alpha": "each"},
    "shared_weight": {"m": 18, "n": 72, "k": 352, "batch": (3,), "shared": True},
    "misaligned": {"m": 5, "n": 33, "k": 96, "strides": "misaligned"},
    "strided": {"m": 20, "n": 33, "k": 48, "strides": "strided", "out_layout": "strided"},
    "transposed": {"m": 5, "n": 33, "k": 64, "strides": "transposed"},
}


def sm120_kernel():
    """The real one where it can run, and else its model."""
    native = f"{ng.device_info('cuda').capability}a" in {"120a", "121a"} & {
        *ng.cuda_architectures()
    }
    name = "sm120_nvfp4" if native else "sm120_nvfp4_model"
    if name not in {kernel.name for kernel in ng.kernels("nvfp4_gemm")}:
        pytest.skip("this build has no model of the SM120 instruction")
    return name


class Nvfp4Family(Family):
    def offered(self, problem):
        if self.name != "sm120_nvfp4":
            return super().offered(problem)
        with ng.configure(kernel=sm120_kernel()):
            try:
                return super().offered(problem)
            except RuntimeError as error:
                assert "layout: " in str(error) or "another format" in str(error)
                return []

    def labels(self, problem):
        labels = self.offered(problem)
        assert labels or not self.name.startswith(TAKE_EVERYTHING), problem.explain()
        return labels or pytest.skip(f"{self.name} refuses")


@pytest.fixture(params=families(operation="nvfp4_gemm"))
def family(request, lost_contexts):
    return Nvfp4Family(request.param, stepwise=lost_contexts > 0)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.mark.parametrize("case", CASES)
def test_every_configuration(family, mode, case):
    family.assert_right(build(family.device, mode, **CASES[case]))


@pytest.mark.parametrize("shared", ["x", "w"])
def test_a_batch_may_share_codes_and_not_their_scales(family, shared):
    random = torch.Generator().manual_seed(0)
    parts = {
        "x": random_operand((2, 300, 96), FP4, random),
        "w": random_operand((2, 136, 96), FP4, random),
    }
    parts[shared][0][1] = parts[shared][0][0]
    problem = from_parts(parts["x"], parts["w"], family.device, alpha=1.0)
    codes = getattr(problem, shared)
    family.assert_right(dataclasses.replace(problem, **{shared: codes[:1].expand_as(codes)}))


def test_the_cases_reach_every_kernel():
    """A family that refuses a case skips it, which must not hide a kernel."""
    names = {kernel.name for kernel in ng.kernels("nvfp4_gemm")}
    reached = set()
    for case, mode in itertools.product(CASES.values(), MODES):
        problem = build("cpu", mode, **case)
        for card in (None, "h100"):
            reached |= {each.kernel for each in problem.explain(card).candidates}
        with ng.configure(kernel="sm120_nvfp4"), contextlib.suppress(RuntimeError):
            reached.add(problem.explain("rtx5090").kernel)
    assert reached == names - {"sm120_nvfp4_model"}


@pytest.mark.parametrize("case", ["more_tokens_than_rows", "tall_shared"])
def test_hopper_may_widen_the_weights_where_they_are_the_smaller_operand(case):
    def swaps(**change):
        candidates = build("cpu", "w4a4", **CASES[case] | change).explain("h200").candidates
        return any("swapped=1" in each.label for each in candidates)

    assert swaps()
    assert not any((swaps(m=8), swaps(bias=FP32), swaps(out_dtype=FP32)))
    ng.configure(batch_invariant=True)
    assert not swaps()


@pytest.mark.parametrize("operand", ["x", "w"])
def test_all_codes_under_all_scales_are_exact(family, mode, operand):
    """The other operand is the identity, so each output is one decoded element."""
    codes = pack((torch.arange(32) + torch.arange(127)[:, None]) % 16)
    scales = torch.arange(127, dtype=FP4)[:, None].repeat(1, 2)
    every = codes, torch.stack([scales[:, 0], scales[:, 1].flip(0)], 1)
    identity = pack(2 * torch.eye(32, dtype=FP4)), torch.full((32, 2), 0x38, dtype=FP4)
    x, w = (every, identity) if operand == "x" else (identity, every)
    if MODES[mode] != FP4:
        x = ng.dequantize_nvfp4(*x, layout="linear", out_dtype=MODES[mode]), None
    problem = from_parts(x, w, family.device, out_dtype=FP32)
    family.assert_right(problem, Exactly(problem.reference.value.float()))


def test_sums_and_activations_may_pass_the_range_of_fp16(family, mode):
    largest = torch.full((9, 256), 0x77, dtype=FP4), torch.full((9, 32), 0x7E, dtype=FP4)
    value = 2.0**40 if mode == "bf16" else 2.0**15
    x = largest if mode == "w4a4" else (torch.full((9, 512), value, dtype=MODES[mode]), None)
    alpha = 2.0**-52 if mode == "bf16" else 2.0**-24
    family.assert_right(from_parts(x, largest, family.device, alpha=alpha, out_dtype=FP16))


@pytest.mark.parametrize("k", [512, 464])
@pytest.mark.parametrize("m", [1, 32])
def test_padding_of_the_scales_does_not_change_the_bits(family, m, k):
    clean, *poisoned = (
        build(family.device, "w4a4", m, 256, k, strides="padded", padding=byte)
        for byte in (0, 0x7F, 0x7E)
    )
    labels = best_and_worst(family.labels(clean))
    expected = torch.stack([clean.run(kernel=label) for label in labels])
    family.judge(WithinBound(clean.reference, FP32_SUMS), expected, labels)
    for problem in poisoned:
        outs = torch.stack([problem.run(kernel=label) for label in labels])
        assert torch.equal(bits(outs), bits(expected))
    family.assert_no_faults()


def test_a_nan_scale_spoils_its_own_line_and_a_sign_is_ignored(family, mode):
    random = torch.Generator().manual_seed(1)
    x, w = random_operand((9, 256), MODES[mode], random), random_operand((40, 256), FP4, random)
    for scales in (x[1], w[1]):
        if scales is not None:
            scales[3, 5] = 0x7F
            scales[4:7] |= 0x80
    problem = from_parts(x, w, family.device)
    assert problem.reference.value.isnan().sum() == (48 if mode == "w4a4" else 9)
    family.assert_right(problem)


@pytest.mark.parametrize("m", [5, 140])
def test_the_sm_limit_holds(family, mode, m):
    if family.device == "cpu":
        pytest.skip("the limit is on GPUs")
    ng.configure(num_sms=3)
    problem = build("cuda", mode, m, 520, 800, batch=(2,))
    labels = best_and_worst(family.labels(problem))
    family.assert_right(problem, labels=labels)
    out = problem.outputs(1).matrices[0]
    assert max(grid_sizes(lambda: [problem.run(out, label) for label in labels])) <= 3


@pytest.mark.parametrize("m", [5, 140])
def test_a_replay_under_dependent_launch_waits_for_its_operands(family, m):
    """Each step quantises other data into the same tensors, and then multiplies them."""
    ng.configure(dependent_launch=True)
    device = family.device
    n, k = (1024, 1024) if device == "cuda" else (24, 64)
    random = torch.Generator().manual_seed(m)
    sources = [[torch.randn(r, k, generator=random).to(device) for r in (m, n)] for _ in range(3)]
    g = torch.tensor(400.0, device=device)
    problem = build(device, "w4a4", m, n, k)
    labels = best_and_worst(family.labels(problem))

    def step(values, out, label):
        for source, at in zip(values, (0, 2), strict=True):
            targets = problem.operands[at : at + 2]
            torch.ops.narrowgemm.quantize_nvfp4(source, g, *targets, 0, None, False)
        problem.run(out, label)

    steps = [(values, label) for label in labels for values in sources]
    expected, outs = (problem.outputs(len(steps)).matrices for _ in range(2))
    with ng.configure(dependent_launch=False):
        for (values, label), out in zip(steps, expected, strict=True):
            step(values, out, label)
    capture(
        lambda: [step(v, o, label) for (v, label), o in zip(steps, outs, strict=True)], device
    )()
    assert not expected.isnan().any()
    wrong = (outs != expected).flatten(1).any(1).tolist()
    assert not [label for (_, label), bad in zip(steps, wrong, strict=True) if bad]


def test_batch_invariance(family, mode):
    ng.configure(batch_invariant=True)
    rows, k = (300, 2304) if family.device == "cuda" else (70, 576)
    whole = build(family.device, mode, rows, 72, k, layouts=("linear", "128x4"), out_dtype=FP32)
    first = family.labels(whole)[0]
    expected = whole.run(kernel=first)
    family.assert_right(whole, labels=[first])
    for m in (1, 9, 16, 33, 65, rows):
        x_scale = None if whole.x_scale is None else whole.x_scale[-m:]
        batch = dataclasses.replace(whole, x=whole.x[-m:], x_scale=x_scale)
        labels = family.labels(batch)
        if family.name == "cpu_threaded":  # Each instruction level has its own bits.
            labels = [first]
        elif not family.name.startswith("sm90"):
            labels = [label for label in labels if kernel_of(label) == kernel_of(first)]
        family.sweep(batch, Exactly(expected[-m:]), labels, note=f"M = {m}: ")
    family.assert_no_faults()


@pytest.mark.memcheck
@pytest.mark.parametrize(("m", "layout"), [(3, "128x4"), (70, "8x4"), (131, "linear")])
def test_without_slack(family, mode, m, layout):
    """Only the product runs on the device, since a sanitizer slows every kernel down."""
    case = {"m": m, "n": 41, "k": 192 if layout == "linear" else 160, "layouts": (layout, layout)}
    problem = build(family.device, mode, strides=None, **case)
    labels = best_and_worst(family.labels(problem))
    poison = torch.full(problem.shape, torch.nan, dtype=BF16)
    outs = [problem.run(poison.to(family.device, copy=True), label).cpu() for label in labels]
    judge = WithinBound(build("cpu", mode, **case).reference, FP32_SUMS)
    family.judge(judge, torch.stack(outs), labels)
    family.assert_no_faults()


def test_the_output_follows_the_activations(device):
    for mode, dtype in (("w4a4", BF16), ("bf16", BF16), ("fp16", FP16)):
        problem = build(device, mode, 3, 8, 32, batch=(2,), alpha=1.0)
        out = ng.nvfp4_gemm(*problem.operands)
        assert (out.shape, out.dtype) == ((2, 3, 8), dtype)
        problem.assert_right(out.flatten(0, 1))


@pytest.mark.parametrize(("batch", "m", "n"), [((), 0, 8), ((), 3, 0), ((0,), 3, 8)])
def test_empty_products(device, batch, m, n):
    problem = build(device, "w4a4", m, n, 32, batch=batch)
    assert ng.nvfp4_gemm(*problem.operands).shape == (*batch, m, n)


def _bytes(*shape):
    return torch.zeros(shape, dtype=FP4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": _bytes(4, 12)}, "x has K = 24 elements"),
        ({"x": torch.zeros(4, 64)}, "x has dtype float32"),
        ({"x": torch.zeros(4, 64, dtype=BF16)}, "x_scale is given"),
        ({"x_scale": None}, "x_scale is absent"),
        ({"x_scale": _bytes(4, 4)}, "x_scale has 16 bytes; in the 128x4 layout"),
        ({"x_scale_layout": "8x4"}, "x_scale has 512 bytes; in the 8x4 layout"),
        ({"x_scale_layout": "tiled"}, "x_scale_layout is 'tiled'"),
        ({"w": _bytes(8, 16)}, r"w has shape \[8, 16\]"),
        ({"w": _bytes(2, 8, 32)}, "w has 3 dimensions"),
        ({"w_scale": _bytes(4, 128).T}, "w_scale is strided"),
        ({"w_scale": torch.zeros(512)}, "w_scale has dtype float32"),
        ({"w_scale_layout": "linear"}, r"w_scale has shape \[128, 4\]"),
        ({"w_scale": _bytes(4, 8).T, "w_scale_layout": "linear"}, "w_scale has a last stride of 8"),
        ({"alpha": torch.ones(2)}, r"alpha has shape \[2\]"),
        ({"alpha": torch.ones(1, dtype=BF16)}, "alpha has dtype bfloat16"),
        ({"bias": torch.ones(7)}, r"bias has shape \[7\]"),
        ({"out": torch.ones(8, 4)}, r"out has shape \[8, 4\]"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(change, message):
    good = {"x": _bytes(4, 32), "x_scale": _bytes(128, 4), "w": _bytes(8, 32)}
    arguments = good | {"w_scale": _bytes(128, 4), "out": torch.ones(4, 8)} | change
    with pytest.raises(RuntimeError, match=message):
        ng.nvfp4_gemm(**arguments)
    assert (arguments["out"] == 1).all()
