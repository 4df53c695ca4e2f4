"""Times cases inside `jax.jit`: a call beside the same on native arrays, and `value_and_grad` beside plain JAX.

Plain JAX takes the cheapest path, at the highest precision. Every result inside `jax.jit` is checked against that of
its peer. Times are microseconds in a back-to-back loop. Those of single calls leave out what a loop takes only once, to
start and to wake the host at its end. On a CPU the cases are shrunk as in benchmarks.run.
"""

import argparse
import statistics
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import fusec
from fusec.benchmarking import timing
from fusec.benchmarking.arrays import module_for, random_operands
from fusec.benchmarking.paths import shrunk, stepwise, survey
from fusec.benchmarking.tables import table_line
from fusec.benchmarking.tasks import TOLERANCES
from fusec.benchmarking.workloads import CASES

BY_NAME = {case.name: case for case in CASES}
CALLS_IN_ONE_JIT = 4
"""A program with several calls shows their time without JAX's own time for starting a program."""


def check(results, expected, dtype):
    for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        got, want = (np.asarray(each, np.promote_types(dtype, np.float64)).ravel() for each in (got, want))
        if not (error := np.linalg.norm(got - want) / np.linalg.norm(want)) <= TOLERANCES[dtype]:
            raise ValueError(f"fusec's relative error is {error:.1e}")


def contender(function, *operands):
    return timing.Contender(partial(function, *operands), jax.block_until_ready)


def marginal_us(contenders, pause_seconds, turns=5, short_seconds=0.008):
    """What one more call adds to a loop: the median difference between loops of two lengths, in turns."""

    def loop_us(each, calls):
        time.sleep(pause_seconds)
        return timing.burst_us(each, calls) * calls

    calls = {name: max(1, round(short_seconds * 1e6 / timing.burst_us(each, 4))) for name, each in contenders.items()}
    times = {name: [] for name in contenders}
    for _ in range(turns):
        for name, each in contenders.items():
            short, long = (loop_us(each, length * calls[name]) for length in (1, 4))
            times[name].append((long - short) / (3 * calls[name]))
    return {name: statistics.median(each) for name, each in times.items()}


def time_calls(case, xp):
    fused = fusec.fuse(partial(case.chain, fusec.einsum), jit="wait")
    natives = [xp.ascontiguousarray(each) for each in random_operands(case, xp)]
    operands = [jnp.from_dlpack(each) for each in natives]
    one, several = jax.jit(fused), jax.jit(lambda *lists: [fused(*each) for each in lists])
    check(one(*operands), jnp.from_dlpack(fused(*natives)), case.dtype)
    contenders = {
        "native": timing.on_current_stream(partial(fused, *natives), xp),
        "in jit": contender(one, *operands),
        "one of several": contender(several, *[operands] * CALLS_IN_ONE_JIT),
    }
    times = marginal_us(contenders, pause_seconds=0.1 if xp is np else 0.015)
    return times | {"one of several": times["one of several"] / CALLS_IN_ONE_JIT}


def time_gradients(case, xp):
    def with_gradients(function):
        everything = range(len(operands))
        return jax.jit(jax.value_and_grad(lambda *given: jnp.square(abs(function(*given))).sum(), everything))

    operands = [jnp.from_dlpack(xp.ascontiguousarray(each)) for each in random_operands(case, xp)]
    einsum = stepwise(survey(case).paths, lambda subscripts: partial(jnp.einsum, subscripts))
    ours = with_gradients(fusec.fuse(partial(case.chain, fusec.einsum), jit="wait"))
    plain = with_gradients(partial(case.chain, einsum))
    check(ours(*operands), plain(*operands), case.dtype)
    return timing.alternating_us({"fusec": contender(ours, *operands), "plain JAX": contender(plain, *operands)})


def print_table(heading, measure, names):
    is_on_cpu = jax.default_backend() == "cpu"
    for name in names:
        times = measure(shrunk(BY_NAME[name]), np) if is_on_cpu else measure(BY_NAME[name], module_for("cuda"))
        if name == names[0]:
            print(table_line(heading, [*times]))
        print(table_line(name, [f"{each:.1f}" for each in times.values()]), flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.in_jax", description=__doc__)
    cases = partial(parser.add_argument, nargs="*", choices=BY_NAME, metavar="NAME")
    cases("--calls", default=[*BY_NAME], help="default: all standard cases")
    cases("--gradients", default=["tensor-product", "mass-operator"], help="default: %(default)s")
    arguments = parser.parse_args(argv)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}: microseconds")
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        print_table("a call", time_calls, arguments.calls)
        print_table("with gradients", time_gradients, arguments.gradients)


if __name__ == "__main__":
    main()
