"""Tells address arithmetic, which never overflows, from users' integer arithmetic, which wraps."""

from __future__ import annotations

from fusec.ir import lanes
from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Expr, Var
from fusec.ir.lanes import Body, Buffer, Kernel, Ref

# What comes out of any other operator, `remainder` say, tells nothing of the size of what went in.
_TRANSPARENT = {"add", "subtract", "multiply", "quotient", "modulo", "less"}

Parts = frozenset[Expr] | None
"""The nodes that a value is made of, or None if it depends on main memory, as a gathered index does."""


def address_arithmetic(kernel: Kernel) -> set[Expr]:
    """The nodes that offsets, masks and loop bounds are made of. Optimisers need to know that these do not wrap."""
    found: set[Expr] = set()
    holding_data = {each for each in kernel.parameters if isinstance(each, Buffer)}

    def parts(expr: Expr, variables: dict[str, Parts]) -> Parts:
        match expr:
            case Var(name):
                return variables.get(name, frozenset())
            case lanes.Load(source, mask):
                note(variables, source, mask)
                return None if source.buffer in holding_data else frozenset()
        below = [parts(child, variables) for child in expr.children]
        if None in below:
            return None
        return frozenset([expr]).union(*filter(None, below)) if _is_transparent(expr) else frozenset()

    def note(variables: dict[str, Parts], *roots: Ref | Expr) -> None:
        for root in roots:
            found.update(parts(root.offset if isinstance(root, Ref) else root, variables) or ())

    def visit(body: Body, variables: dict[str, Parts]) -> None:
        for statement in body:
            match statement:
                case lanes.Let(var, value):
                    variables[var.name] = parts(value, variables)
                case lanes.Store(target, value, mask):
                    note(variables, target, mask)
                    if parts(value, variables) is None:
                        holding_data.add(target.buffer)
                case lanes.Copy(target, source, _, mask, _, wanted):
                    note(variables, target, source, mask, wanted)
                    holding_data.add(target.buffer)
                case lanes.Mma(_, c, a, b):
                    note(variables, c, a, b)
                case lanes.Loop(var, start, stop, inner):
                    note(variables, start, stop)
                    visit(inner, {**variables, var.name: frozenset()})
                case lanes.Scope(_, inner):
                    visit(inner, dict(variables))

    visit(kernel.body, {})
    return found


def _is_transparent(expr: Expr) -> bool:
    match expr:
        case Apply("cast", _, DType.INT64) | Apply("bitwise_and", _, DType.BOOL):
            return True
    return isinstance(expr, Apply) and expr.operator in _TRANSPARENT
