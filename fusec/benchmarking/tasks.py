"""What a race is about: fusec's call, the same chain for the peers, and the result that all must give."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from fusec.api.entry_points import compile, contract, einsum, fuse
from fusec.api.function import Function
from fusec.api.plan import Plan
from fusec.benchmarking import timing
from fusec.benchmarking.arrays import dtype_name, module_for, random_operands, seen_by
from fusec.benchmarking.paths import Paths, along_paths, survey
from fusec.benchmarking.results import Row
from fusec.benchmarking.rotation import copies, copy_count, in_turns
from fusec.benchmarking.workloads import Array, Case, Chain, one_einsum

# Each bounds the norm of the error over the norm of the result. A product in TF32 would miss the one for float32.
TOLERANCES = {
    "bfloat16": 4e-2,
    "float16": 5e-3,
    "float32": 5e-5,
    "float64": 1e-12,
    "complex64": 5e-5,
    "complex128": 1e-12,
}
_WIDEST = {name: "complex128" if "complex" in name else "float64" for name in TOLERANCES}


class PeerChain(NamedTuple):
    """A chain as the peers run it."""

    chain: Callable[[ModuleType, Mapping[str, str]], Chain]
    """Gives the chain for an array library, with the mapped dtypes in place of their keys."""
    paths: Paths
    operands: list[Array]
    xp: ModuleType
    """The operands' library, which is NumPy on the host and CuPy on a GPU."""
    half: str | None
    """The half type of the operands and results, if they have one."""
    copies: int = 1
    """The calls take turns on so many copies of the operands."""

    def in_double_precision(self) -> Any:
        operands = [seen_by(self.xp, operand) for operand in self.operands]
        wide = [each.astype(_WIDEST.get(dtype_name(each), each.dtype), copy=False) for each in operands]
        return self.chain(self.xp, _WIDEST)(along_paths(self.xp, self.paths), *wide)


@dataclass
class Task:
    row: Row
    """The row has all that is known before anything runs, and the race fills in the rest."""
    xp: ModuleType
    call: Callable[[], Any]
    plan: Callable[[], Plan]
    steps: PeerChain | Mapping[str, Callable[[], timing.Contender]] | str
    """A mapping makes the task's own contenders, by name. A string says why no peer can run the chain."""
    expected: Callable[[], Any]
    result_dtypes: list[str]
    tolerance: float
    device_us: timing.DeviceTimer = timing.device_us
    mistakes: tuple[type[Exception], ...] = ()
    """What fusec's call raises for a fault of the caller's. These are passed on, and not reported as failures."""


def task_of_case(case: Case, device: str, rotate: bool = False) -> Task:
    xp, cost, chain = module_for(device), survey(case), case.chain
    operands = random_operands(case, xp)
    half = "float16" if case.dtype == "float16" else None
    count = copy_count(operands) if rotate else 1
    steps = PeerChain(lambda xp, dtypes: chain, cost.paths, operands, xp, half, count)
    if isinstance(chain, partial) and chain.func is one_einsum and len(operands) == 2:
        function: Function = compile(*chain.args)
        call = in_turns(partial(contract, *chain.args), copies(operands, count))
    else:
        function = fuse(lambda *arrays: chain(einsum, *arrays))
        call = in_turns(function, copies(operands, count))
    row = Row(case.name, case.dtype, list(cost.paths), case.extents, case.layouts, cost.flops, cost.least_bytes)
    row.copies = count if rotate else None
    plan = partial(function.plan, *operands)
    return Task(row, xp, call, plan, steps, steps.in_double_precision, [case.dtype], TOLERANCES[case.dtype])
