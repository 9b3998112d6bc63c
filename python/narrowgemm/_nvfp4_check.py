"""The known-answer check that stands between the planner and the SM120 kernel."""

import ctypes
import threading
import warnings

import torch
from torch import Tensor

from narrowgemm._checker import decode_nvfp4
from narrowgemm._library import CPlan, binding, check, core
from narrowgemm._log import PerformanceWarning
from narrowgemm._operation import operation
from narrowgemm._registry import cuda_architectures, device_info

_KERNEL = "sm120_nvfp4"
_TILES = (128, 32)
_LINEAR = 2
_CAPABILITIES = tuple(number for number in (120, 121) if f"{number}a" in cuda_architectures())

run_nvfp4_gemm = operation("nvfp4_gemm")

_settled: set[int] = set()
_lock = threading.Lock()


def find_fault(device: torch.device, labels: list[str]) -> str | None:
    """Run each label on a product whose every partial sum is exact, and say what is wrong."""
    rows, k = 136, 1216  # Ragged tiles, and more of K than the deepest pipeline holds.
    random = torch.Generator().manual_seed(0)

    def draw(limit: int, columns: int) -> Tensor:
        shape = (2, rows, columns)
        return torch.randint(limit, shape, generator=random, dtype=torch.uint8, device="cpu")

    # Scales from 1 to 3.5 in quarters keep every sum of magnitudes within 22 bits.
    codes, scales = draw(256, k // 2), 0x38 + 2 * draw(8, k // 16)
    values = decode_nvfp4(codes, scales)
    expected = (values[0] @ values[1].T).float()
    (x, w), (x_scale, w_scale) = codes.to(device), scales.to(device)
    for label in labels:
        out = torch.full((rows, rows), torch.nan, dtype=torch.float32, device=device)
        try:
            run_nvfp4_gemm(x, x_scale, w, w_scale, None, None, out, 1.0, _LINEAR, _LINEAR, label)
            wrong = int((out.cpu() != expected).sum())
        except RuntimeError as error:
            return f"{label} failed: {error}"
        if wrong:
            return f"{label} got {wrong} of {out.numel()} elements wrong"
    return None


def _can_run_now(device: torch.device) -> bool:
    """Not while `explain` waits for a plan, under a dispatch mode, or in a capture."""
    waiting = binding.ng_torch_divert(None)
    binding.ng_torch_divert(ctypes.cast(waiting, ctypes.POINTER(CPlan)))
    if waiting is not None or torch._C._len_torch_dispatch_stack():
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_current_stream_capturing()


def _settle(device: torch.device) -> None:
    with _lock:
        if device.index in _settled or not _can_run_now(device):
            return
        fault = None
        if device_info(device).capability in _CAPABILITIES:
            fault = find_fault(device, [f"{_KERNEL}:tokens={tokens}" for tokens in _TILES])
            check(core.ng_set_nvfp4_checked(device.index, fault is None))
        _settled.add(device.index)
    if fault is not None:
        message = f"NVFP4 products on {device} use the portable kernel, because {fault}"
        warnings.warn(message, PerformanceWarning, stacklevel=4)


def check_on_first_use(x: Tensor) -> None:
    """Make the check, which synchronises, if the device of `x` needs it and has not had it."""
    if not _CAPABILITIES or torch.compiler.is_compiling():
        return
    if x.is_cuda and x.get_device() not in _settled:
        _settle(x.device)
