"""Applies a Tiling to a Group: each tile is computed in the deepest loop that it depends on."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import product
from math import prod
from typing import Any, TypeVar

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Expr, apply, cast, identity, transform, walk
from fusec.ir.graph import (
    Affine,
    ComplexMatrix,
    Index,
    Op,
    Position,
    Read,
    SparseTerm,
    Tensor,
    indices_in,
    position,
    substitute,
)
from fusec.ir.graph.products import StoredMatrix, stored_matrix
from fusec.ir.graph.unrolling import Point, kept_indices, unrolled_sums
from fusec.ir.integers import all_of
from fusec.ir.nest import (
    Access,
    Body,
    Cases,
    Contract,
    CrossRead,
    Fold,
    Loop,
    Map,
    Nest,
    Operation,
    Reduce,
    Step,
    Tile,
    TileRead,
    Tiling,
    Update,
    operations,
)
from fusec.ir.nest.tile_scheduler import TileScheduler
from fusec.ir.target import Target
from fusec.passes.facts import Facts, run_length
from fusec.passes.tile.fusion import Group
from fusec.passes.tile.matching import operands_for
from fusec.passes.tile.running import Weighting, repair_factor, repaired, window_for
from fusec.passes.tile.windows import Window

# One float32 total takes no more terms than this, or it would drop the later ones.
LONGEST_SINGLE_SUM = 1 << 12

Kind = TypeVar("Kind", Map, Reduce, Contract, Update)

# The open loops, outermost first, each with the statements that it has so far. The first is the block itself.
_Scopes = list[tuple[Index | None, list[Operation | Loop | Fold]]]


def looped_indices(tiling: Tiling, facts: Facts) -> tuple[Index, ...]:
    return tuple([index for index, size in tiling.tiles if size < facts.bound(index)])


def tile(group: Group, tiling: Tiling, facts: Facts, target: Target) -> Nest:
    return nest_around(statements_of(group, tiling, facts, target, {}), group, tiling, facts, target)


def statements_of(group: Group, tiling: Tiling, facts: Facts, target: Target, known: dict[Hashable, Operation]) -> Body:
    """The body of the Nest. It depends on which indices have loops, but not on the sizes of the tiles.

    It takes its operations from those that are `known` and adds the new ones, so that what has been worked out about
    an operation serves all the group's Nests.
    """
    return _Tiler(group, tiling, facts, target, known).body(tiling)


def nest_around(body: Body, group: Group, tiling: Tiling, facts: Facts, target: Target) -> Nest:
    """The Nest with this body, and a grid whose order lets adjacent blocks find their operands in the cache."""
    tiles, looped = dict(tiling.tiles), set(looped_indices(tiling, facts)) - {tiling.persistent}
    grid = [index for index in facts.order(max(group.results, key=facts.size)) if index in looped]
    if len(grid) > 1:
        steps = [operation for operation, _ in operations(body) if not isinstance(operation, Contract)]
        arrays = [*group.results, *(read for step in steps for read in step.loads)]
        grid.sort(key=lambda index: -_reuse(index, arrays, tiles, facts, target))
    pair = group.symmetry.pair if group.symmetry and not (tiling.persistent or tiling.stages_result) else ()
    is_square = len({(tiles[index], index in looped) for index in pair}) == 1
    # Several blocks would store the same part of a sum that lacks an index of the grid.
    is_shared = any(not set(grid).issubset(op.free) for op in group.mergeable)
    has_loop = any(looped.intersection(op.summed) for op in group.mergeable)
    merges = has_loop and not (is_shared or tiling.persistent)
    triangle = pair if is_square and set(pair).issubset(grid) else ()
    scheduler = TileScheduler(tuple(grid), tiling.persistent, triangle)
    return Nest(scheduler, body, tiles, group.symmetry if is_square else None, group.serial, merges)


def _reuse(index: Index, arrays: list[Access], tiles: dict[Index, int], facts: Facts, target: Target) -> float:
    """About how many bytes of the large arrays the next tile along `index` wants again."""
    wanted = 0.0
    for array in arrays:
        if (size := facts.size(array)) > target.cache_bytes / 2:
            run, cut = run_length(facts.axes(array), tiles)
            if index not in facts.order(array):
                wanted += size
            elif cut and cut.index == index:
                wanted += size * min(1, target.line_bytes / (run * array.dtype.itemsize)) / 2
    return wanted


class _Tiler:
    def __init__(self, group: Group, tiling: Tiling, facts: Facts, target: Target, known: dict[Any, Any]) -> None:
        self.group, self.looped, self.facts, self.target = group, looped_indices(tiling, facts), facts, target
        self.known = known
        self.tiling, self.sizes = tiling, dict(tiling.tiles)
        self.products = [op.out for op in group.products]
        self.ops, self.weightings = {op.out: op for op in group.ops}, group.weightings
        self.pending = set(self.ops)
        self.tiles = {op.out: Tile(op.out.name, op.out.dtype, op.free) for op in group.ops}
        self.staged: dict[tuple[Expr, bool], Tile] = {}

    def operation(self, kind: type[Kind], *fields: Any) -> Kind:
        return self.known.setdefault((kind, *fields), kind(*fields))

    def body(self, tiling: Tiling) -> Body:
        """A result that is a sum, or that the kernel reads, is a tile first."""
        scopes: _Scopes = [(index, []) for index in dict.fromkeys([None, tiling.persistent])]
        read_here, last = {tensor for op in self.group.ops for tensor in op.operands}, scopes[-1][1]
        values = {}
        for result in self.group.results:
            op = self.ops[result.tensor]
            values[result] = self.on_chip(result if op.summed or op.out in read_here else op.body, scopes)
        for result, value in values.items():
            if tiling.stages_result:
                name = f"{result.tensor.name}_epilogue"
                staged = Tile(name, result.dtype, self.ops[result.tensor].free, staged=True)
                last.append(self.operation(Map, staged, value))
                value = _whole(staged)
            last.append(self.operation(Map, result, value))
        return (*scopes[0][1], Loop(tiling.persistent, tuple(last))) if tiling.persistent else tuple(last)

    def on_chip(self, expr: Expr, scopes: _Scopes) -> Expr:
        """`expr` reading tiles in place of the group's tensors, whose producers are placed first."""
        for node in walk(expr):
            if isinstance(node, Read) and node.tensor in self.pending:
                self.pending.remove(node.tensor)
                self.place(self.ops[node.tensor], scopes)

        def rule(node: Expr) -> Expr:
            if isinstance(node, Read) and node.tensor in self.tiles:
                subscripts = _with_each_fused_index_once([at.index or at.offset for at in node.subscripts])
                return cast(TileRead(self.tiles[node.tensor], subscripts), node.dtype)
            return node.written_out() if isinstance(node, ComplexMatrix) else node

        return transform(expr, rule)

    def place(self, op: Op, scopes: _Scopes) -> None:
        """Adds the statements of `op` to the deepest of the open loops that its result depends on."""
        if self.looped_of(op):
            self.place_in_loops([each for each in self.ops.values() if {*each.summed} == {*op.summed}], scopes)
            return
        scopes, target = _hoisted(scopes, op.free), self.tiles[op.out]
        if not op.summed:
            scopes[-1][1].append(self.operation(Map, target, self.on_chip(op.body, scopes)))
        elif isinstance(op.body, SparseTerm):
            target = self.tiles[op.out] = target._replace(staged=True)
            cases = self.cases(op, {factor: self.stage(factor, scopes, is_copy=True) for factor in op.body.factors})
            scopes[-1][1].append(self.operation(Map, target, cases))
        else:
            step = self.step(op, scopes)
            scopes[-1][1].append(Fold((step,), (step,)))

    def looped_of(self, op: Op) -> list[Index]:
        return [index for index in self.looped if index in op.summed]

    def place_in_loops(self, siblings: list[Op], scopes: _Scopes) -> None:
        """Adds one Fold for these sums. Each trip first brings their extremes up to date, and repairs what depends on
        those."""
        outs = {op.out for op in siblings}
        self.pending -= outs
        scopes = _hoisted(scopes, tuple([index for op in siblings for index in op.free]))
        indices = self.looped_of(siblings[0])
        loops: _Scopes = [(index, []) for index in indices]
        weightings = [each for each in self.weightings if each.extreme in outs]
        steps, factors = dict[Tensor, Step](), dict[Tensor, TileRead]()
        for extreme in dict.fromkeys(each.extreme for each in weightings):
            own = [each for each in weightings if each.extreme == extreme]
            steps[extreme] = self.running_extreme(self.ops[extreme], own, factors, scopes + loops)
        for op in siblings:
            if op.out in factors:
                steps[op.out] = self.dependent_sum(op, factors[op.out], scopes + loops)
            elif op.out not in steps:
                steps[op.out] = self.step(op, scopes + loops)
                loops[-1][1].append(steps[op.out])
        stops = {index: self.stop(siblings[0], index, scopes) for index in indices if self.facts.is_masked(index)}
        windows = {index: self.window(weightings, outs, index, scopes) for index in indices}
        if self.group.upper and set(self.group.upper).issubset(indices):
            first, second = self.group.upper
            if indices.index(first) < indices.index(second):
                windows[second] = self.bounds(second, Window((position(first),)), loops[: indices.index(first) + 1])
        inner: tuple[Loop, ...] = ()
        for index, (_, statements) in reversed(list(zip(indices, loops))):
            inner = (Loop(index, (*statements, *inner), stop=stops.get(index), window=windows[index]),)
        scopes[-1][1].append(Fold(tuple(steps.values()), inner))

    def step(self, op: Op, scopes: _Scopes) -> Contract | Reduce:
        """The operation that adds one tile of terms to a sum. Its operands are placed."""
        if atom := self.group.atom_for(op, self.tiling.atom, self.target):
            left, right = (self.stage(each, scopes) for each in operands_for(atom, op) or ())
            target = self.tiles[op.out] = self.tiles[op.out]._replace(dtype=atom.dtype)
            place, in_order = self.products.index(op.out), self.group.is_in_order(op)
            return self.operation(Contract, target, op.summed, left, right, atom, place, in_order)
        target = self.tiles[op.out] = self.tiles[op.out]._replace(dtype=self.running_type(op))
        return self.operation(Reduce, target, op.reducer, op.summed, self.on_chip(op.body, scopes))

    def running_extreme(
        self, op: Op, weightings: list[Weighting], factors: dict[Tensor, TileRead], scopes: _Scopes
    ) -> Update:
        """Adds the statements that take one more tile into an extreme. `factors` gets the repair of each sum."""
        statements, old = scopes[-1][1], _whole(self.tiles[op.out])
        new = apply(op.reducer, self.one_tile(op, scopes), old)
        for each in weightings:
            value = self.on_chip(repair_factor(each, self.ops, old, new), scopes)
            factor = Tile(f"{each.shift.name}_repair", value.dtype, op.free)
            statements.append(self.operation(Map, factor, value))
            factors |= dict.fromkeys(each.sums, _whole(factor))
        statements.append(update := self.operation(Update, old.tile, new, op.reducer))
        for shift in [self.ops[each.shift] for each in weightings]:
            self.pending.remove(shift.out)
            statements.append(self.operation(Map, self.tiles[shift.out], self.on_chip(shift.body, scopes)))
        return update

    def dependent_sum(self, op: Op, factor: TileRead, scopes: _Scopes) -> Step:
        """Adds the statements that repair a sum, and add one more tile of terms to it."""
        step: Step
        if self.group.atom_for(op, self.tiling.atom, self.target):
            step = self.step(op, scopes)
            scopes[-1][1].append(self.operation(Update, step.target, repaired(_whole(step.target), factor, op.reducer)))
        else:
            terms = self.one_tile(op, scopes)
            target = self.tiles[op.out] = self.tiles[op.out]._replace(dtype=self.running_type(op))
            value = apply(op.reducer, cast(terms, target.dtype), repaired(_whole(target), factor, op.reducer))
            step = self.operation(Update, target, value, op.reducer)
        scopes[-1][1].append(step)
        return step

    def one_tile(self, op: Op, scopes: _Scopes) -> TileRead:
        """Adds the sum of one tile of terms. Threads share a running sum only in this form, since each has a part."""
        target = Tile(f"{op.out.name}_tile", op.out.dtype, op.free)
        step = self.operation(Reduce, target, op.reducer, op.summed, self.on_chip(op.body, scopes))
        scopes[-1][1].append(Fold((step,), (step,)))
        return _whole(target)

    def window(
        self, weightings: list[Weighting], sums: set[Tensor], index: Index, scopes: _Scopes
    ) -> tuple[Tile, Tile] | None:
        """Adds the statements that find where the scores of a whole tile are hidden, if that idles all these sums."""
        window = Window()
        if len(weightings) == 1 and sums == {weightings[0].extreme, *weightings[0].sums}:
            window = window_for(weightings[0], self.ops, index)
        elif not weightings and (hidden := self.group.hidden.get(index)):
            window = hidden.window.only_if(self.everywhere(hidden.provisos, index, scopes))
        return self.bounds(index, window, scopes) if any(window) else None

    def bounds(self, index: Index, window: Window, scopes: _Scopes) -> tuple[Tile, Tile]:
        start = self.bound(f"{index}_start", "minimum", window.start, scopes)
        return start, self.bound(f"{index}_stop", "maximum", window.stop, scopes)

    def everywhere(self, tests: Sequence[Expr], index: Index, scopes: _Scopes) -> Expr:
        """Whether these tests hold all along an index. Those that depend on it get a loop of their own."""
        fixed = [test for test in tests if index not in indices_in(test)]
        if varying := [test for test in tests if test not in fixed]:
            target, value = Tile(f"{index}_finite", DType.INT32, ()), cast(all_of(*varying), DType.INT32)
            step = self.operation(Reduce, target, "minimum", tuple(indices_in(value)), value)
            scopes[-1][1].append(Fold((step,), (Loop(index, (step,)),)))
            fixed.append(cast(_whole(target), DType.BOOL))
        return all_of(*fixed)

    def bound(self, name: str, reducer: str, limit: Expr, scopes: _Scopes) -> Tile:
        """Adds the statement that finds the least or the greatest limit of any element of the tile."""
        target, value = Tile(name, limit.dtype, ()), self.on_chip(limit, scopes)
        indices = tuple(indices_in(limit))
        furthest = self.operation(Reduce, target, reducer, indices, value)
        scopes[-1][1].append(Fold((furthest,), (furthest,)) if indices else self.operation(Map, target, value))
        return target

    def cases(self, op: Op, factors: dict[Expr, TileRead]) -> Cases:
        def element(factor: Expr, point: Point) -> Expr:
            return TileRead(factors[factor].tile, tuple([dict(point).get(at, at) for at in factors[factor].indices]))

        if (key := (op, *factors.values())) not in self.known:
            indices, sums = tuple(kept_indices(op)), unrolled_sums(op, element)
            points = tuple(product(*[range(self.facts.bound(index)) for index in indices]))
            values = [sums.get(tuple(zip(indices, point)), identity("add", op.out.dtype)) for point in points]
            self.known[key] = Cases(indices, points, tuple(values))
        return self.known[key]

    def stop(self, op: Op, index: Index, scopes: _Scopes) -> Tile | None:
        """Adds the statement that finds how far the mask of `op` lets any element of the tile go along an index."""
        match op.body:
            case Apply("select", (Apply("less", (Position(at), limit)), _, idle)) if at.index == index:
                if idle == identity(op.reducer, op.out.dtype) and set(indices_in(limit)).isdisjoint(op.summed):
                    return self.bound(f"{index}_stop", "maximum", limit, scopes)
        return None

    def running_type(self, op: Op) -> DType:
        is_long = op.reducer == "add" and prod(map(self.facts.bound, op.summed)) > LONGEST_SINGLE_SUM
        is_widened = is_long and self.tiling.widens_long_sums and op.out.dtype is DType.FLOAT32
        return DType.FLOAT64 if is_widened else op.out.dtype

    def stage(self, operand: Expr, scopes: _Scopes, is_copy: bool = False) -> TileRead:
        """Stages an operand of a Contract, or just makes a tile of it. Those that differ only in the names of whole
        indices get one tile."""
        if matrix := self.as_complex_matrix(operand):
            plain = self.stage(matrix.number, scopes)
            return CrossRead(plain.tile, (*plain.subscripts, matrix.column), matrix.negated)
        indices = tuple(indices_in(operand))
        whole = {index: axis for axis, index in enumerate(indices) if index not in self.looped}
        names = {index: Affine.of(Index(f"{axis} of {self.sizes[index]}", index.size)) for index, axis in whole.items()}
        key = substitute(operand, names) if names else operand, is_copy
        if key not in self.staged:
            scopes = _hoisted(scopes, indices)
            value = self.on_chip(operand, scopes)
            self.staged[key] = Tile(f"s{len(self.staged)}", operand.dtype, indices, staged=not is_copy)
            scopes[-1][1].append(self.operation(Map, self.staged[key], value))
        return TileRead(self.staged[key], indices)

    def as_complex_matrix(self, operand: Expr) -> StoredMatrix | None:
        """An operand that only arranges the parts of a stored array is copied as it lies, and arranged when read."""
        matrix = stored_matrix(operand)
        if matrix is None or matrix.number.tensor in self.tiles or {matrix.row, matrix.column} & set(self.looped):
            return None
        return matrix


def _whole(tile: Tile) -> TileRead:
    return TileRead(tile, tile.indices)


def _with_each_fused_index_once(subscripts: list[Index | int]) -> tuple[Index | int, ...]:
    """A tensor has an axis for each piece of a fused index, but a tile has one for them all."""
    kept: list[Index | int] = []
    for at in subscripts:
        if not (isinstance(at, Index) and at.fused_from and at in kept):
            kept.append(at)
    return tuple(kept)


def _hoisted(scopes: _Scopes, indices: tuple[Index, ...]) -> _Scopes:
    """The scopes down to the deepest loop over one of `indices`."""
    return scopes[: 1 + max((depth for depth, (index, _) in enumerate(scopes) if index in indices), default=0)]
