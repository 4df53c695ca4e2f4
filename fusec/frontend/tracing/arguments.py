"""The Buffers of a function's arguments, which remember the elements that it writes, and see each other's writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusec.errors import FusecTypeError
from fusec.frontend.casting import select
from fusec.frontend.operands import Operand, axes
from fusec.frontend.source import DIFFERENTIATING, OVERLAPS, Overlap, Target, are_nested
from fusec.frontend.tracing.buffers import Buffer, Patch, Storage
from fusec.frontend.tracing.context.locating import at_users_line
from fusec.frontend.tracing.operations.picking import narrowed
from fusec.frontend.tracing.recording import recording
from fusec.ir.dtypes import DType
from fusec.ir.expr import Expr, apply, product
from fusec.ir.graph import Affine, Gather, Index, Position, Read

Region = tuple[tuple[Affine, ...], tuple[int, ...]]
"""The subscripts and the shape of a view."""

# Each region that is stored takes a kernel, and each patch that is remembered lengthens every read.
MOST_REGIONS = 32


class ArgumentBuffer(Buffer):
    """The elements of an array from outside. Its Storage is written only through it."""

    def __init__(self, value: Operand, position: int, name: str) -> None:
        super().__init__(value, Storage(is_outside=True), 0)
        assert isinstance(value.element, Read)
        self.input, self.position, self.name = value.element.tensor, position, name or "an argument"
        self.regions: dict[Region, None] = {}
        """The views that have been written, in order."""
        self.is_tracked, self.target = False, Target(self.name)
        self._latest: list[tuple[Patch, Operand]] = []
        """The latest writes, each with all the elements as they were before it."""
        self._writes_seen = 0
        recording().arguments.append(self)

    @property
    def whole(self) -> Region:
        return axes(len(self.value.shape)), self.value.shape

    def read(self) -> Operand:
        if overlaps := OVERLAPS.get():
            writes = recording().writes
            for written, value in writes[self._writes_seen :]:
                if overlap := overlaps.get((written.position, self.position)):
                    self.value, self._latest = self._overlaid(written.name, value, overlap), []
            self._writes_seen = len(writes)
        return self.value

    def seen(self, subscripts: tuple[Affine, ...], shape: tuple[int, ...]) -> Operand:
        """A view that was just written, or that lies apart from what was, is read without the whole array's cost."""
        if not self.regions:
            return super().seen(subscripts, shape)
        value, extents = self.read(), extents_of(shape)
        for patch, before in reversed(self._latest):
            if (patch.subscripts, patch.value.shape) == (subscripts, shape):
                return patch.value
            if not are_apart(patch.subscripts, extents_of(patch.value.shape), subscripts, extents):
                break
            value = before
        element = value.at(subscripts)
        is_picked = any(index not in extents for each in subscripts for index, _ in each.terms)
        return Operand(narrowed(element, shape) if is_picked else element, shape)

    def write(self, value: Operand, patch: Patch | None = None) -> None:
        record, before = recording(), self.read()
        if record.protection:
            raise FusecTypeError(f"{record.protection}: write `a = a + b` for `a += b`, or take a .copy() first")
        self._replace(value)
        if patch is None or DIFFERENTIATING.get() or record.builder.is_sharded:  # these follow only whole arrays
            patch = Patch(self.whole[0], value)
        if not self.regions:
            self.target = Target(self.name, *at_users_line("\0").split("\0"))
        self.regions[patch.subscripts, patch.value.shape] = None
        self._latest = [*self._latest[-MOST_REGIONS:], (patch, before)]
        self.is_tracked |= record.has_gradients
        record.writes.append((self, value))
        if overlaps := OVERLAPS.get():
            for other in record.arguments:
                other.storage.writes += (self.position, other.position) in overlaps

    def _overlaid(self, name: str, written: Operand, overlap: Overlap) -> Operand:
        """This array's elements, once another in the same memory has these."""
        old, record = self.value, recording()
        offset, written_strides, strides, is_encoded_alike = overlap
        if is_encoded_alike and (offset, strides, old.shape) == (0, written_strides, written.shape):
            return written
        is_aligned = not any(each % old.dtype.itemsize for each in (offset, *written_strides, *strides))
        if not (is_encoded_alike and is_aligned and are_nested(written_strides, written.shape, old.dtype.itemsize)):
            raise FusecTypeError(
                f"{self.name} sees the memory of {name}, which has been changed in place, as another dtype or "
                "through strides that cannot be traced: pass a copy"
            )

        def element(at: Sequence[Affine]) -> Expr:
            subscripts, is_inside = _located(at, overlap, written.shape)
            return select(is_inside, Gather(tensor, subscripts), old.at(at), old.dtype)

        tensor = record.stored(written)
        return record.define(old.shape, element)


def _located(at: Sequence[Affine], overlap: Overlap, shape: Sequence[int]) -> tuple[tuple[Expr, ...], Expr]:
    """The subscripts that an element has in the written array, which has this shape, and whether it lies in that."""

    def number(value: int) -> Expr:
        return recording().builder.number(value, DType.INT64)

    strides = overlap.written_strides
    lowest = sum([min(stride, 0) * (extent - 1) for stride, extent in zip(strides, shape)])
    rest = number(overlap.offset - lowest)
    for subscript, stride in zip(at, overlap.strides):
        rest = apply("add", rest, apply("multiply", Position(subscript), number(stride)))
    conditions, subscripts = [apply("less_equal", number(0), rest)], [number(0)] * len(shape)
    for axis in sorted([n for n, extent in enumerate(shape) if extent > 1], key=lambda n: -abs(strides[n])):
        step = number(abs(strides[axis]))
        along, rest = apply("floor_divide", rest, step), apply("remainder", rest, step)
        conditions.append(apply("less", along, number(shape[axis])))
        subscripts[axis] = along if strides[axis] > 0 else apply("subtract", number(shape[axis] - 1), along)
    return tuple(subscripts), product([*conditions, apply("equal", rest, number(0))])


def extents_of(shape: Sequence[int]) -> dict[Index, int]:
    return {axis.terms[0][0]: extent for axis, extent in zip(axes(len(shape)), shape)}


def are_apart(
    first: Sequence[Affine], ours: Mapping[Index, int], second: Sequence[Affine], theirs: Mapping[Index, int]
) -> bool:
    """Whether two views surely have no element in common. An index without an extent is the start of a pick."""

    def reaches(subscript: Affine, extents: Mapping[Index, int]) -> list[int]:
        return [step * (extents[index] - 1) for index, step in subscript.terms if index in extents]

    for one, other in zip(first, second):
        if [term for term in one.terms if term[0] not in ours] == [
            term for term in other.terms if term[0] not in theirs
        ]:
            moves = [*reaches(one, ours), *[-each for each in reaches(other, theirs)]]
            least, greatest = sum([min(each, 0) for each in moves]), sum([max(each, 0) for each in moves])
            if not least <= other.offset - one.offset <= greatest:
                return True
    return False
