"""Calls of `ng.matmul` in every format and grouping, in the form that `sweep.Family` runs."""

import functools
from dataclasses import dataclass

import pytest
import torch

import narrowgemm as ng
import sweep
from grouped_cases import UNTOUCHED, ZEROS, Groups, of_sizes
from narrowgemm._checker import (
    FP32_SUMS,
    Reference,
    decode_blocks,
    decode_int4,
    decode_mxfp4,
    decode_nvfp4,
)
from nvfp4_cases import place
from nvfp4_reference import tile
from operands import FP8, bits, ceil_div

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@dataclass(frozen=True)
class Int4:
    """Where `group_size` does not divide K, a group is the whole row."""

    group_size: int
    dtype: torch.dtype
    symmetric: bool = True

    def __str__(self):
        return "int4"


# The formats of x and of w, and the operation that their kernels are listed under.
PAIRS = {
    "bf16": (BF16, BF16, "gemm"),
    "fp16": (FP16, FP16, "gemm"),
    "channel": ("fp8-token", "fp8-channel", "fp8_scaled_gemm"),
    "tensor": ("fp8-tensor", "fp8-tensor", "fp8_scaled_gemm"),
    "block": ("fp8-group", "fp8-block", "fp8_block_gemm"),
    "group": ("fp8-group", "fp8-group", "fp8_block_gemm"),
    "block32": ("fp8-group32", "fp8-block32", "fp8_block_gemm"),
    "group32": ("fp8-group32", "fp8-group32", "fp8_block_gemm"),
    "w4_bf16": (BF16, "nvfp4", "nvfp4_gemm"),
    "w4_fp16": (FP16, "nvfp4", "nvfp4_gemm"),
    "w4a4": ("nvfp4", "nvfp4", "nvfp4_gemm"),
    "mxfp8": ("mxfp8", "mxfp8", "fp8_block_gemm"),
    "mx_bf16": (BF16, "mxfp4", "w4_gemm"),
    "mx_fp16": (FP16, "mxfp4", "w4_gemm"),
    "mx_fp8": ("fp8-group", "mxfp4", "w4_gemm"),
    "mx_mxfp8": ("mxfp8", "mxfp4", "w4_gemm"),
    "int4_bf16": (BF16, Int4(32, BF16), "w4_gemm"),
    "int4_fp16": (FP16, Int4(128, FP16, symmetric=False), "w4_gemm"),
}
NVFP4_PAIRS = ("w4_bf16", "w4_fp16", "w4a4")
GROUPED = ("offsets", "counts", "indices")
GROUPINGS = ("dense", "batched", "shared", *GROUPED)


def on_each_family(*pairs):
    """Gives a test `family` and `pair`, for each family that has kernels for the pair."""
    cases = [
        pytest.param(*family.values, pair, marks=family.marks)
        for pair in pairs
        for family in sweep.families(operation=PAIRS[pair][2], grouped=True)
    ]
    return pytest.mark.parametrize(("family", "pair"), cases, indirect=["family"])


def random_operand(format, shape, random, device="cpu", layout="128x4", strides="packed", gain=1):
    """An operand or a tensor, and its FP64 values, which are of about the size of `gain`.

    The padding of its scales, and the memory around its codes, are NaN.
    """
    *stack, rows, k = shape

    def scales(*sizes):
        return (torch.rand(sizes, generator=random) + 0.5) * gain

    if isinstance(format, torch.dtype):
        values = (torch.randn(shape, generator=random) * gain).to(format)
        return place(values, strides, device), values.double().to(device)
    if format in ("nvfp4", "mxfp4") or isinstance(format, Int4):
        codes = torch.randint(256, (*stack, rows, k // 2), generator=random, dtype=torch.uint8)
    if isinstance(format, Int4):
        size = k if k % format.group_size else format.group_size
        linear = (scales(*stack, rows, k // size) / 4).to(format.dtype)
        zeros = (
            None if format.symmetric else torch.randint(16, linear.shape, generator=random).byte()
        )
        values = decode_int4(codes, linear, zeros)
        scale = tile(linear.view(torch.uint8), layout, 0xFF).view(format.dtype)
        zero_point = None if zeros is None else tile(zeros, layout, 0xFF).to(device)
        format, extras = (
            "int4",
            {"scale_layout": layout, "group_size": size, "zero_point": zero_point},
        )
    elif format == "mxfp4":
        linear = (scales(*stack, rows, k // 32).log2() * 3 + 126).byte()
        values, scale = decode_mxfp4(codes, linear), tile(linear, layout, 0xFF)
        extras = {"scale_layout": layout}
    elif format == "nvfp4":
        linear = torch.randint(0x28, 0x48, (*stack, rows, k // 16), generator=random).byte()
        divisor = 4 / scales(*stack)
        values = decode_nvfp4(codes, linear) / divisor.double()[..., None, None]
        scale = tile(linear, layout, 0x7F)
        extras = {"global_scale": divisor.to(device), "scale_layout": layout}
    else:
        blocks = {"fp8-block": (128, 128), "fp8-group": (1, 128), "fp8-tensor": (rows, k)}
        blocks |= {"fp8-block32": (32, 32), "fp8-group32": (1, 32), "mxfp8": (1, 32)}
        block = blocks.get(format, (1, k))
        codes = (torch.randn(shape, generator=random) * 64).clamp(-448, 448).to(FP8)
        scale = scales(*stack, ceil_div(rows, block[0]), ceil_div(k, block[1])) / 64
        if format == "mxfp8":
            scale = (scale.log2() + 127).byte()
        values, extras = decode_blocks(codes, scale, block), {}
    operand = ng.Operand(place(codes, strides, device), scale.to(device), format, **extras)
    return operand, values.to(device)


@dataclass
class Problem(sweep.Problem):
    """Its output is a matrix of all rows, which a call on stacks sees as a stack."""

    function = staticmethod(ng.matmul)

    groups: Groups = None
    index: dict = None
    x_values: torch.Tensor = None  # [all rows, K].
    w_values: torch.Tensor = None  # [G, N, K].

    @property
    def operands(self):
        return self.x, self.w

    @property
    def shape(self):
        return len(self.x_values), self.w.shape[-2]

    def group_of_rows(self):
        return torch.tensor(self.groups.of_rows(), device=self.x.device)

    @functools.cached_property
    def reference(self):
        """One dense product, in which each row is zero along the K of all groups but its own."""
        groups, count = self.group_of_rows()[:, None], len(self.w_values)
        wide = torch.cat([self.x_values.where(groups == g, 0) for g in range(count)], dim=1)
        bias, addend = self.bias, self.addend
        if bias is not None:
            bias = bias.expand(count, -1)[groups[:, 0].clamp_min(0)].where(groups >= 0, 0)
        if addend is not None:
            addend = addend.where(groups >= 0, 0)
        weights = self.w_values.transpose(0, 1).flatten(1)
        return Reference(wide, weights, alpha=self.alpha, bias=bias, addend=addend)

    def sum_error(self, label):
        is_fp8 = isinstance(self.x, ng.Operand) and "fp8" in self.x.format
        return sweep.sum_error_of(label) if is_fp8 else FP32_SUMS

    def keywords(self, out):
        def stacked(matrix):
            return None if matrix is None else matrix.unflatten(0, self.x.shape[:-1])

        out = stacked(out)
        addend = out if self.in_place else stacked(self.addend)
        return {"alpha": self.alpha, "bias": self.bias, "addend": addend, "out": out, **self.index}

    def judge(self, label):
        return ByGroup(self, self.sum_error(label))

    def assert_right(self, out):
        judge = self.judge(self.explain().label)
        assert not judge.mistakes(out).any(), judge.describe(out)


class ByGroup(sweep.WithinBound):
    """Rows that are not to be written must keep their bits, since a kernel may store NaN too."""

    def __init__(self, problem, sum_error):
        super().__init__(problem.reference, sum_error)
        self.groups, self.before = problem.group_of_rows(), problem.outputs(1).matrices[0]

    def mistakes(self, outs):
        changed = bits(outs) != bits(self.before)
        return torch.where(self.groups[:, None] == UNTOUCHED, changed, super().mistakes(outs))

    def describe(self, out):
        wrong, groups, out = self.mistakes(out).cpu(), self.groups.cpu(), out.cpu()
        names = {ZEROS: "rows to be zeros", UNTOUCHED: "rows not to be written"}
        lines = []
        for group in groups[wrong.any(1)].unique().tolist()[:6]:
            own = (groups == group).nonzero().flatten().tolist()
            places = (wrong & (groups == group)[:, None]).nonzero()
            (row, column), (low, high) = places[0].tolist(), places.aminmax(dim=0)
            value = "its poison" if bits(out)[row, column] == -1 else f"{out[row, column]:.6g}"
            lines.append(
                f"{names.get(group, f'group {group}')} (rows {own[0]}..{own[-1]}): {len(places)}"
                f" wrong in rows {low[0]}..{high[0]}, columns {low[1]}..{high[1]}; first at row"
                f" {row}, column {column}: {value} for {self.reference.value[row, column]:.6g}"
            )
        return "\n  ".join(lines)


def groups_of(grouping, sizes):
    """Without an index, every matrix has as many rows as the last group."""
    if grouping in GROUPED:
        return of_sizes(grouping, sizes)
    count = 1 if grouping == "dense" else len(sizes)
    return Groups(grouping, [sizes[-1]] * count, count, count * sizes[-1])


def spoil(operand, rows=(), matrices=()):
    """Fill these of all rows, or these matrices, with NaN as far as the format has it."""
    if torch.is_tensor(operand):
        parts = [operand]
    elif operand.format == "nvfp4":
        parts = [operand.scale, operand.global_scale] if len(matrices) else []
    elif operand.scale_layout:
        parts = [operand.scale]
    else:
        parts = [operand.codes, *([operand.scale] if len(matrices) else [])]
    for part in parts:
        bits(part)[rows.view(part.shape[:-1]) if len(rows) else list(matrices)] = -1


def build(
    device,
    pair,
    groups,
    n=136,
    k=288,
    bias=None,
    addend=None,
    layouts=("128x4", "128x4"),
    strides="packed",
    index_dtype=torch.int32,
    poison=True,
    **rest,
):
    """With `poison`, all that the call must not use is NaN. `bias` is "one" or "each"."""
    x_format, w_format = pair if isinstance(pair, tuple) else PAIRS[pair][:2]
    kind, count = groups.kind, groups.count
    random = torch.Generator().manual_seed(groups.rows)
    is_stack = kind in ("batched", "shared", "counts")
    x_shape = (count, groups.rows // count, k) if is_stack else (groups.rows, k)
    w_shape = (n, k) if kind in ("dense", "shared") else (count, n, k)
    x, x_values = random_operand(x_format, x_shape, random, device, layouts[0], strides)
    w, w_values = random_operand(w_format, w_shape, random, device, layouts[1], strides)
    index = {}
    if kind in GROUPED:
        index[kind] = torch.tensor(groups.values, dtype=index_dtype, device=device)
    else:
        groups = Groups("counts", groups.values, count, groups.rows)
    if bias is not None:
        shape = (*w_shape[:-2], n) if bias == "each" else (n,)
        bias = (torch.randn(shape, generator=random) * 9).to(device, BF16)
    if addend is not None:
        addend = (torch.randn(groups.rows, n, generator=random) * 9).to(device, addend)
    values = {"x_values": x_values.flatten(0, -2), "w_values": w_values.expand(count, n, k)}
    problem = Problem(
        x, None, w, None, bias=bias, addend=addend, groups=groups, index=index, **values, **rest
    )
    if poison and kind in GROUPED:
        spoil(x, rows=problem.group_of_rows() < 0)
        spoil(w, matrices=sorted(set(range(count)) - set(groups.of_rows())))
    return problem
