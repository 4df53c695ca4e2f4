"""A call that a framework keeps for later, as a Source that takes only the call's arrays and numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.modes import SavedModes, tensor_device
from fusec.frontend.source import ArrayType, Probes, Source, Traced
from fusec.frontend.tracing import is_leaf
from fusec.runtime.execute.checks import assuming_passed

_VALUE = object()
"""Marks the place of an array or a number among a FlatSource's constants."""


def split(arguments: Sequence[Any]) -> tuple[dict[int, Any], tuple[Any, ...]]:
    """Splits flat arguments into the arrays and numbers, by position, and the constants of a FlatSource."""
    converted = [np.asarray(each) if isinstance(each, list | tuple) else each for each in arguments]
    values = {position: each for position, each in enumerate(converted) if is_leaf(each)}
    return values, tuple([_VALUE if position in values else each for position, each in enumerate(converted)])


@dataclass(frozen=True)
class FlatSource:
    """A Source that takes the arrays and numbers among another's flat arguments, and holds the rest."""

    source: Source
    constants: tuple[Any, ...]
    modes: SavedModes | None = None
    """PyTorch's, if the arrays are its tensors."""
    is_checked: bool = False
    """Whether an earlier call on the same arrays has checked their subscripts."""

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        if len(args) != self.constants.count(_VALUE):
            raise FusecTypeError(f"the call had {self.constants.count(_VALUE)} arrays and numbers, not {len(args)}")
        return args

    def steadiness(self, args: tuple[Any, ...]) -> Probes | None:
        return ()

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        count = len(self.constants)
        places = [position for position, each in enumerate(self.constants) if each is _VALUE]
        given = dict(zip(places, arguments))
        with self.modes.restored() if self.modes else nullcontext():
            traced = self.source.trace([given.get(*pair) for pair in enumerate(self.constants)], outs)
            is_on_host = tensor_device() == "cpu"
        places += range(count, count + len(outs or ()))
        if self.is_checked and traced.checks:
            # On a GPU the earlier call has returned even if a check failed.
            graph = assuming_passed(traced.graph, traced.checks) if is_on_host else traced.graph
            traced = replace(traced, graph=graph, checks=())
        return traced.moved(places.index)
