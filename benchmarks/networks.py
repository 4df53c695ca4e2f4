"""Large graphs: lattices, circuits beside a peer, unrolled loops, a memory limit, a host operand, and shards."""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import opt_einsum

import fusec
from benchmarks.cold import from_cold
from benchmarks.lattices import circuit, lattice, random_graph
from fusec.benchmarking.timing import Contender, alternating_us, burst_us, on_current_stream
from fusec.benchmarking.workloads import exchange

NETWORK = "abcdef,bgheij,magfik,lchdjm->kl"
GRIDS = ((2, 100), (5, 40), (8, 25), (10, 20))
HARD = {
    "four-tensors": lambda: (NETWORK, list(np.random.default_rng(0).random((4, *[8] * 6), np.float32))),
    "circuit-5": partial(circuit, 5, 12),
    "circuit-6": partial(circuit, 6, 12),
    "random-30": partial(random_graph, 30, 4, 4),
}


def contender(xp, function, operands):
    return Contender(partial(function, *operands), lambda result: xp is np or result.device.synchronize())


def large(xp):
    for grid in GRIDS:
        from_cold(one_lattice, xp.__name__, grid)


def one_lattice(library, grid):
    xp = import_module(library)
    subscripts, operands = lattice(*grid)
    path, found = opt_einsum.contract_path(subscripts, *operands)
    theirs = opt_einsum.contract_expression(subscripts, *[each.shape for each in operands], optimize=path)
    operands, start = list(map(xp.asarray, operands)), time.perf_counter()
    fusec.einsum(subscripts, *operands).tolist()
    cold, kernels = time.perf_counter() - start, fusec.cache_info().compiled
    functions = {"fusec": fusec.compile(subscripts, optimize=path), "opt_einsum": theirs}
    xp.testing.assert_allclose(*[function(*operands) for function in functions.values()], rtol=1e-11)
    times = alternating_us({name: contender(xp, function, operands) for name, function in functions.items()})
    print(
        f"{grid[0]} x {grid[1]} tensors, {found.opt_cost:.1e} flops: {cold:.1f} s cold, for {kernels} kernels; warm",
        *(f"{name} {time / 1e3:.2f} ms," for name, time in times.items()),
        f"{times['opt_einsum'] / times['fusec']:.1f} times faster",
    )


def hard(xp):
    for name in HARD:
        if xp is not np or name != "circuit-6":
            for contender_name in ("fusec", "cuTensorNet") if xp is not np and find_spec("cuquantum") else ():
                from_cold(first_result, contender_name, name)
            from_cold(one_hard_network, xp.__name__, name)


def first_result(contender_name, name):
    """The time of one call with the default settings, once the package has been imported."""
    import cupy

    if contender_name == "fusec":
        contract = partial(fusec.einsum, jit="background")
    else:
        from cuquantum.tensornet import contract
    subscripts, operands = HARD[name]()
    operands, start = list(map(cupy.asarray, operands)), time.perf_counter()
    contract(subscripts, *operands).device.synchronize()
    print(f"{name}: {contender_name}'s first result in {time.perf_counter() - start:.2f} s", flush=True)


def one_hard_network(library, name):
    """Each contender finds its own path. The peer is cotengra on a CPU, and cuTensorNet on a GPU if that is there."""
    xp = import_module(library)
    subscripts, operands = HARD[name]()
    operands, start = list(map(xp.asarray, operands)), time.perf_counter()
    functions = {"fusec": (plan := fusec.compile(subscripts).plan(*operands))}
    planned = time.perf_counter()
    if xp is not np and find_spec("cuquantum"):
        functions["cuTensorNet"] = tuned_network(subscripts, operands)
    else:
        import cotengra  # a first result is to include its import

        search = cotengra.HyperOptimizer(max_time=1, max_repeats=10_000, minimize="combo", parallel=False)
        tree = cotengra.einsum_tree(subscripts, *[each.shape for each in operands], optimize=search)
        cotengra.parallel.ProcessPoolHandler.shutdown()  # its trials start a pool, which would keep this process alive
        functions["cotengra"] = lambda *arrays: tree.contract(arrays)
    xp.testing.assert_allclose(*[function(*operands) for function in functions.values()], rtol=1e-3)
    times = alternating_us({name: contender(xp, function, operands) for name, function in functions.items()})
    ours, theirs = times.values()
    print(
        f"{name}: planned in {planned - start:.1f} s, {plan.flops:.1e} flops, {len(plan.kernels)} kernels; warm",
        *(f"{name} {time / 1e3:.3g} ms," for name, time in times.items()),
        f"{theirs / ours:.2f} times faster",
    )


def tuned_network(subscripts, operands):
    from cuquantum.tensornet import Network

    network = Network(subscripts, *operands, options={"blocking": "auto"})
    network.contract_path()
    network.autotune(iterations=5)
    return lambda *_: network.contract()


def layers(count, x, w):
    for _ in range(count):
        x = np.tanh(x @ w)
    return x


def unrolled(xp):
    for rows, columns in ((16, 16), (20_000, 32), (256, 256)):
        random = np.random.default_rng(0)
        operands = [xp.asarray(random.standard_normal((n, columns)) / columns**0.5) for n in (rows, columns)]
        plans = {count: fusec.fuse(partial(layers, count)).plan(*operands) for count in (11, 12, 33, 330)}
        times = alternating_us({count: contender(xp, plan, operands) for count, plan in plans.items()}, bursts=9)
        print(
            f"tanh(x @ w) on {rows} x {columns}, in µs a step:",
            ", ".join(f"{count} steps {time / count:.3g}" for count, time in times.items()),
        )


def limited(xp):
    """Fused, the network may fit without slices. Unfused, it cannot."""
    operands = list(xp.asarray(np.random.default_rng(0).random((4, *[8] * 6), np.float32)))
    for backend in ("auto", "library"):
        settings = {"no limit": {}, "16 MiB": {"memory_limit": "16 MiB"}, "min_slices=8": {"min_slices": 8}}
        plans = {name: fusec.compile(NETWORK, backend=backend, **own).plan(*operands) for name, own in settings.items()}
        for plan in plans.values():
            xp.testing.assert_allclose(plan(*operands), plans["no limit"](*operands), rtol=1e-4)
        times = alternating_us({name: contender(xp, plan, operands) for name, plan in plans.items()}, bursts=9)
        for name, plan in plans.items():
            print(
                f"{NETWORK}, backend {backend}, {name}: {plan.slices} slices, {plan.workspace_bytes / 2**20:.1f} MiB,"
                f" {times[name] / 1e3:.3g} ms, {times[name] / times['no limit']:.2f} times the unsliced"
            )


def streamed(xp):
    """The exchange chain over a host operand of eight times the memory limit. It needs a GPU."""
    if xp is np:
        return
    random = np.random.default_rng(0)
    for count, size, occupied in ((6144, 208, 46), (160, 1274, 400)):
        pageable, b = np.empty((count, size, size)), xp.asarray(random.random((size, occupied)))
        pageable[...] = random.random((size, size))
        pageable[:, 0, 0] = np.arange(count)
        pinned = import_module("cupyx").empty_pinned(pageable.shape)
        pinned[...] = pageable
        on_card, chain = xp.asarray(pinned), fusec.fuse(partial(exchange, np.einsum))
        plan = chain.with_options(device="cuda", memory_limit=pageable.nbytes // 8).plan(pageable, b)
        compute = partial(chain.plan(on_card, b), on_card, b)
        runs = {"compute": compute}
        for name, host in (("pageable", pageable), ("pinned", pinned)):
            xp.testing.assert_allclose(plan(host, b), compute(), rtol=1e-10)
            runs |= {f"{name} copy": partial(on_card.set, host), f"{name} call": partial(plan, host, b)}
        times = {name: least_ms(xp, run) for name, run in runs.items()}
        floor = max(times["pinned copy"], times["compute"])
        print(
            f"exchange over {pageable.shape}, {pageable.nbytes / 2**30:.1f} GiB in {plan.slices} slices:",
            *(f"{name} {time:.1f} ms," for name, time in times.items()),
            f"the calls take {times['pageable call'] / floor:.2f} and {times['pinned call'] / floor:.2f} times",
            "the larger of the pinned copy and the compute",
        )


def least_ms(xp, run):
    return min(burst_us(on_current_stream(run, xp), 1) for _ in range(3)) / 1e3


def ranks(xp):
    """Always on the CPU, with one thread a rank."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": folders, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run(["mpiexec", "-n", "2", sys.executable, "-m", "benchmarks.ranks"], env=environment, check=True)


def main():
    parts = {part.__name__: part for part in (large, hard, unrolled, limited, streamed, ranks)}
    parser = argparse.ArgumentParser("python -m benchmarks.networks", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts), help="default: all")
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](np if arguments.device == "cpu" else import_module("cupy"))


if __name__ == "__main__":
    main()
