"""Networks in the form of a grid."""

import numpy as np
import opt_einsum


def lattice(rows, columns, bonds=(2, 3, 4), seed=0, dtype=np.float64, open_axes=2):
    """The subscripts and operands of a grid of tensors, of which the first few have an open axis."""
    random, terms, extents = np.random.default_rng(seed), [[] for _ in range(rows * columns)], {}

    def bond(*sites):
        extents[label := opt_einsum.get_symbol(len(extents))] = int(random.choice(bonds))
        for site in sites:
            terms[site].insert(random.integers(len(terms[site]) + 1), label)
        return label

    for site in range(rows * columns):
        if (site + 1) % columns:
            bond(site, site + 1)
        if site + columns < rows * columns:
            bond(site, site + columns)
    output = "".join(bond(site) for site in range(open_axes))
    operands = []
    for term in terms:
        real, imaginary = random.uniform(0.1, 0.6, (2, *(extents[label] for label in term)))
        values = real + 0.3j * imaginary if np.dtype(dtype).kind == "c" else real
        operands.append((3 * values / values.size**0.5).astype(dtype))
    return f"{','.join(map(''.join, terms))}->{output}", operands
