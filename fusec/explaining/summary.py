"""The first screen of an explanation: the totals, and the steps that take longest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusec.explaining.phrasing import extents_of, formula
from fusec.explaining.steps import Accounts, Entry, inputs_read
from fusec.ir.graph import bytes_of
from fusec.runtime.execute.launchers import Launcher
from fusec.support.wording import clipped, counted, in_bytes, in_seconds

_COLUMNS, _MOST_STEPS = 120, 5


class Totals(NamedTuple):
    """What a Plan says of itself."""

    headline: str
    flops: int
    workspace_bytes: int
    origin: str
    """Where its choices come from, unless that is the cost model."""


def summary(launcher: Launcher, accounts: Accounts, totals: Totals) -> str:
    entries = [entry for each in accounts.entries.values() for entry in each]
    time, graph = _time(entries), launcher.argument_map.graph
    inputs, results = (
        in_bytes(sum(bytes_of(each, graph.extents) for each in arrays))
        for arrays in (inputs_read(graph), graph.outputs)
    )
    lines = [
        totals.headline,
        f"estimated time: {in_seconds(time / 1e6)}, for {totals.flops:,} flops",
        f"memory: {inputs} of inputs, {results} of results, {in_bytes(totals.workspace_bytes)} of workspace",
        *totals.origin.splitlines(),
        *_costliest(entries, time),
    ]
    return "\n".join(clipped(line, _COLUMNS) for line in lines)


def _time(entries: Sequence[Entry]) -> float:
    return sum(entry.microseconds * entry.runs for entry in entries)


def _costliest(entries: Sequence[Entry], total: float) -> Iterator[str]:
    """Kernels that mainly compute the same value count as one step, as do those of slices with other extents."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.value].append(entry)
    ranked = sorted(groups.values(), key=_time, reverse=True)
    if not total:
        return
    yield "costliest steps:"
    for group in ranked[:_MOST_STEPS]:
        entry = max(group, key=lambda each: each.microseconds * each.runs)
        op, glossary, indent = entry.main_op, entry.glossary, " " * 17
        facts = [
            entry.title + (f" and {len(group) - 1} more" if len(group) > 1 else ""),
            f"{sum(each.runs for each in group):,} runs" if entry.runs > 1 else "",
            f"fused with {counted(len(entry.ops) - 1, 'other step')}" if len(entry.ops) > 1 else "",
            extents_of(op.indices, glossary.letters[op.out.name], glossary.graph.extents),
        ]
        yield f"{_part_of(_time(group), total)}{formula(op, glossary)}"
        if entry.value.line:
            yield f"{indent}{entry.value.line}"
        yield indent + ", ".join(filter(None, facts))
    if rest := ranked[_MOST_STEPS:]:
        yield f"{_part_of(sum(map(_time, rest)), total)}{counted(len(rest), 'other step')}"


def _part_of(microseconds: float, total: float) -> str:
    return f"{microseconds / total:5.0%} {in_seconds(microseconds / 1e6):>9}  "
