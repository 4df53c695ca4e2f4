"""Follows the user's words from a front end's Graph, through cuts and rewrites, to the Graph of a Program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fusec.driver.requests import Request
from fusec.errors import CompilerFault
from fusec.explaining.glossaries import Glossary, TracedExtent
from fusec.ir.graph import Derivation, Graph
from fusec.ir.graph.provenance import Provenance
from fusec.passes.rewrite import rewrite
from fusec.passes.rewrite.merging import merge_axes
from fusec.passes.rewrite.paths import Variant

# The words for the indices that these rewrites add.
_NEW_LETTERS = {"complex": "part", "bytes": "byte"}


class Follower:
    """Remembers the graphs that it has met, since the parts of a network or of a slice all stem from one."""

    def __init__(self) -> None:
        self._known: dict[int, Glossary] = {}

    def declare(self, graph: Graph, names: Mapping[str, str]) -> None:
        """Gives the names of a graph that is no front end's."""
        self._known[id(graph)] = Glossary.of(graph, Provenance(names, {}, {}))

    def glossary(self, graph: Graph) -> Glossary:
        if id(graph) not in self._known:  # the Glossary holds the graph, so its id stays its own
            match graph.provenance:
                case Derivation(parent, None):
                    glossary = self.glossary(parent).followed(graph)
                case Derivation(parent, ops) if ops is not None:
                    glossary = self.glossary(parent).renamed(ops, graph)
                case Provenance() as provenance:
                    glossary = Glossary.of(graph, provenance)
                case _:
                    glossary = Glossary.of(graph, Provenance({}, {}, {}))
            self._known[id(graph)] = glossary
        return self._known[id(graph)]

    def rewritten(self, request: Request, variant: Variant) -> Glossary:
        """Runs the request's rewrites again, and compares the graph after each with the one before."""
        glossary = self.glossary(request.traced)

        def observe(name: str, graph: Graph) -> None:
            nonlocal glossary
            before = glossary.graph
            if name == "canonical":
                glossary = glossary.renamed(before.ops, graph)
            elif name == "merge" and graph.ops != before.ops:
                extents = {size: TracedExtent.of(extent, size) for size, extent in before.extents.items()}
                merged = glossary.followed(merge_axes(replace(before, extents=extents)))
                glossary = replace(merged, graph=graph)
            elif graph is not before:
                glossary = glossary.followed(graph, _NEW_LETTERS.get(name, ""))

        again = rewrite(
            request.traced, request.optimize, observe, variant, verifies=False, device=request.target.device
        )
        if again.ops != request.graph_of(variant).ops:
            raise CompilerFault("the rewrites gave other steps when they were run again")
        return glossary
