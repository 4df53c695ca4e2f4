"""The machines that fusec compiles for, and their instructions (atoms)."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from fusec.errors import FusecValueError
from fusec.ir.dtypes import DType
from fusec.ir.target import Atom, Fragment, Target
from fusec.ir.target.cpu import AVX512_COSTS, CpuCosts, CpuTarget
from fusec.ir.target.gpu import GpuCosts, GpuTarget

_ARITHMETIC_TYPES = [dtype for dtype in DType if dtype.kind != "c" and not dtype.is_half]
_HALVES = {"f16": DType.FLOAT16, "bf16": DType.BFLOAT16}
_INTEGER_RATE = 64
_FULL_FLOAT64_RATIO = 2
# Shared memory never takes all that is on chip.
_LEAST_L1_KIB = 28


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


def _wgmma(name: str, operands: DType, rate: float) -> Atom:
    """PTX's `wgmma`. It is four warps' `mma.sync`, each on 16 rows of its own, with `b` in shared memory."""
    depth = 32 // operands.itemsize
    warp = _mma(f"f32.{name}.{name}.f32", DType.FLOAT32, operands, 16, depth, rate)
    a, c = (each._replace(lanes=(*each.lanes, "m2")) for each in (warp.a, warp.c))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{{columns}}k{depth}.f32.{name}.{name}"
    digits = *warp.digits, ("m2", 4)
    return replace(
        warp, name=f"wgmma_{name}", digits=digits, a=a, b=Fragment(), c=c, instruction=instruction, most_columns=256
    )


def _warpgroup_atoms(half_rate: float) -> tuple[Atom, ...]:
    rows = [*[(name, half, half_rate) for name, half in _HALVES.items()], ("tf32", DType.FLOAT32, half_rate / 2)]
    return tuple([_wgmma(*row) for row in rows]) if half_rate else ()


def _scalar_fmas(single_rate: float, double_rate: float) -> list[Atom]:
    rates = {DType.FLOAT32: single_rate, DType.FLOAT64: double_rate}
    return [
        Atom("fma", dtype, dtype, (), Fragment(), Fragment(), Fragment(), rates.get(dtype, _INTEGER_RATE))
        for dtype in _ARITHMETIC_TYPES
    ]


def _vector_fma(dtype: DType, vector_bytes: int) -> Atom:
    """A CPU's multiply-add. Its vectors are written along the columns, but a schedule may turn them to any index."""
    width, columns = vector_bytes // max(dtype.itemsize, 4), Fragment(vector=("n0",))
    return Atom("vector-fma", dtype, dtype, (("n0", width),), Fragment(), columns, columns, 2 * width)


class GpuFigures(NamedTuple):
    """The figures that the CUDA driver reports for one GPU. The limits are those of one SM."""

    multiprocessors: int
    megahertz: float
    gigabytes_per_s: float
    """The peak of main memory."""
    l2_mib: float
    threads: int
    blocks: int
    shared_kib: int
    """The most that one block may ask for."""
    float64_ratio: int
    """How many times faster float32 is than float64, outside the matrix units."""
    registers: int = 64 << 10


class _Architecture(NamedTuple):
    """What the CUDA driver does not report. Rates are multiply-adds a cycle on one SM."""

    on_chip_kib: int
    float32_rate: int
    library_half_rate: int
    library_float32_rate: int
    half_mma_rate: int = 0
    """The rate of `mma.sync` m16n8k16. It is 0 where there is none, and then bfloat16 and TF32 are missing too."""
    float64_mma: tuple[int, int] | None = None
    """The rows and the rate of `mma.sync`, where it is of use."""
    wgmma_rate: int = 0
    """The rate of `wgmma` on halves. Only Hopper has it."""
    cluster_sizes: tuple[int, ...] = ()
    """Later GPUs have clusters too, but only Hopper's have been measured."""
    costs: GpuCosts = GpuCosts()
    """An architecture that has not been calibrated takes Hopper's constants."""


# The keys are compute capabilities. Only Hopper's rates are measured. The others are from data sheets, or estimates.
_ARCHITECTURES = {
    # KiB on chip; the rates of float32, of cuBLAS on halves and on float32, and of mma on halves; float64's mma
    70: _Architecture(128, 64, 400, 58),
    75: _Architecture(96, 64, 240, 55),
    80: _Architecture(192, 64, 900, 60, 1024, (8, 64)),
    86: _Architecture(128, 128, 240, 90, 256),
    87: _Architecture(192, 128, 900, 90, 1024),
    89: _Architecture(128, 128, 240, 90, 256),
    90: _Architecture(256, 128, 1650, 98, 1250, (16, 128), wgmma_rate=2048, cluster_sizes=(2, 4, 8)),
    100: _Architecture(256, 128, 2800, 98, 1024, (16, 64)),
    103: _Architecture(256, 128, 2800, 98, 1024),
    110: _Architecture(256, 128, 2800, 98, 1024),
    120: _Architecture(128, 128, 240, 90, 256),
    121: _Architecture(128, 128, 240, 90, 256),
}
# A typical GPU of each architecture serves the plans that are made without one. The limits are NVIDIA's.
_TYPICAL_GPUS = {
    # SMs, MHz, GB/s, MiB of L2; an SM's threads and blocks; a block's KiB of shared memory; the float64 ratio
    70: GpuFigures(80, 1530, 900, 6, 2048, 32, 96, 2),  # V100
    75: GpuFigures(40, 1590, 320, 4, 1024, 16, 64, 32),  # T4
    80: GpuFigures(108, 1410, 1935, 40, 2048, 32, 163, 2),  # A100
    86: GpuFigures(82, 1695, 936, 6, 1536, 16, 99, 64),  # RTX 3090
    87: GpuFigures(16, 1300, 205, 4, 1536, 16, 163, 64),  # Jetson AGX Orin
    89: GpuFigures(128, 2520, 1008, 72, 1536, 24, 99, 64),  # RTX 4090
    90: GpuFigures(132, 1980, 3350, 50, 2048, 32, 227, 2),  # H100
    100: GpuFigures(148, 1965, 7700, 126, 2048, 32, 227, 2),  # B200
    103: GpuFigures(148, 1965, 8000, 126, 2048, 32, 227, 64),  # B300
    110: GpuFigures(20, 1575, 273, 32, 1536, 24, 227, 64),  # Jetson AGX Thor
    120: GpuFigures(170, 2407, 1792, 96, 1536, 24, 99, 64),  # RTX 5090
    121: GpuFigures(48, 2400, 273, 24, 1536, 24, 99, 64),  # GB10
}
CUDA_TARGETS = {f"sm_{capability}": capability for capability in _ARCHITECTURES}
"""The compute capability of each name."""

# The fractions of a peak that kernels reach: of memory's rate, of the L2 cache's size, and in cuBLAS of float64's rate.
_MEMORY_FRACTION, _CACHE_FRACTION, _FLOAT64_LIBRARY_FRACTION = 0.87, 0.6, 0.9
# The cost model's constants were fitted with these figures, so they stand for every Hopper GPU.
_CALIBRATED: dict[str, dict[str, Any]] = {
    "sm_90": {"cycles_per_us": 1950, "memory_rate": 1550, "cache_bytes": 32 << 20}
}

_CPUS = {
    # the number of vector registers, their bytes, the KiB in a typical core's second cache, and the model's constants
    "avx512": (32, 64, 1024, AVX512_COSTS),
    "avx2": (16, 32, 512, CpuCosts()),
    "neon": (32, 16, 1024, CpuCosts()),
    "sse2": (16, 16, 256, CpuCosts()),
}
# BLAS reaches this fraction of two vector multiply-adds a cycle.
_BLAS_FRACTION, _BLAS_TYPES = 0.86, (DType.FLOAT32, DType.FLOAT64)


def typical_device(name: str) -> GpuFigures:
    if name not in CUDA_TARGETS:
        raise FusecValueError(f"unknown target {name!r}: the GPU targets are {', '.join(CUDA_TARGETS)}")
    return _TYPICAL_GPUS[CUDA_TARGETS[name]]


def cuda_target(name: str, multiprocessors: int | None = None) -> GpuTarget:
    """The target of a typical GPU of the architecture `name`."""
    device = typical_device(name)
    return device_target(name, device._replace(multiprocessors=multiprocessors or device.multiprocessors))


def device_target(name: str, device: GpuFigures) -> GpuTarget:
    """The instructions of the architecture `name`, with the limits and rates of `device`."""
    architecture = _ARCHITECTURES[CUDA_TARGETS[name]]
    atoms, rounding_atoms = _cuda_atoms(architecture, device)
    halves = (DType.FLOAT16, DType.BFLOAT16) if architecture.half_mma_rate else (DType.FLOAT16,)
    float64_rate = max(atom.rate for atom in atoms if atom.dtype is DType.FLOAT64)
    target = GpuTarget(
        name=name,
        processors=device.multiprocessors,
        warp_size=32,
        block_sizes=(64, 128, 256, 512),
        cluster_sizes=architecture.cluster_sizes,
        threads_per_sm=device.threads,
        blocks_per_sm=device.blocks,
        vector_bytes=16,
        register_bytes=256 * 4,
        register_file_bytes=device.registers * 4,
        shared_bytes=device.shared_kib << 10,
        on_chip_bytes=max(architecture.on_chip_kib, device.shared_kib + _LEAST_L1_KIB) << 10,
        asynchronous_copies=CUDA_TARGETS[name] >= 80,
        matrix_loads=CUDA_TARGETS[name] >= 75,
        atoms=atoms,
        rounding_atoms=rounding_atoms,
        warpgroup_atoms=_warpgroup_atoms(architecture.wgmma_rate),
        library_rates=(
            *((half, architecture.library_half_rate) for half in halves),
            (DType.FLOAT32, architecture.library_float32_rate),
            (DType.FLOAT64, round(_FLOAT64_LIBRARY_FRACTION * float64_rate) or float64_rate),
        ),
        cycles_per_us=device.megahertz,
        issue_rate=4,
        shared_rate=150,
        fetch_rate=53,
        memory_rate=_MEMORY_FRACTION * 1000 * device.gigabytes_per_s / device.megahertz,
        cache_bytes=int(_CACHE_FRACTION * device.l2_mib * 2**20),
        line_bytes=128,
        latency=700,
        launch_us=2.0,
        costs=architecture.costs,
    )
    return replace(target, **_CALIBRATED.get(name, {}))


def _cuda_atoms(architecture: _Architecture, device: GpuFigures) -> tuple[tuple[Atom, ...], tuple[Atom, ...]]:
    """The exact atoms, fastest first, and those that round."""
    matrix, rounding = [], []
    if rate := architecture.half_mma_rate:
        for name, half in _HALVES.items():
            matrix.append(_mma(f"f32.{name}.{name}.f32", DType.FLOAT32, half, 16, 16, rate))
        rounding.append(_mma("f32.tf32.tf32.f32", DType.FLOAT32, DType.FLOAT32, 16, 8, rate // 2))
    # A GPU with few float64 units has the instruction, but runs it on those.
    if architecture.float64_mma and device.float64_ratio <= _FULL_FLOAT64_RATIO:
        rows, rate = architecture.float64_mma
        matrix.append(_mma("f64.f64.f64.f64", DType.FLOAT64, DType.FLOAT64, rows, 4, rate))
    scalar = _scalar_fmas(architecture.float32_rate, architecture.float32_rate / device.float64_ratio)
    return tuple(sorted(matrix + scalar, key=lambda atom: -atom.rate)), tuple(rounding)


def cpu_target(name: str, cores: int) -> CpuTarget:
    if name not in _CPUS:
        known = f"the CPU targets are {', '.join(_CPUS)}, and a GPU target is a name such as sm_90"
        raise FusecValueError(f"unknown target {name!r}: {known}")
    registers, vector_bytes, cache, costs = _CPUS[name]
    blas_bytes = _BLAS_FRACTION * 2 * vector_bytes / costs.width(vector_bytes)
    return CpuTarget(
        name=name,
        processors=cores,
        vector_bytes=vector_bytes,
        vector_registers=registers,
        l2_bytes=cache << 10,
        atoms=tuple(_vector_fma(dtype, vector_bytes) for dtype in _ARITHMETIC_TYPES),
        library_rates=tuple((dtype, blas_bytes / dtype.itemsize) for dtype in _BLAS_TYPES),
        cycles_per_us=3000,
        memory_rate=4 * min(cores, 8),
        cache_bytes=16 << 20,
        line_bytes=64,
        launch_us=2.0,
        costs=costs,
    )


def named_target(name: str, processors: int | None = None) -> Target:
    """The target of a name, with so many SMs or cores. By default it has a typical GPU's SMs, or one core."""
    if not isinstance(name, str):
        raise FusecValueError(f"target must be a name such as 'sm_90' or 'avx2', not {name!r}")
    return cuda_target(name, processors) if name.startswith("sm") else cpu_target(name, processors or 1)
