"""The layers to time, and at which counts of tokens."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

Kind = Literal["block", "channel", "channelfast", "bf16", "grouped", "nvfp4", "linear", "norm"]
Shapes = Sequence[tuple[int, int]]

_MOST_FLOPS = 2.2e12  # Of a layer. Larger ones take long, and the same choices serve them.


class Problem(NamedTuple):
    """A product. With groups, `m` is their mean size.

    The kinds "linear" and "norm" are block FP8 layers from BF16, without a norm and with one.
    """

    kind: Kind
    m: int
    n: int
    k: int
    groups: int = 1


Layer = Sequence[Problem]


def _dense(hidden: int, heads: int, kv_heads: int, mlp: int, gpus: int = 1) -> Shapes:
    """Return (N, K) of qkv, the attention's output, gate with up, and down, on one of `gpus`."""
    head = 128
    return [
        ((heads + 2 * kv_heads) * head // gpus, hidden),
        (hidden, heads * head // gpus),
        (2 * mlp // gpus, hidden),
        (hidden, mlp // gpus),
    ]


_LLAMA_8B, _LLAMA_70B = (4096, 32, 8, 14336), (8192, 64, 8, 28672)
_QWEN3_8B, _QWEN3_32B = (4096, 32, 8, 12288), (5120, 64, 8, 25600)
_GLM_4_5 = (5120, 96, 8, 12288)
_LAYERS: Sequence[Shapes] = (
    _dense(*_QWEN3_8B),
    _dense(*_LLAMA_70B, 4),
    [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384)],  # DeepSeek-V3's attention.
    _dense(*_QWEN3_32B, 8),
    [(576, 7168), (1536, 7168), (4096, 7168), (7168, 2048)],  # More of it, and its shared expert.
    _dense(*_LLAMA_8B, 2),
    _dense(2560, 32, 8, 9728),  # Qwen3-4B.
    _dense(*_GLM_4_5, 4),
    _dense(*_LLAMA_70B, 8),
    [(3072, 1536), (4096, 512), (4608, 7168), (7168, 2304)],  # DeepSeek-V3, on 8 GPUs.
    _dense(4096, 32, 2, 13696),  # GLM-4-9B.
    _dense(2048, 16, 8, 6144),  # Qwen3-1.7B.
    _dense(*_QWEN3_32B, 2),
    _dense(*_LLAMA_8B, 4),
    _dense(6144, 48, 2, 23040, 2),  # GLM-4-32B.
    _dense(3584, 28, 4, 18944),  # Qwen2.5-7B.
    [(5120, 2048), (2048, 4096), (512, 7168), (7168, 256)],  # Qwen3-30B-A3B, and small shards.
    _dense(*_GLM_4_5, 8),
)
# Routers, and other narrow layers that stay in BF16.
_NARROW: Sequence[Shapes] = (
    [(2112, 7168), (256, 7168), (128, 2048), (160, 5120)],
    [(128, 4096), (384, 7168), (5120, 2880), (2880, 4096)],
    [(128, 2880), (1536, 7168), (512, 2048), (1024, 4096)],
)
# The number of experts on a GPU, and their two products.
_EXPERTS: Sequence[tuple[int, Shapes]] = (
    (128, [(1536, 2048), (2048, 768)]),
    (16, [(4096, 7168), (7168, 2048)]),
    (128, [(512, 7168), (7168, 256)]),
    (20, [(3072, 5120), (5120, 1536)]),
    (32, [(3072, 4096), (4096, 1536)]),
    (64, [(2816, 2048), (2048, 1408)]),
)

# Each row of counts is timed on all of its layers before the next begins.
_COMMON = (64, 256, 128, 32, 1024, 512, 16, 1)
_BETWEEN = (48, 96, 192, 384, 768, 2048)
_ODD = (8, 72, 160, 320, 640, 4096)
_DECODE = (1, 16, 8, 4)


def _layers(
    kind: Kind, layers: Sequence[tuple[int, Shapes]], *rows_of_tokens: Sequence[int]
) -> Iterator[Layer]:
    """Go along diagonals, so that a run that is cut short has still met every layer and count."""
    for tokens in rows_of_tokens:
        for turn in range(len(tokens)):
            for index, (groups, shapes) in enumerate(layers):
                m = tokens[(turn + index) % len(tokens)]
                if sum(2 * groups * m * n * k for n, k in shapes) <= _MOST_FLOPS:
                    yield [Problem(kind, m, n, k, groups) for n, k in shapes]


def parts() -> list[tuple[float, Iterator[Layer]]]:
    """Return each part's share of the time and its layers, most important first."""
    dense = [(1, shapes) for shapes in _LAYERS]
    narrow = [(1, shapes) for shapes in _NARROW]
    return [
        (0.44, _layers("block", dense, _COMMON, _BETWEEN, _ODD)),
        (0.04, _layers("linear", dense, _DECODE)),
        (0.04, _layers("norm", dense, _DECODE)),
        (0.11, _layers("channel", dense[:8], _COMMON, _BETWEEN)),
        (0.09, _layers("bf16", dense[2:9], (1, 16, 32, 64, 128, 256, 8, 512))),
        (0.04, _layers("bf16", narrow, (1, 8, 16, 32, 64, 128, 4, 256))),
        (0.04, _layers("channelfast", dense[:6], (128, 256, 512, 1024))),
        (0.13, _layers("grouped", _EXPERTS, (2, 8, 24, 64, 128, 256), (16, 40, 96, 512))),
        (0.07, _layers("nvfp4", dense[:6], (1, 16, 32, 64, 128, 256, 512))),
    ]
