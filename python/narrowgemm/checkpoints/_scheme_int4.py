"""Reads the configurations of GPTQ and AWQ."""

from typing import Any

from narrowgemm.checkpoints._scheme import ANY_LAYER, Scheme, Settings, int4_groups, one_of

# Each of these changes what the codes mean, or adds to the layer.
_UNSUPPORTED = ("is_marlin_format", "rotation", "adapter")


def _first(settings: Settings, *keys: str) -> tuple[str, Any]:
    """Writers have renamed their options, and the first of these names has the last word."""
    key = next((key for key in keys if settings.get(key) is not None), keys[0])
    return key, settings.get(key)


def _groups(settings: Settings) -> tuple[int, int] | None:
    one_of(*_first(settings, "bits", "w_bit"), (4,))
    one_of("pack_dtype", settings.get("pack_dtype"), ("int32", "torch.int32", None))
    for key in _UNSUPPORTED:
        one_of(key, settings.get(key) or None, (None,))
    key, size = _first(settings, "group_size", "q_group_size")
    return None if size is None else int4_groups(key, size)


def _is_by_gptqmodel(settings: Settings) -> bool:
    """It signs as `gptqmodel:<release>`, alone or in a list with the programs that called it."""
    writers = (settings.get("meta") or {}).get("quantizer")
    writers = writers if isinstance(writers, list) else [writers]
    return any(str(writer).lower().partition(":")[0] == "gptqmodel" for writer in writers)


def read_gptq(settings: Settings) -> dict[str, Scheme]:
    """`desc_act` is left to each layer's `g_idx`, which may be in order even so."""
    packing = one_of(*_first(settings, "checkpoint_format", "format"), ("gptq", "gptq_v2", None))
    if packing != "gptq_v2":
        packing = "gptqmodel" if _is_by_gptqmodel(settings) else "gptq"
    scheme = Scheme(
        "int4",
        "wide",
        _groups(settings),
        packing=packing,
        symmetric=bool(settings.get("sym", True)),
    )
    return {ANY_LAYER: scheme}


def read_awq(settings: Settings) -> dict[str, Scheme]:
    """Only the packing of AWQ's GEMM kernel is read."""
    one_of(*_first(settings, "version", "checkpoint_format", "format"), ("gemm", None))
    if str(settings.get("backend")).lower() == "llm-awq":
        one_of("backend", settings["backend"], ("autoawq",))
    symmetric = not settings.get("zero_point", True)
    return {
        ANY_LAYER: Scheme("int4", "wide", _groups(settings), packing="awq", symmetric=symmetric)
    }
