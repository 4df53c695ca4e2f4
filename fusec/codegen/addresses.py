"""Tells address arithmetic, which never overflows, from users' integer arithmetic, which wraps."""

from __future__ import annotations

from fusec.ir import lanes
from fusec.ir.expr import Apply, Expr, Var
from fusec.ir.lanes import Body, Kernel, Ref, Space

# What comes out of any other operator says nothing about the size of what went in.
_TRANSPARENT = {"add", "subtract", "multiply", "quotient", "modulo", "minimum", "select", "cast"}

Parts = frozenset[int] | None
"""The `id`s of the nodes that a value is made of, or None if it depends on main memory, as a gathered index does."""


def address_arithmetic(kernel: Kernel) -> set[int]:
    """The `id`s of the nodes that offsets are made of. Optimisers need to know that these do not wrap."""
    found: set[int] = set()
    holding_data = {each for each in kernel.parameters if isinstance(each, lanes.Buffer) and each.space is Space.GLOBAL}

    def parts(expr: Expr, variables: dict[str, Parts]) -> Parts:
        match expr:
            case Var(name):
                return variables.get(name, frozenset())
            case lanes.Load(source, mask):
                note(variables, source)
                parts(mask, variables)
                return None if source.buffer in holding_data else frozenset()
        below = [parts(child, variables) for child in expr.children]
        if None in below:
            return None
        if isinstance(expr, Apply) and expr.operator in _TRANSPARENT:
            return frozenset([id(expr)]).union(*filter(None, below))
        return frozenset()

    def note(variables: dict[str, Parts], *refs: Ref) -> None:
        for ref in refs:
            found.update(parts(ref.offset, variables) or ())

    def visit(body: Body, variables: dict[str, Parts]) -> None:
        for statement in body:
            match statement:
                case lanes.Let(var, value):
                    variables[var.name] = parts(value, variables)
                case lanes.Store(target, value):
                    note(variables, target)
                    if parts(value, variables) is None:
                        holding_data.add(target.buffer)
                case lanes.Copy(target, source):
                    note(variables, target, source)
                    holding_data.add(target.buffer)
                case lanes.Mma(_, c, a, b):
                    note(variables, c, a, b)
                case lanes.Loop(var, _, _, inner):
                    visit(inner, {**variables, var.name: frozenset()})
                case lanes.Scope(_, inner):
                    visit(inner, dict(variables))

    visit(kernel.body, {})
    return found
