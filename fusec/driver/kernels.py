"""From kernels to machine code, through the caches in memory and on disk."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fusec.driver.counts import COUNTS
from fusec.driver.toolchains import Toolchain
from fusec.passes.plan.program import Program
from fusec.support.caches import MachineCode, digest, load_code, store_code
from fusec.support.futures import Futures
from fusec.support.limits import allowed_cores

_codes: Futures[str, MachineCode] = Futures(4096)


def forget_codes() -> None:
    _codes.clear()


def sources_of(program: Program, toolchain: Toolchain) -> list[str]:
    """Verifies each kernel, and prints it in the toolchain's language."""
    from fusec.ir.lanes.verifier import verify  # a program from disk does not need it

    for kernel in program.lanes:
        verify(kernel)
    return [toolchain.source(kernel) for kernel in program.lanes]


def machine_codes(sources: Sequence[str], toolchain: Toolchain, may_compile: bool = True) -> list[MachineCode]:
    """The sources that no cache has are compiled side by side, or else are left out."""
    code_of = partial(_machine_code, toolchain)
    codes = {source: code_of(source, may_compile=False) for source in dict.fromkeys(sources)}
    missing = [source for source, code in codes.items() if may_compile and not code]
    if len(missing) > 1:
        with ThreadPoolExecutor(allowed_cores()) as pool:
            codes.update(zip(missing, pool.map(code_of, missing)))
    else:
        codes.update(zip(missing, map(code_of, missing)))
    return [code for source in sources if (code := codes[source])]


def _machine_code(toolchain: Toolchain, source: str, may_compile: bool = True) -> MachineCode | None:
    key = digest(toolchain.version, source)
    future = _codes[key]
    with future.lock:
        if not future.value and (stored := load_code(key)):
            future.value = stored
            COUNTS.disk_hits += key not in COUNTS.unread
            COUNTS.unread.discard(key)
        if not future.value and may_compile:
            future.value = toolchain.compile(source)
            COUNTS.compiled += 1
            if COUNTS.made is not None:
                COUNTS.made.append(key)
            store_code(key, future.value)
        return future.value
