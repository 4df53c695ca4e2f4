"""Prepares a kernel's dependent sums to take a running extreme in place of the final one.

Run one after the other, the new Ops mean what the old ones do. Tiling can also run them in one loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import nan, prod
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, apply, cast, identity, transform
from fusec.ir.graph import Affine, Index, Op, Read, Tensor, read, substitute
from fusec.ir.graph.dependent_sums import SCORE, SHIFT, WEIGHT, Dependent, dependent_sums, filled
from fusec.ir.graph.updates import needed_ops
from fusec.passes.facts import Facts
from fusec.passes.tile.members import Declined, Members
from fusec.passes.tile.windows import Window, window_of

# A sum with no more terms than this is not worth a loop that others share.
LONGEST_UNSHARED_SUM = 64


class Weighting(NamedTuple):
    """The tensors on the way from an extreme to some of its dependent sums. None of them is ever inlined.

    In a Group, the extreme and all the sums are siblings, and they all have the same names for the extreme's indices.
    """

    score: Tensor
    extreme: Tensor
    shift: Tensor
    weights: Tensor
    sums: tuple[Tensor, ...]


def with_running_extremes(members: Members, facts: Facts) -> tuple[Members, tuple[Weighting, ...]]:
    alike: dict[tuple[Op, Expr, Expr], list[Dependent]] = defaultdict(list)
    for each in dependent_sums(members.ops):
        has_same_sizes = all(ours.size == theirs.size for ours, theirs in zip(each.at, each.extreme.indices))
        if has_same_sizes and not each.normaliser and prod(map(facts.bound, each.op.summed)) > LONGEST_UNSHARED_SUM:
            alike[each.extreme, each.weight, each.shift].append(each)
    if not alike:
        return members, ()
    replacements, weightings = dict[Tensor, list[Op]](), list[Weighting]()
    for dependents in alike.values():
        # The first extreme takes a sum that depends on several.
        if dependents := [each for each in dependents if each.op.out not in replacements]:
            weightings.append(_weighting(dependents, len(weightings), replacements))
    replaced = dict.fromkeys(new for op in members.ops for new in replacements.get(op.out, [op]))
    return members._replace(ops=tuple(needed_ops(list(replaced), members.results))), tuple(weightings)


def _weighting(dependents: Sequence[Dependent], number: int, replacements: dict[Tensor, list[Op]]) -> Weighting:
    """Adds the Ops that replace an extreme, and these sums that have the same weights."""
    extreme, weight, name = dependents[0].extreme, dependents[0].weight, dependents[0].extreme.out.name
    score = _defined(f"{name}_score", extreme.indices, extreme.body)
    shift = _defined(f"{name}_shift{number}", extreme.free, _finite_at_first(dependents[0].shift, weight, extreme))
    body = filled(filled(weight, SCORE, partial(cast, _element(score))), SHIFT, partial(cast, _element(shift)))
    weights = _defined(f"{name}_weights{number}", extreme.indices, body)
    replacements[extreme.out] = [score, replace(extreme, body=_element(score))]
    sums = []
    for each in dependents:
        total, result = _weighted(each, weights.out)
        replacements[each.op.out] = [shift, weights, total, result]
        sums.append(total.out)
    return Weighting(score.out, extreme.out, shift.out, weights.out, tuple(sums))


def _finite_at_first(shift: Expr, weight: Expr, extreme: Op) -> Expr:
    """While all scores are minus infinity, they must weigh 0, as they will once a finite one has come."""
    if weight.dtype is DType.BOOL:
        return shift
    return apply("select", _is_idle(shift, extreme), Const(0, shift.dtype), shift)


def _weighted(dependent: Dependent, weights: Tensor) -> tuple[Op, Op]:
    """If no finite score ever comes, the weights as they were written are NaN, and so is the sum."""
    op, extreme = dependent.op, dependent.extreme
    body = filled(dependent.term, WEIGHT, lambda _: read(weights, *dependent.at))
    total = replace(op, out=op.out._replace(name=f"{op.out.name}_running"), body=body)
    value: Expr = _element(total)
    if weights.dtype is not DType.BOOL:
        shift = substitute(dependent.shift, dict(zip(extreme.indices, map(Affine.of, dependent.at))))
        value = apply("select", _is_idle(shift, extreme), Const(nan, value.dtype), value)
    return total, Op(op.out, op.free, value)


def in_one_loop(weightings: Sequence[Weighting], ops: Sequence[Op]) -> tuple[Weighting, ...]:
    """Those whose sums have become siblings of their extreme. Raises Declined if such sums could not be repaired."""
    by_result, running = {op.out: op for op in ops}, []
    for each in weightings:
        extreme, sums = by_result[each.extreme], [by_result[tensor] for tensor in each.sums]
        if any({*op.summed} == {*extreme.summed} for op in sums):
            steps = [*sums, by_result[each.weights], by_result[each.shift], extreme]
            own = {
                tensor: _element(by_result[tensor]) for tensor in (each.score, each.extreme, each.shift, each.weights)
            }
            has_same_names = all(at == own.get(at.tensor, at) for op in steps for at in op.reads)
            if not (has_same_names and all({*op.summed} == {*extreme.summed} for op in sums)):
                raise Declined("a sum takes the extreme of another row than its own")
            running.append(each)
    return tuple(running)


def repair_factor(weighting: Weighting, ops: Mapping[Tensor, Op], old: Expr, new: Expr) -> Expr:
    """What the sums so far must be multiplied by, when the extreme goes from `old` to `new`."""
    extreme, shift, weights = ops[weighting.extreme], ops[weighting.shift], ops[weighting.weights]

    def shift_at(value: Expr) -> Expr:
        return transform(shift.body, lambda node: value if _reads(node, weighting.extreme) else node)

    def rule(node: Expr) -> Expr:
        if _reads(node, weighting.score) or _reads(node, weighting.shift):
            return cast(shift_at(old if _reads(node, weighting.score) else new), node.dtype)
        match node:  # the errors of successive factors would add up
            case Apply("cast", (Apply("cast", (value,), narrow),), dtype) if narrow.is_half:
                return cast(value, dtype)
        return node

    factor = transform(weights.body, rule)
    if factor.dtype is DType.BOOL:
        return factor
    is_unchanged = apply("bitwise_or", _is_idle(old, extreme), apply("equal", shift_at(old), shift_at(new)))
    return apply("select", is_unchanged, Const(1, factor.dtype), factor)


def repaired(total: Expr, factor: Expr, reducer: str) -> Expr:
    """The sum so far, as it would be with the new extreme."""
    if factor.dtype is not DType.BOOL:
        return apply("multiply", total, cast(factor, total.dtype))
    is_empty = apply("equal", total, identity(reducer, total.dtype))
    return apply("select", apply("bitwise_or", is_empty, factor), total, Const(0, total.dtype))


def window_for(weighting: Weighting, ops: Mapping[Tensor, Op], index: Index) -> Window:
    """The part of an index outside which all scores are hidden, and therefore weigh 0."""
    extreme, weight = ops[weighting.extreme], ops[weighting.weights].body
    if weight.dtype is DType.BOOL:
        return Window()
    hidden = identity(extreme.reducer, weighting.score.dtype)
    values = {weighting.score: hidden, weighting.shift: Const(0, weighting.shift.dtype)}
    idle = transform(weight, lambda node: values.get(node.tensor, node) if isinstance(node, Read) else node)
    window = window_of(ops[weighting.score].body, float(hidden.value.real), index, extreme.free)
    return window.provided("equal", idle, 0)


def _is_idle(value: Expr, extreme: Op) -> Expr:
    return apply("equal", value, identity(extreme.reducer, value.dtype))


def _reads(node: Expr, tensor: Tensor) -> bool:
    return isinstance(node, Read) and node.tensor == tensor


def _defined(name: str, free: tuple[Index, ...], body: Expr) -> Op:
    return Op(Tensor(name, body.dtype, tuple([index.size for index in free])), free, body)


def _element(op: Op) -> Read:
    return read(op.out, *op.free)
