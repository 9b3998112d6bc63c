"""What the dense block GEMM returns, refuses, and does with nothing to multiply."""

import pytest
import torch

import narrowgemm as ng
from block_gemm_cases import BF16, FP16, FP32, Case, dtype_name
from operands import FP8, OUT_DTYPES, Guarded, bits

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

M, N, K = 6, 200, 384


def _arguments(device):
    problem = Case(M, N, K, bias=FP32, addend=FP32).build(device)
    outputs = Guarded(1, (M, N), FP32, "padded", device)
    named = dict(zip(("x", "x_scale", "w", "w_scale"), problem.operands, strict=True))
    return problem, outputs, named | problem.keywords(outputs.matrices[0])


def _assert_refused(arguments, outputs, name):
    with pytest.raises(RuntimeError, match=rf"\b{name}\b"):
        ng.fp8_block_gemm(**arguments)
    assert (bits(outputs.matrices) == -1).all()
    assert outputs.stray_writes().item() == 0


@pytest.mark.parametrize("dtype", [None, *OUT_DTYPES], ids=dtype_name)
def test_a_new_output(device, dtype):
    problem = Case(M, N, K).build(device)
    out = ng.fp8_block_gemm(*problem.operands, out_dtype=dtype)
    assert (out.dtype, out.device.type, out.is_contiguous()) == (dtype or BF16, device, True)
    problem.assert_right(out)


def test_a_given_output_is_returned_and_the_inputs_are_kept(device):
    problem, _, arguments = _arguments(device)
    inputs = [*problem.operands, problem.bias, problem.addend]
    before = [bits(tensor).clone() for tensor in inputs]
    assert ng.fp8_block_gemm(**arguments) is arguments["out"]
    problem.assert_right(arguments["out"])
    assert all(torch.equal(bits(now), then) for now, then in zip(inputs, before, strict=True))


def test_broadcast_scales_and_addend(family):
    problem = Case(M, N, K, addend=FP16).build(family.device)
    problem.x_scale = problem.x_scale[:1].expand(M, -1)
    problem.w_scale = problem.w_scale[:, :1].expand(-1, 3)
    problem.addend = problem.addend[:, :1].expand(M, N)
    family.assert_right(problem)


def test_fp16_overflows_to_infinity(family):
    problem = Case(M, N, K, out_dtype=FP16, alpha=4096.0).build(family.device)
    assert problem.reference.value.to(FP16).isinf().any()
    family.assert_right(problem)


# The argument at fault, and how to spoil it given all the arguments.
FAULTS = {
    "x-dtype": ("x", lambda a: a["x"].to(BF16)),
    "x-e5m2": ("x", lambda a: a["x"].view(torch.float8_e5m2)),
    "x-scalar": ("x", lambda a: a["x"][0, 0]),
    "w-dtype": ("w", lambda a: a["w"].view(torch.uint8)),
    "w-other_k": ("w", lambda a: a["w"][:, :-16]),
    "w-vector": ("w", lambda a: a["w"][0]),
    "x_scale-dtype": ("x_scale", lambda a: a["x_scale"].half()),
    "x_scale-fp64": ("x_scale", lambda a: a["x_scale"].double()),
    "x_scale-rows": ("x_scale", lambda a: a["x_scale"][1:]),
    "x_scale-columns": ("x_scale", lambda a: a["x_scale"][:, 1:]),
    "x_scale-swapped": ("x_scale", lambda a: a["x_scale"].T),
    "x_scale-unpacked_int32": ("x_scale", lambda a: a["x_scale"].int()),
    "w_scale-dtype": ("w_scale", lambda a: a["w_scale"].to(BF16)),
    "w_scale-rows": ("w_scale", lambda a: a["w_scale"][1:]),
    "w_scale-extra_rows": ("w_scale", lambda a: a["w_scale"].repeat(2, 1)),
    "w_scale-columns": ("w_scale", lambda a: a["w_scale"][:, 1:]),
    "w_scale-vector": ("w_scale", lambda a: a["w_scale"].flatten()),
    "bias-dtype": ("bias", lambda a: a["bias"].int()),
    "bias-length": ("bias", lambda a: a["bias"][1:]),
    "bias-matrix": ("bias", lambda a: a["addend"]),
    "bias-within_out": ("bias", lambda a: a["out"][2]),
    "addend-dtype": ("addend", lambda a: a["addend"].int()),
    "addend-shape": ("addend", lambda a: a["addend"][1:]),
    "addend-shifted_out": ("addend", lambda a: _moved(a["out"], offset=1)),
    "addend-out_with_other_strides": ("addend", lambda a: _moved(a["out"], strides=(N, 1))),
    "x-within_out": ("x", lambda a: a["out"].view(FP8)[:, :K]),
    "x_scale-within_out": ("x_scale", lambda a: a["out"][:, :3]),
    "w_scale-within_out": ("w_scale", lambda a: a["out"][:2, :3]),
    "out-dtype": ("out", lambda a: a["out"].view(torch.int32)),
    "out-rows": ("out", lambda a: a["out"][1:]),
    "out-columns": ("out", lambda a: a["out"][:, 1:]),
    "out-broadcast": ("out", lambda a: a["out"][:1].expand(M, N)),
    "out-rows_overlap": ("out", lambda a: _moved(a["out"], strides=(N - 1, 1))),
    "out_dtype-not_outs": ("out_dtype", lambda a: FP16),
    "w_offset-n": ("w_offset", lambda a: (32, 0)),
    "w_offset-k": ("w_offset", lambda a: (0, 100)),
    "w_offset-negative": ("w_offset", lambda a: (-128, 0)),
    "kernel-unknown": ("kernel", lambda a: "fastest"),
}


def _moved(tensor, offset=0, strides=None):
    strides = strides or tensor.stride()
    return tensor.as_strided(tensor.shape, strides, tensor.storage_offset() + offset)


@pytest.mark.parametrize(("name", "spoil"), FAULTS.values(), ids=FAULTS)
def test_a_bad_argument_is_named_before_anything_is_written(device, name, spoil):
    problem, outputs, arguments = _arguments(device)
    _assert_refused(arguments | {name: spoil(arguments)}, outputs, name)
    problem.assert_right(ng.fp8_block_gemm(**arguments))


@pytest.mark.parametrize("w_offset", [(64, 0), (0, 64)], ids=str)
def test_a_shard_needs_the_scales_of_every_block_that_it_touches(device, w_offset):
    _, outputs, arguments = _arguments(device)
    _assert_refused(arguments | {"w_offset": w_offset}, outputs, "w_scale")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["x", "x_scale", "w", "w_scale", "bias", "addend", "out"])
def test_an_argument_on_another_device_is_named(name):
    _, outputs, arguments = _arguments("cuda")
    _assert_refused(arguments | {name: arguments[name].cpu()}, outputs, name)


def test_a_kernel_of_another_device_is_refused(device):
    _, outputs, arguments = _arguments(device)
    kernel = "portable_mma" if device == "cpu" else "cpu_reference"
    _assert_refused(arguments | {"kernel": kernel}, outputs, kernel)


@pytest.mark.parametrize("dtype", OUT_DTYPES, ids=dtype_name)
@pytest.mark.parametrize(("m", "n"), [(0, N), (M, 0), (0, 0)])
def test_no_rows_or_no_columns(device, m, n, dtype):
    out = ng.fp8_block_gemm(*Case(m, n, K).build(device).operands, out_dtype=dtype)
    assert (out.shape, out.dtype, out.device.type) == ((m, n), dtype, device)
    following = Case(M, N, K).build(device)
    following.assert_right(following.run())


@pytest.mark.parametrize(
    "options",
    [{}, {"bias": FP16}, {"addend": FP32}, {"in_place": True, "bias": BF16}, {"per_row": True}],
    ids=lambda options: "-".join(options) or "plain",
)
def test_an_empty_sum_leaves_the_bias_and_the_addend(device, options):
    problem = Case(M, N, 0, values="integers", alpha=3.0, **options).build(device)
    expected = torch.zeros(M, N, device=device)
    for term in (problem.bias, problem.addend):
        expected += 0 if term is None else term
    assert torch.equal(problem.run(), expected.to(BF16))
