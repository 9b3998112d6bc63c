"""Runs a GEMM under every configuration of a family of kernels, and reports all faults."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field

import pytest
import torch

import narrowgemm as ng
from narrowgemm._checker import (
    FP8_TENSOR_CORES,
    FP32_SUMS,
    MAX_NORM_RATIO,
    Reference,
    decode_blocks,
)
from operands import Guarded, bits

# The fallbacks, which may refuse nothing.
TAKE_EVERYTHING = ("cpu", "portable_mma")

# The family that takes only what an ordinary layer asks for, and no groups.
DENSE_LOOP = "sm90_dense"

# The family for whole layers of up to 16 tokens, which takes no groups either.
LAYER_LOOP = "sm90_layer"

# The family that runs only with an activation, inside `mlp` and `moe`. test_gated.py sweeps it.
GATED = "sm90_gated"

# Tensor cores truncate, so over terms of one sign their errors add up and do not cancel. Without
# the promotion every 128 of K the error would be many times larger still.
SAME_SIGN_ALLOWANCE = 4

# Output elements that are produced, and then judged, between two synchronisations.
BATCH_ELEMENTS = 2**25


def family_of(name):
    """A family is the kernels whose names start with the same two words.

    Each gets tests of its own, because a fault on the GPU ends the process.
    """
    return "_".join(name.split("_")[:2])


def _marks(kernel):
    if kernel.max_capability == 0:
        return []
    return [pytest.mark.hopper if kernel.max_capability == 90 else pytest.mark.gpu]


FAMILY_MARKS = {family_of(kernel.name): _marks(kernel) for kernel in ng.kernels()}


def swept_kernels(operation, grouped=False):
    """An operation's kernels, but for those that take no groups, or else those that need them."""
    kernels = [each for each in ng.kernels(operation) if family_of(each.name) != GATED]
    if grouped:
        return [
            each.name for each in kernels if family_of(each.name) not in (DENSE_LOOP, LAYER_LOOP)
        ]
    return [each.name for each in kernels if not each.requirements.startswith("groups")]


def kernels_per_32():
    """Those for FP8 with a scale per 32, which `fp8_block_gemm` itself cannot reach."""
    return {each.name for each in ng.kernels("fp8_block_gemm") if each.formats.endswith("x32")}


def family_names(operation="fp8_block_gemm", grouped=False):
    return sorted(set(map(family_of, swept_kernels(operation, grouped))))


def families(prefix="", operation="fp8_block_gemm", grouped=False):
    return [
        pytest.param(name, marks=FAMILY_MARKS[name])
        for name in family_names(operation, grouped)
        if name.startswith(prefix)
    ]


def kernel_of(label):
    return label.partition(":")[0]


def sum_error_of(label):
    return FP8_TENSOR_CORES if label.startswith(("sm90", "portable_sm89")) else FP32_SUMS


def best_and_worst(labels):
    """Of each kernel, the configurations that the planner ranks first and last."""
    by_kernel = defaultdict(list)
    for label in labels:
        by_kernel[kernel_of(label)].append(label)
    return list(dict.fromkeys(ranked[end] for ranked in by_kernel.values() for end in (0, -1)))


@dataclass
class Problem:
    """The arguments of a call, but for its output and its kernel."""

    function = staticmethod(ng.fp8_block_gemm)

    x: torch.Tensor
    x_scale: torch.Tensor
    w: torch.Tensor
    w_scale: torch.Tensor
    alpha: float = 1.0
    bias: torch.Tensor | None = None
    addend: torch.Tensor | None = None
    in_place: bool = False
    w_offset: tuple[int, int] = (0, 0)
    out_dtype: torch.dtype = torch.bfloat16
    out_layout: str = "packed"

    @property
    def operands(self):
        return self.x, self.x_scale, self.w, self.w_scale

    @property
    def shape(self):
        return len(self.x), len(self.w)

    @functools.cached_property
    def reference(self):
        n_offset, k_offset = (start % 128 for start in self.w_offset)
        per_row = len(self.w_scale) == len(self.w)
        block, offset = ((1, 128), (0, k_offset)) if per_row else ((128, 128), (n_offset, k_offset))
        x = decode_blocks(self.x, self.x_scale)
        w = decode_blocks(self.w, self.w_scale, block, offset)
        return Reference(x, w, alpha=self.alpha, bias=self.bias, addend=self.addend)

    def sum_error(self, label):
        return sum_error_of(label)

    def outputs(self, count):
        outputs = Guarded(count, self.shape, self.out_dtype, self.out_layout, self.x.device)
        if self.in_place:
            outputs.matrices.copy_(self.addend)
        return outputs

    def keywords(self, out):
        return {
            "alpha": self.alpha,
            "bias": self.bias,
            "addend": out if self.in_place else self.addend,
            "w_offset": self.w_offset,
            "out": out,
        }

    def explain(self, device=None):
        keywords = self.keywords(self.outputs(1).matrices[0])
        return ng.explain(self.function, *self.operands, device=device, **keywords)

    def run(self, out=None, kernel=None):
        if out is None:
            out = self.outputs(1).matrices[0]
        self.function(*self.operands, kernel=kernel, **self.keywords(out))
        return out

    def assert_right(self, out):
        """For the planner's own choice of kernel."""
        verdict = self.reference.check(out, self.sum_error(self.explain().label))
        assert verdict.passed, verdict


class WithinBound:
    """A judge marks a stack's wrong elements and outputs on the device, and describes an output."""

    def __init__(self, reference, sum_error, norm_rule=False):
        self.reference, self.sum_error, self.norm_rule = reference, sum_error, norm_rule

    def mistakes(self, outs):
        return self.reference.error_fractions(outs, self.sum_error) > 1

    def wrong(self, outs):
        wrong = self.mistakes(outs).flatten(1).any(1)
        if self.norm_rule:
            wrong |= self.reference.norm_ratios(outs) > MAX_NORM_RATIO
        return wrong

    def describe(self, out):
        verdict = self.reference.check(out, self.sum_error)
        if verdict.passed:
            return f"the error's norm is {verdict.norm_ratio:.3f} times that of rounding"
        return str(verdict)


class Exactly:
    """A judge that wants the bits of `expected`, but for the sign of zero."""

    def __init__(self, expected):
        self.expected = expected

    def mistakes(self, outs):
        return (outs != self.expected) & (bits(outs) != bits(self.expected))

    def wrong(self, outs):
        return self.mistakes(outs).flatten(1).any(1)

    def describe(self, out):
        places = self.mistakes(out).nonzero()
        row, column = places[0].tolist()
        return (
            f"{len(places)} of {out.numel()} elements differ; first at row {row}, column {column}:"
            f" {float(out[row, column]):.9g} for {float(self.expected[row, column]):.9g}"
        )


@dataclass
class Family:
    name: str
    # Wait for every launch, which is slow but tells which configuration faults on the GPU.
    stepwise: bool = False
    faults: dict = field(default_factory=lambda: defaultdict(list))

    @property
    def device(self):
        return "cpu" if self.name.startswith("cpu") else "cuda"

    @property
    def sum_error(self):
        return sum_error_of(self.name)

    def offered(self, problem):
        """The family's configurations for the problem, best first. There may be none."""
        candidates = problem.explain().candidates
        return [each.label for each in candidates if each.kernel.startswith(self.name)]

    def labels(self, problem):
        """The same, but it skips the test where there are none. Fallbacks may not refuse."""
        labels = self.offered(problem)
        if not labels:
            refused = problem.explain().refused
            reasons = {why for name, why in refused.items() if name.startswith(self.name)}
            assert reasons, f"no {self.name} kernel is registered"
            assert not self.name.startswith(TAKE_EVERYTHING), f"{self.name} refuses: {reasons}"
            pytest.skip(f"{self.name} refuses: {'; '.join(sorted(reasons))}")
        return labels

    def sweep(self, problem, judge=None, labels=None, note=""):
        """Run each configuration into a guarded output, and record its faults."""
        labels = self.labels(problem) if labels is None else labels
        judge = judge or WithinBound(problem.reference, problem.sum_error(self.name))
        rows, columns = problem.shape
        step = max(1, BATCH_ELEMENTS // (rows * columns))
        for start in range(0, len(labels), step):
            batch = labels[start : start + step]
            outputs = problem.outputs(len(batch))
            for label, out in zip(batch, outputs.matrices, strict=True):
                self.launch(problem, out, label)
            self._wait(f"one of {batch[0]} ... {batch[-1]}")
            for label, strays in zip(batch, outputs.stray_writes().tolist(), strict=True):
                if strays:
                    self.record(label, f"{note}wrote {strays} elements outside the output")
            self.judge(judge, outputs.matrices, batch, note)

    def launch(self, problem, out, label):
        try:
            problem.run(out, label)
        except RuntimeError as error:
            self._wait(f"{label} or an earlier configuration")
            self.record(label, f"raised: {error}")
        if self.stepwise:
            self._wait(label)

    def judge(self, judge, outs, labels, note=""):
        indices = judge.wrong(outs).nonzero().flatten().tolist()
        if not indices:
            return
        mistakes = judge.mistakes(outs).flatten(1)
        counts, firsts = mistakes.sum(1).tolist(), mistakes.byte().argmax(1).tolist()
        for index in indices:
            # The full description costs several synchronisations, so each kernel gets it once.
            if counts[index] and kernel_of(labels[index]) in self.faults:
                row, column = divmod(firsts[index], outs.shape[-1])
                fault = f"{counts[index]} wrong; first at row {row}, column {column}"
            else:
                fault = judge.describe(outs[index])
            self.record(labels[index], note + fault)

    def record(self, label, fault):
        self.faults[kernel_of(label)].append((label.partition(":")[2] or "default", fault))

    def assert_no_faults(self):
        if self.faults:
            pytest.fail(self._report(), pytrace=False)

    def assert_right(self, problem, judge=None, labels=None):
        self.sweep(problem, judge, labels)
        self.assert_no_faults()

    def _report(self):
        lines = []
        for kernel, faults in self.faults.items():
            by_fault = defaultdict(list)
            for configuration, fault in faults:
                by_fault[fault].append(configuration)
            lines.append(f"{kernel}: {len(faults)} faults")
            lines += [f"  {fault}\n    in {' '.join(where)}" for fault, where in by_fault.items()]
        return "\n".join(lines)

    def _wait(self, suspects):
        if self.device == "cuda":
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                message = f"the GPU faulted in {suspects}: {error}\n{self._report()}"
                raise AssertionError(message) from None
