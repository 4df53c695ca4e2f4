"""What the runtime asks of a front end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import field, replace
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusec.errors import FusecValueError
from fusec.ir.dtypes import DType
from fusec.ir.graph import Graph, Tensor
from fusec.ir.graph.builder import Check
from fusec.ir.graph.picks import Picked, Store
from fusec.ir.nodes import value_class
from fusec.support.scripts import Script
from fusec.support.structures import ARRAY, Structure, tuple_of
from fusec.support.terms import Term, moved, positions_in, value_of

Probe = Callable[[Script], Sequence[str]]
"""Emits a test of a warm call: lines that return None unless it passes. They have its positional `arguments`."""
Probes = Sequence[Probe]

SHARDS: ContextVar[tuple[object, str] | None] = ContextVar("shards", default=None)
"""While a chain is traced for one rank's shards: the group of ranks, and the index."""

DIFFERENTIATING: ContextVar[bool] = ContextVar("differentiating", default=False)
"""Whether a chain is traced for its gradients. A step with a kink or a guard then takes a longer way to its values."""

DERIVATIVES: ContextVar[int] = ContextVar("derivatives", default=0)
"""How many derivatives will be taken of it, one after the other. Each enters `differentiating` once."""


@contextmanager
def derivatives(count: int) -> Iterator[None]:
    """So many derivatives will be taken of what is traced inside it."""
    token, counted = DIFFERENTIATING.set(count > 0), DERIVATIVES.set(count)
    try:
        yield
    finally:
        DERIVATIVES.reset(counted)
        DIFFERENTIATING.reset(token)


def differentiating() -> AbstractContextManager[None]:
    return derivatives(DERIVATIVES.get() + 1)


class ArrayType(NamedTuple):
    """All that a front end learns of an array argument."""

    dtype: DType
    shape: tuple[int, ...]


class Overlap(NamedTuple):
    """How an argument lies in the memory of one that the function writes to. All distances count bytes."""

    offset: int
    """From the written argument's address to the other's."""
    written_strides: tuple[int, ...]
    strides: tuple[int, ...]
    is_encoded_alike: bool
    """Whether the same bytes are the same value in both."""


OVERLAPS: ContextVar[Mapping[tuple[int, int], Overlap]] = ContextVar("overlaps", default=MappingProxyType({}))
"""While a chain is traced for arguments that share memory: by the position of a written one, and that of another."""


def are_nested(strides: Sequence[int], shape: Sequence[int], itemsize: int) -> bool:
    """Whether each axis steps over all the faster ones, as in any slice or transpose of a dense array."""
    span = itemsize
    for stride, extent in sorted(zip(map(abs, strides), shape)):
        if extent > 1 and stride < span:
            return False
        span += stride * max(extent - 1, 0)
    return True


class Target(NamedTuple):
    """An array that a call writes to, as an error speaks of it."""

    name: str = "out"
    before: str = ""
    after: str = ""
    """The words around the cause, which show the user's line that first writes to it."""

    def refusal(self, cause: str) -> FusecValueError:
        """The cause has `{}` for the name."""
        return FusecValueError(f"{self.before}{cause.format(self.name)}{self.after}")


class Write(NamedTuple):
    """What a function does to one of its arguments."""

    position: int
    whole: Tensor
    """The whole argument afterwards. It is computed only by a call that stores nothing."""
    is_tracked: bool
    """Whether it was written while gradients were on."""
    target: Target


@value_class
class Traced:
    graph: Graph
    feeds: tuple[int, ...]
    """For each input of the graph, the position of the argument that supplies it. The `out` arrays count as
    further arguments."""
    pinned: tuple[int, ...] = ()
    """The positions of the scalar arguments whose values shaped the graph: another value needs another trace."""
    structure: Structure = field(default=ARRAY, compare=False)
    """What a call gives, in which the graph's outputs that are not stored are the arrays."""
    detached: frozenset[Tensor] = frozenset()
    """No gradient passes through these."""
    checks: tuple[Check, ...] = ()
    """The checks of subscripts, whose Ops are in the graph. A call raises if one of them fails."""
    constants: Mapping[Tensor, np.ndarray] = field(default_factory=dict, compare=False)
    """The graph's last inputs, which no argument feeds, with their values in C order."""
    numbers: tuple[Term, ...] = ()
    """The results that the host gives: numbers that depend on the arguments, and written arguments themselves."""
    picked: Picked = field(default=Picked(), compare=False)
    """Its windows, and then its scalars, are the graph's inputs between those that are fed and the constants."""
    stores: tuple[Store, ...] = ()
    """The outputs that go into arguments. All inputs have the values from before the call."""
    writes: tuple[Write, ...] = field(default=(), compare=False)
    """The arguments that a function changes. The stores of a front end are theirs, and are its last outputs."""
    tables: Mapping[Tensor, Any] = field(default_factory=dict, compare=False)
    """The runtime's inversions of sealed arrays, which are the inputs after the constants, and its checks of them."""

    @property
    def host_reads(self) -> list[int]:
        """The positions of the numbers that a call computes with on the host."""
        return [position for term in self.numbers for position in positions_in(term)] + self.picked.positions

    def inputs(self, arguments: Sequence[Any]) -> list[Any]:
        """The value of each of the graph's inputs, given NumPy's or CuPy's arrays. Bound calls copy nothing."""
        picks, windows, scalars, _ = self.picked
        firsts = [pick.first(arguments) for pick in picks]
        parts = [each.elements(arguments[each.position], self.graph.shape(w), firsts) for w, each in windows.items()]
        fed = [arguments[position] for position in self.feeds]
        return [*fed, *parts, *[firsts[number] for number in scalars.values()], *self.constants.values()]

    def results(self, arrays: Iterable[Any], arguments: Sequence[Any]) -> Any:
        """What the call with these arguments gives, if the graph has given these arrays."""
        return self.structure.around(arrays, [value_of(term, arguments) for term in self.numbers])

    def moved(self, place_of: Callable[[int], int]) -> Traced:
        """The same trace, for a call that has its arguments in other places."""
        feeds, pinned = tuple(map(place_of, self.feeds)), tuple(map(place_of, self.pinned))
        numbers = tuple([moved(each, place_of) for each in self.numbers])
        stores = tuple([each._replace(position=place_of(each.position)) for each in self.stores])
        writes = tuple([each._replace(position=place_of(each.position)) for each in self.writes])
        picked = self.picked.moved(place_of)
        return replace(self, feeds=feeds, pinned=pinned, numbers=numbers, picked=picked, stores=stores, writes=writes)

    def without_stores(self) -> Traced:
        """A trace that changes nothing. It gives a tuple of this one's arrays, and then of each written argument."""
        results = self.graph.outputs[: len(self.graph.outputs) - len(self.stores)]
        graph = replace(self.graph, outputs=(*results, *[each.whole for each in self.writes]))
        return replace(self, graph=graph, structure=tuple_of(len(graph.outputs)), numbers=(), stores=(), writes=())


class Source(Protocol):
    """A chain, written in any of the three ways."""

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """One call's arguments as a flat sequence. It runs on every call, so it must be quick for a known one."""

    def steadiness(self, args: tuple[Any, ...]) -> Probes | None:
        """The tests that let a later call with positional arguments of these types skip `arguments`.

        It follows a call of `arguments`, and gives None if that adds anything to them that can change.
        """

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        """The graph for these arguments, in which each array has been replaced by its ArrayType.

        Python and NumPy scalars come as they are, and share a trace with others of their type unless pinned.
        Anything else comes as it is too, and shares a trace with equal values.
        """
