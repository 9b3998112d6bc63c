"""Every configuration of every kernel of `fp8_scaled_gemm` and `gemm`, against FP64."""

import dataclasses

import pytest
import torch

import dense_checks as checks
import narrowgemm as ng
from block_gemm_cases import BF16, FP32
from graphs import REPLAYS, capture, copy_inputs, grid_sizes, step_labels, weight_shape
from operands import FP8, bits, ones
from sweep import Exactly, WithinBound, best_and_worst
from unblocked_gemm_cases import (
    CASES,
    FAMILIES,
    KINDS,
    MEMCHECK_SHAPES,
    HalfProblem,
    ScaledProblem,
    case_of,
    each_family_and,
)

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

# The CPU kernels share their loops with the block GEMM, whose tests give them the large shapes.
CPU_WORK = 7 * 10**6

each_kind = each_family_and(*KINDS)
each_operation = each_family_and("fp8", "bf16")


@pytest.mark.parametrize(
    ("family", "case"),
    [pair for kind in KINDS for pair in checks.pairings(CASES[kind], FAMILIES[kind], CPU_WORK)],
    indirect=["family"],
)
def test_every_configuration(family, case):
    checks.check_every_configuration(family, case)


@each_kind
def test_a_repeated_call_gives_the_same_bits(family, kind):
    rows = 140 if family.name == "sm90_tile" else 7
    case = case_of(kind, rows, 136, 2064, out_dtype=FP32).suited_to(family.name)
    checks.check_repeats(family, case.build(family.device))


@each_kind
def test_a_row_has_the_same_bits_in_every_batch(family, kind):
    n, k = (200, 2064) if family.device == "cuda" else (5, 144)
    whole = case_of(kind, 4096, n, k, out_dtype=FP32, bias=FP32).suited_to(family.name)
    checks.check_batch_invariance(family, whole.build(family.device))


@each_operation
@pytest.mark.parametrize("operand", ["x", "w", "out"])
def test_rows_more_than_4_gib_apart(family, kind, operand):
    m = 11 if family.name == "sm90_skinny" else 67
    checks.check_rows_far_apart(family, case_of(kind, m, 72, 272).build(family.device), operand)


@pytest.mark.memcheck
@each_kind
@pytest.mark.parametrize("shape", MEMCHECK_SHAPES.values(), ids=MEMCHECK_SHAPES)
def test_in_allocations_without_slack(family, kind, shape):
    checks.check_without_slack(family, case_of(kind, *shape, bias=BF16))


@pytest.mark.parametrize("kinds", [("fp8", "fp8_fast"), ("bf16", "fp16")], ids="-".join)
def test_the_smallest_cases_reach_every_kernel(kinds):
    cases = {
        f"{kind}-{name}": case_of(kind, *shape)
        for kind in kinds
        for name, shape in MEMCHECK_SHAPES.items()
    }
    checks.check_reach(cases, case_of(kinds[0], 1, 1, 1).operation)


@each_family_and("fp8")
@pytest.mark.parametrize("m", [3, 4, 128])
def test_a_longer_row_pitch_changes_nothing(family, kind, m):
    packed = case_of(kind, m, 384, 256, x_layout="packed", w_layout="packed").build(family.device)
    checks.check_row_pitch(family, packed)


@each_family_and("bf16")
def test_logits_are_not_rounded_through_bf16(family, kind):
    x, w = (torch.zeros(rows, 7168, dtype=BF16, device=family.device) for rows in (1, 256))
    x[0, :2], w[:2, 0], w[1, 1] = 1, 1, 2**-9
    logits = torch.zeros(1, 256, device=family.device)
    logits[0, 0], logits[0, 1] = 1, 1.001953125
    family.assert_right(HalfProblem(x, None, w, None, out_dtype=FP32), Exactly(logits))


@each_family_and("bf16", "fp16")
def test_operands_keep_their_whole_range(family, kind):
    """BF16 reaches far beyond FP16 at both ends, and FP16's smallest values are subnormal."""
    problem = case_of(kind, 5, 72, 272, values="integers", out_dtype=FP32).build(family.device)
    small, large = (2.0**-100, 2.0**110) if kind == "bf16" else (2.0**-24, 2.0**13)
    problem.x *= small
    problem.w *= large
    family.assert_right(problem, Exactly(problem.reference.value.float()))


@each_kind
def test_one_bad_row_spoils_no_other(family, kind):
    problem = case_of(kind, 8, 136, 272).build(family.device)
    bits(problem.x)[-1, 5] = -1
    assert problem.reference.value.isnan().any(1).tolist() == [False] * 7 + [True]
    family.assert_right(problem, labels=best_and_worst(family.labels(problem)))


@pytest.mark.parametrize("model", ["rtx4090", "rtx5090"])
def test_fused_a_has_a_kernel_on_cards_with_little_shared_memory(model):
    x, w = (torch.empty(rows, 7168, dtype=BF16) for rows in (1, 2112))
    assert ng.device_info(model).shared_bytes_per_block == 99 * 1024
    assert ng.explain(ng.gemm, x, w, device=model).kernel.startswith("portable_")


@each_kind
@pytest.mark.parametrize("rows", [5, 140])
def test_a_replay_sees_new_data(family, kind, rows):
    problem, other = (
        case_of(kind, rows, 72, 528, bias=BF16, seed=seed).build(family.device) for seed in (0, 1)
    )
    labels = best_and_worst(family.labels(problem))
    outs = problem.outputs(len(labels)).matrices
    replay = capture(lambda: list(map(problem.run, outs, labels)), family.device)
    names = ("x", "x_scale", "w", "w_scale", "bias")
    copy_inputs(other, problem, [name for name in names if getattr(other, name) is not None])
    replay()
    family.judge(WithinBound(other.reference, other.sum_error(family.name)), outs, labels)
    family.assert_no_faults()


def assert_chain(family, first, make_step, start, expected):
    """Each step reads the output of the one before, which holds NaN until that has ended."""
    ng.configure(dependent_launch=True, constant_weights=True)
    labels = step_labels(family, first)
    outs = first.outputs(len(labels) + 1).matrices

    def work():
        for before, after, label in zip(outs, outs[1:], labels, strict=False):
            make_step(before).run(after, label)

    replay = capture(work, family.device)
    for _ in range(REPLAYS):
        outs.fill_(torch.nan)[0] = start
        replay()
        judge = Exactly(expected(len(labels)))
        assert not judge.wrong(outs[-1:]).item(), judge.describe(outs[-1])


@each_family_and("fp8", "fp8_fast")
@pytest.mark.parametrize("rows", [5, 140])
def test_dependent_launch_waits_for_scales_and_bias(family, kind, rows):
    device, (n, k) = family.device, weight_shape(family)
    unit = torch.ones((), device=device)
    w = torch.zeros(n, k).index_fill_(1, torch.tensor(k - 1), -1).to(device, FP8)
    first = ScaledProblem(ones(rows, k, device), unit, w, unit, out_dtype=FP32, **KINDS[kind])

    # A step takes v to v - v * v, so 1 to 0, and a NaN that is read too early stays.
    def make_step(before):
        return dataclasses.replace(first, x_scale=before[:, -1], w_scale=before[0], bias=before[-1])

    assert_chain(family, first, make_step, 1, lambda _: torch.zeros(rows, n, device=device))


@each_family_and("bf16")
@pytest.mark.parametrize("rows", [5, 140])
def test_dependent_launch_waits_for_the_previous_product(family, kind, rows):
    size, _ = weight_shape(family)
    x = case_of(kind, rows, 1, size, x_layout="packed").build(family.device).x
    shift = torch.eye(size, dtype=BF16, device=family.device).roll(1, 0)
    first = HalfProblem(x, None, shift, None)

    def make_step(before):
        return dataclasses.replace(first, x=before)

    assert_chain(family, first, make_step, x, lambda steps: x.roll(steps, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [7, 140])
def test_no_kernel_has_more_blocks_than_the_sm_limit(kind, rows):
    problem = case_of(kind, rows, 5000, 272).build("cuda")
    out = problem.outputs(1).matrices[0]
    ng.configure(num_sms=7)
    labels = best_and_worst([each.label for each in problem.explain().candidates])
    sizes = grid_sizes(lambda: [problem.run(out, label) for label in labels])
    assert len(sizes) >= len(labels)
    assert max(sizes) <= 7
