"""Writes a whole program as a C library: its kernels, the order of their calls, and a file of packed weights."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import mul, or_
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.kernels.codegen.access import advanced
from tilewright.kernels.codegen.builder import Builder, Value
from tilewright.kernels.codegen.compiled import Compiled
from tilewright.kernels.codegen.dispatch import LoweredKernel
from tilewright.kernels.codegen.frame import Frame
from tilewright.kernels.codegen.llvm import compile_ir
from tilewright.kernels.codegen.programs import Program, program_ir, return_if, word
from tilewright.kernels.export.cpu import needed_bits
from tilewright.kernels.export.files import write_files
from tilewright.kernels.export.header import header
from tilewright.kernels.export.library import PUBLIC, Export, link_object
from tilewright.kernels.export.manifest import ExportedProgram, Manifest, entry_symbol, shapes_symbol
from tilewright.kernels.expr.dtypes import BOOL, DTYPES, INDEX
from tilewright.kernels.index.affine import Affine
from tilewright.kernels.runtime.arrays import Array
from tilewright.kernels.runtime.program import ALIGNMENT, LoadedKernel
from tilewright.kernels.runtime.source import read_ir
from tilewright.kernels.runtime.weights import packed_buffers
from tilewright.kernels.target import host_target

BAD_ARGUMENT = 4
_TITLE = b"Tilewright weights\n"
_WORDS_AT_ONCE = 1 << 20


class Case(NamedTuple):
    """A program, for the calls that have the `fixed` sizes, all others at least 1, and every guard at least 0."""

    program: Program
    fixed: Mapping[int, int]  # by position
    guards: Sequence[Affine]
    extents: Sequence[Affine]  # of all outputs, in order


class ProgramKernel:
    """A kernel whose constants are packed here and now. The library gets only the code that reads them."""

    def __init__(self, export: Export) -> None:
        self.export, target, loops = export, export.target, LoweredKernel.of(export.variants, export.target)
        self.module = loops.without("prepare").module(target, export.name)
        self.record = f"@{export.name}.record"
        # The loops settle the layout, so this machine packs for any other.
        here = replace(host_target(), vector_bytes=target.vector_bytes)
        code = compile_ir(loops.without("run").module(here, "packer").text(), here)
        self._packer = LoadedKernel(Compiled(code, "packer", here, self.module.prepared_bytes, parallel=True))

    def packed(self, constants: Sequence[Array]) -> list[Array]:
        return packed_buffers(self.export.workload, self._packer, constants, self.export.threads)


class WeightsFile:
    """A title and a digest of the rest, which ties the checksum to these weights; then each array once, aligned."""

    def __init__(self) -> None:
        self._arrays: list[Array] = []
        self._offsets: dict[bytes, int] = {}
        self.size = ALIGNMENT

    def offset_of(self, array: Array) -> int:
        """Adds the array, unless it has its like."""
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if (digest := hashlib.sha256(content.data).digest()) not in self._offsets:
            self._offsets[digest] = self.size
            self._arrays.append(np.pad(content, (0, gap)) if (gap := -content.size % ALIGNMENT) else content)
            self.size += self._arrays[-1].size
        return self._offsets[digest]

    def parts(self) -> list[Array]:
        head = _TITLE.ljust(ALIGNMENT - 32, b"\0") + hashlib.sha256(b"".join(self._offsets)).digest()
        return [np.frombuffer(head, np.uint8), *self._arrays]

    def checksum(self) -> int:
        """As `@checksum` of program.ll."""
        total = sums = 0
        for words in (part.view(np.uint64) for part in self.parts()):
            for start in range(0, words.size, _WORDS_AT_ONCE):
                running = np.cumsum(words[start : start + _WORDS_AT_ONCE])
                sums, total = sums + total * running.size + int(running.sum()), total + int(running[-1])
        return (sums % 2**64) << 64 | total % 2**64


def write_program(
    directory: Path,
    described: ExportedProgram,
    cases: Sequence[Case],
    kernels: Collection[ProgramKernel],
    weights: WeightsFile,
) -> list[Path]:
    """Returns the files. A call takes the first of the `cases` that serves it."""
    name = described.name
    parts = [read_ir("program"), (Path(__file__).parent / "program.ll").read_text()]
    for kernel in kernels:
        fields = f"ptr @{kernel.export.name}, ptr null, i64 {kernel.export.threads}, i64 0, i64 0, ptr null, ptr null"
        parts += [f"declare i32 @{kernel.export.name}(ptr, ptr, ptr)"]
        parts += [f"{kernel.record} = internal constant %kernel {{ {fields} }}"]
    for number, case in enumerate(cases):
        parts += [program_ir(case.program, f"{name}.case{number}", described.target)]
        parts += [_serves_ir(described, case, f"{name}.serves{number}")]
    parts += [*_dispatch_ir(described, len(cases)), *_wrappers_ir(described, weights)]
    entries = {entry_symbol(name), shapes_symbol(name)}
    code = link_object(name, described.target, parts, [kernel.module for kernel in kernels], entries)
    manifest = Manifest.of(name, code, programs=(described,))
    return write_files(directory, manifest, header(name, [described]), code, described.target, weights.parts())


def _serves_ir(described: ExportedProgram, case: Case, symbol: str) -> str:
    code = Builder(described.target, {})
    sizes, extents, frame = Value(code, "%sizes", "ptr"), Value(code, "%extents", "ptr"), Frame(code)
    refusal = code.constant(BAD_ARGUMENT, "int32")
    for position in range(len(described.sizes)):  # first, since a guard may divide by one
        size = word(sizes, position, INDEX)
        return_if(size.compare("!=", case.fixed[position]) if position in case.fixed else size.compare("<", 1), refusal)
    frame.values = {size: word(sizes, position, INDEX) for size, position in case.program.sizes.items()}
    for guard in case.guards:
        return_if(frame.scalar(guard).compare("<", 0), refusal)
    for position, extent in enumerate(case.extents):
        code.line(f"  store {frame.scalar(extent)}, {advanced(extents, INDEX, position)}")
    return _function(f"@{symbol}", [sizes, extents], code.constant(0, "int32"))


def _dispatch_ir(described: ExportedProgram, cases: int) -> Iterator[str]:
    name = described.name
    for symbol, parameters, start, then in (
        (shapes_symbol(name), "ptr %sizes, ptr %extents", "", "add i32 0, 0"),
        (
            entry_symbol(name),
            "ptr %buffers, ptr %sizes, ptr %context",
            f"%extents = alloca [{described.output_ranks} x i64]",
            f"call i32 @{name}.case{{}}(ptr %buffers, ptr %sizes, ptr %context)",
        ),
    ):
        yield f"define i32 @{symbol}({parameters}) {{\n  {start}"
        for number in range(cases):
            yield f"""\
  %refusal{number} = call i32 @{name}.serves{number}(ptr %sizes, ptr %extents)
  %serves{number} = icmp eq i32 %refusal{number}, 0
  br i1 %serves{number}, label %case{number}, label %after{number}
case{number}:
  %status{number} = {then.format(number)}
  ret i32 %status{number}
after{number}:"""
        yield f"  ret i32 {BAD_ARGUMENT}\n}}"


def _wrappers_ir(described: ExportedProgram, weights: WeightsFile) -> Iterator[str]:
    """The functions of the header. A model is the address of its mapped weights."""
    public, needs = f"@{PUBLIC}{described.name}", needed_bits(described.target)
    expected = f"i64 {weights.size}, i128 {weights.checksum()}"
    yield f"""
define i32 {public}_load(ptr %model.at, ptr %path) {{
  %nowhere = icmp eq ptr %model.at, null
  %pathless = icmp eq ptr %path, null
  %bad = or i1 %nowhere, %pathless
  %admission = call i32 @admit(i128 {needs}, i1 %bad)
  %status = call i32 @map_weights(i32 %admission, ptr %model.at, ptr %path, {expected})
  ret i32 %status
}}

define void {public}_release(ptr %model) {{
  call void @unmap_weights(ptr %model, i64 {weights.size})
  ret void
}}"""
    code = Builder(described.target, {})
    extents, sizes = Value(code, "%extents", "ptr"), _size_parameters(code, described)
    return_if(_is_null(extents), code.constant(BAD_ARGUMENT, "int32"))
    status = code.here(f"call i32 @{shapes_symbol(described.name)}({_words(code, sizes)}, {extents})", "int32")
    yield _function(f"{public}_output_shapes", [extents, *sizes], status)
    yield _run_ir(described, f"{public}_run", needs)


def _run_ir(described: ExportedProgram, symbol: str, needs: int) -> str:
    code, ports = Builder(described.target, {}), (*described.inputs, *described.outputs)
    model, sizes = Value(code, "%model", "ptr"), _size_parameters(code, described)
    arrays = [Value(code, f"%array{position}", "ptr") for position in range(len(ports))]
    size_words, extents = _words(code, sizes), code.slot(f"[{described.output_ranks} x i64]")
    refusal = code.here(f"call i32 @{shapes_symbol(described.name)}({size_words}, {extents})", "int32")
    return_if(refusal.compare("!=", 0), refusal)
    named, computed = dict(zip(described.sizes, sizes, strict=True)), iter(range(described.output_ranks))
    shapes: list[Sequence[Value | int]] = [
        [named[n] if isinstance(n, str) else n for n in x.shape or ()] for x in described.inputs
    ]
    shapes += [[word(extents, next(computed), INDEX) for _ in port.shape or ()] for port in described.outputs]
    lengths = [
        reduce(mul, shape, code.constant(DTYPES[x.dtype].bytes, INDEX)) for x, shape in zip(ports, shapes, strict=True)
    ]
    filled = [length.compare(">", 0) for length in lengths]  # an empty array may be anywhere, or null
    faults = [_is_null(model), *(_is_null(array) & some for array, some in zip(arrays, filled, strict=True))]
    starts = [code.pure(f"ptrtoint {array} to i64", INDEX, 1, array) for array in arrays]
    for output in range(len(described.inputs), len(ports)):
        for other in range(output):
            gap = starts[output] - starts[other]
            overlap = gap.compare("<", lengths[other]) & (-gap).compare("<", lengths[output])
            faults.append(overlap & filled[output] & filled[other])
    admission = code.here(f"call i32 @admit(i128 {needs}, {reduce(or_, faults)})", "int32")
    entry, buffers = f"ptr @{entry_symbol(described.name)}, i64 {described.threads}", _words(code, [*arrays, model])
    status = code.here(f"call i32 @run_if_admitted({admission}, {entry}, {buffers}, {size_words})", "int32")
    return _function(symbol, [model, *arrays, *sizes], status)


def _size_parameters(code: Builder, described: ExportedProgram) -> list[Value]:
    return [Value(code, f"%size{position}", INDEX) for position in range(len(described.sizes))]


def _words(code: Builder, values: Sequence[Value]) -> Value:
    words = code.slot(f"[{len(values)} x i64]")
    for position, value in enumerate(values):
        code.line(f"  store {value}, {advanced(words, INDEX, position)}")
    return words


def _is_null(pointer: Value) -> Value:
    return pointer.builder.pure(f"icmp eq {pointer}, null", BOOL, 1, pointer)


def _function(symbol: str, parameters: Sequence[Value], status: Value) -> str:
    return f"define i32 {symbol}({', '.join(map(str, parameters))}) {{\n{status.builder.text()}\n  ret {status}\n}}"
