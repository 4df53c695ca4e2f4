"""What each use of a view means: the reads that it takes, and the code that it runs."""

from __future__ import annotations

import re
import sys
from _collections import _tuplegetter  # type: ignore[import-not-found]
from collections.abc import Callable
from functools import cached_property, partial
from types import BuiltinFunctionType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any, NoReturn

from fusec.errors import FusecTypeError
from fusec.frontend.subclasses import has_own_arithmetic, is_array_like, own_arithmetic_refusal
from fusec.frontend.tracing.capture import contents, copies
from fusec.frontend.tracing.capture.recipes import ABSENT
from fusec.frontend.tracing.capture.trust import (
    C_METHODS,
    IMMUTABLE_CLASS,
    is_autograd_function,
    is_torch_module,
    is_trusted,
)
from fusec.frontend.tracing.capture.views import Made, is_view, subject_of, unchangeable, unfollowable
from fusec.frontend.tracing.context.environment import Scene
from fusec.frontend.tracing.context.handlers import eager_too
from fusec.frontend.tracing.results import is_written_argument

_PLAIN_DESCRIPTORS = (FunctionType, classmethod, staticmethod, MemberDescriptorType, GetSetDescriptorType, *C_METHODS)
_REGISTRIES = re.compile(r"\._(?:modules|parameters|buffers)\['(?:(\d+)|(\w+))'\]$")


def class_attribute(kind: type, name: str, after: type | None = None) -> Any:
    """The attribute as the class holds it, unbound. With `after`, only later classes count, as for `super`."""
    for base in kind.__mro__[kind.__mro__.index(after) + 1 if after else 0 :]:
        if name in base.__dict__:
            return base.__dict__[name]
    return ABSENT


def _inherited(value: Any, after: type, name: str) -> Any:
    return getattr(super(after, value), name, ABSENT)


def _runs_code(kind: type, name: str, after: type | None = None) -> bool:
    """Whether reading the attribute may run a property, or the user's own look-up."""
    if isinstance(class_attribute(kind, "__getattribute__"), FunctionType):
        return True
    if (found := class_attribute(kind, name, after)) is ABSENT:
        found = class_attribute(kind, "__getattr__")
        return found is not ABSENT and not is_trusted(getattr(found, "__module__", None))
    return hasattr(type(found), "__get__") and not isinstance(found, _PLAIN_DESCRIPTORS)


def _may_be_registered(kind: type, name: str) -> bool:
    """Whether only an instance's own attributes come before the look-up of a `torch.nn.Module`."""
    if not is_torch_module(kind) or class_attribute(kind, name) is not ABSENT or _runs_code(kind, name):
        return False
    return class_attribute(kind, "__getattr__") is sys.modules["torch.nn"].Module.__getattr__


def _module_attribute(module: Any, name: str, default: Any) -> Any:
    """It takes a fifth of the time of `getattr`, as long as the module's class gains no such name."""
    own = module.__dict__
    if name in own:
        return own[name]
    if name in (found := own["_parameters"]) or name in (found := own["_buffers"]):
        return found[name]
    return own["_modules"].get(name, default)


def _count_of_names(kind: type) -> int:
    return sum(map(len, map(vars, kind.__mro__)))


class Outside:
    """An object from outside."""

    def __init__(self, scene: Scene, operand: Any, kind: type, name: str) -> None:
        """The `operand` stands for the object in reads: a Slot, or a class itself."""
        self.scene, self.operand, self.kind, self.name = scene, operand, kind, name

    def read(self, function: Callable[..., Any], *operands: Any, suffix: str = "", **how: bool) -> Any:
        name = self.name + suffix
        if suffix.endswith("']"):  # PyTorch's users write `layers[0].weight`
            name = _REGISTRIES.sub(lambda found: f"[{found[1]}]" if found[1] else f".{found[2]}", name)
        return self.scene.read_now(function, self.operand, *operands, name=name, **how)

    def optional(self, name: str) -> Any:
        """The attribute, or ABSENT."""
        get: Callable[..., Any] = getattr
        if _may_be_registered(self.kind, name):
            get = _module_attribute
            self.scene.read(_count_of_names, self.kind, name=self.kind.__name__, by_value=True)
        suffix = f"[{name}]" if name.isdigit() else f".{name}"
        return self.read(get, name, ABSENT, suffix=suffix, runs_code=_runs_code(self.kind, name))

    def attribute(self, view: Any, name: str) -> Any:
        if name == "__reduce_ex__" and self.of_class(name) is object.__reduce_ex__ and self.kind not in contents.PLAIN:
            return partial(copies.reduced, view)
        if type(getattr(self.kind, name, None)) is _tuplegetter:  # the view holds the items already
            return self.bound(self.scene.read(getattr, self.kind, name, name=f"{self.name}.{name}"), view)
        if has_own_arithmetic(self.kind) and (name.startswith("__") or callable(getattr(self.kind, name, None))):
            return self.refuse if name in ("__array__", "__torch_function__") else self._refuse_method(name)
        if self.kind in contents.PLAIN and isinstance(class_attribute(self.kind, name), C_METHODS):
            return contents.method(self, view, name)
        return self.present(self.optional(name), name)

    def _refuse_method(self, name: str) -> NoReturn:
        if name.startswith("__"):  # libraries try many such names
            raise AttributeError(f"fusec cannot follow {name} of {self.name}")
        self.refuse()

    def inherited(self, view: Any, after: type, name: str) -> Any:
        found = self.read(_inherited, after, name, suffix=f".{name}", runs_code=_runs_code(self.kind, name, after))
        return self.present(found, name)

    def present(self, found: Any, name: str) -> Any:
        if found is ABSENT:
            raise eager_too(AttributeError(f"{self.name} has no attribute {name}", name=name))
        return found

    def set_attribute(self, view: Any, name: str, *value: Any) -> None:
        """After `x.a += b` Python stores the array that it has just changed, which does nothing more."""
        if (
            value
            and is_written_argument(value[0])
            and self._has_plain_assignment(name)
            and self.optional(name) is value[0]
        ):
            return
        raise unchangeable(f"{self.description}, by assigning to {self.name}.{name}")

    def _has_plain_assignment(self, name: str) -> bool:
        assign = class_attribute(self.kind, "__setattr__")
        is_stock = isinstance(assign, C_METHODS) or is_trusted(getattr(assign, "__module__", None))
        return is_stock and not _runs_code(self.kind, name)

    def of_class(self, name: str, after: type | None = None) -> Any:
        """The attribute as the object's class holds it, or ABSENT."""
        if self.kind.__flags__ & IMMUTABLE_CLASS:
            found = class_attribute(self.kind, name, after)
            if found is ABSENT or found is None or isinstance(found, C_METHODS):
                return found
        return self.scene.read(class_attribute, self.kind, name, after, name=f"{self.kind.__name__}.{name}")

    def method(self, view: Any, name: str) -> Callable[..., Any] | None:
        if name in contents.OF_ARRAYS and is_array_like(self.kind) and hasattr(self.kind, name):
            return partial(contents.OF_ARRAYS[name], self)
        if has_own_arithmetic(self.kind) and name != "__hash__":
            self.refuse()
        found = self.of_class(name)
        if type(found) in C_METHODS:
            return contents.method(self, view, name, found.__objclass__)
        return None if found is ABSENT or found is None else self.bound(found, view)

    def bound(self, found: Any, view: Any) -> Any:
        """What an attribute of the class gives on this instance."""
        if not is_view(found):
            return found.__get__(view, type(view)) if hasattr(type(found), "__get__") else found
        subject = subject_of(found)
        if subject.kind is FunctionType:
            return MethodType(found, view)
        if issubclass(subject.kind, property):
            return found.fget(view)
        if subject.kind in (classmethod, staticmethod):
            return MethodType(found.__func__, self.seen_class()) if subject.kind is classmethod else found.__func__
        if subject.kind is cached_property:
            setattr(view, found.attrname, value := found.func(view))
            return value
        get = subject.method(found, "__get__")
        return get(view, self.seen_class()) if get else found

    def seen_class(self) -> Any:
        return self.scene.seen(self.kind)

    @property
    def description(self) -> str:
        return f"this {self.kind.__name__} object"

    def lacks(self, name: str) -> NoReturn:
        raise eager_too(FusecTypeError(f"{self.description} has no {name}"))

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        if has_own_arithmetic(self.kind):
            raise own_arithmetic_refusal(self.kind)
        raise unfollowable(self.name or self.description)


class Class(Outside):
    """A class from outside. A call of it makes an object that belongs to the function."""

    def optional(self, name: str) -> Any:
        if name == "apply" and is_autograd_function(self.operand):
            raise FusecTypeError(
                f"{self.name} has its own backward, which cannot be traced: "
                "call it outside the fused function, or write it with detach()"
            )
        return self.read(getattr, name, ABSENT, suffix=f".{name}")

    def method(self, view: Any, name: str) -> Callable[..., Any] | None:
        if name == "__call__" and class_attribute(self.kind, name) is vars(type)[name]:
            return partial(self._new_instance, view)
        return super().method(view, name)

    def inherited(self, view: Any, after: type, name: str) -> Any:
        """`super()` in `__new__` or in a class method looks along the class's own bases."""
        if after not in self.operand.__mro__:
            return super().inherited(view, after, name)
        found = self.present(
            self.scene.read(class_attribute, self.operand, name, after, name=f"{self.name}.{name}"), name
        )
        kind = subject_of(found).kind if is_view(found) else type(found)
        if kind in (classmethod, staticmethod):
            return MethodType(found.__func__, view) if kind is classmethod else found.__func__
        return found if kind in (FunctionType, BuiltinFunctionType) else self.refuse()

    def has_instance(self, value: Any) -> bool:
        return self.scene.builtins["isinstance"](value, self.operand)

    def _new_instance(self, view: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_view(self.optional("__getattribute__")):
            raise FusecTypeError(f"{self.name} has its own __getattribute__: make the object outside the function")
        new = self.optional("__new__")
        instance = new(view) if new is object.__new__ else new(view, *args, **kwargs)
        if type(instance) is view and (initialise := subject_of(instance).of_class("__init__")) is not object.__init__:
            initialise(instance, *args, **kwargs)
        return instance

    @property
    def description(self) -> str:
        return f"the class {self.name}"


class Instances(Outside):
    """The objects that the function makes of one class. Only what they take from the class is a read."""

    def attribute(self, view: Made, name: str) -> Any:
        own = object.__getattribute__(view, "__dict__")
        if name == "__dict__":
            return own
        if (found := self.of_class(name)) is object.__reduce_ex__:
            return partial(copies.reduced, view)
        if name in own and not (is_view(found) and hasattr(subject_of(found).kind, "__set__")):
            return own[name]
        if found is not ABSENT and type(found) is not MemberDescriptorType:
            return self.bound(found, view)
        missing = self.method(view, "__getattr__")
        return missing(name) if missing else self.present(ABSENT, name)

    def inherited(self, view: Made, after: type, name: str) -> Any:
        return self.bound(self.present(self.of_class(name, after), name), view)

    def set_attribute(self, view: Made, name: str, *value: Any) -> None:
        protocol = "set" if value else "delete"
        assign = self.of_class("__setattr__" if value else "__delattr__")
        if type(assign) in C_METHODS and is_view(found := self.of_class(name)):
            if issubclass(subject_of(found).kind, property):
                return (found.fset if value else found.fdel)(view, *value)
            if method := subject_of(found).method(found, f"__{protocol}__"):
                return method(view, *value)
        return assign(view, name, *value)

    def method(self, view: Made, name: str) -> Callable[..., Any] | None:
        found = self.of_class(name)
        return None if found is ABSENT or found is None else self.bound(found, view)


class Log(Outside):
    """A logger. Its messages go out while the function is traced, and all that is asked of it is a read."""

    EMITTERS = ("debug", "info", "warning", "warn", "error", "exception", "critical", "fatal", "log")

    def attribute(self, view: Any, name: str) -> Any:
        if name in self.EMITTERS:
            return getattr(self.operand, name)
        if name in ("isEnabledFor", "getChild"):  # these fill caches
            return lambda key: self.read(getattr(self.kind, name), self.scene.operand(key), suffix=f".{name}()")
        return super().attribute(view, name)


class Unreadable(Outside):
    """Something of a library's whose changes fusec could not notice."""

    def __init__(self, name: str) -> None:
        self.kind, self.name = object, name

    def attribute(self, view: Any, name: str) -> Any:
        return self._refuse_method(name)

    method = read = seen_class = Outside.refuse
