"""Joins the Ops that are to be one kernel, and finds which of their indices can be loops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import count, product
from math import prod

from fusec.ir.expr import Apply, Const, Expr, accumulated, apply, identity, node_count, transform, walk
from fusec.ir.graph import (
    Affine,
    Gather,
    Index,
    Inversion,
    Op,
    Overwrite,
    Position,
    Read,
    SparseTerm,
    Tensor,
    accesses,
    position,
    read,
    substitute,
)
from fusec.ir.graph.products import matrix_operands
from fusec.ir.nest import Access, Symmetry
from fusec.ir.nodes import value_class
from fusec.ir.operators import COSTLY
from fusec.passes.facts import Facts
from fusec.passes.tile.gathered import Declined as Declined
from fusec.passes.tile.gathered import without_gathered_results
from fusec.passes.tile.running import Weighting, in_one_loop, with_running_extremes
from fusec.passes.tile.siblings import Siblings

_LONGEST_SHORT_SUM = 4
_CHEAP_NODES = 12
_LARGEST_INLINED_NODES = 120
_LARGEST_WHOLE_EXTENT = 256


@value_class
class Group:
    """Ops for one kernel, producers first; only the last one's result goes to main memory.

    An index that can be a loop has one name in all the Ops that it runs through. The `whole` ones cannot, because
    readers want different parts of a tile along them; they are each Op's own, and must fit in one tile.
    Sums that have the same summed indices are *siblings*, and share their loops.
    """

    ops: tuple[Op, ...]
    whole: frozenset[Index]
    result: Access
    written: Op
    """The Graph's Op for the result, with nothing inlined."""
    symmetry: Symmetry | None = None
    serial: frozenset[Index] = frozenset()
    """The indices along which the result's element may be the same one again."""
    weightings: tuple[Weighting, ...] = ()
    """The extremes that may run in one loop with sums that depend on them."""
    unshared: frozenset[Index] = frozenset()
    """The indices of the result that only some sums in one loop have. None of them can be a persistent loop."""

    @property
    def root(self) -> Op:
        return self.ops[-1]

    @property
    def indices(self) -> set[Index]:
        return {index for op in self.ops for index in op.indices}

    @property
    def inputs(self) -> list[Access]:
        """The reads of tensors that the kernel does not compute itself."""
        computed = {op.out for op in self.ops}
        return [each for op in self.ops for each in accesses(op.body) if each.tensor not in computed]

    @cached_property
    def products(self) -> list[Op]:
        return [op for op in self.ops if matrix_operands(op)]


def fusions(ops: Sequence[Op], facts: Facts) -> list[Group]:
    """The Groups of these Ops, which come producers first. Raises Declined if they cannot be one kernel.

    If sums can share a loop, they do in the first. In the other each has its own, which is less work if their operand
    stays cached.
    """
    groups = []
    if sum([bool(op.summed) for op in ops]) > 1:
        with suppress(Declined):
            shared = _with_shared_loops(ops, facts)
            sums = [frozenset(op.summed) for op in shared.ops if op.summed]
            if len(set(sums)) < len(sums):
                groups.append(shared)
    try:
        return [*groups, _with_own_loops(ops, facts)]
    except Declined:
        if not groups:
            raise
        return groups


def _with_own_loops(written: Sequence[Op], facts: Facts) -> Group:
    ops, whole = _unify_indices(_inline(written, facts), facts, siblings=None)
    return _group(ops, whole, written[-1])


def _with_shared_loops(written: Sequence[Op], facts: Facts) -> Group:
    prepared, weightings = with_running_extremes(written, facts)
    tiles = {tensor for each in weightings for tensor in (each.score, each.shift, each.weights)}
    inlined = _inline(prepared, facts, tiles, shares_functions=True)
    siblings = Siblings(inlined, weightings, facts, _LARGEST_WHOLE_EXTENT)
    ops, whole = _unify_indices(inlined, facts, siblings)
    running, unshared = in_one_loop(weightings, ops), frozenset(siblings.unshared)
    group = _group(ops, whole | unshared.difference(ops[-1].free), written[-1])
    return replace(group, weightings=running, unshared=unshared)


def _group(ops: tuple[Op, ...], whole: frozenset[Index], written: Op) -> Group:
    """A Group that overwrites some elements has those for its result."""
    *producers, root = ops
    if not isinstance(root.body, Overwrite):
        return Group(ops, whole, read(root.out, *root.free), written)
    value, replaced = root.body.value, root.body.replaced
    _require_own_elements(producers, value, replaced)
    serial: list[Index] = []
    if root.body.reducer:
        value = apply(root.body.reducer, replaced, value)
        serial = [index for index in root.free if position(index) not in replaced.subscripts]
    result = Gather(root.out, replaced.subscripts)
    return Group((*producers, replace(root, body=value)), whole, result, written, serial=frozenset(serial))


def _require_own_elements(producers: Sequence[Op], value: Expr, replaced: Gather) -> None:
    """Raises Declined unless a kernel reads of the tensor that it overwrites only the element that it is storing."""

    def unmasked(subscript: Expr) -> Expr:
        match subscript:
            case Apply("select", (_, key, Const(-1))):
                return unmasked(key)
        return subscript

    stored = [(at, unmasked(at)) for at in replaced.subscripts]
    own = [each for each in accesses(value) if each.tensor == replaced.tensor]
    others = [access for each in (*replaced.subscripts, *(op.body for op in producers)) for access in accesses(each)]
    is_aligned = all(
        (Position(at) if isinstance(at, Affine) else at) in allowed
        for each in own
        for at, allowed in zip(each.subscripts, stored)
    )
    if not is_aligned or any(each.tensor == replaced.tensor for each in others):
        raise Declined("it reads elements that the same kernel would overwrite")


def rounded_by_schedule(ops: Sequence[Op], facts: Facts) -> set[Tensor]:
    """The tensors of a kernel whose last bits depend on the order in which its schedule takes a sum's terms."""
    looped = {op.out.name for op in _inline(ops, facts) if op.summed}
    found: set[Tensor] = set()
    for op in ops:
        rounds = op.out.name in looped and op.out.dtype.kind == "f" and op.reducer in ("add", "multiply")
        if rounds or not found.isdisjoint(op.operands):
            found.add(op.out)
    return found


def _inline(
    ops: Sequence[Op], facts: Facts, as_tiles: Collection[Tensor] = (), shares_functions: bool = False
) -> list[Op]:
    """Writes elementwise steps and short sums out in their readers, unless that repeats much work.

    Only readers that share a loop can share a function's tile, if its rows are long.
    """
    _require_plain(ops)
    ops = without_gathered_results(ops)
    nodes = [access for op in ops for access in accesses(op.body)]
    uses = Counter(access.tensor for access in nodes)
    subscripts = {each.tensor for access in nodes for at in access.children for each in accesses(at)}
    inlined: dict[Tensor, Op] = {}
    kept: dict[Tensor, Op] = {}
    for op in ops:
        written, op = op, replace(op, body=_expand(op.body, inlined))
        reads_tiles = any(tensor in kept for tensor in op.operands)
        if _is_short_sum(op, facts) and not reads_tiles:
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


def _require_plain(ops: Sequence[Op]) -> None:
    """Raises Declined if a tensor that must be in main memory is not the kernel's result."""
    if any(isinstance(op.body, Inversion) for op in ops):
        raise Declined("an inversion has kernels of its own")
    replaced = ops[-1].body.replaced.tensor if isinstance(ops[-1].body, Overwrite) else None
    if any(op.out == replaced or isinstance(op.body, Overwrite) for op in ops[:-1]):
        raise Declined("it is written in place")


def _expand(expr: Expr, definitions: Mapping[Tensor, Op]) -> Expr:
    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and (op := definitions.get(node.tensor)):
            return op.element(node.subscripts)
        return node

    return transform(expr, rule)


def _is_short_sum(op: Op, facts: Facts) -> bool:
    extents = [facts.extents[index.size] for index in op.summed]
    is_short = all(each.is_exact for each in extents) and prod(each.bound for each in extents) <= _LONGEST_SHORT_SUM
    return bool(op.summed) and is_short and not matrix_operands(op) and not isinstance(op.body, SparseTerm)


def _unrolled(op: Op, facts: Facts) -> Expr:
    points = product(*(range(facts.bound(index)) for index in op.summed))
    terms = [substitute(op.body, dict(zip(op.summed, map(Affine.of, point)))) for point in points]
    if op.reducer == "add" and op.out.dtype.kind == "f":  # terms that are all -0 add up to +0
        terms.insert(0, identity("add", op.out.dtype))
    return reduce(partial(accumulated, op.reducer), terms)


def _unify_indices(
    ops: Sequence[Op], facts: Facts, siblings: Siblings | None
) -> tuple[tuple[Op, ...], frozenset[Index]]:
    """Gives a producer's free indices the names that its readers use for them. Also finds the whole indices."""
    serial = count()
    readings: dict[Tensor, list[tuple[Affine, ...]]] = {op.out: [] for op in ops}
    whole: set[Index] = set()
    renamed: list[Op] = []

    def fresh(index: Index) -> Index:
        return Index(f"i{next(serial)}", index.size)

    for op in reversed(ops):
        names: dict[Index, Index] = {}
        for axis, index in enumerate(op.free):
            wanted = {subscripts[axis] for subscripts in readings[op.out]}
            if any(at.terms and (at.index is None or at.index.size != index.size) for at in wanted):
                raise Declined(f"{op.out.name} is read at shifted or partial subscripts")
            only = next(iter(wanted)).index if len(wanted) == 1 else None
            names[index] = only if only is not None and only not in names.values() else fresh(index)
            if wanted and names[index] != only:
                whole.update([names[index], *(at.index for at in wanted if at.index is not None)])
        names |= {index: fresh(index) for index in op.summed}
        op = _renamed(op, names)
        if siblings:
            op = _renamed(op, siblings.names_for(op))
            siblings.add(op)
        body = op.body
        if isinstance(body, SparseTerm):
            if len(set(body.indices)) < len(body.indices) or not all(isinstance(at, Position) for at in body.at):
                raise Declined(f"{op.out.name} is unrolled along an axis that is read at computed subscripts")
            whole.update(body.indices)
        for access in accesses(body):
            if isinstance(access, Read) and access.tensor in readings:
                readings[access.tensor].append(access.subscripts)
        renamed.append(op)

    for op in renamed:
        if any(index in whole and facts.bound(index) > _LARGEST_WHOLE_EXTENT for index in op.free):
            raise Declined("its readers need all of an index that is too long for one tile")
    return tuple(reversed(renamed)), frozenset(whole)


def _renamed(op: Op, names: Mapping[Index, Index]) -> Op:
    if not names:
        return op
    body = substitute(op.body, {old: Affine.of(new) for old, new in names.items()})
    free, summed = (tuple([names.get(index, index) for index in indices]) for indices in (op.free, op.summed))
    return Op(op.out, free, body, summed, op.reducer)
