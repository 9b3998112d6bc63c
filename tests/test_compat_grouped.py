"""DeepGEMM's grouped calls."""

import dataclasses

import pytest
import torch

import matmul_cases
from front_support import assert_product, product
from grouped_cases import build, of_sizes
from narrowgemm.compat import deep_gemm

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

SIZES = (130, 0, 5)


def arguments(problem):
    out = problem.outputs(1).matrices[0]
    a = problem.stacked(problem.x), problem.stacked(problem.x_scale)
    return (a, (problem.w, problem.w_scale), problem.stacked(out)), out


def assert_exact(problem, out):
    judge = problem.exactly()
    assert not judge.mistakes(out).any(), judge.describe(out)


@pytest.mark.parametrize("keyword", ["grouped_layout", "m_indices"])
def test_contiguous_rows_of_no_group_are_zeros(device, keyword):
    problem = build(of_sizes("indices", SIZES, 128), device)
    (a, b, d), out = arguments(problem)
    assert deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, **{keyword: problem.index}) is None
    assert_exact(problem, out)


@pytest.mark.parametrize("zero", [False, True])
@pytest.mark.parametrize("alignment", [128, 64])
def test_prefix_sums_follow_the_alignment(device, zero, alignment):
    groups = dataclasses.replace(of_sizes("offsets", SIZES, alignment, spare=200), zero_gaps=zero)
    problem = build(groups, device)
    operands, out = arguments(problem)
    options = {"ensure_zero_padding": zero, "expected_m_for_psum_layout": 40}
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    try:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            *operands, problem.index, use_psum_layout=True, **options
        )
    finally:
        deep_gemm.set_mk_alignment_for_contiguous_layout(128)
    assert_exact(problem, out)


def test_nn_takes_transposed_weights(device):
    problem = build(of_sizes("indices", SIZES, 128), device)
    (a, b, d), out = arguments(problem)
    deep_gemm.m_grouped_fp8_gemm_nn_contiguous(a, [t.mT.contiguous() for t in b], d, problem.index)
    assert_exact(problem, out)


@pytest.mark.parametrize("per_row", [False, True])
def test_masked_is_not_bounded_by_expected_m(device, per_row):
    problem = build(of_sizes("counts", SIZES), device, per_row=per_row)
    operands, out = arguments(problem)
    recipe = (1, 1, 128) if per_row else None
    masked_m = problem.index.view(-1, 1)
    deep_gemm.m_grouped_fp8_gemm_nt_masked(
        *operands, masked_m=masked_m, expected_m=1, recipe=recipe
    )
    assert_exact(problem, out)


@pytest.mark.parametrize(("pair", "rows"), [("block32", 32), ("group32", 1)])
@pytest.mark.parametrize("kind", ["indices", "counts", "offsets"])
def test_a_scale_for_each_32(device, kind, pair, rows):
    groups = of_sizes(kind, SIZES, 1 if kind == "counts" else 128, spare=0)
    groups = dataclasses.replace(groups, zero_gaps=kind == "offsets")
    problem = matmul_cases.build(device, pair, groups, n=72, k=104)
    out = problem.outputs(1).matrices[0]
    a, b = ((each.codes, each.scale) for each in problem.operands)
    given = a, b, problem.keywords(out)["out"], problem.index[kind]
    if kind == "counts":
        deep_gemm.m_grouped_fp8_gemm_nt_masked(*given, 1, recipe=(1, rows, 32))
    else:
        psum = kind == "offsets"
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*given, (1, rows, 32), use_psum_layout=psum)
    judge = problem.judge("portable_mma")
    assert not judge.mistakes(out).any(), judge.describe(out)


def along_k(device, ks):
    """Each group's own operands, and all of them as the k-grouped call takes them."""
    parts = [product(device, 20, 24, k, rows_per_w_scale=1, seed=k) for k in ks]
    x, x_scale, w, w_scale = zip(*parts, strict=True)
    joined = [
        (torch.cat([t.view(torch.uint8).flatten() for t in codes]).view(x[0].dtype), scale)
        for codes, scale in ((x, torch.cat(x_scale, 1)), (w, torch.cat(w_scale, 1)))
    ]
    return parts, joined, torch.tensor(ks, dtype=torch.int32, device=device)


@pytest.mark.parametrize("in_place", [False, True])
def test_groups_along_k(device, in_place):
    ks = [256, 0, 128, 384]
    parts, joined, sizes = along_k(device, ks)
    c = torch.randn(4, 20, 24, device=device)
    before, d = c.clone(), c if in_place else torch.full_like(c, torch.nan)
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(*joined, d, ks, sizes, c)
    for group, operands in enumerate(parts):
        assert_product(d[group], *operands, addend=before[group])


def test_k_grouped_refusals():
    ks, d = [128, 256], torch.ones(2, 20, 24)
    _, (a, b), sizes = along_k("cpu", ks)
    good = {"a": a, "b": b, "d": d, "ks_cpu": ks, "grouped_layout": sizes}
    for change, message in [
        ({"ks_cpu": [100, 284]}, "multiples of 128"),
        ({"ks_cpu": None}, "ks_cpu is None"),
        ({"ks_cpu": [128, 128]}, "a has shape.* 5120 contiguous"),
        ({"b": (b[0], b[1][:1])}, r"scales of b .* \[24, 3\]"),
        ({"grouped_layout": sizes[:1]}, "G = 2"),
        ({"c": d[:1]}, "c has shape"),
        ({"use_psum_layout": True}, "use_psum_layout is True"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            deep_gemm.k_grouped_fp8_gemm_nt_contiguous(**good | change)
    assert d.eq(1).all()


def test_aliases():
    assert deep_gemm.fp8_m_grouped_gemm_nt_masked is deep_gemm.m_grouped_fp8_gemm_nt_masked
    for name in ("nt_contiguous", "nn_contiguous", "nt_masked"):
        alias = getattr(deep_gemm, f"m_grouped_fp8_fp4_gemm_{name}")
        assert alias is getattr(deep_gemm, f"m_grouped_fp8_gemm_{name}")


def test_contiguous_refusals():
    problem = build(of_sizes("indices", SIZES), "cpu")
    (a, b, d), index = arguments(problem)[0], problem.index
    call = deep_gemm.m_grouped_fp8_gemm_nt_contiguous
    call((a[0][:0], a[1]), b, d[:0], index[:0])
    for operands, keywords, message in [
        ((a, b, d), {}, "exactly one of grouped_layout and m_indices"),
        ((a, b, d, index), {"m_indices": index}, "exactly one of"),
        ((a, b, d, index), {"expected_m_for_psum_layout": 4}, "needs use_psum_layout"),
        ((a, b, d, index), {"recipe": (1, 1, 128)}, "sfb, the scales of b"),
        ((a, b, d, index), {"recipe": (1, 128, 32)}, "recipe is"),
        ((a, b, d, index[:5]), {}, "indices has shape.*is grouped_layout"),
        ((a, (b[0][:0], b[1][:0]), d, index), {}, "none of G, N and K"),
        ((a, (b[0].view(torch.int8), b[1]), d, index), {}, "with the K of w"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call(*operands, **keywords)
    assert d.isnan().all()


def test_masked_refusals():
    problem = build(of_sizes("counts", SIZES), "cpu")
    (a, b, d), counts = arguments(problem)[0], problem.index
    call = deep_gemm.m_grouped_fp8_gemm_nt_masked
    with pytest.raises(RuntimeError, match="expected_m is 0"):
        call(a, b, d, counts, 0)
    with pytest.raises(RuntimeError, match="none of G, M and K"):
        call([t[:, :0] for t in a], b, d[:, :0], counts, 1)
    with pytest.raises(TypeError, match="signal"):
        call(a, b, d, counts, 1, signal=counts)
    assert d.isnan().all()
