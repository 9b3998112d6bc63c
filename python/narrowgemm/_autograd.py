"""Makes a backward pass through an operation an error, since skipping it would be wrong."""

from typing import Any, NoReturn

import torch
from torch import Tensor


def _refuse(grad: Tensor) -> NoReturn:
    raise RuntimeError(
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


def forbid_backward(output: Tensor, sources: list[Tensor]) -> None:
    """Record that `output` now depends on `sources`, by a step that has no gradient."""
    apply: Any = _Undifferentiable.apply
    if torch.compiler.is_compiling():
        # The compiler cannot trace `mark_dirty`.
        output.copy_(apply(False, output.detach(), *sources))
    else:
        apply(True, output, *sources)
