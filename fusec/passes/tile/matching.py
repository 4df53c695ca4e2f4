"""Matches products with the atoms that can compute them."""

from __future__ import annotations

from fusec.ir.expr import Expr, unwidened
from fusec.ir.graph import Op
from fusec.ir.graph.products import before_tf32, matrix_operands
from fusec.ir.target import Atom, Target


def operands_for(atom: Atom, op: Op) -> tuple[Expr, Expr] | None:
    """What `atom` would multiply to compute `op`, if it can do so with no loss.

    A matrix instruction takes operands as narrow as they come, and may work in a wider type than `op`.
    """
    if not atom.instruction:
        return matrix_operands(op) if atom.dtype is op.out.dtype else None
    if (operands := matrix_operands(op)) is None:
        return None
    left, right = map(unwidened, operands)
    if atom.operand_bits:  # the instruction rounds them itself
        left, right = before_tf32(left) or left, before_tf32(right) or right
    fits = atom.dtype.holds(op.out.dtype) and atom.operands.holds(left.dtype) and atom.operands.holds(right.dtype)
    return (left, right) if fits else None


def _atoms(op: Op, target: Target) -> tuple[Atom, ...]:
    """An atom that rounds its operands to TF32 loses nothing if they are rounded so already, or are halves."""
    operands = matrix_operands(op) or ()
    if any(map(before_tf32, operands)) and all(before_tf32(x) or unwidened(x).dtype.is_half for x in operands):
        return tuple(dict.fromkeys(target.with_rounding().atoms))
    return target.atoms


def atoms_for(op: Op, target: Target) -> list[Atom]:
    """The atoms that can compute `op`, fastest first."""
    return [atom for atom in _atoms(op, target) if operands_for(atom, op)]


def atom_for(op: Op, name: str | None, target: Target) -> Atom | None:
    """The atom of this name if it can compute `op`, or else the fastest that can."""
    atoms = sorted(_atoms(op, target), key=lambda atom: atom.name != name) if matrix_operands(op) else ()
    return next((atom for atom in atoms if operands_for(atom, op)), None)
