"""Drives tokenspeed's `mm`, which needs a GPU."""

import functools

import tokenspeed_kernel
import torch
from driving import DEVICE, drive, empty, halves
from tokenspeed_kernel.ops.gemm.fp8_utils import per_token_group_quant_fp8
from tokenspeed_kernel.plugins import discover_plugins

from front_support import assert_product, product

discover_plugins()  # Where our entry point is installed, it must not register a second time.

x, x_scale, w, w_scale = product(DEVICE, 20, 256, 512)
mm = functools.partial(
    tokenspeed_kernel.mm, B=w, B_scales=w_scale, quant="mxfp8", block_size=[128, 128]
)

# The bound on an FP32 result is too tight for one that has passed through bfloat16.
out = empty(20, 256, dtype=torch.float32)
drive(
    "quantised",
    lambda: mm(x, A_scales=x_scale, out=out),
    lambda result: assert_product(result, x, x_scale, w, w_scale),
    x,
)

activations = halves(20, 512)


def verify(result):
    layout = {"column_major_scales": True, "scale_tma_aligned": True}
    assert_product(result, *per_token_group_quant_fp8(activations, 128, **layout), w, w_scale)


drive("quantised by mm", lambda: mm(activations), verify, activations)
