"""Whether a function could read other things at other extents, so that one Recipe would not do for all of them."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest
from types import CodeType

from fusec.frontend.tracing.capture.recipes import Recipe
from fusec.frontend.tracing.context.usage import _ASKING_SIZE, asks_size, names_in

_COUNTING = frozenset({"split", "chunk", "zip", "enumerate", "list", "tuple"})
"""These tell an extent by the number of parts that they give."""
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


def may_choose_by_extents(recipe: Recipe) -> bool:
    """It takes both a way to learn an extent, and a choice by a value that could have come from one."""
    codes = [step.value for step in recipe.steps if type(step.value) is CodeType]
    learns = any(asks_size(code) or names_in(code) & _COUNTING for code in codes)
    return recipe.setting.usage.catches or (learns and any(map(_chooses, codes)))


@lru_cache(maxsize=1024)
def _chooses(code: CodeType) -> bool:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    return any(map(_is_computed, _deciders(steps))) or any(map(_chooses, inner))


def _deciders(steps: Sequence[dis.Instruction]) -> Iterator[Sequence[dis.Instruction]]:
    """The expressions that decide a branch, a loop or a look-up."""
    for place, step in enumerate(steps):
        is_branch = "_IF_" in step.opname and "NONE" not in step.opname and not _only_raises(steps[place + 1 :])
        is_look_up = step.opname == "BINARY_SUBSCR" or step.argrepr == "[]"
        if is_branch or step.opname == "GET_ITER" or (is_look_up and not _is_slicing(_expression(steps[:place]))):
            yield _expression(steps[:place])


def _expression(steps: Sequence[dis.Instruction]) -> Sequence[dis.Instruction]:
    """The last steps, which compute the value on top of the stack. With a jump among them, it gives all."""
    depth = 0
    for start in reversed(range(len(steps))):
        depth += dis.stack_effect(steps[start].opcode, steps[start].arg, jump=False)
        if depth >= 1:
            return steps[start:]
        if steps[start].is_jump_target:
            break
    return steps


def _only_raises(steps: Sequence[dis.Instruction]) -> bool:
    """Whether these steps raise before they do anything else, as those of an `assert` do."""
    end = next(
        each
        for each in steps
        if each.is_jump_target or each.opname.startswith(("RAISE", "RETURN", "RERAISE")) or "JUMP" in each.opname
    )
    return end.opname == "RAISE_VARARGS" and not end.is_jump_target


def _is_slicing(key: Sequence[dis.Instruction]) -> bool:
    return any(each.opname == "BUILD_SLICE" for each in key)


def _is_computed(steps: Sequence[dis.Instruction]) -> bool:
    """Whether an expression uses an extent or a local variable. Attributes, such as `self.training`, are reads."""
    for step, after in zip_longest(steps, steps[1:]):
        is_local = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
        is_holder = after and after.opname in _ATTRIBUTES and not isinstance(step.argval, tuple)
        if (is_local and not is_holder) or step.opname == "COPY":
            return True
        if step.opname in (*_ATTRIBUTES, "LOAD_GLOBAL") and step.argval in _ASKING_SIZE:
            return True
    return False
