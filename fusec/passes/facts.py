"""What kernels may assume about extents and memory. Calls with equal facts run the same program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property, lru_cache
from itertools import count, takewhile
from math import gcd, inf, prod
from operator import mul
from typing import NamedTuple

from fusec.ir.expr import Expr, walk
from fusec.ir.graph import (
    Affine,
    Extents,
    Gather,
    Graph,
    Index,
    Op,
    Overwrite,
    Position,
    Read,
    Size,
    SparseTerm,
    Tensor,
    View,
    accesses,
    bytes_of,
    indices_in,
    points_of,
    usual_extents,
    usual_size,
)
from fusec.ir.integers import ceil_div
from fusec.ir.nodes import value_class
from fusec.ir.target import Target

LARGEST_EXACT = 32
# With fewer multiply-adds than this, a graph does not repay a compilation for its own extents or alignment.
_WORTH_SPECIALISING = 1 << 20
WORTH_FITTING = 1 << 29
"""With this many multiply-adds, a GPU's tiles are fitted to the extents, though its kernels then serve fewer."""
# With more indices in one Op, the slack of their size classes multiplies, and spoils estimates made on bounds.
_FEW_INDICES = 3
# The most elements that 32-bit offsets may span. It leaves room for the masked elements past a tensor's end.
NARROW_SPAN = 1 << 30
# In a sweep, shorter extents give fewer tiles, and so want a sum split up to this many times further.
_MORE_SPLITS = 16


class Extent(NamedTuple):
    """A size class: what a kernel knows of one extent."""

    bound: int
    """The extent is at most this."""
    multiple: int = 1
    """The extent is a multiple of this."""

    @property
    def is_exact(self) -> bool:
        return self.multiple == self.bound

    def __mul__(self, other: Extent) -> Extent:  # type: ignore[override]
        return Extent(self.bound * other.bound, self.multiple * other.multiple)


class Axis(NamedTuple):
    """An index, or a piece of a fused index, as one read meets it."""

    index: Index  # type: ignore[assignment]
    extent: int
    """The extent that schedules are chosen for."""
    step: int = 1
    """How far the fused index counts before this piece moves."""
    is_indirect: bool = False
    """Whether the index moves a computed subscript, so that nothing is known of where its next element lies."""


class _Reading(NamedTuple):
    axes: list[Axis]
    order: list[Index]
    size: int
    contiguous_run: tuple[Index | None, int]
    read: Read | Gather
    """It is kept alive here, because its id is the key."""


class Memory(NamedTuple):
    """What a kernel knows of the way in which a tensor lies in memory."""

    order: tuple[int, ...]
    """The axes, fastest first."""
    is_contiguous: bool
    """Whether the fastest axis has stride 1."""
    alignment: int = 1
    """A number of elements that divides the address and the other strides."""
    is_forward: bool = True
    """Whether no stride is negative. It is only kept track of for a contiguous tensor."""

    def admits(self, other: Memory) -> bool:
        is_alike = (self.order, self.is_contiguous) == (other.order, other.is_contiguous)
        return is_alike and other.alignment % self.alignment == 0 and other.is_forward >= self.is_forward


@value_class
class Facts:
    ops: tuple[Op, ...]
    outputs: tuple[Tensor, ...]
    sizes: tuple[tuple[Size, Extent], ...]
    arrays: tuple[tuple[Tensor, Memory], ...]
    is_wide: bool
    """Whether an offset into an input or output may need 64 bits."""
    slow_sizes: frozenset[Size] = frozenset()
    met: Mapping[Size, int] = field(default_factory=dict, compare=False)
    """Extents to choose schedules for, in place of their bounds. Nothing but speed may depend on them."""
    orders: tuple[tuple[Tensor, tuple[int, ...]], ...] = ()
    """The axes of those temporaries that must lie in a certain way, fastest first."""
    serves_sweep: bool = False
    """Whether these facts serve a sweep, in which the extents range widely below their bounds."""
    _reads: dict[int, _Reading] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.ops, self.sizes, self.arrays))

    @cached_property
    def extents(self) -> Extents[Extent]:
        return Extents(self.sizes)

    def bound(self, index: Index) -> int:
        return self.extents[index.size].bound

    @cached_property
    def likely_extents(self) -> Extents[int]:
        return usual_extents({size: self.met.get(size, extent.bound) for size, extent in self.sizes})

    def likely(self, index: Index) -> int:
        """The extent that schedules are chosen for."""
        return self.likely_extents[index.size]

    def share_of_work(self, extents: Mapping[Size, int]) -> float:
        """The work at these extents, over that at the likely ones."""
        usual = usual_extents(extents)
        return sum([points_of(op, usual) for op in self.ops]) / self._likely_points

    @cached_property
    def _likely_points(self) -> int:
        return max(1, sum([points_of(op, self.likely_extents) for op in self.ops]))

    def is_masked(self, index: Index) -> bool:
        """Whether a mask ends the sum over this index early."""
        return usual_size(index.size) in self.extents

    @cached_property
    def readers(self) -> dict[Tensor, list[Tensor]]:
        """For the result of each Op, the results of those that read it, in order."""
        readers: dict[Tensor, list[Tensor]] = {op.out: [] for op in self.ops}
        for op in self.ops:
            for operand in filter(readers.__contains__, op.operands):
                readers[operand].append(op.out)
        return readers

    @cached_property
    def homes(self) -> dict[Tensor, Tensor]:
        """For each result that is overwritten in place: the last tensor that lies in its memory."""
        results, homes = {op.out for op in self.ops}, dict[Tensor, Tensor]()
        for op in reversed(self.ops):
            if isinstance(op.body, Overwrite) and op.body.replaced.tensor in results:
                homes[op.body.replaced.tensor] = homes.get(op.out, op.out)
        return homes

    def elements(self, tensor: Tensor) -> int:
        return prod(self.extents[size].bound for size in tensor.shape)

    def needs_wide_offsets(self, tensor: Tensor) -> bool:
        return self.is_wide or (self.is_temporary(tensor) and self.elements(tensor) > NARROW_SPAN)

    def is_temporary(self, tensor: Tensor) -> bool:
        return self.homes.get(tensor, tensor) not in self._given

    def memory(self, tensor: Tensor) -> Memory:
        """A temporary is contiguous, and runs fastest along what runs fastest in the arrays that it meets."""
        if tensor not in self._memories:
            home = self.homes.get(tensor)
            self._memories[tensor] = self.memory(home) if home else self._of_temporary(tensor)
        return self._memories[tensor]

    def _of_temporary(self, tensor: Tensor) -> Memory:
        axes = range(len(tensor.shape))
        order = dict(self.orders).get(tensor) or sorted(axes, key=lambda a: (-self._locality[tensor.shape[a]], -a))
        return Memory(tuple(order), bool(order), self.extents[tensor.shape[order[0]]].multiple if order else 1)

    @cached_property
    def work(self) -> tuple[int, int]:
        """The likely points of all Ops, and bytes of all inputs and outputs."""
        return self._likely_points, sum([bytes_of(tensor, self.likely_extents) for tensor, _ in self.arrays])

    def with_splits(self, splits: Mapping[Index, int], partials: Mapping[Tensor, Tensor]) -> Facts:
        """The facts with a size for each loop that is split so many ways.

        For split-K, the `partials` of each result lie as that result does, which their kernel was scheduled for.
        """
        counts = {index.size: ways for index, ways in splits.items()}
        orders = tuple(
            (partial, (*(axis + len(counts) for axis in self.memory(whole).order), *reversed(range(len(counts)))))
            for whole, partial in partials.items()
        )
        sizes = tuple(
            (size, Extent(ways * (_MORE_SPLITS if self.serves_sweep else 1))) for size, ways in counts.items()
        )
        met = {**self.met, **counts} if self.serves_sweep else self.met
        return replace(self, sizes=self.sizes + sizes, orders=self.orders + orders, met=met)

    def most_splits(self, result: Tensor) -> list[int]:
        """The most ways in which each loop of the kernel of `result` may be split. It is empty until that is made."""
        sizes = takewhile(self.extents.__contains__, (split_index(result, loop).size for loop in count()))
        return [self.extents[size].bound for size in sizes]

    def admits(self, other: Facts) -> bool:
        """Whether kernels that assume these facts are right for a call that has the other's."""
        if (self.ops, self.outputs, self.slow_sizes) != (other.ops, other.outputs, other.slow_sizes):
            return False
        extents = [(self.extents[size], theirs) for size, theirs in other.sizes]
        memories = [(ours, theirs) for (_, ours), (_, theirs) in zip(self.arrays, other.arrays)]
        return (
            self.is_wide >= other.is_wide
            and all(theirs.bound <= ours.bound and theirs.multiple % ours.multiple == 0 for ours, theirs in extents)
            and all(ours.admits(theirs) for ours, theirs in memories)
        )

    def axes(self, read: Read | Gather) -> list[Axis]:
        """The axes along which a read moves, fastest first."""
        return self._reading(read).axes

    def order(self, read: Read | Gather) -> list[Index]:
        """The indices of a read, fastest first. A fused index is as fast as the first of its pieces."""
        return self._reading(read).order

    def size(self, read: Read | Gather) -> int:
        """The bytes that a read covers."""
        return self._reading(read).size

    def contiguous_run(self, read: Read | Gather) -> tuple[Index | None, int]:
        """The index along which a read has stride 1, and how many elements one aligned load may take along it."""
        return self._reading(read).contiguous_run

    def speed(self, index: Index) -> int:
        """How much of the inputs and outputs runs quickly along an index."""
        return self._locality[index.pieces[0].size]

    def _reading(self, read: Read | Gather) -> _Reading:
        """Every schedule asks about the same nodes, and hashing one takes as long as answering. So ids are the keys."""
        if known := self._reads.get(id(read)):
            return known
        axes = self._axes(read)
        least = {axis.index: axis for axis in sorted(axes, key=lambda axis: -axis.step)}
        order = [axis.index for axis in axes if least[axis.index] is axis]
        size = min(prod([axis.extent for axis in axes]), self.elements(read.tensor)) * read.dtype.itemsize
        return self._reads.setdefault(id(read), _Reading(axes, order, size, self._contiguous_run(read), read))

    def _axes(self, read: Read | Gather) -> list[Axis]:
        axes = []
        for number in self.memory(read.tensor).order:
            if not isinstance(at := _plain(read.subscripts[number]), Affine):
                axes += [axis._replace(is_indirect=True) for axis in self._axes_within(at)]
                continue
            for index, _ in sorted(at.terms, key=lambda term: abs(term[1])):
                sizes = [piece.size for piece in index.pieces]
                place = sizes.index(read.tensor.shape[number]) if len(sizes) > 1 else 0
                extents = [self.likely_extents[size] for size in sizes]
                axes.append(Axis(index, extents[place], prod(extents[:place])))
        firsts = {axis[:3]: axis for axis in reversed(axes)}
        return [*dict.fromkeys(firsts[axis[:3]] for axis in axes)]

    def _axes_within(self, subscript: Expr) -> list[Axis]:
        """A computed subscript is likeliest to move little where the arrays that it reads do."""
        counted = [index for node in walk(subscript) if isinstance(node, Position) for index in indices_in(node)]
        inner = sorted([self._axes(each) for each in accesses(subscript) if isinstance(each, Read)], key=len)
        return [Axis(index, self.likely(index)) for index in counted] + [axis for each in inner[::-1] for axis in each]

    def _contiguous_run(self, read: Read | Gather) -> tuple[Index | None, int]:
        order, is_contiguous, alignment, _ = self.memory(read.tensor)
        if not is_contiguous:
            return None, 1
        subscripts, shape = [*map(_plain, read.subscripts)], read.tensor.shape
        if not isinstance(fastest := subscripts[order[0]], Affine):
            return None, 1
        if isinstance(read, Gather):  # a vector must lie either inside the tensor or outside
            alignment = gcd(alignment, self.extents[shape[order[0]]].multiple)
        for index, factor in fastest.terms:
            first, *rest = index.pieces
            factors = [index in indices_in(Position(at) if isinstance(at, Affine) else at) for at in subscripts]
            moved = [axis for axis in order if factors[axis] and (not rest or shape[axis] == first.size)]
            if factor == 1 and moved == [order[0]]:
                others = [factor for other, factor in fastest.terms if other != index]
                return index, gcd(alignment, fastest.offset, self.extents[first.size].multiple, *others)
        return None, 1

    @cached_property
    def _locality(self) -> Counter[Size]:
        """A weight for each size, which is larger the more elements of the arrays run quickly along it."""
        weights: Counter[Size] = Counter()
        gathers = {each for op in self.ops for each in accesses(op.body) if isinstance(each, Gather)}
        for tensor, memory in self.arrays:
            weight = self.elements(tensor)
            for axis in memory.order:
                # A Gather's indices have sizes of their own, even where they run along a whole axis.
                subscripts = [_plain(each.subscripts[axis]) for each in gathers if each.tensor == tensor]
                indices = [at.index for at in subscripts if isinstance(at, Affine) and at.index]
                for size in {tensor.shape[axis], *(index.size for index in indices)}:
                    weights[size] += -1 if size in self.slow_sizes else weight
                weight //= self.extents[tensor.shape[axis]].bound
        return weights

    @cached_property
    def _memories(self) -> dict[Tensor, Memory]:
        return dict(self.arrays)

    @cached_property
    def _given(self) -> set[Tensor]:
        return {tensor for tensor, _ in self.arrays}


def _plain(subscript: Affine | Expr) -> Affine | Expr:
    """A Gather's subscript is affine too if it is a bare Position."""
    return subscript.at if isinstance(subscript, Position) else subscript


def coverage(axis: Axis, counts: Mapping[Index, int]) -> float:
    """How many of an axis's values are among so many adjacent values of each index."""
    index, extent, step, _ = axis
    covered = counts.get(index, 1) / step
    return extent if covered >= extent else covered if covered > 1 else 1


def run_length(axes: Sequence[Axis], counts: Mapping[Index, int]) -> tuple[float, Axis | None]:
    """How many of those elements are adjacent in a dense array, and the axis that ends the run."""
    run = 1.0
    for axis in axes:
        if axis.is_indirect:
            return run, axis
        run *= (covered := coverage(axis, counts))
        if covered < axis.extent:
            return run, axis
    return run, None


def split_index(result: Tensor, loop: int) -> Index:
    """The index of the grid that says which part of a split loop a block takes."""
    return Index(f"split{loop}", f"{result.name}_splits{loop}")


def has_little_work(graph: Graph) -> bool:
    return _points(graph) < _WORTH_SPECIALISING


def _points(graph: Graph) -> int:
    extents = usual_extents(graph.extents)
    return sum([points_of(op, extents) for op in graph.ops])


def facts_of(graph: Graph, target: Target, may_be_coarse: bool = True) -> Facts:
    """The facts of a canonical graph. One with little work gets coarse facts, which many calls have in common."""
    points = _points(graph)
    specialise = points >= _WORTH_SPECIALISING or not may_be_coarse
    is_fitted = points >= WORTH_FITTING and target.device == "cuda"  # a CPU's kernel stops at a tile's edge
    arrays, extents = graph.arrays, graph.extents
    widest = 1
    if specialise and target.aligns_vectors and arrays:
        widest = target.vector_bytes // min([tensor.dtype.itemsize for tensor in arrays])
    unrolled, crowded = _notable_sizes(graph.ops)

    sizes = []
    for size, extent in extents.items():
        known = Extent(extent, extent) if size in unrolled else _classify(extent, specialise, is_fitted, widest)
        sizes.append((size, Extent(known.bound) if usual_size(size) in extents and size not in unrolled else known))
    memories, reach = [], max(extents.values(), default=0)
    for tensor in arrays:
        view, itemsize = graph.views[tensor.name], tensor.dtype.itemsize
        memories.append((tensor, _describe(view, itemsize, widest)))
        reach = max(reach, _span(graph.shape(tensor), view) // itemsize)

    parts = graph.ops, graph.outputs, tuple(sizes), tuple(memories), reach > NARROW_SPAN, graph.slow_sizes
    if specialise and any(sum([extents[size] > 2 for size in each]) > _FEW_INDICES for each in crowded):
        return Facts(*parts, extents)
    return _shared_facts(*parts)


# Calls whose facts are one object find their kernels without comparing them.
_shared_facts = lru_cache(maxsize=256)(Facts)


@lru_cache(maxsize=1024)
def _notable_sizes(ops: tuple[Op, ...]) -> tuple[set[Size], list[list[Size]]]:
    """The sizes that a sparse term unrolls, and those of each Op that has more than a few indices."""
    unrolled = {index.size for op in ops if isinstance(op.body, SparseTerm) for index in op.body.indices}
    return unrolled, [[index.size for index in op.indices] for op in ops if len(op.indices) > _FEW_INDICES]


def _span(shape: tuple[int, ...], view: View) -> int:
    return sum(map(mul, shape, map(abs, view.strides)))


@lru_cache(maxsize=1024)
def _classify(extent: int, specialise: bool, is_fitted: bool, widest: int) -> Extent:
    if not specialise:
        return Extent(2 if extent <= 2 else 4 ** ceil_div((extent - 1).bit_length(), 2))
    if 0 < extent <= LARGEST_EXACT:
        return Extent(extent, extent)
    # Classes are fine while an extent is only a few tiles, since one more tile then matters. Later, an octave has four.
    quarter = 1 << ((extent - 1).bit_length() - 3) if extent > 128 else 8
    grain = min(quarter, 64) if extent <= 1024 else quarter
    if is_fitted:  # an octave has sixteen
        grain = max(8, quarter // 4)
    return Extent(max(1, ceil_div(extent, grain)) * grain, gcd(extent, widest))


@lru_cache(maxsize=1024)
def _describe(view: View, itemsize: int, widest: int) -> Memory:
    strides = [stride // itemsize for stride in view.strides]
    distances = [abs(stride) or inf for stride in strides]
    order = sorted(range(len(strides) - 1, -1, -1), key=distances.__getitem__)  # of equals, the last is the fastest
    if not order or strides[order[0]] != 1:
        return Memory(tuple(order), is_contiguous=False)
    alignment = gcd(widest, view.alignment // itemsize, *[strides[axis] for axis in order[1:]])
    return Memory(tuple(order), True, alignment, is_forward=min(strides) >= 0)
