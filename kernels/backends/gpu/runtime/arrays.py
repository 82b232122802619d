"""Arrays on the GPU, as the CUDA array interface describes them, and copies to and from it."""

import math
from typing import Any, NamedTuple

import numpy as np

from tilewright.kernels.backends.gpu.runtime.context import DEFAULT_STREAM
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.platform.cuda import ORDINAL, CudaError, api, call
from tilewright.kernels.runtime.arrays import ArgumentError, Array, address_of, library_of


class DeviceArray(NamedTuple):
    """`stream` is the one on which its owner orders the work on it, if that is known."""

    address: int
    shape: tuple[int, ...]
    nbytes: int
    stream: int | None = None

    def overlaps(self, other: "DeviceArray") -> bool:
        return self.address < other.address + other.nbytes and other.address < self.address + self.nbytes


def device_array(given: Any, tensor: Tensor, role: str) -> DeviceArray | None:
    """None if `given` does not claim to be on a GPU. `role` is `input` or `output`."""
    named = f"{role} {tensor.name}"
    try:
        interface = getattr(given, "__cuda_array_interface__", None)
    except (RuntimeError, TypeError, KeyError) as error:  # such as a tensor that requires gradients
        raise ArgumentError(f"{named} cannot be used as an array on the GPU: {error}") from None
    if interface is None:
        return None
    shape, dtype, (address, read_only) = tuple(interface["shape"]), np.dtype(interface["typestr"]), interface["data"]
    if dtype != ("V2" if tensor.dtype == "bfloat16" else tensor.dtype):  # the interface has no name for that
        raise ArgumentError(f"{named} must have dtype {tensor.dtype}, not {dtype}: convert it")
    plain = [dtype.itemsize * math.prod(shape[place + 1 :]) for place in range(len(shape))]
    steps = zip(shape, interface.get("strides") or plain, plain, strict=True)
    if interface.get("mask") is not None or any(extent > 1 and step != wanted for extent, step, wanted in steps):
        raise ArgumentError(f"{named} is strided or masked: on a GPU, pass a contiguous array")
    if read_only and role == "output":
        raise ArgumentError(f"{named} is read-only: pass a writable array")
    if 0 not in shape and not _is_on_our_gpu(address):  # an empty one fails the check of shapes
        raise ArgumentError(f"{named} is not on the first visible GPU: move it, or set CUDA_VISIBLE_DEVICES")
    stream = interface.get("stream")
    if torch := library_of(given, "torch", "Tensor"):  # which leaves its stream out
        stream = torch.cuda.current_stream(given.device).cuda_stream or DEFAULT_STREAM
    return DeviceArray(address, shape, dtype.itemsize * math.prod(shape), stream)


def empty_like(example: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """A new array of the library that `example` belongs to."""
    if torch := library_of(example, "torch", "Tensor"):
        return example.new_empty(shape, dtype=getattr(torch, dtype))
    if cupy := library_of(example, "cupy", "ndarray"):
        return cupy.empty(shape, dtype)
    raise ArgumentError(
        f"only PyTorch and CuPy arrays can be made for the result: with {type(example).__name__}, pass out="
    )


def upload(address: int, array: Array, stream: Any) -> None:
    """The array must be plain, and stay as it is until the stream has been waited for."""
    call("cuMemcpyHtoDAsync", address, address_of(array), array.nbytes, stream)


def download(address: int, shape: tuple[int, ...], dtype: str, stream: Any) -> Array:
    """Waits for the stream."""
    array = np.empty(shape, dtype)
    call("cuMemcpyDtoHAsync", address_of(array), address, array.nbytes, stream)
    call("cuStreamSynchronize", stream)
    return array


def _is_on_our_gpu(address: int) -> bool:
    """Some releases of `cuda-bindings` give every ordinal as 0, so it first asks whether kernels can reach it."""
    attributes = api().CUpointer_attribute
    try:
        call("cuPointerGetAttribute", attributes.CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address)
        return int(call("cuPointerGetAttribute", attributes.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)) == ORDINAL
    except CudaError:
        call("cuCtxSynchronize")  # which reports an earlier fault, if that is the cause
        return False
