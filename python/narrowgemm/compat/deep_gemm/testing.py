"""What DeepGEMM's tests use to compare, count and time."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from narrowgemm._registry import device_info
from narrowgemm.compat.deep_gemm._kineto import bench_kineto
from narrowgemm.compat.deep_gemm._runtime import current_gpu

__all__ = ["bench_kineto", "calc_diff", "count_bytes", "get_arch_major", "ignore_env"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


def calc_diff(x: Tensor, y: Tensor) -> Tensor | float:
    """Return sum((x - y)^2) / sum(x^2 + y^2) in FP64, or 0.0 if both are all zero.

    One figure for the whole tensor can hide wrong elements, and even a wrong row.
    """
    x, y = x.double(), y.double()
    energy = (x.square() + y.square()).sum()
    return 0.0 if energy == 0 else (x - y).square().sum() / energy


def count_bytes(*tensors: Tensor | Sequence[Any] | None) -> int:
    """Return the size of all elements of these tensors, which may be in tuples and lists."""
    given = (each for each in tensors if each is not None)
    return sum(each.nbytes if isinstance(each, Tensor) else count_bytes(*each) for each in given)


def get_arch_major() -> int:
    """Return the current GPU's major compute capability, or without one an H100's 9."""
    return device_info(current_gpu()).capability // 10


def ignore_env(
    name: str, condition: Callable[[], object]
) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Make a function run without the environment variable `name`, whenever `condition()` holds."""

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            with contextlib.ExitStack() as stack:
                if condition() and name in os.environ:
                    stack.callback(os.environ.update, {name: os.environ.pop(name)})
                return function(*args, **kwargs)

        return call

    return decorate
