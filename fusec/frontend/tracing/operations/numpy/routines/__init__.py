"""The long tail of NumPy's and SciPy's functions, which is written in NumPy itself and runs on traced arrays."""

from __future__ import annotations

from functools import partial

from fusec.frontend.tracing.operations.contractions import multi_dot
from fusec.frontend.tracing.operations.numpy.routines import (
    arranging,
    borrowed,
    choosing,
    padding,
    sampled,
    special,
    statistics,
    subscripting,
    ufuncs,
)
from fusec.frontend.tracing.operations.numpy.routines.folds import fold
from fusec.frontend.tracing.operations.numpy.routines.inverse_trigonometry import OF_COMPLEX
from fusec.frontend.tracing.operations.numpy.routines.left_out import reason_against
from fusec.frontend.tracing.operations.numpy.routines.subscripting import at
from fusec.frontend.tracing.operations.numpy.routines.ufuncs import call_ufunc
from fusec.frontend.tracing.values import Operation

__all__ = ["FUNCTIONS", "OF_COMPLEX", "UFUNCS", "at", "call_ufunc", "fold", "named", "reason_against"]

UFUNCS = ufuncs.UFUNCS

FUNCTIONS: dict[str, Operation] = {
    **borrowed.FUNCTIONS,
    **arranging.FUNCTIONS,
    **choosing.FUNCTIONS,
    **sampled.FUNCTIONS,
    **special.FUNCTIONS,
    **statistics.FUNCTIONS,
    **subscripting.FUNCTIONS,
    **{name: partial(ufuncs.call_by_name, name) for name in UFUNCS},
    "pad": padding.pad,
    "linalg.multi_dot": multi_dot,
}
"""By their paths below `numpy` or `scipy`."""

_BY_LAST_PART = {path.rpartition(".")[2]: function for path, function in FUNCTIONS.items()} | subscripting.OF_CUPYX


def named(path: str) -> Operation | None:
    """CuPy's functions do not tell their public modules, so a bare name may stand for a path."""
    return FUNCTIONS.get(path) or _BY_LAST_PART.get(path)
