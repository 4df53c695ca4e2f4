"""The syntax tree. Every `at` is an offset into the text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An expression. Nodes compare by identity, and a binding's node is shared by all its uses."""

    at: int
    name: str = ""
    children: tuple[Node, ...] = ()
    number: int | float = 0


class Literal(Node):
    """`number`."""


class Extent(Node):
    """`X.0`: the extent of tensor `name` along the axis `number`."""


class Dots(Node):
    """`...` among subscripts."""


class Operation(Node):
    """An operator, by its symbol. Once checked, also a built-in function."""


class Name(Node):
    """A bare name. Checking finds out what it means."""


class Call(Node):
    """`name(children)`. Checking finds out what it means."""


class IndexName(Node):
    """One of a statement's indices."""


class SizeName(Node):
    """A size from a def's signature."""


class Scalar(Node):
    """An input without subscripts."""


class Access(Node):
    """Any other read of a tensor."""


class Cast(Node):
    """A conversion to the type `name`."""


class Range(NamedTuple):
    name: Name
    start: Node
    stop: Node


class Binding(NamedTuple):
    name: Name
    value: Node


class Statement(NamedTuple):
    target: Call
    operator: Operation
    value: Node
    equivalent: Call | None
    """What follows `<=>`."""
    clauses: tuple[Range | Binding | Node, ...]
    """A bare expression is what follows `exists`."""


class Declaration(NamedTuple):
    at: int
    name: str
    element: Name | None = None
    sizes: tuple[Node, ...] | None = None


class Def(NamedTuple):
    """Bare statements are a Def with an empty name and no declarations."""

    at: int
    name: str
    inputs: tuple[Declaration, ...]
    results: tuple[Declaration, ...]
    statements: tuple[Statement, ...]


def postorder(roots: Iterable[Node], inside: Callable[[Node], Sequence[Node]] | None = None) -> list[Node]:
    """Each node once, after its children and from left to right. `inside` picks the children to visit."""
    done: dict[Node, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, opened = pending.pop()
        if opened or not node.children:
            done[node] = None
        elif node not in done:
            pending.append((node, True))
            pending += [(child, False) for child in reversed(inside(node) if inside else node.children)]
    return list(done)
