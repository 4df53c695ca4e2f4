"""What the `optimize` option asks of the search for paths."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from numbers import Real
from typing import Any, NamedTuple

from fusec.errors import FusecTypeError, FusecValueError
from fusec.ir.expr import factors_of
from fusec.ir.graph import Graph, Size
from fusec.ir.target import Target
from fusec.passes.rewrite.paths import Einsum, Path, PathOverrides, Tree, checked_path, operand_count
from fusec.passes.roofline import element_cost


class Strategy(NamedTuple):
    method: str | Callable[..., Any] | None = None
    """An opt_einsum search, or its name. With None, fusec picks one by the number of factors."""
    memory_limit: int | None = None
    """The most elements in an intermediate."""
    path: Path | None = None
    """The path for every product that has the right number of factors."""
    overrides: PathOverrides = ()
    observe: Callable[[Einsum, Path], None] | None = None
    """A function that is told each path that was fusec's own choice."""
    element_cost: int = 64
    """In a network, writing and reading an element of an intermediate takes as long as so many multiply-adds."""
    largest: int | None = None
    """If a network is to be sliced: the most elements in an intermediate of one slice."""
    observe_sliced: Callable[[list[Size]], None] | None = None
    """A function that is told the sizes that a network's path is then made to have sliced."""
    effort: float = 1
    """The share of its usual time that the search for a network's path takes."""

    def on(self, target: Target, graph: Graph) -> Strategy:
        """The strategy with this target's balance of arithmetic and memory, for the graph's longest product."""
        longest = max(graph.ops, key=lambda op: len(factors_of(op.body)), default=None)
        return self._replace(element_cost=element_cost(longest.out.dtype, target)) if longest else self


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
    with suppress(KeyError):
        import_module("cotengra")  # which gives opt_einsum the names of its own searches
        return get_path_fn(name) and name
    raise FusecValueError(
        f"optimize={name!r} names no path search: try 'greedy', 'optimal' or 'dp', or cotengra's 'hyper'"
    )


def _path_for(steps: Sequence[Any], graph: Graph) -> Path:
    path = checked_path(steps)
    counts = {len(factors_of(op.body)) for op in graph.ops}
    if operand_count(path) not in counts:
        raise FusecValueError(
            f"the path in optimize= joins {operand_count(path)} operands, but no product here has that many"
            f" (the longest has {max(counts, default=0)})"
        )
    return path
