"""Lanes as text."""

from __future__ import annotations

from collections.abc import Iterator

from fusec.errors import CompilerFault
from fusec.ir import lanes
from fusec.ir.expr import TRUE, Expr
from fusec.ir.lanes import Body, Buffer, Pace, hopper, plain
from fusec.ir.lanes.kernel import Kernel


def show(kernel: Kernel) -> str:
    parameters = ", ".join(f"{each.name}: {each.dtype}{'*' * isinstance(each, Buffer)}" for each in kernel.parameters)
    lines = [
        *(f"shared {each.name}: {each.dtype}[{each.length}] at byte {start}" for each, start in kernel.shared),
        *(f"private {each.name}: {each.dtype}[{each.length}]" for each in kernel.private),
        *map(_tensor_map, kernel.tensor_maps),
    ]
    head = f"kernel({parameters}) on {kernel.threads} threads, {kernel.resident} resident:"
    return "\n".join([head, *(f"  {line}" for line in lines), *_lines(kernel.body, "  ")])


def show_body(body: Body) -> str:
    return "\n".join(_lines(body, ""))


def headline(statement: lanes.Statement) -> str:
    """A statement without its body."""
    match statement:
        case lanes.Let(var, value):
            return f"{var}: {var.dtype} = {value}"
        case lanes.Store(target, value, mask):
            return f"{target} = {value}{_condition(mask)}"
        case lanes.Copy(target, source, width, mask, asynchronous, wanted):
            text = f"{'async ' * asynchronous}copy {width} to {target} from {source}{_condition(mask)}"
            return text if wanted == TRUE else f"{text}, only{_condition(wanted)}"
        case hopper.BulkCopy(target, source, corner):
            return f"bulk copy to {target} from {source.name}[{', '.join(map(str, corner))}]"
        case hopper.OpenSignals(target):
            return f"open the signals {target.buffer.name}"
        case hopper.Refill(arrivals, departures, wanted):
            return f"refill {arrivals}{f' after {departures}' if departures else ''}{_condition(wanted)}:"
        case hopper.Arrival(arrivals, parity):
            return f"wait for {arrivals}, of parity {parity}"
        case lanes.Commit():
            return "commit"
        case lanes.Wait(pending):
            return f"wait until {pending} pending"
        case hopper.PeerCopy(target, source, width, rank):
            return f"copy {width} to {target} from {source} of block {rank} of the cluster"
        case hopper.ClusterBarrier():
            return "barrier of the cluster"
        case lanes.Barrier(publishes):
            return "publish, and barrier" if publishes else "barrier"
        case hopper.WarpgroupMma(atom, columns, c, a, b, a_panels, b_panels, overwrites):
            operands = f"{a}{_lying(a_panels)}, {b}{_lying(b_panels)}"
            return f"{c} {'=' if overwrites else '+='} {atom.name}({operands}) on {columns} columns"
        case hopper.MmaGroup():
            return "group of products:"
        case hopper.MmaWait(pending):
            return f"wait until {pending} groups of products are pending"
        case lanes.Mma(atom, c, a, b):
            return f"{c} += {atom.name}({a}, {b})"
        case lanes.MatrixLoad(target, source, matrices, transposed):
            return f"load {matrices} {'transposed ' * transposed}matrices to {target} from {source}"
        case lanes.Transpose(target, rows):
            return f"transpose the {rows} rows of {target.buffer.name}"
        case lanes.Prefetch(source, mask):
            return f"prefetch {lanes.Load(source, mask)}"
        case lanes.Loop(var, start, stop, _, pace, polls):
            manner = "" if pace is Pace.SERIAL else f", {pace.value}"
            return f"for {var} in {start}..{stop}{manner}{', polling' if polls else ''}:"
        case plain.Fetch(tiles):
            return f"fetch {', '.join(tile.name for tile in tiles)}:"
        case plain.KSteps(number, count, fragments):
            return f"k-steps {number} in 0..{count}, through {', '.join(each.name for each in fragments)}:"
        case lanes.Edge(is_clear):
            return f"clear of edges if {is_clear}:"
        case lanes.Scope(label):
            return f"{label}:"
        case lanes.Branch(condition):
            return f"if {condition}:"
    raise CompilerFault(f"not a statement of Lanes: {statement}")


def _lines(body: Body, indent: str) -> Iterator[str]:
    for statement in body:
        yield indent + headline(statement)
        yield from _lines(_parts(statement), indent + "  ")


def _parts(statement: lanes.Statement) -> Body:
    match statement:
        case plain.Fetch(_, copies, loads, produce, subscripts, ()):
            parts: dict[str, Body] = {"locate": subscripts, "copy": copies, "load": loads, "produce": produce}
        case plain.KSteps(_, _, _, read, multiply):
            parts = {"read": read, "multiply": multiply}
        case lanes.Edge(_, clear, general):
            parts = {"clear": clear, "general": general}
        case _:
            return getattr(statement, "body", ())
    return tuple(lanes.Scope(label, body) for label, body in parts.items() if body)


def _tensor_map(each: hopper.TensorMap) -> str:
    extents, strides, box = (", ".join(map(str, part)) for part in (each.extents, each.strides, each.box))
    return f"{each.name}: {each.array.name}[{extents}] with strides (1, {strides}), in boxes of ({box})"


def _lying(panels: hopper.Panels | None) -> str:
    return f"{' transposed' * panels.is_transposed} in panels of {panels.width}" if panels else ""


def _condition(mask: Expr) -> str:
    return "" if mask == TRUE else f" if {mask}"
