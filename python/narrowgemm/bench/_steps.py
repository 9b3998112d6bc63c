"""The norm and SwiGLU before a quantiser: fused, and as kernels of their own."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm._step_checker import StepReference, exact_step
from narrowgemm.bench._block_operands import BLOCK, gaussian_tokens
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options
from narrowgemm.bench._tables import OURS, Table, of_suite, times_table

UNFUSED = "unfused"
_COPY = "copy"
_QUANTIZERS = "fused quantize"
_TOKENS = (1, 16, 256, 4096)
_SHAPES = ((12288, 4096), (2048, 7168))  # An MLP's inner and hidden widths.
_SWIGLU = ng.Activation("swiglu")
_CHECKED_ROWS = 8

Copier = Callable[[Sequence[Tensor], float], Contender]


def _quantizer_case(harness: Harness, step: str, format: str, m: int, k: int, copy: Copier) -> Case:
    """Each input is x beside its residual, or gate beside up."""
    pair, weight = (
        gaussian_tokens(m, 2 * k, harness.device),
        gaussian_tokens(1, k, harness.device)[0],
    )
    inputs = [pair.clone() for _ in range(harness.copies(pair.nbytes))]
    last = pair[-_CHECKED_ROWS:]
    if step == _SWIGLU.name:
        exact = exact_step(last, _SWIGLU)
    else:
        exact = exact_step(last[:, :k] + last[:, k:], ng.RMSNorm(weight))
    # Outputs are kept for a turn, or the allocator would hand back memory that is still in L2.
    kept: dict[int, object] = {}

    def call(fused: str | None, i: int) -> Outputs:
        x, residual = inputs[i].chunk(2, 1)
        total: Tensor | None = None
        result: Tensor | ng.Operand
        if step == _SWIGLU.name:
            result = ng.activate(inputs[i], format=fused)
        else:
            result, total = ng.rms_norm(x, weight, residual=residual, format=fused)
        operand = result if isinstance(result, ng.Operand) else ng.quantize(result, format)
        kept[i] = result, operand, total
        return operand.codes, operand.scale

    def check(outputs: Outputs) -> str | None:
        codes, scale = (each[-_CHECKED_ROWS:] for each in outputs)
        width = BLOCK if format == "fp8-group" else k
        return StepReference(exact, pair.dtype).check_quantized(codes, scale, width)

    contenders = [
        Contender(OURS, functools.partial(call, format), check),
        Contender(UNFUSED, functools.partial(call, None), check),
        copy(inputs, 0.5 if step == _SWIGLU.name else 1.5),
    ]
    problem = {"step": step, "format": format, "m": m, "k": k}
    return Case(
        _QUANTIZERS, problem, harness.race(contenders, harness.rotation(len(inputs)), brisk=True)
    )


def quantizer_cases(harness: Harness, options: Options, copy: Copier) -> Iterator[Case]:
    """Race each step to each format. `copy` moves as many bytes as the fused kernel."""
    problems = options.problems(harness, _TOKENS, _SHAPES)
    for (m, inner, hidden), format in itertools.product(problems, ("fp8-group", "fp8-token")):
        for step, k in (("add, norm", hidden), (_SWIGLU.name, inner)):
            yield _quantizer_case(harness, step, format, m, k, copy)
            torch.cuda.empty_cache()


def quantizer_table(cases: Sequence[Case]) -> Table:
    """Lay out the cases of `quantizer_cases`."""
    title, peers = "Fused quantisers from BF16, M x K, in µs", (UNFUSED, _COPY)
    return times_table(title, of_suite(cases, _QUANTIZERS), [OURS, *peers], peers)
