"""A def as the runtime sees it: matches a call's arguments to its inputs, and traces it."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.casting import KIND_ORDER, fits
from fusec.frontend.language.check import check
from fusec.frontend.language.definition import Definition, Parameter
from fusec.frontend.language.syntax import Scalar
from fusec.frontend.language.text import Mistake, clean, pointing_into
from fusec.frontend.language.translate import Translation
from fusec.frontend.language.types import Type, Types
from fusec.frontend.source import ArrayType, Probes, Source, Traced
from fusec.ir.dtypes import BY_NAME, DType
from fusec.support.structures import ARRAY, tuple_of
from fusec.support.wording import counted

_PYTHON_NUMBERS = {
    bool: Type(DType.BOOL),
    int: Type(DType.INT64, loose=True, literal=-(2**31)),
    float: Type(DType.FLOAT64, loose=True),
    complex: Type(DType.COMPLEX128, loose=True),
}


def _keyword(name: str) -> str:
    """The name as Python normalises it when it is a keyword of a call."""
    return unicodedata.normalize("NFKC", name)


def _type_of(parameter: Parameter, argument: Any) -> Type:
    at, name, declared, _ = parameter
    if isinstance(argument, ArrayType):
        if declared and argument.dtype is not declared:
            raise Mistake(at, f"{name} is declared {declared} but is given {argument.dtype}", FusecTypeError)
        return Type(argument.dtype)
    if isinstance(argument, np.generic):
        given = Type(BY_NAME[argument.dtype.name]) if argument.dtype.name in BY_NAME else None
    else:
        given = next((each for python, each in _PYTHON_NUMBERS.items() if isinstance(argument, python)), None)
    if not given:
        raise Mistake(at, f"{name} must be an array or a number, not {type(argument).__name__}", FusecTypeError)
    if declared and KIND_ORDER[given.dtype.kind] > KIND_ORDER[declared.kind]:
        raise Mistake(at, f"{name} is declared {declared} but is given {argument!r}", FusecTypeError)
    return Type(declared) if declared else given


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


def _reread(text: str, name: str) -> Source:
    return parse(text)[name]


class LanguageSource:
    def __init__(self, text: str, definition: Definition) -> None:
        self.text, self.definition = text, definition
        inputs, steps = definition.inputs, definition.steps
        self._positions = {form(name): place for form in (_keyword, str) for place, name in enumerate(inputs)}
        shaping = {node.name for step in steps for node in step.affine if isinstance(node, Scalar)}
        self._shaping = [place for place, name in enumerate(inputs) if name in shaping]
        self._continued = {step.target.name: step for step in steps if step.continues_out}
        if definition.is_typed:  # mistakes in types show already
            Types(definition, {name: Type(each.dtype) for name, each in inputs.items() if each.dtype}, {})

    def __reduce__(self) -> tuple[Any, ...]:
        """A def is pickled as its text, since pickle would recurse through a deep expression."""
        return _reread, (self.text, self.definition.name)

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        if kwargs or len(args) != len(self.definition.inputs):
            args = self._bind(args, kwargs)
        for place in self._shaping:
            # Strides and bounds must be known now, so these are fetched from wherever they lie.
            if getattr(args[place], "shape", None) == () and "int" in str(args[place].dtype):
                args = (*args[:place], int(args[place]), *args[place + 1 :])
        return args

    def steadiness(self, args: tuple[Any, ...]) -> Probes | None:
        return None if self._shaping else ()

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        names, given = list(self.definition.inputs), dict(enumerate(args))
        if len(args) > len(names):
            raise self._refusal(f"it is given {len(args)}")
        for keyword, value in kwargs.items():
            place = self._positions.get(keyword, self._positions.get(_keyword(keyword)))
            if place is None or place in given:
                raise self._refusal(f"none is named {keyword!r}" if place is None else f"{keyword} is given twice")
            given[place] = value
        if len(given) < len(names):
            raise self._refusal(f"{next(name for place, name in enumerate(names) if place not in given)} is missing")
        return tuple([given[place] for place in range(len(names))])

    def _refusal(self, cause: str) -> FusecTypeError:
        inputs = self.definition.inputs
        takes = f"{counted(len(inputs), 'argument')} ({', '.join(inputs)})"
        return FusecTypeError(f"{self.definition.name or 'the program'} takes {takes}, but {cause}")

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        with pointing_into(self.text):
            return self._trace(arguments, outs)

    def _continued_outs(self, outs: Sequence[ArrayType] | None) -> dict[str, tuple[int, ArrayType]]:
        """The `out` arrays that are accumulated into, each with its place among the results."""
        results = list(self.definition.results)
        for name, step in self._continued.items():
            if not outs or len(outs) != len(results):
                needed = "out=" if len(results) == 1 else f"out=({', '.join(results)})"
                advice = f"pass {needed}, or write {step.operator.name}! to start afresh"
                raise Mistake(step.operator.at, f"{name} holds nothing to accumulate into; {advice}")
        return {name: each for name, each in zip(results, enumerate(outs or ())) if name in self._continued}

    def _trace(self, arguments: Sequence[Any], given_outs: Sequence[ArrayType] | None) -> Traced:
        definition, outs = self.definition, self._continued_outs(given_outs)
        inputs = {name: _type_of(each, given) for (name, each), given in zip(definition.inputs.items(), arguments)}
        types = Types(definition, inputs, {name: out.dtype for name, (_, out) in outs.items()})
        translation = Translation(self.text, definition, types)
        translation.out_shapes = {name: out.shape for name, out in zip(definition.results, given_outs or ())}
        for (name, parameter), argument in zip(definition.inputs.items(), arguments):
            if isinstance(argument, ArrayType):
                translation.add_array(name, *argument)
            else:
                dtype = inputs[name].computed
                if dtype.kind in "iu" and not fits(int(argument), dtype):
                    raise Mistake(parameter.at, f"the value of {name} does not fit in {dtype}")
                translation.add_scalar(name, dtype, argument)
            translation.check_sizes(parameter)
        for name, (_, out) in outs.items():
            translation.add_array(name, *out)
        for step in definition.steps:
            translation.add_step(step)
        for result in definition.results.values():
            translation.check_sizes(result)
        return Traced(
            translation.builder.finish([translation.tensors[name] for name in definition.results]),
            feeds=(*range(len(arguments)), *(len(arguments) + place for place, _ in outs.values())),
            pinned=tuple(place for place, name in enumerate(definition.inputs) if name in translation.pinned),
            structure=tuple_of(len(definition.results)) if len(definition.results) > 1 else ARRAY,
            checks=tuple(translation.builder.checks),
        )
