"""Sorts a Graph's Ops by whether they come before, within or after a loop over pieces of some indices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fusec.ir.expr import Apply, Expr, walk
from fusec.ir.graph import Affine, Gather, Graph, Op, Position, Put, Read, Size, Tensor, accesses

Loops = frozenset[str]
"""The names of some loops."""
_NONE: Loops = frozenset()
_LINEAR = ("negative", "conjugate", "real", "imag")


class Phases(NamedTuple):
    before: list[Op]
    """The Ops that no piece changes."""
    each: list[Op]
    after: list[Op]
    """The Ops that need finished sums."""
    summed: dict[Tensor, Loops]
    """For each tensor of `each`, the loops over whose pieces it still has to be added up."""
    kept: Sequence[Tensor] = ()
    """The results that a later pass over the slices reads."""


def phases_of(
    graph: Graph, loops: Mapping[Size, str], late: Collection[str] = (), updated: Collection[str] = ()
) -> Phases:
    """The phases of a canonical graph. `loops` names the loop that cuts each size.

    Only `after` reads `late` inputs. One that is `updated` may also be read where a slice makes a piece of an output.

    An unfinished sum goes on through whatever is linear in it, until no loop is left to do more work. A named one goes
    on only through additions, and only to its one reader: a factor stays on its side of the sum, and a value is one.
    """
    readers = Counter([*graph.outputs, *(tensor for op in graph.ops for tensor in op.operands)])
    holds_named: set[Tensor] = set()
    phases, finished, all_loops = Phases([], [], [], {}), set(late), set(loops.values())
    for op in graph.ops:
        own = {loops[index.size] for index in op.indices if index.size in loops}
        summed = _unfinished(op.body, phases.summed)
        if summed and (summed & own or (op.summed and (op.reducer != "add" or summed == all_loops))):
            summed = None
        named = holds_named.intersection(op.operands)
        if named and (_scales(op.body, named) or any(readers[tensor] > 1 for tensor in named)):
            summed = None
        unready = {operand.name for operand in op.operands} & finished
        if unready and own == all_loops and op.out in graph.outputs and not (summed or op.summed):
            unready.difference_update(updated)
        if summed is None or unready:
            phases.after.append(op)
            finished.add(op.out.name)
        elif own or summed:
            phases.each.append(op)
            phases.summed[op.out] = summed | {loops[index.size] for index in op.summed if index.size in loops}
            if phases.summed[op.out] and (named or op.is_named):
                holds_named.add(op.out)
        else:
            phases.before.append(op)
    return phases


def _scales(expr: Expr, tensors: set[Tensor]) -> bool:
    """Whether `expr` multiplies or divides one of these tensors."""
    products = [node for node in walk(expr) if isinstance(node, Apply) and node.operator in ("multiply", "divide")]
    return any(access.tensor in tensors for product in products for access in accesses(product))


def _unfinished(expr: Expr, summed: Mapping[Tensor, Loops]) -> Loops | None:
    """Gives the loops over whose trips `expr` must still be summed, or None if no such sum gives its value."""
    found = [_unfinished(child, summed) for child in expr.children]
    parts = [each for each in found if each is not None]
    if len(parts) < len(found):
        return None
    if not any(parts):
        return summed.get(expr.tensor, _NONE) if isinstance(expr, Read | Gather) else _NONE
    match expr:
        case Apply("multiply") if not parts[0] & parts[1]:
            return parts[0] | parts[1]
        case Apply("add" | "subtract") if parts[0] == parts[1]:
            return parts[0]
        case Apply("divide") if not parts[1]:
            return parts[0]
        case Apply("cast", (value,), dtype) if value.dtype.kind in "fc" and dtype.kind in "fc":
            return parts[0] if dtype.real.itemsize >= value.dtype.real.itemsize else None
        case Apply(operator) if operator in _LINEAR:
            return parts[0]
    return None


def obstacles(graph: Graph) -> dict[Size, str]:
    """The sizes of a canonical graph that cannot be cut, each with the reason."""
    found: dict[Size, str] = {}
    for op in graph.ops:
        uses = Counter(index.size for index in op.indices)
        found |= {size: "one step takes its values in pairs" for size, count in uses.items() if count > 1}
        found |= {index.size: f"a {op.reducer} is taken over it" for index in op.summed if op.reducer != "add"}
        if isinstance(op.body, Put):
            found |= dict.fromkeys(uses, "it takes part in a store at computed subscripts")
        for node in walk(op.body):
            if isinstance(node, Position):
                found |= {index.size: "a position along it is used as a value" for index, _ in node.at.terms}
            elif isinstance(node, Read | Gather):
                for at, size in zip(node.subscripts, node.tensor.shape):
                    if not (isinstance(at, Affine) and at.index and at.index.size == size):
                        sizes = [size, *(index.size for index, _ in getattr(at, "terms", ()))]
                        found |= dict.fromkeys(sizes, "it is read at shifted, fixed or computed subscripts")
    return found
