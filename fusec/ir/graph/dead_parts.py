"""Makes each complex temporary of which only one part is used a real one, which holds that part.

From the last Op to the first, `real` and `imag` are moved inwards through all that is linear over the reals. A tensor
that is then read under just one of them loses its other part, and the same is done in its own Op.

Both tiers use this rewrite, which is why it is not among the compiler's passes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from fusec.ir.expr import Apply, Const, Expr, Var, apply, cast, transform
from fusec.ir.graph import Affine, Gather, Graph, Index, Op, Put, Read, Scatter, Tensor, decided, indices_in, is_at
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.parts import PARTS, as_part_at, is_sum, negated, part_at, summands
from fusec.ir.graph.products import matrix_operands, product_operands

REAL, IMAGINARY = 0, 1


def drop_dead_parts(graph: Graph, is_better: Callable[[Op, Op], bool] = lambda old, new: True) -> Graph:
    """`is_better` can keep a complex sum as it is. A graph that has no dead part is returned itself."""
    narrower = _Narrower(graph)
    used: dict[Tensor, set[int]] = defaultdict(set, {tensor: {REAL, IMAGINARY} for tensor in graph.outputs})
    narrowed: dict[Tensor, Tensor] = {}
    ops: list[tuple[Op, Op]] = []
    for op in reversed(graph.ops):
        if op.out not in used:
            continue
        new = narrower.moved_inwards(op)
        if len(used[op.out]) == 1 and (is_sum(op) or not op.summed) and not isinstance(op.body, Scatter | Put):
            real = narrower.narrowed(new, *used[op.out])
            if not op.summed or is_better(op, real):
                new, narrowed[op.out] = real, real.out
        for tensor, part in _parts_read(new.body):
            used[tensor].add(part)
        ops.append((op, new))
    if not narrowed:
        return graph

    def rule(node: Expr) -> Expr:
        match node:
            case Apply("real" | "imag", (Read(tensor) | Gather(tensor) as access,)) if tensor in narrowed:
                return replace(access, tensor=narrowed[tensor])
        return node

    for op, new in reversed(ops):
        is_changed = any(tensor in narrowed for tensor in (op.out, *op.operands)) or op.operands != new.operands
        narrower.builder.ops.append(replace(new, body=transform(new.body, rule)) if is_changed else op)
    return narrower.builder.finish(graph.outputs)


def _parts_read(value: Expr) -> Iterator[tuple[Tensor, int]]:
    """A real tensor counts as read in both parts, since it has none to lose."""
    pending = [value]
    while pending:
        match node := pending.pop():
            case Apply("real" | "imag" as name, (Read() | Gather() as access,)) if access.dtype.kind == "c":
                yield access.tensor, PARTS.index(name)
                node = access
            case Read(tensor) | Gather(tensor):
                yield from ((tensor, REAL), (tensor, IMAGINARY))
        pending += node.children


class _Narrower:
    def __init__(self, graph: Graph) -> None:
        self.builder = GraphBuilder.rewriting(graph, "parts")
        self._summands, self._is_summand = summands(graph), False
        self._only_parts: dict[Tensor, int | None] = {}
        self._products: set[Tensor] = set()
        self._conjugates: dict[Tensor, Op] = {}
        self._pairs = {op.out: op for op in graph.ops if not op.summed and as_part_at(op.body)}
        for op in graph.ops:
            if op.out.dtype.kind != "c" or (op.summed and not is_sum(op)):
                continue
            self._only_parts[op.out] = self._only_part(op.body)
            if (op.summed and product_operands(op)) or self._is_product(op.body):
                self._products.add(op.out)
            match op:
                case Op(body=Apply("conjugate", (Read(),)), summed=()):
                    self._conjugates[op.out] = op

    def moved_inwards(self, op: Op) -> Op:
        def rule(node: Expr) -> Expr:
            match node:
                case Apply("real" | "imag" as name, (number,)) if number.dtype.kind == "c":
                    return self._part(number, PARTS.index(name))
                case Read(tensor, (*_, Affine(terms=()))) if tensor in self._pairs:
                    return transform(decided(self._pairs[tensor].element(node.subscripts)), rule)
            return node

        self._is_summand = op.out in self._summands
        return replace(op, body=transform(op.body, rule))

    def narrowed(self, op: Op, part: int) -> Op:
        """The real Op for one part. A contraction of two complex factors stays one, which also sums over the parts."""
        self._is_summand = op.out in self._summands
        out = op.out._replace(dtype=op.out.dtype.real)
        operands = product_operands(op) if op.summed else None
        if not operands or (self._is_summand and any(self._only_part(each) is not None for each in operands)):
            return replace(op, out=out, body=self._part(op.body, part))
        by_size = sorted(operands, key=lambda factor: -self.builder.volume(indices_in(factor)))
        (large, is_conjugate), (small, is_small_conjugate) = map(self._unconjugated, by_size)
        re, im = (apply(name, small) for name in PARTS)
        im = negated(im) if is_small_conjugate else im
        # The large factor is read as it lies. Its imaginary part meets the small one times i, or times -i.
        first, second = (re, negated(im)) if part == REAL else (im, re)
        row = self.builder.index(2)
        column = apply("select", is_at(row, 0), first, negated(second) if is_conjugate else second)
        # Any other product is quicker with both parts in one term, unless it is a real one along the memory.
        along = self._fastest_index(large)
        is_dot = as_part_at(column) and along in op.summed and along == self._fastest_index(small)
        if not (matrix_operands(op) or is_dot):
            return replace(op, out=out, body=self._part(op.body, part))
        return replace(op, out=out, body=apply("multiply", part_at(large, row), column), summed=(*op.summed, row))

    def _fastest_index(self, value: Expr) -> Index | None:
        """The index along which `value` reads adjacent elements of an input."""
        if not isinstance(value, Read) or not (view := self.builder.views.get(value.tensor.name)):
            return None
        return next(
            (at.index for at, stride in zip(value.subscripts, view.strides) if stride == value.dtype.itemsize), None
        )

    def _unconjugated(self, value: Expr) -> tuple[Expr, bool]:
        """`value` without an outer conjugation, and whether it had one."""
        if isinstance(value, Read) and (definition := self._conjugates.get(value.tensor)):
            value = definition.element(value.subscripts)
        is_conjugate = isinstance(value, Apply) and value.operator == "conjugate"
        return value.children[0] if is_conjugate else value, is_conjugate

    def _part(self, number: Expr, part: int) -> Expr:
        dtype = number.dtype.real
        match number:
            case Const(value):
                return Const((value.real, value.imag)[part], dtype)
            case Apply("complex", parts):
                return parts[part]
            case Apply("cast", (source,)) if source.dtype.kind == "c":
                return cast(self._part(source, part), dtype)
            case Apply("cast", (source,)):
                return cast(source, dtype) if part == REAL else Const(0, dtype)
            case Apply("conjugate", (source,)):
                return self._part(source, part) if part == REAL else negated(self._part(source, part))
            case Apply("add" | "subtract" | "negative" as operator, terms):
                return apply(operator, *(self._part(term, part) for term in terms))
            case Apply("select", (condition, *arms)):
                return apply("select", condition, *(self._part(arm, part) for arm in arms))
            case Apply(operator) if scaling := self._scaling(number):
                scaled, factor, own = scaling
                if self._is_summand or self._is_product(scaled):
                    scale = self._part(factor, own)
                    if operator == "divide":  # a complex division rounds the reciprocal
                        scale = apply("divide", Const(-1 if own == IMAGINARY else 1, dtype), scale)
                    scale = negated(scale) if (own, part) == (IMAGINARY, REAL) else scale
                    return apply("multiply", self._part(scaled, part ^ own), scale)
        return apply(PARTS[part], number)

    def _scaling(self, value: Expr) -> tuple[Expr, Expr, int] | None:
        """If `value` scales by a number that has only one part: what is scaled, that number, and its part."""
        match value:
            case Apply("multiply" | "divide", (left, right)) if (part := self._only_part(right)) is not None:
                return left, right, part
            case Apply("multiply", (left, right)) if (part := self._only_part(left)) is not None:
                return right, left, part
        return None

    def _only_part(self, number: Expr) -> int | None:
        """The one part of a complex number that may not be 0, if the other is known to be."""
        match number:
            case Const() | Var() if isinstance(number, Const) or number in self.builder.numbers:
                value = number.value if isinstance(number, Const) else self.builder.numbers[number]
                return REAL if value.imag == 0 else IMAGINARY if value.real == 0 else None
            case Read(tensor):
                return self._only_parts.get(tensor)
            case Apply("cast" | "conjugate" | "negative", (source,)):
                return self._only_part(source) if source.dtype.kind == "c" else REAL
            case Apply("multiply", factors):
                left, right = map(self._only_part, factors)
                return None if left is None or right is None else left ^ right
        return None

    def _is_product(self, number: Expr) -> bool:
        """Whether `number` is made of sums of products alone. Those have no say in which zero or NaN they come to."""
        match number:
            case Read(tensor):
                return tensor in self._products
            case Apply("add" | "subtract" | "negative" | "conjugate" | "cast", terms):
                return all(map(self._is_product, terms))
        scaling = self._scaling(number)
        return scaling is not None and self._is_product(scaling[0])
