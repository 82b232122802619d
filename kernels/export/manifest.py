"""The record of what an export holds, for people, build systems and `load_library`."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.target import Target

FORMAT = 1  # of the manifest, and of the calling convention of the entries that it names
SUFFIX = ".manifest.json"
REMEDY = "delete the library's files and export it again"


@dataclass(frozen=True)
class ExportedKernel:
    name: str  # of the C function
    workload: Workload
    target: Target
    threads: int
    packed: tuple[int, ...]  # the bytes of each buffer of packed constants
    seconds: float | None  # of one call, as tuning measured it; None for an untuned kernel
    machine: str | None  # the class of machine that measured it

    @property
    def entry(self) -> str:
        return entry_symbol(self.name)

    @property
    def constants(self) -> list[Tensor]:
        return [self.workload.inputs[position] for position in self.workload.constants]

    def as_json(self) -> dict[str, Any]:
        def describe(tensor: Tensor) -> dict[str, Any]:
            shape = [extent.constant or str(extent) for extent in tensor.extents]
            return {"name": tensor.name, "dtype": tensor.dtype, "shape": shape}

        workload = self.workload
        return {
            "name": self.name,
            "workload": workload.name,
            "workload_key": workload.key,
            "target": self.target.key,
            "threads": self.threads,
            "tuned": self.seconds is not None,
            "seconds": self.seconds,
            "gflops": workload.flops / self.seconds / 1e9 if self.seconds and not workload.missing_sizes else None,
            "machine": self.machine,
            "inputs": [describe(tensor) | {"constant": tensor in self.constants} for tensor in workload.inputs],
            "outputs": [describe(tensor) for tensor in workload.outputs],
            "sizes": [size.name for size in workload.size_vars],
            "packed_bytes": self.packed,
            "target_description": asdict(self.target),
            "expression": workload.to_json(),
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(
            name=str(fields["name"]),
            workload=Workload.from_json(fields["expression"]),
            target=Target.from_json(json.dumps(fields["target_description"])),
            threads=int(fields["threads"]),
            packed=tuple(map(int, fields["packed_bytes"])),
            seconds=fields["seconds"],
            machine=fields["machine"],
        )


@dataclass(frozen=True)
class Manifest:
    library: str
    object_sha256: str
    versions: dict[str, str]
    kernels: tuple[ExportedKernel, ...]
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each file beside it, by name

    def to_json(self) -> str:
        fields = {"format": FORMAT, **vars(self), "kernels": [kernel.as_json() for kernel in self.kernels]}
        return json.dumps(fields, indent=2) + "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] != FORMAT:
                raise InputError(f"it has format {fields['format']}, and this release reads {FORMAT}")
            kernels = tuple(map(ExportedKernel.from_json, fields["kernels"]))
            return cls(str(fields["library"]), fields["object_sha256"], fields["versions"], kernels)
        except (KeyError, OSError, RecursionError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"cannot read the manifest {path} ({cause}): {REMEDY}") from None


def entry_symbol(name: str) -> str:
    """The kernel behind a C function, in the runtime's own calling convention. No C name can clash with it."""
    return f"{name}.entry"


def digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
