"""A chain as the parameter of a primitive. JAX compares parameters to find its executables, so it is a value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import jax

from fusec.errors import FusecError, FusecValueError
from fusec.frontend.casting import as_dtype, convert
from fusec.frontend.source import DIFFERENTIATING, ArrayType, Probes, Source, Traced
from fusec.ir.expr import Var
from fusec.ir.graph import Tensor, read
from fusec.ir.graph.builder import GraphBuilder
from fusec.runtime.execute.scalars import converter
from fusec.runtime.options import Options
from fusec.support.structures import ARRAY, Nest


@dataclass(frozen=True)
class Chain:
    """Its source takes only arrays."""

    source: Source
    options: Options

    def derived(self, source: Source) -> Chain:
        return Chain(source, self.options.for_gradients)

    def trace(self, arrays: Sequence[Any]) -> Traced:
        """The trace for arrays, tracers or abstract values."""
        return _trace(self, tuple(map(type_of, arrays)))

    def __repr__(self) -> str:
        return type(self.source).__name__


@lru_cache(maxsize=256)
def _trace(chain: Chain, types: tuple[ArrayType, ...]) -> Traced:
    with _differentiating(False):
        return chain.source.trace(types, None)


def type_of(array: Any) -> ArrayType:
    return ArrayType(as_dtype(array.dtype), tuple(array.shape))


@dataclass(frozen=True)
class Snapshot:
    """A Source for arrays of one set of types. It runs none of the user's code, which may have changed since."""

    key: tuple[Any, ...]
    plain: Traced = field(compare=False)
    differentiable: Traced | FusecError = field(compare=False)

    @staticmethod
    def of(source: Source, arguments: Sequence[Any], may_vary: bool = True) -> Snapshot:
        """It takes the arguments that are ArrayTypes, and holds the others. Constants need no derivatives."""

        def traced(is_for_gradients: bool) -> Traced:
            with _differentiating(is_for_gradients):
                return _canonical(_closed(source.trace(arguments, None), arguments))

        plain = traced(False)
        if not may_vary:
            return Snapshot(_key(plain), plain, FusecValueError("this call of fusec was traced for constants"))
        try:
            differentiable = traced(True)
        except FusecError as refusal:  # it matters only if a derivative is asked for
            return Snapshot(_key(plain), plain, refusal.with_traceback(None))
        return Snapshot((*_key(plain), *_key(differentiable)), plain, differentiable)

    def giving(self, tree: Any) -> Snapshot:
        """The same, with its results in one of JAX's trees."""
        structure = Nest(partial(jax.tree.unflatten, tree), [ARRAY] * tree.num_leaves)
        return replace(self, key=(*self.key, tree), plain=replace(self.plain, structure=structure))

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        return args

    def steadiness(self, args: tuple[Any, ...]) -> Probes | None:
        return ()

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        if not DIFFERENTIATING.get():
            return self.plain
        if isinstance(self.differentiable, FusecError):
            raise self.differentiable
        return self.differentiable


@contextmanager
def _differentiating(is_on: bool) -> Iterator[None]:
    """A rule of JAX's may run in the middle of another chain's trace, in either mode."""
    token = DIFFERENTIATING.set(is_on)
    try:
        yield
    finally:
        DIFFERENTIATING.reset(token)


def _closed(traced: Traced, arguments: Sequence[Any]) -> Traced:
    """The trace with its scalars' values in the graph, and with positions that count only the arrays."""
    graph, arrays = traced.graph, [at for at, each in enumerate(arguments) if isinstance(each, ArrayType)]
    fed = dict(zip(graph.inputs, traced.feeds))
    numbers = {each: converter(each.dtype)(arguments[at]) for each, at in fed.items() if isinstance(each, Var)}
    inputs = tuple([each for each in graph.inputs if each not in numbers])
    graph = replace(graph, inputs=inputs, numbers={**graph.numbers, **numbers})
    feeds = tuple([arrays.index(fed[each]) for each in inputs if each in fed])
    return replace(traced, graph=graph, feeds=feeds, pinned=())


def _canonical(traced: Traced) -> Traced:
    """Without `jax_enable_x64`, no result has 64 bits."""
    graph = traced.graph
    builder = GraphBuilder.rewriting(graph, "narrow")

    def narrowed(result: Tensor) -> Tensor:
        if (dtype := as_dtype(jax.dtypes.canonicalize_dtype(result.dtype.numpy))) is result.dtype:
            return result
        free = [builder.index(extent) for extent in graph.shape(result)]
        return builder.define(free, convert(read(result, *free), dtype))

    outputs = tuple(map(narrowed, graph.outputs))
    graph = replace(graph, ops=(*graph.ops, *builder.ops), outputs=outputs, extents=builder.extents)
    return replace(traced, graph=graph)


def _key(traced: Traced) -> tuple[Any, ...]:
    graph, constants = traced.graph, [each.tobytes() for each in traced.constants.values()]
    # As text, 0.0 differs from -0.0, and NaN equals NaN.
    tables = *graph.extents.items(), *map(repr, graph.numbers.items()), *constants
    return graph.inputs, graph.ops, graph.outputs, traced.feeds, traced.detached, traced.checks, tables
