"""torch.compile without graph breaks, and CUDA graphs, for the native and the peers' functions."""

import pytest
import torch

import narrowgemm as ng
from front_support import assert_product, product
from narrowgemm.compat import deep_gemm
from narrowgemm.compat.tokenspeed import deep_gemm_mm_fp8_blockscale


def native(x, x_scale, w, w_scale, total):
    return total + ng.fp8_block_gemm(x, x_scale, w, w_scale, out_dtype=torch.float32)


def native_in_place(x, x_scale, w, w_scale, total):
    return ng.fp8_block_gemm(x, x_scale, w, w_scale, addend=total, out=total, w_offset=(128, 256))


def deep_gemm_in_place(x, x_scale, w, w_scale, total):
    x_scale = deep_gemm.get_mn_major_tma_aligned_tensor(x_scale)
    deep_gemm.fp8_gemm_nt((x, x_scale), (w, w_scale), total, c=total)
    return total


def deep_gemm_transposed(x, x_scale, w, w_scale, total):
    d = torch.empty_like(total)
    deep_gemm.fp8_gemm_tn((x.T, x_scale.T), (w.T, w_scale.T), d, total, recipe=(1, 128, 128))
    return d


def tokenspeed(x, x_scale, w, w_scale, total):
    return total + deep_gemm_mm_fp8_blockscale(
        x, w, x_scale, w_scale, torch.float32, block_size=[128, 128]
    )


every_function = pytest.mark.parametrize(
    "function", [native, native_in_place, deep_gemm_in_place, deep_gemm_transposed, tokenspeed]
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def check_call(function, device, m):
    operands = product(device, m=m, seed=m)
    total = torch.randn(m, 192, device=device)
    addend = total.clone()
    out = function(*operands, total)
    assert_product(out, *operands, addend=addend)
    assert out is total or torch.equal(total, addend)


@every_function
def test_one_graph_serves_every_batch(device, function):
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    check_call(compiled, device, 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_call(compiled, device, 41)


def test_inductor(device):
    def layer(x, w, w_scale, total):
        operands = *ng.quantize_fp8(x, "group"), w, w_scale
        ng.fp8_block_gemm(*operands, addend=total, out=total)
        return operands, ng.fp8_block_gemm(*operands)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for m in (5, 41):
        x, total = torch.randn(m, 384, device=device), torch.randn(m, 192, device=device)
        addend = total.clone()
        operands, out = compiled(x, *product(device)[2:], total)
        assert torch.equal(operands[1], ng.quantize_fp8(x, "group")[1])
        assert_product(out, *operands)
        assert_product(total, *operands, addend=addend)


def test_a_compiled_backward_is_an_error(device):
    operands = product(device)
    bias = torch.nn.Parameter(torch.randn(192, device=device))
    compiled = torch.compile(ng.fp8_block_gemm, fullgraph=True, backend="aot_eager")
    out = compiled(*operands, bias=bias)
    assert_product(out, *operands, bias=bias.detach())
    with pytest.raises(RuntimeError, match="no gradient"):
        (out + bias).sum().backward()


@pytest.mark.gpu
@every_function
def test_a_cuda_graph_replays_on_new_data(function):
    operands, total = product("cuda"), torch.zeros(5, 192, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(*operands, total)
    for seed in (1, 2):
        for tensor, fresh in zip(operands, product("cuda", seed=seed), strict=True):
            tensor.copy_(fresh)
        addend = total.normal_().clone()
        graph.replay()
        assert_product(out, *operands, addend=addend)
