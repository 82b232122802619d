"""A correctly rounded square root that leaves the divider free."""

from functools import lru_cache

from tilewright.kernels.codegen.builder import Value
from tilewright.kernels.codegen.maths.floats import exact_fma
from tilewright.kernels.expr.nodes import MATH_FUNCTIONS, Binary, Const, Expr, Unary
from tilewright.kernels.expr.walk import postorder

_MOST_OTHERS = 24  # operations, beyond which they hide a root and a division
_TINY = 2.0**-64  # below which the residual would underflow
_KEEP_ZERO_AND_INFINITY = 0x100100  # the table for `vfixupimm`


@lru_cache(maxsize=256)
def waits_for_divider(expr: Expr) -> bool:
    """Roots and divisions share one unit, which takes a dozen cycles for each."""
    ops = [node.op for node in postorder(expr) if isinstance(node, Unary | Binary)]
    return {"sqrt", "/"} <= set(ops) and len(ops) <= _MOST_OTHERS and not set(ops) & set(MATH_FUNCTIONS)


@lru_cache(maxsize=256)
def may_be_tiny(expr: Expr) -> bool:
    """False for a sum of squares and a constant, as a softened distance is."""
    least: dict[Expr, float] = {}
    for node in postorder(expr):
        match node:
            case Const(value) if value >= 0:
                least[node] = value
            case Binary("*", left, right) if left is right:
                least[node] = 0
            case Binary("+", left, right) if left in least and right in least:
                least[node] = max(least[left], least[right])
    return least.get(expr, 0) < _TINY


def sqrt_by_newton(x: Value, rescales: bool) -> Value:
    """From Intel's estimate of 14 bits. A last correction by the exact residual gives the instruction's own result."""
    builder = x.builder
    if x.dtype != "float32" or not x.fills_avx512 or builder.target.name.startswith(("znver", "x86-64", "generic")):
        return x.intrinsic("sqrt")
    tiny = x.compare("<", _TINY) if rescales else None
    square, every_lane = tiny.select(x * (1 / _TINY), x) if tiny else x, builder.constant(-1, "int16")
    estimate = builder.call("llvm.x86.avx512.rsqrt14.ps.512", x.dtype, x.lanes, square, square, every_lane)
    root, half = square * estimate, estimate * 0.5
    error = exact_fma(-root, half, 0.5)
    root, half = exact_fma(root, error, root), exact_fma(half, error, half)
    root = exact_fma(exact_fma(-root, root, square), half, root)
    table = builder.constant(_KEEP_ZERO_AND_INFINITY, "int32", x.lanes)
    options = builder.constant(0, "int32"), every_lane, builder.constant(4, "int32")
    root = tiny.select(root * _TINY**0.5, root) if tiny else root
    return builder.call("llvm.x86.avx512.mask.fixupimm.ps.512", x.dtype, x.lanes, root, x, table, *options)
