"""The self-test's matrix products. Their sizes are ragged, yet aligned for the tuned kernels."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm._checker import Reference, decode_blocks, decode_nvfp4
from narrowgemm._expert_checker import LayerReference
from narrowgemm._selftest._case import Case, bind, gaussian, tile_scales, within_bound

_TOKENS = (1, 7, 13, 30, 61, 120, 270)
_N, _K = 200, 704
_BLOCK, _GROUP = (128, 128), (1, 128)


def _fp8(*shape: int, block: tuple[int, int], seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Return codes, scales, and the values that they stand for."""
    *groups, rows, k = shape
    codes = gaussian(*shape, seed=seed).mul(100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = gaussian(*groups, -(-rows // block[0]), -(-k // block[1]), seed=seed).exp() / 1000
    return codes, scale, decode_blocks(codes, scale, block)


def _nvfp4(*shape: int) -> tuple[Tensor, Tensor, Tensor]:
    """Likewise, with the scales in their tiles."""
    *rows, k = shape
    codes = gaussian(*rows, k // 2).mul(1000).long().to(torch.uint8)
    scale = gaussian(*rows, k // 16).exp().to(torch.float8_e4m3fn).view(torch.uint8)
    return codes, tile_scales(scale), decode_nvfp4(codes, scale)


def _fp8_error(device: torch.device) -> float:
    return _checker.FP8_TENSOR_CORES if device.type == "cuda" else _checker.FP32_SUMS


def _token_major(scale: Tensor, device: torch.device) -> Tensor:
    """Return a copy whose columns are contiguous, and start at multiples of 16 bytes."""
    columns = torch.nn.functional.pad(scale.T, (0, -len(scale) % 4)).contiguous()
    return columns.to(device).T[: len(scale)]


def _block(device: torch.device, m: int) -> Iterator[Case]:
    x, x_scale, tokens = _fp8(m, _K, block=_GROUP)
    bias = gaussian(_N)
    for block, start in itertools.product((_BLOCK, _GROUP), (0, 64)):
        # The weights are a shard, which may start in the middle of a block.
        w, w_scale, weights = _fp8(start + _N, start + _K, block=block)
        w, weights = w[start:, start:].contiguous(), weights[start:, start:]
        w_scale = w_scale[start // block[0] :]
        dtype = torch.bfloat16 if block == _BLOCK else torch.float32
        options = {"bias": bias, "out_dtype": dtype, "w_offset": (start, start)}
        scale = x_scale if start else _token_major(x_scale, device)
        run = bind(device, ng.fp8_block_gemm, x, scale, w, w_scale, **options)
        check = within_bound(Reference(tokens, weights, bias=bias), _fp8_error(device))
        yield Case("fp8_block_gemm", f"M = {m}, scales per {block}, offset {start}", run, check)


def _grouped(device: torch.device, m: int) -> Iterator[Case]:
    sizes = [m, 0, 3]
    x, x_scale, tokens = _fp8(sum(sizes), _K, block=_GROUP)
    w, w_scale, weights = _fp8(len(sizes), _N, _K, block=_BLOCK)
    offsets = torch.tensor(sizes).cumsum(0).int()
    # Each token gets a K range of its own group's, so that one dense product is the reference.
    apart = torch.block_diag(*tokens.split(sizes))
    check = within_bound(Reference(apart, torch.cat(list(weights), 1)), _fp8_error(device))
    run = bind(device, ng.fp8_grouped_gemm, x, x_scale, w, w_scale, offsets=offsets)
    yield Case("fp8_block_gemm", f"groups of {sizes} tokens", run, check)


def _scaled(device: torch.device, m: int) -> Iterator[Case]:
    x, x_scale, tokens = _fp8(m, _K, block=(1, _K))
    w, w_scale, weights = _fp8(_N, _K, block=(1, _K))
    reference = Reference(tokens, weights)
    for fast in (False, True):
        run = bind(device, ng.fp8_scaled_gemm, x, x_scale, w, w_scale, fast_accumulation=fast)
        error = _checker.fast_sum_error(_K) if fast else _fp8_error(device)
        name = f"M = {m}, {'fast' if fast else 'accurate'} accumulation"
        yield Case("fp8_scaled_gemm", name, run, within_bound(reference, error))


def _wide(device: torch.device, m: int) -> Iterator[Case]:
    for dtype in (torch.bfloat16, torch.float16):
        x, w = gaussian(m, _K).to(dtype), gaussian(_N, _K).to(dtype)
        check = within_bound(Reference(x, w), _checker.FP32_SUMS)
        yield Case("gemm", f"M = {m}, {dtype}", bind(device, ng.gemm, x, w), check)


def _narrow(device: torch.device, m: int) -> Iterator[Case]:
    w, w_scale, weights = _nvfp4(_N, _K)
    wide = [gaussian(m, _K).to(dtype) for dtype in (torch.bfloat16, torch.float16)]
    for x, x_scale, tokens in (_nvfp4(m, _K), *((x, None, x) for x in wide)):
        run = bind(device, ng.nvfp4_gemm, x, x_scale, w, w_scale, alpha=0.25)
        check = within_bound(Reference(tokens, weights, alpha=0.25), _checker.FP32_SUMS)
        yield Case("nvfp4_gemm", f"M = {m}, x in {x.dtype}", run, check)


def _nvfp4_stack(*shape: int) -> tuple[ng.Operand, Tensor]:
    """Return matrices that each have a global scale, and their values."""
    codes, scale, values = _nvfp4(*shape)
    divisors = 100 + 30 * torch.arange(shape[0], dtype=torch.float32, device="cpu")
    stack = ng.Operand(codes, scale, "nvfp4", global_scale=divisors, scale_layout="128x4")
    return stack, values / divisors.view(-1, 1, 1)


def _narrow_groups(device: torch.device, m: int) -> Iterator[Case]:
    sizes = [3, 0, m]
    x, (w, weights) = gaussian(sum(sizes), _K).bfloat16(), _nvfp4_stack(len(sizes), _N, _K)
    reference = Reference(torch.block_diag(*x.split(sizes)), torch.cat(list(weights), 1))
    run = bind(device, ng.matmul, x, w, offsets=torch.tensor(sizes).cumsum(0).int())
    check = within_bound(reference, _checker.FP32_SUMS)
    yield Case("nvfp4_gemm", f"groups of {sizes} tokens", run, check)


def _scaled_by_32(device: torch.device, m: int) -> Iterator[Case]:
    values = gaussian(_N, _K)
    for w in (ng.quantize(values, "mxfp4"), ng.quantize(values, "int4", symmetric=False)):
        linear = w.to_layout("linear")
        if w.format == "mxfp4":
            weights = _checker.decode_mxfp4(linear.codes, linear.scale)
        else:
            weights = _checker.decode_int4(linear.codes, linear.scale, linear.zero_point)
        for dtype in (torch.bfloat16, torch.float16):
            x = gaussian(m, _K).to(dtype)
            check = within_bound(Reference(x, weights), _checker.FP32_SUMS)
            name = f"M = {m}, {w.format.upper()}, x in {dtype}"
            yield Case("w4_gemm", name, bind(device, ng.matmul, x, w), check)


def _micro_scaled_fp8(device: torch.device, m: int) -> Iterator[Case]:
    for x_format, w_format, operation in (
        ("fp8-group", "mxfp4", "w4_gemm"),
        ("fp8-group32", "mxfp8", "fp8_block_gemm"),
        ("fp8-group32", "fp8-block32", "fp8_block_gemm"),
    ):
        x, w = ng.quantize(gaussian(m, 640), x_format), ng.quantize(gaussian(_N, 640), w_format)
        check = within_bound(Reference(x.dequantize(), w.dequantize()), _checker.FP8_TENSOR_CORES)
        yield Case(operation, f"M = {m}, {w_format}", bind(device, ng.matmul, x, w), check)


def _narrow_expert_layer(device: torch.device, tokens: int) -> Case:
    experts, hidden, inner = 4, 256, 128
    x = gaussian(tokens, hidden).bfloat16()
    weights, ids = gaussian(tokens, experts).softmax(1).topk(2)
    gate_up, gate_up_values = _nvfp4_stack(experts, 2 * inner, hidden)
    down, down_values = _nvfp4_stack(experts, hidden, inner)
    reference = LayerReference(
        x, ids, weights, experts, lambda e: (gate_up_values[e], down_values[e]), x.dtype
    )
    run = bind(device, ng.moe, x, ids, weights, gate_up, down)
    name = f"{tokens} tokens, NVFP4"
    return Case("moe", name, run, lambda outs: reference.fault(outs[0]), forceable=False)


def _expert_layer(device: torch.device, tokens: int) -> Case:
    experts, hidden, inner = 4, 256, 128
    x = gaussian(tokens, hidden).bfloat16()
    weights, ids = gaussian(tokens, experts).softmax(1).topk(2)
    *gate_up, gate_up_values = _fp8(experts, 2 * inner, hidden, block=_BLOCK)
    *down, down_values = _fp8(experts, hidden, inner, block=_BLOCK)
    quantized = decode_blocks(*ng.quantize_fp8(x, "group", kernel="cpu_quantize_reference"))
    reference = LayerReference(
        quantized, ids, weights, experts, lambda e: (gate_up_values[e], down_values[e])
    )
    run = bind(device, ng.fp8_experts, x, ids, weights, *gate_up, *down)
    name = f"{tokens} tokens"
    return Case("fp8_experts", name, run, lambda outs: reference.fault(outs[0]), forceable=False)


def cases(device: torch.device) -> Iterator[Case]:
    """Return each kind of product at each number of tokens."""
    for m in _TOKENS:
        for kind in (
            _block,
            _grouped,
            _scaled,
            _wide,
            _narrow,
            _narrow_groups,
            _scaled_by_32,
            _micro_scaled_fp8,
        ):
            yield from kind(device, m)
    for tokens in (3, 300):
        yield _expert_layer(device, tokens)
        yield _narrow_expert_layer(device, tokens)
