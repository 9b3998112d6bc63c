"""The problems on which every configuration of the dense block GEMM is checked."""

from dataclasses import dataclass, replace

import torch

from operands import OUT_DTYPES, POISON, ceil_div, lay_out, pack_ue8m0, random_codes, round_up
from sweep import DENSE_LOOP, Problem

BF16, FP16, FP32 = OUT_DTYPES


@dataclass(frozen=True)
class Case:
    """A recipe for a problem. Layouts are those of `operands.placement`."""

    m: int
    n: int
    k: int
    values: str = "gaussian"  # Or "positive" or "integers".
    out_dtype: torch.dtype = BF16
    alpha: float = 1.0
    bias: torch.dtype | None = None
    addend: torch.dtype | None = None
    in_place: bool = False
    per_row: bool = False
    w_offset: tuple[int, int] = (0, 0)
    ue8m0: str = ""  # Whose scales are packed: "x", "w" or "xw".
    extreme_bytes: bool = False
    x_layout: str = "padded"
    w_layout: str = "padded"
    x_scale_layout: str = "transposed"
    w_scale_layout: str = "packed"
    addend_layout: str = "packed"
    out_layout: str = "packed"
    num_sms: int = 0
    seed: int = 0

    @property
    def ordinary(self):
        """Whether the tuned kernels must take it."""
        aligned = {"padded", "packed"} if self.k % 16 == 0 else {"padded"}
        return self.k % 16 == 0 and {self.x_layout, self.w_layout} <= aligned

    @property
    def obeys_norm_rule(self):
        return self.out_dtype == BF16 and not self.extreme_bytes

    def suited_to(self, family):
        """The nearest case that a family takes, where it would refuse most as they are."""
        if family != DENSE_LOOP:
            return self
        out_dtype = FP16 if self.out_dtype == FP32 else self.out_dtype
        keeps_layout = self.addend_layout == "padded" or (self.bias and not self.addend)
        return replace(
            self,
            n=round_up(self.n, 8),
            out_dtype=out_dtype,
            out_layout="padded" if self.out_layout == "padded" else "packed",
            addend=self.addend and out_dtype,
            addend_layout=self.addend_layout if keeps_layout else "packed",
            per_row=False,
            w_offset=(0, 0),
            ue8m0="",
            extreme_bytes=False,
            x_scale_layout="transposed",
        )

    def build(self, device, place=lay_out):
        generator = torch.Generator().manual_seed(self.seed)
        x = random_codes(self.values, self.m, self.k, generator)
        w = random_codes(self.values, self.n, self.k, generator)
        n_offset, k_offset = (start % 128 for start in self.w_offset)
        w_rows = self.n if self.per_row else ceil_div(n_offset + self.n, 128)
        x_scale = self._scales("x", self.m, ceil_div(self.k, 128), generator)
        w_scale = self._scales("w", w_rows, ceil_div(k_offset + self.k, 128), generator)
        problem = Problem(
            place(x, self.x_layout, device),
            place(x_scale, self.x_scale_layout, device),
            place(w, self.w_layout, device),
            place(w_scale, self.w_scale_layout, device),
            alpha=self.alpha,
            in_place=self.in_place,
            w_offset=self.w_offset,
            out_dtype=self.out_dtype,
            out_layout=self.out_layout,
        )
        if self.bias:
            bias = self._terms(1, self.bias, generator)
            problem.bias = place(bias, self.addend_layout, device)[0]
        if self.addend or self.in_place:
            addend = self._terms(self.m, self.addend or self.out_dtype, generator)
            problem.addend = place(addend, self.addend_layout, device)
        return problem

    def _scales(self, operand, rows, columns, generator):
        steps = torch.randint(0, 3, (rows, columns), generator=generator)
        if self.extreme_bytes:
            # x's scales start at the subnormal 2^-127, which w's bring back into range.
            exponents = steps + (0 if operand == "x" else 220)
            exponents[rows // 2, columns // 2] = POISON
            return pack_ue8m0(exponents)
        lowest = -1 if self.values == "integers" else -7
        if operand in self.ue8m0:
            return pack_ue8m0(127 + lowest + steps)
        if self.values == "integers":
            return 2.0 ** (lowest + steps)
        return (1 + 2 * torch.rand(rows, columns, generator=generator)) * 2.0**lowest

    def _terms(self, rows, dtype, generator):
        terms = torch.randn(rows, self.n, generator=generator) * 16
        return (terms.round() if self.values == "integers" else terms).to(dtype)


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


# The arrangements of weight scales, each of which has kernels of its own.
SCHEMES = {
    "blocks": {},
    "per_row": {"per_row": True},
    "shard": {"w_offset": (64, 64)},
    "per_row_shard": {"per_row": True, "w_offset": (64, 64)},
}


def _shapes():
    shapes = [
        (1, 1, 16),
        (1, 333, 128),
        (3, 65, 48),
        (8, 64, 256),
        (9, 127, 144),
        (16, 256, 512),
        (17, 129, 400),
        (31, 7, 1040),
        (33, 200, 272),
        (47, 321, 656),
        (64, 384, 384),
        (65, 191, 528),
        (97, 72, 912),
        (128, 256, 1024),
        (129, 257, 336),
        (255, 136, 208),
        (257, 519, 464),
        (512, 768, 256),
        (777, 9, 304),
        # K that is no multiple of 16, in rows that are.
        (5, 70, 1),
        (20, 131, 201),
        # 267 K blocks: each of eight uneven parts laps the deepest ring, of 32 stages.
        (7, 131, 34096),
        (70, 200, 34096),
        (150, 264, 6800),
        # Several tiles for each SM of a whole GPU, whatever the tile.
        (5, 35001, 272),
        (100, 35000, 272),
        (3001, 3080, 272),
    ]
    cases = {f"{m}x{n}x{k}": Case(m, n, k) for m, n, k in shapes}
    for name, scheme in SCHEMES.items():
        cases[f"{name}-long_k"] = Case(15, 131, 12880, **scheme)
        cases[f"{name}-many_tiles"] = Case(300, 777, 720, num_sms=4, **scheme)
    return cases


def _sm_limits():
    cases = {}
    for sms in (1, 3, 7):
        cases[f"sms{sms}-few_rows"] = Case(6, 1101, 1168, num_sms=sms)
        cases[f"sms{sms}-some_rows"] = Case(75, 1000, 1168, num_sms=sms, per_row=sms == 3)
        cases[f"sms{sms}-many_rows"] = Case(700, 840, 400, num_sms=sms, in_place=sms == 7)
    cases["sms131-few_rows"] = Case(20, 17001, 528, num_sms=131)
    cases["sms131-many_rows"] = Case(2100, 2200, 272, num_sms=131)
    return cases


def _features():
    """Options of `Case`, each of which is tried with few rows and with many."""
    everything = {"alpha": -0.37, "bias": FP32, "addend": BF16, "addend_layout": "padded"}
    features = {
        "alpha": {"alpha": 0.3},
        "addend-strided": {"addend": FP32, "bias": BF16, "addend_layout": "strided"},
        "addend-transposed": {"addend": FP16, "addend_layout": "odd_transposed"},
        "operands-packed": {"x_layout": "packed", "w_layout": "packed"},
        "per_row": {"per_row": True},
        "ue8m0-x": {"ue8m0": "x", "x_scale_layout": "packed"},
        "ue8m0-w": {"ue8m0": "w", "w_scale_layout": "strided"},
        "ue8m0-per_row": {"ue8m0": "xw", "per_row": True, "w_scale_layout": "transposed"},
        "ue8m0-shard": {"ue8m0": "xw", "w_offset": (64, 64)},
        "ue8m0-bytes_0_and_255": {"ue8m0": "xw", "extreme_bytes": True, "per_row": True},
        "shard-far": {"w_offset": (448, 1024)},
        "everything": {"w_offset": (192, 320), "per_row": True, "out_dtype": FP32, **everything},
    }
    for dtype in OUT_DTYPES:
        name, out = dtype_name(dtype), {"out_dtype": dtype}
        features[f"bias-{name}"] = {"bias": dtype}
        features[f"addend-{name}"] = {"addend": dtype, **out}
        features[f"in_place-{name}"] = {"in_place": True, "alpha": 2.5, **out}
        features[f"out-{name}"] = {"out_layout": "padded", **out}
        features[f"integers-{name}"] = {"values": "integers", "alpha": 0.5, "bias": FP32, **out}
    for layout in ("odd_pitch", "misaligned", "transposed", "strided"):
        features[f"x-{layout}"] = {"x_layout": layout}
        features[f"w-{layout}"] = {"w_layout": layout}
        features[f"out-{layout}"] = {"out_layout": layout}
    features["out-misaligned-float32"] = {"out_layout": "misaligned", "out_dtype": FP32}
    features["in_place-transposed"] = {"in_place": True, "out_layout": "odd_transposed"}
    for layout, per_row in (("packed", False), ("odd_transposed", False), ("strided", True)):
        layouts = {"x_scale_layout": layout, "w_scale_layout": layout}
        features[f"scales-{layout}"] = {"per_row": per_row, **layouts}
    for offset in ((64, 0), (0, 64), (64, 64)):
        name = f"shard-{offset[0]}-{offset[1]}"
        features[name] = {"w_offset": offset}
        features[f"{name}-per_row"] = {"w_offset": offset, "per_row": True}
    return features


CASES = {
    **_shapes(),
    **_sm_limits(),
    # N is odd in one and a multiple of 8 in the other, since the stores differ. So do the K loops
    # of a shard, by whether the last block reaches its second half.
    **{f"{name}-few_rows": Case(13, 203, 1072, **each) for name, each in _features().items()},
    **{f"{name}-many_rows": Case(141, 328, 592, **each) for name, each in _features().items()},
    "shard-one_half_block": Case(4, 64, 64, w_offset=(64, 64)),
    "shard-whole_blocks": Case(40, 256, 1024, w_offset=(64, 64)),
    "shard-odd_half_blocks": Case(130, 192, 960, w_offset=(64, 64), num_sms=3),
    # Fewer columns than rows, where a kernel may swap the operands.
    "narrow": Case(530, 203, 656, bias=BF16, addend=FP32, alpha=0.3, num_sms=2),
    "narrow-shard": Case(521, 264, 512, w_offset=(64, 0), bias=FP32, num_sms=3),
    "out-padded-odd_n": Case(141, 203, 272, out_layout="padded"),
    "positive-few_rows": Case(16, 136, 4096, values="positive", out_dtype=FP32),
    "positive-many_rows": Case(130, 72, 4096, values="positive", out_dtype=FP32),
}

# Tiny and ragged, and together they reach every kernel.
_TINY = {
    **{f"{name}-few_rows": Case(3, 131, 1040, bias=BF16, **each) for name, each in SCHEMES.items()},
    **{f"{name}-many_rows": Case(131, 264, 272, **each) for name, each in SCHEMES.items()},
    "narrow": Case(259, 139, 272),
    "two_groups_of_rows": Case(11, 75, 400),
    "ue8m0": Case(43, 67, 336, addend=FP16, ue8m0="xw", w_offset=(64, 0), out_dtype=FP32),
}
MEMCHECK_CASES = {name: replace(case, x_scale_layout="packed") for name, case in _TINY.items()}
