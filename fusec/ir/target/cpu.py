"""A CPU as a Target: its registers, its caches, and the constants of its cost model."""

from __future__ import annotations

from fusec.ir.dtypes import DType
from fusec.ir.nodes import value_class
from fusec.ir.target import Target


@value_class
class CpuCosts:
    """The free constants of the cost model. The defaults were set by hand on AVX2."""

    # The cycles for each vector of 32 bytes.
    arithmetic: float = 0.5
    load: float = 0.5
    store: float = 1.8
    shuffle: float = 0.75
    division: float = 5
    function: float = 14

    # The cycles for each instruction or loop.
    broadcast: float = 0.45
    element: float = 1
    scattered: float = 3
    """A vector that lies across an array takes `element` for each lane of a load, and this for each of a store."""
    piece: float = 2
    """Each piece of a fused index adds this to an address."""
    latency: float = 4
    trip: float = 0.3
    loop: float = 5
    operation: float = 50
    block: float = 150
    halving: float = 1
    """Each step of a sum over a vector's lanes takes this long."""
    waking: float = 8000
    """Waking the other cores takes this long."""

    # The cycles for each byte from the second cache, the last one and main memory, and for the start of each run there.
    second_byte: float = 0.02
    last_byte: float = 0.065
    memory_byte: float = 0.1
    second_run: float = 2
    last_run: float = 8
    memory_run: float = 20
    unforeseen_byte: float = 0.17
    ramp_bytes: float = 20000
    """A byte from main memory costs `unforeseen_byte` more, until the prefetchers are ahead after about this many."""
    second_store_byte: float = 0.05
    """A short pass waits this long for each byte that it stores beyond the first cache."""
    fresh_byte: float = 0.2
    """The operating system clears each page of a large new array."""

    # Factors.
    widening: float = 1.05
    """An instruction on 64 bytes takes this many times one on 32."""
    peak_memory: float = 1
    """Together the cores can draw this many times the target's `memory_rate`."""
    written: float = 0.7
    """A stored byte takes this many times a loaded one's time."""
    crowding: float = 1
    """Data takes this many times its size in a cache."""
    conflicts: float = 2.5
    """Rows of an array take this many times their size, since their pitch may send them all to a few sets."""
    prefetched: float = 0.6
    """The products hide this fraction of the wait for a tile that is fetched ahead."""
    overlap: float = 4
    memory_overlap: float = 1.3
    prefetch_overlap: float = 1.6
    """The norms in which a core's own resources add up, those with memory, and all that with what is fetched ahead."""
    straggling: float = 0.3
    """At the end, the other cores wait for this fraction of one block's time."""

    def width(self, vector_bytes: int) -> float:
        """The time of an instruction on such vectors, over that on 32 bytes."""
        return self.widening if vector_bytes > 32 else 1


AVX512_COSTS = CpuCosts(
    load=0.3,
    store=0.9,
    shuffle=1.4,
    broadcast=0.22,
    element=0.8,
    scattered=2.7,
    piece=3.5,
    latency=2,
    trip=0.2,
    loop=3.5,
    operation=35,
    halving=0.5,
    second_byte=0.0062,
    last_byte=0.03,
    memory_byte=0.11,
    second_run=1.3,
    last_run=3.8,
    memory_run=10,
    unforeseen_byte=0.046,
    ramp_bytes=25000,
    fresh_byte=0.085,
    peak_memory=2,
    written=0.51,
    crowding=1.6,
    conflicts=1.7,
    prefetched=0.48,
    overlap=2,
    memory_overlap=1.4,
    prefetch_overlap=3.3,
)
"""Most of these were fitted to `benchmarks/cpu_timings.jsonl.gz`."""


@value_class
class CpuTarget(Target):
    device = "cpu"
    aligns_vectors = False

    vector_registers: int
    l2_bytes: int
    """The size of one core's second cache."""
    costs: CpuCosts

    def lanes(self, dtype: DType) -> int:
        """The elements in one vector. Those narrower than 4 bytes get no more lanes."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    @property
    def peak_memory_rate(self) -> float:
        return self.memory_rate * self.costs.peak_memory

    @property
    def tile_bytes(self) -> int:
        """The most that the tiles of one block may take together."""
        return 2 * self.l2_bytes
