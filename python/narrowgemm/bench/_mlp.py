"""The MLP suite: a norm, gate and up, SwiGLU, down and a residual, in block FP8."""

import functools
from collections.abc import Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm._expert_checker import LayerReference
from narrowgemm._step_checker import exact_step
from narrowgemm.bench import _block_peers, _floor
from narrowgemm.bench._block_operands import Weights, gaussian_tokens
from narrowgemm.bench._block_peers import DEEP_GEMM
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._results import Case, Timing
from narrowgemm.bench._steps import UNFUSED
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import OURS, Table, of_suite, summary_table, times_table

_NAME = "mlp"
_TOKENS = (1, 16, 64, 4096)
# The inner and hidden widths of Qwen3-8B, of Qwen3-32B at TP 8, and of Qwen3-1.7B.
_SHAPES = ((12288, 4096), (3200, 5120), (6144, 2048))
_RESIDUAL_FIRST = "residual first"
_FLOORS = "two read floors"
_FLOOR_TOKENS = 64  # With more, the weights' bytes are not what takes the time.
_CHECKED_TOKENS = 3


class _Block:
    """The block's two forms: its input is added to its result, or a residual to its input.

    The second is the engines' own, and the faster one for a peer, whose norm then does the adding.
    """

    def __init__(self, harness: Harness, m: int, gate_up: Weights, down: Weights) -> None:
        self.weights = gate_up, down
        self.operands = [each.operands for each in self.weights]
        self.x, self.residual = (gaussian_tokens(m, down.n, harness.device, i) for i in (0, 1))
        self.total = self.x + self.residual
        self.norm = ng.RMSNorm(gaussian_tokens(1, down.n, harness.device, 2)[0])

        self._rows = torch.linspace(0, m - 1, min(m, _CHECKED_TOKENS)).long().to(harness.device)
        normed = exact_step(self.total[self._rows], self.norm).bfloat16()
        seen = ng.quantize(normed, "fp8-group").dequantize()
        ones = torch.ones_like(self._rows).unsqueeze(1)
        decoded = gate_up.decoded, down.decoded
        self._reference = LayerReference(seen, ones - 1, ones, 1, lambda _: decoded)

    def contenders(self, brief: bool) -> list[Contender]:
        return [
            Contender(OURS, self._adding_input, self._check_sum),
            Contender(_RESIDUAL_FIRST, self._residual_first, self._check),
            *([] if brief else [Contender(UNFUSED, self._unfused, self._check)]),
            *_block_peers.deep_gemm_contenders(self.on_deep_gemm, self._check, beside_ours=True),
        ]

    def _adding_input(self, i: int) -> Outputs:
        gate_up, down = self.operands
        return (ng.mlp(self.total, gate_up[i], down[i], norm=self.norm, add_input=True),)

    def _residual_first(self, i: int) -> Outputs:
        gate_up, down = self.operands
        return ng.mlp(self.x, gate_up[i], down[i], norm=self.norm, residual=self.residual)

    def _unfused(self, i: int) -> Outputs:
        gate_up, down = self.operands
        normed, total = ng.rms_norm(self.x, self.norm.weight, residual=self.residual)
        return ng.linear(ng.activate(ng.linear(normed, gate_up[i])), down[i]), total

    def on_deep_gemm(self, module: ModuleType, i: int) -> Outputs:
        """DeepGEMM has no quantisers, so it gets our fused ones."""
        gate_up, down = self.weights
        gemm = functools.partial(_block_peers.deep_gemm_product, module, i=i)
        x, total = ng.rms_norm(self.x, self.norm.weight, residual=self.residual, format="fp8-group")
        return gemm(ng.activate(gemm(x, gate_up), format="fp8-group"), down), total

    def _check(self, outputs: Outputs) -> str | None:
        out, total = outputs
        return self._fault(out) if torch.equal(total, self.total) else "x + residual is wrong"

    def _check_sum(self, outputs: Outputs) -> str | None:
        return self._fault(outputs[0].float() - self.total)

    def _fault(self, out: Tensor) -> str | None:
        return "NaN or unwritten" if out.isnan().any() else self._reference.fault(out[self._rows])


def _floors(harness: Harness, *weights: Weights) -> dict[str, Timing]:
    times = []
    for each in weights:
        copies = [each.codes[0].clone() for _ in range(harness.copies(each.n * each.k))]
        raced = harness.race(_floor.readers(harness, copies), harness.rotation(len(copies)))
        if not raced or not (us := raced[_floor.FLOOR].valid_us):
            return {}
        times.append(us)
    return {_FLOORS: Timing(round(sum(times), 3))}


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    for inner, hidden in options.shapes_or(harness, _SHAPES):
        copies = harness.copies(3 * inner * hidden)
        # With results of order 1, a lost residual shows.
        gate_up = Weights(harness, 2 * inner, hidden, copies=copies, gain=hidden**-0.5)
        down = Weights(harness, hidden, inner, copies=copies, gain=inner**-0.5)
        floors = _floors(harness, gate_up, down)
        for m in options.tokens_or(harness, _TOKENS):
            contenders = _Block(harness, m, gate_up, down).contenders(options.brief)
            times = harness.race(contenders, harness.rotation(copies, 6 * m * inner * hidden))
            times |= floors if m <= _FLOOR_TOKENS else {}
            yield Case(_NAME, {"m": m, "n": inner, "k": hidden}, times)
            torch.cuda.empty_cache()


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    cases, title = of_suite(all_cases, _NAME), "Block FP8 MLPs with a norm and a residual"
    ours, peers = (OURS, _RESIDUAL_FIRST), (UNFUSED, DEEP_GEMM, _FLOORS)
    pairs = [(peer, form) for peer in peers for form in ours]
    return [
        times_table(f"{title}, M x inner x hidden, in µs", cases, [*ours, *peers], peers),
        summary_table(f"{title}: peer / ours", cases, pairs),
    ]


SUITE = Suite(_cases, _tables)
