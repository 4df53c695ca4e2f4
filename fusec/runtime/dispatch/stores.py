"""The arrays that a call writes to: those of `out`, and the arguments that its function changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import can_cast, convert
from fusec.frontend.source import Target, Traced
from fusec.ir.graph import Graph, Index, Op, Tensor, read
from fusec.ir.graph.picks import Store
from fusec.runtime.arrays import Library, Strided
from fusec.runtime.arrays.foreign import BorrowedArray
from fusec.runtime.arrays.sealed import UNCHANGEABLE
from fusec.runtime.arrays.uploads import Upload
from fusec.runtime.dispatch.arguments import describe
from fusec.runtime.dispatch.overlap import has_overlapping_elements
from fusec.support.scripts import Script

if TYPE_CHECKING:
    from fusec.runtime.execute.forms import Form

_OUT = Target()


def into_outs(traced: Traced, arguments: Sequence[Any], outs: int) -> Traced:
    """The trace with its results stored in the last arguments."""
    start = len(arguments) - outs
    graph = _cast_to(arguments[start:], traced.graph, len(traced.graph.outputs) - len(traced.stores))
    return replace(traced, graph=graph, stores=(*[Store(n, start + n) for n in range(outs)], *traced.stores))


def _cast_to(outs: Sequence[Strided], graph: Graph, results: int) -> Graph:
    """The graph with its first outputs, which are the results, cast to the outs, which must be able to hold them."""
    if len(outs) != results:
        raise FusecValueError(f"out must have one array for each result, {results}, not {len(outs)}")
    ops, outputs = list(graph.ops), list(graph.outputs)
    for number, (out, result) in enumerate(zip(outs, graph.outputs)):
        name = f"out[{number}]" if len(outs) > 1 else "out"
        if out.shape != graph.shape(result):
            raise FusecValueError(f"{name} has shape {out.shape}, but the result has shape {graph.shape(result)}")
        if not can_cast(result.dtype, out.dtype, "safe"):
            raise FusecTypeError(f"the {result.dtype} result cannot be cast safely to {name}, which is {out.dtype}")
        if out.dtype is not result.dtype:
            free = tuple(Index(f"o{axis}", size) for axis, size in enumerate(result.shape))
            outputs[number] = Tensor(f"out{number}", out.dtype, result.shape)
            ops.append(Op(outputs[number], free, convert(read(result, *free), out.dtype)))
    return graph if len(ops) == len(graph.ops) else replace(graph, ops=tuple(ops), outputs=tuple(outputs))


def _targets(traced: Traced) -> dict[int, Target]:
    """Each array that the call writes to, by its position."""
    return {each.position: _OUT for each in traced.stores} | {each.position: each.target for each in traced.writes}


def emit_claims(form: Form, script: Script) -> None:
    """Adds the lines that tell each written array's library. It raises now for one that no call could write."""
    for position, target in _targets(form.traced).items():
        require_writable(array := form.arguments[position], target)
        # `claim_replaced` has the array behind a ForeignArray.
        if not array.is_borrowed and type(array.library).claim is not Library.claim:
            script.lines.append(f"{script.name(array.library.claim)}(arguments[{position}], {script.name(target)})")


def claim_replaced(traced: Traced, given: Sequence[Any], settled: Sequence[Any]) -> list[Upload]:
    """Claims the written arrays of which a bound call sees only stand-ins. Gives those that must be copied back."""
    uploads = []
    for position, target in _targets(traced).items():
        if (stand_in := settled[position]) is given[position]:
            continue
        is_writable = isinstance(stand_in, Upload) or (isinstance(stand_in, BorrowedArray) and stand_in.is_writable)
        if not (is_writable and isinstance(array := describe(given[position]), Strided)):
            raise target.refusal("{} is immutable, or is not exported as writable: return the new value")
        require_writable(array, target)
        if isinstance(stand_in, Upload):
            _require_own_upload(stand_in, target, settled)
            uploads.append(stand_in)
        array.library.claim(given[position], target)
    return uploads


def require_writable(array: Strided, target: Target) -> None:
    if array.seal:
        raise target.refusal(UNCHANGEABLE)
    if array.pending:
        raise target.refusal("{} is a lazily conjugated or negated view, which cannot be written")
    if has_overlapping_elements(array):
        raise target.refusal(f"the elements of {{}} overlap: it has shape {array.shape} and strides {array.strides}")


def _require_own_upload(upload: Upload, target: Target, settled: Sequence[Any]) -> None:
    """Copies on a GPU do not share memory as their originals do. An out is written last, so there it is no matter."""
    others = [each.host for each in settled if isinstance(each, Upload) and each is not upload]
    if target is not _OUT and any(np.may_share_memory(upload.host, each) for each in others):
        raise target.refusal("{} overlaps another array on the host, and each is uploaded by itself: pass a copy")
