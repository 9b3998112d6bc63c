"""The checker accepts right products and rejects small faults, as does the sweep built on it."""

import math

import pytest
import torch

from block_gemm_cases import BF16, FP16, FP32, Case, dtype_name
from narrowgemm._checker import (
    FP8_TENSOR_CORES,
    FP32_SUMS,
    MAX_NORM_RATIO,
    Reference,
    decode_blocks,
)
from operands import FP8, OUT_DTYPES, Guarded
from sweep import SAME_SIGN_ALLOWANCE, Family, Problem


@pytest.fixture
def problem(device):
    return Case(24, 200, 7168).build(device)


def number(value):
    """A reference of one element."""
    return Reference(torch.tensor([[value]], dtype=torch.float64), torch.ones(1, 1))


def accepts(reference, value, dtype, sum_error=0.0):
    return reference.check(torch.tensor([[value]], dtype=dtype), sum_error).passed


@pytest.mark.parametrize("dtype", OUT_DTYPES, ids=dtype_name)
def test_the_rounded_reference_passes(problem, dtype):
    verdict = problem.reference.check(problem.reference.value.to(dtype), FP32_SUMS)
    assert (verdict.passed, verdict.first, verdict.norm_ratio) == (True, None, 1)
    assert 0 < verdict.worst <= 1


def test_a_dropped_k_block_is_rejected(problem):
    reference = problem.reference
    problem.x_scale[5, 40] = 0
    verdict = reference.check(Problem(*problem.operands).reference.value.to(BF16), FP8_TENSOR_CORES)
    assert verdict.first[0] == 5
    assert 100 < verdict.wrong <= 200


def test_a_swapped_scale_is_rejected(problem):
    problem.w_scale[1, 8:10] = torch.tensor([0.012, 0.018])
    reference = problem.reference
    problem.w_scale[1, 8:10] = torch.tensor([0.018, 0.012])
    verdict = reference.check(Problem(*problem.operands).reference.value.to(BF16), FP8_TENSOR_CORES)
    assert verdict.first[1] >= 128
    assert verdict.wrong > 500


@pytest.mark.parametrize("left", [0.0, math.nan, math.inf])
def test_an_unwritten_element_is_rejected(problem, left):
    out = problem.reference.value.to(BF16)
    column = int(out[17].abs().argmax())
    out[17, column] = left
    verdict = problem.reference.check(out, FP8_TENSOR_CORES)
    assert (verdict.wrong, verdict.first) == (1, (17, column))
    assert f"row 17, column {column}:" in str(verdict)


def test_truncation_breaks_the_norm_rule(problem):
    truncated = (problem.reference.value.float().view(torch.int32) & -(2**16)).view(FP32)
    assert problem.reference.check(truncated.to(BF16), FP32_SUMS).norm_ratio > MAX_NORM_RATIO


def test_the_bound_is_half_an_ulp_and_a_share_of_the_magnitudes():
    assert accepts(number(1 + 2**-8), 1, BF16)
    assert not accepts(number(1 + 2**-8 + 2**-20), 1, BF16)
    assert accepts(number(2**-25), 0, FP16)
    assert not accepts(number(2**-24), 0, FP16)
    cancelling = Reference(torch.tensor([[512.0, -512.0]]), torch.ones(1, 2), alpha=-2)
    assert cancelling.check(torch.tensor([[0.5]]), 2**-11).worst == pytest.approx(0.5)
    assert not accepts(cancelling, 1.01, FP32, 2**-11)


def test_nan_and_infinity_are_right_only_where_they_belong():
    assert accepts(number(math.nan), math.nan, BF16)
    assert not accepts(number(math.nan), 0, BF16)
    assert accepts(number(65520), math.inf, FP16)
    assert accepts(number(-math.inf), -math.inf, FP32, FP32_SUMS)
    assert not accepts(number(65519), math.inf, FP16)
    assert not accepts(number(1e6), 65504, FP16)
    assert not accepts(number(1e6), -math.inf, FP16)


def test_groups_and_the_epilogue():
    reference = Reference(
        torch.tensor([[[1.0, 2.0]], [[3.0, 4.0]]]),
        torch.tensor([[[1.0, 1.0], [0.0, 1.0]], [[2.0, 0.0], [1.0, -1.0]]]),
        alpha=2,
        bias=torch.tensor([10.0, 20.0]),
        addend=torch.tensor([[[100.0, 200.0]], [[300.0, 400.0]]]),
    )
    out = torch.tensor([[[116.0, 224.0]], [[322.0, 418.0]]])
    assert reference.check(out, FP32_SUMS).passed
    out[1, 0, 1] += 1
    assert "group 1, row 0, column 1: 419 for 418" in str(reference.check(out, FP32_SUMS))
    with pytest.raises(ValueError, match="shape"):
        reference.check(out[0], FP32_SUMS)


def test_decoding_packed_and_shifted_scales(device):
    codes = torch.full((2, 8), 3.0).to(FP8).to(device)
    packed = torch.tensor([[0x777E807F, 0xFF00]], dtype=torch.int32, device=device)
    values = decode_blocks(codes, packed, (2, 1))[1] / 3
    assert values[:5].tolist() == [1, 2, 0.5, 2**-8, 2**-127]
    assert values[5].isnan()
    scale = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], device=device)
    assert (decode_blocks(codes, scale, (4, 4), (3, 2)) / 3).tolist() == [
        [1, 1, 2, 2, 2, 2, 3, 3],
        [4, 4, 5, 5, 5, 5, 6, 6],
    ]


@pytest.mark.parametrize("layout", ["packed", "misaligned", "odd_transposed", "strided"])
def test_guards_notice_a_write_on_either_side(layout):
    guarded = Guarded(3, (5, 7), BF16, layout, "cpu")
    assert guarded.matrices.isnan().all()
    _, second, third = guarded.matrices.fill_(1)
    second.as_strided((1,), (1,), second.storage_offset() - 1).fill_(1)
    third.as_strided((6, 7), third.stride()).fill_(1)
    assert guarded.stray_writes().tolist() == [0, 1, 7]


def test_a_sweep_reports_every_faulty_configuration(monkeypatch):
    problem = Case(4, 9, 32).build("cpu")

    def faulty_run(out, label):
        if label == "b:rows=8":
            raise RuntimeError("too many threads")
        out.copy_(problem.reference.value)
        if label == "a:split=2":
            out[2, 3] = math.nan
        if label == "a:split=4":
            out.as_strided((5, 9), out.stride())[4] = 0

    monkeypatch.setattr(problem, "run", faulty_run)
    labels = ["a:split=1", "a:split=2", "a:split=4", "b:rows=8"]
    with pytest.raises(pytest.fail.Exception) as failure:
        Family("cpu").assert_right(problem, labels=labels)
    report = str(failure.value)
    assert "split=1" not in report
    for part in ("a: 2 faults", "row 2, column 3", "wrote 9 elements", "too many threads"):
        assert part in report


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=dtype_name)
@pytest.mark.parametrize("values", ["gaussian", "positive"])
@pytest.mark.parametrize("k", [512, 4096])
def test_cublaslt_is_within_the_bound(k, values, dtype):
    """Run with -rP to see how much of the bound it uses."""
    case = Case(256, 512, k, values=values, x_layout="packed", w_layout="packed")
    problem = case.build("cuda")
    x, x_scale, w, w_scale = problem.operands
    try:
        out = torch._scaled_mm(x, w.T, x_scale, w_scale.T, out_dtype=dtype)
    except NotImplementedError as error:
        pytest.skip(f"this torch has no block-scaled GEMM: {error}")
    verdict = problem.reference.check(out, FP8_TENSOR_CORES)
    print(f"cuBLASLt uses {verdict.worst:.3f} of the bound; norm ratio {verdict.norm_ratio:.4f}")
    assert verdict.worst <= (SAME_SIGN_ALLOWANCE if values == "positive" else 1), verdict
    if (values, dtype) == ("gaussian", BF16):
        assert verdict.norm_ratio <= MAX_NORM_RATIO
