"""Seeded random functions that write to their arguments, and arguments that share memory in random ways."""

import random

import numpy as np

N = 4
MEMORY = 3 * N, 2 * N
"""The shape of the array of which all arguments are N x N views."""
_KEYS = {
    (N, N): ["[...]", ".T[...]", "[::-1]"],
    (2, N): ["[:2]", "[1:3]", "[2:]", "[::2]", "[p : p + 2]", "[q : q + 2]", ".T[1:3]", "[i]", ".T[i]"],
    (N,): ["[0]", "[-1]", "[:, 1]", "[p]", "[:, q]", "[2, ::-1]"],
    (2,): ["[0, :2]", "[1:3, 1]", "[p, q : q + 2]", "[1:3][1, 2:]", "[i, i[::-1]]", "[p, i]"],
}
_NAMES = "abc"


def source(seed):
    """The text of `f(a, b, c, p, q, i)`, where `p` and `q` are starts, and `i` has two subscripts."""
    rng = random.Random(seed)

    def view(shape, name=None):
        name = name or rng.choice(_NAMES)
        if shape == (N,) and rng.random() < 0.2:
            return f"np.einsum('ii->i', {name})[:]"
        return name + rng.choice(_KEYS[shape])

    def value(shape):
        first, second, square = view(shape), view(shape), view((N, N))
        product = f"{first} @ {square}" if shape[-1] == N else f"{first} * {second}"
        return rng.choice([first, "3", f"{first} - {second}", f"2 * {first}", f"{first} + {second}.sum()", product])

    lines, results = [], []
    for number in range(rng.randint(1, 4)):
        shape, name = rng.choice([*_KEYS]), rng.choice(_NAMES[:2])
        target = view(shape, name)
        forms = [
            f"{target} = 1 * ({value(shape)})",
            f"{target} {rng.choice('+-*')}= {value(shape)}",
            f"{target} += {value(shape)}",
            f"{target} = {rng.choice(['2 * ', '1 - '])}{target}",
            f"np.subtract({view(shape)}, {value(shape)}, out={target})",
            f"np.add.at({name}, i, 1 * ({value((2, N))}))",
            f"{name}[abs({name}) < 2] = 0",
            f"r{number} = 1 * ({value(shape)}) + {view(shape)}",
        ]
        lines.append(line := rng.choice(forms))
        results += [f"r{number}"] * line.startswith("r")
    results += [f"{view((N,))}.sum()"] * (rng.random() < 0.3)
    return "\n    ".join(["def f(a, b, c, p, q, i):", *lines, f"return [{', '.join(results)}]"])


def function(seed):
    exec(source(seed), namespace := {"np": np})
    return namespace["f"]


def views(memory, seed):
    """Three views of the memory. They lie apart, or are one array, or overlap, or interleave."""
    rng = random.Random(seed)
    if seed % 4 == 0:
        return [memory[row : row + N, :N] for row in range(0, 3 * N, N)]

    def view():
        row, column = rng.randrange(N + 2), rng.randrange(2)
        part = rng.choice([memory[row : row + N, column : column + N], memory[row : row + N, column::2]])
        return rng.choice([part, part, part.T, part[::-1]])

    chosen = [view(), view(), view()]
    return [rng.choice(chosen) for _ in chosen] if seed % 4 == 1 else chosen
