"""Writes Ops, Nests and the planner's remarks with a Glossary's words in place of the compiler's names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from fusec.explaining.glossaries import Glossary
from fusec.explaining.letters import Letters, assign
from fusec.explaining.subscripts import plainly, sides_of
from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Expr, Var, product, transform
from fusec.ir.graph import ComplexMatrix, Index, Op, Position, Read, Size, SparseTerm, read
from fusec.passes.plan.inverting import Inverting
from fusec.passes.plan.library_routes import Routed
from fusec.passes.plan.program import Program, Step
from fusec.passes.tile.fusion import fusions
from fusec.passes.tile.members import Members

_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_COMPARISONS = {"less_equal": "<=", "equal": "==", "not_equal": "!="}
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


def phrased(text: object, glossary: Glossary, letters: Letters) -> str:
    """The compiler's own text in the user's words. It is read just once, so no word is ever taken for a name."""
    words = {
        number.name: f"{value:g}" if isinstance(value, float) else str(value)
        for number, value in glossary.graph.numbers.items()
    }
    words |= {index.name: letter for index, letter in letters.items()}

    def word(found: re.Match[str]) -> str:
        value = glossary.value(found[0])
        return words.get(found[0]) or (value.name if value else re.sub(r"^s(?=\d+$)", "tile", found[0]))

    return _NAME.sub(word, str(text).replace("[]", ""))


def formula(op: Op, glossary: Glossary) -> str:
    def shown(value: Expr) -> str:
        return str(transform(transform(plainly(value, glossary), _without_matrix), _as_shown))

    target, value = sides_of(op) or (read(op.out, *op.free), op.body)
    body = shown(value)
    if isinstance(value, Apply) and body.startswith("(") and body.endswith(")"):
        body = body[1:-1]
    if op.summed:
        body = f"{_REDUCTIONS[op.reducer]}({','.join(map(str, op.summed))}; {body})"
    return phrased(f"{shown(target)} = {body}", glossary, glossary.letters[op.out.name])


def _without_matrix(node: Expr) -> Expr:
    """Shows the real matrix of a complex number by its two parts, and not element by element."""
    return Apply("matrix", (node.real, node.imaginary), node.dtype) if isinstance(node, ComplexMatrix) else node


def _as_shown(node: Expr) -> Expr:
    """A stand-in that prints as a user would write the node. The compiler's own text is a key, so it cannot change."""
    match node:
        case Position(at):
            return Var(str(at) if at.index else f"({at})", node.dtype)
        case SparseTerm(factors, at, coefficients):
            table = Var(f"({len(coefficients)} nonzeros)[{','.join(map(str, at))}]", node.dtype)
            return product([*factors, table])
        case Apply(operator, (left, right)) if operator in _COMPARISONS:
            return Var(f"({left} {_COMPARISONS[operator]} {right})", node.dtype)
        case Apply("multiply" | "add" as operator, (left, right), DType.BOOL):
            return Var(f"({left} {'&' if operator == 'multiply' else '|'} {right})", node.dtype)
    return node


def extents_of(indices: Iterable[Index], letters: Letters, extents: Mapping[Size, int]) -> str:
    return " ".join(f"{letters.get(index, index)}={extents[index.size]}" for index in indices)


def ops_of(step: Step | Routed | Inverting, glossary: Glossary) -> list[Op]:
    """The Ops that a step computes, in order."""
    names = {tensor.name for tensor in (*step.fused, *(step.results if isinstance(step, Step) else [step.result]))}
    return [op for name, op in glossary.definitions.items() if name in names]


def letters_of(step: Step, program: Program, glossary: Glossary) -> Letters:
    """A kernel has indices of its own. Each takes its letter from the last of its Ops that runs along it."""
    ops = ops_of(step, glossary)
    if step in program.totals:
        return _letters_of_total(step, ops[-1], glossary)
    letters: Letters = {}
    own_indices = {piece for index in step.unsplit.tiles for piece in index.pieces}
    groups = fusions(Members(tuple(ops), tuple(step.results)), program.facts)
    group = min(groups, key=lambda each: each.indices != own_indices)
    for fused in reversed(group.ops):
        # The Ops that a running extreme adds have no indices of their own.
        if op := glossary.definitions.get(fused.out.name.removesuffix("_running")):
            for own, written in (*zip(fused.free, op.free), *zip(fused.summed, op.summed)):
                if own not in letters:
                    assign(letters, own, glossary.letters[op.out.name][written])
    return letters


def _letters_of_total(step: Step, last: Op, glossary: Glossary) -> Letters:
    """The Op that adds up partial sums is in no Graph, so its kernel's letters come from the axes of its result."""
    letters: Letters = {}
    result = step.unsplit.results[-1]
    for at, written in zip(result.subscripts if isinstance(result, Read) else (), last.free):
        for piece in at.index.pieces if at.index else ():
            if piece.size == written.size and piece not in letters:
                letters[piece] = glossary.letters[last.out.name][written]
    by_size = glossary.letters_by_size
    for piece in [piece for index in step.nest.tiles for piece in index.pieces if piece not in letters]:
        assign(letters, piece, by_size.get(piece.size) or f"split{piece.size.rpartition('_splits')[2]}")
    return letters
