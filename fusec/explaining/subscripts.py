"""Shows computed subscripts as the user wrote them, without the arithmetic that guards and inverts them."""

from __future__ import annotations

from functools import partial

from fusec.explaining.glossaries import Glossary
from fusec.frontend.checks import without_from_end
from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, Var, apply, factors_of, identity
from fusec.ir.graph import Gather, Op, Overwrite, Position, accesses, indices_in, position


def plainly(node: Expr, glossary: Glossary) -> Expr:
    """A stand-in that is only good for printing. It is made from the root down, since each rule looks below."""
    plain, is_listed = partial(plainly, glossary=glossary), partial(_reads_only_inversions, glossary=glossary)
    if parts := without_from_end(node):
        return plain(parts[0])
    match node:
        case Apply("cast", (inner,), DType.INT64) if is_listed(inner):
            return plain(inner)
        case Gather(table, (Apply("select"),)) if is_listed(node):
            return _by_row(table.name, node)
        case Gather(tensor, subscripts) if is_listed(node) or any(any(accesses(each)) for each in subscripts):
            texts = [each.at if isinstance(each, Position) else plain(each) for each in subscripts]
            return Var(f"{tensor.name}[{','.join(map(str, texts))}]", node.dtype)
        case Apply("select", (_, _, Const(-1))) if is_listed(node):
            return _by_row("piece", node)
        case Apply("select", (condition, value, _)) if is_listed(condition):  # whether the row has such a term
            return plain(value)
        case Apply("select", (Apply("equal", (_, Position())), key, Const(-1))) if any(accesses(key)):
            return Apply("last", (plain(key),), node.dtype)
    return node.with_children(tuple(map(plain, node.children))) if node.children else node


def _reads_only_inversions(value: Expr, glossary: Glossary) -> bool:
    values = [glossary.values.get(access.tensor.name) for access in accesses(value)]
    return bool(values) and all(each and each.is_inversion for each in values)


def _by_row(name: str, entry: Expr) -> Var:
    """An entry of an inversion, as if each row had a list of its own. Its first index counts through that."""
    indices = indices_in(entry)
    return Var(f"{name}[{','.join(map(str, indices[1:] + indices[:1]))}]", entry.dtype)


def sides_of(op: Op) -> tuple[Gather, Expr] | None:
    """The target and the value of an Op that stores at computed subscripts, or compares keys with places."""
    match op.body:
        case Overwrite(value, replaced, reducer):
            target = Gather(op.out, replaced.subscripts)
            return target, apply(reducer, target, value) if reducer else value
        case Apply("select", (condition, value, rest)) if op.summed and rest == identity(op.reducer, op.out.dtype):
            free, tests = [*map(position, op.free)], factors_of(condition)
            keys = {x.children[1]: x.children[0] for x in tests if isinstance(x, Apply) and x.operator == "equal"}
            if len(keys) == len(tests) and all(place in free and any(accesses(key)) for place, key in keys.items()):
                return Gather(op.out, tuple([keys.get(each, each) for each in free])), value
    return None
