"""CUDA C++ to machine code, with no GPU or driver."""

from __future__ import annotations

import ctypes
import os
import re
import threading
from functools import cache
from pathlib import Path
from typing import Any

from fusec.codegen.cuda import hazards
from fusec.errors import CompilerFault, DeviceError
from fusec.support.caches import MachineCode

# Each step rounds as IEEE 754 says. Only an `fma` of Lanes is fused, so a value is the same for all its readers.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=--verbose", "--disable-warnings")
KEEP_LOOPS = "// ptxas -O2\n"
"""A source that starts with this line is assembled one level below the highest."""
ARCHITECTURE_SPECIFIC = "// architecture-specific\n"
"""A source that has this line next, or else first, may use instructions that no later GPU has, as sm_90a allows."""
# At this level ptxas makes each matrix instruction wait for the one before it.
_CAUTIOUS = ("--ptxas-options=-O1",)
# Early releases of cuda-bindings let a second thread call the library before the first has loaded it.
_loading = threading.Lock()


def version() -> str:
    """Everything besides the source and the architecture that the machine code depends on."""
    major, minor = _call("nvrtcVersion")
    return f"NVRTC {major}.{minor} build {_build()} {' '.join(_OPTIONS)}"


def location() -> str:
    """The file of the NVRTC that this process uses. One that an array library has loaded comes before any other."""
    _library()  # it says what to install
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return load_nvidia_dynamic_lib("nvrtc").abs_path or ""


def prefer(path: str) -> None:
    """Makes this file the NVRTC of a process that has none yet, if this machine has the file."""
    if not _library.cache_info().currsize and (file := Path(path)).is_file():
        for each in (*file.parent.glob("libnvrtc-builtins.so.*"), file):
            ctypes.CDLL(str(each))


def architectures() -> list[int]:
    """The compute capabilities that this NVRTC compiles for, such as 90."""
    (numbers,) = _call("nvrtcGetSupportedArchs")
    return list(numbers)


def compile(source: str, architecture: str) -> MachineCode:
    """Compiles a kernel to a cubin. Threads may call this at once."""
    _require_support(architecture)
    usual = ("--ptxas-options=-O2",) if source.startswith(KEEP_LOOPS) else ()
    for extra_options in (usual, _CAUTIOUS):
        cubin = _compile(source, architecture, extra_options)
        if architecture != hazards.ARCHITECTURE or not hazards.has_early_dmma(cubin.image):
            return cubin
    raise CompilerFault("ptxas lets a matrix instruction start before its sums are there, even when it is cautious")


def _compile(source: str, architecture: str, extra_options: tuple[str, ...] = ()) -> MachineCode:
    if source.removeprefix(KEEP_LOOPS).startswith(ARCHITECTURE_SPECIFIC):
        architecture += "a"
    options = [option.encode() for option in (f"--gpu-architecture={architecture}", *_OPTIONS, *extra_options)]
    if _call("nvrtcVersion") >= [12, 9]:
        options.append(b"--no-cache")  # NVRTC's own cache starts the driver, and skips ptxas and its report
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = _library().nvrtcCompileProgram(program, len(options), options)
        log = _read("nvrtcGetProgramLog", program).rstrip(b"\0").decode(errors="replace")
        if status.name in ("NVRTC_ERROR_INVALID_OPTION", "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE"):
            raise DeviceError(f"this installation of NVRTC cannot compile for {architecture}: {log.strip()}")
        if status:
            raise CompilerFault(f"NVRTC refused a generated kernel; FUSEC_DUMP saves its source:\n{log}")
        image = _read("nvrtcGetCUBIN", program)
    finally:
        _call("nvrtcDestroyProgram", program)
    return MachineCode(image, log, spilled_bytes(log))


def spilled_bytes(log: str) -> int:
    """What a kernel spills, from ptxas's log. A log that is cut short or in another form is a fault."""
    registers, spills = re.search(r"Used \d+ registers", log), re.findall(r"(\d+) bytes spill stores", log)
    # Each function that was not inlined has a report of its own.
    if not registers or not spills or len(spills) != log.count("Function properties for"):
        raise CompilerFault(f"ptxas's log does not tell a kernel's registers and spills in a known form:\n{log}")
    return sum(map(int, spills))


def _require_support(architecture: str) -> None:
    capability, known = int(re.sub(r"\D", "", architecture)), architectures()
    if capability in known:
        return
    major, minor = _call("nvrtcVersion")
    if capability < min(known) and major > 12:
        advice = "that needs CUDA 12, so install fusec with its extra cuda12 in place of cuda13 or nvrtc"
    elif capability < min(known):
        advice = "that architecture is too old"
    else:
        advice = "install fusec with its extra cuda13, and the newest nvidia-cuda-nvrtc"
    raise DeviceError(f"NVRTC {major}.{minor} cannot compile for {architecture}: {advice}")


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        with _loading:
            nvrtc.nvrtcVersion()  # loads the shared library
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(
            "compiling for a GPU needs cuda-bindings and NVRTC: "
            "install fusec with its extra cuda13 or cuda12, or with the extra nvrtc, which needs no GPU"
        ) from error
    return nvrtc


def _build() -> int:
    """A number that tells NVRTC's builds apart. It reports no patch level, so this is the size of its library."""
    return os.path.getsize(location())


def _call(function: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(_library(), function)(*arguments)
    if status:
        raise DeviceError(f"{function} failed with {status.name}")
    return results


def _read(function: str, program: Any) -> bytes:
    (size,) = _call(f"{function}Size", program)
    _call(function, program, data := bytearray(size))
    return bytes(data)
