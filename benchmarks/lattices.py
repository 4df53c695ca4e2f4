"""Networks to contract: grids, quantum circuits and random graphs. Each is its subscripts and its operands."""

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


def circuit(side, depth, seed=0):
    """An amplitude in complex64: random gates on pairs of qubits, in four patterns, on a square of qubits."""
    random, count = np.random.default_rng(seed), side * side
    wires, terms = list(range(count)), [[qubit] for qubit in range(count)]
    for layer in range(depth):
        for row, column in np.ndindex(side, side):
            down, along = layer % 2, (row, column)[1 - layer % 2]
            if along % 2 == layer // 2 % 2 and along + 1 < side:
                first, second = row * side + column, (row + down) * side + column + 1 - down
                terms.append([wires[first], wires[second], count, count + 1])
                wires[first], wires[second], count = count, count + 1, count + 2
    terms += [[wire] for wire in wires]
    parts = [0.45 * random.standard_normal((2, *[2] * len(term))) for term in terms]
    subscripts = ",".join("".join(map(opt_einsum.get_symbol, term)) for term in terms)
    return f"{subscripts}->", [(real + 1j * imaginary).astype(np.complex64) for real, imaginary in parts]


def random_graph(tensors, degree, bond, seed=1):
    from opt_einsum.testing import rand_equation  # which imports pytest

    subscripts, shapes = rand_equation(tensors, degree, d_min=bond, d_max=bond, seed=seed)
    return subscripts, [np.random.default_rng(seed).random(shape) * 2 / bond ** (degree / 2) for shape in shapes]
