"""Random adapters for the engines' layers, and what those layers should then give."""

import torch

from narrowgemm._checker import FP8_TENSOR_CORES
from narrowgemm._expert_checker import LayerReference


def factors(like, rank, stacks=((), ())):
    """A and B whose product is about as large as the weights `like`, of `[N, K]`."""
    n, k = like.shape
    a = torch.randn(*stacks[0], rank, k) * like.std().item() * 8
    return a.bfloat16(), (torch.randn(*stacks[1], n, rank) / 8 / rank**0.5).bfloat16()


def product(a, b):
    return b.double() @ a.double()


def assert_adapted(out, x, values, updates, slots, bias=0):
    """`updates` has each slot's pairs of factors, one for each run of rows of `values`."""
    x, out, values = (each.double().cpu() for each in (x, out, values))
    base = x @ values.T + (bias.double().cpu() if torch.is_tensor(bias) else bias)
    update, spread = torch.zeros(2, *base.shape, dtype=torch.float64)
    for slot, pairs in updates.items():
        rows = torch.tensor(slots) == slot
        parts = [(x[rows] @ a.double().T, b.double().T) for a, b in pairs]
        update[rows] = torch.cat([shrunk @ b for shrunk, b in parts], dim=1)
        spread[rows] = torch.cat([shrunk.abs() @ b.abs() for shrunk, b in parts], dim=1)
    rounded = base.abs() + spread + update.abs() + (base + update).abs()
    bound = rounded * 2**-8 * 1.02 + FP8_TENSOR_CORES * x.abs() @ values.abs().T
    assert ((out - base - update).abs() <= bound).all()
    assert not updates or not ((out - base).abs() <= bound).all()


def expert_fault(out, x, ids, weights, slots, count, weights_of, **options):
    """`weights_of(slot, expert)` gives gate-up and down with any update. Slot -1 is none."""
    slots = torch.tensor(slots, device=ids.device)[:, None] + 1
    pairs = torch.where(ids < 0, -1, slots * count + ids)
    options = {
        name: each.repeat(int(slots.max()) + 1, 1) if torch.is_tensor(each) else each
        for name, each in options.items()
    }

    def of_pair(pair):
        return [each.to(x.device) for each in weights_of(pair // count - 1, pair % count)]

    return LayerReference(x, pairs, weights, int(pairs.max()) + 1, of_pair, **options).fault(out)
