"""FlashInfer's NVFP4 functions, on every device."""

import enum
import re
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm._errors import REFUSALS, InvalidArgumentError, UnsupportedError
from narrowgemm._nvfp4 import as_bytes
from narrowgemm._nvfp4_check import check_on_first_use
from narrowgemm._nvfp4_layouts import BLOCK, ScaleLayout, check_layout
from narrowgemm._operation import operation

__all__ = [
    "SfLayout",
    "block_scale_interleave",
    "fp4_gemm",
    "fp4_gemm_tactic_num",
    "fp4_quantize",
    "mm_fp4",
    "nvfp4_batched_quantize",
    "nvfp4_block_scale_interleave",
    "nvfp4_quantize",
]

_T = TypeVar("_T")

_TACTICS = 8
_INTERLEAVED_DTYPES = (torch.uint8, torch.float8_e4m3fn, torch.bfloat16)
# All of FlashInfer's that take the standard layout, and so mean the same here.
_GEMM_BACKENDS = ("auto", "cudnn", "cutlass", "cute-dsl", "cutedsl_low_latency", "b12x")
_QUANTIZE_BACKENDS = ("auto", "cuda", "cute-dsl")

# What the library's messages call each function's arguments.
_FP4_GEMM_NAMES = {
    "x": "mat1",
    "w": "mat2",
    "x_scale": "mat1Scale",
    "w_scale": "mat2Scale",
    "alpha": "globalScale",
}
_MM_FP4_NAMES = {"x": "a", "w": "b.T", "x_scale": "a_descale", "w_scale": "b_descale.T"}
_NVFP4_QUANTIZE_NAMES = {"x": "a", "global_scale": "a_global_sf"}

_OPTIONS = {
    (pdl, invariant): ng.Options(dependent_launch=pdl, batch_invariant=invariant)
    for pdl in (None, False, True)
    for invariant in (False, True)
}

_run_with_tactic = operation("nvfp4_gemm_with_tactic")


class SfLayout(enum.Enum):
    """The layouts of the scales."""

    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


_LAYOUTS: tuple[ScaleLayout, ...] = ("128x4", "8x4", "linear")


def _require(name: str, value: object, *allowed: object) -> None:
    if not any(value is choice or (choice is not None and value == choice) for choice in allowed):
        wanted = " or ".join(repr(choice) for choice in allowed)
        raise UnsupportedError(
            f"{name} is {value!r}; it should be {wanted}, as no other is implemented"
        )


def _options(enable_pdl: bool | None, batch_invariant: bool) -> ng.Options:
    return _OPTIONS[None if enable_pdl is None else bool(enable_pdl), bool(batch_invariant)]


def _call(function: Callable[[], _T], names: dict[str, str]) -> _T:
    """Word a refusal in the caller's own names."""
    if torch.compiler.is_compiling():
        return function()
    try:
        return function()
    except REFUSALS as error:
        # Between numbers, "x" is a multiplication.
        words = r"(?<!\d )\b\w+\b"
        raise type(error)(re.sub(words, lambda m: names.get(m[0], m[0]), str(error))) from None


def fp4_gemm_tactic_num() -> int:
    """Return how many tactics `fp4_gemm` takes."""
    return _TACTICS


def _workspace_bytes(workspace: Tensor, device: torch.device) -> Tensor | None:
    if workspace.numel() == 0:
        return None
    if workspace.device != device:
        raise InvalidArgumentError(
            f"workspace_buffer is on {workspace.device}; it should be on {device}"
        )
    return workspace.view(-1).view(torch.uint8) if workspace.is_contiguous() else None


def fp4_gemm(
    mat1: Tensor,
    mat2: Tensor,
    mat1Scale: Tensor,
    mat2Scale: Tensor,
    globalScale: Tensor,
    out: Tensor,
    workspace_buffer: Tensor,
    tactic: int,
) -> Tensor:
    """Write `globalScale * mat1 @ mat2.mT` to `out`, from scales in the 128x4 layout.

    A 2-D `mat2` serves the whole batch. A workspace that is too small is replaced by a temporary.
    Tactic `t` is the planner's `t`-th choice for this problem, counted round if it has fewer, and a
    negative one is its first.
    """
    if tactic >= _TACTICS:
        raise InvalidArgumentError(f"tactic is {tactic}; it should be below {_TACTICS}")
    if globalScale.numel() != 1:
        raise InvalidArgumentError(
            f"globalScale has {globalScale.numel()} elements; it should have 1"
        )
    check_layout("mat1Scale", mat1Scale, "128x4")
    check_layout("mat2Scale", mat2Scale, "128x4")
    x, w, target = as_bytes(mat1), as_bytes(mat2), out
    if x.ndim == 2 or (x.ndim == 3 and len(x) == 1):
        x, w, target = (t[0] if t.ndim == 3 and len(t) == 1 else t for t in (x, w, out))
    workspace = _workspace_bytes(workspace_buffer, x.device)
    check_on_first_use(x)
    arguments = (x, mat1Scale, w, mat2Scale, globalScale, target, workspace, max(tactic, 0), None)
    _call(lambda: _run_with_tactic(*arguments), _FP4_GEMM_NAMES)
    return out


def mm_fp4(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    alpha: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    block_size: int = 16,
    use_8x4_sf_layout: bool = False,
    backend: str = "auto",
    use_nvfp4: bool = True,
    enable_pdl: bool = True,
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """Return `alpha * a @ b`. `b` and `b_descale` are transposed views of a weight and its scales.

    A given `out` sets the type of the result. With `batch_invariant`, a row's bits do not depend on
    the other rows.
    """
    _require("block_size", block_size, BLOCK)
    _require("use_nvfp4", use_nvfp4, True)
    _require("backend", backend, *_GEMM_BACKENDS)
    for name, operand in (("a", a), ("b", b)):
        if operand.ndim != 2:
            raise InvalidArgumentError(f"{name} has {operand.ndim} dimensions; it should have 2")

    def multiply() -> Tensor:
        return ng.nvfp4_gemm(
            a,
            a_descale,
            b.T,
            b_descale.T if b_descale.ndim == 2 else b_descale,
            alpha=1.0 if alpha is None else alpha,
            x_scale_layout="8x4" if use_8x4_sf_layout else "128x4",
            out=out,
            out_dtype=out_dtype if out is None else None,
            options=_options(enable_pdl, batch_invariant),
        )

    return _call(multiply, _MM_FP4_NAMES)


def _quantize(
    x: Tensor,
    global_scale: Tensor | float | None,
    layout: ScaleLayout,
    names: dict[str, str],
    options: ng.Options,
) -> tuple[Tensor, Tensor]:
    if global_scale is None:
        name = names.get("global_scale", "global_scale")
        raise InvalidArgumentError(f"{name} is None; NVFP4 needs a float32 tensor")
    if x.ndim < 2:
        raise InvalidArgumentError(
            f"{names['x']} has shape {list(x.shape)}; it should be [..., M, K]"
        )
    column_major = x.stride(-2) == 1 and x.stride(-1) != 1
    rows = (x.mT if column_major else x).flatten(0, -2)
    scales = global_scale.reshape(-1) if isinstance(global_scale, Tensor) else global_scale
    codes, scale = _call(
        lambda: ng.quantize_nvfp4(rows, scales, layout=layout, options=options), names
    )
    return (codes.T, scale.T) if column_major else (codes, scale)


def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    nvfp4_4over6: object = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return uint8 codes `[M, K / 2]` and scales, with leading dimensions folded into M.

    A column-major `input` is quantised down its columns, and both results come back transposed.
    With `batch_invariant`, no `global_scale` means 1.
    """
    _require("sf_vec_size", sf_vec_size, BLOCK)
    _require("sf_use_ue8m0", sf_use_ue8m0, False)
    _require("backend", backend, *_QUANTIZE_BACKENDS)
    _require("nvfp4_4over6", nvfp4_4over6, None)
    if is_sf_8x4_layout and not is_sf_swizzled_layout:
        raise InvalidArgumentError(
            "is_sf_8x4_layout is True; it should be False for unswizzled scales"
        )
    layout = _LAYOUTS[int(is_sf_8x4_layout) if is_sf_swizzled_layout else 2]
    if is_global_scale_inversed and global_scale is not None:
        global_scale = global_scale.reciprocal()
    scale = 1.0 if global_scale is None and batch_invariant else global_scale
    return _quantize(input, scale, layout, {"x": "input"}, _options(enable_pdl, batch_invariant))


def nvfp4_quantize(
    a: Tensor,
    a_global_sf: Tensor | float,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    per_token_activation: bool = False,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    out_scale: Tensor | None = None,
    nvfp4_4over6: object = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return what `fp4_quantize` does, with the scales in `sfLayout`."""
    _require("do_shuffle", do_shuffle, False)
    _require("sf_vec_size", sf_vec_size, BLOCK)
    _require("backend", backend, *_QUANTIZE_BACKENDS)
    _require("per_token_activation", per_token_activation, False)
    _require("expanded_idx_to_permuted_idx", expanded_idx_to_permuted_idx, None)
    _require("out_scale", out_scale, None)
    _require("nvfp4_4over6", nvfp4_4over6, None)
    # By value, so that FlashInfer's own enumeration serves too.
    layout = getattr(sfLayout, "value", sfLayout)
    _require("sfLayout", layout, 0, 1, 2)
    assert isinstance(layout, int)
    options = _options(enable_pdl, batch_invariant)
    return _quantize(a, a_global_sf, _LAYOUTS[layout], _NVFP4_QUANTIZE_NAMES, options)


def nvfp4_batched_quantize(
    a: Tensor, a_global_sf: Tensor, sf_vec_size: int = 16, nvfp4_4over6: object = None
) -> tuple[Tensor, Tensor]:
    """Return codes `[b, M, K / 2]` and 128x4 scales `[b, bytes]`, as `fp4_gemm` takes a batch."""
    _require("sf_vec_size", sf_vec_size, BLOCK)
    _require("nvfp4_4over6", nvfp4_4over6, None)
    if a.ndim != 3:
        raise InvalidArgumentError(f"a has shape {list(a.shape)}; it should be [b, M, K]")
    codes, scale = _call(lambda: ng.quantize_nvfp4(a, a_global_sf), _NVFP4_QUANTIZE_NAMES)
    return codes, scale.flatten(1)


def _interleaved(scales: Tensor) -> Tensor:
    shape = (*scales.shape[:-1], scales.shape[-1] * BLOCK)
    if scales.dtype != torch.bfloat16:
        return ng.convert_nvfp4_scales(scales, shape, "linear", "128x4").flatten()
    planes = scales.flatten().view(torch.uint8).view(*scales.shape, 2).unbind(-1)
    tiled = [ng.convert_nvfp4_scales(p.contiguous(), shape, "linear", "128x4") for p in planes]
    return torch.stack(tiled, -1).flatten().view(torch.bfloat16)


def block_scale_interleave(unswizzled_sf: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Turn scales `[R, C]` or `[b, R, C]` into a flat 128x4 buffer of their type, zero-padded."""
    _require("the dtype of unswizzled_sf", unswizzled_sf.dtype, *_INTERLEAVED_DTYPES)
    if unswizzled_sf.ndim not in (2, 3):
        raise InvalidArgumentError(
            f"unswizzled_sf has shape {list(unswizzled_sf.shape)}; it should be [R, C] or [b, R, C]"
        )
    tiled = _interleaved(unswizzled_sf.contiguous())
    if out is None:
        return tiled
    if (out.shape, out.dtype, out.device) != (tiled.shape, tiled.dtype, tiled.device):
        raise InvalidArgumentError(
            f"out is {out.dtype} {list(out.shape)} on {out.device}; it should be {tiled.dtype} "
            f"{list(tiled.shape)} on {tiled.device}"
        )
    return out.copy_(tiled)


nvfp4_block_scale_interleave = block_scale_interleave
