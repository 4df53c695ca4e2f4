"""A benchmark's results as text: a line for each case, or a line for each contender if there is only one case."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from statistics import geometric_mean

from fusec.benchmarking.results import SPECIALIST, TUNED_PEERS, Results, Row, title_of
from fusec.support.wording import counted, in_bytes

_NAME_WIDTH = 30


def table_line(name: str, cells: Iterable[str], widths: Iterable[int] | None = None, first: int = _NAME_WIDTH) -> str:
    aligned = (f" {cell:>{width - 1}}" for cell, width in zip(cells, widths or repeat(14)))
    return f"{name:{first}}{''.join(aligned)}".rstrip()


def table(report: Results) -> str:
    if len(report.rows) == 1:
        return "\n".join([*_in_detail(report, *report.rows), *_absences(report)])
    names = dict.fromkeys(name for row in report.rows for name in (*row.call_us, *row.failures, *row.skipped))
    overview = Overview(report, [name for name in names if name not in ("fusec", SPECIALIST)])
    return "\n".join([overview.head(), *map(overview.line, report.rows), overview.foot()])


class Overview:
    """The table of several cases. Each line can be printed as soon as its row is measured."""

    def __init__(self, report: Results, peers: Sequence[str]) -> None:
        self._report, self._names = report, [*peers, "fusec"]
        self._has_device = report.device == "cuda"
        self._headings = [*self._names, "speed-up", *(["device", "host"] if self._has_device else [])]
        self._headings += ["floor", "of floor", "GFLOP/s", "GB/s", "temporary", "first, s"]
        self._widths = [max(len(heading), 7) + 2 for heading in self._headings]

    def head(self) -> str:
        return f"{self._report.machine}: microseconds a call\n{table_line('case', self._headings, self._widths)}"

    def line(self, row: Row) -> str:
        cells = ["failed" if name in row.failures else _figure(row.call_us.get(name)) for name in self._names]
        cells.append(_figure(row.speedup, ".2f"))
        if self._has_device:
            cells += [_figure(row.device_us), _figure(row.host_us)]
        cells += [_figure(row.floor_us), _figure(row.floor_share, ".0%")]
        cells += [_giga(row.flops_per_s), _giga(row.bytes_per_s)]
        cells.append("-" if row.workspace_bytes is None else in_bytes(row.workspace_bytes))
        cells.append(_figure(row.first_call_s.get("fusec"), ".2f"))
        return "\n".join([table_line(row.name, cells, self._widths), *(f"  {each}" for each in _remarks(row))])

    def foot(self) -> str:
        rows = self._report.rows
        lines: list[str] = []
        for suite in dict.fromkeys(row.suite for row in rows):
            lines += _means([row for row in rows if row.suite == suite], self._names[:-1], suite)
        skips = [each for row in rows for each in row.skipped.items()]
        for name, reason in dict.fromkeys(skips):
            lines.append(f"{name} was skipped in {counted(skips.count((name, reason)), 'case')}: {reason}")
        return "\n".join([*lines, *_ceilings(rows), *_absences(self._report)])


def _means(rows: Sequence[Row], peers: Sequence[str], suite: str | None) -> Iterator[str]:
    """The speed-ups over the best peer, and then over each, by the calls' times and by the device's."""
    if not (ratios := [row.speedup for row in rows if row.speedup]):
        return
    mean = f"{geometric_mean(ratios):.2f}, the geometric mean of {len(ratios)} of {len(rows)} cases"
    yield f"Speed-up over the best peer{f', {suite}' if suite else ''}: {mean}; the least is {min(ratios):.2f}"
    rivals = {title_of(peer): [peer] for peer in peers if len(peers) > 1}
    usual = [peer for peer in peers if peer not in TUNED_PEERS]
    if 1 < len(usual) < len(peers):
        rivals["the best that does not tune"] = usual
    for title, names in rivals.items():
        yield from _mean(f"over {title}", [row.speedup_over(names) for row in rows])
    for title, names in {"the best that was captured": [*peers], **rivals}.items():
        yield from _mean(f"in device time, over {title}", [row.device_speedup_over(names) for row in rows])


def _mean(label: str, ratios: Sequence[float | None]) -> Iterator[str]:
    if known := [ratio for ratio in ratios if ratio]:
        yield f"  {label}: {geometric_mean(known):.2f} in {counted(len(known), 'case')}; the least is {min(known):.2f}"


def _in_detail(report: Results, row: Row) -> Iterator[str]:
    sizes = " ".join(f"{label}={extent}" for label, extent in row.extents.items())
    sizes = sizes or ", ".join("x".join(map(str, shape)) or "scalar" for shape in row.shapes or ())
    yield f"{row.name}: {row.dtype}, {sizes}\non {report.machine}\n"
    headings = ["call, µs", "times fusec's", "first call, s", "GFLOP/s", "GB/s", "error"]
    widths, ours = [len(heading) + 4 for heading in headings], row.call_us.get("fusec")
    yield table_line("", headings, widths, first=16)
    for name, time in sorted(row.call_us.items(), key=lambda pair: pair[1]):
        cells = [_figure(time), _figure(ours and time / ours, ".2f"), _figure(row.first_call_s.get(name), ".3f")]
        cells += [_giga(row.least_flops * 1e6 / time), _giga(row.bytes * 1e6 / time)]
        yield table_line(name, [*cells, _figure(row.errors.get(name), ".0e")], widths, first=16)
    yield ""
    if row.speedup and row.best_peer:
        yield f"Speed-up over the best peer, {title_of(row.best_peer)}: {row.speedup:.2f}"
    if row.kernels is not None and row.workspace_bytes is not None:
        steps = f"{counted(row.kernels, 'kernel')} and {counted(row.library_calls or 0, 'library call')}"
        yield f"Plan: {steps}, with {in_bytes(row.workspace_bytes)} of temporary memory"
        yield f"First call: {counted(row.compiled or 0, 'kernel')} compiled; any others came from the cache"
    if row.device_us:
        rates = f"{_giga(row.flops_per_s)} GFLOP/s and {_giga(row.bytes_per_s)} GB/s"
        yield f"Device time: {row.device_us:.1f} µs, or {rates}; host time: {_figure(row.host_us)} µs"
    if row.copies:
        yield f"The calls took turns on {counted(row.copies, 'set')} of operands"
    if row.floor_share is not None:
        work = f"{row.least_flops:,} flops and {in_bytes(row.bytes)}"
        yield f"Floor: {_figure(row.floor_us)} µs for {work}; fusec reaches {row.floor_share:.0%} of its speed"
    yield from _ceilings([row])
    yield from _remarks(row)
    for reason in dict.fromkeys(row.skipped.values()):
        yield f"Skipped {', '.join(name for name in row.skipped if row.skipped[name] == reason)}: {reason}"


def _remarks(row: Row) -> Iterator[str]:
    for name, reason in row.failures.items():
        first_line, _, _ = reason.strip().partition("\n")
        yield f"{name} failed: {first_line[:200]}"
    if (theirs := row.call_us.get(SPECIALIST)) and (ours := row.call_us.get("fusec")):
        yield f"The specialist takes {theirs:.1f} µs; fusec reaches {theirs / ours:.0%} of its speed"
    if times := [f"{title_of(name)} {time:.1f}" for name, time in row.peer_device_us.items()]:
        yield f"The others' device times, in µs: {', '.join(times)}"
    yield from (f"Note: {note}" for note in row.notes)


def _ceilings(rows: Sequence[Row]) -> Iterator[str]:
    if products := {row.dtype: row.peak_flops_per_s for row in rows if row.peak_flops_per_s}:
        rates = ", ".join(f"{_giga(rate)} GFLOP/s in {dtype}" for dtype, rate in products.items())
        yield f"Measured here: products at {rates}; memory at {_giga(rows[0].peak_bytes_per_s)} GB/s"


def _absences(report: Results) -> Iterator[str]:
    for package in dict.fromkeys(report.absent.values()):
        names = ", ".join(name for name in report.absent if report.absent[name] == package)
        yield f"Skipped {names}: the package {package} is not installed"


def _figure(value: float | None, style: str = ".1f") -> str:
    return "-" if value is None else format(value, style)


def _giga(rate: float | None) -> str:
    return "-" if rate is None else _figure(rate / 1e9, ".1f" if rate < 1e12 else ".0f")
