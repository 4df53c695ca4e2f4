"""A site for a call that reads objects from outside. The graph repeats the reads, and passes the tensors they find."""

from __future__ import annotations

import dis
from collections.abc import Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch

from fusec.errors import FusecTypeError
from fusec.frontend.modes import SavedModes
from fusec.frontend.tracing import TracedFunction
from fusec.frontend.tracing.capture.readers import Discovery
from fusec.frontend.tracing.capture.recipes import Form, Read, Slot
from fusec.frontend.tracing.capture.subjects import _inherited, class_attribute
from fusec.frontend.tracing.capture.trust import is_own
from fusec.integrations.flat_calls import FlatSource, split
from fusec.integrations.torch.choices import may_choose_by_extents
from fusec.integrations.torch.repeats import Repeat, UnrepeatableError, repeat_of
from fusec.integrations.torch.sites import Site, new_site
from fusec.runtime.dispatch.dispatcher import Dispatcher

_EFFECTS = ("CALL", "STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "STORE_DEREF", "DELETE")
_REPLAYER = TracedFunction(lambda: None)
"""A trace takes only the Recipe, so a site need not keep the user's module alive."""


class _Harmless(Discovery):
    """Runs none of the user's code that might change something, since the graph is going to run it again."""

    def _make(self, read: Read, name: str, by_value: bool, runs_code: bool) -> Slot:
        if runs_code and not (read.function in (getattr, _inherited) and self._has_no_effect(read)):
            return self._add(read, name, Form.ERROR, FusecTypeError(f"{name} runs code"), runs_code)
        return super()._make(read, name, by_value, runs_code)

    def _add(self, read: Read, name: str, form: Form, value: Any, runs_code: bool = False) -> Slot:
        if type(value) is MethodType and is_own(type(value.__func__)):  # as `torch.compile` is going to find it
            value = partial(value.__func__, value.__self__)
        return super()._add(read, name, form, value, runs_code)

    def _has_no_effect(self, read: Read) -> bool:
        holder, first, second = read.operands
        name, after = (first, None) if read.function is getattr else (second, first)
        found = class_attribute(self.steps[holder].kind, name, after)
        if type(found) is property and (code := getattr(found.fget, "__code__", None)):
            return not any(each.opname.startswith(_EFFECTS) for each in dis.get_instructions(code))
        return is_own(type(found))  # a fused method


class _Rehearsal(TracedFunction):
    discovery = _Harmless


def site_of_reads(
    dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[str, Repeat] | None:
    """The name of the site for calls like this one, and the function that finds its tensors."""
    source, options, modes = _Rehearsal(dispatcher), dispatcher.options, SavedModes.now()
    *leaves, recipe = flat = dispatcher.derived(source, options).arguments(args, kwargs)
    if source.may_write or not any(map(torch.is_tensor, leaves)):
        return None
    try:
        repeat = repeat_of(recipe, leaves, options, may_choose_by_extents(recipe))
    except UnrepeatableError:
        return None
    values, constants = split(flat)
    numbers = tuple([(place, each) for place, each in enumerate(values.values()) if not torch.is_tensor(each)])
    key = _REPLAYER, constants, modes
    if (flattened := dispatcher.related.get(key)) is None:  # the layers of one class share their kernels
        flattened = dispatcher.derived(FlatSource(_REPLAYER, constants, modes), options)
        dispatcher.related.remember(key, flattened)
    return new_site(Site(flattened, modes, numbers)), repeat
