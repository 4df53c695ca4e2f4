"""The machines that fusec compiles for."""

from __future__ import annotations

from dataclasses import replace

from fusec.errors import FusecValueError
from fusec.ir.dtypes import DType
from fusec.ir.target import Atom, Fragment, Target

_ARITHMETIC_TYPES = [dtype for dtype in DType if dtype.kind != "c" and not dtype.is_half]


def _fragment(lanes: str = "", vector: str = "", registers: str = "") -> Fragment:
    return Fragment(tuple(lanes.split()), tuple(vector.split()), tuple(registers.split()))


def _float64_mma(rows: int, rate: float) -> Atom:
    upper = "m1" if rows == 16 else ""
    return Atom(
        name=f"m{rows}n8k4",
        dtype=DType.FLOAT64,
        digits=(("m0", 8), *([("m1", 2)] if upper else []), ("n0", 2), ("n1", 4), ("k0", 4)),
        a=_fragment(lanes="k0 m0", registers=upper),
        b=_fragment(lanes="k0 n0 n1"),
        c=_fragment(lanes="n1 m0", vector="n0", registers=upper),
        rate=rate,
        instruction=f"mma.sync.aligned.m{rows}n8k4.row.col.f64.f64.f64.f64",
    )


def _scalar_fma(single_rate: float, other_rate: float) -> tuple[Atom, ...]:
    rates = {dtype: single_rate if dtype is DType.FLOAT32 else other_rate for dtype in _ARITHMETIC_TYPES}
    return tuple(Atom("fma", dtype, (), Fragment(), Fragment(), Fragment(), rate) for dtype, rate in rates.items())


def _vector_fma(vector_bytes: int) -> tuple[Atom, ...]:
    """For each dtype, vectors along the columns with `a` broadcast, and vectors along a batch index."""
    atoms = []
    columns, batch = _fragment(vector="n0"), _fragment(vector="b0")
    for dtype in _ARITHMETIC_TYPES:
        width = vector_bytes // max(dtype.itemsize, 4)
        atoms.append(Atom("vector-fma", dtype, (("n0", width),), Fragment(), columns, columns, 2 * width))
        atoms.append(Atom("batch-fma", dtype, (("b0", width),), batch, batch, batch, 2 * width))
    return tuple(atoms)


SM_90 = Target(
    name="sm_90",
    device="cuda",
    units=132,
    warp=32,
    block_sizes=(64, 128, 256, 512),
    threads_per_unit=2048,
    vector_bytes=16,
    register_bytes=256 * 4,
    register_file_bytes=256 << 10,
    shared_bytes=227 << 10,
    on_chip_bytes=256 << 10,
    asynchronous_copies=True,
    atoms=(_float64_mma(16, rate=128), *_scalar_fma(128, 64)),
    cycles_per_us=1950,
    issue_rate=4,
    shared_rate=150,
    fetch_rate=53,
    memory_rate=1550,
    cache_bytes=32 << 20,
    line_bytes=128,
    latency=700,
    launch_us=2.0,
)

SM_80 = replace(
    SM_90,
    name="sm_80",
    units=108,
    shared_bytes=163 << 10,
    on_chip_bytes=192 << 10,
    atoms=(_float64_mma(8, rate=64), *_scalar_fma(64, 32)),
    cycles_per_us=1400,
    memory_rate=1200,
    cache_bytes=24 << 20,
)

# Cards made for graphics: less shared memory, and hardly any float64 units.
SM_86 = replace(
    SM_80,
    name="sm_86",
    threads_per_unit=1536,
    shared_bytes=99 << 10,
    on_chip_bytes=128 << 10,
    atoms=_scalar_fma(128, 2),
)
SM_75 = replace(SM_86, name="sm_75", threads_per_unit=1024, shared_bytes=64 << 10, asynchronous_copies=False)

_CUDA_FAMILIES = {75: SM_75, 80: SM_80, 90: SM_90, 100: SM_90}
_CUDA_GRAPHICS = (86, 87, 89, 103, 110, 120, 121)

_CPU_REGISTERS = {"avx512": (32, 64), "avx2": (16, 32), "neon": (32, 16), "sse2": (16, 16)}


def cuda_target(name: str, multiprocessors: int | None = None) -> Target:
    known = {f"sm_{number}": _CUDA_FAMILIES.get(number, SM_86) for number in (*_CUDA_FAMILIES, *_CUDA_GRAPHICS)}
    if name not in known:
        raise FusecValueError(f"unknown target {name!r}: the GPU targets are {', '.join(known)}")
    return replace(known[name], name=name, units=multiprocessors or known[name].units)


def cpu_target(name: str, cores: int) -> Target:
    if name not in _CPU_REGISTERS:
        raise FusecValueError(f"unknown target {name!r}: the CPU targets are {', '.join(_CPU_REGISTERS)}")
    registers, vector_bytes = _CPU_REGISTERS[name]
    return Target(
        name=name,
        device="cpu",
        units=cores,
        warp=1,
        block_sizes=(1,),
        threads_per_unit=1,
        vector_bytes=vector_bytes,
        register_bytes=registers * vector_bytes,
        register_file_bytes=registers * vector_bytes,
        shared_bytes=512 << 10,
        on_chip_bytes=1 << 20,
        asynchronous_copies=False,
        atoms=_vector_fma(vector_bytes),
        cycles_per_us=3000,
        issue_rate=3,
        shared_rate=vector_bytes,
        fetch_rate=16,
        memory_rate=4 * min(cores, 8),
        cache_bytes=16 << 20,
        line_bytes=64,
        latency=0,
        launch_us=2.0,
    )
