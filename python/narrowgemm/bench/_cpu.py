"""The cpu suite: our CPU kernels against torch's `linear`, at the dense suite's full sizes."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench import _dense, _variants
from narrowgemm.bench._block_operands import BLOCK, gaussian_codes
from narrowgemm.bench._harness import ROTATED_BYTES, Contender, Harness, Outputs, Rotation
from narrowgemm.bench._product import Product
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import OURS, Table, of_suite, present, summary_table, times_table

_NAME = "cpu"
_TOKENS = (1, 512)
_NVFP4, _LEVEL_3, _FASTER = "NVFP4", "level 3", "torch"
_PEERS = {"torch BF16": torch.bfloat16, "torch FP32": torch.float32}
_GLOBAL_SCALE = 512.0
_MAX_COPIES = 64
_MANY_TOKENS = 128  # From here on one call is long enough to time, and caches hardly matter.
# The weights repeat after this many rows. Drawing and checking all of them in FP64 would take
# several times as long as the race.
_PERIOD = 3 * BLOCK

Multiply = Callable[[int, Tensor, str | None], Tensor]


class _Arenas:
    """Memory for each format's weights, kept from shape to shape since new pages are slow."""

    def __init__(self, most_elements: int) -> None:
        self._most_elements = most_elements
        self._memory: dict[torch.dtype, Tensor] = {}

    def copies(self, period: Tensor, n: int) -> list[Tensor]:
        """Return copies of `n` repeating rows, too many for the caches. They replace the last."""
        if period.dtype not in self._memory:
            size = ROTATED_BYTES + self._most_elements * period.itemsize
            self._memory[period.dtype] = torch.empty(size, dtype=torch.uint8)
        rows = period.view(torch.uint8)
        size = n * rows.shape[1]
        count = min(-(-ROTATED_BYTES // size), _MAX_COPIES)
        copies = self._memory[period.dtype][: count * size].view(count * n, -1)
        torch.index_select(rows, 0, _repeating(n, len(rows)).repeat(count), out=copies)
        return list(copies.view(period.dtype).split(n))


def _repeating(count: int, period: int) -> Tensor:
    return torch.arange(count) % period


class _Layer(Product):
    """A product in one format, of which `w` holds the values of one period."""

    def __init__(
        self, harness: Harness, x: Tensor, w: Tensor, copies: list[Tensor], multiply: Multiply
    ) -> None:
        super().__init__(harness, x, w, len(copies), _checker.FP32_SUMS)
        self.problem["n"] = len(copies[0])
        self.out = self.out.new_empty(len(x), len(copies[0]))
        self.rotation = Rotation(len(copies), len(copies) if len(x) < _MANY_TOKENS else 1)
        self._period, self._multiply = len(w), multiply

    def run(self, i: int, kernel: str | None = None) -> Tensor:
        return self._multiply(i, self.out, kernel)

    def check(self, outputs: Outputs, sum_error: float | None = None) -> str | None:
        (out,) = outputs
        for part in out.split(self._period, dim=1):
            whole = torch.cat([part, out[:, part.shape[1] : self._period]], dim=1)
            if fault := super().check((whole,), sum_error):
                return fault
        return None


class _Layers:
    """One weight shape in every format."""

    def __init__(self, harness: Harness, arenas: _Arenas, n: int, k: int) -> None:
        self._harness, self._arenas, self._n, self._k = harness, arenas, n, k
        self._codes, self._scale = gaussian_codes(
            min(n, _PERIOD), k, (BLOCK, BLOCK), harness.device
        )
        self._values = _checker.decode_blocks(self._codes, self._scale, (BLOCK, BLOCK))

    def block_fp8(self, tokens: Sequence[int]) -> list[_Layer]:
        w = self._arenas.copies(self._codes, self._n)
        w_scale = self._scale[_repeating(-(-self._n // BLOCK), len(self._scale))]

        def layer(m: int) -> _Layer:
            x, x_scale = self._tokens(m)

            def multiply(i: int, out: Tensor, kernel: str | None) -> Tensor:
                return ng.fp8_block_gemm(x, x_scale, w[i], w_scale, out=out, kernel=kernel)

            decoded = _checker.decode_blocks(x, x_scale)
            return _Layer(self._harness, decoded, self._values, w, multiply)

        return [layer(m) for m in tokens]

    def nvfp4(self, tokens: Sequence[int]) -> list[_Layer]:
        codes, linear = ng.quantize_nvfp4(self._values.float(), _GLOBAL_SCALE, layout="linear")
        values = _checker.decode_nvfp4(codes, linear) / _GLOBAL_SCALE
        w = self._arenas.copies(codes, self._n)
        linear = linear[_repeating(self._n, len(linear))]
        w_scale = [
            ng.convert_nvfp4_scales(linear, (self._n, self._k), "linear", "128x4") for _ in w
        ]

        def layer(m: int) -> _Layer:
            x = _checker.decode_blocks(*self._tokens(m)).bfloat16()

            def multiply(i: int, out: Tensor, kernel: str | None) -> Tensor:
                alpha = 1 / _GLOBAL_SCALE
                return ng.nvfp4_gemm(x, None, w[i], w_scale[i], alpha=alpha, out=out, kernel=kernel)

            return _Layer(self._harness, x, values, w, multiply)

        return [layer(m) for m in tokens]

    def linear(self, tokens: Sequence[int], dtype: torch.dtype) -> list[_Layer]:
        values = self._values.to(dtype)
        w = self._arenas.copies(values, self._n)

        def layer(m: int) -> _Layer:
            x = _checker.decode_blocks(*self._tokens(m)).to(dtype)
            return _Layer(
                self._harness,
                x,
                values,
                w,
                lambda i, _out, _kernel: torch.nn.functional.linear(x, w[i]),
            )

        return [layer(m) for m in tokens]

    def _tokens(self, m: int) -> tuple[Tensor, Tensor]:
        return gaussian_codes(m, self._k, (1, BLOCK), self._harness.device)


def _race(harness: Harness, layers: dict[str, _Layer]) -> Case:
    def contender(name: str, layer: _Layer, kernel: str | None = None) -> Contender:
        if name in _PEERS:
            made = Contender(name, lambda i: (layer.run(i),), layer.check)
        else:
            made = layer.ours(name, kernel)
        return dataclasses.replace(made, rotation=layer.rotation)

    ours = layers[OURS]
    contenders = [contender(name, layer) for name, layer in layers.items()]
    # It is not the default anywhere, so this is where a processor shows whether it should be.
    level_3 = re.sub("level=[24]", "level=3", ours.explain().label)
    if "level=3" in level_3 and level_3 in (each.label for each in ours.explain().candidates):
        contenders.append(contender(_LEVEL_3, ours, level_3))
    case = Case(_NAME, ours.problem, harness.race(contenders, ours.rotation))
    if peers := [(us, name) for name in _PEERS if (us := case.us(name))]:
        faster = min(peers)[1]
        case.times[_FASTER] = dataclasses.replace(case.times[faster], label=faster)
    return case


def _cases(any_harness: Harness, options: Options) -> Iterator[Case]:
    harness = Harness(torch.device("cpu"), any_harness.rounds)
    tokens, shapes = options.tokens or _TOKENS, options.shapes or _dense.SHAPES
    arenas = _Arenas(max(n * k for n, k in shapes))
    for n, k in shapes:
        layers = _Layers(harness, arenas, n, k)
        formats = {OURS: layers.block_fp8(tokens)}
        if options.variants:
            yield from (
                _variants.product_case(harness, one, options.limit) for one in formats[OURS]
            )
            continue
        if k % 16 == 0:
            formats[_NVFP4] = layers.nvfp4(tokens)
        formats |= {name: layers.linear(tokens, dtype) for name, dtype in _PEERS.items()}
        for rivals in zip(*formats.values(), strict=True):
            yield _race(harness, dict(zip(formats, rivals, strict=True)))


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    cases = of_suite(all_cases, _NAME)
    ours = present(cases, [OURS, _LEVEL_3, _NVFP4])
    return [
        times_table(
            "CPU, block FP8, M x N x K, in µs", cases, [*ours, *_PEERS, _FASTER], [_FASTER]
        ),
        summary_table("CPU: the faster torch / ours", cases, [(_FASTER, name) for name in ours]),
    ]


SUITE = Suite(_cases, _tables)
