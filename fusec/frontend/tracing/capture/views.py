"""Views: what a traced function gets for an object from outside. Each use of one is a read of the real object.

No compiled code can get past a view to the object, so a use is either recorded or refused.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from sys import _getframe
from types import BuiltinMethodType, SimpleNamespace
from typing import Any, NoReturn, Protocol

from fusec.errors import FusecTypeError
from fusec.frontend.tracing.context.environment import Scene
from fusec.frontend.tracing.context.locating import is_only_shown, is_users, opname

_BASES = (OrderedDict, defaultdict, deque, SimpleNamespace, tuple, list, dict, set, frozenset)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_BINARY = ("eq", "ne", "lt", "le", "gt", "ge", *(f"{way}{each}" for each in _ARITHMETIC for way in ("", "r", "i")))
_OF_COLLECTIONS = ("call", "getitem", "len", "iter", "reversed")
_OTHERS = ("setitem", "delitem", "next", "enter", "exit", "hash")
_UNARY = ("neg", "pos", "abs", "invert", "int", "float", "index")


class Subject(Protocol):
    """The object behind a view."""

    kind: type
    name: str
    scene: Scene

    def read(self, function: Callable[..., Any], *operands: Any, suffix: str = "", **how: bool) -> Any: ...
    def attribute(self, view: Any, name: str) -> Any: ...
    def set_attribute(self, view: Any, name: str, *value: Any) -> None: ...
    def method(self, view: Any, name: str) -> Callable[..., Any] | None:
        """The special method that the object's class has under this name, bound to the view."""

    def lacks(self, name: str) -> NoReturn: ...
    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn: ...
    def seen_class(self) -> Any: ...


def unchangeable(name: str) -> FusecTypeError:
    return FusecTypeError(f"a fused function runs only to be traced, so it cannot change {name}: do that outside it")


def unfollowable(name: str) -> FusecTypeError:
    return FusecTypeError(
        f"{name} may change between calls in a way that fusec cannot see, or runs compiled code: "
        "use it outside the fused function, and pass the result as an argument"
    )


class Forwarding:
    """Hands Python's protocols to a Subject."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        subject = subject_of(self)
        if name != "__class__":
            return subject.attribute(self, name)
        if opname(_getframe(1)) in ("LOAD_ATTR", "LOAD_METHOD"):
            return subject.seen_class()
        return subject.kind if is_written_in_python(subject.kind) else type(self)  # `isinstance` is asking

    def __setattr__(self, name: str, *value: Any) -> None:
        subject_of(self).set_attribute(self, name, *value)

    __delattr__ = __setattr__

    def __bool__(self) -> bool:
        subject = subject_of(self)
        method = subject.method(self, "__bool__") or subject.method(self, "__len__")
        return method is None or bool(method())

    def __contains__(self, item: Any) -> bool:
        method = subject_of(self).method(self, "__contains__")
        return method(item) if method else any(each is item or each == item for each in self)  # type: ignore[attr-defined]

    def __dir__(self) -> Any:
        return subject_of(self).refuse()


class View(Forwarding):
    __slots__ = ("__weakref__", "subject")

    def __init__(self, subject: Subject) -> None:
        object.__setattr__(self, "subject", subject)


class SequenceView(View):
    __slots__ = ()


class MappingView(View):
    __slots__ = ()


# A `match` statement goes by these.
Sequence.register(SequenceView)
Mapping.register(MappingView)


class TextView(Forwarding, str):
    """A string of the user's own class, such as a member of an enum. Libraries can use its characters."""


class TupleView(Forwarding, tuple[Any, ...]):
    """A tuple of the user's own class. Libraries must take it for a tuple, since a list means another subscript."""


class Made(Forwarding):
    """An object that the function has made of a class from outside. Its class is the ClassView, and it may change."""

    def __init_subclass__(cls) -> None:
        if "class_subject" not in type.__getattribute__(cls, "__dict__"):
            raise FusecTypeError("a class cannot be derived from one of yours while tracing: define it outside")


class ClassView(type):
    """A class from outside. It is a class itself, so that `match` and `object.__new__` take it."""

    def __getattribute__(cls, name: str) -> Any:
        if name in ("mro", "__mro__", "__abstractmethods__") and not is_users(_getframe(1)):
            return type.__getattribute__(cls, name)  # Python's own machinery needs the truth
        return subject_of(cls).attribute(cls, name)

    def __repr__(cls) -> str:
        return repr(subject_of(cls).operand)

    def __instancecheck__(cls, value: Any) -> bool:
        return subject_of(cls).has_instance(value)

    __setattr__ = __delattr__ = Forwarding.__setattr__
    __bool__, __contains__ = Forwarding.__bool__, Forwarding.__contains__


def view_of(subject: Subject) -> Forwarding:
    kind = subject.kind
    if issubclass(kind, str):
        return _with_subject(TextView(subject.read(str.__str__, by_value=True)), subject)
    if issubclass(kind, tuple) and kind is not tuple:
        numbers = range(subject.read(tuple.__len__, by_value=True))
        return _with_subject(TupleView([subject.read(tuple.__getitem__, n, suffix=f"[{n}]") for n in numbers]), subject)
    if issubclass(kind, Sequence) and not issubclass(kind, bytes | bytearray):
        return SequenceView(subject)
    return (MappingView if issubclass(kind, Mapping) else View)(subject)


def _with_subject(view: Forwarding, subject: Subject) -> Forwarding:
    object.__setattr__(view, "subject", subject)
    return view


def class_view_of(cls: type, subject: Subject, of_instances: Subject) -> ClassView:
    bases = (Made, *[base for base in _BASES if issubclass(cls, base)][:1])
    return ClassView(cls.__name__, bases, {"subject": of_instances, "class_subject": subject})


def is_view(value: Any) -> bool:
    return issubclass(type(value), Forwarding | ClassView)


def subject_of(view: Any) -> Any:
    if type(view) is ClassView:
        return type.__getattribute__(view, "class_subject")
    if type(type(view)) is ClassView:
        return type.__getattribute__(type(view), "subject")
    return object.__getattribute__(view, "subject")


def unveiled(value: Any) -> Any:
    """A class or a member of an enum as it is outside, for a result. No view may outlive its run."""
    if not is_view(value):
        return value
    subject = subject_of(value)
    if type(value) is ClassView:
        return subject.operand
    if issubclass(subject.kind, Enum):
        return subject.kind[value._name_]
    raise FusecTypeError(f"a fused function cannot return a {subject.kind.__name__}: return the arrays that it holds")


@lru_cache(maxsize=1024)
def is_written_in_python(kind: type) -> bool:
    """Compiled code that `isinstance` has told of its own class would read the view's memory as one of those."""
    bases = [base for base in kind.__mro__ if base not in (object, str, *_BASES)]
    return not any(type(vars(base).get("__new__")) is BuiltinMethodType for base in bases)


def _forwarded(name: str, is_binary: bool = False) -> Callable[..., Any]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        subject = subject_of(self)
        if method := subject.method(self, name):
            return method(*args, **kwargs)
        if name in ("__iter__", "__reversed__") and (get := subject.method(self, "__getitem__")):
            items = type("Items", (), {"__getitem__": staticmethod(get), "__len__": lambda _: len(self)})()
            return iter(items) if name == "__iter__" else reversed(items)
        return NotImplemented if is_binary else subject.lacks(name)

    return forward


def _text(name: str) -> Callable[..., str]:
    forward = _forwarded(name)
    return lambda self, *args: f"<{subject_of(self).name}>" if is_only_shown() else forward(self, *args)


for _name in (*_OF_COLLECTIONS, *_OTHERS, *_UNARY, *_BINARY):
    setattr(Forwarding, f"__{_name}__", _forwarded(f"__{_name}__", _name in _BINARY))
for _name in ("__str__", "__repr__", "__format__"):
    setattr(Forwarding, _name, _text(_name))
for _name in _OF_COLLECTIONS:
    setattr(ClassView, f"__{_name}__", _forwarded(f"__{_name}__"))
