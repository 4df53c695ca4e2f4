"""Fuses an Op into a reader that gathers its result, by computing it at just the subscripts that are wanted."""

from __future__ import annotations

from dataclasses import replace

from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, apply, cast, has_more_nodes, product, transform
from fusec.ir.graph import (
    Affine,
    Gather,
    Index,
    Length,
    Op,
    Position,
    Tensor,
    accesses,
    indices_in,
    read,
    reindexed,
    substitute,
)
from fusec.passes.tile.members import Declined, Members

_MOST_NODES = 2000


def without_gathered_results(members: Members) -> list[Op]:
    """The same Ops, producers first, of which none gathers the result of another.

    A producer's own reads become Gathers. They need no masks, as they stray only where the reader's Gather does.
    """
    ops = members.ops
    gathered = {access.tensor for op in ops for access in accesses(op.body) if isinstance(access, Gather)}
    if gathered.isdisjoint(op.out for op in ops):
        return list(ops)
    later = [ops[-1]]
    for op in reversed(ops[:-1]):
        uses = dict.fromkeys((each.out, at) for each in later for at in accesses(each.body) if at.tensor == op.out)
        gathers = [access for _, access in uses if isinstance(access, Gather)]
        if gathers and op.out in members.results:
            raise Declined(f"{op.out.name} is stored, and is read at computed subscripts")
        if gathers and op.summed and len(uses) > 1:
            raise Declined(f"{op.out.name} is a sum that is read at computed subscripts, and in another way too")
        values = {}
        for gather in gathers:
            moved = _at(op, gather)
            value = read(moved.out, *moved.free) if op.summed else moved.body
            values[gather] = _masked(value, gather) if op.out in gathered else value
        later = [_with_values(each, values) for each in later] if values else later
        if not gathers or len(gathers) < len(uses) or op.summed:
            later.insert(0, moved if gathers and op.summed else op)
    return later


def _at(op: Op, gather: Gather) -> Op:
    """The Op that computes the element of a Gather, for each value of that one's indices."""
    own = {index: Index(f"{index.name} of {op.out.name}", index.size) for index in op.indices}
    body = substitute(op.body, {old: Affine.of(new) for old, new in own.items()})
    wanted = [*zip(map(own.__getitem__, op.free), gather.subscripts)]
    body = reindexed(body, {index: at for index, at in wanted if not _spans(at, index.size)})
    body = substitute(
        body, {index: at.at for index, at in wanted if isinstance(at, Position) and _spans(at, index.size)}
    )
    free = tuple(indices_in(gather))
    out = Tensor(op.out.name, op.out.dtype, tuple([index.size for index in free]))
    return Op(out, free, body, tuple(map(own.__getitem__, op.summed)), op.reducer)


def _spans(subscript: Expr, size: str) -> bool:
    return isinstance(subscript, Position) and subscript.at.index is not None and subscript.at.index.size == size


def _masked(value: Expr, gather: Gather) -> Expr:
    """A Gather is 0 outside its tensor."""
    axes = [(at, size) for at, size in zip(gather.subscripts, gather.tensor.shape) if not _spans(at, size)]
    bounds = [pair for at, size in axes for pair in ((Const(-1, DType.INT64), at), (at, Length(size)))]
    if not bounds:
        return value
    is_inside, dtype = product([apply("less", *pair) for pair in bounds]), value.dtype.arithmetic
    return cast(apply("select", is_inside, cast(value, dtype), Const(0, dtype)), value.dtype)


def _with_values(op: Op, values: dict[Gather, Expr]) -> Op:
    def rule(node: Expr) -> Expr:
        return values.get(node, node) if isinstance(node, Gather) else node

    body = transform(op.body, rule)
    if has_more_nodes(body, _MOST_NODES):
        raise Declined("the kernel would be too large to compile quickly")
    return replace(op, body=body)
