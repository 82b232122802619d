"""What the host must do to run a module of kernels. It travels as a comment on the first line of the PTX."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewright.kernels.index.affine import OPERATIONS, Affine, Atom, Var, affine

_PREFIX = "// tilewright "

# A number, or `[offset, [weight, term], ...]`, where a term is the position of a size or `[operation, left, right]`.
Formula: TypeAlias = int | list[Any]


class KernelCall(NamedTuple):
    """The kernel's parameters are these buffers, then all the sizes, then a pointer to the status."""

    name: str
    grid: list[Formula]
    block: list[int]
    buffers: list[int]  # positions among the inputs, the outputs, the prepared buffers and the temporaries


class CallSequence(NamedTuple):
    calls: list[KernelCall]
    temporaries: list[Formula]  # where each starts in the scratch, in bytes
    scratch: Formula


class Plan(NamedTuple):
    """`prepare` fills the prepared buffers from the constant inputs."""

    prepare: CallSequence
    run: CallSequence
    gathers: bool  # whether a kernel may set the status, which the host must then wait for

    def header(self) -> str:
        return _PREFIX + json.dumps(self, separators=(",", ":")) + "\n"

    @staticmethod
    def of(ptx: bytes) -> Plan:
        *routines, gathers = json.loads(ptx.partition(b"\n")[0].decode().removeprefix(_PREFIX))
        prepare, run = (CallSequence([KernelCall(*call) for call in calls], *rest) for calls, *rest in routines)
        return Plan(prepare, run, gathers)


def formula(value: Affine, sizes: Sequence[Var]) -> Formula:
    def term(atom: Var | Atom) -> Any:
        if isinstance(atom, Var):
            return sizes.index(atom)
        return [atom.op, formula(atom.left, sizes), formula(atom.right, sizes)]

    terms = [[weight, term(atom)] for atom, weight in value.terms.items()]
    return [value.offset, *terms] if terms else value.offset


def evaluate(value: Formula, sizes: Sequence[int]) -> int:
    def term(atom: Any) -> int:
        if isinstance(atom, int):
            return sizes[atom]
        return OPERATIONS[atom[0]](affine(evaluate(atom[1], sizes)), affine(evaluate(atom[2], sizes))).offset

    return value if isinstance(value, int) else int(value[0] + sum(weight * term(atom) for weight, atom in value[1:]))
