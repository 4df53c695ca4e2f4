"""The libraries that fusec is timed against. A peer makes a Contender of a PeerChain, or raises Skipped.

Paths and plans are made beforehand, results are allocated by the call, and no peer may lower the precision.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fusec.benchmarking.arrays import dtype_name
from fusec.benchmarking.dialects import Skipped, function_of
from fusec.benchmarking.paths import PathStep, along_paths, stepwise
from fusec.benchmarking.results import TUNED_PEERS
from fusec.benchmarking.rotation import copies, in_turns
from fusec.benchmarking.tasks import PeerChain
from fusec.benchmarking.timing import Contender, device_us, of_pytorch, on_current_stream
from fusec.benchmarking.workloads import Array, Einsum
from fusec.errors import FusecValueError

# PyTorch's own graphs would copy the operands in each call. The device time shows what a graph gains.
AUTOTUNE = "max-autotune-no-cudagraphs"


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


def _call(function: Callable[..., Any], steps: PeerChain, taken: Callable[[Array], Any]) -> Callable[[], Any]:
    """A call on each copy of the operands in turn. `taken` gives an array as the peer's library sees it."""
    return in_turns(function, [[*map(taken, operands)] for operands in copies(steps.operands, steps.copies)])


def _own_call(function: Callable[..., Any], steps: PeerChain) -> Callable[[], Any]:
    if not all(isinstance(operand, steps.xp.ndarray) for operand in steps.operands):
        raise Skipped("it cannot take PyTorch's bfloat16")
    return _call(function, steps, steps.xp.asarray)


def _einsum(steps: PeerChain) -> Contender:
    """The peer that is NumPy's or CuPy's own einsum. CuPy lets no call of cuBLAS be captured."""
    function = _widened(steps, steps.xp, along_paths(steps.xp, steps.paths))
    return on_current_stream(_own_call(function, steps), steps.xp)


def _torch(steps: PeerChain, mode: str | None = None) -> Contender:
    """Eager PyTorch, or `torch.compile` in a mode."""
    import torch

    bound = _widened(steps, torch, stepwise(steps.paths, lambda subscripts: partial(torch.einsum, subscripts)))

    def function(*arrays: Array) -> Any:
        return bound(*arrays)

    call = _call(compiled_by_pytorch(function, mode) if mode else bound, steps, torch.from_dlpack)
    return of_pytorch(call, is_on_gpu=steps.xp is not np)


def compiled_by_pytorch(function: Callable[..., Any], mode: str) -> Callable[..., Any]:
    """PyTorch stops compiling a code object after a few cases, so each case gets a copy of its own."""
    import torch

    code, defaults = function.__code__.replace(), function.__defaults__
    copy = FunctionType(code, function.__globals__, argdefs=defaults, closure=function.__closure__)
    return torch.compile(copy, dynamic=False, mode=mode)


def _jax(steps: PeerChain) -> Contender:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    einsum = stepwise(steps.paths, lambda subscripts: partial(jax.numpy.einsum, subscripts, precision="highest"))
    function = jax.jit(_bound(steps, jax.numpy, einsum))
    return Contender(_call(function, steps, jax.numpy.from_dlpack), jax.block_until_ready)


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
    return Contender(_own_call(_bound(steps, np, einsum), steps))


def _cutensor(steps: PeerChain, has_jit: bool = False) -> Contender:
    from fusec.benchmarking.cutensor import PlannedStep

    _require_einsums(steps)
    function = _bound(steps, steps.xp, stepwise(steps.paths, partial(PlannedStep, has_jit=has_jit)))
    return on_current_stream(_own_call(function, steps), steps.xp, device_us)


def _cutensor_ternary(steps: PeerChain) -> Contender:
    """Makes one call of the first two steps of each path, if the second takes the first's result."""
    merged = {whole: _with_ternary_step(path) for whole, path in steps.paths.items()}
    if merged == steps.paths:
        raise Skipped("no einsum starts with a product of three operands")
    # Some ternary contractions break a capture, and then the process's next cuTENSOR call fails too.
    return _cutensor(steps._replace(paths=merged))._replace(device_us=None)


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
    "torch.compile": Peer(partial(_torch, mode="default"), "torch"),
    "torch.autotune": Peer(partial(_torch, mode=AUTOTUNE), "torch"),
    "jax": Peer(_jax, "jax"),
    "tblis": Peer(_tblis, "pytblis", ("cpu",)),
    "cutensor": Peer(_cutensor, "nvmath", ("cuda",)),
    "ternary": Peer(_cutensor_ternary, "nvmath", ("cuda",)),
    "cutensor.jit": Peer(partial(_cutensor, has_jit=True), "nvmath", ("cuda",)),
}


def absent_peers(device: str) -> dict[str, str]:
    """The peers for this device that are not installed, each with the package that it needs."""
    return {
        name: peer.package for name, peer in PEERS.items() if device in peer.devices and not find_spec(peer.package)
    }


def chosen_peers(names: Sequence[str] | None, device: str) -> list[str]:
    """Checks the names of the peers that the user chose. The default is all that are installed and do not tune."""
    absent = absent_peers(device)
    available = [name for name, peer in PEERS.items() if device in peer.devices and name not in absent]
    usual = [name for name in available if name not in TUNED_PEERS]
    chosen = usual if names is None else [names] if isinstance(names, str) else list(dict.fromkeys(names))
    for name in chosen:
        if name not in available:
            cause = f"needs the package {absent[name]}" if name in absent else f"is not one for {device}"
            raise FusecValueError(f"the peer {name!r} {cause}; there are {', '.join(available)}")
    return chosen
