"""Writes a kernel's cheap Ops out in their readers. Each Op that is left becomes a tile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from math import prod

from fusec.ir.expr import Apply, Expr, accumulated, identity, node_count, transform, walk
from fusec.ir.graph import Affine, Inversion, Op, Overwrite, Read, SparseTerm, Tensor, accesses, substitute
from fusec.ir.graph.products import matrix_operands
from fusec.ir.operators import COSTLY
from fusec.passes.facts import Facts
from fusec.passes.tile.gathered import without_gathered_results
from fusec.passes.tile.members import Declined, Members

_LONGEST_SHORT_SUM = 4
_CHEAP_NODES = 12
_LARGEST_INLINED_NODES = 120


def inline(
    members: Members, facts: Facts, as_tiles: Collection[Tensor] = (), shares_functions: bool = False
) -> list[Op]:
    """Writes elementwise steps and short sums out in their readers, unless that repeats much work.

    Only readers that share a loop can share a function's tile, if its rows are long.
    """
    _require_plain(members)
    ops, as_tiles = without_gathered_results(members), {*as_tiles, *members.results}
    nodes = [access for op in ops for access in accesses(op.body)]
    uses = Counter(access.tensor for access in nodes)
    subscripts = {each.tensor for access in nodes for at in access.children for each in accesses(at)}
    inlined: dict[Tensor, Op] = {}
    kept: dict[Tensor, Op] = {}
    for op in ops:
        written, op = op, replace(op, body=_expand(op.body, inlined))
        reads_tiles = any(tensor in kept for tensor in op.operands)
        if is_short_sum(op, facts) and not reads_tiles:
            # It is unrolled as written, so that it rounds alike whichever of its operands are inlined.
            op = Op(op.out, op.free, _expand(_unrolled(written, facts), inlined))
        is_shared = shares_functions and uses[op.out] > 1 and reads_tiles and any(map(_is_function, walk(op.body)))
        limit = _LARGEST_INLINED_NODES if uses[op.out] == 1 or op.out in subscripts else _CHEAP_NODES
        can_inline = (
            uses[op.out] and not (op.summed or is_shared or op.out in as_tiles) and node_count(op.body) <= limit
        )
        if op.out in subscripts and not (can_inline and not reads_tiles):
            raise Declined(f"subscripts are computed from {op.out.name}")
        (inlined if can_inline else kept)[op.out] = op
    return list(kept.values())


def _is_function(node: Expr) -> bool:
    return isinstance(node, Apply) and node.operator in COSTLY


def _require_plain(members: Members) -> None:
    """Raises Declined if a tensor that must be in main memory is not the kernel's only result."""
    *others, last = members.ops
    if any(isinstance(op.body, Inversion) for op in members.ops):
        raise Declined("an inversion has kernels of its own")
    replaced = last.body.replaced.tensor if isinstance(last.body, Overwrite) else None
    if (replaced and members.results[1:]) or any(op.out == replaced or isinstance(op.body, Overwrite) for op in others):
        raise Declined("it is written in place")


def _expand(expr: Expr, definitions: Mapping[Tensor, Op]) -> Expr:
    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and (op := definitions.get(node.tensor)):
            return op.element(node.subscripts)
        return node

    return transform(expr, rule)


def is_short_sum(op: Op, facts: Facts) -> bool:
    extents = [facts.extents[index.size] for index in op.summed]
    is_short = all(each.is_exact for each in extents) and prod(each.bound for each in extents) <= _LONGEST_SHORT_SUM
    return bool(op.summed) and is_short and not matrix_operands(op) and not isinstance(op.body, SparseTerm)


def _unrolled(op: Op, facts: Facts) -> Expr:
    points = product(*(range(facts.bound(index)) for index in op.summed))
    terms = [substitute(op.body, dict(zip(op.summed, map(Affine.of, point)))) for point in points]
    if op.reducer == "add" and op.out.dtype.kind == "f":  # terms that are all -0 add up to +0
        terms.insert(0, identity("add", op.out.dtype))
    return reduce(partial(accumulated, op.reducer), terms)
