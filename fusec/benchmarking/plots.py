"""Draws a benchmark's results. Nothing here touches pyplot, so the user's own figures and back end stay as they are."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from fusec.benchmarking.results import Results, Row, title_of
from fusec.errors import DeviceError, FusecValueError

_OURS, _SLOWER, _THEIRS = "#1f6fb2", "#c8553d", "#8c8c8c"
_STYLE: Any = {
    "text.parse_math": False,  # a case's name may hold a $
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "figure.constrained_layout.use": True,
    "savefig.dpi": 150,
}
_LONGEST_NAME = 40
# The roofline numbers its points, and names them in a key of columns this long.
_KEY_ROWS = 32


def require_drawable(path: Path) -> None:
    if not find_spec("matplotlib"):
        raise DeviceError("plots need matplotlib: install fusec with its extra plots")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise FusecValueError(f"the name of a plot must end in a format such as .png, .svg or .pdf, unlike {path}")


def draw(report: Results, kind: str, path: Path) -> None:
    if kind not in KINDS:
        raise FusecValueError(f"kind must be one of {', '.join(map(repr, KINDS))}, not {kind!r}")
    require_drawable(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE):
        KINDS[kind](report, figure := Figure())
        figure.savefig(path)


def _speedup(report: Results, figure: Any) -> None:
    """Draws a bar for each case, from the best peer's speed to fusec's."""
    if not (ratios := [(row, row.speedup) for row in report.rows if row.speedup]):
        raise FusecValueError("there is no speed-up to plot: no case has times of both fusec and a peer")
    figure.set_size_inches(7.5, 1.3 + 0.2 * len(ratios))
    axes, places, values = figure.subplots(), range(len(ratios)), np.array([ratio for _, ratio in ratios])
    axes.barh(places, values - 1, left=1, height=0.7, color=np.where(values < 1, _SLOWER, _OURS))
    for place, (row, ratio) in enumerate(ratios):
        text, offset = (
            f"{ratio:.2f} over {title_of(row.best_peer or '')}",
            {"xytext": (4, 0), "textcoords": "offset points"},
        )
        axes.annotate(text, (max(ratio, 1), place), va="center", fontsize=8, **offset)
    low, high = min(values.min(), 1), max(values.max(), 2)
    margin = (high / low) ** 0.03
    axes.set(xscale="log", xlim=(low / margin, high * margin**14), ylim=(len(ratios) - 0.4, -0.6))
    _plain_ticks(axes.xaxis, (1, 1.5, 2, 3, 5, 7) if high / low < 30 else (1, 3))
    axes.set_yticks(places, [_short(row.name) for row, _ in ratios])
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x")
    axes.set_xlabel("speed-up over the fastest peer, which is named beside each bar")
    mean = f"\n{report.speedup:.2f} times the fastest peer, as the geometric mean of {len(ratios)} cases"
    axes.set_title(f"fusec on {report.machine}{mean if len(ratios) > 1 else ''}", loc="left", fontsize=10)


def _roofline(report: Results, figure: Any) -> None:
    """Draws a panel for each dtype, since each has its own roof."""
    rows = [row for row in report.rows if row.floor_us and row.flops_per_s and row.bytes and "fusec" in row.call_us]
    if not rows:
        raise FusecValueError("there is no roofline to plot: no case has flops, a time and this machine's rates")
    dtypes, key_columns = list(dict.fromkeys(row.dtype for row in rows)), -(-len(rows) // _KEY_ROWS)
    columns = min(len(dtypes), 2)
    lines = -(-len(dtypes) // columns)
    height = max(4.2 * lines, 1.2 + 0.17 * min(len(rows), _KEY_ROWS))
    figure.set_size_inches(5.2 * columns + 2.2 * key_columns, height)
    for place, dtype in enumerate(dtypes, 1):
        numbered = {number: row for number, row in enumerate(rows, 1) if row.dtype == dtype}
        _roof_panel(axes := figure.add_subplot(lines, columns, place), numbered)
        if place == 1:
            axes.legend(loc="lower right", frameon=False)
    names = [f"{number}  {_short(row.name)}" for number, row in enumerate(rows, 1)]
    blanks = [axes.plot([], [], " ")[0] for _ in rows]
    key = {"ncols": key_columns, "frameon": False, "handlelength": 0, "fontsize": 8, "labelspacing": 0.4}
    figure.legend(blanks, names, loc="outside right center", **key)
    figure.suptitle(f"Call times under the measured roof of {report.machine}", fontsize=10)


def _roof_panel(axes: Any, rows: dict[int, Row]) -> None:
    first = next(iter(rows.values()))
    peak, memory = (first.peak_flops_per_s or 0) / 1e9, (first.peak_bytes_per_s or 0) / 1e9
    marks = [peak / memory, *(row.least_flops / row.bytes for row in rows.values())]
    corners = np.array([min(marks) / 4, peak / memory, max(marks) * 4])
    roof = np.minimum(peak, corners * memory)
    axes.plot(corners, roof, color="black", linewidth=1, label="roof")
    for number, row in rows.items():
        names, intensity = ["fusec", *filter(None, [row.best_peer])], row.least_flops / row.bytes
        ours, *theirs = rates = [row.least_flops / row.call_us[name] / 1e3 for name in names]
        hidden = "" if row is first else "_"  # matplotlib leaves such a label out of the legend
        axes.plot([intensity] * len(rates), rates, color=_THEIRS, linewidth=0.5)
        axes.plot([intensity] * len(theirs), theirs, "x", color=_THEIRS, markersize=4, label=f"{hidden}fastest peer")
        axes.plot(intensity, ours, "o", color=_OURS, markersize=10, label=f"{hidden}fusec", zorder=3 + number)
        label = {"color": "white", "fontsize": 6, "ha": "center", "va": "center_baseline", "zorder": 3.5 + number}
        axes.text(intensity, ours, str(number), **label)
    axes.set(xscale="log", yscale="log", xlabel="flops a byte of operands and results", ylabel="GFLOP/s")
    axes.set_title(f"{first.dtype}: {peak:,.0f} GFLOP/s and {memory:,.0f} GB/s", loc="left", fontsize=9)
    axes.margins(x=0, y=0.08)
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_data_interval()
        _plain_ticks(axis, (1, 2, 5) if high / low < 300 else (1,))
    axes.grid()


def _plain_ticks(axis: Any, steps: tuple[float, ...]) -> None:
    from matplotlib.ticker import LogLocator, NullLocator

    axis.set_major_locator(LogLocator(subs=steps, numticks=100))
    axis.set_major_formatter("{x:,.7g}")
    axis.set_minor_locator(NullLocator())


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"


KINDS = {"speedup": _speedup, "roofline": _roofline}
