"""Gives a kernel that reads a tensor at permuted indices a matching tile for each reading, as for `g[a,b] - g[b,a]`.

Short axes need only be whole, and then one tile serves all readings. Along long axes each reading gets a *twin* of the
tensor's Op.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from fusec.ir.expr import Expr, transform
from fusec.ir.graph import Affine, Index, Op, Read, Tensor, indices_in, read, substitute
from fusec.ir.graph.products import matrix_operands
from fusec.passes.facts import Facts

MOST_WHOLE = 1 << 14
"""The most elements along the permuted axes that are left whole."""
_MOST_TWINS = 6

Swap = dict[Index, Index]
"""An exchange of indices in pairs. It has each pair both ways round."""
Order = tuple[Index, ...]
"""The index along each axis of a tensor."""


class Twins(NamedTuple):
    """How a tensor with twins is read, in the names of the kernel's last Op."""

    orders: list[Order]
    """One reading for each of its tiles."""
    mirror: Swap
    """If the tensor is a symmetric product, the exchange that leaves the first reading as it is."""


class Matched(NamedTuple):
    ops: list[Op]
    originals: dict[Tensor, Tensor]
    """For each tile that stands for a permuted reading, the tensor whose values it has."""
    twins: list[Twins]


def matched(ops: Sequence[Op], facts: Facts, most_whole: int = MOST_WHOLE) -> Matched:
    """These inlined Ops with their twins. All get the last one's names for the indices at which it reads them."""
    *producers, root = _with_copies_of_inputs(ops, facts)
    later, originals, found = [root], dict[Tensor, Tensor](), list[Twins]()
    for op in reversed(producers):
        reads = list(dict.fromkeys(each for reader in later for each in reader.reads if each.tensor == op.out))
        images = _mirror_images(op, reads)
        classes = _classes([each for each in reads if each not in images], facts, most_whole)
        outs = [op.out, *(_twin_of(op.out, number) for number in range(1, len(classes)))]
        twins = [_named_as(replace(op, out=out), alike[0]) for out, alike in zip(outs, classes)]
        if images or classes[1:]:
            moved = {each: Read(out, each.subscripts) for out, alike in zip(outs, classes) for each in alike}
            moved |= {each: moved[image] for each, image in images.items()}
            later = [_redirected(reader, moved) for reader in later]
            originals |= dict.fromkeys(outs, op.out)
            found.append(Twins([each.free for each in twins], _mirror(twins[0])))
        later = twins + later
    return Matched(later, originals, found)


def is_permuted(tensor: Tensor, ops: Sequence[Op]) -> bool:
    """Whether the last of these Ops comes to read a tensor at the same indices in several orders."""
    reads = defaultdict[Tensor, list[Read]](list, {ops[-1].out: [read(ops[-1].out, *ops[-1].free)]})
    for op in reversed(ops):
        for reading in list(dict.fromkeys(reads[op.out]))[:_MOST_TWINS]:
            for each in _named_as(op, reading).reads:
                reads[each.tensor].append(each)
    orders = set(map(_order_of, reads[tensor]))
    return len(set(map(frozenset, orders))) < len(orders)


def swapped(expr: Expr, swap: Swap) -> Expr:
    return substitute(expr, {ours: Affine.of(theirs) for ours, theirs in swap.items()})


def _with_copies_of_inputs(ops: Sequence[Op], facts: Facts) -> list[Op]:
    """If the last Op runs across a stored array in several directions, it reads a copy, which is loaded along one."""
    *producers, root = ops
    computed, found = {op.out for op in ops}, defaultdict[Tensor, list[Read]](list)
    for each in () if matrix_operands(root) else dict.fromkeys(root.reads):
        if each.tensor not in computed and set(_order_of(each)) == set(root.indices):
            found[each.tensor].append(each)
    for tensor, reads in found.items():
        if len({tuple(facts.order(each)[:1]) for each in reads}) > 1:
            producers.append(copy := Op(_twin_of(tensor, 0), _order_of(reads[0]), reads[0]))
            root = _redirected(root, {each: Read(copy.out, each.subscripts) for each in reads})
    return [*producers, root]


def _mirror(op: Op) -> Swap:
    """The exchange of free indices that only turns a product's two operands into each other, if there is one."""
    if not (operands := matrix_operands(op)):
        return {}
    left, right = operands
    pairs = [(ours, theirs) for ours, theirs in zip(indices_in(left), indices_in(right)) if ours != theirs]
    swap = dict([*pairs, *((theirs, ours) for ours, theirs in pairs)])
    is_swap = len(swap) == 2 * len(pairs) and all(i in op.free and i.size == other.size for i, other in swap.items())
    return swap if is_swap and swapped(left, swap) == right else {}


def _mirror_images(op: Op, reads: Sequence[Read]) -> dict[Read, Read]:
    """The reads of a symmetric product that have the value of an earlier one, each with that one."""
    swap = _mirror(op) if reads[1:] else {}
    axes = [op.free.index(swap.get(index, index)) for index in op.free]
    images = [Read(op.out, tuple([each.subscripts[axis] for axis in axes])) for each in reads]
    return {each: image for place, (each, image) in enumerate(zip(reads, images)) if image in reads[:place]}


def _classes(reads: list[Read], facts: Facts, most_whole: int) -> list[list[Read]]:
    """Reads that permute the same indices share a tile if they differ only along short axes. Any others share one."""
    orders = list(map(_order_of, reads))
    if not all(orders) or len(set(map(frozenset, orders))) > 1:
        return [reads]
    moved = {axis: facts.bound(at[0]) for axis, at in enumerate(zip(*orders)) if len(set(at)) > 1}
    # A tile holds the shortest of those axes first.
    long = [axis for axis, own in moved.items() if prod([each for each in moved.values() if each <= own]) > most_whole]
    classes: dict[Order, list[Read]] = defaultdict(list)
    for each, order in zip(reads, orders):
        classes[tuple([order[axis] for axis in long])].append(each)
    return list(classes.values()) if len(classes) <= _MOST_TWINS else [reads]


def _order_of(access: Read) -> Order:
    """It is empty unless each axis has an index of its own that spans it."""
    pairs = zip(access.subscripts, access.tensor.shape)
    indices = [at.index for at, size in pairs if at.index and at.index.size == size]
    return tuple(indices) if len(set(indices)) == len(access.subscripts) else ()


def _named_as(op: Op, reading: Read) -> Op:
    """The Op with a reader's names for its free indices, and with names of its own for the others."""
    own = [Index(f"{place} of {op.out.name}", index.size) for place, index in enumerate(op.indices)]
    free, summed = _order_of(reading) or tuple(own[: len(op.free)]), tuple(own[len(op.free) :])
    return Op(op.out, free, swapped(op.body, dict(zip(op.indices, free + summed))), summed, op.reducer)


def _twin_of(tensor: Tensor, number: int) -> Tensor:
    return tensor._replace(name=f"{tensor.name.removesuffix('_twin0')}_twin{number}")


def _redirected(op: Op, reads: Mapping[Read, Read]) -> Op:
    return replace(op, body=transform(op.body, lambda node: reads.get(node, node) if isinstance(node, Read) else node))
