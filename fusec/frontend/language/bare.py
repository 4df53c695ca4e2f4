"""Bare statements declare nothing, so the way that a name is used must tell what it is."""

from __future__ import annotations

from collections.abc import Callable, Iterable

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
    uses = _Uses(statement, is_tensor)
    reads = uses.reads()
    taken = uses.indices([statement.target, *reads]) | uses.bindings.keys()
    names = [node for node in uses.nodes if isinstance(node, Name) and node.name.lower() not in NOT_FINITE]
    scalars = [node for node in names if node.name not in taken]
    measured = [node for node in uses.nodes if isinstance(node, Extent)]
    return sorted((node for node in (*reads, *scalars, *measured) if not is_tensor(node.name)), key=lambda n: n.at)


class _Uses:
    def __init__(self, statement: Statement, is_tensor: Callable[[str], bool]) -> None:
        clauses, self.is_tensor, self.reduces = statement.clauses, is_tensor, statement.operator.name != "="
        self.bindings = {each.name.name: each.value for each in clauses if isinstance(each, Binding)}
        self.left = {each.name for each in statement.target.children if isinstance(each, Name | Dots)}
        keys = [each for each in statement.target.children if not isinstance(each, Name | Dots)]
        self.ranged = {each.name.name for each in clauses if isinstance(each, Range)}
        self.bounds = [bound for each in clauses if isinstance(each, Range) for bound in (each.start, each.stop)]
        witnesses = [each for each in clauses if isinstance(each, Node)]
        self.nodes = postorder([*keys, statement.value, *self.bindings.values(), *self.bounds, *witnesses])

    def reads(self) -> list[Node]:
        """The calls that read a tensor. `sin(i)` is one only if nothing else could give `i` a range."""
        calls = [node for node in self.nodes if isinstance(node, Call)]
        certain: list[Node] = [call for call in calls if self._is_read(call)]
        unanchored = self.left - self.ranged - _names(self._subscript_parts(certain))
        return certain + [call for call in calls if call.name in BUILT_INS and _whole_names(call) & unanchored]

    def indices(self, reads: list[Node]) -> set[str]:
        """The names that plainly are indices, and those that a reduction could run over."""
        plain = self.left | self.ranged | _names(subscript for read in reads for subscript in read.children)
        if not self.reduces:
            return plain
        parts, varying = self._subscript_parts(reads), set[Node]()
        for node in parts:
            if (isinstance(node, Name) and node.name in plain) or varying.intersection(_operands(node)):
                varying.add(node)
        strides = [factor for node in varying if node.name == "*" for factor in node.children if factor not in varying]
        return plain | (_names(parts) - _names(postorder([*self.bounds, *strides])))

    def _is_read(self, call: Call) -> bool:
        if self.is_tensor(call.name) or (call.name not in BUILT_INS and call.name not in TYPES):
            return True
        if call.name in _BESSEL:  # common names for tensors, and rare functions of an index
            return not any(map(self._holds_data, postorder(call.children, _operands)))
        names, arity = _whole_names(call), BUILT_INS[call.name].arity if call.name in BUILT_INS else 1
        return "..." in names or (len(call.children) != arity and bool(names & self.left))

    def _holds_data(self, node: Node) -> bool:
        is_named = isinstance(node, Name) and (node.name in self.bindings or self.is_tensor(node.name))
        return is_named or isinstance(node, Call) or isinstance(node.number, float)

    def _subscript_parts(self, reads: list[Node]) -> list[Node]:
        """The arithmetic in the subscripts of `reads`, followed through bindings. Operands come before operators."""
        parts = postorder([subscript for read in reads for subscript in read.children], _operands)
        names = _names(parts)
        for name, value in reversed(self.bindings.items()):
            if name in names:
                parts += (more := postorder([value], _operands))
                names |= _names(more)
        return parts


def _names(nodes: Iterable[Node]) -> set[str]:
    return {node.name for node in nodes if isinstance(node, Name)}


def _whole_names(call: Call) -> set[str]:
    """The arguments, if all are bare names or `...`, and the call could be a read."""
    is_plain = call.name not in ("min", "max") and all(isinstance(each, Name | Dots) for each in call.children)
    return {each.name for each in call.children} if is_plain else set()


def _operands(node: Node) -> tuple[Node, ...]:
    return node.children if isinstance(node, Operation) else ()
