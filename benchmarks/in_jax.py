"""Times cases inside `jax.jit`: a call beside the same on native arrays, and `value_and_grad` beside plain JAX.

Plain JAX takes the cheapest path, at the highest precision, and every result of fusec's is checked against it. Times
are microseconds in a back-to-back loop. On a CPU the cases are shrunk as in benchmarks.run.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import fusec
from fusec.benchmarking import timing
from fusec.benchmarking.arrays import random_operands
from fusec.benchmarking.paths import shrunk, stepwise, survey
from fusec.benchmarking.tables import table_line
from fusec.benchmarking.tasks import TOLERANCES
from fusec.benchmarking.workloads import CASES

BY_NAME = {case.name: case for case in CASES}


def check(results, expected, dtype):
    for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        if (
            not (error := float(jnp.linalg.norm((got - want).ravel()) / jnp.linalg.norm(want.ravel())))
            <= TOLERANCES[dtype]
        ):
            raise ValueError(f"fusec's relative error is {error:.1e}")


def with_gradients(function, count):
    return jax.jit(jax.value_and_grad(lambda *operands: jnp.square(abs(function(*operands))).sum(), range(count)))


def measure(case, native):
    plain = partial(case.chain, stepwise(survey(case).paths, lambda subscripts: partial(jnp.einsum, subscripts)))
    fused = fusec.fuse(partial(case.chain, fusec.einsum), jit="wait")
    on_host = [np.ascontiguousarray(each) for each in random_operands(case, np)]
    operands, natives = [*map(jnp.asarray, on_host)], [*map(native.asarray, on_host)]
    functions = {"fusec in jit": jax.jit(fused), "JAX": jax.jit(plain)}
    functions |= {"fusec, gradients": with_gradients(fused, len(operands))}
    functions |= {"JAX, gradients": with_gradients(plain, len(operands))}
    for own, peer in (("fusec in jit", "JAX"), ("fusec, gradients", "JAX, gradients")):
        check(functions[own](*operands), functions[peer](*operands), case.dtype)
    contenders = {name: timing.Contender(partial(f, *operands), jax.block_until_ready) for name, f in functions.items()}
    fused(*natives)
    on_native = timing.Contender(partial(fused, *natives), lambda _: native is np or native.cuda.Device().synchronize())
    return timing.alternating_us({"fusec, native": on_native, **contenders})


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.in_jax", description=__doc__)
    default = ["tensor-product", "mass-operator"]
    parser.add_argument("--cases", nargs="+", choices=BY_NAME, default=default, metavar="NAME")
    names, is_on_cpu = parser.parse_args(argv).cases, jax.default_backend() == "cpu"
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}: microseconds")
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        for name in names:
            times = measure(shrunk(BY_NAME[name]), np) if is_on_cpu else measure(BY_NAME[name], __import__("cupy"))
            if name == names[0]:
                print(table_line("case", [*times]))
            print(table_line(name, [f"{each:.1f}" for each in times.values()]), flush=True)


if __name__ == "__main__":
    main()
