"""Times fusec beside other libraries.

A Task is one chain on its operands: a Case of the suites, or a user's call, whose Graph is transcribed for the peers.
A Race checks and times a Task's contenders, and gives a Row of a Report.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusec.api.function import Function
    from fusec.api.plan import Plan
    from fusec.benchmarking.reports import Report


def benchmark(
    function: Function | Plan | str,
    /,
    *arguments: Any,
    peers: Sequence[str] | None = None,
    tolerance: float | None = None,
    progress: bool = True,
    rotate: bool = False,
) -> Report:
    """Checks and times a call beside the installed `peers`, and beside the floor that this machine's rates set.

    `function` is a Function, a Plan, or text for `fusec.compile`. `tolerance` bounds the norm of a result's error over
    its own; by default it suits the dtype. With `rotate`, the calls take turns on copies of the arrays, so that none
    finds them in a cache. Print the Report, or call its `save` or `plot`.
    """
    from fusec.benchmarking.calls import measure_call  # most programs never need it

    return measure_call(function, arguments, peers, tolerance, progress, rotate)
