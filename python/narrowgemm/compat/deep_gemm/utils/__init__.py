"""DeepGEMM's layout functions and quantisers."""

from narrowgemm.compat.deep_gemm.utils import layout, math
from narrowgemm.compat.deep_gemm.utils.layout import *
from narrowgemm.compat.deep_gemm.utils.math import *

__all__ = [*layout.__all__, *math.__all__]
