"""The runtime's own native code, which is compiled once for each cache and is never unloaded."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence

from fusec.codegen.llvm import native
from fusec.support.caches import MachineCode, digest, load_code, store_code


def load_resident(text: str, functions: tuple[str, ...]) -> Sequence[int]:
    """The addresses of these functions of a module of LLVM IR, which may call those of Python's that it declares."""
    if not (code := load_code(key := digest(native.version(), text))):
        store_code(key, code := MachineCode(native.compile(text)))
    loaded = native.load(code.image, functions, re.findall(r"^declare \S+ @(_?Py\w+)", text, re.MULTILINE))
    # Threads may still be running it while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))
    return loaded.addresses
