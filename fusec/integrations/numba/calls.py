"""A CPU Plan as a function that Numba compiles into its caller: it checks, allocates and launches natively."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, product
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.extending import intrinsic

from fusec.errors import FusecIndexError, FusecTypeError, FusecValueError
from fusec.integrations.numba.captures import Captures
from fusec.ir.graph.picks import Picked
from fusec.ir.lanes.kernel import Kernel
from fusec.passes.liveness import WORKSPACE_ALIGNMENT
from fusec.passes.plan.binding import Launch
from fusec.runtime.arrays import Strided
from fusec.runtime.devices import cpu
from fusec.runtime.devices.pool import pool
from fusec.runtime.dispatch.overlap import hazards
from fusec.runtime.execute.checks import VERDICT
from fusec.runtime.execute.launchers import Launcher
from fusec.runtime.execute.routines import Frame
from fusec.runtime.execute.windows import emit_firsts
from fusec.support.caches import MachineCode
from fusec.support.scripts import Script
from fusec.support.structures import Nest, Structure
from fusec.support.terms import emit_term

_WORD, _POINTER = ir.IntType(64), ir.IntType(8).as_pointer()

# Numba never unloads a caller, so all that it uses must stay too.
_kept: list[object] = []


def refusal(reason: str) -> Any:
    """The type of a function that cannot be called. Numba would hide an error that came any earlier."""

    @intrinsic
    def refuse(_: Any) -> Any:
        raise errors.TypingError(f"this fusec plan cannot be called from Numba: {reason}")

    return _compiled(lambda *arguments: refuse())  # type: ignore[call-arg]


def function_type(launcher: Launcher, captures: Captures, outs: int, pinned: Sequence[int]) -> Any:
    """The function takes the arguments before the captures, and then `out` if there are `outs`."""
    argument_map = launcher.argument_map
    given = argument_map.given_count
    positional, written = captures.start, range(given - outs, given)
    script = Script([*(f"a{at}" for at in range(positional)), *["out"] * bool(outs)])
    captures.emit(script)
    _kept.append(captures)
    script.lines += [f"a{at} = out[{at - written.start}]" if outs > 1 else f"a{at} = out" for at in written]
    for at, fresh in enumerate(argument_map.fresh, given):
        shape, turned = (fresh.shape, "") if fresh.order == "C" else (fresh.shape[::-1], ".T")
        script.lines.append(
            f"a{at} = {script.name(np.empty)}({script.name(shape)}, {script.name(fresh.dtype.numpy)}){turned}"
        )
    arrays = sorted(set(argument_map.arrays.values()))
    stored = {each.position for each in argument_map.traced.stores}
    for at in arrays:
        if not positional <= at < written.start:
            script.lines.append(f"v{at} = {script.name(_address_of(argument_map.arguments[at], at in stored))}(a{at})")
    _check(script, launcher, [*range(positional), *written], written, pinned, captures.asks_identity)
    _check_picks(script, argument_map.traced.picked)
    _launch(script, launcher, "".join(f"a{at}, " for at in arrays if not positional <= at < written.start))
    results = [
        f"a{at}{'' if argument_map.arguments[at].shape else '[()]'}" for at in range(given, len(argument_map.arguments))
    ]
    numbers = [emit_term(term, script, "a") for term in argument_map.traced.numbers]
    try:
        returned = "out" if outs else _emit_results(script, argument_map.traced.structure, iter(results), iter(numbers))
    except FusecTypeError as reason:
        return refusal(str(reason))
    return _compiled(script.function_on_globals(f"return {returned}"))


def _emit_results(script: Script, structure: Structure, arrays: Iterator[str], numbers: Iterator[str]) -> str:
    """The items of Numba's lists must be of one type, so a list comes as a tuple."""
    if not isinstance(structure, Nest):
        return structure.emit(script, arrays, numbers)
    items = "".join([f"{_emit_results(script, part, arrays, numbers)}, " for part in structure.parts])
    if structure.make in (tuple, list):
        return f"({items})"
    if named_tuple := getattr(structure.make, "__self__", None):
        return f"{script.name(named_tuple)}({items})"
    raise FusecTypeError("its results are in a dict or an object, so return them in tuples or named tuples")


def _compiled(function: Callable[..., Any]) -> Any:
    _kept.append(dispatcher := numba.njit(function))
    return numba.typeof(dispatcher)


def _check(
    script: Script, launcher: Launcher, passed: list[int], written: range, pinned: Sequence[int], asks_identity: bool
) -> None:
    def require(condition: str, message: str) -> None:
        script.lines.append(f"if not ({condition}): raise {script.name(FusecValueError)}({script.name(message)})")

    arguments, used = launcher.argument_map.arguments, set(launcher.argument_map.arrays.values())
    for at in passed:
        made = arguments[at]
        if at in used:
            alike = [f"a{at}.shape == {script.name(made.shape)}"] * bool(made.shape)
            alike += [f"a{at}.strides[{n}] == {made.strides[n]}" for n, extent in enumerate(made.shape) if extent > 1]
            alike.append(f"v{at} % {made.dtype.real.itemsize} == {made.address % made.dtype.real.itemsize}")
            require(" and ".join(alike), f"this plan was made for argument {at} being {made}")
        elif at in pinned:
            require(f"a{at} == {script.name(made)}", f"this plan was made for argument {at} being {made!r}")
    operands = sorted(used.intersection(launcher.argument_map.feeds) - set(written))
    for first, second in combinations(operands, 2):
        if arguments[first] == arguments[second]:
            require(f"v{first} == v{second}", f"this plan was made for arguments {first} and {second} being one array")
        elif asks_identity:
            require(f"v{first} != v{second}", f"this plan was made for arguments {first} and {second} being two arrays")
    for first, second in product(written, operands):
        if arguments[first] == arguments[second]:
            require(f"v{first} == v{second}", f"this plan was made for out being argument {second}")
    for hazard in hazards(launcher.argument_map.traced, arguments):
        require(f"not {hazard.emit(script)}", "in a call from Numba, a written array must lie apart from the others")


def _check_picks(script: Script, picked: Picked) -> None:
    for term, outcome in picked.comparisons:
        refusal = script.name("this plan was made for numbers that compare otherwise: make another plan")
        differs = f"{emit_term(term, script, 'a')} != {outcome}"
        script.lines.append(f"if {differs}: raise {script.name(FusecValueError)}({refusal})")
    for pick in picked.picks:
        error: type[Exception] = FusecValueError
        message = f"this plan was made for a slice of {pick.length} of {pick.extent} elements: make another plan"
        if not pick.is_clipped:
            error, message = FusecIndexError, f"an index is out of range for an axis of extent {pick.extent}"
        differs = f"{pick.emit_length(script, 'a')} != {script.name(pick.length)}"
        script.lines.append(f"if {differs}: raise {script.name(error)}({script.name(message)})")


def _launch(script: Script, launcher: Launcher, owners: str) -> None:
    """Emits the launcher's own routines, in a frame whose lines Numba can compile."""
    argument_map, checker, device = launcher.argument_map, launcher.checker, launcher.argument_map.site.device
    assert isinstance(device, cpu.Cpu)
    if launcher.workspace_bytes:
        size, dtype = script.name(launcher.workspace_bytes + WORKSPACE_ALIGNMENT), script.name(np.uint8)
        script.lines.append(f"workspace = {script.name(np.empty)}({size}, {dtype})")
        script.lines.append(f"start = -(-{script.name(np.int64)}(workspace.ctypes.data) & -{WORKSPACE_ALIGNMENT})")
        owners += "workspace, "
    if checker:
        script.lines.append(f"verdict = {script.name(np.empty)}(1, {script.name(VERDICT.dtype.numpy)})")
        owners += "verdict, "
    _kept.append(argument_map.constants)
    values = {name: script.name(constant.address) for name, constant in argument_map.constants.items()}
    values |= {name: f"v{at}" for name, at in argument_map.arrays.items()}
    values |= {each.name: f"{script.name(each.dtype.numpy.type)}(a{at})" for each, at in argument_map.scalars.items()}
    emit_firsts(argument_map.traced, script, "a")
    values |= {each.name: f"first{number}" for each, number in argument_map.traced.picked.firsts.items()}
    values |= {name: f"(v{each.position} + {each.emit_offset(script)})" for name, each in argument_map.windows.items()}

    def emit_launch(
        script: Script, code: MachineCode, kernel: Kernel, launch: Launch, arguments: Sequence[str]
    ) -> None:
        _kept.append(loaded := cpu.load(code.image))
        run = script.name(_runner(kernel, loaded.addresses[0], launch.blocks, device.threads(launch)))
        parameters = "".join(f"{text or script.name(given)}, " for text, given in zip(arguments, launch.arguments))
        # The `raise` is never reached. It tells Numba that the arrays are dead on that branch, so that they are freed.
        script.lines.append(f"if not {run}(({parameters}), ({owners})): {script.name(_propagate)}(); raise MemoryError")

    frame = Frame(script, values.__getitem__, "start", emit_launch)
    if checker:
        checker.emit_verdict(frame, "verdict.ctypes.data")
        for number, message in enumerate(checker.messages, 1):
            error = f"{script.name(FusecIndexError)}({script.name(message)})"
            script.lines.append(f"if verdict[0] == {number}: raise {error}")
    launcher.routine.emit(frame)


@intrinsic
def _propagate(_: Any) -> Any:
    """Leaves the compiled function with the Python exception that the pool has set."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        with builder.if_then(cgutils.true_bit):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(), emit


def _address_of(like: Strided, is_written: bool) -> Callable[..., Any]:
    @intrinsic
    def address_of(_: Any, array: Any) -> Any:
        kind = (numba.from_dtype(like.dtype.numpy), len(like.shape))
        if (
            not isinstance(array, types.Array)
            or (array.dtype, array.ndim) != kind
            or (is_written and not array.mutable)
        ):
            raise errors.TypingError(f"this fusec plan was made for {like}, not {array}")

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, _WORD)

        return types.int64(array), emit

    return address_of


def _runner(kernel: Kernel, address: int, blocks: int, threads: int) -> Callable[..., Any]:
    """A native call of one kernel. It takes the memory's owners too, or Numba would free them before it runs."""

    @intrinsic
    def run(_: Any, parameters: Any, owners: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            slots = cgutils.alloca_once(builder, _WORD, len(kernel.parameters))
            for number, (value, kind) in enumerate(zip(cgutils.unpack_tuple(builder, values[0]), parameters)):
                slot = builder.gep(slots, [_WORD(number)])
                context.pack_value(
                    builder, kind, value, builder.bitcast(slot, context.get_data_type(kind).as_pointer())
                )
            # Addresses that are marked so keep the caller out of Numba's disk cache.
            entry, code = (context.add_dynamic_addr(builder, each, "fusec") for each in (pool().address, address))
            signature = ir.FunctionType(ir.IntType(32), [_POINTER, _WORD.as_pointer(), _WORD, _WORD])
            return builder.call(
                builder.bitcast(entry, signature.as_pointer()), [code, slots, _WORD(blocks), _WORD(threads)]
            )

        return types.int32(parameters, owners), emit

    return run
