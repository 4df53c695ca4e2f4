"""The elements that a mask of data chooses. Their number is unknown, so they allow only elementwise steps.

They stay where they were in their array, with 1 in the other places, until they are assigned under the same mask.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.tracing.operations import views
from fusec.frontend.tracing.operations.creation import array_of, full
from fusec.frontend.tracing.operations.elementwise import where
from fusec.frontend.tracing.operations.keys import is_array
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray, is_number
from fusec.ir.expr import Const, Expr, Var, transform
from fusec.ir.graph import Put, Read

_DEEPEST_COMPARED = 4
_CONVERSIONS = {"astype", "copy", "clip", "conj", "where", "to", "float", "double", "half", "long", "int"}
_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"]
_ONE_WAY = ["lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"]


def refuse(*args: Any) -> NoReturn:
    raise FusecTypeError(
        "indexing with a bool array cannot be traced, since a shape depends on it: use where(). "
        "Only elementwise steps may come between `a[mask]` and `b[mask] = ...`, with one and the same mask"
    )


class Mask:
    """The one mask among the keys of an array, whose other keys have given the view `target`."""

    def __init__(self, target: TracedArray, keys: Sequence[Any]) -> None:
        (axis, mask), *others = [each for each in enumerate(x for x in keys if not is_number(x)) if is_array(each[1])]
        if others:
            refuse()
        self.row_shape = target.shape[axis + mask.ndim :]
        """The shape of what follows the chosen axis. Values may vary along these axes."""
        self.bits = TracedArray.of(views.expand_dims(mask, range(mask.ndim, target.ndim - axis)).operand)
        """The mask as it broadcasts against the target."""
        self.may_move = bool(axis) and any(map(is_number, keys))
        """Whether NumPy may put the chosen axis first."""
        self._layout = axis, mask.ndim, self.bits.shape

    @property
    def meaning(self) -> Hashable:
        """It is equal for masks that are sure to choose the same elements."""
        return self._layout, _spelled_out(self.bits.operand.element, _DEEPEST_COMPARED)


def _spelled_out(element: Expr, depth: int) -> Expr:
    builder = recording().builder

    def rule(node: Expr) -> Expr:
        if isinstance(node, Var) and node in builder.numbers:
            return Const(builder.numbers[node], node.dtype)
        if depth and isinstance(node, Read) and (op := builder.definitions.get(node.tensor)) and not op.summed:
            return node if isinstance(op.body, Put) else _spelled_out(op.element(node.subscripts), depth - 1)
        return node

    return transform(element, rule)


class Chosen(TracedArray):
    """`a[mask]`. Whatever asks for its shape or its elements is refused."""

    __slots__ = ("_all", "_mask")
    _all: TracedArray
    _mask: Mask
    _shape = buffer = subscripts = is_detached = is_read_only = eager_origin = property(refuse)  # type: ignore[assignment]
    __getitem__ = __setitem__ = __array__ = refuse  # type: ignore[assignment]
    __hash__ = TracedArray.__hash__

    def __init__(self, values: TracedArray, mask: Mask) -> None:
        """It takes the values over. The other elements must fail no check, and pass no NaN to a gradient."""
        if mask.may_move:
            refuse()
        values[...] = where(mask.bits, values, full((), 1, values.ir_dtype))
        object.__setattr__(self, "_mask", mask)
        object.__setattr__(self, "_all", values)

    def under(self, mask: Mask) -> TracedArray:
        """All elements, for a use under this mask."""
        if mask is not self._mask and (mask.may_move or mask.meaning != self._mask.meaning):
            refuse()
        return self._all

    @property
    def dtype(self) -> Any:
        return self._all.dtype

    def _applied(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Chosen:
        def spread(value: Any) -> Any:
            if is_chosen(value):
                return value.under(self._mask)
            has_axes = isinstance(value, list | tuple | range) or isinstance(getattr(value, "ndim", None), int)
            return refuse() if has_axes and array_of(value).ndim > len(self._mask.row_shape) else value

        result = function(*map(spread, args), **{name: spread(value) for name, value in kwargs.items()})
        is_chosen_too = isinstance(result, TracedArray) and result.ndim == self._all.ndim
        return Chosen(result, self._mask) if is_chosen_too else refuse()

    def call(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Chosen:
        """Applies a library's function or method, if its name is that of an elementwise one."""
        return self._applied(function, args, kwargs) if _is_elementwise(name) else refuse()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not _is_elementwise(name):
            refuse()
        return partial(self.call, name, lambda a, *args, **kwargs: getattr(a, name)(*args, **kwargs), self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        is_plain = method == "__call__" and not ufunc.signature
        return self._applied(ufunc, args, kwargs) if is_plain else refuse()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.call(function.__name__, function, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in filter(is_chosen, args):
            return each.call(function.__name__, function, *args, **(kwargs or {}))
        return refuse()


def is_chosen(value: Any) -> bool:
    return type(value) is Chosen


def _is_elementwise(name: str) -> bool:
    if name in _CONVERSIONS:
        return True
    if not recording().is_torch:
        return isinstance(ufunc := getattr(np, name, None), np.ufunc) and not ufunc.signature
    torch = sys.modules["torch"]
    packet = None if name in ("max", "min", "equal") else getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


def _operator(python: Callable[..., Any], step: int) -> Callable[..., Any]:
    return lambda *args: args[0]._applied(python, args[::step], {})


for _name in (*_OPERATORS, *_ONE_WAY):
    setattr(Chosen, f"__{_name}__", _operator(getattr(operator, f"__{_name}__"), 1))
for _name in _OPERATORS:
    setattr(Chosen, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), -1))
    setattr(Chosen, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__"), 1))
