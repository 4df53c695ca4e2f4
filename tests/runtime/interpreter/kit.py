"""Runs a Graph on the interpreter of any array library, for NumPy arrays whose bytes are lent or copied to it."""

import numpy as np
import pytest

from fusec.ir.graph import Tensor
from fusec.runtime.arrays import NUMPY, CuPy, PyTorch
from fusec.runtime.arrays.base import adapter
from fusec.runtime.execute.routines import Site
from fusec.runtime.interpreter import interpret, routine
from fusec.runtime.interpreter.backends import backend_for
from fusec.runtime.options import Options
from tests.conftest import Cpu, Cuda
from tests.kits.random_graphs import empty_outputs

GUARD = 256

# "pytorch-alone" is what a GPU's tensors get, but on the host: NumPy does not stand in for anything.
HOST = ["numpy", "pytorch", "pytorch-alone"]
GPU = ["cupy", "cupy-without-cutensor", "pytorch-cuda"]
LIBRARIES = [*HOST, *(pytest.param(name, marks=pytest.mark.gpu) for name in GPU)]


class Runner:
    def __init__(self, name, monkeypatch):
        self.name, self.device = name, Cuda() if name in GPU else Cpu()
        if name.startswith("pytorch"):
            torch = pytest.importorskip("torch")
            if name in GPU and not torch.cuda.is_available():
                pytest.skip("needs PyTorch with CUDA")
            self.library = adapter(PyTorch, 0 if name in GPU else None)
        else:
            self.library = adapter(CuPy, 0) if name in GPU else NUMPY
        self.backend = backend_for(self.library)
        self.has_bfloat16 = not (name.startswith("cupy") and self.device.cupy.__version__.startswith("13."))
        if name == "pytorch-alone":
            self.backend = pytorch_alone(self.backend)
            monkeypatch.setattr(routine, "backend_for", lambda library: self.backend)
        if name == "cupy-without-cutensor":
            monkeypatch.setitem(vars(self.backend), "_cutensor", None)

    def bind(self, graph, **options):
        return interpret(graph, Site(self.library, Options(**options)))

    def __call__(self, graph, arguments, outputs=None, **options):
        """The outputs. The workspace starts full of NaN, and the bytes around it must not change."""
        self.routine = self.bind(graph, **options)
        outputs, size = outputs or empty_outputs(graph), self.routine.workspace_bytes
        host = np.full(size + 3 * GUARD, 0xFF, np.uint8)
        start = GUARD + -host.ctypes.data % GUARD
        given = [host[start - GUARD : start + size + GUARD], *arguments, *outputs]
        placed = {id(each): self.device.put(each) for each in given if isinstance(each, np.ndarray)}
        values = [
            address_of(placed[id(value)]) if isinstance(each, Tensor) else each.dtype.numpy.type(value)
            for each, value in zip((*graph.inputs, *graph.outputs), given[1:], strict=True)
        ]
        self.routine.run(address_of(placed[id(given[0])]) + GUARD, self.library.stream(), *values)
        memory = self.device.get(placed[id(given[0])])
        assert (memory[:GUARD] == 0xFF).all() and (memory[-GUARD:] == 0xFF).all()
        results = [self.device.get(placed[id(each)]) for each in outputs]
        return [each.astype(each.dtype.newbyteorder("=")) for each in results]

    @property
    def steps(self):
        """The first word of each step of the last run."""
        return [line.split()[0] for line in self.routine.explain().splitlines()[1:]]


def address_of(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def pytorch_alone(usual):
    from fusec.runtime.interpreter.backends.pytorch import PyTorchBackend

    backend = PyTorchBackend("cpu")
    backend.rates, backend.chunk_bytes = usual.rates, usual.chunk_bytes
    return backend
