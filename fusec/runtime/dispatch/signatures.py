"""A call's signature: all that its bound call depends on, read by generated straight-line Python.

In that code, `a0`, `a1`, ... are the arguments, and `v0`, `v1`, ... are their values: the address of a native array,
and anything else as it is. An array's part of the signature is its dtype, shape, strides and alignment.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusec.frontend.modes import SavedModes
from fusec.frontend.seals import Sealed, signature_of
from fusec.frontend.subclasses import has_own_einsum
from fusec.runtime.arrays import ForeignArray, library_of
from fusec.runtime.arrays.uploads import Upload
from fusec.runtime.dispatch.arguments import describe, is_array_like, is_number
from fusec.support.caches import BoundedCache
from fusec.support.scripts import Script

_signers: BoundedCache[tuple[type, ...], Callable[..., Any]] = BoundedCache(1024)


def signature(
    arguments: Sequence[Any], pinned: Sequence[int] = (), owner: object = None, outs: int | None = None
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The key of the bound call for these arguments, and the values to run it on.

    The key starts with `owner` and `outs`, and has the values of the numbers at the `pinned` positions.
    """
    kinds = (*map(type, arguments),)
    signed = (_signers.get(kinds) or _signers.remember(kinds, _signer(kinds)))(owner, outs, arguments)
    if not pinned:
        return signed
    # As text, 0.0 differs from -0.0, and NaN equals NaN.
    texts = [repr(arguments[at]) for at in pinned if at < len(kinds) and is_number(kinds[at])]
    return (*signed[0], *texts), signed[1]


def _signer(kinds: tuple[type, ...]) -> Callable[..., Any]:
    """Generates the function that does `signature`'s work for arguments of these classes."""
    script = Script(["owner", "outs", "arguments"])
    script.lines.append(f"[{_listed('a', kinds)}] = arguments")
    parts = _joined(script, *_read_arguments(script, kinds), _emit_modes(script, kinds))
    return script.function(f"return (owner, outs, {script.name(kinds)}, {parts}), ({_listed('v', kinds)})")


def guard(script: Script, examples: Sequence[Any], given: int, head: tuple[object, int | None], other: str) -> None:
    """Adds lines that set each `v`, and go on only if the script's `arguments` have the examples' signature.

    All but the first `given` examples are captured values, which stay the same. Arguments of other types give None. For
    any other signature, the lines give `other(key, values, arguments)`, where the key starts with `head`.
    """
    kinds = (*map(type, examples),)
    checks = [f"type(a{position}) is not {script.name(kind)}" for position, kind in enumerate(kinds[:given])]
    script.lines += [f"if len(arguments) != {given}: return", f"[{_listed('a', kinds[:given])}] = arguments"]
    script.lines.append(f"if {' or '.join(checks) or False}: return")
    script.lines += [f"a{position} = {script.name(examples[position])}" for position in range(given, len(kinds))]
    reading = script.branch()
    parts, addresses = _read_arguments(reading, kinds)
    of_all = [*_emit_other_twins(examples, addresses)]
    if modes := _emit_modes(script, kinds):
        of_all.append(f"({modes},) != {script.name(_present_modes(kinds))}")
    changeable = {at: emitted for at, emitted in parts.items() if at < given or at in addresses}
    differences = dict(_emit_other_parts(script, examples, changeable))
    key = f"(*{script.name((*head, kinds))}, {_joined(script, parts, addresses, modes)})"
    differs = " or ".join([*differences.values(), *of_all]) or False
    reading.lines.append(f"if {differs}: return {other}({key}, ({_listed('v', kinds)}), arguments)")
    if not (are_alike := _emit_native_test(script, examples, addresses)):
        script.lines += reading.lines
        return
    script.lines += [f"v{at} = a{at}" for at in range(len(kinds)) if at not in addresses]
    others = [differs for at, differs in differences.items() if at not in addresses]
    with script.block(f"if {' or '.join([f'not ({are_alike})', *others, *of_all])}:"):
        script.lines += reading.lines


def _emit_native_test(script: Script, examples: Sequence[Any], addresses: dict[int, str]) -> str:
    """Emits a test of all arrays at once, if their library has one. Where it holds, it has set their addresses."""
    kinds = {type(examples[at]) for at in addresses}
    libraries = {library_of(kind) for kind in kinds}
    if len(libraries) != 1 or not (library := libraries.pop()) or any(issubclass(kind, Sealed) for kind in kinds):
        return ""
    firsts: dict[int, int] = {}
    first_of = {at: firsts.setdefault(id(examples[at]), at) for at in addresses}
    are_alike = library.emit_likeness(script, [(f"a{at}", addresses[at], examples[at]) for at in firsts.values()])
    repeats = [f"a{at} is a{first} and (v{at} := v{first})" for at, first in first_of.items() if at != first]
    return are_alike and " and ".join([are_alike, *repeats])


def _emit_other_parts(script: Script, examples: Sequence[Any], parts: dict[int, str]) -> Iterator[tuple[int, str]]:
    """Emits, for each argument, whether its part differs from its example's. A repeated operand is read only once."""
    firsts: dict[int, int] = {}
    for at, emitted in parts.items():
        expected = _own_parts(examples[at])
        first = firsts.setdefault(id(examples[at]), at)
        differs = f"({emitted},) != {script.name(expected)}"
        yield at, differs if first == at else f"a{at} is not a{first} and {differs}"


def _own_parts(example: Any) -> tuple[Any, ...]:
    script = Script(["a0"])
    parts, _ = _read_arguments(script, (type(example),))
    return script.function(f"return ({parts[0]},)")(example)


def _present_modes(kinds: tuple[type, ...]) -> tuple[Any, ...]:
    script = Script([])
    return script.function(f"return ({_emit_modes(script, kinds)},)")()


def _emit_modes(script: Script, kinds: tuple[type, ...]) -> str:
    """Emits the global modes of the arguments' libraries. An upload may have been a tensor, so it has PyTorch's."""
    libraries = dict.fromkeys(filter(None, map(library_of, kinds)))
    if modes := ", ".join(filter(None, [library.emit_modes(script) for library in libraries])):
        return modes
    return f"{script.name(_modes_if_imported)}()" if Upload in kinds else ""


def _modes_if_imported() -> SavedModes | None:
    return SavedModes.now() if "torch" in sys.modules else None


def _emit_other_twins(examples: Sequence[Any], addresses: dict[int, str]) -> Iterator[str]:
    """Emits conditions, of which one holds if the arrays that start at the same address are not the examples'."""
    firsts: dict[int, str] = {}
    for at, emitted in addresses.items():
        if (first := firsts.setdefault(describe(examples[at]).address, emitted)) != emitted:
            yield f"{emitted} != {first}"
    if len(firsts) == 2:  # a set takes longer
        yield " == ".join(firsts.values())
    elif len(firsts) > 2:
        yield f"len({{{', '.join(firsts.values())}}}) < {len(firsts)}"


def _listed(letter: str, kinds: tuple[type, ...]) -> str:
    return "".join(f"{letter}{position}, " for position in range(len(kinds)))


def _read_arguments(script: Script, kinds: tuple[type, ...]) -> tuple[dict[int, str], dict[int, str]]:
    """Adds lines that set each `v` from its `a`. Emits the parts of the signature and the addresses, by position."""
    parts, addresses = {}, {}
    for at, kind in enumerate(kinds):
        argument, value = f"a{at}", f"v{at}"
        if (library := library_of(kind)) and not has_own_einsum(kind):
            parts[at], addresses[at] = f"{library.emit_signature(script, argument, value)}, {value} & 15", value
            parts[at] += f", {script.name(signature_of)}({argument})" if issubclass(kind, Sealed) else ""
            continue
        script.lines.append(f"{value} = {argument}")
        if issubclass(kind, ForeignArray):
            parts[at], addresses[at] = f"{value}.kind, {value}.address & 15", f"{value}.address"
        elif not (is_number(kind) or is_array_like(kind) or kind.__hash__ is None):
            parts[at] = argument  # no call is bound to the other kinds: `settle` converts or refuses them
    return parts, addresses


def _joined(script: Script, parts: dict[int, str], addresses: dict[int, str], modes: str) -> str:
    """Emits the items of a key: the parts, the modes, and which arrays start at the same address."""
    joined = "".join(f"{part}, " for part in (*parts.values(), modes) if part)
    if len(addresses) > 1:  # an operand that is given twice can make a result symmetric
        listed = ", ".join(addresses.values())
        joined += f"len({{{listed}}}) < {len(addresses)} and {script.name(_first_places)}({listed}), "
    return joined


def _first_places(*addresses: int) -> tuple[int, ...]:
    return (*map(addresses.index, addresses),)
