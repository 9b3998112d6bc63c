"""Inputs that inference servers produce and that kernels of this kind are known to get wrong."""

import itertools
import re

import pytest
import torch

import narrowgemm as ng
from block_gemm_cases import BF16, FP32, Case
from dense_checks import check_row_pitch
from graphs import capture
from operands import bits, ones
from random_calls import OPERATORS, random_call
from sweep import Exactly, Problem, best_and_worst
from trials import launch, moved, offered

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")


def assert_all_equal(family, problem, value):
    expected = torch.full(problem.shape, value, dtype=problem.out_dtype, device=family.device)
    family.assert_right(problem, Exactly(expected))


def product_of_ones(device, n, k, x_scale, w_scale, **options):
    scales = [torch.tensor(values, dtype=FP32, device=device) for values in (x_scale, w_scale)]
    return Problem(ones(1, k, device), scales[0], ones(n, k, device), scales[1], **options)


@pytest.mark.parametrize("m", [3, 4, 128])
def test_a_longer_row_pitch_changes_nothing(family, m):
    packed = Case(m, 384, 256, x_layout="packed", w_layout="packed").build(family.device)
    check_row_pitch(family, packed)


def test_scales_are_not_rounded_to_powers_of_two(family):
    assert_all_equal(family, product_of_ones(family.device, 128, 128, [[0.75]], [[0.625]]), 60)


def test_a_partial_last_block(family):
    problem = product_of_ones(family.device, 576, 576, [[1] * 5], [[1, 2, 3, 4, 5]] * 5)
    assert_all_equal(family, problem, 1600)


@pytest.mark.parametrize(
    ("width", "sums"), [(384, [896]), (192, [256, 640]), (64, [64, 64, 128, 128, 256, 256])]
)
def test_shards_that_cut_a_scale_block(family, width, sums):
    for start, expected in zip(range(0, 384, width), sums, strict=True):
        w_scale = [1, 2, 4][start // 128 : (start + width + 127) // 128]
        x_scale = [1] * ((width + 127) // 128)
        shard = product_of_ones(
            family.device, 128, width, [x_scale], [w_scale], w_offset=(0, start)
        )
        assert_all_equal(family, shard, expected)


@pytest.mark.parametrize("switch", ["setting", "deterministic_algorithms"])
def test_a_row_does_not_depend_on_its_batch(device, switch):
    if switch == "setting":
        ng.configure(batch_invariant=True)
    else:
        torch.use_deterministic_algorithms(True)
    # Few columns and a long K, where splitting K would pay in the small batches alone.
    alone = Case(1, 72, 4096, out_dtype=FP32).build(device)
    expected = alone.run()
    for m in (31, 32, 33, 257):
        batch = Case(m, 72, 4096, out_dtype=FP32, seed=m).build(device)
        batch.w, batch.w_scale = alone.w, alone.w_scale
        bits(batch.x)[m // 2], batch.x_scale[m // 2] = bits(alone.x)[0], alone.x_scale[0]
        assert torch.equal(batch.run()[m // 2], expected[0]), f"M = {m}"
    torch.use_deterministic_algorithms(False)  # It forbids the reference's own matrix product.
    alone.assert_right(expected)


@pytest.mark.parametrize("bad", [3e38, torch.inf, torch.nan])
def test_one_bad_row_spoils_no_other(family, bad):
    weights = Case(8, 136, 256).build(family.device)
    x = torch.randn(8, 256, generator=torch.Generator().manual_seed(0)).to(family.device, BF16)

    def with_last_row(value):
        x[-1] = value
        return Problem(*ng.quantize_fp8(x, "group"), weights.w, weights.w_scale)

    clean, spoilt = with_last_row(0), with_last_row(bad)
    labels = best_and_worst(family.labels(clean))
    family.assert_right(clean, labels=labels)
    expected, outs = (
        torch.stack([problem.run(kernel=label)[:-1] for label in labels])
        for problem in (clean, spoilt)
    )
    for index in Exactly(expected).wrong(outs).nonzero().flatten().tolist():
        family.record(labels[index], "the other rows changed")
    family.assert_no_faults()


def test_no_tokens_through_the_quantiser_and_the_gemm(device):
    problem = Case(4, 256, 128).build(device)
    nothing = ng.quantize_fp8(torch.empty(0, 128, dtype=BF16, device=device), "group")
    out = ng.fp8_block_gemm(*nothing, problem.w, problem.w_scale)
    assert (out.shape, out.dtype) == ((0, 256), BF16)
    problem.assert_right(problem.run())


def assert_right(call, arguments):
    fault = call.fault({name: arguments[name].cpu() for name in call.expected})
    assert fault is None, fault


@pytest.mark.parametrize("operator", OPERATORS)
def test_no_tokens_and_then_some(device, operator):
    for seed, m in itertools.product(range(3), (0, 4)):
        call = random_call(seed, operator, m=m, n=48, k=128)
        arguments = moved(call, device)
        launch(operator, arguments)
        assert_right(call, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "operator", ["fp8_experts", *(name for name in OPERATORS if "gemm" in name)]
)
def test_a_replay_after_a_larger_call_keeps_to_its_own_scratch(operator):
    options = {"k": 1040, "x_ue8m0": True, "in_place": False}
    small, large = (random_call(0, operator, m=m, n=n, **options) for m, n in ((4, 48), (600, 400)))
    arguments = moved(small, "cuda")
    # A configuration that splits K, if there is one, since it may keep its parts in scratch.
    labels = itertools.chain(*offered(operator, arguments).values())
    label = next((each for each in labels if re.match("portable_sm80.*split=2", each)), None)
    label = None if operator == "fp8_experts" else label
    replay = capture(lambda: launch(operator, arguments, label), "cuda")
    launch(operator, moved(large, "cuda"))
    fresh = [torch.full((2**size,), 7.0, device="cuda") for size in range(4, 20) for _ in range(4)]
    replay()
    assert_right(small, arguments)
    assert (torch.cat(fresh) == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("operator", OPERATORS)
def test_tensors_on_a_device_that_is_not_current(operator):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    call = random_call(0, operator, m=20, n=144, k=528, rank=16)
    copies = [moved(call, f"cuda:{index}") for index in (0, 1)]
    with torch.cuda.device(0):
        for arguments in copies:
            launch(operator, arguments)
            assert torch.cuda.current_device() == 0
            assert_right(call, arguments)
    for name in call.expected:
        assert torch.equal(*(bits(arguments[name]).cpu() for arguments in copies))
