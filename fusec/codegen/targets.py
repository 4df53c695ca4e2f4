"""The machines that fusec compiles for."""

from __future__ import annotations

from dataclasses import replace

from fusec.errors import FusecValueError
from fusec.ir.dtypes import DType
from fusec.ir.target import Atom, Fragment, Target

_ARITHMETIC_TYPES = [dtype for dtype in DType if dtype.kind != "c" and not dtype.is_half]


def _mma(types: str, dtype: DType, operands: DType, rows: int, depth: int, rate: float) -> Atom:
    """PTX's `mma.sync` with 8 columns. Four adjacent lanes take 32 bits, or one element, each along k."""
    packed = max(1, 4 // operands.itemsize)
    sizes = {"m0": 8, "m1": rows // 8, "n0": 2, "n1": 4, "k0": packed, "k1": 4, "k2": depth // (4 * packed)}

    def fragment(*parts: str) -> Fragment:
        return Fragment(*(tuple(name for name in part.split() if sizes[name] > 1) for part in parts))

    return Atom(
        name=f"m{rows}n8k{depth}_{types.split('.')[1]}",
        dtype=dtype,
        operands=operands,
        digits=tuple((name, size) for name, size in sizes.items() if size > 1),
        a=fragment("k1 m0", "k0", "m1 k2"),
        b=fragment("k1 n0 n1", "k0", "k2"),
        c=fragment("n1 m0", "n0", "m1"),
        rate=rate,
        instruction=f"mma.sync.aligned.m{rows}n8k{depth}.row.col.{types}",
        operand_bits=19 if "tf32" in types else None,
    )


def _float64_mma(rows: int, rate: float) -> Atom:
    return _mma("f64.f64.f64.f64", DType.FLOAT64, DType.FLOAT64, rows, 4, rate)


def _half_mmas(rate: float) -> tuple[Atom, ...]:
    halves = {"f16": DType.FLOAT16, "bf16": DType.BFLOAT16}
    return tuple(_mma(f"f32.{name}.{name}.f32", DType.FLOAT32, half, 16, 16, rate) for name, half in halves.items())


def _tf32_mma(rate: float) -> tuple[Atom]:
    return (_mma("f32.tf32.tf32.f32", DType.FLOAT32, DType.FLOAT32, 16, 8, rate),)


def _library_rates(half: float, single: float, double: float) -> tuple[tuple[DType, float], ...]:
    return (DType.FLOAT16, half), (DType.BFLOAT16, half), (DType.FLOAT32, single), (DType.FLOAT64, double)


def _scalar_fma(single_rate: float, other_rate: float) -> tuple[Atom, ...]:
    rates = {dtype: single_rate if dtype is DType.FLOAT32 else other_rate for dtype in _ARITHMETIC_TYPES}
    return tuple(
        Atom("fma", dtype, dtype, (), Fragment(), Fragment(), Fragment(), rate) for dtype, rate in rates.items()
    )


def _vector_fma(vector_bytes: int) -> tuple[Atom, ...]:
    """For each dtype: vectors along the columns with `a` broadcast, along a batch index, and along the sum."""
    atoms = []
    columns, batch, terms = (Fragment(vector=(name,)) for name in ("n0", "b0", "k0"))
    for dtype in _ARITHMETIC_TYPES:
        width = vector_bytes // max(dtype.itemsize, 4)
        atoms.append(Atom("vector-fma", dtype, dtype, (("n0", width),), Fragment(), columns, columns, 2 * width))
        atoms.append(Atom("batch-fma", dtype, dtype, (("b0", width),), batch, batch, batch, 2 * width))
        atoms.append(Atom("dot-fma", dtype, dtype, (("k0", width),), terms, terms, terms, 2 * width))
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
    matrix_loads=True,
    atoms=(*_half_mmas(1250), _float64_mma(16, rate=128), *_scalar_fma(128, 64)),
    rounding_atoms=_tf32_mma(625),
    library_rates=_library_rates(1400, 98, 115),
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
    atoms=(*_half_mmas(1024), _float64_mma(8, rate=64), *_scalar_fma(64, 32)),
    rounding_atoms=_tf32_mma(512),
    library_rates=_library_rates(900, 60, 60),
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
    atoms=(*_half_mmas(256), *_scalar_fma(128, 2)),
    rounding_atoms=_tf32_mma(128),
    library_rates=_library_rates(240, 90, 2),
)
SM_75 = replace(
    SM_86,
    name="sm_75",
    threads_per_unit=1024,
    shared_bytes=64 << 10,
    asynchronous_copies=False,
    atoms=_scalar_fma(64, 2),
    rounding_atoms=(),
    library_rates=((DType.FLOAT16, 240), (DType.FLOAT32, 55), (DType.FLOAT64, 2)),
)

# By compute capability.
_CUDA_TARGETS = {75: SM_75, 80: SM_80, 90: SM_90, 100: SM_90, **dict.fromkeys((86, 87, 89, 103, 110, 120, 121), SM_86)}

# The number of vector registers, their bytes, and the KiB in a typical core's second cache.
_CPU_REGISTERS = {"avx512": (32, 64, 1024), "avx2": (16, 32, 512), "neon": (32, 16, 1024), "sse2": (16, 16, 256)}
# Of two multiply-adds a cycle on vectors of up to 32 bytes, which is what a CPU's cost model counts in.
_BLAS_SHARE, _BLAS_TYPES = 0.86, (DType.FLOAT32, DType.FLOAT64)


def cuda_target(name: str, multiprocessors: int | None = None) -> Target:
    known = {f"sm_{number}": target for number, target in _CUDA_TARGETS.items()}
    if name not in known:
        raise FusecValueError(f"unknown target {name!r}: the GPU targets are {', '.join(known)}")
    return replace(known[name], name=name, units=multiprocessors or known[name].units)


def cpu_target(name: str, cores: int) -> Target:
    if name not in _CPU_REGISTERS:
        raise FusecValueError(f"unknown target {name!r}: the CPU targets are {', '.join(_CPU_REGISTERS)}")
    registers, vector_bytes, cache = _CPU_REGISTERS[name]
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
        shared_bytes=2 * cache << 10,
        on_chip_bytes=cache << 10,
        asynchronous_copies=False,
        matrix_loads=False,
        atoms=_vector_fma(vector_bytes),
        library_rates=tuple((dtype, _BLAS_SHARE * min(2 * vector_bytes, 64) / dtype.itemsize) for dtype in _BLAS_TYPES),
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
