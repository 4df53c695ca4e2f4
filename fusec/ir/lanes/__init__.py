"""Lanes: what one thread does. Every decision is already made, so its readers only translate.

A kernel runs as `blocks` independent blocks of `threads` threads; on a CPU a block is one thread.
Expressions are those of `fusec.ir.expr`, on real dtypes, with `Load`, `Shuffle`, `Ballot`, `BitCount` and `QuickExp`.

Lowering gives the *plain* form, which has no barriers, and may hold the statements of `plain.py`. Those of the copy
engine, of warpgroups and of clusters are in `hopper.py`, and `kernel.py` has the Kernel around a body.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple, TypeGuard, TypeVar

from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Expr, Var, accumulated, cast, transform, walk
from fusec.ir.integers import Int, add, integer
from fusec.ir.nodes import value_class
from fusec.ir.target import Atom

THREAD = Var("thread", DType.INT32)
BLOCK = Var("block", DType.INT32)
ONCE = Var("once", DType.INT32)
"""The counter of a loop that stands for a condition."""


class Space(Enum):
    GLOBAL = "global"
    """Main memory, through a pointer parameter. A kernel either reads a buffer or writes it."""
    SHARED = "shared"
    """Memory on chip that the whole block sees: shared memory, or a core's cache."""
    PRIVATE = "private"
    """Registers, which are one thread's own for the whole kernel."""


class Buffer(NamedTuple):
    name: str
    dtype: DType
    space: Space
    length: int = 0
    """The number of elements, which is unknown for main memory."""


@value_class
class Ref:
    """An element of a buffer. The offset is an int32 or int64, and may be negative in main memory."""

    buffer: Buffer
    offset: Expr
    contiguous: bool = False
    """A promise that the offset grows by one from each lane of the enclosing vector loop to the next."""

    def shifted(self, distance: Int, contiguous: bool = False) -> Ref:
        return Ref(self.buffer, integer(add(self.offset, distance)), contiguous)

    def __str__(self) -> str:
        return f"{self.buffer.name}[{self.offset}]"


@value_class
class Load(Expr):
    """An element of a buffer. Where the mask is false, it is 0 and touches no memory."""

    source: Ref
    mask: Expr = TRUE

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.source.buffer.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.source.offset, self.mask

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Load(Ref(self.source.buffer, children[0], self.source.contiguous), children[1])

    def __str__(self) -> str:
        return f"{self.source}" if self.mask == TRUE else f"({self.source} if {self.mask})"


@value_class
class Shuffle(Expr):
    """`value` as the thread numbered `thread ^ distance`, of the same warp, has it. All threads take part."""

    value: Expr
    distance: int

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.value.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value,)

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Shuffle(children[0], self.distance)

    def __str__(self) -> str:
        return f"shuffle({self.value}, {self.distance})"


@value_class
class Ballot(Expr):
    """A word whose bit `l` is the condition as lane `l` of this thread's warp has it. All threads take part."""

    condition: Expr
    dtype = DType.UINT32

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.condition,)

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Ballot(*children)

    def __str__(self) -> str:
        return f"ballot({self.condition})"


@value_class
class BitCount(Expr):
    """The number of lanes in a word like a Ballot's."""

    word: Expr
    dtype = DType.INT32

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.word,)

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return BitCount(*children)

    def __str__(self) -> str:
        return f"bit_count({self.word})"


@value_class
class QuickExp(Expr):
    """A GPU's exponential of a float32: the square of 2 to the power of half the argument over ln 2."""

    argument: Expr
    dtype = DType.FLOAT32

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.argument,)

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return QuickExp(*children)

    def __str__(self) -> str:
        return f"quick_exp({self.argument})"


class Statement:
    """An immutable node. Those that hold others have a `body`, which is a scope.

    A Ref that a statement writes must be its field `target`, or a matrix instruction's `c`.
    Barriers are placed by that rule.
    """

    @property
    def freed(self) -> tuple[Ref, ...]:
        """What asynchronous work has been using until this statement, which therefore counts as a read of it."""
        return ()


Body = tuple[Statement, ...]
S = TypeVar("S", bound=Statement)


@value_class
class Let(Statement):
    """Binds `var` for the rest of the body. It may hide a variable of an outer body, which `value` must not use."""

    var: Var
    value: Expr


@value_class
class Store(Statement):
    target: Ref
    value: Expr
    mask: Expr = TRUE


@value_class
class Copy(Statement):
    """Moves `width` adjacent elements, 16 bytes at most, as one. Both ends, unless private, are aligned to that.

    Where the mask is false, a copy to private memory or from main memory writes zeros, and any other does nothing.
    An asynchronous copy moves 4, 8 or 16 bytes from main to shared memory, and lands only at its `Wait`.
    Where it is not `wanted` it does nothing at all; any other copy is always wanted.
    """

    target: Ref
    source: Ref
    width: int
    mask: Expr = TRUE
    asynchronous: bool = False
    wanted: Expr = TRUE


@value_class
class Commit(Statement):
    """Closes a group of this thread's asynchronous copies."""


@value_class
class Wait(Statement):
    """Lands all but the newest `pending` groups of this thread's asynchronous copies."""

    pending: int


@value_class
class Barrier(Statement):
    """Waits for all threads of the block, and makes what they wrote to shared memory visible."""

    publishes: bool = False
    """Whether a WarpgroupMma sees it too, which takes a fence."""


@value_class
class Mma(Statement):
    """A warp's matrix instruction. Each operand is a run of private elements: vector digits first, then registers."""

    atom: Atom
    c: Ref
    a: Ref
    b: Ref


@value_class
class MatrixLoad(Statement):
    """A warp loads 1, 2 or 4 matrices of 8 rows of 16 bytes from shared memory; elements have 2 or 4 bytes.

    The `source` of lane 8 i + r is the aligned start of row r of matrix i. Lane l gets 4 bytes of each matrix in turn,
    into a run of private elements: bytes 4 (l % 4) on of row l // 4, after the matrix has been `transposed` if so.
    Only matrices of 2-byte elements can be transposed.
    """

    target: Ref
    source: Ref
    matrices: int
    transposed: bool


@value_class
class Transpose(Statement):
    """Transposes the matrix that fills a private buffer, row after row. Its sides are powers of two."""

    target: Ref
    rows: int


@value_class
class Prefetch(Statement):
    """A hint that a line of main memory will be wanted. On a CPU it may lie outside the array, and has no mask."""

    source: Ref
    mask: Expr = TRUE


class Pace(Enum):
    SERIAL = "serial"
    UNROLLED = "unrolled"
    """The loop is unrolled, so its bounds are constants."""
    VECTOR = "vector"
    """All trips run at once, from 0 to a constant power of two. The body holds only independent `Let`s and `Store`s."""


@value_class
class Loop(Statement):
    """A counted loop, whose bounds are the same for all threads of a block."""

    var: Var
    start: Expr
    stop: Expr
    body: Body
    pace: Pace = Pace.SERIAL
    polls: bool = False
    """Whether a CPU checks after each trip if it has been interrupted, and then leaves the kernel unfinished."""


@value_class
class Scope(Statement):
    """A body that runs once. The label is only a comment."""

    label: str
    body: Body


@value_class
class Branch(Statement):
    """A body that only some of a GPU's threads run. They work each for itself, and the condition reads no memory."""

    condition: Expr
    body: Body


@value_class
class Edge(Statement):
    """Work that is quicker on a tile which is clear of the edges of the extents, or of a mask.

    The `general` body is right for any tile. The condition is the same for all threads, and for a whole trip of a loop.
    """

    is_clear: Expr
    clear: Body
    general: Body

    @property
    def body(self) -> Body:
        return self.clear + self.general


def accumulate(total: Ref, reducer: str, term: Expr) -> Store:
    return Store(total, accumulated(reducer, Load(total), term))


def counted_loop(counter: Var, start: Int, stop: Int, body: Body, pace: Pace = Pace.SERIAL) -> Loop:
    return Loop(counter, integer(start, counter.dtype), integer(stop, counter.dtype), body, pace)


def is_serial_loop(statement: Statement) -> TypeGuard[Loop]:
    return isinstance(statement, Loop) and statement.pace is Pace.SERIAL


def has_computed_stop(loop: Loop) -> bool:
    """Whether a loop's end is known only just before it starts. It may then have no trip at all."""
    return any(isinstance(node, Load) for node in walk(loop.stop))


def when(condition: Expr, body: Body) -> Loop:
    """A loop of one trip or none."""
    return counted_loop(ONCE, 0, cast(condition, DType.INT32), body)


def statements(body: Body) -> Iterator[Statement]:
    """Every statement, parents first."""
    for statement in body:
        yield statement
        yield from statements(getattr(statement, "body", ()))


def references(body: Body) -> Iterator[tuple[Ref, bool]]:
    """Every Ref, and whether it is written."""
    for statement in statements(body):
        for ref in statement.freed:
            yield ref, False
        for name, part in vars(statement).items():
            if isinstance(part, Ref):
                yield part, name in ("target", "c")
                part = part.offset
            if isinstance(part, Expr):
                yield from ((node.source, False) for node in walk(part) if isinstance(node, Load))


def redirect(statement: S, rule: Callable[[Ref], Ref]) -> S:
    """The statement with every Ref passed through `rule`."""

    def redirect_load(node: Expr) -> Expr:
        return Load(rule(node.source), node.mask) if isinstance(node, Load) else node

    def visit(part: Any) -> Any:
        match part:
            case Ref():
                return rule(part)
            case Expr():
                return transform(part, redirect_load)
            case Statement():
                return replace(part, **{name: visit(value) for name, value in vars(part).items()})  # type: ignore[type-var]
        return tuple(map(visit, part)) if type(part) is tuple else part

    return visit(statement)
