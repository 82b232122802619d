"""Elementary functions as straight-line IR, at any vector width and for any target.

LLVM would turn `llvm.exp.v8f32` into eight library calls. These give NumPy's results for zeros, subnormals, infinities
and NaN, and otherwise stay within 3 ulp of the exact result, with or without fused multiply-add.
"""

from collections.abc import Callable

from tilewright.kernels.codegen.builder import Value
from tilewright.kernels.codegen.maths.exponential import erf, exp, tanh
from tilewright.kernels.codegen.maths.logarithm import log, power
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
