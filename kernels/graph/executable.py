"""A plan as one native program: one call that holds no GIL, one arena, and weights that are packed and held once."""

import hashlib
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from ctypes import addressof, c_int64, c_void_p
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tilewright.kernels.codegen.programs import Location, Program, Region, Step, program_ir
from tilewright.kernels.expr.dtypes import DTYPES
from tilewright.kernels.expr.nodes import Buffer
from tilewright.kernels.graph.layers import Layer
from tilewright.kernels.graph.plan import ExecutionPlan
from tilewright.kernels.index.affine import Var, affine
from tilewright.kernels.runtime.arrays import Array, address_of, aligned_copy
from tilewright.kernels.runtime.binding import KEPT_SCRATCH, KernelRecord
from tilewright.kernels.runtime.kernel import Kernel
from tilewright.kernels.runtime.loader import load_ir
from tilewright.kernels.runtime.native import raise_for_status, runtime
from tilewright.kernels.runtime.weights import packed_buffers
from tilewright.kernels.target import host_target


class Weights(NamedTuple):
    """What a layer's kernel reads besides its inputs."""

    constants: list[Array | None]  # None for one that it reads only in packed form
    packed: list[Array]


class BoundLayer:
    """A kernel's code as it is now, with a layer's weights as that code reads them."""

    def __init__(self, kernel: Kernel, constants: Sequence[Array]) -> None:
        self.code, workload = kernel.loaded, kernel.workload
        pairs = zip(workload.constants, constants, strict=True)
        kept = [None if position in self.code.compiled.unread else aligned_copy(array) for position, array in pairs]
        self.weights = Weights(kept, packed_buffers(workload, self.code, constants, kernel.threads))
        self.record = KernelRecord(self.code.run, threads=kernel.threads, meter=addressof(self.code.meter.header))


class Executable:
    """`kernels` go by workload key. `bound` lets the plans of one model share their packed weights."""

    def __init__(
        self, plan: ExecutionPlan, kernels: Mapping[str, Kernel], bound: MutableMapping[Any, BoundLayer] | None = None
    ) -> None:
        self._layers = [_bound(kernels[layer.workload.key], layer, bound) for layer in plan.layers]
        self.plan = replace(plan, layers=tuple(replace(layer, constants=()) for layer in plan.layers))
        self._link()

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Mapping[Var, int]) -> None:
        """The arrays are row-major, and have the shapes of the plan's ports at `sizes`. Threads may call at once."""
        self._run(inputs, outputs, sizes, None)

    def time_layers(self, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Mapping[Var, int]) -> list[float]:
        """The seconds that each layer takes in one run."""
        stamps = (c_int64 * (len(self._layers) + 1))()
        self._run(inputs, outputs, sizes, stamps)
        return [(end - start) * 1e-9 for start, end in pairwise(stamps)]

    def replaced_among(self, kernels: Mapping[str, Kernel]) -> set[str]:
        """The keys of the kernels whose code is no longer the one that this runs."""
        pairs = zip((layer.workload.key for layer in self.plan.layers), self._layers, strict=True)
        return {key for key, layer in pairs if key in kernels and kernels[key].loaded is not layer.code}

    def __del__(self) -> None:
        if "_runtime" in vars(self):
            self._runtime.trim_scratch(KEPT_SCRATCH)

    def _link(self) -> None:
        """In this process the weights start at address 0, and so may lie anywhere."""
        plan = self.plan
        calls = [(f"inttoptr (i64 {addressof(each.record)} to ptr)", each.weights) for each in self._layers]
        program = program_of(plan, calls, address_of, {size: place for place, size in enumerate(plan.sizes)})
        self._code, self._runtime = load_ir(program_ir(program, "program", host_target()), ["program"]), runtime()
        self._entry = self._code["program"]
        self._threads = max((each.record.threads for each in self._layers), default=1)
        self._buffers, self._sizes = c_void_p * (program.arguments + 1), c_int64 * len(plan.sizes)

    def _run(self, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Mapping[Var, int], stamps: object) -> None:
        buffers = self._buffers(*map(address_of, inputs), *map(address_of, outputs))
        words = self._sizes(*[sizes[size] for size in self.plan.sizes])
        raise_for_status(self._runtime.run_program(self._entry, self._threads, buffers, words, stamps))


def program_of(
    plan: ExecutionPlan,
    calls: Sequence[tuple[str, Weights]],
    offset_of: Callable[[Array], int],
    sizes: Mapping[Var, int],
) -> Program:
    """`calls` has each layer's kernel record and weights, and `offset_of` finds an array among all weights."""

    def held(array: Array | None) -> Location | None:
        return None if array is None else Location(Region.WEIGHTS, affine(offset_of(array)))

    ports = (*plan.inputs, *plan.outputs)
    where: dict[Buffer | None, Any] = {None: None, **{buffer: held(array) for buffer, array in plan.constants.items()}}
    where |= {buffer: Location(Region.ARENA, offset) for buffer, offset in plan.offsets.items()}
    where |= {port.buffer: Location(Region.ARGUMENT, affine(position)) for position, port in enumerate(ports)}
    where |= {tail: where[whole]._replace(skipped=skipped) for tail, (whole, skipped) in plan.tails.items()}
    steps = []
    for layer, (record, (constants, packed)) in zip(plan.layers, calls, strict=True):
        inputs, outputs = ([where[buffer] for buffer in buffers] for buffers in (layer.inputs, layer.outputs))
        steps.append(Step(record, (*inputs, *map(held, constants), *outputs, *map(held, packed)), layer.sizes))
    copies = tuple((where[source], where[to], to.size * DTYPES[to.dtype].bytes) for source, to in plan.copies)
    return Program(len(ports), sizes, tuple(steps), copies, plan.arena)


def _digest(array: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


def _bound(kernel: Kernel, layer: Layer, shared: MutableMapping[Any, BoundLayer] | None) -> BoundLayer:
    if shared is None:
        return BoundLayer(kernel, layer.constants)
    key = id(kernel.loaded), *map(_digest, layer.constants)
    if (found := shared.get(key)) is None:
        shared[key] = found = BoundLayer(kernel, layer.constants)
    return found
