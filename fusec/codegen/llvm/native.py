"""LLVM IR to machine code for this computer, and machine code into this process.

llvmlite does not survive an exception from a signal handler, so the runtime calls all this `uninterrupted`.
"""

from __future__ import annotations

import ctypes
import itertools
import platform
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

from fusec.codegen.llvm.instructions import SCIPY_FUNCTIONS
from fusec.errors import CompilerFault, DeviceError

_library_numbers = itertools.count()
_linking = threading.Lock()


class Processor(NamedTuple):
    """A processor, as LLVM names it."""

    triple: str
    name: str
    features: str = ""

    @property
    def prefetch_locality(self) -> int:
        """LLVM's number for the cache that a prefetch is to fill. A Zen core is faster with the first, and others take
        the second, which has more buffers for lines that are on their way."""
        return 3 if self.name.startswith("znver") else 2


class Code(NamedTuple):
    addresses: tuple[int, ...]
    owner: object
    """The code is unloaded when this goes."""


@cache
def host() -> Processor:
    binding = _binding()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not say, and the processor's name has to do
        features = ""
    return Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)


def host_name() -> str:
    """This computer's CPU target."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return "neon"
    features = host().features.split(",")
    return "avx512" if "+avx512f" in features else "avx2" if "+avx2" in features else "sse2"


def version() -> str:
    """Everything besides the source that the machine code depends on."""
    return f"LLVM {'.'.join(map(str, _binding().llvm_version_info))} {' '.join(host())}"


def compile(source: str) -> bytes:
    """Object code, which any process on this computer can load."""
    with _machine(host()) as machine, _optimized(source, machine) as module:
        return machine.emit_object(module)


def assembly(source: str, processor: Processor) -> str:
    """The assembly for any processor, this computer's or not."""
    _binding().initialize_all_targets()
    _binding().initialize_all_asmprinters()
    with _machine(processor) as machine, _optimized(source, machine) as module:
        return machine.emit_assembly(module)


def load(image: bytes, functions: tuple[str, ...] = ("fusec_kernel",), from_python: Iterable[str] = ()) -> Code:
    """Links object code into this process. `from_python` names the functions of Python's C API that it calls."""
    builder = _binding().JITLibraryBuilder().add_object_img(image).add_current_process()
    for name in functions:
        builder.export_symbol(name)
    for name in from_python:
        builder.import_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    for operator, symbol in SCIPY_FUNCTIONS.items():
        if symbol.encode() in image:
            builder.import_symbol(symbol, _scipy_address(operator))
    try:
        with _linking:
            owner = builder.link(_linker(), f"kernel{next(_library_numbers)}")
    except RuntimeError as error:
        raise CompilerFault(f"a generated kernel could not be linked: {error}") from error
    return Code(tuple(owner[name] for name in functions), (owner, _linker()))


@cache
def _binding() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@cache
def _linker() -> Any:
    # JITLink keeps an object in one block. The default linker maps its sections one by one, and aborts the process if
    # they fall 2 GiB apart. LLVM does not yet use JITLink for Windows.
    return _binding().create_lljit_compiler(use_jit_link=platform.system() != "Windows")


def _machine(processor: Processor) -> Any:
    target = _binding().Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, opt=2, reloc="pic", codemodel="small")


@contextmanager
def _optimized(source: str, machine: Any) -> Iterator[Any]:
    """The optimised module. LLVM's objects are freed here, the last first, because the garbage collector might free
    a context before its module."""
    binding = _binding()
    layout = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    with ExitStack() as objects:
        context = objects.enter_context(binding.create_context())
        try:
            module = objects.enter_context(binding.parse_assembly(layout + source, context))
            module.verify()
        except RuntimeError as error:
            raise CompilerFault(f"LLVM refused a generated kernel; FUSEC_DUMP saves its source:\n{error}") from error
        # Lanes has already chosen the vectors, and the loops to unroll.
        options = objects.enter_context(binding.create_pipeline_tuning_options(speed_level=2))
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_interleaving = options.loop_unrolling = False
        builder = objects.enter_context(binding.create_pass_builder(machine, options))
        objects.enter_context(builder.getModulePassManager()).run(module, builder)
        yield module


@cache
def _scipy_address(operator: str) -> int:
    """The address of SciPy's function for doubles. Cython puts a number before the name of each overload."""
    try:
        from scipy.special import cython_special
    except ImportError as error:
        raise DeviceError(f"on a CPU, {operator} needs SciPy: pip install scipy") from error
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    for name, capsule in cython_special.__pyx_capi__.items():
        plain_name = name.removeprefix("__pyx_fuse_").lstrip("0123456789")
        if plain_name == operator and name_of(capsule).startswith(b"double ("):
            return unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule))
    raise DeviceError(f"this SciPy does not offer {operator} to compiled code: pip install --upgrade scipy")
