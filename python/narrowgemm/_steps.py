"""Describes the step that precedes a GEMM: a norm or an activation."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._formats import either
from narrowgemm._leading import Shape, merge
from narrowgemm._operand_checks import require_tensor

# The values of `ng_function`.
FUNCTIONS = {"swiglu": 1, "gpt-oss": 2, "situ": 3, "geglu": 4, "geglu-tanh": 5, "relu2": 6}
_GPT_OSS_LIMIT = 7.0
# The members of an `ng_norm` and of an `ng_activation` that are off.
NO_NORM = (None, None, None, 0.0, False)
NO_ACTIVATION = (0, False, 0.0, 0.0, 0.0, 0.0)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise InvalidArgumentError(f"{name} is {value!r}; it should be a number")
    return float(value)


@dataclass(frozen=True, eq=False)
class RMSNorm:
    """`x / sqrt(mean(x * x) + eps) * weight` along the last dimension, for `linear` and `mlp`.

    Attributes:
        weight: `[K]`; bfloat16, float16 or float32.
        eps: Is added to the mean.
        gemma: Multiplies by `1 + weight`.
    """

    weight: Tensor
    eps: float = 1e-6
    gemma: bool = False


@dataclass(frozen=True)
class Activation:
    """An activation of a gate g and its u, with S for the sigmoid. Its name alone will often do.

    Attributes:
        name: "swiglu" is `g * S(g) * u`, and "gpt-oss" is `g * S(alpha * g) * (u + 1)`. "situ" is
            `beta * tanh(g / beta) * S(g) * linear_beta * tanh(u / linear_beta)`. "geglu" is
            `gelu(g) * u`, and "geglu-tanh" has GELU's tanh form. "relu2" is `max(u, 0) ** 2`, with
            no gate.
        limit: First holds g below it, and u within plus and minus it. By default 7 for "gpt-oss",
            and otherwise none.
        interleaved: Gates are the even elements of a row, and not its first half.
        alpha: Of "gpt-oss".
        beta: Of "situ".
        linear_beta: Of "situ". None leaves u as it is.
    """

    name: str
    limit: float | None = None
    interleaved: bool = False
    alpha: float = 1.702
    beta: float = 4.0
    linear_beta: float | None = 25.0


_BY_NAME = {name: Activation(name) for name in FUNCTIONS}


def find_activation(name: str, given: object) -> Activation:
    """Return the activation that an argument is or names, or refuse it."""
    key = given.name if isinstance(given, Activation) else given
    if not isinstance(key, str) or key not in FUNCTIONS:
        raise InvalidArgumentError(f"{name} is {key!r}; it should be {either(tuple(FUNCTIONS))}")
    return given if isinstance(given, Activation) else _BY_NAME[key]


def activation_members(activation: Activation) -> tuple[Any, ...]:
    """The members of `ng_activation`."""
    limit, linear_beta = activation.limit, activation.linear_beta
    if limit is None:
        limit = _GPT_OSS_LIMIT if activation.name == "gpt-oss" else math.inf
    return (
        FUNCTIONS[activation.name],
        bool(activation.interleaved),
        _number("limit", limit),
        _number("alpha", activation.alpha),
        _number("beta", activation.beta),
        math.inf if linear_beta is None else _number("linear_beta", linear_beta),
    )


def norm_members(
    norm: RMSNorm | None, x: Tensor, residual: Tensor | None, leading: Shape | None
) -> tuple[Any, ...]:
    """The members of `ng_norm` for a merged `x`. The third is a new tensor for the sum, or None."""
    if norm is None:
        require_no_residual(residual)
        return NO_NORM
    require_tensor("the norm's weight", norm.weight)
    total = None
    if residual is not None:
        require_tensor("residual", residual)
        residual = residual if leading is None else merge("residual", residual, leading)
        total = x.new_empty(x.shape)
    return norm.weight, residual, total, _number("eps", norm.eps), bool(norm.gemma)


def require_no_residual(residual: Tensor | None) -> None:
    """For a call without a norm."""
    if residual is not None:
        raise InvalidArgumentError(
            "residual is given; it is added before a norm, and there is none. To add it to the "
            "result, pass it as addend"
        )
