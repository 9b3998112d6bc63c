"""The planner suite: is its choice close to our best on other models' shapes, at any M?"""

from collections.abc import Iterator

from narrowgemm.bench import _variants
from narrowgemm.bench._harness import Harness
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options, Shape, Suite

_TOKENS = (
    1,
    7,
    16,
    17,
    32,
    33,
    64,
    65,
    99,
    128,
    129,
    256,
    257,
    383,
    512,
    513,
    1025,
    2047,
    4097,
    8192,
)
_LIMIT = 8


def _layers(hidden: int, heads: int, kv_heads: int, mlp: int, gpus: int) -> list[Shape]:
    """Return (N, K) of qkv, the attention's output, gate with up, and down, on one of `gpus`."""
    head = 128
    return [
        ((heads + 2 * kv_heads) * head // gpus, hidden),
        (hidden, heads * head // gpus),
        (2 * mlp // gpus, hidden),
        (hidden, mlp // gpus),
    ]


_LLAMA_70B = (8192, 64, 8, 28672)
_QWEN3_32B = (5120, 64, 8, 25600)
_SHAPES = [
    shape
    for gpus in (8, 1)
    for model in (_LLAMA_70B, _QWEN3_32B)
    for shape in _layers(*model, gpus)
]


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    limit = _LIMIT if options.limit is None and not options.variants else options.limit
    return _variants.gemm_cases(harness, options.problems(harness, _TOKENS, _SHAPES), limit)


SUITE = Suite(_cases, _variants.tables)
