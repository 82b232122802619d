"""Calls an export from Python: no store, no tuner, no linker, and the very machine code that C programs run."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from tilewright.kernels.codegen.compiled import Compiled
from tilewright.kernels.errors import InputError
from tilewright.kernels.export.manifest import REMEDY, SUFFIX, ExportedKernel, Manifest
from tilewright.kernels.runtime.kernel import Kernel, thread_count
from tilewright.kernels.runtime.program import check_runs_on
from tilewright.kernels.target import host_target


class Library(Mapping[str, Kernel]):
    """Kernels by the names of their C functions, as items or as attributes. Each is loaded on first use."""

    def __init__(self, exported: Mapping[str, tuple[ExportedKernel, bytes]], threads: int | None) -> None:
        self._exported, self._threads = exported, threads
        self._kernels: dict[str, Kernel] = {}

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            if name not in self._exported:
                raise KeyError(f"the library has no kernel {name!r}; it has {', '.join(self)}")
            kernel, code = self._exported[name]
            compiled = Compiled(code, kernel.entry, kernel.target, kernel.packed, parallel=kernel.threads > 1)
            threads = min(kernel.threads, self._threads or kernel.threads)
            self._kernels[name] = Kernel(kernel.workload, compiled, threads)
        return self._kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            vars(self)[name] = kernel = self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None
        return kernel

    def __iter__(self) -> Iterator[str]:
        return iter(self._exported)

    def __len__(self) -> int:
        return len(self._exported)

    def __repr__(self) -> str:
        return f"<Library of {', '.join(self)}>"


def load_library(path: str | os.PathLike[str], threads: int | None = None) -> Library:
    """The kernels that `tilewright export` wrote to a directory, or those of one manifest. `threads` caps theirs.

    An export is machine code: load only one that you would link into a program.
    """
    path = Path(path).expanduser()
    manifests = [path] if path.is_file() else sorted(path.glob(f"*{SUFFIX}"))
    if not manifests:
        raise InputError(f"{path} holds no *{SUFFIX}: give the directory that `tilewright export -o` wrote")
    exported: dict[str, tuple[ExportedKernel, bytes]] = {}
    for file in manifests:
        manifest = Manifest.read(file)
        code = _object_code(file.parent / f"{manifest.library}.o", manifest)
        for kernel in manifest.kernels:
            check_runs_on(host_target(), kernel.target)
            if kernel.name in exported:
                raise InputError(f"two libraries in {path} have a kernel {kernel.name}: give the path of one manifest")
            exported[kernel.name] = kernel, code
    return Library(exported, None if threads is None else thread_count(threads))


def _object_code(file: Path, manifest: Manifest) -> bytes:
    code = file.read_bytes() if file.is_file() else b""
    if hashlib.sha256(code).hexdigest() != manifest.object_sha256:
        raise InputError(f"{file} is missing, or is not the one that its manifest describes: {REMEDY}")
    return code
