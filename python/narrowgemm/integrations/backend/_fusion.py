"""A pass over Inductor's graph that moves norms and activations into our linear layers."""

import operator
from collections import Counter
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node, map_arg

from narrowgemm._steps import Activation, activation_members
from narrowgemm.integrations.backend._matching import (
    RESHAPES,
    Gated,
    Norm,
    NormReader,
    step_before,
    value,
)

aten, ours = torch.ops.aten, torch.ops.narrowgemm


def _move_reshapes(node: Node, anchor: Node) -> None:
    """Put those of `node` that precede `anchor` behind it."""
    for user in node.users:
        if user.target in RESHAPES and user < anchor:
            anchor.append(user)
            _move_reshapes(user, user)


class _Rewriter:
    """Replaces one call of `linear`, with new nodes just before it."""

    def __init__(self, linear: Node) -> None:
        self._linear = linear

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        graph = self._linear.graph
        with graph.inserting_before(self._linear):
            node = graph.call_function(target, args, kwargs)
        with value(self._linear.kwargs["x"]).fake_mode, enable_python_dispatcher():
            node.meta["val"] = target(*map_arg(args, value), **map_arg(kwargs, value))
        return node

    def _sizes(self, x: Node) -> list[int | Node]:
        return [
            size if isinstance(size, int) else self._call(aten.sym_size.int, x, dim)
            for dim, size in enumerate(value(x).shape)
        ]

    def _matrix(self, x: Node) -> Node:
        if value(x).ndim == 2:
            return x
        return self._call(aten.reshape.default, x, [-1, self._sizes(x)[-1]])

    def _replace(self, overload: Any, out_index: int, *first: object) -> Node:
        """`first` are `x` and the step's arguments. The others stay as they are."""
        names = (argument.name for argument in overload._schema.arguments)
        arguments = {**self._linear.kwargs, **dict(zip(names, first, strict=False))}
        fused = self._call(auto_functionalized, overload, **arguments)
        out = self._call(operator.getitem, fused, out_index)
        for user in self._linear.users:
            user.replace_all_uses_with(out)
        return fused

    def take_activation(self, step: Gated) -> None:
        members = activation_members(Activation(step.name))
        self._replace(ours.activation_linear.default, 1, self._matrix(step.x), *members)

    def take_norm(self, step: Norm) -> None:
        x, residual, residual_out = self._matrix(step.x), None, None
        if step.residual is not None:
            residual = self._matrix(step.residual)
            place = {"dtype": value(x).dtype, "device": value(x).device}
            residual_out = self._call(aten.empty.memory_format, self._sizes(x), **place)
        members = step.weight, residual, residual_out, step.eps, step.gemma
        fused = self._replace(ours.norm_linear.default, 2, x, *members)
        for old in step.sums:
            new = self._call(operator.getitem, fused, 1)
            if value(old).ndim != 2:
                new = self._call(aten.reshape.default, new, self._sizes(step.x))
            _move_reshapes(old, self._linear)
            old.replace_all_uses_with(new, lambda user: user > self._linear)


def fuse_steps(graph: Graph, read_norm: NormReader) -> Counter[str]:
    """Rewrite a post-grad graph that is still functional, and count each "norm" and "activation".

    Only the first form of `auto_functionalized` is known, which Inductor uses when
    `enable_auto_functionalized_v2` is off.
    """
    stable_topological_sort(graph)  # Earlier passes need not leave it in order, or clean.
    graph.eliminate_dead_code()
    counts: Counter[str] = Counter()
    for node in graph.find_nodes(op="call_function", target=auto_functionalized):
        if node.args[0] is not ours.linear.default:
            continue
        match step_before(node, read_norm):
            case Norm() as norm:
                _Rewriter(node).take_norm(norm)
                counts["norm"] += 1
            case Gated() as gated:
                _Rewriter(node).take_activation(gated)
                counts["activation"] += 1
    graph.eliminate_dead_code()
    return counts
