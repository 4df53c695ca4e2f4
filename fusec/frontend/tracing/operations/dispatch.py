"""Finds what a library's function, a method or an operator means on traced values, and calls that."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.operands import axes
from fusec.frontend.tracing.context import classes
from fusec.frontend.tracing.context.handlers import eager_too
from fusec.frontend.tracing.operations import constants, elementwise, indexing, keys, masks, views
from fusec.frontend.tracing.operations.creation import array_of
from fusec.frontend.tracing.operations.numpy import dispatch as numpy_dispatch
from fusec.frontend.tracing.operations.numpy import names as numpy_names
from fusec.frontend.tracing.operations.storing import store
from fusec.frontend.tracing.operations.torch import dispatch as torch_dispatch
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import Alias, Operation, TracedArray, has_array, is_number, pinned

_OPERATORS = {
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"),
}


def call_named(library: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Traces the call `library.name(*args, **kwargs)`."""
    for each in filter(masks.is_chosen, args):
        return each.call(name, lambda *spread, **named: call_named(library, name, spread, named), *args, **kwargs)
    if library == "torch":
        return torch_dispatch.call_by_name(name, args, kwargs)
    return numpy_dispatch.call_by_name(library, name, args, kwargs)


def call_function(function: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not has_array([*args, *kwargs.values()]):
        return constants.call_pinned(function, args, kwargs)
    return constants.traced_or_eager(partial(_trace_function, function, args, kwargs), function, args, kwargs)


def _trace_function(function: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    module = getattr(function, "__module__", None) or "torch"  # a tensor's methods have none
    if module.partition(".")[0] == "torch":
        return torch_dispatch.call_function(function, args, kwargs)
    library, _, name = f"{module}.{function.__name__}".partition(".")
    return numpy_dispatch.call_by_name(library, name, args, kwargs)


def call_ufunc(ufunc: np.ufunc, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    function = getattr(ufunc, method)
    if has_array([*args, *kwargs.values()]):
        return constants.traced_or_eager(partial(_trace_ufunc, ufunc, method, args, kwargs), function, args, kwargs)
    if method == "__call__" and not kwargs and all(map(is_number, args)):
        return elementwise.on_numbers(ufunc.__name__, ufunc, args)
    return call_function(function, args, kwargs)


def _trace_ufunc(ufunc: np.ufunc, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = ufunc.__name__
    is_operator = method == "__call__" and name in _OPERATORS and not kwargs and _is_numpy_scalar(args[0])
    if is_operator and recording().is_torch:  # eagerly a NumPy scalar's operator gives way to the tensor's
        return torch_dispatch.call_operator(name, args)
    return numpy_dispatch.call_ufunc(ufunc, method, args, kwargs)


def _is_numpy_scalar(value: Any) -> bool:
    """NumPy's comparisons hand their scalar over as an array of rank 0."""
    return isinstance(value, np.generic) or (type(value) is np.ndarray and not value.shape)


def _is_numpy_array(value: Any) -> bool:
    kind = value.eager_origin.kind if isinstance(value, TracedArray) and value.eager_origin else type(value)
    return issubclass(kind, np.ndarray)


def call_operator(python: Operation, name: str, values: Sequence[Any]) -> Any:
    if all(map(is_number, values)):
        return elementwise.on_numbers(name, python, values)
    if not any(isinstance(each, TracedArray) for each in values):
        return python(*pinned(tuple(values)))
    if python is divmod:
        return call_operator(operator.floordiv, "floor_divide", values), call_operator(
            operator.mod, "remainder", values
        )
    if recording().is_torch and any(map(_is_numpy_array, values)):  # a tensor's operator gives way to NumPy's
        return numpy_dispatch.call_by_name("numpy", name, values, {})
    if recording().is_torch:
        return torch_dispatch.call_operator(name, values)
    if name == "power" and (shortcut := _shortcut_for_power(*values)):
        return numpy_names.FUNCTIONS[shortcut](values[0])
    return numpy_names.FUNCTIONS[name](*values)


def _shortcut_for_power(base: Any, exponent: Any) -> str | None:
    """The ufunc that NumPy's `**` calls in the place of `power`. Its dtypes or its special values differ."""
    if type(exponent) is int and exponent == 2 and base.shape:
        return "square"
    is_root = type(exponent) is float and exponent == 0.5 and base.ir_dtype.is_half
    return "sqrt" if is_root and base.shape else None


def call_in_place(name: str, target: TracedArray, other: Any) -> TracedArray:
    if recording().is_torch:
        return torch_dispatch.call_in_place(name, target, other)
    result = numpy_names.FUNCTIONS[name](target, other)
    if target.buffer.value.shape:
        return store(target, result)
    are_scalars = {issubclass(kind, np.generic) for kind in classes.possible_classes(target)}
    if are_scalars == {False}:
        return store(target, result)
    if False in are_scalars and target.buffer.storage.is_outside:  # only a view of rank 0 has an argument's memory
        return store(target, result)
    if False in are_scalars and not target.buffer.storage.protection:
        # An array of rank 0 would change, but a scalar would not. Neither is assumed: the old value is out of date.
        target.buffer.storage.writes += 1
    return result


def known_values(a: TracedArray) -> Any:
    return constants.known_values(a)


def _with_known_integers(key: Any) -> Any:
    """An integer of rank 0 picks a view, as a number does, which can be traced if its value is known."""
    if isinstance(key, tuple):
        return tuple(map(_with_known_integers, key))
    if constants.is_tensor(key):
        key = array_of(key) if not key.shape else key
    if not (isinstance(key, TracedArray) and keys.acts_as_number(key)):
        return key
    value = known_values(key)
    return key if value is None else int(value)


def get_item(a: TracedArray, key: Any) -> Any:
    key = _with_known_integers(key)
    return constants.traced_or_eager(partial(indexing.get_item, a, key), operator.getitem, (a, key), {})


def set_item(a: TracedArray, key: Any, value: Any) -> None:
    key = _with_known_integers(key)
    constants.traced_or_eager(partial(indexing.set_item, a, key, value), operator.setitem, (a, key, value), {})


def attribute(a: TracedArray, name: str) -> Any:
    """A name has its meaning in the arrays' own library. One that the library lacks may have the other's."""
    if name == "__array_namespace__":
        from fusec.frontend.tracing.operations.array_api import namespace  # few traces need it

        return namespace
    is_torch = recording().is_torch
    own = getattr(sys.modules["torch"].Tensor if is_torch else np.ndarray, name, None)
    if is_torch or own is None:
        if read := torch_dispatch.property_named(name):
            return read(a)
        if method := torch_dispatch.method_named(name):
            return _method(a, name, method)
    if not is_torch or own is None:
        if name in numpy_names.PROPERTIES:
            return numpy_names.PROPERTIES[name](a)
        if name in numpy_names.METHODS:
            return _method(a, name, partial(numpy_dispatch.call_method, name))

    def refuse(*args: Any) -> NoReturn:
        raise numpy_dispatch.refusal(f"the array attribute .{name}", name)

    return _method(a, name, refuse) if callable(own) else refuse()


def set_attribute(a: TracedArray, name: str, value: Any) -> None:
    storage = a.buffer.storage
    if name == "shape" and not (recording().is_torch or storage.protection or storage.is_outside or not a.shape):
        return a.become(views.reshape(a, value).operand)
    if name == "data" and isinstance(value, TracedArray) and _is_data_of(value, a):  # as after `a.data -= b`
        return None
    if name not in ("real", "imag", "flat"):
        advice = "write `a = a.reshape(...)`" if name == "shape" else "make a new array"
        raise FusecTypeError(f"assigning to .{name} of this array cannot be traced: {advice}")
    if name == "imag" and a.ir_dtype.kind != "c":
        raise eager_too(FusecTypeError(f"an array of {a.ir_dtype} has no imaginary part to set"))
    attribute(a, name)[...] = value


def _is_data_of(value: TracedArray, a: TracedArray) -> bool:
    alias = value.buffer
    is_whole = value.shape == a.shape == alias.value.shape and value.subscripts == axes(a.ndim)
    return isinstance(alias, Alias) and alias.base is a and is_whole and alias.storage.is_outside


def _method(a: TracedArray, name: str, trace: Callable[[Sequence[Any], Mapping[str, Any]], Any]) -> Operation:
    def eager(real: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(real, name)(*args, **kwargs)

    eager.__name__ = name

    def method(*args: Any, **kwargs: Any) -> Any:
        return constants.traced_or_eager(partial(trace, (a, *args), kwargs), eager, (a, *args), kwargs)

    return method
