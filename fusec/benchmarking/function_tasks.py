"""Makes a Task of a case of the suite `functions`. Its peers run the very same function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from fusec.api.entry_points import fuse
from fusec.benchmarking import timing
from fusec.benchmarking.arrays import dtype_name, module_for
from fusec.benchmarking.functions import CPU_SCALE, FUNCTIONS
from fusec.benchmarking.peers import AUTOTUNE, compiled_by_pytorch
from fusec.benchmarking.results import SPECIALIST, Row
from fusec.benchmarking.rotation import copies, copy_count, in_turns
from fusec.benchmarking.tasks import TOLERANCES, Task


def task_of_function(name: str, device: str, rotate: bool = False) -> Task:
    torch.manual_seed(0)
    with torch.device(device):
        function, operands, specialist = FUNCTIONS[name](CPU_SCALE if device == "cpu" else 1)
    turns = copies(operands, copy_count(operands) if rotate else 1)

    def contender(own: Callable[..., Any]) -> timing.Contender:
        return timing.of_pytorch(in_turns(own, turns), is_on_gpu=device == "cuda")

    def in_double_precision() -> Any:
        return function(*[each.double() if each.is_floating_point() else each for each in operands])

    rivals: dict[str, Callable[[], timing.Contender]] = {
        "torch": lambda: contender(function),
        "torch.compile": lambda: contender(compiled_by_pytorch(function, "default")),
        "torch.autotune": lambda: contender(compiled_by_pytorch(function, AUTOTUNE)),
    }
    if specialist:
        rivals[SPECIALIST] = partial(contender, specialist)
    with FlopCounterMode(display=False) as counter:
        result = function(*[each.to("meta") for each in operands])
    dtype, moved = dtype_name(operands[0]), sum([each.nbytes for each in (*operands, result)])
    row = Row(name, dtype, flops=counter.get_total_flops(), bytes=moved, shapes=[[*each.shape] for each in operands])
    row.copies = len(turns) if rotate else None
    fused = fuse(function)
    return Task(
        row,
        module_for(device),
        in_turns(fused, turns),
        partial(fused.plan, *operands),
        rivals,
        in_double_precision,
        [dtype_name(result)],
        TOLERANCES[dtype] if result.is_floating_point() else 0,
        timing.torch_device_us,
    )
