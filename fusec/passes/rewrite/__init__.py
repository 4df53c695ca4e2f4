"""Graph -> Graph rewrites, which bring whatever a front end made into the one form that the planner takes.

Array inputs and outputs keep their position, name and address. Their dtype, shape and view may change.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fusec.ir.graph import Derivation, Graph, View
from fusec.ir.graph.verifier import verify
from fusec.ir.verification import verified
from fusec.passes.rewrite.canonical import canonicalize
from fusec.passes.rewrite.complex_numbers import split_complex
from fusec.passes.rewrite.degenerate import drop_degenerate_axes
from fusec.passes.rewrite.halves import half_einsums, round_partial_products, separate_roundings
from fusec.passes.rewrite.merging import merge_axes
from fusec.passes.rewrite.normalisers import move_normalisers
from fusec.passes.rewrite.ordering import order_products
from fusec.passes.rewrite.paths import PLAIN, Einsum, Path, Variant
from fusec.passes.rewrite.puts import lower_puts
from fusec.passes.rewrite.raw_bytes import expose_bytes
from fusec.passes.rewrite.repacking import repack
from fusec.passes.rewrite.reshapes import split_axes
from fusec.passes.rewrite.row_picks import share_passes_of_picks
from fusec.passes.rewrite.scatters import lower_complex_products, lower_scatters
from fusec.passes.rewrite.simplify import simplify
from fusec.passes.rewrite.strategies import Strategy, strategy_for
from fusec.passes.rewrite.terms import separate_terms
from fusec.passes.rewrite.variances import share_passes_of_variances

Pass = Callable[[Graph], Graph]


def rewrite(
    graph: Graph,
    optimize: Any = None,
    observe: Callable[[str, Graph], None] | None = None,
    variant: Variant = PLAIN,
    observe_path: Callable[[Einsum, Path], None] | None = None,
    verifies: bool = True,
    device: str = "cuda",
) -> Graph:
    """The canonical, real form of a graph that has all its views.

    `observe` sees the result of each pass, and `observe_path` each path that was fusec's own choice. A graph whose
    numbers are stand-ins needs `verifies=False`, or they would record the verifier's questions too. Only what
    becomes of a Scatter and of halves depends on the `device`, and a GPU's form suits any.
    """
    einsums = half_einsums(graph) if device == "cuda" else {}
    passes = _ordering(strategy_for(optimize, graph)._replace(overrides=variant.paths, observe=observe_path)) | {
        "partials": lambda graph: round_partial_products(graph, einsums),
        "products": lambda graph: lower_complex_products(graph, device),
        "complex": split_complex,
        "resimplify": simplify,
        "picks": share_passes_of_picks,
        "normalisers": move_normalisers,
        "bytes": expose_bytes,
        "merge": merge_axes,
        "variances": share_passes_of_variances,
        "roundings": lambda graph: separate_roundings(graph) if device == "cuda" else graph,
        "canonical": canonicalize,
    }
    if variant.is_repacked:
        passes["repack"] = repack
    passes["puts"] = lower_puts
    passes["scatters"] = lambda graph: lower_scatters(graph, device)
    return _run(passes, graph, observe, verifies)


def ordered(graph: Graph, strategy: Strategy) -> Graph:
    """The graph with pairwise products. It still has its complex numbers and its indices, so that it can be cut."""
    passes = _ordering(strategy) | {"resimplify": simplify}
    graphs = [graph]
    _run(passes, graph, lambda _, after: graphs.append(replace(after, provenance=Derivation(graphs[-1]))))
    return graphs[-1]


def ordered_views(graph: Graph) -> Mapping[str, View]:
    """The views that the `ordered` graph has, whatever its path."""
    return drop_degenerate_axes(split_axes(separate_terms(graph))).views


def _run(
    passes: Mapping[str, Pass], graph: Graph, observe: Callable[[str, Graph], None] | None = None, verifies: bool = True
) -> Graph:
    if verifies:
        verified(graph, verify, after="the front end")
    for name, run in passes.items():
        before, graph = graph, run(graph)
        if observe:
            observe(name, graph)
        if verifies and graph is not before:
            verified(graph, verify, after=f"the rewrite {name!r}")
    return graph


def _ordering(strategy: Strategy) -> dict[str, Pass]:
    """The passes that come first, up to the ordering of products."""
    return {
        "terms": separate_terms,
        "split": split_axes,
        "degenerate": drop_degenerate_axes,
        "simplify": simplify,
        "order": lambda graph: order_products(graph, strategy),
    }
