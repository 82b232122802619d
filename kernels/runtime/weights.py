"""Packs a kernel's constants for a program, and keeps only what its calls read, so that weights are held once."""

from collections.abc import Sequence
from ctypes import addressof, c_int64, c_void_p

import numpy as np

from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.runtime.arrays import Array, address_of, aligned_copy, aligned_empty, is_plain
from tilewright.kernels.runtime.binding import KernelRecord
from tilewright.kernels.runtime.native import raise_for_status, runtime
from tilewright.kernels.runtime.program import LoadedKernel, block_offsets


def packed_buffers(workload: Workload, packer: LoadedKernel, constants: Sequence[Array], threads: int) -> list[Array]:
    """What `prepare` makes of the constants, whose shapes are not symbolic. The bytes that it skips are zero."""
    sizes, first = packer.compiled.prepared, len(workload.inputs) + len(workload.outputs)
    if not sizes:
        return []
    offsets = (c_int64 * (len(sizes) + 1))(*block_offsets(sizes))
    block = aligned_empty((offsets[-1],), np.uint8)
    block[:] = 0
    plain = [array if is_plain(array) else aligned_copy(array) for array in constants]
    buffers = (c_void_p * (first + len(sizes)))()
    for position, array in zip(workload.constants, plain, strict=True):
        buffers[position] = address_of(array)
    record = KernelRecord(packer.run, packer.prepare, threads, first, len(sizes), addressof(offsets))
    ones = (c_int64 * len(workload.size_vars))(*[1] * len(workload.size_vars))  # packing reads none of them
    runtime().respect_limits()
    raise_for_status(runtime().pack(addressof(record), buffers, ones, address_of(block)))
    return [block[start : start + size] for start, size in zip(offsets, sizes, strict=False)]
