"""A program, which is kernels in order on one arena, as one function. Python and exported libraries run the same.

It has a kernel's signature. Its buffers are the inputs, the outputs and the start of the weights. It borrows the arena
from its context, and has each kernel called through the context too, so it refers to no function of the runtime.
"""

from collections.abc import Mapping
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from tilewright.kernels.codegen.access import advanced
from tilewright.kernels.codegen.builder import Builder, Value
from tilewright.kernels.codegen.frame import Frame
from tilewright.kernels.codegen.functions import OUT_OF_MEMORY
from tilewright.kernels.expr.dtypes import BOOL, INDEX
from tilewright.kernels.index.affine import ZERO, Affine, Var
from tilewright.kernels.target import Target

_STEP = 4  # the field of the context that `runtime/ir/program.ll` adds


class Region(Enum):
    ARGUMENT = auto()
    ARENA = auto()
    WEIGHTS = auto()


class Location(NamedTuple):
    region: Region
    at: Affine  # an argument's position, or else an offset in bytes
    skipped: Affine = ZERO  # the bytes of an argument that lie before it


class Step(NamedTuple):
    kernel: str  # a pointer to its `%kernel` record, as an LLVM constant
    buffers: tuple[Location | None, ...]  # None for one that it never touches
    sizes: tuple[Affine, ...]


class Program(NamedTuple):
    arguments: int
    sizes: Mapping[Var, int]  # each one's position among a call's sizes
    steps: tuple[Step, ...]
    copies: tuple[tuple[Location, Location, Affine], ...]  # after the last step: from, to, bytes
    arena: Affine


def program_ir(program: Program, symbol: str, target: Target) -> str:
    code = Builder(target, {})  # it calls only intrinsics, which need no declaration
    buffers, sizes, context = (Value(code, f"%{name}", "ptr") for name in ("buffers", "sizes", "context"))
    frame = Frame(code)
    frame.values = {size: word(sizes, position, INDEX) for size, position in program.sizes.items()}
    number = cache(frame.scalar)
    arena = code.here(f"call ptr {word(context, 0, 'ptr').ref}({context}, {number(program.arena)})", "ptr")
    return_if(code.here(f"icmp eq {arena}, null", BOOL), code.constant(OUT_OF_MEMORY, "int32"))
    starts = {Region.ARENA: arena, Region.WEIGHTS: word(buffers, program.arguments, "ptr")}

    def pointer(location: Location | None) -> Value:
        if location is None:
            return Value(code, "null", "ptr")
        if location.region is Region.ARGUMENT:
            start = word(buffers, location.at.offset, "ptr")
            return start if location.skipped == ZERO else advanced(start, "int8", number(location.skipped))
        return advanced(starts[location.region], "int8", number(location.at))

    words = code.slot(f"[{max((len(step.buffers) + len(step.sizes) for step in program.steps), default=0)} x i64]")
    for step in program.steps:
        for position, value in enumerate((*map(pointer, step.buffers), *map(number, step.sizes))):
            code.line(f"  store {value}, {advanced(words, INDEX, position)}")
        arguments = f"{context}, ptr {step.kernel}, {words}, {advanced(words, INDEX, len(step.buffers))}"
        status = code.here(f"call i32 {word(context, _STEP, 'ptr').ref}({arguments})", "int32")
        return_if(status.compare("!=", 0), status)
    for source, destination, size in program.copies:  # a session's state may be both
        code.perform(
            "llvm.memmove.p0.p0.i64", pointer(destination), pointer(source), number(size), code.constant(0, BOOL)
        )
    return f"define i32 @{symbol}(ptr %buffers, ptr %sizes, ptr %context) {{\n{code.text()}\n  ret i32 0\n}}\n"


def word(words: Value, position: int, dtype: str) -> Value:
    """Of an array of 8-byte words that does not change."""
    pointer = advanced(words, INDEX, position)
    return words.builder.read(f"load {'ptr' if dtype == 'ptr' else 'i64'}, {pointer}", dtype, 1, 0, 0)


def return_if(condition: Value, status: Value) -> None:
    label = condition.builder.fresh("unless")
    condition.builder.line(
        f"  br {condition}, label %{label}.not, label %{label}\n{label}.not:\n  ret {status}\n{label}:"
    )
