"""Under --force, lets vLLM build layers for which it has no kernel of its own, as on the CPU.

Its error then waits until it is clear that we do not take the layer.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NoReturn

_PACKAGE = "vllm.model_executor.layers.quantization"
_COMPRESSED = "compressed_tensors.{}.compressed_tensors_{}"
_NAMES = (
    "auto_awq",
    "auto_gptq",
    "fp8",
    "modelopt",
    "mxfp4",
    _COMPRESSED.format("schemes", "w8a8_fp8"),
    _COMPRESSED.format("schemes", "w4a4_nvfp4"),
    _COMPRESSED.format("schemes", "w4a4_mxfp4"),
    _COMPRESSED.format("schemes", "w8a8_mxfp8"),
    _COMPRESSED.format("compressed_tensors_moe", "moe_w8a8_mxfp8"),
    _COMPRESSED.format("compressed_tensors_moe", "moe_wna16"),
    _COMPRESSED.format("compressed_tensors_moe", "moe_w8a8_fp8"),
    _COMPRESSED.format("compressed_tensors_moe", "moe_w4a4_nvfp4"),
)
MODULES = tuple(f"{_PACKAGE}.{name}" for name in _NAMES)
_FORMATS = ("fp8", "nvfp4", "mxfp4", "mxfp8")
_LINEAR_CHOOSERS = tuple(f"init_{format}_linear_kernel" for format in _FORMATS)
_EXPERT_CHOOSERS = tuple(
    f"select_{format}_moe_backend" for format in (*_FORMATS, "wna16", "deepseek_v4_mxfp4")
)


class Absent:
    """A subclass with an `error` stands for a linear kernel, or for a class of experts."""

    error: Exception

    @staticmethod
    def input_quant_key() -> None:
        return None

    @staticmethod
    def is_monolithic() -> bool:
        return False

    @classmethod
    def fail(cls, refusal: str) -> NoReturn:
        raise type(cls.error)(f"{cls.error}\nnarrowgemm cannot take the layer: {refusal}")


def _deferring(choose: Callable[..., Any], gives_pair: bool) -> Callable[..., Any]:
    @functools.wraps(choose)
    def choose_or_defer(*args: Any, **kwargs: Any) -> Any:
        try:
            return choose(*args, **kwargs)
        except (ValueError, NotImplementedError) as error:
            absent = type("Absent", (Absent,), {"error": error})
            return (None, absent) if gives_pair else absent

    return choose_or_defer


def install() -> None:
    """Wrap vLLM's choice of kernel in the methods that we know."""
    for module in map(importlib.import_module, MODULES):
        for chooser in (*_LINEAR_CHOOSERS, *_EXPERT_CHOOSERS):
            if choose := getattr(module, chooser, None):
                setattr(module, chooser, _deferring(choose, chooser in _EXPERT_CHOOSERS))


def require_kernel(method: object, refusal: str) -> None:
    """Raise vLLM's error, if it has no kernel for a layer that we leave to it."""
    for value in vars(method).values():
        if isinstance(value, type) and issubclass(value, Absent):
            value.fail(refusal)
