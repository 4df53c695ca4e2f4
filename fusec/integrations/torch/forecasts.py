"""The types of a call's results for all the shapes that one of PyTorch's graphs may be run on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch

from fusec.errors import FusecValueError
from fusec.frontend.source import Traced
from fusec.integrations.torch.sizes import Shapes, Sizes
from fusec.support.extrapolation import LEAST_SIZE, Fit, Sample, evaluate, extrapolate
from fusec.support.structures import Nest, Plain, Structure, flattened

# Each run is checked, so a wrong guess about larger sizes is only an error.
_CEILING = 1 << 20
_WEIGHT_OF_AN_OP = 64
_RESULT = object()


class Forecast(NamedTuple):
    sizes: Sizes
    fit: Fit
    """It gives the results' extents, one after the other."""
    types: tuple[tuple[torch.dtype, int], ...]
    """Each result's dtype and rank."""
    structure: Structure

    @staticmethod
    def of(trace: Callable[[Shapes], tuple[Traced, Structure]], sizes: Sizes) -> Forecast:
        forms = []

        def observe(values: Sequence[int]) -> Sample:
            traced, structure = trace(sizes.shapes_for(values))
            outputs = traced.graph.outputs
            types = tuple([(getattr(torch, each.dtype.label), len(each.shape)) for each in outputs])
            forms.append((types, structure))
            extents = [extent for each in outputs for extent in traced.graph.shape(each)]
            return Sample((types, _outline(structure)), extents, weight_of(traced))

        fit = extrapolate(observe, sizes.read(sizes.shapes), _CEILING)
        return Forecast(sizes, fit, *forms[0])

    def shapes(self, given: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        """The shapes of the results, for arguments of the given shapes."""
        variables = self.sizes.variables(self.fit, given)
        extents = (evaluate(each, variables) for each in self.fit.polynomials)
        return [tuple(islice(extents, rank)) for _, rank in self.types]

    def promise(self, given: Shapes) -> Promise | None:
        """What a graph expects of a real call on these shapes, unless its guards keep it from making that call."""
        if [*map(len, given)] != [*map(len, self.sizes.shapes)]:
            return None
        is_covered = self.sizes.shapes_for(self.sizes.read(given)) == given and self.sizes.meet(self.fit, given)
        if not is_covered or any(size < LEAST_SIZE for size in self.sizes.variables(self.fit, given)):
            return None
        types = [(dtype, shape) for (dtype, _), shape in zip(self.types, self.shapes(given))]
        return Promise(types, _outline(self.structure))


class Promise(NamedTuple):
    types: list[tuple[torch.dtype, tuple[int, ...]]]
    outline: object

    def check(self, results: Sequence[torch.Tensor], structure: Structure) -> None:
        types = [(each.dtype, tuple(each.shape)) for each in results]
        if types != self.types or _outline(structure) != self.outline:
            found = f"{types} in place of {self.types}" if types != self.types else "other plain values or containers"
            raise FusecValueError(
                f"this call gives {found}, which PyTorch's graph was not traced for. If the fused function treats "
                "some sizes specially, compile with dynamic=False or use torch._dynamo.mark_static"
            )


def structure_of_results(traced: Traced, arguments: Sequence[Any]) -> Structure:
    """The structure around the arrays, with the numbers that these arguments give as plain values."""
    results = traced.results([_RESULT] * len(traced.graph.outputs), arguments)
    return flattened(results, lambda each: each is _RESULT)[1]


def weight_of(traced: Traced) -> int:
    """How large a trace is, in elements of constants."""
    return _WEIGHT_OF_AN_OP * len(traced.graph.ops) + sum([each.size for each in traced.constants.values()])


def _outline(structure: Structure) -> object:
    """All of a call's results but the arrays, in a form that can be compared."""
    if isinstance(structure, Nest):
        keys = structure.make.args if isinstance(structure.make, partial) else ()
        return keys, [*map(_outline, structure.parts)]
    return repr(structure.value) if isinstance(structure, Plain) else None
