"""What autoray gets for the functions that fusec lacks: those of the arrays' own library.

Given a backend, autoray takes every function from it. cotengra thus asks for `stack` to join slices, and for `abs`,
`max` and `log10` to strip an exponent. This file is imported at the first such request.
"""

from __future__ import annotations

from typing import Any

import autoray

from fusec.frontend.seals import Sealed


class OwnLibrary:
    """The function or the submodule of this name, in whichever library the arrays of a call are from."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> OwnLibrary:
        if name.startswith("_"):
            raise AttributeError(name)
        return OwnLibrary(f"{self.__name__}.{name}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays = [each for each in autoray.tree_iter((args, kwargs)) if _is_array(each)]
        libraries = [library for library in map(_library_of, arrays) if library != "numpy"]
        library = libraries[0] if libraries else "numpy"
        if self.__name__ == "array" and len(args) == 1 and not kwargs and _is_array(args[0]):
            # cotengra converts an array to the backend by this, and `torch.tensor` would drop its gradients.
            return args[0].clone() if library == "torch" else args[0].copy()
        return autoray.do(self.__name__, *args, like=library, **kwargs)


def _is_array(value: Any) -> bool:
    return autoray.is_array(value) and hasattr(value, "dtype")


def _library_of(array: Any) -> str:
    if issubclass(kind := type(array), Sealed):  # its class is fusec's, and its second base the library's
        return kind.__bases__[1].__module__.partition(".")[0]
    return autoray.infer_backend(array)
