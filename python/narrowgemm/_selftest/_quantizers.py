"""The self-test's quantisers, whose every bit is defined."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm._checker import decode_blocks, decode_nvfp4
from narrowgemm._selftest._case import Case, bind, equal_to, gaussian, tile_scales

_ROWS, _K = 150, 400
_BLOCKS = {"block": (128, 128), "group": (1, 128), "row": (1, _K), "tensor": (_ROWS, _K)}
_GLOBAL_SCALE = 64.0


def _fp8(device: torch.device, x: Tensor) -> Iterator[Case]:
    for granularity, block in _BLOCKS.items():
        amax = torch.nn.functional.max_pool2d(x.float().abs()[None], block, ceil_mode=True)[0]
        scale = amax / torch.full_like(amax, 448)
        each = decode_blocks(torch.ones_like(x), scale, block).float()
        codes = (x.float() / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        name = f"{x.dtype} per {granularity}"
        run = bind(device, ng.quantize_fp8, x, granularity)
        yield Case("quantize_fp8", name, run, equal_to(codes, scale))
        scale = scale.squeeze() if granularity == "tensor" else scale
        run = bind(device, ng.dequantize_fp8, codes, scale, granularity, out_dtype=x.dtype)
        yield Case("dequantize_fp8", name, run, equal_to((codes.float() * each).to(x.dtype)))


def _nvfp4(device: torch.device, x: Tensor) -> Iterator[Case]:
    blocks = x.float().unflatten(1, (-1, 16))
    scale = (blocks.abs().amax(2) * (_GLOBAL_SCALE / 6)).clamp(max=448).to(torch.float8_e4m3fn)
    wide_scale = scale.float().unsqueeze(2)
    scaled = (blocks * (wide_scale / _GLOBAL_SCALE).reciprocal()).clamp(-6, 6)
    step = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    linear = scale.view(torch.uint8)
    tiled = tile_scales(linear)
    same = equal_to((scaled / step).round() * step * wide_scale, tiled)

    def check(outputs: Sequence[Tensor]) -> str | None:
        return same([decode_nvfp4(outputs[0], linear), outputs[1]])

    name = str(x.dtype)
    yield Case("quantize_nvfp4", name, bind(device, ng.quantize_nvfp4, x, _GLOBAL_SCALE), check)

    codes = gaussian(_ROWS, _K // 2).mul(1000).long().to(torch.uint8)
    values = (decode_nvfp4(codes, linear) / _GLOBAL_SCALE).to(x.dtype)
    run = bind(device, ng.dequantize_nvfp4, codes, tiled, _GLOBAL_SCALE, out_dtype=x.dtype)
    yield Case("dequantize_nvfp4", name, run, equal_to(values))

    def convert(scales: Tensor, kernel: str | None) -> Tensor:
        # The public function has no such keyword, as a device has only one kernel for it.
        with ng.configure(kernel=kernel):
            return ng.convert_nvfp4_scales(scales, x.shape, "linear", "128x4")

    yield Case("convert_nvfp4_scales", name, bind(device, convert, linear), equal_to(tiled))


def cases(device: torch.device) -> Iterator[Case]:
    """Return each conversion from and to each wide type."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        x = (gaussian(_ROWS, _K) * gaussian(_ROWS, _K, seed=1).exp()).to(dtype)
        yield from _fp8(device, x)
        yield from _nvfp4(device, x)
