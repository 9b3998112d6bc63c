"""The quantize suite: the plain and the fused quantisers against a copy of as many bytes."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench import _peers, _steps, _variants
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._launch import both_ways
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import OURS, Table, of_suite, times_table

_NAME = "quantize"
SHAPES = ((7168, 16384), (4096, 7168), (7168, 2048))
_BLOCKS: dict[Literal["block", "group"], tuple[int, int]] = {"block": (128, 128), "group": (1, 128)}
COPY = "copy"
_ANGELSLIM = "AngelSlim"
_CHECKED_ROWS = 256


def _check(x: Tensor, block: tuple[int, int], outputs: Outputs) -> str | None:
    """Check the scales and the rounding in the last rows, and that no other code is unwritten."""
    codes, scale = outputs
    first_block = max(len(x) - _CHECKED_ROWS, 0) // block[0]
    rows = slice(first_block * block[0], None)
    values, used = x[rows].double(), scale[first_block:].double()
    largest = torch.nn.functional.max_pool2d(values.abs()[None], block, ceil_mode=True)[0]
    if not torch.allclose(used, largest / 448, rtol=1e-6, atol=0):
        return "a scale is not its block's largest magnitude over 448"
    scales = _checker.decode_blocks(torch.ones_like(values), used, block)
    # Half an ulp of E4M3 is at most 2^-4 of a normal number, and 2^-10 of the scale below those.
    bound = torch.maximum(values.abs() / 16, scales / 1024) * 1.001
    if not ((codes[rows].double() * scales - values).abs() <= bound).all():
        return "a code is more than half an ulp from its value"
    return "NaN or unwritten codes" if (codes.view(torch.uint8) & 127 == 127).any() else None


def _checker_of(block: tuple[int, int]) -> Callable[[Tensor, Outputs], str | None]:
    return lambda x, outputs: _check(x, block, outputs)


def quantizer(
    name: str,
    quantize: Callable[[Tensor], Outputs],
    inputs: Sequence[Tensor],
    check: Callable[[Tensor, Outputs], str | None],
    label: str | None = None,
) -> Contender:
    """Return a contender that quantises equal `inputs`, judged by `check(input, outputs)`."""
    # Outputs are kept for a turn, or the allocator would hand back memory that is still in L2.
    kept: dict[int, Outputs] = {}

    def call(i: int) -> Outputs:
        kept[i] = quantize(inputs[i])
        return kept[i]

    return Contender(name, call, functools.partial(check, inputs[0]), label=label)


def _ours(
    inputs: Sequence[Tensor], granularity: Literal["block", "group"], kernel: str | None = None
) -> Contender:
    quantize = functools.partial(ng.quantize_fp8, granularity=granularity, kernel=kernel)
    label = kernel or ng.explain(ng.quantize_fp8, inputs[0], granularity).label
    return quantizer(OURS, quantize, inputs, _checker_of(_BLOCKS[granularity]), label)


def copy(inputs: Sequence[Tensor], written_bytes: float = 1) -> Contender:
    """Read and write, in all, as many bytes as a quantiser that writes these for an element."""
    size = inputs[0].element_size()
    count = int(inputs[0].numel() * (size + written_bytes)) // (2 * size)
    sources = [x.flatten()[:count] for x in inputs]
    targets = [torch.empty_like(source) for source in sources]

    def check(outputs: Outputs) -> str | None:
        return None if torch.equal(outputs[0], sources[0]) else "the copy differs"

    return Contender(COPY, lambda i: (targets[i].copy_(sources[i]),), check)


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    angelslim = _peers.load(_peers.ANGELSLIM) if harness.on_gpu else None
    shapes = options.shapes_or(harness, SHAPES)
    for dtype, (n, k) in itertools.product((torch.bfloat16, torch.float32), shapes):
        random = torch.Generator(harness.device).manual_seed(n * k)
        x = torch.randn(n, k, dtype=dtype, device=harness.device, generator=random)
        inputs = [x.clone() for _ in range(harness.copies(x.nbytes))]
        rotation = harness.rotation(len(inputs))
        for granularity, block in _BLOCKS.items():
            input_name = str(dtype).removeprefix("torch.")
            problem = {"granularity": granularity, "input": input_name, "n": n, "k": k}
            if options.variants:
                explanation = ng.explain(ng.quantize_fp8, x, granularity)
                labels = _variants.shortlist(explanation, options.limit)
                forced = functools.partial(_ours, inputs, granularity)
                yield _variants.measure(harness, problem, rotation, explanation, labels, forced)
            else:
                contenders = [*both_ways(_ours(inputs, granularity)), copy(inputs)]
                if angelslim and granularity == "block":
                    peer = angelslim.fp8_per_block_quant_triton
                    contenders.append(quantizer(_ANGELSLIM, peer, inputs, _checker_of(block)))
                yield Case(_NAME, problem, harness.race(contenders, rotation))
            # What a graph allocated is otherwise held until memory runs out.
            torch.cuda.empty_cache()
    if not options.variants:
        yield from _steps.quantizer_cases(harness, options, copy)


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    peers = (_ANGELSLIM, COPY)
    plain = times_table("Quantisers, in µs", of_suite(all_cases, _NAME), [OURS, *peers], peers)
    return [plain, _steps.quantizer_table(all_cases)]


SUITE = Suite(_cases, _tables)
