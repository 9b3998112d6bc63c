"""Every public call under torch's lazy views, autocast, derivatives and `torch.func`."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import narrowgemm as ng
from narrowgemm.compat import deep_gemm, tokenspeed
from public_calls import MODULES, NAMES, as_tuple, assert_same, copies, public_call

pytestmark = pytest.mark.filterwarnings(
    "ignore:There is a performance drop", "ignore:torch.searchsorted", "ignore:.*torch.jit.script"
)

every_call = pytest.mark.parametrize("name", NAMES)
FP8 = torch.float8_e4m3fn
HALVES = (torch.bfloat16, torch.float16)
WIDE = (torch.float32, *HALVES)


def wide_names(arguments):
    return [key for key, tensor in arguments.items() if tensor.dtype in WIDE]


def of_one(function, arguments, key):
    """As a function of one argument, with one float32 result."""

    def call(tensor):
        rest = {each: copy for each, copy in copies(arguments).items() if each != key}
        return as_tuple(function(**rest, **{key: tensor.clone()}))[-1].float()

    return call


@every_call
def test_negated_views_count_as_their_values(device, name):
    function, arguments = public_call(name, device)
    expected = function(**copies(arguments))
    for key, tensor in arguments.items():
        if tensor.dtype == FP8:  # torch cannot negate these, lazily or not.
            with pytest.raises(RuntimeError, match=r"neg.* not implemented for 'Float8"):
                function(**copies(arguments) | {key: torch._neg_view(tensor)})
        elif key != "workspace":
            assert_same(function(**copies(arguments) | {key: torch._neg_view(-tensor)}), expected)


@pytest.mark.parametrize("key", ["x", "out"])
def test_a_conjugate_view_is_refused_as_complex(device, key):
    function, arguments = public_call("gemm-out", device)
    with pytest.raises(RuntimeError, match=f"{key} has dtype ComplexFloat"):
        function(**arguments | {key: arguments[key].to(torch.complex64).conj()})


@pytest.mark.parametrize("dtype", WIDE)
def test_an_operator_writes_lazy_outputs(device, dtype):
    x = torch.arange(-8.0, 8, device=device).view(2, 8).half()
    stored = torch.zeros(2, 2, dtype=dtype, device=device)
    torch.ops.narrowgemm.gemm(torch._neg_view(x), x, None, torch._neg_view(stored))
    assert stored.tolist() == [[204, -84], [-84, 140]]


def test_the_compiler_is_refused_a_negated_view(device):
    torch.compiler.reset()
    _, arguments = public_call("gemm", device)
    compiled = torch.compile(ng.gemm, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="resolve_neg"):
        compiled(torch._neg_view(arguments["x"]), arguments["w"])


def test_a_module_keeps_the_values_of_negated_tensors(device):
    layer, arguments = public_call("Fp8BlockLinear", device)
    negated = (torch._neg_view(-each) for each in (layer.weight_scale_inv, layer.bias))
    twin = ng.nn.Fp8BlockLinear(layer.operand.codes, *negated).to(device)
    assert_same(twin(**arguments), layer(**arguments))


def test_deep_gemms_bit_functions_resolve_a_negation(device):
    powers = torch._neg_view(-torch.tensor([1.0, 2, 4, 8], device=device))
    assert deep_gemm.ceil_to_ue8m0(powers).tolist() == [1, 2, 4, 8]
    assert deep_gemm.pack_ue8m0_to_int(powers).view(torch.uint8).tolist() == [127, 128, 129, 130]


@pytest.mark.parametrize("offset", [0, 3])
def test_zero_tensors_are_read_as_zeros_and_not_written(device, offset):
    _, arguments = public_call("gemm", device)
    x, w, bias = arguments.values()

    def zeros(rows, columns):
        return torch._efficientzerotensor(rows + offset, columns, dtype=x.dtype, device=device)[
            offset:
        ]

    assert_same(ng.gemm(zeros(*x.shape), w, bias=bias), bias.expand(len(x), -1).to(x.dtype))
    with pytest.raises(RuntimeError, match="immutable"):
        ng.gemm(x, w, out=zeros(len(x), len(w)))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", [*MODULES, "fp8_experts", "gemm", "matmul", "matmul-w4a16", "moe"])
def test_autocast_casts_as_for_linear(device, name, dtype):
    function, arguments = public_call(name, device)
    cast = [key for key in ("x", "w", "hidden_states", "gate_up", "down") if key in arguments]
    expected = function(**arguments | {key: arguments[key].to(dtype) for key in cast})
    assert expected.dtype == dtype
    wide = arguments | {key: arguments[key].float() for key in cast}
    with torch.autocast(device, dtype):
        assert_same(function(**arguments), expected)
        assert_same(function(**wide), expected)
        with torch.autocast(device, enabled=False):
            assert function(**arguments).dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["Nvfp4Linear", "Fp8Experts", "GroupedExperts"])
def test_compiled_code_follows_autocast(device, name):
    torch.compiler.reset()
    layer, arguments = public_call(name, device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.float16):
        assert_same(compiled(**arguments), layer(**arguments))
    assert compiled(**arguments).dtype == torch.bfloat16


def test_autocast_spares_a_call_that_names_its_output_and_feeds_a_pool(device):
    _, operands = public_call("gemm", device)
    expected = ng.gemm(**operands)
    with torch.autocast(device, torch.float16):
        assert_same(ng.gemm(**operands, out_dtype=torch.bfloat16), expected)
    apply, arguments = public_call("LoraPool", device)
    expected = apply(**copies(arguments))
    with torch.autocast(device, torch.bfloat16):
        assert_same(apply(**arguments | {"x": arguments["x"].float()}), expected)


@every_call
def test_no_derivative_is_silently_zero(device, name):
    function, arguments = public_call(name, device)
    for key in wide_names(arguments):
        call, value = of_one(function, arguments, key), arguments[key]
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            torch.func.jvp(call, (value,), (value,))
        refusal = pytest.raises(RuntimeError, match="no forward-mode derivative")
        with refusal, torch.no_grad(), forward_ad.dual_level():
            call(forward_ad.make_dual(value, value))
        with pytest.raises(RuntimeError, match="no gradient"):
            torch.func.vjp(call, value)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("inner", [torch.func.vmap, torch.func.functionalize])
def test_an_inner_transform_hides_no_derivative(device, name, inner):
    layer, arguments = public_call(name, device)
    key = next(iter(arguments))
    call, x = inner(of_one(layer, arguments, key)), arguments[key]
    x = x[None] if inner is torch.func.vmap else x
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(call, (x,), (x,))
    out = call(x.requires_grad_())
    with pytest.raises(RuntimeError, match=r"no gradient|derivative for aten::copy is not"):
        (out.sum() + x.sum()).backward()


@pytest.mark.parametrize("name", MODULES)
def test_derivatives_of_what_follows_a_layer(device, name):
    layer, arguments = public_call(name, device)
    expected = layer(**arguments).float()
    gain = torch.ones_like(expected)
    assert_same(torch.func.grad(lambda g: (g * layer(**arguments)).sum())(gain), expected)
    assert_same(torch.func.jvp(lambda g: g * layer(**arguments), (gain,), (gain,))[1], expected)


def test_a_tensor_alpha_has_no_gradient(device):
    _, operands = public_call("tokenspeed", device)
    x, x_scale, w, w_scale = operands.values()
    alpha = torch.tensor(2.0, requires_grad=True)
    out = tokenspeed.deep_gemm_mm_fp8_blockscale(x, w, x_scale, w_scale, torch.float32, alpha=alpha)
    with pytest.raises(RuntimeError, match="no gradient"):
        (out.sum() + alpha).backward()


@every_call
def test_vmap_is_a_loop(device, name):
    function, arguments = public_call(name, device)
    first = wide_names(arguments)[0]
    cases = [arguments, copies(arguments) | {first: arguments[first] * 2}]
    shared = {key: arguments[key] for key in arguments.keys() & {"workspace"}}
    stacked = {key: torch.stack([case[key] for case in cases]) for key in arguments.keys() - shared}
    results = as_tuple(torch.func.vmap(lambda tensors: function(**tensors, **shared))(stacked))
    for i, case in enumerate(cases):
        assert_same(tuple(result[i] for result in results), function(**case))


@every_call
def test_functionalize_gives_the_eager_result(device, name):
    function, arguments = public_call(name, device)
    written = copies(arguments)
    expected = function(**written)
    functional = torch.func.functionalize(lambda tensors: function(**tensors))
    given = copies(arguments)
    assert_same(functional(given), expected)
    assert_same(tuple(given.values()), tuple(written.values()))
    # With the others captured, as a module's buffers are.
    for key in set(arguments) - {"workspace"} if "out" not in name and "out" not in given else ():
        call = of_one(function, arguments, key)
        assert_same(torch.func.functionalize(call)(arguments[key]), call(arguments[key]))


@pytest.mark.parametrize("name", ["accumulate", "quantize_fp8-out", "LoraPool", *MODULES])
def test_a_functional_graph_runs_on_other_values(device, name):
    function, arguments = public_call(name, device)
    blank = {key: torch.zeros_like(tensor) for key, tensor in arguments.items()}
    graph = make_fx(torch.func.functionalize(lambda tensors: function(**tensors)))(blank)
    ours = [node.target for node in graph.graph.nodes if "narrowgemm" in str(node.target)]
    assert ours and not any(target._schema.is_mutable for target in ours)
    assert_same(graph(copies(arguments)), function(**arguments))


@pytest.mark.parametrize(
    "name", ["Fp8BlockLinear", "Nvfp4Linear-w4a4", "Fp8Experts", "GroupedExperts"]
)
def test_export(device, name):
    layer, arguments = public_call(name, device)
    batched = {key: tensor.unflatten(0, (2, 3)) for key, tensor in arguments.items()}
    program = torch.export.export(layer, (), batched)
    assert_same(program.module()(**batched), layer(**batched))
