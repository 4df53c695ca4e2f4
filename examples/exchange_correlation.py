"""The exchange-correlation step of a Kohn-Sham run, as a `NumInt` for PySCF and for GPU4PySCF.

python examples/exchange_correlation.py [functional]

    mf = pyscf.dft.RKS(mol, xc="b3lyp")
    mf._numint = NumInt()  # or, for GPU4PySCF's RKS, gpu_numint()

The grid comes in blocks, at each of which only some orbitals count. Two fused functions do all of a block's work: one
gathers the coefficients and gives the density, and the other adds the block's part to the matrix.
"""

import sys
from typing import Any, NamedTuple

import numpy as np
from pyscf import dft, gto

import fusec

COMPONENTS = {"LDA": 1, "GGA": 4, "MGGA": 5}
"""Those of the density: its value, its gradient, and the kinetic energy."""
# A block's orbitals are padded to a multiple of this, so that hundreds of blocks have only a few shapes.
PADDING = 32


@fusec.fuse
def store_density(rho, ao, chosen, orbitals, occupations):
    """`ao[x, p, g]` is the orbital `chosen[p]` at the point g for x = 0, and its three derivatives after that."""
    values = fusec.einsum("po,xpg->xog", orbitals[chosen], ao)
    rho[: len(ao)] = fusec.einsum("o,og,xog->xg", occupations, values[0], values)
    if len(rho) == COMPONENTS["MGGA"]:
        rho[4] = fusec.einsum("o,xog,xog->g", occupations, values[1:], values[1:])


@fusec.fuse
def add_potential(matrix, ao, chosen, potential):
    """Adds half of a block's terms. The other half is the transpose."""
    half = fusec.einsum("pg,qg->pq", ao[0], fusec.einsum("xg,xqg->qg", potential[: len(ao)], ao))
    if len(potential) == COMPONENTS["MGGA"]:
        half += fusec.einsum("xpg,xqg->pq", ao[1:], potential[4] * ao[1:])
    matrix[chosen[:, None], chosen] += half


class Block(NamedTuple):
    points: slice
    chosen: Any
    """The orbitals that count. Those of the padding come after all real ones, and have no coefficients."""
    ao: Any


def padded(chosen, nao):
    return np.concatenate([chosen, nao + np.arange(-len(chosen) % PADDING if len(chosen) else PADDING)])


def integrate(numint, xp, xc_code, batches, weights, orbitals, occupations):
    """The number of electrons, the energy and the matrix. The functional is evaluated once for each batch of blocks."""
    kind, nao = numint._xc_type(xc_code), len(orbitals)
    count = COMPONENTS[kind]
    orbitals = xp.ascontiguousarray(xp.concatenate([orbitals, xp.zeros((PADDING, len(occupations)))]))
    rho, potential = xp.empty((2, count, len(weights)))
    energy, matrix = xp.empty(len(weights)), xp.zeros((nao + PADDING, nao + PADDING))
    # The fused functions leave out the factors that come of the product rule and of the kinetic energy.
    of_density, of_potential = xp.asarray([[1, 2, 2, 2, 0.5], [0.5, 1, 1, 1, 0.25]])[:, :count, None]
    for batch in batches:
        for points, chosen, ao in batch:
            store_density(rho[:, points], ao, chosen, orbitals, occupations)
        span = slice(batch[0].points.start, batch[-1].points.stop)
        energy[span], derivatives = numint.eval_xc_eff(
            xc_code, rho[:, span] * of_density, deriv=1, xctype=kind, spin=0
        )[:2]
        xp.multiply(derivatives, of_potential * weights[span], out=potential[:, span])
        for points, chosen, ao in batch:
            add_potential(matrix, ao, chosen, potential[:, points])
    density = rho[0] * weights
    return float(density.sum()), float(density @ energy), (matrix + matrix.T)[:nao, :nao]


def natural_orbitals(xp, dm):
    """The occupied orbitals of a density matrix, and their occupations. An SCF's own matrices come with them."""
    if getattr(dm, "mo_coeff", None) is None:
        occupations, orbitals = xp.linalg.eigh(xp.asarray(dm))
    else:
        occupations, orbitals = xp.asarray(dm.mo_occ), xp.asarray(dm.mo_coeff)
    is_occupied = abs(occupations) > 1e-14
    return orbitals[:, is_occupied], occupations[is_occupied]


def is_supported(numint, xc_code, dm, hermi):
    return numint._xc_type(xc_code) in COMPONENTS and hermi == 1 and dm.ndim == 2 and dm.dtype == float


class NumInt(dft.numint.NumInt):
    block_points = 16 * dft.numint.BLKSIZE

    def nr_rks(self, mol, grids, xc_code, dms, relativity=0, hermi=1, max_memory=2000, verbose=None):
        if not is_supported(self, xc_code, np.asarray(dms), hermi):
            return super().nr_rks(mol, grids, xc_code, dms, relativity, hermi, max_memory, verbose)
        if grids.coords is None:
            grids.build(with_non0tab=True)
        batches = self._batches(mol, grids, int(self._xc_type(xc_code) != "LDA"))
        return integrate(self, np, xc_code, batches, grids.weights, *natural_orbitals(np, dms))

    def _batches(self, mol, grids, derivatives):
        """PySCF gives all orbitals, with zeros for those that it has screened out."""
        start = 0
        for ao, _, weights, _ in self.block_loop(mol, grids, mol.nao, derivatives, blksize=self.block_points):
            ao = ao.reshape(-1, len(weights), mol.nao).swapaxes(1, 2)
            chosen = padded(np.flatnonzero(ao.any(axis=(0, 2))), mol.nao)
            yield [Block(slice(start, start := start + len(weights)), chosen, ao.take(chosen, axis=1, mode="clip"))]


def gpu_numint():
    """The same for GPU4PySCF, on one GPU. It evaluates each orbital once, and keeps a batch of blocks meanwhile."""
    import cupy as cp
    from gpu4pyscf.dft import numint as stock

    class GpuNumInt(stock.NumInt):
        batch_elements = 1 << 28
        _screened = None, None, []

        def nr_rks(self, mol, grids, xc_code, dms, relativity=0, hermi=1, max_memory=2000, verbose=None):
            if not is_supported(self, xc_code, dms, hermi):
                return super().nr_rks(mol, grids, xc_code, dms, relativity, hermi, max_memory, verbose)
            if grids.coords is None:
                grids.build(sort_grids=True)
            if self.gdftopt is None:
                self.build(mol, grids.coords)
            orbitals, occupations = natural_orbitals(cp, dms)
            orbitals = self.gdftopt.sort_orbitals(orbitals, axis=[0])
            batches = self._batches(grids, int(self._xc_type(xc_code) != "LDA"))
            *totals, matrix = integrate(self, cp, xc_code, batches, cp.asarray(grids.weights), orbitals, occupations)
            return *totals, self.gdftopt.unsort_orbitals(matrix, axis=[0, 1], out=cp.empty(matrix.shape))

        def _blocks(self, grids):
            """The orbitals of each block stay the same through a run, so `fusec.index` checks them only once."""
            layout, size = self.gdftopt, stock.MIN_BLK_SIZE
            if self._screened[0] is not grids.coords or self._screened[1] is not layout:
                blocks = []
                for number, (_, own, shells, groups, offsets) in enumerate(grids.get_non0ao_idx(layout)):
                    points = slice(number * size, min((number + 1) * size, len(grids.coords)))
                    chosen = fusec.index(cp.asarray(padded(own.get(), layout._sorted_mol.nao)))
                    coords = cp.asarray(grids.coords[points], order="F")
                    blocks.append((points, chosen, coords, (len(chosen), shells, offsets, groups)))
                self._screened = grids.coords, layout, blocks
            return self._screened[2]

        def _batches(self, grids, derivatives):
            """The rows of the padding keep what the memory held, which is finite and so does no harm."""
            layout, blocks, count = self.gdftopt, self._blocks(grids), 1 + 3 * derivatives
            sizes = [count * len(chosen) * len(coords) for _, chosen, coords, _ in blocks]
            memory, batch, used = cp.zeros(max(min(sum(sizes), self.batch_elements), *sizes)), [], 0
            for (points, chosen, coords, screening), size in zip(blocks, sizes):
                if used + size > len(memory):
                    yield batch
                    batch, used = [], 0
                ao = memory[used : (used := used + size)].reshape(count, len(chosen), len(coords))
                self.eval_ao(
                    layout._sorted_mol,
                    coords,
                    derivatives,
                    out=ao,
                    gdftopt=layout,
                    transpose=False,
                    screening_info=screening,
                )
                batch.append(Block(points, chosen, ao))
            yield batch

    return GpuNumInt()


def main(functional="b3lyp"):
    mol = gto.M(atom="O 0 0 0.117; H 0 0.757 -0.469; H 0 -0.757 -0.469", basis="cc-pvdz", verbose=0)
    stock, ours = dft.RKS(mol, xc=functional), dft.RKS(mol, xc=functional)
    ours._numint = NumInt()
    print(f"{functional} energy of water: {ours.kernel():.10f} with fusec, {stock.kernel():.10f} with PySCF's own step")


if __name__ == "__main__":
    main(*sys.argv[1:])
