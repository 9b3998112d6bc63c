"""Linear layers with adapters: one call of `linear`, or our two kernels after vLLM's own GEMM.

Whether a step has adapters is known only when it runs, so each call is an operator that
`torch.compile` does not look into. It finds its layer by a tensor on the CPU. A constant would
keep like layers from sharing one compiled graph.
"""

import functools
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from narrowgemm._lora import add_updates
from narrowgemm.integrations.backend._adapters import JoinedPool
from narrowgemm.integrations.vllm._describe import is_one_of
from narrowgemm.integrations.vllm._lora._batch import Batch
from narrowgemm.integrations.vllm._methods import NarrowgemmLinearMethod

_LAYERS = (
    "ColumnParallelLinearWithLoRA",
    "MergedColumnParallelLinearVariableSliceWithLoRA",
    "MergedColumnParallelLinearWithLoRA",
    "MergedQKVParallelLinearWithLoRA",
    "QKVParallelLinearWithLoRA",
    "ReplicatedLinearWithLoRA",
    "RowParallelLinearWithLoRA",
)
_taken: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _adapted_linear(x: Tensor, bias: Tensor | None, number: Tensor, width: int) -> Tensor:
    layer = _taken[int(number)]
    base, batch = layer.base_layer, layer._batch
    lora = {} if batch.is_idle() else {"lora": layer._pool.factors, "adapters": batch.segments}
    out: Tensor = base.quant_method.call(base, x, bias, **lora)
    return out


def _add_updates(out: Tensor, x: Tensor, number: Tensor) -> None:
    layer = _taken[int(number)]
    if layer._batch.is_idle():
        return
    pool, segments = layer._pool.factors, layer._batch.segments
    if out.dtype == pool.a.dtype:
        add_updates(x.to(out.dtype), pool, segments, out, None)
    else:  # A router's logits may be wider.
        out += add_updates(x.to(pool.a.dtype), pool, segments, pool.a.new_zeros(out.shape), None)


_library = torch.library.Library("narrowgemm_vllm", "FRAGMENT")
_library.define("lora_linear(Tensor x, Tensor? bias, Tensor number, SymInt width) -> Tensor")
_library.define("add_lora(Tensor(a!) out, Tensor x, Tensor number) -> ()")
_library.impl("lora_linear", _adapted_linear, "CompositeExplicitAutograd")
_library.impl("add_lora", _add_updates, "CompositeExplicitAutograd")
torch.library.register_fake(
    "narrowgemm_vllm::lora_linear", lambda x, bias, number, width: x.new_empty(*x.shape[:-1], width)
)
torch.library.register_fake("narrowgemm_vllm::add_lora", lambda out, x, number: None)


class _Adapted:
    """Comes before vLLM's class."""

    _pool: JoinedPool
    _number: Tensor
    _width: int | None  # Of the result, if the base layer is ours too.

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        super().set_lora(index, lora_a, lora_b)  # type: ignore[misc]
        self._pool.loaded(index, largest_rank(lora_b))

    def reset_lora(self, index: int) -> None:
        super().reset_lora(index)  # type: ignore[misc]
        self._pool.cleared(index)

    def _apply_sync(self, x: Tensor, bias: Tensor | None = None) -> Any:
        if self._width is None:
            return super()._apply_sync(x, bias)  # type: ignore[misc]
        return torch.ops.narrowgemm_vllm.lora_linear(x, bias, self._number, self._width)

    def _apply_lora_to_output(self, x: Tensor, output: Tensor) -> Tensor:
        rows = output.flatten(0, -2)
        torch.ops.narrowgemm_vllm.add_lora(rows, x.flatten(0, -2), self._number)
        return rows.view(output.shape)


def largest_rank(b: Tensor | list[Tensor | None]) -> int:
    """Of the factors that vLLM gives `set_lora`."""
    return max(
        (x.shape[-1] for x in (b if isinstance(b, list) else [b]) if x is not None), default=0
    )


@functools.cache
def _adapted(kind: type) -> type:
    return type(kind.__name__, (_Adapted, kind), {"__module__": __name__})


def take(layer: Any) -> bool:
    """Take a wrapper that holds no adapter yet, if it is one whose product we know."""
    if not is_one_of(layer, _LAYERS):
        return False
    pool = layer._pool = JoinedPool(layer.lora_a_stacked, layer.lora_b_stacked)
    layer.lora_a_stacked, layer.lora_b_stacked = pool.a_parts, pool.b_parts
    layer._batch = Batch(layer.punica_wrapper, len(pool.factors.a))
    number = next(_numbers)
    _taken[number], layer._number = layer, torch.tensor(number, device="cpu")
    base, width = layer.base_layer, pool.factors.b.shape[1]
    is_ours = isinstance(base.quant_method, NarrowgemmLinearMethod)
    fits = is_ours and len(base.quant_method.call.weights.operand(base)) == width
    layer._width = width if fits else None
    layer.__class__ = _adapted(layer.__class__)
    return True
