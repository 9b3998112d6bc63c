"""How SGLang describes a kernel."""

import enum
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


class KernelBackend(str, enum.Enum):
    """SGLang's kinds of implementation. Here they are only keys."""

    TORCH = "torch"
    TRITON = "triton"
    CUDA_JIT = "cuda_jit"
    CUDA_AOT = "cuda_aot"
    CUTE_DSL = "cute_dsl"
    FLASHINFER = "flashinfer"
    DEEPGEMM = "deepgemm"


@dataclass(frozen=True)
class PlatformInfo:
    """A machine: `device_type` is "cpu", "cuda" or "hip"."""

    device_type: str = "cpu"
    cuda_arch_major: int | None = None
    cuda_arch_minor: int | None = None

    @classmethod
    def detect(cls) -> "PlatformInfo":
        """Describe the current device. A GPU that does not answer counts as absent."""
        try:
            if not torch.cuda.is_available():
                return cls()
            if torch.version.hip:
                return cls("hip")
            return cls("cuda", *torch.cuda.get_device_capability())
        except Exception:  # A broken driver fails in many ways.
            return cls()


@dataclass(frozen=True)
class CapabilityRequirement:
    """What a kernel needs. The bounds are inclusive `(major, minor)`, and apply on CUDA alone."""

    requires_cuda: bool = False
    requires_hip: bool = False
    min_cuda_arch: tuple[int, int] | None = None
    max_cuda_arch: tuple[int, int] | None = None

    def _holds_on(self, platform: PlatformInfo) -> bool:
        on_cuda, on_hip = platform.device_type == "cuda", platform.device_type == "hip"
        if (self.requires_cuda and not on_cuda) or (self.requires_hip and not on_hip):
            return False
        if not on_cuda or platform.cuda_arch_major is None:
            return True
        arch = (platform.cuda_arch_major, platform.cuda_arch_minor or 0)
        return (self.min_cuda_arch or arch) <= arch <= (self.max_cuda_arch or arch)


@dataclass(frozen=True)
class FormatSignature:
    """Notes on a kernel's tensors, which nothing enforces."""

    supported_dtypes: tuple[str, ...] = ()
    in_place: bool = False
    description: str = ""


@dataclass(frozen=True)
class KernelSpec:
    """One back end of the op "group.name", whose function is at "module:attribute"."""

    op: str
    backend: KernelBackend
    target: str
    capability: CapabilityRequirement = CapabilityRequirement()
    format_signature: FormatSignature = FormatSignature()
    description: str = ""

    @property
    def group(self) -> str:
        """The part of `op` before its first dot."""
        return self.op.partition(".")[0]

    @property
    def name(self) -> str:
        """The rest of `op`."""
        return self.op.split(".", 1)[-1]

    def is_available(self, platform: PlatformInfo) -> bool:
        """Return whether `platform` meets the spec's `capability`."""
        return self.capability._holds_on(platform)

    def load(self) -> Callable[..., Any]:
        """Import the target. `ImportError` and `AttributeError` pass through."""
        parts = self.target.split(":")
        if len(parts) != 2 or not all(parts):
            raise ValueError(f"target is {self.target!r}; it should be 'module:attribute'")
        module, attribute = parts
        found: Any = functools.reduce(
            getattr, attribute.split("."), importlib.import_module(module)
        )
        function: Callable[..., Any] = found
        return function
