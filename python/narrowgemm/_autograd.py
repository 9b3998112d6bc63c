"""Makes a derivative through an operation an error, since skipping it would be wrong."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from narrowgemm._errors import UnsupportedError


def is_transformed() -> bool:
    """Whether forward-mode AD or `torch.func` is at work, which `requires_grad` does not show."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _refuse(grad: Tensor) -> NoReturn:
    raise UnsupportedError(
        "narrowgemm's operations are for inference and have no gradient; detach their results, "
        "or call them under torch.no_grad()"
    )


# torch.compile traces the backward pass along with the forward one. As an operator, the refusal
# waits until that pass really runs.
_library = torch.library.Library("narrowgemm", "FRAGMENT")
_library.define("_refuse_gradient(Tensor grad) -> Tensor")
_library.impl("_refuse_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake(
    "narrowgemm::_refuse_gradient", lambda grad: grad.new_empty((), dtype=torch.float32)
)


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, in_place: bool, output: Tensor, *sources: Tensor) -> Tensor:
        ctx.sources = [(source.shape, source.dtype) for source in sources]
        if not in_place:
            return output.clone()
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refusal = torch.ops.narrowgemm._refuse_gradient(grad)
        return None, None, *(refusal.expand(shape).to(dtype) for shape, dtype in ctx.sources)


_undifferentiable: Any = _Undifferentiable.apply


def _depend_in_autograd(result: Tensor, sources: list[Tensor]) -> Any:
    if any(forward_ad.unpack_dual(source).tangent is not None for source in sources):
        raise UnsupportedError(
            "narrowgemm's operations are for inference and have no forward-mode derivative; "
            "detach their inputs"
        )
    tracked = [source for source in sources if source.requires_grad and torch.is_grad_enabled()]
    if not tracked:
        with torch._C._AutoDispatchBelowAutograd():
            return depend(result, sources)
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            "narrowgemm's operations are for inference and have no gradient; under torch.func, "
            "detach their inputs"
        )
    return _undifferentiable(False, result, *tracked)


def _depend_in_vmap(info: Any, dims: Any, result: Tensor, sources: list[Tensor]) -> Any:
    return depend(result, sources), dims[0]


# Returns a copy of `result` that has no derivative by `sources`. Transforms nest, and each hides
# the tangents and gradients of those outside it. Only an operator is shown them all in turn.
_library.define("_depend(Tensor result, Tensor[] sources) -> Tensor")
_library.impl("_depend", lambda result, sources: result.clone(), "CompositeExplicitAutograd")
_library.impl("_depend", _depend_in_autograd, "Autograd")
torch.library.register_vmap("narrowgemm::_depend", _depend_in_vmap, lib=_library)
depend = torch.ops.narrowgemm._depend.default


def assign(output: Tensor, value: Tensor) -> None:
    """Copy under a transform, whose inputs need not include the tensor that `output` came from."""
    functorch = torch._C._functorch
    if (
        not torch.compiler.is_dynamo_compiling()
        and functorch.is_functionaltensor(value)
        and not functorch.is_functionaltensor(output)
    ):
        value = functorch.get_unwrapped(value)
    output.copy_(value)


def forbid_derivatives(output: Tensor, sources: list[Tensor]) -> None:
    """Record that `output` now depends on `sources`, by a step that has no derivative."""
    if is_transformed():
        assign(output, depend(output, sources))
        return
    tracked = [source for source in sources if source.requires_grad]
    if not tracked or not torch.is_grad_enabled():
        return
    if torch.compiler.is_compiling():
        # The compiler cannot trace `mark_dirty`.
        output.copy_(_undifferentiable(False, output.detach(), *tracked))
    else:
        _undifferentiable(True, output, *tracked)
