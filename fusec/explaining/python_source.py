"""Reads from Python's source what one instruction computes, and which variable its statement assigns."""

from __future__ import annotations

import ast
import dis
import linecache
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import NamedTuple

_LONGEST_EXPRESSION = 26
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


class Line(NamedTuple):
    """A line of the user's. Its text is empty if the source is not to be had."""

    file: str
    number: int
    text: str

    def __str__(self) -> str:
        where = f"{self.file}:{self.number}" if self.file else f"line {self.number}"
        return f"{where}: {self.text}" if self.text else where


@dataclass(frozen=True, eq=False)
class Destination:
    """What becomes of the value of a whole expression, such as the right side of an assignment."""

    variable: str = ""
    is_returned: bool = False
    unpacked_to: tuple[str, ...] = ()
    """The variables of a tuple's items."""


class Instruction(NamedTuple):
    line: Line
    expression: str
    """A short form of what it computes, or nothing if there is none."""
    destination: Destination
    """Where the value goes of the whole expression that the instruction is a part of."""
    is_forwarding: bool = False
    """Whether it only passes its function's `*args` on, and returns the result."""


class _Node(NamedTuple):
    node: ast.AST
    statement: ast.AST
    destination: Destination


class SourceReader:
    """Parses each file once."""

    def __init__(self) -> None:
        self.instruction = cache(self._instruction)
        self._nodes = cache(_nodes_by_end)
        self._positions = cache(lambda code: list(code.co_positions()))

    def _instruction(self, file: str, code: CodeType, offset: int) -> Instruction:
        """The file is given apart, since code from two files can compare equal."""
        number, last, column, end = self._positions(code)[offset // 2]
        line = Line(os.path.basename(file), number or code.co_firstlineno, "")
        ending = self._nodes(file).get((last, end), [])
        exact = [each for each in ending if _span(each.node)[:2] == (number, column)]
        # Python lets a method's call begin at the method's name, if that is on a later line.
        if not (found := exact or [each for each in ending if isinstance(each.node, ast.Call)]):
            return Instruction(line, "", _destination_in_bytecode(code, offset))
        node, statement, destination = found[-1]
        is_starred = isinstance(node, ast.Call) and any(isinstance(each, ast.Starred) for each in node.args)
        line = line._replace(text=_text(file, statement, line.number))
        return Instruction(line, _short_form(node, line.number), destination, is_starred and destination.is_returned)


def _span(node: ast.AST) -> tuple[int, ...]:
    return tuple(getattr(node, each, 0) for each in ("lineno", "col_offset", "end_lineno", "end_col_offset"))


def _nodes_by_end(file: str) -> dict[tuple[int, ...], list[_Node]]:
    """The nodes that end at each line and column, outermost first. There are none if the file cannot be parsed."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the file's own were given when it was compiled
            tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return {}
    nodes = defaultdict(list)
    pending = [_Node(tree, tree, Destination())]
    while pending:
        node, statement, destination = pending.pop()
        if isinstance(node, ast.stmt):
            statement, destination = node, Destination(_assigned(node))
        nodes[_span(node)[2:]].append(_Node(node, statement, destination))
        own = dict(_destinations(node, destination))
        pending += [_Node(child, statement, own.get(child, destination)) for child in ast.iter_child_nodes(node)]
    return nodes


def _assigned(statement: ast.stmt) -> str:
    match statement:
        case ast.AugAssign(target) | ast.AnnAssign(target) | ast.Assign([target, *_]):
            return _variable(target)
    return ""


def _destinations(node: ast.AST, own: Destination) -> Iterator[tuple[ast.AST, Destination]]:
    """Those children of a node whose values go elsewhere than its own."""
    match node:
        case ast.Return(ast.expr() as value) | ast.Lambda(body=value):
            yield value, Destination(is_returned=True)
        case ast.NamedExpr(target, value):
            yield value, Destination(target.id)
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values) as value) if len(targets) == len(values):
            yield value, Destination(unpacked_to=tuple(map(_variable, targets)))
        case ast.Tuple(values) if own.unpacked_to:
            yield from zip(values, map(Destination, own.unpacked_to))
        case ast.Tuple(values) if own.is_returned:
            yield from ((value, Destination()) for value in values)
        case _ if isinstance(node, _COMPREHENSIONS):
            yield from ((child, Destination()) for child in ast.iter_child_nodes(node))


def _variable(target: ast.expr) -> str:
    while isinstance(target, ast.Subscript):
        target = target.value
    return ast.unparse(target) if isinstance(target, ast.Name | ast.Attribute) else ""


def _destination_in_bytecode(code: CodeType, offset: int) -> Destination:
    """Without source, only a value that is stored or returned at once is known."""
    later = (each for each in dis.get_instructions(code) if each.offset > offset)
    following = next((each for each in later if each.opname != "CALL"), None)  # Python 3.11 may call in a PRECALL
    if following and following.opname.startswith(("STORE_FAST", "STORE_DEREF")):
        return Destination(following.argrepr.partition(",")[0])
    return Destination(is_returned=following is not None and following.opname == "RETURN_VALUE")


def _text(file: str, statement: ast.AST, number: int) -> str:
    """A simple statement on one line, or else just the numbered line."""
    first, _, last, _ = (number, 0, number, 0) if hasattr(statement, "body") else _span(statement)
    return " ".join(line.strip().rstrip("\\ ") for line in linecache.getlines(file)[first - 1 : last])


def _short_form(node: ast.AST, number: int) -> str:
    """The expression without its keywords, if that is short. A long call is known by its function and its line."""
    first, start, last, end = _span(node)
    is_small = first == last and end - start <= 3 * _LONGEST_EXPRESSION
    match node:
        case ast.Call(ast.Name(word) | ast.Attribute(attr=word) as function, arguments):
            text = ast.unparse(ast.Call(function, arguments, [])) if is_small else ""
            return text if 0 < len(text) <= _LONGEST_EXPRESSION else f"{word}@{number}"
        case ast.expr() if is_small and len(text := ast.unparse(node)) <= _LONGEST_EXPRESSION:
            return f"({text})"
    return ""
