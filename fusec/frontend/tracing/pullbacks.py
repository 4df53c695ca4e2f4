"""The gradients of a function, as one more function to trace."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from fusec.errors import FusecError, FusecTypeError, FusecValueError
from fusec.frontend.casting import KIND_ORDER, convert
from fusec.frontend.operands import Operand
from fusec.frontend.source import differentiating
from fusec.frontend.tracing.inlining import call_nested
from fusec.frontend.tracing.operations.creation import full_like, operand_of
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.results import results_of
from fusec.frontend.tracing.values import TracedArray, arrays_in, is_number
from fusec.ir.graph import Tensor


class _Forward(NamedTuple):
    variables: list[Tensor]
    results: list[Operand]


@dataclass(frozen=True)
class Pullback:
    """Takes a function, its arguments and a cotangent for each of its results. Gives the gradients."""

    wrt: int | tuple[int, ...] | None
    """Positions among the arguments. None stands for all floating-point arrays."""

    @staticmethod
    def checked(wrt: Any) -> Pullback:
        if wrt is None:
            return Pullback(None)
        is_several = isinstance(wrt, tuple | list | range)
        given = wrt if is_several else [wrt]
        if not all(hasattr(each, "__index__") and not isinstance(each, bool) for each in given):
            raise FusecTypeError(f"wrt must be the position of an argument, or a tuple of positions, not {wrt!r}")
        positions = tuple(map(operator.index, given))
        if not positions or min(positions) < 0 or len(set(positions)) < len(positions):
            raise FusecValueError(f"wrt must name at least one argument, each once and counted from 0, not {wrt!r}")
        return Pullback(positions if is_several else positions[0])

    def of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        gradients = partial(self, function)
        gradients.__name__ = f"vjp({getattr(function, '__name__', '')})"  # type: ignore[attr-defined]
        gradients.__wrapped__ = function  # type: ignore[attr-defined]  # the keywords are the function's
        return gradients

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with recording().gradients(True):  # a caller's `no_grad` applies only to the results
            operands = self._gradients(function, args, kwargs)
        gradients = [*map(TracedArray.of, operands)]
        return gradients[0] if isinstance(self.wrt, int) else tuple(gradients)

    def _gradients(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Operand]:
        from fusec.frontend.gradients import pull_back  # most programs never need it

        record, (variables, results) = recording(), self._forward(function, args, kwargs)
        seeds = [
            (record.stored(result), record.stored(_cotangent(number, given, result)))
            for number, (result, given) in enumerate(zip(results, args[-len(results) :]))
            if given is not None and result.dtype.kind in "fc"
        ]
        gradients = pull_back(record.builder, seeds, variables, record.detached)
        return [record.operand(found) if found else _zeros(each) for each, found in zip(variables, gradients)]

    @property
    def _named(self) -> tuple[int, ...]:
        return (self.wrt,) if isinstance(self.wrt, int) else self.wrt or ()

    def _forward(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Forward:
        """Traces the function. Only a trace shows how many results there are, so each number of cotangents is tried."""
        last = max(self._named, default=0)
        if len(args) < last + 2:
            raise FusecValueError(
                f"wrt names argument {last}, and a cotangent for each result must follow the function's arguments, "
                f"but the call has only {len(args)} positional argument(s)"
            )
        for position in self._named:
            if not _is_differentiable(args[position]):
                raise FusecTypeError(
                    f"wrt names argument {position}, which is {_kind(args[position])}: "
                    "only floating-point and complex arrays have gradients"
                )
        most = len([*takewhile(_may_be_cotangent, args[:last:-1])])
        errors, expected = dict[int, Exception](), None
        checks = recording().builder.checks
        earlier = len(checks)
        for count in (*range(1, most + 1), 0):  # with none, it is traced only to say how many are missing
            del checks[earlier:]  # those of an attempt that was given up
            try:
                forward = self._trace(function, args[: len(args) - count], kwargs)
            except Exception as error:
                errors[count] = error
                continue
            if len(forward.results) == count:
                return forward
            expected = expected or len(forward.results)
        if expected:
            raise FusecValueError(
                f"the function has {expected} result(s), so as many cotangents must follow its arguments"
                + (f"; without the last {expected}, {errors[expected]}" if expected in errors else "")
            )
        count = next((count for count, error in errors.items() if count and not isinstance(error, TypeError)), None)
        failure = errors[count or min(most, 1)]
        if isinstance(failure, FusecError | TypeError):
            failure.args = (f"{failure} (with the last {count or min(most, 1)} argument(s) taken as cotangents)",)
        raise failure

    def _trace(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Forward:
        """Traces the function on copies of its variables, which tells them from other uses of the same arrays."""
        record, args = recording(), list(args)
        positions = self._named or [position for position, each in enumerate(args) if _is_differentiable(each)]
        if not positions:
            raise FusecTypeError("no argument is a floating-point or complex array, so there is no gradient")
        variables = [record.copied(args[position].operand) for position in positions]
        for position, variable in zip(positions, variables):
            args[position] = TracedArray.of(record.operand(variable))
        with differentiating(), _protected(arrays_in([*args, *kwargs.values()])):
            return _Forward(variables, results_of(call_nested(function, *args, **kwargs)).operands)


@contextmanager
def _protected(arguments: Sequence[TracedArray]) -> Iterator[None]:
    """The function may be traced several times, and on copies, so it must change nothing from outside."""
    holders: list[Any] = [recording(), *[each.buffer.storage for each in arguments]]
    reasons = [each.protection for each in holders]
    for each in holders:
        each.protection = "vjp gives only gradients, so its function cannot change its arguments"
    try:
        yield
    finally:
        for each, reason in zip(holders, reasons):
            each.protection = reason


def _zeros(variable: Tensor) -> Operand:
    """The gradient of an argument that no result depends on."""
    return full_like(TracedArray.of(recording().operand(variable)), 0).operand


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, TracedArray) and value.ir_dtype.kind in "fc"


def _may_be_cotangent(value: Any) -> bool:
    return value is None or isinstance(value, TracedArray) or is_number(value)


def _kind(value: Any) -> str:
    if isinstance(value, TracedArray):
        return f"an array of {value.ir_dtype}"
    return "a number (an array of rank 0 would do)" if is_number(value) else "not an array"


def _cotangent(number: int, given: Any, result: Operand) -> Operand:
    cotangent = operand_of(given)
    if cotangent.shape != result.shape:
        raise FusecValueError(f"cotangent {number} has shape {cotangent.shape}, but its result has {result.shape}")
    if KIND_ORDER[cotangent.dtype.kind] > KIND_ORDER[result.dtype.kind]:
        raise FusecTypeError(f"cotangent {number} is {cotangent.dtype}, but its result is {result.dtype}")
    return Operand(convert(cotangent.element, result.dtype), result.shape)
