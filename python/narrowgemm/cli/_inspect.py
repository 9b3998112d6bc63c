"""`narrowgemm info` and `narrowgemm explain`."""

from typing import Annotated

import torch
import typer

import narrowgemm as ng
from narrowgemm.bench._environment import pick_device
from narrowgemm.bench._tables import Table
from narrowgemm.cli._output import show

_MAX_SIZE = 2**31 - 1


def describe_build() -> str:
    """Return the version and what it was built for."""
    architectures = " ".join(ng.cuda_architectures())
    build = f"CUDA architectures {architectures}" if architectures else "the CPU only"
    return f"narrowgemm {ng.__version__}, built for {build}; torch {torch.__version__}"


def info() -> None:
    """Show this build, the devices present and the kernels."""
    typer.echo(describe_build())

    architectures = ng.cuda_architectures()
    names = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    devices = {name: ng.device_info(name) for name in names if architectures or name == "cpu"}
    rows = [[name, device.name, describe_resources(device)] for name, device in devices.items()]
    show(Table("Devices", ["device", "name", "resources"], rows))

    rows = []
    for kernel in ng.kernels():
        served = [
            name
            for name, device in devices.items()
            if kernel.min_capability <= device.capability <= kernel.max_capability
        ]
        runs_on = (" ".join(served) or "no device here") if kernel.built else "not built"
        rows.append([kernel.name, " ".join(kernel.operations), str(kernel.priority), runs_on])
    show(Table("Kernels", ["kernel", "operations", "priority", "runs on"], rows))


def describe_resources(device: ng.DeviceInfo) -> str:
    """Return what a device computes with."""
    if not device.capability:
        return f"{torch.get_num_threads()} threads"
    return (
        f"capability {device.capability / 10}, {device.sm_count} SMs at {device.clock_mhz} MHz,"
        f" {device.shared_bytes_per_sm >> 10} KiB shared by each, {device.memory_gb_per_s} GB/s"
    )


def explain(
    m: Annotated[int, typer.Argument(min=0, max=_MAX_SIZE, help="Tokens.")],
    n: Annotated[int, typer.Argument(min=0, max=_MAX_SIZE, help="Output channels.")],
    k: Annotated[int, typer.Argument(min=0, max=_MAX_SIZE, help="Input channels.")],
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda:N, or a card that need not be here, such as h100.")
    ] = None,
    kernel: Annotated[str | None, typer.Option(help="Force this kernel or label.")] = None,
    num_sms: Annotated[int | None, typer.Option(min=0, help="Use at most this many SMs.")] = None,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Plan in batch-invariant mode.")
    ] = False,
) -> None:
    """Show which kernel a block-scaled FP8 GEMM gets, and why not the others."""
    device = device or str(pick_device(None))
    name = ng.device_info(device).name
    # Planning touches no data, so the system never backs these tensors with memory.
    x, w = (torch.empty(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    k_blocks = -(-k // 128)
    x_scale = torch.empty(k_blocks, -(-m // 4) * 4).T[:m]
    w_scale = torch.empty(-(-n // 128), k_blocks)
    with ng.configure(num_sms=num_sms, batch_invariant=batch_invariant or None):
        plan = ng.explain(ng.fp8_block_gemm, x, x_scale, w, w_scale, kernel=kernel, device=device)
    typer.echo(f"fp8_block_gemm with M = {m}, N = {n}, K = {k} on {name}\n{plan}")
