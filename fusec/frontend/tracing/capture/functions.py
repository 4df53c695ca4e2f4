"""Functions from outside. Their own code runs, with globals, cells and defaults that are reads of the real ones."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable
from functools import cached_property, partial
from operator import attrgetter
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from fusec.errors import FusecTypeError
from fusec.frontend.tracing.capture.recipes import ABSENT
from fusec.frontend.tracing.capture.subjects import Outside
from fusec.frontend.tracing.capture.trust import is_fixed, is_torch_module, is_trusted
from fusec.frontend.tracing.capture.views import is_view, subject_of
from fusec.frontend.tracing.context.environment import environment
from fusec.frontend.tracing.context.handlers import as_eagerly
from fusec.frontend.tracing.context.locating import USERS_MARK
from fusec.frontend.tracing.inlining import call_into

_INNER, _TAKES_OUT = attrgetter("source.function"), attrgetter("source.takes_out")


def cell_contents(function: FunctionType, number: int) -> Any:
    try:
        return function.__closure__[number].cell_contents  # type: ignore[index]
    except ValueError:  # the variable has no value yet
        return ABSENT


def _imported(namespace: dict[str, Any], name: str, names: Any, level: int) -> ModuleType:
    return builtins.__import__(name, namespace, None, names, level)


class Function(Outside):
    """A function that is written in Python."""

    def method(self, view: Any, name: str) -> Callable[..., Any] | None:
        if name != "__call__":
            return super().method(view, name)
        is_look_up = self._code.co_qualname == "singledispatch.<locals>.dispatch"  # which fills a cache
        return Cached(self.scene, self.operand, self.kind, self.name).call if is_look_up else self._copy

    def attribute(self, view: Any, name: str) -> Any:
        if name == "__call__":
            return view
        if name == "__get__":
            return lambda instance, owner=None: view if instance is None else MethodType(view, instance)
        found = super().attribute(view, name)
        return dict(found) if name == "__annotations__" else found  # `functools.wraps` needs a real dict

    @cached_property
    def _code(self) -> CodeType:
        return self.read(getattr, "__code__", by_value=True)

    @cached_property
    def _copy(self) -> FunctionType:
        scene, code = self.scene, self._code
        scene.enter(code)
        cells = tuple(CellType() for _ in code.co_freevars)
        for number, (name, cell) in enumerate(zip(code.co_freevars, cells)):
            if (value := scene.read_now(cell_contents, self.operand, number, name=name)) is not ABSENT:
                cell.cell_contents = value
            scene.protect(f"the variable {name}", cell)
        defaults, keyword_defaults = self.read(getattr, "__defaults__"), self.read(getattr, "__kwdefaults__")
        namespace = scene.read(getattr, self.operand, "__globals__", name="globals()")
        copy = FunctionType(code, scene.scope(namespace), None, defaults and tuple(defaults), cells)
        copy.__kwdefaults__ = keyword_defaults and dict(keyword_defaults)
        return copy


class Names(dict[str, Any]):
    """The builtins of a function's copy. Its globals are empty, so Python asks here for each of them too."""

    def __init__(self, namespace: Any) -> None:
        self.namespace = namespace
        self.forget()

    def forget(self) -> None:
        """Has each name read again at its next use."""
        self.clear()
        self.update({USERS_MARK: True, "__import__": self._import, "__build_class__": builtins.__build_class__})

    def __missing__(self, name: str) -> Any:
        subject = subject_of(self.namespace)
        found = subject.scene.read_now(dict.get, subject.operand, name, ABSENT, name=name)
        if found is ABSENT and (found := subject.scene.builtins.get(name, ABSENT)) is ABSENT:
            found = subject.scene.read(getattr, builtins, name, ABSENT, name=name)  # the user may have put it there
        if found is ABSENT:
            raise KeyError(name)
        self[name] = found
        return found

    def _import(self, name: str, _globals: Any = None, _locals: Any = None, names: Any = (), level: int = 0) -> Any:
        subject = subject_of(self.namespace)
        if not level and is_trusted(name) and is_fixed(module := as_eagerly(__import__, name, None, None, names)):
            return subject.scene.seen(module)
        return subject.scene.read(_imported, subject.operand, name, tuple(names or ()), level, name=name)


class _Decorated(Outside):
    """An object that is called, and bound to an instance, as a function is."""

    call: Callable[..., Any]

    def method(self, view: Any, name: str) -> Callable[..., Any] | None:
        if name == "__get__":
            return lambda instance, _: partial(view, instance)
        return self.call if name == "__call__" else super().method(view, name)


class Cached(_Decorated):
    """A function under `functools.cache`. It gives what it once computed, so the read is a call of the real one."""

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            operands = [*map(self.scene.operand, (*args, *kwargs.values()))]
        except FusecTypeError:
            raise FusecTypeError(
                f"{self.name} has a cache, and is given what the function has computed: "
                "call it outside the fused function, and pass the result"
            ) from None
        if (key := (*kwargs, *operands, *map(type, operands))) not in self._results:
            call = (_call_with_keywords, tuple(kwargs)) if kwargs else (operator.call,)
            self._results[key] = self.read(*call, *operands, suffix="()", runs_code=True)
        return self._results[key]

    @cached_property
    def _results(self) -> dict[tuple[Any, ...], Any]:
        return {}


def _call_with_keywords(function: Callable[..., Any], keywords: tuple[str, ...], *values: Any) -> Any:
    return function(*values[: -len(keywords)], **dict(zip(keywords, values[-len(keywords) :])))


class Fused(_Decorated):
    """Another fused function, whose steps join this trace."""

    def attribute(self, view: Any, name: str) -> Any:
        function = self.read(_INNER)
        if name in ("__call__", "forward"):
            return view
        if not (name.startswith("__") or (is_view(function) and is_torch_module(subject_of(function).kind))):
            raise FusecTypeError(f"{name} of a fused function cannot be traced: use it outside")
        return getattr(function, name)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        takes_out = self.read(_TAKES_OUT) if "out" in kwargs else False
        is_own = environment().usage.takes_out if takes_out is None else takes_out
        out = None if is_own else kwargs.pop("out", None)
        return call_into(out, self.read(_INNER), args, kwargs)
