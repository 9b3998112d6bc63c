"""The recipes of LoRA's operators, and of the layers that take adapters."""

import itertools
import math

import torch

import quantize_reference
from narrowgemm._checker import FP8_TENSOR_CORES
from narrowgemm._steps import NO_ACTIVATION, NO_NORM, Activation
from operands import round_up
from recipes import (
    HALVES,
    PAIRS,
    Call,
    activation_arguments,
    activation_linear,
    constrain_operands,
    draw_operand,
    draw_routing,
    linear,
    norm_linear,
    unwritten,
)

BF16 = torch.bfloat16
RELU2 = activation_arguments(Activation("relu2"))
NO_STEP = dict(
    zip(("norm_weight", "residual", "residual_out", "eps", "gemma"), NO_NORM, strict=True)
)
NO_STEP |= dict(zip(RELU2, NO_ACTIVATION, strict=True))
BATCH = ("starts", "lengths", "slots", "ranks", "permutation", "segments")


class _LoraBatch:
    """`runs` has the tokens, the slot and the rank of each segment that counts."""

    def __init__(self, draw, dtype=None):
        self.draw, self.dtype = draw, dtype or draw.option("dtype", HALVES)
        self.tokens = tokens = draw.size("m", 300)
        self.rank = draw.size("rank", 80, draw.choice((1, 8, 8)))
        self.slots, count = draw.option("groups", (1, 2, 5)), draw.option("segments", (1, 3, 40))
        edges = draw.cuts(count + 1, -3, tokens + 3)
        if draw.option("all_tokens"):
            edges[0], edges[-1] = min(0, edges[0]), 2**31 - 9
        starts, ends, lengths = edges[:-1], edges[1:], None
        if draw.option("lengths"):
            ends = [end - draw.choice((0, 0, 2)) * draw.option("wild") for end in ends]
            lengths = draw.indices([end - start for start, end in zip(starts, ends, strict=True)])
        slots = draw.wild([draw.randrange(self.slots) for _ in range(count)])
        lower = [draw.randint(0, self.rank + 1) for _ in range(self.slots)]
        ranks = draw.wild([draw.choice((self.rank, rank)) for rank in lower])
        order = draw.wild(draw.sample(range(tokens), tokens)) if draw.option("permuted") else None
        self.arguments = {"starts": draw.indices(edges), "lengths": lengths, "slots": slots}
        self.arguments |= {"ranks": ranks, "permutation": order, "segments": count}

        self.ranks = ranks.clamp(0, self.rank).tolist()
        order = torch.arange(tokens) if order is None else order.long()
        self.runs = []
        for start, end, slot in zip(starts, ends, slots.tolist(), strict=True):
            if 0 <= slot < self.slots:
                rows = order[max(start, 0) : max(end, 0)]
                self.runs.append((rows[(rows >= 0) & (rows < tokens)], slot, self.ranks[slot]))

    def heads(self):
        """Those of the tokens, and those of the weights."""
        heads = self.draw.option("heads", [(), (), (), (1,), (3,)])
        return heads, heads if self.draw.option("weights_per_head") else ()

    def pool(self, *shape, rank_dim, slices=1):
        """What lies past an adapter's rank is NaN."""
        weights = self.draw.integers(self.dtype, self.slots, *shape).contiguous()
        for slot, rank in enumerate(self.ranks):
            weights[slot].movedim(rank_dim, 0)[slices * rank :] = math.nan
        return weights

    def call(self, expected, loose=(), **arguments):
        loose = {*self.arguments, "weights", *loose}
        return Call(arguments | self.arguments, {"out": expected}, loose=loose)


def _per_head(x, weights):
    """[tokens, heads?, K] times [heads?, N, K]."""
    return (x.float().movedim(0, -2) @ weights.float().mT).movedim(-2, 0)


def lora_shrink(draw):
    batch, k, slices = _LoraBatch(draw), draw.depth(), draw.option("slices", (1, 1, 2, 3))
    (heads, own), columns = batch.heads(), slices * batch.rank
    x = draw.integers(batch.dtype, batch.tokens, *heads, k)
    weights = batch.pool(*own, columns, k, rank_dim=-2, slices=slices)
    out = unwritten(batch.dtype, batch.tokens, *heads, columns)
    expected = out.float()
    for rows, slot, rank in batch.runs:
        used = slice(slices * rank)
        expected[rows, ..., used] = _per_head(x[rows], weights[slot, ..., used, :])
    return batch.call(expected, x=x, weights=weights, out=out, slices=slices)


def lora_expand(draw):
    batch, slices = _LoraBatch(draw), draw.option("slices", (1, 1, 2, 3))
    (heads, own), n = batch.heads(), draw.size("n", 600, slices * draw.choice((1, 8)))
    x = draw.integers(batch.dtype, batch.tokens, *heads, slices * batch.rank)
    weights = batch.pool(*own, n, batch.rank, rank_dim=-1)
    scalings = draw.scales(batch.slots, *draw.choice([(), (slices,)]))
    edges, offsets = [i * n // slices for i in range(slices + 1)], None
    if draw.option("offsets"):
        offsets = draw.indices(draw.cuts(slices + 1, -n // 4, n + n // 4))
        edges = offsets.clamp(0, n).tolist()
    out = draw.integers(batch.dtype, batch.tokens, *heads, n + draw.choice((0, 8))).contiguous()
    expected = out.clone()
    for rows, slot, rank in batch.runs:
        for i, (begin, end) in enumerate(itertools.pairwise(edges)):
            part = x[rows, ..., i * rank : (i + 1) * rank]
            update = _per_head(part, weights[slot, ..., begin:end, :rank])
            update *= scalings[slot].expand(slices)[i]
            expected[rows, ..., begin:end] += update.to(batch.dtype)
    arguments = {"x": x, "weights": weights, "out": out, "scalings": scalings, "offsets": offsets}
    return batch.call(expected, ("out", "scalings"), **arguments, slices=slices)


def lora_lookup(draw):
    batch, held = _LoraBatch(draw), draw.size("k", 200)
    vocabulary, clamp = max(0, held + draw.choice((0, 0, -2, 2))), draw.option("clamp_ids")
    weights = batch.pool(batch.rank, held, rank_dim=0)
    extra = batch.pool(3, batch.rank, rank_dim=1) if draw.option("extra") else None
    ids = draw.wild([draw.randrange(vocabulary + 5) for _ in range(batch.tokens)])
    # Each id's column, with one of zeros at either end for the ids that mean nothing.
    table = weights.new_zeros(batch.slots, batch.rank, vocabulary + 5)
    table[..., 1 : 1 + min(held, vocabulary)] = weights[..., :vocabulary]
    if extra is not None:
        table[..., 1 + vocabulary : -1] = extra.mT
    elif clamp:
        table[..., 1 + vocabulary :] = table[..., vocabulary, None]
    columns = ids.long().clamp(-1, vocabulary + 3) + 1
    out = unwritten(batch.dtype, batch.tokens, batch.rank)
    expected = torch.zeros_like(out)
    for rows, slot, rank in batch.runs:
        expected[rows, :rank] = table[slot, :rank, columns[rows]].T
    arguments = {"ids": ids, "weights": weights, "extra": extra, "out": out}
    return batch.call(expected, ("extra",), **arguments, vocabulary=vocabulary, clamp_ids=clamp)


class _Pool:
    """Adapters of one GEMM, of which each of `factors` may be a stack for the experts."""

    def __init__(self, batch, n, k, stacks=((), ())):
        draw, self.ranks, self.dtype = batch.draw, batch.ranks, batch.dtype
        self.slices = draw.choice([count for count in (1, 2, 3) if n % count == 0])
        self.a = batch.pool(
            *stacks[0], self.slices * batch.rank, k, rank_dim=-2, slices=self.slices
        )
        self.b = batch.pool(*stacks[1], n, batch.rank, rank_dim=-1)
        self.scalings = draw.scales(batch.slots, *draw.choice([(), (self.slices,)])) / 64
        self.edges = [i * n // self.slices for i in range(self.slices + 1)]

    def arguments(self, name, **others):
        own = {"a": self.a, "b": self.b, "scalings": self.scalings} | others
        return {f"{name}_{part}": each for part, each in own.items()}

    def update(self, x, slot, expert=None, is_exact=True):
        """Rounded as the kernels do, if its sums are exact. Otherwise with a bound on its error."""
        a, b = (
            (each[slot] if expert is None else each[slot, expert % each.shape[1]]).double()
            for each in (self.a, self.b)
        )
        rank, x = self.ranks[slot], x.double()
        update, bound = x.new_zeros(2, len(x), len(b))
        for i, (begin, end) in enumerate(itertools.pairwise(self.edges)):
            down = a[i * rank : (i + 1) * rank].T
            up = b[begin:end, :rank].T * self.scalings[slot].expand(self.slices)[i]
            shrunk = x @ down
            update[:, begin:end] = (shrunk.to(self.dtype).double() if is_exact else shrunk) @ up
            bound[:, begin:end] = (shrunk.abs() / 2**8 + x.abs() @ down.abs() / 2**17) @ up.abs()
        return update.to(self.dtype) if is_exact else (update, bound + update.abs() / 2**8)


def _layer_batch(draw, dtype):
    draw.size("rank", 40, draw.choice((1, 8)), least=1)
    return _LoraBatch(draw, dtype)


def lora_linear(draw):
    pair = draw.option("pair", list(PAIRS))
    dtype = PAIRS[pair][0] if PAIRS[pair][0] in HALVES else draw.option("dtype", HALVES)
    draw.named |= {"dtype": dtype, "out": dtype}
    call = draw.option("step", (linear, norm_linear, activation_linear))(draw)
    batch, out = _layer_batch(draw, dtype), call.expected["out"].to(dtype)
    pool, offsets = _Pool(batch, out.shape[1], call.seen.shape[1]), None
    if draw.option("offsets"):
        offsets = draw.indices(draw.cuts(pool.slices + 1, -2, out.shape[1] + 2))
        pool.edges = offsets.clamp(0, out.shape[1]).tolist()
    for rows, slot, _ in batch.runs:
        out[rows] += pool.update(call.seen[rows], slot)
    adapters = pool.arguments("lora", offsets=offsets, **batch.arguments)
    call.arguments = NO_STEP | call.arguments | adapters
    call.expected["out"] = out
    call.loose |= {f"lora_{name}" for name in (*BATCH, "scalings")}
    call.unused.add("function")
    return call


class _Block:
    """ReLU squared of an exact product has known bits, which leaves only the last sums open."""

    def __init__(self, draw, kind, hidden, inner, experts=()):
        self.granularity = {"row": "row", "block": "group"}.get(kind)
        first, self.up = draw_operand(draw, "w_gate_up", kind, (*experts, inner, hidden))
        second, self.down = draw_operand(draw, "w_down", kind, (*experts, hidden, inner))
        self.arguments = first | second | RELU2 | {"activations": 0, "pow2_scales": False}
        self.arguments |= dict.fromkeys(("addend", "gate_up_bias", "down_bias"))
        self.arguments |= dict.fromkeys(("gate_up_input_scale", "down_input_scale"))
        self.batch = _layer_batch(draw, BF16)
        adapted = draw.option("adapted", [("gate_up", "down"), ("gate_up",), ("down",)])
        sizes, self.pools = {"gate_up": (inner, hidden), "down": (hidden, inner)}, {}
        for name in adapted:
            stacks = [draw.choice([experts, experts, (1,) * len(experts)]) for _ in "ab"]
            self.pools[name] = _Pool(self.batch, *sizes[name], stacks)

    def result(self, x, slot, expert=None, up_scale=1):
        """With a bound on its error. `slot` may be None."""
        up, down = (each if expert is None else each[expert] for each in (self.up, self.down))
        pools, middle = {} if slot is None else self.pools, (x.double() @ up.T).to(BF16) * up_scale
        if "gate_up" in pools:
            middle += pools["gate_up"].update(x, slot, expert)
        seen = middle = middle.relu().square()
        if self.granularity:
            codes, scale = quantize_reference.quantize(middle, self.granularity)
            spread = quantize_reference.spread(scale, middle.shape, self.granularity, 128)
            seen = codes.double() * spread
        value = seen.double() @ down.T
        bound = FP8_TENSOR_CORES * seen.double().abs() @ down.abs().T + value.abs() / 2**8
        if "down" in pools:
            update, error = pools["down"].update(middle, slot, expert, is_exact=False)
            value += update
            bound += error + value.abs() / 2**8
        return value, bound * (1 + 2**-6)  # Each rounding is of a value that has errors itself.

    def call(self, arguments, value, bound, members):
        """`members` has the arguments of a pool, beside its factors and scalings."""

        def judge(out):
            rounding = value.abs() * torch.finfo(out.dtype).eps
            wrong = (~((out.double() - value).abs() <= bound + rounding)).nonzero()
            return f"{len(wrong)} are wrong, first at {wrong[0].tolist()}" if len(wrong) else None

        call = Call(self.arguments | arguments, {"out": judge})
        for name in ("gate_up", "down"):
            if name in self.pools:
                call.arguments |= self.pools[name].arguments(f"{name}_lora", **members)
            else:
                absent = dict.fromkeys(("a", "b", "scalings", *members)) | {"segments": 0}
                call.arguments |= {
                    f"{name}_lora_{part}": absent[part] for part in (*"ab", "scalings", *members)
                }
                call.unused.add(f"{name}_lora_segments")
            call.loose |= {f"{name}_lora_{part}" for part in (*BATCH, "scalings")}
        return constrain_operands(call, "w_gate_up", "w_down")


def lora_mlp(draw):
    kind = draw.option("format", (BF16, "row", "block", "nvfp4"))
    step = 16 if kind == "nvfp4" else draw.choice((1, 16))
    m, inner, hidden = draw.size("m", 100), draw.size("n", 300, step), draw.size("k", 300, step)
    x = draw.integers(BF16, m, hidden).contiguous()
    x[:, ::16] = 7
    block = _Block(draw, kind, hidden, round_up(inner, step))
    value, bound = block.result(x, None)
    for rows, slot, _ in block.batch.runs:
        value[rows], bound[rows] = block.result(x[rows], slot)
    arguments = NO_STEP | RELU2 | {"x": x, "add_input": False, "out": unwritten(BF16, m, hidden)}
    return block.call(arguments, value, bound, block.batch.arguments | {"offsets": None})


def lora_moe(draw):
    kind = draw.option("format", (BF16, "row", "block", "nvfp4"))
    draw.option("out", (BF16, torch.float32))
    arguments, count, hidden, inner = draw_routing(draw, 16 if kind == "nvfp4" else None)
    block = _Block(draw, kind, hidden, inner, (count,))
    x, weights, batch = arguments["x"], arguments["expert_weights"].double(), block.batch
    adapters = draw.wild([draw.randrange(batch.slots) for _ in range(len(x))])
    arguments |= {"adapters": adapters, "scale": 1.0, "expert_map": None, "up_scale": None}
    arguments["weigh_input"] = weighs_input = draw.rarely("weigh_input")
    first, up_scales = block.pools.get("gate_up"), torch.ones(count)
    if (first is None or (first.slices, first.b.shape[1]) == (1, count)) and draw.option(
        "up_scale"
    ):
        arguments["up_scale"] = up_scales = draw.pick(torch.tensor([0.5, 2, 4]), (count,))

    value, bound = torch.zeros(2, *x.shape, dtype=torch.float64)
    ids = arguments["expert_ids"].long() - arguments["first_expert"]
    slots = adapters.long().where((adapters >= 0) & (adapters < batch.slots), -1)
    for expert, slot in itertools.product(range(count), range(-1, batch.slots)):
        tokens, choices = ((ids == expert) & (slots == slot)[:, None]).nonzero(as_tuple=True)
        shares, rows = weights[tokens, choices, None], x[tokens].double()
        if weighs_input:
            shares, rows = torch.ones_like(shares), rows * shares
        result = block.result(rows, None if slot < 0 else slot, expert, float(up_scales[expert]))
        value.index_add_(0, tokens, result[0] * shares)
        bound.index_add_(0, tokens, result[1] * shares)
    call = block.call(arguments, value, bound, {"ranks": batch.arguments["ranks"]})
    call.contiguous |= {f"{name}_lora_{factor}" for name in block.pools for factor in "ab"}
    return call
