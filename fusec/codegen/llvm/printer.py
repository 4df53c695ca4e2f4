"""Prints Lanes as LLVM IR. In a vector loop, whatever depends on the loop's variable is a vector.

Only loops branch: an access that a scalar mask turns off goes to a spare address.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusec.codegen.llvm import native
from fusec.codegen.llvm.instructions import Emitter, Value, constant, element_type, vector_type
from fusec.codegen.representation import stored
from fusec.errors import CompilerFault
from fusec.ir import lanes
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Apply, Const, Expr, Var
from fusec.ir.lanes import BLOCK, THREAD, Body, Buffer, Pace, Ref
from fusec.ir.lanes.kernel import Kernel

SCRATCH_BYTES = 4 << 20
_SPARE_BYTES = 1024  # more than any vector
_LOOP_HINTS = {Pace.SERIAL: "llvm.loop.unroll.disable", Pace.UNROLLED: "llvm.loop.unroll.full"}
# A watch starts with a countdown, and a function to ask at its end. That function sets the next countdown.
_POLL = """define internal i1 @must_stop(ptr %watch) alwaysinline nounwind {
  %before = load i64, ptr %watch
  %left = sub i64 %before, 1
  store i64 %left, ptr %watch
  %is_due = icmp eq i64 %left, 0
  br i1 %is_due, label %ask, label %go_on, !prof !{!"branch_weights", i32 1, i32 2000}
ask:
  %field = getelementptr ptr, ptr %watch, i64 1
  %look = load ptr, ptr %field
  %answer = call i1 %look(ptr %watch) cold nounwind
  ret i1 %answer
go_on:
  ret i1 false
}
"""


class _Scope(NamedTuple):
    values: dict[str, Value]
    first_lane: dict[str, Value]
    """Scalars that stand in for the vectors among `values`, for the address of a contiguous access."""
    width: int = 0
    """The width of the enclosing vector loop, if there is one."""

    def inside(self, var: Var, value: Value, width: int = 0) -> _Scope:
        first = constant(Const(0, var.dtype)) if value.width else value
        return _Scope({**self.values, var.name: value}, {**self.first_lane, var.name: first}, width)


def source(kernel: Kernel) -> str:
    """Defines `void fusec_kernel(ptr parameters, i64 first_block, i64 end_block, ptr scratch, ptr watch)`.

    Threads may call it at once, each with its own `SCRATCH_BYTES` of scratch, aligned to 64 bytes, and its own
    watch. The kernel polls that after each block and where its loops say, and returns early if it is told to stop.
    """
    if kernel.threads != 1:
        raise CompilerFault(f"a block on a CPU is one thread, not {kernel.threads}")
    printer = _Printer(kernel)
    return "\n".join(
        [
            f"@zeros = private constant [{_SPARE_BYTES} x i8] zeroinitializer, align 64\n",
            _POLL,
            "define void @fusec_kernel(ptr noalias readonly %parameters, i64 %first_block, i64 %end_block,",
            "                          ptr noalias align 64 %scratch, ptr noalias %watch) nounwind {",
            *printer.code.lines,
            "  br label %exit\nexit:\n  ret void\n}\n",
            *printer.code.declarations.values(),
            *printer.loop_hints,
            "",
        ]
    )


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.code = Emitter()
        self.loop_hints: list[str] = []
        self.pointers: dict[str, str] = {}
        self.code.label("entry")
        self.sink = self.code.emit(f"alloca [{_SPARE_BYTES} x i8], align 64")
        for buffer in kernel.private:
            element = element_type(stored(buffer.dtype))
            self.pointers[buffer.name] = self.code.emit(f"alloca [{buffer.length} x {element}], align 64")
        if kernel.shared_bytes > SCRATCH_BYTES:
            raise CompilerFault(f"a kernel needs {kernel.shared_bytes} bytes of scratch, more than a thread has")
        for buffer, start in kernel.shared:
            self.pointers[buffer.name] = self.code.emit(f"getelementptr i8, ptr %scratch, i64 {start}")
        values = {THREAD.name: constant(Const(0, THREAD.dtype))}
        for number, parameter in enumerate(kernel.parameters):
            slot = self.code.emit(f"getelementptr i64, ptr %parameters, i64 {number}")
            if isinstance(parameter, Buffer):
                self.pointers[parameter.name] = self.code.emit(f"load ptr, ptr {slot}, align 1")
            else:
                values[parameter.name] = self.read(slot, parameter.dtype, 0)
        first, stop = (self.code.cast(Value(name, DType.INT64), BLOCK.dtype) for name in ("%first_block", "%end_block"))
        self.loop(BLOCK, first, stop, kernel.body, Pace.SERIAL, _Scope(values, values), polls=True)

    def body(self, body: Body, outer: _Scope) -> None:
        scope = _Scope(dict(outer.values), dict(outer.first_lane), outer.width)
        for statement in body:
            self.statement(statement, scope)

    def statement(self, statement: lanes.Statement, scope: _Scope) -> None:
        match statement:
            case lanes.Let(var, expr):
                value = first = self.expr(expr, scope)
                if value.width:
                    first = self.code.lane(value, "0") if var.dtype.kind == "f" else self.first_lane(expr, scope)
                scope.values[var.name], scope.first_lane[var.name] = value, first
            case lanes.Store(target, expr, mask):
                self.store(target, self.expr(expr, scope), mask, scope)
            case lanes.Transpose(target, rows):
                self.transpose(target.buffer, rows)
            case lanes.Prefetch(ref):  # for reading, as data
                pointer, _ = self.pointer(ref, scope)
                locality = native.host().prefetch_locality
                self.code.call("void", "llvm.prefetch.p0", f"ptr {pointer}", "i32 0", f"i32 {locality}", "i32 1")
            case lanes.Loop(var, _, Const(int(width)), body, Pace.VECTOR):
                numbers = ", ".join(f"{element_type(var.dtype)} {lane}" for lane in range(width))
                self.body(body, scope.inside(var, Value(f"<{numbers}>", var.dtype, width), width))
            case lanes.Loop(var, start, stop, body, pace, polls):
                self.loop(var, self.expr(start, scope), self.expr(stop, scope), body, pace, scope, polls)
            case lanes.Scope(label, body):
                self.code.lines.append(f"  ; {label!a}")
                self.body(body, scope)
            case _:
                raise CompilerFault(f"a CPU cannot run {type(statement).__name__}")

    def transpose(self, buffer: Buffer, rows: int) -> None:
        """Transposes in rounds of shuffles, which interleave the matrix's two halves or do the reverse, whichever is
        shorter."""
        columns = buffer.length // rows
        few, width = sorted((rows, columns))

        def places(length: int) -> list[str]:
            starts = range(0, buffer.length, length)
            return [self.pointer(Ref(buffer, Const(start, DType.INT32)), _Scope({}, {}))[0] for start in starts]

        vectors = [self.read(place, buffer.dtype, columns) for place in places(columns)]
        while len(vectors) > few:
            vectors = [self.shuffle(a, b, range(2 * a.width)) for a, b in zip(vectors[::2], vectors[1::2])]
        for _ in range(few.bit_length() - 1):
            if rows <= columns:
                order = [lane // 2 + lane % 2 * width for lane in range(2 * width)]
                pairs = zip(vectors[: few // 2], vectors[few // 2 :])
                vectors = [self.shuffle(*pair, half) for pair in pairs for half in (order[:width], order[width:])]
            else:
                pairs = zip(vectors[::2] * 2, vectors[1::2] * 2)
                vectors = [self.shuffle(*pair, range(2 * n // few, 2 * width, 2)) for n, pair in enumerate(pairs)]
        parts = [self.shuffle(each, each, range(at, at + rows)) for each in vectors for at in range(0, width, rows)]
        for place, part in zip(places(rows), parts):
            self.write(place, part)

    def shuffle(self, first: Value, second: Value, picks: Sequence[int]) -> Value:
        order = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return Value(self.code.emit(f"shufflevector {first}, {second}, {order}"), first.dtype, len(picks))

    def loop(self, var: Var, start: Value, stop: Value, body: Body, pace: Pace, scope: _Scope, polls: bool) -> None:
        code, number, kind = self.code, len(self.loop_hints), element_type(var.dtype)
        self.loop_hints.append(f'!{number} = distinct !{{!{number}, !{{!"{_LOOP_HINTS[pace]}"}}}}')
        name, counter = f"loop{number}", Value(f"%counter{number}", var.dtype)
        code.lines.append(f"  br {code.apply('less', [start, stop], DType.BOOL)}, label %{name}, label %{name}.end")
        before = code.block
        code.label(name)
        code.lines.append(f"  {counter.name} = phi {kind} [{start.name}, %{before}], [%{name}.next, %{name}.step]")
        self.body(body, scope.inside(var, counter))
        if polls:
            code.lines.append(f"  br i1 {code.emit('call i1 @must_stop(ptr %watch)')}, label %exit, label %{name}.step")
        else:
            code.lines.append(f"  br label %{name}.step")
        code.label(f"{name}.step")
        code.lines.append(f"  %{name}.next = add nsw {counter}, 1")
        again = code.apply("less", [Value(f"%{name}.next", var.dtype), stop], DType.BOOL)
        code.lines.append(f"  br {again}, label %{name}, label %{name}.end, !llvm.loop !{number}")
        code.label(f"{name}.end")

    def expr(self, expr: Expr, scope: _Scope) -> Value:
        match expr:
            case Const():
                return constant(expr)
            case Var(name):
                return scope.values[name]
            case lanes.Load(ref, mask):
                return self.load(ref, mask, scope)
            case Apply(operator, arguments, dtype):
                return self.code.apply(operator, [self.expr(argument, scope) for argument in arguments], dtype)
        raise CompilerFault(f"a CPU cannot evaluate {expr}")

    def first_lane(self, expr: Expr, scope: _Scope) -> Value:
        return self.expr(expr, _Scope(scope.first_lane, scope.first_lane))

    def pointer(self, ref: Ref, scope: _Scope) -> tuple[str, int]:
        """One pointer, which for a contiguous access is that of lane 0, or a vector of them; and its width."""
        offset = self.first_lane(ref.offset, scope) if ref.contiguous else self.expr(ref.offset, scope)
        element, base = element_type(stored(ref.buffer.dtype)), self.pointers[ref.buffer.name]
        return self.code.emit(f"getelementptr {element}, ptr {base}, {offset}"), offset.width

    def either(self, mask: Value, pointer: str, spare: str) -> str:
        return pointer if mask == constant(TRUE) else self.code.emit(f"select {mask}, ptr {pointer}, ptr {spare}")

    def read(self, pointer: str, dtype: DType, width: int) -> Value:
        kind = vector_type(element_type(stored(dtype)), width)
        name = self.code.emit(f"load {kind}, ptr {pointer}, align {dtype.itemsize}")
        return self.code.cast(Value(name, stored(dtype), width), dtype)

    def write(self, pointer: str, value: Value) -> None:
        held = self.code.cast(value, stored(value.dtype))
        self.code.lines.append(f"  store {held}, ptr {pointer}, align {value.dtype.itemsize}")

    def load(self, ref: Ref, mask: Expr, scope: _Scope) -> Value:
        code, dtype = self.code, ref.buffer.dtype
        (pointer, scattered), wanted = self.pointer(ref, scope), self.expr(mask, scope)
        if not scattered and not wanted.width:
            return self.read(self.either(wanted, pointer, "@zeros"), dtype, scope.width * ref.contiguous)
        if not scattered and not ref.contiguous:
            anywhere = Value(code.call("i1", f"llvm.vector.reduce.or.{wanted.suffix}", str(wanted)), DType.BOOL)
            value = self.read(self.either(anywhere, pointer, "@zeros"), dtype, 0)
            return code.apply("select", [wanted, value, constant(Const(0, dtype))], dtype)
        zeros = Value("zeroinitializer", stored(dtype), scope.width)
        arguments = *self.masked(pointer, scattered, dtype, code.spread(wanted, scope.width)), str(zeros)
        intrinsic = f"gather.{zeros.suffix}.v{scattered}p0" if scattered else f"load.{zeros.suffix}.p0"
        return code.cast(zeros._replace(name=code.call(zeros.type, f"llvm.masked.{intrinsic}", *arguments)), dtype)

    def store(self, ref: Ref, value: Value, mask: Expr, scope: _Scope) -> None:
        code = self.code
        (pointer, scattered), wanted = self.pointer(ref, scope), self.expr(mask, scope)
        if not scattered and not wanted.width and (ref.contiguous or not value.width):
            self.write(self.either(wanted, pointer, self.sink), code.spread(value, scope.width * ref.contiguous))
            return
        if not scattered and not ref.contiguous:
            scattered = scope.width
            pointer = code.emit(f"getelementptr i8, ptr {pointer}, <{scattered} x i32> zeroinitializer")
        value = code.spread(code.cast(value, stored(value.dtype)), scope.width)
        arguments = str(value), *self.masked(pointer, scattered, value.dtype, code.spread(wanted, scope.width))
        intrinsic = f"scatter.{value.suffix}.v{scattered}p0" if scattered else f"store.{value.suffix}.p0"
        code.call("void", f"llvm.masked.{intrinsic}", *arguments)

    def masked(self, pointer: str, scattered: int, dtype: DType, mask: Value) -> tuple[str, str, str]:
        return f"{vector_type('ptr', scattered)} {pointer}", f"i32 {dtype.itemsize}", str(mask)
