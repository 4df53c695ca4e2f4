"""A Nest as text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from fusec.ir.expr import Expr
from fusec.ir.graph import Index
from fusec.ir.nest import Body, Contract, Fold, Loop, Map, Nest, Operation, Reduce, Tile


def show(nest: Nest, text: Callable[[Expr], object] = str) -> str:
    return "\n".join([str(nest.scheduler), *_lines(nest.body, "  ", text)])


def headline(statement: Operation | Loop | Fold, text: Callable[[Expr], object] = str) -> str:
    """A statement without its body."""
    match statement:
        case Map(target, value):
            return f"{text(target) if isinstance(target, Expr) else target} = Map({text(value)})"
        case Reduce(target, reducer, summed, value):
            return f"{target} += Reduce({reducer} {_listed(summed)}; {text(value)})"
        case Contract(target, _, left, right):
            return f"{target} += Contract({left}, {right})"
        case Loop(index, stop=Tile() as stop):
            return f"for {index} below {stop}"
        case Loop(index, window=(start, stop)):
            return f"for {index} from {start} below {stop}"
        case Loop(index, _, split):
            return f"for {index}, split by {split}" if split else f"for {index}"
        case Fold(steps):
            return f"fold {', '.join(str(step.target) for step in steps)}"


def _lines(body: Body, indent: str, text: Callable[[Expr], object]) -> Iterator[str]:
    for statement in body:
        yield indent + headline(statement, text)
        if isinstance(statement, Loop | Fold):
            yield from _lines(statement.body, indent + "  ", text)


def _listed(indices: Iterable[Index]) -> str:
    return ",".join(map(str, indices))
