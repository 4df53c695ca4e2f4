"""A Graph as the Python that a user of an array library would write: einsums, views and arithmetic, step by step.

It is source text and not an interpreter, so that an eager peer pays for nothing but its own calls. Every name in the
text is made by fusec.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from string import ascii_letters
from types import ModuleType
from typing import Any

import numpy as np

from fusec.benchmarking.dialects import Skipped, function_of
from fusec.benchmarking.paths import Paths, cheapest
from fusec.benchmarking.workloads import Chain
from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Expr, Var, factors_of, walk
from fusec.ir.graph import Gather, Graph, Index, Op, Position, Put, Read, Scatter, Tensor, accesses, indices_in
from fusec.ir.graph.evaluate import value_of

_SIGNS = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "//", "remainder": "%"},
    **{"power": "**", "less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!=", "negative": "-"},
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "invert": "~"},
    **{"left_shift": "<<", "right_shift": ">>"},
}
_REDUCTIONS = {"multiply": "prod", "maximum": "amax", "minimum": "amin"}
# A step with more characters than this gets a name, since Python's parser limits how deeply parentheses may nest.
_LONGEST_INLINED = 400
_SAMPLES = 1000


class Transcript:
    """The source of one chain. `scalars` has the inputs' values. It raises Skipped if no such source exists."""

    def __init__(self, graph: Graph, scalars: Mapping[Var, Any]) -> None:
        self.paths: Paths = {}
        self.flops = 0
        self.constants: list[np.ndarray] = []
        """The chain takes these after the graph's arrays."""
        self.half = _half_type(graph)
        """If arrays and results are all of one half type, peers compute in that, or in float32 as they prefer."""
        self._graph, given = graph, {**graph.numbers, **scalars}
        self._scalars = {each.name: np.asarray(value).astype(each.dtype.numpy) for each, value in given.items()}
        self._functions: set[str] = set()
        self._numbers: dict[str, Any] = {}
        self._dtypes: set[str] = set()
        self._inlined: dict[Tensor, str] = {}
        uses = Counter(access.tensor for op in graph.ops for access in accesses(op.body))
        lines = []
        for op in graph.ops:
            text = self._op(op)
            # An unnamed temporary is freed at once, and NumPy may reuse it.
            if uses[op.out] == 1 and op.out not in graph.outputs and len(text) < _LONGEST_INLINED:
                self._inlined[op.out] = text
            else:
                lines.append(f"{op.out.name} = {text}")
        arrays = [each.name for each in graph.inputs if isinstance(each, Tensor)]
        parameters = ["einsum", *arrays, *(f"constant{number}" for number in range(len(self.constants)))]
        lines.append(f"return {', '.join(tensor.name for tensor in graph.outputs)}")
        self.text = "\n    ".join([f"def chain({', '.join(parameters)}):", *lines])

    def chain(self, xp: ModuleType, dtypes: Mapping[str, str]) -> Chain:
        """The source as a function for one library. A cast to a key of `dtypes` becomes a cast to its value."""
        names = {name: function_of(xp, name) for name in self._functions} | self._numbers
        names |= {name: dtypes.get(name, name) for name in self._dtypes}
        exec(self.text, names)
        return names["chain"]

    def _op(self, op: Op) -> str:
        if isinstance(op.body, Scatter | Put):
            raise Skipped("the chain writes at computed subscripts, which einsums and views cannot spell")
        frame, present = op.indices, indices_in(op.body)
        if op.summed and op.reducer == "add" and set(frame) <= set(present):
            text = self._contraction(op)
        else:
            text = self._array(op.body, frame)
            if set(frame) - set(present):
                text = self._call("broadcast_to", text, self._shape(frame))
            if op.summed and op.reducer == "add":
                text = self._einsum([text], [frame], op.free, op.out.dtype)
            elif op.summed:
                text = self._call(_REDUCTIONS[op.reducer], text, tuple(range(len(op.free), len(frame))))
            elif op.out in self._graph.outputs and (set(frame) - set(present) or not isinstance(op.body, Apply)):
                text = self._call("copy", text)  # it would be a view, where fusec writes a fresh array
        # Libraries differ in how far they widen a sum of integers.
        return self._cast(text, op.out.dtype) if op.summed and op.out.dtype.kind in "biu" else text

    def _contraction(self, op: Op) -> str:
        arrays = list(filter(indices_in, factors := factors_of(op.body)))
        frames = list(map(indices_in, arrays))
        text = self._einsum(list(map(self._value, arrays, frames)), frames, op.free, op.out.dtype)
        scales = [self._value(factor, ()) for factor in factors if not indices_in(factor)]
        return f"({text} * ({' * '.join(scales)}))" if scales else text

    def _einsum(self, texts: list[str], frames: Sequence[Sequence[Index]], free: Sequence[Index], dtype: DType) -> str:
        subscripts = _subscripts(frames, free)
        while subscripts in self.paths:  # peers plan once for each string, and these operands may differ
            subscripts += " "
        self.paths[subscripts], found = cheapest(subscripts.rstrip(), list(map(self._shape, frames)))
        self.flops += int(found.opt_cost) * (4 if dtype.kind == "c" else 1)
        return f"einsum({subscripts!r}, {', '.join(texts)})"

    def _array(self, expr: Expr, frame: Sequence[Index]) -> str:
        """Emits the expression as an array, for a place where a Python number will not do."""
        if not _is_number(expr):
            return self._value(expr, frame)
        return self._constant(value_of(expr, {}, self._scalars))

    def _value(self, expr: Expr, frame: Sequence[Index]) -> str:
        """Emits the expression so that it broadcasts against an array with an axis for each index of `frame`."""
        if _is_number(expr):
            self._numbers[name := f"number{len(self._numbers)}"] = value_of(expr, {}, self._scalars).item()
            return name
        match expr:
            case Read() | Gather():
                return self._aligned(*self._view(expr), frame)
            case Position(at):
                axes = {index: self._constant(np.arange(*self._shape([index])) * step) for index, step in at.terms}
                return f"({' + '.join(self._aligned(axes[index], [index], frame) for index in axes)} + {at.offset})"
            case Apply("cast", (argument,), dtype):
                is_idle = {argument.dtype, dtype} == {self.half, DType.FLOAT32}
                return self._value(argument, frame) if is_idle else self._cast(self._value(argument, frame), dtype)
            case Apply(operator, arguments) if operator in _SIGNS:
                *left, right = (self._value(argument, frame) for argument in arguments)
                return f"({''.join(left)} {_SIGNS[operator]} {right})"
            case Apply(operator, arguments):
                return self._call(operator, *(self._array(argument, frame) for argument in arguments))
        raise TypeError(expr)

    def _view(self, access: Read | Gather) -> tuple[str, list[Index]]:
        """Emits a view of the tensor, and gives the index along each of its axes."""
        text = self._inlined.get(access.tensor, access.tensor.name)
        if isinstance(access, Gather) or any(len(at.terms) > 1 for at in access.subscripts):
            axes = self._axes_of_reshape(access)
            return self._call("reshape", text, self._shape(axes)), axes
        keys, axes = [], []
        for axis, (at, extent) in enumerate(zip(access.subscripts, self._graph.shape(access.tensor))):
            if not at.terms:
                keys.append(str(at.offset))
                continue
            ((index, step),), start = at.terms, at.offset
            if step < 0:  # PyTorch has no such slice
                text, start, step = self._call("flip", text, (axis,)), extent - 1 - start, -step
            count = self._graph.extents[index.size]
            keys.append(":" if count == extent else f"{start}:{start + count * step}:{step}")
            axes.append(index)
        text += f"[{', '.join(keys)}]" if set(keys) - {":"} else ""
        distinct = list(dict.fromkeys(axes))
        return text if distinct == axes else self._call("diagonal", repr(_subscripts([axes], distinct)), text), distinct

    def _axes_of_reshape(self, access: Read | Gather) -> list[Index]:
        """The indices that count through the tensor in C order, as far as a sample of its elements shows."""
        subscripts = list(map(Position, access.subscripts)) if isinstance(access, Read) else access.subscripts
        shape, indices = self._graph.shape(access.tensor), indices_in(access)

        def offset(grid: Mapping[Index, Any]) -> Any:
            values = [value_of(at, grid, self._scalars) for at in subscripts]
            return sum(value * prod(shape[axis + 1 :]) for axis, value in enumerate(values))

        if len(list(accesses(access))) == 1 and indices and prod(self._shape(indices)) == prod(shape) > 0:
            axes = sorted(indices, key=lambda index: -offset({each: int(each == index) for each in indices}))
            places = np.random.default_rng(0).integers(prod(shape), size=_SAMPLES)
            if np.array_equal(offset(dict(zip(axes, np.unravel_index(places, self._shape(axes))))), places):
                return axes
        raise Skipped("the chain reads windows or computed subscripts, which einsums and views cannot spell")

    def _aligned(self, text: str, axes: list[Index], frame: Sequence[Index]) -> str:
        order = tuple(axes.index(index) for index in frame if index in axes)
        if list(order) != sorted(order):
            text = self._call("transpose", text, order)
        keys = [":" if index in axes else "None" for index in frame]
        return f"{text}[{', '.join(keys)}]" if "None" in keys[len(keys) - len(axes) :] else text

    def _constant(self, array: np.ndarray) -> str:
        self.constants.append(array)
        text = f"constant{len(self.constants) - 1}"
        return self._cast(text, DType.FLOAT32) if self.half and array.dtype == np.float32 else text

    def _cast(self, text: str, dtype: DType) -> str:
        self._dtypes.add(dtype.label)
        return self._call("cast", text, dtype.label)

    def _call(self, function: str, *arguments: object) -> str:
        self._functions.add(function)
        return f"{function}({', '.join(map(str, arguments))})"

    def _shape(self, indices: Sequence[Index]) -> tuple[int, ...]:
        return tuple(self._graph.extents[index.size] for index in indices)


def _is_number(expr: Expr) -> bool:
    return not indices_in(expr) and not any(isinstance(node, Read | Gather) for node in walk(expr))


def _half_type(graph: Graph) -> DType | None:
    inputs = [each for each in graph.inputs if isinstance(each, Tensor) and each.dtype.kind in "fc"]
    first, *others = {tensor.dtype for tensor in (*inputs, *graph.outputs)}
    return first if first.is_half and not others else None


def _subscripts(frames: Sequence[Sequence[Index]], free: Sequence[Index]) -> str:
    indices = dict.fromkeys(index for frame in frames for index in frame)
    if len(indices) > len(ascii_letters):
        raise Skipped(f"a product has {len(indices)} indices, and einsum has only {len(ascii_letters)} letters")
    letters = dict(zip(indices, ascii_letters))
    *inputs, output = ("".join(letters[index] for index in frame) for frame in (*frames, free))
    return f"{','.join(inputs)}->{output}"
