"""Finds how some integers depend on some sizes, and over what ranges, from samples of a black box.

Samples are evidence and no proof: a box that does something else at one odd size goes unnoticed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from math import isclose, prod
from time import thread_time
from typing import NamedTuple

LEAST_SIZE = 2
"""Smaller ones broadcast or are empty, so they are not sampled."""
_GROWTH = 8
_SPARE_WEIGHT = 1 << 16
_SPARE_SECONDS = 0.25

Polynomial = Sequence[Sequence[int]]
"""Its terms, each as a coefficient followed by the numbers of the variables that it multiplies."""


class Sample(NamedTuple):
    form: object
    """All that must be the same at every size."""
    values: Sequence[float]
    """Whole numbers. A float among them may have been rounded to single precision."""
    weight: int = 0
    """A measure of the sample's cost. Sizes are not raised any further once it has grown much."""


class Variable(NamedTuple):
    """A size that may change, or several that must stay equal."""

    sizes: tuple[int, ...]
    """Their numbers."""
    least: int
    most: int | None


class Fit(NamedTuple):
    variables: Sequence[Variable]
    """Any other size must stay as it is."""
    polynomials: Sequence[Polynomial]
    """One for each of a sample's values."""


def evaluate(polynomial: Polynomial, variables: Sequence[int]) -> int:
    return sum([prod([variables[number] for number in numbers], start=factor) for factor, *numbers in polynomial])


def extrapolate(observe: Callable[[Sequence[int]], Sample], sizes: Sequence[int], ceiling: int) -> Fit:
    """Samples around these sizes. What holds up to the ceiling is taken to hold for all larger sizes.

    An error at the given sizes is raised, and one at any others only limits the ranges.
    """
    search = _Search(observe, sizes)
    variables = [each for group in search.groups() if (each := search.variable(group, ceiling))]
    while (polynomials := search.polynomials(variables)) is None:
        variables.remove([*variables, *filter(_is_bounded, variables)][-1])
    return Fit(variables, polynomials)


_Group = tuple[int, ...]


class _Search:
    def __init__(self, observe: Callable[[Sequence[int]], Sample], sizes: Sequence[int]) -> None:
        self._observe, self._sizes = observe, tuple(sizes)
        start, self._base = thread_time(), observe(sizes)
        self._most_seconds = 4 * (thread_time() - start) + _SPARE_SECONDS
        self._samples: dict[tuple[int, ...], Sample | None] = {self._sizes: self._base}

    def groups(self) -> list[_Group]:
        """The sizes that can change, alone if possible and else with others that are equal to them."""
        groups: list[_Group] = []
        for size in dict.fromkeys(each for each in self._sizes if each >= LEAST_SIZE):
            left = {number for number, each in enumerate(self._sizes) if each == size}
            for count in range(1, len(left) + 1):
                if 2 < count < len(left) and len(left) > 5:  # there are too many such subsets
                    continue
                for group in combinations(sorted(left), count):
                    if left.issuperset(group) and self._sample({group: size + 1}):
                        groups.append(group)
                        left -= set(group)
        return sorted(groups)

    def variable(self, group: _Group, ceiling: int) -> Variable | None:
        """The range in which all values are linear in the group's size, unless there is next to none."""
        size = self._sizes[group[0]]
        if not self._is_linear(group, size + 2):
            return None
        least = size
        for lower in sorted({size - 1, LEAST_SIZE + 1, LEAST_SIZE} - {LEAST_SIZE - 1}, reverse=True):
            if lower < least and (least := self._furthest(group, least, lower)) != lower:
                break
        most, higher = size + 2, 2 * size + 3
        while most < ceiling:
            start, most = thread_time(), self._furthest(group, most, higher)
            is_slow, sample = thread_time() - start > self._most_seconds, self._sample({group: higher})
            if most != higher or is_slow or not sample or sample.weight > 4 * self._base.weight + _SPARE_WEIGHT:
                return Variable(group, least, most)
            higher = _GROWTH * higher + 1
        return Variable(group, least, None)

    def polynomials(self, variables: Sequence[Variable]) -> list[Polynomial] | None:
        """Gives None unless each value has one that holds when the variables change together."""
        groups = [each.sizes for each in variables]
        sizes = [self._sizes[group[0]] for group in groups]
        points = list(_corners(variables, sizes)) if len(variables) > 1 else []
        samples = [sample for point in points if (sample := self._sample(dict(zip(groups, point))))]
        if len(samples) < len(points):
            return None
        polynomials, slopes = [], [self._slopes(group) for group in groups]
        for place, value in enumerate(self._base.values):
            for each in _candidates(int(value), [own[place] for own in slopes], sizes):
                if all(_agree(evaluate(each, at), sample.values[place]) for at, sample in zip(points, samples)):
                    polynomials.append(each)
                    break
            else:
                return None
        return polynomials

    def _furthest(self, group: _Group, good: int, wanted: int) -> int:
        """The size nearest to the wanted one, from the good one's side, at which the values are still linear."""
        if self._is_linear(group, wanted):
            return wanted
        while abs(wanted - good) > 1:
            middle = (good + wanted) // 2
            good, wanted = (middle, wanted) if self._is_linear(group, middle) else (good, middle)
        return good

    def _is_linear(self, group: _Group, size: int) -> bool:
        if not (sample := self._sample({group: size})):
            return False
        distance, rows = size - self._sizes[group[0]], zip(self._base.values, self._slopes(group), sample.values)
        return all(_agree(int(base) + slope * distance, value) for base, slope, value in rows)

    def _slopes(self, group: _Group) -> list[int]:
        sample = self._sample({group: self._sizes[group[0]] + 1})
        assert sample
        return [int(value) - int(base) for base, value in zip(self._base.values, sample.values)]

    def _sample(self, moved: Mapping[_Group, int]) -> Sample | None:
        """Gives None if there is no sample of the first one's form."""
        changes = {number: size for group, size in moved.items() for number in group}
        sizes = tuple([changes.get(*pair) for pair in enumerate(self._sizes)])
        if sizes not in self._samples:
            try:
                sample = self._observe(sizes)
            except Exception:
                self._samples[sizes] = None
            else:
                self._samples[sizes] = sample._replace(form=None) if sample.form == self._base.form else None
        return self._samples[sizes]


def _is_bounded(variable: Variable) -> bool:
    return variable.least > LEAST_SIZE or variable.most is not None


def _corners(variables: Sequence[Variable], sizes: Sequence[int]) -> Iterator[list[int]]:
    """Points at which several variables change. One's bound may move with another, as it does in a minimum."""
    far = 2 * max(sizes) + 3
    highs = [min(each.most, _GROWTH * far) if each.most else far + number for number, each in enumerate(variables)]
    yield highs
    for variable, high in zip(variables, highs):
        if _is_bounded(variable):
            yield [high if each is variable else each.least for each in variables]
            yield [each.least if each is variable else other for each, other in zip(variables, highs)]


def _candidates(value: int, slopes: Sequence[int], sizes: Sequence[int]) -> Iterator[Polynomial]:
    """A sum of variables, and a product of them, which have this value and these slopes at the sizes."""
    moving = [number for number, slope in enumerate(slopes) if slope]
    yield [[value - sum([slopes[n] * sizes[n] for n in moving])], *[[slopes[n], n] for n in moving]]
    if len(moving) > 1:
        volume = prod([sizes[n] for n in moving])
        factor = slopes[moving[0]] * sizes[moving[0]] // volume
        if all(slopes[n] * sizes[n] == factor * volume for n in moving):
            yield [[value - factor * volume], [factor, *moving]]


def _agree(exact: int, value: float) -> bool:
    return exact == value or (
        isinstance(value, float) and abs(value) >= 2**24 and isclose(exact, value, rel_tol=2**-23)
    )
