"""Every kernel and configuration of the quantisers against the reference, between guard bytes."""

import math

import pytest
import torch

import narrowgemm as ng
import quantize_reference as reference
from quantize_reference import DTYPES, FP8, assert_same_bits, assert_same_result, random_values

GRANULARITIES = {"block": 0, "group": 1, "row": 2, "tensor": 3}
GUARD = 0xFE  # As a code -448, and as any wider type a magnitude that would spoil an amax.
MARGIN = 64

# Sizes, in elements, of the gaps before the tensor, between rows and between columns.
LAYOUTS = {
    "dense": (0, 0, 0),
    "padded": (0, 24, 0),
    "odd-pitch": (0, 3, 0),
    "odd-start": (1, 0, 0),
    "sparse": (0, 0, 1),
    "transposed": (0, 4, 0),
}


class Guarded:
    """A tensor in a layout, in a buffer that holds guard bytes everywhere else."""

    def __init__(self, shape, dtype, device, layout="dense"):
        start, row_gap, col_gap = LAYOUTS[layout]
        order = list(reversed(range(len(shape))))
        if layout == "transposed":
            order[:2] = order[1::-1]
        strides, step = [0] * len(shape), 1 + col_gap
        for dim in order:
            strides[dim] = step
            step = step * shape[dim] + row_gap
        size = (2 * MARGIN + start + step) * dtype.itemsize
        self.buffer = torch.full((size,), GUARD, dtype=torch.uint8, device=device)
        self.tensor = self.buffer.view(dtype).as_strided(shape, strides, MARGIN + start)
        self.place = (
            (*shape, dtype.itemsize),
            (*(stride * dtype.itemsize for stride in strides), 1),
            (MARGIN + start) * dtype.itemsize,
        )

    def take(self, what):
        """Return the contents, check the guards, and fill the tensor with guard bytes again."""
        result = self.tensor.to("cpu", copy=True)
        self.buffer.as_strided(*self.place).fill_(GUARD)
        assert bool((self.buffer == GUARD).all()), f"{what} wrote outside its output"
        return result


def placed(tensor, device, layout="dense"):
    return Guarded(tensor.shape, tensor.dtype, device, layout).tensor.copy_(tensor)


def run_every_way(op, *arguments):
    labels = [candidate.label for candidate in ng.explain(op, *arguments).candidates]
    assert labels
    for label in labels:
        op(*arguments, label)
        yield label


def check(x, granularity, size, device, *, layout="dense", out="dense", pow2=False, floored=False):
    expected = reference.quantize(x, granularity, size, pow2=pow2, deep_gemm=floored)
    codes = Guarded(x.shape, FP8, device, out)
    scale = Guarded(expected[1].shape, torch.float32, device, "transposed")
    form = (GRANULARITIES[granularity], size)
    arguments = (placed(x, device, layout), codes.tensor, scale.tensor, *form, int(floored), pow2)
    for label in run_every_way(torch.ops.narrowgemm.quantize_fp8, *arguments):
        assert_same_result((codes.take(label), scale.take(label)), expected, label)

    values = Guarded(x.shape, x.dtype, device, layout)
    restored = reference.dequantize(*expected, granularity, size, x.dtype)
    inputs = (placed(expected[0], device, out), placed(expected[1], device, "sparse"))
    for label in run_every_way(torch.ops.narrowgemm.dequantize_fp8, *inputs, values.tensor, *form):
        assert_same_bits(values.take(label), restored, label)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("granularity", ["block", "group"])
def test_every_block_size_with_ragged_edges(device, granularity, size, dtype):
    rows = size + 3 if granularity == "block" else 19
    check(random_values((rows, size + 24), dtype), granularity, size, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("granularity", ["row", "tensor"])
def test_short_and_long_rows(device, granularity, dtype):
    for cols in (1, 8, 200, 1032, 7168, 16392):
        check(random_values((5, cols), dtype), granularity, 128, device)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_that_outgrow_registers_and_then_shared_memory(device, dtype):
    for cols in (40_008, 170_008):
        x = random_values((2, cols), dtype)
        x[0, 3], x[1, -1] = 9000, -9000
        check(x, "row", 128, device)


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_layouts_with_a_batch(device, granularity, layout):
    for dtype, cols in ((torch.bfloat16, 72), (torch.float32, 75)):
        x = random_values((3, 37, cols), dtype)
        check(x, granularity, 32, device, layout=layout)
        check(x, granularity, 32, device, out=layout)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_few_sms_take_many_turns(device, granularity):
    with ng.configure(num_sms=3, dependent_launch=True):
        check(random_values((520, 776), torch.bfloat16), granularity, 256, device)


RULES = [
    pytest.param({}, id="amax"),
    pytest.param({"pow2": True}, id="amax-pow2"),
    pytest.param({"floored": True}, id="floored"),
    pytest.param({"floored": True, "pow2": True}, id="floored-pow2"),
]
SPECIALS = [0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 3e38, 1e-45, -1e-40]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_exponent_and_special_value(device, dtype, rule):
    exponents = torch.arange(-156, 128, dtype=torch.float64).repeat(4).unsqueeze(1)
    x = (random_values((len(exponents), 64), torch.float64) * 2**exponents).float()
    x[:, 1], x[:, 2] = 0.0, -0.0
    x[150 : 150 + len(SPECIALS), 21] = torch.tensor(SPECIALS)
    check(x.to(dtype), "group", 32, device, **rule)


@pytest.mark.parametrize("rule", RULES)
def test_special_values_per_tensor(device, rule):
    for special in SPECIALS:
        x = torch.tensor([0.0, -0.0, 1e-42, special] * 4)
        check(x, "tensor", 128, device, **rule)


def around_midpoints(scale):
    """For each scale, the values nearest to where one code gives way to the next."""
    codes = torch.arange(0x7F, dtype=torch.uint8).view(FP8).float()
    nearest = (codes[:-1] + codes[1:]) / 2 * scale
    neighbours = [nearest.nextafter(torch.tensor(limit)) for limit in (0.0, math.inf)]
    return torch.cat([nearest, *neighbours, -nearest], -1)


@pytest.mark.parametrize("rule", RULES)
def test_ties_and_their_neighbours(device, rule):
    exponents = torch.linspace(-140, 127.9, 400, dtype=torch.float64).unsqueeze(1)
    amax = (2**exponents).float()
    x = torch.cat([around_midpoints(amax / 448), amax.expand(-1, 8)], 1)
    check(x, "row", 128, device, **rule)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_given_scales_of_every_kind(device, dtype):
    for value in [0.37, -1.3, 1e-30, 1e30, *SPECIALS]:
        scale = torch.tensor(value)
        parts = [around_midpoints(scale), random_values((503,), torch.float32) * 300]
        x = torch.cat([*parts, torch.tensor(SPECIALS)]).to(dtype).view(-1, 8)
        expected = reference.encode(x.float() / scale.expand(x.shape).contiguous())
        codes = Guarded(x.shape, FP8, device)
        arguments = (x.to(device), scale.to(device), codes.tensor)
        for label in run_every_way(torch.ops.narrowgemm.quantize_fp8_with_scale, *arguments):
            assert_same_bits(codes.take(label), expected, f"{label} with scale {value}")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_code_dequantizes(device, dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(6, 1).view(FP8)
    scale = torch.tensor([[1.0], [0.3], [-7e-8], [1e-40], [700.0], [3e38]])
    out = ng.dequantize_fp8(codes.to(device), scale.to(device), "row", out_dtype=dtype)
    assert_same_bits(out, reference.dequantize(codes, scale, "row", dtype=dtype))


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    rows, cols = 524416, 4096
    if torch.cuda.mem_get_info()[0] < 7 * rows * cols:
        pytest.skip("needs 15 GB of free GPU memory")
    tail = random_values((128, cols), torch.bfloat16)
    x = torch.zeros(rows, cols, dtype=torch.bfloat16, device="cuda")
    x[-128:] = tail.cuda()
    for granularity in GRANULARITIES:
        codes, scale = ng.quantize_fp8(x, granularity)
        expected = reference.quantize(tail, granularity)
        last = scale if granularity == "tensor" else scale[-len(expected[1]) :]
        assert_same_result((codes[-128:], last), expected, granularity)
        assert int(codes[:-128].view(torch.int32).max()) == 0
        assert int(codes[:-128].view(torch.int32).min()) == 0
        out = ng.dequantize_fp8(codes, scale, granularity, out_dtype=torch.bfloat16)[-128:].cpu()
        assert_same_bits(out, reference.dequantize(*expected, granularity, dtype=torch.bfloat16))
        del codes, scale
