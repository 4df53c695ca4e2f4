"""Libraries, as a traced function sees them: adapted where they would not ask its arrays."""

from __future__ import annotations

import builtins
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.tracing.capture import copies, library_state
from fusec.frontend.tracing.capture.introspection import REPLACED, ask, unreadable
from fusec.frontend.tracing.capture.recipes import ABSENT
from fusec.frontend.tracing.capture.stock_modules import STOCK_METHODS
from fusec.frontend.tracing.capture.subjects import Log
from fusec.frontend.tracing.capture.torch_modules import call_module
from fusec.frontend.tracing.capture.trust import is_own
from fusec.frontend.tracing.capture.views import SequenceView, View, is_view, subject_of, unchangeable, unfollowable
from fusec.frontend.tracing.context import layouts
from fusec.frontend.tracing.context.classes import refuse_if_identity_is_unknown
from fusec.frontend.tracing.context.environment import ENVIRONMENT, environment
from fusec.frontend.tracing.context.handlers import as_eagerly, eager_too
from fusec.frontend.tracing.context.locating import is_users
from fusec.frontend.tracing.operations import constants, dispatch
from fusec.frontend.tracing.operations.numpy import names as numpy_names
from fusec.frontend.tracing.operations.numpy.dispatch import name_in_cupy
from fusec.frontend.tracing.operations.numpy.scalar_types import cast_for
from fusec.frontend.tracing.operations.substitutes import in_place_of, substitute_for
from fusec.frontend.tracing.operations.torch import names as torch_names
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray, has_array

_IMPURE = re.compile(
    r"rand|^torch.*\.(normal|bernoulli|multinomial|poisson)$|\.(load|loadtxt|\w*from_?(file|txt)|memmap)$"
    r"|^fusec.*\.cache_info$|^torch\.nn\.init"
)
_OF_LOGGING = (*Log.EMITTERS, "getLogger", "getLevelName")
_OF_UFUNCS = ("at", "reduce", "reduceat", "accumulate", "outer")
_CONFIGURATIONS = re.compile(r"torch\.backends\.|torch\..*config\.")


class LibraryModule(ModuleType):
    """A library's module as a traced function sees it. Each attribute is a read, since users patch and add them."""

    def __getattribute__(self, name: str) -> Any:
        path = object.__getattribute__(self, "__name__")
        if name == "__class__":
            return ModuleType
        if name == "__dict__":
            return unreadable(f"the namespace of {path}")
        real, way = object.__getattribute__(self, "real"), f"{path}.{name}"
        if name.startswith("__") or not ENVIRONMENT.get(None):
            return adapted(as_eagerly(getattr, real, name))
        if _CONFIGURATIONS.match(way) and _is_option(value := as_eagerly(getattr, real, name)):
            return _option(way, value)
        if (found := environment().scene.read(getattr, real, name, ABSENT, name=way)) is ABSENT:
            raise eager_too(AttributeError(f"module {path!r} has no attribute {name!r}"))
        is_type = type(found) is type and is_users(frame := sys._getframe(1))
        return (cast_for(found, frame, adapted(np.asarray)) or found) if is_type else found

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise unchangeable(f"{self.__name__}.{name}")

    def __dir__(self) -> list[str]:
        return dir(object.__getattribute__(self, "real"))


@cache
def _module(real: Any, path: str) -> LibraryModule:
    object.__setattr__(module := LibraryModule(path), "real", real)
    return module


def _is_option(value: Any) -> bool:
    return not (callable(value) or isinstance(value, ModuleType))


def _option(path: str, value: Any) -> Any:
    if type(value).__module__.startswith("torch.backends"):  # a group of flags
        return _module(value, path)
    return environment().scene.setting(path) if path in library_state.FLAGS else unreadable(path)


def adapted(value: Any) -> Any:
    """What a traced function gets in the place of something from a library. It gets the same object each time."""
    if is_view(value) or type(value) is LibraryModule:
        return value
    if isinstance(value, ModuleType):
        return unreadable(value.__name__) if _IMPURE.search(value.__name__) else _module(value, value.__name__)
    if not callable(value) or not isinstance(getattr(value, "__name__", None), str) or type(value).__hash__ is None:
        return substitute_for(value) or value
    return _adapted_callable(value)


def original_of(value: Any) -> Any:
    """The reverse of `adapted`."""
    if type(value) is LibraryModule:
        return object.__getattribute__(value, "real")
    if is_view(value) or not (type(value) is FunctionType or is_own(type(value))):
        return value
    name = next((name for name, each in REPLACED.items() if each is value), "")
    return vars(builtins).get(name) or (vars(value) if type(value).__dictoffset__ else {}).get("original", value)


@lru_cache(maxsize=4096)
def _adapted_callable(value: Any) -> Any:
    name, module = value.__name__, getattr(value, "__module__", None) or type(value).__module__
    library = module.partition(".")[0]
    if getattr(builtins, name, None) is value:
        return REPLACED.get(name, value)
    if path := library_state.name_of_getter(value):
        return in_place_of(value, partial(_setting, path, value))
    if (library, name) in (("torch", "set_grad_enabled"), ("torch", "enable_grad")):
        return in_place_of(value, partial(_refuse, f"torch.{name} cannot be traced: use torch.no_grad() or detach()"))
    is_impure = library in ("numpy", "cupy", "torch", "scipy", "fusec") and _IMPURE.search(f"{module}.{name}")
    if is_impure or (library_state.is_stateful(module, name) and not module.startswith("torch.nn.modules.")):
        return unreadable(f"{library}.{name}")
    if library == "logging" and value.__qualname__ == name and name[0].islower() and name not in _OF_LOGGING:
        return unreadable(f"logging.{name}")
    replacement = _replacement(library, name, value)
    if replacement is None:
        return substitute_for(value) or value
    function = in_place_of(value, replacement)
    if library == "cupy" and isinstance(ufunc := getattr(np, name_in_cupy(module, name), None), np.ufunc):
        vars(function).update({method: getattr(adapted(ufunc), method) for method in _OF_UFUNCS})
    return function


def _replacement(library: str, name: str, value: Any) -> Callable[..., Any] | None:
    """The function that a trace calls instead.

    Gives None if the original hands a traced array over by itself, or has nothing to do with arrays.
    """
    if library in ("cupy", "cupyx") and (name == "broadcast" or not isinstance(value, type)):
        return _from_cupy(name_in_cupy(getattr(value, "__module__", None) or "", name))
    match library, name:
        case "torch", "_wrapped_call_impl":
            return call_module
        case "torch", _ if method := STOCK_METHODS.get(getattr(value, "__qualname__", "")):
            return partial(method, adapted(sys.modules["torch"]), value)
        case "copy", "copy":
            return copies.shallow_copy
        case "logging", "getLogger":
            return lambda *args, **kwargs: environment().seen(value(*args, **kwargs))
        case "torch", "is_tensor":
            return lambda each: ask(each, lambda kind: issubclass(kind, sys.modules["torch"].Tensor))
        case "numpy", "isscalar":
            return lambda each: ask(each, _is_numpy_scalar) if isinstance(each, TracedArray) else value(each)
        case "numpy", "errstate":
            return _errstate
        case "torch", "no_grad" | "inference_mode":
            return partial(_without_gradients, name)
        case "numpy" | "torch", "arange" | "linspace":
            return constants.maker(value, is_evenly_spaced=True)
        case "torch", "tensor":
            return partial(_tensor, constants.maker(value))
        case "torch", "narrow" | "select":  # PyTorch's parser would ask for the start's value, and so pin it
            return lambda *args, **kwargs: dispatch.call_function(value, args, kwargs)
        case "torch", "from_numpy" | "as_tensor" | "asarray":
            return partial(_as_tensor, value)
    if name in {"numpy": numpy_names.CREATORS, "torch": torch_names.CREATORS}.get(library, ()):
        return partial(_created, library, name)
    # These two would take a refusal for arrays that differ.
    if library == "numpy" and (name in numpy_names.CONVERTERS or name in ("array_equal", "array_equiv")):
        return _on_traced(library, name, value)
    return None


def _as_tensor(as_tensor: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
    if has_array(data):
        return _converted(data, *args, **kwargs)
    tensor = constants.call_pinned(as_tensor, (data, *args), kwargs)
    return tensor if hasattr(data, "__dlpack__") else constants.made(tensor)  # an array's memory may be reused


def _tensor(make: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
    if has_array(data):
        return _converted(data, *args, **kwargs).detach().clone()
    return make(data, *args, **kwargs)


def _converted(array: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An array of any library as a tensor."""
    if not isinstance(array, TracedArray):
        raise FusecTypeError("a tensor cannot be made from a list of computed ones: use torch.stack")
    if not recording().is_torch:
        raise FusecTypeError("a function that is given no tensor cannot make one of an array: convert it outside")
    tensor = array if array._is_tensor else _made_by("torch", array)
    return tensor.to(*args, **{name: value for name, value in kwargs.items() if value})


def _refuse(message: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise FusecTypeError(message)


def _is_numpy_scalar(kind: type) -> bool:
    return issubclass(kind, np.generic)


def _setting(path: str, getter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The setting's value at the call that this trace stands for.

    Autograd and PyTorch's compiler trace later, under other settings.
    """
    if path in library_state.MODES and recording().is_torch:
        return getter(*args, **kwargs)
    if path not in library_state.MODES and any(each is not None for each in (*args, *kwargs.values())):
        raise unfollowable(path)
    switched = environment().switched
    value = switched[path] if path in switched else environment().scene.setting(path)
    is_live = value is library_state.UNKNOWN or isinstance(value, tuple)
    return as_eagerly(partial(getter, *args, **kwargs)) if is_live else value


@contextmanager
def _without_gradients(name: str) -> Iterator[None]:
    state = environment().switched
    before = dict(state)
    state["torch.is_grad_enabled"] = False
    if name == "inference_mode":
        state["torch.is_inference_mode_enabled"] = True
    try:
        with recording().gradients(False):
            yield
    finally:
        state.clear()
        state.update(before)


def _errstate(**actions: Any) -> Any:
    if "call" in actions or not {"raise", "call"}.isdisjoint(actions.values()):
        raise FusecTypeError("kernels do not report floating-point errors, so this errstate cannot be traced")
    return np.errstate(**actions)


def _created(library: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    array = _made_by(library, dispatch.call_named(library, name, args, kwargs))
    if isinstance(array, TracedArray) and len(args) <= 2 and not name.endswith("_like"):
        layouts.note_order(array, kwargs.get("order", "C"))
    return array


def _made_by(library: str, result: Any) -> Any:
    """A new array has the class of the library that makes it, whichever the arguments are from."""
    if not isinstance(result, TracedArray) or library not in sys.modules:
        return result
    return result.as_instance_of(getattr(sys.modules[library], "Tensor" if library == "torch" else "ndarray"))


def _on_traced(library: str, name: str, otherwise: Callable[..., Any] | None) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if name in ("asarray", "array") and args and type(args[0]) is View and _has_values(subject_of(args[0]).kind):
            args = subject_of(args[0]).read(np.asarray, runs_code=True), *args[1:]
        if args and type(args[0]) is SequenceView:
            args = list(args[0]), *args[1:]
        if otherwise is not None and not has_array([*args, *kwargs.values()]):
            result = otherwise(*args, **kwargs)
            return constants.made(result) if name == "array" and "copy" not in kwargs else result
        refuse_if_identity_is_unknown(name)
        result = dispatch.call_named(library, name, args, kwargs)
        if isinstance(result, TracedArray):
            order = args[2] if len(args) > 2 else kwargs.get("order")
            result = result.in_order({"ascontiguousarray": "C", "asfortranarray": "F"}.get(name, order))
        keeps_class = name == "asanyarray" and result.shape and not recording().is_torch
        return _made_by(library, result) if name in numpy_names.CONVERTERS and not keeps_class else result

    return call


def _has_values(kind: type) -> bool:
    return hasattr(kind, "__array__")


def _from_cupy(name: str) -> Callable[..., Any]:
    """CuPy's functions take only its own arrays, but they mean what NumPy's do."""
    if name == "get_array_module":
        return _array_module
    function = _on_traced("cupy", name, adapted(getattr(np, name, None)))
    if name in numpy_names.CREATORS:
        return lambda *args, **kwargs: _made_by("cupy", function(*args, **kwargs))
    return function


def _array_module(*arrays: Any) -> Any:
    cupy = sys.modules.get("cupy")
    is_on_device = any(ask(each, lambda kind: issubclass(kind, getattr(cupy, "ndarray", ()))) for each in arrays)
    return adapted(cupy if is_on_device else np)
