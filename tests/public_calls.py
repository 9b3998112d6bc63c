"""A small call of every public operation, module and peer's function, with named tensors."""

import functools

import torch

import narrowgemm as ng
from narrowgemm.compat import angelslim, deep_gemm, flashinfer, sglang, tokenspeed

M, N, K, EXPERTS = 6, 32, 256, 3
BF16 = torch.bfloat16


def _filled(function, name):
    """For a function that returns nothing."""

    def call(**tensors):
        function(**tensors)
        return tensors[name]

    return call


@functools.cache
def _calls(device):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def fp8(name, granularity, *shape):
        pair = ng.quantize_fp8(draw(*shape) / 8, granularity, pow2_scales=True)
        return dict(zip((name, f"{name}_scale"), pair, strict=True))

    def nvfp4(name, *shape):
        return dict(zip((name, f"{name}_scale"), ng.quantize_nvfp4(draw(*shape), 9.0), strict=True))

    x, bias, one = draw(M, K, dtype=BF16), draw(N), torch.full((1,), 0.5, device=device)
    block = fp8("x", "group", M, K) | fp8("w", "block", N, K)
    scaled = fp8("x", "row", M, K) | fp8("w", "row", N, K)
    grouped = block | fp8("w", "block", EXPERTS, N, K)
    packed = nvfp4("x", M, K) | nvfp4("w", N, K)
    stacks = fp8("w_gate_up", "block", EXPERTS, 2 * N, K) | fp8("w_down", "block", EXPERTS, K, N)
    ids = torch.randint(EXPERTS, (M, 2), generator=generator).to(device)
    routed = {"x": x, "expert_ids": ids, "expert_weights": draw(M, 2)}
    offsets = torch.tensor([1, 1, M], device=device, dtype=torch.int32)
    groups = ids[:, 0].int()
    pool = ng.LoraPool(EXPERTS, K, N, 8, device=device)
    pool.load(1, draw(8, K), draw(N, 8))
    expert_pool = ng.ExpertLoraPool(EXPERTS, EXPERTS, N, K, 8, shared="b", device=device)
    expert_pool.load(1, draw(EXPERTS, 8, N), draw(K, 8))

    def block_linear(n, k):
        return ng.nn.Fp8BlockLinear(*fp8("w", "block", n, k).values(), draw(n))

    four_bits = *ng.quantize_nvfp4(draw(N, K), 9.0, layout="linear"), one, bias
    linears = {
        "Fp8BlockLinear": block_linear(N, K),
        "Fp8ScaledLinear": ng.nn.Fp8ScaledLinear(scaled["w"], scaled["w_scale"], bias),
        "Nvfp4Linear": ng.nn.Nvfp4Linear(*four_bits),
        "Nvfp4Linear-w4a4": ng.nn.Nvfp4Linear(*four_bits, input_global_scale=one * 64),
    }
    wide_stacks = {"gate_up": draw(EXPERTS, 2 * N, K) / 16, "down": draw(EXPERTS, K, N)}
    four_bit_stacks = [ng.quantize(each, "nvfp4") for each in wide_stacks.values()]
    experts = {
        "GroupedExperts": ng.nn.GroupedExperts(*four_bit_stacks),
        "Fp8Experts": ng.nn.Fp8Experts(*stacks.values()),
        "LinearExperts": ng.nn.LinearExperts(
            [[block_linear(2 * N, K)] for _ in range(EXPERTS)],
            [block_linear(K, N) for _ in range(EXPERTS)],
        ),
    }
    routing = dict(
        zip(("hidden_states", "top_k_index", "top_k_weights"), routed.values(), strict=True)
    )
    codes = {"codes": block["x"], "scale": block["x_scale"]}

    def accumulate(out, **operands):
        return ng.fp8_block_gemm(**operands, addend=out, out=out)

    def on_operands(x, x_scale, w, w_scale, **rest):
        pair = ng.Operand(x, x_scale, "fp8-group"), ng.Operand(w, w_scale, "fp8-block")
        return ng.matmul(*pair, **rest)

    def on_four_bits(x, codes, scale, global_scale):
        w = ng.Operand(codes, scale, "nvfp4", global_scale=global_scale, scale_layout="128x4")
        return ng.matmul(x, w)

    def on_wide_input(x, w, w_scale, **rest):
        return ng.linear(x, ng.Operand(w, w_scale, "fp8-block"), **rest)

    def after_norm(x, weight, residual, w, w_scale):
        return on_wide_input(x, w, w_scale, before=ng.RMSNorm(weight), residual=residual)

    def quantized_swiglu(x):
        operand = ng.activate(x, format="fp8-group")
        return operand.codes, operand.scale

    def round_trip(x):
        return ng.quantize(x, "nvfp4").dequantize()

    def quantize_into(x, codes, scale):
        return ng.quantize_fp8(x, "group", out=(codes, scale))

    def dense(x, x_scale, w, w_scale, out):
        deep_gemm.fp8_gemm_nt((x, x_scale), (w, w_scale), out, c=out)

    def contiguous(x, x_scale, w, w_scale, out):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous((x, x_scale), (w, w_scale), out, groups)

    def blockscale(x, x_scale, w, w_scale):
        return tokenspeed.deep_gemm_mm_fp8_blockscale(x, w, x_scale, w_scale, BF16)

    def fp4_gemm(x, x_scale, w, w_scale, alpha, out, workspace):
        return flashinfer.fp4_gemm(x, w, x_scale, w_scale, alpha, out, workspace, 0)

    workspace = torch.zeros(64, dtype=torch.uint8, device=device)
    out = draw(M, N, dtype=torch.float16)
    normed = {"x": x, "weight": draw(K), "residual": draw(M, K, dtype=BF16)}
    w4 = {"codes": packed["w"], "scale": packed["w_scale"], "global_scale": one}
    return {
        "matmul": (ng.matmul, {"x": x, "w": draw(N, K, dtype=BF16), "bias": bias}),
        "matmul-grouped": (on_operands, grouped | {"offsets": offsets, "out": out}),
        "matmul-w4a16": (on_four_bits, {"x": x} | w4),
        "linear": (on_wide_input, {"x": x, "bias": bias, "addend": out} | fp8("w", "block", N, K)),
        "linear-norm": (after_norm, normed | fp8("w", "block", N, K)),
        "rms_norm": (ng.rms_norm, normed),
        "activate": (quantized_swiglu, {"x": x}),
        "mlp": (ng.mlp, {"x": x} | {f"w_{name}": w[0].to(BF16) for name, w in wide_stacks.items()}),
        "moe": (ng.moe, routed | {name: each.to(BF16) for name, each in wide_stacks.items()}),
        "route": (
            functools.partial(ng.route, top_k=2, scoring="sigmoid"),
            {"x": x, "weight": draw(EXPERTS, K, dtype=BF16) / 16, "selection_bias": draw(EXPERTS)},
        ),
        "quantize": (round_trip, {"x": x}),
        "fp8_block_gemm": (ng.fp8_block_gemm, block | {"bias": bias.to(BF16), "addend": out}),
        "accumulate": (accumulate, block | {"out": out}),
        "fp8_scaled_gemm": (ng.fp8_scaled_gemm, scaled | {"bias": bias, "out": out.to(BF16)}),
        "gemm": (ng.gemm, {"x": x, "w": draw(N, K, dtype=BF16), "bias": bias}),
        "gemm-out": (ng.gemm, {"x": x.half(), "w": draw(N, K).half(), "out": out}),
        "fp8_grouped_gemm": (ng.fp8_grouped_gemm, grouped | {"offsets": offsets}),
        "fp8_experts": (ng.fp8_experts, routed | stacks),
        "nvfp4_gemm": (ng.nvfp4_gemm, packed | {"alpha": one, "bias": bias}),
        "nvfp4_gemm-w4a16": (ng.nvfp4_gemm, packed | {"x": x, "x_scale": None, "out": out}),
        "quantize_fp8": (functools.partial(ng.quantize_fp8, granularity="group"), {"x": x}),
        "quantize_fp8-out": (quantize_into, {"x": x} | codes),
        "quantize_fp8-static": (
            functools.partial(ng.quantize_fp8, granularity="tensor"),
            {"x": x, "scale": one},
        ),
        "dequantize_fp8": (functools.partial(ng.dequantize_fp8, granularity="group"), codes),
        "quantize_nvfp4": (ng.quantize_nvfp4, {"x": x, "global_scale": one}),
        "dequantize_nvfp4": (
            ng.dequantize_nvfp4,
            {"codes": packed["x"], "scale": packed["x_scale"], "global_scale": one},
        ),
        "linear-lora": (
            functools.partial(ng.linear, lora=pool),
            {"x": x, "w": draw(N, K, dtype=BF16), "adapters": ids[:, 0]},
        ),
        "moe-lora": (
            functools.partial(ng.moe, down_lora=expert_pool),
            routed | {"adapters": ids[:, 0]} | {n: w.to(BF16) for n, w in wide_stacks.items()},
        ),
        "LoraPool": (pool.apply, {"x": x, "adapters": ids[:, 0], "out": out.to(BF16)}),
        **{name: (layer, {"x": x}) for name, layer in linears.items()},
        **{name: (layer, routing) for name, layer in experts.items()},
        "deep_gemm": (_filled(dense, "out"), block | {"out": out}),
        "deep_gemm-grouped": (_filled(contiguous, "out"), grouped | {"out": out}),
        "deep_gemm-cast": (lambda x: deep_gemm.per_token_cast_to_fp8(x, False), {"x": x}),
        "tokenspeed": (blockscale, block),
        "angelslim": (angelslim.fp8_per_block_quant_triton, {"x": x}),
        "flashinfer": (fp4_gemm, packed | {"alpha": one, "out": out, "workspace": workspace}),
        "flashinfer-quantize": (flashinfer.fp4_quantize, {"input": x, "global_scale": one}),
        "sglang": (sglang.dsv3_router_gemm, {"hidden_states": x, "router_weights": x[:2]}),
    }


NAMES = list(_calls("cpu"))
MODULES = [name for name in NAMES if isinstance(_calls("cpu")[name][0], torch.nn.Module)]


def public_call(name, device):
    """The function, and fresh copies of its keyword arguments."""
    function, arguments = _calls(device)[name]
    arguments = dict(arguments)
    if absent := {key: arguments.pop(key) for key in list(arguments) if arguments[key] is None}:
        function = functools.partial(function, **absent)
    return function, copies(arguments)


def copies(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_same(results, expected):
    for result, wanted in zip(as_tuple(results), as_tuple(expected), strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        torch.testing.assert_close(result.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)
