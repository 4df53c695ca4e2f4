"""Fuses indices that play the same part in every Op of a kernel, wherever their axes lie in memory.

Three indices of extent 11 would each be padded to an atom's size; their fused index, of 1331, is hardly padded at all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from math import prod

from fusec.ir.expr import walk
from fusec.ir.graph import Affine, Index, Op, Position, Read, fused_index, indices_in, substitute
from fusec.ir.graph.products import matrix_operands
from fusec.ir.nest import Access
from fusec.passes.facts import NARROW_SPAN, Facts
from fusec.passes.tile.fusion import Group
from fusec.passes.tile.symmetry import find_symmetry

# An index is fast in an array if one step along it moves fewer bytes than this.
_FAST_BYTES = 64


def flatten(group: Group, fused: Sequence[Index], facts: Facts) -> Group:
    """The group with these fused indices in place of their pieces, and with any symmetry that it then has."""
    names = {piece: index for index in fused for piece in index.pieces}
    values = {piece: Affine.of(index) for piece, index in names.items()}

    def renamed(indices: tuple[Index, ...]) -> tuple[Index, ...]:
        return tuple(dict.fromkeys(names.get(index, index) for index in indices))

    ops = [
        Op(op.out, renamed(op.free), substitute(op.body, values), renamed(op.summed), op.reducer) for op in group.ops
    ]
    results = tuple([each for result in group.results if isinstance(each := substitute(result, values), Access)])
    is_one_sum = len(results) == 1 and isinstance(results[0], Read) and any(op.summed for op in ops)
    symmetry = group.symmetry or (find_symmetry(group, ops[-1].free, ops[-1].summed, facts) if is_one_sum else None)
    return replace(group, ops=tuple(ops), results=results, symmetry=symmetry, unfused=group.ops)


def ways_to_fuse_indices(group: Group, fusible: Collection[Index], facts: Facts) -> list[tuple[Index, ...]]:
    """Up to two sets of fused indices that are worth a search.

    The first fuses whole classes, in the order that suits the operands. The second takes its order from the largest
    array, and spares the indices that other arrays run along.
    """
    operands = sorted(group.inputs, key=facts.size, reverse=True)
    arrays = sorted([*operands, *group.results], key=facts.size, reverse=True)
    orders: dict[frozenset[str], list[str]] = {}

    def fused_class(members: list[Index], readers: list[Access], sparing: bool) -> list[Index]:
        holders = [read for read in readers if set(members) <= set(facts.order(read))]
        # The first array that runs quickly along one of the members sets their order.
        main = next((read for read in holders if _fast_indices(read, facts) & set(members)), next(iter(holders), None))
        ranked = [index for index in facts.order(main) if index in members] if main else members
        spared = set[Index]()
        if main and sparing:
            spared = spared.union(*(_fast_indices(read, facts) for read in holders)) - _fast_indices(main, facts)
        # Classes of the same sizes get the same order, or a symmetry between them would be lost.
        by_size = {index.size: index for index in ranked if index not in spared}
        return _if_fusible([by_size[size] for size in orders.setdefault(frozenset(by_size), list(by_size))], facts)

    ways, classes = [], _classes(group, fusible)
    for readers, sparing in (([*operands, *group.results], False), (arrays, True)):
        orders.clear()
        ways.append(tuple(index for members in classes for index in fused_class(members, readers, sparing)))
    return list(filter(None, dict.fromkeys(ways)))


def fused_like(indices: Sequence[Index], group: Group, fusible: Collection[Index], facts: Facts) -> list[Index]:
    """The fused indices that the group allows, and whose pieces have the same names as those of one of `indices`."""
    wanted = [[piece.name for piece in index.fused_from] for index in indices if index.fused_from]
    found = []
    for members in _classes(group, fusible) if wanted else ():
        by_name = {index.name: index for index in members}
        for names in wanted:
            if by_name.keys() >= set(names):
                found += _if_fusible([by_name[name] for name in names], facts)
    return found


def _if_fusible(pieces: list[Index], facts: Facts) -> list[Index]:
    """A list of the pieces' fused index, which is empty if they are too few or too long."""
    return [fused_index(pieces)] if len(pieces) > 1 and prod(map(facts.bound, pieces)) <= NARROW_SPAN else []


def _fast_indices(read: Access, facts: Facts) -> set[Index]:
    order, itemsize = facts.order(read), read.dtype.itemsize
    return {index for at, index in enumerate(order) if prod(map(facts.bound, order[:at])) * itemsize < _FAST_BYTES}


def _classes(group: Group, fusible: Collection[Index]) -> list[list[Index]]:
    """The sets of `fusible` indices that play the same part in every Op.

    The pieces of a fused index are told apart by their sizes, so each must span its axes, and no size may come twice.
    """
    pinned = {*group.whole, *(group.symmetry.pair if group.symmetry else ())}
    subscripts = [at for result in group.results for at in result.children]
    for node in (node for each in (*subscripts, *(op.body for op in group.ops)) for node in walk(each)):
        if isinstance(node, Position):
            pinned.update(indices_in(node))
        elif isinstance(node, Read):
            for at, size in zip(node.subscripts, node.tensor.shape):
                pinned.update(index for index, _ in at.terms if at.index is None or index.size != size)
    parts = [part for op in group.ops for part in (op.free, op.summed, *map(indices_in, matrix_operands(op) or ()))]
    classes: dict[Hashable, dict[str, Index]] = defaultdict(dict)
    for index in (index for part in parts for index in part if index in fusible and index not in pinned):
        classes[tuple(index in part for part in parts)].setdefault(index.size, index)
    return [list(members.values()) for members in classes.values() if len(members) > 1]
