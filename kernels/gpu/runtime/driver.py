"""The CUDA driver, through `cuda-bindings`. Work goes to the first visible GPU, in the context that PyTorch uses."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from tilewright.kernels.errors import InputError
from tilewright.kernels.gpu.architectures import gpu_target
from tilewright.kernels.platform.machine import MachineClass
from tilewright.kernels.target import Target

ORDINAL = 0
DEFAULT_STREAM, PER_THREAD_STREAM = 1, 2  # the handles CU_STREAM_LEGACY and CU_STREAM_PER_THREAD
_NAME_BYTES = 256


class NoGpuError(InputError):
    """There is no GPU that this process can use."""


class CudaError(RuntimeError):
    """A call of the driver failed. After a kernel's fault, every later call in the process fails too."""


class Description(NamedTuple):
    target: Target
    machine: MachineClass  # with multiprocessors for cores


@cache
def api() -> Any:
    """The module `cuda.bindings.driver`, initialised."""
    try:
        driver = import_module("cuda.bindings.driver")
    except ImportError:
        raise NoGpuError("running on a GPU needs cuda-bindings: pip install 'tilewright[cuda]'") from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise NoGpuError("no NVIDIA driver was found: install one, or use a machine with a GPU") from None
    if status != driver.CUresult.CUDA_SUCCESS:
        raise NoGpuError(f"the NVIDIA driver offers no GPU ({status.name}): see nvidia-smi and CUDA_VISIBLE_DEVICES")
    return driver


def call(function: str, *arguments: object) -> Any:
    """Calls the driver, and returns the one result that there may be beside the status."""
    try:
        status, *results = getattr(api(), function)(*arguments)
    except RuntimeError as error:  # the bindings look a function up only when it is first called
        raise CudaError(f"{error}: update the NVIDIA driver, or install cuda-bindings of its CUDA version") from None
    if status == 0:
        return results[0] if results else None
    if status == api().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"the GPU is out of memory in {function}")
    raise CudaError(f"{function} failed with {status.name}")


@cache
def describe_gpu() -> Description:
    """It makes no context, and so takes none of the GPU's memory."""
    device = call("cuDeviceGet", ORDINAL)

    def attribute(name: str) -> int:
        which = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", which, device))

    name = call("cuDeviceGetName", _NAME_BYTES, device).partition(b"\0")[0].decode(errors="replace")
    try:
        target = gpu_target(10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"))
    except InputError as error:
        raise NoGpuError(f"{name}: {error}") from None
    cores, l1, l2 = map(attribute, ("MULTIPROCESSOR_COUNT", "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR", "L2_CACHE_SIZE"))
    return Description(target, MachineClass(name, cores, l1, l2, 0))


def check_runs_on_gpu(target: Target) -> None:
    if not target.runs_on(present := describe_gpu().target):
        raise InputError(f"code for {target.name} cannot run on this GPU ({present.name}): use the target `cuda`")


@contextmanager
def current() -> Iterator[None]:
    """Makes the GPU's context the calling thread's, and then gives the thread back its own."""
    call("cuCtxPushCurrent", _context())
    try:
        yield
    finally:
        api().cuCtxPopCurrent()


def release_with(owner: object, function: str, handle: object) -> None:
    """Has the driver free `handle` once `owner` is gone, and the work that may still use it is done."""
    weakref.finalize(owner, _release, function, handle, os.getpid()).atexit = False


class DeviceMemory:
    """Its `address` is aligned for any access. The context must be current."""

    def __init__(self, size: int) -> None:
        self.size, self.address = size, int(call("cuMemAlloc", max(size, 1)))
        release_with(self, "cuMemFree", self.address)


@cache
def _context() -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ORDINAL))


def _release(function: str, handle: object, process: int) -> None:
    if process == os.getpid():  # a forked child has no use of its parent's context
        with suppress(CudaError), current():
            call("cuCtxSynchronize")
            call(function, handle)
