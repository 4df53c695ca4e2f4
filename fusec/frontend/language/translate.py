"""From a checked def and its arguments to a Graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice, zip_longest

import numpy as np

from fusec.frontend.casting import convert, select
from fusec.frontend.checks import add_check, out_of_range, poisoned
from fusec.frontend.keyed_terms import KeyedTerms
from fusec.frontend.language.definition import Definition, Parameter, Step
from fusec.frontend.language.functions import FUNCTIONS, TYPES, Rule
from fusec.frontend.language.guards import guards_of
from fusec.frontend.language.ranges import Box, Domain, Subscript, check_axis, check_rank
from fusec.frontend.language.syntax import (
    Access,
    Cast,
    Dots,
    Extent,
    IndexName,
    Literal,
    Node,
    Operation,
    Scalar,
    postorder,
)
from fusec.frontend.language.text import Mistake, limit, message_at
from fusec.frontend.language.types import Types
from fusec.frontend.source import DIFFERENTIATING, SHARDS
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Const, Expr, Var, apply, has_more_nodes
from fusec.ir.graph import Affine, Gather, Index, Position, Read, Tensor, indices_in, read
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.provenance import PlaceInText
from fusec.ir.operators import compute
from fusec.support.wording import counted

_REDUCERS = {"+": "add", "-": "add", "*": "multiply", "min": "minimum", "max": "maximum"}
# An operand with more nodes than this becomes an Op of its own. That keeps trees small however long a sum is and
# however often a binding is used. The second limit is for operands that a built-in repeats.
_LARGE, _LARGE_IF_REPEATED = 80, 16


def _convert(value: Expr, dtype: DType) -> Expr:
    if isinstance(value, Const) and not dtype.is_half and value.dtype.kind != "c":
        return Const(compute("cast", [np.asarray(value.value, value.dtype.numpy)], dtype.numpy).item(), dtype)
    return convert(value, dtype)


def _is_product(node: Node) -> bool:
    return isinstance(node, Operation) and node.name == "*"


class Translation:
    """The tensors and sizes of one def, as they stand at one step after another."""

    def __init__(self, text: str, definition: Definition, types: Types) -> None:
        self.text, self.definition, self.types = text, definition, types
        self.builder = GraphBuilder()
        self.tensors: dict[str, Tensor] = {}
        self.boxes: dict[str, Box] = {}
        self.scalars: dict[str, Var] = {}
        self.integers: dict[str, int] = {}
        self.pinned: set[str] = set()
        self.out_shapes: dict[str, Sequence[int]] = {}
        self._sizes: dict[str, tuple[int, str]] = {}
        self._numbers: dict[tuple[str, float], Var] = {}

    def add_array(self, name: str, dtype: DType, shape: Sequence[int]) -> None:
        self.tensors[name], self.boxes[name] = self.builder.array(dtype, shape), tuple(map(range, shape))
        self.builder.names[self.tensors[name].name] = name

    def add_scalar(self, name: str, dtype: DType, value: object) -> None:
        self.scalars[name], self.boxes[name] = self.builder.scalar(dtype), ()
        self.builder.names[self.scalars[name].name] = name
        if dtype.kind in "iu" and isinstance(value, int | np.integer):
            self.integers[name] = int(value)

    def check_sizes(self, parameter: Parameter) -> None:
        """Raises if a tensor does not fit its declaration. The first use of a size's name gives it its value."""
        name, sizes, shape = parameter.name, parameter.sizes, list(map(len, self.boxes[parameter.name]))
        if sizes is not None and len(sizes) != len(shape):
            raise Mistake(
                parameter.at, f"{name} is declared with {counted(len(sizes), 'dimension')} but has {len(shape)}"
            )
        for axis, (size, extent) in enumerate(zip(sizes or (), shape)):
            if isinstance(size, Literal):
                if size.number != extent:
                    raise Mistake(size.at, f"dimension {axis} of {name} is declared as {size.number} but is {extent}")
            elif (first := self._sizes.setdefault(size.name, (extent, name)))[0] != extent:
                raise Mistake(size.at, f"size {size.name} is {first[0]} in {first[1]} but {extent} in {name}")

    def add_step(self, step: Step) -> None:
        name = step.target.name
        self.builder.locate = partial(PlaceInText, self.text, step.target.at, name)
        for node in step.nodes:
            if isinstance(node, Scalar):
                check_rank(node, 0, len(self.boxes[node.name]))
            elif isinstance(node, Extent):
                check_axis(node, len(self.boxes[node.name]))
        domain = Domain(step, self.boxes, self._constant)
        limit("subscripts", len(domain.free), step.target.at)
        domain.infer(self._is_strict, self._expected_shape(step, domain.free))
        box = tuple(domain.ranges[index] for index in domain.free)
        check_rank(step.target, len(box), len(self.boxes.get(name, box)))
        for index, values in zip(domain.free, box):
            if values.start and (step in self.definition.final_steps or step.continues_out):
                raise Mistake(
                    step.indices.get(index, step.target.at),
                    f"the result {name} must start at 0, but index {index} starts at {values.start}; shift the "
                    f"subscripts, or guard the reads with ?: and add 'where {index} in 0:{values.stop}'",
                )
        if step.continues_out and box != self.boxes[name]:
            shapes = [tuple(map(len, each)) for each in (box, self.boxes[name])]
            raise Mistake(step.target.at, f"{name} has the shape {shapes[0]}, but its out= array has {shapes[1]}")
        self.tensors[name], self.boxes[name] = _StepTranslation(self, step, domain).tensor(), box
        self.scalars.pop(name, None)

    def size(self, node: Node) -> Var:
        """A size as a value, which is not compiled in."""
        key = (self.tensors[node.name].name if isinstance(node, Extent) else " " + node.name, node.number)
        if key not in self._numbers:
            self._numbers[key] = self.builder.number(self._constant(node) or 0, DType.INT64)
        return self._numbers[key]

    @property
    def pinned_values(self) -> dict[Var, int]:
        return {self.scalars[name]: self.integers[name] for name in self.pinned if name in self.scalars}

    def _constant(self, node: Node) -> int | None:
        if isinstance(node, Scalar):
            if node.name in self.integers:
                self.pinned.add(node.name)
            return self.integers.get(node.name)
        return len(self.boxes[node.name][int(node.number)]) if isinstance(node, Extent) else self._sizes[node.name][0]

    def _is_strict(self, tensor: str) -> bool:
        """Whether an index must span this tensor's axis exactly, as in einsum."""
        parameter = self.definition.inputs.get(tensor)
        return not self.definition.name or (parameter is not None and parameter.sizes is None)

    def _expected_shape(self, step: Step, free: Sequence[str]) -> list[int | None]:
        name = step.target.name
        if step.continues_out:
            return list(map(len, self.boxes[name]))
        result = self.definition.results.get(name)
        declared = [
            int(size.number) if isinstance(size, Literal) else self._sizes.get(size.name, (None,))[0]
            for size in (result and result.sizes) or ()
        ]
        # Nothing on the right can give a computed subscript's axis its extent.
        held = list(map(len, self.boxes[name])) if name in self.boxes else self.out_shapes.get(name, ())
        return [
            own if own is not None or index not in step.keys else other
            for index, own, other in islice(zip_longest(free, declared, held), len(free))
        ]


class _StepTranslation:
    """Makes the Ops of one step."""

    def __init__(self, outer: Translation, step: Step, domain: Domain) -> None:
        self.outer, self.step, self.domain = outer, step, domain
        self.builder, self.types = outer.builder, outer.types
        self.indices = {
            name: self.builder.index(len(values), None if name in step.keys else name)
            for name, values in domain.ranges.items()
        }
        self.roots = [*step.keys.values(), step.value]
        self.positions: Mapping[Index, Affine] = {
            Index(name, ""): Affine(((self.indices[name], 1),), values.start) for name, values in domain.ranges.items()
        }
        self.plain: set[Node] = {access for access in step.reads if domain.is_inside(access)}
        self.values: dict[Node, Expr] = {}
        self.guards: dict[Node, Expr] = {}

    def tensor(self) -> Tensor:
        step = self.step
        nodes = postorder(self.roots, self._needed)
        for node in nodes:
            self.values[node] = self._value(node)
        self._guard_reads(nodes)
        works_in, stored = self.types.works_in[step.target], self.types.stored[step]
        body = _convert(self.values[step.value], works_in if step.reduction else stored)
        free = [self.indices[name] for name in self.domain.free]
        summed = [index for index in self.indices.values() if index not in free] if step.reduction else []
        reducer = _REDUCERS[step.reduction] if step.reduction else "add"

        def join(old: Expr, total: Expr) -> Expr:
            return _convert(FUNCTIONS[step.reduction].build(_convert(old, works_in), total), stored)

        if keys := {self.indices[place]: self._key(place) for place in step.keys}:
            terms = KeyedTerms(self.builder, free, keys, [*summed, *(index for index in free if index not in keys)])
            if step.accumulates and (old := self._old(free)).dtype is stored:
                return terms.accumulated(old, body, reducer, join, step.continues_out and not DIFFERENTIATING.get())
            body = terms.totals(body, reducer)
        elif summed:
            body = read(self.builder.define(free, body, summed, reducer), *free)
        if step.accumulates:
            return self.builder.define(free, join(self._old(free), body))
        if step.reduction == "-":
            body = apply("subtract", Const(0, works_in), body)
        elif (summed or keys) and isinstance(body, Read) and works_in is stored:
            return body.tensor
        return self.builder.define(free, _convert(body, stored))

    def _old(self, free: Sequence[Index]) -> Expr:
        """The element that the statement accumulates in."""
        target = self.step.target
        return read(self.outer.tensors[target.name], *free) if self.step.continues_out else self._read(target)

    def _key(self, place: str) -> Expr:
        """A computed subscript on the left, which is checked as one on the right is."""
        node, axis = self.step.keys[place], self.domain.free.index(place)
        subscript = Subscript(node, None, self.domain.ranges[place], self.step.target.name, axis)
        key, extent = self._computed(subscript), len(subscript.allowed)
        if not self._is_idle and (
            is_outside := out_of_range(self.builder, key, extent, TRUE, self.outer.pinned_values)
        ):
            add_check(self.builder, is_outside, self._complaint(node, subscript))
        return key

    @property
    def _is_idle(self) -> bool:
        """Whether there are no terms. A rank with an empty shard must take the same steps as the others."""
        ranges = (values for name, values in self.domain.ranges.items() if name not in self.step.keys)
        return not all(ranges) and SHARDS.get() is None

    def _guard_reads(self, nodes: Sequence[Node]) -> None:
        """Adds a check for each subscript that may be out of range, and computes the values again if any read changes.

        Guards are made of the plain values, since a read that is bound to a name may be part of its own guard.
        """
        gathers = {node: value for node in nodes if isinstance(node, Access) and (value := self._gather(node))}
        if self._is_idle or not (gathers or DIFFERENTIATING.get()):
            return
        floats = [node for node in nodes if isinstance(node, Access | Scalar) and self._is_inexact(node)]
        guards = guards_of([*gathers, *floats], self.roots, nodes, self._operand, self._kept_small)
        checked: dict[Node, Expr] = {}
        for node, gather in gathers.items():
            for subscript, position in zip(self.domain.subscripts[node], gather.subscripts):
                extent = len(subscript.allowed)
                if is_outside := out_of_range(self.builder, position, extent, guards[node], self.outer.pinned_values):
                    add_check(self.builder, is_outside, self._complaint(node, subscript))
                    checked[node] = poisoned(checked.get(node, gather), is_outside)
        if DIFFERENTIATING.get():
            self.guards = guards
        if checked or any(guard != TRUE for guard in self.guards.values()):
            for each in postorder(self.roots, lambda node: () if isinstance(node, Access) else node.children):
                self.values[each] = checked.get(each) or self._value(each)

    def _guarded(self, node: Node, child: Node, repeated: bool = False) -> Expr:
        """An operand, which is masked where it enters guarded arithmetic. No gradient then takes in a NaN of that."""
        value, guard = self._operand(child, repeated), self.guards.get(node, TRUE)
        enters = isinstance(child, Access | Scalar) or self.guards.get(child, guard) != guard
        if guard == TRUE or not enters or not self._is_inexact(child):
            return value
        return select(guard, value, Const(0, value.dtype.arithmetic), value.dtype)

    def _is_inexact(self, node: Node) -> bool:
        return self.types.of[node].dtype.kind in "fc"

    def _gather(self, access: Access) -> Gather | None:
        value = None if access in self.plain else self._read(access)
        return value if isinstance(value, Gather) else None

    def _complaint(self, access: Node, subscript: Subscript) -> str:
        allowed, name = subscript.allowed, self.outer.definition.name
        cause = (
            f"{f'in {name}, ' if name else ''}a subscript is out of range for dimension {subscript.axis} of "
            f"{subscript.tensor}, which has the range {allowed.start}:{allowed.stop}"
        )
        return message_at(self.outer.text, access.at, cause)

    def _needed(self, node: Node) -> Sequence[Node]:
        """The children whose values `node` is made of."""
        return () if node in self.plain else [child for child in node.children if not isinstance(child, Dots)]

    def _value(self, node: Node) -> Expr:
        match node:
            case Literal():
                return Const(node.number, self.types.of[node].computed)
            case IndexName():
                return Position(self.positions[Index(node.name, "")])
            case Access() | Scalar():
                return self._read(node)
            case Cast():
                return _convert(self._guarded(node, node.children[0]), TYPES[node.name])
            case Operation():
                function, dtype = FUNCTIONS[node.name], self.types.works_in[node]
                operands = [self._guarded(node, each, function.repeats) for each in node.children]
                if _is_product(node) and self.step.reduction:
                    operands = [*map(self._factor, node.children, operands)]
                kept = function.rule is Rule.CHOICE
                return function.build(*operands[:kept], *(_convert(each, dtype) for each in operands[kept:]))
        return self.outer.size(node)

    def _factor(self, node: Node, value: Expr) -> Expr:
        """Stores a factor that is a scaling in parentheses or in a binding.

        It may be there against overflow, and so must not be reordered.
        """
        if not _is_product(node) or value.dtype.kind not in "fc":
            return value
        indices = set(indices_in(value))
        is_scaling = any(set(indices_in(self.values[factor])) == indices for factor in node.children)
        return self._stored(value) if is_scaling else value

    def _operand(self, node: Node, repeated: bool = False) -> Expr:
        self.values[node] = self._kept_small(self.values[node], _LARGE_IF_REPEATED if repeated else _LARGE)
        return self.values[node]

    def _kept_small(self, value: Expr, most_nodes: int = _LARGE) -> Expr:
        return self._stored(value) if has_more_nodes(value, most_nodes) else value

    def _stored(self, value: Expr) -> Expr:
        return self.builder.element(indices_in(value), value)

    def _read(self, node: Node) -> Expr:
        if node.name in self.outer.scalars:
            return self.outer.scalars[node.name]
        tensor = self.outer.tensors[node.name]
        subscripts = self.domain.subscripts[node] if isinstance(node, Access) else []
        if node in self.plain or not subscripts:
            return Read(tensor, tuple(map(self._affine, subscripts)))
        return Gather(tensor, tuple(map(self._computed, subscripts)))

    def _affine(self, subscript: Subscript) -> Affine:
        assert subscript.form is not None
        position = subscript.form.substitute(self.positions)
        return Affine(position.terms, position.offset - subscript.allowed.start)

    def _computed(self, subscript: Subscript) -> Expr:
        # The scalars in an affine subscript are pinned, and a gradient needs their values to invert it.
        has_scalars = any(isinstance(node, Scalar) for node in postorder([subscript.node]))
        if isinstance(subscript.node, Dots) or (subscript.form is not None and has_scalars):
            return Position(self._affine(subscript))
        value, start = _convert(self._operand(subscript.node), DType.INT64), subscript.allowed.start
        return apply("subtract", value, Const(start, DType.INT64)) if start else value
