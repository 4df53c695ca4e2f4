"""The gradients or the tangents of a chain as another Source, which the frameworks call from their own rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusec.frontend.gradients.forward import push_forward
from fusec.frontend.gradients.reverse import pull_back
from fusec.frontend.source import SHARDS, ArrayType, Probes, Source, Traced, differentiating
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, cast
from fusec.ir.graph import Graph, Tensor
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.templates import Templates, Transformed
from fusec.support.structures import tuple_of

TEMPLATES: Templates[None] = Templates()


@dataclass(frozen=True)
class _Derivative:
    """Takes the arguments of `forward`, and then the seeds."""

    forward: Source
    seeds: range
    """Their positions. Whatever `forward` captures comes after them."""
    wrt: tuple[int, ...]
    """The positions of the arguments that vary."""

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        own = args[: self.seeds.start]
        return (*args, *self.forward.arguments(own, kwargs)[len(own) :])

    def steadiness(self, args: tuple[Any, ...]) -> Probes | None:
        return self.forward.steadiness(args[: self.seeds.start])

    def _trace_forward(self, arguments: Sequence[Any]) -> tuple[Traced, dict[int, Tensor]]:
        """The forward chain, with positions that count the seeds too, and the input that each array feeds."""
        positions = [position for position in range(len(arguments)) if position not in self.seeds]
        with differentiating():
            traced = self.forward.trace([arguments[position] for position in positions], None)
        traced = traced.moved(positions.__getitem__)
        return traced, {at: each for at, each in zip(traced.feeds, traced.graph.inputs) if isinstance(each, Tensor)}


class GradientSource(_Derivative):
    """The seeds are a cotangent or None for each result.

    Gives the gradients of the arguments that vary. One that no result depends on gets an empty vector.
    """

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        forward, fed = self._trace_forward(arguments)
        pairs = zip(self.seeds, forward.graph.outputs, strict=True)
        seeded = {at: result for at, result in pairs if arguments[at] is not None and result.dtype.kind in "fc"}
        variables = tuple([(fed.get(position), arguments[position].dtype) for position in self.wrt])
        return _derived(forward, arguments, seeded, variables)


class TangentSource(_Derivative):
    """The seeds are the tangents of the arguments that vary. Gives the tangent of each result, which may be zeros."""

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        forward, fed = self._trace_forward(arguments)
        seeded = {at: fed[varied] for at, varied in zip(self.seeds, self.wrt, strict=True) if varied in fed}
        return _derived(forward, arguments, seeded, None)


_Variables = tuple[tuple[Tensor | None, DType], ...]
"""The input that each argument that varies feeds, if any, and its dtype."""


def _derived(
    forward: Traced, arguments: Sequence[Any], seeded: Mapping[int, Tensor], variables: _Variables | None
) -> Traced:
    """`seeded` has the tensor that each seed belongs to, by the seed's position."""
    seeds = tuple([(tensor, arguments[position].dtype) for position, tensor in seeded.items()])
    derivation = _Derivation(seeds, variables, forward.detached, len(forward.feeds), SHARDS.get() is not None)
    graph = TEMPLATES.apply(derivation, forward.graph, derivation, *forward.graph.labels.items()).graph
    feeds, structure = (*forward.feeds, *seeded), tuple_of(len(graph.outputs))
    return replace(forward, graph=graph, feeds=feeds, structure=structure, numbers=())


@dataclass(frozen=True)
class _Derivation:
    """Makes the graph of the derivatives from that of the forward chain."""

    seeds: tuple[tuple[Tensor, DType], ...]
    """The tensors that have a seed, each with the seed's dtype."""
    variables: _Variables | None
    """None in forward mode."""
    detached: frozenset[Tensor]
    fed_count: int
    """The inputs after so many are constants, which stay the last."""
    is_sharded: bool

    def __call__(self, forward: Graph, has_stand_ins: bool) -> Transformed[None]:
        # Each order of derivative starts from more Ops, and so has a prefix of its own.
        builder = GraphBuilder.rewriting(forward, f"d{len(forward.ops)}")
        builder.ops, builder.labels, builder.is_sharded = list(forward.ops), dict(forward.labels), self.is_sharded
        del builder.inputs[self.fed_count :]
        seeds = [(tensor, builder.array(dtype, builder.shape(tensor))) for tensor, dtype in self.seeds]
        builder.inputs += forward.inputs[self.fed_count :]
        if self.variables is None:
            return Transformed(builder.finish(push_forward(builder, seeds, forward.outputs, self.detached)), None)
        wanted = [tensor for tensor, _ in self.variables if tensor]
        found: dict[Tensor | None, Tensor | None] = dict(zip(wanted, pull_back(builder, seeds, wanted, self.detached)))
        gradients = [found.get(tensor) or _empty_vector(builder, dtype) for tensor, dtype in self.variables]
        return Transformed(builder.finish(gradients), None)


def _empty_vector(builder: GraphBuilder, dtype: DType) -> Tensor:
    return builder.define([builder.index(0)], cast(Const(0, dtype.arithmetic), dtype))
