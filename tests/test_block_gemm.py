"""Every configuration of every dense block GEMM kernel, against the FP64 reference."""

import dataclasses

import pytest
import torch

import narrowgemm as ng
from block_gemm_cases import BF16, CASES, FP16, FP32, MEMCHECK_CASES, SCHEMES, Case, dtype_name
from operands import bits
from sweep import FAMILY_MARKS, SAME_SIGN_ALLOWANCE, Exactly, WithinBound, best_and_worst

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

# The multiplications that a CPU kernel is given at most, to keep the suite quick.
CPU_WORK = {"cpu_reference": 10**7, "cpu_threaded": 4 * 10**8}


def _suits(family, case):
    if family in CPU_WORK:
        return case.m * case.n * case.k <= CPU_WORK[family]
    return family == "portable" or {case.x_layout, case.w_layout} <= {"packed", "padded"}


def _limit_sms(case, device):
    if case.num_sms and device != "cpu":
        ng.configure(num_sms=min(case.num_sms, ng.device_info(device).sm_count))


@pytest.mark.parametrize(
    ("family", "case"),
    [
        pytest.param(family, case, id=f"{family}-{name}", marks=marks)
        for name, case in CASES.items()
        for family, marks in FAMILY_MARKS.items()
        if _suits(family, case)
    ],
    indirect=["family"],
)
def test_every_configuration(family, case):
    _limit_sms(case, family.device)
    problem = case.build(family.device)
    labels = family.labels(problem)
    if case.values == "integers":
        judge = Exactly(problem.reference.value.to(case.out_dtype))
    elif case.values == "positive" and family.name.startswith("sm90"):
        judge = WithinBound(problem.reference, SAME_SIGN_ALLOWANCE * family.sum_error)
    else:
        # A norm over few elements is too noisy for the rule, and one over NaN has no meaning.
        norm_rule = case.out_dtype == BF16 and case.m * case.n >= 1000 and not case.extreme_bytes
        judge = WithinBound(problem.reference, family.sum_error, norm_rule)
    family.assert_right(problem, judge, labels)


@pytest.mark.parametrize("rows", [7, 90])
def test_a_repeated_call_gives_the_same_bits(family, rows):
    problem = Case(rows, 136, 2064, out_dtype=FP32).build(family.device)
    labels = family.labels(problem)
    first, *repeats = (problem.outputs(len(labels)).matrices for _ in range(3))
    for outs in (first, *repeats):
        for label, out in zip(labels, outs, strict=True):
            family.launch(problem, out, label)
    family.judge(WithinBound(problem.reference, family.sum_error), first, labels)
    for outs in repeats:
        for index in Exactly(first).wrong(outs).nonzero().flatten().tolist():
            family.record(labels[index], "other bits on a repeat")
    family.assert_no_faults()


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [("blocks", BF16), ("blocks", FP16), *((scheme, FP32) for scheme in SCHEMES)],
    ids=dtype_name,
)
def test_a_row_has_the_same_bits_in_every_batch(family, scheme, dtype):
    n, k = (200, 2064) if family.device == "cuda" else (9, 400)
    case = Case(4096, n, k, out_dtype=dtype, alpha=0.3, bias=FP32, addend=FP32, **SCHEMES[scheme])
    whole = case.build(family.device)
    ng.configure(batch_invariant=True)
    # The planner moves between the Hopper families as M grows, so both must match its choice.
    kernel = None if family.name.startswith("sm90") else family.labels(whole)[0]
    expected = whole.run(kernel=kernel)
    verdict = whole.reference.check(expected, family.sum_error)
    assert verdict.passed, verdict

    compared = 0
    for m in (1, 2, 8, 9, 16, 31, 32, 33, 64, 65, 128, 129, 257, 1000, 4096):
        rows = slice(-m, None)
        batch = dataclasses.replace(
            whole, x=whole.x[rows], x_scale=whole.x_scale[rows], addend=whole.addend[rows]
        )
        labels = family.offered(batch)
        family.sweep(batch, Exactly(expected[rows]), labels, note=f"M = {m}: ")
        compared += len(labels)
    if not compared:
        pytest.skip(f"{family.name} has no batch-invariant configuration")
    family.assert_no_faults()


@pytest.mark.parametrize("operand", ["x", "w", "out"])
def test_rows_more_than_4_gib_apart(family, operand):
    problem = Case(67, 72, 272).build(family.device)
    out = problem.outputs(1).matrices[0]
    near = out if operand == "out" else getattr(problem, operand)
    # Only the rows themselves are touched, so on the CPU this takes addresses and not memory.
    pitch = 2**26 // near.dtype.itemsize
    try:
        far = torch.empty_strided(near.shape, (pitch, 1), dtype=near.dtype, device=near.device)
    except RuntimeError as error:
        pytest.skip(f"too little memory: {error}")
    bits(far).copy_(bits(near))
    judge = WithinBound(problem.reference, family.sum_error)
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


@pytest.mark.memcheck
@pytest.mark.parametrize("case", MEMCHECK_CASES.values(), ids=MEMCHECK_CASES)
def test_in_allocations_without_slack(family, case):
    """A sanitizer sees a stray access only where no guard bytes follow the tensor."""

    def exact_copy(matrix, _layout, device):
        return matrix.to(device)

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
    family.judge(WithinBound(reference, family.sum_error), torch.stack(results), labels)
    family.assert_no_faults()


@pytest.mark.parametrize("cases", [CASES, MEMCHECK_CASES], ids=["all", "memcheck"])
def test_the_cases_reach_every_kernel(cases):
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
            for family in FAMILY_MARKS
            if each.kernel.startswith(family) and _suits(family, case)
        }
    assert reached == {kernel.name for kernel in ng.kernels("fp8_block_gemm")}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m_copies", "n_copies", "k"),
    [(2100, 1, 4096), (1, 2100, 4096), (186, 184, 144)],
    ids=["x", "w", "out"],
)
def test_more_than_2_to_the_31_elements(m_copies, n_copies, k):
    # The operands repeat a prime number of rows, so an offset that wraps meets other values.
    period = 251
    small = Case(period, period, k, values="integers", per_row=True).build("cuda")
    copies = (m_copies, m_copies, n_copies, n_copies)
    operands = [
        bits(tensor).repeat(count, 1).view(tensor.dtype)
        for tensor, count in zip(small.operands, copies, strict=True)
    ]
    out = torch.empty(m_copies * period, n_copies * period, dtype=BF16, device="cuda")
    assert max(tensor.numel() for tensor in (*operands, out)) > 2**31
    expected = small.reference.value.to(out.dtype)[:, None]
    for kernel in (None, "portable_mma"):
        ng.fp8_block_gemm(*operands, out=out.fill_(torch.nan), kernel=kernel)
        right = bool((out.view(m_copies, period, n_copies, period) == expected).all())
        assert right, kernel or "the planner's choice"
