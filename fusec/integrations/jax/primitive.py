"""A chain as one of JAX's primitives. Each of JAX's transforms gives the same primitive, with another chain."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from fusec.frontend.batching import BatchedSource
from fusec.frontend.gradients.source import GradientSource, TangentSource
from fusec.frontend.source import Source
from fusec.integrations.flat_calls import FlatSource, split
from fusec.integrations.jax.chains import Chain
from fusec.integrations.jax.lowering import lower

CALL = Primitive("fusec_call")
CALL.multiple_results = True


def bind(chain: Chain, *arrays: Any) -> Sequence[Any]:
    """Under `shard_map`, all operands of a primitive must vary over the same axes of the mesh."""
    varying = [jax.typeof(each).manual_axis_type.varying for each in arrays]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    operands = [jax.lax.pcast(each, axes, to="varying") if axes else each for each, axes in zip(arrays, missing)]
    return CALL.bind(*operands, chain=chain)


def _bind_derived(chain: Chain, source: Source, arrays: Sequence[Any]) -> Sequence[Any]:
    return bind(Chain.of(source, chain.options.for_gradients, arrays), *arrays)


_jitted = jax.jit(CALL.bind, static_argnames="chain")


@CALL.def_impl
def _run(*arrays: Any, chain: Chain) -> Sequence[Any]:
    with jax.disable_jit(False):
        return _jitted(*arrays, chain=chain)


@CALL.def_abstract_eval
def _result_types(*operands: Any, chain: Chain) -> list[Any]:
    """A kernel sees whole arrays, so outside of `shard_map` its results are replicated."""
    graph = chain.traced.graph
    like = operands[0] if operands else jax.core.ShapedArray((), jnp.float32)
    sharding = like.sharding.update(spec=PartitionSpec())
    return [like.update(graph.shape(each), each.dtype.numpy, False, sharding=sharding) for each in graph.outputs]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, chain: Chain) -> tuple[Sequence[Any], list[Any]]:
    """The tangents have a call of their own, which is linear in them, so that JAX can transpose it."""
    given = {at: each for at, each in enumerate(tangents) if type(each) is not ad.Zero and _is_inexact(primals[at])}
    source = TangentSource(chain.source, range(len(primals), len(primals) + len(given)), tuple(given))
    results = bind(chain, *primals)
    found = _bind_derived(chain, source, [*primals, *given.values()]) if given else results
    zeros = [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
    return results, [tangent if given and _is_inexact(tangent) else zero for tangent, zero in zip(found, zeros)]


def _transpose(cotangents: Sequence[Any], *operands: Any, chain: Chain) -> list[Any]:
    linear = [at for at, each in enumerate(operands) if ad.is_undefined_primal(each)]
    source, primals, wrt = chain.source, [*operands], linear
    if isinstance(source, TangentSource) and min(linear) >= source.seeds.start:  # its transpose is reverse mode
        primals, wrt = primals[: source.seeds.start], [source.wrt[source.seeds.index(at)] for at in linear]
        source = source.forward
    # The chain is linear in the other operands, so it has the same gradient wherever they are.
    primals = [ad.zeros_like_aval(each.aval) if ad.is_undefined_primal(each) else each for each in primals]
    # JAX's cotangents are the conjugates of fusec's and PyTorch's.
    seeds = [None if type(each) is ad.Zero else jnp.conj(each) for each in cotangents]
    values, constants = split([*primals, *seeds])
    gradients = GradientSource(source, range(len(primals), len(constants)), tuple(wrt))
    found: list[Any] = [None] * len(operands)
    for at, gradient in zip(linear, _bind_derived(chain, FlatSource(gradients, constants), [*values.values()])):
        if gradient.shape == operands[at].aval.shape:  # an unused operand's gradient is empty
            found[at] = jnp.conj(gradient)
    return found


def _batched(operands: Sequence[Any], axes: Sequence[int | None], *, chain: Chain) -> tuple[Sequence[Any], list[int]]:
    results = _bind_derived(chain, BatchedSource(chain.source, tuple(axes)), operands)
    return results, [0] * len(results)


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)


ad.primitive_jvps[CALL] = _jvp
ad.primitive_transposes[CALL] = _transpose
batching.primitive_batchers[CALL] = _batched
mlir.register_lowering(CALL, partial(lower, "cpu"), platform="cpu")
mlir.register_lowering(CALL, partial(lower, "cuda"), platform="cuda")
