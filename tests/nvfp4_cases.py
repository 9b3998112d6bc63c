"""NVFP4 products, in the form that `sweep.Family` runs."""

import functools
from dataclasses import dataclass

import torch

import narrowgemm as ng
import sweep
from narrowgemm._checker import FP32_SUMS, Reference, decode_nvfp4
from nvfp4_reference import tile
from operands import lay_out

FP4 = torch.uint8
MODES = {"w4a4": FP4, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Problem(sweep.Problem):
    """A batch's outputs are judged as one matrix, with the rows of each after the other."""

    function = staticmethod(ng.nvfp4_gemm)

    x_values: torch.Tensor | None = None
    w_values: torch.Tensor | None = None
    scale_layouts: tuple[str, str] = ("128x4", "128x4")

    @property
    def shape(self):
        return self.x.shape[:-1].numel(), self.w.shape[-2]

    @functools.cached_property
    def reference(self):
        alpha = torch.as_tensor(self.alpha).cpu().double()
        x, w = self.x_values * alpha[..., None, None], self.w_values
        if w.ndim == 3:
            x, w = torch.block_diag(*x), torch.cat(tuple(w), -1)
        return Reference(x.flatten(0, -2).to(self.x.device), w.to(self.x.device), bias=self.bias)

    def sum_error(self, label):
        return FP32_SUMS

    def keywords(self, out):
        return {
            "alpha": self.alpha,
            "bias": self.bias,
            "x_scale_layout": self.scale_layouts[0],
            "w_scale_layout": self.scale_layouts[1],
            "out": out.unflatten(0, self.x.shape[:-1]),
        }


def place(matrices, layout, device):
    """`lay_out` for a batch too. Without a layout, no guard bytes hide a stray access."""
    if layout is None or matrices.numel() == 0:
        return matrices.to(device)
    return lay_out(matrices.flatten(0, -2), layout, device).unflatten(0, matrices.shape[:-1])


def from_parts(x, w, device, layouts=("128x4", "128x4"), strides="packed", padding=0x7F, **rest):
    """Each operand is a pair of codes and linear scales on the CPU, or of values and None."""

    def scales(linear, layout):
        if linear is None:
            return None
        if layout == "linear":
            return place(
                linear, strides and ("padded" if strides == "padded" else "packed"), device
            )
        return tile(linear, layout, padding).to(device)

    return Problem(
        place(x[0], strides, device),
        scales(x[1], layouts[0]),
        place(w[0], strides, device),
        scales(w[1], layouts[1]),
        x_values=x[0].double() if x[1] is None else decode_nvfp4(*x),
        w_values=decode_nvfp4(*w),
        scale_layouts=layouts,
        **rest,
    )


def random_operand(shape, dtype, random):
    if dtype != FP4:
        return torch.randn(shape, generator=random).to(dtype), None
    *rows, k = shape
    codes = torch.randint(256, (*rows, k // 2), generator=random, dtype=FP4)
    return codes, torch.randint(0x28, 0x48, (*rows, k // 16), generator=random, dtype=FP4)


def build(device, mode, m, n, k, batch=(), shared=False, alpha="device", bias=None, seed=0, **rest):
    random = torch.Generator().manual_seed(seed)
    x = random_operand((*batch, m, k), MODES[mode], random)
    w = random_operand((n, k) if shared else (*batch, n, k), FP4, random)
    if alpha in ("device", "each"):
        alpha = (torch.rand(batch if alpha == "each" else (), generator=random) + 0.5).to(device)
    if bias is not None:
        bias = (torch.randn(n, generator=random) * 50).to(device, bias)
    return from_parts(x, w, device, alpha=alpha, bias=bias, **rest)
