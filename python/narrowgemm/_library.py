"""Loads the two shared libraries, and declares the part of the C API that is not an operation."""

import ctypes
from ctypes import POINTER, c_char, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from narrowgemm._errors import BY_STATUS

CPU = -1

LogHandler = ctypes.CFUNCTYPE(None, c_int32, c_char_p)
Visitor = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, c_double, c_char_p)


class _Sized(ctypes.Structure):
    """A struct that begins with its own size."""

    def __init__(self, **members: object) -> None:
        super().__init__(size=ctypes.sizeof(self), **members)


class CDeviceInfo(_Sized):
    """`ng_device_info`."""

    _fields_ = (
        ("size", c_size_t),
        ("name", c_char * 64),
        ("capability", c_int32),
        ("sm_count", c_int32),
        ("shared_bytes_per_block", c_int32),
        ("shared_bytes_per_sm", c_int32),
        ("clock_mhz", c_int32),
        ("memory_gb_per_s", c_int32),
        ("clusters", c_int32 * 8),
        ("nvfp4_checked", c_int32),
    )


class CKernelInfo(_Sized):
    """`ng_kernel_info`."""

    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("operations", c_char_p),
        ("formats", c_char_p),
        ("requirements", c_char_p),
        ("tags", c_char_p),
        ("min_capability", c_int32),
        ("max_capability", c_int32),
        ("priority", c_int32),
        ("built", c_int32),
    )


class CPlan(_Sized):
    """`ng_plan`."""

    _fields_ = (
        ("size", c_size_t),
        ("device", POINTER(CDeviceInfo)),
        ("visit", Visitor),
        ("context", c_void_p),
        ("label", c_char * 128),
        ("scratch_bytes", c_size_t),
    )


def _locate(name: str) -> str:
    path = Path(__file__).with_name(name)
    if not path.exists():
        raise ImportError(f"{path} is missing: run `make build`, or install narrowgemm with pip")
    return str(path)


def _declare(function: Any, result: type | None, *arguments: type) -> None:
    function.restype = result
    function.argtypes = arguments


if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 10):
    raise ImportError(f"narrowgemm needs torch 2.10 or later, and this is {torch.__version__}")

core = ctypes.CDLL(_locate("libnarrowgemm.so"))
_declare(core.ng_last_error, c_char_p)
_declare(core.ng_version, c_char_p)
_declare(core.ng_cuda_architectures, c_char_p)
_declare(core.ng_describe_device, c_int32, c_int32, POINTER(CDeviceInfo))
_declare(core.ng_describe_model, c_int32, c_char_p, POINTER(CDeviceInfo))
_declare(core.ng_kernel_count, c_int32)
_declare(core.ng_describe_kernel, c_int32, c_int32, POINTER(CKernelInfo))
_declare(core.ng_set_option, c_int32, c_int32, c_int64)
_declare(core.ng_get_option, c_int32, c_int32, POINTER(c_int64))
_declare(core.ng_set_forced_kernels, c_int32, c_char_p)
_declare(core.ng_get_forced_kernels, c_char_p)
_declare(core.ng_set_nvfp4_checked, c_int32, c_int32, c_int32)
_declare(core.ng_set_log_handler, None, LogHandler, c_int32)

_binding_path = _locate("libnarrowgemm_torch.so")
torch.ops.load_library(_binding_path)
binding = ctypes.PyDLL(_binding_path)
_declare(binding.ng_torch_divert, c_void_p, POINTER(CPlan))
_declare(binding.ng_torch_take_failure, c_int32)
for _name in ("ng_torch_eager_function", "ng_torch_eager_layer"):
    if hasattr(binding, _name):
        _declare(getattr(binding, _name), ctypes.py_object, c_char_p, ctypes.py_object)


def check(status: int) -> None:
    """Raise the library's message if a call of the C API failed."""
    if status != 0:
        raise BY_STATUS[status](core.ng_last_error().decode(errors="replace"))
