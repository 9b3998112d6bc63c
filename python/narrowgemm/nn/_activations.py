"""Finds which of the kernels' activations a function is, by trying it on numbers."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm._fused import activate
from narrowgemm._steps import Activation

Function = Callable[[Tensor], Tensor]

# Small inputs tell GELU's two forms apart, and large ones reveal a clamp. Each has the absolute
# error that float32 leaves in GELU's tail.
_RANGES = ((4.0, 2e-5), (3e4, 3e-2))
_SAMPLES = 1024


def identify(function: Function, width: int, owner: object = None) -> Activation | None:
    """Return the activation that gives the same results on `[T, width]`, if there is one.

    Args:
        function: Takes the first GEMM's output.
        width: Of that output.
        owner: Among whose attributes any limit or other constant would be.
    """
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        random, shape = torch.Generator().manual_seed(0), (_SAMPLES // width + 1, width)
        unit = torch.rand(shape, generator=random, dtype=torch.float32) * 2 - 1
        probes = [unit * _RANGES[0][0], unit.sign() * _RANGES[1][0] ** unit.abs()]
        try:
            results = [function(probe.clone()).float() for probe in probes]
        except Exception:  # It needs another device, or something that only its model has.
            return None
        if results[0].shape not in (shape, (shape[0], width / 2)):
            return None
        is_gated = results[0].shape != shape
        for candidate in _candidates(_constants(owner)) if is_gated else [Activation("relu2")]:
            if all(
                torch.allclose(activate(probe, candidate), result, 1e-4, error)
                for probe, result, (_, error) in zip(probes, results, _RANGES, strict=True)
            ):
                return candidate
    return None


def _constants(owner: object) -> list[float]:
    holders = owner.modules() if isinstance(owner, Module) else [owner]
    values = (x for holder in holders for x in getattr(holder, "__dict__", {}).values())
    return sorted({float(x) for x in values if type(x) in (int, float) and 0 < x < _RANGES[1][0]})


def _candidates(constants: list[float]) -> Iterator[Activation]:
    for interleaved, limit in itertools.product((False, True), (None, *constants)):
        for name in ("swiglu", "geglu-tanh", "geglu", "gpt-oss"):
            yield Activation(name, limit, interleaved)
        for alpha in constants:
            yield Activation("gpt-oss", limit, interleaved, alpha)
    for beta, linear_beta in itertools.product(constants, (None, *constants)):
        yield Activation("situ", beta=beta, linear_beta=linear_beta)
