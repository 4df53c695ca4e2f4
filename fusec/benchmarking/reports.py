"""A benchmark's results as the user gets them: to print, plot, save as JSON and load."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any, get_type_hints

from fusec.benchmarking.plots import draw
from fusec.benchmarking.results import Results, Row
from fusec.benchmarking.tables import table
from fusec.errors import FusecValueError
from fusec.support.decoding import checked, field_of

# Format 1 has fewer fields, and its floor_us is at an H100's nominal rates.
FORMAT = 2
_DERIVED = ("speedup", "floor_us", "floor_share", "flops_per_s", "bytes_per_s")
_REQUIRED = ("name", "dtype")
# The fields that hold one amount. No benchmark gives one outside these bounds, and within them no ratio overflows.
_AMOUNTS = (
    *("flops", "bytes", "plan_flops", "workspace_bytes", "kernels", "library_calls", "compiled", "copies"),
    *("device_us", "host_us", "peak_flops_per_s", "peak_bytes_per_s"),
)
_LEAST_FIGURE, _GREATEST_FIGURE = 1e-9, 1e24


class Report(Results):
    """A benchmark's results, which print as a table."""

    def __repr__(self) -> str:
        return table(self)

    def plot(self, path: str | PathLike[str], kind: str = "speedup") -> None:
        """Draws the "speedup" or the "roofline" into a file, whose suffix gives the format."""
        draw(self, kind, Path(path))

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the report to a file as JSON."""
        cases = [asdict(row) | {name: getattr(row, name) for name in _DERIVED} for row in self.rows]
        data = {"format": FORMAT, "device": self.device, "machine": self.machine, "versions": self.versions}
        data |= {"absent": self.absent, "cases": [{k: v for k, v in case.items() if v is not None} for case in cases]}
        Path(path).write_text(json.dumps(data, indent=1) + "\n")

    @staticmethod
    def load(path: str | PathLike[str]) -> Report:
        """Reads a saved report. A damaged file, or one of a later format, raises a FusecValueError with the cause."""
        try:
            return _report_from_json(json.loads(Path(path).read_bytes()))
        except (ValueError, RecursionError) as error:
            raise FusecValueError(f"{path} cannot be read as a benchmark's report: {error}") from None


def _report_from_json(data: Any) -> Report:
    version = field_of(checked(data, dict, "it"), "format", int)
    if not 1 <= version <= FORMAT:
        raise ValueError(f"it has format {version}, and this version reads formats 1 to {FORMAT}")
    cases = field_of(data, "cases", list[dict])
    return Report(
        device=field_of(data, "device", str),
        machine=field_of(data, "machine", str),
        versions=field_of(data, "versions", dict[str, str]),
        absent=checked(data.get("absent", {}), dict[str, str], "absent"),
        rows=[_row_from_json(case, f"cases[{number}]") for number, case in enumerate(cases)],
    )


def _row_from_json(case: dict[str, Any], place: str) -> Row:
    types = get_type_hints(Row)
    names = [name for name in types if name in case or name in _REQUIRED]
    row = Row(**{name: field_of(case, name, types[name], place) for name in names})
    figures = {name: getattr(row, name) for name in _AMOUNTS if getattr(row, name)}
    figures |= {f"first_call_s[{name!r}]": time for name, time in row.first_call_s.items() if time}
    figures |= {f"call_us[{name!r}]": time for name, time in row.call_us.items()}
    figures |= {f"peer_device_us[{name!r}]": time for name, time in row.peer_device_us.items()}
    for name, figure in figures.items():
        if not _LEAST_FIGURE <= figure <= _GREATEST_FIGURE:
            raise ValueError(f"{place}.{name} must be between {_LEAST_FIGURE:g} and {_GREATEST_FIGURE:g}")
    # An error may be infinite, under an infinite tolerance.
    if not all(0 <= error <= sys.float_info.max or error == inf for error in row.errors.values()):
        raise ValueError(f"{place}.errors must hold relative errors, which are not negative")
    return row
