"""The choices of a bound graph, for the option `schedule` and for the tuner."""

from __future__ import annotations

from collections.abc import Sequence

from fusec.driver.requests import GivenPlan, GivenProgram
from fusec.runtime.execute.launchers import Launcher
from fusec.runtime.execute.launches import Launches, leaves_of
from fusec.runtime.execute.routines import Routine


def own_programs(routine: Routine) -> list[tuple[Launches, int]]:
    """The `leaves_of` a routine, without the light steps, whose kernels were not planned for them."""
    return [(each, runs) for each, runs in leaves_of(routine) if each.request.uses_records and each.binding.launches]


def given_plan(launcher: Launcher, preferred: Sequence[GivenProgram] = ()) -> GivenPlan:
    own = [each.request.as_given(each.artifact.plan_choices) for each, _ in own_programs(launcher.routine)]
    return GivenPlan.of([*preferred, *own], launcher.argument_map.graph, launcher.argument_map.site.kind)
