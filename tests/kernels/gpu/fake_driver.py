"""The driver's C interface, on the emulated GPU. The real `cuda-bindings` calls it, by way of `libcuda.c`.

It is as strict as the documentation allows: work runs only when its stream is waited for, a fault spoils every later
call, and most calls need a current context. Its clock just counts launches.
"""

import ctypes
import fcntl
import os
import threading
import traceback
from collections import defaultdict
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from itertools import count

import numpy as np

from tests.kernels.gpu.emulator.launch import Launch
from tests.kernels.gpu.emulator.memory import AddressSpace, Fault
from tests.kernels.gpu.emulator.parsing import parse

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, INVALID_PTX, INVALID_HANDLE = 1, 2, 100, 201, 218, 400
NOT_FOUND, NOT_READY, ILLEGAL_ADDRESS, CAPTURE_UNSUPPORTED = 500, 600, 700, 900
DEVICE_UNAVAILABLE = 46
VERSION = int(os.environ.get("FAKE_CUDA_VERSION", 13000))
ATTRIBUTES = {16: 4, 38: 1 << 16, 75: 9, 76: 0, 81: 1 << 16}  # multiprocessors, L2, capability 9.0, shared memory
MILLISECONDS_PER_LAUNCH = 300.0
LARGEST_ALLOCATION = 1 << 28
DEVICE_POINTER, DEVICE_ORDINAL, CONTEXT, LEGACY_STREAM = 3, 9, 0xC0, 1
ON_ANOTHER_GPU = 1 << 60  # an address
HANDLE, OUT = c_uint64, POINTER(c_uint64)

memory, objects, queues, captures = AddressSpace(), {}, defaultdict(list), {}
_functions, _handles, _thread, _lock = {}, count(16), threading.local(), threading.RLock()
_device = {"fault": 0, "clock": 0.0, "holds": 0}


class _Refusal(Exception):
    pass


def address_of(name, version):
    """A driver has no function in the form of a later version of CUDA."""
    return ctypes.cast(_functions[name], c_void_p).value if name in _functions and version <= VERSION else 0


def _exported(*types, needs_context=True):
    def export(function):
        def guarded(*arguments):
            try:
                with _lock:
                    if needs_context:
                        _require(getattr(_thread, "contexts", 0), INVALID_CONTEXT)
                        _require(not _device["fault"], _device["fault"])
                    function(*arguments)
            except _Refusal as refusal:
                return refusal.args[0]
            except Fault:
                return INVALID_VALUE
            except BaseException:
                traceback.print_exc()
                os._exit(3)
            return 0

        _functions[function.__name__] = ctypes.CFUNCTYPE(c_int, *types)(guarded)

    return export


def _require(condition, error):
    if not condition:
        raise _Refusal(error)


def _create(out, kind, value=None):
    out[0] = next(_handles)
    objects[out[0]] = kind, value


def _get(handle, kind):
    _require(objects.get(handle, [None])[0] == kind, INVALID_HANDLE)
    return objects[handle][1]


def _destroy(handle, kind):
    _get(handle, kind)
    del objects[handle]


def _enqueue(stream, work):
    if stream > 2:
        _get(stream, "stream")
    captures.get(stream, queues[stream or LEGACY_STREAM]).append(work)


def _drain(stream):
    _require(not captures, CAPTURE_UNSUPPORTED)
    try:
        for work in queues.pop(stream or LEGACY_STREAM, []):
            work()
    except Fault:
        _device["fault"] = ILLEGAL_ADDRESS
        raise _Refusal(ILLEGAL_ADDRESS) from None


@_exported(c_uint, needs_context=False)
def cuInit(flags):
    _require(flags == 0, INVALID_VALUE)
    _require(os.environ.get("CUDA_VISIBLE_DEVICES") != "", NO_DEVICE)


@_exported(POINTER(c_int), c_int, needs_context=False)
def cuDeviceGet(out, ordinal):
    out[0] = ordinal


@_exported(c_void_p, c_int, c_int, needs_context=False)
def cuDeviceGetName(out, length, device):
    ctypes.memmove(out, b"Emulated GPU\0".ljust(length, b"?"), length)


@_exported(POINTER(c_int), c_int, c_int, needs_context=False)
def cuDeviceGetAttribute(out, attribute, device):
    out[0] = ATTRIBUTES[attribute]


@_exported(POINTER(c_int), needs_context=False)
def cuDriverGetVersion(out):
    out[0] = VERSION


@_exported(OUT, c_int, needs_context=False)
def cuDevicePrimaryCtxRetain(out, device):
    if not _device["holds"] and (path := os.environ.get("FAKE_EXCLUSIVE_LOCK")):
        _device["lock"] = open(path, "w")  # noqa: SIM115
        try:
            fcntl.flock(_device["lock"], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _Refusal(DEVICE_UNAVAILABLE) from None
    out[0] = CONTEXT
    _device["holds"] += 1


@_exported(c_int, needs_context=False)
def cuDevicePrimaryCtxRelease(device):
    _require(_device["holds"], INVALID_CONTEXT)
    _device["holds"] -= 1
    if not _device["holds"]:  # the context ends, with all that was in it
        objects.clear()
        for address in list(memory.regions):
            memory.free(address)
        if lock := _device.pop("lock", None):
            lock.close()


@_exported(HANDLE, needs_context=False)
def cuCtxPushCurrent(context):
    _require(context == CONTEXT, INVALID_CONTEXT)
    _thread.contexts = getattr(_thread, "contexts", 0) + 1


@_exported(OUT, needs_context=False)
def cuCtxPopCurrent(out):
    out[0], _thread.contexts = CONTEXT, _thread.contexts - 1


@_exported()
def cuCtxSynchronize():
    for stream in [LEGACY_STREAM, *queues]:
        _drain(stream)


@_exported(OUT, c_char_p)
def cuModuleLoadData(out, image):
    _require(functions := parse(image.decode()), INVALID_PTX)
    _create(out, "module", functions)


@_exported(OUT, HANDLE, c_char_p)
def cuModuleGetFunction(out, module, name):
    _require(name.decode() in _get(module, "module"), NOT_FOUND)
    _create(out, "function", (module, name.decode()))


@_exported(HANDLE)
def cuModuleUnload(module):
    _destroy(module, "module")


@_exported(OUT, c_size_t)
def cuMemAlloc(out, size):
    _require(size, INVALID_VALUE)
    _require(not captures, CAPTURE_UNSUPPORTED)
    _require(size <= LARGEST_ALLOCATION, OUT_OF_MEMORY)
    out[0] = memory.allocate(size).start


@_exported(HANDLE)
def cuMemFree(address):
    _require(address in memory.regions, INVALID_VALUE)
    memory.free(address)


@_exported(OUT, c_size_t, HANDLE)
def cuMemAllocAsync(out, size, stream):
    _require(stream in captures, INVALID_VALUE)  # only a graph's memory is emulated, and that keeps its address
    out[0] = memory.allocate(size).start


@_exported(HANDLE, HANDLE)
def cuMemFreeAsync(address, stream):
    size = len(memory.regions[address].bytes)
    _enqueue(stream, lambda: memory.view(address, size).fill(0xFF))


@_exported(OUT, c_int, HANDLE)
def cuPointerGetAttribute(out, attribute, address):
    if attribute == DEVICE_ORDINAL:
        _require(address == ON_ANOTHER_GPU or memory.find(address), INVALID_VALUE)
        ctypes.cast(out, POINTER(c_int))[0] = 0  # whichever GPU it is on, as some releases of the bindings report
    else:
        _require(attribute == DEVICE_POINTER and memory.find(address), INVALID_VALUE)
        out[0] = address


@_exported(HANDLE, c_void_p, c_size_t, HANDLE)
def cuMemcpyHtoDAsync(target, source, size, stream):
    staged = np.frombuffer(ctypes.string_at(source, size), np.uint8)
    _enqueue(stream, lambda: np.copyto(memory.view(target, size), staged))


@_exported(c_void_p, HANDLE, c_size_t, HANDLE)
def cuMemcpyDtoHAsync(target, source, size, stream):
    _enqueue(stream, lambda: ctypes.memmove(target, memory.view(source, size).tobytes(), size))


@_exported(HANDLE, HANDLE, c_size_t, HANDLE)
def cuMemcpyDtoDAsync(target, source, size, stream):
    _enqueue(stream, lambda: np.copyto(memory.view(target, size), memory.view(source, size)))


@_exported(HANDLE, c_ubyte, c_size_t, HANDLE)
def cuMemsetD8Async(target, byte, size, stream):
    _enqueue(stream, lambda: memory.view(target, size).fill(byte))


@_exported(HANDLE, *[c_uint] * 7, HANDLE, POINTER(OUT), c_void_p)
def cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared_bytes, stream, parameters, extra):
    module, name = _get(function, "function")
    functions = _get(module, "module")
    shape = memory, functions, name, (gx, gy, gz), (bx, by, bz)
    _require(Launch(*shape).fits() and not shared_bytes and not extra, INVALID_VALUE)
    arguments = [parameters[position][0] for position in range(len(functions[name].parameters))]

    def work():
        if module not in objects:
            raise Fault("the module was unloaded")
        Launch(*shape).run(arguments)
        _device["clock"] += MILLISECONDS_PER_LAUNCH

    _enqueue(stream, work)


@_exported(OUT, c_uint)
def cuStreamCreate(out, flags):
    _create(out, "stream")


@_exported(HANDLE)
def cuStreamSynchronize(stream):
    _drain(stream)


@_exported(HANDLE)
def cuStreamDestroy(stream):
    _destroy(stream, "stream")


@_exported(OUT, c_uint)
def cuEventCreate(out, flags):
    _create(out, "event", [])


@_exported(HANDLE, HANDLE)
def cuEventRecord(event, stream):
    (times := _get(event, "event")).clear()
    _enqueue(stream, lambda: times.append(_device["clock"]))


@_exported(POINTER(c_float), HANDLE, HANDLE)
def cuEventElapsedTime(out, start, end):
    _require(_get(start, "event") and _get(end, "event"), NOT_READY)
    out[0] = _get(end, "event")[0] - _get(start, "event")[0]


@_exported(HANDLE)
def cuEventDestroy(event):
    _destroy(event, "event")


@_exported(HANDLE, c_int)
def cuStreamBeginCapture(stream, mode):
    _require(stream > LEGACY_STREAM and stream not in captures, CAPTURE_UNSUPPORTED)
    captures[stream] = []


@_exported(HANDLE, POINTER(c_int))
def cuStreamIsCapturing(stream, out):
    out[0] = stream in captures


@_exported(HANDLE, OUT)
def cuStreamEndCapture(stream, out):
    _create(out, "graph", captures.pop(stream))


@_exported(OUT, HANDLE, c_uint64)
def cuGraphInstantiateWithFlags(out, graph, flags):
    _create(out, "executable", _get(graph, "graph"))


@_exported(HANDLE, HANDLE)
def cuGraphUpload(executable, stream):
    _get(executable, "executable")


@_exported(HANDLE, HANDLE)
def cuGraphLaunch(executable, stream):
    for work in _get(executable, "executable"):
        _enqueue(stream, work)


@_exported(HANDLE)
def cuGraphDestroy(graph):
    _destroy(graph, "graph")


@_exported(HANDLE)
def cuGraphExecDestroy(executable):
    _destroy(executable, "executable")
