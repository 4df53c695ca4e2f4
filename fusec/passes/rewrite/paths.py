"""Paths: the orders in which to multiply many factors."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

from fusec.errors import FusecValueError

Path = tuple[tuple[int, ...], ...]
"""A path is as in NumPy: each step takes operands out of a list by position, and appends their product."""

PathOverrides = tuple[tuple[str, Path], ...]
"""Paths to take in place of the cheapest, each for the products that have one Einsum's `name`."""

FEWEST_IN_A_NETWORK = 12
MOST_SUMS_AS_A_WHOLE = 48
"""A chain is planned as a whole if it has fewer products than the first, and at most so many sums as the second."""


class Variant(NamedTuple):
    """One of the forms that the rewrites can give a chain. All of them compute the same results."""

    paths: PathOverrides = ()
    is_repacked: bool = False
    """Whether the arrays that run fastest along a batch index are copied to another layout."""


PLAIN = Variant()
"""The variant that takes the cheapest path of each product, and makes no copies."""


class Einsum(NamedTuple):
    """The operands of one product, whose path is to be chosen. Its labels are numbers in order of first appearance."""

    inputs: tuple[frozenset[int], ...]
    output: frozenset[int]
    sizes: tuple[int, ...]

    @property
    def name(self) -> str:
        *inputs, output = (" ".join(map(str, sorted(labels))) for labels in (*self.inputs, self.output))
        return f"{','.join(inputs)}->{output}"


class Tree(NamedTuple):
    """The path and the sliced indices of a contraction tree from cotengra."""

    path: Path
    sliced: tuple[tuple[int, int], ...] = ()
    """For each sliced index, an operand and an axis that have it."""

    @staticmethod
    def of(tree: Any) -> Tree:
        axes = {label: (number, axis) for number, labels in enumerate(tree.inputs) for axis, label in enumerate(labels)}
        return Tree(tuple(map(tuple, tree.get_path())), tuple(axes[label] for label in tree.sliced_inds))


def operand_count(path: Path) -> int:
    return sum(map(len, path)) - len(path) + 1


def checked_path(steps: Sequence[Any]) -> Path:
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


def checked_override(name: str, steps: Sequence[Any]) -> tuple[str, Path]:
    if operand_count(path := checked_path(steps)) != name.count(",") + 1:
        raise FusecValueError(f"{path} is not a path for {name}")
    return name, path
