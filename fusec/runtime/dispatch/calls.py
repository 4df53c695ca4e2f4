"""Calls that are bound to one exact signature."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from fusec.frontend.source import Probes, Traced
from fusec.ir.graph import Op
from fusec.ir.graph.chains import interned
from fusec.runtime.arrays.base import Run
from fusec.runtime.devices import streams
from fusec.runtime.devices.alarms import alarm_on
from fusec.runtime.dispatch.overlap import Overlaps, Retrace
from fusec.runtime.dispatch.shortcuts import NOTHING, Body, Shortcut
from fusec.runtime.dispatch.stores import emit_claims
from fusec.runtime.dispatch.variants import Variants
from fusec.runtime.execute.constants import placed
from fusec.runtime.execute.forms import Form, Partition
from fusec.runtime.execute.launchers import Launcher
from fusec.runtime.execute.placement import uploaded_bytes
from fusec.runtime.execute.routines import Site
from fusec.runtime.execute.windows import assuming_alignment, assuming_nothing, emit_misalignment
from fusec.runtime.tiers import choice
from fusec.runtime.tiers.waiting import must_wait
from fusec.support.caches import BoundedCache
from fusec.support.forks import delaying_forks
from fusec.support.scripts import Script
from fusec.support.terms import Argument, emit_term

Change = Callable[[Form], Form]
_MOST_ALTERNATIVES = 64


class Call:
    """A traced graph that is bound to exact extents and strides. Its launches can be swapped while it is in use.

    Thousands of calls are kept, so each keeps only what it runs, and what it takes to bind it again.
    """

    # Launchers hold graphs and plans, which are large. Only a Plan wants them, and it is mostly made at once.
    _recent_launchers: BoundedCache[Call, list[Launcher]] = BoundedCache(16)
    _body: Body | None = None
    """None while the call is expired."""
    _provisional: choice.Provisional | None = None
    """None unless the call is interpreted, or runs kernels that were made for other extents."""
    _variants: Variants[Call] | None = None
    """None unless the call has picks. Its `run` then gives None for numbers that no call is bound for."""
    _alternatives: Mapping[Change, Call] = {}
    uses = 0
    """How often the dispatcher has looked the call up."""
    run: Run
    workspace_bytes: int
    slices: int

    def __init__(self, form: Form, retrace: Retrace) -> None:
        """The form has no constants yet."""
        traced, arguments, library, options, *_ = form
        graph = interned(traced.graph)
        traced = traced if graph is traced.graph else replace(traced, graph=graph)
        if traced.picked.windows and not options.comm:  # ranks can only bind together
            traced = assuming_alignment(traced, arguments, Site(library, options))
        self._form = form._replace(traced=traced, constants=placed(traced.constants, library.device_id))
        self._retrace = retrace
        self._partition, self._waits = Partition(), must_wait(options)
        if traced.picked.positions:
            self._variants = Variants(traced.picked)
        self._rebind()

    @property
    @delaying_forks
    def launchers(self) -> list[Launcher]:
        """The launcher of the graph, and then that of any copy into the arguments. The call waits for them."""
        if not self._waits:
            with choice.beside_any_capture(self._form):
                self._take(choice.own_binding(self._form, Partition()))
            self._waits = True
        return self._recent_launchers.get(self) or self._rebind()

    @property
    def traced(self) -> Traced:
        return self._form.traced

    @property
    def token(self) -> str:
        return self._partition.token

    def fitting(self, arguments: Sequence[Any]) -> Call | None:
        """The call of this signature that takes these numbers, if one is bound."""
        if not self._variants or not (difference := self._variants.difference(arguments)):
            return self
        other = self._variants.calls.get(difference)
        return other and other.fitting(arguments)

    def joined(self, first: Call | None, arguments: Sequence[Any]) -> Call:
        """The first call of the signature, once this one, which takes these numbers, is among its calls."""
        if first is None or not first._variants or not (difference := first._variants.difference(arguments)):
            return self
        others = first._variants.calls
        others.remember(difference, self.joined(others.get(difference), arguments))
        return first

    def shortcut(
        self, arguments: Sequence[Any], given: int, probes: Probes, owner: object, calls: Mapping[Any, Call]
    ) -> Shortcut:
        return self._present_body().shortcut(arguments, given, probes, owner, calls)

    def swap(self, launchers: list[Launcher]) -> None:
        """Calls that start after this run the given launchers. Those that other threads have begun are not affected."""
        script, library = self._script(launchers), self._form.library
        if library.device_id is not None:
            script.lines.insert(0, alarm_on(library.device_id).emit_test(script))
        if self._provisional:
            script.lines.insert(0, self._emit_review(script, self._provisional))
        if self._variants:
            if is_misaligned := emit_misalignment(self._form.traced, script):
                script.lines.insert(0, f"if {is_misaligned}: return {self._emit_alternative(script, _misaligned)}")
            script.lines.insert(0, self._variants.emit(script))
        self._chains = launchers[0].routine.chains
        self.slices = launchers[0].routine.slices
        body = Body(script, self._form.outs)
        self._install(body, library.finishing(body.run))
        self._recent_launchers.remember(self, launchers)

    def expire(self, ops: tuple[Op, ...]) -> None:
        """If the call runs the chain that has these rewritten Ops, its next use binds it again."""
        for other in list(self._variants.calls.values()) if self._variants else ():
            other.expire(ops)
        if ops in self._chains or self._provisional:
            if not self._form.options.comm:  # ranks can choose slices only together
                self._partition = Partition()
            self._recent_launchers.pop(self, None)
            self._install(None, self._rebind_and_run)

    @delaying_forks
    def review(self, may_build: bool = False) -> None:
        """A provisional call takes the kernels that it will keep, if there are any."""
        if provisional := self._provisional:
            with choice.beside_any_capture(self._form):
                if (binding := choice.better_binding(self._form, provisional, may_build)) and not self._waits:
                    self._take(binding)

    def frozen(self) -> Self:
        """A copy that keeps the present launches, whatever is swapped into this call."""
        launchers = self.launchers
        other = self._unbound_copy()
        other._variants = self._variants and Variants(self._form.traced.picked)
        other.swap(launchers)
        return other

    def generated(self) -> Self:
        """The same call, with nothing left to a library."""
        other = self._unbound_copy()
        other._form = self._form._replace(options=replace(self._form.options, backend="generated", schedule=None))
        return other

    @cached_property
    def partial(self) -> Self:
        """The same call, but it runs only the WANTED slices."""
        other = self._unbound_copy()
        other._partition = replace(self._partition, is_partial=True)
        other._rebind()
        return other

    def _unbound_copy(self) -> Self:
        other = copy(self)
        other._body, other._provisional, other.run, other._alternatives = None, None, other._rebind_and_run, {}
        return other

    def _install(self, body: Body | None, run: Run) -> None:
        old, self._body, self.run, self._alternatives = self._body, body, run, {}
        if old:
            old.retire()

    def _present_body(self) -> Body:
        while (body := self._body) is None:
            self._rebind()
        return body

    @delaying_forks
    def _rebind(self) -> list[Launcher]:
        form = self._form
        with choice.beside_any_capture(form):
            return self._take(choice.own_binding(form, self._partition) if self._waits else choice.first_binding(form))

    def _take(self, binding: choice.Binding) -> list[Launcher]:
        """Only the first launcher is timed, so that a call is counted once."""
        (first, *others), partition, provisional = binding
        launchers = [Launcher(*first, provisional and provisional.meter.add), *[Launcher(*each) for each in others]]
        if provisional:
            provisional.meter.call = weakref.ref(self)
        old, self._provisional, self._partition = self._provisional, provisional, partition
        self.swap(launchers)
        if old:
            old.family.meters.pop(old.meter, None)
        return launchers

    def _emit_review(self, script: Script, provisional: choice.Provisional) -> str:
        """The line with which a provisional call starts."""
        is_due, library = f"{script.name(provisional.meter)}.is_due", self._form.library
        if provisional.meter.is_interpreted and library.device_id is not None:
            is_captured = f"{script.name(streams.is_capturing)}({library.device_id}, stream)"
            is_due += f" or (stream := {library.emit_stream(script)}) and {is_captured}"
        return f"if {is_due}: return {script.name(self)}._review_and_run({script.emit_values()}, arguments)"

    def _emit_alternative(self, script: Script, change: Change) -> str:
        """Emits a run of the same call in a changed form, which is bound only if it is ever needed."""
        return f"{script.name(self)}._run_changed({script.name(change)}, {script.emit_values()}, arguments)"

    def _run_changed(self, change: Change, values: Sequence[Any], arguments: Sequence[Any]) -> Any:
        if not (other := self._alternatives.get(change)):
            other = self._unbound_copy()
            other._form = change(self._form)
            # It may need other room, so its slices are chosen anew, unless a range of slices refers to them.
            other._partition = self._partition if self._partition.is_partial else Partition()
            kept = self._alternatives if len(self._alternatives) < _MOST_ALTERNATIVES else {}
            self._alternatives = {**kept, change: other}
        return other._present_body().run(values, arguments)

    def _review_and_run(self, values: Sequence[Any], arguments: Sequence[Any]) -> Any:
        self.review()
        return self._present_body().run(values, arguments)

    def _rebind_and_run(self, values: Sequence[Any], arguments: Sequence[Any]) -> Any:
        self._rebind()
        return self.run(values, arguments)

    def _script(self, launchers: list[Launcher]) -> Script:
        """The lines of the whole call, which take its values as their parameters. It sets `workspace_bytes`."""
        (first, *copies), form = launchers, self._form
        script, arguments = Script(first.script.parameters, first.script.objects), first.argument_map.arguments
        emit_claims(form, script)
        if form.traced.stores and form.may_overlap and (overlaps := Overlaps.of(form, self._retrace)):
            again = f"{script.name(self)}._run_changed(change, {script.emit_values()}, arguments)"
            script.lines.append(f"if {overlaps.emit(script, 'change')}: return {again}")
        script.lines += first.script.lines
        self.workspace_bytes = first.workspace_bytes + uploaded_bytes(arguments, first.argument_map.site)
        for copying in copies:
            script.lines.append(f"{script.name(copying.run)}({', '.join(copying.script.parameters)})")
            if copying.argument_map.library.device_id == form.library.device_id:
                held = [arguments[at].nbytes for at in copying.argument_map.traced.feeds]
                self.workspace_bytes += copying.workspace_bytes + sum(held)
        script.lines.append(f"return {self._emit_results(script, first)}")
        return script

    def _emit_results(self, script: Script, launcher: Launcher) -> str:
        traced, library = self._form.traced, self._form.library
        if self._form.outs is not None or getattr(traced.structure, "value", True) is None:
            return script.name(NOTHING)
        outputs = traced.graph.outputs[: len(traced.graph.outputs) - len(traced.stores)]
        results = [
            library.emit_result(script, each, len(tensor.shape)) for each, tensor in zip(launcher.results, outputs)
        ]
        written = [Argument(each.position) for each in traced.writes]
        others = [
            f"arguments[{term.position}]" if term in written else emit_term(term, script, "v")
            for term in traced.numbers
        ]
        return traced.structure.emit(script, iter(results), iter(others))


def _misaligned(form: Form) -> Form:
    return form._replace(traced=assuming_nothing(form.traced))
