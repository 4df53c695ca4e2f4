"""Rewrites a front end's Graph, through a template where there is one."""

from __future__ import annotations

from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from fusec.ir.graph import Graph
from fusec.ir.graph.chains import interned
from fusec.ir.graph.templates import Templates, Transformed
from fusec.passes.rewrite import rewrite
from fusec.passes.rewrite.paths import Einsum, Path, Variant

_Choices = list[tuple[Einsum, Path]]

TEMPLATES: Templates[_Choices] = Templates()


class Rewritten(NamedTuple):
    graph: Graph
    free_paths: dict[Einsum, Path]
    """The paths that were fusec's own choice."""


def rewritten(graph: Graph, optimize: Any, variant: Variant, device: str) -> Rewritten:
    transform = partial(_transformed, optimize, variant, device)
    if isinstance(optimize, str | bool | None):
        result, choices, sizes = TEMPLATES.apply(transform, graph, optimize, variant, device)
    else:
        result, choices, sizes = transform(graph, False)
    rest = iter(sizes)
    paths = {Einsum(each.inputs, each.output, (*islice(rest, len(each.sizes)),)): path for each, path in choices}
    return Rewritten(result, paths)


def _transformed(
    optimize: Any, variant: Variant, device: str, graph: Graph, has_stand_ins: bool
) -> Transformed[_Choices]:
    choices: _Choices = []
    result = rewrite(graph, optimize, None, variant, lambda *choice: choices.append(choice), not has_stand_ins, device)
    sizes = [size for network, _ in choices for size in network.sizes]
    blank = [(network._replace(sizes=(0,) * len(network.sizes)), path) for network, path in choices]
    return Transformed(result if has_stand_ins else interned(result), blank, sizes)
