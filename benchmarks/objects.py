"""Functions that read real objects: PySCF's coupled-cluster step, and a warm call that reads many attributes."""

import inspect
import re
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np

import fusec
from benchmarks.cpu import least_us

WATER = "O 0 0 0; H 0 -0.757 0.587; H 0 0.757 0.587"
ATTRIBUTES = 20


def amplitudes(basis):
    """The arguments of `update_amps` for water, after one step, so that no amplitude is zero."""
    from pyscf import gto
    from pyscf.cc import rccsd

    solver = rccsd.RCCSD(gto.M(atom=WATER, basis=basis, verbose=0).RHF().run())
    eris = solver.ao2mo()
    return solver, *solver.update_amps(*solver.init_amps(eris)[1:], eris), eris


@contextmanager
def fused_update_amps():
    """PySCF's own function, with its updates of diagonals written as subtractions, and `lib.einsum` as NumPy's.

    `lib.direct_sum` is made of NumPy's functions, so it traces as it is.
    """
    from pyscf import lib
    from pyscf.cc import rccsd

    text = re.sub(r"\[np.diag_indices\(\w+\)\] -= (\w+)", r" -= np.diag(\1)", inspect.getsource(rccsd.update_amps))
    exec(text, scope := dict(vars(rccsd)))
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
    attributes()
    coupled_cluster()


if __name__ == "__main__":
    main()
