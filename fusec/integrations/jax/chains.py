"""A chain as the parameter of a primitive. JAX compares parameters to find its executables, so it is a value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax

from fusec.errors import FusecError
from fusec.frontend.casting import as_dtype, convert
from fusec.frontend.source import DIFFERENTIATING, ArrayType, Probes, Source, Traced, derivatives
from fusec.ir.expr import Var
from fusec.ir.graph import Tensor, read
from fusec.ir.graph.builder import GraphBuilder
from fusec.runtime.execute.scalars import converter
from fusec.runtime.options import Options
from fusec.support.structures import ARRAY, Nest


@dataclass(frozen=True)
class Chain:
    """A Source that takes only arrays, with its trace for those of one call. Equal chains run the same kernels."""

    source: Source = field(compare=False)
    traced: Traced = field(compare=False)
    options: Options
    key: tuple[Any, ...]

    @staticmethod
    def of(source: Source, options: Options, arrays: Sequence[Any]) -> Chain:
        with derivatives(0):  # a rule of JAX's may run in the middle of another chain's trace
            traced = source.trace([*map(type_of, arrays)], None)
        return Chain(source, traced, options, _key(traced))

    def giving(self, tree: Any) -> Chain:
        """The same, with its results in one of JAX's trees."""
        structure = Nest(partial(jax.tree.unflatten, tree), [ARRAY] * tree.num_leaves)
        return replace(self, key=(*self.key, tree), traced=replace(self.traced, structure=structure))

    def __repr__(self) -> str:
        return type(self.source).__name__


def type_of(array: Any) -> ArrayType:
    return ArrayType(as_dtype(array.dtype), tuple(array.shape))


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A Source for arrays of one set of types. It runs none of the user's code, which may have changed since."""

    plain: Traced
    differentiable: Traced | FusecError

    @staticmethod
    def of(source: Source, arguments: Sequence[Any]) -> Snapshot:
        """It takes the arguments that are ArrayTypes, and holds the others."""

        def traced(order: int) -> Traced:
            with derivatives(order):
                return _canonical(_closed(source.trace(arguments, None), arguments))

        plain = traced(0)
        try:
            return Snapshot(plain, traced(1))
        except FusecError as refusal:  # it matters only if a derivative is asked for
            return Snapshot(plain, refusal.with_traceback(None))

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
    return graph.inputs, graph.ops, graph.outputs, traced.feeds, traced.checks, tables
