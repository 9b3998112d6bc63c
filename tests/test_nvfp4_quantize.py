"""The NVFP4 quantiser, dequantiser and layouts, byte for byte under every configuration."""

import pytest
import torch

import narrowgemm as ng
import nvfp4_reference as reference
from graphs import grid_sizes
from narrowgemm._checker import decode_nvfp4
from nvfp4_cases import place
from nvfp4_reference import EXAMPLE, LAYOUTS, MAGNITUDES, tile
from operands import FP8, OUT_DTYPES, Guarded, bits

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")


def gaussian(*shape, dtype=torch.bfloat16):
    random = torch.Generator().manual_seed(shape[-1])
    spread = 2.0 ** torch.randint(-20, 2, (*shape[:-1], shape[-1] // 16), generator=random)
    return (torch.randn(shape, generator=random) * spread.repeat_interleave(16, -1)).to(dtype)


def labels_of(function, *args, **kwargs):
    return [each.label for each in ng.explain(function, *args, **kwargs).candidates]


def assert_quantizes(x, global_scale, layout="linear"):
    """The outputs start as poison, between guard bytes."""
    codes, linear = reference.quantize(x, global_scale)
    expected = codes, tile(linear, layout)
    g = torch.as_tensor(global_scale).to(x.device)
    for label in labels_of(ng.quantize_nvfp4, x, g, layout=layout):
        guarded = [
            Guarded(1, e.flatten(0, -2).shape, e.dtype, "packed", x.device) for e in expected
        ]
        outs = [each.matrices[0].view(e.shape) for each, e in zip(guarded, expected, strict=True)]
        torch.ops.narrowgemm.quantize_nvfp4(x, g, *outs, LAYOUTS.index(layout), label, False)
        for name, out, wanted in zip(("codes", "scales"), outs, expected, strict=True):
            wrong = (out.cpu() != wanted).nonzero()
            assert not len(wrong), f"{label}: {len(wrong)} {name} differ, first {wrong[0].tolist()}"
        assert not any(each.stray_writes() for each in guarded), label


@pytest.mark.parametrize("dtype", OUT_DTYPES)
def test_the_worked_example(device, dtype):
    operands = []
    for values, g, scale_bytes, code_bytes in EXAMPLE:
        codes, scale = ng.quantize_nvfp4(torch.tensor([values], dtype=dtype, device=device), g)
        assert bytes(codes.flatten().tolist()).hex() == code_bytes
        assert bytes(scale.flatten().tolist()).hex() == scale_bytes + "00" * 510
        operands += [codes, scale]
    assert ng.nvfp4_gemm(*operands, out_dtype=torch.float32).item() == -1_483_776
    for out_dtype, expected in ((torch.bfloat16, 0xC0CF), (torch.float16, 0xC678)):
        out = ng.nvfp4_gemm(*operands, alpha=1 / 229_376, out_dtype=out_dtype)
        assert bits(out).item() & 0xFFFF == expected


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", OUT_DTYPES)
@pytest.mark.parametrize("shape", [(1, 16), (130, 96), (9, 1168), (3, 37, 80)], ids=str)
def test_every_configuration(device, shape, dtype, layout):
    assert_quantizes(gaussian(*shape, dtype=dtype).to(device), 431.7, layout)


@pytest.mark.parametrize("strides", ["padded", "misaligned", "transposed", "strided"])
def test_any_strides(device, strides):
    assert_quantizes(place(gaussian(2, 11, 48), strides, device), 300.0, "8x4")


def test_fp8_input_and_a_global_scale_for_each_row(device):
    g = torch.linspace(1, 900, 22).view(11, 2).T
    assert_quantizes(gaussian(2, 11, 48).to(device), g, "128x4")
    assert_quantizes(gaussian(11, 48, dtype=FP8).to(device), g[1])


def test_ties_and_their_neighbours(device):
    """The last element of each block makes its factor 1."""
    midpoints = (MAGNITUDES[1:] + MAGNITUDES[:-1]) / 2
    rows = [(bits(midpoints) + step).view(torch.float32) for step in (-1, 0, 1)]
    x = torch.stack([torch.cat([row, -row, torch.tensor([-0.0, 6])]) for row in rows])
    codes, _ = ng.quantize_nvfp4(x.to(device), 1.0)
    assert codes[1, :3].tolist() == [0x20, 0x42, 0x64]
    assert_quantizes(x.to(device), 1.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("global_scale", [1.0, 0.041, 2688 / 3.3])
def test_every_16_bit_number(device, dtype, global_scale):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    x = torch.cat([every, every.view(-1, 16, 16).mT.flatten(), every.view(-1, 16, 64).mT.flatten()])
    # A NaN's sign does not survive every conversion, and means nothing.
    assert_quantizes(x.masked_fill(x.isnan(), torch.nan).view(-1, 512).to(device), global_scale)


@pytest.mark.parametrize("global_scale", [2688 / 0.01, 1.0, 1e-3, torch.inf])
def test_zeros_get_no_nan_scale(device, global_scale):
    x = torch.tensor([[0.0] * 16 + [0.01] * 16], device=device)
    codes, scale = ng.quantize_nvfp4(x, global_scale)
    assert (scale < 0x7F).all()
    assert (ng.dequantize_nvfp4(codes, scale, global_scale)[0, :16] == 0).all()


@pytest.mark.parametrize("global_scale", [-1.0, torch.nan])
def test_a_meaningless_global_scale_gives_nan(device, global_scale):
    _, scale = ng.quantize_nvfp4(torch.ones(2, 32, device=device), global_scale, layout="linear")
    assert (scale == 0x7F).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", OUT_DTYPES)
def test_dequantizing_all_codes_under_all_scales(device, dtype, layout):
    codes = reference.pack((torch.arange(48) + torch.arange(254)[:, None]) % 16).view(2, 127, 24)
    linear = (torch.arange(254 * 3) % 127).to(torch.uint8).view(2, 127, 3)
    for g in (None, torch.tensor(0.3), torch.linspace(0.5, 700, 254).view(2, 127)):
        divisor = torch.ones(2, 127) if g is None else g.expand(2, 127)
        expected = (decode_nvfp4(codes, linear).float() / divisor[..., None]).to(dtype)
        arguments = [
            t if t is None else t.to(device) for t in (codes, tile(linear, layout, 127), g)
        ]
        options = {"layout": layout, "out_dtype": dtype}
        for label in labels_of(ng.dequantize_nvfp4, *arguments, **options):
            out = ng.dequantize_nvfp4(*arguments, **options, kernel=label)
            assert torch.equal(bits(out.cpu()), bits(expected)), label


@pytest.mark.parametrize("target", LAYOUTS)
@pytest.mark.parametrize("source", LAYOUTS)
def test_converting_between_layouts(device, source, target):
    linear = (torch.arange(2 * 130 * 6) % 251 + 1).to(torch.uint8).view(2, 130, 6)
    out = ng.convert_nvfp4_scales(
        tile(linear, source, 255).to(device), (2, 130, 96), source, target
    )
    assert torch.equal(out.cpu(), tile(linear, target))


@pytest.mark.parametrize(
    ("layout", "at", "offset"),
    [
        ("128x4", (0, 1, 0), 16),
        ("128x4", (0, 32, 0), 4),
        ("128x4", (0, 0, 4), 512),
        ("128x4", (0, 37, 5), 597),
        ("128x4", (0, 129, 5), 1553),
        ("128x4", (1, 0, 0), 2048),
        ("8x4", (0, 37, 5), 309),
    ],
)
def test_known_offsets(layout, at, offset):
    linear = torch.zeros(2, 130, 6, dtype=torch.uint8)
    linear[at] = 1
    tiled = ng.convert_nvfp4_scales(linear, (2, 130, 96), "linear", layout)
    assert tiled.flatten().nonzero().item() == offset


@pytest.mark.gpu
def test_the_sm_limit_holds():
    ng.configure(num_sms=2)
    x = gaussian(300, 528).cuda()
    assert_quantizes(x, 500.0, "128x4")
    g = torch.ones((), device="cuda")
    assert grid_sizes(lambda: ng.dequantize_nvfp4(*ng.quantize_nvfp4(x, g))) == [2, 2]


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", OUT_DTYPES)
@pytest.mark.parametrize("layout", ["128x4", "linear"])
def test_without_slack(device, dtype, layout):
    x, g = gaussian(3, 80, dtype=dtype), torch.tensor(256.0).to(device)
    codes, linear = reference.quantize(x, g)
    for label in labels_of(ng.quantize_nvfp4, x.to(device), g):
        pair = ng.quantize_nvfp4(x.to(device), g, layout=layout, kernel=label)
        assert torch.equal(pair[0].cpu(), codes), label
    out = ng.dequantize_nvfp4(*pair, layout=layout, out_dtype=dtype)
    assert torch.equal(out.cpu(), decode_nvfp4(codes, linear).to(dtype))
    assert torch.equal(ng.convert_nvfp4_scales(pair[1], x.shape, layout, "linear").cpu(), linear)


@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (0, 4, 32)], ids=str)
def test_empty_tensors(device, shape):
    pair = ng.quantize_nvfp4(torch.empty(shape, device=device), 1.0)
    assert ng.dequantize_nvfp4(*pair).shape == shape


@pytest.mark.parametrize(
    ("x", "global_scale", "message"),
    [
        (torch.ones(4, 24), 1.0, "x has K = 24"),
        (torch.ones(()), 1.0, r"x has shape \[\]"),
        (torch.ones(4, 32, dtype=torch.int32), 1.0, "x has dtype int32"),
        (torch.ones(4, 32), torch.ones(3), r"global_scale has shape \[3\]"),
        (torch.ones(4, 32), torch.ones(1).half(), "global_scale has dtype float16"),
    ],
)
def test_a_bad_argument_is_named(x, global_scale, message):
    with pytest.raises(RuntimeError, match=message):
        ng.quantize_nvfp4(x, global_scale)
