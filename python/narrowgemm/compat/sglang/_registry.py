"""SGLang's table of kernels by op and back end, filled with its `gemm` group."""

import functools
from collections.abc import Callable
from typing import Any

from narrowgemm.compat.sglang._spec import CapabilityRequirement, KernelBackend, KernelSpec

_LORA_FUNCTIONS = (
    "chunked_embedding_lora_a_forward",
    "chunked_sgmv_lora_expand_forward",
    "chunked_sgmv_lora_shrink_forward",
    "embedding_lora_a_fwd",
    "gate_up_lora_b_fwd",
    "qkv_lora_b_fwd",
    "sgemm_lora_a_fwd",
    "sgemm_lora_b_fwd",
    "step_a_q_fwd",
    "step_a_v_fwd",
    "step_b_q_fwd",
    "step_b_v_fwd",
)


class KernelRegistry:
    """At most one spec for each op and back end."""

    def __init__(self) -> None:
        self._specs: dict[str, dict[KernelBackend, KernelSpec]] = {}

    def register(self, spec: KernelSpec) -> KernelSpec:
        """Add `spec` in place of any for the same op and back end, and return it."""
        self._specs.setdefault(spec.op, {})[spec.backend] = spec
        return spec

    def get(self, op: str) -> list[KernelSpec]:
        """Return an op's specs; none if it is unknown."""
        return list(self._specs.get(op, {}).values())

    def get_backend(self, op: str, backend: KernelBackend) -> KernelSpec:
        """Return one spec, or raise `KeyError`."""
        specs = self._backends(op)
        if backend not in specs:
            raise KeyError(f"backend is {backend!r}; for {op} it should be one of {list(specs)}")
        return specs[backend]

    def has(self, op: str) -> bool:
        """Return whether the op has a spec."""
        return op in self._specs

    def ops(self) -> list[str]:
        """Return the ops' names, sorted."""
        return sorted(self._specs)

    def all_specs(self) -> list[KernelSpec]:
        """Return every spec, in the order of `ops`."""
        return [spec for op in self.ops() for spec in self.get(op)]

    def _backends(self, op: str) -> dict[KernelBackend, KernelSpec]:
        if not self.has(op):
            raise KeyError(f"op is {op!r}; it should be one of {', '.join(self.ops())}")
        return self._specs[op]


registry = KernelRegistry()


def register_kernel(spec: KernelSpec) -> KernelSpec:
    """Add `spec` to `registry`, and return it. Its target is not imported."""
    return registry.register(spec)


def select_kernel(op: str, backend: KernelBackend | None = None) -> KernelSpec:
    """Return an op's spec for `backend`, or its only one. Capability plays no part.

    Raises:
        KeyError: The op or the back end is unknown.
        ValueError: The op has several back ends, and none is named.
    """
    if backend is not None:
        return registry.get_backend(op, backend)
    specs = registry._backends(op)
    if len(specs) > 1:
        raise ValueError(f"backend is None; for {op} it should be one of {list(specs)}")
    return next(iter(specs.values()))


@functools.cache
def _load(op: str, backend: KernelBackend | None) -> Callable[..., Any]:
    return select_kernel(op, backend).load()


def get_kernel(op: str, backend: KernelBackend | None = None) -> Callable[..., Any]:
    """Return the function of `select_kernel`'s spec, which is remembered until `clear_cache`."""
    return _load(op, backend)


def clear_cache() -> None:
    """Make `get_kernel` see what has been registered since its earlier calls."""
    _load.cache_clear()


def _register_gemm_group() -> None:
    for function, backend in (
        ("fp8_scaled_mm", KernelBackend.CUDA_AOT),
        ("dsv3_fused_a_gemm", KernelBackend.CUDA_AOT),
        ("dsv3_fused_a_gemm", KernelBackend.CUDA_JIT),
        ("dsv3_router_gemm", KernelBackend.CUDA_JIT),
        *((function, KernelBackend.TRITON) for function in _LORA_FUNCTIONS),
    ):
        # The requirements are SGLang's, although every one of our functions takes CPU tensors.
        needs = CapabilityRequirement(requires_cuda=backend is KernelBackend.CUDA_JIT)
        target = f"narrowgemm.compat.sglang:{function}"
        register_kernel(KernelSpec(f"gemm.{function}", backend, target, needs))


_register_gemm_group()
