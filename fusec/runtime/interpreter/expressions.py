"""The value of an Op's expression. Each node is computed only along the axes that it depends on."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from fusec.frontend.checks import without_from_end
from fusec.ir.expr import Apply, Const, Expr, Var, walk
from fusec.ir.graph import Affine, Gather, Graph, Index, Position, Read, Tensor, substitute
from fusec.ir.graph.parts import as_part_at
from fusec.runtime.interpreter import idioms
from fusec.runtime.interpreter.builder import Builder
from fusec.runtime.interpreter.gathers import Digit, gather
from fusec.runtime.interpreter.reads import Form, Stored, positions, readable
from fusec.runtime.interpreter.steps import NO_AXIS, WORKSPACE, Array, Axis, Buffer, Scalar, Value


class Expressions:
    def __init__(self, graph: Graph, builder: Builder, load: Callable[[Tensor], Stored]) -> None:
        """`load` gives the inputs that are not among the `named` values at first."""
        self._graph, self._builder, self._load = graph, builder, load
        self.named: dict[str, Stored | Scalar] = {}
        """The tensors so far, and the call's scalars."""
        self.shared: set[Buffer] = set()
        """The temporaries that later Ops may read, though they hold no tensor."""
        self._positions: dict[Hashable, tuple[Array, list[int]]] = {}
        self._axes: dict[Index, Axis] = {}
        self._known: dict[Hashable, Value] = {}
        self._made: list[Expr] = []  # they must live on, since nodes are known by their ids

    def begin_op(self) -> None:
        """Equal nodes are computed once within an Op. Keeping them longer would hold on to their memory."""
        self._known.clear()

    def axis(self, index: Index) -> Axis:
        if (axis := self._axes.get(index)) is None:
            axis = self._axes[index] = self._new_axis(self._graph.extents[index.size])
        return axis

    def _new_axis(self, extent: int) -> Axis:
        return NO_AXIS if extent == 1 else self._builder.axis(extent)

    def _tensor(self, tensor: Tensor) -> Stored | Scalar:
        return self.named.get(tensor.name) or self.named.setdefault(tensor.name, self._load(tensor))

    def stored(self, tensor: Tensor) -> Stored:
        if isinstance(found := self._tensor(tensor), Stored):
            return found
        shape = self._graph.shape(tensor)
        return Stored(self._builder.stored(found).buffer, 0, tensor.dtype, shape, [0] * len(shape))

    def value(self, node: Expr, into: Array | None = None) -> Value:
        """The result is in `into` if that saves a copy."""
        if type(node) is Read:
            return self._read(node)
        if (known := self._known.get(id(node))) is None:
            known = self._known[id(node)] = self._computed(node, into)
        return known

    def _read(self, node: Read) -> Value:
        if isinstance(tensor := self._tensor(node.tensor), Scalar):
            return tensor
        offset, strides, axes = tensor.offset, dict[Axis, int](), self._axes
        for at, stride in zip(node.subscripts, tensor.strides):
            offset += at.offset * stride
            for index, factor in at.terms:
                if (axis := axes[index]) != NO_AXIS:
                    strides[axis] = strides.get(axis, 0) + factor * stride
        return readable(self._builder, Array(tensor.buffer, offset, tensor.dtype, strides))

    def _computed(self, node: Expr, into: Array | None) -> Value:
        builder, known = self._builder, self._known
        match node:
            case Apply(operator, children, dtype):
                if operator == "select" and (position := self._from_end(node)):
                    return position
                if operator == "select" and (parts := self._parts(node)):
                    return parts
                if operator == "select" and (pasted := self._pasted(node, into)):
                    return pasted
                if builder.backend.has_shorthands and (own := idioms.activation(node) or idioms.in_halves(node)):
                    values = [self.value(child) for child in own[1]]
                    return builder.apply(own[0], [builder.stored(values[0]), *values[1:]], dtype, into)
                arguments = [self.value(child) for child in children]
                key = operator, dtype, *[argument.key for argument in arguments]
                return known.get(key) or known.setdefault(key, builder.apply(operator, arguments, dtype, into))
            case Const(number, dtype):
                return builder.constant(number, dtype)
            case Var(name, dtype):
                scalar = self.named.get(name)
                return scalar if isinstance(scalar, Scalar) else builder.constant(self._graph.numbers[node], dtype)
            case Position(at):
                return known.get(node) or known.setdefault(node, positions(builder, self._form(at)))
            case Gather():
                return known.get(node) or known.setdefault(node, self._gathered(node))
        raise TypeError(node)

    def _from_end(self, select: Apply) -> Array | None:
        """An index array's positions are computed once, however many Ops use them and along whichever axes."""
        if not (parts := without_from_end(select)):
            return None
        builder, (subscript, extent) = self._builder, parts
        given = subscript.arguments[0] if isinstance(subscript, Apply) and subscript.operator == "cast" else subscript
        number = idioms.whole_number(extent, self._graph.numbers)
        if number is None or not (isinstance(given, Read) and isinstance(array := self._read(given), Array)):
            return None
        order = array.order
        key = given.tensor, number, array.buffer, array.offset, *[(builder.extents[x], array.strides[x]) for x in order]
        if key not in self._positions:
            arguments = [*map(self.value, select.arguments)]
            result = builder.stored(builder.apply("select", arguments, select.dtype))
            self._positions[key] = result, [result.strides.get(axis, 0) for axis in order]
            self.shared.add(result.buffer)
        result, strides = self._positions[key]
        return result.along(dict(zip(order, strides)))

    def _form(self, at: Affine) -> Form:
        terms = [(axis, factor) for index, factor in at.terms if (axis := self._axes[index]) != NO_AXIS]
        return Form(tuple(terms), at.offset)

    def _gathered(self, node: Gather) -> Value:
        digits = [self._digit(subscript) for subscript in node.subscripts]
        return gather(self._builder, self.stored(node.tensor), digits, lambda at: self.value(node.subscripts[at]))

    def _digit(self, subscript: Expr) -> Digit | None:
        match subscript:
            case Position(at):
                return Digit(self._form(at))
            case Apply("quotient" | "modulo" as operator, (dividend, number)):
                digit, divisor = self._digit(dividend), idioms.whole_number(number, self._graph.numbers) or 0
                if digit is None or divisor <= 0 or (digit.base or 0) % divisor:
                    return None
                if operator == "modulo":
                    return digit._replace(base=divisor)
                return Digit(digit.form, digit.weight * divisor, digit.base and digit.base // divisor)
        return None

    def _parts(self, select: Apply) -> Array | None:
        """The parts of complex numbers along an axis, which are a view."""
        if not (indexed := as_part_at(select)) or (axis := self._axes[indexed[1]]) == NO_AXIS:
            return None
        numbers = self.value(indexed[0])
        if not isinstance(numbers, Array) or axis in numbers.strides or self._builder.extents[axis] != 2:
            return None
        return numbers.as_dtype(select.dtype).along({**numbers.strides, axis: select.dtype.itemsize})

    def _pasted(self, select: Apply, into: Array | None) -> Value | None:
        """A choice by position, as in a concatenation: a copy of the other arm, with the chosen one over a part."""
        builder, (condition, chosen, otherwise) = self._builder, select.arguments
        ranges = idioms.box(condition, self._graph.extents, self._graph.numbers)
        if ranges is None or not self._axes.keys() >= ranges.keys():
            return None
        if not all(ranges.values()):
            return self.value(otherwise)
        inner, narrowed = {}, dict[Axis, tuple[Axis, int]]()
        for index, span in ranges.items():
            own = Index(f"{index.name}'{len(self._axes)}", index.size)
            self._axes[own], inner[index] = self._new_axis(len(span)), Affine.of(own) + span.start
            narrowed[self._axes[index]] = self._axes[own], span.start
        self._made.append(substitute(chosen, inner))
        part, rest = self.value(self._made[-1]), self.value(otherwise)
        # A plain read may be of the old values of `into`, which the first copy would overwrite.
        if not into or (into.buffer.slot != WORKSPACE and any(isinstance(each, Read) for each in walk(chosen))):
            axes = {axis for each in (part, rest) if isinstance(each, Array) for axis in each.strides}
            axes = (axes | narrowed.keys()) - {NO_AXIS, *(own for own, _ in narrowed.values())}
            into = builder.temporary(select.dtype, builder.as_written(axes))
        strides = {narrowed[axis][0] if axis in narrowed else axis: stride for axis, stride in into.strides.items()}
        shift = sum([into.strides.get(axis, 0) * start for axis, (_, start) in narrowed.items()])
        strides.pop(NO_AXIS, None)
        builder.copy(rest, into)
        builder.copy(part, into.along(strides, shift))
        return into
