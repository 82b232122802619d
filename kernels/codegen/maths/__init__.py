"""Elementary functions as straight-line IR, at any vector width and for any target.

LLVM would turn `llvm.exp.v8f32` into eight library calls. These give NumPy's results for zeros, subnormals, infinities
and NaN, and otherwise stay within `ERROR_ULPS` of the exact result, with or without fused multiply-add.
"""

from collections.abc import Callable

from tilewright.kernels.codegen.builder import Value
from tilewright.kernels.codegen.maths.exponential import erf, exp, tanh
from tilewright.kernels.codegen.maths.logarithm import log
from tilewright.kernels.codegen.maths.power import power
from tilewright.kernels.codegen.maths.trigonometry import cos, sin

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "log": log,
    "tanh": tanh,
    "erf": erf,
    "sin": sin,
    "cos": cos,
    "pow": power,
}

# Bounds on the error, in units in the last place of the result, for float32 and float64 alike.
ERROR_ULPS = {"exp": 3.0, "log": 2.0, "tanh": 3.0, "erf": 3.0, "sin": 3.0, "cos": 3.0, "pow": 1.0}
