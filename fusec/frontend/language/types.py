"""The type of every expression. A def whose inputs all have types promotes by the language's rules, others as NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from fusec.errors import FusecTypeError
from fusec.frontend.casting import KIND_ORDER, fits
from fusec.frontend.language.definition import Definition, Step
from fusec.frontend.language.functions import FUNCTIONS, TYPES, Rule
from fusec.frontend.language.syntax import Access, Cast, Literal, Node, Operation, Scalar
from fusec.frontend.language.text import Mistake
from fusec.ir.dtypes import BY_NAME, DType, promote

WIDEST = {"b": DType.BOOL, "i": DType.INT64, "u": DType.UINT64, "f": DType.FLOAT64, "c": DType.COMPLEX128}


class Type(NamedTuple):
    dtype: DType
    loose: bool = False
    """Whether it is made of literals, indices, sizes and Python numbers alone. Such a value takes the type of what
    it meets, and has `dtype` if it meets nothing."""
    literal: int | None = None
    """A loose integer takes another integer type only if that can hold this."""

    @property
    def computed(self) -> DType:
        """A loose value keeps all its digits until it meets something."""
        return WIDEST[self.dtype.kind] if self.loose else self.dtype.arithmetic


def _promote_as_tc(first: DType, second: DType) -> DType:
    if first is second:
        return first
    if inexact := [dtype for dtype in (first, second) if dtype.kind in "fc"]:
        return promote(*inexact)
    if "i" not in (first.kind, second.kind):
        return promote(first, second)
    return BY_NAME[f"int{8 * max(first.itemsize, second.itemsize)}"]


def _meet(dtype: DType, loose: Type) -> DType:
    if dtype.kind in "fc":
        return promote(dtype, DType.COMPLEX64) if loose.dtype.kind == "c" else dtype
    if dtype.kind != "b" and loose.literal is not None and fits(loose.literal, dtype):
        return dtype
    return _promote_as_tc(dtype, loose.dtype)


def _mistake(node: Node, cause: str) -> Mistake:
    return Mistake(node.at, cause, FusecTypeError)


class Types:
    """The types of one def, for given types of its inputs and of the `out` arrays that it accumulates into."""

    def __init__(self, definition: Definition, inputs: Mapping[str, Type], outs: Mapping[str, DType]) -> None:
        self.of: dict[Node, Type] = {}
        self.works_in: dict[Node, DType] = {}
        """The dtype that each operation converts its arguments to, and that each step's target is reduced in."""
        self.stored: dict[Step, DType] = {}

        self._is_typed = definition.is_typed
        inexact = {each.dtype.real for each in inputs.values() if each.dtype.kind in "fc" and not each.loose}
        is_single = self._is_typed or (inexact and DType.FLOAT64 not in inexact)
        self._float = DType.FLOAT32 if is_single else DType.FLOAT64
        self._tensors = {name: self._alone(each) for name, each in inputs.items()}
        self._declared = {name: each.dtype for name, each in definition.results.items() if each.dtype}
        self._fixed = {**outs, **self._declared}
        for step in definition.steps:
            for node in step.nodes:
                self.of[node] = self._type(node)
            self._assign(step, is_final=step in definition.final_steps)

    def _alone(self, number: Type) -> Type:
        if number.loose and number.dtype.kind in "fc":
            return Type(self._float if number.dtype.kind == "f" else promote(self._float, DType.COMPLEX64), loose=True)
        return number

    def _common(self, types: Sequence[Type]) -> Type:
        firm = list(dict.fromkeys(each.dtype for each in types if not each.loose))
        if not firm:
            return Type(reduce(_promote_as_tc, (each.dtype for each in types)), loose=True)
        dtype = reduce(_promote_as_tc, firm) if self._is_typed or len(firm) == 1 else promote(*firm)
        return Type(reduce(_meet, (each for each in types if each.loose), dtype))

    def _type(self, node: Node) -> Type:
        match node:
            case Literal(number=float()):
                return Type(self._float, loose=True)
            case Literal(number=int(whole)):
                dtype = next(each for each in (DType.INT32, DType.INT64, DType.UINT64) if fits(whole, each))
                return Type(dtype, dtype.kind == "i", whole)
            case Access() | Scalar():
                self._check_subscripts(node.name, node.children)
                return self._tensors[node.name]
            case Cast():
                return Type(TYPES[node.name])
            case Operation():
                return self._operation(node)
        return Type(DType.INT32, loose=True)

    def _check_subscripts(self, tensor: str, subscripts: Iterable[Node]) -> None:
        for each in subscripts:
            if (dtype := self.of[each].dtype).kind not in "iu":
                raise _mistake(each, f"a subscript of {tensor} is {dtype}; convert it with int32(...)")

    def _operation(self, node: Node) -> Type:
        function, operands = FUNCTIONS[node.name], node.children
        conditions = {Rule.LOGICAL: operands, Rule.CHOICE: operands[:1]}.get(function.rule, ())
        for each in conditions:
            if self.of[each].dtype is not DType.BOOL:
                raise _mistake(each, f"{node.name} needs a bool, not {self.of[each].dtype}; compare, as in x != 0")
        common = self._common([self.of[each] for each in operands[function.rule is Rule.CHOICE :]])
        if common.dtype.kind == "c" and not function.takes_complex:
            raise _mistake(node, f"{node.name} is not defined for complex numbers")
        if function.rule is Rule.FLOATING and common.dtype.kind not in "fc":
            common = Type(self._float, common.loose)
        elif function.rule is Rule.NUMERIC and common.dtype is DType.BOOL:
            common = Type(DType.INT32)
        self.works_in[node] = common.computed
        if function.rule is Rule.COMPARISON:
            return Type(DType.BOOL)
        return Type(common.dtype.real, common.loose) if function.rule is Rule.PART else common

    def _assign(self, step: Step, is_final: bool) -> None:
        name, value = step.target.name, self.of[step.value]
        self._check_subscripts(name, step.keys.values())
        for bound in (bound for each in step.ranges.values() for bound in (each.start, each.stop)):
            if self.of[bound].dtype.kind not in "iu":
                raise _mistake(bound, f"a range's bound must be an integer, not {self.of[bound].dtype}")
        held = Type(self._fixed[name]) if name in self._fixed else self._tensors.get(name)
        if not held and isinstance(step.value, Literal) and not step.reduction and not is_final:
            # Until something else is written it is a number by another name, and keeps all its digits.
            self._tensors[name] = value._replace(literal=None)
            self.works_in[step.target] = self.stored[step] = value.computed
            return
        common = self._common([value, held] if held else [value]).dtype
        stored = self._fixed.get(name, common)
        needed = _meet(stored, value) if value.loose else _promote_as_tc(stored, value.dtype)
        if name in self._declared and needed is not stored:
            raise _mistake(step.target, f"{name} is declared {stored}, too narrow for {value.dtype}; cast the value")
        if KIND_ORDER[value.dtype.kind] > KIND_ORDER[stored.kind]:
            raise _mistake(step.target, f"{name} holds {stored} and cannot take {value.dtype}; cast one of them")
        if (step.reduction, common.kind) in (("min", "c"), ("max", "c"), ("-", "b")):
            raise _mistake(step.operator, f"{step.operator.name} is not defined for {common}")
        if isinstance(step.value, Operation) and step.value.name == "*" and not value.loose:
            self.works_in[step.value] = common.arithmetic  # so that it stays a plain product of its factors
        self._tensors[name], self.works_in[step.target], self.stored[step] = Type(stored), common.arithmetic, stored
        if self._is_typed:
            self._fixed[name] = stored
