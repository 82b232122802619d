"""A loop program as text, for reading what the passes have done."""

from collections.abc import Iterator

from tilewright.kernels.expr.printing import format_expr
from tilewright.kernels.lower.ir import SERIAL, Barrier, Body, BufferStore, Cases, For, If, LoopProgram, Prefetch, Tile


def format_program(program: LoopProgram) -> str:
    return "\n".join(line for step in (*program.prepare.steps, *program.run.steps) for line in _lines(step, ""))


def _lines(body: Body, indent: str) -> Iterator[str]:
    def block(head: str, inner: Body) -> Iterator[str]:
        if inner:
            yield f"{indent}{head}:"
            yield from _lines(inner, indent + "  ")

    for statement in body:
        match statement:
            case For(var, start, stop, kind, inner):
                bounds = f"{stop}" if start.constant == 0 else f"{start}, {stop}"
                yield from block(f"for {var} in {'range' if kind == SERIAL else kind}({bounds})", inner)
            case BufferStore(buffer, index, value):
                yield f"{indent}{buffer.name}[{index}] = {format_expr(value)}"
            case Prefetch(buffer, index):
                yield f"{indent}prefetch {buffer.name}[{index}]"
            case If(condition, inner, otherwise):
                yield from block(f"if {format_expr(condition)}", inner)
                yield from block("else", otherwise)
            case Barrier():
                yield f"{indent}barrier"
            case Tile(inner):
                yield from block("tile", inner)
            case Cases(position, arms, otherwise):
                for lo, hi, inner in arms:
                    yield from block(f"case {position} in {lo}..{hi}", inner)
                yield from block("otherwise", otherwise)
