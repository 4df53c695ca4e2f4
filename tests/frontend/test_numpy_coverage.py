"""NumPy's long tail against NumPy, and the account of what is left out."""

import re
from functools import partial
from itertools import islice

import numpy as np
import pytest
import scipy.integrate
import scipy.special

import fusec
from fusec.frontend.tracing.operations.numpy import names as numpy_names
from fusec.frontend.tracing.operations.numpy import routines
from fusec.frontend.tracing.operations.numpy.routines.left_out import reason_against
from tests.frontend.test_eager import (
    array_operands,
    assert_like_eager,
    elementwise_difference,
    elementwise_operands,
)
from tests.frontend.test_eager import test_views_see_writes_and_copies_do_not as assert_shares_memory_like_eager
from tests.kits import eager_cases, numpy_cases
from tests.kits.eager_kit import NUMPY_DTYPES, differences, eagerly, function_of
from tests.kits.interpreted import Interpreted, assert_same, data

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

WITHOUT_ARRAYS = """
arange indices tri tril_indices triu_indices diag_indices mask_indices bartlett blackman hamming hanning kaiser
fromfunction fromiter frombuffer fromstring fromregex fromfile load loadtxt genfromtxt frompyfunc
broadcast_shapes isdtype issubdtype promote_types mintypecode typename datetime_data isscalar iterable isfortran
base_repr binary_repr format_float_positional format_float_scientific nested_iters asmatrix bmat row_stack trapz
get_include get_printoptions set_printoptions printoptions getbufsize setbufsize geterr seterr geterrcall seterrcall
info show_config show_runtime test
"""
"""NumPy does not hand these over to an array. Most take none, and run as they are."""
OF_THE_STAND_IN = {"dtype", "ndim", "shape", "flags"}
NEWEST_REVIEWED = (2, 4)


@pytest.mark.parametrize("text", numpy_cases.ELEMENTWISE)
def test_elementwise_steps(text):
    operand_sets = islice(elementwise_operands(text, np, NUMPY_DTYPES), 40)
    assert_like_eager(text, operand_sets, partial(elementwise_difference, text))


@pytest.mark.parametrize("text", numpy_cases.ARRAYS + numpy_cases.SUBSTITUTED)
def test_functions_of_arrays(text):
    results = ((eagerly(function_of(text), *each), each) for each in array_operands(text, np, NUMPY_DTYPES))
    operand_sets = [
        each for result, each in results if result is not None and not (isinstance(result, tuple) and not result)
    ]
    chosen = [*operand_sets[:-2:4], *operand_sets[-2:]]
    assert_like_eager(text, chosen, lambda got, want, _: differences(got, want, scale=1.0))


@pytest.mark.parametrize("text", [text for text in numpy_cases.ARRAYS if numpy_cases.REARRANGING.search(text)])
def test_views_see_writes_and_copies_do_not(text):
    assert_shares_memory_like_eager("numpy", text)


def test_every_traced_name_has_a_case():
    texts = eager_cases.NUMPY_ELEMENTWISE + eager_cases.NUMPY_ARRAYS
    texts += numpy_cases.ELEMENTWISE + numpy_cases.ARRAYS + numpy_cases.SUBSTITUTED
    paths = {path for text in texts for path in re.findall(r"[\w.]+", text)}
    used = {".".join(path.split(".")[start:]) for path in paths for start in range(path.count(".") + 1)}
    used |= {word for path in paths for word in path.split(".")}
    newer = {
        name for name in ("matvec", "vecmat", "unstack", "cumulative_sum", "cumulative_prod") if not hasattr(np, name)
    }
    newer |= set() if hasattr(scipy.special, "softplus") else {"rel_entr", "special.softplus"}
    names = {*numpy_names.FUNCTIONS, *numpy_names.METHODS, *numpy_names.PROPERTIES, *routines.FUNCTIONS}
    assert {name for name in names if not name.startswith("polynomial.")} <= used | newer


def test_every_name_of_numpy_is_traced_or_has_a_reason():
    def functions(module, prefix=""):
        return [prefix + name for name in module.__all__ if name[0] != "_" and is_function(getattr(module, name))]

    def is_function(value):
        return callable(value) and not isinstance(value, type)

    paths = {*functions(np), *functions(np.linalg, "linalg."), *functions(np.fft, "fft.")} - {*WITHOUT_ARRAYS.split()}
    attributes = {name for name in dir(np.ndarray) if name[0] != "_" and hasattr(np.ones((1, 1)), name)}
    attributes -= OF_THE_STAND_IN
    untraced = paths - {*numpy_names.FUNCTIONS, *routines.FUNCTIONS}
    untraced |= attributes - {*numpy_names.METHODS, *numpy_names.PROPERTIES}
    unexplained = sorted(name for name in untraced if reason_against(name) is None)
    if unexplained and tuple(map(int, np.__version__.split(".")[:2])) > NEWEST_REVIEWED:
        pytest.skip(f"this NumPy has new names: {', '.join(unexplained)}")
    assert not unexplained


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("np.median(x)", "numpy.median cannot be traced: it sorts"),
        ("x.argsort()", r"\.argsort cannot be traced: it sorts"),
        ("np.unique(x)", "shape of its result depends on data"),
        ("np.linalg.norm(x, 2)", "linalg.svd cannot be traced: it needs a solver"),
        ("np.linalg.matrix_power(x, -1)", "linalg.inv cannot be traced"),
        ("np.fft.rfft(x)", "kernels have no FFT"),
        ("np.emath.sqrt(x)", "dtype of its result depends on data"),
        ("np.allclose(x, y)", r"Use isclose\(...\).all\(\)"),
        ("np.repeat(x, y[0].astype(int), 0)", "pass them as a tuple"),
        ("np.compress(y[0] > 0, x)", "a shape depends on it"),
        ("np.pad(x, 1, 'median')", "the mode 'median' cannot be traced"),
        ("np.subtract.reduce(np.tile(x, 100), 1)", "each step waits for the last"),
        ("np.choose(x.astype(int), [x, y])", "out of range"),
        ("np.nanargmax(x * np.nan)", "all NaN"),
        ("np.searchsorted(x.ravel(), y)", "table of searchsorted must be in order"),
        ("np.digitize(x, y.ravel())", "bins of digitize must be in order"),
        ("np.interp(x, [2, 1, 0], y[0])", "points of interp must be in order"),
        ("np.interp(x, abs(y[0]).cumsum() * [1, 1, np.nan], y[0])", "must not be NaN"),
        ("np.interp(x * 1j, [0, 1, 2], y[0])", "cannot be cast"),
        ("np.average(x, weights=y - y)", "must not sum to 0"),
        ("np.cov(x, aweights=-abs(y[0]))", "must not be negative"),
        ("np.cov(x, fweights=abs(y[0]) + 0.5)", "must be whole numbers"),
        ("np.cov(x, fweights=[2])", "do not fit 3 observations"),
        ("np.cov(x, ddof=0.5)", "ddof must be a whole number"),
        ("np.select([x], [y])", "must be bools"),
        ("np.subtract.reduce(x, None)", "takes one axis"),
        ("np.geomspace(x - x, 2)", "cannot include 0"),
        ("np.unravel_index(abs(x), (2, 2))", "indices must be integers"),
        ("np.pad(x.astype(int), 1, constant_values=np.nan)", "cannot be padded with NaN"),
        ("np.copyto(x.astype(int), 2.5)", "Cannot cast"),
    ],
)
def test_a_refusal_gives_its_reason(text, message):
    with pytest.raises(fusec.FusecError, match=message):
        Interpreted(function_of(text))(data(3, 3), data(3, 3))


@pytest.mark.parametrize("ufunc", [np.add, np.multiply, np.maximum, np.minimum, np.logaddexp, np.fmax], ids=str)
@pytest.mark.parametrize("length", [8, 9, 64, 65, 531])
def test_a_special_value_reaches_only_the_later_elements_of_a_scan(ufunc, length):
    x = np.sign(data(4, length, 2)) * 1.25
    x[1, length // 2], x[2, -1], x[3, length // 3], x[3, -2] = np.nan, np.inf, -np.inf, np.inf
    assert_same(Interpreted(lambda x: ufunc.accumulate(x, 1))(x), ufunc.accumulate(x, 1), 200)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_running_product_stays_at_zero_and_at_infinity(dtype):
    huge, rising = np.finfo(dtype).max ** 0.75, np.arange(600.0)
    x = np.stack([rising, -rising, [huge] * 9 + [-1 / huge] * 591, [1 / huge] * 9 + [huge] * 591] * 2).astype(dtype)
    x[4:6, 300], x[6, 300] = np.inf, 0
    assert_same(Interpreted(lambda x: x.cumprod(1))(x), x.cumprod(1), 8)


def test_a_running_product_of_float32_may_cross_its_whole_range():
    x = np.float32([2.0**-15] * 8 + [2.0**29] * 8 + [0.5] * 4)
    assert_same(Interpreted(lambda x: x.cumprod())(x), x.cumprod())


@pytest.mark.parametrize(("dtype", "reach"), [("f2", 6), ("f4", 50), ("f8", 400)])
@pytest.mark.parametrize("length", [7, 40])
def test_a_running_product_overflows_only_where_numpy_s_does(dtype, reach, length):
    exponents = np.random.default_rng(0).normal(0, reach, (300, length)).round().clip(-2 * reach, 2 * reach)
    x = (np.exp2(exponents) * np.sign(data(300, length))).astype(dtype)
    assert_same(Interpreted(lambda x: x.cumprod(1))(x), x.cumprod(1))


@pytest.mark.parametrize("mode", ["reflect", "symmetric"])
def test_a_wide_odd_reflection_of_infinities(mode):
    function = function_of(f"np.pad(x, ((0, 0), (11, 20)), {mode!r}, reflect_type='odd')")
    x = np.random.default_rng(0).choice([1, 2, -3, np.inf, -np.inf, 1e308], (40, 3))
    assert_same(Interpreted(function)(x, None), function(x, None))


@pytest.mark.usefixtures("tier")
def test_the_logarithm_of_gamma_at_its_ends():
    x = np.array([-np.inf, -2, 0, 1, np.inf, np.nan])
    assert_same(fusec.fuse(lambda x: scipy.special.gammaln(x))(x), scipy.special.gammaln(x))


def test_an_array_that_the_function_has_made_takes_a_new_shape():
    def function(x, uses_view):
        table = alias = x * 2
        row = table[0]
        table.shape = 2, -1
        table[1] += 1
        return row if uses_view else alias

    assert_same(Interpreted(function)(data(4, 3), False), function(data(4, 3), False))
    with pytest.raises(fusec.FusecError, match="may share memory"):
        Interpreted(function)(data(4, 3), True)


def test_scipy_s_trapezoid():
    function = lambda x: scipy.integrate.trapezoid(x, dx=0.5, axis=0)  # noqa: E731
    assert_same(Interpreted(function)(data(4, 3)), function(data(4, 3)))


def test_the_gradient_of_a_running_product_passes_its_zero():
    x = np.sign(data(20))
    x[11] = 0
    slopes = [np.where(np.arange(20) == at, 1, x).cumprod()[at:].sum() for at in range(20)]
    assert_same(Interpreted(fusec.vjp(lambda x: x.cumprod()))(x, np.ones(20))[0], np.array(slopes))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_running_sum_counts_as_sorted_though_it_is_rounded(dtype):
    def sample(weights, draws):
        totals = weights.cumsum()
        return totals, np.searchsorted(totals, draws)

    rng = np.random.default_rng(0)
    weights, draws = (rng.random(5000) * (rng.random(5000) < 0.3)).astype(dtype), rng.random(20) * 700
    totals, places = Interpreted(sample)(weights, draws)
    assert (np.diff(totals) < 0).any()
    assert_same(places, sample(weights, draws)[1])


def test_many_pieces_are_joined_in_order():
    def join(x):
        return np.concatenate([x[:, : length % 5] * length for length in range(70)], 1)

    assert_same(Interpreted(join)(data(2, 4)), join(data(2, 4)))


@pytest.mark.parametrize("ufunc", [np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh], ids=str)
def test_inverse_functions_of_complex_numbers_on_their_cuts_and_at_their_limits(ufunc):
    parts = np.array([0, 1e-200, 1e-9, 0.5, 1 - 1e-9, 1, 1.25, 3, 1e9, 1e200, np.inf])
    z = np.empty((22, 22), complex)
    z.imag = z.T.real = np.concatenate([parts, -parts])
    got, want = Interpreted(lambda z: ufunc(z))(z), ufunc(z)
    is_finite = np.isfinite(want)
    np.testing.assert_allclose(got[is_finite], want[is_finite], rtol=2e-15, atol=1e-100)
    np.testing.assert_allclose(got[~is_finite].view(float), want[~is_finite].view(float), rtol=2e-15, atol=1e-100)


def test_a_long_scan_takes_few_ops_and_linear_work():
    interpreted, x = Interpreted(lambda x: x.cumsum()), data(50_001, dtype="i1")
    assert_same(interpreted(x), x.cumsum())
    graph = interpreted.traces[0].graph
    volumes = [np.prod([graph.extents[index.size] for index in op.free + op.summed]) for op in graph.ops]
    assert len(volumes) < 60 and sum(volumes) < 30 * len(x)


def test_the_gradients_of_scans_and_paddings():
    def function(x):
        return np.pad(np.cumsum(x), 2, "reflect")[2:-2] + np.cumprod(x * 0 + 1) + np.roll(x, 3)

    x, weights = data(70), data(70, seed=1)
    assert_same(Interpreted(fusec.vjp(function))(x, weights)[0], np.cumsum(weights[::-1])[::-1] + np.roll(weights, -3))


def test_floats_that_numpy_s_own_code_gets_stay_values_of_the_call():
    def function(x, a, b):
        return np.polyval([a, b, 1.0], x), np.trapezoid(x, dx=a), np.append(x, b), np.gradient(x, a)

    interpreted, x = Interpreted(function), data(5, dtype="f4")
    for numbers in [(0.5, 2.0), (0.25, -3.0)]:
        assert_same(interpreted(x, *numbers), function(x, *numbers))
    assert len(interpreted.traces) == 1


@pytest.mark.usefixtures("tier")
def test_scans_searches_and_windows_on_kernels(device):
    def function(x):
        table = np.cumsum(abs(x[0]))
        padded = np.pad(np.maximum.accumulate(x, 1), 2, "reflect")
        places, products = np.searchsorted(table, x * 20), np.cumprod(np.sign(x + 1) * 2.0**200, 1)
        return table, padded, x.argmax(1), places, products, np.convolve(x[0], x[1, :5], "same")

    x = data(3, 77)
    x[2, 40] = np.nan
    assert_same(tuple(map(device.get, fusec.fuse(function)(device.put(x)))), function(x))
