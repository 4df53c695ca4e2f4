"""What a trace can ask of sealed arrays. Each question is a read, so another array with the same answers shares it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from fusec.frontend.seals import Seal, seal_of
from fusec.frontend.tracing.context.environment import environment
from fusec.frontend.tracing.recording import recording
from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Expr, Var, walk
from fusec.ir.graph import Gather, Index, Op, Read, Tensor


def lies_within(index: Expr, start: int, stop: int) -> bool:
    """Whether every value of the index is known to be in this range, which must include 0."""
    record = recording()
    while record.sealed and isinstance(index, Read | Gather):  # a Gather that strays is 0
        if (op := record.builder.definitions.get(index.tensor)) is None:
            return start <= 0 < stop and bool(_ask(index.tensor, _lies_within, start, stop))
        if op.summed:
            break
        index = _unwidened(op.body)
    return False


def is_distinct(key: Expr, indices: Collection[Index]) -> bool:
    """Whether the key is known to have another value at each point of these indices."""
    if not (recording().sealed and isinstance(key := _unwidened(key), Read)):
        return False
    window = recording().windows.get(key.tensor)
    if window and any(len(set(window.axes).intersection(dict(each.terms))) > 1 for each in window.subscripts):
        return False
    alone = {each.terms[0][0] for each in key.subscripts if len(each.terms) == 1}
    return alone.issuperset(indices) and bool(_ask(key.tensor, _is_distinct))


def constants_of(steps: Sequence[Op]) -> dict[Tensor, np.ndarray] | None:
    """The values of the arguments that these Ops read, if all are constants. The trace then holds only for those."""
    record = recording()
    if record.builder.is_sharded:
        return None
    read = {each for op in steps for each in op.operands} - record.builder.definitions.keys() - record.constants.keys()
    scalars = {node for op in steps for node in walk(op.body) if isinstance(node, Var)}
    if not (read <= record.sealed.keys() and scalars <= record.builder.numbers.keys()):
        return None
    seals = {each: _ask(each, _seal_of_constant) for each in record.sealed if each in read}
    return {each: seal.values for each, seal in seals.items()} if all(seals.values()) else None


def _unwidened(value: Expr) -> Expr:
    is_widened = isinstance(value, Apply) and value.operator == "cast" and value.dtype is DType.INT64
    return value.children[0] if is_widened else value


def _ask(tensor: Tensor, question: Callable[..., Any], *operands: Any) -> Any:
    """None unless the tensor is a sealed argument, or a window of one."""
    record = recording()
    if window := record.windows.get(tensor):
        tensor = next(each.input for each in record.arguments if each.position == window.position)
    if tensor not in record.sealed or record.builder.is_sharded:  # all ranks must take the same steps
        return None
    return environment().scene.ask_leaf(record.sealed[tensor], question, *operands)


def _trusted_seal(array: Any) -> Seal | None:
    """A graph that one of PyTorch's tracers records may later be given any other tensor."""
    torch = sys.modules.get("torch")
    return None if torch and (torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()) else seal_of(array)


def _lies_within(array: Any, start: int, stop: int) -> bool:
    seal = _trusted_seal(array)
    return seal is not None and start <= seal.bounds[0] and seal.bounds[1] < stop


def _is_distinct(array: Any) -> bool:
    return (seal := _trusted_seal(array)) is not None and seal.is_distinct


def _seal_of_constant(array: Any) -> Seal | None:
    return seal if (seal := _trusted_seal(array)) and seal.is_constant else None
