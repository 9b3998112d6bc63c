"""Activations of any rank give what their rows give as a matrix."""

import pytest
import torch

import narrowgemm as ng
import nvfp4_reference
from narrowgemm._checker import decode_nvfp4
from public_calls import MODULES, M, assert_same, copies, public_call

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

PER_TOKEN = {"x", "x_scale", "addend", "out", "adapters", "hidden_states"}
PER_TOKEN |= {"expert_ids", "expert_weights", "top_k_index", "top_k_weights"}
FUNCTIONS = ["fp8_block_gemm", "accumulate", "fp8_scaled_gemm", "gemm", "gemm-out", "fp8_experts"]
every_call = pytest.mark.parametrize("name", [*FUNCTIONS, "LoraPool", *MODULES])


def each_token(arguments, change):
    return {key: change(t) if key in PER_TOKEN else t for key, t in copies(arguments).items()}


def folded(tensor, leading=(2, 3)):
    rows = torch.Size(leading).numel()
    return tensor[:rows].reshape((*leading, *tensor.shape[1:]))


def scattered(tensor):
    """The same values, with two leading dimensions that no view can merge."""
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


@every_call
@pytest.mark.parametrize("leading", [(), (2, 3), (1, 2, 1, 3, 1), (2, 0), (0, 3)], ids=str)
def test_any_rank(device, name, leading):
    ng.configure(batch_invariant=True)
    function, arguments = public_call(name, device)
    given = each_token(arguments, lambda tensor: folded(tensor, leading))
    result = function(**given)
    assert_same(result, folded(function(**arguments), leading))
    assert result is given.get("out", result)


@every_call
def test_strides_that_do_not_merge(device, name):
    function, arguments = public_call(name, device)
    given = each_token(arguments, lambda tensor: scattered(folded(tensor)))
    result = function(**given)
    assert_same(result, folded(function(**arguments)))
    assert result is given.get("out", result)


@every_call
@pytest.mark.parametrize("other", [(3, 2), (M,), (1, M)], ids=str)
def test_leading_shapes_must_match_and_not_only_their_products(device, name, other):
    function, arguments = public_call(name, device)
    keys = PER_TOKEN & set(arguments)
    for key in keys if len(keys) > 1 else ():
        given = each_token(arguments, folded) | {key: folded(arguments[key].clone(), other)}
        before = copies(given)
        with pytest.raises(RuntimeError, match=r"has shape|has 3 dimensions"):
            function(**given)
        assert_same(tuple(given.values()), tuple(before.values()))


def test_the_forms_of_token_scales(device):
    _, arguments = public_call("fp8_scaled_gemm", device)
    x, x_scale, w, w_scale, *_ = arguments.values()
    for scale, batched in ((x_scale, x_scale.view(2, 3)), (x_scale[0], x_scale[0, 0])):
        expected = ng.fp8_scaled_gemm(x, scale, w, w_scale)
        assert_same(ng.fp8_scaled_gemm(folded(x), batched, w, w_scale), folded(expected))


def test_an_output_that_is_written_through_a_copy_may_not_overlap(device):
    x = torch.ones(3, 2, 8, dtype=torch.float16, device=device).transpose(0, 1)
    w = torch.ones(8, 8, dtype=torch.float16, device=device)
    with pytest.raises(RuntimeError, match="out overlaps x"):
        ng.gemm(x, w, out=x)
    with pytest.raises(RuntimeError, match="out overlaps itself"):
        ng.gemm(x, w, out=torch.zeros_like(w).as_strided((2, 3, 8), (8, 8, 1)))
    assert (x == 1).all()


@pytest.mark.parametrize("name", ["accumulate", "fp8_scaled_gemm", "fp8_experts"])
def test_one_graph_serves_every_leading_shape(device, name):
    torch.compiler.reset()
    function, arguments = public_call(name, device)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, copies_of_each in (("default", 5), ("fail_on_recompile", 7)):
        given = each_token(arguments, lambda t, n=copies_of_each: torch.stack([t] * n))
        expected = function(**copies(given))
        with torch.compiler.set_stance(stance):
            assert_same(compiled(**given), expected)
        assert_same(given.get("out", expected), expected)


@pytest.mark.parametrize("layout", nvfp4_reference.LAYOUTS)
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 3, 5), (2, 1, 2, 3), (2, 0, 3)], ids=str)
def test_nvfp4_of_any_rank(device, leading, layout):
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-6, 7, (*leading, 64), generator=generator).float()
    w = torch.randint(-6, 7, (8, 64), generator=generator).float()
    x[..., ::16] = w[..., ::16] = 6  # Every scale is 1, so every sum is exact.
    codes, linear = nvfp4_reference.quantize(x, 1.0)
    values = decode_nvfp4(*(torch.atleast_2d(each) for each in (codes, linear))).view(x.shape)
    expected = (values @ decode_nvfp4(*nvfp4_reference.quantize(w, 1.0)).T).float().to(device)

    pair = ng.quantize_nvfp4(x.to(device), 1.0, layout=layout)
    weight = ng.quantize_nvfp4(w.to(device), 1.0)
    assert torch.equal(pair[0].cpu(), codes)
    assert torch.equal(ng.convert_nvfp4_scales(pair[1], x.shape, layout, "linear").cpu(), linear)
    assert torch.equal(
        ng.convert_nvfp4_scales(linear.to(device), x.shape, "linear", layout), pair[1]
    )
    assert_same(ng.dequantize_nvfp4(*pair, layout=layout).cpu(), values.float())
    product = ng.nvfp4_gemm(*pair, *weight, x_scale_layout=layout, out_dtype=torch.float32)
    assert_same(product, expected)
    out = torch.empty_like(expected)
    out = scattered(out) if len(leading) > 1 else out
    assert ng.nvfp4_gemm(values.half().to(device), None, *weight, out=out) is out
    assert_same(out, expected)


def test_an_nvfp4_batch_of_two_dimensions(device):
    x, w = torch.randn(2, 3, 4, 32, device=device), torch.randn(2, 3, 8, 32, device=device)
    alpha, per_row = torch.rand(2, 3, device=device), torch.rand(2, 3, 4, device=device) + 1
    operands = *ng.quantize_nvfp4(x, per_row), *ng.quantize_nvfp4(w, 1.0)
    flat = ng.quantize_nvfp4(x.flatten(0, 1), per_row.flatten(0, 1))
    flat += ng.quantize_nvfp4(w.flatten(0, 1), 1.0)
    expected = ng.nvfp4_gemm(*flat, alpha=alpha.flatten())
    assert_same(ng.nvfp4_gemm(*operands, alpha=alpha), folded(expected))
    for i, name in enumerate(("x_scale", "w", "w_scale"), 1):
        swapped = [*operands[:i], operands[i].transpose(0, 1).contiguous(), *operands[i + 1 :]]
        with pytest.raises(RuntimeError, match=rf"{name} has shape \[3, 2"):
            ng.nvfp4_gemm(*swapped)
