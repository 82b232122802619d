"""pow(x, y) = exp(y log |x|), with the signs and special cases of C and NumPy."""

import math

from tilewright.kernels.codegen.builder import Value
from tilewright.kernels.codegen.maths.exponential import exp
from tilewright.kernels.codegen.maths.floats import exact_fma, times_sign
from tilewright.kernels.codegen.maths.logarithm import log, log_extended


def power(x: Value, y: Value) -> Value:
    x, y = x.builder.align(x, y)
    size = x.intrinsic("fabs")
    result = _positive_power(size, y)
    whole = _is_whole(y)
    result = (whole & ~_is_whole(y * 0.5)).select(times_sign(result, x), result)
    result = (x.compare("<", 0.0) & x.compare(">", -math.inf) & ~whole).select(x.like(math.nan), result)
    one = x.compare("==", 1.0) | y.compare("==", 0.0)
    one |= size.compare("==", 1.0) & y.intrinsic("fabs").compare("==", math.inf)
    return one.select(x.like(1.0), result)


def _positive_power(x: Value, y: Value) -> Value:
    """exp magnifies the relative error of its argument by the argument, so that needs more digits than the result."""
    if x.dtype == "float32":
        return exp(y.convert("float64") * log(x.convert("float64"))).convert("float32")
    high, low = log_extended(x)
    product = y * high
    tail = y.fma(low, exact_fma(y, high, -product))
    in_range = product.intrinsic("fabs").compare("<", 1000.0)  # beyond, the result is 0 or infinite, and the tail junk
    return exp(product, in_range.select(tail, 0.0))


def _is_whole(y: Value) -> Value:
    return y.intrinsic("trunc").compare("==", y)
