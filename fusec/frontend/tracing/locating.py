"""Points an error that was raised during a trace at the user's line."""

from __future__ import annotations

import dis
import linecache
from itertools import islice
from types import TracebackType

from fusec.errors import FusecError, FusecTypeError, FusecValueError
from fusec.frontend.tracing.libraries import BUILTINS


def located(error: Exception) -> Exception:
    """The error as a FusecError that shows the user's line, unless the user's own code raised it on purpose."""
    users: TracebackType | None = None
    step = error.__traceback__
    while step:
        users = step if step.tb_frame.f_builtins is BUILTINS else users
        step = step.tb_next
    is_about_values = isinstance(error, ValueError | LookupError | ArithmeticError)
    kind = type(error) if isinstance(error, FusecError) else FusecValueError if is_about_values else FusecTypeError
    cause = str(error) if isinstance(error, FusecError | TypeError) else f"{type(error).__name__}: {error}"
    if users is None:
        return kind(cause)
    code = users.tb_frame.f_code
    if dis.opname[code.co_code[users.tb_lasti]] == "RAISE_VARARGS":
        return error
    line, _, column, _ = next(islice(code.co_positions(), users.tb_lasti // 2, None))
    text = linecache.getline(code.co_filename, line or users.tb_lineno)
    message = f'File "{code.co_filename}", line {line or users.tb_lineno}, in {code.co_name}: {cause}'
    if text.strip():
        before = text.encode()[: column or 0].decode(errors="ignore").lstrip()
        message += f"\n    {text.strip()}\n    {' ' * len(before)}^"
    return kind(message).with_traceback(error.__traceback__)
