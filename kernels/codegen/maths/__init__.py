"""Elementary functions as IR, at any vector width and for any target.

LLVM would turn `llvm.exp.v8f32` into eight library calls. These give NumPy's results for zeros, subnormals, infinities
and NaN, and otherwise stay within 3 ulp of the exact result, with or without fused multiply-add.
"""

from collections.abc import Callable

from tilewright.kernels.codegen.builder import Value
from tilewright.kernels.codegen.maths.exponential import erf, exp, expm1, tanh
from tilewright.kernels.codegen.maths.logarithm import log, log1p, power
from tilewright.kernels.codegen.maths.trigonometry import atan2, cos, sin

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "tanh": tanh,
    "erf": erf,
    "sin": sin,
    "cos": cos,
    "atan2": atan2,
    "pow": power,
}
