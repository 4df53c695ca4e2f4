"""Runs a call's checks of subscripts before its other kernels, and turns their verdict into an error."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusec.errors import FusecIndexError
from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, Var, apply, transform
from fusec.ir.graph import Graph, Op, Tensor, View, read
from fusec.ir.graph.builder import Check
from fusec.ir.graph.updates import needed_ops
from fusec.runtime.arrays import Library
from fusec.runtime.devices import cuda_driver
from fusec.runtime.devices.alarms import alarm_on
from fusec.runtime.execute.routines import Frame, Routine, Site

VERDICT = Tensor("verdict", DType.INT32, ())
"""0, or else the number of the first check that failed, counted from 1."""


def verdict_graph(graph: Graph, checks: Sequence[Check], is_sharded: bool) -> Graph:
    """A graph of the same inputs, whose only output is the VERDICT."""
    ops = list(graph.ops)
    later: Expr = Const(0, VERDICT.dtype)
    for number in range(len(checks), 0, -1):
        out = VERDICT if number == 1 else VERDICT._replace(name=f"verdict{number}")
        ops.append(Op(out, (), apply("select", read(checks[number - 1].failed), Const(number, out.dtype), later)))
        later = read(out)
    views = {each.name: graph.views[each.name] for each in graph.inputs if isinstance(each, Tensor)}
    graph = replace(graph, outputs=(VERDICT,), views={**views, VERDICT.name: View((), VERDICT.dtype.itemsize)})
    # Only the other Ops tell which axes are sharded.
    return _with_merged_integers(replace(graph, ops=tuple(ops if is_sharded else needed_ops(ops, graph.outputs))))


def assuming_passed(graph: Graph, checks: Sequence[Check]) -> Graph:
    """The graph without the NaNs for reads that stray. A CPU runs a graph only after its checks have passed."""
    flags = {check.failed for check in checks}
    never_true = {op.body for op in graph.ops if op.out in flags}

    def rule(node: Expr) -> Expr:
        match node:
            case Apply("select", (condition, _, otherwise)) if condition in never_true:
                return otherwise
        return node

    return replace(graph, ops=tuple(replace(op, body=transform(op.body, rule)) for op in graph.ops))


def _with_merged_integers(graph: Graph) -> Graph:
    """Equal integers become one, so that the rewrites can merge the checks of gathers with the same subscripts."""
    firsts: dict[tuple[DType, object], Var] = {}
    integers = {number: value for number, value in graph.numbers.items() if number.dtype.kind in "iu"}
    twins: dict[Expr, Expr] = {each: firsts.setdefault((each.dtype, value), each) for each, value in integers.items()}

    def rule(node: Expr) -> Expr:
        return twins.get(node, node) if isinstance(node, Var) else node

    return replace(graph, ops=tuple(replace(op, body=transform(op.body, rule)) for op in graph.ops))


class Checker(NamedTuple):
    routine: Routine
    """The routine that computes the VERDICT."""
    messages: tuple[str, ...]
    site: Site

    def emit(self, frame: Frame) -> None:
        """On a GPU, a failed check sets the alarm. It raises at once on a CPU, and among ranks, which wait anyway."""
        script, library = frame.script, self.site.library
        if library.device_id is None:
            script.lines.append(f"verdict_owner = {script.name(ctypes.c_int32)}()")
            script.lines.append(f"verdict = {script.name(ctypes.addressof)}(verdict_owner)")
        else:
            allocate, address_of = library.workspace_allocator(VERDICT.dtype.itemsize)
            script.lines.append(f"verdict_owner = {script.name(allocate)}()")
            script.lines.append(f"verdict = {script.name(address_of)}(verdict_owner)")
        self.emit_verdict(frame, "verdict")
        if library.device_id is None:
            script.lines.append(f"if verdict_owner.value: raise {script.name(self._error)}(verdict_owner.value)")
        elif self.site.options.comm:
            script.lines.append(f"verdict = {script.name(_fetched)}({script.name(library)}, verdict)")
            script.lines.append(f"if verdict: raise {script.name(self._error)}(verdict)")
        else:
            alarm_on(library.device_id).emit_launch(script, self.site.device, "verdict", self.messages)

    def emit_verdict(self, frame: Frame, address: str) -> None:
        """Adds the launches that write the VERDICT to an address."""

        def value_of(name: str) -> str:
            return address if name == VERDICT.name else frame.value_of(name)

        self.routine.emit(frame._replace(value_of=value_of))

    def _error(self, verdict: int) -> FusecIndexError:
        return FusecIndexError(self.messages[verdict - 1])


def _fetched(library: Library, address: int) -> int:
    assert library.device_id is not None
    verdict = ctypes.c_int32()
    cuda_driver.copy(
        "DtoH", library.device_id, ctypes.addressof(verdict), address, ctypes.sizeof(verdict), library.stream()
    )
    return verdict.value
