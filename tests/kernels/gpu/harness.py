"""Runs a schedule's PTX on the emulated GPU, with every buffer poisoned and on its own."""

from math import prod

import numpy as np

from tests.kernels.gpu.emulator.launch import Launch
from tests.kernels.gpu.emulator.memory import AddressSpace
from tests.kernels.gpu.emulator.parsing import parse
from tilewright.kernels.backends.compile import compile_schedule
from tilewright.kernels.backends.gpu.plan import Plan, evaluate
from tilewright.kernels.reference.reference import Reference
from tilewright.kernels.target import resolve_target

TURING, HOPPER, BLACKWELL = (resolve_target(f"cuda:sm_{capability}") for capability in (75, 90, 100))


def emulate(compiled, workload, inputs):
    """The outputs. Raises `Fault` for a stray or misaligned access, a race, or a barrier that some thread misses."""
    memory, plan, functions = AddressSpace(), Plan.of(compiled.object_code), parse(compiled.object_code.decode())
    tensors = (*workload.inputs, *workload.outputs)
    shapes = [(workload.shape_of(tensor), np.dtype(tensor.dtype)) for tensor in tensors]
    lengths = [*(prod(shape) * dtype.itemsize for shape, dtype in shapes), *compiled.prepared]
    buffers = [memory.allocate(length, f"buffer {n}", alignment=16).start for n, length in enumerate(lengths)]
    for array, address in zip(inputs, buffers, strict=False):
        memory.view(address, array.nbytes)[:] = array.reshape(-1).view(np.uint8)
    sizes, status = [workload.sizes[size.name] for size in workload.size_vars], memory.allocate(4)
    status.bytes[:] = 0
    for steps in (plan.prepare, plan.run):
        # A temporary may use all the room up to the next one.
        starts = [evaluate(offset, sizes) for offset in steps.temporaries]
        ends = {start: min(e for e in (*starts, evaluate(steps.scratch, sizes)) if e > start) for start in starts}
        places = {start: memory.allocate(end - start, "a temporary").start for start, end in ends.items()}
        addresses = buffers + [places[start] for start in starts]
        for call in steps.calls:
            launch = Launch(memory, functions, call.name, [evaluate(side, sizes) for side in call.grid], call.block)
            assert launch.fits()
            launch.run([*(addresses[position] for position in call.buffers), *sizes, status.start])
    assert not status.bytes.any(), "a gather left its tensor"
    arrays = zip(buffers, lengths, shapes, strict=False)
    return [memory.view(at, n).view(dtype).reshape(shape) for at, n, (shape, dtype) in arrays][len(inputs) :]


def assert_matches_numpy(schedule, target=HOPPER, workloads=None, seed=0):
    """At the sizes of each of `workloads`. Returns the PTX."""
    compiled = compile_schedule(schedule, target)
    for workload in workloads or [schedule.mod]:
        reference = Reference(workload, seed=seed)
        mismatch = reference.check(emulate(compiled, workload, reference.inputs))
        assert mismatch is None, f"at sizes {workload.sizes}, {mismatch}"
    return compiled.object_code.decode()
