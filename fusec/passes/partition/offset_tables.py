"""Brings products of any rank and layout to one form, which finds its operands' elements in tables of offsets.

That is `out[b,n,m] = sum over k of left[left_b[b] + left_m[m] + left_k[k]] * right[right_b[b] + ...]`. A few kernels
then serve all the small steps of a network.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate
from math import prod
from operator import le, mul
from typing import NamedTuple

import numpy as np

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Expr, apply, cast, transform
from fusec.ir.graph import Gather, Graph, Index, Op, Read, Size, Tensor, View, indices_in, read
from fusec.ir.graph.products import Roles, product_operands, role_of
from fusec.passes.facts import NARROW_SPAN
from fusec.passes.partition.cutting import dense_view

ROLES = "bnmk"
OFFSET = DType.INT32
_ROLES_OF = {"left": "bmk", "right": "bnk"}
# Further rows and columns count as batches, which keeps the tables short.
_MOST_ROWS, _MOST_COLUMNS = 1024, 256


class Form(NamedTuple):
    """The extents that one kernel admits, and those that it is scheduled for, by its roles."""

    bounds: tuple[int, ...]
    typical: tuple[int, ...]
    roles: str = ROLES


# The first form that admits a step is taken.
_FORMS = (
    Form((16, 16, 64, 16), (2, 4, 16, 4)),
    Form((4096, 16, 16, 1 << 20), (2, 4, 8, 4096)),
    Form((4096, 16, 1 << 14, 16), (16, 8, 512, 8)),
    Form((4096, 1024, 1 << 14, 1 << 20), (8, 64, 256, 64)),
)
_COPY = Form((1 << 20, 1 << 14), (16, 1024), "bm")


class Tabulation(NamedTuple):
    """An Op's indices by their roles, each fastest first."""

    op: Op
    reads: Mapping[str, Read]
    roles: Roles
    extents: Mapping[str, int]
    form: Form

    @property
    def order(self) -> list[int]:
        """The axes of the result, fastest first."""
        return [self.op.free.index(index) for role in "mnb" for index in self.roles.get(role, ())]

    @property
    def body(self) -> Expr:
        """The expression, which gathers from the tensors "left" and "right". A copy has only the first."""
        if self.form is _COPY:
            return _gathering(self.op.body, "left", self.form)
        left, right = self.op.body.children
        if _read_in(left) != self.reads["left"]:
            left, right = right, left
        return apply("multiply", _gathering(left, "left", self.form), _gathering(right, "right", self.form))

    def tables(self, side: str, whole: Graph) -> tuple[dict[str, np.ndarray], int, int]:
        """One operand's tables by name, the element that they count from, and the number of elements that they span."""
        access = self.reads[side]
        strides = [stride // access.dtype.itemsize for stride in whole.views[access.tensor.name].strides]
        first, tables = sum(at.offset * stride for at, stride in zip(access.subscripts, strides)), {}
        for role in _roles_of(side, self.form):
            table = np.zeros(1, np.int64)
            for index in self.roles[role]:
                step = sum(map(mul, access.factors(index), strides))
                table = np.add.outer(step * np.arange(whole.extents[index.size]), table).ravel()
            least = int(table.min())
            first += least
            tables[f"{side}_{role}"] = (table - least).astype(OFFSET.numpy)
        return tables, first, 1 + sum(int(table.max()) for table in tables.values())


def is_plain_product(op: Op) -> bool:
    """Whether `op` multiplies two elements, which may be converted or conjugated first."""
    operands = product_operands(op)
    return operands is not None and all(map(_read_in, operands))


def tabulation_of(op: Op, whole: Graph) -> Tabulation | None:
    """The Tabulation of a plain product whose operands have views, or None if no form admits it."""

    def volume(indices: Sequence[Index]) -> int:
        return prod(whole.extents[index.size] for index in indices)

    reads = [each for each in map(_read_in, op.body.children) if each]
    left, right = sorted(reads, key=lambda each: -volume(indices_in(each)))
    if not all(_is_regular(each.tensor, whole) for each in reads) or not _is_narrow(op.out, volume(op.free)):
        return None
    walked = list(dict.fromkeys([*_by_stride(left, whole), *_by_stride(right, whole), *op.free, *op.summed]))
    roles: Roles = {role: [] for role in ROLES}
    in_left, in_right = indices_in(left), indices_in(right)
    for index in walked:
        role = role_of(index, op.summed, in_left, in_right)
        is_full = role in "mn" and volume([*roles[role], index]) > (_MOST_ROWS if role == "m" else _MOST_COLUMNS)
        roles["b" if is_full and roles[role] else role].append(index)
    extents = {role: volume(indices) for role, indices in roles.items()}
    form = next((form for form in _FORMS if all(map(le, extents.values(), form.bounds))), None)
    return form and Tabulation(op, {"left": left, "right": right}, roles, extents, form)


def tabulated_copy(op: Op, order: Sequence[int], whole: Graph) -> Tabulation | None:
    """The Tabulation of a copy whose result has its axes in this order, fastest first."""
    assert isinstance(op.body, Read)
    indices = [op.free[axis] for axis in order]
    volumes = list(accumulate([whole.extents[index.size] for index in indices], mul))
    rows = max(1, bisect_right(volumes, _MOST_ROWS))
    extents = {"b": volumes[-1] // volumes[rows - 1], "m": volumes[rows - 1]}
    is_admitted = all(map(le, extents.values(), _COPY.bounds))
    roles = {"b": indices[rows:], "m": indices[:rows]}
    return Tabulation(op, {"left": op.body}, roles, extents, _COPY) if is_admitted else None


def tabulated(body: Expr, extents: Mapping[Size, int]) -> Graph:
    """The Graph of a Tabulation's body. Its sizes are its form's roles, and its operands' names."""
    free, summed = (tuple([Index(role, role) for role in roles if role in extents]) for roles in ("bnm", "k"))
    op = Op(Tensor("result", body.dtype, tuple([index.size for index in free])), free, body, summed)
    views = {tensor.name: View((tensor.dtype.itemsize,), tensor.dtype.real.itemsize) for tensor in op.operands}
    views["result"] = dense_view(op.out, range(len(free))[::-1], extents)
    return Graph(tuple(op.operands), (op,), (op.out,), extents, {}, views)


def _read_in(factor: Expr) -> Read | None:
    while isinstance(factor, Apply) and len(factor.arguments) == 1:
        factor = factor.arguments[0]
    return factor if isinstance(factor, Read) else None


def _roles_of(side: str, form: Form) -> list[str]:
    return [role for role in _ROLES_OF[side] if role in form.roles]


def _gathering(factor: Expr, side: str, form: Form) -> Expr:
    tables = [read(Tensor(f"{side}_{role}", OFFSET, (role,)), Index(role, role)) for role in _roles_of(side, form)]
    offset = reduce(lambda total, each: apply("add", total, each), [cast(each, DType.INT64) for each in tables])

    def rule(node: Expr) -> Expr:
        return Gather(Tensor(side, node.dtype, (side,)), (offset,)) if isinstance(node, Read) else node

    return transform(factor, rule)


def _by_stride(access: Read, whole: Graph) -> list[Index]:
    axes = sorted(zip(whole.views[access.tensor.name].strides, access.subscripts), key=lambda axis: abs(axis[0]))
    return [index for _, at in axes for index, _ in at.terms]


def _is_regular(tensor: Tensor, whole: Graph) -> bool:
    (strides, alignment, swapped, *_), itemsize = whole.views[tensor.name], tensor.dtype.itemsize
    span = sum(abs(stride) * extent for stride, extent in zip(strides, whole.shape(tensor))) // itemsize
    is_aligned = not alignment % tensor.dtype.real.itemsize and not any(stride % itemsize for stride in strides)
    return is_aligned and not swapped and _is_narrow(tensor, span)


def _is_narrow(tensor: Tensor, span: int) -> bool:
    """Whether offsets of 32 bits reach so many elements. The kernels count the parts of complex ones."""
    return span * tensor.dtype.itemsize // tensor.dtype.real.itemsize <= NARROW_SPAN
