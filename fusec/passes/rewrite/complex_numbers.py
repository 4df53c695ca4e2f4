"""Makes each complex tensor a real one with a last axis of extent 2.

A complex expression becomes one real expression in that axis's index, `part`: at 0 it is the real part, and at 1 the
imaginary part. What is linear over the reals thus stays as it is, and the rest selects between two formulas.
"""

from __future__ import annotations

from dataclasses import replace

from fusec.errors import FusecTypeError
from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, Var, apply, cast, has_more_nodes, transform, walk
from fusec.ir.formulas import Term
from fusec.ir.graph import (
    Affine,
    ComplexMatrix,
    Gather,
    Graph,
    Index,
    Op,
    Position,
    Put,
    Read,
    Scatter,
    Tensor,
    decided,
    indices_in,
    is_at,
    read,
    substitute,
)
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.dead_parts import drop_dead_parts
from fusec.ir.graph.parts import as_part_at, negated, summands, without_sign
from fusec.ir.graph.products import product_operands
from fusec.passes.rewrite.complex_functions import FORMULAS, Complex
from fusec.passes.rewrite.real_views import flatten_pairs

_LARGEST_REPEATED = 16  # nodes; a formula's larger subexpressions get Ops of their own


def split_complex(graph: Graph) -> Graph:
    if not any(each.dtype.kind == "c" for each in graph.inputs) and not any(map(_is_complex, graph.ops)):
        return graph
    real = _Splitter(drop_dead_parts(graph)).run()
    return flatten_pairs(real, [each.name for each in graph.inputs if each.dtype.kind == "c"])


def _is_complex(op: Op) -> bool:
    return any(node.dtype.kind == "c" for node in walk(op.body))


def _parts(scalar: Var) -> tuple[Var, Var]:
    return Var(f"{scalar.name}_re", scalar.dtype.real), Var(f"{scalar.name}_im", scalar.dtype.real)


def _along(first: Expr, second: Expr, index: Index) -> Expr | None:
    """One read that is `first` where the index is 0 and `second` where it is 1, if they are neighbours in a tensor."""
    match first, second:
        case Read(tensor, ours), Read(_, theirs) if second.tensor == tensor and ours[:-1] == theirs[:-1]:
            if ours and ours[-1] + 1 == theirs[-1]:
                return read(tensor, *ours[:-1], ours[-1] + index)
        case Apply("cast", (ours,), dtype), Apply("cast", (theirs,)):
            return (inner := _along(ours, theirs, index)) and cast(inner, dtype)
    return None


class _Splitter:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._builder, self._outputs = graph, GraphBuilder.rewriting(graph, "complex"), set(graph.outputs)
        self._part = self._builder.index(2)
        self._real_valued: set[str] = set()  # complex temporaries that have no imaginary part to store
        self._summands, self._is_summand = summands(graph), False

    def run(self) -> Graph:
        graph, builder = self._graph, self._builder
        for op in graph.ops:
            self._is_summand = op.out in self._summands
            self._add(op)
        for tensor in graph.arrays:
            if tensor.dtype.kind == "c":
                view = graph.views[tensor.name]
                builder.views[tensor.name] = view._replace(strides=(*view.strides, tensor.dtype.real.itemsize))
        for number in [number for number in builder.numbers if number.dtype.kind == "c"]:
            value = builder.numbers.pop(number)
            builder.numbers.update(zip(_parts(number), (value.real, value.imag)))
        result, inputs = builder.finish(graph.outputs, self._tensor), list[Tensor | Var]()
        for each in result.inputs:
            inputs += _parts(each) if isinstance(each, Var) and each.dtype.kind == "c" else [each]
        return replace(result, inputs=tuple(inputs))

    def _tensor(self, tensor: Tensor) -> Tensor:
        if tensor.dtype.kind != "c":
            return tensor
        shape = tensor.shape if tensor.name in self._real_valued else (*tensor.shape, self._part.size)
        return Tensor(tensor.name, tensor.dtype.real, shape)

    def _add(self, op: Op) -> None:
        if op.out.dtype.kind != "c":
            self._builder.ops.append(replace(op, body=self._lower(op.body)))
        elif not op.summed or op.reducer == "add":
            body, summed = self._summand(op)
            free = (*op.free, self._part)
            if op.out not in self._outputs and (real := self._if_real(body)):
                self._real_valued.add(op.out.name)
                body, free = real, op.free
            self._builder.ops.append(Op(self._tensor(op.out), free, body, summed, is_named=op.is_named))
        elif op.reducer == "multiply":
            self._add(Op(op.out, op.free, self._product_by_halving(op)))
        else:
            raise FusecTypeError(f"complex numbers have no order, so there is no {op.reducer} of them")

    def _summand(self, op: Op) -> tuple[Expr, tuple[Index, ...]]:
        """A contraction stays one: `a * b` is the sum over a's parts of that part times a row of a 2 x 2 matrix."""
        if not (op.summed and (operands := product_operands(op))):
            return self._lower(op.body), op.summed
        large, small = sorted(operands, key=lambda factor: -self._builder.volume(indices_in(factor)))
        is_conjugate = isinstance(large, Apply) and large.operator == "conjugate"
        a, b = self._lower(large.children[0] if is_conjugate else large), self._lower(small)
        if self._if_real(a) or self._if_real(b):
            return self._lower(op.body), op.summed
        row = self._builder.index(2)
        re, negates_re = without_sign(self._hoisted(self._at(b, 0)))
        im, negates_im = without_sign(self._hoisted(self._at(b, 1)))
        # The second row is b times i, or times -i where the other factor is conjugated.
        negated = negates_re, negates_im, negates_im == is_conjugate, negates_re != is_conjugate
        matrix = ComplexMatrix(Position(Affine.of(row)), Position(Affine.of(self._part)), re, im, negated)
        return apply("multiply", substitute(a, {self._part: Affine.of(row)}), matrix), (*op.summed, row)

    def _product_by_halving(self, op: Op) -> Expr:
        """No real reducer multiplies complex numbers, so neighbours are multiplied until one is left."""
        value, indices = op.body, [*op.free, *op.summed]
        for _ in op.summed:
            while (extent := self._builder.volume(indices[-1:])) > 1:
                factors = self._define(indices, value).tensor
                *outer, _last = map(Affine.of, indices)
                indices[-1] = self._builder.index((extent + 1) // 2)
                even = Affine.of(indices[-1]) * 2 if extent > 2 else Affine()
                left, right = read(factors, *outer, even), Gather(factors, tuple(map(Position, (*outer, even + 1))))
                has_right = apply("less", Position(even + 1), self._builder.number(extent, DType.INT64))
                value = apply("select", has_right, apply("multiply", left, right), left)
            indices.pop()
        return value

    def _define(self, free: list[Index], body: Expr) -> Read:
        """Defines a temporary with a complex `body`, and gives its element."""
        element = self._builder.element(free, body)
        self._add(self._builder.ops.pop())
        return element

    def _join(self, re: Expr, im: Expr | None = None) -> Expr:
        """One expression in `part` for a number with these two parts."""
        return apply("select", is_at(self._part, 0), re, im or Const(0, re.dtype))

    def _at(self, value: Expr, part: int) -> Expr:
        return transform(substitute(value, {self._part: Affine.of(part)}), decided)

    def _if_real(self, value: Expr) -> Expr | None:
        """The real part of a lowered value, if its imaginary part is known to be 0."""
        match value:
            case Apply("select", (condition, re, Const(0.0))) if condition == is_at(self._part, 0):
                return re
        return None

    def _hoisted(self, value: Expr) -> Expr:
        """Moves a large expression into an Op of its own, so that a formula may repeat it."""
        is_large = has_more_nodes(value, _LARGEST_REPEATED)
        return self._builder.element(indices_in(value), value) if is_large else value

    def _lower(self, node: Expr) -> Expr:
        if (indexed := as_part_at(node)) and self._builder.volume(indexed[1:]) == 2:
            return substitute(self._lower(indexed[0]), {self._part: Affine.of(indexed[1])})
        children = tuple([self._lower(child) for child in node.children])
        if isinstance(node, Apply) and any(each.dtype.kind == "c" for each in (node, *node.arguments)):
            return self._apply(node, children)
        node = node.with_children(children)
        match node:
            case _ if node.dtype.kind != "c":
                return node
            case Scatter() | Put():
                return node
            case Const(value, dtype):
                return self._join(Const(value.real, dtype.real), Const(value.imag, dtype.real))
            case Var():
                return self._join(*_parts(node))
            case Read(tensor) | Gather(tensor) if tensor.name in self._real_valued:
                return self._join(replace(node, tensor=self._tensor(tensor)))
            case Read(tensor, subscripts):
                return read(self._tensor(tensor), *subscripts, self._part)
            case Gather(tensor, positions):
                return Gather(self._tensor(tensor), (*positions, Position(Affine.of(self._part))))
        raise TypeError(node)

    def _apply(self, node: Apply, arguments: tuple[Expr, ...]) -> Expr:
        operator, first, reals = node.operator, arguments[0], [self._if_real(each) for each in arguments]
        match operator, reals:
            case "cast", _:
                return self._cast(first, node.arguments[0].dtype, node.dtype)
            case "complex", _:
                return self._scaled_parts(node) or _along(first, arguments[1], self._part) or self._join(*arguments)
            case "real" | "imag", _:
                return self._at(first, int(operator == "imag"))
            case "conjugate", _:
                return self._join(self._at(first, 0), negated(self._at(first, 1)))
            case "multiply" | "divide", _ if not self._is_summand:
                pass  # only the full formula gives NumPy's signs of zero
            case "add" | "subtract" | "multiply", [Expr() as left, Expr() as right]:
                return self._join(apply(operator, left, right))
            case "add" | "subtract" | "negative" | "select", _:
                return apply(operator, *arguments)
            case "multiply", [Expr() as real, None]:
                return apply(operator, real, arguments[1])
            case "multiply" | "divide", [_, Expr() as real]:
                return apply(operator, first, real)
        if operator not in FORMULAS:
            raise FusecTypeError(f"{operator} is not supported on complex numbers")
        pairs = [Complex(*(Term(self._at(each, part), self._hoisted) for part in (0, 1))) for each in arguments]
        result = FORMULAS[operator](*pairs)
        return result.expr if isinstance(result, Term) else self._join(result.re.expr, result.im.expr)

    def _scaled_parts(self, node: Apply) -> Expr | None:
        """Lowers `complex(s * real(z), s * imag(z))`, in which no part needs the other."""
        match node.arguments:
            case Apply("multiply", (scale, Apply("real", (number,)))), imaginary:
                if imaginary == apply("multiply", scale, apply("imag", number)):
                    return apply("multiply", self._lower(scale), self._lower(number))
        return None

    def _cast(self, value: Expr, source: DType, target: DType) -> Expr:
        real = self._if_real(value) if source.kind == "c" else value
        if target.kind == "c":
            return self._join(cast(real, target.real)) if real else cast(value, target.real)
        re, im = (cast(self._at(value, part), target) for part in (0, 1))
        return apply("add", re, im) if target is DType.BOOL else re
