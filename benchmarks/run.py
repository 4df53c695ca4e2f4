"""Times the workloads through @fusec.fuse beside the installed peers, with every result checked.

Times are microseconds a call in a back-to-back loop. On a CPU, the longest indices of a case are halved until it has at
most 10 GFLOP and 300 MB. The exit status is 1 if fusec failed a case.
"""

import argparse
import gc
import json
import os
import platform
import statistics
import sys
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks import peers, timing
from benchmarks.paths import along_paths, shrunk, survey
from benchmarks.workloads import CASES

FORMAT = 1
# Of the error's norm over the result's. That of float32 is too tight for TF32.
TOLERANCES = {"float16": 5e-3, "float32": 5e-5, "float64": 1e-12, "complex128": 1e-12}


def random_operands(case, xp):
    normal = xp.random.default_rng(0).standard_normal
    if np.dtype(case.dtype).kind == "c":
        return [(normal(shape) + 1j * normal(shape)).astype(case.dtype, copy=False) for shape in case.shapes]
    return [normal(shape).astype(case.dtype, copy=False) for shape in case.shapes]


def checked_error(contender, expected, dtype, xp):
    result = contender.call()
    contender.wait(result)
    result = xp.asarray(result)
    if (result.shape, result.dtype) != (expected.shape, dtype):
        raise ValueError(f"the result is {result.dtype}{result.shape}, not {dtype}{expected.shape}")
    error = float(xp.linalg.norm((result - expected).ravel()) / xp.linalg.norm(expected.ravel()))
    if not error <= TOLERANCES[dtype]:
        raise ValueError(f"the result is wrong: its relative error is {error:.1e}")
    return error


def measure(case, names, xp):
    """One row of the report. A contender that fails, or is wrong, gets a reason and no time."""
    cost, operands = survey(case), random_operands(case, xp)
    wide = np.promote_types(case.dtype, np.float64)
    expected = case.chain(along_paths(xp, cost.paths), *(operand.astype(wide, copy=False) for operand in operands))
    release_memory(xp)
    contenders, errors, failures = {}, {}, {}
    for name, prepare in {"fusec": peers.fused, **{name: peers.PEERS[name].prepare for name in names}}.items():
        try:
            contender = prepare(case.chain, cost.paths, operands)
            errors[name] = checked_error(contender, expected, case.dtype, xp)
            contenders[name] = contender
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"
    row = {"name": case.name, "dtype": case.dtype, "extents": case.extents, "flops": cost.flops}
    row |= {"call_us": timing.alternating_us(contenders), "errors": errors, "failures": failures}
    if xp is not np and (ours := contenders.get("fusec")):
        row |= {"device_us": timing.device_us(ours.call), "host_us": timing.host_us(ours)}
    return row


def release_memory(xp):
    """Finishes pending work, and empties the libraries' pools so that none starves another."""
    gc.collect()
    if xp is not np:
        xp.cuda.Device().synchronize()
        xp.get_default_memory_pool().free_all_blocks()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()


def speedup(row):
    """Over the best peer."""
    others = [time for name, time in row["call_us"].items() if name != "fusec"]
    return min(others) / row["call_us"]["fusec"] if others and "fusec" in row["call_us"] else None


def table_line(name, cells):
    return f"{name:22}" + "".join(f"{cell:>14}" for cell in cells)


def print_row(row, names):
    cells = [f"{row['call_us'][name]:.1f}" if name in row["call_us"] else "failed" for name in (*names, "fusec")]
    cells.append(f"{ratio:.2f}" if (ratio := speedup(row)) else "")
    if "device_us" in row:
        cells += [f"{value:.1f}" for value in (row["device_us"], row["host_us"], row["flops"] / row["device_us"] / 1e6)]
    print(table_line(row["name"], cells), flush=True)
    for name, reason in row["failures"].items():
        print(f"  {name}: {reason.strip().splitlines()[0][:200]}", flush=True)


def machine_name(xp):
    if xp is np:
        return f"{platform.machine()} CPU, {os.cpu_count()} cores"
    return xp.cuda.runtime.getDeviceProperties(xp.cuda.Device().id)["name"].decode()


def has_gpu():
    try:
        return import_module("cupy").cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def parse_arguments(argv):
    parser = argparse.ArgumentParser("python -m benchmarks.run", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a card")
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
    for pattern in arguments.cases:
        if not any(fnmatchcase(case.name, pattern) for case in CASES):
            parser.error(f"no case matches {pattern!r}; there are {', '.join(case.name for case in CASES)}")
    return arguments


def main(argv=None):
    arguments = parse_arguments(argv)
    xp, names, rows = np if arguments.device == "cpu" else import_module("cupy"), arguments.peers, []
    report = {"format": FORMAT, "device": arguments.device, "machine": machine_name(xp), "cases": rows}
    print(f"{report['machine']}: microseconds a call")
    print(table_line("case", [*names, "fusec", "speed-up", *([] if xp is np else ["device", "host", "TFLOP/s"])]))
    for case in CASES:
        if any(fnmatchcase(case.name, pattern) for pattern in arguments.cases):
            rows.append(measure(shrunk(case) if xp is np else case, names, xp))
            release_memory(xp)
            print_row(rows[-1], names)
            loaded = [peers.PEERS[name].package for name in names if peers.PEERS[name].package in sys.modules]
            report["versions"] = {package: sys.modules[package].__version__ for package in loaded}
            if arguments.json:
                arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    if ratios := [ratio for row in rows if (ratio := speedup(row))]:
        mean = statistics.geometric_mean(ratios)
        print(f"Speed-up over the best peer: {mean:.2f}, the geometric mean of {len(ratios)} of {len(rows)} cases")
    return int(any("fusec" in row["failures"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
