"""The native path of a call: a built-in function, made of `ir/fastcall.ll`, that runs no Python at all."""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from ctypes import PYFUNCTYPE, Structure, addressof, c_char_p, c_int, c_int64, c_void_p, py_object
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.runtime.binding import Binding
from tilewright.kernels.runtime.loader import load_ir
from tilewright.kernels.runtime.native import Runtime, keep_forever, raise_for_status
from tilewright.kernels.runtime.signature import doubtful_extents
from tilewright.kernels.runtime.source import read_ir

# Up to this many loop iterations, some tens of microseconds, a call keeps the GIL: if another thread took it
# meanwhile, getting it back could take milliseconds.
SHORT_KERNEL = 1 << 17

_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02
_NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}  # places in NumPy's stable C table

_new_function = PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(("PyCFunction_NewEx", ctypes.pythonapi))
_capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _MethodDefinition(Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


def entry_point(binding: Binding) -> Callable[..., Any]:
    """The quickest callable that does what `binding.call` does."""
    workload = binding.workload
    tensors = (*binding.inputs, *workload.outputs)
    simple = all(extent.as_var() or not extent.terms for tensor in tensors for extent in tensor.extents)
    readable = {size for tensor in binding.inputs for extent in tensor.extents for size in extent.variables}
    determined = readable | binding.fixed_sizes.keys() == set(workload.size_vars)
    constants_checked = all(e.variables <= binding.fixed_sizes.keys() for t in binding.constants for e in t.extents)
    if len(workload.outputs) > 1 or not (simple and determined and constants_checked) or doubtful_extents(workload):
        return binding.call

    held: list[object] = [binding]  # all that the plan points to

    def address(thing: object) -> int:
        held.append(thing)
        return addressof(thing) if isinstance(thing, ctypes.Array) else id(thing)

    def words(values: Sequence[int]) -> int:
        return address((c_int64 * len(values))(*values))

    def parameter(tensor: Tensor) -> list[int]:
        dtype = np.dtype(tensor.dtype)
        extents = [-1 - workload.size_vars.index(size) if (size := e.as_var()) else e.offset for e in tensor.extents]
        return [binding.positions[tensor], address(dtype), dtype.itemsize, tensor.ndim, words(extents)]

    plan = [
        addressof(binding.record),
        len(binding.inputs),
        words([word for tensor in tensors for word in parameter(tensor)]),
        len(binding.fixed_buffers),
        address(binding.fixed_buffers),
        len(workload.size_vars),
        address(binding.size_words(binding.fixed_sizes)),
        _iterations(workload) > SHORT_KERNEL,
        address(binding.call),
        address(raise_for_status),
    ]
    function: Callable[..., Any] = _new_function(_method_definition(binding.runtime), (words(plan), held), None)
    return function


def _iterations(workload: Workload) -> float:
    """Infinite with symbolic extents."""
    return sum(math.prod(axis.hi + 1 for axis in (*tensor.axes, *tensor.reduce_axes)) for tensor in workload.tensors)


@cache
def _method_definition(runtime: Runtime) -> int:
    objects = {"out_name": sys.intern("out"), "ndarray": np.ndarray, "uint8": np.dtype("uint8"), "none": None}
    capsule = import_module("numpy._core._multiarray_umath")._ARRAY_API  # as every compiled extension finds it
    table = ctypes.cast(_capsule_pointer(capsule, None), ctypes.POINTER(c_void_p))
    imports = {name: id(thing) for name, thing in objects.items()}
    imports |= {name: table[place] for name, place in _NUMPY_FUNCTIONS.items()}
    imports["tw_call"] = runtime.code["tw_call"]
    head = f"%head = type {{ [{object.__basicsize__ - 8} x i8], ptr }}\n"  # the type stands last in every build
    head += f"%counts = type {{ [{(tuple.__basicsize__ - object.__basicsize__) // 8} x i64] }}\n"
    code = load_ir(head + read_ir("fastcall"), ["tw_fastcall"], imports)
    definition = _MethodDefinition(b"kernel", code["tw_fastcall"], _FASTCALL_WITH_KEYWORDS, None)
    keep_forever((objects, code, definition))
    return addressof(definition)
