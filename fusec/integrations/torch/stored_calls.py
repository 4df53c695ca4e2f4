"""The options that go along with a stored chain, and the dispatcher that runs one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusec.driver.memory import MemoryLimit
from fusec.errors import FusecValueError
from fusec.frontend.stored.reader import StoredSource, reading
from fusec.runtime.dispatch.dispatcher import Dispatcher
from fusec.runtime.options import Options


def settings_of(dispatcher: Dispatcher) -> dict[str, Any]:
    """Those that do not depend on the machine. The others have their defaults where the chain is loaded."""
    options = dispatcher.options
    if options.comm:
        raise FusecValueError("a call with the option comm cannot be stored, since its ranks are this job's")
    return {
        "order": dispatcher.order,
        "backend": options.backend,
        "precision": options.precision,
        "optimize": options.optimize if _is_plain(options.optimize) else None,
        "memory_limit": options.memory_limit,
        "min_slices": options.min_slices,
    }


def loaded(text: str) -> Dispatcher:
    source = StoredSource(text)
    with reading():
        match source.settings:
            case {
                "order": "C" | "F" | "A" | "K" as order,
                "backend": "auto" | "generated" | "library" as backend,
                "precision": "full" | "tf32" as precision,
                "optimize": optimize,
                "memory_limit": None | [None | int(), int() | float()] as limit,
                "min_slices": int(slices),
            } if slices > 0:
                options = Options(
                    backend=backend,
                    precision=precision,
                    optimize=_without_lists(optimize),
                    memory_limit=MemoryLimit(*limit) if limit else None,
                    min_slices=slices,
                )
                return Dispatcher(source, options, order, _run)
        raise ValueError(f"its settings are {source.settings}")


def _run(dispatcher: Dispatcher, arguments: Sequence[Any], out: Any, *given: Any) -> Any:
    """PyTorch has seen the operator that makes the call, so this route hands it to no framework."""
    return dispatcher.run_settled(arguments, out)


def _is_plain(optimize: Any) -> bool:
    """Whether it is a name or a path, and not an object of another library."""
    return all(map(_is_plain, optimize)) if type(optimize) is tuple else isinstance(optimize, str | int | float | None)


def _without_lists(value: Any) -> Any:
    return tuple(map(_without_lists, value)) if isinstance(value, list) else value
