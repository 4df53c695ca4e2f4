"""Makes the text that stands for a call in a program of `torch.export`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fusec.errors import FusecError
from fusec.frontend.casting import as_dtype
from fusec.frontend.modes import tensors_on
from fusec.frontend.source import ArrayType, differentiating
from fusec.frontend.stored.writer import TracedChain
from fusec.frontend.tracing.context.usage import asks_size, code_entered
from fusec.integrations.torch.forecasts import structure_of_results, weight_of
from fusec.integrations.torch.sites import Site
from fusec.integrations.torch.sizes import Sizes
from fusec.integrations.torch.stored_calls import settings_of
from fusec.support.extrapolation import Sample, extrapolate

# Nothing can check a stored chain against its function later, so the samples go beyond any likely size.
_CEILING = 1 << 32


def exported(site: Site, tensors: Sequence[torch.Tensor], outs: Sequence[torch.Tensor] | None) -> str:
    """The site's chain as text. The program gets guards for the sizes at which that is known to hold."""
    settings, arrays = settings_of(site.dispatcher), [*tensors, *(outs or ())]
    sizes, device = Sizes.of(arrays), next((str(each.device) for each in arrays if each.is_cuda), "cpu")
    chains: list[TracedChain] = []

    def observe(values: Sequence[int]) -> Sample:
        types = [ArrayType(as_dtype(each.dtype), shape) for each, shape in zip(arrays, sizes.shapes_for(values))]
        arguments = [*site.arguments(types[: len(tensors)]), *captured]
        with code_entered() as codes:
            chain = _traced(site, arguments, None if outs is None else types[len(tensors) :])
        if not chains:
            chains.append(chain)
        elif any(map(asks_size, codes)):
            return Sample(None, ())  # it may branch at a size that no sample has
        return Sample(*chain.taken_apart(), weight_of(chain.values))

    # What the function computes from plain numbers must be real.
    with _disable_current_modes(), site.modes.restored(), tensors_on(device):
        captured = site.captured(tensors, sizes)
        fit = extrapolate(observe, sizes.read(sizes.shapes), _CEILING)
    sizes.meet(fit, [each.shape for each in arrays])
    site.structure = structure_of_results(chains[0].values, chains[0].arguments)
    return chains[0].text(fit, [sizes.places[each.sizes[0]][0] for each in fit.variables], settings)


def _traced(site: Site, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> TracedChain:
    values, for_gradients = site.dispatcher.source.trace(arguments, outs), None
    if outs is None:
        with suppress(FusecError), differentiating():  # the program may be meant only for inference
            for_gradients = site.dispatcher.source.trace(arguments, None)
    return TracedChain([*arguments, *(outs or ())], values, for_gradients)
