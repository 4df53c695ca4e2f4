"""The kernels and library calls of a call, each with its time and with the Ops that it computes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fusec.explaining.following import Follower
from fusec.explaining.glossaries import Glossary
from fusec.explaining.names import Value
from fusec.explaining.phrasing import ops_of
from fusec.ir.graph import Graph, Op, Tensor, points_of
from fusec.passes.plan.inverting import Inverting
from fusec.passes.plan.library_routes import Routed
from fusec.passes.plan.program import Step
from fusec.runtime.execute.launchers import Launcher
from fusec.runtime.execute.launches import Launches, leaves_of
from fusec.runtime.execute.regions import ThroughTables


class Entry(NamedTuple):
    """One kernel or library call."""

    title: str
    """Kernels are counted as in `Plan.kernels`, from 1."""
    step: Step | Routed | Inverting
    ops: list[Op]
    microseconds: float
    """The estimate for one run."""
    runs: int
    glossary: Glossary

    @property
    def main_op(self) -> Op:
        """The Op with most work."""
        extents = self.glossary.graph.extents
        return max(reversed(self.ops), key=lambda op: (points_of(op, extents), bool(op.summed)))

    @property
    def value(self) -> Value:
        return self.glossary.values[self.main_op.out.name]


class Accounts(NamedTuple):
    entries: dict[Launches, list[Entry]]
    follower: Follower


def accounts_of(launchers: Sequence[Launcher]) -> Accounts:
    follower, counts = Follower(), Counter[str]()
    entries: dict[Launches, list[Entry]] = {}
    for copying in launchers[1:]:
        graph, names = copying.argument_map.graph, dict[str, str]()
        for number, (result, out) in enumerate(zip(graph.inputs, graph.outputs)):
            suffix = number if len(graph.outputs) > 1 else ""
            names |= {result.name: f"result{suffix}", out.name: f"out{suffix}"}
        follower.declare(graph, names)
    for launcher in launchers:
        for launches, runs in leaves_of(launcher.routine):
            if isinstance(launches, ThroughTables):
                glossary = follower.glossary(launches.whole)
            else:
                glossary = follower.rewritten(launches.request, launches.artifact.variant)
            entries[launches] = []
            for step in launches.artifact.program.steps:
                kind = "inversion" if isinstance(step, Inverting) else "kernel"
                counts[kind := f"{step.library} call" if isinstance(step, Routed) else kind] += 1
                ops, time = _ops_of(step, launches, glossary), _microseconds(step, launches)
                entries[launches].append(Entry(f"{kind} {counts[kind]}", step, ops, time, runs, glossary))
    return Accounts(entries, follower)


def inputs_read(graph: Graph) -> list[Tensor]:
    read = {tensor for op in graph.ops for tensor in op.operands}
    return [each for each in graph.inputs if isinstance(each, Tensor) and each in read]


def _ops_of(step: Step | Routed | Inverting, launches: Launches, glossary: Glossary) -> list[Op]:
    if isinstance(launches, ThroughTables):
        return [launches.tabulation.op]
    return ops_of(step, glossary)


def _microseconds(step: Step | Routed | Inverting, launches: Launches) -> float:
    """The estimate at the call's own extents. That of a split sum includes the kernel that adds up its parts."""
    program = launches.artifact.program
    if isinstance(step, Step) and not step.fused and step in program.totals:
        return 0
    return max(program.microseconds_of(step, launches.binding.extents), program.target.launch_us)
