"""Checks that every dense GEMM must pass, whatever its formats. `family` is a `sweep.Family`."""

import dataclasses
import itertools
import math

import pytest
import torch

import narrowgemm as ng
from operands import bits, lay_out, token_major
from sweep import (
    DENSE_LOOP,
    FAMILY_MARKS,
    SAME_SIGN_ALLOWANCE,
    Exactly,
    WithinBound,
    best_and_worst,
    family_names,
    family_of,
    kernels_per_32,
    swept_kernels,
)

# The multiplications that a CPU kernel is given at most, to keep the suite quick.
CPU_WORK = {"cpu_reference": 10**7, "cpu_threaded": 4 * 10**8}


def _suits(family, case):
    if family in CPU_WORK:
        return case.m * case.n * case.k <= CPU_WORK[family]
    return family == "portable_mma" or {case.x_layout, case.w_layout} <= {"packed", "padded"}


def _limit_sms(case, device):
    if case.num_sms and device != "cpu":
        ng.configure(num_sms=min(case.num_sms, ng.device_info(device).sm_count))


def pairings(cases, families=None, cpu_work=math.inf):
    """Parameters for each family with each case that suits it. Of equal cases, the first."""
    names = {}
    for (name, case), family in itertools.product(cases.items(), families or family_names()):
        if _suits(family, case) and (
            family not in CPU_WORK or case.m * case.n * case.k <= cpu_work
        ):
            names.setdefault((family, case.suited_to(family)), name)
    return [
        pytest.param(family, case, id=f"{family}-{name}", marks=FAMILY_MARKS[family])
        for (family, case), name in names.items()
    ]


def check_every_configuration(family, case):
    _limit_sms(case, family.device)
    problem = case.build(family.device)
    labels = family.labels(problem)
    sum_error = problem.sum_error(family.name)
    if case.values == "integers":
        judge = Exactly(problem.reference.value.to(case.out_dtype))
    elif case.values == "positive" and family.name.startswith(("sm90", "portable_sm89")):
        judge = WithinBound(problem.reference, SAME_SIGN_ALLOWANCE * sum_error)
    else:
        # A norm over few elements is too noisy for the rule, and one over NaN has no meaning.
        norm_rule = case.m * case.n >= 1000 and case.obeys_norm_rule
        judge = WithinBound(problem.reference, sum_error, norm_rule)
    family.assert_right(problem, judge, labels)


def check_repeats(family, problem):
    labels = family.labels(problem)
    first, *repeats = (problem.outputs(len(labels)).matrices for _ in range(3))
    for outs in (first, *repeats):
        for label, out in zip(labels, outs, strict=True):
            family.launch(problem, out, label)
    family.judge(WithinBound(problem.reference, problem.sum_error(family.name)), first, labels)
    for outs in repeats:
        for index in Exactly(first).wrong(outs).nonzero().flatten().tolist():
            family.record(labels[index], "other bits on a repeat")
    family.assert_no_faults()


def check_batch_invariance(family, whole):
    """`whole` has 4096 rows."""
    ng.configure(batch_invariant=True)
    if family.name == "cpu_threaded":
        # Each instruction level has its own order of summation, and the level never depends on M.
        for label in family.labels(whole):
            _compare_batches(family, whole, label, lambda batch, label=label: [label])
        return
    # The planner moves between the Hopper families as M grows, so both must match its choice.
    kernel = None if family.name.startswith("sm90") else family.labels(whole)[0]
    _compare_batches(family, whole, kernel, family.offered)


def _compare_batches(family, whole, kernel, labels_of):
    expected = whole.run(kernel=kernel)
    verdict = whole.reference.check(expected, whole.sum_error(family.name))
    assert verdict.passed, verdict

    compared = 0
    for m in (1, 2, 8, 9, 16, 31, 32, 33, 64, 65, 128, 129, 257, 1000, 4096):
        rows = slice(-m, None)
        by_row = {name: getattr(whole, name) for name in ("x", "x_scale", "addend")}
        batch = dataclasses.replace(
            whole, **{name: each[rows] for name, each in by_row.items() if each is not None}
        )
        labels = labels_of(batch)
        family.sweep(batch, Exactly(expected[rows]), labels, note=f"M = {m}: ")
        compared += len(labels)
    if not compared:
        pytest.skip(f"{family.name} has no batch-invariant configuration")
    family.assert_no_faults()


def check_row_pitch(family, packed):
    labels = family.labels(packed)[:1]
    family.assert_right(packed, labels=labels)
    same = Exactly(packed.run(kernel=labels[0]))
    for change in (
        {"x": lay_out(packed.x, "padded", family.device)},
        {"w": lay_out(packed.w, "padded", family.device)},
        {"out_layout": "padded"},
    ):
        family.assert_right(dataclasses.replace(packed, **change), same, labels)


def check_rows_far_apart(family, problem, operand):
    out = problem.outputs(1).matrices[0]
    near = out if operand == "out" else getattr(problem, operand)
    # Only the rows themselves are touched, so on the CPU this takes addresses and not memory.
    pitch = (2**26 if len(near) > 64 else 2**29) // near.dtype.itemsize
    try:
        far = torch.empty_strided(near.shape, (pitch, 1), dtype=near.dtype, device=near.device)
    except RuntimeError as error:
        pytest.skip(f"too little memory: {error}")
    bits(far).copy_(bits(near))
    judge = WithinBound(problem.reference, problem.sum_error(family.name))
    if operand == "out":
        out = far
    else:
        setattr(problem, operand, far)

    labels = best_and_worst(family.labels(problem))
    results = problem.outputs(len(labels)).matrices
    for label, result in zip(labels, results, strict=True):
        family.launch(problem, out.fill_(torch.nan), label)
        result.copy_(out)
    family.judge(judge, results, labels)
    family.assert_no_faults()


def check_without_slack(family, case):
    """A sanitizer sees a stray access only where no guard bytes follow the tensor."""

    def exact_copy(matrix, layout, device):
        return token_major(matrix, device) if layout == "transposed" else matrix.to(device)

    case = case.suited_to(family.name)
    # Everything but the GEMM runs on the CPU, because a sanitizer slows every kernel down.
    problem = case.build(family.device, exact_copy)
    reference = case.build("cpu").reference
    labels = best_and_worst(family.labels(problem))
    poison = torch.full(problem.shape, torch.nan, dtype=case.out_dtype)
    out = poison.to(family.device, copy=True)
    results = []
    for label in labels:
        family.launch(problem, out.copy_(poison), label)
        results.append(out.to("cpu", copy=True))
    family.judge(
        WithinBound(reference, problem.sum_error(family.name)), torch.stack(results), labels
    )
    family.assert_no_faults()


def check_reach(cases, operation):
    """The cases reach every dense kernel, and the ordinary ones are planned on the tuned ones."""
    reached = set()
    for name, case in cases.items():
        ng.configure(num_sms=case.num_sms)
        problem = case.build("cpu")
        on_h100 = problem.explain("h100")
        if case.ordinary:
            assert on_h100.kernel.startswith("sm90"), f"{name}: {on_h100}"
        reached |= {
            each.kernel
            for each in (*on_h100.candidates, *problem.explain().candidates)
            if _suits(family_of(each.kernel), case)
        }
    # The dense loop has its own form of each case, which test_sweep_reach.py plans.
    expected = {name for name in swept_kernels(operation) if family_of(name) != DENSE_LOOP}
    expected -= kernels_per_32()  # test_matmul_kernels.py sweeps them.
    assert {name for name in reached if family_of(name) != DENSE_LOOP} == expected
