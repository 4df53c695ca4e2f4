"""Expressions in `x` and `y` for NumPy's and SciPy's long tail, and for the keywords of the common functions."""

import re

import numpy as np
import scipy.special

from tests.kits.eager_cases import lines

ELEMENTWISE = lines("""
np.modf(x); np.frexp(x); np.divmod(x, y); np.spacing(x); np.bitwise_count(x); np.logaddexp2(x, y)
np.ldexp(x, 3); np.ldexp(x, [-3000, -1080, -1074, -150, -20, 0, 140, 1030, 2090]); np.bitwise_invert(x)
np.bitwise_not(x); np.bitwise_left_shift(x, y); np.bitwise_right_shift(x, y); np.fix(x); np.angle(x, deg=True)
np.isclose(x, y); np.isclose(x, y, 0.5, 1, equal_nan=True); np.nan_to_num(x); np.nan_to_num(x, nan=3, neginf=-4)
np.isreal(x); np.iscomplex(x); np.isneginf(x); np.isposinf(x); np.select([x == 1, x == y], [y, 3], x)
np.less(x, y, dtype=bool); np.absolute(x, dtype="f8"); np.add(x, y, order="C", subok=False)
special.xlogy(x, y); special.xlog1py(x, y); special.entr(x); special.kl_div(x, y)
special.logit(x); special.log_expit(x); special.ndtr(x); special.log_ndtr(x); special.ndtri(x); special.exprel(x)
np.i0(x % 8); special.huber(x, y); special.exp10(x); special.psi(x) + 9; special.i0e(x); special.i1e(x)
""")

ARRAYS = lines("""
x.sum(0, None, None, True); x.sum(-1, where=y != 0, initial=2); np.prod(x, where=y != 1, initial=2)
x.max(0, where=y != 0, initial=1); np.min(x, initial=1); x.max(0, None, True); x.any(0, where=y != 0)
np.all(x, where=y != 0); x.mean(0, where=y != 0); np.var(x, 0, where=y != 0, ddof=1); np.std(x, correction=1)
x.real.var(0, "f8"); x.std(0, None, None, 1, True); np.var(x, 0, mean=x.mean(0, keepdims=True)); np.size(x, 0); x.nbytes
x.sum(0, None, np.zeros(x.shape[1:], "c16")); np.dot(x, y, np.zeros_like(x)); np.clip(x, 0, 1, x.copy())
np.add(x, 0.5, out=np.zeros(x.shape, "i4"), casting="unsafe"); np.matmul(x, y, dtype="c16")
np.arange(3).clip(x, 9); np.clip(x, 0, 1, dtype="f8")
np.vecdot(x, y, axis=0, keepdims=True); np.matmul(x, y, order="F")
np.argmax(x); x.argmax(0); np.argmin(x, -1, keepdims=True); x.argmin(keepdims=True); np.ptp(x); np.ptp(x, 0)
np.cumsum(x); x.cumsum(0); np.cumprod(x, -1); x.cumprod(0, "c16"); np.cumsum(x, out=np.zeros(x.size, "c16"))
np.count_nonzero(x, 0); np.average(x); np.average(x, 0, returned=True); np.average(x, weights=y * y + 1)
np.average(x, -1, np.arange(1, 4), True, keepdims=True); np.average(x, (1, 0), (y * y + 1).T)
np.nansum(x); np.nansum(x, 0, keepdims=True); np.nanprod(x, -1); np.nancumsum(x); np.nancumprod(x, 0); np.nanmean(x, 0)
np.nanmean(x, where=y != 0); np.nanvar(x, 0); np.nanstd(x, -1, ddof=2); np.nanmax(x, 0); np.nanmin(x)
np.nanmax(x, 0, initial=1, where=y != 0); np.nanargmax(x); np.nanargmin(x, 0)
np.cov(x); np.cov(x, y, rowvar=False); np.cov(x[:1], rowvar=False, bias=True); np.corrcoef(x + np.arange(3) * 9)
np.cov(x, fweights=[1, 2, 3], aweights=abs(np.nan_to_num(y[0] != 0)) + 1.0); np.cov(x, ddof=0, aweights=[1, 2, 3])
np.add.reduce(x, 0, where=y != 0, initial=1); np.subtract.reduce(x); np.divide.reduce(x, -1, keepdims=True)
np.logaddexp.reduce(x); np.fmax.reduce(x, None); np.fmin.reduce(x, where=y != 0, initial=1); np.hypot.reduce(x)
np.logical_xor.reduce(x, -1); np.bitwise_and.reduce(x); np.bitwise_or.reduce(x, None); np.maximum.reduce(x, dtype="f8")
np.add.accumulate(x); np.multiply.accumulate(x, -1); np.maximum.accumulate(x); np.minimum.accumulate(x, -1)
np.logaddexp.accumulate(x); np.logical_or.accumulate(x); np.logical_and.accumulate(x); np.fmax.accumulate(x)
np.subtract.accumulate(x); np.bitwise_xor.accumulate(x, -1); np.maximum.outer(x, y); np.logaddexp2.outer(x, y)
np.roll(x, 1); np.roll(x, (1, -4), (0, -1)); np.repeat(x, 2); x.repeat([1, 0, 2], -1); np.tile(x, 2)
np.tile(x, (2, 1, 0, 2)); np.resize(x, (2, 7)); np.pad(x, 1); np.pad(x, (1, 2), constant_values=(3, 1.5))
np.pad(x, ((1, 0), (2, 1)), constant_values=y[0, 0] != 0); np.pad(x, (1, 2), "edge"); np.pad(x, (2, 1), "reflect")
np.pad(x, (7, 4), "reflect"); np.pad(x, (3, 8), "symmetric"); np.pad(x, (1, 3), "wrap"); np.pad(x, (5, 7), "wrap")
np.pad(x, (5, 1), "reflect", reflect_type="odd"); np.pad(x, (2, 7), "symmetric", reflect_type="odd")
np.pad(x, 1, "maximum"); np.pad(x, (1, 2), "minimum", stat_length=2); np.pad(x, 1, "mean", stat_length=(1, 2))
np.pad(x, (2, 4), "linear_ramp", end_values=(4, 0)); np.pad(x, 1, "empty").size
np.lib.stride_tricks.sliding_window_view(x, 2, -1); np.lib.stride_tricks.sliding_window_view(x, (2, 2))
np.atleast_1d(x); np.atleast_2d(x, y); np.atleast_3d(x); np.hstack([x, y]); np.vstack((x, y), dtype="c16")
np.hstack([x, 1, [2, 3]]); np.dstack([x, y]); np.column_stack([x, y]); np.append(x, y); np.append(x, y, 0)
np.append(x, 2.5); np.block([[x, y], [y, x]]); np.block([x, 1, y]); np.concatenate([x, y], None)
np.stack([x, y], dtype="c16"); np.concatenate([x, y], out=np.zeros((6, 3), "c16")); np.array(x, ndmin=3)
np.split(x, 3); np.array_split(x, 2, -1); np.hsplit(x, [1]); np.vsplit(x, 3); np.dsplit(x, [2])
np.meshgrid(x, y[:2]); np.meshgrid(x, y, indexing="ij", sparse=True); np.broadcast_arrays(x, y[:1], 2)
np.fliplr(x); np.flipud(x); np.rot90(x); np.rot90(x, 3, (-1, 0)); np.rollaxis(x, -1); np.diagflat(x, 1)
np.fft.fftshift(x); np.fft.ifftshift(x, 0); np.delete(x, 1); np.delete(x, [0, -1], 0); np.delete(x, np.s_[::2], -1)
np.insert(x, 1, 2); np.insert(x, 1, y[0], -1); np.insert(x, [1], y, 0); np.insert(x, [2, 0, 2], y, -1)
np.compress([True, False, True], x, 0); x.compress([0, 1]); np.extract(np.eye(3), x); x.to_device("cpu")
np.apply_along_axis(lambda v, k: v[:k] * v.sum(), 0, x, 2); np.apply_over_axes(np.sum, x, [0, -1])
(np.copyto(t := x.copy(), y, where=x != 0), t)[1]; (np.putmask(t := x.copy(), y != 0, [1, 0]), t)[1]
(np.fill_diagonal(t := x.copy(), 1), t)[1]; (np.fill_diagonal(t := np.vstack([x, x, x]), y[0, :2], True), t)[1]
x.flat[1]; x.flat[::2]; (operator.setitem((t := x.copy()).flat, np.s_[::2], [1, 0]), t)[1]; np.stack([*x.flat])
(setattr(t := x.copy(), "real", y.real), t)[1]; (setattr(t := x + 1j, "imag", y.real), t)[1]
(operator.imul((t := x + 1j).imag[::2], 3), t)[1]
np.choose(x != 0, [x, y]); (x != 0).choose((y, 2)); np.choose(np.arange(3) * 2, [x, y], mode="clip")
np.isin(x, y[:1]); np.isin(x, [1, 2], invert=True); np.searchsorted([-1, 0, 0, 2, np.nan], x)
(np.arange(40) // 2 - 9 + (y.size < 0)).searchsorted(3) + np.searchsorted(np.arange(40) // 2 - 9, x, "right")
np.digitize(x, [-1, 0, 2]); np.digitize(x, [2, 1, -1], right=True); np.unravel_index(np.argmax(x), x.shape)
np.ravel_multi_index(((x != 0) * 1, (y != 0) * 5), (2, 4), ("raise", "wrap"), "F")
np.packbits(x != 0); np.packbits(x, -1, bitorder="little"); np.unpackbits(x, 0); np.unpackbits(x, count=-3)
np.diff(x); np.diff(x, 2, 0, prepend=1, append=y); np.ediff1d(x, to_begin=y); np.trapezoid(x)
np.trapezoid(x, y, axis=0)
np.trapezoid(x, dx=0.5); np.unwrap(x * 3); np.sinc(x); np.gradient(x); np.gradient(x, 0.5, axis=0, edge_order=2)
np.gradient(x, [0, 1, 3], axis=-1); np.gradient(x, np.cumsum((y[0] != 0) + 1), axis=0, edge_order=2)
np.linspace(x, y, 5); np.linspace(0, x, 4, False, True, axis=-1); np.logspace(x, y, 3); np.geomspace(abs(x) + 1, 8, 4)
np.interp(x, [-1, 0.5, 2], y[0]); np.interp(x, np.arange(-9, 9) * 0.75, np.arange(18) ** 2, left=y.size)
np.convolve(x, y); np.convolve(x[:2], y, "same"); np.convolve(x, y[:2], "valid"); np.correlate(x, y[:2], "full")
np.correlate(x[:2], y, "same"); np.correlate(x, y); np.correlate(x[:1], y, "full")
np.vander(x); np.vander(x, 4, True); np.polyval(y, x); np.polyval([1, 0, 2], x); np.polyadd(x, y[1:]); np.polysub(x, y)
np.polyder(x); np.polyint(x); np.polyint(x, 2, [1, 2]); np.cross(x, y); np.cross(x, [1, 0, 2], axis=0)
np.linalg.norm(x, 1); np.linalg.norm(x, np.inf); np.linalg.norm(x, -1); np.linalg.norm(x, 0, 0)
np.linalg.norm(x, 3, -1, True); np.linalg.norm(x, -np.inf, (-1, 0)); np.linalg.vector_norm(x)
np.linalg.vector_norm(x, axis=(0, -1), ord=1, keepdims=True); np.linalg.matrix_norm(x); np.linalg.matrix_norm(x, ord=1)
np.linalg.matrix_power(x, 0); np.linalg.matrix_power(x, 2); np.linalg.cross(x, y); np.linalg.outer(x, y)
np.linalg.trace(x, offset=1); np.linalg.diagonal(x); np.linalg.matmul(x, y); np.linalg.tensordot(x, y, axes=1)
np.linalg.vecdot(x, y, axis=0); np.linalg.matrix_transpose(x)
x * np.can_cast(x, "f4"); x.astype(np.common_type(x, y)); len(np.einsum_path("ij,jk", x, y)[0])
x[np.ix_((y[0] != 0) * 2, [1, 0])]; np.take_along_axis(x, (y != 0) * 1, 0); np.bincount((y[0] != 0) * 2, x[0], 4)
(np.put_along_axis(t := x.copy(), (y != 0) * 2, y, -1), t)[1]; ((t := x.copy()).put([4, -1, 4], y), t)[1]
(np.place(t := x.copy(), y != 0, x), t)[1]; np.add.reduceat(x, [0, 2, 1], -1); np.multiply.reduceat(x, [1], dtype="c16")
x.take(np.diag_indices_from(x)[0]); np.tril_indices_from(x); np.triu_indices_from(x, 1)
""")
if hasattr(np, "unstack"):  # these are new in NumPy 2.1
    ARRAYS += lines("""
x.reshape(-1, copy=True); np.unstack(x, axis=-1)
np.cumulative_sum(x); np.cumulative_sum(x, axis=0, include_initial=True)
np.cumulative_prod(x, axis=-1, dtype="c16", include_initial=True)
""")

SUBSTITUTED = lines("""
special.softmax(x); special.softmax(x, -1); special.log_softmax(x, 0)
special.logsumexp(x, -1, abs(y)); special.logsumexp(x, b=y, return_sign=True)
np.sum([x, y], axis=0); np.maximum.reduce([x, y, x * 2]); np.linalg.norm([x.sum(), 2]); np.exp([x, y]); x + [y, x]
np.complex128(x); np.bool_(x.sum()); np.zeros(2, np.float32) * (np.float32 == x.dtype)
np.r_[x, y]; np.r_[0, x, 1:3, y[0]]; np.c_[x, y]; np.r_["-1", x, y]
np.require(x, "c16", "C"); x * np.broadcast(x, y[:1], 1).size; divmod(x, y); np.transpose([x, y])
np.polynomial.polynomial.polyval(x, np.eye(2)); np.polynomial.chebyshev.chebval(x, y[0])
np.polynomial.legendre.legvander(x, 3); np.polynomial.hermite.hermder(x)
np.polynomial.laguerre.lagval2d(x, y, [[1, 2]])
np.polynomial.hermite_e.hermeval3d(x, y, x, np.ones((2, 1, 2))); np.from_dlpack(x)
""")
"""The calls that a library does not hand over to its arguments."""

# Before SciPy 1.15, rel_entr could overflow, and logsumexp took small integers as halves.
if hasattr(scipy.special, "softplus"):
    ELEMENTWISE += ["special.rel_entr(x, y)"]
    SUBSTITUTED += lines("special.softplus(x); special.logsumexp(x); special.logsumexp(x, 0, keepdims=True)")

REARRANGING = re.compile(r"split|flip|rot90|roll|atleast|window|mesh|broadcast|tile|repeat|diag|flat|block|resize")
"""Finds the cases whose results might be views."""
