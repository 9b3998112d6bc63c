"""The peers' block-scaled GEMMs, each with its operands already in its own layout."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench import _peers
from narrowgemm.bench._block_operands import Operands, Weights, column_major
from narrowgemm.bench._harness import Contender, Outputs
from narrowgemm.bench._launch import dependent

CUBLASLT = "cuBLASLt"
DEEP_GEMM = "DeepGEMM"
FLASHINFER = "FlashInfer"
TORCH_BF16 = "torch BF16"
NAMES = (DEEP_GEMM, FLASHINFER, CUBLASLT, TORCH_BF16)


def contenders(operands: Operands) -> list[Contender]:
    """Return every peer that this machine has, once for each of its settings."""
    if not operands.x.is_cuda:
        return [_torch_linear(operands)]
    deep_gemm = deep_gemm_contenders(
        lambda module, i: call_as_deep_gemm(module, operands, i), operands.check
    )
    return [_cublaslt(operands), *deep_gemm, *_flashinfer(operands)]


def deep_gemm_contenders(
    call: Callable[[ModuleType, int], Outputs],
    check: Callable[[Outputs], str | None],
    beside_ours: bool = False,
) -> list[Contender]:
    """Return `call(module, i)` under each of DeepGEMM's settings, if it is installed.

    With `beside_ours` the call also runs our quantisers, whose PDL is one more setting.
    """
    module = _peers.load(_peers.DEEP_GEMM)
    if module is None:
        return []
    settings = {"dependent launch on": (True, False), "dependent launch off": (False, False)}
    if beside_ours:
        settings["dependent launch on throughout"] = (True, True)
    return [
        Contender(
            DEEP_GEMM,
            functools.partial(call, module),
            check,
            functools.partial(deep_gemm_pdl, module, *flags),
            label,
        )
        for label, flags in settings.items()
    ]


def deep_gemm_product(module: ModuleType, x: ng.Operand, weights: Weights, i: int) -> Tensor:
    """Return a new tensor of `x` times copy `i` of the weights."""
    out = x.codes.new_empty(len(x.codes), weights.n, dtype=torch.bfloat16)
    w = weights.codes[i], weights.scales[i]
    module.fp8_gemm_nt((x.codes, x.scale), w, out, compiled_dims="nk")
    return out


def call_as_deep_gemm(module: ModuleType, operands: Operands, i: int) -> Outputs:
    """Call DeepGEMM, or a module with its signatures."""
    weights, out = operands.weights, operands.out
    x, w = (operands.x, operands.x_scale), (weights.codes[i], weights.scales[i])
    # DeepGEMM's own default, which SGLang's build of it lacks.
    module.fp8_gemm_nt(x, w, out, compiled_dims="nk")
    return (out,)


@contextlib.contextmanager
def deep_gemm_pdl(module: ModuleType, flag: bool, ours_too: bool) -> Iterator[None]:
    """Set DeepGEMM's PDL for a while, and perhaps turn ours on."""
    before = module.get_pdl()
    module.set_pdl(flag)
    try:
        with dependent() if ours_too else contextlib.nullcontext():
            yield
    finally:
        module.set_pdl(before)


def _flashinfer(operands: Operands) -> list[Contender]:
    """It swaps the operands below 32 tokens. It reads x's scales as `column_major` lays them."""
    module = _peers.load(_peers.FLASHINFER)
    if module is None:
        return []
    x, weights, out = operands.x, operands.weights, operands.out

    def call(i: int) -> Outputs:
        module.fp8_blockscale_gemm_sm90(
            x, weights.codes[i], operands.x_scale, weights.scales[i], out=out
        )
        return (out,)

    return [Contender(FLASHINFER, call, operands.check)]


def _cublaslt(operands: Operands) -> Contender:
    """It takes M in fours, x's scales with strides (1, M), and w's as a view of [N/128, K/128]."""
    m, weights = len(operands.x), operands.weights
    padded_rows = torch.arange(-(-m // 4) * 4, device=operands.x.device) % m
    x = operands.x.view(torch.uint8)[padded_rows].view(torch.float8_e4m3fn)
    x_scale = column_major(operands.x_scale[padded_rows])
    w = [codes.T for codes in weights.codes]
    w_scale = [scale.T for scale in weights.scales]
    out = operands.out.new_empty(len(x), weights.n)
    outputs = (out[:m],)
    # cuBLASLt pads each row of w's scales to a multiple of four, and torch cannot pass it that.
    is_supported = weights.k % 512 == 0

    def call(i: int) -> Outputs:
        if not is_supported:
            raise ValueError("torch._scaled_mm with block scales needs K in multiples of 512")
        torch._scaled_mm(x, w[i], x_scale, w_scale[i], out_dtype=torch.bfloat16, out=out)
        return outputs

    return Contender(CUBLASLT, call, operands.check)


def _torch_linear(operands: Operands) -> Contender:
    """The CPU has no FP8 peer, so the yardstick is the same layer in BF16."""
    x = operands.decoded.bfloat16()
    w = [operands.weights.decoded.bfloat16() for _ in operands.weights.codes]
    reference = _checker.Reference(x[operands.rows], w[0])

    def check(outputs: Outputs) -> str | None:
        verdict = reference.check(outputs[0][operands.rows], _checker.FP32_SUMS)
        return None if verdict.passed else str(verdict)

    return Contender(TORCH_BF16, lambda i: (torch.nn.functional.linear(x, w[i]),), check)
