"""A jaxpr as a Source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, cast

import numpy as np
from jax.extend.core import Jaxpr

from fusec.errors import FusecTypeError
from fusec.frontend.modes import tensors_on
from fusec.frontend.source import SHARDS, ArrayType, Probes, Traced
from fusec.frontend.tracing.context.environment import ENVIRONMENT, Environment, Scene
from fusec.frontend.tracing.context.usage import NO_USAGE
from fusec.frontend.tracing.operations import dispatch
from fusec.frontend.tracing.recording import RECORDING, Constants, Recording
from fusec.frontend.tracing.results import Results, finished
from fusec.frontend.tracing.values import TracedArray
from fusec.integrations.jax.translation import bits, control, custom, folds, pointwise, shapes, subscripting, windows
from fusec.integrations.jax.translation.running import RULES, run
from fusec.integrations.jax.translation.steps import Steps, flattened, type_of
from fusec.support.structures import tuple_of

for _module in (bits, control, custom, folds, pointwise, shapes, subscripting, windows):
    RULES.update(_module.RULES)


class JaxprSource:
    """Takes an array for each of the jaxpr's constants and then for each of its inputs, and gives a tuple of arrays."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr = jaxpr

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        return args

    def steadiness(self, args: tuple[Any, ...]) -> Probes | None:
        return ()

    @cached_property
    def _steps(self) -> Steps:
        return flattened(self.jaxpr)

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        if SHARDS.get() is not None:  # a jaxpr has one shard's extents among its numbers
            raise FusecTypeError("a function of JAX's arrays cannot be shared among MPI ranks: use shard_map")
        types = [type_of(each.aval) for each in self._steps.inputs]
        if list(arguments) != types:
            raise FusecTypeError(f"the jaxpr takes ({_listed(types)}), not ({_listed(arguments)})")
        record = Recording(np.ndarray, Constants.TRACED)
        # Only the capture of a Python function asks for a scene.
        environment = Environment(dispatch, cast(Scene, None), NO_USAGE)
        with ExitStack() as stack:
            stack.callback(RECORDING.reset, RECORDING.set(record))
            stack.callback(ENVIRONMENT.reset, ENVIRONMENT.set(environment))
            stack.enter_context(tensors_on(None))
            inputs = [TracedArray.of(record.array_input(position, *each)) for position, each in enumerate(types)]
            results = [each.operand for each in run(self._steps, inputs)]
            return finished(record, Results(results, [], tuple_of(len(results))), outs, (), ())


def _listed(arguments: Sequence[Any]) -> str:
    return ", ".join(f"{x.dtype}{[*x.shape]}" if isinstance(x, ArrayType) else type(x).__name__ for x in arguments)
