"""A Glossary has the user's words for one Graph. It is carried to a later Graph by comparing the two."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from fusec.explaining.letters import Letters, assign, complete, halves, joined
from fusec.explaining.names import Value, is_copy, names_of_keys, unused, values_of
from fusec.ir.expr import Var, walk
from fusec.ir.graph import Gather, Graph, Index, Inversion, Op, Read, Scatter, Size, accesses
from fusec.ir.graph.provenance import Provenance

# The compiler names some values after others. Each pattern has the user's form of such a name.
_DERIVED_NAMES = {
    r"(.+)_\d+": "{}",
    r"(.+)_re": "{}.real",
    r"(.+)_im": "{}.imag",
    r"(.+)_old": "old({})",
    r"(.+)_term": "term({})",
    r"(.+)_counts": "counts({})",
    r"(.+?)(?:_running)?_partial": "partial({})",
    r"(.+)_epilogue": "epilogue({})",
    r"(.+)_score": "scores({})",
    r"(.+)_shift\d+": "shift({})",
    r"(.+)_shift\d+_repair": "repair({})",
    r"(.+)_weights\d+": "weights({})",
    r"(.+?)(?:_running)?_tile": "tile({})",
    r"(.+)_running": "running({})",
    r"(.+)_rounded": "rounded({})",
    r"(.+)_twin0": "copy({})",
    r"(.+)_twin[1-9]": "twin({})",
    r"packed_(.+)": "packed({})",
}
_MOST_FACTORS_SHOWN = 3


class TracedExtent(int):
    """An extent that remembers the sizes that it is the product of, through any pass that multiplies extents."""

    sizes: tuple[Size, ...]

    @classmethod
    def of(cls, extent: int, *sizes: Size) -> TracedExtent:
        product = cls(extent)
        product.sizes = sizes
        return product

    def __mul__(self, other: int) -> TracedExtent:
        return TracedExtent.of(int(self) * int(other), *self.sizes, *getattr(other, "sizes", ()))

    __rmul__ = __mul__


@dataclass(eq=False)
class Glossary:
    graph: Graph
    values: Mapping[str, Value]
    """Each tensor and scalar, by its own name."""
    letters: Mapping[str, Letters]
    """The letters of each Op, by the name of its result."""
    users_letters: frozenset[str]

    @staticmethod
    def of(graph: Graph, provenance: Provenance) -> Glossary:
        """The Glossary of a front end's graph."""
        spelled = {
            size: f"#{each}" if each.lstrip("-").isdigit() else each for size, each in provenance.letters.items()
        }
        letters = {
            op.out.name: {index: spelled[index.size] for index in op.indices if index.size in spelled}
            for op in graph.ops
        }
        complete(graph, letters, users := frozenset(spelled.values()))
        return Glossary(graph, values_of(graph, provenance), letters, users)

    @cached_property
    def definitions(self) -> dict[str, Op]:
        return {op.out.name: op for op in self.graph.ops}

    @cached_property
    def letters_by_size(self) -> dict[Size, str]:
        """The first letter that each size has in any Op."""
        pairs = [(index.size, letter) for own in self.letters.values() for index, letter in own.items()]
        return dict(reversed(pairs))

    def value(self, name: str) -> Value | None:
        """The Value of this name, or of one that is made from it."""
        if name in self.values:
            return self.values[name]
        for pattern, form in _DERIVED_NAMES.items():
            if (found := re.fullmatch(pattern, name)) and (source := self.values.get(found[1])):
                return Value(form.format(source.name), source.line)
        return None

    def followed(self, later: Graph, new_letter: str = "") -> Glossary:
        """The Glossary of a graph that keeps this one's names. An index that stems from none gets the `new_letter`."""
        values = {name: value for op in later.ops for name in _names_in(op) if (value := self.value(name))}
        taken, defined = {value.name for value in values.values()}, {op.out.name for op in later.ops}
        letters: dict[str, Letters] = {}
        for op, whole in zip(later.ops, self._wholes(later.ops)):
            name, source = op.out.name, self._source(whole, defined)
            own = self.values[source.out.name]
            if op is whole:
                values[name] = values[name]._replace(line=own.line or values[name].line)
            elif name not in values and isinstance(source.body, Scatter):
                keys, is_inversion = names_of_keys(source, self.values), isinstance(op.body, Inversion)
                is_partial = op.summed or not op.operands
                word = f"terms({keys})" if is_inversion else f"partial({own.name})" if is_partial else f"rows({keys})"
                values[name] = Value(unused(word, taken), own.line, is_inversion=is_inversion)
                taken.add(values[name].name)
            elif name not in values:
                value = Value(values[whole.out.name].name) if op.is_named else _partial_product(op, values)
                values[name] = Value(unused(value.name, taken), own.line, value.factors)
                taken.add(values[name].name)
            is_repacking = op is not whole and is_copy(op) and op.operands[0].name not in self.definitions
            letters[name] = {} if is_repacking else self._letters(op, source, later, new_letter)
        complete(later, letters, self.users_letters)
        return Glossary(later, values, letters, self.users_letters)

    def renamed(self, ops: Sequence[Op], later: Graph) -> Glossary:
        """The Glossary of a graph that has these Ops under other names."""
        same = self if ops is self.graph.ops else self.followed(replace(self.graph, ops=tuple(ops)))
        values, letters = dict[str, Value](), dict[str, Letters]()
        for old, new in zip(ops, later.ops, strict=True):
            values |= {
                name: same.values[was] for was, name in zip(_names_in(old), _names_in(new)) if was in same.values
            }
            known, indices = same.letters[old.out.name], zip(old.indices, new.indices)
            letters[new.out.name] = {index: known[was] for was, index in indices if was in known}
        return Glossary(later, values, letters, self.users_letters)

    def _wholes(self, ops: Sequence[Op]) -> list[Op]:
        """For each later Op, the one that it is a part of: itself, or if it is new, the next that is not."""
        wholes: list[Op] = []
        for op in reversed(ops):
            wholes.append(op if op.out.name in self.definitions else wholes[-1])
        return wholes[::-1]

    def _source(self, later: Op, defined: Container[str]) -> Op:
        """The Op that a later one stems from. One that has taken the name of a copy stems from what was copied."""
        source = self.definitions[later.out.name]
        while is_copy(source) and not is_copy(later) and set(later.free).isdisjoint(source.free):
            if (copied := source.operands[0].name) in defined or copied not in self.definitions:
                break
            source = self.definitions[copied]
        return source

    def _letters(self, op: Op, source: Op, later: Graph, new_letter: str) -> Letters:
        """The letters of the indices that an Op has kept, and of those that it has merged, split or added."""
        known, indices = self.letters[source.out.name], op.indices
        letters = {index: known[index] for index in indices if index in known}
        gone = [index for index in source.indices if index not in indices and index in known]
        pieces: list[Index] = []
        for index in [index for index in indices if index not in source.indices]:
            extent = later.extents[index.size]
            if isinstance(extent, TracedExtent):
                merged = [_take(gone, size) for size in extent.sizes]
                if all(merged):
                    assign(letters, index, joined([known[each] for each in reversed(merged) if each]))
            elif new_letter:
                assign(letters, index, new_letter)
            elif gone and op.out.name == source.out.name:
                pieces.append(index)
                if prod(later.extents[each.size] for each in pieces) == self.graph.extents[gone[0].size]:
                    for piece, letter in zip(pieces, halves(known[gone.pop(0)], len(pieces))):
                        assign(letters, piece, letter)
                    pieces = []
        return letters


def _take(indices: list[Index], size: Size) -> Index | None:
    """Removes the first index of this size, and gives it."""
    return next((indices.pop(place) for place, index in enumerate(indices) if index.size == size), None)


def _names_in(op: Op) -> Iterator[str]:
    yield op.out.name
    for node in walk(op.body):
        if isinstance(node, Read | Gather | Var):
            yield node.name if isinstance(node, Var) else node.tensor.name


def _partial_product(op: Op, values: Mapping[str, Value]) -> Value:
    operands = [values[access.tensor.name] for access in accesses(op.body)]
    factors = tuple(factor for each in operands for factor in each.factors or [each.name])
    if len(factors) > _MOST_FACTORS_SHOWN:
        return Value(f"({factors[0]}*...*{factors[-1]})", factors=factors)
    return Value(f"({'*'.join(factors)})" if len(factors) > 1 else f"sum({''.join(factors)})", factors=factors)
