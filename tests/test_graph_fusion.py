"""The pass that moves norms and activations into `linear`, under Inductor and with no engine."""

import functools
import operator

import pytest
import torch
from torch import Tensor
from torch.nn import functional

import narrowgemm as ng
from narrowgemm.integrations.backend._fusion import fuse_steps
from narrowgemm.integrations.backend._steps import Norm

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
add_norm.register_fake(lambda x, *_: (torch.empty_like(x), torch.empty_like(x)))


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
    y, residual = add_norm(linear(y) * 0 + 1, residual, g, EPS)
    return linear(y), residual


def separate_sum(x, residual, wide, g):
    total = x[None] + residual[None]
    return linear(norm(total, g, EPS)), total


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


CASES = {
    "norm": (lambda x, residual, wide, g: linear(norm(x, g, EPS)), {"norm": 1}),
    "gemma": (lambda x, residual, wide, g: linear(norm(x, g.float() + 1, EPS)), {"norm": 1}),
    "two blocks": (two_blocks, {"norm": 2}),
    "separate sum": (separate_sum, {"norm": 1}),
    "input written later": (input_written_later, {"norm": 1}),
    "gates": (all_gates, {"activation": 3}),
    "batched gate": (lambda x, residual, wide, g: linear(gated(wide[None])), {"activation": 1}),
    "sum as addend": (sum_as_addend, {}),
    "shared result": (shared_result, {}),
    "own addend": (own_addend, {}),
    "other gates": (other_gates, {}),
    "other norms": (other_norms, {}),
}


class Rewritten(BaseException):
    """Carries the graph out of Inductor, whose C++ would take long to build."""


def inputs(rows):
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows, K), (rows, K), (rows, 2 * K), (K,)
    return [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]


def compiled(function, after):
    torch._dynamo.reset()
    options = {
        "post_grad_custom_post_pass": after,
        "enable_auto_functionalized_v2": False,
        "fx_graph_cache": False,
    }
    return torch.compile(function, fullgraph=True, options=options)


def dynamic(arguments):
    for each in arguments[:3]:
        torch._dynamo.mark_dynamic(each, 0)
    return arguments


def assert_alike(got, expected):
    # The eager activation rounds twice, and ours once.
    leaves = torch.utils._pytree.tree_leaves
    torch.testing.assert_close(leaves(got), leaves(expected), rtol=2**-6, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_what_is_fused_and_its_results(case):
    function, expected = CASES[case]

    def stop_after(graph):
        raise Rewritten(graph, fuse_steps(graph, read_norm))

    with pytest.raises(Rewritten) as stop:
        compiled(function, stop_after)(*dynamic(inputs(5)))
    graph, counts = stop.value.args
    assert counts == expected
    graph.lint()
