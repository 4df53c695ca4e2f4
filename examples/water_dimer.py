"""The contractions of a quantum-chemistry run on a water dimer, by fusec on PySCF's own arrays, beside PySCF's results.

python examples/water_dimer.py [basis]
"""

import sys

import numpy as np
from pyscf import dft, gto, lib, mp, scf

import fusec

# In angstroms.
ATOMS = """
O -1.551007 -0.114520  0.000000
H -1.934259  0.762503  0.000000
H -0.599677  0.040712  0.000000
O  1.350625  0.111469  0.000000
H  1.680398 -0.373741 -0.758561
H  1.680398 -0.373741  0.758561
"""
TOLERANCE = 1e-10


@fusec.fuse
def density_and_gradient(ao, dm):
    """`ao[x, g, p]` is orbital p at grid point g for x = 0, and its three derivatives after that."""
    half = fusec.einsum("gp,pq->gq", ao[0], dm)
    return fusec.einsum("gq,gq->g", half, ao[0]), 2 * fusec.einsum("gq,xgq->xg", half, ao[1:])


@fusec.fuse
def exchange_correlation_matrix(ao, weights, potential):
    """`potential[x, g]` is the functional's derivative by the density and by its gradient."""
    weighted = weights * potential
    scaled = 0.5 * weighted[0, :, None] * ao[0] + fusec.einsum("xg,xgq->gq", weighted[1:], ao[1:])
    half = fusec.einsum("gp,gq->pq", ao[0], scaled)
    return half + half.T


coulomb = fusec.compile("""
    fitted(P) +=! B(P, r, s) * dm(s, r)
    J(p, q) +=! fitted(P) * B(P, p, q)
""")


@fusec.fuse
def exchange(three_centre, occupied):
    half = fusec.contract("Ppq,qi->Ppi", three_centre, occupied)
    return fusec.contract("Ppi,Pqi->pq", half, half, 2.0)


@fusec.fuse
def mp2_energy(three_centre, occupied, virtual, occupied_energies, virtual_energies):
    b = fusec.einsum("Ppq,pi,qa->Pia", three_centre, occupied, virtual)
    g = fusec.einsum("Pia,Pjb->iajb", b, b)
    gap = occupied_energies[:, None] - virtual_energies
    amplitudes = g / (gap[:, :, None, None] + gap)
    return fusec.einsum("iajb,iajb->", amplitudes, 2 * g - g.transpose(0, 3, 2, 1))


def compare(basis):
    """fusec's value and PySCF's, by quantity."""
    molecule = gto.M(atom=ATOMS, basis=basis, verbose=0)
    field = scf.RHF(molecule).density_fit().run()
    dm, pairs = field.make_rdm1(), molecule.nelectron // 2
    occupied, virtual = field.mo_coeff[:, :pairs], field.mo_coeff[:, pairs:]
    energies = field.mo_energy[:pairs], field.mo_energy[pairs:]

    grids, integrator = dft.Grids(molecule), dft.numint.NumInt()
    grids.level = 1
    grids.build()
    ao = integrator.eval_ao(molecule, grids.coords, deriv=1)
    rho = np.vstack(density_and_gradient(ao, dm))
    potential = integrator.eval_xc_eff("pbe", rho, deriv=1)[1]

    three_centre = np.concatenate([lib.unpack_tril(block) for block in field.with_df.loop()])
    j, k = field.get_jk(molecule, dm)
    return {
        "density and gradient": (rho, integrator.eval_rho(molecule, ao, dm, xctype="GGA", hermi=1)),
        "exchange-correlation matrix": (
            exchange_correlation_matrix(ao, grids.weights, potential),
            integrator.nr_rks(molecule, grids, "pbe", dm)[2],
        ),
        "Coulomb matrix J": (coulomb(three_centre, dm), j),
        "exchange matrix K": (exchange(three_centre, occupied), k),
        "MP2 correlation energy": (mp2_energy(three_centre, occupied, virtual, *energies), mp.MP2(field).run().e_corr),
    }


def main(basis="6-31g"):
    differences = {name: np.abs(ours - theirs).max() for name, (ours, theirs) in compare(basis).items()}
    for name, difference in differences.items():
        print(f"{name:30} differs from PySCF's by at most {difference:.1e}")
    if not all(difference <= TOLERANCE for difference in differences.values()):
        sys.exit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
