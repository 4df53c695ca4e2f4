"""Times forward plus backward through autograd, for fusec beside PyTorch on its cheapest path.

Every operand requires a gradient, and every result is checked against PyTorch's in float64. Times are microseconds in a
back-to-back loop. On a CPU the cases are shrunk as in benchmarks.run. The exit status is 1 if fusec failed a case.
"""

import argparse
import sys
import time
from functools import partial

import numpy as np
import torch

import fusec
from fusec.benchmarking import timing
from fusec.benchmarking.arrays import random_operands
from fusec.benchmarking.paths import shrunk, stepwise, survey
from fusec.benchmarking.tables import table_line
from fusec.benchmarking.tasks import TOLERANCES
from fusec.benchmarking.workloads import CASES

PEERS = ("torch", "torch.compile")
BY_NAME = {case.name: case for case in CASES}


def both_ways(function, operands, cotangent):
    result = function(*operands)
    return result, *torch.autograd.grad(result, operands, cotangent)


def check(results, expected, dtype):
    for number, (got, want) in enumerate(zip(results, expected, strict=True)):
        error = float(torch.linalg.vector_norm(got.detach() - want) / torch.linalg.vector_norm(want))
        if got.shape != want.shape or not error <= TOLERANCES[dtype]:
            name = f"gradient {number - 1}" if number else "the result"
            raise ValueError(f"{name} is wrong: its relative error is {error:.1e}")


def measure(case, peers, device):
    """By name: the microseconds of those that were right, the seconds of their first calls, and the others' errors."""
    einsum = stepwise(survey(case).paths, lambda subscripts: partial(torch.einsum, subscripts))

    def eager(*operands):
        return case.chain(einsum, *operands)

    operands = [torch.from_numpy(each).to(device).requires_grad_() for each in random_operands(case, np)]
    torch.manual_seed(0)
    cotangent = torch.randn(eager(*operands).shape, dtype=operands[0].dtype, device=device)
    wide = torch.promote_types(cotangent.dtype, torch.float64)
    exact = both_ways(eager, [each.detach().to(wide).requires_grad_() for each in operands], cotangent.to(wide))
    expected = [each.detach() for each in exact]

    functions = {"fusec": fusec.fuse(partial(case.chain, fusec.einsum), jit="wait")} | dict.fromkeys(peers, eager)
    if "torch.compile" in peers:
        torch.compiler.reset()
        functions["torch.compile"] = torch.compile(eager, dynamic=False)
    contenders, first_seconds, failures = {}, {}, {}
    for name, function in functions.items():
        call, start = partial(both_ways, function, operands, cotangent), time.perf_counter()
        try:
            check(call(), expected, case.dtype)
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"
        else:
            contenders[name] = timing.of_pytorch(call, is_on_gpu=device == "cuda")
            first_seconds[name] = time.perf_counter() - start
    return timing.alternating_us(contenders), first_seconds, failures


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.gradients", description=__doc__)
    default_cases, default_device = ["tensor-product", "mass-operator"], "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device, help="default: %(default)s")
    parser.add_argument(
        "--cases", nargs="+", choices=BY_NAME, default=default_cases, metavar="NAME", help="default: %(default)s"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: both")
    arguments = parser.parse_args(argv)
    device, names, has_failed = arguments.device, [*arguments.peers, "fusec"], False
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch with CUDA")
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, PyTorch {torch.__version__}: microseconds")
    print(table_line("case", [*names, "speed-up", "first call, s"]))
    for case in (BY_NAME[name] for name in arguments.cases):
        times, first_seconds, failures = measure(shrunk(case) if device == "cpu" else case, arguments.peers, device)
        cells = [f"{times[name]:.1f}" if name in times else "failed" for name in names]
        if ours := times.pop("fusec", None):
            cells += [f"{min(times.values()) / ours:.2f}" if times else "", f"{first_seconds['fusec']:.1f}"]
        print(table_line(case.name, cells), flush=True)
        for name, reason in failures.items():
            print(f"  {name}: {reason.strip().splitlines()[0][:200]}")
        has_failed |= "fusec" in failures
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
