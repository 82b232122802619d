"""The GPUs that code is generated for, and the limits that all of them share."""

from contextlib import suppress

from tilewright.kernels.errors import InputError
from tilewright.kernels.target import KIB, MIB, NVPTX, Target

WARP = 32
ALIGNMENT = 16  # of every buffer in bytes, which is also the widest access
MOST_THREADS = 1024
MOST_PER_AXIS = {"threadIdx.z": 64, "blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}
SHARED_BYTES = 48 * KIB  # what a block may declare on any GPU
LOCAL_BYTES = 32 * KIB  # the driver sets this much aside for every thread that the device can hold
REGISTERS_PER_THREAD, REGISTERS_PER_BLOCK = 255, 65536
FILLING_BLOCKS = 120  # about one for each multiprocessor of a large GPU; it only sets defaults

# Compute capability: the oldest PTX version that knows it, so that the oldest driver will do.
PTX_VERSIONS = {75: 70, 80: 70, 86: 71, 87: 74, 89: 78, 90: 78, 100: 86, 120: 87}


def gpu_target(capability: int) -> Target:
    """For the newest known architecture that is no newer. The driver compiles PTX for any later one."""
    older = [known for known in PTX_VERSIONS if known <= capability]
    if not older:
        raise InputError(f"sm_{capability} is too old: Tilewright needs a GPU of sm_{min(PTX_VERSIONS)} or later")
    features = tuple(f"sm_{known}" for known in older)
    return Target(f"cuda:{features[-1]}", NVPTX, features, ALIGNMENT, REGISTERS_PER_THREAD, SHARED_BYTES, 4 * MIB, 0)


def resolve_gpu(name: str) -> Target:
    """Plain `cuda` is this machine's GPU or, if it has none, the oldest architecture, whose code runs on all."""
    if name == "cuda":
        from tilewright.kernels.gpu.runtime.driver import NoGpuError, describe_gpu

        with suppress(NoGpuError):
            return describe_gpu().target
        return gpu_target(min(PTX_VERSIONS))
    known = {f"cuda:sm_{capability}": capability for capability in PTX_VERSIONS}
    if name not in known:
        raise InputError(f"unknown target {name!r}: use cuda, or one of {', '.join(known)}")
    return gpu_target(known[name])


def capability_of(target: Target) -> int:
    return int(target.name.rpartition("_")[2])
