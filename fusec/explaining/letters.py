"""Gives each index of each Op a letter: the user's own, or one that reaches it through links, or else a new one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain, count

from fusec.ir.graph import Graph, Index, read
from fusec.passes.rewrite.links import Links, Slot, spanned_axes

Letters = dict[Index, str]
"""The letters of one Op or kernel, which are all different. A letter may be a word."""

_ALPHABET = "ijklmnpqrstuvwxyzabcdefgh"


def assign(letters: Letters, index: Index, letter: str) -> None:
    """Gives the index that letter, with primes if another index has it."""
    while letter in letters.values():
        letter += "'"
    letters[index] = letter


def halves(letter: str, pieces: int) -> list[str]:
    """The letters of an index that is split, outermost first."""
    return [letter] if pieces == 1 else [f"{letter}.{number}" for number in range(pieces)]


def joined(letters: Sequence[str]) -> str:
    """The letter of merged indices, which come outermost first."""
    wholes: list[str] = []
    for letter in letters:
        whole, _, number = letter.rpartition(".")
        if number == "1" and wholes[-1:] == [f"{whole}.0"] and f"{whole}.2" not in letters:
            wholes[-1] = whole
        else:
            wholes.append(letter)
    return ("" if all(len(each.rstrip("'")) == 1 for each in wholes) else "_").join(wholes)


def complete(graph: Graph, letters: dict[str, Letters], users: Collection[str]) -> None:
    """Fills the gaps in `letters`, which has each Op's by its result's name. No new letter is among the `users`."""
    if all(len(letters[op.out.name]) == len(op.indices) for op in graph.ops):
        return
    ties = [(letters[op.out.name], list(spanned_axes([*op.reads, read(op.out, *op.free)], graph))) for op in graph.ops]
    axes: dict[Slot, str] = {}
    while sum([_spread(own, pairs, axes) for own, pairs in (*ties, *reversed(ties))]):
        pass

    links, linked = Links(graph), defaultdict[Slot, dict[str, None]](dict)
    for op in graph.ops:
        for index, letter in letters[op.out.name].items():
            linked[links.root((op.out.name, index))][letter] = None
    spare = [letter for letter in _ALPHABET if letter not in users]
    unspent = iter(spare)
    for op, (own, pairs) in zip(graph.ops, ties):
        _spread(own, pairs, axes)
        for index in op.indices:
            if index not in own and graph.extents[index.size] != 1:
                known = linked[links.root((op.out.name, index))]
                numbered = (letter for n in count(1) if (letter := f"i{n}") not in users)
                own[index] = next(each for each in chain(known, unspent, spare, numbered) if each not in own.values())
                known[own[index]] = None
        _spread(own, pairs, axes)


def _spread(own: Letters, ties: Sequence[tuple[Slot, Index]], axes: dict[Slot, str]) -> int:
    """Passes letters from axes to an Op's indices, and on to its other axes. Gives how many it has passed."""
    before = len(own) + len(axes)
    for axis, index in ties:
        if index not in own and axis in axes and axes[axis] not in own.values():
            own[index] = axes[axis]
    for axis, index in ties:
        if index in own:
            axes.setdefault(axis, own[index])
    return len(own) + len(axes) - before
