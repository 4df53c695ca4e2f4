"""The calls that PyTorch's graphs hold. An operator can only take tensors and plain values, so it takes a name."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fusec.errors import FusecValueError
from fusec.frontend.casting import as_dtype
from fusec.frontend.modes import SavedModes
from fusec.frontend.source import Traced
from fusec.integrations.torch.forecasts import Forecast, Promise, structure_of_results
from fusec.integrations.torch.sizes import Shapes, Sizes
from fusec.runtime.arrays import NUMPY, PyTorch, Strided
from fusec.runtime.arrays.base import adapter
from fusec.runtime.dispatch.dispatcher import Dispatcher
from fusec.support.caches import BoundedCache
from fusec.support.structures import ARRAY, Structure


@dataclass
class Site:
    """One call in the user's code."""

    dispatcher: Dispatcher
    modes: SavedModes
    """The modes of the user's call. A graph may run its operators under others."""
    numbers: tuple[tuple[int, Any], ...] = ()
    """The function's arguments that are not tensors, each with its position."""
    structure: Structure = ARRAY
    """That of the call's results, which is known once the operator has been traced or run."""
    _forecasts: dict[tuple[Any, ...], Forecast] = field(default_factory=dict, init=False)
    _promises: BoundedCache[tuple[Any, ...], list[Promise]] = field(
        default_factory=lambda: BoundedCache(1024), init=False
    )

    def arguments(self, tensors: Sequence[Any]) -> list[Any]:
        arguments = list(tensors)
        for position, number in self.numbers:
            arguments.insert(position, number)
        return arguments

    def captured(self, tensors: Sequence[torch.Tensor], sizes: Sizes) -> Sequence[Any]:
        """The flat arguments that follow the given ones. To find them specialises no symbol."""
        examples = [each.new_empty(shape) for each, shape in zip(tensors, sizes.shapes)] if sizes.places else tensors
        given = self.arguments(examples)
        return self.dispatcher.source.arguments(tuple(given), {})[len(given) :]

    def forecast(self, tensors: Sequence[torch.Tensor]) -> Forecast:
        """What the call gives for these fake tensors. PyTorch's graph gets the guards under which that holds."""
        sizes = Sizes.of(tensors)
        if (key := (_types(tensors), sizes)) not in self._forecasts:
            # What the function computes from plain numbers must be real.
            with _disable_current_modes(), self.modes.restored():
                captured = self.captured(tensors, sizes)
                forecast = Forecast.of(lambda shapes: self._trace(tensors, shapes, captured), sizes)
            self._forecasts, self._promises = {**self._forecasts, key: forecast}, BoundedCache(1024)
        forecast = self._forecasts[key]
        sizes.meet(forecast.fit, [each.shape for each in tensors])
        self.structure = forecast.structure
        return forecast

    def check(self, tensors: Sequence[torch.Tensor], results: Sequence[torch.Tensor], structure: Structure) -> None:
        """Raises if a graph may have been told to expect other results of this real call."""
        if not self._forecasts:
            return
        types, shapes = _types(tensors), tuple([tuple(each.shape) for each in tensors])
        if (promises := self._promises.get((types, shapes))) is None:
            found = [forecast.promise(shapes) for key, forecast in self._forecasts.items() if key[0] == types]
            self._promises.remember((types, shapes), promises := [*filter(None, found)])
        for each in promises:
            each.check(results, structure)

    def _trace(
        self, tensors: Sequence[torch.Tensor], shapes: Shapes, captured: Sequence[Any]
    ) -> tuple[Traced, Structure]:
        arguments = [*self.arguments(list(map(_described, tensors, shapes, count()))), *captured]
        traced = self.dispatcher.trace(arguments, None)
        return traced, structure_of_results(traced, arguments)


def _types(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    return tuple([(each.dtype, each.is_cuda) for each in tensors])


def _described(fake: torch.Tensor, shape: tuple[int, ...], number: int) -> Strided:
    """Describes a fake tensor. Each gets an address of its own, so that no two are taken for one array."""
    library, dtype = adapter(PyTorch, fake.device.index if fake.is_cuda else None), as_dtype(fake.dtype)
    return Strided(library, dtype, shape, Strided.dense(NUMPY, dtype, shape, "C").strides, address=16 * number)


# Graphs know a site only by name, and may run at any time, so none is ever dropped.
_sites: dict[str, Site] = {}


def new_site(site: Site) -> str:
    name = uuid.uuid4().hex  # PyTorch keeps graphs on disk, so no other process may use this name for another chain
    _sites[name] = site
    return name


def site_named(name: str) -> Site:
    """The name is either one from `new_site`, or the text of a stored chain."""
    if name not in _sites:
        if name.isalnum():
            raise FusecValueError("this graph has a call of fusec from another process: save it with torch.export")
        from fusec.integrations.torch.stored_calls import loaded  # most programs never need it

        _sites[name] = Site(loaded(name), SavedModes.now())
    return _sites[name]
