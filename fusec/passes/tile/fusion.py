"""Joins the Ops that are to be one kernel, and finds which of their indices can be loops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import count

from fusec.ir.expr import Apply, Const, Expr, apply
from fusec.ir.graph import (
    Affine,
    Gather,
    Index,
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
from fusec.ir.target import Atom, Target
from fusec.passes.facts import Facts
from fusec.passes.tile.hidden_terms import HiddenTerms, hidden_terms
from fusec.passes.tile.inlining import inline
from fusec.passes.tile.matching import atom_for
from fusec.passes.tile.members import Declined, Members
from fusec.passes.tile.merge_rules import sums_to_merge
from fusec.passes.tile.repeats import products_in_order
from fusec.passes.tile.running import Weighting, in_one_loop, window_for, with_running_extremes
from fusec.passes.tile.siblings import Siblings
from fusec.passes.tile.triangles import Pair, Triangles, with_matching_tiles

_LARGEST_WHOLE_EXTENT = 256


@value_class
class Group:
    """Ops for one kernel, producers first, and those of their results that go to main memory.

    An index that can be a loop has one name in all the Ops that it runs through. The `whole` ones cannot, because
    readers want different parts of a tile along them; they are each Op's own, and must fit in one tile.
    So must an index that only some of the results have.
    Sums that have the same summed indices are *siblings*, and share their loops.
    """

    ops: tuple[Op, ...]
    whole: frozenset[Index]
    results: tuple[Access, ...]
    written: Op
    """The Graph's Op for the last result, with nothing inlined."""
    in_order: tuple[Op, ...] = ()
    """The Graph's Ops for the products that must round as they do in any other kernel."""
    symmetry: Symmetry | None = None
    serial: frozenset[Index] = frozenset()
    """The indices along which the result's element may be the same one again."""
    weightings: tuple[Weighting, ...] = ()
    """The extremes that may run in one loop with sums that depend on them."""
    unshared: frozenset[Index] = frozenset()
    """The indices of the result that only some sums in one loop have. None of them can be a persistent loop."""
    upper: Pair | None = None
    """Two of the root's summed indices. Its terms are 0 where the second is below the first."""
    unfused: tuple[Op, ...] = ()
    """The Ops as they were before any of their indices were fused."""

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

    @cached_property
    def hidden(self) -> dict[Index, HiddenTerms]:
        return hidden_terms(self.ops)

    @cached_property
    def has_window(self) -> bool:
        """Whether a mask may let a loop skip tiles."""
        ops = {op.out: op for op in self.ops}
        windows = [window_for(each, ops, index) for each in self.weightings for index in ops[each.extreme].summed]
        return any(map(any, windows)) or bool(self.hidden)

    @cached_property
    def mergeable(self) -> list[Op]:
        """The sums around a running extreme, if blocks may each take a part of their loop."""
        if not self.weightings or self.symmetry or not all(isinstance(each, Read) for each in self.results):
            return []
        sums = sums_to_merge(self.ops, self.weightings, [each.tensor for each in self.results])
        return [] if any(map(self.is_in_order, sums)) else sums

    def is_in_order(self, op: Op) -> bool:
        return any(each.out.name == op.out.name for each in self.in_order)

    def atom_for(self, op: Op, name: str | None, target: Target) -> Atom | None:
        """A product that is taken in order has the fastest atom for its written form, whichever the schedule names."""
        for written in self.in_order:
            if written.out.name == op.out.name:
                return atom_for(written, None, target)
        return atom_for(op, name, target)


def fusions(members: Members, facts: Facts) -> list[Group]:
    """The Groups of these Ops. Raises Declined if they cannot be one kernel.

    The plainest comes last. Before it may come one with matching tiles for permuted reads, and one whose sums share a
    loop. Neither always pays, since an operand that is read again may have stayed cached.
    """
    groups, inlined = [], inline(members, facts)
    if len(members.results) == 1 and (found := with_matching_tiles(inlined, facts)):
        with suppress(Declined):
            groups.append(_with_twins(members, found, facts))
    if sum([bool(op.summed) for op in members.ops]) > 1:
        with suppress(Declined):
            shared = _with_shared_loops(members, facts)
            sums = [frozenset(op.summed) for op in shared.ops if op.summed]
            if len(set(sums)) < len(sums):
                groups.append(shared)
    try:
        return [*groups, _group(members, inlined, facts, siblings=None)]
    except Declined:
        if not groups:
            raise
        return groups


def _with_twins(members: Members, found: Triangles, facts: Facts) -> Group:
    """Its indices have other names than the plain Group's, so that a schedule says which of the two it is for."""
    written, originals, _ = found.matched
    ops, whole = _unify_indices(written, members.results, facts, None, originals, prefix="j")
    in_order, root = products_in_order(members, written, facts, originals), ops[-1]
    names = dict(zip(written[-1].summed, root.summed))
    symmetric, upper = (pair and (names[pair[0]], names[pair[1]]) for pair in (found.symmetric, found.upper))
    group = Group(ops, whole, (read(root.out, *root.free),), members.ops[-1], in_order)
    return replace(group, symmetry=Symmetry(symmetric) if symmetric else None, upper=upper)


def _with_shared_loops(members: Members, facts: Facts) -> Group:
    prepared, weightings = with_running_extremes(members, facts)
    tiles = {tensor for each in weightings for tensor in (each.score, each.shift, each.weights)}
    inlined = inline(prepared, facts, tiles, shares_functions=True)
    siblings = Siblings(inlined, weightings, facts, _LARGEST_WHOLE_EXTENT)
    group = _group(members, inlined, facts, siblings)
    running, unshared = in_one_loop(weightings, group.ops), frozenset(siblings.unshared)
    whole = group.whole | unshared.difference(group.root.free)
    return replace(group, whole=whole, weightings=running, unshared=unshared)


def _group(members: Members, inlined: Sequence[Op], facts: Facts, siblings: Siblings | None) -> Group:
    """A Group that overwrites some elements has those for its result."""
    ops, whole = _unify_indices(inlined, members.results, facts, siblings, {})
    results = tuple([read(op.out, *op.free) for op in ops if op.out in members.results])
    group = Group(ops, whole, results, members.ops[-1], products_in_order(members, inlined, facts, {}))
    *producers, root = ops
    if not isinstance(root.body, Overwrite):
        return group
    value, replaced = root.body.value, root.body.replaced
    _require_own_elements(producers, value, replaced)
    serial: list[Index] = []
    if root.body.reducer:
        value = apply(root.body.reducer, replaced, value)
        serial = [index for index in root.free if position(index) not in replaced.subscripts]
    ops, result = (*producers, replace(root, body=value)), Gather(root.out, replaced.subscripts)
    return replace(group, ops=ops, results=(result,), serial=frozenset(serial))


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


def _indices_of_results(results: Sequence[Op], fresh: Iterator[str]) -> dict[Tensor, list[Index]]:
    """An index for each axis. Results share those of equal sizes, from left to right."""
    known: list[Index] = []
    indices: dict[Tensor, list[Index]] = {}
    for result in reversed(results):
        own = indices[result.out] = []
        for _, size, _ in result.free:
            if not (unused := [index for index in known if index.size == size and index not in own]):
                known += (unused := [Index(next(fresh), size)])
            own.append(unused[0])
    return indices


def _unify_indices(
    ops: Sequence[Op],
    results: Sequence[Tensor],
    facts: Facts,
    siblings: Siblings | None,
    originals: Mapping[Tensor, Tensor],
    prefix: str = "i",
) -> tuple[tuple[Op, ...], frozenset[Index]]:
    """Gives a producer's free indices the names that its readers use for them. Also finds the whole indices.

    Twins get the same summed indices as their `originals`, and so share their loops.
    """
    names_left = (f"{prefix}{serial}" for serial in count())
    summed: dict[Tensor, list[Index]] = {}
    stored = _indices_of_results([op for op in ops if op.out in results], names_left)
    outermost = {index for indices in stored.values() for index in indices}
    whole = {index for index in outermost if not all(index in indices for indices in stored.values())}
    readings = {op.out: [tuple(map(Affine.of, stored[op.out]))] if op.out in stored else [] for op in ops}
    renamed: list[Op] = []
    if siblings:
        siblings.start(outermost, whole)

    def fresh(index: Index) -> Index:
        return Index(next(names_left), index.size)

    for op in reversed(ops):
        names: dict[Index, Index] = {}
        for axis, index in enumerate(op.free):
            wanted = {subscripts[axis] for subscripts in readings[op.out]}
            if any(at.terms and (at.index is None or at.index.size != index.size) for at in wanted):
                raise Declined(f"{op.out.name} is read at shifted or partial subscripts")
            only = next(iter(wanted)).index if len(wanted) == 1 else None
            names[index] = only if only is not None and only not in names.values() else fresh(index)
            if names[index] != only:
                whole.update([names[index], *(at.index for at in wanted if at.index is not None)])
        if (original := originals.get(op.out, op.out)) not in summed:
            summed[original] = [*map(fresh, op.summed)]
        names |= zip(op.summed, summed[original])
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
