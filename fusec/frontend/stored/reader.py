"""A stored chain as a Source. No text of the file becomes a name in the Graph, and so none reaches a kernel."""

from __future__ import annotations

import json
from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fusec.errors import CompilerFault, FusecError, FusecTypeError, FusecValueError
from fusec.frontend.source import DIFFERENTIATING, ArrayType, Probes, Traced
from fusec.frontend.stored import FORMAT, VERSION
from fusec.ir.dtypes import BY_NAME, DType
from fusec.ir.expr import Apply, Const, Expr, Number, Var
from fusec.ir.graph import Affine, Gather, Index, Position, Put, Read, Scatter, Tensor
from fusec.ir.graph.builder import Check, GraphBuilder
from fusec.ir.graph.verifier import verify
from fusec.ir.operators import REDUCERS
from fusec.support.extrapolation import LEAST_SIZE, evaluate
from fusec.support.structures import tuple_of

T = TypeVar("T")


class StoredSource:
    """Takes only arrays, and gives a tuple of arrays."""

    def __init__(self, text: str) -> None:
        with reading():
            self._chain = json.loads(text)
            if not isinstance(self._chain, dict) or self._chain.get("format") != FORMAT:
                raise FusecValueError("this text is not one of fusec's stored chains")
            if (version := _of(int, self._chain["version"])) > VERSION:
                raise FusecValueError(
                    f"this stored chain has version {version} of the format, and this fusec reads up to {VERSION}: "
                    "upgrade fusec"
                )
            self.settings: Mapping[str, Any] = _of(dict, self._chain["settings"])
            """What the writer was given to keep."""

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        return args

    def steadiness(self, args: tuple[Any, ...]) -> Probes | None:
        return ()

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        arrays = [*arguments, *(outs or ())]
        with reading():
            variables = self._variables(arrays)
            stored = self._chain["for_gradients"] if DIFFERENTIATING.get() else "same"
            if stored is None:
                raise FusecTypeError("this chain was stored without gradients, since it could not be traced for them")
            traced = _Reader(variables).trace(self._chain["values"] if stored == "same" else stored, arrays)
            try:
                verify(traced.graph)
            except CompilerFault:
                if all(size >= LEAST_SIZE for size in variables):
                    raise
                raise _too_small(variables) from None
        return traced

    def _variables(self, arrays: Sequence[ArrayType]) -> list[int]:
        """Their values for these arrays, which must be ones that the chain was stored for."""
        types = [(BY_NAME[dtype], shape) for dtype, shape in self._chain["arguments"]]
        wanted = [f"{dtype} of rank {len(shape)}" for dtype, shape in types]
        if (given := [f"{each.dtype} of rank {len(each.shape)}" for each in arrays]) != wanted:
            raise FusecTypeError(f"this chain was stored for arrays of {', '.join(wanted)}, not {', '.join(given)}")
        variables = []
        for each in self._chain["variables"]:
            variables.append(size := _item(_item(arrays, each["argument"]).shape, each["axis"]))
            least, most = each["least"], each["most"]
            # Sizes of 0 and 1 are taken to be like any other, as they are in the frameworks' own stored programs.
            if (least > LEAST_SIZE and size < least) or (most is not None and size > most):
                raise FusecValueError(
                    f"this chain was stored for {f'{least} to {most}' if most else f'at least {least}'} elements "
                    f"along axis {each['axis']} of array {each['argument']}, not {size}"
                )
        for number, (array, (_, extents)) in enumerate(zip(arrays, types)):
            if array.shape != (shape := tuple([_whole(each, variables) for each in extents])):
                raise FusecValueError(f"array {number} of this stored chain needs shape {shape}, not {array.shape}")
        return variables


@contextmanager
def reading() -> Iterator[None]:
    """Turns whatever a damaged text causes into one clear error."""
    try:
        yield
    except (CompilerFault, ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        if isinstance(error, FusecError) and not isinstance(error, CompilerFault):
            raise
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise FusecValueError(f"this stored chain is damaged: {cause[:200]}") from None


class _Reader:
    def __init__(self, variables: Sequence[int]) -> None:
        self._variables, self._builder = variables, GraphBuilder()
        self._tensors: list[Tensor] = []
        self._indices: list[Index] = []
        self._numbers: dict[tuple[DType, str], Var] = {}

    def trace(self, stored: Any, arrays: Sequence[ArrayType]) -> Traced:
        feeds, builder, constants = tuple(stored["feeds"]), self._builder, dict[Tensor, np.ndarray]()
        self._tensors += [builder.array(*_item(arrays, position)) for position in feeds]
        for label, shape, data in stored["constants"]:
            values = np.frombuffer(b64decode(data, validate=True), BY_NAME[label].numpy).reshape(shape)
            tensor = Tensor(f"k{len(constants)}", BY_NAME[label], tuple(map(builder.size, values.shape)))
            constants[tensor] = values.copy()
            self._tensors.append(tensor)
        for op in stored["ops"]:
            self._tensors.append(self._op(op))
        graph = builder.finish([*map(self._tensor, stored["outputs"])])
        checks = tuple([Check(self._tensor(failed), _of(str, message)) for failed, message in stored["checks"]])
        if any(each.failed.dtype is not DType.BOOL or each.failed.shape for each in checks):
            raise ValueError("a check is not one bool")
        return Traced(
            replace(graph, inputs=(*graph.inputs, *constants)),
            feeds,
            structure=tuple_of(len(graph.outputs)),
            detached=frozenset(map(self._tensor, stored["detached"])),
            checks=checks,
            constants=constants,
        )

    def _tensor(self, number: Any) -> Tensor:
        return _item(self._tensors, number)

    def _op(self, op: Any) -> Tensor:
        extents = [_whole(each, self._variables) for each in (*op["free"], *op["summed"])]
        if any(extent < 0 for extent in extents):
            raise _too_small(self._variables)
        if op["reducer"] not in REDUCERS:
            raise KeyError(op["reducer"])
        self._indices, count = [*map(self._builder.index, extents)], len(op["free"])
        free, summed = self._indices[:count], self._indices[count:]
        return self._builder.define(free, self._node(op["body"]), summed, op["reducer"], _of(bool, op["is_named"]))

    def _nodes(self, nodes: Any) -> tuple[Expr, ...]:
        return (*map(self._node, nodes),)

    def _node(self, node: Any) -> Expr:
        """The verifier checks the operators and the types."""
        match node:
            case ["read", tensor, subscripts]:
                return Read(self._tensor(tensor), (*map(self._affine, subscripts),))
            case ["gather", tensor, subscripts]:
                return Gather(self._tensor(tensor), self._nodes(subscripts))
            case ["position", at]:
                return Position(self._affine(at))
            case ["apply", str(operator), dtype, arguments]:
                return Apply(operator, self._nodes(arguments), BY_NAME[dtype])
            case ["const", dtype, value] if not isinstance(value, list):
                return Const(self._value(value, BY_NAME[dtype]), BY_NAME[dtype])
            case ["const" | "number", dtype, value]:
                if (key := (BY_NAME[dtype], repr(value))) not in self._numbers:
                    self._numbers[key] = self._builder.number(self._value(value, key[0]), key[0])
                return self._numbers[key]
            case ["scatter", value, keys, places]:
                return Scatter(self._node(value), self._nodes(keys), self._nodes(places))
            case ["put", value, keys, places, rest]:
                return Put(self._node(value), self._nodes(keys), self._nodes(places), self._node(rest))
        raise ValueError(f"{node} is no node")

    def _affine(self, at: Any) -> Affine:
        offset, terms = at
        parts = [Affine.of(_item(self._indices, index)) * _whole(factor, self._variables) for index, factor in terms]
        return sum(parts, Affine.of(_whole(offset, self._variables)))

    def _value(self, stored: Any, dtype: DType) -> Number:
        if dtype is DType.BOOL:
            return _of(bool, stored)
        if isinstance(stored, str) and dtype.kind in "fc":
            return float(stored) if dtype.kind == "f" else complex(stored)
        value = _whole(stored, self._variables)
        if value < 0 <= _whole(stored, [max(size, LEAST_SIZE) for size in self._variables]):
            raise _too_small(self._variables)  # a count, such as a variance's divisor, would have stopped at 0
        if dtype.kind in "iu":
            dtype.numpy.type(value)  # which raises if it does not fit
        return Const(value, dtype).value


def _too_small(variables: Sequence[int]) -> Exception:
    if (least := min(variables, default=LEAST_SIZE)) >= LEAST_SIZE:
        return ValueError("an extent is negative")
    return FusecValueError(f"this stored chain cannot be run with a size of {least}: store it again for that size")


def _whole(stored: Any, variables: Sequence[int]) -> int:
    if not isinstance(stored, list):
        return _of(int, stored)
    for factor, *numbers in stored:
        _of(int, factor), [_item(variables, each) for each in numbers]
    return evaluate(stored, variables)


def _item(items: Sequence[T], number: Any) -> T:
    if not 0 <= _of(int, number) < len(items):
        raise ValueError(f"the number {number} refers to nothing")
    return items[number]


def _of(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise ValueError(f"{value!r} is not of type {kind.__name__}")
    return value
