"""What a quantised layer gives to code that reads its `weight`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from narrowgemm._errors import UnsupportedError

Product = Callable[[Tensor, Tensor | None], Tensor]

_ALIASES = {Tensor.data.__get__, Tensor.detach, torch.detach}  # type: ignore[attr-defined]
_TRANSPOSES = {Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, torch.t}  # type: ignore[attr-defined]
_PRODUCTS = {Tensor.matmul, Tensor.__matmul__, torch.matmul}
_EXPORTS = {
    Tensor.numpy,
    Tensor.tolist,
    Tensor.__array__,
    Tensor.__deepcopy__,
    Tensor.__reduce_ex__,
}
_WRITES = {Tensor.data.__set__, Tensor.__setitem__, Tensor.data_ptr}  # type: ignore[attr-defined]


def refuse_change() -> NoReturn:
    """Raise the error for a write to a weight."""
    raise UnsupportedError(
        "a quantised weight has no wide memory to change, so nothing can be merged into it; "
        "leave the adapter unmerged, or change the wide model and quantise that"
    )


class Weight(Tensor):
    """A read-only tensor whose values are decoded only when an operation needs them.

    Its shape, dtype and device cost nothing, and a plain product with it runs on the layer's own
    kernel.
    """

    _values: Callable[[], Tensor]
    _product: Product | None
    _is_transposed: bool
    _is_hf_initialized = True  # transformers would fill it with random numbers.

    @staticmethod
    def __new__(
        cls,
        like: Tensor,
        device: torch.device,
        values: Callable[[], Tensor],
        product: Product | None = None,
        is_transposed: bool = False,
    ) -> "Weight":
        """`like` gives the shape, strides and dtype. `product` takes an input and a bias."""
        self: Weight = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        self._values, self._product, self._is_transposed = values, product, is_transposed
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Quantised weight of {self._values()!r}"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, Weight):
            if func in _WRITES:
                refuse_change()
            if func in _ALIASES:
                return first
            if func in _EXPORTS:
                return func(first._values(), *args[1:], **kwargs)
            if func in _TRANSPOSES and first._product:
                like = torch.empty_strided(first.shape, first.stride(), device="meta")
                like, turned = like.to(first.dtype).T, not first._is_transposed
                return Weight(like, first.device, lambda: first._values().T, first._product, turned)
        elif len(args) > 1 and isinstance(w := args[1], Weight) and w._product and not kwargs:
            plain = _PRODUCTS if w._is_transposed else (torch.nn.functional.linear,)
            if func in plain:
                return w._product(args[0], args[2] if len(args) > 2 else None)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        parameters, kwargs = func._schema.arguments, kwargs or {}
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        written = tree_leaves([given.get(each.name) for each in parameters if each.is_write])
        if any(isinstance(each, Weight) for each in written):
            refuse_change()
        args, kwargs = tree_map_only(Weight, lambda weight: weight._values(), (args, kwargs))
        result = func(*args, **kwargs)
        # A write to a view of the decoded values would be lost.
        return tree_map_only(Tensor, _read_only, result) if func.is_view else result


def _read_only(view: Tensor) -> Weight:
    return Weight(view, view.device, lambda: view)
