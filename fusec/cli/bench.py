"""`fusec bench` and `fusec plot`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from fusec.benchmarking import plots
from fusec.benchmarking.calls import task_of_call
from fusec.benchmarking.measuring import measure, new_report
from fusec.benchmarking.paths import shrunk
from fusec.benchmarking.peers import PEERS, chosen_peers
from fusec.benchmarking.reports import Report
from fusec.benchmarking.results import TUNED_PEERS
from fusec.benchmarking.suites import SUITES
from fusec.benchmarking.tables import Overview
from fusec.benchmarking.tasks import Task, task_of_case
from fusec.benchmarking.workloads import Case
from fusec.cli.chains import Problem, add_chain_arguments, device_of, extent, problem_of
from fusec.errors import FusecValueError

_EPILOG = """examples:
  fusec bench "ig,ij,jg->g" --size i=512,j=512,g=16384 --dtype float64
  fusec bench "ig,ij,jg->g" --size g=16384 --sweep i,j=32,128,512 --roofline roofline.png
  fusec bench softmax.tc --size N=4096,D=1024
  fusec bench --suites standard --json report.json --speedup speedup.png

Operands are random. Times are for a call in a back-to-back loop. On a CPU, a suite's cases are shortened.
The exit status is 1 if fusec failed or was wrong."""
_FOR_CHAINS = ("size", "shape", "scalar", "dtype", "definition", "backend", "precision", "sweep", "tolerance")
_FOR_SUITES = ("suites", "cases", "seed")
_SUITES = (*SUITES, "functions")


def add_bench(parser: ArgumentParser) -> None:
    add_chain_arguments(parser, is_optional=True)
    add = parser.add_argument
    add("--sweep", type=_sweep, metavar="i,j=32,64,128", help="one case for each extent, which all these indices take")
    add("--tolerance", type=float, metavar="ERROR", help="of a result's relative error; default: by the dtype")
    add(
        "--peers",
        nargs="*",
        choices=PEERS,
        metavar="PEER",
        help=f"of {', '.join(PEERS)}; default: all that are installed but {' and '.join(TUNED_PEERS)}",
    )
    add("--rotate", action="store_true", help="take turns on copies of the operands, so that none stays in a cache")
    add("--jobs", type=extent, default=1, metavar="N", help="processes that prepare cases at once; default: 1")
    suites = parser.add_argument_group("without a CHAIN")
    _add_selection(suites.add_argument, f"of {', '.join(_SUITES)}; default: standard")
    suites.add_argument("--seed", type=int, metavar="N", help="of the suites unseen and pairs; default: 0")
    files = parser.add_argument_group("files")
    files.add_argument("--json", type=Path, metavar="FILE", help="write the report here, after each case")
    _add_plots(files.add_argument)
    parser.epilog = _EPILOG
    parser.set_defaults(run=_bench)


def add_plot(parser: ArgumentParser) -> None:
    parser.add_argument("report", type=Path, metavar="REPORT", help="a file from `fusec bench --json`")
    _add_plots(parser.add_argument)
    _add_selection(parser.add_argument, "default: all in the report")
    parser.epilog = "Without a plot to draw, it prints the report's table."
    parser.set_defaults(run=_plot)


def _add_selection(add: Callable[..., object], suites: str) -> None:
    add("--suites", nargs="+", choices=_SUITES, metavar="SUITE", help=suites)
    add("--cases", nargs="+", metavar="GLOB", help="such as 'density-*'; default: all")


def _add_plots(add: Callable[..., object]) -> None:
    for kind in plots.KINDS:
        add(f"--{kind}", type=Path, metavar="FILE", help="draw this plot, as .png, .svg or .pdf")


def _bench(arguments: Namespace) -> int:
    device, has_chain = device_of(arguments), arguments.chain is not None
    peers = chosen_peers(arguments.peers, device)
    for name in _FOR_SUITES if has_chain else _FOR_CHAINS:
        if getattr(arguments, name) not in (None, []):
            flag = "--def" if name == "definition" else f"--{name}"
            raise FusecValueError(f"{flag} {'is for the suites, not for' if has_chain else 'needs'} a CHAIN")
    # A path that cannot be written is refused now, so that no measurement is lost to it.
    for path in filter(None, [arguments.json, *_plots(arguments).values()]):
        if path.is_dir() or not path.parent.is_dir():
            raise FusecValueError(f"{path} cannot be written: it must be a file in a folder that exists")
    tasks = _chain_tasks(arguments, device) if has_chain else _suite_tasks(arguments, device)
    report = new_report(device)
    overview, is_detailed = Overview(report, peers), has_chain and len(tasks) == 1
    for row in measure(report, tasks, peers, min(arguments.jobs, len(tasks)), progress=True):
        if not is_detailed:
            if len(report.rows) == 1:
                print(overview.head())
            print(overview.line(row), flush=True)
        if arguments.json:
            report.save(arguments.json)
    print(report if is_detailed else overview.foot())
    for kind, path in _plots(arguments).items():
        report.plot(path, kind)
    return int(any("fusec" in row.failures for row in report.rows))


def _plot(arguments: Namespace) -> int:
    report = Report.load(arguments.report)
    rows = [row for row in report.rows if not arguments.suites or row.suite in arguments.suites]
    if not rows:
        raise FusecValueError(f"{arguments.report} has no case{' of these suites' if arguments.suites else ''}")
    names = _matching([row.name for row in rows], arguments.cases)
    report.rows = [row for row in rows if row.name in names]
    for kind, path in (wanted := _plots(arguments)).items():
        report.plot(path, kind)
    if not wanted:
        print(report)
    return 0


def _plots(arguments: Namespace) -> dict[str, Path]:
    wanted = {kind: path for kind in plots.KINDS if (path := getattr(arguments, kind))}
    for path in wanted.values():
        plots.require_drawable(path)
    return wanted


def _chain_tasks(arguments: Namespace, device: str) -> list[Callable[[], Task]]:
    problems = [problem := problem_of(arguments)]
    if arguments.sweep:
        indices, extents = arguments.sweep
        problems = [
            replace(problem, name="=".join([*indices, str(n)]), sizes=problem.sizes | dict.fromkeys(indices, n))
            for n in extents
        ]
    return [partial(_task_of_problem, each, device, arguments.tolerance, arguments.rotate) for each in problems]


def _task_of_problem(problem: Problem, device: str, tolerance: float | None, rotate: bool) -> Task:
    task = task_of_call(problem.name, problem.function(), problem.random_arguments(device), tolerance, rotate)
    task.row.extents = problem.sizes
    return task


def _suite_tasks(arguments: Namespace, device: str) -> list[Callable[[], Task]]:
    seed = arguments.seed or 0
    suites = dict.fromkeys(arguments.suites or ["standard"])
    makers = [(name, make, suite) for suite in suites for name, make in _makers(suite, seed, device).items()]
    names = _matching([name for name, _, _ in makers], arguments.cases)
    return [
        partial(_task_of_suite, make, suite, seed, arguments.rotate) for name, make, suite in makers if name in names
    ]


def _makers(suite: str, seed: int, device: str) -> dict[str, Callable[[bool], Task]]:
    """Each takes whether to rotate the operands."""
    if suite in SUITES:
        return {case.name: partial(_task_of_case, case, device) for case in SUITES[suite](seed)}
    if not find_spec("torch"):
        raise FusecValueError(f"the suite {suite} needs PyTorch")
    from fusec.benchmarking.function_tasks import task_of_function
    from fusec.benchmarking.functions import FUNCTIONS

    return {name: partial(task_of_function, name, device) for name in FUNCTIONS}


def _task_of_case(case: Case, device: str, rotate: bool) -> Task:
    return task_of_case(shrunk(case) if device == "cpu" else case, device, rotate)


def _task_of_suite(make: Callable[[bool], Task], suite: str, seed: int, rotate: bool) -> Task:
    task = make(rotate)
    task.row.suite, task.row.seed = suite, seed
    return task


def _matching(names: list[str], patterns: list[str] | None) -> list[str]:
    for pattern in patterns or ():
        if not any(fnmatchcase(name, pattern) for name in names):
            raise FusecValueError(f"no case matches {pattern!r}; there are {', '.join(names)}")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])]


def _sweep(text: str) -> tuple[list[str], list[int]]:
    indices, sign, extents = text.partition("=")
    if not (indices and sign):
        raise ArgumentTypeError(f"{text!r} is not like g=1024,4096 or i,j=32,64")
    return [index.strip() for index in indices.split(",")], list(map(extent, extents.split(",")))
