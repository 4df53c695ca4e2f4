"""The order in which to multiply many factors: the `optimize` option, and the search behind it."""

from __future__ import annotations

import math
import random
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from numbers import Integral, Real
from typing import Any, NamedTuple

from fusec.errors import FusecTypeError, FusecValueError
from fusec.ir.expr import factors_of
from fusec.ir.graph import Graph, Index, Size

Path = tuple[tuple[int, ...], ...]
"""As in NumPy: each step takes operands out of a list by position, and appends their product."""


Detours = tuple[tuple[str, Path], ...]
"""Paths to take in place of the cheapest, each for the products of one Network's `name`."""

FEWEST_IN_A_NETWORK = 12
"""A chain of fewer products is always planned as a whole."""

# Networks of more operands have too many paths to list.
_MOST_LISTED = 5
_SAMPLED, _MOST_SAMPLES, _FLOPS_A_SAMPLE = "sampled", 32, 1 << 24
_CLASSES = [*range(8), *(round(2 ** (half / 2)) for half in range(6, 128))]
_CLASS_ENDS = [*range(8), *(int(2 ** (half / 2 + 0.25)) for half in range(6, 128))]


class Network(NamedTuple):
    """A product of several operands. Its labels are numbers in order of first appearance."""

    inputs: tuple[frozenset[int], ...]
    output: frozenset[int]
    sizes: tuple[int, ...]

    @property
    def name(self) -> str:
        *inputs, output = (" ".join(map(str, sorted(labels))) for labels in (*self.inputs, self.output))
        return f"{','.join(inputs)}->{output}"


class Tree(NamedTuple):
    """What a contraction tree of cotengra's says."""

    path: Path
    sliced: tuple[tuple[int, int], ...] = ()
    """For each sliced index, an operand and an axis that have it."""

    @staticmethod
    def of(tree: Any) -> Tree:
        axes = {label: (number, axis) for number, labels in enumerate(tree.inputs) for axis, label in enumerate(labels)}
        return Tree(tuple(map(tuple, tree.get_path())), tuple(axes[label] for label in tree.sliced_inds))


class Strategy(NamedTuple):
    method: str | Callable[..., Any] | None = None
    """An opt_einsum search, or its name. None picks one by the number of factors."""
    memory_limit: int | None = None
    """The most elements in an intermediate."""
    path: Path | None = None
    """To be followed by every product that has the right number of factors."""
    detours: Detours = ()
    observe: Callable[[Network, Path], None] | None = None
    """Is told each path that was fusec's own choice."""


def operand_count(path: Path) -> int:
    return sum(map(len, path)) - len(path) + 1


def strategy_for(optimize: Any, graph: Graph) -> Strategy:
    """What a user's `optimize` asks of a graph whose products are still as written."""
    match optimize:
        case None | bool():
            return Strategy()
        case Tree(path):
            return Strategy(path=_path_for(path, graph))
        case ["einsum_path", *steps]:
            return Strategy(path=_path_for(steps, graph))
        case str(name):
            return Strategy(_known(name))
        case [str(name), Real() as given] if (limit := float(given)) > 0 or limit == -1:
            return Strategy(_known(name), None if limit in (-1, math.inf) else math.ceil(limit))
        case [*steps] if not any(isinstance(step, str) for step in steps):
            return Strategy(path=_path_for(steps, graph))
        case _ if callable(optimize):
            return Strategy(optimize)
    raise (FusecValueError if isinstance(optimize, Sequence) else FusecTypeError)(
        f"optimize={optimize!r} is not understood: give a bool, a name such as 'greedy', a name and a positive"
        " memory limit, a path such as [(1, 2), (0, 1)], or an optimizer or tree of opt_einsum or cotengra"
    )


def _known(name: str) -> str:
    from opt_einsum.paths import get_path_fn

    with suppress(KeyError):
        return get_path_fn(name) and name
    with suppress(ImportError, KeyError):
        import_module("cotengra")  # which gives opt_einsum the names of its own searches
        return get_path_fn(name) and name
    raise FusecValueError(
        f"optimize={name!r} names no path search: try 'greedy', 'optimal' or 'dp', or with the extra cotengra, 'hyper'"
    )


def _path_for(steps: Sequence[Any], graph: Graph) -> Path:
    path = _checked(steps)
    counts = {len(factors_of(op.body)) for op in graph.ops}
    if operand_count(path) not in counts:
        raise FusecValueError(
            f"the path in optimize= joins {operand_count(path)} operands, but no product here has that many"
            f" (the longest has {max(counts, default=0)})"
        )
    return path


def _checked(steps: Sequence[Any]) -> Path:
    for step in steps:
        if not (isinstance(step, tuple | list) and step and all(isinstance(place, Integral) for place in step)):
            raise FusecValueError(f"a step of the path in optimize= must be a tuple of positions, not {step!r}")
    path = tuple(tuple(map(int, step)) for step in steps)
    left = operand_count(path)
    for step in path:
        if len(set(step)) < len(step) or not 0 <= min(step) <= max(step) < left:
            raise FusecValueError(
                f"step {step} of the path in optimize= must name different positions below {left},"
                " or the path leaves operands out"
            )
        left -= len(step) - 1
    return path


def checked_detour(name: str, steps: Sequence[Any]) -> tuple[str, Path]:
    if operand_count(path := _checked(steps)) != name.count(",") + 1:
        raise FusecValueError(f"{path} is not a path for {name}")
    return name, path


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
        sizes = tuple(map(_size_class, sizes))
    path = _search(inputs, output, sizes, strategy.method or _affordable_method(len(inputs)), strategy.memory_limit)
    if strategy.method is None and len(inputs) <= _MOST_LISTED:
        network = Network(inputs, output, sizes)
        path = dict(strategy.detours).get(network.name, path) if strategy.detours else path
        if strategy.observe:
            strategy.observe(network, path)
    return path


def _size_class(extent: int) -> int:
    """Two classes to each doubling, so that nearby extents share a search, and break its ties alike."""
    return _CLASSES[bisect_left(_CLASS_ENDS, extent)]


def _affordable_method(operands: int) -> str:
    return "optimal" if operands <= 6 else "dp" if operands <= 10 else "auto" if operands <= 14 else _SAMPLED


@lru_cache(maxsize=1024)
def _search(
    inputs: tuple[frozenset[int], ...], output: frozenset[int], sizes: tuple[int, ...], method: str, limit: int | None
) -> Path:
    from opt_einsum.paths import get_path_fn

    # Labels are numbers because sets of strings have another order in each process, and so would ties.
    search = _sampled if method == _SAMPLED else get_path_fn(method)
    try:
        return tuple(map(tuple, search(list(inputs), output, dict(enumerate(sizes)), limit)))
    except RuntimeError as error:
        raise FusecValueError(f"optimize=({method!r}, {limit}) found no path: {error}") from None


def _sampled(*network: Any) -> Any:
    """The greedy path, or where that is expensive the best of several that are nearly greedy."""
    from opt_einsum import RandomGreedy

    search, users_state = RandomGreedy(max_repeats=1), random.getstate()
    try:
        path = search(*network)
        search.max_repeats = min(_MOST_SAMPLES, search.best["flops"] // _FLOPS_A_SAMPLE)
        return search(*network) if search.max_repeats else path
    finally:
        random.setstate(users_state)  # each trial seeds the global generator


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
    path = _checked(steps)
    if operand_count(path) != len(inputs):
        raise FusecValueError(f"optimize={optimizer!r} gave a path for {operand_count(path)} of {len(inputs)} operands")
    return path
