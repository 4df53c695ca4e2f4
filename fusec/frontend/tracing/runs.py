"""Runs of a function on stand-ins for its arrays, and on views of all else that it reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from fusec.errors import FusecError
from fusec.frontend.modes import SavedModes, hidden_from_tracers, tensor_device_name, tensors_on
from fusec.frontend.source import DIFFERENTIATING, OVERLAPS, SHARDS, ArrayType, Traced
from fusec.frontend.tracing.capture.readers import Replay, Restart
from fusec.frontend.tracing.capture.scene import Scene
from fusec.frontend.tracing.capture.views import unveiled
from fusec.frontend.tracing.context.environment import ENVIRONMENT, Environment
from fusec.frontend.tracing.context.handlers import refusals_kept
from fusec.frontend.tracing.context.locating import PLACE, located
from fusec.frontend.tracing.context.transforms import outside_transforms
from fusec.frontend.tracing.operations import dispatch
from fusec.frontend.tracing.recording import RECORDING, Constants, Recording
from fusec.frontend.tracing.results import finished, is_written_argument, results_of
from fusec.frontend.tracing.stores import written


def successful_run(reader: Replay) -> Run:
    """Runs the function until the reader's Setting fits it."""
    while True:
        setting = reader.setting
        try:
            run = _with_any_constants(reader)
        except (Restart, Exception) as error:  # the function may have caught the Restart
            if hasattr(error, PLACE) and not reader.seeks_change:
                reader.seeks_change = True
            elif reader.setting is setting:
                raise
        else:
            if reader.setting is setting:
                return run


def _with_any_constants(reader: Replay) -> Run:
    """Only a traced constant can take a result in place, and only a real one has all of its library's features.

    So a function that is refused with constants of both kinds is run again with all of them traced, and then real.
    """
    # A real tensor on a GPU would draw random numbers unnoticed.
    may_draw = reader.setting.usage.may_draw
    first, setting = Run(reader, Constants.TRACED if may_draw else Constants.BY_LENGTH), reader.setting
    try:
        return first.performed()
    except FusecError:
        if first.scene.has_long_sequences:
            reader.setting = reader.setting._replace(copies_sequences=True)
        if not may_draw and reader.setting is setting:
            for constants in sorted(first.record.untried, key=list(Constants).index):
                try:
                    return Run(reader, constants).performed()
                except FusecError:
                    continue
        raise


def circumstances(reader: Replay) -> tuple[Any, ...]:
    """All that decides a run, if it were made now, besides the reader's steps and leaves."""
    device = reader.setting.device and (tensor_device_name() or reader.setting.device)
    return device, device and SavedModes.now(), SHARDS.get(), DIFFERENTIATING.get(), OVERLAPS.get()


class Run:
    def __init__(self, reader: Replay, constants: Constants) -> None:
        self.reader, self.circumstances = reader, circumstances(reader)
        self.scene = Scene(reader)
        self.record = Recording(reader.setting.array_type, constants)

    def performed(self) -> Run:
        try:
            with self._tracing():
                with refusals_kept() if self.reader.setting.usage.has_handlers else nullcontext():
                    returned = self.scene.run()
                self._results = self._results_for_outs = results_of(returned, unveiled)
                self._writes, self._stored = written(self.record)
                if self._writes:
                    self._results = results_of(returned, unveiled, is_written_argument)
                self.record.check_lent()
        except Exception as error:
            raise located(error, self.scene.code) from None
        return self

    def traced(self, outs: Sequence[ArrayType] | None) -> Traced:
        """Finishes the trace, which can be done only once."""
        results = self._results if outs is None else self._results_for_outs
        return finished(self.record, results, outs, self._writes, self._stored)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        environment = Environment(dispatch, self.scene, self.reader.setting.usage)
        with ExitStack() as stack:
            stack.callback(RECORDING.reset, RECORDING.set(self.record))
            stack.callback(ENVIRONMENT.reset, ENVIRONMENT.set(environment))
            stack.enter_context(tensors_on(self.circumstances[0]))
            stack.enter_context(outside_transforms())
            if self.circumstances[0] and self.reader.may_hide and (hidden := hidden_from_tracers()):
                stack.enter_context(hidden)
                self.reader.is_hidden = True
            yield
