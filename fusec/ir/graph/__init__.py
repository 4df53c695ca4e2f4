"""The Graph: tensors in single assignment, each `out[free] = reduce(summed, expression)`.

Nodes hold structure only. The numbers that change from call to call (extents, strides, sizes used as values) are in
the Graph's tables, so that Graphs with equal `ops` run the same kernels. All names are fusec's, never a user's.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property, partial, reduce
from math import prod
from operator import mul
from typing import Any, NamedTuple, TypeVar

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, Number, Var, apply, identity, product, transform, walk
from fusec.ir.graph.provenance import Provenance
from fusec.ir.nodes import value_class

Size = str
"""The name of an extent."""
E = TypeVar("E")
_USUAL = "_usual"


class FusedSize(NamedTuple):
    """The size of a fused index, whose extent is the product of these sizes' extents."""

    pieces: tuple[Size, ...]


class Index(NamedTuple):
    """An index runs from 0 to the extent of `size`. Each Op binds its own indices, so two Ops may use the same."""

    name: str
    size: Size
    fused_from: tuple[Index, ...] = ()

    @property
    def pieces(self) -> tuple[Index, ...]:
        """The indices that a fused index counts through, fastest first. Any other index is its own only piece."""
        return self.fused_from or (self,)

    def __str__(self) -> str:
        return self.name


def fused_index(pieces: Sequence[Index]) -> Index:
    """One index that counts through several. As the subscript of an axis, it gives the piece of that axis's size.

    Only the Ops of a kernel have fused indices. A Graph never does.
    """
    size: Any = FusedSize(tuple([piece.size for piece in pieces]))  # it serves only as a key of Extents
    return Index("*".join([piece.name for piece in pieces]), size, tuple(pieces))


class Extents(dict[Any, E]):
    """A table of extents by size, which also knows those of fused indices."""

    def __missing__(self, size: Any) -> E:
        if not isinstance(size, FusedSize):
            raise KeyError(size)
        return self.setdefault(size, reduce(mul, [self[piece] for piece in size.pieces]))


@value_class
class Affine:
    """A subscript: `offset` plus whole multiples of indices. Terms are sorted and never zero."""

    terms: tuple[tuple[Index, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(value: Affine | Index | int) -> Affine:
        if isinstance(value, Index):
            return Affine(((value, 1),))
        return value if isinstance(value, Affine) else Affine((), value)

    @property
    def index(self) -> Index | None:
        """The index that is the whole subscript, if there is one."""
        if self.offset or len(self.terms) != 1:
            return None
        index, factor = self.terms[0]
        return index if factor == 1 else None

    def __add__(self, other: Affine | Index | int) -> Affine:
        other, factors = Affine.of(other), dict(self.terms)
        for index, factor in other.terms:
            factors[index] = factors.get(index, 0) + factor
        return Affine(tuple(sorted(term for term in factors.items() if term[1])), self.offset + other.offset)

    def __mul__(self, scale: int) -> Affine:
        return Affine(tuple((index, factor * scale) for index, factor in self.terms if scale), self.offset * scale)

    def span(self, extents: Mapping[Size, int]) -> tuple[int, int]:
        """The least and the greatest value."""
        reaches = [factor * max(extents[index.size] - 1, 0) for index, factor in self.terms]
        least, greatest = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return self.offset + least, self.offset + greatest

    def substitute(self, values: Mapping[Index, Affine]) -> Affine:
        if (bare := self.index) is not None:
            return values.get(bare, self)
        terms = (values.get(index, Affine.of(index)) * factor for index, factor in self.terms)
        return sum(terms, Affine.of(self.offset))

    def __str__(self) -> str:
        parts = [f"{index}" if factor == 1 else f"{factor}*{index}" for index, factor in self.terms]
        return "+".join([*parts, str(self.offset)] if self.offset or not parts else parts).replace("+-", "-")


class Tensor(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[Size, ...]


@value_class
class Read(Expr):
    """An element at affine subscripts, which are in bounds for every value of their indices."""

    tensor: Tensor
    subscripts: tuple[Affine, ...]

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.tensor.dtype

    def factors(self, index: Index) -> tuple[int, ...]:
        """How far each subscript moves in one step of `index`."""
        return tuple([dict(at.terms).get(index, 0) for at in self.subscripts])

    def __str__(self) -> str:
        return f"{self.tensor.name}[{','.join(map(str, self.subscripts))}]"


@value_class
class Gather(Expr):
    """An element at computed int64 subscripts. Outside the tensor it is 0, and no memory is touched."""

    tensor: Tensor
    subscripts: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.tensor.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.subscripts

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Gather(self.tensor, children)

    def __str__(self) -> str:
        return f"{self.tensor.name}?[{','.join(map(str, self.subscripts))}]"


@value_class
class Position(Expr):
    """The value of a subscript, as an integer that expressions can compute with."""

    at: Affine
    dtype = DType.INT64

    def __str__(self) -> str:
        return f"position({self.at})"


@value_class
class Scatter(Expr):
    """A term that counts only for the element at computed int64 subscripts, its keys. Outside the result it is lost.

    It is the whole body of its Op. Each key has a place, which is the position along one axis of the result.
    """

    value: Expr
    keys: tuple[Expr, ...]
    places: tuple[Expr, ...]
    inverse: tuple[Expr, ...] = ()
    """If the keys' inversion is an input: a read of that table, and the Position that numbers the terms."""

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.value.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.value, *self.keys, *self.places, *self.inverse

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        (value, *others), count = children, len(self.keys)
        return Scatter(value, tuple(others[:count]), tuple(others[count : 2 * count]), tuple(others[2 * count :]))

    def written_out(self, reducer: str) -> Expr:
        """The same term, for an Op that compares each key with each place. That takes quadratic time."""
        is_hit = product([apply("equal", key, place) for key, place in zip(self.keys, self.places)])
        return apply("select", is_hit, self.value, identity(reducer, self.dtype))

    def __str__(self) -> str:
        return f"{self.value} at {','.join(f'{place}={key}' for key, place in zip(self.keys, self.places))}"


@value_class
class Put(Expr):
    """The mirror of a Gather: `value` at the keys, and `rest` in all other elements. A key outside stores nothing.

    It is the whole body of its Op, with keys and places like a Scatter's. The Op's summed indices run over the terms,
    of which no two may have the same keys.
    """

    value: Expr
    keys: tuple[Expr, ...]
    places: tuple[Expr, ...]
    rest: Expr

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.value.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.value, *self.keys, *self.places, self.rest

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        count = len(self.keys)
        return Put(children[0], children[1 : 1 + count], children[1 + count : -1], children[-1])

    def __str__(self) -> str:
        return f"{Scatter(self.value, self.keys, self.places)} else {self.rest}"


@value_class
class Overwrite(Expr):
    """What the rewrites make of a Put, and of some Scatters. Its Op's free indices run over the terms.

    The result is the tensor of `replaced`, in that one's own memory, with `value` for each of those elements.
    """

    value: Expr
    replaced: Gather
    reducer: str = ""
    """If there is one, it combines each term with the element instead, and terms may meet. One core takes them all."""

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.value.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.value, self.replaced

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        assert isinstance(children[1], Gather)
        return Overwrite(children[0], children[1], self.reducer)

    def __str__(self) -> str:
        return f"{self.value} {f'by {self.reducer} into' if self.reducer else 'in place of'} {self.replaced}"


@value_class
class Inversion(Expr):
    """The whole body of an Op whose result lists the terms of each row of a Scatter (see `inversions.py`)."""

    keys: Read
    """The first element of a vector that has the row of each term."""
    rows: Var
    """One of the Graph's numbers."""
    dtype = DType.INT32

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.keys, self.rows

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        assert isinstance(children[0], Read) and isinstance(children[1], Var)
        return Inversion(children[0], children[1])

    def __str__(self) -> str:
        return f"inversion({self.keys.tensor.name})"


@value_class
class Length(Expr):
    """The extent of a size. Only the Ops of a kernel have it, where they compute a tensor that was to be gathered."""

    size: Size
    dtype = DType.INT64

    def __str__(self) -> str:
        return f"length({self.size})"


@value_class
class ComplexMatrix(Expr):
    """An element of the 2 x 2 real matrix that multiplies by a complex number.

    The matrix has the real part on its diagonal and the imaginary part off it. With it, a complex product is one real
    product, which also sums over the `row`.
    """

    row: Position
    column: Position
    real: Expr
    imaginary: Expr
    negated: tuple[bool, ...]
    """Whether each element is negated, row by row. The signs say which of the two factors are conjugated."""

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.real.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.row, self.column, self.real, self.imaginary

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        row, column, real, imaginary = children
        assert isinstance(row, Position) and isinstance(column, Position)
        return ComplexMatrix(row, column, real, imaginary, self.negated)

    def written_out(self) -> Expr:
        """The same value, as a choice among the four elements."""
        parts = zip((self.real, self.imaginary, self.imaginary, self.real), self.negated)
        elements = [apply("negative", part) if is_negated else part for part, is_negated in parts]
        rows = [apply("select", is_at(self.column.at, 0), *pair) for pair in (elements[:2], elements[2:])]
        return apply("select", is_at(self.row.at, 0), *rows)

    def __str__(self) -> str:
        # Tuning records know a chain by this text.
        return str(self.written_out())


@value_class
class SparseTerm(Expr):
    """Real factors times an element of a table that is compiled in. Where the table has none, there is no term.

    It is the whole body of a sum over some of the table's indices. Both tiers write that sum out (`unrolling.py`).
    """

    factors: tuple[Expr, ...]
    at: tuple[Expr, ...]
    """The Position along each of the table's axes."""
    coefficients: tuple[tuple[tuple[int, ...], Number], ...]
    """The place and the value of each element."""

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.factors[0].dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return *self.factors, *self.at

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return SparseTerm(children[: len(self.factors)], children[len(self.factors) :], self.coefficients)

    @cached_property
    def indices(self) -> list[Index]:
        """The indices along the table."""
        return [index for each in self.at for index in indices_in(each)]

    def __str__(self) -> str:
        return f"{product(list(self.factors))} * {dict(self.coefficients)}[{','.join(map(str, self.at))}]"


@value_class
class Op:
    """`out[free] = reducer over summed of body`. With nothing summed it is elementwise, and `reducer` is unused."""

    out: Tensor
    free: tuple[Index, ...]
    body: Expr
    summed: tuple[Index, ...] = ()
    reducer: str = "add"
    is_named: bool = True
    """Whether the program can see `out`, which must then have one value for all its readers. Only the partial products
    that come of ordering one einsum or statement have no name. They may be regrouped, or summed twice in two orders."""

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[Op], tuple[object, ...]]:
        """A pickle leaves out the cached hash, which is different in each process."""
        return Op, (self.out, self.free, self.body, self.summed, self.reducer, self.is_named)

    @cached_property
    def _hash(self) -> int:
        return hash((self.out, self.free, self.body, self.summed, self.reducer))

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.free + self.summed

    @cached_property
    def sizes(self) -> list[Size]:
        return [index.size for index in self.indices]

    @property
    def reads(self) -> list[Read]:
        """The accesses of the body that have affine subscripts, from left to right."""
        return [node for node in walk(self.body) if isinstance(node, Read)]

    @cached_property
    def operands(self) -> list[Tensor]:
        return list(dict.fromkeys(access.tensor for access in accesses(self.body)))

    def element(self, subscripts: Sequence[Affine]) -> Expr:
        """The body, with these subscripts in place of the free indices."""
        return substitute(self.body, dict(zip(self.free, subscripts)))

    def __str__(self) -> str:
        value = f"{self.reducer}({','.join(map(str, self.summed))}; {self.body})" if self.summed else self.body
        return f"{read(self.out, *self.free)}: {self.out.dtype} = {value}"


class View(NamedTuple):
    """How an input or output lies in memory."""

    strides: tuple[int, ...]
    """The strides count bytes."""
    alignment: int = 16
    """The largest power of two, up to 16, that divides the address."""
    swapped: bool = False
    """Whether the bytes of an element are in the opposite of the machine's order."""
    over: str = ""
    """The name of the input in whose memory an output lies, if `overwritable` allows that."""
    is_on_host: bool = False
    """Whether a GPU's graph streams the array from the host. No kernel is planned for such a view."""


@value_class
class Graph:
    inputs: tuple[Tensor | Var, ...]
    """What a call supplies: arrays, and scalars by value."""
    ops: tuple[Op, ...]
    outputs: tuple[Tensor, ...]
    """The outputs are distinct, and each is the result of an Op."""
    extents: Mapping[Size, int]
    numbers: Mapping[Var, Number] = field(default_factory=dict)
    """Scalars that are known now but are not to be compiled in, such as the divisor of a mean."""
    views: Mapping[str, View] = field(default_factory=dict)
    """The view of each input and output, by name. Front ends leave this empty."""
    slow_sizes: frozenset[Size] = frozenset()
    """Temporaries run slowest along these sizes, however the inputs and outputs lie."""
    labels: Mapping[Size, str] = field(default_factory=dict)
    """What the user calls a front end's indices. The rewrites drop them."""
    provenance: Provenance | Derivation | None = field(default=None, compare=False, repr=False)

    @property
    def arrays(self) -> list[Tensor]:
        """The tensors that have a view."""
        return [each for each in (*self.inputs, *self.outputs) if isinstance(each, Tensor)]

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return (*map(self.extents.__getitem__, tensor.shape),)


class Derivation(NamedTuple):
    """The provenance of a Graph that was made of another. It keeps that one's names, unless it is `renamed`."""

    parent: Graph
    renamed: Sequence[Op] | None = None
    """The Graph's Ops, one for one, as they were in the parent's names."""


def read(tensor: Tensor, *subscripts: Affine | Index | int) -> Read:
    return Read(tensor, tuple(map(Affine.of, subscripts)))


def position(index: Index) -> Position:
    return Position(Affine.of(index))


def usual_size(size: Size) -> Size:
    """If a Graph has an extent of this name, a mask ends the sums over `size` early: usually after so many terms."""
    return f"{size}{_USUAL}"


def usual_extents(extents: Mapping[Size, int]) -> Extents[int]:
    """The extents that measure a Graph's work."""
    usual = Extents(extents)
    for size, extent in extents.items():
        if type(size) is str and _USUAL in size and (masked := size.removesuffix(_USUAL)) in extents:
            usual[masked] = min(extents[masked], extent)
    return usual


def bytes_of(tensor: Tensor, extents: Mapping[Size, int]) -> int:
    return prod(map(extents.__getitem__, tensor.shape)) * tensor.dtype.itemsize


def points_of(op: Op, extents: Mapping[Size, int]) -> int:
    """How many times the body of `op` is evaluated."""
    if isinstance(term := op.body, SparseTerm):
        return len(term.coefficients) * prod([extents[index.size] for index in op.free if index not in term.indices])
    return prod(map(extents.__getitem__, op.sizes))


def is_at(subscript: Affine | Index, value: int) -> Expr:
    """The test that picks one part of a complex number."""
    return apply("equal", Position(Affine.of(subscript)), Const(value, DType.INT64))


def decided(expr: Expr) -> Expr:
    """The chosen arm, where `expr` selects by `is_at` on a subscript that is a number."""
    match expr:
        case Apply("select", (Apply("equal", (Position(Affine((), at)), Const(wanted))), first, second)):
            return decided(first if at == wanted else second)
    return expr


def accesses(expr: Expr) -> Iterator[Read | Gather]:
    return (node for node in walk(expr) if isinstance(node, (Read, Gather)))


def indices_in(expr: Expr) -> list[Index]:
    """The indices that `expr` depends on, in order of first appearance."""
    subscripts: list[Affine] = []
    for node in walk(expr):
        if isinstance(node, Read):
            subscripts += node.subscripts
        elif isinstance(node, Position):
            subscripts.append(node.at)
    return list(dict.fromkeys(index for subscript in subscripts for index, _ in subscript.terms))


def with_tensors(expr: Expr, tensors: Mapping[Tensor, Tensor]) -> Expr:
    """Makes `expr` read other tensors, at the same subscripts."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read | Gather) and node.tensor in tensors:
            return replace(node, tensor=tensors[node.tensor])
        return node

    return transform(expr, rule)


def substitute(expr: Expr, values: Mapping[Index, Affine]) -> Expr:
    """Replaces indices by subscripts, all at once."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read):
            return Read(node.tensor, tuple([subscript.substitute(values) for subscript in node.subscripts]))
        return Position(node.at.substitute(values)) if isinstance(node, Position) else node

    return transform(expr, rule)


def reindexed(expr: Expr, values: Mapping[Index, Expr]) -> Expr:
    """Replaces indices by computed int64 values, all at once. A Read that has one of those becomes a Gather."""

    def computed(at: Affine) -> Expr:
        rest = Affine(tuple([term for term in at.terms if term[0] not in values]), at.offset)
        parts = [
            values[index] if factor == 1 else apply("multiply", values[index], Const(factor, DType.INT64))
            for index, factor in at.terms
            if index in values
        ]
        return reduce(partial(apply, "add"), parts if parts and rest == Affine() else [*parts, Position(rest)])

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and not values.keys().isdisjoint(indices_in(node)):
            return Gather(node.tensor, tuple(map(computed, node.subscripts)))
        return computed(node.at) if isinstance(node, Position) else node

    return transform(expr, rule)
