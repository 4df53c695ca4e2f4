"""Every traced function against its eager library, on the Graph's evaluator."""

import copy
import itertools
import operator
import re
import zlib
from functools import partial

import numpy as np
import pytest

import fusec
from fusec.ir.dtypes import DType
from tests.kits import eager_cases as cases
from tests.kits import torch_cases
from tests.kits.eager_kit import (
    NUMPY_DTYPES,
    TORCH_DTYPES,
    array,
    describe,
    differences,
    eagerly,
    function_of,
    small_values,
    special_values,
)
from tests.kits.interpreted import Interpreted, as_numpy

NUMBERS = [True, 0, 3, -2, 0.5, -0.0, float("inf"), 2j, np.float64(2.5), np.float32(0.5), np.int8(3), np.uint64(2)]
SHAPES = [(3, 3), (2, 3, 3), (3,), (0, 3), (3, 0), (0, 0), (0,), (1, 1), ()]

REFUSALS = re.compile(
    r"of complex numbers.* cannot be traced|nextafter of halves|reciprocal of \w*int\d+ cannot|complex32, which"
    r"|does not fit uint|negative integer power|index i is both 0 and 3|bcomplex32 is not supported"
)
"""The only refusals of what the library computes."""

UNSETTLED = {
    # The evaluator has SciPy's functions, which differ here from the C library's that kernels and PyTorch use.
    r"lgamma|gammaln": lambda x, y: abs(x) < 1e-308,
    r"[jy][01]\(": lambda x, y: np.isfinite(x) & (abs(x) > 100),
    r"erfinv": lambda x, y: x == 0,
    # Only for float16, and only on a CPU, do the libraries not take this power as a square root.
    r"pow|\*\*": lambda x, y: np.iscomplexobj(x + y) & ~np.isfinite(x + y / x) | (x.dtype == "f2") & np.signbit(x.real),
    # PyTorch's vector code gives NaN where the quotient overflows, and is inexact for tiny halves.
    r"fmod|remainder|%": lambda x, y: (abs(x) > 1e30) | (abs(x) < 1e-30) & (x != 0) | (abs(y) < 1e-30),
    # With AVX-512, PyTorch's vector code overflows.
    r"gelu\(x\)": lambda x, y: (abs(x) < 1e-6) | (x > 1e38),
    r"\berf\(|gelu": lambda x, y: abs(x) < 1e-6,
}
"""The operands at which a library's own result depends on the machine or on the length of the array."""


def rng_for(text):
    return np.random.default_rng(zlib.crc32(text.encode()))


def library_named(name):
    return (np, NUMPY_DTYPES) if name == "numpy" else (pytest.importorskip("torch"), TORCH_DTYPES)


def each_of(**texts):
    return pytest.mark.parametrize(("name", "text"), [(name, text) for name in texts for text in texts[name]])


def uses_y(text):
    return bool(re.search(r"\by\b", text))


def assert_like_eager(text, operand_sets, compare):
    """Compares wherever the library does not raise, which must be somewhere."""
    function = function_of(text)
    traced, faults, count = Interpreted(function), [], 0
    for operands in operand_sets:
        if (want := eagerly(function, *operands)) is None:
            continue
        count += 1
        try:
            fault = compare(traced(*operands), want, operands)
        except fusec.FusecError as error:
            fault = None if REFUSALS.search(str(error)) else f"refused: {error}"
        if fault:
            faults.append(f"{', '.join(map(describe, operands))}: {fault}")
    assert count
    assert not faults, "\n".join([f"{len(faults)} of {count} differ", *faults[:: -(-len(faults) // 4)]])


def unsettled(text, x, y):
    x, y = (np.asarray(as_numpy(each)) for each in (x, y if uses_y(text) else 1))
    with np.errstate(all="ignore"):
        return next((where(x, y) for pattern, where in UNSETTLED.items() if re.search(pattern, text)), False)


def elementwise_operands(text, library, dtypes):
    """Each special value meets each other one."""

    def column(dtype):
        return array(special_values(dtype), dtype, library)[:, None]

    def row(dtype):
        values = special_values(dtype)
        # PyTorch raises for an integer divided by 0, and NumPy for a negative integer exponent.
        if dtype.kind in "biu" and re.search(r"//|%|floor|remainder|fmod|\*\*|pow", text):
            values = [value for value in values if value > 0]
        return array(values, dtype, library)

    rng = rng_for(text)
    for dtype in dtypes:
        yield column(dtype), row(dtype)
    for dtype in rng.choice(dtypes, 3):
        yield row(dtype)[:0], row(dtype)[:0]
        yield array(1, dtype, library), array(2, rng.choice(dtypes), library)
    if not uses_y(text) or cases.ALIAS.search(text):
        return
    for first, second in rng.permutation([*itertools.permutations(dtypes, 2)])[:24]:
        yield column(first), row(second)
    for first, second in rng.choice(dtypes, (10, 2)):
        yield column(first), array(2.5, second, library)
        yield array(2.5, first, library), row(second)
    for number in NUMBERS:
        for dtype in rng.choice(dtypes, 2):
            yield column(dtype), number
        yield number, row(rng.choice(dtypes))


def elementwise_difference(text, got, want, operands):
    has_ties = re.search(r"max|min|clip|clamp|elu", text)  # which of 0.0 and -0.0 is the larger depends on the machine
    is_complex_power = re.search(r"pow|\*\*", text) and as_numpy(got).dtype.kind == "c"
    ulps, scale = 1000 if is_complex_power else 8, 1.0 if re.search(r"gelu|[jy][01]", text) else 0.0
    return differences(got, want, operands, ulps, scale, not has_ties, unsettled(text, *operands))


@each_of(numpy=cases.NUMPY_ELEMENTWISE, torch=torch_cases.TORCH_ELEMENTWISE)
def test_elementwise_steps(name, text):
    operand_sets = elementwise_operands(text, *library_named(name))
    assert_like_eager(text, operand_sets, partial(elementwise_difference, text))


def test_the_sign_of_a_complex_number_at_its_limits():
    parts = np.array([0, 1e-320, -2, 1e308, np.inf, -np.inf, np.nan])
    z = np.empty((7, 7), complex)
    z.real, z.imag = parts[:, None], parts
    np.testing.assert_allclose(Interpreted(lambda z: np.sign(z))(z).view(float), np.sign(z).view(float), rtol=1e-15)


def array_operands(text, library, dtypes):
    rng = rng_for(text)

    def operand(shape, dtype):
        return array(small_values(rng, shape, dtype), dtype, library)

    def with_specials(shape, dtype):
        values = small_values(rng, shape, dtype).astype(float)
        values.flat[rng.choice(values.size, 3)] = rng.choice([np.nan, np.inf, -np.inf, -np.inf, -0.0], 3)
        return array(values, dtype, library)

    function = function_of(text)
    shapes = [x for x in SHAPES if eagerly(function, *[operand(x, DType.FLOAT64)] * 2) is not None] or SHAPES
    filled = [shape for shape in shapes if all(shape)]
    for shape in shapes:
        for dtype in (DType.FLOAT32, rng.choice(dtypes) if all(shape) else DType.COMPLEX128):
            yield operand(shape, dtype), operand(shape, dtype)
    for dtype in dtypes:
        yield operand(filled[0], dtype), operand(filled[0], dtype)
    for first, second in rng.choice(dtypes, (8 if uses_y(text) else 0, 2)):
        yield operand(filled[0], first), operand(filled[0], second)
    if not cases.FINITE_ONLY.search(text):
        for _ in range(4):
            yield with_specials(filled[0], DType.FLOAT32), with_specials(filled[0], DType.FLOAT32)


@each_of(numpy=cases.NUMPY_ARRAYS, torch=torch_cases.TORCH_ARRAYS + torch_cases.TORCH_IN_PLACE)
def test_functions_of_arrays(name, text):
    library, dtypes = library_named(name)
    text = f"(*{text}, 0)" if re.search(r"shape$|shape\(x\)|size\(\)", text) else text
    operand_sets = array_operands(text, library, dtypes)
    assert_like_eager(text, operand_sets, lambda got, want, _: differences(got, want, scale=1.0))


@each_of(numpy=cases.NUMPY_ARRAYS, torch=torch_cases.TORCH_ARRAYS)
def test_views_see_writes_and_copies_do_not(name, text):
    """Where only the strides would tell which of the two a result is, using it after a write is refused."""
    library, _ = library_named(name)
    derive, rng = function_of(text), rng_for(text)

    def first_array(x, y):
        result = derive(x, y)
        return result[0] if isinstance(result, tuple | list) else result

    def source_written(x, y):
        derived = first_array(source := copy.deepcopy(x), y)
        source += 10
        return derived + 0

    def derived_written(x, y):
        derived = first_array(source := copy.deepcopy(x), y)
        derived += 10
        return source

    for shape, dtype in itertools.product([(3, 3), (3,), ()], [DType.FLOAT64, DType.COMPLEX128]):
        x, y = (array(small_values(rng, shape, dtype), dtype, library) for _ in range(2))
        for function in (source_written, derived_written):
            if hasattr(eagerly(first_array, x, y), "shape") and (want := eagerly(function, x, y)) is not None:
                try:
                    fault = differences(Interpreted(function)(x, y), want, scale=10.0)
                except fusec.FusecError as error:
                    fault = None if "may share memory" in str(error) or REFUSALS.search(str(error)) else error
                assert not fault, f"{function.__name__} of {describe(x)}: {fault}"


def test_an_array_of_rank_zero_is_changed_in_place_but_a_scalar_is_not():
    def function(x):
        total = alias = np.zeros(())
        scalar = kept = np.einsum("i,i", x, x)
        total += x.sum()
        scalar += 1
        nested = also_kept = fusec.fuse(lambda x: x.sum())(x)
        nested *= 2
        return total, alias, scalar, kept, nested, also_kept

    assert not differences(Interpreted(function)(np.ones(3)), function(np.ones(3)))
    assert Interpreted(lambda x: operator.iadd(x, 1))(one := np.ones(())) is one and one == 2


def test_a_tensor_with_a_numpy_array_or_function_follows_numpy():
    torch = pytest.importorskip("torch")
    function = function_of("(x * np.arange(3), x * y, np.exp(x.int()), np.float64(2) * x, np.float64(1) / x)")
    operands = torch.ones(3), np.arange(3)
    assert not differences(Interpreted(function)(*operands), eagerly(function, *operands))


def test_a_tensors_standard_deviation_is_exact_for_equal_values_and_holds_huge_and_tiny_ones():
    torch = pytest.importorskip("torch")
    x = torch.tensor([[0.1, 0.1, 0.1], [1e25, 2e25, 4e25], [1e-25, 2e-25, 4e-25]])
    function = function_of("(x.std(1), y.std(1))")
    assert not differences(Interpreted(function)(x, x.double()), function(x, x.double()))
    assert Interpreted(function)(x, torch.full((1, 3), 0.1, dtype=torch.float64))[1] == 0
