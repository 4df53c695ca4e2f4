"""Checks the rules of Lanes that can be seen without running a kernel. The emulator checks the others."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from fusec.errors import CompilerFault
from fusec.ir import lanes
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Apply, Const, Expr, Var, walk
from fusec.ir.lanes import BLOCK, THREAD, Body, Buffer, Pace, Ref, Space, hopper, plain
from fusec.ir.lanes.kernel import Kernel
from fusec.ir.lanes.printer import headline
from fusec.ir.operators import ADDRESSING, ARITHMETIC, BITWISE, FLOATING, OPERATORS, PREDICATES

_WARP = 32
_OFFSETS = (DType.INT32, DType.INT64)

# The kinds of dtype that each operator takes.
_KINDS = {
    **dict.fromkeys((*PREDICATES, *ARITHMETIC), "biuf"),
    **dict.fromkeys(BITWISE, "biu"),
    **dict.fromkeys(FLOATING, "f"),
    **dict.fromkeys(ADDRESSING, "iu"),
    **{"subtract": "iuf", "negative": "iuf", "fma": "biuf"},
}


class _Broken(Exception):
    """A rule, before the statement that breaks it is known."""


@dataclass(frozen=True)
class _Scope:
    kernel: Kernel
    buffers: set[Buffer]
    written: set[Buffer]
    variables: dict[str, Var]
    in_vector: bool = False
    in_group: bool = False


def verify(kernel: Kernel) -> None:
    pointers = [each for each in kernel.parameters if isinstance(each, Buffer)]
    buffers = {*pointers, *kernel.private, *(buffer for buffer, _ in kernel.shared)}
    variables = {each.name: each for each in (THREAD, BLOCK, *kernel.parameters) if isinstance(each, Var)}
    try:
        _check_declarations(kernel, pointers)
    except _Broken as rule:
        raise CompilerFault(f"invalid Lanes: {rule}") from None
    written = {
        each.target.buffer for each in lanes.statements(kernel.body) if isinstance(each, lanes.Store | lanes.Copy)
    }
    _check_body(kernel.body, _Scope(kernel, buffers, written, variables))


def _require(condition: object, rule: str, *subjects: object) -> None:
    if not condition:
        raise _Broken(rule.format(*subjects))


def _check_declarations(kernel: Kernel, pointers: list[Buffer]) -> None:
    shared = [buffer for buffer, _ in kernel.shared]
    declared: list[Buffer | Var] = [THREAD, BLOCK, *kernel.parameters, *kernel.private, *shared]
    names = [each.name for each in declared]
    _require(kernel.threads >= 1 and kernel.resident >= 1, "a kernel needs threads and a resident block")
    for each in declared:
        _require(names.count(each.name) == 1, "{} is declared twice", each.name)
        _require(each.dtype.kind != "c", "{} is complex", each.name)
        _require(isinstance(each, Buffer) or not each.dtype.is_half, "the parameter {} is a half", each.name)
    for space, buffers in ((Space.GLOBAL, pointers), (Space.PRIVATE, list(kernel.private)), (Space.SHARED, shared)):
        for buffer in buffers:
            _require(buffer.space is space, "{} is declared as {}", buffer.name, space.value)
            _require(buffer.length > 0 or space is Space.GLOBAL, "{} has no length", buffer.name)
    for buffer, start in kernel.shared:
        _require(start >= 0 and start % 64 == 0, "{} does not start at a multiple of 64 bytes", buffer.name)


def _check_body(body: Body, outer: _Scope) -> None:
    scope, bound = replace(outer, variables=dict(outer.variables)), set()
    for statement in body:
        try:
            _check_statement(statement, scope)
            if isinstance(statement, lanes.Let):
                _require(statement.var.name not in bound, "{} is bound twice in one body", statement.var)
                bound.add(statement.var.name)
                scope.variables[statement.var.name] = statement.var
        except _Broken as rule:
            raise CompilerFault(f"invalid Lanes: {rule}, in `{headline(statement)}`") from None


def _check_statement(statement: lanes.Statement, scope: _Scope) -> None:
    _require(
        not scope.in_vector or isinstance(statement, lanes.Let | lanes.Store),
        "a vector loop holds only Lets and Stores",
    )
    _require(
        not scope.in_group or isinstance(statement, lanes.Let | lanes.Loop | hopper.WarpgroupMma),
        "a group holds only Lets, loops and products",
    )
    match statement:
        case lanes.Let(var, value):
            _check_new_name(var, scope)
            others = {name: each for name, each in scope.variables.items() if name != var.name}
            _check_expr(value, replace(scope, variables=others), var.dtype)
        case lanes.Store(target, value, mask):
            _check_ref(target, scope)
            _check_expr(value, scope, target.buffer.dtype)
            _check_expr(mask, scope, DType.BOOL)
        case lanes.Copy():
            _check_copy(statement, scope)
        case hopper.PeerCopy(target, source, width, rank):
            _check_copy(lanes.Copy(target, source, width), scope)
            _check_expr(rank, scope, DType.INT32)
            spaces = source.buffer.space, target.buffer.space
            _require(spaces == (Space.SHARED, Space.PRIVATE), "it must go from shared to private memory")
        case hopper.ClusterBarrier():
            _require(scope.kernel.cluster > 1, "the kernel has no clusters")
        case hopper.BulkCopy():
            _check_bulk_copy(statement, scope)
        case hopper.OpenSignals(signal):
            _check_signal(signal, scope)
        case hopper.Refill(arrivals, departures, wanted, body):
            for signal in filter(None, (arrivals, departures)):
                _check_signal(signal, scope)
            _check_expr(wanted, scope, DType.BOOL)
            _check_body(body, scope)
        case hopper.Arrival(signal, parity):
            _check_signal(signal, scope)
            _check_expr(parity, scope, DType.INT32)
        case lanes.Wait(pending) | hopper.MmaWait(pending):
            _require(pending >= 0, "a negative count")
        case lanes.Mma():
            _check_mma(statement, (None, None), scope)
        case hopper.WarpgroupMma():
            _check_warpgroup_mma(statement, scope)
        case hopper.MmaGroup(body):
            _check_body(body, replace(scope, in_group=True))
        case lanes.MatrixLoad():
            _check_matrix_load(statement, scope)
        case lanes.Transpose(target, rows):
            _check_ref(target, scope)
            _require(target.buffer.space is Space.PRIVATE, "{} is not private", target.buffer.name)
            _require(target.buffer.length.bit_count() == 1 == rows.bit_count(), "the sides must be powers of two")
        case lanes.Prefetch(source, mask):
            _check_ref(source, scope)
            _check_expr(mask, scope, DType.BOOL)
        case lanes.Loop():
            _check_loop(statement, scope)
        case lanes.Edge(is_clear, clear, general):
            _check_expr(is_clear, scope, DType.BOOL)
            _check_body(clear, scope)
            _check_body(general, scope)
        case plain.Fetch():
            _check_fetch(statement, scope)
        case plain.KSteps():
            _check_k_steps(statement, scope)
        case lanes.Scope(_, body):
            _check_body(body, scope)
        case lanes.Branch():
            _check_branch(statement, scope)
        case _:
            _require(isinstance(statement, lanes.Commit | lanes.Barrier), "an unknown statement")


def _check_new_name(var: Var, scope: _Scope) -> None:
    _require(all(buffer.name != var.name for buffer in scope.buffers), "{} is the name of a buffer", var)


def _check_loop(loop: lanes.Loop, scope: _Scope) -> None:
    _check_new_name(loop.var, scope)
    _require(loop.var.dtype in _OFFSETS, "a counter is an int32 or int64")
    for bound in (loop.start, loop.stop):
        _check_expr(bound, scope, loop.var.dtype)
        _require(loop.pace is Pace.SERIAL or isinstance(bound, Const), "the bounds must be constants")
    _require(loop.pace is Pace.SERIAL or not loop.polls, "only a serial loop can poll")
    if loop.pace is Pace.VECTOR:
        _require(loop.start == Const(0, loop.var.dtype), "a vector loop starts at 0")
        _require(int(str(loop.stop)).bit_count() == 1, "a vector's width is a power of two")
    variables = {**scope.variables, loop.var.name: loop.var}
    _check_body(loop.body, replace(scope, variables=variables, in_vector=loop.pace is Pace.VECTOR))


def _check_branch(branch: lanes.Branch, scope: _Scope) -> None:
    _check_expr(branch.condition, replace(scope, buffers=set()), DType.BOOL)
    _check_body(branch.body, scope)
    for each in lanes.statements(branch.body):
        nodes = [node for part in vars(each).values() if isinstance(part, Expr) for node in walk(part)]
        is_own = isinstance(each, lanes.Let | lanes.Store | lanes.Prefetch | lanes.Loop | lanes.Scope)
        is_joint = any(isinstance(node, lanes.Shuffle | lanes.Ballot) for node in nodes)
        _require(is_own and not is_joint, "the threads of a branch cannot work together")


def _check_fetch(fetch: plain.Fetch, scope: _Scope) -> None:
    for loop in fetch.copies:
        last = loop.body[-1]
        is_copy = loop.pace is Pace.UNROLLED and isinstance(last, lanes.Copy) and last.asynchronous
        _require(is_copy, "its copies must be unrolled loops that end in an asynchronous copy")
    for part in (fetch.subscripts, fetch.copies, fetch.loads, fetch.produce, fetch.bulk):
        _check_body(part, scope)
    used = {ref.buffer for ref, _ in lanes.references(fetch.body) if ref.buffer.space is Space.SHARED}
    _require(used == set(fetch.tiles), "it must use its own tiles and no other shared memory")
    _require(
        all(each.space is Space.PRIVATE for each in _written(fetch.subscripts + fetch.loads)),
        "its loads must end in registers",
    )


def _check_k_steps(steps: plain.KSteps, scope: _Scope) -> None:
    _check_new_name(steps.number, scope)
    _require(steps.count >= 1 and steps.number.dtype is DType.INT32, "it must count at least one step, in an int32")
    _check_body(steps.read, replace(scope, variables={**scope.variables, steps.number.name: steps.number}))
    _check_body(steps.multiply, scope)
    _require(_written(steps.read) == set(steps.fragments), "its reads must fill its fragments and nothing else")
    _require(_written(steps.multiply).isdisjoint(steps.fragments), "its products must not write its fragments")


def _written(body: Body) -> set[Buffer]:
    return {ref.buffer for ref, is_write in lanes.references(body) if is_write}


def _check_copy(copy: lanes.Copy, scope: _Scope) -> None:
    _check_ref(copy.target, scope)
    _check_read(copy.source, copy.mask, scope)
    target, source = copy.target.buffer, copy.source.buffer
    size = copy.width * source.dtype.itemsize
    _require(target.dtype is source.dtype, "a copy does not convert")
    _require(size in ((4, 8, 16) if copy.asynchronous else (1, 2, 4, 8, 16)), "no such copy moves {} bytes", size)
    _require(copy.asynchronous or copy.wanted == TRUE, "only an asynchronous copy can be unwanted")
    if copy.asynchronous:
        _check_expr(copy.wanted, scope, DType.BOOL)
        _require((source.space, target.space) == (Space.GLOBAL, Space.SHARED), "it must go from main to shared memory")


def _check_bulk_copy(copy: hopper.BulkCopy, scope: _Scope) -> None:
    target, (name, array, extents, strides, box, _) = copy.target.buffer, copy.source
    _check_ref(copy.target, scope)
    _require(target.space is Space.SHARED and target.dtype is array.dtype, "it must fill a shared tile as it is")
    _require(array in scope.buffers and array not in scope.written, "{} is not a buffer that is only read", array.name)
    _require(len(copy.corner) == len(extents) == len(strides) + 1 == len(box), "{} has other axes", name)
    _require(box[0] * array.dtype.itemsize in hopper.PANEL_ROW_BYTES, "no panel has such rows")
    for each in extents + strides:
        _require(isinstance(each, Const) or each in scope.kernel.parameters, "{} is not known at the launch", each)
    for each in copy.corner:
        _check_expr(each, scope, DType.INT32)


def _check_signal(signal: Ref, scope: _Scope) -> None:
    _check_ref(signal, scope)
    _require(signal.buffer.space is Space.SHARED and signal.buffer.dtype is DType.UINT64, "{} is no signal", signal)


def _check_mma(mma: lanes.Mma | hopper.WarpgroupMma, panels: tuple[hopper.Panels | None, ...], scope: _Scope) -> None:
    atom, sizes = mma.atom, dict(mma.atom.digits)
    _require(scope.kernel.threads % math.prod(sizes[digit] for digit in atom.c.lanes) == 0, "it needs whole warps")
    for ref, dtype, lying in zip((mma.c, mma.a, mma.b), (atom.dtype, atom.operands, atom.operands), (None, *panels)):
        _check_ref(ref, scope)
        space = Space.SHARED if lying else Space.PRIVATE
        _require(ref.buffer.space is space, "{} is not {}", ref.buffer.name, space.value)
        _require(ref.buffer.dtype is dtype, "{} is not {}", ref.buffer.name, dtype)


def _check_warpgroup_mma(mma: hopper.WarpgroupMma, scope: _Scope) -> None:
    _check_mma(mma, (mma.a_panels, mma.b_panels), scope)
    _require(scope.in_group, "it must stand in a group")
    _require(mma.columns in range(8, mma.atom.most_columns + 1, 8), "it cannot take {} columns", mma.columns)
    for panels in filter(None, (mma.a_panels, mma.b_panels)):
        _require(panels.width * mma.atom.operands.itemsize in hopper.PANEL_ROW_BYTES, "no panel has such rows")
        _require(not panels.is_transposed or mma.atom.operands.is_half, "only halves can be transposed")


def _check_matrix_load(load: lanes.MatrixLoad, scope: _Scope) -> None:
    _check_ref(load.target, scope)
    _check_ref(load.source, scope)
    target, source = load.target.buffer, load.source.buffer
    _require((source.space, target.space) == (Space.SHARED, Space.PRIVATE), "it must go from shared to private memory")
    _require(target.dtype is source.dtype, "a load does not convert")
    _require(load.matrices in (1, 2, 4), "it loads 1, 2 or 4 matrices")
    _require(source.dtype.itemsize in ((2,) if load.transposed else (2, 4)), "it cannot load {}", source.dtype)
    _require(scope.kernel.threads % _WARP == 0, "it needs whole warps")


def _check_ref(ref: Ref, scope: _Scope) -> None:
    _require(ref.buffer in scope.buffers, "{} is not declared", ref.buffer.name)
    _require(ref.offset.dtype in _OFFSETS, "an offset is an int32 or int64")
    _check_expr(ref.offset, scope, ref.offset.dtype)


def _check_read(ref: Ref, mask: Expr, scope: _Scope) -> None:
    _check_ref(ref, scope)
    _check_expr(mask, scope, DType.BOOL)
    _require(
        ref.buffer.space is not Space.GLOBAL or ref.buffer not in scope.written,
        "{} is both read and written",
        ref.buffer.name,
    )


def _check_expr(expr: Expr, scope: _Scope, dtype: DType) -> None:
    _require(expr.dtype is dtype, "{} is {}, not {}", expr, expr.dtype, dtype)
    _require(dtype.kind != "c", "{} is complex", expr)
    match expr:
        case Var(name):
            _require(scope.variables.get(name) == expr, "no {} named {} is in scope", dtype, name)
        case Apply(_, arguments):
            for argument, wanted in zip(arguments, _signature(expr)):
                _check_expr(argument, scope, wanted)
        case lanes.Load(source, mask):
            _check_read(source, mask, scope)
        case lanes.Shuffle(value, distance):
            _require(0 < distance < _WARP and scope.kernel.threads % _WARP == 0, "a shuffle stays in a whole warp")
            _check_expr(value, scope, dtype)
        case lanes.Ballot(condition):
            _require(scope.kernel.threads % _WARP == 0, "a ballot needs whole warps")
            _check_expr(condition, scope, DType.BOOL)
        case lanes.QuickExp(argument):
            _check_expr(argument, scope, DType.FLOAT32)
        case lanes.BitCount(word):
            _check_expr(word, scope, DType.UINT32)
        case _:
            _require(isinstance(expr, Const), "{} is not an expression of Lanes", expr)


def _signature(expr: Apply) -> list[DType]:
    """The dtypes that the arguments must have."""
    operator, last = expr.operator, expr.arguments[-1].dtype
    if operator in ("cast", "bitcast"):
        _require(operator == "cast" or last.itemsize == expr.dtype.itemsize, "{} changes the size", expr)
        dtypes = [last]
    elif operator == "select":
        dtypes = [DType.BOOL, expr.dtype, expr.dtype]
    else:
        _require(last.kind in _KINDS.get(operator, "") and not last.is_half, "there is no {} on {}", operator, last)
        _require(expr.dtype is (DType.BOOL if operator in PREDICATES else last), "{} has the wrong dtype", expr)
        dtypes = [last] * (3 if operator == "fma" else getattr(OPERATORS[operator], "nin", 1))
    _require(len(dtypes) == len(expr.arguments), "{} takes {} arguments", operator, len(dtypes))
    return dtypes
