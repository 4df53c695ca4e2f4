"""What the threads of a warp do together. Arrays have a row for each thread of the block."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from fusec.ir.lanes import MatrixLoad
from fusec.ir.target import Atom, Fragment


def multiply_add(atom: Atom, c: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The new `c`, from each thread's elements of the three operands."""
    return add_product(atom, c, as_matrices(a, atom, atom.a, "bmk"), as_matrices(b, atom, atom.b, "bkn"))


def as_matrices(elements: np.ndarray, atom: Atom, fragment: Fragment, roles: str) -> np.ndarray:
    """Each warp's operand, or each warpgroup's, from its threads' elements."""
    _, order, shape = _places(atom, fragment, roles)
    return elements.reshape(-1, order.size)[:, order].reshape(-1, *shape)


def add_product(atom: Atom, c: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The new `c`, from each thread's elements of it, and from whole matrices."""
    a, b = (rounded(np.ascontiguousarray(each, c.dtype), atom.operand_bits) for each in (a, b))
    # Like the hardware, and unlike BLAS, einsum rounds a sum alike wherever in the matrix it lies.
    total = as_matrices(c, atom, atom.c, "bmn") + np.einsum("wbmk,wbkn->wbmn", a, b)
    places, _, _ = _places(atom, atom.c, "bmn")
    return total.reshape(-1, places.size)[:, places].reshape(c.shape)


def matrix_elements(load: MatrixLoad, threads: int) -> tuple[np.ndarray, np.ndarray]:
    """For each element that a thread gets: the thread that names its row, and its column."""
    per_word = 4 // load.source.buffer.dtype.itemsize
    warp, row, word, matrix, part = np.indices((threads // 32, 8, 4, load.matrices, per_word)).reshape(5, threads, -1)
    column = word * per_word + part
    if load.transposed:
        row, column = column, row
    return 32 * warp + 8 * matrix + row, column


def rounded(values: np.ndarray, leading_bits: int | None) -> np.ndarray:
    """Rounds to so many leading bits, to nearest with ties away from zero."""
    if leading_bits is None:
        return values
    bits, dropped = values.view(f"u{values.itemsize}"), 8 * values.itemsize - leading_bits
    return np.where(np.isnan(values), values, (bits + (1 << dropped - 1) >> dropped << dropped).view(values.dtype))


@cache
def _places(atom: Atom, fragment: Fragment, roles: str) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Where a warp's elements, lane after lane, lie in the operand's row-major matrix; the inverse; and the shape."""
    sizes = dict(atom.digits)
    in_matrix = [name for role in roles for name in reversed(sizes) if name[0] == role]
    in_warp = (*fragment.vector, *fragment.registers, *fragment.lanes)[::-1]
    shape = [math.prod(sizes[name] for name in sizes if name[0] == role) for role in roles]
    places = np.arange(math.prod(shape)).reshape([sizes[name] for name in in_matrix])
    places = places.transpose([in_matrix.index(name) for name in in_warp]).ravel()
    return places, np.argsort(places), shape


def ballot(conditions: np.ndarray) -> np.ndarray:
    """Each thread's word, for a column of their conditions."""
    words = np.packbits(conditions.ravel(), bitorder="little").view(np.uint32)
    return np.repeat(words, 32)[:, None]


def bit_count(words: np.ndarray) -> np.ndarray:
    return (words[..., None] >> np.arange(32, dtype=np.uint32) & 1).sum(-1, np.int32)
