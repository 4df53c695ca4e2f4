"""Times the compiler on each case of a suite, from an empty cache. It needs no device.

Times are seconds of CPU time. Compiling is what NVRTC or LLVM takes, which several cores can share, and planning is all
the rest: tracing, the rewrites, the search, lowering and printing. For a CPU the cases are shrunk as in benchmarks.run.
"""

import argparse
import sys
import time
from functools import partial
from unittest import mock

import numpy as np

import fusec
from benchmarks.calibration_cases import untouched_operands
from benchmarks.cold import from_cold
from fusec.benchmarking.paths import shrunk
from fusec.benchmarking.suites import SUITES
from fusec.benchmarking.tables import table_line
from fusec.driver import planning
from fusec.passes.schedule.space import ScheduleSpace


class Meter:
    """Stands in for a function, and adds up its calls and their CPU time."""

    def __init__(self, function):
        self.function, self.calls, self.seconds = function, 0, 0.0

    def __call__(self, *arguments):
        start = time.process_time()
        result = self.function(*arguments)
        self.calls, self.seconds = self.calls + 1, self.seconds + time.process_time() - start
        return result


def plans_of(case, target, with_gradients):
    function, operands = fusec.fuse(partial(case.chain, fusec.einsum), target=target), untouched_operands(case)
    plans = [function.plan(*operands)]
    if with_gradients:
        (result,) = plans[0]._launchers[0].routine.request.traced.outputs
        shape = plans[0]._launchers[0].routine.request.traced.shape(result)
        plans.append(fusec.vjp(function).plan(*operands, np.empty(shape, case.dtype)))
    return plans


def measure(case, target, with_gradients):
    """The seconds of planning and of compiling, the schedules that were priced, the kernels and their estimate."""
    compiling, pricing = Meter(planning.machine_codes), Meter(ScheduleSpace.cost)
    with (
        mock.patch.object(planning, "machine_codes", compiling),
        mock.patch.object(ScheduleSpace, "cost", lambda *arguments: pricing(*arguments)),
    ):
        plans = (whole := Meter(plans_of))(case, target, with_gradients)
    programs = [launcher.artifact.program for plan in plans for launcher in plan._launchers]
    kernels, microseconds = sum(len(each.kernels) for each in programs), sum(each.microseconds for each in programs)
    return whole.seconds - compiling.seconds, compiling.seconds, pricing.calls, kernels, microseconds


def report(arguments):
    def line(name, row):
        return table_line(
            name, [f"{row[0]:.2f}", f"{row[1]:.2f}", *(f"{each:.0f}" for each in row[2:4]), f"{row[4]:.1f}"]
        )

    # The imports and the toolchain's start are paid once in a process.
    fusec.compile("i->", target=arguments.target).plan(np.empty(9))
    print(table_line("case", ["planning, s", "compiling, s", "schedules", "kernels", "estimate, µs"]))
    rows = []
    for case in SUITES[arguments.suite](arguments.seed):
        if not arguments.cases or case.name in arguments.cases:
            sized = case if arguments.target.startswith("sm") else shrunk(case)
            rows.append(measure(sized, arguments.target, arguments.gradients))
            print(line(case.name, rows[-1]), flush=True)
    if rows:
        print(line("all", np.sum(rows, axis=0)), flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.planning", description=__doc__)
    parser.add_argument("--target", default="sm_90", help="default: %(default)s")
    parser.add_argument("--suite", choices=SUITES, default="standard", help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--cases", nargs="+", metavar="NAME", help="default: all")
    parser.add_argument("--gradients", action="store_true", help="plan each case's gradients too")
    from_cold(report, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
