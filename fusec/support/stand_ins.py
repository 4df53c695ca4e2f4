"""Stand-ins are numbers that note their arithmetic and comparisons on a tape, which can be replayed for others."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_Answer = TypeVar("_Answer")
_Function = Callable[[Any, Any], Any]


class NeedsNumber(Exception):
    """A rewrite does more with a number than a template can repeat."""


class Tape:
    """The arithmetic and the comparisons, in order, as steps on a list of values that starts with the given numbers.

    A step is a function, the places of its two operands, and the place of its result. That of a question keeps the
    answer. To compile the steps would take as long as a hundred replays.
    """

    def __init__(self, numbers: Sequence[Any]) -> None:
        self._values = list(numbers)
        self._integers: dict[int, int] = {}
        self._places: dict[tuple[_Function, int, int], int] = {}
        self._steps: list[tuple[_Function, int, int, int, bool]] = []

    def place_of(self, value: Any) -> int:
        if type(value) is StandIn:
            return value.place
        if type(value) is not int:
            return self._added(value)
        if value not in self._integers:
            self._integers[value] = self._added(value)
        return self._integers[value]

    def applied(self, function: _Function, left: Any, right: Any) -> Any:
        """`function(left, right)`, as a stand-in unless it is a bool."""
        step = function, self.place_of(left), self.place_of(right)
        if (place := self._places.get(step)) is None:
            result = function(self._values[step[1]], self._values[step[2]])
            place = self._places[step] = self._added(result)
            self._steps.append((*step, place, type(result) is bool))
        result = self._values[place]
        return result if type(result) is bool else StandIn(result, place, self)

    def replayed(self, numbers: Sequence[Any]) -> list[Any] | None:
        """The values that follow from other numbers, or None if a question gets another answer."""
        values = self._values.copy()
        values[: len(numbers)] = numbers
        for function, left, right, place, is_question in self._steps:
            if not is_question:
                values[place] = function(values[left], values[right])
            elif function(values[left], values[right]) != values[place]:
                return None
        return values

    def _added(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1


def _binary(function: _Function, is_swapped: bool = False) -> Callable[[StandIn, Any], Any]:
    def method(own: StandIn, other: Any) -> Any:
        if not isinstance(other, (StandIn, int)):
            return NotImplemented if function is operator.eq and not isinstance(other, float) else own.refuse()
        return own.tape.applied(function, other, own) if is_swapped else own.tape.applied(function, own, other)

    return method


class StandIn:
    def __init__(self, value: Any, place: int, tape: Tape) -> None:
        self.value, self.place, self.tape = value, place, tape

    @property
    def real(self) -> StandIn:
        return self.tape.applied(getattr, self, "real")

    @property
    def imag(self) -> StandIn:
        return self.tape.applied(getattr, self, "imag")

    def refuse(self, *_: Any) -> Any:
        raise NeedsNumber

    def __hash__(self) -> int:
        """All stand-ins hash alike, so that sets and dictionaries have to compare them, which the tape notes."""
        return 0

    def __bool__(self) -> bool:
        return self != 0

    def __abs__(self) -> StandIn:
        return self.tape.applied(operator.call, abs, self)

    def __neg__(self) -> StandIn:
        return self * -1

    __add__ = __radd__ = _binary(operator.add)
    __mul__ = __rmul__ = _binary(operator.mul)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, True)
    __eq__, __lt__, __le__ = _binary(operator.eq), _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __index__ = __float__ = __complex__ = __truediv__ = __rtruediv__ = __getattr__ = refuse


def computed(function: Callable[[int], int], number: Any) -> Any:
    """`function(number)`. A tape notes only the call, and not the questions that the function asks."""
    if not isinstance(number, StandIn):
        return function(number)
    return number.tape.applied(operator.call, function, number)


def answered(function: Callable[[tuple[int, ...]], _Answer], numbers: tuple[Any, ...]) -> _Answer:
    """`function(numbers)`. A tape can be replayed for all numbers to which the function gives the same answer."""
    tape = next((each.tape for each in numbers if isinstance(each, StandIn)), None)
    if tape is None:
        return function(numbers)
    gathered: Any = ()
    for number in numbers:
        gathered = tape.applied(_appended, gathered, number)
    answer = tape.applied(operator.call, function, gathered)
    tape.applied(operator.eq, answer, answer.value)
    return answer.value


def _appended(numbers: tuple[int, ...], number: int) -> tuple[int, ...]:
    return (*numbers, number)
