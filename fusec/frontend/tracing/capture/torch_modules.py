"""What users hang into PyTorch: hooks around a module's `forward`, and patches to its functions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from fusec.errors import FusecTypeError
from fusec.frontend.tracing.capture.trust import C_METHODS, is_library_code
from fusec.frontend.tracing.capture.views import Made, is_view, subject_of
from fusec.frontend.tracing.context.environment import Scene

_ALIASES = {"F": "torch.nn.functional", "torch": "torch"}


def asked(question: Callable[[Any], Any], module: Any) -> Any:
    """The answer for the real module, which each call checks."""
    is_outside = is_view(module) and not issubclass(type(module), Made)
    return subject_of(module).read(question) if is_outside else question(module)


def watch_calls(scene: Scene, method: FunctionType) -> None:
    """A stock layer's method runs as it is, so it would call a patch to one of PyTorch's functions unobserved."""
    names = method.__code__.co_names
    for module in [sys.modules[path] for alias, path in _ALIASES.items() if alias in names]:
        _refuse_patches(scene, module, [name for name in names if callable(vars(module).get(name))])


def watch_methods(scene: Scene, names: Iterable[str]) -> None:
    """A traced tensor has PyTorch's own methods, whatever has been put in their place."""
    tensor = sys.modules["torch"].Tensor
    compiled = vars(tensor.__base__)
    _refuse_patches(scene, tensor, [name for name in sorted(names) if type(compiled.get(name)) in C_METHODS])


def _refuse_patches(scene: Scene, holder: Any, names: Iterable[str]) -> None:
    for name in names:
        way = f"{holder.__name__}.{name}"
        if not is_library_code(holder, name, scene.read(getattr, holder, name, name=way, by_value=True)):
            raise FusecTypeError(
                f"{way} has been replaced, which cannot be traced here: call the replacement by a name of your own"
            )


def _hooks(module: Any) -> str:
    """The kind of hook that a call of the module would run, or the worst if there are several."""
    shared = sys.modules["torch.nn.modules.module"]
    if module._backward_hooks or module._backward_pre_hooks:
        return "backward"
    if shared._global_forward_hooks or shared._global_forward_pre_hooks:
        return "global"
    if shared._global_backward_hooks or shared._global_backward_pre_hooks:
        return "global"
    return "forward" if module._forward_hooks or module._forward_pre_hooks else ""


def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `Module.__call__`, which would hand a compiled module to PyTorch's own tracer."""
    hooks = asked(_hooks, module)
    if hooks in ("backward", "global"):
        raise FusecTypeError(f"a module's {hooks} hooks cannot be traced: remove them, or call the module outside")
    return (module._call_impl if hooks else module.forward)(*args, **kwargs)
