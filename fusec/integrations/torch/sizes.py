"""The extents of a call's tensors, some of which PyTorch's tracers may hold as symbols."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusec.frontend.tracing.capture.leaves import example_of
from fusec.support.extrapolation import LEAST_SIZE, Fit

Shapes = tuple[tuple[int, ...], ...]


class Sizes(NamedTuple):
    """The shapes of the example that is being traced, and which of their extents are symbols."""

    shapes: Shapes
    places: tuple[tuple[tuple[int, int], ...], ...]
    """For each distinct symbol, the tensors and the axes that have it."""

    @staticmethod
    def of(tensors: Sequence[torch.Tensor]) -> Sizes:
        """It adds no guard."""
        places: dict[Any, list[tuple[int, int]]] = {}
        for number, tensor in enumerate(tensors):
            for axis, extent in enumerate(tensor.shape):
                if isinstance(extent, torch.SymInt) and not extent.node.expr.is_number:
                    places.setdefault(extent.node.expr, []).append((number, axis))
        return Sizes(tuple([(*map(example_of, each.shape),) for each in tensors]), (*map(tuple, places.values()),))

    def read(self, shapes: Sequence[Sequence[Any]]) -> list[Any]:
        """What each symbol is in these shapes."""
        return [shapes[number][axis] for (number, axis), *_ in self.places]

    def shapes_for(self, sizes: Sequence[int]) -> Shapes:
        """The shapes in which the symbols have these values."""
        shapes = list(map(list, self.shapes))
        for places, size in zip(self.places, sizes):
            for number, axis in places:
                shapes[number][axis] = size
        return (*map(tuple, shapes),)

    def meet(self, fit: Fit, shapes: Sequence[Sequence[Any]]) -> bool:
        """Whether the fit holds for these shapes. Each comparison of a symbol becomes a guard of PyTorch's graph."""
        sizes, examples = self.read(shapes), self.read(self.shapes)
        free = {number for each in fit.variables for number in each.sizes}
        if not all(sizes[number] == examples[number] for number in range(len(sizes)) if number not in free):
            return False
        for (first, *others), least, most in fit.variables:
            if not all(sizes[first] == sizes[number] for number in others):
                return False
            # A guard on the least size would keep torch.export from taking a Dim that starts at 0 or 1.
            if (least > LEAST_SIZE and sizes[first] < least) or (most is not None and sizes[first] > most):
                return False
        return True

    def variables(self, fit: Fit, shapes: Sequence[Sequence[Any]]) -> list[Any]:
        """What each of the fit's variables is in these shapes."""
        sizes = self.read(shapes)
        return [sizes[each.sizes[0]] for each in fit.variables]
