"""NumPy's functions and array attributes that are not traced, each with the reason and with what to do."""

from __future__ import annotations

_OUTSIDE = "call it outside the fused function"

REASONS = {
    f"the shape of its result depends on data. Use where() with a mask, or {_OUTSIDE}": """
        nonzero flatnonzero argwhere trim_zeros piecewise polymul polydiv intersect1d union1d setdiff1d setxor1d in1d
        unique unique_all unique_counts unique_inverse unique_values
    """,
    f"the dtype of its result depends on data. Use .real or astype(), or {_OUTSIDE}": """
        real_if_close min_scalar_type poly lib.scimath lib._scimath_impl
    """,
    f"it sorts, which kernels do not do. Use max() or argmax(), or {_OUTSIDE}": """
        sort argsort lexsort sort_complex partition argpartition
        median nanmedian percentile nanpercentile quantile nanquantile
    """,
    f"it needs a solver or a factorisation, so {_OUTSIDE}": """
        polyfit roots linalg.solve linalg.tensorsolve linalg.inv linalg.tensorinv linalg.pinv linalg.lstsq
        linalg.det linalg.slogdet linalg.cholesky linalg.qr linalg.svd linalg.svdvals linalg.cond linalg.matrix_rank
        linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh
    """,
    f"kernels have no FFT. Multiply by the transform's matrix, or {_OUTSIDE}": "fft",
    f"its bins come from data. Use searchsorted() and bincount(), or {_OUTSIDE}": """
        histogram histogram2d histogramdd histogram_bin_edges
    """,
    f"the number of its steps depends on data, so {_OUTSIDE}": "gcd lcm",
    "it gives Python a value that is not known while tracing. Use isclose(...).all() or (a == b).all()": """
        allclose array_equal array_equiv
    """,
    "it needs values that are not known while tracing. Keep them in an array, or return it": """
        item tolist tobytes tostring tofile dump dumps save savetxt savez savez_compressed
        array2string array_repr array_str asarray_chkfinite
    """,
    f"it depends on where an array lies in memory, which a trace does not know, so {_OUTSIDE}": """
        base data ctypes strides byteswap getfield setfield setflags shares_memory may_share_memory
    """,
    "it changes an array's shape in place. Write `a = np.resize(a, shape)`": "resize",
    f"dates and strings are not supported, so {_OUTSIDE}": """
        isnat is_busday busday_count busday_offset datetime_as_string strings char
    """,
}
"""A module's name stands for all its functions. `resize` is the method."""

_BY_NAME = {name: reason for reason, names in REASONS.items() for name in names.split()}


def reason_against(path: str) -> str | None:
    """The path is that below `numpy`. For CuPy's functions it may be just the last part."""
    spellings = path, path.rpartition(".")[0], f"linalg.{path}"
    return next((_BY_NAME[each] for each in spellings if each in _BY_NAME), None)
