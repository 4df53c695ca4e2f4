"""The language of Tensor Comprehensions, as docs/language.md describes it.

Once for a text:      parser (grammar.lark) -> syntax -> check -> a Definition
For each signature:   types -> ranges -> translate -> a Graph

No step recurses: expressions are visited in `postorder`, and what is learnt of each node goes into a table.
"""

from __future__ import annotations

from fusec.frontend.language.check import check
from fusec.frontend.language.source import LanguageSource
from fusec.frontend.language.text import clean, pointing_into
from fusec.frontend.source import Source


def is_program(text: str) -> bool:
    """Whether `text` is for `parse`, and not an einsum string."""
    return not text.strip() or any(mark in text for mark in "=({#")


def parse(text: str) -> dict[str, Source]:
    """One Source for each def, by name and in order. Bare statements give a single Source, under the name "".

    Every mistake that shows without the arguments is raised here, as a FusecError that points into the text.
    """
    from fusec.frontend.language.parser import read  # Lark is slow to import

    text = clean(text)
    with pointing_into(text):
        return {definition.name: LanguageSource(text, definition) for definition in check(read(text))}
