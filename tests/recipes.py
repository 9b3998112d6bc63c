"""For each operator, a function that draws a call and works out its right answer.

Products take small integers and scales of two bits, so that every order of summation is exact and
one wrong term shows.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import nvfp4_reference
import quantize_reference
from grouped_cases import UNTOUCHED, Groups
from narrowgemm._checker import (
    FP8_TENSOR_CORES,
    Reference,
    decode_blocks,
    decode_int4,
    decode_mxfp4,
    decode_nvfp4,
)
from narrowgemm._expert_checker import LayerReference
from narrowgemm._route import SCORINGS
from narrowgemm._route_checker import RouteReference
from narrowgemm._step_checker import StepReference, exact_step
from narrowgemm._steps import FUNCTIONS, Activation, RMSNorm, activation_members
from operands import FP8, OUT_DTYPES, bits, ceil_div, pack_ue8m0, round_up

HALVES = (torch.bfloat16, torch.float16)
GRANULARITIES = ("block", "group", "row", "tensor")
INDEX_KINDS = ("offsets", "counts", "indices")
SCALINGS = ("none", "group", "group32", "row", "given")
UNWRITTEN = -77


@dataclass
class Call:
    """Its tensors are on the CPU. `expected` has a tensor or a judge for each output."""

    arguments: dict
    expected: dict
    contiguous: set = field(default_factory=set)
    dense_rows: set = field(default_factory=set)
    loose: set = field(default_factory=set)  # May be larger than they are.
    unused: set = field(default_factory=set)  # Numbers of which any that has 32 bits passes.
    seen: torch.Tensor = None  # What a linear layer's step gives.
    operator: str = ""
    draw: "Draw" = None

    @property
    def tensors(self):
        return {name: each for name, each in self.arguments.items() if torch.is_tensor(each)}

    def fault(self, outputs):
        """What is wrong with these outputs on the CPU, if anything."""
        for name, expected in self.expected.items():
            judge = expected if isinstance(expected, Callable) else _equal_to(expected)
            if fault := judge(outputs[name]):
                return f"{name}: {fault}"
        return None

    def constrain_scales(self, **layouts):
        for name, layout in layouts.items():
            (self.dense_rows if layout == "linear" else self.contiguous).add(name)
        return self


def _equal_to(expected):
    def judge(out):
        wanted = expected.to(out.dtype)
        if out.itemsize == 1:
            out, wanted = out.view(torch.uint8), wanted.view(torch.uint8)
        if torch.equal(out, wanted):
            return None
        wrong = ((out != wanted) & ~(out.isnan() & wanted.isnan())).nonzero()
        if not len(wrong):
            return None
        at = tuple(wrong[0].tolist())
        return f"{len(wrong)} of {out.numel()} are wrong; at {at}, {out[at]} for {wanted[at]}"

    return judge


class Draw(random.Random):
    """A call's choices. Those with a name are recorded in `named`, and may be fixed."""

    def __init__(self, seed, **fixed):
        super().__init__(seed)
        self.named = fixed
        self.generator = torch.Generator().manual_seed(seed)

    def option(self, name, options=(False, True)):
        return self.named.setdefault(name, self.choice(options))

    def rarely(self, name):
        return self.named.setdefault(name, self.random() < 0.2)

    def size(self, name, most, step=1, least=0):
        """Often tiny or beside the edge of a tile."""
        edge = self.choice((8, 16, 32, 64, 128, 192, 256, 512)) + self.randint(-1, 1)
        sizes = (least, 1, self.randint(1, 20), min(edge, most), self.randint(1, most))
        size = self.choices(sizes, (1, 2, 10, 10, 12))[0]
        return self.named.setdefault(name, round_up(size, step))

    def sizes(self, k_step=None):
        return self.size("m", 300), self.size("n", 400), self.depth(k_step)

    def depth(self, step=None):
        return self.size("k", self.choice((400, 1400)), step or self.choice((1, 16, 16)))

    def pick(self, table, shape):
        """Entries of a small table, now and then broadcast along one dimension."""
        stored = list(shape)
        if len(shape) > 1 and 0 not in shape and self.option("broadcast", [False] * 9 + [True]):
            stored[self.randrange(len(shape))] = self.choice((1, None))
            stored = [extent or whole for extent, whole in zip(stored, shape, strict=True)]
        places = torch.randint(len(table), (math.prod(stored),), generator=self.generator)
        return bits(table).index_select(0, places).view(table.dtype).view(stored).expand(shape)

    def integers(self, dtype, *shape):
        return self.pick(torch.tensor([-4.0, -3, -2, -1, 1, 2, 3, 4]).to(dtype), shape)

    def scales(self, *shape):
        return self.pick(torch.tensor([0.5, 0.75, 1, 1.5, 2]), shape)

    def bytes(self, *shape):
        return self.pick(torch.arange(256, dtype=torch.uint8), shape)

    def values(self, dtype, *shape):
        return quantize_reference.random_values(shape, dtype, self.getrandbits(31))

    def output(self, *shape):
        return unwritten(self.option("out", OUT_DTYPES), *shape)

    def term(self, name, *shape):
        dtype = self.option(name, (None, None, *OUT_DTYPES))
        return dtype and self.integers(dtype, *shape)

    @property
    def index_dtype(self):
        return self.option("index", (torch.int32, torch.int64))

    def wild(self, values):
        """Indices, of which some may be replaced by values that mean nothing."""
        if self.option("wild"):
            info = torch.iinfo(self.index_dtype)
            far = [-1, -1, -9, info.min, info.max, *([2**32, 2**32 + 1] if info.bits > 32 else [])]
            values = [self.choice(far) if self.random() < 0.15 else each for each in values]
        return self.indices(values)

    def indices(self, values):
        return torch.tensor(values, dtype=self.index_dtype)

    def cuts(self, count, low, high):
        return sorted(self.randint(low, high) for _ in range(count))


def unwritten(dtype, *shape):
    return torch.full(shape, UNWRITTEN).to(dtype)


def _block_operand(draw, name, shape, offset=(0, 0), times=1):
    """Codes, scales, and the values that they stand for."""
    *groups, rows, k = shape
    height = 1 if name == "x" or draw.rarely("per_row") else 128
    offset = (offset[0] if height > 1 else 0, offset[1])
    down = ceil_div(rows + offset[0], height) if rows else 0
    across = ceil_div(k + offset[1], 128) if k else 0
    if down == rows:  # Then the library reads them as one for each row.
        height, offset = 1, (0, offset[1])
    if draw.rarely(f"{name}_ue8m0") and across:
        exponents = torch.tensor([126, 127, 128], dtype=torch.uint8) + round(math.log2(times))
        scale = pack_ue8m0(draw.pick(exponents, (math.prod(groups) * down, across)))
        scale = scale.view(*groups, down, ceil_div(across, 4))
    else:
        scale = draw.scales(*groups, down, across) * times
    codes = draw.integers(FP8, *shape)
    return codes, scale, decode_blocks(codes, scale, (height, 128), offset)


def _plus(value, *terms):
    return sum((term for term in terms if term is not None), value)


def fp8_block_gemm(draw):
    m, n, k = draw.sizes()
    offset = draw.option("n_offset", (0, 0, 64)), draw.option("k_offset", (0, 0, 0, 64))
    x, x_scale, tokens = _block_operand(draw, "x", (m, k))
    w, w_scale, weights = _block_operand(draw, "w", (n, k), offset)
    bias, addend, out = draw.term("bias", n), draw.term("addend", m, n), draw.output(m, n)
    if draw.rarely("in_place"):
        addend = out = draw.integers(out.dtype, m, n).contiguous()
    alpha = draw.option("alpha", (1.0, 1.0, -0.5, 2.0))
    arguments = {"x": x, "x_scale": x_scale, "w": w, "w_scale": w_scale, "bias": bias}
    arguments |= {"addend": addend, "out": out, "alpha": alpha}
    arguments |= {"n_offset": offset[0], "k_offset": offset[1]}
    return Call(arguments, {"out": _plus(alpha * tokens @ weights.T, bias, addend)})


def fp8_scaled_gemm(draw):
    m, n, k = draw.sizes()
    if draw.option("fast"):  # Equal terms would add up to more than its 14 bits hold.
        draw.named["broadcast"] = False
    x, w, bias = draw.integers(FP8, m, k), draw.integers(FP8, n, k), draw.term("bias", n)
    x_scale, w_scale = (
        draw.scales(*(draw.choice([(), (1,)]) if draw.rarely(name) else draw.choice(shapes)))
        for name, shapes in (("one_x_scale", [(m,), (m, 1)]), ("one_w_scale", [(n,), (n, 1)]))
    )
    product = x.float() @ w.float().T * x_scale.reshape(-1, 1) * w_scale.reshape(1, -1)
    arguments = {"x": x, "x_scale": x_scale, "w": w, "w_scale": w_scale, "bias": bias}
    arguments |= {"out": draw.output(m, n), "fast_accumulation": draw.option("fast")}
    return Call(arguments, {"out": _plus(product, bias)})


def gemm(draw):
    (m, n, k), dtype = draw.sizes(), draw.option("dtype", HALVES)
    x, w, bias = draw.integers(dtype, m, k), draw.integers(dtype, n, k), draw.term("bias", n)
    arguments = {"x": x, "w": w, "bias": bias, "out": draw.output(m, n)}
    return Call(arguments, {"out": _plus(x.float() @ w.float().T, bias)})


def _index(draw, kind, count, m):
    """The values that give the groups, and the shape of the rows that they are for."""
    if kind == "offsets":
        return draw.wild(draw.cuts(count, 0, m + 2)), (m,)
    if kind == "counts":
        room = ceil_div(m, 2)
        return draw.wild([draw.randint(0, room + 1) for _ in range(count)]), (count, room)
    values = draw.cuts(m, 0, count - 1)
    return draw.wild(draw.sample(values, m) if draw.rarely("shuffled") else values), (m,)


def fp8_grouped_gemm(draw):
    m, n, k = draw.size("m", 300), draw.size("n", 200), draw.size("k", 700, draw.choice((1, 16)))
    count = draw.option("groups", (1, 2, 3, 5))
    kind = draw.option("grouping", INDEX_KINDS)
    (index, rows), alignment, zero_gaps = _index(draw, kind, count, m), 1, False
    if kind == "offsets":
        alignment, zero_gaps = draw.option("alignment", (1, 1, 24, 64)), draw.option("zero_gaps")
    groups = Groups(kind, index.tolist(), count, math.prod(rows), alignment, zero_gaps)
    group_of = torch.tensor(groups.of_rows(), dtype=torch.int64).view(rows)

    x, x_scale, tokens = _block_operand(draw, "x", (*rows, k))
    w, w_scale, weights = _block_operand(draw, "w", (count, n, k))
    x = bits(x).masked_fill(group_of[..., None] < 0, -1).view(FP8)
    expected = tokens.new_zeros(*rows, n)
    expected[group_of == UNTOUCHED] = UNWRITTEN
    for group in range(count):
        expected[group_of == group] = tokens[group_of == group] @ weights[group].T
    arguments = {"x": x, "x_scale": x_scale, "w": w, "w_scale": w_scale}
    arguments |= {"offsets": None, "counts": None, "indices": None, kind: index}
    arguments |= {"out": draw.output(*rows, n), "alignment": alignment, "zero_gaps": zero_gaps}
    arguments["expected_rows"] = draw.choice((0, 0, 1, 70, 2**31 - 1))
    return Call(arguments, {"out": expected})


def draw_routing(draw, step=None):
    """The arguments of an expert layer but for its weights, and their three sizes."""
    draw.named["broadcast"] = False  # The checker's bound is for independent errors.
    m, inner = draw.size("m", 80), draw.size("n", 150, step or draw.choice((1, 16)), least=1)
    hidden = draw.size("k", 300, step or draw.choice((1, 16, 16)))
    inner = round_up(inner, step or 1)  # It is a K too, even where it was fixed as an N.
    count, top_k = draw.option("groups", (1, 2, 3, 6)), draw.option("top_k", (1, 2, 3, 9))
    first = draw.option("first_expert", (0, 0, 2, 2**31 - 8))
    # A 7 in each group makes its scale a power of two, so quantising changes nothing.
    x = draw.integers(draw.option("dtype", OUT_DTYPES), m, hidden).contiguous()
    x[:, ::128] = 7
    ids = draw.wild([first + draw.randrange(count) for _ in range(m * top_k)]).view(m, top_k)
    weights = draw.scales(m, top_k).to(draw.choice(OUT_DTYPES))
    arguments = {"x": x, "expert_ids": ids, "expert_weights": weights}
    arguments |= {"out": draw.output(m, hidden), "first_expert": first}
    arguments["expected_rows"] = draw.choice((0, 0, 1, 70, 2**31 - 1))
    return arguments, count, hidden, inner


def _gate_gain(hidden):
    """The checker's bound is for gates of about 1, whose rounding SiLU does not magnify."""
    return 2.0 ** -(4 + hidden.bit_length() // 2)


def _layer_call(arguments, gate_up, down, inner=FP8, **terms):
    ids = arguments["expert_ids"].long() - arguments["first_expert"]
    if (places := arguments.get("expert_map")) is not None:
        known = (ids >= 0) & (ids < len(places))
        ids = places.long()[ids.where(known, 0)].where(known, -1)
    x, weights = arguments["x"], arguments["expert_weights"].double()
    if arguments.get("weigh_input"):
        x, weights = x.unsqueeze(1) * weights.unsqueeze(2), torch.ones_like(weights)
    routing = x, ids, weights * arguments.get("scale", 1), len(down)
    reference = LayerReference(*routing, lambda e: (gate_up[e], down[e]), inner, **terms)
    if arguments.get("addend") is not None:
        reference.value += arguments["addend"]
    return Call(arguments, {"out": reference.fault})


def fp8_experts(draw):
    arguments, count, hidden, inner = draw_routing(draw)
    times = _gate_gain(hidden)
    *gate_up, gate_up_values = _block_operand(draw, "w", (count, 2 * inner, hidden), times=times)
    *down, down_values = _block_operand(draw, "w", (count, hidden, inner), times=16)
    arguments |= {"w_gate_up": gate_up[0], "w_gate_up_scale": gate_up[1]}
    arguments |= {"w_down": down[0], "w_down_scale": down[1]}
    return _layer_call(arguments, gate_up_values, down_values)


def _nvfp4_layout(draw, name):
    """Its name, and its number in the C API."""
    layout = draw.option(name, nvfp4_reference.LAYOUTS)
    return layout, nvfp4_reference.LAYOUTS.index(layout)


def _nvfp4_operand(draw, layout, *shape):
    *rows, k = shape
    codes = draw.bytes(*rows, k // 2)
    # From 0.5 to 2, and one with the top bit, which is ignored.
    table = torch.tensor([0x30, 0x38, 0x3C, 0x40, 0xB8], dtype=torch.uint8)
    linear = draw.pick(table, (*rows, k // 16)).contiguous()
    return codes, nvfp4_reference.tile(linear, layout, 0x7F), decode_nvfp4(codes, linear)


def nvfp4_gemm(draw):
    m, n, k = draw.sizes(k_step=16)
    batch = draw.option("batch", [(), (), (), (), (1,), (2,), (3,)])
    x_layout, x_code = _nvfp4_layout(draw, "x_layout")
    w_layout, w_code = _nvfp4_layout(draw, "w_layout")
    dtype = draw.option("dtype", (torch.uint8, *HALVES))
    if dtype == torch.uint8:
        x, x_scale, tokens = _nvfp4_operand(draw, x_layout, *batch, m, k)
    else:
        x, x_scale = draw.integers(dtype, *batch, m, k), None
        tokens = x.double()
    w, w_scale, weights = _nvfp4_operand(draw, w_layout, *draw.choice((batch, ())), n, k)
    on_device = draw.choice((None, draw.scales(), draw.scales(*batch)))
    bias, alpha = draw.term("bias", n), draw.option("alpha", (1.0, -0.5))
    product = alpha * tokens @ weights.mT * (1 if on_device is None else on_device[..., None, None])
    arguments = {"x": x, "x_scale": x_scale, "w": w, "w_scale": w_scale, "device_alpha": on_device}
    arguments |= {"bias": bias, "out": draw.output(*batch, m, n), "alpha": alpha}
    arguments |= {"x_scale_layout": x_code, "w_scale_layout": w_code}
    call = Call(arguments, {"out": _plus(product, bias)})
    return call.constrain_scales(x_scale=x_layout, w_scale=w_layout)


# The 4-bit formats, and what K is a multiple of in each.
K_STEPS = {"nvfp4": 16, "mxfp4": 32, "int4": 32}


def _scaled_nibbles(draw, kind, shape):
    """The codes of MXFP4 or INT4 weights, their other members, and their values."""
    *leading, k = shape
    (layout, code), codes = _nvfp4_layout(draw, "w_layout"), draw.bytes(*leading, k // 2)

    def laid_out(grid):
        stored = grid.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)
        stored = nvfp4_reference.tile(stored, layout, 0xFF)
        return stored.view(grid.dtype) if k else stored.to(grid.dtype)

    if kind == "mxfp4":
        scale = draw.pick(torch.tensor([126, 127, 128], dtype=torch.uint8), (*leading, k // 32))
        parts = {"scale": laid_out(scale), "format": 7, "scale_layout": code}
        return codes, parts, decode_mxfp4(codes, scale)
    size = math.gcd(k, draw.option("group_size", (32, 64, 128, 0))) or 32
    scale = draw.scales(*leading, k // size).to(draw.option("scale_dtype", OUT_DTYPES))
    zeros = draw.bytes(*scale.shape) % 16 if draw.option("zero_points") else None
    parts = {"scale": laid_out(scale), "format": 8, "scale_layout": code, "group_size": size}
    parts["zero_point"] = None if zeros is None else laid_out(zeros)
    return codes, parts, decode_int4(codes, scale, zeros) if k else codes.double()


def draw_operand(draw, name, kind, shape, times=1):
    """The members of an operand under the operator's names, and the values that it stands for.

    `kind` is a 16-bit dtype, "row", "block", "block32" or one of `K_STEPS`.
    """
    *stack, rows, k = shape
    parts = {"scale": None, "global_scale": None, "format": 0, "scale_layout": 0}
    parts |= {} if name == "x" else {"row_offset": 0, "k_offset": 0}
    parts |= {} if name == "x" else {"zero_point": None, "group_size": 0}
    if kind == "block":
        codes, scale, values = _block_operand(draw, name[0], shape, times=times)
        parts |= {"scale": scale, "format": 2 if scale.shape[-2] == rows else 3}
    elif kind == "block32":
        height = 1 if name == "x" else draw.option("height", (1, 32))
        codes = draw.integers(FP8, *shape)
        scale = draw.scales(*stack, ceil_div(rows, height), ceil_div(k, 32))
        if draw.rarely(f"{name[0]}_ue8m0"):
            scale = draw.pick(torch.tensor([126, 127, 128], dtype=torch.uint8), scale.shape)
        parts |= {"scale": scale, "format": 5 if height == 1 else 6}
        values = decode_blocks(codes, scale, (height, 32))
    elif kind == "row":
        codes = draw.integers(FP8, *shape)
        scale = draw.scales(*stack, 1 if draw.rarely(f"one_{name}_scale") else rows, 1) * times
        parts, values = parts | {"scale": scale, "format": 1}, codes.double() * scale
    elif kind == "nvfp4":
        layout, code = _nvfp4_layout(draw, f"{name[0]}_layout")
        codes, scale, values = _nvfp4_operand(draw, layout, *shape)
        divisor = draw.pick(torch.tensor([0.5, 1, 2, 4]), draw.choice((stack, stack, ()))) / times
        parts |= {"scale": scale, "global_scale": divisor, "format": 4, "scale_layout": code}
        values = values / divisor[..., None, None]
    elif kind in K_STEPS:
        codes, others, values = _scaled_nibbles(draw, kind, shape)
        parts |= others
    else:
        codes = draw.integers(kind, *shape)
        codes = codes if times == 1 else codes * times
        values = codes.double()
    return {name: codes} | {f"{name}_{part}": each for part, each in parts.items()}, values


def constrain_operands(call, *names):
    """Notes what 4-bit scales need of their strides, and which numbers other formats ignore."""
    for name in names:
        if call.arguments[f"{name}_format"] in (4, 7, 8):
            layout = nvfp4_reference.LAYOUTS[call.arguments[f"{name}_scale_layout"]]
            call.constrain_scales(**{f"{name}_scale": layout, f"{name}_zero_point": layout})
        else:
            call.unused.add(f"{name}_scale_layout")
    return call


# The kinds of x and of w.
PAIRS = {
    **{name: (dtype, dtype) for name, dtype in zip(("bf16", "fp16"), HALVES, strict=True)},
    **{kind: (kind, kind) for kind in ("row", "block", "block32", "nvfp4")},
    "w4_bf16": (torch.bfloat16, "nvfp4"),
    "w4_fp16": (torch.float16, "nvfp4"),
    "mxfp4_fp8": ("block", "mxfp4"),
    **{
        f"{w}_{x}": (dtype, w)
        for w in ("mxfp4", "int4")
        for x, dtype in zip(("bf16", "fp16"), HALVES, strict=True)
    },
}


def matmul(draw):
    x_kind, w_kind = PAIRS[draw.option("pair", list(PAIRS))]
    step = K_STEPS.get(w_kind) or draw.choice((1, 16))
    m, n, k = draw.size("m", 300), draw.size("n", 200), draw.size("k", 700, step)
    kind = draw.option("grouping", ("dense", "batched", "shared", "offsets", *INDEX_KINDS))
    count = 1 if kind == "dense" else draw.option("groups", (1, 2, 3, 5))
    arguments = dict.fromkeys(INDEX_KINDS)
    if kind in INDEX_KINDS:
        arguments[kind], rows = _index(draw, kind, count, m)
        groups = Groups(kind, arguments[kind].tolist(), count, math.prod(rows))
    else:
        rows = (m,) if kind == "dense" else (count, ceil_div(m, 2))
        groups = Groups("counts", [rows[-1]] * count, count, math.prod(rows))
    group_of = torch.tensor(groups.of_rows(), dtype=torch.int64).view(rows)

    stack = () if kind in ("dense", "shared") else (count,)
    x, tokens = draw_operand(draw, "x", x_kind, (*rows, k))
    w, weights = draw_operand(draw, "w", w_kind, (*stack, n, k))
    x["x"] = bits(x["x"]).masked_fill(group_of[..., None] < 0, -1).view(x["x"].dtype)
    bias, addend = draw.term("bias", *draw.choice((stack, ())), n), draw.term("addend", *rows, n)
    alpha = draw.option("alpha", (1.0, 1.0, -0.5, 2.0))
    expected = tokens.new_zeros(*rows, n)
    expected[group_of == UNTOUCHED] = UNWRITTEN
    for group in range(count):
        own = group_of == group
        product = alpha * tokens[own] @ weights.expand(count, n, k)[group].T
        product += 0 if bias is None else bias.expand(count, n)[group]
        expected[own] = product + (0 if addend is None else addend[own])
    arguments |= x | w | {"bias": bias, "addend": addend, "out": draw.output(*rows, n)}
    hints = (0, 0, 1, 70, 2**31 - 1) if kind in INDEX_KINDS else (0,)
    arguments |= {"alpha": alpha, "expected_rows": draw.option("expected_rows", hints)}
    call = Call(arguments | {"fast_accumulation": False}, {"out": expected})
    return constrain_operands(call, "x", "w")


def linear(draw, alike=False):
    """With `alike`, the rows of x differ only in their signs."""
    x_kind, w_kind = PAIRS[draw.option("pair", list(PAIRS))]
    m, n, k = draw.sizes(K_STEPS.get(w_kind))
    is_wide = x_kind in HALVES
    x = draw.integers(x_kind if is_wide else draw.option("dtype", OUT_DTYPES), m, k).contiguous()
    x = x.sign() * x[:1].abs() if alike else x
    # This makes each scale a power of two, so quantising changes nothing.
    x[:, ::16] = 6 if x_kind == "nvfp4" else 7
    activations, scale, pow2 = 0, torch.tensor(2.0) if x_kind == "nvfp4" else None, False
    if not is_wide and x_kind != "nvfp4":
        activations = draw.option("activations", (2, 3, 4) if w_kind == "mxfp4" else (0, 0, 3, 4))
        if activations not in (2, 3) and draw.rarely("static"):
            scale = torch.tensor(0.25)
        pow2 = scale is None and draw.rarely("pow2")
    w, weights = draw_operand(draw, "w", w_kind, (n, k))
    bias, addend, out = draw.term("bias", n), draw.term("addend", m, n), draw.output(m, n)
    if draw.rarely("in_place"):
        addend = out = draw.integers(out.dtype, m, n).contiguous()
    arguments = {"x": x, **w, "input_scale": scale, "bias": bias, "addend": addend, "out": out}
    arguments |= {"activations": activations, "pow2_scales": pow2}
    call = Call(arguments, {"out": _plus(x.double() @ weights.T, bias, addend)}, seen=x)
    return constrain_operands(call, "w")


def _norm_arguments(draw, total, weight, eps):
    """Arguments under which the norm reads `total`, and the outputs that come with them."""
    arguments = {"x": total, "norm_weight": weight, "residual": None, "residual_out": None}
    arguments |= {"eps": eps, "gemma": draw.option("gemma")}
    if arguments["gemma"]:
        arguments["norm_weight"] = weight - 1
    if not draw.option("add"):
        return arguments, {}
    residual = draw.integers(total.dtype, *total.shape)
    arguments |= {"x": total - residual, "residual": residual}
    arguments["residual_out"] = unwritten(total.dtype, *total.shape)
    return arguments, {"residual_out": total}


def activation_arguments(step):
    names = ("function", "interleaved", "limit", "alpha", "beta", "linear_beta")
    return dict(zip(names, activation_members(step), strict=True))


def _step_call(draw, arguments, expected, x, step):
    """Adds the outputs of a step that reads `x`."""
    reference = StepReference(exact_step(x, step), x.dtype)
    (m, k), scaling = reference.exact.shape, draw.option("scaling", SCALINGS)
    format, width = {"none": (0, 0), "group": (2, 128), "group32": (5, 32)}.get(
        scaling, (1, k or 1)
    )
    arguments |= {"codes": unwritten(FP8 if format else x.dtype, m, k), "format": format}
    arguments |= {"scale": None, "given_scale": None, "pow2_scales": False}
    if scaling == "none":
        return Call(arguments, expected | {"codes": reference.check_values})
    if scaling == "given":
        arguments["given_scale"] = draw.scales() / 32
        scales = [arguments["given_scale"].expand(m, 1)] * 2
    else:
        pow2 = arguments["pow2_scales"] = draw.rarely("pow2")
        arguments["scale"] = unwritten(torch.float32, m, 1 if format == 1 else ceil_div(k, width))
        scales = reference.scale_range(width, pow2)
        if k or format == 1:
            expected["scale"] = lambda scale: reference.check_scales(scale, width, pow2)
    expected["codes"] = lambda codes: reference.check_codes(codes, *scales, width)
    return Call(arguments, expected)


def rms_norm(draw):
    dtype, m, k = draw.option("dtype", OUT_DTYPES), draw.size("m", 100), draw.depth()
    total = draw.integers(dtype, m, k)
    weight = draw.integers(draw.option("weight", (dtype, dtype, *OUT_DTYPES)), k)
    arguments, expected = _norm_arguments(draw, total, weight, 0.25)
    return _step_call(draw, arguments, expected, total, RMSNorm(weight, 0.25))


def activate(draw):
    name, m, k = draw.option("function", list(FUNCTIONS)), draw.size("m", 100), draw.depth()
    has_gate = name != "relu2"
    limit = 2.5 if has_gate and draw.rarely("limit") else None
    step = Activation(name, limit, has_gate and draw.rarely("interleaved"))
    x = draw.values(torch.float32, m, k * (1 + has_gate)).clamp(-6, 6)
    x = x.to(draw.option("dtype", OUT_DTYPES))
    return _step_call(draw, {"x": x, **activation_arguments(step)}, {}, x, step)


def norm_linear(draw):
    """Each row has one magnitude, so its norm is the weight with signs."""
    draw.option("dtype", HALVES)
    call = linear(draw, alike=True)
    x = call.arguments["x"]
    weight = x[0].abs() if len(x) else x.new_ones(x.shape[1])
    arguments, expected = _norm_arguments(draw, x.sign() * 8, weight, 0.0)
    call.arguments |= arguments
    call.expected |= expected
    return call


def activation_linear(draw):
    """SwiGLU of a gate of 32 is 32 times up."""
    call = linear(draw)
    x, step = call.arguments["x"], Activation("swiglu", interleaved=draw.rarely("interleaved"))
    pair = torch.stack([torch.full_like(x, 32), x / 32], 2 if step.interleaved else 1)
    call.arguments |= {"x": pair.flatten(1), **activation_arguments(step)}
    return call


def mlp(draw):
    """ReLU squared of an exact product has known bits, which leaves only the last sums open."""
    kind = draw.option("format", (torch.bfloat16, "row", "block", "nvfp4"))
    step = 16 if kind == "nvfp4" else draw.choice((1, 16))
    m, inner, hidden = draw.size("m", 100), draw.size("n", 300, step), draw.size("k", 300, step)
    inner = round_up(inner, step)  # It is a K too, even where it was fixed as an N.
    x = draw.integers(torch.bfloat16, m, hidden).contiguous()
    x[:, ::16] = 7
    first, up = draw_operand(draw, "w_gate_up", kind, (inner, hidden))
    second, down = draw_operand(draw, "w_down", kind, (hidden, inner))
    seen = (x.double() @ up.T).bfloat16().relu().square()
    if granularity := {"row": "row", "block": "group"}.get(kind):
        codes, scale = quantize_reference.quantize(seen, granularity)
        seen = codes.double() * quantize_reference.spread(scale, seen.shape, granularity, 128)
    bias, add_input = draw.term("down_bias", hidden), draw.option("add_input")
    reference = Reference(seen, down, bias=bias, addend=x if add_input else None)

    def judge(out):
        verdict = reference.check(out, FP8_TENSOR_CORES)
        return None if verdict.passed else str(verdict)

    arguments = {"x": x, **first, **second, **activation_arguments(Activation("relu2"))}
    arguments |= dict.fromkeys(
        ("norm_weight", "residual", "residual_out", "addend", "gate_up_bias")
    )
    arguments |= {"gate_up_input_scale": None, "down_input_scale": None, "down_bias": bias}
    arguments |= {"eps": 0.0, "gemma": False, "activations": 0, "pow2_scales": False}
    arguments |= {"add_input": add_input, "out": unwritten(torch.bfloat16, m, hidden)}
    return constrain_operands(Call(arguments, {"out": judge}), "w_gate_up", "w_down")


def moe(draw):
    kind = draw.option("format", (*HALVES, "row", "block", "nvfp4", "nvfp4"))
    arguments, count, hidden, inner = draw_routing(draw, 16 if kind == "nvfp4" else None)
    name = draw.option("function", ["swiglu"] * 3 + list(FUNCTIONS))
    step = Activation(name, interleaved=name != "relu2" and draw.rarely("interleaved"))
    rows = inner if name == "relu2" else 2 * inner
    first, gate_up = draw_operand(
        draw, "w_gate_up", kind, (count, rows, hidden), _gate_gain(hidden)
    )
    second, down = draw_operand(draw, "w_down", kind, (count, hidden, inner))
    own = torch.float16 if arguments["x"].dtype == torch.float16 else torch.bfloat16
    between = {"row": FP8, "block": FP8, "nvfp4": own}.get(kind, kind)
    terms = {"gate_up_bias": None, "down_bias": draw.term("down_bias", count, hidden)}
    if draw.rarely("gate_up_bias"):
        terms["gate_up_bias"] = draw.scales(count, rows) / 4
    arguments |= {"expert_map": None, "scale": draw.option("scale", (1.0, 1.0, -2.0))}
    if arguments["first_expert"] == 0 and draw.option("mapped"):
        arguments["expert_map"] = draw.wild(draw.sample(range(count), count))
    # Whole numbers up to 7 are exact under each of these scales.
    static = kind == "row" and draw.option("static")
    sizes = torch.tensor([1 / 64, 1 / 8, 1.0])
    arguments["gate_up_input_scale"] = draw.pick(sizes, (count,)) if static else None
    arguments |= {"weigh_input": not static and draw.rarely("weigh_input"), "up_scale": None}
    arguments |= {"down_input_scale": None, "activations": 0, "pow2_scales": False}
    arguments |= {"addend": draw.term("addend", *arguments["x"].shape), **terms}
    arguments |= first | second | activation_arguments(step)
    call = _layer_call(arguments, gate_up, down, between, activation=step, **terms)
    call.loose.add("expert_map")
    return constrain_operands(call, "w_gate_up", "w_down")


def route(draw):
    """Logits are sixteenths, so the router's product is exact and ties are common."""
    groups, shared = draw.option("groups", (1, 1, 2, 3, 8)), draw.option("shared", (0, 0, 1, 3))
    m, experts = draw.size("m", 100), round_up(draw.size("n", 1100, least=1), groups)
    rule = {"groups": groups, "top_groups": draw.randint(1, groups), "shared_experts": shared}
    top_k = min(draw.option("top_k", (1, 2, 8, 22, 40)), experts // groups * rule["top_groups"])
    rule |= {"shared_gates": draw.rarely("shared_gates"), "renormalize": draw.option("renormalize")}
    rule |= {"scoring": draw.option("scoring", list(SCORINGS)), "scale": draw.choice((1.0, 2.5))}
    cols = experts + shared * rule["shared_gates"]
    rule |= {"bias": draw.term("bias", cols), "expert_scale": draw.term("expert_scale", experts)}
    rule |= {"selection_bias": None, "table": None, "token_ids": None}
    if groups == 1 and draw.option("table"):
        ids = [draw.randrange(experts) for _ in range(5 * top_k)]
        rule["table"] = draw.wild(ids).view(5, top_k)
        rule["token_ids"] = draw.wild([draw.randrange(5) for _ in range(m)])
    elif draw.option("selection_bias"):
        rule["selection_bias"] = torch.rand(experts, generator=draw.generator) / 4
    if draw.option("router"):
        dtype, k = draw.choice(HALVES), draw.size("k", 40, draw.choice((1, 8)))
        x, weight = draw.integers(dtype, m, k), draw.integers(dtype, cols, k) / 32
        logits = x.double() @ weight.double().T
    else:
        logits = torch.randint(-60, 60, (m, cols), generator=draw.generator) / 16
        x, weight = logits.to(draw.option("dtype", OUT_DTYPES)), None
    reference = RouteReference(logits, top_k, **rule)
    arguments = rule | {
        "x": x,
        "weight": weight,
        "padding": None,
        "scoring": SCORINGS[rule["scoring"]],
    }
    arguments["expert_ids"] = unwritten(torch.int32, m, top_k + shared)
    arguments["expert_weights"] = unwritten(torch.float32, m, top_k + shared)
    expected = {"expert_ids": reference.check_ids, "expert_weights": reference.check_weights}
    return Call(arguments, expected, loose={"table", "x", "weight"})


def _conversion_shape(draw, k_step=None):
    batch = draw.option("batch", [(), (), (), (1,), (3,)])
    return (*batch, draw.size("m", 200), draw.size("k", 600, k_step or draw.choice((1, 8, 8))))


def _global_scale(draw, shape):
    return draw.scales(*(shape[:-1] if draw.rarely("scale_per_row") else ())) * 21


def quantize_nvfp4(draw):
    shape, (layout, code) = _conversion_shape(draw, 16), _nvfp4_layout(draw, "layout")
    x = draw.values(torch.float32, *shape).clamp(-448, 448)
    x = x.to(draw.option("dtype", (*OUT_DTYPES, FP8)))
    global_scale = _global_scale(draw, shape)
    codes, linear = nvfp4_reference.quantize(x, global_scale)
    expected = {"codes": codes, "scale": nvfp4_reference.tile(linear, layout)}
    arguments = {"x": x, "global_scale": global_scale, "layout": code}
    arguments |= {name: unwritten(torch.uint8, *each.shape) for name, each in expected.items()}
    return Call(arguments, expected).constrain_scales(scale=layout)


def dequantize_nvfp4(draw):
    shape, (layout, code) = _conversion_shape(draw, 16), _nvfp4_layout(draw, "layout")
    codes, scale, values = _nvfp4_operand(draw, layout, *shape)
    divisor = draw.choice((None, _global_scale(draw, shape)))
    values = values.float() if divisor is None else values.float() / divisor[..., None]
    arguments = {"codes": codes, "scale": scale, "global_scale": divisor}
    arguments |= {"out": draw.output(*shape), "layout": code}
    return Call(arguments, {"out": values}).constrain_scales(scale=layout)


def convert_nvfp4_scales(draw):
    *batch, rows, k = _conversion_shape(draw, 16)
    source, source_code = _nvfp4_layout(draw, "layout")
    target, target_code = _nvfp4_layout(draw, "out_layout")
    linear = draw.bytes(*batch, rows, k // 16).contiguous()
    expected = nvfp4_reference.tile(linear, target)
    arguments = {"scale": nvfp4_reference.tile(linear, source, 0x7F)}
    arguments |= {"out": unwritten(torch.uint8, *expected.shape), "batch": math.prod(batch)}
    arguments |= {"rows": rows, "columns": k // 16}
    arguments |= {"layout": source_code, "out_layout": target_code}
    return Call(arguments, {"out": expected}).constrain_scales(scale=source, out=target)


def _wide_values(draw):
    x = draw.values(draw.option("dtype", OUT_DTYPES), *_conversion_shape(draw))
    if draw.rarely("special") and x.numel():
        x.view(-1)[draw.randrange(x.numel())] = draw.choice((math.nan, math.inf, -math.inf))
        x[..., draw.randrange(x.shape[-2]), :] = 0
    return x


def _blocking(draw):
    granularity = draw.option("granularity", GRANULARITIES)
    size = draw.option("block_size", (16, 32, 64, 128, 128, 256))
    return granularity, size, {"granularity": GRANULARITIES.index(granularity), "block_size": size}


def quantize_fp8(draw):
    x, (granularity, size, arguments) = _wide_values(draw), _blocking(draw)
    floored, pow2 = draw.rarely("floored"), draw.rarely("pow2")
    codes, scale = quantize_reference.quantize(x, granularity, size, pow2=pow2, deep_gemm=floored)
    arguments |= {"x": x, "codes": unwritten(FP8, *x.shape), "rule": int(floored)}
    arguments |= {"scale": unwritten(torch.float32, *scale.shape), "pow2_scales": pow2}
    return Call(arguments, {"codes": codes, "scale": scale})


def quantize_fp8_with_scale(draw):
    x, scale = _wide_values(draw), draw.scales() / 37
    arguments = {"x": x, "scale": scale, "codes": unwritten(FP8, *x.shape)}
    return Call(arguments, {"codes": quantize_reference.encode(x.float() / scale)})


def dequantize_fp8(draw):
    codes = draw.bytes(*_conversion_shape(draw)).view(FP8)
    granularity, size, arguments = _blocking(draw)
    *batch, m, k = codes.shape
    down, across = ceil_div(m, size) if granularity == "block" else m, ceil_div(k, size)
    shape = {"tensor": (), "row": (*batch, m, 1)}.get(granularity, (*batch, down, across))
    scale = draw.scales(*shape) / 37
    arguments |= {"codes": codes, "scale": scale, "out": draw.output(*codes.shape)}
    return Call(arguments, {"out": quantize_reference.dequantize(codes, scale, granularity, size)})
