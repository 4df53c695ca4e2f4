"""Scatters and Puts. The library sees rows of terms, and for each the number of a row of the result."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from fusec.ir.dtypes import DType
from fusec.runtime.interpreter.builder import Builder
from fusec.runtime.interpreter.gathers import flat_key, strays
from fusec.runtime.interpreter.reads import Form, dense, positions
from fusec.runtime.interpreter.steps import (
    NO_AXIS,
    Array,
    Axis,
    Binder,
    Declined,
    Kind,
    Step,
    Value,
    View,
    dense_strides,
    runs_of,
)

_INT = DType.INT64


class Rows:
    """The terms of an Op that has keys, as a matrix."""

    def __init__(
        self, builder: Builder, keys: Sequence[tuple[Axis, Value]], free: Sequence[Axis], summed: Sequence[Axis]
    ) -> None:
        """Each key comes with its place among the `free` axes."""
        self._builder = builder
        keyed = {axis for _, key in keys if isinstance(key, Array) for axis, stride in key.strides.items() if stride}
        # A free axis along which the keys change is one more key, and one more axis of the rows.
        batch = [axis for axis in free if axis in keyed]
        self._keys = [*((axis, positions(builder, Form(((axis, 1),)))) for axis in batch), *keys]
        self._sources = [*batch, *summed]
        self._places = [place for place, _ in self._keys if place != NO_AXIS]
        self._columns = [axis for axis in free if axis not in self._places]
        extents = [1 if place == NO_AXIS else builder.extents[place] for place, _ in self._keys]
        self._row = flat_key(builder, [(key, n) for (_, key), n in zip(self._keys, extents)])

    def scatter(self, reducer: str, term: Value, into: Array | None) -> Array:
        builder, places, columns = self._builder, self._places, self._columns
        if (bind := builder.backend.scatter(reducer, term.dtype)) is None:
            raise Declined(f"{builder.backend.name} has no scatter by {reducer} in {term.dtype}")
        result = builder.temporary(term.dtype, [*places, *columns])
        if into and into.strides == result.strides:
            result = into
        terms = dense(builder, builder.stored(term), [*self._sources, *columns])
        views = builder.merged_view(terms, [self._sources, columns]), builder.merged_view(result, [places, columns])
        self._add_step("scatter", bind, self._row, *views)
        builder.flops += builder.volume([*self._sources, *columns])
        return result

    def put(self, value: Value, result: Array) -> Array:
        """The result may have any strides, so its rows are counted in the largest unit that divides them all."""
        builder, strides = self._builder, result.strides
        unit = gcd(*[strides[place] for place in self._places]) or result.dtype.itemsize
        low, high = Form(tuple([(place, strides[place] // unit) for place in self._places])).span(builder.extents)
        row = self._row
        if not dense_strides(self._places, builder.extents, unit)[0].items() <= strides.items():
            row = builder.constant(-low, _INT)
            for place, key in self._keys:
                step = builder.constant(strides.get(place, 0) // unit, _INT)
                row = builder.apply("add", [builder.apply("multiply", [key, step], _INT), row], _INT)
            is_lost = strays(builder, self._row, builder.volume(self._places))
            row = builder.apply("select", [is_lost, builder.constant(high - low + 1, _INT), row], _INT)
        columns, rows = [axis for axis in result.order if axis in self._columns], builder.axis(high - low + 1)
        values = dense(builder, builder.stored(value), order := [*self._sources, *columns])
        if values.buffer is result.buffer:
            values = builder.copy(values, builder.temporary(values.dtype, order))
        target = result.along({rows: unit} | {axis: strides[axis] for axis in columns}, low * unit)
        if result.dtype.is_half:  # not all libraries have both kinds
            values, target = values.as_dtype(DType.INT16), target.as_dtype(DType.INT16)
        runs = runs_of(columns, [strides], builder.extents)
        views = builder.merged_view(values, [self._sources, *runs]), builder.merged_view(target, [[rows], *runs])
        self._add_step("put", builder.backend.put(), row, *views)
        return result

    def _add_step(self, name: str, bind: Binder, row: Value, terms: View, result: View) -> None:
        builder, sources, rates = self._builder, self._sources, self._builder.backend.rates
        vector = builder.merged_view(dense(builder, builder.stored(row), sources), [sources])
        seconds = 4 * rates.call + builder.volume(sources) * (rates.row + builder.volume(self._columns) * rates.strided)
        builder.steps.append(Step(name, Kind.WHOLE, bind, [vector, terms, result], seconds))
