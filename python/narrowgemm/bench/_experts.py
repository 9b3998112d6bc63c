"""The experts suite: a whole mixture-of-experts layer, with every expert on one device."""

from collections.abc import Iterator, Sequence

import torch

import narrowgemm as ng
from narrowgemm.bench import _expert_peers, _variants
from narrowgemm.bench._expert_layers import Layer, LayerWeights, Model
from narrowgemm.bench._grouped_operands import GroupedOperands
from narrowgemm.bench._harness import Contender, Harness
from narrowgemm.bench._launch import both_ways
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import (
    FASTEST,
    OURS,
    PDL,
    Table,
    of_suite,
    summary_table,
    times_table,
    with_fastest,
)

_NAME = "experts"
_SEPARATE = "our separate calls"
_NVFP4 = "ours in NVFP4"
_TORCH = "torch._grouped_mm BF16"
_SCRATCH = "scratch"
_MODELS = (
    Model("Qwen3-30B-A3B", 128, 8, 2048, 768),
    Model("Qwen3.5-35B", 256, 8, 2048, 512),
    Model("GLM-5, TP 8", 256, 8, 6144, 256),
    Model("DeepSeek-V3, TP 8", 256, 8, 7168, 256),
)
_TOKENS = (1, 16, 64, 128, 4096)
_CLASSES = (("M = 1", 1), ("1 < M ≤ 128", 128))
_CPU_MODELS = (Model("small", 8, 2, 256, 128),)
_CPU_TOKENS = (1, 16)
# The grouped suite has the larger products.
_VARIANT_TOKENS = (1, 4)
_VARIANTS = 40


def models(harness: Harness) -> Sequence[Model]:
    """Return the layers to time."""
    return _MODELS if harness.on_gpu else _CPU_MODELS


def _race(harness: Harness, tokens: int, weights: LayerWeights, skewed: bool, brief: bool) -> Case:
    layer = Layer(harness, tokens, weights, skewed)
    plan = ng.explain(layer.fused, 0)
    contenders = [Contender(OURS, layer.fused, layer.check, label=plan.label)]
    if not brief:
        narrow = ng.explain(layer.in_nvfp4, 0)
        contenders = [
            *both_ways(contenders[0]),
            *both_ways(Contender(_SEPARATE, layer.separate, layer.check)),
            Contender(_NVFP4, layer.in_nvfp4, layer.check_nvfp4, label=narrow.label),
            Contender(_TORCH, layer.in_bf16, layer.check),
        ]
    times = harness.race([*contenders, *_expert_peers.contenders(layer)], layer.rotation)
    problem = {"model": weights.model.name, "routing": "skewed" if skewed else "even"}
    return Case(_NAME, {**problem, "m": tokens, _SCRATCH: plan.scratch_bytes}, times)


def _variant_cases(
    harness: Harness, tokens: int, weights: LayerWeights, limit: int | None
) -> Iterator[Case]:
    """Time each product alone. Its routing is fixed, so few small experts stay in L2."""
    sizes = weights.model.route(tokens).flatten().bincount(minlength=weights.model.experts)
    mean = round(int(sizes.sum()) / int(sizes.count_nonzero()))
    for stack in weights.stacks:
        operands = GroupedOperands(harness, "packed", sizes, mean, stack)
        operands.problem["tokens"] = tokens
        yield _variants.product_case(harness, operands, _VARIANTS if limit is None else limit)


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    own_tokens = _VARIANT_TOKENS if options.variants else _TOKENS
    for model in models(harness):
        weights = LayerWeights(harness, model)
        for tokens in options.tokens or (own_tokens if harness.on_gpu else _CPU_TOKENS):
            if options.variants:
                yield from _variant_cases(harness, tokens, weights, options.limit)
            else:
                for skewed in (False, True) if tokens > 1 else (False,):
                    yield _race(harness, tokens, weights, skewed, options.brief)
            # What a graph allocated is otherwise held until memory runs out.
            torch.cuda.empty_cache()


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    found = of_suite(all_cases, _NAME)
    cases = [
        Case(_NAME, {key: size for key, size in c.problem.items() if key != _SCRATCH}, c.times)
        for c in with_fastest(found, [*_expert_peers.NAMES, _TORCH])
    ]
    names = [OURS, *_expert_peers.NAMES, _NVFP4, _SEPARATE, _TORCH]
    times = times_table("Expert layers: model and tokens, in µs", cases, names, [FASTEST])
    pairs = [(peer, OURS) for peer in (*_expert_peers.NAMES, _TORCH, FASTEST, _SEPARATE)]
    pairs += [(_SEPARATE + PDL, OURS + PDL), (OURS, _NVFP4)]
    rows = [
        [*row, f"{case.problem[_SCRATCH] / 2**20:.2f}"]
        for row, case in zip(times.rows, found, strict=True)
    ]
    return [
        Table(times.title, [*times.header, "scratch, MiB"], rows),
        summary_table("Expert layers: peer / ours", cases, pairs, _CLASSES),
    ]


SUITE = Suite(_cases, _tables)
