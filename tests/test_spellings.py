"""The forms in which checkpoints store MXFP4 and INT4, against packers written from their rules."""

import pytest
import torch

import narrowgemm as ng
from narrowgemm._spellings import GPT_OSS, Int4, usual
from packed_checkpoints import store_int4

PACKINGS = ("compressed-tensors", "gptq", "gptqmodel", "gptq_v2", "awq")


def words(value, *shape):
    return torch.full(shape, value, dtype=torch.int64).to(torch.int32)


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name


def test_a_word_runs_along_k_in_gptq_and_along_n_in_awq():
    rest = {"scales": torch.full((1, 8), 0.5).half(), "qzeros": words(0x88888888, 1, 1)}
    w = Int4("gptq_v2").read({"qweight": words(0xF9A87310, 4, 8), **rest}).dequantize()
    assert w[3, :8].tolist() == [-4, -3.5, -2.5, -0.5, 0, 1, 0.5, 3.5]
    w = Int4("awq").read({"qweight": words(0xF9A87310, 32, 1), **rest}).dequantize()
    assert w[:, 3].tolist() == [-4, 0, -3.5, 1, -2.5, 0.5, -0.5, 3.5]


@pytest.mark.parametrize(
    ("packing", "zeros", "wanted"),
    [
        ("gptq", 0x77777777, [0] * 8),
        ("gptq_v2", 0x77777777, [1] * 8),
        ("gptq", 0x7777777F, [8] + [0] * 7),
        ("gptq", 0xFFFFFF77, [0, 0] + [8] * 6),
        ("gptqmodel", 0x77777777, [0] * 8),
        ("gptqmodel", 0x7777776F, [8] + [0] * 7),
        ("gptqmodel", 0xF7776EEF, [8, 8, 8, 0, 0, 0, 0, 8]),
    ],
)
def test_gptq_stores_one_less_than_its_zero_points_and_only_gptqmodel_borrows(
    packing, zeros, wanted
):
    tensors = {"qweight": words(0x88888888, 4, 8), "qzeros": words(zeros, 1, 1)}
    w = Int4(packing, symmetric=False).read(tensors | {"scales": torch.ones(1, 8).half()})
    assert w.dequantize()[:, 5].tolist() == wanted


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("n", "k", "size"), [(24, 192, 64), (8, 96, 96), (136, 352, 128)])
def test_int4_is_read_exactly_and_written_as_it_was(device, packing, symmetric, n, k, size):
    n += 3 * (packing == "compressed-tensors")  # It alone pads its last word of zero points.
    tensors, values = store_int4(torch.randn(n, k), packing, size, symmetric)
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    spelling = Int4(packing, symmetric, size if k % size else None, "g_idx" in tensors)
    w = spelling.read(tensors)
    assert w.scale_layout == "128x4" and torch.equal(w.dequantize().cpu(), values)
    assert_same(spelling.write(w), tensors)
    stacked = {name: torch.stack([tensor] * 2) for name, tensor in tensors.items()}
    assert torch.equal(spelling.read(stacked)[1].dequantize().cpu(), values)
    assert_same(spelling.write(ng.Operand.stack([w, w])), stacked)


def test_a_symmetric_layer_refuses_other_zero_points():
    tensors, _ = store_int4(torch.randn(8, 64), "gptq", 32, symmetric=False)
    with pytest.raises(ng.InvalidArgumentError, match="qzeros is not 8"):
        Int4("gptq").read(tensors)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "int4"])
def test_codes_that_need_no_repacking_are_not_copied(format):
    w = ng.quantize(torch.randn(2, 8, 64), format)
    for spelling in (usual(w), *[GPT_OSS] * (format == "mxfp4")):
        again = spelling.read(spelling.write(w))
        assert again.codes.data_ptr() == w.codes.data_ptr()
        assert torch.equal(again.dequantize(), w.dequantize())
