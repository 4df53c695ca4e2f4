"""A GPU as a Target: its limits, its rates, and the constants of its cost model."""

from __future__ import annotations

from dataclasses import replace

from fusec.ir.dtypes import DType
from fusec.ir.nodes import value_class
from fusec.ir.target import Atom, Target


@value_class
class GpuCosts:
    """The free constants of the cost model. The defaults were fitted on Hopper by `benchmarks/calibrate.py`.

    They were fitted together, so one of them may make up for a term that the model lacks.
    """

    # Counts of instructions.
    load: float = 6.63
    store: float = 1.46
    """One access to main memory takes this many, with its address and mask."""
    gather: float = 6.04
    decode: float = 8.38
    """Each piece of a fused index in an address takes this many."""
    function_call: float = 28.2
    conversion: float = 5.24
    """Converting an atom's operand as it is read takes this many."""
    operation: float = 1.19
    """Each element of a Map or Reduce takes this many, beside its operators."""
    matrix: float = 0.401
    loop_step: float = 33.2
    block_start: float = 11.6
    long_code: float = 708
    """A Map or Reduce of this many instructions takes twice as long for each."""

    # Counts of cycles.
    shared_wait: float = 46.8
    matrix_wait: float = 31.9
    barrier: float = 97.8
    shuffle: float = 23.8
    block_launch: float = 30.9
    loaded_line: float = 0.429
    stored_line: float = 0.511
    """The L1 cache is busy this long for each line that an instruction touches."""

    # The warps that an SM needs to keep a resource busy.
    warps_for_arithmetic: float = 4.81
    warps_for_issue: float = 2.46
    warps_for_shared: float = 1.77

    # The norms in which simultaneous things add up: 1 would be no overlap at all, and infinity a perfect one.
    overlap: float = 2.08
    """The norm for an SM's own resources."""
    fetch_overlap: float = 2.47
    """The norm for an SM's resources with the L2 cache."""
    block_overlap: float = 2.63
    """The norm for the blocks on one SM."""
    memory_overlap: float = 2.81
    """The norm for all the SMs with main memory."""

    # The bytes that each separate run of memory costs beyond its own, between an SM and the L2 cache.
    load_run: float = 64.4
    store_run: float = 6.62
    ragged: float = 24.2
    """A store that leaves part of a sector unwritten costs this much more."""

    # The bytes that each separate run costs beyond its own, between the L2 cache and main memory.
    load_page: float = 9.3
    store_page: float = 24.6
    ragged_page: float = 121
    load_waste: float = 9.19
    store_waste: float = 11.9
    """A run costs this much more if its neighbours come too late to find it cached."""
    torn: float = 148
    """A run costs this much more if it is evicted before its sectors are whole."""

    # Runs cost main memory less when their neighbours are moved at the same time.
    togetherness: float = 0.193
    persistent_togetherness: float = 0.131
    """A run's cost is divided by the number of such neighbours to this power. Persistent blocks drift apart."""
    persistent_load: float = 0.276
    persistent_store: float = 0.417
    """The divisor is this instead, if the neighbour is the next trip of a persistent loop."""

    # Factors on the rates and the latency of the GpuTarget.
    arithmetic: float = 0.907
    half_arithmetic: float = 0.907
    scalar_arithmetic: float = 0.763
    issue: float = 1.02
    shared: float = 0.77
    fetch: float = 0.725
    wait: float = 0.824
    copy_wait: float = 0.949
    sent: float = 2.62
    written: float = 0.911
    """A stored byte takes so many times a loaded one's time: `sent` to the L2 cache, `written` to main memory."""

    # Other factors.
    mirror: float = 0.553
    """Storing a tile's mirror image takes this fraction of the time of storing the tile."""
    producing: float = 0.458
    """No product hides this fraction of the work on a staged tile that is computed and not just copied."""
    two_stages: float = 0.211
    """A pipeline of only two stages leaves this fraction of the wait for a tile exposed."""
    in_flight: float = 0.316
    """This fraction of the L1 cache can hold loads that are under way."""
    straddling: float = 3.15
    """A run that is out of step with the cache's lines costs this many times the bytes that it could waste."""
    crowding: float = 0.651
    open_crowding: float = 0.985
    """Data in general, and tiles that are being written, take this many times their size in the L2 cache."""

    # Clusters, and the diagonal of a triangle. These are set by hand.
    cluster_wait: float = 2500
    peer_rate: float = 16
    """The cycles of a cluster's start and barriers, and the bytes a cycle that a block reads from the others."""
    clustered: float = 0.9
    """Clusters of more than two blocks can use this fraction of the SMs."""
    left_out: float = 0.1
    """An atom that a tile on the diagonal leaves out still takes this fraction of its time, for its operands."""

    # Kernels with a warpgroup's atom. These are set by hand, and checked against the same timings.
    warpgroup: float = 10
    warpgroup_wait: float = 60
    """The instructions that a product takes with its descriptors, and the cycles that a group of them waits."""
    operation_among_products: float = 0.8
    among_products: float = 0.7
    """The first stands for `operation`, and the second is a factor on the instructions of its operators."""
    warps_among_products: float = 4.5
    """It stands for `warps_for_issue`."""
    operand_overlap: float = 3
    product_overlap: float = 1.7
    """They stand for `overlap`: the norm for products with shared memory, and for those with all else."""
    lockstep: float = 0.45
    """Warpgroups that drift apart each take their number to this power times as long as one alone."""
    early_wait: float = 0.15
    """It stands for `wait`, if a load can start before the products."""
    restart: float = 4
    """Filling a ring anew, in a loop that has fetches of its own, takes this many latencies."""
    masked_trip: float = 2
    """The tiles on the edge of a mask cost this many further trips."""
    bulk: float = 8
    bulk_fetch: float = 0.75
    bulk_row: float = 100
    """A fetch by the copy engine: each warp's instructions, a factor on its bytes, and the fewest that a row costs."""


@value_class
class GpuTarget(Target):
    device = "cuda"
    aligns_vectors = True

    warp_size: int
    block_sizes: tuple[int, ...]
    """The thread counts that a schedule may choose from."""
    cluster_sizes: tuple[int, ...]
    """The numbers of blocks that may share a sum, and finish it in each other's shared memory."""
    threads_per_sm: int
    blocks_per_sm: int
    register_bytes: int
    """The most that one thread can hold in registers."""
    register_file_bytes: int
    shared_bytes: int
    """The most shared memory that one block may have."""
    on_chip_bytes: int
    """An SM's shared memory and L1 cache together."""
    asynchronous_copies: bool
    matrix_loads: bool
    rounding_atoms: tuple[Atom, ...]
    """Atoms that are faster than `atoms`, and less accurate than their dtype."""
    warpgroup_atoms: tuple[Atom, ...]
    """Each can stand in for the warp's atom with the same operands. On halves it gives the same bits."""
    issue_rate: float
    """Instructions a cycle on one SM, each for a whole warp."""
    shared_rate: float
    """Bytes a cycle between one SM's registers and its shared memory."""
    fetch_rate: float
    """Bytes a cycle from the L2 cache to one SM."""
    latency: float
    """The cycles that a thread waits for a load from main memory."""
    costs: GpuCosts

    def warpgroup_atom(self, name: str) -> Atom | None:
        return next((each for each in self.warpgroup_atoms if each.name == name), None)

    def standing_in(self, atom: Atom, name: str | None = None) -> Atom:
        """The warpgroup's atom that can stand in for this one, if it has any given name. Or else the atom itself."""
        for each in self.warpgroup_atoms if atom.instruction else ():
            if each.operands is atom.operands and name in (None, each.name):
                return each
        return atom

    def with_rounding(self) -> GpuTarget:
        half_rate = dict(self.library_rates)[DType.FLOAT16]
        rates = (*self.library_rates, *((atom.operands, half_rate / 2) for atom in self.rounding_atoms))
        return replace(self, atoms=(*self.rounding_atoms, *self.atoms), library_rates=rates)
