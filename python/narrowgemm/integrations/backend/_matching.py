"""Finds the norm or the activation that makes a linear layer's input, in Inductor's graph."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor.pattern_matcher import fwd_only
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn import functional

aten = torch.ops.aten

RESHAPES = (aten.reshape.default, aten.view.default)
# The arguments of which `mlp` has one for both of its layers.
SETTINGS = ("activations", "pow2_scales", "label", "batch_invariant", "options")
_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": functional.silu,
    "geglu": functional.gelu,
    "geglu-tanh": functools.partial(functional.gelu, approximate="tanh"),
}


class Norm(NamedTuple):
    """An RMSNorm of `x + residual` over the whole last dimension, computed in float32."""

    x: Node
    weight: Node
    eps: float
    residual: Node | None = None
    sums: tuple[Node, ...] = ()
    """The nodes that give `x + residual` to the rest of the graph."""
    gemma: bool = False


class Gated(NamedTuple):
    """An activation of the first half of `x`, times the second half."""

    x: Node
    name: str


# An engine has its own operators for a norm. Given a node, this says if it is the result of one.
NormReader = Callable[[Node], Norm | None]


def value(node: Any) -> Any:
    """The node's fake tensor."""
    return node.meta["val"]


def out_index(overload: Any) -> int:
    """The place of `out` among the results of its functional form, which start with None."""
    return 1 + [each.name for each in overload._schema.arguments if each.is_write].index("out")


def outputs_of(layer: Node) -> list[Node]:
    """The nodes that give a layer's `out` to the rest of the graph."""
    return [user for user in layer.users if user.args[1] == out_index(layer.args[0])]


def _arguments(node: object, *targets: object) -> tuple[Any, ...]:
    """Those of a call of one of `targets` without keywords. Any other node has none."""
    is_call = isinstance(node, Node) and node.target in targets and not node.kwargs
    return node.args if isinstance(node, Node) and is_call else ()


def _same_shape(a: Any, b: Any) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def _alike(a: object, b: object) -> bool:
    """Whether both are tensors, and an operation on the two neither broadcasts nor promotes."""
    if not (isinstance(a, Node) and isinstance(b, Node) and isinstance(value(b), Tensor)):
        return False
    return value(a).dtype == value(b).dtype and _same_shape(value(a).shape, value(b).shape)


def _reshapes(node: Node) -> list[Node]:
    """The node, and back from it those that have the same rows under other leading dimensions."""
    match _arguments(node, *RESHAPES):
        case (source, _) if _same_shape(value(source).shape[-1:], value(node).shape[-1:]):
            return [node, *_reshapes(source)]
    return [node]


@functools.cache
def _formula(name: str, dtype: torch.dtype) -> Node:
    """The result of a gate's function, as this release of Inductor decomposes it."""
    with torch._guards.tracing(None), unset_fake_temporarily():
        traced = fwd_only(lambda x: _GATES[name](x), [torch.zeros(2, 2, dtype=dtype, device="cpu")])
    return traced.graph.output_node().all_input_nodes[0]


def _follows(formula: object, node: object, inputs: set[Node]) -> bool:
    """Whether `node` is computed just as `formula` is. What stands for its input joins `inputs`."""
    if not isinstance(formula, Node) or not isinstance(node, Node):
        return formula == node
    if formula.op == "placeholder":
        inputs.add(node)
        return True
    return (
        (formula.target, formula.kwargs, len(formula.args))
        == (node.target, node.kwargs, len(node.args))
    ) and all(_follows(a, b, inputs) for a, b in zip(formula.args, node.args, strict=True))


def _whole(half: Node, index: int) -> Node | None:
    """The tensor of whose columns this is the first half, or the second."""
    width = value(half).shape[-1]
    match _arguments(half, aten.slice.Tensor):
        case (source, int(dim), int(start), _) if isinstance(width, int):
            shape = value(source).shape
            is_half = dim in (-1, len(shape) - 1) and _same_shape(shape[-1:], [2 * width])
            return _reshapes(source)[-1] if is_half and start == index * width else None
    return None


def _gated(result: Node) -> Gated | None:
    factors = _arguments(result, aten.mul.Tensor)
    if not factors or not all(_alike(result, each) for each in factors):
        return None
    for activated, up in (factors, factors[::-1]):
        if (x := _whole(up, 1)) is None:
            continue
        for name in _GATES:
            gates: set[Node] = set()
            if _follows(_formula(name, value(x).dtype), activated, gates) and all(
                _whole(gate, 0) is x for gate in gates
            ):
                return Gated(x, name)
    return None


def _with_stored_weight(norm: Norm) -> Norm | None:
    """Find Gemma's `1 + weight`. Any other weight that is computed would need a kernel still."""
    weight, gemma = norm.weight, False
    if value(weight).dtype not in (value(norm.x).dtype, torch.float32):
        return None
    match _arguments(weight, aten.add.Tensor):
        case (Node() as wide, 1) if value(wide).dtype == torch.float32:
            widened = _arguments(wide, torch.ops.prims.convert_element_type.default)
            weight, gemma = widened[0] if widened else wide, True
    is_stored = weight.op == "placeholder" and value(weight).dtype.is_floating_point
    if is_stored and _same_shape(value(weight).shape, value(norm.x).shape[-1:]):
        return norm._replace(weight=weight, gemma=gemma)
    return None


def _norm(result: Node, linear: Node, read_norm: NormReader) -> Norm | None:
    norm = read_norm(result)
    if norm is None or not _alike(result, norm.x) or (norm := _with_stored_weight(norm)) is None:
        return None

    def can_wait(node: Node) -> bool:
        return all(
            user is result or user > linear or (user.target in RESHAPES and can_wait(user))
            for user in node.users
        )

    def can_take(*sums: Node) -> bool:  # The linear layer will write the sum, and by rows.
        return all(can_wait(each) and value(each).is_contiguous() for each in sums)

    if norm.residual is not None:
        return norm if _alike(norm.x, norm.residual) and can_take(*norm.sums) else None
    terms = _arguments(norm.x, aten.add.Tensor)
    if len(terms) == 2 and all(_alike(norm.x, each) for each in terms) and can_take(norm.x):
        return norm._replace(x=terms[0], residual=terms[1], sums=(norm.x,))
    return norm


def _writes_between(first: Node, last: Node) -> bool:
    node = first.next
    while node is not last:
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            return True
        node = node.next
    return False


def step_before(linear: Node, read_norm: NormReader) -> Norm | Gated | None:
    """The step that makes this layer's `x`, if nothing else reads its result."""
    x: Any = linear.kwargs["x"]
    try:
        chain = _reshapes(x)
        if any(len(each.users) > 1 for each in chain) or [*linear.kwargs.values()].count(x) > 1:
            return None
        step = _norm(chain[-1], linear, read_norm) or _gated(chain[-1])
    except KeyError:  # Another pass has made a node with no fake tensor.
        return None
    if step is None:
        return None
    # The step will read its inputs later than it does now.
    first = min(user for each in step if isinstance(each, Node) for user in each.users)
    return None if _writes_between(first, linear) else step


def _readers(node: Node) -> list[Node]:
    """Those of the node's values, under any shape."""
    return [
        reader
        for user in node.users
        for reader in (_readers(user) if user.target in RESHAPES else [user])
    ]


def layer_before(down: Node, step: Gated) -> Node | None:
    """The plain linear layer that makes the activation's input, if `mlp` can stand for both."""
    arguments = _arguments(step.x, operator.getitem)
    if not arguments or arguments[0].target is not auto_functionalized:
        return None
    gate_up: Node = arguments[0]
    first, second = gate_up.kwargs, down.kwargs
    can_join = (
        gate_up.args[0] is torch.ops.narrowgemm.linear.default
        and first["addend"] is None
        and all(first[name] == second[name] for name in SETTINGS)
        and value(first["x"]).dtype == value(step.x).dtype
        and len(_readers(step.x)) == 2  # The two halves.
        and not _writes_between(gate_up, down)
    )
    return gate_up if can_join else None
