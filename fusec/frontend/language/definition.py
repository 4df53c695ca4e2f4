"""A checked def: every name has its meaning, and bindings have been replaced by their values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fusec.frontend.language.syntax import Access, Node, Range
from fusec.ir.dtypes import DType


class Parameter(NamedTuple):
    """An input or a result, with what the text says of it."""

    at: int
    name: str
    dtype: DType | None = None
    sizes: tuple[Node, ...] | None = None


@dataclass(frozen=True, eq=False)
class Step:
    """One statement."""

    target: Access
    keys: Mapping[str, Node]
    """The computed subscripts on the left. In the target, an index of this name stands in the place of each."""
    operator: Node
    value: Node
    ranges: Mapping[str, Range]
    indices: Mapping[str, int]
    """The indices that need a range, each with its first place in the text. The target's come first."""
    nodes: tuple[Node, ...]
    """All expressions of the statement, in postorder."""
    reads: tuple[Access, ...]
    """The reads that ranges are inferred from. They include the target if the step adds to an earlier step's."""
    unguarded: frozenset[Node]
    """The expressions that are evaluated for every value of the indices."""
    affine: Mapping[Node, frozenset[str]]
    """The subscripts and bounds that are affine, with their parts, in postorder, and the indices in each."""

    @property
    def reduction(self) -> str:
        """The reduction's operator: `+`, `-`, `*`, `min` or `max`. It is empty for a plain assignment."""
        return self.operator.name.partition("=")[0]

    @property
    def accumulates(self) -> bool:
        return bool(self.reduction) and not self.operator.name.endswith("!")

    @property
    def continues_out(self) -> bool:
        """Whether the step accumulates into the array that the caller passed as `out`."""
        return self.accumulates and self.target not in self.reads


class Definition(NamedTuple):
    at: int
    name: str
    inputs: Mapping[str, Parameter]
    results: Mapping[str, Parameter]
    steps: tuple[Step, ...]
    final_steps: frozenset[Step]
    """The last step that writes each result."""

    @property
    def is_typed(self) -> bool:
        return bool(self.name) and all(parameter.dtype for parameter in self.inputs.values())
