"""Each library at its best setting. A peer makes a Contender of a chain, its paths, and NumPy or CuPy operands.

Paths and plans are made beforehand, results are allocated by the call, and no peer may lower the precision.
A peer that has nothing of its own to offer for a chain gives None.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from fusec.benchmarking.paths import Paths, Step, along_paths, stepwise
from fusec.benchmarking.timing import Contender
from fusec.benchmarking.workloads import Array, Chain, one_einsum


def on_current_stream(call: Callable[[], Any], operands: Sequence[Array]) -> Contender:
    """For a call that, on a GPU, runs on CuPy's current stream."""
    if isinstance(operands[0], np.ndarray):
        return Contender(call)
    return Contender(call, lambda result: operands[0].device.synchronize())


def fused(chain: Chain, paths: Paths, operands: Sequence[Array]) -> Contender | None:
    import fusec

    if isinstance(chain, partial) and chain.func is one_einsum and len(operands) == 2:
        return on_current_stream(partial(fusec.contract, *chain.args, *operands), operands)
    function = fusec.fuse(lambda *arrays: chain(fusec.einsum, *arrays))
    return on_current_stream(partial(function, *operands), operands)


def _numpy(chain: Chain, paths: Paths, operands: Sequence[Array]) -> Contender | None:
    einsum = along_paths(np, paths)
    if operands[0].dtype == np.float16:  # which BLAS lacks: converting is far faster than NumPy's own loops
        return Contender(lambda: chain(einsum, *(x.astype(np.float32) for x in operands)).astype(np.float16))
    return Contender(partial(chain, einsum, *operands))


def _cupy(chain: Chain, paths: Paths, operands: Sequence[Array]) -> Contender | None:
    import cupy

    return on_current_stream(partial(chain, along_paths(cupy, paths), *operands), operands)


def _torch(chain: Chain, paths: Paths, operands: Sequence[Array], compiled: bool = False) -> Contender:
    import torch

    einsum = stepwise(paths, lambda subscripts: partial(torch.einsum, subscripts))
    tensors = [torch.from_dlpack(operand) for operand in operands]
    widen = tensors[0].dtype == torch.float16 and not tensors[0].is_cuda  # few CPUs have half arithmetic

    def function(*arrays: Array) -> Any:
        return chain(einsum, *(x.float() for x in arrays)).half() if widen else chain(einsum, *arrays)

    if compiled:
        torch.compiler.reset()  # after a few cases it would stop compiling `function`
        function = torch.compile(function, dynamic=False)
    return Contender(partial(function, *tensors), lambda result: torch.cuda.synchronize() if result.is_cuda else None)


def _jax(chain: Chain, paths: Paths, operands: Sequence[Array]) -> Contender | None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    einsum = stepwise(paths, lambda subscripts: partial(jax.numpy.einsum, subscripts, precision="highest"))
    arrays = [jax.numpy.from_dlpack(operand) for operand in operands]
    return Contender(partial(jax.jit(partial(chain, einsum)), *arrays), jax.block_until_ready)


def _tblis(chain: Chain, paths: Paths, operands: Sequence[Array]) -> Contender | None:
    import pytblis

    einsum = stepwise(paths, lambda subscripts: partial(pytblis.einsum, subscripts))
    if operands[0].dtype == np.float16:
        return None
    return Contender(partial(chain, einsum, *operands))


def _cutensor(chain: Chain, paths: Paths, operands: Sequence[Array]) -> Contender | None:
    from fusec.benchmarking.cutensor import PlannedStep

    return on_current_stream(partial(chain, stepwise(paths, PlannedStep), *operands), operands)


def _cutensor_ternary(chain: Chain, paths: Paths, operands: Sequence[Array]) -> Contender | None:
    """The first two steps of each path are one call, if the second takes the first's result."""
    merged = {whole: _with_ternary_step(path) for whole, path in paths.items()}
    return None if merged == paths else _cutensor(chain, merged, operands)


def _with_ternary_step(path: list[Step]) -> list[Step]:
    count = sum(len(step.positions) - 1 for step in path) + 1
    match path:
        case [Step((a, b), first), Step((product, c), second), *rest] if product == count - 2:
            third = [place for place in range(count) if place not in (a, b)][c]
            labels = dict(zip((a, b, third), [*first.split("->")[0].split(","), second.split("->")[0].split(",")[1]]))
            return [Step((a, b, third), f"{','.join(labels.values())}->{second.split('->')[1]}"), *rest]
    return path


class Peer(NamedTuple):
    prepare: Callable
    package: str
    devices: tuple = ("cpu", "cuda")


PEERS = {
    "numpy": Peer(_numpy, "numpy", ("cpu",)),
    "cupy": Peer(_cupy, "cupy", ("cuda",)),
    "torch": Peer(_torch, "torch"),
    "torch.compile": Peer(partial(_torch, compiled=True), "torch"),
    "jax": Peer(_jax, "jax"),
    "tblis": Peer(_tblis, "pytblis", ("cpu",)),
    "cutensor": Peer(_cutensor, "nvmath", ("cuda",)),
    "ternary": Peer(_cutensor_ternary, "nvmath", ("cuda",)),
}


def installed(device: str) -> list[str]:
    return [name for name, peer in PEERS.items() if device in peer.devices and find_spec(peer.package)]
