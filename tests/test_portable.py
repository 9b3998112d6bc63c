"""What is particular to the portable kernels. Each operation's own tests sweep them too."""

import pytest
import torch

import narrowgemm as ng
from block_gemm_cases import Case
from graphs import capture
from narrowgemm import bench
from operands import ones
from sweep import Exactly, Problem, families

CARDS = ("a100", "l40s", "rtx4090", "rtx5090", "h20", "b200")


@pytest.mark.parametrize("family", families("portable"), indirect=True)
@pytest.mark.parametrize("operand", ["x", "w"])
def test_every_fp8_code_keeps_its_value_in_every_place(family, operand):
    """Row i holds code i among zeros, and the other operand is all ones."""
    device, k = family.device, 128
    codes = torch.zeros(256, k, dtype=torch.uint8)
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().to(device)
    for shift in range(4):
        places = (torch.arange(256) * 5 + shift) % k
        every = codes.scatter(1, places[:, None], torch.arange(256, dtype=torch.uint8)[:, None])
        pair = [every.view(torch.float8_e4m3fn).to(device), ones(256, k, device)]
        x, w = pair if operand == "x" else reversed(pair)
        scales = torch.ones(256, 1, device=device), torch.ones(2, 1, device=device)
        problem = Problem(x, scales[0], w, scales[1], out_dtype=torch.float32)
        expected = (values[:, None] if operand == "x" else values).expand(256, 256)
        labels = family.labels(problem)
        outs = torch.stack([problem.run(kernel=label) for label in labels])
        # A finite stand-in, because the bits of a NaN are not the point.
        family.judge(Exactly(expected.nan_to_num(1e6)), outs.nan_to_num(1e6, 2e6, 2e6), labels)
    family.assert_no_faults()


def balanced_labels(family, problem):
    labels = [label for label in family.labels(problem) if label.endswith("balanced=1")]
    assert labels
    return labels


# From several waves of tiles to fewer than one, where a tile has three or four pieces.
@pytest.mark.parametrize("family", families("portable_sm"), indirect=True)
@pytest.mark.parametrize("num_sms", [2, 5, 7, 13, 17, 26, 61])
def test_balanced_blocks_add_each_stage_once(family, num_sms):
    """The sums are exact. NaN codes lie in a tile's first, middle and last pieces."""
    case = Case(700, 300, 1616, values="integers", out_dtype=torch.float32, bias=torch.float32)
    problem = case.build(family.device)
    expected = problem.run(kernel="portable_mma").clone()
    assert problem.reference.check(expected, family.sum_error).passed
    for row, column, k in ((3, 299, 0), (400, 130, 801), (699, 7, 1615)):
        problem.x.view(torch.uint8)[row, k] = 0x7F
        problem.w.view(torch.uint8)[column, k] = 0xFF
        expected[row] = expected[:, column] = 1e9
    with ng.configure(num_sms=num_sms):
        labels = balanced_labels(family, problem)
        outs = torch.stack([problem.run(kernel=label) for label in labels])
    family.judge(Exactly(expected), outs.nan_to_num(1e9, 2e9, 2e9), labels)
    family.assert_no_faults()


@pytest.mark.parametrize("family", families("portable_sm"), indirect=True)
def test_balanced_calls_in_a_row_do_not_see_the_flags_of_the_last(family):
    first, second = (Case(2100, 1100, 1040, seed=seed).build(family.device) for seed in (0, 1))
    for label in balanced_labels(family, first):
        expected = [each.run(kernel=label) for each in (first, second)]
        outs = torch.empty(4, *first.shape, dtype=first.out_dtype, device=family.device)

        def calls(label=label, outs=outs):
            for problem, out in zip((first, second) * 2, outs, strict=True):
                problem.run(out, label)

        with ng.configure(dependent_launch=True):
            replay = capture(calls, family.device)
        for _ in range(2):
            outs.zero_()
            replay()
            assert torch.equal(outs, torch.stack(expected * 2)), label


@pytest.mark.parametrize("card", CARDS)
def test_every_operation_is_planned_on_a_fast_kernel(card):
    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype)

    m, n, k, groups = 40, 256, 512, 3
    x, w = (empty(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    wide_x, wide_w = (empty(rows, k, dtype=torch.bfloat16) for rows in (m, n))
    x4, w4 = (ng.quantize_nvfp4(each.zero_(), 1.0) for each in (wide_x, wide_w))
    experts = empty(groups, n, k, dtype=torch.float8_e4m3fn), empty(groups, 2, 4)
    offsets = empty(groups, dtype=torch.int32)
    plans = [
        ng.explain(ng.fp8_block_gemm, x, empty(m, 4), w, empty(2, 4), device=card),
        ng.explain(ng.fp8_grouped_gemm, x, empty(m, 4), *experts, offsets=offsets, device=card),
        ng.explain(ng.fp8_scaled_gemm, x, empty(m), w, empty(n), device=card),
        ng.explain(ng.gemm, wide_x, wide_w, device=card),
        ng.explain(ng.nvfp4_gemm, *x4, *w4, device=card),
        ng.explain(ng.nvfp4_gemm, wide_x, None, *w4, device=card),
    ]
    fast = ("portable_sm", "sm90_") if card == "h20" else "portable_sm"
    assert [plan.label for plan in plans if not plan.kernel.startswith(fast)] == []


@pytest.mark.parametrize("variants", [False, True])
def test_the_bench_suite(device, variants):
    shape = (4096, 4096) if device == "cuda" else (128, 256)
    options = bench.Options(device, [3], [shape], variants=variants, limit=2, rounds=1)
    results = bench.run(["portable"], options)
    assert results.stopped is None
    (case,) = results.cases
    assert case.times.keys() >= (
        {"chosen"} if variants else {"narrowgemm", "W4A4", "W4A16", "torch BF16"}
    )
    assert {name: each.error for name, each in case.times.items() if not case.us(name)} == {}
