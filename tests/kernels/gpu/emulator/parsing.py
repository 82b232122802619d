"""Reads the PTX that LLVM writes."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_FUNCTION = re.compile(
    r"\.(?:entry|func)\s*(?:\([^)]*\))?\s*([\w$]+)\(([^)]*)\)\s*(?:\.maxntid (\d+)[^{]*)?\{(.*?)^\}$", re.S | re.M
)
_VARIABLE = re.compile(r"\.(shared|local) \.align (\d+) \.[bfu](\d+)\s+([\w$]+)(?:\[(\d+)\])?;")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")


class Instruction(NamedTuple):
    name: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    predicate: str | None
    text: str


@dataclass
class Function:
    parameters: list[str]
    most_threads: int
    variables: dict[str, tuple[str, int, int]]  # the space, alignment and bytes of each
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    bits: dict[str, int] = field(default_factory=dict)  # of the registers with each prefix


def parse(ptx):
    """The functions, by name."""
    ptx = re.sub(r"//[^\n]*", "", ptx)
    declared = {
        name: (space, int(align), int(bits) // 8 * int(n or 1))
        for space, align, bits, name, n in _VARIABLE.findall(ptx)
    }
    functions = {}
    for name, parameters, most_threads, body in _FUNCTION.findall(ptx):
        used = set(re.findall(r"[\w$]+", body))
        variables = {variable: about for variable, about in declared.items() if variable in used}
        functions[name] = Function(re.findall(r"[\w$]+_param_\d+", parameters), int(most_threads or 1024), variables)
        for statement in body.split(";"):
            _add(functions[name], " ".join(statement.split()))
    return functions


def _add(function, text):
    while found := re.match(r"[{}] ?|(\$[\w$]+): ?", text):
        text = text[found.end() :]
        if found[1]:
            function.labels[found[1]] = len(function.instructions)
    if register := re.fullmatch(r"\.reg \.(?:pred|[bfsu](\d+)) ([%\w]+)(?:<\d+>)?", text):
        function.bits[register[2]] = int(register[1] or 1)
    elif text and not text.startswith("."):
        predicate, opcode, operands = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups()
        name, *modifiers = opcode.split(".")
        function.instructions.append(
            Instruction(name, tuple(modifiers), tuple(_OPERAND.findall(operands)), predicate, text)
        )
