"""The problems on which `fp8_scaled_gemm` and `gemm` are checked."""

import functools
from dataclasses import dataclass, replace

import pytest
import torch

import narrowgemm as ng
from block_gemm_cases import BF16, FP16, FP32, Case, dtype_name
from narrowgemm._checker import FP8_TENSOR_CORES, FP32_SUMS, Reference, fast_sum_error
from operands import FP8, OUT_DTYPES, lay_out, random_codes
from sweep import DENSE_LOOP, FAMILY_MARKS, Problem, family_names, sum_error_of


@dataclass
class ScaledProblem(Problem):
    function = staticmethod(ng.fp8_scaled_gemm)

    fast: bool = False

    @functools.cached_property
    def reference(self):
        x = self.x.double() * self.x_scale.reshape(-1, 1)
        return Reference(x, self.w.double() * self.w_scale.reshape(-1, 1), bias=self.bias)

    def sum_error(self, label):
        accurate = sum_error_of(label)
        is_fast = self.fast and accurate == FP8_TENSOR_CORES
        return fast_sum_error(self.x.shape[1]) if is_fast else accurate

    def keywords(self, out):
        return {"bias": self.bias, "fast_accumulation": self.fast, "out": out}


class HalfProblem(Problem):
    """Its scales are None."""

    function = staticmethod(ng.gemm)

    @property
    def operands(self):
        return self.x, self.w

    @functools.cached_property
    def reference(self):
        return Reference(self.x, self.w, bias=self.bias)

    def sum_error(self, _label):
        return FP32_SUMS

    def keywords(self, out):
        return {"bias": self.bias, "out": out}


@dataclass(frozen=True)
class UnblockedCase(Case):
    """A recipe for `fp8_scaled_gemm` if `dtype` is FP8, and else for `gemm`."""

    dtype: torch.dtype = FP8
    fast: bool = False
    per_tensor: str = ""  # Who has a single scale: "x", "w" or "xw".

    @property
    def operation(self):
        return "fp8_scaled_gemm" if self.dtype == FP8 else "gemm"

    @property
    def obeys_norm_rule(self):
        return super().obeys_norm_rule and not self.fast

    def suited_to(self, family):
        """Scales by row may have any strides."""
        return replace(super().suited_to(family), x_scale_layout=self.x_scale_layout)

    def build(self, device, place=lay_out):
        generator = torch.Generator().manual_seed(self.seed)
        x = place(self._values(self.m, generator), self.x_layout, device)
        w = place(self._values(self.n, generator), self.w_layout, device)
        options = {"out_dtype": self.out_dtype, "out_layout": self.out_layout}
        if self.bias:
            bias = self._terms(1, self.bias, generator)
            options["bias"] = place(bias, self.addend_layout, device)[0]
        if self.dtype != FP8:
            return HalfProblem(x, None, w, None, **options)

        def scales(operand, rows, layout):
            count = 1 if operand in self.per_tensor else rows
            return place(self._scales(operand, count, 1, generator), layout, device)

        x_scale = scales("x", self.m, self.x_scale_layout)
        w_scale = scales("w", self.n, self.w_scale_layout)
        return ScaledProblem(x, x_scale, w, w_scale, fast=self.fast, **options)

    def _values(self, rows, generator):
        if self.dtype == FP8 or self.values == "integers":
            return random_codes(self.values, rows, self.k, generator).to(self.dtype)
        return torch.randn(rows, self.k, generator=generator).to(self.dtype)


# Each has kernels of its own.
KINDS = {
    "fp8": {},
    "fp8_fast": {"fast": True},
    "bf16": {"dtype": BF16},
    "fp16": {"dtype": FP16, "out_dtype": FP16},
}


def case_of(kind, m, n, k, **options):
    return UnblockedCase(m, n, k, **KINDS[kind] | options)


FAMILIES = {kind: family_names(case_of(kind, 1, 1, 1).operation) for kind in KINDS}
FAMILIES["fp8_fast"].remove(DENSE_LOOP)  # It runs the same code as for "fp8".


def each_family_and(*kinds):
    pairs = [
        pytest.param(family, kind, marks=FAMILY_MARKS[family])
        for kind in kinds
        for family in FAMILIES[kind]
    ]
    return pytest.mark.parametrize(("family", "kind"), pairs, indirect=["family"])


def _shapes(kind):
    shapes = [(9, 127, 144), (65, 191, 528), (257, 519, 464)]
    if not kind.startswith("fp8"):
        shapes += [(6, 203, 4624), (15, 77, 4624), (27, 200, 4624)]
    # 267 stages: each of eight uneven parts laps the deepest ring.
    long_k = 34096 if kind.startswith("fp8") else 17040
    shapes += [(150, 264, long_k // 80 * 16), (2100, 2200, 144)]
    if kind in ("fp8", "bf16"):
        shapes += [(1, 1, 16), (1, 333, 128), (16, 256, 512), (33, 200, 272), (128, 256, 1024)]
        shapes += [(5, 70, 1), (20, 131, 201), (7, 131, long_k), (5, 35001, 144)]
    cases = {f"{m}x{n}x{k}": case_of(kind, m, n, k) for m, n, k in shapes}
    # Few SMs, so that each goes through many tiles and reuses its room for their scales.
    cases["sms3-few_rows"] = case_of(kind, 6, 1101, 400, num_sms=3, bias=FP32)
    cases["sms4-many_rows"] = case_of(kind, 700, 840, 144, num_sms=4, bias=BF16)
    return cases


def _features(kind):
    """Options that are tried with few rows and with many."""
    features = {
        f"integers-{dtype_name(dtype)}": {"values": "integers", "bias": dtype, "out_dtype": dtype}
        for dtype in OUT_DTYPES
    }
    features["sums"] = {"out_dtype": FP32}
    if kind.startswith("fp8"):
        features["per_tensor"] = {"per_tensor": "xw"}
        features["strided_scales"] = {"x_scale_layout": "strided", "w_scale_layout": "misaligned"}
    if kind == "fp8":
        features |= {f"per_tensor-{each}": {"per_tensor": each} for each in "xw"}
    if kind in ("fp8", "bf16"):
        features["strided_bias"] = {"bias": FP16, "addend_layout": "strided"}
        features["x-transposed"] = {"x_layout": "transposed", "w_layout": "misaligned"}
        features["w-transposed"] = {"x_layout": "strided", "w_layout": "transposed"}
        features["out-padded"] = {"out_layout": "padded"}
        features["out-transposed"] = {"out_layout": "odd_transposed"}
    return features


def _cases(kind):
    cases = _shapes(kind)
    for name, options in _features(kind).items():
        cases[f"{name}-few_rows"] = case_of(kind, 13, 203, 1072, **options)
        cases[f"{name}-many_rows"] = case_of(kind, 141, 328, 208, **options)
    if kind == "fp8":
        # Only sums that are promoted to FP32 pass these.
        cases["positive-few_rows"] = case_of(kind, 16, 136, 4096, values="positive", out_dtype=FP32)
        cases["positive-many_rows"] = case_of(
            kind, 130, 72, 4096, values="positive", out_dtype=FP32
        )
    if kind == "bf16":
        cases["fused_a"] = case_of(kind, 16, 2112, 7168, x_layout="packed", w_layout="packed")
        cases["router"] = case_of(kind, 3, 256, 7168, out_dtype=FP32)
        cases["sms8-one_tile"] = case_of(kind, 7, 27, 2568, num_sms=8, bias=BF16)
    return {f"{kind}-{name}": case for name, case in cases.items()}


CASES = {kind: _cases(kind) for kind in KINDS}

# Tiny and ragged, and together they reach every kernel.
MEMCHECK_SHAPES = {
    "few_rows": (3, 131, 1040),
    "more_rows": (11, 75, 400),
    "many_rows": (131, 264, 272),
}
