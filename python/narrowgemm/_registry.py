"""The kernels, and the devices that they are planned for."""

from dataclasses import dataclass

import torch

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._library import CPU, CDeviceInfo, CKernelInfo, check, core

Device = torch.device | str | int


@dataclass(frozen=True)
class KernelInfo:
    """What a kernel declares to the planner.

    Capabilities are 90 for 9.0, and 0 for the CPU. The planner takes the highest priority, and
    among equals the least estimated time. `built` says whether this build holds the kernel's code.
    """

    name: str
    operations: tuple[str, ...]
    formats: str
    requirements: str
    tags: tuple[str, ...]
    min_capability: int
    max_capability: int
    priority: int
    built: bool


@dataclass(frozen=True)
class DeviceInfo:
    """All that the planner knows of a device.

    `capability` is 90 for 9.0, and 0 for the CPU. `clusters[i]` counts the clusters of `i + 1`
    blocks that run at once. `nvfp4_checked` says that the NVFP4 kernel of SM120 has passed its
    known-answer check on this device.
    """

    name: str
    capability: int
    sm_count: int
    shared_bytes_per_block: int
    shared_bytes_per_sm: int
    clock_mhz: int
    memory_gb_per_s: int
    clusters: tuple[int, ...]
    nvfp4_checked: bool


def _kernel(index: int) -> KernelInfo:
    info = CKernelInfo()
    check(core.ng_describe_kernel(index, info))
    return KernelInfo(
        name=info.name.decode(),
        operations=tuple(info.operations.decode().split()),
        formats=info.formats.decode(),
        requirements=info.requirements.decode(),
        tags=tuple(info.tags.decode().split()),
        min_capability=info.min_capability,
        max_capability=info.max_capability,
        priority=info.priority,
        built=bool(info.built),
    )


def kernels(operation: str | None = None) -> list[KernelInfo]:
    """List the kernels of one operation, such as "fp8_block_gemm", or of all."""
    every = [_kernel(index) for index in range(core.ng_kernel_count())]
    chosen = [kernel for kernel in every if operation in (None, *kernel.operations)]
    if not chosen:
        known = ", ".join(sorted({name for kernel in every for name in kernel.operations}))
        raise InvalidArgumentError(f"operation is {operation!r}; it should be one of {known}")
    return chosen


def cuda_architectures() -> tuple[str, ...]:
    """The GPU architectures compiled in, such as ("80", "90a"). Empty in a CPU-only build."""
    return tuple(core.ng_cuda_architectures().decode().split())


def _ordinal(device: torch.device) -> int:
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise InvalidArgumentError(
            f"device is {device}; it should be the CPU, CUDA or a card's model"
        )
    if device.index is not None:
        return device.index
    return torch.cuda.current_device() if torch.cuda.is_available() else 0


def describe(device: Device) -> CDeviceInfo:
    """`device_info` as the C API's struct."""
    info = CDeviceInfo()
    if isinstance(device, str) and device.partition(":")[0] not in ("cpu", "cuda"):
        check(core.ng_describe_model(device.encode(), info))
    else:
        present = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        check(core.ng_describe_device(_ordinal(present), info))
    return info


def device_info(device: Device) -> DeviceInfo:
    """Describe a device of this machine ("cpu", "cuda:1", 1), or a model of card ("h100")."""
    info = describe(device)
    return DeviceInfo(
        name=info.name.decode(),
        capability=info.capability,
        sm_count=info.sm_count,
        shared_bytes_per_block=info.shared_bytes_per_block,
        shared_bytes_per_sm=info.shared_bytes_per_sm,
        clock_mhz=info.clock_mhz,
        memory_gb_per_s=info.memory_gb_per_s,
        clusters=tuple(info.clusters),
        nvfp4_checked=bool(info.nvfp4_checked),
    )
