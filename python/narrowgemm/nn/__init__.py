"""Quantised layers, as torch modules."""

from narrowgemm.nn._block_linear import Fp8BlockLinear
from narrowgemm.nn._experts import Fp8Experts, LinearExperts
from narrowgemm.nn._grouped_experts import GroupedExperts
from narrowgemm.nn._layers import shard
from narrowgemm.nn._linear import QuantizedLinear
from narrowgemm.nn._nvfp4_linear import Nvfp4Linear
from narrowgemm.nn._scaled_linear import Fp8ScaledLinear

__all__ = [
    "Fp8BlockLinear",
    "Fp8Experts",
    "Fp8ScaledLinear",
    "GroupedExperts",
    "LinearExperts",
    "Nvfp4Linear",
    "QuantizedLinear",
    "shard",
]
