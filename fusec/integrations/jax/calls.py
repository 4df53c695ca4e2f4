"""A user's call on JAX's arrays or tracers. It is imported when the first of those is met.

A fused function can be traced in two ways. JAX traces one that is spelled with `jax.numpy`, and fusec translates the
jaxpr. fusec's own tracer takes one that is spelled with NumPy, as it does on any arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from traceback import walk_tb
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fusec.errors import CompilerFault, FusecError, FusecIndexError, FusecValueError
from fusec.frontend.casting import is_scalar
from fusec.frontend.einsum.source import EinsumSource
from fusec.frontend.source import ArrayType, Probes, Source, Traced
from fusec.frontend.tracing import Pullback, is_leaf
from fusec.frontend.tracing.capture.leaves import described_if_possible
from fusec.frontend.tracing.capture.recipes import Recipe
from fusec.integrations.jax.chains import Chain, Snapshot, type_of
from fusec.integrations.jax.primitive import bind
from fusec.integrations.jax.translation import JaxprSource
from fusec.runtime.dispatch.arguments import refuse_own_einsum
from fusec.runtime.dispatch.dispatcher import Dispatcher
from fusec.runtime.options import Options


class _Recorded(NamedTuple):
    """A call that is ready for the primitive."""

    chain: Chain
    arrays: Sequence[Any]


def call(
    dispatcher: Dispatcher, arguments: Sequence[Any], out: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    source, options = dispatcher.source, replace(dispatcher.options, schedule=None)
    function = getattr(source, "function", None)
    by_fusec = partial(_traced_by_fusec, source, options, arguments)
    by_jax = partial(_traced_by_jax, function, options, args, kwargs)
    has_tracers = any(isinstance(each, jax.core.Tracer) for each in arguments)
    if not has_tracers and not (function and out is None and _needs_jaxpr(dispatcher, arguments, by_jax)):
        return dispatcher.run_settled(arguments, out)
    if out is not None:
        raise FusecValueError("out= cannot be used under JAX's transforms: use the result that is returned")
    recorded = _traced_either_way(function, by_jax, by_fusec) if function else by_fusec()
    if options.comm or options.device:
        raise FusecValueError("comm= and device= cannot be used in a JAX program: use shard_map and device_put")
    return recorded.chain.traced.results(bind(recorded.chain, *recorded.arrays), arguments)


def planner(
    dispatcher: Dispatcher, arguments: Sequence[Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Dispatcher:
    """The dispatcher that can plan or tune the call of a fused function."""
    function, options = dispatcher.source.function, dispatcher.options  # type: ignore[attr-defined]
    by_jax = partial(_traced_by_jax, function, options, args, kwargs)
    if not _needs_jaxpr(dispatcher, arguments, by_jax):
        return dispatcher
    by_fusec = partial(_traced_by_fusec, dispatcher.source, options, arguments)
    _traced_either_way(function, by_jax, by_fusec)  # for its error
    return dispatcher.derived(_TracedByJax(function), options)


@dataclass(frozen=True)
class _TracedByJax:
    """A function as a Source. Its flat arguments are its arrays and then its Chain, so JAX traces each call."""

    traced: Callable[..., Any]

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        recorded = _traced_by_jax(self.traced, Options(), args, kwargs)
        return *recorded.arrays, recorded.chain

    def steadiness(self, args: tuple[Any, ...]) -> Probes | None:
        return None

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        return arguments[-1].traced


def _needs_jaxpr(dispatcher: Dispatcher, arguments: Sequence[Any], by_jax: Callable[[], _Recorded]) -> bool:
    """Whether fusec's own tracer, whose warm calls are far quicker, refuses a call or gives other dtypes than JAX."""
    described, canonical = [*map(described_if_possible, arguments)], jax.dtypes.canonicalize_dtype
    key = canonical(float), *[type(each) if is_scalar(each) else each for each in described]
    if (answer := dispatcher.related.get(key)) is not None:
        return answer
    try:
        own = [each.dtype.numpy for each in dispatcher.source.trace(described, None).graph.outputs]
    except FusecIndexError:  # JAX would clamp the subscript
        return False
    except Exception:  # if JAX fails too, the user gets the error of the tracer that fits the spelling
        return dispatcher.related.remember(key, True)
    given = [each for each in arguments if hasattr(each, "dtype")]
    if len({*own, *[each.dtype for each in given]}) == 1 or getattr(dispatcher.source, "may_write", False):
        return dispatcher.related.remember(key, False)
    try:
        theirs = [each.dtype.numpy for each in by_jax().chain.traced.graph.outputs]
    except Exception:  # it is spelled with NumPy, and has NumPy's dtypes
        return dispatcher.related.remember(key, False)
    return dispatcher.related.remember(key, len(own) == len(theirs) and [*map(canonical, own)] != theirs)


def _traced_either_way(function: Any, by_jax: Callable[[], _Recorded], by_fusec: Callable[[], _Recorded]) -> _Recorded:
    """If both fail, fusec's error stands, unless that is only about a function of JAX's."""
    if isinstance(getattr(function, "func", None), Pullback):
        return _traced_pullback(by_fusec)
    try:
        return by_jax()
    except CompilerFault:
        raise
    except Exception as error:
        of_jax = error
    try:
        return by_fusec()
    except FusecError as error:
        if not (_has_met_jax(error) or isinstance(of_jax, FusecError)):
            raise
    except Exception:
        if isinstance(of_jax, jax.errors.TracerArrayConversionError):  # the function has handed a tracer to NumPy
            raise
    raise of_jax


def _traced_pullback(by_fusec: Callable[[], _Recorded]) -> _Recorded:
    """Only fusec's own tracer can run what `fusec.vjp` makes."""
    try:
        return by_fusec()
    except Exception as error:
        error.add_note("fusec.vjp takes NumPy's spellings. For a function that is spelled with JAX, use jax.vjp.")
        raise


def _has_met_jax(error: BaseException) -> bool:
    return any(frame.f_globals.get("__name__", "").startswith("jax.") for frame, _ in walk_tb(error.__traceback__))


def _traced_by_jax(function: Any, options: Options, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> _Recorded:
    """JAX's arrays among the arguments are traced. Those that the function captures become the jaxpr's constants."""
    leaves, tree = jax.tree.flatten((args, [*kwargs.values()]))
    given = {id(each): each for each in leaves if isinstance(each, jax.Array)}

    def traced(*tracers: Any) -> Any:
        stand_ins = dict(zip(given, tracers))
        positional, named = jax.tree.unflatten(tree, [stand_ins.get(id(each), _read_only(each)) for each in leaves])
        return function(*positional, **dict(zip(kwargs, named)))

    closed, shapes = jax.make_jaxpr(traced, return_shape=True)(*given.values())
    arrays = [*map(jnp.asarray, closed.consts), *given.values()]
    return _Recorded(Chain.of(JaxprSource(closed.jaxpr), options, arrays).giving(jax.tree.structure(shapes)), arrays)


def _read_only(value: Any) -> Any:
    """NumPy's arrays are not traced, so a write would change the user's own, even in a call that is then refused."""
    return np.broadcast_to(value, value.shape) if type(value) is np.ndarray else value


def _traced_by_fusec(source: Source, options: Options, arguments: Sequence[Any]) -> _Recorded:
    arrays = {at: _as_array(each) for at, each in enumerate(arguments) if _is_array(each)}
    # A JAX program keeps Python's numbers as constants, so none needs to pick at run time.
    described = [replace(each, pins_numbers=True) if isinstance(each, Recipe) else each for each in arguments]
    described = [type_of(arrays[at]) if at in arrays else each for at, each in enumerate(described)]
    if isinstance(source, EinsumSource) and not source.dtype:
        source = _with_dtype_of_jax(source, [arrays.get(at, each) for at, each in enumerate(arguments)])
    snapshot = Snapshot.of(source, described)
    if snapshot.plain.writes:
        raise snapshot.plain.writes[0].target.refusal("{} cannot be changed in place in a JAX program")
    return _Recorded(Chain.of(snapshot, options, [*arrays.values()]), [*arrays.values()])


def _with_dtype_of_jax(source: EinsumSource, arguments: Sequence[Any]) -> EinsumSource:
    operands = arguments[: len(source.subscripts.inputs)]
    if not all(map(is_leaf, operands)) or len({getattr(each, "dtype", None) for each in operands}) == 1:
        return source
    return EinsumSource(source.subscripts, jnp.result_type(*operands), "unsafe", source.conjugated)


def _is_array(value: Any) -> bool:
    return isinstance(value, list | tuple) or (is_leaf(value) and not is_scalar(value))


def _as_array(value: Any) -> jax.Array:
    if not isinstance(value, jax.Array):
        refuse_own_einsum(type(value), "an array")
    return jnp.asarray(value)
