"""Times PyTorch functions as fusec runs them, beside eager PyTorch and `torch.compile`, and checks their results."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import fusec
from fusec.benchmarking import timing
from fusec.benchmarking.functions import CPU_SCALE, FUNCTIONS
from fusec.benchmarking.tables import table_line
from fusec.benchmarking.tasks import TOLERANCES

PEERS = ("torch", "torch.compile")
OURS = ("fusec", "prepared")
_HEADINGS = {"fusec": "speed-up", "prepared": "if prepared"}


class Case(NamedTuple):
    function: Callable
    operands: list
    constants: tuple[int, ...] = ()
    """The positions of the sparse tables."""
    differentiated: tuple[int, ...] = ()
    """The positions of the operands whose gradients are timed too."""
    peer: Callable | None = None
    """The peers' own form of the function, if they have one."""
    specialist: Callable | None = None
    """The hand-tuned call that a user could pick instead. It does not count as a peer."""


def from_suite(name, **fields):
    """The maker of a case of the suite `functions`."""

    def make(scale):
        function, operands, specialist = FUNCTIONS[name](scale)
        return Case(function, operands, specialist=specialist, **fields)

    return make


def prepared(case):
    return [
        fusec.constant(each) if at in case.constants else each if each.is_floating_point() else fusec.index(each)
        for at, each in enumerate(case.operands)
    ]


def measure(case, names, device):
    """By name: the microseconds of those that were right, and the others' errors."""
    inputs, peer = [case.operands[at].requires_grad_() for at in case.differentiated], case.peer or case.function
    cotangent = torch.randn_like(peer(*case.operands)) if inputs else None

    def run(function, operands):
        result = function(*operands)
        return [result, *(torch.autograd.grad(result, inputs, cotangent) if inputs else ())]

    torch.compiler.reset()
    functions = {"torch": peer, "torch.compile": torch.compile(peer, dynamic=False), "specialist": case.specialist}
    fused, expected = fusec.fuse(case.function, jit="wait"), run(peer, case.operands)
    contenders, failures = {}, {}
    tolerance = TOLERANCES[str(case.operands[0].dtype).removeprefix("torch.")]
    for name in [each for each in names if each != "specialist" or case.specialist]:
        try:
            call = partial(run, functions.get(name, fused), prepared(case) if name == "prepared" else case.operands)
            for got, want in zip(call(), expected, strict=True):
                error = float((got - want).detach().norm() / want.detach().norm())
                if not error <= tolerance:
                    raise ValueError(f"a result is wrong: its relative error is {error:.1e}")
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"
        else:
            contenders[name] = timing.of_pytorch(call, is_on_gpu=device == "cuda")
    return timing.alternating_us(contenders), failures


def main(program, description, cases, others, argv=None):
    """`cases` make a Case that is so many times shortened. `others` are the columns after the peers'."""
    parser = argparse.ArgumentParser(f"python -m benchmarks.{program}", description=description)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device, help="default: %(default)s")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases, metavar="NAME", help="default: all")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: both")
    arguments = parser.parse_args(argv)
    device, names, has_failed = arguments.device, [*arguments.peers, *others], False
    ours = [each for each in others if each in OURS]
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, PyTorch {torch.__version__}: microseconds")
    print(table_line("case", [*names, *map(_HEADINGS.get, ours)]))
    for name in arguments.cases:
        torch.manual_seed(0)
        with torch.device(device):
            case = cases[name](1 if device == "cuda" else CPU_SCALE)
        times, failures = measure(case, names, device)
        best = min([times[peer] for peer in PEERS if peer in times], default=None)
        cells = [f"{times[each]:.0f}" if each in times else "failed" * (each in failures) for each in names]
        cells += [f"{best / times[each]:.2f}" if best and each in times else "" for each in ours]
        print(table_line(name, cells), flush=True)
        for each, reason in failures.items():
            print(f"  {each}: {reason.strip().splitlines()[0][:200]}")
        has_failed |= not failures.keys().isdisjoint(OURS)
    return int(has_failed)
