"""An expert layer's operands, and four ways to compute it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm._expert_checker import LayerReference
from narrowgemm.bench._block_operands import exact_tokens
from narrowgemm.bench._grouped_operands import GroupedWeights
from narrowgemm.bench._harness import Harness, Outputs

_CHECKED_TOKENS = 3
_LONG_READ_BYTES = 1 << 30  # With this much to read, a few calls make a long enough replay.


@dataclass(frozen=True)
class Model:
    """The sizes of an expert layer."""

    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int

    def route(self, tokens: int, skewed: bool = False) -> Tensor:
        """Return each token's distinct experts, on the CPU.

        They are drawn evenly or, if `skewed`, by Zipf's law: the n-th most popular expert has an
        n-th of the first one's chance.
        """
        random = torch.Generator().manual_seed(tokens)
        draws = torch.rand(tokens, self.experts, generator=random)
        if skewed:
            draws = draws.log() * (torch.randperm(self.experts, generator=random) + 1)
        return draws.topk(self.top_k).indices


class LayerWeights:
    """Both stacks of weights, scaled so that every product's output is of order 1."""

    def __init__(self, harness: Harness, model: Model) -> None:
        hidden, intermediate = model.hidden, model.intermediate
        self.model = model
        self.stacks = [
            GroupedWeights(harness, model.experts, n, k, gain=k**-0.5)
            for n, k in ((2 * intermediate, hidden), (hidden, intermediate))
        ]
        self.fp8 = [(stack.codes[0], stack.scales[0]) for stack in self.stacks]
        self.operands = [ng.Operand(*pair, "fp8-block") for pair in self.fp8]

    @functools.cached_property
    def bf16(self) -> list[Tensor]:
        """The stacks as `torch._grouped_mm` takes them."""
        return [
            (stack.decoded.bfloat16() * stack.factors.bfloat16().view(-1, 1, 1)).mT
            for stack in self.stacks
        ]

    @functools.cached_property
    def nvfp4(self) -> list[ng.Operand]:
        """The stacks in NVFP4. The experts share their codes, and differ by their global scales."""
        narrow = []
        for stack in self.stacks:
            one = ng.quantize(stack.decoded.float(), "nvfp4")
            assert one.global_scale is not None
            copies = ng.Operand.stack([one] * stack.groups)
            divisors = one.global_scale / stack.factors.float()
            narrow.append(dataclasses.replace(copies, global_scale=divisors))
        return narrow

    def decoded_nvfp4(self, expert: int) -> tuple[Tensor, Tensor]:
        """Return one expert's NVFP4 weights in FP64."""
        gate_up, down = (stack[expert].dequantize().double() for stack in self.nvfp4)
        return gate_up, down

    def decoded(self, expert: int) -> tuple[Tensor, Tensor]:
        """Return one expert's weights in FP64."""
        gate_up, down = (stack.decoded * stack.factors[expert] for stack in self.stacks)
        return gate_up, down


class Layer:
    """Tokens and their routing. Call `i` shifts the routing, to meet weights that are not in L2."""

    def __init__(
        self, harness: Harness, tokens: int, weights: LayerWeights, skewed: bool = False
    ) -> None:
        model, device = weights.model, harness.device
        self.weights = weights
        self.x = exact_tokens(tokens, model.hidden, device)

        ids = model.route(tokens, skewed)
        read = len(set(ids.flatten().tolist())) * 3 * model.hidden * model.intermediate
        copies = harness.copies(read)
        self.rotation = harness.rotation(copies, math.inf if read > _LONG_READ_BYTES else 0)
        self.ids = [
            ((ids + i * model.top_k) % model.experts).to(device, torch.int32) for i in range(copies)
        ]
        random = torch.Generator().manual_seed(tokens)
        self.gates = torch.randn(ids.shape, generator=random).softmax(1).to(device)
        self._experts = torch.arange(model.experts, dtype=torch.int32, device=device)

        self._rows = torch.linspace(0, tokens - 1, min(tokens, _CHECKED_TOKENS)).long().to(device)
        x, last_ids, gates = (tensor[self._rows] for tensor in (self.x, self.ids[-1], self.gates))
        self._sample = x, last_ids, gates, model.experts
        self.check = functools.partial(self._check, LayerReference(*self._sample, weights.decoded))

    def check_nvfp4(self, outputs: Outputs) -> str | None:
        """Check what `in_nvfp4` gave."""
        narrow = LayerReference(*self._sample, self.weights.decoded_nvfp4, self.x.dtype)
        return self._check(narrow, outputs)

    def _check(self, reference: LayerReference, outputs: Outputs) -> str | None:
        """Check a few tokens of the rotation's last call, and look for gaps in the others."""
        (out,) = outputs
        return "NaN or unwritten" if out.isnan().any() else reference.fault(out[self._rows])

    def fused(self, i: int) -> Outputs:
        """Our layer in one call."""
        return (ng.moe(self.x, self.ids[i], self.gates, *self.weights.operands),)

    def in_nvfp4(self, i: int) -> Outputs:
        """Our layer with NVFP4 weights, whose activations stay in BF16."""
        return (ng.moe(self.x, self.ids[i], self.gates, *self.weights.nvfp4),)

    def separate(self, i: int) -> Outputs:
        """Our quantiser and grouped products, with torch between them."""
        gate_up, down = self.weights.fp8
        codes, scale = ng.quantize_fp8(self.x, "group")

        def first(tokens: Tensor, offsets: Tensor) -> Tensor:
            gathered = codes.view(torch.uint8)[tokens].view(codes.dtype)
            return ng.fp8_grouped_gemm(gathered, scale[tokens], *gate_up, offsets=offsets)

        def second(rows: Tensor, offsets: Tensor) -> Tensor:
            return ng.fp8_grouped_gemm(*ng.quantize_fp8(rows, "group"), *down, offsets=offsets)

        return self._around(i, first, second)

    def in_bf16(self, i: int) -> Outputs:
        """The layer on `torch._grouped_mm`."""
        gate_up, down = self.weights.bf16
        return self._around(
            i,
            lambda tokens, offsets: torch._grouped_mm(self.x[tokens], gate_up, offsets),
            lambda rows, offsets: torch._grouped_mm(rows, down, offsets),
        )

    def _around(
        self,
        i: int,
        first: Callable[[Tensor, Tensor], Tensor],
        second: Callable[[Tensor, Tensor], Tensor],
    ) -> Outputs:
        """Sort, activate and add up in torch, around two grouped products."""
        ids = self.ids[i]
        experts, slots = ids.flatten().sort()
        offsets = torch.searchsorted(experts, self._experts, right=True, out_int32=True)
        gate, up = first(slots // ids.shape[1], offsets).chunk(2, dim=1)
        rows = second(torch.nn.functional.silu(gate) * up, offsets)
        by_slot = torch.empty_like(rows).index_copy_(0, slots, rows).unflatten(0, ids.shape)
        return (torch.bmm(self.gates.bfloat16().unsqueeze(1), by_slot).squeeze(1),)
