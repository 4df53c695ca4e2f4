"""The libraries that fusec is timed against. A peer makes a Contender of a PeerChain, or raises Skipped.

Paths and plans are made beforehand, results are allocated by the call, and no peer may lower the precision.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fusec.benchmarking.arrays import dtype_name
from fusec.benchmarking.dialects import Skipped, function_of
from fusec.benchmarking.paths import PathStep, along_paths, stepwise
from fusec.benchmarking.tasks import PeerChain
from fusec.benchmarking.timing import Contender, on_current_stream
from fusec.benchmarking.workloads import Array, Einsum
from fusec.errors import FusecValueError


def _bound(steps: PeerChain, library: ModuleType, einsum: Einsum) -> Callable[..., Any]:
    """The chain as a function of its operands."""
    return partial(steps.chain(library, {"float32": steps.half} if steps.half else {}), einsum)


def _widened(steps: PeerChain, library: ModuleType, einsum: Einsum) -> Callable[..., Any]:
    """The chain as a function that on a CPU computes half types in float32, which is far faster there."""
    if not (half := steps.half) or steps.xp is not np:
        return _bound(steps, library, einsum)
    chain, cast = steps.chain(library, {half: "float32"}), function_of(library, "cast")
    are_half = [dtype_name(operand) == half for operand in steps.operands]

    def function(*arrays: Array) -> Any:
        results = chain(einsum, *[cast(x, "float32") if is_half else x for x, is_half in zip(arrays, are_half)])
        return tuple([cast(x, half) for x in results]) if isinstance(results, tuple) else cast(results, half)

    return function


def _own_operands(steps: PeerChain) -> list[Array]:
    if not all(isinstance(operand, steps.xp.ndarray) for operand in steps.operands):
        raise Skipped("it cannot take PyTorch's bfloat16")
    return steps.operands


def _einsum(steps: PeerChain) -> Contender:
    """The peer that is NumPy's or CuPy's own einsum."""
    function = _widened(steps, steps.xp, along_paths(steps.xp, steps.paths))
    return on_current_stream(partial(function, *_own_operands(steps)), steps.xp)


def _torch(steps: PeerChain, compiled: bool = False) -> Contender:
    import torch

    bound = _widened(steps, torch, stepwise(steps.paths, lambda subscripts: partial(torch.einsum, subscripts)))
    tensors = [torch.from_dlpack(operand) for operand in steps.operands]

    def function(*arrays: Array) -> Any:
        return bound(*arrays)

    if compiled:
        torch.compiler.reset()  # after a few cases it would stop compiling `function`
    call = partial(torch.compile(function, dynamic=False) if compiled else bound, *tensors)
    return Contender(call) if steps.xp is np else Contender(call, lambda result: torch.cuda.synchronize())


def _jax(steps: PeerChain) -> Contender:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    einsum = stepwise(steps.paths, lambda subscripts: partial(jax.numpy.einsum, subscripts, precision="highest"))
    arrays = [jax.numpy.from_dlpack(operand) for operand in steps.operands]
    return Contender(partial(jax.jit(_bound(steps, jax.numpy, einsum)), *arrays), jax.block_until_ready)


@contextmanager
def jax_settings_restored() -> Iterator[None]:
    """Undoes the JAX peer's switch to 64-bit types, which would change the dtypes of the user's later code."""
    was_on = sys.modules["jax"].config.jax_enable_x64 if "jax" in sys.modules else os.environ.get("JAX_ENABLE_X64")
    try:
        yield
    finally:
        if "jax" in sys.modules:
            sys.modules["jax"].config.update("jax_enable_x64", str(was_on).lower() in ("1", "true"))


def _require_einsums(steps: PeerChain) -> None:
    if not steps.paths:
        raise Skipped("the chain has no sum of products")


def _tblis(steps: PeerChain) -> Contender:
    import pytblis

    _require_einsums(steps)
    if steps.half:
        raise Skipped(f"it has no {steps.half}")
    einsum = stepwise(steps.paths, lambda subscripts: partial(pytblis.einsum, subscripts))
    return Contender(partial(_bound(steps, np, einsum), *_own_operands(steps)))


def _cutensor(steps: PeerChain) -> Contender:
    from fusec.benchmarking.cutensor import PlannedStep

    _require_einsums(steps)
    function = _bound(steps, steps.xp, stepwise(steps.paths, PlannedStep))
    return on_current_stream(partial(function, *_own_operands(steps)), steps.xp)


def _cutensor_ternary(steps: PeerChain) -> Contender:
    """Makes one call of the first two steps of each path, if the second takes the first's result."""
    merged = {whole: _with_ternary_step(path) for whole, path in steps.paths.items()}
    if merged == steps.paths:
        raise Skipped("no einsum starts with a product of three operands")
    return _cutensor(steps._replace(paths=merged))


def _with_ternary_step(path: list[PathStep]) -> list[PathStep]:
    count = sum(len(step.positions) - 1 for step in path) + 1
    match path:
        case [PathStep((a, b), first), PathStep((product, c), second), *rest] if product == count - 2:
            third = [place for place in range(count) if place not in (a, b)][c]
            pair, third_and_result = first.partition("->")[0], second.partition(",")[2]
            return [PathStep((a, b, third), f"{pair},{third_and_result}"), *rest]
    return path


class Peer(NamedTuple):
    prepare: Callable[[PeerChain], Contender]
    package: str
    devices: tuple[str, ...] = ("cpu", "cuda")


PEERS = {
    "numpy": Peer(_einsum, "numpy", ("cpu",)),
    "cupy": Peer(_einsum, "cupy", ("cuda",)),
    "torch": Peer(_torch, "torch"),
    "torch.compile": Peer(partial(_torch, compiled=True), "torch"),
    "jax": Peer(_jax, "jax"),
    "tblis": Peer(_tblis, "pytblis", ("cpu",)),
    "cutensor": Peer(_cutensor, "nvmath", ("cuda",)),
    "ternary": Peer(_cutensor_ternary, "nvmath", ("cuda",)),
}


def absent_peers(device: str) -> dict[str, str]:
    """The peers for this device that are not installed, each with the package that it needs."""
    return {
        name: peer.package for name, peer in PEERS.items() if device in peer.devices and not find_spec(peer.package)
    }


def chosen_peers(names: Sequence[str] | None, device: str) -> list[str]:
    """Checks the names of the peers that the user chose. By default, all that are installed are chosen."""
    absent = absent_peers(device)
    available = [name for name, peer in PEERS.items() if device in peer.devices and name not in absent]
    chosen = available if names is None else [names] if isinstance(names, str) else list(dict.fromkeys(names))
    for name in chosen:
        if name not in available:
            cause = f"needs the package {absent[name]}" if name in absent else f"is not one for {device}"
            raise FusecValueError(f"the peer {name!r} {cause}; there are {', '.join(available)}")
    return chosen
