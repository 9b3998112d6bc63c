"""Reads the methods that give a whole model one floating-point scheme."""

import dataclasses

from narrowgemm.checkpoints._scheme import (
    ANY_LAYER,
    MXFP4,
    MXFP8,
    Scheme,
    Settings,
    block_of,
    one_of,
    refusal,
)

_E4M3 = ("e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3fn", None)


def read_fp8(settings: Settings) -> dict[str, Scheme]:
    """Read `fp8`, of DeepSeek, Mistral, AngelSlim, AutoFP8 and transformers, or `w8a8_fp8`."""
    one_of("fmt", settings.get("fmt"), _E4M3)
    for key in ("expert_dtype", "store_dtype"):
        one_of(key, settings.get(key), ("fp8", "fp4", "mxfp4", *_E4M3))
    activations = settings.get("activation_scheme")
    scales = one_of("scale_fmt", settings.get("scale_fmt"), ("ue8m0", "float", None))
    size = settings.get("weight_block_size")
    # The format is left open, since DeepSeek's MXFP4 experts and AngelSlim's NVFP4 are also
    # declared in this way.
    scheme = Scheme(
        activations=one_of("activation_scheme", activations, ("dynamic", "static", None)),
        block=None if size is None else block_of("weight_block_size", size),
        pow2_scales=scales == "ue8m0",
    )
    return {ANY_LAYER: scheme}


def read_mxfp8(settings: Settings) -> dict[str, Scheme]:
    """Read MiniMax's `mxfp8`, whose experts may be NVFP4."""
    one_of("activation_scheme", settings.get("activation_scheme"), ("dynamic", None))
    one_of("weight_block_size", settings.get("weight_block_size"), ([1, 32], None))
    return {ANY_LAYER: dataclasses.replace(MXFP8, format=None)}


def read_mxfp4(_settings: Settings) -> dict[str, Scheme]:
    """Read gpt-oss's `mxfp4`, which has no options."""
    return {ANY_LAYER: MXFP4}


def read_fbgemm(settings: Settings) -> dict[str, Scheme]:
    """Read `fbgemm_fp8`, which bounds each token's scale and so saturates its outliers."""
    limit = settings.get("activation_scale_ub", 1200.0)
    if limit is not None and not (type(limit) in (int, float) and limit > 0):
        raise refusal("activation_scale_ub", limit, "a positive number")
    return {ANY_LAYER: Scheme("fp8", "dynamic", unblocked=True, input_limit=limit)}
