"""Linear and expert layers in block FP8, with adapters and without."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm._expert_checker import LayerReference
from narrowgemm._lora import Factors, Segments
from narrowgemm.bench import _block_peers, _expert_layers, _lora_work, _peers
from narrowgemm.bench._block_operands import Weights
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._lora_batch import SCALING, Batch
from narrowgemm.bench._tables import OURS
from narrowgemm.compat.sglang._lora_batch import by_lengths

OURS_ALONE, THEIRS_ALONE = "ours, no adapters", "their layer, no adapters"


class AdaptedLinear(_lora_work.Layer):
    """A peer's base layer is DeepGEMM after our quantiser, or all ours if that is missing."""

    def __init__(self, harness: Harness, batch: Batch, k: int, widths: Sequence[int]) -> None:
        super().__init__(harness, batch, k, widths)
        self._weights = Weights(harness, sum(widths), k, gain=k**-0.5)
        self._deep_gemm = _peers.load(_peers.DEEP_GEMM) if harness.on_gpu else None
        seen = ng.quantize(self.x, "fp8-group").dequantize()
        self._plain = seen.float() @ self._weights.decoded.float().T
        self.expected = self._plain + self.update

    def ours(self) -> list[Contender]:
        """With the adapters and without, and the peers' layer without."""
        info = self.batch.by_adapter()
        starts, lengths, slots, ranks, permutation, count = by_lengths(info)
        segments = Segments(starts, lengths, slots, permutation, count)

        def adapted(i: int) -> Tensor:
            pool = Factors(self.a[i], self.b[i], info.scalings, self.offsets, ranks)
            lora: dict[str, Any] = {"lora": pool, "adapters": segments}  # As engines give them.
            return ng.linear(self.x, self._operand(i), residual=None, **lora)

        return [
            _checked(OURS, adapted, self.expected),
            _checked(OURS_ALONE, lambda i: ng.linear(self.x, self._operand(i)), self._plain),
            self._theirs(_checked(THEIRS_ALONE, self.their_base, self._plain)),
        ]

    def their_base(self, i: int) -> Tensor:
        """The product that a peer's adapters add to."""
        if self._deep_gemm is None:
            return ng.linear(self.x, self._operand(i))
        x, copy = ng.quantize(self.x, "fp8-group"), i % len(self._weights.codes)
        return _block_peers.deep_gemm_product(self._deep_gemm, x, self._weights, copy)

    def contender(self, name: str, call: _lora_work.Call, label: str | None = None) -> Contender:
        """A peer that runs after its base layer."""
        return self.whole(name, lambda i: call(i, self.their_base(i)), label)

    def whole(self, name: str, call: Callable[[int], Tensor], label: str | None) -> Contender:
        """A peer that calls `their_base` itself."""
        return self._theirs(dataclasses.replace(_checked(name, call, self.expected), label=label))

    def _operand(self, i: int) -> ng.Operand:
        return self._weights.operands[i % len(self._weights.operands)]

    def _theirs(self, contender: Contender) -> Contender:
        """SGLang turns on DeepGEMM's PDL."""
        if self._deep_gemm is None:
            return contender
        setting = functools.partial(_block_peers.deep_gemm_pdl, self._deep_gemm, True, False)
        return dataclasses.replace(contender, setting=setting)


def _checked(name: str, call: Callable[[int], Tensor], expected: Tensor) -> Contender:
    return Contender(name, lambda i: (call(i),), lambda out: _lora_work.fault(out[0], expected))


class AdaptedExperts(_expert_layers.Layer):
    """Each adapter has factors for both projections of each expert."""

    def __init__(
        self, harness: Harness, batch: Batch, weights: _expert_layers.LayerWeights
    ) -> None:
        super().__init__(harness, batch.tokens, weights)
        model, self._slots = weights.model, batch.by_token()
        self._random = torch.Generator(batch.device).manual_seed(batch.tokens)
        self._pools = (
            self._pool(batch, model.hidden, 2 * model.intermediate, slices=2),
            self._pool(batch, model.intermediate, model.hidden, slices=1),
        )
        x, ids, gates, experts = self._sample
        pairs = self._slots[self._rows, None] * experts + ids
        self._adapted = LayerReference(x, pairs, gates, batch.adapters * experts, self._merged)

    def ours(self) -> list[Contender]:
        """With the adapters and without."""
        return [
            Contender(OURS, self._with_adapters, functools.partial(self._check, self._adapted)),
            Contender(OURS_ALONE, self.fused, self.check),
        ]

    def _pool(self, batch: Batch, k: int, n: int, slices: int) -> Factors:
        stack, info = (batch.adapters, self.weights.model.experts), batch.by_adapter()
        a, b = (
            self.x.new_empty(*stack, *shape).normal_(0, shape[1] ** -0.5, generator=self._random)
            for shape in ((slices * batch.rank, k), (n, batch.rank))
        )
        return Factors(a, b, info.scalings, None, info.lora_ranks)

    def _merged(self, pair: int) -> tuple[Tensor, Tensor]:
        slot, expert = divmod(pair, self.weights.model.experts)
        merged = []
        for w, pool in zip(self.weights.decoded(expert), self._pools, strict=True):
            a, b = pool.a[slot, expert].double(), pool.b[slot, expert].double()
            a = a.unflatten(0, (-1, b.shape[1]))
            merged.append(w + SCALING * (b.unflatten(0, (len(a), -1)) @ a).flatten(0, 1))
        return merged[0], merged[1]

    def _with_adapters(self, i: int) -> Outputs:
        pools: dict[str, Any] = {"gate_up_lora": self._pools[0], "down_lora": self._pools[1]}
        gate_up, down = self.weights.operands
        return (
            ng.moe(self.x, self.ids[i], self.gates, gate_up, down, adapters=self._slots, **pools),
        )
