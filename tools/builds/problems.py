"""The problems of `race_builds`: a spread over each of the benchmark's suites.

They are made by the benchmark of whichever build is imported, from fixed seeds.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import narrowgemm as ng
from narrowgemm.bench import (
    _dense,
    _experts,
    _grouped,
    _lora,
    _model,
    _nvfp4,
    _quantize,
    _scaled,
    _skinny,
)
from narrowgemm.bench._block_operands import Operands, Weights
from narrowgemm.bench._expert_layers import Layer as ExpertLayer
from narrowgemm.bench._expert_layers import LayerWeights, Model
from narrowgemm.bench._grouped_operands import GroupedOperands, GroupedWeights, Layout
from narrowgemm.bench._harness import Harness, Outputs, Rotation
from narrowgemm.bench._lora_work import Layer as LoraLayer
from narrowgemm.bench._product import Product
from narrowgemm.bench._suite import Shape

_PER_SUITE = 16
_CPU_SHAPE = (128, 256)
_CPU_TOKENS = 5

Step = Callable[[int], Outputs]


@dataclass(frozen=True)
class Work:
    """Steps that each make one of our calls on copy `i` of the weights, and run in turn."""

    steps: Sequence[Step]
    rotation: Rotation
    kernel: str = ""
    """Is forced, unless a label is."""


def _step(product: Product) -> Step:
    return lambda i: (product.run(i),)


def _block(harness: Harness, m: int, shape: Shape) -> Work:
    product = Operands(harness, m, Weights(harness, *shape))
    return Work([_step(product)], product.rotation)


def _layer(harness: Harness, m: int, name: str) -> Work:
    shapes = _model.LAYERS[name] if harness.on_gpu else [_CPU_SHAPE] * 2
    copies = harness.copies(sum(n * k for n, k in shapes))
    products = [Operands(harness, m, Weights(harness, n, k, copies=copies)) for n, k in shapes]
    return Work([*map(_step, products)], harness.rotation(copies))


def _per_channel(harness: Harness, m: int, shape: Shape, accumulation: str) -> Work:
    product = _scaled._Scaled(harness, m, _scaled._weights(harness, *shape))
    return Work([_step(product.fast() if accumulation == "fast" else product)], product.rotation)


def _bf16(harness: Harness, m: int, shape: Shape) -> Work:
    product = _skinny._Skinny(harness, m, _skinny._weights(harness, *shape))
    return Work([_step(product)], product.rotation)


def _fp4(harness: Harness, m: int, shape: Shape, mode: str) -> Work:
    product = _nvfp4.Operands(harness, m, _nvfp4.Weights(harness, *shape))
    return Work([_step(product.in_mode(mode))], product.rotation)


def _portable(harness: Harness, m: int, shape: Shape, form: tuple[str, str]) -> Work:
    kernel, mode = form
    work = _block(harness, m, shape) if mode == "FP8" else _fp4(harness, m, shape, mode)
    return Work(work.steps, work.rotation, kernel if harness.on_gpu else "cpu_threaded")


def _groups(harness: Harness, grouping: tuple[int, Layout, int], shape: Shape) -> Work:
    groups, layout, mean = grouping if harness.on_gpu else (3, grouping[1], _CPU_TOKENS)
    draws = torch.rand(groups, generator=torch.Generator().manual_seed(mean))
    sizes = (mean * (0.7 + 0.6 * draws)).long().clamp(min=1)
    weights = GroupedWeights(harness, groups, *shape)
    product = GroupedOperands(harness, layout, sizes, mean, weights)
    return Work([_step(product)], product.rotation)


def _expert_layer(harness: Harness, m: int, name: str) -> Work:
    models: Sequence[Model] = [each for each in _experts._MODELS if each.name == name]
    weights = LayerWeights(harness, (models if harness.on_gpu else _experts._CPU_MODELS)[0])
    layer = ExpertLayer(harness, m, weights)
    return Work([layer.fused], layer.rotation)


def _quantizer(harness: Harness, shape: Shape, form: tuple[str, str]) -> Work:
    scheme, dtype = form
    x = _nvfp4._gaussian(*shape, harness.device).to(getattr(torch, dtype))
    inputs = [x.clone() for _ in range(harness.copies(x.nbytes))]
    quantize: Any = ng.quantize_nvfp4 if scheme == "nvfp4" else ng.quantize_fp8
    argument = torch.tensor(512.0, device=x.device) if scheme == "nvfp4" else scheme
    return Work([lambda i: quantize(inputs[i], argument)], harness.rotation(len(inputs)))


def _adapters(harness: Harness, m: int, name: str, rank: int) -> Work:
    k, widths = _lora._LAYERS[name] if harness.on_gpu else (128, (64, 64))
    layer = LoraLayer(harness, _lora._batch(harness, m, rank), k, widths)
    steps: list[Step] = [
        lambda i: (layer.shrink(i),),
        lambda i: (layer.expand(i, layer.shrunk, layer.base),),
    ]
    return Work(steps, layer.rotation)


_MODES = (_nvfp4.W4A4, _nvfp4.W4A16)
_PORTABLE_FORMS = [
    ("portable_sm89", "FP8"),
    *(("portable_sm80", each) for each in ("FP8", *_MODES)),
]
_GROUPINGS = [
    (groups, *each) for groups, members in _grouped._GROUPINGS.items() for each in members
]
_QUANTIZERS = list(itertools.product(("block", "group", "nvfp4"), ("bfloat16", "float32")))
# What makes a suite's problems, and the values of each of its arguments.
_SUITES: dict[str, tuple[Callable[..., Work], dict[str, Sequence[Any]]]] = {
    "dense": (_block, {"m": _dense.TOKENS, "shape": _dense.SHAPES}),
    "model": (_layer, {"m": _model.TOKENS, "name": list(_model.LAYERS)}),
    "scaled": (
        _per_channel,
        {"m": _dense.TOKENS[::-1], "shape": _dense.SHAPES, "accumulation": ("accurate", "fast")},
    ),
    "skinny": (_bf16, {"m": _skinny._TOKENS, "shape": list(_skinny._LAYERS)}),
    "grouped": (_groups, {"grouping": _GROUPINGS, "shape": _grouped._SHAPES}),
    "experts": (_expert_layer, {"m": _experts._TOKENS, "name": [m.name for m in _experts._MODELS]}),
    "nvfp4": (_fp4, {"m": _nvfp4._TOKENS, "shape": _dense.SHAPES, "mode": _MODES}),
    "portable": (
        _portable,
        {"m": (1, 16, 128, 4096), "shape": _dense.SHAPES, "form": _PORTABLE_FORMS},
    ),
    "quantize": (_quantizer, {"shape": _quantize.SHAPES, "form": _QUANTIZERS}),
    "lora": (_adapters, {"m": _lora._TOKENS, "name": list(_lora._LAYERS), "rank": _lora._RANKS}),
}


def _spread(axes: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    """Yield every combination, each time the one that has least in common with those before."""
    left = list(itertools.product(*axes))
    taken: list[tuple[Any, ...]] = []

    def overlap(values: tuple[Any, ...]) -> int:
        return sum(sum(a == b for a, b in zip(values, each, strict=True)) ** 2 for each in taken)

    while left:
        taken.append(min(left, key=overlap))
        left.remove(taken[-1])
        yield taken[-1]


def problems(harness: Harness) -> dict[tuple[str, str], Callable[[], Work]]:
    """Return the problems by suite and name. Suites alternate, so a short run has some of each."""
    small = {} if harness.on_gpu else {"m": _CPU_TOKENS, "shape": _CPU_SHAPE}
    by_suite = []
    for suite, (make, axes) in _SUITES.items():
        members = {}
        for values in itertools.islice(_spread(list(axes.values())), _PER_SUITE):
            arguments = {key: small.get(key, v) for key, v in zip(axes, values, strict=True)}
            name = " ".join(map(_text, arguments.values()))
            members[suite, name] = functools.partial(make, harness, **arguments)
        by_suite.append(members.items())
    return dict(each for turn in itertools.zip_longest(*by_suite) for each in turn if each)


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
