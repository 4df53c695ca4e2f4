"""The public functions: the three ways to write a chain (`einsum`, `fuse` and `compile`), and `vjp`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, overload

from fusec.api.callers import Caller
from fusec.api.function import Function
from fusec.api.options import frozen, parse_comm, parse_options
from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.einsum import ncon as notation
from fusec.frontend.einsum.source import EinsumSource, split_call
from fusec.frontend.source import Source
from fusec.integrations import frameworks
from fusec.integrations.torch.registry import NOTATIONS, Notation
from fusec.integrations.torch.routing import is_compiling
from fusec.runtime.dispatch.dispatcher import Dispatcher
from fusec.runtime.options import Options
from fusec.support.caches import BoundedCache
from fusec.support.forks import delaying_forks

_einsums: BoundedCache[Any, Dispatcher] = BoundedCache(4096)
"""The key is the subscripts, together with the settings if there are any."""
_ABSENT = object()


def einsum(
    subscripts: Any = _ABSENT, /, *operands: Any, out: Any = None, alpha: Any = 1.0, beta: Any = 0.0, **settings: Any
) -> Any:
    """`alpha * numpy.einsum(subscripts, *operands) + beta * out`, as fused kernels.

    The other keywords are NumPy's `dtype`, `order`, `casting` and `optimize`, and fusec's options.
    """
    return _einsum(subscripts, operands, out, alpha, beta, settings)


def contract(
    subscripts: str, a: Any, b: Any, alpha: Any = 1.0, beta: Any = 0.0, out: Any = None, **settings: Any
) -> Any:
    """`alpha * einsum(subscripts, a, b) + beta * out`, with the arguments of GPU4PySCF's `contract`."""
    if not isinstance(subscripts, str):
        _collective(_refuse_subscripts, settings)(subscripts)
    return _einsum(subscripts, (a, b), out, alpha, beta, settings)


def _refuse_subscripts(subscripts: Any) -> NoReturn:
    raise FusecTypeError(f"the subscripts must be a string, not {type(subscripts).__name__}")


def _einsum(
    subscripts: Any, operands: tuple[Any, ...], out: Any, alpha: Any, beta: Any, settings: dict[str, Any]
) -> Any:
    if is_compiling():
        from fusec.integrations.torch import dynamo

        return dynamo.notation("einsum", (subscripts, *operands), {"alpha": alpha, "beta": beta}, settings, out)
    is_plain = type(alpha) is float is type(beta) and alpha == 1.0 and beta == 0.0
    factors = {} if is_plain else {"alpha": alpha, "beta": beta}
    if type(subscripts) is str and not settings and (dispatcher := _einsums.get(subscripts)):
        return dispatcher.call(operands, factors, out)
    return _collective(_call_einsum, settings)(subscripts, operands, factors, out, settings)


def _call_einsum(subscripts: Any, operands: tuple[Any, ...], factors: Any, out: Any, settings: dict[str, Any]) -> Any:
    if type(subscripts) is not str:
        subscripts, operands = split_call(() if subscripts is _ABSENT else (subscripts, *operands))
    return _einsum_dispatcher(subscripts, settings).call(operands, factors, out)


def ncon(
    tensors: Sequence[Any],
    network: Sequence[Sequence[int]],
    /,
    conj: Sequence[bool] | None = None,
    *,
    order: Sequence[int] | None = None,
    output: Sequence[int] | None = None,
    out: Any = None,
    alpha: Any = 1.0,
    beta: Any = 0.0,
    **settings: Any,
) -> Any:
    """Contracts tensors whose axes have integer labels. Positive ones are summed; -1, -2, ... are the result's axes.

    `conj` has a flag for each tensor. `order` lists the positive labels in the order to sum them in, in place of a path
    search, and `output` the negative ones in the order of the result's axes. The other keywords are `einsum`'s.
    """
    if is_compiling():
        from fusec.integrations.torch import dynamo

        keywords = {"conj": conj, "order": order, "output": output, "alpha": alpha, "beta": beta}
        return dynamo.notation("ncon", (tensors, network), keywords, settings, out)

    def call() -> Any:
        operands, subscripts = notation.tensors_of(tensors), notation.subscripts_of(network, output)
        if order is not None and "optimize" in settings:
            raise FusecValueError("order and optimize both give the path: use one of them")
        own = settings if order is None else {**settings, "optimize": notation.path_of(subscripts, order)}
        dispatcher = _einsum_dispatcher(subscripts, own, notation.conjugated(conj, len(subscripts.inputs)))
        return dispatcher.call(operands, {"alpha": alpha, "beta": beta}, out)

    return _collective(call, settings)()


def _collective(function: Callable[..., Any], settings: dict[str, Any]) -> Callable[..., Any]:
    """Under `comm`, wraps the function so that even a mistake in one rank's subscripts is raised on all ranks."""
    if (comm := settings.get("comm")) is None:
        return function
    return parse_comm(comm).together(function, settings.get("device"))


def _einsum_dispatcher(subscripts: Any, settings: dict[str, Any], conjugated: tuple[int, ...] = ()) -> Dispatcher:
    parts = [(name, type(value), frozen(name, value)) for name, value in settings.items()]
    key = (subscripts, conjugated, *parts) if settings or conjugated else subscripts
    try:
        dispatcher = _einsums.get(key)
    except TypeError:  # a setting cannot be hashed
        return _new_einsum(subscripts, conjugated, **settings)
    return dispatcher or _einsums.remember(key, _new_einsum(subscripts, conjugated, **settings))


@delaying_forks
def _new_einsum(
    subscripts: Any,
    conjugated: tuple[int, ...],
    /,
    dtype: Any = None,
    order: Any = "C",
    casting: str = "safe",
    **options: Any,
) -> Dispatcher:
    letter = "C" if order is None else order.upper() if isinstance(order, str) else None
    if letter not in ("C", "F", "A", "K"):
        raise FusecValueError(f"order must be one of 'C', 'F', 'A', 'K', not {order!r}")
    return Dispatcher(
        EinsumSource(subscripts, dtype, casting, conjugated), parse_options(options), letter, frameworks.route
    )


NOTATIONS.update({each.__name__: Notation(each, partial(_new_einsum, "", ())) for each in (einsum, ncon)})


@overload
def fuse(function: Callable[..., Any], /, **options: Any) -> Function: ...
@overload
def fuse(**options: Any) -> Callable[[Callable[..., Any]], Function]: ...
@delaying_forks
def fuse(function: Any = None, /, **options: Any) -> Any:
    """A decorator that compiles a Python function of contractions and arithmetic as a whole."""
    from fusec.frontend.tracing import TracedFunction  # slow to import

    chosen = parse_options(options)

    def decorate(function: Callable[..., Any]) -> Function:
        if isinstance(function, Function):
            return function.with_options(**options)
        if not callable(function):
            raise FusecTypeError(f"fuse takes a function, not {type(function).__name__}; text is for fusec.compile")
        if isinstance(function, getattr(sys.modules.get("torch.nn"), "Module", ())):
            from fusec.api.modules import FusedModule  # which imports PyTorch

            return FusedModule(TracedFunction(function), chosen)
        return Function(TracedFunction(function), chosen)

    return decorate if function is None else decorate(function)


@delaying_forks
def compile(text: str, /, **options: Any) -> Program:
    """A Function from defs, bare statements or an einsum string. With several defs, `program["name"]` picks one."""
    from fusec.frontend.language import is_program, parse  # slow to import

    if not isinstance(text, str):
        raise FusecTypeError(f"compile takes a string, not {type(text).__name__}; functions are for fusec.fuse")
    return Program(parse(text) if is_program(text) else {"": EinsumSource(text)}, parse_options(options))


@delaying_forks
def vjp(function: Callable[..., Any], /, wrt: int | Sequence[int] | None = None) -> Function:
    """A Function of `(*arguments, *cotangents)`, with one cotangent for each result, that gives the gradients.

    They are those of the positional arguments `wrt`; by default, of all that are floating-point or complex arrays.
    """
    from fusec.frontend.tracing import Pullback, TracedFunction  # slow to import

    if not callable(function):
        raise FusecTypeError(f"vjp takes a function, not {type(function).__name__}; compile text with fusec.compile")
    fused = getattr(function, "__func__", function)
    options = fused._dispatcher.options if isinstance(fused, Caller) else Options()
    return Function(TracedFunction(Pullback.checked(wrt).of(function)), options.for_gradients)


class UnknownDef(FusecValueError, KeyError):
    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class Program(Function):
    """The Functions of a text, by name. If there is only one, this is that Function too."""

    def __init__(self, sources: Mapping[str, Source], options: Options) -> None:
        super().__init__(next(iter(sources.values())) if len(sources) == 1 else _Unchosen(list(sources)), options)
        self._sources, self.__name__ = sources, ", ".join(sources)
        self._functions = {name: Program({name: sources[name]}, options) for name in sources if len(sources) > 1}

    def with_options(self, **options: Any) -> Program:
        return Program(self._sources, parse_options(options, self._dispatcher.options))

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._sources, self._dispatcher.options)

    def __getitem__(self, name: str) -> Function:
        if not name or name not in list(self._sources):
            raise UnknownDef(f"the program has no def {name!r}; it has {', '.join(self) or 'none'}")
        return self._functions.get(name, self)

    def __iter__(self) -> Iterator[str]:
        return filter(None, self._sources)


class _Unchosen:
    """The Source of a program with several defs."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def arguments(self, *_: Any, **__: Any) -> Any:
        raise FusecTypeError(
            f"the program has the defs {', '.join(self._names)}: call one, as program[{self._names[0]!r}]"
        )

    steadiness = trace = arguments
