"""The Nest: one kernel, as loops over tiles and three operations on them.

Within a statement, an index runs over one tile. Expressions are the Graph's, whose accesses go to main memory,
with one more leaf, `TileRead`. Statements compare by identity, so that passes can keep tables about them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, apply, either, walk
from fusec.ir.graph import Affine, Gather, Index, Read, indices_in, substitute
from fusec.ir.nest.tile_scheduler import RANK, TileScheduler
from fusec.ir.nodes import value_class
from fusec.ir.target import Atom

Access = Read | Gather
"""An element in main memory, to be loaded or stored. A Gather's subscripts never depend on a tile."""


class Tiling(NamedTuple):
    """The choices that shape a Nest. Each device derives them from its own kind of Schedule."""

    tiles: tuple[tuple[Index, int], ...]
    atom: str | None = None
    """The name of the atom for each product that it can compute. Any other product takes its fastest."""
    persistent: Index | None = None
    """An index of the result that is a loop within each block, and not part of the grid."""
    stages_result: bool = False
    """Whether each result is staged as a tile before it is stored."""
    widens_long_sums: bool = False
    """Whether a long sum of float32 terms has a float64 total."""


@value_class
class Schedule:
    """The choices that turn a group of Ops into a kernel. Each device adds its own in a subclass."""

    tiles: tuple[tuple[Index, int], ...]
    """The tile size of every index, outer loops first. An index that fits in one tile gets no loop."""
    blocks_per_processor: int = 0
    """If not 0, the outer loops are split so as to give each SM or core about this many blocks."""

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.tiles)

    def __str__(self) -> str:
        return self._described()

    def _described(self, *phrases: str | None) -> str:
        """The line that `explain()` shows: the tiles, and then those of the phrases that apply."""
        tiles = " ".join(f"{index}={size}" for index, size in self.tiles)
        return ", ".join([f"tiles {tiles or 'none'}", *filter(None, phrases)])

    def _split_phrase(self, processor: str) -> str | None:
        return f"split for {self.blocks_per_processor} blocks {processor}" if self.blocks_per_processor else None


class Symmetry(NamedTuple):
    """Exchanging two indices leaves the result, or the terms of its sum, as they are but for the sign."""

    pair: tuple[Index, Index]
    negated: Expr | None = None
    """Where the sign changes, as in the imaginary part of a Hermitian matrix."""


class Tile(NamedTuple):
    name: str
    dtype: DType
    indices: tuple[Index, ...]
    staged: bool = False
    """Whether it is made for a reader that has a layout of its own: a Contract, or the store of an epilogue."""

    def __str__(self) -> str:
        return f"{self.name}[{','.join(map(str, self.indices))}]"


@value_class
class TileRead(Expr):
    tile: Tile
    subscripts: tuple[Index | int, ...]

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.tile.dtype

    @cached_property
    def indices(self) -> list[Index]:
        return [subscript for subscript in self.subscripts if isinstance(subscript, Index)]

    def __str__(self) -> str:
        return f"{self.tile.name}[{','.join(map(str, self.subscripts))}]"


@value_class
class CrossRead(TileRead):
    """A tile of complex numbers as 2 x 2 real matrices. It has one subscript more than the tile: of the last two, the
    row and the column, it takes the real part where they are equal, and else the imaginary part."""

    negated: tuple[bool, ...]
    """Whether each element of the matrix is negated, row by row."""

    def __str__(self) -> str:
        return f"matrix({super().__str__()})"


@value_class
class Cases(Expr):
    """An expression of its own for each point of some whole indices. It is the whole value of a Map that stages a tile.

    That Map's domain leaves these indices out, so one thread or lane computes all cases, from the same registers.
    """

    indices: tuple[Index, ...]
    points: tuple[tuple[int, ...], ...]
    values: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.values[0].dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.values

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Cases(self.indices, self.points, children)

    def places(self, tile: Tile) -> list[TileRead]:
        """The element of the tile that each case gives."""
        fixed = [dict(zip(self.indices, point)) for point in self.points]
        return [TileRead(tile, tuple([each.get(index, index) for index in tile.indices])) for each in fixed]

    def __str__(self) -> str:
        return f"{len(self.values)} unrolled cases of {','.join(map(str, self.indices)) or 'no index'}"


def depth_of(expr: Expr) -> int:
    """How many loads from main memory an expression waits for, one after the other."""
    return isinstance(expr, Access) + max(map(depth_of, expr.children), default=0)


class _Computation:
    """What Map and Reduce have in common: a `value` for every point of a `domain`."""

    target: Tile | Access
    value: Expr

    @cached_property
    def nodes(self) -> list[Expr]:
        """Those of the value, and of the target's subscripts if they are computed."""
        subscripts = self.target.subscripts if isinstance(self.target, Gather) else ()
        return list(dict.fromkeys(node for each in (self.value, *subscripts) for node in walk(each)))

    @cached_property
    def operators(self) -> list[str]:
        """The arithmetic for one point. An `fma` counts as its two steps."""
        names = [node.operator for node in self.nodes if isinstance(node, Apply)]
        return [step for name in names for step in (("multiply", "add") if name == "fma" else (name,))]

    @cached_property
    def varying(self) -> list[tuple[str, set[Index]]]:
        """Each operator, with the indices along which its value varies."""

        def indices_of(node: Expr) -> set[Index]:
            return {*indices_in(node), *(i for each in walk(node) if isinstance(each, TileRead) for i in each.indices)}

        return [(node.operator, indices_of(node)) for node in self.nodes if isinstance(node, Apply)]

    @cached_property
    def reads(self) -> list[Read]:
        return [node for node in self.nodes if isinstance(node, Read)]

    @cached_property
    def gathers(self) -> list[Gather]:
        return [node for node in self.nodes if isinstance(node, Gather)]

    @cached_property
    def loads(self) -> list[Access]:
        """The Reads, and then the Gathers, each after those that its subscripts need."""
        return [*self.reads, *sorted(self.gathers, key=depth_of)]

    @cached_property
    def tile_reads(self) -> list[TileRead]:
        return [node for node in self.nodes if isinstance(node, TileRead)]


@dataclass(frozen=True, eq=False)
class Map(_Computation):
    """`target = value`, for a tile or for one of the kernel's results."""

    target: Tile | Access
    value: Expr
    summed: ClassVar[tuple[Index, ...]] = ()

    @cached_property
    def domain(self) -> tuple[Index, ...]:
        if not isinstance(self.target, Tile):
            return tuple(indices_in(self.target))
        unrolled = self.value.indices if isinstance(self.value, Cases) else ()
        return tuple([index for index in self.target.indices if index not in unrolled])

    @property
    def elements(self) -> int:
        """The number of elements that it gives for each point."""
        return len(self.value.values) if isinstance(self.value, Cases) else 1

    @property
    def is_fetch(self) -> bool:
        """Whether it stages a tile from main memory alone, so that it can run ahead of its loop."""
        return isinstance(self.target, Tile) and self.target.staged and not self.tile_reads


@dataclass(frozen=True, eq=False)
class Update(Map):
    """A Map in place, of a sum that is under way. Its value reads the same element of its own tile."""

    target: Tile
    reducer: str = ""
    """If it is a step of a Fold, the tile starts at the identity of this. If not, it repairs a Contract's sums."""


@dataclass(frozen=True, eq=False)
class Reduce(_Computation):
    """Combines `value` into a tile, over the summed indices."""

    target: Tile
    reducer: str
    summed: tuple[Index, ...]
    value: Expr

    @property
    def domain(self) -> tuple[Index, ...]:
        return self.target.indices + self.summed


@dataclass(frozen=True, eq=False)
class Contract:
    """Adds the product of two staged tiles to a third, with an atom."""

    target: Tile
    summed: tuple[Index, ...]
    left: TileRead
    right: TileRead
    atom: Atom
    place: int = 0
    """The Contract's position among the kernel's products, which is the order of `CpuSchedule.vectors`."""
    in_order: bool = False
    """Whether it must take its terms from the first to the last, since another kernel is to get the same bits."""
    reducer: ClassVar[str] = "add"

    @property
    def domain(self) -> tuple[Index, ...]:
        return self.target.indices + self.summed

    @property
    def tile_reads(self) -> list[TileRead]:
        return [self.left, self.right]


@dataclass(frozen=True, eq=False)
class Loop:
    index: Index
    body: Body
    split: Index | None = None
    """If several blocks divide the trips among them, this index of the grid says which part a block takes."""
    stop: Tile | None = None
    """A tile of one element that says how far along the index this block must go, if a mask makes the rest idle."""
    window: tuple[Tile, Tile] | None = None
    """Two tiles of one element. The loop skips the trips that lie wholly before the first, or from the second on.
    If it is split, the blocks divide the trips that are left."""

    @property
    def bounds(self) -> tuple[Tile, ...]:
        return (self.stop,) if self.stop else self.window or ()


@dataclass(frozen=True, eq=False)
class Fold:
    """The life of some sums: their tiles start at the identity, the `steps` add to them within `body`, and then they
    are whole. Only the tile of an Update, or of a Contract that one repairs, is read before that."""

    steps: tuple[Step, ...]
    body: Body


Step = Contract | Reduce | Update
Operation = Map | Contract | Reduce
Body = tuple[Operation | Loop | Fold, ...]


@value_class
class Nest:
    scheduler: TileScheduler
    body: Body
    tiles: Mapping[Index, int]
    symmetry: Symmetry | None = None
    """A symmetry that a kernel with one result can use. Its indices have tiles of one size, and both loops or none."""
    serial: frozenset[Index] = frozenset()
    """The indices along which the store may update an element again. No blocks or lanes may run side by side there."""
    merges: bool = False
    """Whether the last Fold has a running extreme, and a second kernel could make the results of its parts."""

    @property
    def grid(self) -> tuple[Index, ...]:
        return self.scheduler.grid

    @property
    def mirror(self) -> Map | None:
        """The `image`, if the grid is a triangle."""
        return self.image if self.scheduler.triangle else None

    @cached_property
    def image(self) -> Map:
        """The store of a symmetric result's tile as its mirror image."""
        assert self.symmetry
        (left, right), negated = self.symmetry
        (result,), (store,) = self.results, self.stores
        image, value = substitute(result, {left: Affine.of(right), right: Affine.of(left)}), store.value
        assert isinstance(image, Read)
        # A sum that vanishes is +0 on both sides, where a negation would give -0.
        opposite = apply("subtract", Const(0, value.dtype), value)
        return Map(image, either(negated, opposite, value) if negated else value)

    @property
    def clustered(self) -> Fold | None:
        """The Fold whose loop the blocks of a cluster divide."""
        for statement in self.body:
            match statement:
                case Fold(_, (Loop(split=split),)) if split == RANK:
                    return statement
        return None

    @property
    def looped(self) -> set[Index]:
        """The indices of the grid and of all loops."""
        return {loop.index for _, loops in operations(self.body) for loop in loops} | set(self.grid)

    @property
    def stores(self) -> list[Map]:
        """The operations that write to main memory. They come last, in the block or in its persistent loop."""
        last = self.body[-1].body if isinstance(self.body[-1], Loop) else self.body
        return [each for each in last if isinstance(each, Map) and not isinstance(each.target, Tile)]

    @property
    def results(self) -> list[Access]:
        return [each.target for each in self.stores if not isinstance(each.target, Tile)]


def operations(body: Body, loops: tuple[Loop, ...] = ()) -> Iterator[tuple[Operation, tuple[Loop, ...]]]:
    """The operations in order, each with the loops around it."""
    for statement in body:
        if isinstance(statement, Loop | Fold):
            yield from operations(statement.body, (*loops, statement) if isinstance(statement, Loop) else loops)
        else:
            yield statement, loops


def definitions_first(operations: Iterable[Operation]) -> list[Operation]:
    """The operations in order, except that one which reads a sum before its step comes right after that step."""
    operations = list(operations)
    if not any(isinstance(each, Update) for each in operations):
        return operations
    defined = {each.target: place for place, each in enumerate(operations) if not is_repair(each)}

    def moment(place: int) -> tuple[int, int, int]:
        latest = max([place, *(defined[read.tile] for read in operations[place].tile_reads)])
        return latest, latest != place, place

    return [operations[place] for place in sorted(range(len(operations)), key=moment)]


def is_repair(operation: Operation) -> bool:
    return isinstance(operation, Update) and not operation.reducer
