"""Measures plans on a device, and checks or fits the cost model against those timings, which needs no device.

`measure` tunes cases, and adds the time of every candidate to a file. `check` prints the model's error on such a file,
and its regret: how much slower its favourite plan is than the fastest. `fit` prints the constants that best predict
the timings, to be pasted into fusec/ir/target/. It leaves out the suites of fixed cases, which speed is judged on.

The file is gzipped JSON with one line for each case. Its plans have the fields of a tuning record, in the line's
`format`, which is 1 if it names none.
"""

import argparse
import gzip
import json
import multiprocessing
import random
import statistics
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import fusec
from benchmarks.calibration_cases import SUITES, cases_of
from fusec.benchmarking import timing
from fusec.benchmarking.arrays import module_for, release_memory
from fusec.codegen.targets import named_target
from fusec.driver import records
from fusec.passes.plan.choices import Policy
from fusec.passes.plan.grouping import Grouping
from fusec.passes.plan.kernel_or_library import Assigner, choices_of
from fusec.passes.schedule.memo import Memo
from fusec.passes.tile.members import Declined
from fusec.runtime.arrays import NUMPY
from fusec.runtime.dispatch.arguments import describe
from fusec.runtime.execute import trials
from fusec.runtime.execute.argument_maps import ArgumentMap
from fusec.runtime.execute.routines import Site

STORED = {"cuda": Path(__file__).with_name("timings.jsonl.gz"), "cpu": Path(__file__).with_name("cpu_timings.jsonl.gz")}
_SEEDED_SUITES = ("unseen", "pairs", "gates")
_FIXED_SUITES = ("standard", "odd-even", "streams")
# Hopper's target has the memory of an H100. Timings of another GPU are priced with that one's own.
_MEMORIES = {"NVIDIA H200": {"memory_rate": 2170, "cache_bytes": 38 << 20}}
_CPU_ROUNDS = 7
# How strongly a fit holds each constant to its present value.
_INERTIA = 1.0
# A plan counts as chosen in proportion to its estimated speed to this power, which makes the choice smooth.
_DECISIVENESS, _CHOICE_WEIGHT = 50, 5


def fused(case, **options):
    return fusec.fuse(case.function, backend="generated", **options)


def tune_case(job, device, target, lock, **settings):
    """One row of the file. Processes compile side by side, and hold `lock` while they use the device."""
    xp, case, times = module_for(device), cases_of(job["suite"], job["seed"], device)[job["name"]], defaultdict(list)
    row, launchers = job | {"extents": case.extents}, {}
    if device == "cuda":
        row["gpu"] = xp.cuda.runtime.getDeviceProperties(0)["name"].decode()

    class LoggingTrials(trials.Trials):
        def expect(self, launcher):
            target = launcher.artifact.program.target
            row.update(target=target.name, processors=target.processors)
            with lock:
                super().expect(launcher)
                release_memory(xp)

        def check(self, launcher):
            with lock:
                super().check(launcher)

        def microseconds(self, launcher, best_us=None):
            with lock:
                if device == "cuda" and job["suite"] != "warpgroups":  # whose kernels are long, and on PyTorch's stream
                    us = timing.device_us(lambda: launcher.run(*self._values), calls=3, replays=5, pause_seconds=0)
                else:
                    us = super().microseconds(launcher)
            times[launcher.artifact.plan_choices].append(us)
            launchers[launcher.artifact.plan_choices] = launcher
            return us

        def race(self, candidates):
            """A shared CPU's speed drifts by more than its plans differ, so they are all timed again in turns."""
            if device == "cuda":
                return super().race(candidates)
            with lock:
                rounds = [[self._burst(each, 2) for each in launchers.values()] for _ in range(_CPU_ROUNDS)]
            times.update(zip(launchers, without_drift(np.array(rounds)).T.tolist()))
            return [statistics.median(times[each.artifact.plan_choices]) for each in candidates]

    try:
        with lock:
            operands = case.operands(device)
            release_memory(xp)
        with mock.patch.object(trials, "Trials", LoggingTrials):
            report = fused(case, target=target).tune(*operands, progress=False, **settings).tuning
    except Exception as error:  # one case must not end a long run
        return row | {"error": repr(error)}
    finally:
        operands = None
        release_memory(xp)
    plans = [
        {"microseconds": round(statistics.median(each), 2), **records.choices_as_json(choices)}
        for choices, each in times.items()
    ]
    return row | report._asdict() | {"format": records.FORMAT, "plans": plans}


def without_drift(rounds):
    """Each round's times, brought to the speed of the fastest round."""
    speeds = np.median(rounds / np.median(rounds, axis=0), axis=1, keepdims=True)
    return rounds / speeds * speeds.min()


def measure(arguments):
    """The cases are shuffled, so that a run which ends at its deadline has a fair sample of them."""
    deadline = time.monotonic() + arguments.deadline
    jobs = [
        {"suite": suite, "seed": seed, "name": name}
        for suite in arguments.suites
        for seed in (arguments.seed if suite in _SEEDED_SUITES else [0])
        for name in cases_of(suite, seed, arguments.device)
        if not arguments.cases or name in arguments.cases
    ]
    random.Random(0).shuffle(jobs)
    settings = {
        name: getattr(arguments, name)
        for name in ("device", "target", "seconds", "population", "generations", "threads")
    }
    context, speeds = multiprocessing.get_context("spawn"), []
    with context.Manager() as manager, context.Pool(arguments.jobs) as pool, suppress(multiprocessing.TimeoutError):
        lock = manager.Lock()
        rows = pool.imap_unordered(partial(tune_case, lock=lock, **settings), jobs)
        for _ in jobs:
            row = rows.next(timeout=max(0, deadline - time.monotonic()))
            if "error" in row:
                print(f"{row['name']:30}is left out: {row['error']}", flush=True)
                continue
            times = f"{row['untuned_microseconds']:10.1f}{row['microseconds']:10.1f}"
            print(f"{row['name']:30}{times}{row['valid']:6} plans,{row['failed']:3} failed", flush=True)
            speeds.append(row["microseconds"] / row["untuned_microseconds"])
            with gzip.open(arguments.file, "at") as file:
                file.write(json.dumps(row, separators=(",", ":")) + "\n")
    print(f"{len(speeds)} of {len(jobs)} cases were measured")
    if speeds:
        print(f"Untuned plans reach {statistics.geometric_mean(speeds):.1%} of the tuned ones' speed")


def read_rows(arguments):
    with gzip.open(arguments.file, "rt") as file:
        rows = [row for row in map(json.loads, file) if row["suite"] in arguments.suites]
    rows = [row for row in rows if arguments.target in (None, row["target"])]
    return [row for row in rows if not arguments.cases or row["name"] in arguments.cases]


def request_of(row):
    """The case of a row, traced on arrays that are never touched."""
    case = cases_of(row["suite"], row["seed"], named_target(row["target"]).device)[row["name"]]
    if case.extents != row["extents"]:
        raise ValueError(f"the case {row['name']} has changed since it was measured")
    function = fused(case, target=row["target"])
    described = list(map(describe, function.source.arguments(case.untouched_operands(), {})))
    return ArgumentMap(
        function._dispatcher.trace(described, None), described, Site(NUMPY, function._dispatcher.options), "C"
    ).request


class PricedCase:
    """The plans of one row, with the model's view of their kernels. It leaves out plans that can no longer be made."""

    def __init__(self, row):
        request = request_of(row)
        self.name, self.costs = row["name"], replace(request.target.costs)
        memory = _MEMORIES.get(row.get("gpu"), {})
        target = replace(request.target, processors=row["processors"], costs=self.costs, **memory)
        self._estimates, self._plans, measured = {}, [], []
        for plan in row["plans"]:
            choices = records.choices_from_json(plan, row.get("format", 1))
            with suppress(Declined):
                steps = Grouping(Assigner(request.facts_of(choices.variant), target, Policy())).follow(choices.steps)
                made = choices._replace(steps=choices_of(steps))
                if records.choices_as_json(made) == records.choices_as_json(choices):
                    self._plans.append([self._kernel(choices.variant, step) for step in steps])
                    measured.append(plan["microseconds"])
        self.measured = np.array(measured)

    def _kernel(self, variant, step):
        schedule = step.choice.schedule
        key = variant, step.members, schedule
        if key not in self._estimates:
            self._estimates[key] = step.space.cost(schedule), schedule.blocks_per_processor
        return self._estimates[key]

    def estimated(self, constants):
        """The model's time for each plan, with `constants` in place of the target's own."""
        vars(self.costs).update(constants)
        times = {}
        for estimate, blocks in self._estimates.values():
            estimate.add_up(Memo())
            times[estimate] = estimate.microseconds(estimate.splits(blocks))
        return np.array([sum(times[estimate] for estimate, _ in kernels) for kernels in self._plans])


def priced_cases(rows):
    return [case for case in map(PricedCase, rows) if case.measured.size]


def accuracy(cases, constants):
    """The median error of an estimate, that error without each case's common factor, and the mean regret."""
    errors, spreads, regrets = [], [], []
    for case in cases:
        estimated = case.estimated(constants)
        own = np.log(estimated / case.measured)
        errors.extend(abs(own))
        spreads.extend(abs(own - np.median(own)))
        regrets.append(np.log(case.measured[estimated.argmin()] / case.measured.min()))
    return np.expm1([np.median(errors), np.median(spreads), np.mean(regrets)])


def print_accuracy(cases_by_name, constants):
    print(f"{'':12}{'cases':>8}{'plans':>8}{'error':>8}{'in case':>8}{'regret':>8}")
    for name, cases in cases_by_name.items():
        figures = "".join(f"{figure:8.1%}" for figure in accuracy(cases, constants))
        print(f"{name:12}{len(cases):8}{sum(case.measured.size for case in cases):8}{figures}")


def check(arguments):
    rows = read_rows(arguments)
    suites = {suite: priced_cases([row for row in rows if row["suite"] == suite]) for suite in arguments.suites}
    suites["all"] = [case for cases in suites.values() for case in cases]
    print_accuracy({name: cases for name, cases in suites.items() if cases}, {})
    if lost := sum(len(row["plans"]) for row in rows) - sum(case.measured.size for case in suites["all"]):
        print(f"{lost} of the measured plans can no longer be made")


def misfit(case, constants):
    """The errors within a case, most of all for plans that are fast or are thought to be; and what the choice loses."""
    measured, estimated = case.measured, case.estimated(constants)
    errors, weights = np.log(estimated / measured), np.maximum(measured.min() / measured, estimated.min() / estimated)
    offset = np.average(errors, weights=weights)
    loss = np.average(np.log(measured / measured.min()), weights=(estimated.min() / estimated) ** _DECISIVENESS)
    return [*(weights**2 * (errors - offset)), offset * measured.size**0.5 / 2, *[_CHOICE_WEIGHT * loss] * 2]


def fit(arguments):
    from scipy.optimize import least_squares

    rows = read_rows(arguments)
    cases = priced_cases([row for row in rows if row["suite"] not in _FIXED_SUITES])
    held_out = priced_cases([row for row in rows if row["suite"] in _FIXED_SUITES])
    start = asdict(cases[0].costs)
    start = {name: start[name] for name in arguments.constants or start}

    def constants(exponents):
        return {name: value * float(factor) for (name, value), factor in zip(start.items(), np.exp(exponents))}

    def residuals(exponents):
        trial = constants(exponents)
        return [*(error for case in cases for error in misfit(case, trial)), *(_INERTIA * exponents)]

    fitted = constants(least_squares(residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.1, max_nfev=8).x)
    print("\n".join(f"{name}: float = {value:.3g}" for name, value in fitted.items()))
    for name, each in {"before": start, "after": fitted}.items():
        print_accuracy({name: cases} | ({"held out": held_out} if held_out else {}), each)


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.calibrate", description=__doc__)
    parser.add_argument("command", choices=["measure", "check", "fit"])
    parser.add_argument("file", type=Path, nargs="?", help="default: the device's timings in the repository")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--seed", nargs="+", type=int, default=[1], help="default: 1; the reported figures use 0")
    parser.add_argument("--cases", nargs="+", metavar="NAME", help="default: all")
    parser.add_argument("--constants", nargs="+", metavar="NAME", help="those to fit; default: all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="default: cuda")
    parser.add_argument("--target", help="to measure for, or to read the cases of; default: this device's, or all")
    parser.add_argument("--jobs", type=int, default=1, help="processes that tune at once; default: 1")
    parser.add_argument(
        "--deadline", type=int, default=10**6, help="seconds after which to keep what has been measured"
    )
    for name, default in {"seconds": 60, "population": 12, "generations": 2, "threads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"of each tuning; default: {default}")
    arguments = parser.parse_args(argv)
    arguments.file = arguments.file or STORED[arguments.device]
    return {"measure": measure, "check": check, "fit": fit}[arguments.command](arguments)


if __name__ == "__main__":
    sys.exit(main())
