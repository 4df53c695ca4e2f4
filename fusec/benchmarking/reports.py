"""What a benchmark found, and its JSON. docs/benchmarking.md lists the fields."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass, field, fields
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any

from fusec.errors import FusecValueError

# Format 1 has fewer fields, and its floor_us is at an H100's nominal rates.
FORMAT = 2
_DERIVED = ("speedup", "floor_us", "floor_share", "flops_per_s", "bytes_per_s")


@dataclass
class Row:
    """One chain at one size. The dictionaries are by contender."""

    name: str
    dtype: str
    einsums: list[str] = field(default_factory=list)
    extents: dict[str, int] = field(default_factory=dict)
    layouts: str = ""
    flops: int = 0
    """Of the einsums on their cheapest paths, with no saving for symmetry."""
    bytes: int = 0
    """Of the operands and results."""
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
    host_us: float | None = None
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
        return min((name for name in self.call_us if name != "fusec"), key=self.call_us.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        """Over the best peer."""
        peer = self.best_peer
        return self.call_us[peer] / self.call_us["fusec"] if peer and "fusec" in self.call_us else None

    @property
    def least_flops(self) -> int:
        """A plan can need fewer than the cheapest path, as when its result is symmetric."""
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
        """Of fusec's time: the device's on a GPU, and else the call's."""
        microseconds = self.device_us or self.call_us.get("fusec")
        return amount * 1e6 / microseconds if microseconds else None


@dataclass(repr=False)
class Report:
    """It prints as a table."""

    device: str
    machine: str
    versions: dict[str, str]
    absent: dict[str, str]
    """The peers that are not installed, each with the package that it needs."""
    rows: list[Row] = field(default_factory=list)

    @property
    def speedup(self) -> float | None:
        """Over the best peer: the geometric mean of the rows that have one."""
        ratios = [row.speedup for row in self.rows if row.speedup]
        return statistics.geometric_mean(ratios) if ratios else None

    def __repr__(self) -> str:
        from fusec.benchmarking.tables import table  # which reads Reports

        return table(self)

    def plot(self, path: str | PathLike[str], kind: str = "speedup") -> None:
        """Draws the "speedup" or the "roofline" into a file, whose suffix gives the format."""
        from fusec.benchmarking.plots import draw  # which reads Reports

        draw(self, kind, Path(path))

    def save(self, path: str | PathLike[str]) -> None:
        """As JSON."""
        cases = [asdict(row) | {name: getattr(row, name) for name in _DERIVED} for row in self.rows]
        data = {"format": FORMAT, "device": self.device, "machine": self.machine, "versions": self.versions}
        data |= {"absent": self.absent, "cases": [{k: v for k, v in case.items() if v is not None} for case in cases]}
        Path(path).write_text(json.dumps(data, indent=1) + "\n")

    @staticmethod
    def load(path: str | PathLike[str]) -> Report:
        try:
            data = json.loads(Path(path).read_bytes())
            if data["format"] not in range(1, FORMAT + 1):
                raise ValueError(f"it has format {data['format']!r}, and this version reads formats 1 to {FORMAT}")
            rows = list(map(_row_from_json, data["cases"]))
            return Report(str(data["device"]), str(data["machine"]), data["versions"], data.get("absent", {}), rows)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            cause = f"it has no field {error}" if isinstance(error, KeyError) else error
            raise FusecValueError(f"{path} cannot be read as a benchmark's report: {cause}") from None


def _row_from_json(case: dict[str, Any]) -> Row:
    row = Row(**{each.name: case[each.name] for each in fields(Row) if each.name in case})
    figures = [row.flops, row.bytes, row.plan_flops, row.device_us, row.peak_flops_per_s, row.peak_bytes_per_s]
    if not all(0 < each < inf for each in (*row.call_us.values(), *filter(None, figures))):
        raise ValueError(f"a figure of {row.name!r} is not a positive number")
    return row
