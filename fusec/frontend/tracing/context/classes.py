"""Answers questions about the class of a traced array as the eager array would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.subclasses import is_wrapper, plain_class
from fusec.frontend.tracing.context.environment import Origin, environment
from fusec.ir.dtypes import DType

_Answer = TypeVar("_Answer")

NOTHING = object()
_OF_THE_REAL_ARRAY = ("requires_grad", "grad", "is_leaf", "__dict__")
_REDUCTIONS = frozenset(
    ("sum", "prod", "max", "min", "amax", "amin", "mean", "var", "std", "any", "all", "norm", "trace")
) | {"dot", "vdot", "inner", "vecdot", "matmul"}


class Array(Protocol):
    """The parts of a traced array that decide which class it would have eagerly."""

    @property
    def eager_origin(self) -> Origin | None: ...
    @property
    def ndim(self) -> int: ...
    @property
    def ir_dtype(self) -> DType: ...


def note_class(kind: type) -> None:
    """The function can now compute with an array of this class, so a result may have it too."""
    environment().array_classes.add(plain_class(kind) or np.ndarray)
    if kind.__module__ != "torch.nn.parameter":  # what is computed from a Parameter is a plain tensor
        environment().array_classes.add(kind)


def _array_classes() -> set[type]:
    return set(environment().array_classes or {np.ndarray})


def possible_classes(array: Array) -> set[type]:
    if array.eager_origin:
        return {array.eager_origin.kind}
    kinds = _array_classes()
    return kinds | {array.ir_dtype.numpy.type} if not array.ndim and np.ndarray in kinds else kinds


def ask_class(array: Array, question: Callable[[type], _Answer]) -> _Answer:
    """Refuses if the array could have several classes eagerly, and they would answer differently."""
    kinds = possible_classes(array)
    answers = {question(kind) for kind in kinds}
    if len(answers) > 1:
        names = " or ".join(sorted(kind.__name__ for kind in kinds))
        raise FusecTypeError(f"fusec cannot tell whether this value would be a {names}: ask that of an argument")
    return answers.pop()


def own_attribute(array: Array, name: str, default: Any) -> Any:
    """An attribute that an array from outside has besides those of its library's class, such as a tag."""
    origin = array.eager_origin
    if not origin or origin.slot is None:
        if not name.startswith("_") and (kind := _passing_on(name, possible_classes(array))):
            raise FusecTypeError(
                f"fusec cannot tell whether a {kind.__name__} passes {name} on to this array: read it from the argument"
            )
        return default
    plain = plain_class(origin.kind) or np.ndarray
    is_possible = (plain is not origin.kind or plain.__dictoffset__) and not class_has(plain, name)
    is_possible = is_possible or is_wrapper(origin.kind)  # whose `mean` or `data` need not be an array's
    is_read = name in _OF_THE_REAL_ARRAY or (is_possible and not name.startswith("__"))
    return environment().scene.attribute_of_leaf(origin.slot, name, default) if is_read else default


def _passing_on(name: str, kinds: set[type]) -> type | None:
    """A class whose own code may give such an attribute to the arrays that are computed from its instances."""
    for kind in kinds:
        plain = plain_class(kind) or kind
        is_own = getattr(kind, "__array_finalize__", None) is not getattr(plain, "__array_finalize__", None)
        if is_own and not class_has(plain, name):
            return kind
    return None


def has_attribute(array: Array, name: str) -> bool:
    is_own = own_attribute(array, name, NOTHING) is not NOTHING
    return is_own or ask_class(array, lambda kind: class_has(kind, name))


def class_has(kind: type, name: str) -> bool:
    """Whether the class gives its instances this attribute."""
    return any(name in vars(base) for base in kind.__mro__)


def refuse_if_identity_is_unknown(name: str) -> None:
    """Some calls give their argument itself or a copy, by its strides, which a trace does not know."""
    if name in ("contiguous", "ascontiguousarray", "asfortranarray") and environment().usage.compares_locals:
        raise FusecTypeError(f"`is` cannot be traced together with {name}: use a copy, or leave {name} out")


def is_reduction(name: str) -> bool:
    """Whether NumPy's function or method of this name gives a scalar in place of an array of rank 0."""
    return name in _REDUCTIONS


def scalar_origin(array: Array) -> Origin | None:
    """The Origin of a result that NumPy would give as a scalar, or None for any other."""
    if array.ndim or not all(issubclass(kind, np.ndarray) for kind in _array_classes()):
        return None
    kind: Any = array.ir_dtype.numpy.type
    return Origin(kind)
