"""Finds the tensors of SGLang's layers in MXFP4, MXFP8 and INT4, as they are once loaded."""

from typing import Any

from narrowgemm.integrations.backend import Weights

_PACKINGS = {
    "AWQMarlinLinearScheme": "awq",
    "AWQMoEScheme": "awq",
    "CompressedTensorsW4A16Mxfp4": "mxfp4",
    "CompressedTensorsW4A16Mxfp4MoE": "mxfp4",
    "CompressedTensorsW8A8MXFp8": "mxfp8",
    "CompressedTensorsWNA16": "compressed-tensors",
    "CompressedTensorsWNA16MoE": "gptq_v2",  # Its loader transposes each tensor.
    "GPTQMarlinLinearScheme": "gptq",
    "GPTQMarlinMoEScheme": "gptq",
    "Mxfp4FlashinferCutlassMoEMethod": "mxfp4",
    "Mxfp4MoEMethod": "mxfp4",
}
_INT4S = 8  # In a packed word.


def packing(method: Any) -> Any:
    """`Weights.packing`, for a method or a scheme."""
    if getattr(method, "use_mxfp8", False) and method.quant_config.is_checkpoint_fp8_serialized:
        return "mxfp8"
    return _PACKINGS.get(type(method).__name__)


def _settings(method: Any) -> Any:
    return method.quant_config if packing(method) in ("gptq", "awq") else method


def weights(method: Any, layer: Any, stack: str = "") -> Weights:
    """Of a linear layer, or of the experts' `stack`, which is "w13_" or "w2_"."""

    def first(*names: str) -> Any:
        return next((stack + name for name in names if hasattr(layer, stack + name)), None)

    # SGLang takes only symmetric GPTQ, and never reads its zero points.
    zero_point = first("qzeros" if packing(method) == "awq" else "weight_zero_point")
    codes = first("qweight", "weight_packed") or f"{stack}weight"
    scale = first("scales", "weight_scale_inv") or f"{stack}weight_scale"
    return Weights(codes, scale, packing=packing(method), zero_point=zero_point)


def refusal(method: Any) -> str | None:
    """Why no `Weights` describes these tensors, if so."""
    settings = _settings(method)
    is_other = (
        getattr(settings, "pack_factor", getattr(settings, "packed_factor", _INT4S)) != _INT4S
        or getattr(settings, "has_g_idx", False)
        or getattr(settings, "desc_act", False)
        or getattr(settings, "actorder", None) == "group"
    )
    return "they have 8 bits, or permute K" if is_other else None


def cuts_groups(method: Any, width: int) -> bool:
    """Whether a shard of this width ends inside a group, whose scale SGLang then loses."""
    return bool(width % (getattr(_settings(method), "group_size", None) or 1))
