"""The inversion of a Scatter's keys: a table that lists the terms of each row of its result.

A *row* is all the elements that the same terms go to. Terms and rows are both numbered in C order. The table holds
int32 numbers, in three parts:

| part | length | holds |
|---|---|---|
| starts | rows + 1 | where each row's terms begin in the table, and where the last row's end |
| order | terms | the terms, row by row and each row's in order. Those that are lost come last |
| pieces | 2 for each piece | where a piece begins in the table, and its number of terms |

A row's first `piece_length` terms are its *head*. Its others, which few rows have, are summed in *pieces*, so that no
row holds up the device. Piece `q` is what lies past a head in the `q`th stretch of `piece_length` terms of the order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusec.errors import FusecValueError
from fusec.ir.graph import Affine, Graph, Index, Op, Position, Scatter, Tensor, indices_in, read

_SHORTEST_PIECE = 64
_LONGEST_TABLE = 2**31 - 2**20


class TableShape(NamedTuple):
    rows: int
    terms: int
    piece_length: int

    @staticmethod
    def of(rows: int, terms: int) -> TableShape:
        """A piece has about the square root of all terms, so that a row has neither long pieces nor many."""
        length = _SHORTEST_PIECE
        while 4 * length * length < terms:
            length *= 2
        shape = TableShape(rows, terms, length)
        if shape.length > _LONGEST_TABLE:
            raise FusecValueError("a scatter may have at most 2**31 terms and rows together: call it on parts of them")
        return shape

    @property
    def pieces(self) -> int:
        return (self.terms + self.piece_length - 1) // self.piece_length if self.terms > self.piece_length else 0

    @property
    def order_at(self) -> int:
        return self.rows + 1

    @property
    def pieces_at(self) -> int:
        return self.order_at + self.terms

    @property
    def length(self) -> int:
        return self.pieces_at + 2 * self.pieces


def inverted(rows_of_terms: np.ndarray, shape: TableShape) -> np.ndarray:
    """The table for these rows, one for each term. A term that is lost has the row after the last."""
    order = np.argsort(rows_of_terms, kind="stable")
    rows = rows_of_terms[order]
    starts = np.searchsorted(rows, np.arange(shape.rows + 1))
    stretches = np.arange(shape.pieces) * shape.piece_length
    row = rows[stretches]
    begin = np.maximum(stretches, starts[row] + shape.piece_length)
    end = np.minimum(stretches + shape.piece_length, starts[np.minimum(row + 1, shape.rows)])
    pieces = np.stack([begin + shape.order_at, np.maximum(end - begin, 0)], axis=1)
    return np.concatenate([starts + shape.order_at, order, pieces.ravel()]).astype(np.int32)


def key_indices(op: Op) -> list[Index]:
    """The indices that number a Scatter's terms: all that its keys depend on."""
    assert isinstance(op.body, Scatter)
    return list(dict.fromkeys(index for key in op.body.keys for index in indices_in(key)))


def with_table(op: Op, table: Tensor, indices: Sequence[Index], graph: Graph) -> Op:
    """A Scatter's Op with its `inverse`: a table whose terms are numbered by these indices."""
    assert isinstance(op.body, Scatter)
    serial = Affine()
    for index in indices:
        serial = serial * graph.extents[index.size] + index
    return replace(op, body=replace(op.body, inverse=(read(table, 0), Position(serial))))


def without_tables(graph: Graph) -> Graph:
    """A table lists all terms. Where those may be divided among slices or ranks, each part must invert its own."""
    ops = [replace(op, body=replace(op.body, inverse=())) if isinstance(op.body, Scatter) else op for op in graph.ops]
    return replace(graph, ops=tuple(ops))
