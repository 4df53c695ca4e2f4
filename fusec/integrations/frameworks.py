"""Hands a call to the framework that must see it. Each framework has a folder beside this file, and a case here."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from fusec.integrations.jax import routing as jax
from fusec.integrations.torch import routing as torch
from fusec.runtime.dispatch.dispatcher import Dispatcher, as_sequence


def route(
    dispatcher: Dispatcher, arguments: Sequence[Any], out: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """Runs a call that matched no bound call.

    A warm call never comes here, so whatever makes a framework want a call must be part of the call's signature.
    """
    if any(map(torch.is_tensor, (*arguments, *as_sequence(out)))):
        return torch.route(dispatcher, arguments, out)
    if jax.has_arrays(arguments, args, kwargs):
        return jax.calls().call(dispatcher, arguments, out, args, kwargs)
    return dispatcher.run_settled(arguments, out)


def planner(dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Dispatcher:
    """The dispatcher that plans or tunes such a call. It is another if a framework must trace the function."""
    if hasattr(dispatcher.source, "function") and "jax" in sys.modules:
        arguments = dispatcher.arguments(args, kwargs)
        if jax.has_arrays(arguments, args, kwargs):
            return jax.calls().planner(dispatcher, arguments, args, kwargs)
    return dispatcher


def untracked(arguments: Sequence[Any]) -> list[Any]:
    """The arguments without any framework's history, for a use that only looks at them, such as planning."""
    return [each.detach() if torch.require_gradients([each]) else each for each in arguments]
