"""The self-test's LoRA calls. Their values are small integers, so that every sum is exact."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from narrowgemm._lora import run_expand, run_lookup, run_shrink
from narrowgemm._selftest._case import Case, bind, equal_to, gaussian

_RANKS = (16, 32, 8)
_MAX_RANK = max(_RANKS)
_N, _K, _VOCABULARY = 200, 328, 50


def _on_a_copy(operation: Callable[..., None], place: int) -> Callable[..., Tensor]:
    """The products leave part of their output as it was. It is argument `place`."""

    def call(*arguments: object, kernel: str | None) -> Tensor:
        out = torch.as_tensor(arguments[place]).clone()
        operation(*arguments[:place], out, *arguments[place + 1 :], kernel)
        return out

    return call


def _batch_cases(device: torch.device, dtype: torch.dtype, sizes: list[int]) -> Iterator[Case]:
    def integers(*shape: int) -> Tensor:
        return gaussian(*shape).round().to(dtype)

    tokens, slots = sum(sizes), len(_RANKS)
    slot_of = torch.arange(slots).repeat_interleave(torch.tensor(sizes))
    starts, ranks = torch.tensor([0, *sizes]).cumsum(0).int(), torch.tensor(_RANKS).int()
    batch = (starts, None, torch.arange(slots).int(), ranks, None, slots)
    in_rank = torch.arange(_MAX_RANK) < ranks[slot_of, None]
    name, narrow = f"{dtype}, segments of {sizes} tokens", integers(tokens, _MAX_RANK)

    x, a = integers(tokens, _K), integers(slots, _MAX_RANK, _K)
    shrunk = torch.einsum("tk,trk->tr", x.double(), a[slot_of].double()).to(dtype)
    run = bind(device, _on_a_copy(run_shrink, 2), x, a, narrow, 1, *batch)
    yield Case("lora_shrink", name, run, equal_to(shrunk.where(in_rank, narrow)))

    b, base = integers(slots, _N, _MAX_RANK), integers(tokens, _N)
    scalings = torch.tensor([0.5, 2, -1], dtype=torch.float32)
    update = torch.einsum("tr,tnr->tn", narrow.double() * in_rank, b[slot_of].double())
    run = bind(device, _on_a_copy(run_expand, 2), narrow, b, base, scalings, None, 1, *batch)
    yield Case(
        "lora_expand", name, run, equal_to(base + (update * scalings[slot_of, None]).to(dtype))
    )

    ids, table = torch.arange(tokens) * 7 % _VOCABULARY, integers(slots, _MAX_RANK, _VOCABULARY)
    arguments = (ids, table, None, narrow, _VOCABULARY, False, *batch)
    run = bind(device, _on_a_copy(run_lookup, 3), *arguments)
    yield Case("lora_lookup", name, run, equal_to(table[slot_of, :, ids].where(in_rank, 0)))


def cases(device: torch.device) -> Iterator[Case]:
    """Return each operation on a batch like decoding's, and on one like a prefill's."""
    for dtype in (torch.bfloat16, torch.float16):
        for sizes in ([1, 2, 1], [70, 3, 150]):
            yield from _batch_cases(device, dtype, sizes)
