"""The kernel that sets an alarm."""

from __future__ import annotations

from fusec.driver.kernels import machine_codes
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Var, apply
from fusec.ir.lanes import Buffer, Let, Load, Ref, Space, Store
from fusec.ir.lanes.kernel import Kernel
from fusec.passes.liveness import Pointer
from fusec.passes.plan.binding import Launch
from fusec.runtime.devices.device import Device
from fusec.support.scripts import Script


def _latch() -> Kernel:
    """`if (*verdict) *word = base + *verdict`. A good call stores nothing, so it cannot erase a bad one's report."""
    verdict, word = (Buffer(name, DType.INT32, Space.GLOBAL) for name in ("verdict", "word"))
    base, found, zero = Var("base", DType.INT32), Var("found", DType.INT32), Const(0, DType.INT32)
    body = (
        Let(found, Load(Ref(verdict, zero))),
        Store(Ref(word, zero), apply("add", base, found), mask=apply("not_equal", found, zero)),
    )
    return Kernel((verdict, word, base), body, threads=1, resident=1, private=(), shared=())


_LATCH = _latch()


def emit_latch(script: Script, device: Device, verdict: str, word: int, base: int) -> None:
    (code,) = machine_codes([device.toolchain.source(_LATCH)], device.toolchain)
    launch = Launch(1, (Pointer("verdict", 0), Pointer("word", 0), base), estimate=float)
    device.emit_launch(script, code, _LATCH, launch, [verdict, script.name(word), ""])
