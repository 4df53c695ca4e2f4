"""Whether a call under `device="cuda"` uploads its host arrays whole, or leaves them there and streams them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusec.frontend.source import Traced
from fusec.ir.graph import bytes_of
from fusec.runtime.arrays import NUMPY, Strided
from fusec.runtime.execute.routines import Site


def uploaded_bytes(arguments: Sequence[Any], site: Site) -> int:
    """What the memory limit covers of the whole uploads. Without `device="cuda"`, they are lists and numbers."""
    if site.options.device != "cuda":
        return 0
    return sum({each.address: each.nbytes for each in arguments if _is_upload(each)}.values())


def ways_to_place(traced: Traced, arguments: Sequence[Any], site: Site) -> list[bool]:
    """Whether to stream, for each attempt in turn.

    Whole uploads come first if they leave half of the room to the temporaries. Ranks have one attempt, which all share.
    """
    uploaded, ranks = uploaded_bytes(arguments, site), site.options.comm
    if not (uploaded or ranks):
        return [False]
    graph = traced.graph
    stored = {graph.outputs[each.output] for each in traced.stores}
    room = site.room(sum([bytes_of(each, graph.extents) for each in graph.outputs if each not in stored]))
    if ranks:
        ranks.count_sharers(site.library.device_id)
        return [any(ranks.gather(uploaded > 0 and not (room.is_default and room.admits(2 * uploaded))))]
    if room.admits(2 * uploaded):
        return [False, True]
    return [True] if room.is_default else [True, False]


def left_on_host(traced: Traced, arguments: Sequence[Any]) -> tuple[Traced, list[Any]]:
    """The call with each upload as it lies on the host. An out that may overlap another array is written last."""
    shared = {at for at, each in enumerate(arguments) if _is_upload(each) and each.origin.is_shared}
    stores = [each._replace(is_deferred=True) if each.position in shared else each for each in traced.stores]
    return replace(traced, stores=tuple(stores)), [_on_host(each) if _is_upload(each) else each for each in arguments]


def _is_upload(value: Any) -> bool:
    return type(value) is Strided and value.origin is not None and value.library.device_id is not None


def _on_host(upload: Strided) -> Strided:
    assert upload.origin
    strides, alignment, _ = upload.origin
    return upload._replace(library=NUMPY, strides=strides, address=upload.address + alignment % 16)
