"""LoRA batches in SGLang's forms, pools whose unused parts are NaN, and a per-token reference."""

import itertools
import math
import random

import torch

from narrowgemm._checker import FP32_SUMS
from narrowgemm.compat.sglang import LoRABatchInfo

TRITON_FORMS = ("requests", "sorted")
CHUNK_FORMS = ("chunks", "graph_chunks")


def requests(seed, slots, count, longest):
    """Each token's slot, for `count` requests of random lengths."""
    draw = random.Random(seed)
    pairs = [(draw.randrange(slots), draw.randint(1, longest)) for _ in range(count)]
    return [slot for slot, length in pairs for _ in range(length)]


class Case:
    """Tokens with their slots, in a pool of these ranks. Tensors are made on the CPU.

    With `exact`, values are small integers, so every order of summation gives the same bits.
    """

    def __init__(self, slots, ranks, max_rank, dtype=torch.bfloat16, exact=False, seed=0):
        self.slots, self.ranks, self.max_rank = slots, ranks, max_rank
        self.dtype, self.exact = dtype, exact
        self.scalings = [(0.75, 2.0, -0.375)[slot % 3] for slot in range(len(ranks))]
        self.random = torch.Generator().manual_seed(seed)

    def values(self, *shape):
        if self.exact:
            return torch.randint(-3, 4, shape, generator=self.random).to(self.dtype)
        return torch.randn(shape, generator=self.random).to(self.dtype)

    def rows(self, *shape):
        return self.values(len(self.slots), *shape)

    def pool(self, *shape, rank_dim, slices=1):
        weights = self.values(len(self.ranks), *shape)
        for slot, rank in enumerate(self.ranks):
            weights[slot].movedim(rank_dim, 0)[slices * rank :] = math.nan
        return weights

    def shrunk(self, *heads, slices=1):
        x = self.rows(*heads, slices * self.max_rank)
        for token, slot in enumerate(self.slots):
            x[token, ..., slices * self.ranks[slot] :] = math.nan
        return x

    def info(self, form, device):
        """Whatever a back end leaves stale or never reads is wrong here."""
        tokens, count = len(self.slots), len(self.ranks)
        order = sorted(range(tokens), key=self.slots.__getitem__)
        if form == "requests":
            segments = [(slot, len(list(run))) for slot, run in itertools.groupby(self.slots)]
        elif form == "sorted":
            segments = [(slot, self.slots.count(slot)) for slot in range(count)]
        else:
            segments = [
                (slot, min(16, self.slots.count(slot) - start))
                for slot in range(count)
                for start in range(0, self.slots.count(slot), 16)
            ]
        live, chunked, graph = len(segments), form in CHUNK_FORMS, form == "graph_chunks"
        segments += [(0, 0)] * (tokens + count - live if graph else 0)
        slots, lengths = (list(column) for column in zip(*segments, strict=True))
        starts = [0, *itertools.accumulate(lengths)]
        if form == "requests":
            slots, lengths, starts = [*slots, 0], [*lengths, tokens], [*starts[:-1], tokens, 0]

        def indices(values, wide=False):
            return torch.tensor(values, dtype=torch.int64 if wide else torch.int32, device=device)

        return LoRABatchInfo(
            use_cuda_graph=graph,
            bs=1 if chunked else live,
            num_segments=1 if graph else live,
            seg_indptr=indices(starts),
            weight_indices=indices(slots),
            lora_ranks=indices(self.ranks, wide=not chunked),
            scalings=torch.tensor(self.scalings, device=device),
            max_len=16 if chunked else tokens,
            seg_lens=indices([0] * len(slots) if chunked else lengths, wide=form == "sorted"),
            permutation=None if form == "requests" else indices([*order, 0, 0]),
        )

    def shrink(self, x, weights, slices=1):
        """`weights` is [L, columns, K] or [L, H, columns, K]."""
        value = torch.full((*x.shape[:-1], weights.shape[-2]), math.nan, dtype=torch.float64)
        bound = torch.zeros_like(value)
        for token, slot in enumerate(self.slots):
            used = slices * self.ranks[slot]
            terms = x[token].double().unsqueeze(-2) * weights[slot, ..., :used, :].double()
            value[token, ..., :used] = terms.sum(-1)
            bound[token, ..., :used] = FP32_SUMS * terms.abs().sum(-1)
        return Expected(value, bound + self._half_ulp(value), self)

    def expand(self, x, weights, base, edges=None):
        value, bound = base.double(), torch.zeros(base.shape, dtype=torch.float64)
        slices = list(itertools.pairwise(edges or (0, weights.shape[-2])))
        for token, slot in enumerate(self.slots):
            rank = self.ranks[slot]
            for i, (begin, end) in enumerate(slices if rank else ()):
                part = x[token, ..., i * rank : (i + 1) * rank].double().unsqueeze(-2)
                terms = self.scalings[slot] * part * weights[slot, ..., begin:end, :rank].double()
                update, place = terms.sum(-1), (token, ..., slice(begin, end))
                value[place] += update.to(self.dtype) if self.exact else update
                bound[place] = FP32_SUMS * terms.abs().sum(-1) + self._half_ulp(update)
                bound[place] += self._half_ulp(value[place])
        return Expected(value, bound, self)

    def look_up(self, ids, weights):
        out = weights.new_zeros(len(ids), self.max_rank)
        for token, slot in enumerate(self.slots):
            if 0 <= ids[token] < weights.shape[2]:
                out[token, : self.ranks[slot]] = weights[slot, : self.ranks[slot], ids[token]]
        return out

    def _half_ulp(self, value):
        info = torch.finfo(self.dtype)
        return 0.51 * info.eps * value.abs().clamp(min=info.tiny)


class Expected:
    """FP64 values with their bounds. NaN stands for an element that is not written."""

    def __init__(self, value, bound, case):
        self.value = value.to(case.dtype).double() if case.exact else value
        self.bound = torch.zeros_like(bound) if case.exact else bound

    def check(self, out, poisoned=False, label=""):
        """If `out` was `poisoned` with NaN, what is not written must still be so."""
        self.value, self.bound = self.value.to(out.device), self.bound.to(out.device)
        assert out.shape == self.value.shape
        wrong = ~((out.double() - self.value).abs() <= self.bound)
        wrong = torch.where(self.value.isnan(), ~out.isnan() & poisoned, wrong)
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{label}: {int(wrong.sum())} of {out.numel()} are wrong, first at {first}: "
                f"{float(out[first])} for {float(self.value[first])}"
            )
