"""What a function's bytecode can ask about. Only a function that can ask pays for the answers."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, reduce
from inspect import CO_VARARGS, CO_VARKEYWORDS
from itertools import pairwise
from operator import or_
from types import CodeType
from typing import Any, NamedTuple


class Usage(NamedTuple):
    asks_identity: bool = False
    """Whether the code can tell two equal arrays or numbers from one."""
    compares_locals: bool = False
    """Whether `is` has a local variable on its right, and not just a sentinel."""
    compares_flags: bool = False
    """Whether the code has `is True` or `is False`."""
    catches: bool = False
    """Whether the code has `except` or `suppress`."""
    has_handlers: bool = False
    """Whether the code has any block that could end an exception, as `with` can."""
    asks_layout: bool = False
    """Whether the code can ask how an array lies in memory."""
    takes_out: bool = False
    """Whether the code could make use of a keyword `out`."""
    may_draw: bool = False
    """Whether the code names one of PyTorch's functions that draw random numbers."""
    names_parameters: bool = False
    """Whether the code names `Parameter`, a class that the tensors in PyTorch's compiled graphs have lost."""

    def __or__(self, other: Usage) -> Usage:
        return Usage(*map(or_, self, other))


NO_USAGE, ASKS_IDENTITY = Usage(), Usage(asks_identity=True)
_ASKING_SIZE = frozenset(
    {"shape", "size", "len", "__len__", "length_hint", "numel", "nelement", "nbytes", "stride", "strides"}
    | {"parse_shape", "is_same_size", "broadcast"}
)
_entered: ContextVar[set[CodeType]] = ContextVar("entered")


@lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    """The Usage of the code, together with that of the functions which it defines."""
    inner = [usage_of(each) for each in code.co_consts if isinstance(each, CodeType)]
    names, opcodes = set(code.co_names), code.co_code[::2]
    needs_steps = code.co_exceptiontable or dis.opmap["IS_OP"] in opcodes  # to take code apart is slow
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"] if needs_steps else []
    compared = [before for before, step in pairwise(steps) if step.opname == "IS_OP"]
    constants = [each.argval if each.opname == "LOAD_CONST" else each for each in compared]
    usage = Usage(
        asks_identity=not all(map(_is_singleton, constants)) or bool(names & {"id", "is_", "is_not"}),
        compares_locals=any("LOAD_FAST" in each.opname for each in compared),
        compares_flags=any(each is not None and each is not ... for each in constants),
        catches=_has_except(steps) or "suppress" in names,
        has_handlers=bool(code.co_exceptiontable),
        asks_layout=bool(names & {"flags", "is_contiguous"}),
        takes_out="out" in keyword_parameters(code) or keywords_use(code) == "read",
        names_parameters="Parameter" in names,
    )
    return reduce(or_, inner, usage)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that the code names, or that the functions do which it defines."""
    return set(code.co_names).union(*[names_in(each) for each in code.co_consts if isinstance(each, CodeType)])


@contextmanager
def code_entered() -> Iterator[set[CodeType]]:
    """Collects the user's code that the traces inside it run."""
    token = _entered.set(codes := set[CodeType]())
    try:
        yield codes
    finally:
        _entered.reset(token)


def note_entry(code: CodeType) -> None:
    if (codes := _entered.get(None)) is not None:
        codes.add(code)


def asks_size(code: CodeType) -> bool:
    """Whether the code can learn an extent. It is no part of a Usage, since a wider one restarts the run."""
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    words = [*code.co_names, *[each for each in code.co_consts if isinstance(each, str)]]
    return not _ASKING_SIZE.isdisjoint(words) or any(map(asks_size, inner))


def keyword_parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]


def keywords_use(code: CodeType) -> str | None:
    """Says whether `**keywords` are "read", or only "forwarded" to calls. Gives None if they are absent or unused."""
    if not code.co_flags & CO_VARKEYWORDS:
        return None
    name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)]
    if name in code.co_cellvars:
        return "read"
    steps = list(dis.get_instructions(code))
    readers = {after.opname for step, after in pairwise(steps) if _loads(step, name)}
    return None if not readers else "forwarded" if readers == {"DICT_MERGE"} else "read"


def _loads(step: dis.Instruction, name: str) -> bool:
    """Whether the instruction loads this variable. From Python 3.13, one instruction may load two."""
    return "LOAD_FAST" in step.opname and name in (step.argval if isinstance(step.argval, tuple) else [step.argval])


def _has_except(steps: Sequence[dis.Instruction]) -> bool:
    """A bare `except` starts by dropping the exception."""
    is_bare = any((step.opname, after.opname) == ("PUSH_EXC_INFO", "POP_TOP") for step, after in pairwise(steps))
    return is_bare or any(step.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH") for step in steps)


def _is_singleton(value: Any) -> bool:
    return value is None or value is ... or isinstance(value, bool)
