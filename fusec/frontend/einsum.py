"""The einsum front end. One call of `fusec.einsum` is:

    subscripts, operands = split_call(args)                  # needless when args[0] is a str
    source = EinsumSource(subscripts, dtype, casting)        # hashable; parses and checks, so keep it in a cache
    source.arguments(operands, {"alpha": a, "beta": b})      # just `operands` when alpha is 1 and beta is 0

Lists and other array-likes among the operands must be made arrays by the caller; scalars can stay as they are.

Inside a traced function the operands of any Source may be `fusec.frontend.tracing.TracedArray`s. These are unhashable
and no cached signature holds their type, so it is enough to look for them where an unknown type of argument or of `out`
is met, and then to return `fusec.frontend.tracing.inline(source, args, kwargs, out)` in place of running anything.
The tracer knows a compiled function by its attribute `source`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import CASTINGS, SCALARS, as_dtype, can_cast, convert, promote_weakly, scalar_dtype, widened
from fusec.frontend.operands import Operand
from fusec.frontend.source import ArrayType, Traced
from fusec.frontend.subscripts import Matched, Subscripts, match, parse, split_call
from fusec.ir.builder import GraphBuilder
from fusec.ir.dtypes import DType, promote
from fusec.ir.expr import Expr, apply, cast, product
from fusec.ir.graph import Affine, Tensor

__all__ = ["EinsumSource", "add_einsum", "split_call"]


class _Marker(Enum):
    SCALING = "alpha and beta follow, each None if it has no effect"


@dataclass(frozen=True, init=False)
class EinsumSource:
    """`out = alpha * einsum(subscripts, *operands) + beta * out`, with NumPy's meaning of `dtype` and `casting`.

    The graph's output has the dtype of `out`, which is read only if beta is not 0. A scalar's Var has the dtype that it
    is used in, whatever its own type: an int may feed a float32.
    """

    subscripts: Subscripts
    dtype: DType | None
    casting: str

    def __init__(self, subscripts: str | Subscripts, dtype: Any = None, casting: str = "safe") -> None:
        if not isinstance(subscripts, str | Subscripts):
            raise FusecTypeError(f"the subscripts must be a string, not {type(subscripts).__name__}")
        if not isinstance(casting, str) or casting not in CASTINGS:
            raise FusecValueError(f"casting must be one of {', '.join(CASTINGS)}, not {casting!r}")
        object.__setattr__(self, "subscripts", parse(subscripts) if isinstance(subscripts, str) else subscripts)
        object.__setattr__(self, "dtype", None if dtype is None else as_dtype(dtype))
        object.__setattr__(self, "casting", casting)

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """The operands, and the keywords `alpha` and `beta` where they have an effect."""
        if not kwargs:
            return args
        if unknown := kwargs.keys() - {"alpha", "beta"}:
            raise FusecTypeError(f"an einsum takes the keywords alpha, beta and out, not {min(unknown)}")
        alpha, beta = _factor(kwargs.get("alpha", 1), 1), _factor(kwargs.get("beta", 0), 0)
        return args if alpha is None and beta is None else (*args, _Marker.SCALING, alpha, beta)

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        is_scaled = len(arguments) >= 3 and arguments[-3] is _Marker.SCALING
        *given, _, alpha, beta = arguments if is_scaled else (*arguments, None, None, None)
        builder = GraphBuilder()
        operands = [_input(builder, value, f"operand {number}") for number, value in enumerate(given)]
        matched = match(self.subscripts, [operand.shape for operand in operands])
        out = _checked_out(outs, matched, is_read=beta is not None)
        dtype = self._common_dtype(operands, out)
        result = add_einsum(builder, matched, operands, dtype)

        feeds = list(range(len(given)))
        terms = [Operand.of(result, builder)]
        factors: list[Expr | None] = []
        for position, name, value in ((len(given) + 1, "alpha", alpha), (len(given) + 2, "beta", beta)):
            if value is not None:
                dtype = promote_weakly(dtype, _factor_dtype(name, value))
                feeds.append(position)
        for name, value in (("alpha", alpha), ("beta", beta)):
            factors.append(None if value is None else _factor_input(builder, _factor_dtype(name, value), dtype))
        if out and not can_cast(dtype, out.dtype, self.casting):
            raise FusecTypeError(
                f"the {dtype} result cannot be cast to out's {out.dtype} under casting='{self.casting}'"
            )
        if out and beta is not None:
            terms.append(_input(builder, out, "out"))
            feeds.append(len(arguments))
        final = out.dtype if out else dtype
        if is_scaled or final is not result.dtype:
            result = _combine(builder, terms, factors, dtype, final)
        return Traced(builder.finish([result]), tuple(feeds))

    def _common_dtype(self, operands: Sequence[Operand], out: ArrayType | None) -> DType:
        # As in NumPy, a wider `out` widens the arithmetic.
        dtype = self.dtype or promote(*{each.dtype for each in (*operands, *([out] if out else []))})
        for number, operand in enumerate(operands):
            if not can_cast(operand.dtype, dtype, self.casting):
                raise FusecTypeError(
                    f"operand {number} is {operand.dtype}, which cannot be cast to {dtype} under casting='{self.casting}'"
                )
        return dtype


def add_einsum(builder: GraphBuilder, matched: Matched, operands: Sequence[Operand], dtype: DType) -> Tensor:
    """One Op that multiplies the operands as `dtype`s. The result is a `dtype.arithmetic`: not yet rounded to a half."""
    indices = {label: builder.index(extent) for label, extent in matched.extents.items()}
    factors = []
    for labels, operand in zip(matched.inputs, operands):
        subscripts = [Affine.of(indices[label]) for label in labels]
        factors.append(widened(operand.broadcast_at(subscripts, [matched.extents[label] for label in labels]), dtype))
    while len(factors) > 32:  # keeps the tree shallow
        factors = [product(factors[start : start + 16]) for start in range(0, len(factors), 16)]
    free = [indices.pop(label) for label in matched.output]
    return builder.define(free, product(factors), list(indices.values()))


def _factor(value: Any, neutral: int) -> Any:
    """None for a factor without effect, and an int for a whole one, so that integer results stay exact."""
    if not isinstance(value, SCALARS):
        return value
    if value == neutral:
        return None
    return int(value) if isinstance(value, float) and value.is_integer() and 0 < abs(value) < 2**53 else value


def _factor_dtype(name: str, value: Any) -> DType:
    if isinstance(value, SCALARS):
        return scalar_dtype(value)
    raise FusecTypeError(f"{name} must be a number, not {'an array' if isinstance(value, ArrayType) else repr(value)}")


def _factor_input(builder: GraphBuilder, own: DType, dtype: DType) -> Expr:
    wide = dtype.arithmetic
    passed = DType.INT64 if wide.kind in "iu" else wide if own.kind == "c" else wide.real
    return cast(builder.scalar(passed), wide)


def _input(builder: GraphBuilder, value: Any, name: str) -> Operand:
    if isinstance(value, ArrayType):
        return Operand.of(builder.array(*value), builder)
    if not isinstance(value, SCALARS):
        raise FusecTypeError(f"{name} must be an array or a number, not {type(value).__name__}")
    dtype = scalar_dtype(value)
    return Operand(cast(builder.scalar(dtype.arithmetic), dtype))


def _checked_out(outs: Sequence[ArrayType] | None, matched: Matched, is_read: bool) -> ArrayType | None:
    if outs is None:
        if is_read:
            raise FusecValueError("beta is not 0, so the call needs an out to add to")
        return None
    if len(outs) != 1:
        raise FusecValueError(f"an einsum has one result, but out has {len(outs)} arrays")
    shape = tuple(matched.extents[label] for label in matched.output)
    if len(outs[0].shape) != len(shape):
        raise FusecValueError(f"out has shape {outs[0].shape}, but the result has shape {shape}")
    for label, extent, given in zip(matched.output, shape, outs[0].shape):
        if given != extent:
            raise FusecValueError(f"index {label} is {extent} in the operands but {given} in out")
    return outs[0]


def _combine(
    builder: GraphBuilder, terms: Sequence[Operand], factors: Sequence[Expr | None], dtype: DType, final: DType
) -> Tensor:
    """The sum of the terms, each times its factor, computed as `dtype` and rounded once, to `final`."""
    free = [builder.index(extent) for extent in terms[0].shape]
    values = [convert(term.at([*map(Affine.of, free)]), dtype.arithmetic) for term in terms]
    scaled = [value if factor is None else apply("multiply", factor, value) for factor, value in zip(factors, values)]
    total = apply("add", *scaled) if len(scaled) > 1 else scaled[0]
    return builder.define(free, convert(convert(total, dtype), final))
