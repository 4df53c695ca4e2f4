"""Range inference. What is affine shows in the text; with the extents known, the rest is integer arithmetic."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from fusec.errors import FusecIndexError, FusecValueError
from fusec.frontend.language.definition import Step
from fusec.frontend.language.functions import TYPES
from fusec.frontend.language.syntax import (
    Access,
    Cast,
    Dots,
    Extent,
    IndexName,
    Literal,
    Node,
    Operation,
    Scalar,
    SizeName,
    postorder,
)
from fusec.frontend.language.text import LIMITS, Mistake
from fusec.ir.graph import Affine, Index
from fusec.ir.integers import ceil_div
from fusec.support.wording import counted

Box = tuple[range, ...]
"""The subscripts at which a tensor has elements. A temporary's need not start at 0."""

_ON_CONSTANTS: dict[str, Callable[..., int]] = {
    "/": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "abs": abs,
}

_HUGE = 2**62


def check_rank(use: Node, subscripts: int, rank: int) -> None:
    if subscripts != rank:
        cause = f"{use.name} has {counted(rank, 'dimension')} but is given {counted(subscripts, 'subscript')}"
        raise Mistake(use.at, cause, FusecIndexError if subscripts > rank else FusecValueError)


def spare_axes(access: Access, rank: int) -> int | None:
    """How many axes the `...` of `access` stands for, if it has one."""
    given = sum(not isinstance(each, Dots) for each in access.children)
    if given < len(access.children) and given <= rank:
        return rank - given
    check_rank(access, given, rank)
    return None


def check_axis(extent: Node, rank: int | None) -> None:
    if rank is not None and extent.number >= rank:
        raise Mistake(extent.at, f"{extent.name} has {counted(rank, 'dimension')}, numbered from 0")


def affine_parts(roots: Sequence[Node]) -> dict[Node, frozenset[str]]:
    """The affine ones among `roots`, with their parts, in postorder, and the indices in each."""
    found: dict[Node, frozenset[str]] = {}
    for node in postorder(roots, lambda node: () if isinstance(node, Access) else node.children):
        if all(child in found for child in node.children):
            varying = [found[child] for child in node.children if found[child]]
            indices = frozenset([node.name] if isinstance(node, IndexName | Dots) else ()).union(*varying)
            if _keeps_affine(node, len(varying)) and len(indices) <= LIMITS["subscripts"]:
                found[node] = indices
    return {node: found[node] for node in postorder(root for root in roots if root in found)}


def _keeps_affine(node: Node, varying_operands: int) -> bool:
    match node:
        case Literal(number=int()) | IndexName() | Dots() | SizeName() | Extent() | Scalar():
            return True
        case Cast():
            return TYPES[node.name].kind == "i" and TYPES[node.name].itemsize >= 4
        case Operation(name="+" | "-" | "unary -"):
            return True
        case Operation(name="*"):
            return varying_operands <= 1
    return isinstance(node, Operation) and node.name in _ON_CONSTANTS and not varying_operands


def _rounds(
    step: Step, subscripts: Sequence[Collection[str]], wanted: Mapping[str, int], reserve: Collection[str]
) -> Iterator[dict[str, list[int]]]:
    """Round by round, the indices that can be solved, each with the numbers of the subscripts that then have no other
    unsolved index. When none is left, those in `reserve` are given out, with no subscript."""
    unsolved = [set(indices).difference(step.ranges) for indices in subscripts]
    uses = defaultdict(list)
    for number, indices in enumerate(unsolved):
        for index in indices:
            uses[index].append(number)
    missing = {index: at for index, at in wanted.items() if index not in step.ranges}
    touched: Iterable[int] = range(len(unsolved))
    while missing:
        solved: dict[str, list[int]] = defaultdict(list)
        for number in (number for number in touched if len(unsolved[number]) == 1):
            solved[min(unsolved[number])].append(number)
        solved = solved or {index: [] for index in reserve if index in missing}
        if not solved:
            index = next((each for each in missing if each in step.keys), next(reversed(missing)))
            if index == "...":
                raise Mistake(missing[index], "... stands in no tensor on the right, so its length is unknown")
            if index in step.keys:
                name = step.target.name
                advice = f"declare its shape, write {name} in an earlier statement, or pass out="
                raise Mistake(missing[index], f"nothing says how long {name} is along this subscript; {advice}")
            advice = f"give it one with 'where {index} in start:stop'"
            raise Mistake(missing[index], f"cannot infer the range of index {index}; {advice}")
        yield solved
        for index in solved:
            del missing[index]
            for number in uses[index]:
                unsolved[number].remove(index)
        touched = sorted({number for index in solved for number in uses[index]})


def check_inferable(step: Step, shaped: bool) -> None:
    """Raises unless each index can get a range.

    `shaped` says that the target's shape will be known and can give one.
    """
    subscripts = [step.affine.get(each, ()) for read in step.reads for each in read.children]
    list(
        _rounds(
            step,
            subscripts,
            step.indices,
            [each.name for each in step.target.children if shaped or each.name in step.keys],
        )
    )


class Subscript(NamedTuple):
    node: Node
    form: Affine | None
    """The subscript as an affine form over indices with the user's names, or None if it is not affine."""
    allowed: range
    tensor: str
    axis: int


def _variable(name: str) -> Affine:
    return Affine(((Index(name, ""), 1),))


class Domain:
    """The ranges of one step's indices, for given extents."""

    def __init__(self, step: Step, boxes: Mapping[str, Box], constant: Callable[[Node], int | None]) -> None:
        """`boxes` may hold the shape that a new target is to have. `constant` gives a size's or scalar's value."""
        self.step, self.boxes = step, boxes
        self.forms: dict[Node, Affine] = {}
        for node in step.affine:
            form = self._form(node, constant) if all(child in self.forms for child in node.children) else None
            if form is not None and all(abs(n) < _HUGE for n in (form.offset, *dict(form.terms).values())):
                self.forms[node] = form
        self.dots = self._dots()
        self.free = self._names(step.target.children)
        self.subscripts = {read: self._subscripts(read) for read in step.reads}
        self.ranges = {name: self._stated(name, each.start, each.stop) for name, each in step.ranges.items()}

    def infer(self, is_strict: Callable[[str], bool], shape: Sequence[int | None]) -> None:
        """Solves for all indices. `shape` has the target's extents where they are known beforehand."""
        conditions = [(each, each.form) for row in self.subscripts.values() for each in row if each.form is not None]
        self._check_agreement([each for each, _ in conditions], is_strict)
        reserve = {name: range(extent) for name, extent in zip(self.free, shape) if extent is not None}
        wanted = {name: at for index, at in self.step.indices.items() for name in self._expand(index)}
        names = [[index.name for index, _ in form.terms] for _, form in conditions]
        for solved in _rounds(self.step, names, wanted, reserve):
            self.ranges |= {
                index: self._solve(index, [conditions[n] for n in numbers]) if numbers else reserve[index]
                for index, numbers in solved.items()
            }
        self.ranges = {name: self.ranges[name] for name in wanted}

    def is_inside(self, read: Access) -> bool:
        """Whether `read` is affine and always in bounds. Straying is a mistake unless something guards it."""
        for each in self.subscripts[read]:
            if each.form is not None and (stray := self._stray(each.form, each.allowed)) is not None:
                if read not in self.step.unguarded:
                    return False
                raise Mistake(
                    each.node.at,
                    f"this subscript reaches {stray}, but dimension {each.axis} of {each.tensor} has the range "
                    f"{each.allowed.start}:{each.allowed.stop}; narrow the ranges, or guard the read with ?:",
                    FusecIndexError,
                )
        return all(each.form is not None for each in self.subscripts[read])

    def _form(self, node: Node, constant: Callable[[Node], int | None]) -> Affine | None:
        parts = [self.forms[child] for child in node.children]
        match node:
            case Literal(number=int(whole)):
                return Affine.of(whole)
            case IndexName() | Dots():
                return _variable(node.name)
            case Cast():
                return parts[0]
            case Operation(name="+"):
                return parts[0] + parts[1]
            case Operation(name="-"):
                return parts[0] + parts[1] * -1
            case Operation(name="unary -"):
                return parts[0] * -1
            case Operation(name="*"):
                *scales, scaled = sorted(parts, key=lambda part: bool(part.terms))
                return reduce(operator.mul, (scale.offset for scale in scales), scaled)
            case Operation():
                return Affine.of(_ON_CONSTANTS[node.name](*(part.offset for part in parts)))
        value = constant(node)
        return None if value is None else Affine.of(value)

    def _dots(self) -> list[str]:
        """Names for the indices that `...` stands for."""
        first: tuple[str, int] | None = None
        for read in (*self.step.reads, *[self.step.target] * self.step.continues_out):
            count = spare_axes(read, len(self.boxes[read.name]))
            if first and count not in (None, first[1]):
                cause = f"... is {counted(first[1], 'dimension')} in {first[0]} but {count} in {read.name}"
                raise Mistake(read.at, cause)
            first = first if count is None else first or (read.name, count)
        return [f"...[{axis}]" for axis in range(first[1] if first else 0)]

    def _expand(self, name: str) -> list[str]:
        return self.dots if name == "..." else [name]

    def _names(self, indices: Sequence[Node]) -> list[str]:
        return [name for index in indices for name in self._expand(index.name)]

    def _subscripts(self, read: Access) -> list[Subscript]:
        forms: list[tuple[Node, Affine | None]] = []
        for node in read.children:
            is_dots = isinstance(node, Dots)
            forms += [(node, _variable(name)) for name in self.dots] if is_dots else [(node, self.forms.get(node))]
        box = self.boxes[read.name]
        return [Subscript(node, form, box[axis], read.name, axis) for axis, (node, form) in enumerate(forms)]

    def _stated(self, index: str, start: Node, stop: Node) -> range:
        for bound in (start, stop):
            if bound not in self.forms:
                cause = "a range's bounds are made of whole numbers below 2^62, known before the call runs"
                raise Mistake(bound.at, cause)
        values = range(self.forms[start].offset, self.forms[stop].offset)
        if values.stop < values.start:
            raise Mistake(start.at, f"the range of {index} is {values.start}:{values.stop}, which runs backwards")
        return values

    def _check_agreement(self, subscripts: Sequence[Subscript], is_strict: Callable[[str], bool]) -> None:
        whole = defaultdict(list)
        for each in subscripts:
            if each.form and each.form.index and each.form.index.name not in self.ranges:
                whole[each.form.index.name].append(each)
        for index, (first, *others) in whole.items():
            odd = next((each for each in others if len(each.allowed) != len(first.allowed)), None)
            if odd and any(is_strict(each.tensor) for each in (first, *others)):
                ours, theirs = (f"{len(each.allowed)} in {each.tensor}" for each in (first, odd))
                raise Mistake(odd.node.at, f"index {index} is {ours} but {theirs}")

    def _span(self, form: Affine, without: str = "") -> tuple[int, int]:
        """The least and the greatest value of `form`, leaving out one index."""
        low = high = form.offset
        for index, factor in (term for term in form.terms if term[0].name != without):
            values = self.ranges[index.name]
            first, last = factor * values.start, factor * (values.stop - 1)
            low, high = (low + first, high + last) if factor > 0 else (low + last, high + first)
        return low, high

    def _is_vacuous(self, form: Affine, without: str = "") -> bool:
        return any(not self.ranges[index.name] for index, _ in form.terms if index.name != without)

    def _stray(self, form: Affine, allowed: range) -> int | None:
        return None if self._is_vacuous(form) else next((end for end in self._span(form) if end not in allowed), None)

    def _solve(self, index: str, conditions: Sequence[tuple[Subscript, Affine]]) -> range:
        """The largest range, from 0 up, that keeps every subscript in bounds for all values of the solved indices."""
        start, stop = 0, _HUGE
        for subscript, form in conditions:
            factor, (low, high) = dict(form.terms)[Index(index, "")], self._span(form, without=index)
            least, most = subscript.allowed.start - low, subscript.allowed.stop - 1 - high
            if factor < 0:
                factor, least, most = -factor, -most, -least
            start, stop = max(start, ceil_div(least, factor)), min(stop, most // factor + 1)
            if start >= stop:
                if any(not each.allowed or self._is_vacuous(form, index) for each, form in conditions):
                    return range(0)
                extent = f"dimension {subscript.axis} of {subscript.tensor}, which is {len(subscript.allowed)}"
                cause = f"no value of index {index} keeps this subscript within {extent}"
                raise Mistake(subscript.node.at, cause, FusecIndexError)
        return range(start, stop)
