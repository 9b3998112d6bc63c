"""The pass that moves norms and activations into `linear`, under Inductor and with no engine."""

import functools
import operator
import re

import pytest
import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

import narrowgemm as ng
from graph_passes import compiled_with
from narrowgemm.integrations.backend._fusion import fuse_steps
from narrowgemm.integrations.backend._matching import Norm

K, EPS = 128, 0.25  # So large an epsilon shows in the result.


@torch.library.custom_op("test_engine::norm", mutates_args=())
def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.double()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


@torch.library.custom_op("test_engine::add_norm", mutates_args=())
def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = (x + residual).to(x.dtype)
    return norm(total, weight, eps), total


norm.register_fake(lambda x, *_: torch.empty_like(x))
add_norm.register_fake(lambda x, residual, *_: (torch.empty_like(x), (x + residual).to(x.dtype)))


def read_norm(result):
    if result.target is torch.ops.test_engine.norm.default:
        return Norm(*result.args)
    call = result.args[0] if result.target is operator.getitem and result.args[1] == 0 else result
    if call.target is torch.ops.test_engine.add_norm.default:
        x, residual, weight, eps = call.args
        return Norm(x, weight, eps, residual, tuple(set(call.users) - {result}))
    return None


# With the identity for weights, a layer's result shows each element of its input.
linear = functools.partial(ng.linear, w=torch.eye(K, dtype=torch.bfloat16))


def gated(x, function=functional.silu):
    return function(x[..., :K]) * x[..., K:]


def two_blocks(x, residual, wide, g):
    y, residual = add_norm(x, residual, g, EPS)
    y, residual = add_norm(linear(y), residual, g, EPS)
    return linear(y), residual


def separate_sum(x, residual, wide, g):
    total = x[None] + residual[None]
    return linear(norm(total, g, EPS)), total


def reshaped_sum(x, residual, wide, g):
    y, total = add_norm(x, residual, g, EPS)
    total = total.view(1, -1, K)
    heads = total.view(-1, 2, K // 2)
    return linear(y), total.neg(), heads.neg()


def sum_as_addend(x, residual, wide, g):
    y, total = add_norm(x, residual, g, EPS)
    return linear(y, addend=total)


def input_written_later(x, residual, wide, g):
    y, total = add_norm(x, residual, g, EPS)
    residual.zero_()
    return linear(y), total


def shared_result(x, residual, wide, g):
    y = norm(x, g, EPS)
    return linear(y), y


def own_addend(x, residual, wide, g):
    y = norm(x, g, EPS)
    return linear(y, addend=y)


def all_gates(x, residual, wide, g):
    tanh = functools.partial(functional.gelu, approximate="tanh")
    return [linear(gated(wide, each)) for each in (functional.silu, functional.gelu, tanh)]


def other_gates(x, residual, wide, g):
    return (
        linear(gated(wide, functional.mish)),
        linear(gated(wide, lambda gate: gate / (1 + (-2 * gate).exp()))),
        linear(functional.silu(wide[:, K:]) * wide[:, :K]),
        linear(functional.silu(wide[:, ::2]) * wide[:, K:]),
        linear(functional.silu(x) * wide[:, K:]),
        linear(functional.silu(wide[:, :K]) * wide.neg()[:, K:]),
    )


def other_norms(x, residual, wide, g):
    return (
        linear(norm(x, g.float() + 2, EPS)),
        linear(norm(x, g + 1, EPS)),
        linear(norm(x.view(-1, 2, K // 2), g[: K // 2], EPS).view(-1, K)),
        linear(add_norm(x, residual[:1], g, EPS)[0]),
        linear(add_norm(x, residual.float(), g, EPS)[0]),
    )


# Gate and up are the input and its negative.
gate_up = functools.partial(ng.linear, w=torch.cat([torch.eye(K), -torch.eye(K)]).bfloat16())


def mlp_block(x, residual, wide, g):
    y, total = add_norm(x[None], residual[None], g, EPS)
    return linear(gated(gate_up(y, bias=torch.cat([g, -g]))), bias=-g.abs()), total


def shared_gate_up(x, residual, wide, g):
    both = gate_up(norm(x, g, EPS))
    return linear(gated(both)), both


def unlike_layers(x, residual, wide, g):
    return (
        linear(gated(gate_up(x, addend=wide))),
        linear(gated(gate_up(x, options=ng.Options(batch_invariant=True)))),
    )


CASES = {
    "mlp": (mlp_block, {"norm": 1, "activation": 1}),
    "shared gate and up": (shared_gate_up, {"norm": 1, "activation": 1}),
    "unlike layers": (unlike_layers, {"activation": 2}),
    "norm": (lambda x, residual, wide, g: linear(norm(x, g, EPS)), {"norm": 1}),
    "gemma": (lambda x, residual, wide, g: linear(norm(x, g.float() + 1, EPS)), {"norm": 1}),
    "two blocks": (two_blocks, {"norm": 2}),
    "separate sum": (separate_sum, {"norm": 1}),
    "reshaped sum": (reshaped_sum, {"norm": 1}),
    "input written later": (input_written_later, {"norm": 1}),
    "gates": (all_gates, {"activation": 3}),
    "batched gate": (lambda x, residual, wide, g: linear(gated(wide[None])), {"activation": 1}),
    "sum as addend": (sum_as_addend, {}),
    "shared result": (shared_result, {}),
    "own addend": (own_addend, {}),
    "other gates": (other_gates, {}),
    "other norms": (other_norms, {}),
}


def inputs(rows):
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows, K), (rows, K), (rows, 2 * K), (K,)
    *batched, g = [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]
    for each in batched:
        torch._dynamo.mark_dynamic(each, 0)
    return *batched, g


@pytest.mark.parametrize("case", CASES)
def test_what_is_fused_and_its_results(case):
    function, expected = CASES[case]
    counts = []
    compiled = compiled_with(lambda graph: counts.append(fuse_steps(graph, read_norm)), function)
    for rows in (5, 19):
        given, own = inputs(rows), inputs(rows)
        # An eager activation is rounded twice, and ours once.
        torch.testing.assert_close(compiled(*given), function(*own), rtol=2**-6, atol=1e-5)
        assert all(map(torch.equal, given, own))
    assert counts == [expected]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (mlp_block, ["mlp"]),
        (shared_gate_up, ["norm_linear", "activation_linear"]),
        (unlike_layers, ["linear", "activation_linear"] * 2),
    ],
)
def test_two_layers_become_an_mlp_only_where_nothing_is_lost(function, expected):
    calls = []

    def fuse(graph):
        fuse_steps(graph, read_norm)
        calls.extend(n.args[0]._opname for n in graph.nodes if n.target is auto_functionalized)

    compiled_with(fuse, function)(*inputs(5))
    assert calls == expected


def test_inductor_adds_no_kernel_or_copy():
    def block(x, residual, wide, g):
        y, total = add_norm(linear(gated(wide)).view(1, -1, K), residual[None], g, EPS)
        return linear(norm(x, g, EPS)), linear(y), total, mlp(norm(residual, g, EPS))

    def mlp(x):
        return linear(gated(gate_up(x)))

    options = {
        "post_grad_custom_post_pass": lambda graph: fuse_steps(graph, read_norm),
        "enable_auto_functionalized_v2": False,
        "fx_graph_cache": False,
    }
    compiled = torch.compile(block, fullgraph=True, options=options)
    _, (code,) = run_and_get_code(compiled, *inputs(5))
    calls = re.findall(r"^ +(?:buf\d+ = )?(torch\.ops\.[\w.]+|cpp_\w+)\(", code, re.MULTILINE)
    names = ("activation_linear", "mlp", "norm_linear", "norm_linear")
    assert sorted(calls) == [f"torch.ops.narrowgemm.{name}.default" for name in names]
    x, residual, wide, g = inputs(19)
    exact = ng.activate(wide, "swiglu") + residual
    activated = ng.activate(gate_up(norm(residual, g, EPS)))
    expected = norm(x, g, EPS), norm(exact, g, EPS)[None], exact[None], activated
    torch.testing.assert_close(compiled(x, residual, wide, g), expected, rtol=2**-7, atol=0)
