"""What a benchmark found. docs/benchmarking.md lists the fields."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

SPECIALIST = "specialist"
"""The contender that is a hand-tuned call for just one case. It is no peer."""
TUNED_PEERS = ("torch.autotune", "cutensor.jit")
"""These peers take up to minutes to search or compile for each case, so they run only if they are named."""
_TITLES = {
    "numpy": "NumPy",
    "cupy": "CuPy",
    "torch": "PyTorch",
    "torch.autotune": "torch.compile (max-autotune)",
    "jax": "JAX",
    "tblis": "TBLIS",
    "cutensor": "cuTENSOR",
    "ternary": "cuTENSOR (ternary)",
    "cutensor.jit": "cuTENSOR (JIT)",
}


def title_of(peer: str) -> str:
    """A peer as prose and legends name it."""
    return _TITLES.get(peer, peer)


@dataclass
class Row:
    """The figures for one chain at one size. The times, errors, failures and skips are by contender."""

    name: str
    dtype: str
    einsums: list[str] = field(default_factory=list)
    extents: dict[str, int] = field(default_factory=dict)
    layouts: str = ""
    flops: int = 0
    """The arithmetic of the einsums on their cheapest paths, with no saving for symmetry."""
    bytes: int = 0
    """The size of the operands and results."""
    shapes: list[list[int]] | None = None
    suite: str | None = None
    seed: int | None = None
    call_us: dict[str, float] = field(default_factory=dict)
    first_call_s: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    device_us: float | None = None
    peer_device_us: dict[str, float] = field(default_factory=dict)
    """The device times of the other contenders that can be captured."""
    host_us: float | None = None
    copies: int | None = None
    """If the operands were rotated, the calls took turns on so many copies of them."""
    kernels: int | None = None
    library_calls: int | None = None
    compiled: int | None = None
    """The kernels that fusec's first call found in no cache."""
    workspace_bytes: int | None = None
    plan_flops: int | None = None
    peak_flops_per_s: float | None = None
    peak_bytes_per_s: float | None = None

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.call_us if name not in ("fusec", SPECIALIST)]
        return min(peers, key=self.call_us.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        """The best peer's time divided by fusec's."""
        return self.speedup_over(self.call_us)

    def speedup_over(self, peers: Collection[str]) -> float | None:
        return _speedup(self.call_us.get("fusec"), self.call_us, peers)

    def device_speedup_over(self, peers: Collection[str]) -> float | None:
        return _speedup(self.device_us, self.peer_device_us, peers)

    @property
    def least_flops(self) -> int:
        """The flops of the cheapest path, or the plan's if those are fewer, as when its result is symmetric."""
        return min(filter(None, (self.flops, self.plan_flops)), default=0)

    @property
    def floor_us(self) -> float | None:
        if not (self.peak_flops_per_s and self.peak_bytes_per_s):
            return None
        return 1e6 * max(self.least_flops / self.peak_flops_per_s, self.bytes / self.peak_bytes_per_s)

    @property
    def flops_per_s(self) -> float | None:
        return self._per_second(self.least_flops)

    @property
    def bytes_per_s(self) -> float | None:
        return self._per_second(self.bytes)

    @property
    def floor_share(self) -> float | None:
        return None if self.floor_us is None else self._per_second(self.floor_us / 1e6)

    def _per_second(self, amount: float) -> float | None:
        """The amount divided by fusec's time, which is the device time on a GPU and the call's time on a CPU."""
        microseconds = self.device_us or self.call_us.get("fusec")
        return amount * 1e6 / microseconds if microseconds else None


def _speedup(ours: float | None, times: Mapping[str, float], peers: Collection[str]) -> float | None:
    theirs = [time for name, time in times.items() if name in peers and name not in ("fusec", SPECIALIST)]
    return min(theirs) / ours if theirs and ours else None


@dataclass(repr=False)
class Results:
    """The rows that were measured on one machine."""

    device: str
    machine: str
    versions: dict[str, str]
    absent: dict[str, str]
    """The peers that are not installed, each with the package that it needs."""
    rows: list[Row] = field(default_factory=list)

    @property
    def speedup(self) -> float | None:
        """The geometric mean of the speed-ups of the rows that have one."""
        ratios = [row.speedup for row in self.rows if row.speedup]
        return statistics.geometric_mean(ratios) if ratios else None
