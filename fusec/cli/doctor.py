"""`fusec doctor`: tries each part of fusec that depends on the machine, and looks for the optional packages."""

import os
import platform
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

import fusec
from fusec.benchmarking.arrays import has_gpu, module_for
from fusec.benchmarking.measuring import machine_name, version_of
from fusec.errors import DeviceError
from fusec.runtime.devices import cuda_driver
from fusec.support.caches import disk_folder
from fusec.support.limits import core_count
from fusec.support.wording import counted

_CUDA = 'pip install "fusec[cuda13]", or cuda12 for a V100 or a driver older than 580'
# Each optional module has its purpose, and the name that pip knows it by.
_OPTIONAL = {
    "nvmath": ("pairwise contractions on cuTENSOR, and two peers", "fusec[cutensor13]"),
    "numba": ("calls from @numba.njit", "fusec[numba]"),
    "mpi4py": ("one contraction on several processes", "fusec[mpi]"),
    "matplotlib": ("the benchmark's plots", "fusec[plots]"),
    "torch": ("PyTorch's tensors and autograd, and a peer", "torch"),
    "jax": ("JAX's arrays, and a peer", "jax"),
    "pytblis": ("a peer on CPUs", "pytblis"),
    "ml_dtypes": ("bfloat16 in NumPy arrays", "ml_dtypes"),
}
_DISTRIBUTIONS = {"nvmath": "nvmath-python"}


class Finding(NamedTuple):
    status: str
    subject: str
    detail: str


class _Missing(Exception):
    """An optional part is missing. The message says how to get it."""


def add_doctor(parser: ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if something is broken. Optional parts that are missing leave it at 0."
    parser.set_defaults(run=_doctor)


def _doctor(arguments: Namespace) -> int:
    python = f"Python {platform.python_version()} and NumPy {np.__version__}"
    print(f"fusec {version_of('fusec')}, with {python}, on {platform.system()} {platform.machine()}\n")
    is_broken = False
    for status, subject, detail in _findings():
        print(f"{status:9}{subject:12}{detail}", flush=True)
        is_broken |= status == "BROKEN"
    return int(is_broken)


def _findings() -> Iterator[Finding]:
    checks: dict[str, Callable[[], str]] = {"cache": _cache, "CPU": _cpu, "NVRTC": _nvrtc, "GPU": _gpu}
    for subject, check in checks.items():
        try:
            yield Finding("ok", subject, check())
        except _Missing as advice:
            yield Finding("missing", subject, str(advice))
        except Exception as error:  # each layer that can be broken has an error of its own
            yield Finding("BROKEN", subject, f"{type(error).__name__}: {error}")
    for module, (purpose, requirement) in _OPTIONAL.items():
        if find_spec(module):
            yield Finding("ok", module, f"{version_of(_DISTRIBUTIONS.get(module, module))}: {purpose}")
        else:
            yield Finding("missing", module, f'for {purpose}: pip install "{requirement}"')


def _cache() -> str:
    folder = disk_folder()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = f"{folder} cannot be written ({error.strerror}), so each process compiles afresh"
        raise _Missing(f"{cause}: set FUSEC_CACHE_DIR to another folder") from None
    return os.fspath(folder)


def _cpu() -> str:
    from fusec.codegen.llvm import native

    _run_chain("cpu")
    target, threads = native.host_name(), counted(core_count(), "thread")
    return f"{target}, {threads}, llvmlite {version_of('llvmlite')}: a test chain gives the right result"


def _nvrtc() -> str:
    from fusec.codegen.cuda import nvrtc

    try:
        version = nvrtc.version().split()[1]
    except DeviceError:
        raise _Missing('for compiling GPU code: pip install "fusec[nvrtc]"; either CUDA extra has it too') from None
    nvrtc.compile('extern "C" __global__ void nothing() {}', "sm_90")
    return f"{version}: it compiles GPU code"


def _gpu() -> str:
    if not find_spec("cupy"):
        raise _Missing(f"for NVIDIA GPUs: {_CUDA}")
    import cupy

    if not has_gpu():
        raise _Missing("CuPy finds no GPU: check nvidia-smi, CUDA_VISIBLE_DEVICES, and that the extra suits the driver")
    _run_chain("cuda")
    name = machine_name("cuda")
    major, minor = divmod(cuda_driver.call("cuDriverGetVersion") // 10, 100)
    return f"{name}, driver for CUDA {major}.{minor}, CuPy {cupy.__version__}: a test chain gives the right result"


def _run_chain(device: str) -> None:
    a, xp = np.arange(64.0).reshape(8, 8), module_for(device)
    result = fusec.einsum("ig,ij,jg->g", *[xp.asarray(a)] * 3, backend="generated")
    if result.tolist() != np.einsum("ig,ij,jg->g", a, a, a).tolist():
        raise DeviceError("a test chain gives a wrong result")
