"""The state of the trace in progress."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from enum import Enum
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import as_dtype
from fusec.frontend.einsum.subscripts import MAX_RANK
from fusec.frontend.operands import ZERO, Operand, axes, binding
from fusec.frontend.source import SHARDS
from fusec.frontend.tracing.divisions import NumberStep
from fusec.frontend.tracing.settling import with_known_firsts
from fusec.frontend.tracing.stacks import StackReader
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, Number, Var, cast, walk
from fusec.ir.graph import Affine, Gather, Graph, Index, Read, Tensor, indices_in
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.picks import Pick, Picked, Window
from fusec.support.terms import Term

MAX_STEPS = 20_000

Body = Callable[[Sequence[Affine]], Expr]
"""An array's element, given its subscripts."""


def check_rank(shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK:
        raise FusecValueError(f"the result would have {len(shape)} dimensions; the limit is {MAX_RANK}")


class Constants(Enum):
    """What a function gets for an array that a library computes from plain numbers."""

    BY_LENGTH = "a traced array for a long run of evenly spaced numbers, and else the library's own"
    TRACED = "a traced array"
    REAL = "the library's own array"


class Recording:
    """The Graph that a trace has built so far, and what it has learnt about the function's arguments."""

    def __init__(self, array_type: type, made_as: Constants) -> None:
        self.made_as = made_as
        self.untried: set[Constants] = set()
        """The other ways to make constants that would have changed what the function got."""
        self.is_torch = array_type.__module__ == "torch"
        """Whether the arrays are PyTorch's, some of whose methods have NumPy's names and other meanings."""
        self.builder = GraphBuilder(is_sharded=SHARDS.get() is not None, locate=StackReader())
        self.feeds: list[int] = []
        self.pinned: set[int] = set()
        self.detached: set[Tensor] = set()
        self.constants: dict[Tensor, np.ndarray] = {}
        self.has_gradients, self._last_switch = True, 0
        self.lent: list[tuple[np.ndarray, bytes]] = []
        """The values of traced arrays that libraries have been given, each with the bytes that it had then."""
        self.number_steps: list[NumberStep] = []
        self.scalar_names: dict[int, str] = {}
        """The user's way to each number argument, by its position."""
        self.picks: list[Pick] = []
        self.comparisons: dict[Term, bool] = {}
        self.windows: dict[Tensor, Window] = {}
        self.sealed: dict[Tensor, int] = {}
        """The inputs that may have a Seal, each with the read that found it."""
        self.arguments: list[Any] = []
        """The Buffers of the arrays from outside."""
        self.writes: list[tuple[Any, Operand]] = []
        """Each write to one of those, in order: the Buffer, and all its elements afterwards."""
        self.protection: str | None = None
        """The reason why none of them may be written now, if there is one."""
        self._firsts: dict[Var, int] = {}
        self._scalars: dict[int, Var] = {}
        self._varying: set[Tensor | Expr] = set()
        self._examined = 0

    def array_input(self, position: int, dtype: DType, shape: Sequence[int], name: str = "") -> Operand:
        """The name is the user's way to the array, such as `eris.ovov`."""
        self.feeds.append(position)
        tensor = self.builder.array(dtype, shape)
        self.builder.names[tensor.name] = name
        return Operand.of(tensor, self.builder)

    def scalar_input(self, position: int, dtype: DType) -> Expr:
        if position not in self._scalars:
            self.feeds.append(position)
            self._scalars[position] = self.builder.scalar(dtype.arithmetic)
            self.builder.names[self._scalars[position].name] = self.scalar_names.get(position, "")
        return cast(self._scalars[position], dtype)

    def add_pick(self, pick: Pick) -> int:
        """Each call will test the pick's length. Gives its number, which equal picks share."""
        if pick not in self.picks:
            self.picks.append(pick)
        return self.picks.index(pick)

    def first_input(self, number: int) -> Var:
        """The first position of a pick, as a scalar input."""
        self._firsts[first := Var(f"p{number}", DType.INT64)] = number
        self._varying.add(first)
        return first

    def window(self, moving: Read, shape: Sequence[int]) -> Read | None:
        """A view whose subscripts have the first positions of picks, as a view of a window.

        Gives None unless it is a view of an argument. Views that differ only in the order of their axes share a window.
        """
        if outer := self.windows.get(moving.tensor):
            position, at = outer.position, binding(moving.subscripts)
            subscripts = [each.substitute(at) for each in outer.subscripts]
        elif moving.tensor in self.builder.inputs:
            position, subscripts = self.feeds[self.builder.inputs.index(moving.tensor)], [*moving.subscripts]
        else:
            return None
        extents: dict[Index, int] = {axis.terms[0][0]: extent for axis, extent in zip(axes(len(shape)), shape)}
        used = [index for each in subscripts for index, _ in each.terms if extents.get(index, 1) > 1]
        kept = [*dict.fromkeys(used)]
        renamed = dict.fromkeys(extents, ZERO) | dict(zip(kept, axes(len(kept))))
        window = Window(position, tuple(extents)[: len(kept)], tuple([each.substitute(renamed) for each in subscripts]))
        return Read(self._window_input(window, moving.tensor, [extents[i] for i in kept]), (*map(Affine.of, kept),))

    def _window_input(self, window: Window, whole: Tensor, shape: Sequence[int]) -> Tensor:
        for tensor, known in self.windows.items():
            if known == window and self.builder.shape(tensor) == tuple(shape):
                return tensor
        tensor = Tensor(f"w{len(self.windows)}", whole.dtype, tuple(map(self.builder.size, shape)))
        self.windows[tensor] = window
        self._varying.add(tensor)
        if name := self.builder.names.get(whole.name):
            self.builder.names[tensor.name] = name
        return tensor

    def constant(self, values: np.ndarray) -> Operand:
        """An array whose present values go along with the trace."""
        tensor = Tensor(f"k{len(self.constants)}", as_dtype(values.dtype), tuple(map(self.builder.size, values.shape)))
        self.constants[tensor] = np.array(values, order="C")
        return Operand.of(tensor, self.builder)

    def check_lent(self) -> None:
        """Raises if one of the lent arrays has been written, since that would not reach the traced array."""
        if any(values.tobytes() != before for values, before in self.lent):
            raise FusecTypeError("a library has changed an array in place, which cannot be traced: give it a copy")

    @property
    def picked(self) -> Picked:
        return Picked(tuple(self.picks), self.windows, self._firsts, tuple(self.comparisons.items()))

    def finish(self, outputs: Sequence[Tensor]) -> Graph:
        graph = self.builder.finish(outputs)
        picks = {first: self.picks[number] for first, number in self._firsts.items()}
        if known := {first: pick.example for first, pick in picks.items() if self.pinned.issuperset(pick.positions)}:
            graph = with_known_firsts(graph, known)
        return replace(graph, inputs=(*graph.inputs, *self.windows, *self._firsts, *self.constants))

    def number(self, value: Number, dtype: DType) -> Expr:
        """The number as an expression.

        It may come from a shape or a pinned argument, so only the commonest are compiled in.
        """
        try:
            with np.errstate(all="ignore"):
                value = dtype.arithmetic.numpy.type(value).item()
        except OverflowError:
            raise FusecValueError(f"the number {value} does not fit {dtype}") from None
        is_structural = value in (0, 1, -1, 2)
        return cast((Const if is_structural else self.builder.number)(value, dtype.arithmetic), dtype)

    def define(self, shape: Sequence[int], body: Body, summed: Sequence[int] = (), reducer: str = "add") -> Operand:
        """Defines one Op, in which the axes `summed` of `shape` are reduced."""
        check_rank(shape)
        indices = [self.builder.index(extent) for extent in shape]
        free = [index for axis, index in enumerate(indices) if axis not in summed]
        element = body([Affine.of(index) for index in indices])
        result = self.operand(self.builder.define(free, element, [indices[axis] for axis in summed], reducer))
        if not self.builder.is_sharded:
            return result
        # An axis that keepdims has left must not line up with a shard whose length happens to be 1.
        used = indices_in(element)
        at = [axis if n != 1 or index in used else ZERO for axis, n, index in zip(axes(len(free)), result.shape, free)]
        return Operand(result.at(at), result.shape)

    def operand(self, tensor: Tensor) -> Operand:
        """A tensor that has just been defined."""
        if len(self.builder.ops) > MAX_STEPS:
            raise FusecValueError(f"the function has more than {MAX_STEPS} array operations, which is the limit")
        return Operand.of(tensor, self.builder)

    def copied(self, operand: Operand) -> Tensor:
        self.define(operand.shape, operand.at)
        return self.builder.ops[-1].out

    def stored(self, operand: Operand) -> Tensor:
        """A tensor that holds `operand` and nothing else."""
        match operand.element:
            case Read(tensor, at) if at == axes(len(operand.shape)) and self.builder.shape(tensor) == operand.shape:
                return tensor
        return self.copied(operand)

    def is_known(self, operand: Operand) -> bool:
        """Whether its values depend on no argument. A sharded sum may depend on those of other ranks."""
        self._varying.update(self.builder.inputs)
        for op in self.builder.ops[self._examined :]:
            if self._varies(op.body):
                self._varying.add(op.out)
        self._examined = len(self.builder.ops)
        return not (self.builder.is_sharded or self._varies(operand.element))

    def _varies(self, value: Expr) -> bool:
        return any((node.tensor if isinstance(node, Read | Gather) else node) in self._varying for node in walk(value))

    def lined_up(self, operand: Operand, model: Operand) -> Operand:
        """An operand of the model's shape, which is then sharded like it."""
        if not self.builder.is_sharded:
            return operand
        self.builder.line_up(tensor := self.copied(operand), self.stored(model))
        return self.operand(tensor)

    @contextmanager
    def gradients(self, are_on: bool) -> Iterator[None]:
        """Turns gradients on or off for the Ops that are defined inside it."""
        were_on = self.has_gradients
        self._switch_gradients(are_on)
        try:
            yield
        finally:
            self._switch_gradients(were_on)

    def detach(self, operand: Operand) -> Operand:
        with self.gradients(False):
            return self.operand(self.copied(operand))

    def _switch_gradients(self, are_on: bool) -> None:
        if not self.has_gradients:
            self.detached.update(op.out for op in self.builder.ops[self._last_switch :])
        self.has_gradients, self._last_switch = are_on, len(self.builder.ops)


RECORDING: ContextVar[Recording] = ContextVar("recording")


def recording() -> Recording:
    try:
        return RECORDING.get()
    except LookupError:
        raise FusecTypeError("a traced array was used outside its fused function, or in another thread") from None
