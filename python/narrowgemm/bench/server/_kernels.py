"""Tells from a kernel's name whose it is and what it does."""

import re
from typing import Any

_LONGEST_NAME = 160
# Inductor's names include neighbours' too, and FlashInfer keeps a quantiser among its GEMMs.
_NO_PRODUCT = re.compile(r"^triton_(poi|red|per)_|scale_1x128")
_PRODUCTS = ("attention", "quantised GEMM", "16-bit GEMM")
# The first pattern that is found in a name gives its kind.
_KINDS = {
    "attention": r"flash::|flash_fwd|attn|attention|fmha|\bmla|_mla|reshape_and_cache",
    "quantised GEMM": (
        r"deep_gemm|fp8_gemm|fused_moe_kernel|marlin|humming|matmul_ogs|scaled_mm|w8a8"
        r"|cutlass.*(e4m3|fp8|e2m1)|^ng::.*(tile_|stream_|dense_|ragged|layer_|gemm|add_parts)"
        r"|^narrowgemm::\w*(linear|mlp|moe|matmul|gemm)"
    ),
    "16-bit GEMM": r"nvjet|gemm|gemv|splitk|cublas|aten::(add)?mm|^ng::.*skinny",
    "routing": (
        r"topk|moe_align|count_and_sort|moe_sum|permute"
        r"|^(ng|narrowgemm)::.*(list_|combine|rout|sort_)"
    ),
    "norm and RoPE": r"norm|rsqrt|rotary|rope",
    "activation": r"silu|gelu|swiglu|act_and_mul|^ng::.*activate",
    "quantiser": r"quant|scale_1x128|^ng::.*(amax|encode|widen|unpack_scales)",
    "copy": r"memcpy|memset",
}


def annotate(kernel: dict[str, Any]) -> dict[str, Any]:
    """Shorten a profiled kernel's name, and add its `kind` and whether it is `ours`."""
    name = kernel["name"].removeprefix("void ").replace("(anonymous namespace)::", "")
    name = name.partition("(")[0].strip()
    kinds = [kind for kind in _KINDS if not (kind in _PRODUCTS and _NO_PRODUCT.search(name))]
    kind = next((kind for kind in kinds if re.search(_KINDS[kind], name, re.I)), "other")
    is_ours = name.startswith(("ng::", "narrowgemm::"))  # On a CPU, the second: our operators.
    return kernel | {"name": name[:_LONGEST_NAME], "kind": kind, "ours": is_ours}
