"""The options of `einsum`, `fuse` and `compile`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from fusec.codegen.targets import cpu_target, cuda_target
from fusec.errors import FusecTypeError, FusecValueError
from fusec.ir.graph import Op
from fusec.ir.target import Target
from fusec.passes.planning.policy import Blueprint

_CHOICES = {
    "device": (None, "cpu", "cuda"),
    "backend": ("auto", "generated", "library"),
    "precision": ("full", "tf32"),
}


class Example(NamedTuple):
    """What the option `schedule` takes from a Plan."""

    blueprint: Blueprint
    device: str
    arrays: tuple[str, ...]
    ops: tuple[Op, ...]

    def __str__(self) -> str:
        return f"{', '.join(self.arrays)} on {self.device}"


@dataclass(frozen=True)
class Options:
    device: str | None = None
    target: str | None = None
    backend: str = "auto"
    precision: str = "full"
    optimize: Any = None
    schedule: Example | None = None

    def __post_init__(self) -> None:
        if self.schedule is not None and not isinstance(self.schedule, Example):
            if not isinstance(example := getattr(self.schedule, "_example", None), Example):
                raise FusecTypeError(f"schedule must be a Plan, not {type(self.schedule).__name__}")
            object.__setattr__(self, "schedule", example)
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not isinstance(value, str | None) or value not in choices:
                raise FusecValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
        if self.target is not None:
            device = named_target(self.target).device
            if self.device not in (None, device):
                raise FusecValueError(f"target {self.target!r} is for device {device!r}, not {self.device!r}")

    def updated(self, changes: Mapping[str, Any]) -> Options:
        names = [field.name for field in fields(self)]
        if unknown := changes.keys() - set(names):
            raise FusecTypeError(f"unknown option {min(unknown)!r}: the options are {', '.join(names)}")
        return replace(self, **{name: frozen(value) for name, value in changes.items()})


def frozen(value: Any) -> Any:
    """A path as tuples, so that it can be hashed and the user can go on changing the list."""
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def named_target(name: str, units: int | None = None) -> Target:
    """With as many multiprocessors or cores as `units`; by default, those of a typical card, or one core."""
    if not isinstance(name, str):
        raise FusecValueError(f"target must be a name such as 'sm_90' or 'avx2', not {name!r}")
    if name.startswith("sm"):
        return cuda_target(name, units)
    try:
        return cpu_target(name, units or 1)
    except FusecValueError as error:
        raise FusecValueError(f"{error}, and a GPU target is a name such as sm_90") from None
