"""Element types. Everywhere a type goes by its NumPy name, and what there is to know about it is a row of `DTYPES`."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Literal, NamedTuple

import numpy as np

from tilewright.kernels.errors import DefinitionError


class DType(NamedTuple):
    name: str
    bits: int  # in memory
    kind: Literal["float", "int", "uint", "bool"]
    llvm: str  # in a register
    c: str
    accumulator: str  # what the library's sums widen to, as NumPy's do
    rounding_unit: float = 0.0  # the relative error of one rounding

    @property
    def bytes(self) -> int:
        return self.bits // 8


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float32", 32, "float", "float", "float", "float32", 2.0**-24),
        DType("float64", 64, "float", "double", "double", "float64", 2.0**-53),
        DType("float16", 16, "float", "i16", "uint16_t", "float32", 2.0**-11),
        DType("bfloat16", 16, "float", "i16", "uint16_t", "float32", 2.0**-8),
        DType("int8", 8, "int", "i8", "int8_t", "int64"),
        DType("int16", 16, "int", "i16", "int16_t", "int64"),
        DType("int32", 32, "int", "i32", "int32_t", "int64"),
        DType("int64", 64, "int", "i64", "int64_t", "int64"),
        DType("uint8", 8, "uint", "i8", "uint8_t", "uint64"),
        DType("uint16", 16, "uint", "i16", "uint16_t", "uint64"),
        DType("uint32", 32, "uint", "i32", "uint32_t", "uint64"),
        DType("uint64", 64, "uint", "i64", "uint64_t", "uint64"),
        DType("bool", 8, "bool", "i1", "bool", "int64"),
    )
}
NUMBERS = tuple(name for name, dtype in DTYPES.items() if dtype.kind != "bool")
INDEX = "int64"
BOOL = "bool"
SUM_BLOCK = 1024  # the most additions in a row that one float accumulator takes; longer sums go by blocks

_FLOATS = frozenset(name for name, dtype in DTYPES.items() if dtype.kind == "float")


def is_float(dtype: str) -> bool:
    return dtype in _FLOATS


def computed_in(dtype: str) -> str:
    """An operation on 16-bit floats is that of float32, rounded."""
    return DTYPES[dtype].accumulator if dtype in _FLOATS else dtype


def float_limits(dtype: str) -> np.finfo[Any]:
    """For the range of a type. That of bfloat16 is float32's, but for the last bits."""
    return np.finfo("float32" if dtype == "bfloat16" else dtype)


def is_unsigned(dtype: str) -> bool:
    return DTYPES[dtype].kind in ("uint", "bool")


def same_width_int(dtype: str) -> str:
    return f"int{DTYPES[dtype].bits}"


def dtype_name(dtype: Any) -> str:
    """The name of a supported type, given as a string or as anything that NumPy takes for one."""
    dtype = dtype.strip().lower() if isinstance(dtype, str) else dtype
    if str(dtype) == "bfloat16":
        import_module("ml_dtypes")  # which teaches NumPy the name, and can take a second
    try:
        name: str = np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = ""
    if dtype is None or name not in DTYPES:
        raise DefinitionError(f"unsupported dtype {dtype!r}: use one of {', '.join(DTYPES)}")
    return name


def promoted(*dtypes: str) -> str:
    """NumPy's common type, but `int32` for `int8` with `uint8`, which leaves their products room to be summed."""
    name: str = np.result_type(*("float16" if dtype == "bfloat16" else dtype for dtype in dtypes)).name
    if name == "float16" and "bfloat16" in dtypes:
        return "float32" if "float16" in dtypes else "bfloat16"
    return "int32" if name == "int16" and name not in dtypes else name


def identity(reducer: str, dtype: str) -> int | float:
    """The value that a reduction starts from."""
    if reducer in ("sum", "prod"):
        return (float if is_float(dtype) else int)(reducer == "prod")
    if is_float(dtype):
        return -np.inf if reducer == "max" else np.inf
    return int(np.iinfo(dtype).min if reducer == "max" else np.iinfo(dtype).max)
