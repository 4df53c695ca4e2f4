"""The elementwise operators as LLVM instructions, on scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fusec.codegen.formulas import C_NAMES, Formula, formula_for
from fusec.codegen.llvm import elementary
from fusec.codegen.representation import bits_of, rounded
from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr

SCIPY_FUNCTIONS = {name: f"fusec_scipy_{name}" for name in ("erfcx", "erfinv", "erfcinv", "i0", "i1")}
"""The symbols of the functions that C's library lacks."""

_FLOAT_TYPES = {DType.FLOAT32: "float", DType.FLOAT64: "double"}
_INTRINSICS = {
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    **{"absolute": "fabs", "fma": "fmuladd"},
}
_DOUBLE_ONLY = {*SCIPY_FUNCTIONS, "j0", "j1", "y0", "y1"}
# A function of more instructions gains little from inlining, and its copies in an unrolled loop are slow to compile.
_MOST_INLINED = 28

# Each operator's instruction for floats, signed integers and the rest. With a flag such as `contract`, LLVM would
# round a product for only some of its readers.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "negative": ("fneg", "", ""),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "plus": ("", "add nsw", "add"),
    "minus": ("", "sub nsw", "sub"),
    "times": ("", "mul nsw", "mul"),
    "quotient": ("", "udiv", "udiv"),
    "modulo": ("", "urem", "urem"),
    "bitwise_and": ("", "and", "and"),
    "bitwise_or": ("", "or", "or"),
    "bitwise_xor": ("", "xor", "xor"),
    "shift_up": ("", "shl", "shl"),
    "shift_down": ("", "ashr", "lshr"),
}


def element_type(dtype: DType) -> str:
    """LLVM's name for a dtype. A half is carried as its bits."""
    return _FLOAT_TYPES.get(dtype) or ("i1" if dtype is DType.BOOL else f"i{8 * dtype.itemsize}")


def vector_type(element: str, width: int) -> str:
    return f"<{width} x {element}>" if width else element


class Value(NamedTuple):
    name: str
    dtype: DType
    width: int = 0
    """The number of lanes, or 0 for a scalar."""

    @property
    def type(self) -> str:
        return vector_type(element_type(self.dtype), self.width)

    @property
    def suffix(self) -> str:
        """The type, as the names of intrinsics spell it."""
        element = f"f{8 * self.dtype.itemsize}" if self.dtype in _FLOAT_TYPES else element_type(self.dtype)
        return f"v{self.width}{element}" if self.width else element

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(const: Const) -> Value:
    if const.dtype in _FLOAT_TYPES:  # LLVM spells both as doubles
        return Value(f"0x{bits_of(Const(float(rounded(const)), DType.FLOAT64)):016X}", const.dtype)
    return Value(str(bits_of(const)) if const.dtype.is_half else const.spelling.lower(), const.dtype)


class Emitter:
    """Collects the lines of one function's body, and what the module must declare for them."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.block = ""

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def label(self, name: str) -> None:
        self.block = name
        self.lines.append(f"{name}:")

    def call(self, result: str, function: str, *arguments: str) -> str:
        if function not in self.declarations:
            types = ", ".join(each.partition(">")[0] + ">" if each[0] == "<" else each.split()[0] for each in arguments)
            effects = "" if function.startswith("llvm.") else " nounwind willreturn memory(none)"
            self.declarations[function] = f"declare {result} @{function}({types}){effects}"
        instruction = f"call {result} @{function}({', '.join(arguments)})"
        if result != "void":
            return self.emit(instruction)
        self.lines.append(f"  {instruction}")
        return ""

    def spread(self, value: Value, width: int) -> Value:
        if value.width == width:
            return value
        kind = vector_type(value.type, width)
        if not value.name.startswith("%"):
            return Value(f"splat ({value})", value.dtype, width)
        first = self.emit(f"insertelement {kind} poison, {value}, i32 0")
        name = self.emit(f"shufflevector {kind} {first}, {kind} poison, <{width} x i32> zeroinitializer")
        return Value(name, value.dtype, width)

    def lane(self, vector: Value, number: str) -> Value:
        return Value(self.emit(f"extractelement {vector}, i32 {number}"), vector.dtype)

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.apply("cast", [value], dtype)

    def apply(self, operator: str, arguments: list[Value], dtype: DType) -> Value:
        if formula := formula_for(operator, tuple([argument.dtype for argument in arguments]), dtype):
            return self._inline(formula, arguments)
        if operator in ("quotient", "modulo") and arguments[1].name.startswith("%"):
            return self._divide(operator, arguments, dtype)
        width = max(argument.width for argument in arguments)
        arguments = [self.spread(argument, width) for argument in arguments]
        first, result = arguments[0], Value("", dtype, width)
        if operator == "cast":
            return self._convert(first, result)
        if operator == "bitcast":
            name = self.emit(f"bitcast {first} to {result.type}")
        elif operator == "select":
            name = self.emit(f"select {', '.join(map(str, arguments))}")
        elif operator in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[operator][{"f": 0, "i": 1}.get(first.dtype.kind, 2)]
            name = self.emit(f"{instruction} {first.type} {', '.join(each.name for each in arguments)}")
        elif operator in _INTRINSICS:
            name = self.call(first.type, f"llvm.{_INTRINSICS[operator]}.{first.suffix}", *map(str, arguments))
        elif operator in elementary.FUNCTIONS:
            inlining = "alwaysinline" if elementary.instructions(operator, dtype) <= _MOST_INLINED else "noinline"
            return self._call_internal(operator, inlining, Emitter._elementary, operator, arguments)
        else:
            return self._from_library(operator, arguments)
        return Value(name, dtype, width)

    def _divide(self, operator: str, arguments: list[Value], dtype: DType) -> Value:
        """Divides by a variable, which may be 0 where a mask is false."""
        is_zero = self.apply("equal", [arguments[1], Value("0", dtype)], DType.BOOL)
        divisor, width = self.apply("select", [is_zero, Value("1", dtype), arguments[1]], dtype), is_zero.width
        dividend = self.spread(arguments[0], width or arguments[0].width)
        name = self.emit(f"{_INSTRUCTIONS[operator][1]} {dividend}, {self.spread(divisor, dividend.width).name}")
        if not dividend.width:  # LLVM would put all arithmetic that it can trace to a division into the innermost loop
            name = self.emit(f'call {dividend.type} asm "", "=r,0"({dividend.type} {name}) nounwind memory(none)')
        return dividend._replace(name=name)

    def _inline(self, formula: Formula, arguments: list[Value]) -> Value:
        values = {parameter.name: argument for parameter, argument in zip(formula.parameters, arguments)}

        def evaluate(expr: Expr) -> Value:
            if isinstance(expr, Apply):
                return self.apply(expr.operator, list(map(evaluate, expr.arguments)), expr.dtype)
            return constant(expr) if isinstance(expr, Const) else values[str(expr)]

        for step in formula.steps:
            values[step.var.name] = evaluate(step.value)
        return evaluate(formula.result)

    def _convert(self, value: Value, result: Value) -> Value:
        if value.type == result.type:
            return result._replace(name=value.name)
        signed, narrows = value.dtype.kind == "i", result.dtype.itemsize < value.dtype.itemsize
        instruction = {
            (True, True): "fptrunc" if narrows else "fpext",
            (True, False): "fptosi",
            (False, True): "sitofp" if signed else "uitofp",
            (False, False): "trunc" if narrows else "sext" if signed else "zext",
        }[value.dtype.kind == "f", result.dtype.kind == "f"]
        name = self.emit(f"{instruction} {value} to {result.type}")
        # A float that does not fit must give some number, not a poison that spreads.
        return result._replace(name=self.emit(f"freeze {result.type} {name}") if instruction == "fptosi" else name)

    def _from_library(self, operator: str, arguments: list[Value]) -> Value:
        first = arguments[0]
        if first.width:  # out of line: a call for each lane of each unrolled vector would take long to compile
            return self._call_internal(f"{operator}.lanes", "noinline", Emitter._lane_by_lane, operator, arguments)
        if operator in _DOUBLE_ONLY and first.dtype is DType.FLOAT32:
            return self.cast(self._from_library(operator, [self.cast(first, DType.FLOAT64)]), first.dtype)
        if operator in SCIPY_FUNCTIONS:  # with Cython's flag for skipping dispatch
            return first._replace(name=self.call(first.type, SCIPY_FUNCTIONS[operator], str(first), "i32 0"))
        function = C_NAMES[operator] + "f" * (first.dtype is DType.FLOAT32)
        return first._replace(name=self.call(first.type, function, *map(str, arguments)))

    def _lane_by_lane(self, operator: str, arguments: list[Value]) -> Value:
        result = arguments[0]._replace(name="poison")
        for lane in range(result.width):
            value = self._from_library(operator, [self.lane(argument, str(lane)) for argument in arguments])
            result = result._replace(name=self.emit(f"insertelement {result}, {value}, i32 {lane}"))
        return result

    def _elementary(self, operator: str, arguments: list[Value]) -> Value:
        first = arguments[0]
        result = self._inline(elementary.formula_for(operator, first.dtype), arguments)
        if operator not in elementary.REACH:
            return result
        reach = constant(Const(elementary.REACH[operator], first.dtype))
        is_far = self.apply("less", [reach, self.apply("absolute", [first], first.dtype)], DType.BOOL)
        any_far = self.call("i1", f"llvm.vector.reduce.or.{is_far.suffix}", str(is_far)) if first.width else is_far.name
        rarely = '!prof !{!"branch_weights", i32 1, i32 2000}'
        self.lines += [f"  br i1 {any_far}, label %far, label %near, {rarely}", "near:", f"  ret {result}", "far:"]
        return self.apply("select", [is_far, self._from_library(operator, arguments), result], first.dtype)

    def _call_internal(
        self,
        name: str,
        inlining: str,
        body: Callable[[Emitter, str, list[Value]], Value],
        operator: str,
        arguments: list[Value],
    ) -> Value:
        """Calls a function of the module's own, which `body` writes once for each type."""
        first = arguments[0]
        function = f"{name}.{first.suffix}"
        if function not in self.declarations:
            inner = Emitter()
            inner.declarations = self.declarations
            parameters = [argument._replace(name=f"%x{number}") for number, argument in enumerate(arguments)]
            result = body(inner, operator, parameters)
            head = f"define internal {first.type} @{function}({', '.join(map(str, parameters))}) {inlining} nounwind {{"
            self.declarations[function] = "\n".join([head, *inner.lines, f"  ret {result}", "}"])
        return first._replace(name=self.call(first.type, function, *map(str, arguments)))
