"""Finds the path of a product, through opt_einsum, cotengra or the user's own optimizer."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from fusec.errors import FusecValueError
from fusec.ir.graph import Index, Size
from fusec.passes.rewrite.network_paths import Found, network_path
from fusec.passes.rewrite.paths import FEWEST_IN_A_NETWORK, Einsum, Path, checked_path, operand_count
from fusec.passes.rewrite.strategies import Strategy
from fusec.support.stand_ins import answered, computed

# Einsums of more operands have too many paths to list.
_MOST_LISTED = 5
_CLASSES = [*range(8), *(round(2 ** (half / 2)) for half in range(6, 128))]
_CLASS_ENDS = [*range(8), *(int(2 ** (half / 2 + 0.25)) for half in range(6, 128))]


def find_path(
    operands: Sequence[Sequence[Index]], result: Sequence[Index], extents: Mapping[Size, int], strategy: Strategy
) -> Path:
    if len(operands) <= 2:
        return (tuple(range(len(operands))),)
    labels: dict[Index, int] = {}
    inputs = tuple([frozenset([labels.setdefault(index, len(labels)) for index in each]) for each in operands])
    output = frozenset([labels[index] for index in result])
    sizes = tuple([extents[index.size] for index in labels])
    if callable(strategy.method):
        return _ask(strategy.method, inputs, output, sizes)
    if strategy.memory_limit is None:
        sizes = tuple([computed(_size_class, size) for size in sizes])
    if strategy.method is None and len(inputs) > FEWEST_IN_A_NETWORK:
        search = partial(_search_network, inputs, output, strategy.element_cost, strategy.largest, strategy.effort)
        path, sliced = answered(search, sizes)
        if strategy.observe_sliced:
            strategy.observe_sliced([index.size for index, label in labels.items() if label in sliced])
        return path
    method = strategy.method or _affordable_method(len(inputs))
    path = answered(partial(_search, inputs, output, method=method, limit=strategy.memory_limit), sizes)
    if strategy.method is None and len(inputs) <= _MOST_LISTED:
        einsum = Einsum(inputs, output, sizes)
        path = dict(strategy.overrides).get(einsum.name, path) if strategy.overrides else path
        if strategy.observe:
            strategy.observe(einsum, path)
    return path


def _size_class(extent: int) -> int:
    """Rounds to two classes an octave, so that nearby extents need one search, and break its ties alike."""
    return _CLASSES[bisect_left(_CLASS_ENDS, extent)]


def _affordable_method(operands: int) -> str:
    return "optimal" if operands <= 6 else "dp" if operands <= 10 else "auto"


def _search_network(
    inputs: tuple[frozenset[int], ...],
    output: frozenset[int],
    element_cost: int,
    largest: int | None,
    effort: float,
    sizes: tuple[int, ...],
) -> Found:
    einsum = Einsum(inputs, output, tuple([max(1, size) for size in sizes]))
    return network_path(einsum, element_cost, largest, effort)


@lru_cache(maxsize=1024)
def _search(
    inputs: tuple[frozenset[int], ...], output: frozenset[int], sizes: tuple[int, ...], method: str, limit: int | None
) -> Path:
    from opt_einsum.paths import get_path_fn

    # Labels are numbers because sets of strings have another order in each process, and so would ties.
    try:
        return tuple(map(tuple, get_path_fn(method)(list(inputs), output, dict(enumerate(sizes)), limit)))
    except RuntimeError as error:
        raise FusecValueError(f"optimize=({method!r}, {limit}) found no path: {error}") from None


def _ask(
    optimizer: Callable[..., Any], inputs: tuple[frozenset[int], ...], output: frozenset[int], sizes: tuple[int, ...]
) -> Path:
    from opt_einsum import get_symbol

    *operands, result = (frozenset(map(get_symbol, labels)) for labels in (*inputs, output))
    extents = {get_symbol(label): extent for label, extent in enumerate(sizes)}
    try:
        steps = list(optimizer(operands, result, extents, None))
    except (TypeError, ValueError) as error:
        raise FusecValueError(f"optimize={optimizer!r} gave no path: {error}") from error
    path = checked_path(steps)
    if operand_count(path) != len(inputs):
        raise FusecValueError(f"optimize={optimizer!r} gave a path for {operand_count(path)} of {len(inputs)} operands")
    return path
