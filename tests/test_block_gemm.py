"""Every configuration of every dense block GEMM kernel, against the FP64 reference."""

import pytest
import torch

import dense_checks as checks
import narrowgemm as ng
from block_gemm_cases import BF16, CASES, FP16, FP32, MEMCHECK_CASES, SCHEMES, Case, dtype_name
from operands import bits

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")


@pytest.mark.parametrize(("family", "case"), checks.pairings(CASES), indirect=["family"])
def test_every_configuration(family, case):
    checks.check_every_configuration(family, case)


@pytest.mark.parametrize("rows", [7, 90])
def test_a_repeated_call_gives_the_same_bits(family, rows):
    problem = Case(rows, 136, 2064, out_dtype=FP32).suited_to(family.name).build(family.device)
    checks.check_repeats(family, problem)


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [("blocks", BF16), ("blocks", FP16), *((scheme, FP32) for scheme in SCHEMES)],
    ids=dtype_name,
)
def test_a_row_has_the_same_bits_in_every_batch(family, scheme, dtype):
    n, k = (200, 2064) if family.device == "cuda" else (9, 400)
    case = Case(4096, n, k, out_dtype=dtype, alpha=0.3, bias=FP32, addend=FP32, **SCHEMES[scheme])
    whole = (case if dtype == FP32 else case.suited_to(family.name)).build(family.device)
    checks.check_batch_invariance(family, whole)


@pytest.mark.parametrize("operand", ["x", "w", "out"])
def test_rows_more_than_4_gib_apart(family, operand):
    problem = Case(67, 72, 272).build(family.device)
    checks.check_rows_far_apart(family, problem, operand)


@pytest.mark.memcheck
@pytest.mark.parametrize("case", MEMCHECK_CASES.values(), ids=MEMCHECK_CASES)
def test_in_allocations_without_slack(family, case):
    checks.check_without_slack(family, case)


@pytest.mark.parametrize("cases", [CASES, MEMCHECK_CASES], ids=["all", "memcheck"])
def test_the_cases_reach_every_kernel(cases):
    checks.check_reach(cases, "fp8_block_gemm")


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
    for kernel in (None, "portable_sm80", "portable_mma"):
        ng.fp8_block_gemm(*operands, out=out.fill_(torch.nan), kernel=kernel)
        right = bool((out.view(m_copies, period, n_copies, period) == expected).all())
        assert right, kernel or "the planner's choice"
