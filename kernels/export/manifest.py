"""The record of what an export holds, for people, build systems and `load_library`."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tilewright.kernels.codegen.compiled import CODEGEN_VERSION
from tilewright.kernels.codegen.llvm import llvm_version
from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.runtime.ports import TensorSpec
from tilewright.kernels.target import Target
from tilewright.kernels.version import __version__

FORMAT = 1  # of the manifest, and of the calling convention of the entries that it names
SUFFIX, WEIGHTS_SUFFIX = ".manifest.json", ".weights"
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
class ExportedProgram:
    name: str  # of the library, and the start of its functions'
    workload: str  # the model's file
    workload_key: str
    target: Target  # with all the instructions that its kernels use
    threads: int
    kernels: int
    tuned: int  # of those
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]  # whose extents may be formulas, for people
    sizes: tuple[str, ...]
    serves: tuple[str, ...]  # conditions on the sizes, of which one must hold
    state: dict[str, str] = field(default_factory=dict)  # the outputs that a session keeps, each with its input

    @property
    def state_inputs(self) -> list[TensorSpec]:
        return [next(spec for spec in self.inputs if spec.name == name) for name in self.state.values()]

    @property
    def step(self) -> Self:
        """A session's call, as a program of the other inputs and outputs."""
        inputs = tuple(spec for spec in self.inputs if spec.name not in self.state.values())
        sizes = tuple(size for size in self.sizes if any(size in (spec.shape or ()) for spec in inputs))
        outputs = tuple(spec for spec in self.outputs if spec.name not in self.state)
        return replace(self, name=f"{self.name}.step", inputs=inputs, outputs=outputs, sizes=sizes, state={})

    @property
    def output_ranks(self) -> int:
        return sum(len(output.shape or ()) for output in self.outputs)

    def as_json(self) -> dict[str, Any]:
        arguments = {role: [each._asdict() for each in getattr(self, role)] for role in ("inputs", "outputs")}
        return asdict(self) | arguments

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        typed: dict[str, Any] = {name: tuple(fields[name]) for name in ("sizes", "serves")}
        for role in ("inputs", "outputs"):
            typed[role] = tuple(TensorSpec(each["name"], tuple(each["shape"]), each["dtype"]) for each in fields[role])
        typed["target"] = Target.from_json(json.dumps(fields["target"]))
        return cls(**fields | typed)


@dataclass(frozen=True)
class Manifest:
    library: str
    object_sha256: str
    versions: dict[str, str]
    kernels: tuple[ExportedKernel, ...]
    programs: tuple[ExportedProgram, ...] = ()
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each file beside it, by name

    @classmethod
    def of(
        cls,
        library: str,
        object_code: bytes,
        kernels: tuple[ExportedKernel, ...] = (),
        programs: tuple[ExportedProgram, ...] = (),
    ) -> Self:
        versions = {"tilewright": __version__, "codegen": str(CODEGEN_VERSION), "llvm": llvm_version()}
        return cls(library, hashlib.sha256(object_code).hexdigest(), versions, kernels, programs)

    def to_json(self) -> str:
        parts = {name: [each.as_json() for each in getattr(self, name)] for name in ("kernels", "programs")}
        return json.dumps({"format": FORMAT, **vars(self), **parts}, indent=2) + "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] != FORMAT:
                raise InputError(f"it has format {fields['format']}, and this release reads {FORMAT}")
            kernels = tuple(map(ExportedKernel.from_json, fields["kernels"]))
            programs = tuple(map(ExportedProgram.from_json, fields.get("programs", ())))
            library, files = str(fields["library"]), dict(fields.get("files", {}))
            return cls(library, fields["object_sha256"], fields["versions"], kernels, programs, files)
        except (KeyError, OSError, RecursionError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"cannot read the manifest {path} ({cause}): {REMEDY}") from None


def entry_symbol(name: str) -> str:
    """The kernel behind a C function, in the runtime's own calling convention. No C name can clash with it."""
    return f"{name}.entry"


def shapes_symbol(name: str) -> str:
    """The function of a program that tells whether it serves some inputs, and then its outputs' extents."""
    return f"{name}.shapes"


def digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
