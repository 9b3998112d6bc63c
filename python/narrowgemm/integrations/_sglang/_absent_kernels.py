"""Under --force, lets SGLang load checkpoints that it cannot run itself.

They are MXFP8 before Blackwell, and compressed-tensors' INT4 experts with zero points. If we then
leave such a layer, the load or the first call fails.
"""

import functools
from typing import Any

from torch import Tensor

from narrowgemm.integrations import _environment
from narrowgemm.integrations._routing import Function

_QUANTIZATION = "sglang.srt.layers.quantization"
_SCHEMES = f"{_QUANTIZATION}.compressed_tensors.schemes"
_ZERO_POINTS = ("w13_weight_zero_point", "w2_weight_zero_point")
_TRANSPOSED = "_narrowgemm_transposes_zero_points"
_AMPERE = 80


def _is_wanted() -> bool:
    from sglang.srt.runtime_context import get_platform

    return _environment.is_forced() and not get_platform().is_blackwell


def _least_capability(original: Function, *args: Any) -> int:
    needed: int = original(*args)
    return min(needed, _AMPERE) if _is_wanted() else needed


def _without_a_kernel(original: Function, scheme: Any, *args: Any, **kwargs: Any) -> None:
    try:
        original(scheme, *args, **kwargs)
    except NotImplementedError as error:
        if not _is_wanted():
            raise
        scheme.use_native = True
        scheme.w8a8_mxfp8_linear = functools.partial(_fail, str(error))


def _fail(message: str, **arguments: object) -> None:
    raise NotImplementedError(message)


def _load_transposed(load: Function, parameter: Any, stored: Tensor, *args: Any, **kw: Any) -> Any:
    return load(parameter, stored.mT, *args, **kw)


def _transpose_zero_points(original: Function, scheme: Any, layer: Any, **arguments: Any) -> None:
    """SGLang transposes the codes and the scales, but expects zero points as AWQ stores them."""
    original(scheme, layer, **arguments)
    if _is_wanted() and not scheme.sym and type(scheme).__name__ == "CompressedTensorsWNA16MoE":
        setattr(layer, _TRANSPOSED, True)
        for parameter in (getattr(layer, name) for name in _ZERO_POINTS):
            parameter.weight_loader = functools.partial(_load_transposed, parameter.weight_loader)


def has_our_zero_points(layer: Any) -> bool:
    """Whether the experts' zero points are loaded as we read them, and SGLang would not."""
    return hasattr(layer, _TRANSPOSED)


def _keep_triton(original: Function, view: Any) -> Any:
    """For MXFP8 SGLang picks an expert runner of Blackwell's, on any GPU."""
    changes = original(view)
    is_its_choice = view.quantization == "mxfp8" and view.moe_runner_backend == "auto"
    if is_its_choice and _is_wanted():
        changes = {name: each for name, each in changes.items() if name != "moe_runner_backend"}
    return changes


ARGUMENT_HOOKS = {
    "sglang.srt.arg_groups.overrides:_moe_runner_backend_quant_constraints": _keep_triton,
}
LAYER_HOOKS: dict[str, Function] = {
    f"{_QUANTIZATION}.fp8:Fp8Config.get_min_capability": _least_capability,
    f"{_SCHEMES}:CompressedTensorsW8A8MXFp8.get_min_capability": _least_capability,
    f"{_SCHEMES}:CompressedTensorsW8A8MXFp8.__init__": _without_a_kernel,
    f"{_SCHEMES}:CompressedTensorsWNA16MoE.create_weights": _transpose_zero_points,
}
