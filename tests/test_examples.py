"""The examples run as documented."""

import numpy as np
import pytest

from examples import demo
from tests.kits.tiers_kit import in_the_background


@pytest.fixture(autouse=True)
def as_by_default():
    with in_the_background():
        yield


def test_the_demo_checks_and_times_every_chain(capsys):
    demo.main()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[3:7]]
    assert [row[0] for row in rows] == ["density", "potential", "exchange", "tensordot"]
    assert all(len(row) == 5 and min(map(float, row[1:])) > 0 for row in rows)


def test_the_water_dimer_agrees_with_pyscf():
    pytest.importorskip("pyscf")
    from examples import water_dimer

    results = water_dimer.compare("6-31g")
    assert len(results) == 5
    for name, (ours, theirs) in results.items():
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-10, err_msg=name)


@pytest.mark.parametrize("functional", ["lda", "pbe", "m06l"])
def test_the_exchange_correlation_step_agrees_with_pyscf(functional):
    pyscf = pytest.importorskip("pyscf")
    from examples.exchange_correlation import NumInt

    mol = pyscf.M(atom="O 0 0 0; H 0 0.8 0.6; H 0 -0.8 0.6; Ne 0 0 9", basis="6-31g", verbose=0)
    mf = mol.RKS(xc=functional)
    grids, dm = mf.grids.set(level=0).build(with_non0tab=True), mf.get_init_guess()
    for given in (dm, np.asarray(dm) - np.eye(mol.nao) / 1e6):  # the second has no orbitals, and negative occupations
        for ours, theirs in zip(*[each.nr_rks(mol, grids, functional, given) for each in (NumInt(), mf._numint)]):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-10)
