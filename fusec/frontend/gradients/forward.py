"""Carries tangents forwards through Ops.

Reverse mode is linear in its cotangents, and its own reverse is forward mode. So both modes have one set of rules, and
agree on every kink.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fusec.frontend.gradients.reverse import pull_back
from fusec.ir.expr import Const, cast
from fusec.ir.graph import Tensor
from fusec.ir.graph.builder import GraphBuilder


def push_forward(
    builder: GraphBuilder,
    seeds: Sequence[tuple[Tensor, Tensor]],
    wanted: Sequence[Tensor],
    detached: Collection[Tensor],
) -> list[Tensor]:
    """Defines the tangent of each wanted tensor, from inputs that are each paired with a tangent of their type."""
    # No tangent depends on the values of these cotangents. Each also serves where its result has no tangent.
    zeros = [_zeros_like(builder, each) for each in wanted]
    cotangents = [(each, zero) for each, zero in zip(wanted, zeros) if each.dtype.kind in "fc"]
    gradients = pull_back(builder, cotangents, [each for each, _ in seeds], detached)
    transposed = [(gradient, tangent) for gradient, (_, tangent) in zip(gradients, seeds) if gradient]
    tangents = pull_back(builder, transposed, zeros, ())
    return [tangent or zero for tangent, zero in zip(tangents, zeros)]


def _zeros_like(builder: GraphBuilder, tensor: Tensor) -> Tensor:
    free = [builder.index(extent) for extent in builder.shape(tensor)]
    return builder.define(free, cast(Const(0, tensor.dtype.arithmetic), tensor.dtype))
