"""Finds out which of a call's arrays overlap in memory, and what must then change for it to give eager results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fusec.errors import FusecValueError
from fusec.frontend.source import Overlap, Traced, are_nested
from fusec.runtime.arrays import Strided
from fusec.support.caches import BoundedCache
from fusec.support.scripts import Script

if TYPE_CHECKING:
    from fusec.runtime.execute.forms import Form

_MOST_WORK = 1 << 20

Retrace = Callable[[Sequence[Any], "int | None", Mapping[tuple[int, int], Overlap]], Traced]
"""Traces a call's chain again, given its described arguments, its count of outs and its overlaps."""


class Hazard(NamedTuple):
    """An array that is written and another, which are not empty, and which may overlap in a later call."""

    positions: tuple[int, int]
    first: Strided
    second: Strided

    def emit(self, script: Script) -> str:
        """Emits a condition that holds if the two arrays' ranges of addresses overlap."""
        (first_low, first_high), (second_low, second_high) = self.first.bounds, self.second.bounds
        return f"{script.name(first_low - second_high)} < {self.emit_offset()} < {script.name(first_high - second_low)}"

    def emit_offset(self) -> str:
        first, second = self.positions
        return f"{self.second.emit_address(f'v{second}')} - {self.first.emit_address(f'v{first}')}"

    def is_real(self, offset: int) -> bool:
        """Whether the two arrays have an element in common, if the second starts so many bytes after the first."""
        return _may_overlap(self.first.as_numpy(), self.second._replace(address=self.first.address + offset).as_numpy())


def hazards(traced: Traced, arguments: Sequence[Any]) -> list[Hazard]:
    """An out may be the very array of an operand, which the signature shows, and which its binding allows for."""
    written, changed = {each.position for each in traced.stores}, {each.position for each in traced.writes}
    picked = {each.position for each in traced.picked.windows.values()}
    arrays = {at for at in (*traced.feeds, *written) if isinstance(arguments[at], Strided) and all(arguments[at].shape)}
    return [
        Hazard((first, second), arguments[first], arguments[second])
        for first in sorted(written & arrays)
        for second in sorted(arrays - {first})
        if first in changed or second in written or second in picked or arguments[first] != arguments[second]
    ]


class Overlaps:
    """Tests one call's hazards. The ranges of addresses are compared first, since they hardly ever overlap."""

    def __init__(self, hazards: Sequence[Hazard], form: Form, retrace: Retrace) -> None:
        self._hazards, self._retrace, self._has_ranks = hazards, retrace, bool(form.options.comm)
        self._targets = {each.position: each.target for each in form.traced.writes}
        self._outs = {each.position for each in form.traced.stores} - self._targets.keys()
        self._changes: BoundedCache[tuple[Any, ...], _Allowing | None] = BoundedCache(256)

    @staticmethod
    def of(form: Form, retrace: Retrace) -> Overlaps | None:
        return Overlaps(found, form, retrace) if (found := hazards(form.traced, form.arguments)) else None

    def emit(self, script: Script, change: str) -> str:
        """Emits a condition that holds if the call's form must change, and that then sets the variable `change`."""
        tests = [each.emit(script) for each in self._hazards]
        offsets = "".join([f"{each.emit_offset()} if {test} else None, " for each, test in zip(self._hazards, tests)])
        return f"({' or '.join(tests)}) and ({change} := {script.name(self._change)}(({offsets})))"

    def _change(self, offsets: tuple[int | None, ...]) -> _Allowing | None:
        try:
            return self._changes[offsets]
        except KeyError:
            pairs = [(each, offset) for each, offset in zip(self._hazards, offsets) if offset is not None]
            return self._changes.remember(offsets, self._allowing([pair for pair in pairs if Hazard.is_real(*pair)]))

    def _allowing(self, real: Iterable[tuple[Hazard, int]]) -> _Allowing | None:
        deferred, overlaps = set(), {}
        for (positions, first, second), offset in real:
            if positions[1] in self._outs:
                is_argument = positions[0] in self._targets
                raise FusecValueError(
                    f"{'a written argument and out' if is_argument else 'two arrays of out'} share memory"
                )
            if positions[0] in self._outs:
                deferred.add(positions[0])
            elif self._has_ranks:
                raise self._targets[positions[0]].refusal("under comm=, {} must lie apart from the other arguments")
            else:
                is_alike = (first.dtype, first.swapped, first.pending) == (second.dtype, second.swapped, second.pending)
                overlaps[positions] = Overlap(offset, first.strides, second.strides, is_alike)
        if self._has_ranks or not (deferred or overlaps):  # among ranks, all stores are deferred
            return None
        return _Allowing(frozenset(deferred), tuple(overlaps.items()), self._retrace)


class _Allowing(NamedTuple):
    """The change of a Form for arguments that overlap. An out is written last, so that needs no other trace."""

    deferred: frozenset[int]
    overlaps: tuple[tuple[tuple[int, int], Overlap], ...]
    retrace: Retrace

    def __call__(self, form: Form) -> Form:
        from fusec.runtime.execute.constants import placed  # slow to import

        traced = form.traced
        if self.overlaps:
            traced = self.retrace(form.arguments, form.outs, dict(self.overlaps))
            if _numbers_needed(traced) != _numbers_needed(form.traced):
                raise traced.writes[0].target.refusal("arguments overlap in a way that cannot be traced: pass copies")
            form = form._replace(constants=placed(traced.constants, form.library.device_id))
        stores = [each._replace(is_deferred=True) if each.position in self.deferred else each for each in traced.stores]
        return form._replace(traced=replace(traced, stores=tuple(stores)), may_overlap=False)


def _numbers_needed(traced: Traced) -> object:
    """A call gets to its overlaps only once its numbers have passed the tests of the first trace."""
    return traced.pinned, [pick._replace(assumed_divisor=1) for pick in traced.picked.picks], traced.picked.comparisons


def has_overlapping_elements(array: Strided) -> bool:
    """Whether two of its elements overlap, as those of a broadcast array do."""
    if are_nested(array.strides, array.shape, array.dtype.itemsize):
        return False
    # Overlap depends only on the difference of two subscripts, so the leading ones that are equal can be taken as 0.
    rest = array.as_numpy()
    while rest.ndim and rest.size:
        if _may_overlap(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False


def _may_overlap(first: np.ndarray, second: np.ndarray) -> bool:
    return np.may_share_memory(first, second, _MOST_WORK)  # type: ignore[arg-type]
