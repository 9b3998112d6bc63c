"""Asks a library for its plans of the benchmark's shapes, on GPUs that need not be present.

It goes through the C API, since two builds of the Python package cannot share a process.
"""

import ctypes
import itertools
from collections.abc import Iterator
from ctypes import c_char, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

TOKENS = (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
SHAPES = (
    *((2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168)),
    *((7168, 2048), (6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288), (2560, 8192)),
    *((8192, 2048), (14336, 8192), (8192, 7168), (256, 7168), (128256, 4096)),
)
# Groups, and the mean rows of one.
_GROUPINGS = ((8, 4096), (32, 256), (32, 64), (32, 4), (32, 20), (32, 192), (6, 1024))
# Experts, hidden size and intermediate size.
_EXPERT_LAYERS = ((256, 7168, 2048), (128, 2048, 768))
# K, N and slices.
_LORA_LAYERS = ((4096, 6144, 3), (4096, 28672, 2), (14336, 4096, 1))
_F32, _BF16, _E4M3, _I32, _U8 = 1, 3, 4, 5, 7
_CPU = -1

_Visitor = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, c_double, c_char_p)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("device", c_int32),
        ("ndim", c_int32),
        ("shape", c_int64 * 4),
        ("strides", c_int64 * 4),
    )


class _Plan(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_void_p),
        ("visit", _Visitor),
        ("context", c_void_p),
        ("label", c_char * 128),
        ("scratch_bytes", c_size_t),
    )


class _DeviceInfo(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("name", c_char * 64), ("figures", c_int32 * 15))


_ABSENT, _NULL = _Tensor(), c_void_p()
# A plan reads no data. The tensors lie far apart, since an output may not overlap an input.
_addresses = itertools.count(1 << 40, 1 << 34)


def _tensor(dtype: int, *shape: int, column_major: bool = False) -> _Tensor:
    tensor = _Tensor(next(_addresses), dtype, _CPU, len(shape), shape)
    order = list(reversed(range(len(shape))))
    if column_major:
        order[:2] = order[1], order[0]
    stride = 1
    for dim in order:
        tensor.strides[dim] = stride
        stride *= _up(shape[dim], 4) * 4 if column_major and dim == order[0] else shape[dim]
    return tensor


def _up(size: int, block: int = 128) -> int:
    return -(-size // block)


def _struct(*members: Any) -> ctypes.Structure:
    """Lay out members in order. A plain number is an `int32_t`."""
    values = [c_int32(each) if isinstance(each, int) else each for each in members]
    fields = [(f"member{i}", type(each)) for i, each in enumerate(values)]
    made: ctypes.Structure = type("Struct", (ctypes.Structure,), {"_fields_": fields})(*values)
    return made


_Call = tuple[str, str, tuple[Any, ...]]


def _block_weights(n: int, k: int, *groups: int) -> tuple[_Tensor, _Tensor]:
    return _tensor(_E4M3, *groups, n, k), _tensor(_F32, *groups, _up(n), _up(k))


def _block_tokens(k: int, *rows: int) -> tuple[_Tensor, _Tensor]:
    return _tensor(_E4M3, *rows, k), _tensor(_F32, *rows, _up(k), column_major=True)


def _nvfp4(rows: int, k: int) -> tuple[_Tensor, _Tensor]:
    return _tensor(_U8, rows, k // 2), _tensor(_U8, _up(rows) * 128, k // 16)


def _dense_calls() -> Iterator[_Call]:
    for (n, k), m in itertools.product(SHAPES, TOKENS):
        size, out, wide = f"{m}x{n}x{k}", _tensor(_BF16, m, n), _tensor(_BF16, m, k)
        block = *_block_tokens(k, m), *_block_weights(n, k)
        yield "fp8_block_gemm", size, (*block, _ABSENT, _ABSENT, out, _NULL, 0, 0)
        scaled = _tensor(_E4M3, m, k), _tensor(_F32, m), _tensor(_E4M3, n, k), _tensor(_F32, n)
        yield "fp8_scaled_gemm", size, (*scaled, _ABSENT, out, 0)
        yield "fp8_scaled_gemm", f"{size} fast", (*scaled, _ABSENT, out, 1)
        yield "gemm", size, (wide, _tensor(_BF16, n, k), _ABSENT, out)
        for mode, x in (("W4A4", _nvfp4(m, k)), ("W4A16", (wide, _ABSENT))):
            rest = _tensor(_F32, 1), _ABSENT, out, _NULL, 0, 0
            yield "nvfp4_gemm", f"{size} {mode}", (*x, *_nvfp4(n, k), *rest)


def _grouped_calls() -> Iterator[_Call]:
    for (n, k), (groups, mean) in itertools.product(((4096, 7168), (7168, 2048)), _GROUPINGS):
        w, each, padded = _block_weights(n, k, groups), _tensor(_I32, groups), _up(mean) * 128
        layouts = (
            ("offsets", (groups * mean,), (each, _ABSENT, _ABSENT), mean),
            ("counts", (groups, max(padded, 2048)), (_ABSENT, each, _ABSENT), mean),
            ("indices", (groups * padded,), (_ABSENT, _ABSENT, _tensor(_I32, groups * padded)), 0),
        )
        for layout, rows, index, hint in layouts:
            members = *_block_tokens(k, *rows), *w, *index, _tensor(_BF16, *rows, n), 0, 0, hint
            yield "fp8_grouped_gemm", f"{groups} of {mean}x{n}x{k} by {layout}", members
    for (experts, hidden, inner), m in itertools.product(_EXPERT_LAYERS, (*TOKENS, 512)):
        routed = _tensor(_BF16, m, hidden), _tensor(_I32, m, 8), _tensor(_F32, m, 8)
        up, down = (
            _block_weights(2 * inner, hidden, experts),
            _block_weights(hidden, inner, experts),
        )
        out = _tensor(_BF16, m, hidden)
        yield "fp8_experts", f"{m} tokens, {experts} experts", (*routed, *up, *down, out, 0, 0)


def _quantizer_calls() -> Iterator[_Call]:
    for n, k in ((7168, 16384), (4096, 7168), (7168, 2048)):
        x, codes = _tensor(_BF16, n, k), _tensor(_E4M3, n, k)
        for granularity, (name, rows) in enumerate((("block", _up(n)), ("group", n))):
            scale = _tensor(_F32, rows, _up(k))
            yield "quantize_fp8", f"{n}x{k} by {name}", (x, codes, scale, granularity, 128, 0, 0)
        yield "quantize_nvfp4", f"{n}x{k}", (x, _tensor(_F32, 1), *_nvfp4(n, k), 0)


def _lora_calls() -> Iterator[_Call]:
    for (k, n, slices), rank, m in itertools.product(_LORA_LAYERS, (16, 64), (1, 32, 128, 4096)):
        slots = 8 if m == 4096 else max(m // 4, 1)
        starts, each = _tensor(_I32, slots + 1), _tensor(_I32, slots)
        batch = _struct(starts, _ABSENT, each, each, _ABSENT, slots)
        size, shrunk = f"{m}x{n}x{k} rank {rank}", _tensor(_BF16, m, slices * rank)
        a, b = _tensor(_BF16, slots, slices * rank, k), _tensor(_BF16, slots, n, rank)
        yield "lora_shrink", size, (_tensor(_BF16, m, k), a, shrunk, batch, slices)
        rest = _tensor(_F32, slots), _ABSENT, batch, slices
        yield "lora_expand", size, (shrunk, b, _tensor(_BF16, m, n), *rest)


class Plan(NamedTuple):
    """The chosen label or the refusal, the workspace, and each candidate's estimated time."""

    choice: str
    workspace_bytes: int
    estimates: dict[str, float]


class Library:
    """One build of libnarrowgemm.so."""

    def __init__(self, path: Path) -> None:
        self._c = ctypes.CDLL(str(path.resolve()))
        self._c.ng_last_error.restype = self._c.ng_cuda_architectures.restype = c_char_p

    def architectures(self) -> list[str]:
        """Return the architectures that are compiled in."""
        return str(self._c.ng_cuda_architectures().decode()).split()

    def models(self) -> list[str]:
        """Return the GPUs that the library describes, which it lists in a refusal."""
        self._c.ng_describe_model(b"", ctypes.byref(_DeviceInfo(ctypes.sizeof(_DeviceInfo))))
        return self._error().partition("one of ")[2].split(", ")

    def plans(self, model: str) -> dict[str, Plan]:
        """Plan every problem for one GPU."""
        device = _DeviceInfo(ctypes.sizeof(_DeviceInfo))
        if self._c.ng_describe_model(model.encode(), ctypes.byref(device)):
            raise ValueError(self._error())
        calls = *_dense_calls(), *_grouped_calls(), *_quantizer_calls(), *_lora_calls()
        return {f"{name} {size}": self._plan(name, args, device) for name, size, args in calls}

    def _plan(self, operation: str, members: tuple[Any, ...], device: _DeviceInfo) -> Plan:
        estimates = {}

        def visit(_context: object, label: bytes, us: float, refusal: bytes | None) -> None:
            if refusal is None:
                estimates[label.decode()] = round(us, 3)

        args = _struct(c_size_t(), *members)
        args.member0 = ctypes.sizeof(args)
        plan = _Plan(ctypes.sizeof(_Plan), ctypes.addressof(device), _Visitor(visit))
        if self._c[f"ng_{operation}_plan"](ctypes.byref(args), None, ctypes.byref(plan)):
            return Plan(f"refused: {self._error()}", 0, {})
        return Plan(plan.label.decode(), plan.scratch_bytes, estimates)

    def _error(self) -> str:
        return str(self._c.ng_last_error().decode())
