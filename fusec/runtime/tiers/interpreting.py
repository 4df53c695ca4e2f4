"""Binds a call to the interpreter, which a run that finds all its kernels need not import."""

from __future__ import annotations

from typing import NamedTuple

from fusec.driver.memory import Room
from fusec.ir.graph import Graph
from fusec.runtime.execute.argument_maps import ArgumentMap
from fusec.runtime.execute.forms import BoundGraph, Form, Partition, Tier, bind
from fusec.runtime.execute.routines import Routine, Site
from fusec.runtime.interpreter import Declined, interpret


class Interpretation(NamedTuple):
    graphs: list[BoundGraph]
    first_seconds: float
    warm_seconds: float
    """The estimates for the first run, and for later ones."""


def to_interpreter(form: Form) -> Interpretation | None:
    """Gives None if the interpreter cannot take the call."""
    tier = _Interpreter()
    try:
        return Interpretation(bind(form, tier, Partition()), tier.first_seconds, tier.warm_seconds)
    except Declined:
        return None


class _Interpreter(Tier):
    first_seconds = warm_seconds = 0.0

    def routine(self, argument_map: ArgumentMap, graph: Graph, site: Site, partition: Partition, room: Room) -> Routine:
        if argument_map.is_streamed:
            raise Declined("its host arrays do not fit")
        routine = interpret(graph, site)
        if not room.admits(routine.workspace_bytes):
            raise Declined("its workspace does not fit")
        self.first_seconds += routine.estimated_seconds
        self.warm_seconds += routine.warm_seconds
        return routine
