"""Writes the result of each pass to the folder that FUSEC_DUMP names."""

from __future__ import annotations

import os
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from fusec.driver.artifacts import Artifact
from fusec.driver.toolchains import Toolchain
from fusec.errors import FusecValueError
from fusec.ir.graph import Graph
from fusec.ir.graph.printer import show as show_graph
from fusec.passes.plan.choices import Policy
from fusec.passes.plan.nearby_extents import following
from fusec.passes.plan.program import Program
from fusec.passes.rewrite import rewrite
from fusec.passes.rewrite.paths import Variant
from fusec.support.caches import digest


class Dump(NamedTuple):
    """The folder for one request."""

    folder: str
    toolchain: Toolchain

    @staticmethod
    def if_wanted(traced: Graph, toolchain: Toolchain, *options: object) -> Dump | None:
        if not (root := os.environ.get("FUSEC_DUMP")):
            return None
        name = digest(show_graph(traced), str(traced.views), repr(options))[:12]
        return Dump(os.path.join(root, f"{toolchain.target.name}-{name}"), toolchain)

    def graphs(self, traced: Graph, optimize: Any, variant: Variant) -> None:
        """Writes the traced graph, and the graph after each rewrite."""
        numbers = count()

        def observe(name: str, graph: Graph) -> None:
            self._write(f"graph{next(numbers)}-{name}.txt", show_graph(graph))

        observe("traced", traced)
        rewrite(traced, optimize, observe, variant, device=self.toolchain.target.device)

    def program(self, program: Program) -> None:
        """Writes the plan, and the nest, lanes and source of each kernel, in place of those of an earlier attempt."""
        from fusec.ir.lanes.printer import show, show_body
        from fusec.ir.nest.printer import show as show_nest

        self._write("plan.txt", program)
        for path in Path(self.folder).glob("kernel*"):
            path.unlink(missing_ok=True)
        for number, step in enumerate(program.kernels):
            self._write(f"kernel{number}.nest.txt", f"{step.schedule}\n\n{show_nest(step.nest)}")
            self._write(f"kernel{number}.lanes.txt", show(step.kernel))
            if step.kernel.plain_body:
                self._write(f"kernel{number}.plain.lanes.txt", show_body(step.kernel.plain_body))
            self._write(f"kernel{number}{self.toolchain.suffix}", self.toolchain.source(step.kernel))

    def artifact(self, artifact: Artifact, policy: Policy) -> None:
        """Writes what will really run, whether it is new, or from a cache, or was made for nearby extents."""
        self.program(_with_bodies(artifact.program, policy))
        self._write("plan.txt", artifact.program)
        for number, (source, code) in enumerate(zip(artifact.sources, artifact.codes)):
            self._write(f"kernel{number}{self.toolchain.suffix}", source)
            if code.log:
                self._write(f"kernel{number}.ptxas.log", code.log)

    def _write(self, name: str, content: object) -> None:
        try:
            os.makedirs(self.folder, exist_ok=True)
            Path(self.folder, name).write_text(str(content).rstrip() + "\n", encoding="utf-8")
        except OSError as error:
            raise FusecValueError(f"the folder that FUSEC_DUMP names cannot be written: {error}") from None


def _with_bodies(program: Program, policy: Policy) -> Program:
    """The kernels of a program from disk have no bodies, so they are lowered again from the same choices."""
    if all(step.kernel.body for step in program.kernels):
        return program
    from fusec.passes.plan.planner import make_program

    return make_program(program.facts, program.target, following(policy, [program])._replace(steps=program.choices))
