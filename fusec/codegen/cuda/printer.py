"""Prints Lanes as CUDA C++ that needs no headers."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import cache
from importlib import resources

from fusec.codegen.cuda import matrices
from fusec.codegen.cuda.nvrtc import ARCHITECTURE_SPECIFIC, KEEP_LOOPS
from fusec.codegen.formulas import C_NAMES, Formula, formula_for
from fusec.codegen.representation import bits_of, rounded, stored
from fusec.errors import CompilerFault
from fusec.ir import lanes
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Apply, Const, Expr, Var
from fusec.ir.lanes import BLOCK, THREAD, Body, Buffer, Pace, Ref, Space, hopper
from fusec.ir.lanes.kernel import Kernel

Names = dict[str, str]
"""The C++ name of each visible variable and buffer."""

# The infix operators, with how tightly each binds. The loosest have one level, and so get parentheses.
_INFIX = {
    **{"multiply": ("*", 3), "divide": ("/", 3), "add": ("+", 2), "subtract": ("-", 2)},
    **{"times": ("*", 3), "plus": ("+", 2), "minus": ("-", 2)},
    **{"less": ("<", 0), "less_equal": ("<=", 0), "equal": ("==", 0), "not_equal": ("!=", 0)},
    **{"bitwise_and": ("&", 0), "bitwise_or": ("|", 0), "bitwise_xor": ("^", 0)},
}
_FUNCTIONS = {**C_NAMES, "i0": "cyl_bessel_i0", "i1": "cyl_bessel_i1"}
_RESERVED_WORDS = """
    alignas and asm auto bool break case catch char class const continue default delete do double else enum explicit
    export extern false float for friend goto if inline int long mutable namespace new not operator or private
    protected public register return short signed sizeof static struct switch template this throw true try typedef
    union unsigned using virtual void volatile while xor arena blockDim blockIdx gridDim parameters threadIdx
"""


def source(kernel: Kernel) -> str:
    """The source of one function, `fusec_kernel`, that takes the struct of parameters by value."""
    printer = _Printer()
    text = "\n".join(printer.kernel(kernel))
    text = "\n\n".join([*printer.functions.values(), text])
    words = set(re.findall(r"\w+", text))
    for name, paragraph in reversed(_prelude().items()):
        if name in words:
            words.update(re.findall(r"\w+", paragraph))
            text = paragraph + ("\n" if paragraph.startswith("using") and text.startswith("using") else "\n\n") + text
    return KEEP_LOOPS * kernel.keeps_loops + ARCHITECTURE_SPECIFIC * hopper.has_warpgroups(kernel.body) + text + "\n"


@cache
def _prelude() -> dict[str, str]:
    """The paragraphs of prelude.cuh, by the name that each defines."""
    paragraphs = (resources.files(__package__) / "prelude.cuh").read_text().strip().split("\n\n")[1:]
    return {re.findall(r"(?:using|inline [^(]*|struct [^{]*) (\w+)[ (]", each)[0]: each for each in paragraphs}


@cache
def _reserved() -> set[str]:
    return {
        *_RESERVED_WORDS.split(),
        *_prelude(),
        *(name + suffix for name in _FUNCTIONS.values() for suffix in ("", "f")),
    }


def _declare(name: str, names: Names) -> str:
    """Gives a variable a C++ name that no visible name, keyword or macro has, whatever it is called."""
    spelling = re.sub(r"^(?![a-z])", "v", re.sub(r"\W", "_", name, flags=re.ASCII))
    while spelling in _reserved() or spelling in names.values():
        spelling += "_"
    names[name] = spelling
    return spelling


def _constant(constant: Const) -> str:
    value, dtype = constant.value, constant.dtype
    if dtype is DType.BOOL:
        return constant.spelling.lower()
    if dtype in (DType.FLOAT32, DType.FLOAT64):
        if math.isfinite(number := rounded(constant).item()):
            return f"{number}{'f' * (dtype is DType.FLOAT32)}"
    elif not dtype.is_half and abs(value) < 2**31:
        return constant.spelling if dtype is DType.INT32 else f"{dtype}({value})"
    return f"bitcast<{dtype}, {dtype.unsigned}>({bits_of(constant):#x}u)"


def _is_infix(expr: Apply) -> bool:
    if expr.operator in ("add", "subtract", "multiply") and expr.dtype.kind != "f":
        return expr.dtype in (DType.UINT32, DType.UINT64)  # no other integers wrap in C++
    return expr.operator in _INFIX


class _Printer:
    def __init__(self) -> None:
        self.functions: dict[str, str] = {}

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        names: Names = {}
        yield "struct Parameters {"
        for each in kernel.parameters:
            kind = f"{stored(each.dtype)}*" if isinstance(each, Buffer) else each.dtype
            yield f"  alignas(8) {kind} {_declare(each.name, names)};"
        for tensor_map in kernel.tensor_maps:
            yield f"  TensorMap {_declare(tensor_map.name, names)};"
        yield "};\n"
        cluster = f" __cluster_dims__({kernel.cluster}, 1, 1)" if kernel.cluster > 1 else ""
        yield f'extern "C" __global__ void __launch_bounds__({kernel.threads}, {kernel.resident}){cluster}'
        # The copy engine reads a tensor map where it lies.
        qualifier, binding = ("const __grid_constant__", "auto&") if kernel.tensor_maps else ("const", "auto")
        yield f"fusec_kernel({qualifier} Parameters parameters) {{"
        yield "  await_earlier_kernels();"
        if kernel.parameters:
            yield f"  const {binding} [{', '.join(names.values())}] = parameters;"
        yield f"  const int32 {_declare(THREAD.name, names)} = threadIdx.x, {_declare(BLOCK.name, names)} = blockIdx.x;"
        yield f"  __builtin_assume(threadIdx.x < {kernel.threads});"
        if kernel.shared:
            yield "  extern __shared__ __align__(1024) uint8 arena[];"
        for buffer, start in kernel.shared:
            element = stored(buffer.dtype)
            yield f"  {element}* const {_declare(buffer.name, names)} = ({element}*)(arena + {start});"
        for buffer in kernel.private:
            yield f"  {stored(buffer.dtype)} {_declare(buffer.name, names)}[{buffer.length}];"
        yield from self.body(kernel.body, names)
        yield "}"

    def body(self, body: Body, names: Names) -> list[str]:
        return [f"  {line}" for statement in body for line in self.statement(statement, names)]

    def statement(self, statement: lanes.Statement, names: Names) -> list[str]:
        match statement:
            case lanes.Let(var, value):
                text = self.expr(value, names)
                return [f"const {var.dtype} {_declare(var.name, names)} = {text};"]
            case lanes.Store(target, value, mask):
                return [self.store(self.element(target, names), self.expr(value, names), mask, names)]
            case lanes.Copy():
                return [self.copy(statement, names)]
            case lanes.Prefetch(source, mask):
                return [f"prefetch_if({self.expr(mask, names)}, &{self.element(source, names)});"]
            case hopper.OpenSignals(Ref(signals)):
                return [f"open_signals<{signals.length // 2}>({names[signals.name]});"]
            case hopper.Refill():
                return self.refill(statement, names)
            case hopper.Arrival(signal, parity):
                return [f"await_arrival(&{self.element(signal, names)}, {self.expr(parity, names)});"]
            case lanes.Commit():
                return ['asm volatile("cp.async.commit_group;");']
            case lanes.Wait(pending):
                return [f'asm volatile("cp.async.wait_group {pending};" ::: "memory");']
            case hopper.PeerCopy(target, source, width, rank):
                there = f"in_peer(&{self.element(source, names)}, {self.expr(rank, names)})"
                return [f"unpack(&{self.element(target, names)}, *as_run<{width}>({there}));"]
            case hopper.ClusterBarrier():
                return ['asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");']
            case lanes.Barrier(publishes):
                return ['asm volatile("fence.proxy.async.shared::cta;" ::: "memory");'] * publishes + [
                    "__syncthreads();"
                ]
            case hopper.WarpgroupMma():
                return [self.warpgroup_mma(statement, names)]
            case hopper.MmaGroup(body):
                pins = [f"pin({names[each.name]});" for each in matrices.registers_read(statement)]
                start, end = (
                    f'asm volatile("wgmma.{each}.sync.aligned;" ::: "memory");' for each in ("fence", "commit_group")
                )
                return [*pins, start, "{", *self.body(body, dict(names)), "}", end]
            case hopper.MmaWait(pending, sums):
                return [f"await_products<{pending}>();", *[f"pin({names[each.buffer.name]});" for each in sums]]
            case lanes.Mma():
                return [self.mma(statement, names)]
            case lanes.MatrixLoad(target, origin, count, transposed):
                ends = f"&{self.element(target, names)}, &{self.element(origin, names)}"
                return [f"load_matrices<{count}, {str(transposed).lower()}>({ends});"]
            case lanes.Loop(var, start, stop, body, pace):
                first, end, inner = self.expr(start, names), self.expr(stop, names, 1), dict(names)
                counter = _declare(var.name, inner)
                head = f"for ({var.dtype} {counter} = {first}; {counter} < {end}; {counter}++) {{"
                return ["#pragma unroll" + " 1" * (pace is Pace.SERIAL), head, *self.body(body, inner), "}"]
            case lanes.Scope(label, body):
                comment = re.sub(r"[^ -~]|[\\?]", " ", label)
                return [f"{{  // {comment}", *self.body(body, dict(names)), "}"]
            case lanes.Edge(is_clear, clear, general):
                quick, slow = (self.body(each, dict(names)) for each in (clear, general))
                return [f"if ({self.expr(is_clear, names)}) {{", *quick, "} else {", *slow, "}"]
            case lanes.Branch(condition, body):
                return [f"if ({self.expr(condition, names)}) {{", *self.body(body, dict(names)), "}"]
        raise CompilerFault(f"not a statement of Lanes: {statement}")

    def store(self, place: str, value: str, mask: Expr, names: Names) -> str:
        return f"{place} = {value};" if mask == TRUE else f"store_if({self.expr(mask, names)}, &{place}, {value});"

    def copy(self, copy: lanes.Copy, names: Names) -> str:
        target, origin = self.element(copy.target, names), self.element(copy.source, names)
        width, mask, space = copy.width, self.expr(copy.mask, names), copy.source.buffer.space
        if copy.asynchronous:
            return f"copy_async<{width}>({self.expr(copy.wanted, names)}, {mask}, &{target}, &{origin});"
        if space is Space.GLOBAL:
            run = f"fetch_if<{width}>({mask}, &{origin})"
        elif space is Space.SHARED:
            run = f"as_run<{width}>(&{origin})"
            run = f"*{run}" if copy.mask == TRUE else f"load_if({mask}, {run})"
        else:
            run = f"pack<{width}>(&{origin})"
        if copy.target.buffer.space is Space.PRIVATE:
            is_zeroed = space is Space.PRIVATE and copy.mask != TRUE
            return f"unpack(&{target}, {f'select({mask}, {run}, {{}})' if is_zeroed else run});"
        return self.store(f"*as_run<{width}>(&{target})", run, TRUE if space is Space.GLOBAL else copy.mask, names)

    def refill(self, refill: hopper.Refill, names: Names) -> list[str]:
        signal, size = f"&{self.element(refill.arrivals, names)}", sum(copy.source.box_bytes for copy in refill.body)
        chosen = f"departs_last(&{self.element(refill.departures, names)})" if refill.departures else "threadIdx.x == 0"
        lines = [f"if ({self.expr(refill.wanted, names, 1)} && {chosen}) {{", f"  expect_bytes({signal}, {size});"]
        for copy in refill.body:
            ends = f"&{self.element(copy.target, names)}, {names[copy.source.name]}, {signal}"
            lines.append(f"  copy_box({ends}, {{{', '.join(self.expr(each, names) for each in copy.corner)}}});")
        return [*lines, "}", "__syncwarp();"]

    def mma(self, mma: lanes.Mma, names: Names) -> str:
        function = f"mma_{mma.atom.name}"
        self.functions[function] = matrices.warp_function(function, mma.atom)
        return f"{function}({', '.join('&' + self.element(ref, names) for ref in (mma.c, mma.a, mma.b))});"

    def warpgroup_mma(self, mma: hopper.WarpgroupMma, names: Names) -> str:
        function, definition = matrices.warpgroup_function(mma)
        self.functions[function] = definition
        operands = [f"&{self.element(ref, names)}" for ref in (mma.c, mma.a, mma.b)]
        for at, panels in enumerate((mma.a_panels, mma.b_panels), 1):
            if panels:
                operands[at] = f"descriptor<{panels.width}, {panels.stride}>({operands[at]})"
        return f"{function}({', '.join(operands)});"

    def element(self, ref: Ref, names: Names) -> str:
        return f"{names[ref.buffer.name]}[{self.expr(ref.offset, names)}]"

    def expr(self, expr: Expr, names: Names, level: int = 0) -> str:
        """An expression's text, in parentheses if it binds less tightly than `level`."""
        match expr:
            case Const():
                return _constant(expr)
            case Var(name):
                return names[name]
            case lanes.Load():
                return f"bool({self.load(expr, names)})" if expr.dtype is DType.BOOL else self.load(expr, names)
            case lanes.Shuffle(value, distance):
                return f"{expr.dtype}(__shfl_xor_sync(~0u, {self.expr(value, names)}, {distance}))"
            case lanes.Ballot(condition):
                return f"__ballot_sync(~0u, {self.expr(condition, names)})"
            case lanes.QuickExp(argument):
                return f"quick_exp({self.expr(argument, names)})"
            case lanes.BitCount(word):
                return f"__popc({self.expr(word, names)})"
            case Apply(operator, (left, right)) if _is_infix(expr):
                symbol, own = _INFIX[operator]
                text = f"{self.expr(left, names, own or 1)} {symbol} {self.expr(right, names, own + 1)}"
                return f"({text})" if own < level else text
            case Apply("cast", (Apply("cast", (value,), DType.BFLOAT16),), DType.FLOAT32) if value.dtype is expr.dtype:
                return f"rounded_to_bfloat16({self.expr(value, names)})"
            case Apply():
                return self.call(expr, names)
        raise CompilerFault(f"not an expression of Lanes: {expr}")

    def load(self, load: lanes.Load, names: Names) -> str:
        element, mask = self.element(load.source, names), self.expr(load.mask, names)
        if load.source.buffer.space is Space.GLOBAL:
            return f"fetch_if<1>({mask}, &{element}).at[0]"
        return element if load.mask == TRUE else f"load_if({mask}, &{element})"

    def call(self, expr: Apply, names: Names) -> str:
        dtype = expr.dtype
        formula = formula_for(expr.operator, tuple([argument.dtype for argument in expr.arguments]), dtype)
        arguments = [self.expr(argument, names) for argument in expr.arguments]
        match expr.operator:
            case _ if formula:
                function = self.define(formula)
            case "quotient" | "modulo":
                function = expr.operator
            case "shift_up" | "shift_down":
                left, right = (self.expr(argument, names, 4) for argument in expr.arguments)
                return f"{dtype}({left} {'<<' if expr.operator == 'shift_up' else '>>'} {right})"
            case "negative":
                function = "-"
            case "cast":
                function = str(dtype)
            case "bitcast":
                function = f"bitcast<{dtype}, {expr.arguments[0].dtype}>"
            case "select":
                function = f"select<{dtype}>"
            case "add" | "subtract" | "multiply":
                function = f"wrapping_{expr.operator}<{dtype}>"
            case operator:
                function = _FUNCTIONS[operator] + "f" * (dtype is DType.FLOAT32)
        return f"{function}({', '.join(arguments)})"

    def define(self, formula: Formula) -> str:
        if formula.name not in self.functions and formula.name not in _prelude():
            names = {each.name: each.name for each in formula.parameters}
            parameters = ", ".join(f"{each.dtype} {each.name}" for each in formula.parameters)
            head = f"__device__ inline {formula.result.dtype} {formula.name}({parameters}) {{"
            lines = [head, *self.body(formula.steps, names), f"  return {self.expr(formula.result, names)};", "}"]
            self.functions[formula.name] = "\n".join(lines)
        return formula.name
