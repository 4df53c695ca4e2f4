"""Scans, positions of extremes, counts, statistics and distances."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from fusec.frontend.casting import as_dtype
from fusec.frontend.rules import rules
from fusec.frontend.source import DIFFERENTIATING
from fusec.frontend.tracing.operations import creation, indexing, scans, views
from fusec.frontend.tracing.operations.creation import array_of, astype
from fusec.frontend.tracing.operations.torch import functions as torch_functions
from fusec.frontend.tracing.operations.torch.aten.kernels import KERNELS, Tensor, kernel, require, rounded_once, where
from fusec.frontend.tracing.operations.torch.aten.subscripting import gather
from fusec.ir.dtypes import DType


def _scan(reducer: str, x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    total = rules().total(x.ir_dtype) if dtype is None else as_dtype(dtype)
    return scans.scan(reducer, x if x.ndim else x[None], dim, total).reshape(x.shape)


def _running_extreme(reducer: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Each extreme comes from its last place so far, which so gets the whole gradient."""
    if not x.ndim:
        return x.clone(), x.new_zeros((), dtype=DType.INT64)
    is_record = (x == scans.scan(reducer, x, dim)) | x.isnan()
    places = scans.scan("maximum", where(is_record, creation.positions(x.shape, dim), 0), dim)
    return gather(x, dim, places, is_checked=False), places


def _first_extreme(reducer: str, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return scans.first_extreme(reducer, x, dim, keepdims=keepdim)


for _short, _reducer in (("max", "maximum"), ("min", "minimum")):
    KERNELS[f"cum{_short}"] = partial(_running_extreme, _reducer)
    KERNELS[f"arg{_short}"] = partial(_first_extreme, _reducer)
for _name, _reducer in (("cumsum", "add"), ("cumprod", "multiply"), ("logcumsumexp", "logaddexp")):
    KERNELS[_name] = partial(_scan, _reducer)


@kernel()
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim), x.amax(dim, keepdim)


@kernel()
def nansum(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return x.masked_fill(x.isnan(), 0).sum(dim, keepdim, dtype=dtype)


@kernel()
def count_nonzero(x: Tensor, dim: Any = None) -> Tensor:
    return (x != 0).sum(dim)


def _with_mean(
    name: str, x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    spread = getattr(x, name)(dim, unbiased, keepdim, **kwargs)
    return spread, x.mean(None if isinstance(dim, bool) else dim, keepdim)


KERNELS |= {f"{name}_mean": partial(_with_mean, name) for name in ("var", "std")}


@kernel()
def cov(x: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None) -> Tensor:
    """PyTorch's own form branches on values, to warn."""
    require(x.ndim <= 2, f"cov takes at most a matrix, not the shape {x.shape}")
    rows = astype(x if x.ndim == 2 else x.view(1, -1), rules().inexact(x.ir_dtype), copy=False)
    given = [each for each in (fweights, aweights) if each is not None]
    weights = math.prod(given, start=rows.real.new_ones(rows.shape[1]))
    total = weights.sum()
    centred = rows - (rows * weights).sum(1, True) / total
    freedom = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    return (centred @ (centred * weights).mH / freedom.clamp(min=0)).squeeze()


@kernel("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """A row of minus infinities gives zeros."""
    is_empty = (x == -math.inf).all(dim, True)
    return x.masked_fill(is_empty, 0).softmax(dim, dtype).masked_fill(is_empty, 0)


@kernel()
def norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return torch_functions.vector_norm(x, 2 if p is None else p, dim, keepdim, dtype=dtype)


@kernel()
@rounded_once
def renorm(x: Tensor, p: float, dim: int, largest: float) -> Tensor:
    require(x.ndim > 1 and p > 0 and largest >= 0, "renorm takes at least a matrix, p > 0 and maxnorm >= 0")
    norms = norm(x, p, [axis for axis in range(x.ndim) if axis != views.axis_number(dim, x.ndim)], True)
    return x * where(norms > largest, largest / (norms + 1e-7), 1)


def _distances(differences: Tensor, p: float) -> Tensor:
    """Where the largest differences tie, each gets the whole gradient."""
    if p != math.inf or not DIFFERENTIATING.get():
        return norm(differences, p, -1)
    sizes = differences.abs()
    largest = sizes.detach().amax(-1, True)
    return largest.squeeze(-1) + where(sizes == largest, sizes - largest, 0).sum(-1)


@kernel()
@rounded_once
def cdist(a: Tensor, b: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """The differences are never stored, so there is no need for the less accurate way through a product."""
    require(min(a.ndim, b.ndim) > 1 and a.shape[-1] == b.shape[-1], f"no cdist of the shapes {a.shape} and {b.shape}")
    return _distances(a.unsqueeze(-2) - b.unsqueeze(-3), p)


@kernel("_pdist_forward")
@rounded_once
def pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = np.triu_indices(len(x), 1)
    return _distances(indexing.take(x, first, 0).sub(indexing.take(x, second, 0)), p)


@kernel()
def isin(elements: Any, tested: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    among = tested.flatten() if hasattr(tested, "shape") else tested
    is_found = array_of(elements).unsqueeze(-1).eq(among).any(-1)
    return ~is_found if invert else is_found


@kernel()
def searchsorted(
    bounds: Tensor, x: Any, *, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Tensor:
    """Counts the bounds before each value, so their order does not matter. NaN comes last."""
    values = x.unsqueeze(-1) if hasattr(x, "shape") else x
    rows = bounds if bounds.ndim == 1 else bounds.unsqueeze(-2)
    is_after = rows > values if right or side == "right" else rows >= values
    is_after = is_after | (rows.isnan() & (values == values))
    return astype((~is_after).sum(-1), DType.INT32 if out_int32 else DType.INT64, copy=False)


@kernel()
def bucketize(x: Any, bounds: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    require(bounds.ndim == 1, "bucketize takes a vector of boundaries")
    return searchsorted(bounds, x, out_int32=out_int32, right=right)
