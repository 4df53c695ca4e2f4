"""Writes a chain in the stored format, for all the sizes at which its traces differ only in their integers."""

from __future__ import annotations

import json
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fusec.errors import FusecTypeError
from fusec.frontend.source import ArrayType, Traced
from fusec.frontend.stored import FORMAT, VERSION
from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, Var
from fusec.ir.graph import Affine, Gather, Index, Op, Position, Put, Read, Scatter, Tensor
from fusec.ir.graph.picks import Window, first_of
from fusec.support.extrapolation import Fit, Polynomial

_Whole = Callable[[float], Any]
"""Gives what to write for a whole number that may depend on the sizes."""


class TracedChain(NamedTuple):
    """A chain at one set of shapes."""

    arguments: Sequence[Any]
    """The flat arguments, followed by the outs. Each array is an ArrayType, and all else is stored as it is now."""
    values: Traced
    for_gradients: Traced | None

    def taken_apart(self) -> tuple[str, list[float]]:
        """A text that is equal for chains that differ only in their whole numbers, and those numbers."""
        wholes: list[float] = []
        text = json.dumps(self._parts(wholes.append))
        return text.replace('["const",', '["number",'), wholes  # a size is compiled in when it happens to be 2

    def text(self, fit: Fit, places: Sequence[tuple[int, int]], settings: Mapping[str, Any]) -> str:
        """The fit gives the whole numbers of `taken_apart`. Each of its variables is found at an array and an axis."""
        polynomials = iter(fit.polynomials)
        parts = self._parts(lambda _: _shortest(next(polynomials)))
        if parts["for_gradients"] == parts["values"]:
            parts["for_gradients"] = "same"
        variables = [
            {"argument": argument, "axis": axis, "least": each.least, "most": each.most}
            for each, (argument, axis) in zip(fit.variables, places)
        ]
        chain = {"format": FORMAT, "version": VERSION, "settings": settings, "variables": variables, **parts}
        return json.dumps(chain, separators=(",", ":"))

    def _parts(self, whole: _Whole) -> dict[str, Any]:
        arrays = [each for each in self.arguments if isinstance(each, ArrayType)]
        return {
            "arguments": [[each.dtype.label, [*map(whole, each.shape)]] for each in arrays],
            "values": _Writer(self.values, self.arguments, whole).trace(),
            "for_gradients": self.for_gradients and _Writer(self.for_gradients, self.arguments, whole).trace(),
        }


def _shortest(polynomial: Polynomial) -> Any:
    terms = [term for term in polynomial if term[0]]
    return terms if any(len(term) > 1 for term in terms) else sum([term[0] for term in terms])


class _Writer:
    def __init__(self, traced: Traced, arguments: Sequence[Any], whole: _Whole) -> None:
        if traced.writes:
            raise FusecTypeError("a fused function that writes to its arguments cannot be stored")
        self._traced, self._arguments, self._whole, self._graph = traced, arguments, whole, traced.graph
        fed = dict(zip(traced.graph.inputs, traced.feeds))
        self._fed = {each: position for each, position in fed.items() if isinstance(each, Tensor)}
        self._firsts = [pick.first(arguments) for pick in traced.picked.picks]
        self._scalars = {
            **traced.graph.numbers,
            **{each: arguments[position] for each, position in fed.items() if isinstance(each, Var)},
            **{each: self._firsts[number] for each, number in traced.picked.firsts.items()},
        }
        self._ops = [*[self._window(*pair) for pair in traced.picked.windows.items()], *traced.graph.ops]
        tensors = [*self._fed, *traced.constants, *[op.out for op in self._ops]]
        self._tensors = {tensor: number for number, tensor in enumerate(tensors)}
        self._indices: dict[Index, int] = {}

    def trace(self) -> dict[str, Any]:
        arrays = [position for position, each in enumerate(self._arguments) if isinstance(each, ArrayType)]
        traced, tensors = self._traced, self._tensors
        return {
            "feeds": [*map(arrays.index, self._fed.values())],
            "constants": [
                [tensor.dtype.label, values.shape, b64encode(values.tobytes()).decode()]
                for tensor, values in traced.constants.items()
            ],
            "ops": [*map(self._op, self._ops)],
            "outputs": [tensors[each] for each in self._graph.outputs],
            "detached": sorted(tensors[each] for each in traced.detached if each in tensors),
            "checks": [[tensors[failed], message] for failed, message in traced.checks],
        }

    def _window(self, tensor: Tensor, window: Window) -> Op:
        """The numbers that pick a window are stored as they are now, so it is a plain read."""
        whole = next(each for each, position in self._fed.items() if position == window.position)
        free = tuple([Index(f"w{axis}", size) for axis, size in enumerate(tensor.shape)])
        values = {first_of(number): Affine.of(first) for number, first in enumerate(self._firsts)}
        values |= dict(zip(window.axes, map(Affine.of, free)))
        return Op(tensor, free, Read(whole, tuple([each.substitute(values) for each in window.subscripts])))

    def _op(self, op: Op) -> dict[str, Any]:
        self._indices = {index: number for number, index in enumerate(op.indices)}
        free, summed = ([self._whole(self._graph.extents[i.size]) for i in each] for each in (op.free, op.summed))
        body = self._node(op.body)
        return {"free": free, "summed": summed, "reducer": op.reducer, "is_named": op.is_named, "body": body}

    def _nodes(self, nodes: Sequence[Expr]) -> list[Any]:
        return [*map(self._node, nodes)]

    def _node(self, node: Expr) -> list[Any]:
        match node:
            case Read(tensor, subscripts):
                return ["read", self._tensors[tensor], [*map(self._affine, subscripts)]]
            case Gather(tensor, subscripts):
                return ["gather", self._tensors[tensor], self._nodes(subscripts)]
            case Position(at):
                return ["position", self._affine(at)]
            case Apply(operator, arguments, dtype):
                return ["apply", operator, dtype.label, self._nodes(arguments)]
            case Const(value, dtype):
                return ["const", dtype.label, self._value(value, dtype)]
            case Var(_, dtype):
                return ["number", dtype.label, self._value(self._scalars[node], dtype)]
            case Scatter(value, keys, places, ()):
                return ["scatter", self._node(value), self._nodes(keys), self._nodes(places)]
            case Put(value, keys, places, rest):
                return ["put", self._node(value), self._nodes(keys), self._nodes(places), self._node(rest)]
        raise FusecTypeError(f"a chain with a {type(node).__name__} cannot be stored")

    def _affine(self, at: Affine) -> list[Any]:
        terms = sorted((self._indices[index], factor) for index, factor in at.terms)
        return [self._whole(at.offset), [[index, self._whole(factor)] for index, factor in terms]]

    def _value(self, given: Any, dtype: DType) -> Any:
        value = Const(given, dtype).value
        if isinstance(value, bool):
            return value
        if isinstance(value, int):
            return self._whole(value)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 and repr(value) != "-0.0":
            return self._whole(value)
        return repr(value)
