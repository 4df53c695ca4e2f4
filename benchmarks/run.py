"""Times the workloads through @fusec.fuse beside the installed peers, with every result checked.

Times are microseconds a call in a back-to-back loop. On a CPU, the longest indices of a case are halved until it has at
most 10 GFLOP and 300 MB. The exit status is 1 if fusec failed a case.
"""

import argparse
import json
import os
import platform
import statistics
import sys
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

from fusec.benchmarking import generator, peers
from fusec.benchmarking.measuring import measure
from fusec.benchmarking.paths import shrunk
from fusec.benchmarking.workloads import CASES, ODD_AND_EVEN, STREAMS

FORMAT = 1
SUITES = {
    "standard": lambda seed: CASES,
    "odd-even": lambda seed: ODD_AND_EVEN,
    "streams": lambda seed: STREAMS,
    "unseen": lambda seed: [*generator.variants(seed), *generator.chains(seed)],
    "pairs": lambda seed: list(generator.pairs(seed)),
}


def speedup(row):
    """Over the best peer."""
    others = [time for name, time in row["call_us"].items() if name != "fusec"]
    return min(others) / row["call_us"]["fusec"] if others and "fusec" in row["call_us"] else None


def table_line(name, cells):
    return f"{name:30}" + "".join(f"{cell:>14}" for cell in cells)


def print_row(row, names):
    texts = {name: f"{time:.1f}" for name, time in row["call_us"].items()} | dict.fromkeys(row["failures"], "failed")
    cells = [texts.get(name, "-") for name in (*names, "fusec")]
    cells.append(f"{ratio:.2f}" if (ratio := speedup(row)) else "")
    if "device_us" in row:
        cells += [f"{value:.1f}" for value in (row["device_us"], row["host_us"], row["floor_us"])]
    print(table_line(row["name"], cells), flush=True)
    for name, reason in row["failures"].items():
        print(f"  {name}: {reason.strip().splitlines()[0][:200]}", flush=True)


def print_summary(suite, rows):
    if ratios := [ratio for row in rows if (ratio := speedup(row))]:
        mean = f"{statistics.geometric_mean(ratios):.2f}, the geometric mean of {len(ratios)} of {len(rows)} cases"
        print(f"Speed-up over the best peer, {suite}: {mean}; the least is {min(ratios):.2f}")


def machine_name(device):
    if device == "cpu":
        return f"{platform.machine()} CPU, {os.cpu_count()} cores"
    cuda = import_module("cupy").cuda
    return cuda.runtime.getDeviceProperties(cuda.Device().id)["name"].decode()


def has_gpu():
    try:
        return import_module("cupy").cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def parse_arguments(argv):
    parser = argparse.ArgumentParser("python -m benchmarks.run", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a card")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["standard"], help="default: standard")
    parser.add_argument("--seed", type=int, default=0, help="of the suites unseen and pairs; default: 0")
    parser.add_argument("--jobs", type=int, default=1, help="processes that prepare cases at once; default: 1")
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB", help="such as 'density-*'; default: all")
    parser.add_argument("--peers", nargs="*", choices=peers.PEERS, help="default: all that are installed")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, after each case")
    arguments = parser.parse_args(argv)
    arguments.device = arguments.device or ("cuda" if has_gpu() else "cpu")
    if arguments.device == "cuda" and not has_gpu():
        parser.error("--device cuda needs a card and CuPy")
    available = peers.installed(arguments.device)
    arguments.peers = available if arguments.peers is None else arguments.peers
    if missing := [name for name in arguments.peers if name not in available]:
        parser.error(f"not installed, or not for {arguments.device}: {', '.join(missing)}")
    suites = {name: SUITES[name](arguments.seed) for name in arguments.suites}
    names = [case.name for cases in suites.values() for case in cases]
    for pattern in arguments.cases:
        if not any(fnmatchcase(name, pattern) for name in names):
            parser.error(f"no case matches {pattern!r}; there are {', '.join(names)}")
    arguments.suites = {
        name: [case for case in cases if any(fnmatchcase(case.name, pattern) for pattern in arguments.cases)]
        for name, cases in suites.items()
    }
    return arguments


def main(argv=None):
    arguments = parse_arguments(argv)
    device, names, report_rows = arguments.device, arguments.peers, []
    report = {"format": FORMAT, "device": device, "machine": machine_name(device), "versions": {}, "cases": report_rows}
    print(f"{report['machine']}: microseconds a call")
    print(table_line("case", [*names, "fusec", "speed-up", *(["device", "host", "floor"] * (device == "cuda"))]))
    suites = [suite for suite, cases in arguments.suites.items() for _ in cases]
    cases = [shrunk(case) if device == "cpu" else case for cases in arguments.suites.values() for case in cases]
    for row, suite in zip(measure(cases, names, device, arguments.jobs), suites):
        report["versions"] |= row.pop("versions")
        report_rows.append(row | {"suite": suite, "seed": arguments.seed})
        print_row(row, names)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    for suite in arguments.suites:
        print_summary(suite, [row for row in report_rows if row["suite"] == suite])
    return int(any("fusec" in row["failures"] for row in report_rows))


if __name__ == "__main__":
    sys.exit(main())
