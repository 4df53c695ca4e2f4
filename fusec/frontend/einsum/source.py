"""The einsum front end: one product of the operands, scaled and added to `out`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import CASTINGS, SCALARS, as_dtype, can_cast, convert, is_scalar, scalar_dtype, widened
from fusec.frontend.einsum.subscripts import Letter, Matched, Subscripts, match, parse, split_call
from fusec.frontend.operands import Operand, long_product
from fusec.frontend.rules import Category, EinsumLabels, OperandType, Signature, rules
from fusec.frontend.source import ArrayType, Probes, Traced
from fusec.ir.dtypes import DType, promote
from fusec.ir.expr import Expr, apply, cast
from fusec.ir.graph import Affine, Graph, Tensor, indices_in, read
from fusec.ir.graph.builder import GraphBuilder

__all__ = ["EinsumSource", "Factor", "check_keywords", "effective", "factor_dtype", "split_call"]


class _Marker(Enum):
    SCALING = "alpha and beta follow, each None if it has no effect"

    __hash__ = object.__hash__  # Enum's own is a Python call, and each scaled call hashes this


_SCALING, _KEYWORDS = _Marker.SCALING, frozenset({"alpha", "beta"})
_MOST_TRACES = 1024
# With each trace goes the place of each of its extents among a call's.
_traces: dict[tuple[Any, ...], tuple[Traced, list[int]]] = {}


class Factor(NamedTuple):
    """One of the factors alpha and beta."""

    dtype: DType
    supply: Callable[[DType], Expr]
    """Gives its value in the dtype asked for."""


@dataclass(frozen=True, init=False)
class EinsumSource:
    """`out = alpha * einsum(subscripts, *operands) + beta * out`, with NumPy's meaning of `dtype` and `casting`.

    The graph's output has the dtype of `out`, which is read only if beta is not 0. A scalar's Var has the dtype that it
    is used in, whatever its own type: an int may feed a float32.
    """

    subscripts: Subscripts
    dtype: DType | None
    casting: str
    conjugated: frozenset[int]
    """The positions of the operands that are conjugated."""

    def __init__(
        self, subscripts: str | Subscripts, dtype: Any = None, casting: str = "safe", conjugated: Iterable[int] = ()
    ) -> None:
        if not isinstance(subscripts, str | Subscripts):
            raise FusecTypeError(f"the subscripts must be a string, not {type(subscripts).__name__}")
        if not isinstance(casting, str) or casting not in CASTINGS:
            raise FusecValueError(f"casting must be one of {', '.join(CASTINGS)}, not {casting!r}")
        object.__setattr__(self, "subscripts", parse(subscripts) if isinstance(subscripts, str) else subscripts)
        object.__setattr__(self, "dtype", None if dtype is None else as_dtype(dtype))
        object.__setattr__(self, "casting", casting)
        object.__setattr__(self, "conjugated", frozenset(conjugated))

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """The operands, and the keywords `alpha` and `beta` where they have an effect."""
        if self.dtype and self.casting == "unsafe":
            args = tuple([_with_kernels_dtype(each, self.dtype) for each in args])
        if not kwargs:
            return args
        check_keywords(kwargs)
        alpha, beta = kwargs.get("alpha", 1), kwargs.get("beta", 0)
        if getattr(beta, "shape", None) == ():  # whether it is 0 must be known now
            beta = beta.item()
        alpha, beta = effective(alpha, 1), effective(beta, 0)
        return args if alpha is None and beta is None else (*args, _SCALING, alpha, beta)

    def steadiness(self, args: tuple[Any, ...]) -> Probes | None:
        return ()

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        """A graph's nodes depend only on the types, and on which extents are 1 or equal. Each kind is traced once."""
        extents, kinds = [1], list[Any]()
        for each in (*arguments, *(outs or ())):
            if isinstance(each, ArrayType):
                extents += each.shape
                kinds.append((each.dtype, len(each.shape)))
            else:
                kinds.append(type(each))
        places = dict(zip(extents, range(len(extents))))
        # Under autocast the dtypes can depend on the cheapest path, and so on the extents themselves.
        sizes = extents if (own_rules := rules()).autocast else map(places.get, extents)
        key = self, own_rules, None if outs is None else len(outs), *kinds, *sizes
        if not (known := _traces.get(key)):
            if len(_traces) >= _MOST_TRACES:
                _traces.clear()
            traced = self._trace(arguments, outs)
            known = _traces[key] = traced, [places[extent] for extent in traced.graph.extents.values()]
        like = known[0].graph
        own = dict(zip(like.extents, map(extents.__getitem__, known[1])))
        graph = Graph(like.inputs, like.ops, like.outputs, own, labels=like.labels, provenance=like.provenance)
        return Traced(graph, known[0].feeds)

    def _trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        if outs is not None and len(outs) != 1:
            raise FusecValueError(f"an einsum has one result, but out has {len(outs)} arrays")
        is_scaled = len(arguments) >= 3 and arguments[-3] is _SCALING
        *given, _, alpha, beta = arguments if is_scaled else (*arguments, None, None, None)
        builder = GraphBuilder()
        operands = [_input(builder, value, f"operand {number}") for number, value in enumerate(given)]
        feeds = list(range(len(given)))

        def factor(name: str, value: Any, position: int) -> Factor | None:
            if value is None:
                return None
            feeds.append(position)
            if name == "alpha" and isinstance(value, ArrayType) and not value.shape:
                return Factor(value.dtype, lambda dtype: convert(_input(builder, value, name).element, dtype))
            return Factor(factor_dtype(name, value), partial(_scalar, builder, name))

        out = outs[0] if outs else None
        old = None
        if out and beta is not None:
            old = _input(builder, out, "out")
            feeds.append(len(arguments))
        factors = factor("alpha", alpha, len(given) + 1), factor("beta", beta, len(given) + 2)
        types = [OperandType.of_array(*x) if isinstance(x, ArrayType) else OperandType.of_scalar(x) for x in given]
        result = self.add_to(builder, operands, types, out, old, *factors)
        return Traced(builder.finish([result]), tuple(feeds))

    def add_to(
        self,
        builder: GraphBuilder,
        operands: Sequence[Operand],
        types: Sequence[OperandType],
        out: ArrayType | None = None,
        old: Operand | None = None,
        alpha: Factor | None = None,
        beta: Factor | None = None,
    ) -> Tensor:
        """Defines the result. `old` is the present value of `out`, and is needed only with a `beta`."""
        matched = match(self.subscripts, [operand.shape for operand in operands])
        if out:
            _check_out(out, matched)
        elif beta:
            raise FusecValueError("beta is not 0, so the call needs an out to add to")
        operand_dtypes, dtype = self._signature(types, matched, out)
        operands = [_conjugate(each) if at in self.conjugated else each for at, each in enumerate(operands)]
        result = _add_product(builder, matched, operands, operand_dtypes)
        for factor in filter(None, (alpha, beta)):
            scaled = OperandType(dtype.arithmetic if factor.dtype.kind == "c" else dtype, Category.ARRAY)
            dtype = rules().common([scaled, OperandType(factor.dtype, Category.NUMBER)])
        final = out.dtype if out else dtype
        self._check_cast("the result for out", dtype, final)
        if not alpha and not beta and final is result.dtype:
            return result

        free = [builder.index(extent) for extent in builder.shape(result)]
        wide = (promote(dtype, final) if beta else dtype).arithmetic
        total = _scaled(alpha, convert(read(result, *free), wide))
        if beta and old:
            total = apply("add", total, _scaled(beta, convert(old.at([*map(Affine.of, free)]), wide)))
        return builder.define(free, convert(total, final))

    def _signature(self, types: Sequence[OperandType], matched: Matched, out: ArrayType | None) -> Signature:
        if not self.dtype and not out and (lowered := rules().autocast_einsum(types, EinsumLabels(*matched))):
            return lowered
        # As in NumPy, a wider `out` widens the arithmetic.
        dtype = self.dtype or promote(rules().product(types), *([out.dtype] if out else []))
        if self.dtype or self.casting in ("no", "equiv"):
            for number, given in enumerate(types):
                self._check_cast(f"operand {number}", given.dtype, dtype)
        # A number beside halves is not rounded to a half, in which it might overflow.
        is_unrounded = [each.category is Category.NUMBER and not self.dtype for each in types]
        return Signature(tuple(dtype.arithmetic if each else dtype for each in is_unrounded), dtype)

    def _check_cast(self, name: str, source: DType, target: DType) -> None:
        if not can_cast(source, target, self.casting):
            raise FusecTypeError(f"{name} is {source}, which cannot be cast to {target} under casting='{self.casting}'")


def _with_kernels_dtype(operand: Any, dtype: DType) -> Any:
    """No kernel reads Python's objects or long doubles, so NumPy casts those."""
    return operand.astype(dtype.numpy) if type(operand) is np.ndarray and operand.dtype.char in "OgG" else operand


def _add_product(
    builder: GraphBuilder, matched: Matched, operands: Sequence[Operand], dtypes: Sequence[DType]
) -> Tensor:
    """One Op that multiplies the operands, each as its dtype. A half result is not rounded yet."""
    # In a traced function, fusec spells other products as einsums too.
    users = Letter if builder.locate else str | int
    indices = {label: builder.index(n, label, isinstance(label, users)) for label, n in matched.extents.items()}
    factors = []
    for labels, operand, dtype in zip(matched.inputs, operands, dtypes):
        subscripts = [Affine.of(indices[label]) for label in labels]
        factor = widened(operand.broadcast_at(subscripts, [matched.extents[label] for label in labels]), dtype)
        # A step of its own shows that the wider dtype was asked for, so that no partial product is rounded to a half.
        is_promoted = operand.dtype.is_half and not dtype.is_half and len(operands) > 2
        factors.append(builder.element(indices_in(factor), factor) if is_promoted else factor)
    free = [indices.pop(label) for label in matched.output]
    return builder.define(free, long_product(*factors), list(indices.values()))


def _conjugate(operand: Operand) -> Operand:
    return Operand(apply("conjugate", operand.element), operand.shape) if operand.dtype.kind == "c" else operand


def _scaled(factor: Factor | None, value: Expr) -> Expr:
    if factor is None:
        return value
    wide = value.dtype
    if wide.kind == "c" and factor.dtype.kind != "c":  # two real products are cheaper than a complex one
        scale = factor.supply(wide.real)
        return apply("complex", *(apply("multiply", scale, apply(part, value)) for part in ("real", "imag")))
    return apply("multiply", cast(factor.supply(DType.INT64 if wide.kind in "iu" else wide), wide), value)


def check_keywords(kwargs: Mapping[str, Any]) -> None:
    if not _KEYWORDS.issuperset(kwargs):
        raise FusecTypeError(f"an einsum takes the keywords alpha, beta and out, not {min(kwargs.keys() - _KEYWORDS)}")


def effective(factor: Any, neutral: int) -> Any:
    """Gives None for a factor without effect, and an int for a whole one, so that integer results stay exact."""
    if not issubclass(type(factor), SCALARS):
        return factor
    if factor == neutral:
        return None
    is_whole = isinstance(factor, float) and factor.is_integer() and abs(factor) < 2.0**53
    return int(factor) if is_whole else factor


def factor_dtype(name: str, value: Any) -> DType:
    if not is_scalar(value):
        raise FusecTypeError(f"{name} must be a number, not {'an array' if hasattr(value, 'shape') else repr(value)}")
    return scalar_dtype(value)


def _input(builder: GraphBuilder, value: Any, name: str) -> Operand:
    if isinstance(value, ArrayType):
        tensor = builder.array(*value)
        builder.names[tensor.name] = name.replace(" ", "")
        return Operand.of(tensor, builder)
    if not is_scalar(value):
        raise FusecTypeError(f"{name} must be an array or a number, not {type(value).__name__}")
    dtype = scalar_dtype(value)
    return Operand(cast(_scalar(builder, name, dtype.arithmetic), dtype))


def _scalar(builder: GraphBuilder, name: str, dtype: DType) -> Expr:
    scalar = builder.scalar(dtype)
    builder.names[scalar.name] = name.replace(" ", "")
    return scalar


def _check_out(out: ArrayType, matched: Matched) -> None:
    shape = tuple(matched.extents[label] for label in matched.output)
    if len(out.shape) != len(shape):
        raise FusecValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    for label, extent, given in zip(matched.output, shape, out.shape):
        if given != extent:
            raise FusecValueError(f"index {label} is {extent} in the operands but {given} in out")
