"""Makes a Graph step by step, with fresh names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.expr import Expr, Number, Var, apply, cast, has_more_nodes
from fusec.ir.graph import Affine, Graph, Index, Op, Position, Read, Scatter, Size, Tensor, View, indices_in, read
from fusec.ir.graph.provenance import Place, Provenance


class Check(NamedTuple):
    """Watches over subscripts that only a call's data can settle. No result depends on it."""

    failed: Tensor
    """A bool of rank 0, which is true if a subscript is out of range."""
    message: str
    """The text of the error that is then raised."""


class GraphBuilder:
    """Front ends start from nothing. A rewrite starts from the inputs and tables of the Graph that it replaces."""

    def __init__(self, is_sharded: bool = False, locate: Callable[[], Place] | None = None) -> None:
        """`locate` says where the Op that is being defined was written."""
        self.is_sharded, self.locate = is_sharded, locate
        self._prefix = ""
        self.inputs: list[Tensor | Var] = []
        self.ops: list[Op] = []
        self.definitions: dict[Tensor, Op] = {}
        self.extents: dict[Size, int] = {}
        self.numbers: dict[Var, Number] = {}
        self.labels: dict[Size, str] = {}
        self.names: dict[str, str] = {}
        """What the user calls each input, by its own name."""
        self._letters: dict[Size, str] = {}
        self._places: dict[str, Place] = {}
        self.checks: list[Check] = []
        self.views: dict[str, View] = {}
        self._tensors_made = 0

    @classmethod
    def rewriting(cls, graph: Graph, prefix: str) -> GraphBuilder:
        """The builder has no Ops yet. Its new names begin with `prefix`, which must be the rewrite's own."""
        builder = cls()
        builder._prefix = f"{prefix}_"
        builder.inputs, builder.extents = list(graph.inputs), dict(graph.extents)
        builder.numbers, builder.views = dict(graph.numbers), dict(graph.views)
        return builder

    def size(self, extent: int) -> Size:
        size = f"{self._prefix}n{len(self.extents)}"
        self.extents[size] = extent
        return size

    def index(self, extent: int, label: object = None, is_users: bool = True) -> Index:
        """A label is not the user's if fusec has spelled an operation as an einsum."""
        index = Index(f"{self._prefix}i{len(self.extents)}", self.size(extent))
        if label is not None:
            self.labels[index.size] = str(label)
            if is_users:
                self._letters[index.size] = str(label)
        return index

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(self.extents[size] for size in tensor.shape)

    def volume(self, indices: Iterable[Index]) -> int:
        return prod(self.extents[index.size] for index in indices)

    def array(self, dtype: DType, shape: Sequence[int]) -> Tensor:
        """Declares the next input, an array."""
        tensor = Tensor(f"{self._prefix}x{len(self.inputs)}", dtype, tuple(map(self.size, shape)))
        self.inputs.append(tensor)
        return tensor

    def scalar(self, dtype: DType) -> Var:
        """Declares the next input, a scalar that is passed by value."""
        scalar = Var(f"x{len(self.inputs)}", dtype)
        self.inputs.append(scalar)
        return scalar

    def number(self, value: Number, dtype: DType) -> Var:
        """A value that is known now but differs between calls that should use the same kernels."""
        number = Var(f"{self._prefix}c{len(self.numbers)}", dtype)
        self.numbers[number] = value
        return number

    def define(
        self, free: Sequence[Index], body: Expr, summed: Sequence[Index] = (), reducer: str = "add", named: bool = True
    ) -> Tensor:
        """Adds an Op, and gives its result."""
        out = Tensor(f"{self._prefix}t{self._tensors_made}", body.dtype, tuple([index.size for index in free]))
        self._tensors_made += 1
        self.definitions[out] = Op(out, tuple(free), body, tuple(summed), reducer, named)
        self.ops.append(self.definitions[out])
        if self.locate:
            self._places[out.name] = self.locate()
        return out

    def element(self, free: Sequence[Index], body: Expr, indices: Iterable[Index] = ()) -> Read:
        """Defines `body`, summed over those of `indices` that are not free, and gives its element at `free`."""
        return read(self.define(free, body, [index for index in indices if index not in free]), *free)

    def scatter(
        self,
        free: Sequence[Index],
        keys: Mapping[Index, Expr],
        term: Expr,
        indices: Sequence[Index],
        reducer: str = "add",
    ) -> Tensor:
        """Reduces `term` over those of `indices` that are not free. It counts where each key equals its free index.

        The terms get an Op of their own, which also reduces over the indices that no key has.
        """
        keyed = {index for key in keys.values() for index in indices_in(key)}
        own = [index for index in indices if index in keyed or index in free]
        if len(own) < len(indices) or has_more_nodes(term, 2):
            term = read(self.define(own, term, [index for index in indices if index not in own], reducer), *own)
        body = Scatter(term, tuple(keys.values()), tuple([Position(Affine.of(place)) for place in keys]))
        sources = [index for index in own if index not in free]
        if not sources or not (self.is_sharded or self.volume([*free, *sources])):
            return self.define(free, body.written_out(reducer), sources, reducer)
        return self.define(free, body, sources, reducer)

    def line_up(self, first: Tensor, second: Tensor) -> None:
        """Links the axes of two tensors of one shape, so that they are sharded alike. Nothing reads the Op for it."""
        if self.is_sharded:
            free = [self.index(extent) for extent in self.shape(first)]
            self.define(free, apply("add", *[cast(read(each, *free), DType.BOOL) for each in (first, second)]))

    def finish(self, outputs: Sequence[Tensor], retype: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Graph:
        """A rewrite that changes the types of arrays passes the inputs and outputs through `retype`."""
        inputs = tuple([retype(each) if isinstance(each, Tensor) else each for each in self.inputs])
        outputs = tuple(map(retype, outputs))
        provenance = None if self._prefix else Provenance(self.names, self._letters, self._places)
        tables = self.extents, self.numbers, self.views
        return Graph(inputs, tuple(self.ops), outputs, *tables, labels=self.labels, provenance=provenance)
