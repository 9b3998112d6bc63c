"""From a layer's adapters to the arguments of its operator.

An engine's back end passes `Factors` and `Segments` over the engine's own tensors, where a user
passes pools and a plan.
"""

from typing import Any

from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._lora import Factors, LoraPlan, Segments, check_adapters, plan_for
from narrowgemm._lora_pool import ExpertLoraPool, LoraPool, Pool

_NO_POOL = (None,) * 9 + (0,)
_NO_EXPERT_POOL = (None,) * 4


def _factors(adapters: object, kind: type[Pool], pools: dict[str, Any]) -> list[Factors | None]:
    given = [name for name, pool in pools.items() if pool is not None]
    if not given:
        raise InvalidArgumentError(f"adapters is given; so should {' or '.join(pools)} be")
    if adapters is None:
        raise InvalidArgumentError(f"{given[0]} is given; so should adapters be, each token's slot")
    for name in given:
        if not isinstance(pools[name], (kind, Factors)):
            raise InvalidArgumentError(
                f"{name} is of type {type(pools[name]).__name__}; it should be of {kind.__name__}"
            )
    return [pool._factors if isinstance(pool, Pool) else pool for pool in pools.values()]


def _check_tokens(adapters: Tensor, x: Tensor) -> None:
    if adapters.shape != x.shape[:-1]:
        raise InvalidArgumentError(
            f"adapters has shape {list(adapters.shape)}; it should be {list(x.shape[:-1])}, "
            "with a slot for each token of x"
        )


def lora_members(x: Tensor, adapters: Any, **pools: LoraPool | None) -> tuple[Any, ...]:
    """The members of an `ng_lora` for each pool. `x` has its leading dimensions."""
    members: tuple[Any, ...] = ()
    for pool in _factors(adapters, LoraPool, pools):
        if pool is None:
            members += _NO_POOL
        elif isinstance(adapters, Segments):
            members += (*pool, *adapters)
        else:
            adapters = plan_for(adapters, pool.a.shape[0])
            _check_tokens(adapters._adapters, x)
            members += (*pool, *adapters._segments)
    return members


def expert_lora_members(
    x: Tensor, adapters: Any, **pools: ExpertLoraPool | None
) -> tuple[Any, ...]:
    """Each token's slot, and the members of an `ng_expert_lora` for each pool."""
    factors = _factors(adapters, ExpertLoraPool, pools)
    slots = adapters._adapters if isinstance(adapters, LoraPlan) else adapters
    check_adapters(slots)
    _check_tokens(slots, x)
    members: tuple[Any, ...] = (slots.flatten(),)
    for pool in factors:
        members += _NO_EXPERT_POOL if pool is None else (pool.a, pool.b, pool.scalings, pool.ranks)
    return members
