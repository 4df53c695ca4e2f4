"""Finds where the operands of `?:`, `&&` and `||` are evaluated. Kernels compute them everywhere, and then select."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from fusec.frontend.checks import both
from fusec.frontend.language.syntax import Node, Operation
from fusec.ir.expr import TRUE, Expr, apply

EVALUATED_IF = {"?": (True, False), "&&": (True,), "||": (False,)}
"""For each operand after the first, the value that the first must have for it to be evaluated."""


def guards_of(
    reads: Collection[Node],
    roots: Collection[Node],
    nodes: Sequence[Node],
    value_of: Callable[[Node], Expr],
    keep_small: Callable[[Expr], Expr],
) -> dict[Node, Expr]:
    """The condition under which each read, and each expression around one, is evaluated.

    A binding is evaluated wherever any of its uses is.

    `nodes` has the `roots` in postorder. `keep_small` may move a guard into an Op of its own, to keep it small.
    """
    around_reads = set(reads)
    for node in nodes:
        if not around_reads.isdisjoint(node.children):
            around_reads.add(node)
    guards: dict[Node, Expr] = dict.fromkeys(roots, TRUE)
    for node in filter(around_reads.__contains__, reversed(nodes)):
        needs = EVALUATED_IF.get(node.name, ()) if isinstance(node, Operation) else ()
        for place, child in enumerate(node.children):
            if child not in around_reads:
                continue
            guard = guards[node]
            if needs and place:
                condition = value_of(node.children[0])
                guard = both(guard, condition if needs[place - 1] else apply("invert", condition))
            if (other := guards.get(child, guard)) != guard:
                guard = TRUE if TRUE in (other, guard) else apply("bitwise_or", other, guard)
            guards[child] = keep_small(guard)
    return guards
