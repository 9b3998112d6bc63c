"""DeepGEMM's layouts of scales, and its alignments."""

import pytest
import torch

from narrowgemm.compat import deep_gemm
from narrowgemm.compat.deep_gemm import transform_sf_into_required_layout as transform
from narrowgemm.compat.deep_gemm.utils import layout


def test_the_names_exist_at_every_level():
    for module in (layout, deep_gemm.utils.math):
        for name in module.__all__:
            function = getattr(module, name)
            assert getattr(deep_gemm, name) is getattr(deep_gemm.utils, name) is function


def test_aligned_sizes():
    sizes = [layout.get_tma_aligned_size(*case) for case in [(5, 4), (17, 1), (0, 4), (8, 2)]]
    assert sizes == [8, 32, 0, 8]
    for element_size in (0, 3, 32):
        with pytest.raises(RuntimeError, match=f"element_size is {element_size}"):
            layout.get_tma_aligned_size(5, element_size)


@pytest.mark.parametrize(
    ("shape", "strides"),
    [((5, 3), (1, 8)), ((2, 5, 3), (24, 1, 8)), ((1, 1), (1, 4)), ((0, 3), (1, 0))],
)
def test_mn_major_scales(device, shape, strides):
    sf = torch.rand(shape, device=device)
    aligned = layout.get_mn_major_tma_aligned_tensor(sf)
    assert aligned.stride() == strides and torch.equal(aligned, sf)
    assert layout.get_mn_major_tma_aligned_tensor(aligned).data_ptr() == aligned.data_ptr()


@pytest.mark.parametrize("sf", [torch.ones(5, 3).half(), torch.ones(5), torch.ones(1, 1, 5, 3)])
def test_scales_of_the_wrong_kind(sf):
    with pytest.raises(RuntimeError, match="sf has"):
        layout.get_mn_major_tma_aligned_tensor(sf)
    with pytest.raises(RuntimeError, match="sf has"):
        layout.get_mn_major_tma_aligned_packed_ue8m0_tensor(sf)


def test_packed_scales(device):
    sf = torch.tensor([1, 2, 0.5, 2**-8, 4], device=device).expand(2, 5, 5)
    packed = layout.get_mn_major_tma_aligned_packed_ue8m0_tensor(sf)
    assert (packed.dtype, packed.stride()) == (torch.int32, (16, 1, 8))
    assert packed.tolist() == [[[0x777E807F, 0x81]] * 5] * 2


@pytest.mark.parametrize("value", [0.75, -1.0])
def test_packing_never_rounds(value):
    with pytest.raises(RuntimeError, match="power"):
        layout.get_mn_major_tma_aligned_packed_ue8m0_tensor(torch.full((3, 4), value))


def test_packing_skips_the_gaps_between_groups(device):
    valid = torch.zeros(300, 1, dtype=torch.bool, device=device)
    valid[:5] = valid[128:260] = True
    ends = torch.tensor([5, 128, 260], dtype=torch.int32, device=device)
    packed = layout.get_mn_major_tma_aligned_packed_ue8m0_tensor(torch.where(valid, 2, 0.3), ends)
    assert torch.equal(packed, valid.int() * 0x80)


@pytest.mark.parametrize("form", ["sizes", "psum", "psum_unknown"])
@pytest.mark.parametrize("gran_k", [32, 128])
def test_scales_packed_by_groups_of_k(device, gran_k, form):
    ks, alignment = [0, 5 * gran_k, gran_k // 2, 0, 4 * gran_k, 6 * gran_k + 1, 0], 160
    groups = [torch.randint(1, 255, (-(-k // gran_k), 6)) for k in ks]
    words = [
        [int.from_bytes(bytes(column), "little", signed=len(column) == 4) for column in part]
        for group in groups
        for part in (four.T.tolist() for four in group.split(4) if len(four))
    ]
    ends = []
    for k in ks:
        ends.append(deep_gemm.align(ends[-1] if ends else 0, alignment) + k)
    packed = layout.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
        (2 ** (torch.cat(groups).double() - 127)).float().to(device),
        torch.tensor(ks if form == "sizes" else ends, dtype=torch.int32, device=device),
        None if form == "psum_unknown" else ks,
        gran_k,
        alignment,
        use_psum_layout=form != "sizes",
    )
    spare = 3 * (form == "psum_unknown")
    assert packed.dtype == torch.int32 and packed.is_contiguous()
    assert packed.tolist() == words + [[0] * 6] * spare


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ks_cpu": None}, "ks_cpu is None"),
        ({"ks_cpu": [384]}, "all 2 groups"),
        ({"ks_cpu": [128, 128]}, "sf has 3 rows.* need 2"),
        ({"grouped_layout": torch.ones(2)}, "grouped_layout is torch.float32"),
        ({"gran_k": 0}, "gran_k is 0"),
        ({"sf": torch.full((3, 4), 0.75)}, "power of two"),
    ],
)
def test_packing_by_groups_of_k_refuses(change, message):
    good = {"sf": torch.ones(3, 4), "ks_cpu": [128, 256], "gran_k": 128, "k_alignment": 128}
    good["grouped_layout"] = torch.tensor(good["ks_cpu"], dtype=torch.int32)
    with pytest.raises(RuntimeError, match=message):
        layout.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(**good | change)


def test_the_alignment_of_groups(monkeypatch):
    assert layout.get_mk_alignment_for_contiguous_layout() == 128
    monkeypatch.setattr(layout, "_alignment", 128)
    layout.set_mk_alignment_for_contiguous_layout(64)
    with pytest.raises(RuntimeError, match="alignment is 0"):
        layout.set_mk_alignment_for_contiguous_layout(0)
    assert layout.get_m_alignment_for_contiguous_layout() == 64
    assert layout.get_k_alignment_for_contiguous_layout() == 64
    assert layout.get_theoretical_mk_alignment_for_contiguous_layout(20) == 128


def test_transform_gives_the_hopper_forms(device):
    per_row, per_block = torch.rand(2, 130, 3, device=device), torch.rand(2, 3, device=device)
    for options in ({"recipe": (1, 128, 128), "is_sfa": True}, {"recipe": (1, 128)}):
        result = transform(sf=per_row, mn=130, k=300, num_groups=2, **options)
        assert result.stride() == (396, 1, 132) and torch.equal(result, per_row)
    assert transform(per_block, 130, 300, (1, 128, 128), is_sfa=False) is per_block
    assert transform(per_block, 130, 300, (128, 128)) is per_block
    assert transform(per_block, 40, 70, (1, 32, 32), is_sfa=False) is per_block
    assert transform(per_row[0], 130, 70, (1, 32, 32), is_sfa=True).stride() == (1, 132)

    packed = torch.arange(10, dtype=torch.int32, device=device).view(5, 2)
    result = transform(packed, 5, 640, (1, 1, 128), is_sfa=False)
    assert result.stride() == (1, 8) and torch.equal(result, packed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"recipe": (1, 128, 128)}, "needs is_sfa"),
        ({"is_sfa": True}, "excludes it"),
        ({"recipe": (1, 32)}, r"need \[5, 12\]"),
        ({"recipe": (128, 32)}, r"recipe is \(128, 32\)"),
        ({"recipe": (64, 128)}, r"recipe is \(64, 128\)"),
        ({"k": 385}, r"need \[5, 4\]"),
        ({"num_groups": 2}, r"need \[2, 5, 3\]"),
        ({"sf": torch.ones(5, 3).double()}, "sf has dtype"),
    ],
)
def test_transform_refuses(change, message):
    with pytest.raises(RuntimeError, match=message):
        transform(**{"sf": torch.ones(5, 3), "mn": 5, "k": 384, "recipe": (1, 128)} | change)
