"""What a Function and a Plan have in common: the user calls them."""

from __future__ import annotations

from functools import partial
from types import MethodType
from typing import Any

from fusec.integrations.torch.routing import is_compiling
from fusec.runtime.dispatch.dispatcher import NOT_GIVEN, Dispatcher

_OF_METHODS = ("__name__", "source", "plan", "tune", "with_options")


class Caller:
    """The public face of a Dispatcher."""

    _as_forward: dict[str, Any] | None = None
    """If it is a class's `forward`, the attributes that a real method would have."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self.source = dispatcher, dispatcher.source

    def __call__(self, /, *args: Any, out: Any = NOT_GIVEN, **kwargs: Any) -> Any:
        dispatcher = self._dispatcher
        if is_compiling():
            from fusec.integrations.torch import dynamo

            return dynamo.call(dispatcher, args, kwargs if out is NOT_GIVEN else {**kwargs, "out": out})
        return dispatcher.call(args, kwargs, None if out is NOT_GIVEN else dispatcher.destination(args, kwargs, out))

    def __set_name__(self, owner: type, name: str) -> None:
        if name == "forward":
            shared = {each: getattr(self, each, None) for each in _OF_METHODS}
            code = Caller.__call__.__code__  # which torch.export asks for
            self.__dict__.update(_as_forward={**shared, "__func__": self}, __code__=code)

    def _method_of(self, instance: Any) -> Any:
        """The method of an instance.

        Unless its function is written in Python, `torch.compile` can neither make a method nor take it for a `forward`.
        """
        if is_compiling():
            return partial(self, instance)
        if not self._as_forward:
            return MethodType(self, instance)
        method = partial(self, instance)
        method.__dict__.update(self._as_forward, __self__=instance)
        return method
