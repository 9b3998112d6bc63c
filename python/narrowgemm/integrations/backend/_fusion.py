"""A pass over Inductor's graph that joins our linear layers with their norms and activations."""

import operator
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node, map_arg

from narrowgemm._steps import Activation, activation_members
from narrowgemm.integrations.backend._matching import (
    RESHAPES,
    SETTINGS,
    Gated,
    Norm,
    NormReader,
    layer_before,
    out_index,
    outputs_of,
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


def _named(overload: Any, *first: object) -> dict[str, object]:
    names = (argument.name for argument in overload._schema.arguments)
    return dict(zip(names, first, strict=False))


class _Rewriter:
    """Replaces one call of `linear` or `mlp`, with new nodes just before it."""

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

    def _replace(self, overload: Any, arguments: Mapping[str, object]) -> Node:
        fused = self._call(auto_functionalized, overload, **arguments)
        out = self._call(operator.getitem, fused, out_index(overload))
        for user in outputs_of(self._linear):
            user.replace_all_uses_with(out)
        return fused

    def _with_step(self, overload: Any, *first: object) -> Node:
        """`first` are `x` and the step's arguments. The others stay as they are."""
        return self._replace(overload, {**self._linear.kwargs, **_named(overload, *first)})

    def take_activation(self, step: Gated) -> None:
        members = activation_members(Activation(step.name))
        self._with_step(ours.activation_linear.default, self._matrix(step.x), *members)

    def take_layer(self, gate_up: Node, step: Gated) -> None:
        """Make an `mlp` of that layer, the activation and this one."""
        no_norm, function = (
            (None, None, None, 0.0, False),
            activation_members(Activation(step.name)),
        )
        arguments = _named(ours.mlp.default, gate_up.kwargs["x"], *no_norm, *function)
        for half, layer in (("gate_up", gate_up), ("down", self._linear)):
            for name, given in layer.kwargs.items():
                if name == "w" or name.startswith("w_"):
                    arguments[f"w_{half}{name[1:]}"] = given
                elif name in ("bias", "input_scale"):
                    arguments[f"{half}_{name}"] = given
        shared = {name: self._linear.kwargs[name] for name in ("addend", "out", *SETTINGS)}
        self._replace(ours.mlp.default, {**arguments, **shared, "add_input": False})

    def take_norm(self, step: Norm) -> None:
        x, residual, residual_out = self._matrix(step.x), None, None
        if step.residual is not None:
            residual = self._matrix(step.residual)
            place = {"dtype": value(x).dtype, "device": value(x).device}
            residual_out = self._call(aten.empty.memory_format, self._sizes(x), **place)
        members = step.weight, residual, residual_out, step.eps, step.gemma
        is_mlp = self._linear.args[0] is ours.mlp.default
        fused = self._with_step(
            ours.mlp.default if is_mlp else ours.norm_linear.default, x, *members
        )
        for old in step.sums:
            new = self._call(operator.getitem, fused, 1)
            if value(old).ndim != 2:
                new = self._call(aten.reshape.default, new, self._sizes(step.x))
            _move_reshapes(old, self._linear)
            old.replace_all_uses_with(new, lambda user: user > self._linear)


def _calls(graph: Graph, *overloads: object) -> list[Node]:
    nodes = graph.find_nodes(op="call_function", target=auto_functionalized)
    return [node for node in nodes if node.args[0] in overloads]


def fuse_steps(graph: Graph, read_norm: NormReader) -> Counter[str]:
    """Rewrite a post-grad graph that is still functional, and count each "norm" and "activation".

    Only the first form of `auto_functionalized` is known, which Inductor uses when
    `enable_auto_functionalized_v2` is off.
    """
    stable_topological_sort(graph)  # Earlier passes need not leave it in order, or clean.
    graph.eliminate_dead_code()
    counts: Counter[str] = Counter()
    for node in _calls(graph, ours.linear.default):
        if isinstance(step := step_before(node, read_norm), Gated):
            if gate_up := layer_before(node, step):
                _Rewriter(node).take_layer(gate_up, step)
            else:
                _Rewriter(node).take_activation(step)
            counts["activation"] += 1
    graph.eliminate_dead_code()
    for node in _calls(graph, ours.linear.default, ours.mlp.default):
        has_norm = node.kwargs.get("norm_weight") is not None or node.kwargs.get("add_input")
        if not has_norm and isinstance(step := step_before(node, read_norm), Norm):
            _Rewriter(node).take_norm(step)
            counts["norm"] += 1
    graph.eliminate_dead_code()
    return counts
