"""Address arithmetic for Lanes, which must not overflow. Constants stay Python ints until they meet a variable."""

from __future__ import annotations

from functools import reduce
from math import log2

from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Const, Expr, apply, cast

Int = Expr | int


def integer(value: Int, dtype: DType = DType.INT32) -> Expr:
    return Const(value, dtype) if isinstance(value, int) else value


def binary(operator: str, left: Int, right: Int) -> Expr:
    """`operator` in the wider of the two operands' types."""
    is_wide = any(each.dtype is DType.INT64 if isinstance(each, Expr) else abs(each) >= 2**31 for each in (left, right))
    dtype = DType.INT64 if is_wide else DType.INT32
    return apply(operator, cast(integer(left, dtype), dtype), cast(integer(right, dtype), dtype))


def add(*terms: Int) -> Int:
    constant = sum(term for term in terms if isinstance(term, int))
    varying: list[Int] = [term for term in terms if isinstance(term, Expr)]
    if constant or not varying:
        varying.append(constant)
    return reduce(lambda left, right: binary("plus", left, right), varying)


def subtract(left: Int, right: Int) -> Int:
    if isinstance(left, int) and isinstance(right, int):
        return left - right
    return left if right == 0 else binary("minus", left, right)


def multiply(left: Int, right: Int) -> Int:
    if isinstance(left, int) and isinstance(right, int):
        return left * right
    if left == 0 or right == 0:
        return 0
    return left if right == 1 else right if left == 1 else binary("times", left, right)


def quotient(value: Int, divisor: Int) -> Int:
    if isinstance(value, int) and isinstance(divisor, int):
        return value // divisor
    return value if divisor == 1 else binary("quotient", value, divisor)


def modulo(value: Int, divisor: Int) -> Int:
    if isinstance(value, int) and isinstance(divisor, int):
        return value % divisor
    return 0 if divisor == 1 else binary("modulo", value, divisor)


def less(left: Int, right: Int) -> Expr:
    return binary("less", left, right)


def all_of(*conditions: Expr) -> Expr:
    open_questions = [condition for condition in conditions if condition != TRUE]
    return reduce(lambda left, right: apply("bitwise_and", left, right), open_questions) if open_questions else TRUE


def digits_of(value: Int, sizes: list[Int], *, fits: bool = True) -> list[Int]:
    """`value` in a mixed radix, least significant digit first. Unless it `fits`, it wraps round."""
    digits: list[Int] = []
    weight: Int = 1
    for place, size in enumerate(sizes, 1):
        digit = quotient(value, weight)
        digits.append(digit if fits and place == len(sizes) else modulo(digit, size))
        weight = multiply(weight, size)
    return digits


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def nearest_power_of_two(number: float) -> int:
    """Nearness is by ratio, and the result is at least 1."""
    return 1 << max(0, round(log2(number)))


def reciprocal(divisor: int) -> tuple[int, int]:
    """A 32-bit multiplier and a shift, such that `n // divisor == n * multiplier >> 31 + shift` below 2^31."""
    shift = (divisor - 1).bit_length()
    return ceil_div(1 << 31 + shift, divisor), shift
