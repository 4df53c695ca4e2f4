"""Makes one native call of each long run of launches in a script."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from fusec.runtime.devices.pending import PendingLaunch
from fusec.runtime.execute.routines import Site
from fusec.support.caches import MachineCode
from fusec.support.scripts import Script

if TYPE_CHECKING:
    from fusec.ir.lanes.kernel import Kernel
    from fusec.passes.plan.binding import Launch

# Fewer launches would never repay the import of LLVM, which a GPU's calls otherwise do without.
_SHORTEST_RUN = 8
_MARK = "<launch>"


class LaunchRuns:
    """Any other line ends a run: a library's call, the arrival of an upload, or the head of a loop."""

    def __init__(self, site: Site) -> None:
        self._site, self._pending = site, list[PendingLaunch]()

    def mark(self, script: Script, code: MachineCode, kernel: Kernel, launch: Launch, arguments: Sequence[str]) -> None:
        """A LaunchEmitter that only keeps a line for the launch, until `emit` knows its neighbours."""
        self._pending.append(PendingLaunch(code, kernel, launch, arguments))
        script.lines.append(_MARK)

    def emit(self, script: Script) -> None:
        """Replaces the marks."""
        if not self._pending:
            return
        device, pending = self._site.device, iter(self._pending)
        marked, script.lines = script.lines, []
        for line, equal_lines in groupby(marked):
            if not line.endswith(_MARK):
                script.lines += equal_lines
                continue
            run, start = [next(pending) for _ in equal_lines], len(script.lines)
            if len(run) >= _SHORTEST_RUN:
                device.emit_run(script, run)
            else:
                for each in run:
                    device.emit_launch(script, *each)
            script.lines[start:] = [line.replace(_MARK, each) for each in script.lines[start:]]
