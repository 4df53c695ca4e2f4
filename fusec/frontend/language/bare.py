"""Bare statements declare nothing, so the way that a name is used must tell what it is."""

from __future__ import annotations

from collections.abc import Callable

from fusec.frontend.language.functions import BUILT_INS, TYPES
from fusec.frontend.language.syntax import (
    Binding,
    Call,
    Dots,
    Extent,
    Name,
    Node,
    Operation,
    Range,
    Statement,
    postorder,
)

NOT_FINITE = ("inf", "infinity", "nan")

_BESSEL = ("j0", "j1", "y0", "y1")


def new_inputs(statement: Statement, is_tensor: Callable[[str], bool]) -> list[Node]:
    """The uses of tensors and scalars that nothing has named before, in the order of the text."""
    bindings = {each.name.name: each.value for each in statement.clauses if isinstance(each, Binding)}
    ranges = [each for each in statement.clauses if isinstance(each, Range)]
    witnesses = [each for each in statement.clauses if isinstance(each, Node)]
    bounds = [bound for each in ranges for bound in (each.start, each.stop)]
    nodes = postorder([statement.value, *bindings.values(), *bounds, *witnesses])
    left = {index.name for index in statement.target.children}
    ranged = {each.name.name for each in ranges}

    def names_in(reads: list[Node]) -> tuple[list[Node], set[str]]:
        """The arithmetic in the subscripts of `reads`, followed through bindings, and the names in it."""
        parts = postorder([subscript for read in reads for subscript in read.children], _operands)
        names = {node.name for node in parts if isinstance(node, Name)}
        for name, value in reversed(bindings.items()):
            if name in names:
                parts += (more := postorder([value], _operands))
                names |= {node.name for node in more if isinstance(node, Name)}
        return parts, names

    calls = [node for node in nodes if isinstance(node, Call)]
    reads: list[Node] = [call for call in calls if is_tensor(call.name) or _arity(call.name) is None]
    unanchored = left - ranged - names_in(reads)[1]
    reads += [call for call in calls if _arity(call.name) and _reads_despite_name(call, left, unanchored)]

    # A name is an index if it plainly is one, or if a reduction could run over it. Any other is a scalar.
    indices = left | ranged | {each.name for read in reads for each in read.children if isinstance(each, Name)}
    if statement.operator.name != "=":
        parts, names = names_in(reads)
        varying: set[Node] = set()
        for node in postorder(parts, _operands):
            if (isinstance(node, Name) and node.name in indices) or varying.intersection(_operands(node)):
                varying.add(node)
        strides = [factor for node in varying if node.name == "*" for factor in node.children if factor not in varying]
        indices |= names - {node.name for node in postorder([*bounds, *strides])}
    scalars = [
        node
        for node in nodes
        if isinstance(node, Name)
        and node.name not in indices
        and node.name not in bindings
        and node.name.lower() not in NOT_FINITE
    ]
    uses = [*reads, *scalars, *(node for node in nodes if isinstance(node, Extent))]
    return sorted((node for node in uses if not is_tensor(node.name)), key=lambda node: node.at)


def _operands(node: Node) -> tuple[Node, ...]:
    return node.children if isinstance(node, Operation) else ()


def _arity(name: str) -> int | None:
    return 1 if name in TYPES else BUILT_INS[name].arity if name in BUILT_INS else None


def _reads_despite_name(call: Call, left: set[str], unanchored: set[str]) -> bool:
    """Whether a call of a built-in's name makes more sense as a read: `y1(i)` does, and `sin(i)` mostly does not."""
    if call.name in _BESSEL:
        parts = postorder(call.children, _operands)
        return not any(isinstance(node, Call) or isinstance(node.number, float) for node in parts)
    if call.name in ("min", "max") or not all(isinstance(each, Name | Dots) for each in call.children):
        return False
    names = {each.name for each in call.children}
    return (
        bool(call.name not in TYPES and names & unanchored)
        or "..." in names
        or (len(call.children) != _arity(call.name) and bool(names & left))
    )
