"""A call for each family of GPU kernels, whose last kernel keeps an SM or two busy for 50 µs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

import narrowgemm as ng
from narrowgemm._lora import run_expand, run_lookup, run_shrink
from operands import FP8, ceil_div, token_major

BF16 = torch.bfloat16


def wide(*shape, dtype=BF16):
    return torch.randn(shape, dtype=BF16).to(dtype)


def fp8(*shape, rows_per_scale=1):
    *groups, rows, k = shape
    return wide(*shape, dtype=FP8), torch.rand(*groups, ceil_div(rows, rows_per_scale), k // 128)


def nvfp4(rows, k):
    scales = torch.full((ceil_div(rows, 128) * 128, k // 16), 0x38, dtype=torch.uint8)
    return torch.randint(256, (rows, k // 2), dtype=torch.uint8), scales


def block_gemm(m, n, k):
    return functools.partial(ng.fp8_block_gemm, *fp8(m, k), *fp8(n, k, rows_per_scale=128))


def layer_gemm(m, n, k):
    x, scales = fp8(m, k)
    operands = (x, token_major(scales, x.device), *fp8(n, k, rows_per_scale=128))
    return functools.partial(ng.fp8_block_gemm, *operands)


def scaled_gemm(m, n, k):
    x, w = wide(m, k, dtype=FP8), wide(n, k, dtype=FP8)
    return functools.partial(ng.fp8_scaled_gemm, x, torch.rand(m, 1), w, torch.rand(n, 1))


def linear(m, n, k):
    w = ng.Operand(*fp8(n, k, rows_per_scale=128), "fp8-block")
    return functools.partial(ng.linear, wide(m, k), w)


def gemm(m, n, k):
    return functools.partial(ng.gemm, wide(m, k), wide(n, k))


def nvfp4_gemm(m, n, k, packed=False):
    x = nvfp4(m, k) if packed else (wide(m, k), None)
    return functools.partial(ng.nvfp4_gemm, *x, *nvfp4(n, k))


def grouped_gemm(m, n, k):
    operands = (*fp8(m, k), *fp8(2, n, k, rows_per_scale=128))
    return functools.partial(ng.fp8_grouped_gemm, *operands, offsets=torch.tensor([m // 2, m]))


def experts(tokens, hidden):
    routing = (torch.randint(2, (tokens, 2)), torch.rand(tokens, 2))
    gate_up, down = fp8(2, 256, hidden, rows_per_scale=128), fp8(2, hidden, 128, rows_per_scale=128)
    return functools.partial(ng.fp8_experts, wide(tokens, hidden), *routing, *gate_up, *down)


def route(tokens, count):
    return functools.partial(ng.route, wide(tokens, count), 8)


def lora(step, tokens, width, rank=32):
    starts, slots, ranks = (torch.tensor(each) for each in ([0, tokens], [0], [rank]))
    batch = (starts, None, slots, ranks, None, 1)
    x, narrow = wide(tokens, width), wide(tokens, rank)
    a, b, ids, scalings = (
        wide(1, rank, width),
        wide(1, width, rank),
        torch.arange(tokens) % width,
        torch.ones(1),
    )

    def call(kernel=None):
        out = x.clone() if step == "expand" else torch.empty_like(narrow)
        if step == "shrink":
            run_shrink(x, a, out, 1, *batch, kernel)
        elif step == "expand":
            run_expand(narrow, b, out, scalings, None, 1, *batch, kernel)
        else:
            run_lookup(ids, a, None, out, width, False, *batch, kernel)
        return out

    return call


def quantize(granularity):
    return functools.partial(ng.quantize_fp8, wide(2048, 4096), granularity)


def rms_norm(k):
    return functools.partial(ng.rms_norm, wide(2048, k), wide(k))


def activate():
    return functools.partial(ng.activate, wide(2048, 4096))


def mlp(m, inner, hidden):
    shapes = (2 * inner, hidden), (hidden, inner)
    weights = [ng.Operand(*fp8(*shape, rows_per_scale=128), "fp8-block") for shape in shapes]
    return functools.partial(ng.mlp, wide(m, hidden), *weights, norm=ng.RMSNorm(wide(hidden)))


def quantize_nvfp4():
    return functools.partial(ng.quantize_nvfp4, wide(2048, 4096), torch.ones(1))


@dataclass(frozen=True)
class Case:
    build: Callable
    sizes: tuple = ()
    kernel: str = ""  # The start of its name. Empty leaves the choice to the planner.
    parameters: tuple[str, ...] = ()
    sms: int = 1

    def prepare(self, device="cuda"):
        """Return a function that makes the call."""
        with torch.device(device):
            call = self.build(*self.sizes)
        label = None
        if self.kernel:
            with ng.configure(num_sms=self.sms):
                plan = ng.explain(call, device="h100" if device == "cpu" else None)
            label = next(
                each.label
                for each in plan.candidates
                if each.kernel.startswith(self.kernel)
                and set(self.parameters) <= set(each.label.partition(":")[2].split(","))
            )

        def run():
            with ng.configure(num_sms=self.sms):
                return call(kernel=label)

        return run


CASES = {
    "nvfp4_stream": Case(nvfp4_gemm, (8, 2048, 16384), "sm90_nvfp4_stream"),
    "nvfp4_stream_short_k": Case(nvfp4_gemm, (8, 65536, 256), "sm90_nvfp4_stream"),
    "nvfp4_stream_packed": Case(nvfp4_gemm, (8, 2048, 16384, True), "sm90_nvfp4_stream"),
    "nvfp4_stream_split": Case(nvfp4_gemm, (8, 64, 2**19), "sm90_nvfp4_stream", ("split=2",), 2),
    "nvfp4_tile": Case(nvfp4_gemm, (128, 2048, 16384), "sm90_nvfp4_tile"),
    "nvfp4_tile_packed": Case(nvfp4_gemm, (128, 2048, 16384, True), "sm90_nvfp4_tile"),
    "nvfp4_tile_split": Case(nvfp4_gemm, (64, 64, 2**17), "sm90_nvfp4_tile", ("split=2",), 2),
    "stream": Case(block_gemm, (8, 4096, 4096), "sm90_stream"),
    "stream_short_k": Case(block_gemm, (8, 65536, 128), "sm90_stream"),
    "stream_split": Case(block_gemm, (8, 64, 2**18), "sm90_stream", ("split=2",), 2),
    "tile": Case(block_gemm, (256, 4096, 4096), "sm90_tile"),
    "tile_multicast": Case(block_gemm, (256, 4096, 4096), "sm90_tile", ("cluster_n=2",), 2),
    "dense": Case(layer_gemm, (256, 4096, 4096), "sm90_dense"),
    "dense_multicast": Case(layer_gemm, (256, 4096, 4096), "sm90_dense", ("cluster_n=2",), 2),
    "dense_channel": Case(scaled_gemm, (256, 4096, 4096), "sm90_dense"),
    "linear": Case(linear, (8, 4096, 4096), "sm90_stream"),
    "ragged": Case(grouped_gemm, (512, 2048, 4096), "sm90_ragged"),
    "skinny": Case(gemm, (8, 16, 2**19), "sm90_skinny"),
    "portable_stream": Case(gemm, (8, 2048, 4096), "portable_sm80", ("tokens=8", "split=1")),
    "portable_tile": Case(gemm, (128, 2048, 4096), "portable_sm80", ("tokens=128", "split=1")),
    "portable_mma": Case(gemm, (8, 2048, 4096), "portable_mma"),
    "experts": Case(experts, (1024, 4096)),
    "route": Case(route, (256, 512)),
    "lora_shrink": Case(lora, ("shrink", 2048, 4096)),
    "lora_expand": Case(lora, ("expand", 2048, 4096)),
    "lora_lookup": Case(lora, ("lookup", 2**17, 64)),
    "quantize_group": Case(quantize, ("group",)),
    "quantize_tensor": Case(quantize, ("tensor",)),
    "rms_norm": Case(rms_norm, (4096,)),
    "rms_norm_scalar": Case(rms_norm, (1001,)),
    "activate": Case(activate),
    "mlp": Case(mlp, (32, 4096, 4096)),
    "quantize_nvfp4": Case(quantize_nvfp4),
}

# The layer loop holds its successor back until its last loads.
LATE_CASES = {
    "layer": Case(linear, (8, 4096, 4096), "sm90_layer"),
    "layer_codes": Case(block_gemm, (16, 4096, 4096), "sm90_layer"),
    "layer_split": Case(block_gemm, (8, 8192, 4096), "sm90_layer", ("split=2",), 2),
    "layer_mlp": Case(mlp, (4, 4096, 4096), "sm90_layer"),
    "layer_experts": Case(experts, (4, 4096), "sm90_layer"),
}
