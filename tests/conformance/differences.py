"""The tests of NumPy's that fusec fails on purpose. Each difference is a row of a table in docs/backends.md."""

from typing import NamedTuple


class Difference(NamedTuple):
    row: str
    error: str
    """A pattern for the test's error, so that a failure of another kind is not excused."""
    tests: tuple[str, ...]


DIFFERENCES = [
    Difference(
        "dtypes",
        "dtype (object|float128|complex256) is not supported",
        (
            *(f"test_einsum_sums_{name}" for name in ("object", "longdouble", "clongdouble")),
            *("test_einsum_object_errors", "test_object_loop", "test_different_paths[g]", "test_different_paths[G]"),
        ),
    ),
    Difference("views", r"assert_\(b.base is a", ("test_einsum_views",)),
    Difference("layout", r"assert_\(tmp.flags.[cf]_contiguous is False", ("test_output_order",)),
    Difference("labels", r"ValueError.*\[0, 52\]", ("test_subscript_range",)),
    Difference("casts to `out`", "cannot be cast to int64 under casting='safe'", ("test_einsum_0d_out",)),
    Difference(
        "errors",
        "'b'.* does not match .index b is both|the path leaves operands out",
        ("test_einsum_errors[einsum-True]", "test_einsum_errors[einsum-False]", "test_path_type_input_invalid"),
    ),
]
