"""PyTorch's modes that change what a call means: autocast and the default dtype."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from fusec.frontend.casting import as_dtype
from fusec.ir.dtypes import DType

_DEVICE_TYPES = ("cpu", "cuda")
_tensor_device: ContextVar[str | None] = ContextVar("tensor_device", default=None)


class TorchModes(NamedTuple):
    """The modes as they apply to the tensors of one call."""

    default_dtype: DType
    autocast: DType | None
    """The dtype that products are cast to. It is None if autocast is off for the tensors' type of device."""


def torch_modes() -> TorchModes | None:
    """The modes at this point of the trace in progress, or None if its arrays are not PyTorch's."""
    if (device := tensor_device()) is None:
        return None
    torch = sys.modules["torch"]
    autocast = as_dtype(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
    return TorchModes(as_dtype(torch.get_default_dtype()), autocast)


def tensor_device() -> str | None:
    """The type of device that the traced tensors are on, or None if the arrays are not PyTorch's."""
    name = _tensor_device.get()
    return name and name.partition(":")[0]


def tensor_device_name() -> str | None:
    """The device that the traced tensors are on, with its index, as in "cuda:1"."""
    return _tensor_device.get()


@contextmanager
def tensors_on(device: str | None) -> Iterator[None]:
    """Tells the traces inside it that their arrays are tensors on this device, or else that they are not tensors."""
    token = _tensor_device.set(device)
    try:
        yield
    finally:
        _tensor_device.reset(token)


def hidden_from_tracers() -> AbstractContextManager[Any] | None:
    """A context without PyTorch's dispatch modes, if any is on. They would record constants, or make fakes of them."""
    if not sys.modules["torch"]._C._len_torch_dispatch_stack():
        return None
    return sys.modules["torch.utils._python_dispatch"]._disable_current_modes()


def autocast_dtypes() -> tuple[Any, ...]:
    """For each type of device, the dtype of autocast, or None if it is off."""
    torch = sys.modules["torch"]
    return tuple(
        [torch.get_autocast_dtype(each) if torch.is_autocast_enabled(each) else None for each in _DEVICE_TYPES]
    )


class SavedModes(NamedTuple):
    """The modes of a call that is traced again later, as for its gradients."""

    default_dtype: Any
    autocast_dtypes: tuple[Any, ...]

    @staticmethod
    def now() -> SavedModes:
        return SavedModes(sys.modules["torch"].get_default_dtype(), autocast_dtypes())

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Sets only what differs, since all threads share the default dtype."""
        torch, present = sys.modules["torch"], SavedModes.now()
        with ExitStack() as stack:
            if self.default_dtype != present.default_dtype:
                stack.callback(torch.set_default_dtype, present.default_dtype)
                torch.set_default_dtype(self.default_dtype)
            for device, saved, current in zip(_DEVICE_TYPES, self.autocast_dtypes, present.autocast_dtypes):
                if saved != current:
                    stack.enter_context(torch.autocast(device, dtype=saved, enabled=saved is not None))
            yield
