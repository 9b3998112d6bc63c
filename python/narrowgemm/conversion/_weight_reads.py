"""Finds the layers whose `.weight` another module's forward pass reads.

Such a module would take codes for values, in any program that quantises the layer. Running the
model would show one branch only, and cannot be done without its weights, so this reads its source.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType

from torch.nn import Module


@dataclass(frozen=True)
class _Read:
    path: str
    """A pattern for the layer's name within the reader."""
    flags: tuple[str, ...]
    """The reader's attributes that must be true for the code to run."""


def read_layers(model: Module) -> set[str]:
    """Return the names of the modules whose weight is read from outside, in inference."""
    found = set()
    for prefix, module in model.named_modules():
        kind: type = type(module)
        paths = [
            read.path
            for read in _reads_of(kind)
            if all(flag != "training" and getattr(module, flag, True) for flag in read.flags)
        ]
        if paths:
            inner = (name for name, _ in module.named_modules())
            matching = filter(re.compile("|".join(paths)).fullmatch, inner)
            found |= {f"{prefix}.{name}".lstrip(".") for name in matching}
    return found


@functools.cache
def _reads_of(kind: type) -> list[_Read]:
    """Search `forward` and each method that it may come to call."""
    reads: list[_Read] = []
    waiting, seen = ["forward"], {"forward"}
    while waiting:
        name = waiting.pop()
        for base in kind.__mro__:
            member = vars(base).get(name)
            function = inspect.unwrap(getattr(member, "fget", member))  # type: ignore[arg-type]
            if base is Module or not isinstance(function, FunctionType):
                continue
            names = set(function.__code__.co_names)
            waiting += names - seen
            seen |= names
            try:
                tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
            except (OSError, SyntaxError):  # It was typed at a prompt, or is part of a line.
                continue
            reads += _search(tree, ())
    return reads


def _search(node: ast.AST, flags: tuple[str, ...]) -> Iterator[_Read]:
    if isinstance(node, ast.Attribute) and node.attr == "weight" and (path := _path(node.value)):
        yield _Read(path, flags)
    for child in ast.iter_child_nodes(node):
        is_guarded = isinstance(node, ast.If) and child in node.body
        yield from _search(child, flags + _flags(node.test) if is_guarded else flags)  # type: ignore[attr-defined]


def _flags(test: ast.expr) -> tuple[str, ...]:
    is_conjunction = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
    terms = map(ast.unparse, getattr(test, "values", ()) if is_conjunction else [test])
    return tuple(term[5:] for term in terms if re.fullmatch(r"self\.\w+", term))


def _path(node: ast.expr) -> str:
    """A subscript may be any one part of a name, and a local variable any module within."""
    parts: list[str] = []
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        parts.insert(0, node.attr if isinstance(node, ast.Attribute) else r"[^.]+")
        node = node.value
    start = "" if isinstance(node, ast.Name) and node.id == "self" else r"(.*\.)?"
    return start + r"\.".join(parts) if parts else ""
