"""Contracts one network on all ranks of an MPI job:  mpiexec -n 4 python examples/distributed_network.py"""

import argparse
import sys
import time

import numpy as np
import opt_einsum
from mpi4py import MPI

import fusec

NETWORK = "abcdef,bgheij,magfik,lchdjm->kl"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extent", type=int, default=8, help="of each index; default: 8")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    parser.add_argument("--memory-limit", help="for each rank's temporaries, such as '16 MiB'")
    arguments, comm = parser.parse_args(), MPI.COMM_WORLD

    shape = (4, *[arguments.extent] * 6)
    data = np.random.default_rng(0).random(shape, np.float32) if comm.rank == 0 else np.empty(shape, np.float32)
    comm.Bcast(data)
    operands, fetch = list(data), np.asarray
    if arguments.device == "cuda":
        import cupy

        cupy.cuda.Device(comm.Split_type(MPI.COMM_TYPE_SHARED).rank % cupy.cuda.runtime.getDeviceCount()).use()
        operands, fetch = list(cupy.asarray(data)), cupy.asnumpy

    plan = fusec.compile(NETWORK, comm=comm, memory_limit=arguments.memory_limit).plan(*operands)
    times = []
    for _ in range(5):
        comm.Barrier()
        start = time.perf_counter()
        result = fetch(plan(*operands))
        times.append(time.perf_counter() - start)

    if comm.rank == 0:
        seconds, own_slices = min(times), -(-plan.slices // comm.size)
        print(f"{plan.slices} slices on {comm.size} ranks: {seconds / own_slices * 1e3:.3g} ms a slice,", end=" ")
        print(f"{plan.flops / seconds / 1e9:.1f} GFLOP/s in all")
        error = np.abs(result / opt_einsum.contract(NETWORK, *data.astype(np.float64)) - 1).max()
        print(f"the result is {'right' if error < 1e-4 else 'wrong'}: its largest relative error is {error:.1e}")
        sys.exit(not error < 1e-4)


if __name__ == "__main__":
    main()
