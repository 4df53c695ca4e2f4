"""A sum of a product of any number of factors, as a series of pairwise contractions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from fusec.ir.expr import factors_of
from fusec.ir.graph import Graph, Index
from fusec.runtime.interpreter import paths
from fusec.runtime.interpreter.builder import Builder
from fusec.runtime.interpreter.contractions import Epilogue, contract
from fusec.runtime.interpreter.matrices import Reader
from fusec.runtime.interpreter.reductions import reduce
from fusec.runtime.interpreter.steps import Array, Axis, Value

if TYPE_CHECKING:
    from fusec.passes.rewrite.strategies import Strategy

_LONG = 16  # factors
_NO_READER = Reader()
_PLAIN_SEARCHES = ("auto", "greedy", "optimal", "dp")


def strategy_of(optimize: Any, graph: Graph) -> Strategy | None:
    """What the option asks for, or None if `paths` does at least as well. That spares two slow imports."""
    if isinstance(optimize, bool | None):
        return None
    is_plain = isinstance(optimize, str) and optimize in _PLAIN_SEARCHES
    if is_plain and all(len(factors_of(op.body)) <= paths.MOST_OPERANDS for op in graph.ops):
        return None

    from fusec.passes.rewrite.strategies import strategy_for

    return strategy_for(optimize, graph)


class Products:
    """The products of one graph. Those over the very same axes share their partial products, as gradients do."""

    def __init__(self, builder: Builder, strategy: Strategy | None, shares: bool) -> None:
        self._builder, self._strategy = builder, strategy
        self._known: dict[Hashable, Array] | None = {} if shares else None
        self._numbers: dict[Hashable, int] = {}

    def add(
        self, factors: Sequence[Value], summed: Sequence[Axis], into: Array | None, epilogue: Epilogue | None
    ) -> Value:
        """The factors are in the result's dtype, or are halves that the library multiplies as they are."""
        builder, path = self._builder, self._given_path(len(factors))
        if len(factors) == 2 and (pair := _plain_pair(factors, summed, into or (epilogue and epilogue.into))):
            return contract(builder, *pair, summed, _NO_READER, into, epilogue)
        arrays = [builder.stored(each) for each in factors] if path else [x for x in factors if isinstance(x, Array)]
        arrays = arrays if path else [each for each in arrays if each.strides]
        users = Counter([axis for array in arrays for axis in array.strides])
        if not path and (len(arrays) <= 1 or _only_weights_a_reduction(factors, summed, len(users))):
            return reduce(builder, "add", self._elementwise(factors), summed, into)

        scalars = [] if path else [each for each in factors if not (isinstance(each, Array) and each.strides)]
        idle = [axis for axis in summed if axis not in users]
        for at, array in enumerate(arrays):
            if own := [axis for axis in array.strides if users[axis] == 1 and axis in summed]:
                arrays[at] = reduce(builder, "add", self._elementwise([array]), own)
        free = [axis for axis in users if axis not in summed]
        destination = epilogue.into if epilogue else into
        is_last = not scalars and not idle and not (destination and len(destination.strides) > len(free))
        ending = (into, epilogue) if is_last else (None, None)
        if self._strategy or len(arrays) > paths.MOST_OPERANDS:
            result = self._along(path or self._searched(arrays, free), arrays, free, *ending)
        else:
            result = self._optimal(arrays, free, *ending)
        if epilogue and result is epilogue.into:
            return result
        total = self._elementwise([result, *scalars], None if idle else into)
        return reduce(builder, "add", total, idle, into) if idle else total

    def _elementwise(self, factors: Sequence[Value], into: Array | None = None) -> Value:
        builder, dtype = self._builder, factors[0].dtype.arithmetic
        total, *others = [builder.apply("cast", [x], dtype) if x.dtype.is_half else x for x in factors]
        for count, factor in enumerate(others, 1):
            total = builder.apply("multiply", [total, factor], dtype, into if count == len(others) else None)
        return builder.copy(total, into) if into else total

    def _pair(
        self, a: Array, b: Array, kept: Collection[Axis], reader: Reader, into: Array | None, epilogue: Epilogue | None
    ) -> Array:
        builder = self._builder
        summed = [axis for axis in a.strides if axis not in kept]
        if a.dtype is not b.dtype:
            a, b = [builder.stored(self._elementwise([each])) for each in (a, b)]
        if summed:
            return contract(builder, a, b, summed, reader, into, epilogue)
        axes = a.strides | b.strides
        if not into and reader.summed and len(axes) > max(len(a.strides), len(b.strides)):
            ranks = {x: (0 if x in reader.batch else 2 if x in reader.summed else 1, builder.extents[x]) for x in axes}
            into = builder.temporary(a.dtype.arithmetic, sorted(axes, key=ranks.__getitem__))
        return builder.stored(self._elementwise([a, b], into))

    def _optimal(self, arrays: list[Array], free: list[Axis], into: Array | None, epilogue: Epilogue | None) -> Array:
        builder, rates = self._builder, self._builder.backend.rates
        axes = {axis for array in arrays for axis in array.strides}
        kept = paths.kept_axes([paths.mask_of(array.strides) for array in arrays], paths.mask_of(free))
        made = {1 << number: array for number, array in enumerate(arrays)}
        keys: list[Hashable] = []
        if self._known is not None:
            members: list[tuple[int, ...]] = [()]
            for array in arrays:
                number = self._numbers.setdefault(array.key, len(self._numbers))
                members += [(*each, number) for each in members]
            keys = [(*sorted(each), own) for each, own in zip(members, kept)]
            made |= {subset: self._known[key] for subset, key in enumerate(keys) if key in self._known}
        # An element is written once, and read once.
        splits = paths.best_splits(kept, axes, builder.extents, 8 * rates.byte / rates.flop, made)

        def beside(reader: Reader, subset: int, other: int) -> Reader:
            is_alike = other in made and kept[other] == kept[subset] != 0
            return reader._replace(fastest=made[other].order[-1]) if is_alike else reader

        def product(subset: int, reader: Reader, into: Array | None = None, epilogue: Epilogue | None = None) -> Array:
            if subset in made:
                return made[subset]
            left, right = splits[subset], subset ^ splits[subset]
            own, shared = kept[subset], kept[left] & kept[right]
            summed = [axis for axis in axes if shared >> axis & 1 and not own >> axis & 1]
            ours = Reader(summed, [axis for axis in axes if (shared & own) >> axis & 1])
            a = product(left, beside(ours, left, right))
            b = product(right, beside(ours, right, left))
            result = self._pair(a, b, [axis for axis in axes if own >> axis & 1], reader, into, epilogue)
            if self._known is not None and not (epilogue and result is epilogue.into):
                self._known[keys[subset]] = result
            return result

        return product(len(kept) - 1, _NO_READER, into, epilogue)

    def _given_path(self, count: int) -> Sequence[Sequence[int]] | None:
        if not (self._strategy and (path := self._strategy.path)):
            return None
        return path if sum(map(len, path)) - len(path) + 1 == count else None

    def _searched(self, arrays: list[Array], free: list[Axis]) -> Sequence[Sequence[int]]:
        """A path from the compiler's search."""
        from fusec.passes.rewrite.path_search import find_path
        from fusec.passes.rewrite.strategies import Strategy

        indices = {axis: Index(str(axis), str(axis)) for array in arrays for axis in array.strides}
        extents = {index.size: self._builder.extents[axis] for axis, index in indices.items()}
        operands = [[indices[axis] for axis in array.strides] for array in arrays]
        strategy = (self._strategy or Strategy())._replace(effort=self._builder.backend.search_effort)
        return find_path(operands, [indices[axis] for axis in free], extents, strategy)

    def _along(
        self,
        path: Sequence[Sequence[int]],
        arrays: list[Array],
        free: list[Axis],
        into: Array | None,
        epilogue: Epilogue | None,
    ) -> Array:
        """Each step's axes are worked out first, so that a result can be laid out for the step that reads it."""
        users = Counter([*free, *(axis for array in arrays for axis in array.strides)])
        axes, waiting = [set(array.strides) for array in arrays], list(range(len(arrays)))
        groups, readers = [], dict[int, Reader]()
        for step in path:
            group = [waiting.pop(place) for place in sorted(step, reverse=True)][::-1]
            inside = Counter([axis for number in group for axis in axes[number]])
            kept = {axis for axis, uses in inside.items() if users[axis] > uses}
            users.subtract(inside)
            users.update(kept)
            reader = Reader(inside.keys() - kept, [axis for axis in kept if inside[axis] > 1])
            readers |= dict.fromkeys(group, reader)
            waiting.append(len(axes))
            axes.append(kept)
            groups.append(group)
        for group in groups:
            members, kept = [arrays[number] for number in group], axes[len(arrays)]
            ending = (into, epilogue) if group is groups[-1] else (None, None)
            if len(group) == 2:
                result = self._pair(members[0], members[1], kept, readers.get(len(arrays), _NO_READER), *ending)
            elif len(group) <= paths.MOST_OPERANDS:
                result = self._optimal(members, [*kept], *ending)
            else:
                own = Products(self._builder, None, shares=False)
                result = own._along(own._searched(members, [*kept]), members, [*kept], *ending)
            arrays.append(result)
        return arrays[-1]


def _plain_pair(factors: Sequence[Value], summed: Sequence[Axis], result: Array | None) -> tuple[Array, Array] | None:
    """The two factors, if they are one contraction as they are. That is the most common Op by far."""
    a, b = factors
    if not (isinstance(a, Array) and isinstance(b, Array) and a.dtype is b.dtype):
        return None
    is_whole = not result or len(result.strides) + len(summed) == len(a.strides | b.strides)
    return (a, b) if is_whole and all(axis in a.strides and axis in b.strides for axis in summed) else None


def _only_weights_a_reduction(factors: Sequence[Value], summed: Sequence[Axis], axis_count: int) -> bool:
    """Whether one factor has all the axes, and another has none that is summed. That one stays within the sum."""
    axes = [each.strides.keys() if isinstance(each, Array) else set[Axis]() for each in factors]
    has_weight = any(each.isdisjoint(summed) for each in axes)
    return has_weight and len(factors) <= _LONG and axis_count in map(len, axes)
