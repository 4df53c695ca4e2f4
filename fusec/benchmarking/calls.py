"""Makes a Task of a user's call, and measures it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from math import prod
from numbers import Real
from typing import Any

from fusec.api.entry_points import compile
from fusec.api.function import Function
from fusec.api.plan import Plan
from fusec.benchmarking import timing
from fusec.benchmarking.arrays import exportable, is_tensor, module_for
from fusec.benchmarking.dialects import Skipped
from fusec.benchmarking.measuring import measure, new_report
from fusec.benchmarking.peers import chosen_peers
from fusec.benchmarking.reports import Report
from fusec.benchmarking.results import Row
from fusec.benchmarking.rotation import copies, copy_count, in_turns
from fusec.benchmarking.tasks import TOLERANCES, PeerChain, Task
from fusec.benchmarking.transcripts import Transcript
from fusec.errors import DeviceError, FusecTypeError, FusecValueError
from fusec.frontend.source import ArrayType
from fusec.ir.dtypes import promote
from fusec.ir.expr import Var, walk
from fusec.ir.graph import Graph, Tensor
from fusec.runtime.arrays import Strided, library_of
from fusec.runtime.arrays.borrowing import is_foreign
from fusec.runtime.dispatch.arguments import describe


def measure_call(
    function: Any,
    args: tuple[Any, ...],
    peers: Sequence[str] | None,
    tolerance: float | None,
    progress: bool,
    rotate: bool,
) -> Report:
    if not isinstance(function, str | Function | Plan):
        kind = type(function).__name__
        raise FusecTypeError(f"benchmark takes a Function, a Plan or a string, not {kind}: use fusec.fuse first")
    text = " ".join(function.split()) if isinstance(function, str) else ""
    function = compile(function) if isinstance(function, str) else function
    name = function._name or text or "chain"
    device_id = _device_of(function.source.arguments(args, {}))
    device = "cpu" if device_id is None else "cuda"
    names = chosen_peers(peers, device)
    with ExitStack() as stack:
        if device_id is not None:
            try:
                stack.enter_context(module_for(device).cuda.Device(device_id))
            except ImportError:
                raise DeviceError("timing on a GPU needs CuPy: install fusec with its extra cuda13 or cuda12") from None
        if "torch" in sys.modules:
            stack.enter_context(sys.modules["torch"].no_grad())
        report = new_report(device)
        for _ in measure(
            report, [partial(task_of_call, name, function, args, tolerance, rotate)], names, progress=progress
        ):
            pass
    return report


def task_of_call(
    name: str, caller: Function | Plan, args: Sequence[Any], tolerance: float | None = None, rotate: bool = False
) -> Task:
    if tolerance is not None and not (isinstance(tolerance, Real) and tolerance >= 0):
        raise FusecValueError(f"tolerance must be a number that is not negative, not {tolerance!r}")
    dispatcher, arguments = caller._dispatcher, caller.source.arguments(tuple(args), {})
    xp = module_for(device := "cpu" if _device_of(arguments) is None else "cuda")
    if dispatcher.options.device == "cuda" and device == "cpu":
        raise FusecValueError("the function would upload its operands in each call: pass arrays that are on the GPU")
    described = list(map(describe, arguments))
    types = [ArrayType(each.dtype, each.shape) if isinstance(each, Strided) else each for each in described]
    traced = caller.source.trace(types, None)
    if traced.writes:
        raise traced.writes[0].target.refusal(
            "benchmark repeats a call, which must change nothing, but this writes to {}"
        )
    graph, feeds = traced.graph, dict(zip(traced.graph.inputs, traced.feeds))
    arrays = [at for each, at in feeds.items() if isinstance(each, Tensor)]
    distinct = {described[at]: arguments[at] for at in arrays}
    moved = sum(each.nbytes for each in distinct)
    moved += sum(prod(graph.shape(result)) * result.dtype.itemsize for result in graph.outputs)
    dtype = promote(*([each.dtype for each in distinct] or [result.dtype for result in graph.outputs]))
    row = Row(name, dtype.label, bytes=moved, shapes=[list(described[at].shape) for at in arrays])
    if rotate and not all(any(each is given for given in args) for each in distinct.values()):
        raise FusecValueError(
            "only arrays that are arguments can be rotated, and not those that are captured or nested"
        )
    row.copies = copy_count(args) if rotate else None
    count = row.copies or 1

    exported = {each: exportable(xp, array) for each, array in distinct.items()}
    given = [exported[described[at]] if at in arrays else each for at, each in enumerate(arguments)]
    inputs = dict(zip(graph.inputs, traced.inputs(given)))
    steps: PeerChain | str
    expected: Callable[[], Any]
    try:
        transcript = Transcript(graph, {each: value for each, value in inputs.items() if isinstance(each, Var)})
        transcript.chain(xp, {})  # the expected result needs every function in NumPy or CuPy
    except Skipped as reason:
        unfused = dispatcher.derived(caller.source, replace(dispatcher.options, backend="library", schedule=None))
        steps, expected = str(reason), partial(unfused, *args)
        row.notes.append("the result was checked against fusec's own unfused plan")
    else:
        operands = [
            value if each in feeds else xp.asarray(value) for each, value in inputs.items() if type(each) is Tensor
        ]
        operands += map(xp.asarray, transcript.constants)
        half = transcript.half and transcript.half.label
        steps = PeerChain(transcript.chain, transcript.paths, operands, xp, half, count)
        expected = steps.in_double_precision
        row.einsums, row.flops = [each.rstrip() for each in transcript.paths], transcript.flops
    if is_rounded := dispatcher.options.precision == "tf32":
        row.notes.append("fusec may round to TF32, and the peers may not")
    if tolerance is None:
        tolerance = max(_tolerance_for(graph), TOLERANCES["float16"] if is_rounded else 0)
    return Task(
        row,
        xp,
        in_turns(caller, copies(args, count)),
        partial(caller.plan, *args) if isinstance(caller, Function) else lambda: caller,
        steps,
        expected,
        [result.dtype.label for result in graph.outputs],
        tolerance,
        timing.torch_device_us if any(map(is_tensor, arguments)) else timing.device_us,
        mistakes=(FusecTypeError, FusecValueError),
    )


def _device_of(arguments: Sequence[Any]) -> int | None:
    """The number of the GPU that the arrays are on, or None if all are on the host."""
    devices = []
    for position, each in enumerate(arguments):
        if library := library_of(type(each)):
            library.accept(each.detach() if is_tensor(each) else each)
            devices.append(library.describe(each).library.device_id)
        elif is_foreign(each) or isinstance(each, list):
            kind = type(each).__name__
            raise FusecTypeError(f"benchmark takes NumPy, CuPy or PyTorch arrays, but argument {position} is {kind}")
    return next((device_id for device_id in devices if device_id is not None), None)


def _tolerance_for(graph: Graph) -> float:
    """The tolerance of the coarsest dtype in the chain. Integers must be exact."""
    return max((TOLERANCES.get(node.dtype.label, 0) for op in graph.ops for node in walk(op.body)), default=0)
