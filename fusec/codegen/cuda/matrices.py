"""The C++ functions around the matrix instructions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from fusec.codegen.representation import slots
from fusec.ir.dtypes import DType
from fusec.ir.lanes import Buffer, statements
from fusec.ir.lanes.hopper import MmaGroup, WarpgroupMma
from fusec.ir.target import Atom

_CONSTRAINTS = {DType.FLOAT64: "d", DType.FLOAT32: "f"}


def warp_function(function: str, atom: Atom) -> str:
    c, numbers = _sums(atom, slots(atom, atom.c), "+"), itertools.count()
    a, b = _operand(atom, "a", slots(atom, atom.a)), _operand(atom, "b", slots(atom, atom.b))
    sums, left, right = (_vector(each, numbers) for each in (c, a, b))
    parameters = f"{atom.dtype}* c, const {atom.operands}* a, const {atom.operands}* b"
    return _function(function, parameters, f"{atom.instruction} {sums}, {left}, {right}, {sums};", c, a + b)


def warpgroup_function(mma: WarpgroupMma) -> tuple[str, str]:
    """Gives a name and a definition. An operand in shared memory is passed as its descriptor."""
    atom, numbers = mma.atom, itertools.count()
    assert atom.instruction
    c = _sums(atom, slots(atom, atom.c) * mma.columns // atom.extent("n"), "=" if mma.overwrites else "+")
    a = ['"l"(a)'] if mma.a_panels else _operand(atom, "a", slots(atom, atom.a))
    sums, left = _vector(c, numbers), f"%{next(numbers)}" if mma.a_panels else _vector(a, numbers)
    transposed = [int(each.is_transposed) for each in (mma.a_panels, mma.b_panels) if each]
    factors = [int(not mma.overwrites), 1, 1]  # of c, a and b
    operands = ", ".join([sums, left, f"%{next(numbers)}", *map(str, factors + transposed * atom.operands.is_half)])
    function = f"{atom.name}_n{mma.columns}_{''.join('nt'[each] for each in transposed)}{'_first' * mma.overwrites}"
    parameters = f"{atom.dtype}* c, {'uint64' if mma.a_panels else f'const {atom.operands}*'} a, uint64 b"
    instruction = f"{atom.instruction.format(columns=mma.columns)} {operands};"
    return function, _function(function, parameters, instruction, c, [*a, '"l"(b)'])


def registers_read(group: MmaGroup) -> list[Buffer]:
    """The private buffers that must have their values before the group's fence."""
    products = [each for each in statements(group.body) if isinstance(each, WarpgroupMma)]
    sums = {each.c.buffer for each in products} - {each.c.buffer for each in products if each.overwrites}
    return sorted(sums | {each.a.buffer for each in products if not each.a_panels}, key=lambda each: each.name)


def _sums(atom: Atom, length: int, access: str) -> list[str]:
    return [f'"{access}{_CONSTRAINTS[atom.dtype]}"(c[{element}])' for element in range(length)]


def _operand(atom: Atom, name: str, length: int) -> list[str]:
    """The operands of `asm` for the run of elements at `name`."""
    if atom.operand_bits:
        form, step = f'"r"(leading_{atom.operand_bits}_bits({{}}))', 1
    elif atom.operands.itemsize < 4:
        form, step = '"r"(word_at(&{}))', 4 // atom.operands.itemsize
    else:
        form, step = f'"{_CONSTRAINTS[atom.operands]}"({{}})', 1
    return [form.format(f"{name}[{element}]") for element in range(0, length, step)]


def _vector(operands: Sequence[str], numbers: Iterator[int]) -> str:
    return "{" + ", ".join(f"%{next(numbers)}" for _ in operands) + "}"


def _function(name: str, parameters: str, instruction: str, outputs: Sequence[str], inputs: Sequence[str]) -> str:
    return (
        f"__device__ inline void {name}({parameters}) {{\n"
        f'  asm volatile("{instruction}"\n'
        f"               : {', '.join(outputs)}\n"
        f"               : {', '.join(inputs)});\n}}"
    )
