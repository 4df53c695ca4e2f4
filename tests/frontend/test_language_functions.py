"""The built-in functions, against NumPy, SciPy and Python's math."""

import math

import numpy as np
import pytest
from scipy import special

import fusec
from fusec.frontend.language.functions import BUILT_INS
from tests.kits.language_programs import assert_same, c128, run

SMALL = np.linspace(0.05, 0.95, 10)

NUMPY_NAMES = {f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")}
NUMPY_NAMES |= {"min": "minimum", "max": "maximum", "fdivide": "divide"}
SCIPY_NAMES = {"tgamma": "gamma", "lgamma": "gammaln", "cyl_bessel_i0": "i0", "cyl_bessel_i1": "i1"}
SCIPY_NAMES |= {"normcdf": "ndtr", "normcdfinv": "ndtri", "sigmoid": "expit"}

_hypot = np.vectorize(math.hypot)

REFERENCES = {
    **{name: getattr(np, other) for name, other in NUMPY_NAMES.items()},
    **{name: getattr(special, other) for name, other in SCIPY_NAMES.items()},
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
    "logb": lambda x: np.frexp(x)[1] - 1.0,
    "rsqrt": lambda x: x**-0.5,
    "rcbrt": lambda x: x ** (-1 / 3),
    "relu": lambda x: np.maximum(x, 0),
    "remainder": np.vectorize(math.remainder),
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "fma": lambda x, y, z: x * y + z,
    **dict.fromkeys(["norm3d", "norm4d"], _hypot),
    **dict.fromkeys(["rhypot", "rnorm3d", "rnorm4d"], lambda *values: 1 / _hypot(*values)),
}


def reference(name):
    return REFERENCES.get(name) or getattr(np, name, None) or getattr(special, name)


def call(name, count):
    return f"Y(i) = {name}({', '.join(f'x{n}(i)' for n in range(count))})"


def test_the_built_ins_are_the_64_with_min_max_and_six_more():
    assert len(BUILT_INS) == 64 + 2 + 6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BUILT_INS)
def test_ordinary_values(name, dtype):
    arguments = [np.roll(SMALL + (name == "acosh") + n / 64, 3 * n).astype(dtype) for n in range(BUILT_INS[name].arity)]
    expected = reference(name)(*(each.astype(np.float64) for each in arguments)).astype(dtype)
    assert_same(run(call(name, len(arguments)), *arguments), expected)


@pytest.mark.parametrize("name", [name for name, function in BUILT_INS.items() if function.takes_complex])
def test_complex_values(name):
    arguments = [c128(5) for _ in range(BUILT_INS[name].arity)]
    assert_same(run(call(name, len(arguments)), *arguments), reference(name)(*arguments))


def hard_cases(dtype):
    """Where the obvious formula for a composed function goes wrong: the arguments, and then the exact result."""
    info, inf, nan = np.finfo(dtype), np.inf, np.nan
    below_half, odd = np.nextafter(dtype(0.5), dtype(0)), 2.0**info.nmant + 1
    large = 2.0 ** (info.maxexp - 5)
    powers = np.array([info.smallest_subnormal, info.tiny, 1, 2.0**40, large], dtype)
    near = np.concatenate([powers, np.nextafter(powers[1:], dtype(0)), [info.max]])
    return {
        "sinpi": ([0, -0.0, 1, -3, 1e6, 2.5, -2.5, 1e6 + 1.5, large, inf], [0, -0.0, 0, -0.0, 0, 1, -1, -1, 0, nan]),
        "cospi": ([0, 0.5, -1.5, 1, 1e6 + 0.5, odd, large], [1, 0, 0, -1, 0, -1, 1]),
        "round": ([0.5, -0.5, 2.5, -0.25, below_half, odd, -inf, nan], [1, -1, 3, -0.0, 0, odd, -inf, nan]),
        "logb": ([*near, 0, -inf, nan, -6], [*(np.frexp(near)[1] - 1), -inf, inf, nan, 2]),
        "remainder": (
            [5, 7, -5, 3, -4, info.max, 1, inf, large],
            [2, 2, -2, inf, 2, info.max, 0, 1, 3],
            [1, -1, -1, 3, -0.0, 0, nan, nan, math.remainder(large, 3)],
        ),
        "fdim": ([inf, 1, 3, nan], [inf, 2, 1, 0], [0, 0, 2, nan]),
        "norm3d": ([3 * large, 3 / large, inf], [4 * large, 4 / large, nan], [0, 0, 0], [5 * large, 5 / large, inf]),
        "normcdf": ([-inf, 0, inf, nan], [0, 0.5, 1, nan]),
        "sigmoid": ([-inf, -1e4, 0, 1e4], [0, 0, 0.5, 1]),
        "exp10": ([0, 1, 2, -inf], [1, 10, 100, 0]),
    }


def assert_exact(name, got, expected):
    expected = np.array(expected, got.dtype)
    np.testing.assert_array_max_ulp(*(np.nan_to_num(each, nan=7) for each in (got, expected)), name == "exp10")
    np.testing.assert_array_equal(np.signbit(got[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", hard_cases(np.float64))
def test_hard_values(name, dtype):
    *arguments, expected = hard_cases(dtype)[name]
    assert_exact(name, run(call(name, len(arguments)), *(np.array(each, dtype) for each in arguments)), expected)


@pytest.mark.parametrize(("name", "dtype"), [("sinpi", np.float32), ("logb", np.float32), ("logb", np.float64)])
def test_hard_values_in_generated_code(name, dtype, device):
    values, expected = hard_cases(dtype)[name]
    assert_exact(name, device.get(fusec.compile(call(name, 1))(device.put(np.array(values, dtype)))), expected)


def test_normcdf_is_accurate_far_into_the_lower_tail(device):
    x = np.linspace(-12.5, 3, 500, dtype=np.float32)
    got = device.get(fusec.compile(call("normcdf", 1))(device.put(x)))
    np.testing.assert_allclose(got, special.ndtr(x.astype(np.float64)), rtol=1.5e-6)


def test_lgamma_is_infinite_at_both_infinities():
    assert_same(run("Y(i) = lgamma(x(i))", np.array([-np.inf, np.inf, 1])), np.array([np.inf, np.inf, 0]))
