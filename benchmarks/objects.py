"""Functions that read real objects: PySCF's coupled-cluster step, and a warm call that reads many attributes."""

import argparse
import inspect
import re
import time
from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import opt_einsum

import fusec
from benchmarks.cpu import least_us
from fusec.benchmarking.timing import alternating_us, on_current_stream

WATER = "O 0 0 0; H 0 -0.757 0.587; H 0 0.757 0.587"
ATTRIBUTES = 20
ORBITALS = {"o": 20, "v": 120, "n": 140}


def amplitudes(basis):
    """The arguments of `update_amps` for water, after one step, so that no amplitude is zero."""
    from pyscf import gto
    from pyscf.cc import rccsd

    solver = rccsd.RCCSD(gto.M(atom=WATER, basis=basis, verbose=0).RHF().run())
    eris = solver.ao2mo()
    return solver, *solver.update_amps(*solver.init_amps(eris)[1:], eris), eris


def update_amps_source():
    from pyscf.cc import rccsd

    return re.sub(r"\[np.diag_indices\(\w+\)\] -= (\w+)", r" -= np.diag(\1)", inspect.getsource(rccsd.update_amps))


@contextmanager
def fused_update_amps():
    """PySCF's own function, with its updates of diagonals written as subtractions, and `lib.einsum` as NumPy's.

    `lib.direct_sum` is made of NumPy's functions, so it traces as it is.
    """
    from pyscf import lib
    from pyscf.cc import rccsd

    exec(update_amps_source(), scope := dict(vars(rccsd)))
    with mock.patch.object(lib, "einsum", np.einsum):
        yield fusec.fuse(scope["update_amps"])


def coupled_cluster():
    from pyscf.cc import rccsd

    arguments = amplitudes("cc-pvdz")
    stock = partial(rccsd.update_amps, *arguments)
    want, theirs = stock(), least_us(stock, calls=5)
    with fused_update_amps() as fused:
        fused.plan(*arguments)
        for pair in zip(fused(*arguments), want):
            np.testing.assert_allclose(*pair, atol=1e-12)
        fusec.wait()
        ours = least_us(partial(fused, *arguments), calls=5)
    print(
        f"update_amps on water/cc-pVDZ: {ours / 1e3:.2f} ms, {theirs / ours:.1f} times faster than {theirs / 1e3:.2f}"
    )


def update_amps_on(xp, einsum):
    """PySCF's function and its helpers, with another array library and another einsum."""
    from pyscf.cc import rccsd, rintermediates

    def executed(text, **names):
        module = ModuleType("ported")
        exec(re.sub(r"\b(np|lib)\.einsum", "einsum", text), vars(module))
        vars(module).update(np=xp, einsum=einsum, **names)
        return module

    text = update_amps_source().replace("lib.direct_sum('ia,jb->ijab',eia,eia)", "eia[:, None, :, None] + eia[:, None]")
    return executed(text, imd=executed(inspect.getsource(rintermediates)), ccsd=rccsd.ccsd).update_amps


def made_up_amplitudes(xp):
    from pyscf.cc import rccsd

    def random(axes):
        return xp.random.random([ORBITALS[axis] for axis in axes]) / 10

    eris = rccsd._ChemistsERIs()
    vars(eris).update({name: random(name) for name in ("oooo", "ovoo", "ovov", "oovv", "ovvo", "ovvv", "vvvv")})
    eris.fock, eris.mo_energy = random("nn"), xp.arange(float(ORBITALS["n"]))
    return SimpleNamespace(level_shift=0.0, cc2=False), random("ov"), random("oovv"), eris


class PairwiseEinsum:
    """Each einsum's path, and a step for each of its pairs, are made once."""

    def __init__(self, make_step):
        self._make_step, self._steps = make_step, {}

    def __call__(self, subscripts, *operands):
        key = subscripts, *[(each.shape, each.strides) for each in operands]
        if key not in self._steps:
            pairs = opt_einsum.contract_path(subscripts, *[each.shape for each in operands], shapes=True)[1]
            self._steps[key] = [(places, self._make_step(text)) for places, _, text, *_ in pairs.contraction_list]
        left = list(operands)
        for places, step in self._steps[key]:
            left.append(step(*[left.pop(place) for place in places]))
        return left[0]


def coupled_cluster_on_a_gpu():
    import cupy

    from fusec.benchmarking.cutensor import PlannedStep

    arguments, start = made_up_amplitudes(cupy), time.perf_counter()
    plan = fusec.fuse(update_amps_on(np, np.einsum)).plan(*arguments)
    seconds = time.perf_counter() - start
    calls = {"fusec": plan, "CuPy with cuTENSOR": update_amps_on(cupy, PairwiseEinsum(PlannedStep))}
    for pair in zip(*[call(*arguments) for call in calls.values()]):
        cupy.testing.assert_allclose(*pair, rtol=1e-8, atol=1e-9)
    contenders = {name: on_current_stream(partial(call, *arguments), cupy) for name, call in calls.items()}
    ours, theirs = alternating_us(contenders).values()
    print(
        f"update_amps on {ORBITALS['o']} + {ORBITALS['v']} orbitals: planned in {seconds:.1f} s; {ours / 1e3:.1f} ms,"
        f" {theirs / ours:.2f} times faster than {theirs / 1e3:.1f} on CuPy with cuTENSOR"
    )


def attributes():
    arrays = {f"w{number}": np.full(4, float(number)) for number in range(ATTRIBUTES)}
    names, holder = [*arrays], SimpleNamespace(**arrays)
    scope = {"captured": holder}
    calls = {
        "arguments": (f"lambda {', '.join(names)}: {' + '.join(names)}", [*arrays.values()]),
        "attributes of an argument": (f"lambda given: given.{' + given.'.join(names)}", [holder]),
        "attributes of a global": (f"lambda: captured.{' + captured.'.join(names)}", []),
    }
    for title, (text, arguments) in calls.items():
        call = partial(fusec.fuse(eval(text, scope), jit="wait"), *arguments)
        np.testing.assert_array_equal(call(), sum(arrays.values()))
        print(f"a warm sum of {ATTRIBUTES} {title}: {least_us(call):.1f} µs")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.objects", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    if parser.parse_args().device == "cuda":
        coupled_cluster_on_a_gpu()
    else:
        attributes()
        coupled_cluster()


if __name__ == "__main__":
    main()
