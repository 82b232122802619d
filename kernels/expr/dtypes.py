"""Element types, which go by their NumPy names."""

from typing import Any

import numpy as np

from tilewright.kernels.errors import DefinitionError

BYTES = {"float32": 4, "float64": 8, "int8": 1, "uint8": 1, "int32": 4, "int64": 8}
INDEX = "int64"
BOOL = "bool"  # the type of conditions; no tensor has it


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def dtype_name(dtype: Any) -> str:
    """The name of a supported type, given as a string or as anything that NumPy takes for one."""
    try:
        name: str = np.dtype(dtype.strip().lower() if isinstance(dtype, str) else dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = ""
    if dtype is None or name not in BYTES:
        raise DefinitionError(f"unsupported dtype {dtype!r}: use one of {', '.join(BYTES)}")
    return name


def promoted(*dtypes: str) -> str:
    """NumPy's common type, but `int32` for `int8` with `uint8`, as there is no `int16`."""
    name: str = np.result_type(*dtypes).name
    return name if name in BYTES else "int32"


def identity(reducer: str, dtype: str) -> int | float:
    """The value that a reduction starts from."""
    if reducer == "sum":
        return 0.0 if is_float(dtype) else 0
    if is_float(dtype):
        return -np.inf if reducer == "max" else np.inf
    return int(np.iinfo(dtype).min if reducer == "max" else np.iinfo(dtype).max)
