"""The stand-ins for arrays and scalar arguments, and the protocols through which Python and libraries reach them."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.casting import is_scalar, scalar_dtype
from fusec.frontend.operands import Operand, axes, binding
from fusec.frontend.source import DIFFERENTIATING
from fusec.frontend.subclasses import plain_class
from fusec.frontend.tracing.buffers import Buffer, Patch, Storage
from fusec.frontend.tracing.context import classes, layouts
from fusec.frontend.tracing.context.environment import Dispatcher, Origin, environment
from fusec.frontend.tracing.context.handlers import as_eagerly, eager_too
from fusec.frontend.tracing.context.locating import is_asked_by_user, is_class_asked_by_user, is_only_shown, is_users
from fusec.frontend.tracing.recording import recording
from fusec.ir.dtypes import DType
from fusec.ir.expr import Expr
from fusec.ir.graph import Affine

Operation = Callable[..., Any]
"""A function that a library has, or that takes its place for traced values."""

_UNKNOWN = "an array's values are not known while tracing: keep it an array, or return it"
_LENT = "a library may still hold a view of this array, so it cannot be changed in place"
_READS = ("LOAD_ATTR", "LOAD_METHOD")
_MAY_RAISE = ("divide", "floor_divide", "remainder", "power", "left_shift", "right_shift")


class Alias(Buffer):
    """All the elements of a base array, in another shape or without its gradient. Writes reach a base from outside."""

    def __init__(self, base: TracedArray, value: Operand, order: str | None, write_back: Callable[[Any], None]) -> None:
        """With an `order`, the library gives a view if the base is contiguous in that, and else may give a copy."""
        super().__init__(value, base.buffer.storage, base.buffer.storage.writes)
        self.base, self._order, self._write_back = base, order, write_back
        self.laid_out = base if not order and value.shape == base.shape else None

    @property
    def writes_through(self) -> bool:
        return self.storage.is_outside and (not self._order or self._order in (layouts.orders(self.base) or ""))

    def write(self, value: Operand, patch: Patch | None = None) -> None:
        if not self.writes_through:
            return super().write(value)
        self._write_back(TracedArray.of(value))
        self.follow(value)

    def follow(self, value: Operand) -> None:
        """Takes the elements that a write has given the base."""
        self.value, self.writes = value, self.storage.writes

    def as_array(self) -> TracedArray:
        return TracedArray(self, axes(len(self.value.shape)), self.value.shape)


def _dispatcher() -> Dispatcher:
    return environment().dispatcher


class _Traced:
    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        result = _dispatcher().call_ufunc(ufunc, method, args, kwargs)
        if method == "__call__" and not kwargs and ufunc.signature is None:
            _note_elementwise(result, args)
        return result if "out" in kwargs else _as_scalar(result)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if recording().is_torch:
            classes.note_class(np.ndarray)  # which NumPy's functions give for tensors too
        result = _dispatcher().call_function(function, args, kwargs)
        return _as_scalar(result) if classes.is_reduction(function.__name__) and "out" not in kwargs else result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatcher().call_function(function, args, kwargs or {})


class TracedArray(_Traced):
    """A view of a Buffer: `subscripts` give the buffer's axes in terms of the array's own."""

    __slots__ = ("_shape", "buffer", "eager_origin", "is_detached", "is_read_only", "subscripts")
    _shape: tuple[int, ...]
    buffer: Buffer
    is_detached: bool
    """Whether the array is a view that was taken while gradients were off."""
    is_read_only: bool
    """Whether it is one of the views that NumPy does not let be written."""
    eager_origin: Origin | None
    subscripts: tuple[Affine, ...]

    def __init__(
        self,
        buffer: Buffer,
        subscripts: Sequence[Affine],
        shape: Sequence[int],
        origin: Origin | None = None,
        is_detached: bool = False,
        is_read_only: bool = False,
    ) -> None:
        assign = object.__setattr__  # the class's own is for the user's code
        assign(self, "_shape", tuple(shape))
        assign(self, "buffer", buffer)
        assign(self, "is_detached", is_detached)
        assign(self, "is_read_only", is_read_only)
        assign(self, "eager_origin", origin)
        assign(self, "subscripts", tuple(subscripts))

    @staticmethod
    def of(value: Operand, storage: Storage | None = None, origin: Origin | None = None) -> TracedArray:
        """A new array, or else one that may share this memory."""
        if storage is None and is_under_no_grad():  # a copy costs no Op, so nothing else would stop its gradient
            value = recording().detach(value)
        storage = storage or Storage()
        return TracedArray(Buffer(value, storage, storage.writes), axes(len(value.shape)), value.shape, origin)

    @property
    def operand(self) -> Operand:
        """The present contents, which later writes leave alone."""
        seen = self.buffer.seen(self.subscripts, self._shape)
        return recording().detach(seen) if self.is_detached else seen

    def seen_as(self, subscripts: Sequence[Affine], shape: Sequence[int]) -> TracedArray:
        """A view. `subscripts` give this array's axes in terms of the view's."""
        values = binding(subscripts)
        moved = [each.substitute(values) for each in self.subscripts]
        return TracedArray(self.buffer, moved, shape, None, self.is_detached or is_under_no_grad(), self.is_read_only)

    def become(self, value: Operand) -> None:
        """Takes another shape. Eagerly another array on this memory may be the same object, so all go out of date."""
        storage = self.buffer.storage
        storage.writes += 1
        TracedArray.__init__(
            self, Buffer(value, storage, storage.writes), axes(len(value.shape)), value.shape, self.eager_origin
        )

    def as_instance_of(self, kind: type) -> TracedArray:
        """What a library's `asarray` makes of it: the array itself, a view of another class, or a scalar's copy."""
        if classes.possible_classes(self) == {kind}:
            return self
        if self.eager_origin and issubclass(self.eager_origin.kind, np.generic):
            return TracedArray.of(self.operand, origin=Origin(kind))
        return TracedArray(self.buffer, self.subscripts, self.shape, Origin(kind), self.is_detached, self.is_read_only)

    def in_order(self, order: str | None) -> TracedArray:
        """The result of a library's call that gives this order, and copies if it must."""
        if not environment().usage.asks_layout or order not in ("C", "F", ""):
            return self
        if order and order in (layouts.orders(self) or ""):
            return self
        array = TracedArray.of(self.operand, self.buffer.storage, self.eager_origin and Origin(self.eager_origin.kind))
        layouts.note_order(array, order)
        return array

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # By this opt_einsum and autoray pick a library, and PyTorch's attention and distributions check arguments.
        asker = sys._getframe(1)
        if asker.f_globals.get("__name__", "").startswith(("opt_einsum.", "autoray.")):
            return sys.modules["torch"].Tensor if self._is_tensor else np.ndarray
        if asker.f_code.co_name in ("_none_or_dtype", "_validate_sample") and self._is_tensor:
            return sys.modules["torch"].Tensor
        return classes.ask_class(self, lambda kind: kind) if is_class_asked_by_user() else TracedArray

    @property
    def _is_tensor(self) -> bool:
        return recording().is_torch and not (self.eager_origin and issubclass(self.eager_origin.kind, np.ndarray))

    @property
    def shape(self) -> tuple[int, ...]:
        """The user's code gets a tensor's as PyTorch would give it."""
        is_size = is_users(sys._getframe(1)) and self._is_tensor
        return sys.modules["torch"].Size(self._shape) if is_size else self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def ir_dtype(self) -> DType:
        return self.buffer.value.dtype

    @property
    def dtype(self) -> Any:
        """The dtype as the arrays' library names it."""
        dtype = self.ir_dtype
        return getattr(sys.modules["torch"], dtype.label) if self._is_tensor else dtype.numpy

    def __getattr__(self, name: str) -> Any:
        """The methods of all libraries are there, unless the function could catch the error for a missing one."""
        if (own := classes.own_attribute(self, name, classes.NOTHING)) is not classes.NOTHING:
            return own
        if is_asked_by_user(*_READS) and environment().usage.catches and not classes.has_attribute(self, name):
            raise eager_too(AttributeError(f"this array has no attribute {name!r}"))
        if name.startswith("_"):
            raise AttributeError(f"the array attribute {name} cannot be traced")
        if name == "flags" and not self._is_tensor:
            return layouts.Flags(self)
        if name == "is_contiguous" and self._is_tensor:
            return lambda: layouts.is_contiguous(self)
        classes.refuse_if_identity_is_unknown(name)
        found = _dispatcher().attribute(self, name)
        if name in ("copy", "astype", "contiguous") and environment().usage.asks_layout:
            return lambda *args, **kwargs: found(*args, **kwargs).in_order(_order_of_method(name, args, kwargs))
        if not classes.is_reduction(name):
            return found
        return lambda *args, **kwargs: found(*args, **kwargs) if "out" in kwargs else _as_scalar(found(*args, **kwargs))

    def __setattr__(self, name: str, value: Any) -> None:
        _dispatcher().set_attribute(self, name, value)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return _dispatcher().attribute(self, "__array_namespace__")(api_version=api_version)

    def __hash__(self) -> int:
        """A tensor is hashed by its identity, which is how a module lists each of its parameters once."""
        if not self._is_tensor:
            raise eager_too(FusecTypeError("an array cannot be hashed"))
        environment().scene.ask_identity()
        return id(self)

    def __dir__(self) -> NoReturn:
        raise FusecTypeError("the attributes of an array cannot be listed while tracing: use hasattr")

    def __getitem__(self, key: Any) -> TracedArray:
        item = _dispatcher().get_item(self, key)
        has_ellipsis = any(each is ... for each in (key if isinstance(key, tuple) else [key]))
        return item if has_ellipsis else _as_scalar(item)

    def __setitem__(self, key: Any, value: Any) -> None:
        _dispatcher().set_item(self, key, value)

    def __len__(self) -> int:
        if not self.shape:
            raise eager_too(FusecTypeError("a 0-d array has no length"))
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        """The elements of a vector of known values are real ones, so that they can be subscripts and keys."""
        is_copied = self.ndim == 1 and not recording().is_torch  # the elements of a tensor are views of it
        values, writes = _dispatcher().known_values(self) if is_copied else None, self.buffer.writes
        rows = range(len(self))
        return (self[row] if values is None or self.buffer.writes != writes else values[row] for row in rows)

    def __copy__(self) -> TracedArray:
        """PyTorch gives a new leaf on the same memory."""
        if recording().is_torch:
            if classes.own_attribute(self, "__dict__", None):
                raise FusecTypeError("a copy of a tensor with attributes of its own cannot be traced: use clone()")
            return TracedArray.of(recording().detach(self.operand), self.buffer.storage)
        return TracedArray.of(self.operand)

    def __deepcopy__(self, memo: Any) -> TracedArray:
        return TracedArray.of(self.__copy__().operand)

    def _known(self, refusal: str) -> Any:
        """A real array with these values, if they depend on no argument."""
        if (values := _dispatcher().known_values(self)) is None:
            raise FusecTypeError(refusal)
        return values

    def __bool__(self) -> bool:
        return bool(
            self._known("a fused function cannot branch on an array's values: use where(), or branch outside it")
        )

    def __float__(self) -> float:
        return float(self._known(_UNKNOWN))

    def __int__(self) -> int:
        return int(self._known(_UNKNOWN))

    def __index__(self) -> int:
        return operator.index(self._known(_UNKNOWN))

    def __complex__(self) -> complex:
        return complex(self._known(_UNKNOWN))

    def __contains__(self, value: Any) -> bool:
        return value in self._known(_UNKNOWN)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """The known values. Unless they are a copy, neither they nor this array may change afterwards."""
        refusal = (
            "this call needs an array's values, so it cannot be traced: make it outside the function, "
            "or for a cast use astype()"
        )
        values = np.asarray(self._known(refusal), dtype)
        if not copy:
            self.buffer.storage.protection = self.buffer.storage.protection or _LENT
            recording().lent.append((values, values.tobytes()))
        return values

    def __repr__(self) -> str:
        if not is_only_shown():
            raise FusecTypeError("an array's text is not known while tracing, so it can only be printed or logged")
        return f"TracedArray({self.ir_dtype}, shape={self.shape})"


class TracedScalar(_Traced):
    """A number that depends on the scalar arguments at `positions`. Asking for its value pins them."""

    def __init__(self, value: Any, positions: frozenset[int], slot: int, expr: Callable[[], Expr]) -> None:
        self._value, self.positions, self.slot, self.expr = value, positions, slot, expr

    @property
    def value(self) -> Any:
        """The number itself. The user's code, which may expect the member of an enum, finds no such attribute."""
        if is_asked_by_user(*_READS):
            raise AttributeError
        return self._value

    @staticmethod
    def argument(value: Any, position: int) -> TracedScalar:
        # Declared only when used, so that an extent or a flag is no input of the graph.
        return TracedScalar(
            value, frozenset([position]), position, lambda: recording().scalar_input(position, scalar_dtype(value))
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(axis, int)` hold."""
        return type(self._value)

    def pin(self) -> Any:
        recording().pinned |= self.positions
        return self._value

    def __getattr__(self, name: str) -> Any:
        kind = type(self._value)
        if plain_class(kind) is kind and not classes.class_has(kind, name):
            raise eager_too(AttributeError(f"{kind.__name__!r} object has no attribute {name!r}"))
        if name.startswith("_") or not hasattr(plain_class(kind), name):
            raise AttributeError(f"the attribute {name} of a number cannot be traced")
        return getattr(self.pin(), name)

    def __copy__(self, memo: Any = None) -> TracedScalar:
        return self

    __deepcopy__ = __copy__

    def __dir__(self) -> list[str]:
        return dir(self._value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.pin(), dtype)


def is_under_no_grad() -> bool:
    """Whether the function is traced for its gradients, but has turned them off for now."""
    return DIFFERENTIATING.get() and not recording().has_gradients


def is_traced_scalar(value: Any) -> bool:
    return type(value) is TracedScalar


def is_number(value: Any) -> bool:
    return is_scalar(value) or is_traced_scalar(value)


def arrays_in(value: Any) -> list[TracedArray]:
    """The traced arrays in a value and in its lists and tuples."""
    if isinstance(value, list | tuple):
        return [array for each in value for array in arrays_in(each)]
    return [value] if isinstance(value, TracedArray) else []


def has_array(value: Any) -> bool:
    return bool(arrays_in(value))


def pinned(value: Any) -> Any:
    """The value, with plain numbers in the place of traced ones."""
    if type(value) in (list, tuple):
        return type(value)(map(pinned, value))
    return value.pin() if is_traced_scalar(value) else value


def _as_scalar(result: Any) -> Any:
    """Notes that NumPy would give this result as a scalar if it has rank 0."""
    if type(result) is not TracedArray or not (origin := classes.scalar_origin(result)):
        return result
    return TracedArray.of(result.operand, origin=origin)


def _note_elementwise(result: Any, operands: Sequence[Any]) -> None:
    if environment().usage.asks_layout and isinstance(result, TracedArray):
        layouts.note_order(result, layouts.common_order(operands, result.shape))


def _order_of_method(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """The order that `copy`, `astype` or `contiguous` gives, or nothing if it is not known."""
    if name == "contiguous":
        return "" if args or kwargs else "C"
    given = args[name == "astype" :]
    order = given[0] if given else kwargs.get("order", "C" if name == "copy" else "")
    return order if order in ("C", "F") else ""


def _operator(python: Callable[..., Any], name: str, step: int) -> Callable[..., Any]:
    def apply(*args: Any) -> Any:
        operands, usage = args[::step], environment().usage
        if usage.catches and name in _MAY_RAISE and all(map(is_number, operands)):  # another value might raise
            return as_eagerly(python, *pinned(operands))
        result = _dispatcher().call_operator(python, name, operands)
        if usage.asks_layout and name != "matmul":
            _note_elementwise(result, operands)
        elif usage.asks_layout and isinstance(result, TracedArray) and result.ndim <= 2:
            layouts.note_order(result, "C")
        if usage.compares_flags and is_traced_scalar(result) and result.__class__ is bool:  # `is` would not ask it
            return pinned(result)
        return _as_scalar(result)

    return apply


def _in_place(name: str) -> Callable[..., Any]:
    return lambda self, other: _dispatcher().call_in_place(name, self, other)


def _pinning(python: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: as_eagerly(python, *pinned(args))


_BINARY = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "matmul": "matmul", "lshift": "left_shift", "rshift": "right_shift"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
}
_ONE_WAY = {
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"},
    **{"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"},
}
for _short, _name in (_BINARY | _ONE_WAY).items():
    _python = getattr(operator, f"__{_short}__")
    setattr(_Traced, f"__{_short}__", _operator(_python, _name, 1))
    if _short in _BINARY:
        setattr(_Traced, f"__r{_short}__", _operator(_python, _name, -1))
        setattr(TracedArray, f"__i{_short}__", _in_place(_name))
for _python in (bool, int, float, complex, hash, str, repr, format, round, operator.index):
    setattr(TracedScalar, f"__{_python.__name__}__", _pinning(_python))
for _python in (math.floor, math.ceil, math.trunc):
    setattr(TracedScalar, f"__{_python.__name__}__", _pinning(_python))
for _short, _step in (("divmod", 1), ("rdivmod", -1)):
    setattr(TracedArray, f"__{_short}__", _operator(divmod, "divmod", _step))
TracedScalar.__divmod__ = lambda left, right: (left // right, left % right)  # type: ignore[operator]
TracedScalar.__rdivmod__ = _pinning(lambda right, left: divmod(left, right))  # type: ignore[attr-defined]
