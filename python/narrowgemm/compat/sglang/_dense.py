"""SGLang's three dense products. The checks here let errors use its names for the arguments."""

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._gemm import fp8_scaled_gemm, gemm

_FP8 = (torch.float8_e4m3fn,)
_HALVES = (torch.bfloat16, torch.float16)


def _check_dtype(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in dtypes:
        wanted = " or ".join(str(dtype) for dtype in dtypes)
        raise InvalidArgumentError(f"{name} has dtype {tensor.dtype}; it should be {wanted}")


def _check_operands(
    names: tuple[str, str], x: Tensor, w: Tensor, w_k_dim: int, dtypes: tuple[torch.dtype, ...]
) -> None:
    x_name, w_name = names
    _check_dtype(x_name, x, dtypes)
    _check_dtype(w_name, w, (x.dtype,))
    if x.ndim != 2:
        raise InvalidArgumentError(f"{x_name} has shape {list(x.shape)}; it should be [M, K]")
    if w.ndim != 2 or w.shape[w_k_dim] != x.shape[1]:
        raise InvalidArgumentError(
            f"{w_name} has shape {list(w.shape)}; it should be {('[K, N]', '[N, K]')[w_k_dim]} "
            f"with the K of {x_name}, {x.shape[1]}"
        )


def _check_output(output: Tensor, m: int, n: int, dtypes: tuple[torch.dtype, ...]) -> None:
    _check_dtype("output", output, dtypes)
    if output.shape != (m, n):
        raise InvalidArgumentError(
            f"output has shape {list(output.shape)}; it should be [{m}, {n}]"
        )


def _flat_scales(name: str, scales: Tensor, count: int, meaning: str) -> Tensor:
    """SGLang goes by the number of elements alone, whatever the shape."""
    _check_dtype(name, scales, (torch.float32,))
    if scales.numel() != count and scales.numel() != 1:
        raise InvalidArgumentError(
            f"{name} has {scales.numel()} elements; it should have {count}, one for each "
            f"{meaning}, or 1"
        )
    return scales if scales.ndim == 1 or scales.shape == (count, 1) else scales.reshape(-1)


def fp8_scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scales_a: Tensor,
    scales_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """Return `scales_a[m] * scales_b[n] * (mat_a @ mat_b)[m, n] + bias[n]`, rounded once.

    `mat_a` is `[M, K]`, and `mat_b` is `[K, N]`, best as the transpose of a row-major weight.
    Unlike SGLang's, it never uses fast accumulation.
    """
    _check_operands(("mat_a", "mat_b"), mat_a, mat_b, 0, _FP8)
    m, n = mat_a.shape[0], mat_b.shape[1]
    if bias is not None:
        _check_dtype("bias", bias, (out_dtype,))
        if bias.numel() != n:
            raise InvalidArgumentError(f"bias has {bias.numel()} elements; it should have N, {n}")
        bias = bias if bias.ndim == 1 else bias.reshape(-1)
    return fp8_scaled_gemm(
        mat_a,
        _flat_scales("scales_a", scales_a, m, "row of mat_a"),
        mat_b.t(),
        _flat_scales("scales_b", scales_b, n, "column of mat_b"),
        bias=bias,
        out_dtype=out_dtype,
    )


def dsv3_fused_a_gemm(mat_a: Tensor, mat_b: Tensor, output: Tensor | None = None) -> Tensor:
    """Return `mat_a @ mat_b` in their 16-bit dtype, and in `output` if that is given.

    `mat_a` is `[M, K]`, and `mat_b` is `[K, N]`, best as the transpose of a row-major weight.
    """
    _check_operands(("mat_a", "mat_b"), mat_a, mat_b, 0, _HALVES)
    if output is not None:
        _check_output(output, mat_a.shape[0], mat_b.shape[1], (mat_a.dtype,))
    return gemm(mat_a, mat_b.t(), out=output, out_dtype=mat_a.dtype)


def dsv3_router_gemm(
    hidden_states: Tensor,
    router_weights: Tensor,
    out_dtype: torch.dtype | None = None,
    output: Tensor | None = None,
) -> Tensor:
    """Return `hidden_states @ router_weights.T`, in the operands' dtype or as FP32 sums.

    The dtype of a given `output` overrides `out_dtype`.
    """
    _check_operands(("hidden_states", "router_weights"), hidden_states, router_weights, 1, _HALVES)
    if output is None:
        return gemm(hidden_states, router_weights, out_dtype=out_dtype or hidden_states.dtype)
    dtypes = (hidden_states.dtype, torch.float32)
    _check_output(output, hidden_states.shape[0], router_weights.shape[0], dtypes)
    return gemm(hidden_states, router_weights, out=output)
