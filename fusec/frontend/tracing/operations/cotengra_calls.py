"""cotengra inside a fused function. Its own code runs on traced arrays.

A tree or an expression from outside fills caches as it is used, which a view of it cannot allow. So one read describes
it in plain values, which each call then checks, and the trace works on a copy that it makes from those.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from cotengra import ContractionTree
from cotengra.contract import Contractor

from fusec.errors import FusecTypeError
from fusec.frontend.tracing.context.environment import environment
from fusec.frontend.tracing.operations import constants
from fusec.frontend.tracing.values import Operation

_OF_TREES = (
    *("contract_core", "contract_slice", "slice_arrays", "slice_key", "gather_slices", "gen_output_chunks"),
    *("get_contractor", "get_path", "get_ssa_path"),
)
_CONTRACTING = ("ContractionTree.contract", "array_contract", "einsum", "ncon")
_OF_CONTRACTORS = ("contractions", "strip_exponent", "check_zero", "backend")
# The other implementations copy their operands into matrices, or are compiled code.
_BY_PRODUCTS = {"implementation": "autoray"}


class _Network(NamedTuple):
    """All that decides what a tree computes."""

    inputs: tuple[tuple[Any, ...], ...]
    output: tuple[Any, ...]
    extents: tuple[tuple[Any, int], ...]
    path: tuple[tuple[int, ...], ...]
    removed: tuple[tuple[Any, int | None], ...]
    """The indices that are sliced, each with None, or projected, each with its value."""


# A tree drops its contractors when it changes, so a warm call need not walk it again.
_networks: WeakKeyDictionary[Any, _Network] = WeakKeyDictionary()


def replacement_for(function: Any) -> Operation | None:
    """Gives None for a function that can run as it is."""
    name, module = function.__qualname__, function.__module__
    if name == "Contractor.__call__":
        return _call_contractor
    if name in _CONTRACTING and module in ("cotengra.core", "cotengra.interface"):
        return partial(_contract, function)
    if name.removeprefix("ContractionTree.") in _OF_TREES or (module == "cotengra.interface" and "." not in name):
        return partial(_on_copies, function, True)
    return None


def _contract(function: Operation, /, *args: Any, **kwargs: Any) -> Any:
    """Slices would be traced one by one, so they are left to the planner. A stripped exponent depends on them."""
    if function.__name__ == "contract":
        names = function.__code__.co_varnames[2 : function.__code__.co_argcount]
        args, kwargs = args[:2], dict(zip(names, args[2:])) | kwargs
    if isinstance(kwargs.get("implementation") or "", str):
        kwargs |= _BY_PRODUCTS
    kwargs["autojit"] = False
    return _on_copies(function, bool(kwargs.get("strip_exponent")), *args, **kwargs)


def _on_copies(function: Operation, keeps_slices: bool, /, *args: Any, **kwargs: Any) -> Any:
    def own(value: Any) -> Any:
        is_tree = isinstance(value, ContractionTree) and (_is_from_outside(value) or not keeps_slices)
        return _tree_of(_read(_network_of, value), keeps_slices) if is_tree else value

    return constants.call_pinned(function, [*map(own, args)], {name: own(each) for name, each in kwargs.items()})


def _call_contractor(contractor: Any, /, *arrays: Any, **kwargs: Any) -> Any:
    copy = Contractor(**dict(zip(_OF_CONTRACTORS, _read(_settings_of, contractor))), **_BY_PRODUCTS)
    if not isinstance(own := contractor.implementation, str):
        copy.implementation = own
    return copy(*arrays, **kwargs)


def _is_from_outside(value: Any) -> bool:
    return not issubclass(type(value), ContractionTree | Contractor)


def _read(describe: Operation, value: Any) -> Any:
    if not _is_from_outside(value):
        return describe(value)
    scene = environment().scene
    return scene.read_now(describe, scene.operand(value), name="cotengra's contraction", by_value=True)


def _settings_of(contractor: Any) -> tuple[Any, ...]:
    steps, *others = (getattr(contractor, name) for name in _OF_CONTRACTORS)
    return tuple(steps), *others


def _network_of(tree: Any) -> _Network:
    if type(tree) is not ContractionTree:
        raise FusecTypeError(f"a {type(tree).__name__} cannot be traced: use a plain ContractionTree")
    if (network := _networks.get(key := tree.get_contractor(**_BY_PRODUCTS))) is None:
        network = _networks[key] = _Network(
            tuple(map(tuple, tree.inputs)),
            tuple(tree.output),
            tuple(tree.size_dict.items()),
            tuple(tree.get_ssa_path()),
            tuple((label, each.project) for label, each in tree.sliced_inds.items()),
        )
    return network


def _tree_of(network: _Network, keeps_slices: bool) -> Any:
    tree = ContractionTree.from_path(network.inputs, network.output, dict(network.extents), ssa_path=network.path)
    for label, value in network.removed:
        if keeps_slices or value is not None:
            tree.remove_ind_(label, project=value)
    return tree
