"""The LoRA problems. Each runs on any library that has SGLang's functions, and checks a result."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm._lora import run_expand, run_shrink
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._lora_batch import SCALING, Batch
from narrowgemm.compat.sglang import LoRABatchInfo
from narrowgemm.compat.sglang._lora_batch import by_chunks

# Four BF16 roundings of numbers near 1. A missed or misplaced update is about 0.5.
_TOLERANCE = 2.0**-5

# Takes the copy of the weights and the tensor to update, and returns the result.
Call = Callable[[int, Tensor], Tensor]


def fault(result: Tensor, expected: Tensor) -> str | None:
    """Say how many elements are wrong, if any are."""
    error = (result - expected).abs_()
    wrong = int((~(error <= _TOLERANCE * (1 + expected.abs()))).sum())
    return f"{wrong} of {error.numel()} elements are wrong" if wrong else None


class Work(ABC):
    """Operands, and the result to expect when `base` is the tensor to update."""

    base: Tensor
    expected: Tensor
    traffic: int
    """The least bytes that it moves."""
    launches = 1

    def __init__(self, harness: Harness, batch: Batch, weight_elements: int) -> None:
        self.batch = batch
        self.rotation = harness.rotation(harness.copies(2 * batch.adapters * weight_elements))
        self._random = torch.Generator(harness.device).manual_seed(batch.tokens)

    @abstractmethod
    def call(self, library: Any, chunk: int | None) -> Call:
        """Use the `csgmv` back end with chunks of this size, or else the `triton` one."""

    def contender(self, name: str, call: Call, label: str | None = None) -> Contender:
        """The timed calls keep adding to one tensor, so the check makes a call of its own."""
        out = self.base.clone()

        def timed(i: int) -> Outputs:
            call(i, out)
            return ()

        def check(outputs: Outputs) -> str | None:
            return fault(call(0, self.base.clone()), self.expected)

        return Contender(name, timed, check, label=label)

    def _info(self, chunk: int | None) -> LoRABatchInfo:
        return self.batch.by_chunk(chunk) if chunk else self.batch.by_adapter()

    def _gaussian(self, *shape: int) -> Tensor:
        device = self.batch.device
        return torch.randn(shape, dtype=torch.bfloat16, device=device, generator=self._random)

    def _pool(self, rows: int, columns: int, summed: int) -> Sequence[Tensor]:
        """Return the copies of weights whose sums over `summed` terms are near 1."""
        weights = self._gaussian(self.batch.adapters, rows, columns) / math.sqrt(summed)
        return torch.split(weights.repeat(self.rotation.copies, 1, 1), self.batch.adapters)

    def _product(self, equation: str, x: Tensor, weights: Tensor) -> Tensor:
        """Apply each adapter's weights to its own tokens, in FP32."""
        rows = self.batch.rows()
        pairs = zip(rows, weights, strict=True)
        parts = torch.cat([torch.einsum(equation, x[t].float(), w.float()) for t, w in pairs])
        return torch.empty_like(parts).index_copy_(0, torch.cat(list(rows)), parts)


class Layer(Work):
    """The shrink and then the expand of a linear layer, or of several that are fused."""

    launches = 2

    def __init__(self, harness: Harness, batch: Batch, k: int, widths: Sequence[int]) -> None:
        rank, stacked, n = batch.rank, len(widths) * batch.rank, sum(widths)
        super().__init__(harness, batch, stacked * k + n * rank)
        self.widths = widths
        self.a, self.b = self._pool(stacked, k, k), self._pool(n, rank, rank)
        self.x, self.base = self._gaussian(batch.tokens, k), self._gaussian(batch.tokens, n)
        self.edges = torch.tensor([0, *itertools.accumulate(widths)], dtype=torch.int32)
        self.offsets = self.edges.to(batch.device)
        self.shrunk = self._product("tk,jk->tj", self.x, self.a[0]).bfloat16()
        parts = zip(self.shrunk.split(rank, 1), self.b[0].split(list(widths), 1), strict=True)
        self.update = SCALING * torch.cat([self._product("tj,cj->tc", *x) for x in parts], 1)
        self.expected = (self.base + self.update).bfloat16()
        weight_bytes = self.a[0].nbytes + self.b[0].nbytes
        self.traffic = weight_bytes + self.x.nbytes + 2 * (self.shrunk.nbytes + self.base.nbytes)
        self._chunks = batch.by_chunk()

    def call(self, library: Any, chunk: int | None) -> Call:
        info, slices, widest = self._info(chunk), len(self.widths), max(self.widths)

        def chunked(i: int, out: Tensor) -> Any:
            shrunk = library.chunked_sgmv_lora_shrink_forward(self.x, self.a[i], info, slices)
            return library.chunked_sgmv_lora_expand_forward(
                shrunk, self.b[i], info, self.offsets, widest, out, self.edges
            )

        def segmented(i: int, out: Tensor) -> Any:
            shrunk = library.sgemm_lora_a_fwd(self.x, self.a[i], info, slices)
            if slices == 1:
                return library.sgemm_lora_b_fwd(shrunk, self.b[i], info, out)
            if self.widths == (widest, widest):
                return library.gate_up_lora_b_fwd(shrunk, self.b[i], info, widest, out)
            return library.qkv_lora_b_fwd(
                shrunk, self.b[i], info, self.offsets, widest, out, slices
            )

        return chunked if chunk else segmented

    def shrink(self, i: int, kernel: str | None = None) -> Tensor:
        """Run our shrink, perhaps with a forced kernel."""
        shrunk, batch = torch.empty_like(self.shrunk), by_chunks(self._chunks, self.x)
        run_shrink(self.x, self.a[i], shrunk, len(self.widths), *batch, kernel)
        return shrunk

    def expand(self, i: int, shrunk: Tensor, out: Tensor, kernel: str | None = None) -> Tensor:
        """Likewise our expand."""
        scalings, batch = self._chunks.scalings, by_chunks(self._chunks, self.x)
        run_expand(shrunk, self.b[i], out, scalings, self.offsets, len(self.widths), *batch, kernel)
        return out


class MlaStep(Work):
    """One of the four steps that correct MLA's absorbed `kv_b_proj`, by its function's name."""

    def __init__(
        self, harness: Harness, batch: Batch, name: str, heads: int, size: int, latent: int
    ) -> None:
        per_head, shrinks = name in ("step_a_q_fwd", "step_b_v_fwd"), name.startswith("step_a")
        rank, width = batch.rank, size if per_head else latent
        used = rank * width * (heads if per_head else 1)
        super().__init__(harness, batch, used)
        self.name, self.size = name, size
        depth, columns = (width, rank) if shrinks else (rank, width)
        self.x = self._gaussian(batch.tokens, heads, depth)
        self.base = self._gaussian(batch.tokens, heads, columns)
        if per_head:
            self.weights = self._pool(heads * 2 * size, rank, depth)
            view = self.weights[0].unflatten(1, (heads, 2, size))[:, :, 0 if shrinks else 1]
            equation = "thi,hij->thj" if shrinks else "thj,hdj->thd"
        else:
            self.weights = self._pool(rank, latent, depth)
            view, equation = self.weights[0], "thc,jc->thj" if shrinks else "thj,jc->thc"
        product = self._product(equation, self.x, view)
        self.expected = (product if shrinks else self.base + SCALING * product).bfloat16()
        self.traffic = view.nbytes + self.x.nbytes + self.base.nbytes * (1 if shrinks else 2)

    def call(self, library: Any, chunk: int | None) -> Call:
        function, info = getattr(library, self.name), self._info(chunk)

        def run(i: int, out: Tensor) -> Any:
            rest = {
                "step_a_q_fwd": (2 * self.size,),
                "step_b_q_fwd": (out,),
                "step_a_v_fwd": (),
                "step_b_v_fwd": (out, self.size, self.size),
            }
            return function(self.x, self.weights[i], info, *rest[self.name])

        return run


class Lookup(Work):
    """The embedding look-up, with the clearing of its output."""

    def __init__(self, harness: Harness, batch: Batch, vocabulary: int) -> None:
        super().__init__(harness, batch, batch.rank * vocabulary)
        self.vocabulary = vocabulary
        self.weights = self._pool(batch.rank, vocabulary, 1)
        self.ids = torch.randint(
            vocabulary, (batch.tokens,), device=batch.device, generator=self._random
        )
        self.base = self._gaussian(batch.tokens, batch.rank)
        self.expected = torch.empty_like(self.base)
        for rows, weights in zip(batch.rows(), self.weights[0], strict=True):
            self.expected[rows] = weights[:, self.ids[rows]].T
        self.traffic = self.base.numel() * (32 + 2)  # Each element is in a sector of its own.

    def call(self, library: Any, chunk: int | None) -> Call:
        info = self.batch.by_chunk(chunk) if chunk else self.batch.by_request()
        function = (
            library.chunked_embedding_lora_a_forward if chunk else library.embedding_lora_a_fwd
        )
        return lambda i, out: function(self.ids, self.weights[i], info, self.vocabulary)
