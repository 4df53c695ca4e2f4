"""Every operator on every dtype, on awkward values, against its definition."""

import itertools

import numpy as np
import pytest

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, apply, cast
from fusec.ir.graph import read
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.evaluate import evaluate
from fusec.ir.operators import ARITHMETIC, BITWISE, FLOATING, OPERATORS, PREDICATES, REDUCERS
from fusec.runtime.interpreter import Declined
from tests.kits.eager_kit import differences
from tests.kits.random_graphs import with_views

WIDE_UNSIGNED = (DType.UINT16, DType.UINT32, DType.UINT64)
NOT_IN_PYTORCH = {"cbrt", "erfcinv", "gamma", "j0", "j1", "y0", "y1"}
ON_COMPLEX = """add subtract multiply divide negative absolute conjugate real imag equal not_equal power sqrt exp expm1
log log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh""".split()  # noqa: SIM905
EXACT = {*PREDICATES, *ARITHMETIC, *"divide floor ceil trunc rint copysign nextafter select cast".split()} - {"power"}  # noqa: SIM905
# The libraries' special functions agree only on ordinary values.
SPECIAL = {"erfcx", "erfinv", "erfcinv", "gamma", "gammaln", "j0", "j1", "y0", "y1", "i0", "i1"}


def declined_by(library, dtype):
    """All that a library lacks. Such a call is compiled first."""
    if library not in ("pytorch-alone", "pytorch-cuda"):
        return set()
    if dtype in WIDE_UNSIGNED:
        return {"floor_divide", "remainder", "fmod", "power", "right_shift", "reduce maximum", "reduce minimum"}
    return NOT_IN_PYTORCH if dtype.kind == "f" and not dtype.is_half else set()


def awkward(dtype, is_tame=False):
    if dtype.kind == "b":
        return [False, True]
    if dtype.kind == "c":
        return [0.25 + 0.5j, 1.5 - 2j, -0.5 + 0.25j, -2 - 0.75j] + [0, 1, complex(np.inf, 1)] * (not is_tame)
    if dtype.kind == "f":
        sizes = [0.0, 1e-7, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 7.25, 200.0, 65519.0, 65520.0, 1.5e19, np.inf]
        return [0.1, 0.3, 1.5, 3.25] if is_tame else [*sizes, *(-x for x in sizes), np.nan, 1 + 2**-11 + 2**-40]
    limits, sizes = np.iinfo(dtype.numpy), [0, 1, 2, 3, 7, 8, 16, 31, 32, 63, 64, 100, 2049]
    values = [*sizes, *(-size for size in sizes[1:]), limits.min, limits.max]
    return [value for value in values if limits.min <= value <= limits.max]


def pairs(dtype, is_tame=False, count=2100):
    """There are enough of them for the loops that libraries have for long arrays."""
    with np.errstate(over="ignore"):
        return np.resize(
            np.array([*itertools.product(awkward(dtype, is_tame), repeat=2)], dtype.numpy), (count, 2)
        ).T.copy()


def operators_on(dtype):
    if dtype.kind == "c":
        return ON_COMPLEX
    names = [*PREDICATES, *ARITHMETIC, *(FLOATING if dtype.kind == "f" else BITWISE)]
    return [name for name in names if dtype.kind != "b" or name not in ("subtract", "negative")]


def graph_of(formula, dtypes, values, reducer=None):
    """An argument that is no array is a scalar of the call. With a reducer, the first axis is reduced."""
    builder = GraphBuilder()
    indices = [*map(builder.index, max(map(np.shape, values)))]
    arguments = [
        read(builder.array(dtype, value.shape), *indices) if np.ndim(value) else builder.scalar(dtype)
        for dtype, value in zip(dtypes, values)
    ]
    free, summed = (indices[1:], indices[:1]) if reducer else (indices, [])
    return with_views(builder.finish([builder.define(free, formula(*arguments), summed, reducer or "add")]), values)


class Table:
    """Collects all faults, so that one run shows them."""

    def __init__(self, run):
        self.run, self.faults, self.declined = run, [], set()

    def check(self, name, formula, dtypes, values, reducer=None, ignored=False):
        graph = graph_of(formula, dtypes, values, reducer)
        try:
            (got,) = self.run(graph, values)
        except Declined:
            return self.declined.add(name)
        except Exception as error:
            return self.faults.append(f"{name}: {error!r}"[:300])
        (want,) = evaluate(graph, values)
        is_exact = name.split()[0] in EXACT and dtypes[-1].kind != "c"
        ulps, has_signs = (
            0 if is_exact else 64 if name in SPECIAL or (name, dtypes[0].kind) == ("power", "c") else 8,
            is_exact and "imum" not in name,
        )
        if fault := differences(got, want, values, ulps, name in SPECIAL, has_signs, ignored):
            self.faults.append(f"{name}: {fault}")


@pytest.fixture
def table(run):
    if run.name == "cupy-without-cutensor":
        pytest.skip("it differs only in its products")
    return Table(run)


@pytest.mark.parametrize("dtype", [each for each in DType if not each.is_half], ids=str)
def test_operators(table, dtype):
    for name in operators_on(dtype):
        arity = {"fma": 3}.get(name, getattr(OPERATORS[name], "nin", 1))
        is_tame = name in SPECIAL or (dtype.kind == "c" and name not in ("add", "subtract", "negative", "equal"))
        a, b = pairs(dtype, is_tame)
        table.check(name, lambda *x, name=name: apply(name, *x), [dtype] * 3, [a, b, a][:arity])
        if arity == 2 and name in ("subtract", "less", "divide", "power", "floor_divide", "bitwise_xor"):
            for values in ([a, b[5]], [b[5], a]):
                table.check(name, lambda *x, name=name: apply(name, *x), [dtype] * 2, values)
    a, b = pairs(dtype)
    condition = np.arange(len(a)) % 3 == 0
    for values in ([condition, a, b], [condition, a[1], b], [condition[:9], a[:9], b[1]], [True, a, b]):
        table.check("select", lambda *x: apply("select", *x), [DType.BOOL, dtype, dtype], values)
    for reducer in REDUCERS[: 2 if dtype.kind == "c" else 4]:
        table.check(f"reduce {reducer}", lambda x: x, [dtype], [pairs(dtype, dtype.kind == "c")], reducer)
    assert not table.faults, "\n".join(table.faults)
    assert table.declined == declined_by(table.run.name, dtype)


@pytest.mark.parametrize("dtype", [each for each in DType if each.kind != "c"], ids=str)
def test_casts(table, dtype):
    with np.errstate(all="ignore"):
        values = np.array(awkward(dtype), dtype.numpy)
    for other in DType:
        if other.kind == "c" and dtype.is_half:
            continue
        # A float that an integer cannot hold has no defined cast.
        is_undefined = dtype.kind == "f" and other.kind in "iu" and ~(abs(values.astype(float)) < 2**31)
        if dtype is DType.BFLOAT16 and other.kind in "iu":  # the evaluator saturates these, where kernels wrap
            is_undefined |= (values.astype(float) < 0) | (values.astype(float) > 127)
        is_undefined |= (dtype.kind == "f" and other is DType.UINT64) & (values.astype(float) < 0)
        table.check(f"cast to {other}", lambda x, to=other: cast(x, to), [dtype], [values], ignored=is_undefined)
        if other.itemsize == dtype.itemsize and other.kind == "u" and dtype.kind != "b":
            table.check("bitcast", lambda x, to=other: Apply("bitcast", (x,), to), [dtype], [values])
    assert not table.faults, "\n".join(table.faults)
    assert not table.declined or (
        not table.run.has_bfloat16 and (dtype is DType.BFLOAT16 or table.declined == {"cast to bfloat16"})
    )
