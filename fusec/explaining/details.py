"""All that follows the summary: the inputs, the slices, and each Program's path, kernels and stored tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from textwrap import indent

from fusec.explaining.following import Follower
from fusec.explaining.glossaries import Glossary
from fusec.explaining.phrasing import extents_of, formula, letters_of, phrased
from fusec.explaining.steps import Accounts, Entry, inputs_read
from fusec.explaining.subscripts import plainly
from fusec.ir.graph import Op, bytes_of
from fusec.ir.graph.provenance import Provenance
from fusec.ir.nest.printer import show
from fusec.passes.partition.slice_grid import Grid
from fusec.passes.plan.library_routes import Routed
from fusec.passes.plan.program import Program, Step
from fusec.runtime.execute.launchers import Launcher
from fusec.runtime.execute.launches import Launches
from fusec.runtime.execute.regions import ThroughTables
from fusec.runtime.execute.slices import Slices
from fusec.support.wording import clipped, in_bytes, in_seconds

_CLEARLY_LONGER = 1.5


def details(launchers: Sequence[Launcher], accounts: Accounts) -> str:
    lines = list(_inputs(accounts.follower.glossary(launchers[0].argument_map.graph)))
    for number, launcher in enumerate(launchers):
        lines += ["", "and then, to copy the results into place:"] if number else []
        for item in launcher.routine.contents():
            match item:
                case ThroughTables():
                    lines += _tabulated(item, accounts.entries[item])
                case Launches():
                    lines += ["", *_program(item, accounts.entries[item])]
                case Slices():
                    lines += ["", *_slices(item, accounts.follower)]
                case _:
                    lines += ["", str(item)]
    lines += _shared_kernels(accounts)
    return "\n".join(map(clipped, lines)).lstrip("\n")


def _inputs(glossary: Glossary) -> Iterator[str]:
    graph = glossary.graph
    if arrays := inputs_read(graph):
        yield "inputs:"
    for array in arrays:
        yield f"  {glossary.values[array.name].name}: {array.dtype} of shape {graph.shape(array)}"


def _slices(slices: Slices, follower: Follower) -> Iterator[str]:
    """The cuts, and what they cost."""
    slicer, tiles = slices
    letters, extents = follower.glossary(slicer.graph).letters_by_size, slicer.graph.extents
    cuts = [f"index {letters[size]} ({extents[size]}) in pieces of {tile}" for size, tile in tiles.items()]
    yield f"{Grid(tiles, extents).slices:,} slices: {', '.join(cuts)}"
    ratio, once = slicer.points(tiles) / slicer.points({}), sum(len(each.before) for each in slicer.passes(tiles))
    yield f"slicing costs {ratio:.3g} times the arithmetic; steps that no slice changes, and that run once: {once}"


def _program(launches: Launches, entries: Sequence[Entry]) -> Iterator[str]:
    if not entries:
        return
    program, glossary = launches.artifact.program, entries[0].glossary
    yield "path:"
    for line, ops in groupby(glossary.graph.ops, lambda op: glossary.values[op.out.name].line):
        if line:
            yield f"  {line}"
        yield from (f"{'    ' if line else '  '}{_described(op, glossary)}" for op in ops)
    for entry in entries:
        yield from _entry(entry, program)
    for tensor, reason in program.reasons.items():
        size = in_bytes(bytes_of(tensor, glossary.graph.extents))
        yield f"{glossary.values[tensor.name].name} ({size}) is stored: {phrased(reason, glossary, {})}"
    is_for_larger = program.microseconds > _CLEARLY_LONGER * sum(entry.microseconds for entry in entries)
    if is_for_larger and any("µs" in text for text in (*program.reasons.values(), *(e.step.note for e in entries))):
        yield "the times in these reasons are for the larger extents that the kernels were planned to serve too"
    if program.note:
        yield program.note


def _described(op: Op, glossary: Glossary) -> str:
    extents = extents_of(op.indices, glossary.letters[op.out.name], glossary.graph.extents)
    return f"{formula(op, glossary)}    ({', '.join(filter(None, [str(op.out.dtype), extents]))})"


def _entry(entry: Entry, program: Program) -> Iterator[str]:
    step, glossary = entry.step, entry.glossary
    names = {op.out.name: glossary.values[op.out.name].name for op in entry.ops}
    stored = [each.name for each in step.results[:-1]] if isinstance(step, Step) else []
    result = " and ".join([names.pop(name) for name in (*stored, entry.ops[-1].out.name)])
    fusing = f", fusing {', '.join(names.values())}" if names else ""
    seconds = entry.microseconds / 1e6
    time = f"estimated at {in_seconds(seconds)}" if seconds else "counted with its partial sums"
    yield f"{entry.title} computes {result}{fusing}, {time}:"
    if entry.value.line:
        yield f"  {entry.value.line}"
    if isinstance(step, Routed):
        yield f"  {phrased(step.product, glossary, glossary.letters[entry.ops[0].out.name])}"
    elif isinstance(step, Step):
        yield from _nest(step, program, glossary)
    if step.note:
        yield f"  ({step.note})"


def _nest(step: Step, program: Program, glossary: Glossary) -> list[str]:
    text = indent(f"{step.schedule}\n{show(step.nest, partial(plainly, glossary=glossary))}", "  ")
    letters = letters_of(step, program, glossary)
    return [phrased(line, glossary, letters) for line in text.splitlines()]


def _tabulated(launches: ThroughTables, entries: Sequence[Entry]) -> Iterator[str]:
    titles, last = " and ".join(entry.title for entry in entries), entries[-1]
    yield f"{titles}, through tables of offsets: {_described(launches.tabulation.op, last.glossary)}"
    if last.value.line:
        yield f"  {last.value.line}"


def _shared_kernels(accounts: Accounts) -> Iterator[str]:
    """The few kernels that serve all steps through tables. They know their operands only as `left` and `right`."""
    users: dict[Step, list[tuple[Launches, Entry]]] = {}
    for launches, entries in accounts.entries.items():
        for entry in entries:
            if isinstance(launches, ThroughTables) and isinstance(entry.step, Step):
                users.setdefault(entry.step, []).append((launches, entry))
    for step, ((launches, first), *others) in users.items():
        program = launches.artifact.program
        graph = replace(launches.request.graph, extents=program.facts.likely_extents)
        glossary = Glossary.of(graph, Provenance({each.name: each.name for each in graph.arrays}, {}, {}))
        heading = f"{first.title} and {len(others)} more share this nest:" if others else f"{first.title}:"
        yield from ["", heading, *_nest(step, program, glossary)]
