"""The header of an exported library, for C and C++."""

import re
from collections.abc import Iterator, Sequence

from tilewright.kernels.export.interface import Function, functions_of, parameter_names
from tilewright.kernels.export.manifest import ExportedKernel
from tilewright.kernels.expr.dtypes import DTYPES

_PREAMBLE = """\
/* {library}: tensor kernels for {architecture} {system.title}, exported by Tilewright. Generated; do not edit.
 *
 * Link with {library}.o -lm -lpthread, or with lib{library}{system.shared_suffix}.
 *
 * Arrays are contiguous and row-major. They need only the alignment of their element, but are fastest at 64 bytes.
 * An output must not overlap another argument.
 *
 * Any number of threads may call these functions at once, also in the child of a fork. A kernel for several threads
 * starts workers on its first call, which sleep when idle. It uses no more threads than it was tuned for, nor more
 * than the cores that the process may use. Scratch memory comes from the heap, and is kept for the next call.
 */
#ifndef TILEWRIGHT_{library}_H
#define TILEWRIGHT_{library}_H

#include <stdint.h>

#ifndef TILEWRIGHT_OK
#define TILEWRIGHT_OK 0
#define TILEWRIGHT_OUT_OF_MEMORY 1
#define TILEWRIGHT_INDEX_OUT_OF_RANGE 2 /* an index read from an input; the outputs are then unspecified */
#define TILEWRIGHT_UNSUPPORTED_CPU 3    /* this CPU lacks the kernel's instructions */
#define TILEWRIGHT_BAD_ARGUMENT 4       /* a null pointer, an overlap, or a size that is too small */
#endif

#ifdef __cplusplus
extern "C" {{
#endif

/* Caps the threads, the caller included, of this library's later calls. 0 lifts the cap. */
void {library}_set_threads(int threads);

/* Ends the workers and frees the scratch memory. Kernels may still be called, and start again. */
void {library}_shutdown(void);
"""
_ENDING = """\
#ifdef __cplusplus
}
#endif

#endif
"""


def header(library: str, kernels: Sequence[ExportedKernel]) -> str:
    target = kernels[0].target
    preamble = _PREAMBLE.format(library=library, architecture=target.architecture, system=target.system)
    return "\n".join([preamble, *("\n".join(_declarations(kernel)) + "\n" for kernel in kernels), _ENDING])


def _declarations(kernel: ExportedKernel) -> Iterator[str]:
    yield "/* " + "\n * ".join(map(_comment_text, _description(kernel))).replace(" \n", "\n") + "\n */"
    whole, *bound = functions_of(kernel)
    yield _prototype(kernel, whole)
    if bound:
        name = kernel.name
        yield f"\n/* {name} packs its constant inputs on every call. To pay for that once, bind them: they are copied,"
        yield " * and may then be used by any number of runs at once, until they are released. */"
        yield f"typedef struct {name}_constants {name}_constants;"
        yield from (_prototype(kernel, function) for function in bound)
        yield f"void {name}_release({name}_constants *constants);"


def _description(kernel: ExportedKernel) -> Iterator[str]:
    workload, names = kernel.workload, parameter_names(kernel)
    yield from (workload.name, "")
    width = max(map(len, names.values()))
    for tensor in (*workload.inputs, *workload.outputs):
        shape = ", ".join(map(str, tensor.extents))
        yield f"  {names[tensor]:<{width}}  {tensor.dtype}[{shape}]{', constant' * (tensor in kernel.constants)}"
    for size in workload.size_vars:
        yield f"  {names[size]:<{width}}  the extent {size.name}, at least 1"
    yield ""
    yield f"For {kernel.target.name}: {' '.join(sorted(kernel.target.instructions)) or 'no extensions'}."
    speed = f"{kernel.seconds * 1e6:.4g} us a call on {kernel.machine}" if kernel.seconds else "not tuned"
    yield f"Threads: {kernel.threads}; {speed}."


def _prototype(kernel: ExportedKernel, function: Function) -> str:
    names, handle = parameter_names(kernel), f"{kernel.name}_constants"
    parameters = {"whole": [], "bind": [f"{handle} **constants"], "run": [f"const {handle} *constants"]}[function.role]
    for qualifier, tensors in (("const ", function.inputs), ("", function.outputs)):
        parameters += [f"{qualifier}{DTYPES[t.dtype].c} *{names[t]}" for t in tensors]
    parameters += [f"int64_t {names[size]}" for size in function.sizes]
    line = f"int {function.name}({', '.join(parameters)});"
    return line if len(line) <= 120 else f"int {function.name}(\n    " + ",\n    ".join(parameters) + ");"


def _comment_text(text: str) -> str:
    """Users' names stay inside the comment: no line break, backslash, trigraph or comment mark survives."""
    plain = text.encode("ascii", "xmlcharrefreplace").decode()
    return re.sub(r"[^ -~]|\\|\?(?=\?)|(?<=\*)/|/(?=\*)", "_", plain)
