"""Finds the products of a large graph that are not worth kernels of their own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from itertools import chain
from math import prod

from fusec.ir.graph import Graph, Op, Tensor, points_of
from fusec.ir.target import Target
from fusec.passes.partition.offset_tables import is_plain_product
from fusec.passes.partition.regions import is_wide
from fusec.passes.rewrite.paths import FEWEST_IN_A_NETWORK
from fusec.passes.roofline import arithmetic_us, unfused_us

_TINY_POINTS = 1 << 20
# So many forms of product are all planned, unless they are a network of tiny ones.
_FEW_FORMS = 32
# The costliest form must take so long. Tables cost a CPU less than a GPU, whose loads they keep from coalescing.
_WORTH_A_KERNEL_US = {"cuda": 10.0, "cpu": 200.0}
# Each further form must take so many times as long as the one before it had to.
_GROWTH, _ALWAYS_WORTH_US = 1.25, 100_000
# Tables make a step several times slower, which is no matter for the forms that take this last fraction of the time.
_NEGLIGIBLE = 0.01
# A wide step reads a light one through a copy, which is too slow if that one takes this fraction of the time.
_COPIED = 0.005
# On a GPU, a light step's block takes its terms one after another, and does without the matrix units.
_US_A_TERM, _SLOWER_ARITHMETIC = 0.04, 18
# However many forms there are, none may take more than this fraction of the time through tables, or else a moment.
_NOTICEABLE, _A_MOMENT_US = 0.02, 100


def is_tiny(op: Op, graph: Graph) -> bool:
    return points_of(op, graph.extents) < _TINY_POINTS


def light_products(graph: Graph, target: Target) -> set[Tensor]:
    """Their results. Products of one form count together, since they share their kernels."""
    products = [op for op in graph.ops if is_plain_product(op)]
    inner = _among_products(graph, products)
    forms: dict[Hashable, list[Op]] = defaultdict(list)
    for op in products:
        forms[_form(op, graph)].append(op)
    tiny = [op for op in products if op.summed and op.out in inner and is_tiny(op, graph)]
    if len(forms) <= _FEW_FORMS and len(tiny) < FEWEST_IN_A_NETWORK:
        return set()

    worth_us = _WORTH_A_KERNEL_US[target.device]

    def microseconds(op: Op) -> float:
        """Beside an elementwise step, a kernel of its own also saves a launch."""
        time = unfused_us(op, graph.extents, target)
        return time + target.launch_us if op.out not in inner else time if time > worth_us else 0

    ranked = sorted([(sum(map(microseconds, ops)), ops) for ops in forms.values()], key=lambda each: -each[0])
    left = total = sum([time for time, _ in ranked])
    light, least_us = set[Tensor](), worth_us
    for time, ops in ranked:
        if time < _ALWAYS_WORTH_US and (time < least_us or left < _NEGLIGIBLE * total):
            light.update(op.out for op in ops)
        left, least_us = left - time, min(least_us * _GROWTH, _ALWAYS_WORTH_US)
    light.difference_update(graph.outputs)
    if target.device == "cuda":
        most_us = max(_NOTICEABLE * total, _A_MOMENT_US)
        light.difference_update(op.out for op in products if _tabulated_us(op, graph, target) > most_us)
    slow = {op.out for op in products if unfused_us(op, graph.extents, target) > max(worth_us / 4, _COPIED * total)}
    for op in reversed(products):
        if is_wide(op) and op.out not in light:
            light -= slow.intersection(op.operands)
    return light


def _tabulated_us(op: Op, graph: Graph, target: Target) -> float:
    """A light step's least time on a GPU."""
    terms = prod([graph.extents[index.size] for index in op.summed])
    return max(terms * _US_A_TERM, _SLOWER_ARITHMETIC * arithmetic_us(op, graph.extents, target))


def _among_products(graph: Graph, products: list[Op]) -> set[Tensor]:
    """The results of the products that neither read any other kind of Op, nor are read by one."""
    inner = {op.out for op in products}
    others = {op.out: op for op in graph.ops if op.out not in inner}
    inner.difference_update(each for op in others.values() for each in op.operands)
    return inner.difference(op.out for op in products if not others.keys().isdisjoint(op.operands))


def _form(op: Op, graph: Graph) -> Hashable:
    """Steps that agree in this are likely to use the same kernel."""
    terms = [[at.index for at in each.subscripts] for each in op.reads]
    numbers = {index: number for number, index in enumerate(dict.fromkeys(chain(*terms, op.free)))}
    octaves = [graph.extents[index.size].bit_length() for index in numbers if index]
    return *(tuple(map(numbers.get, term)) for term in (*terms, op.free)), *octaves
