"""The operators of expressions, with NumPy's results. None can trap, for lanes that are switched off hold junk."""

import operator
from collections.abc import Callable
from math import isnan

from tilewright.kernels.codegen.builder import Value, mangled
from tilewright.kernels.codegen.maths import FUNCTIONS
from tilewright.kernels.codegen.maths.floats import FORMATS
from tilewright.kernels.codegen.maths.remainder import fmod
from tilewright.kernels.expr.dtypes import DTYPES, computed_in, is_float, is_unsigned, same_width_int
from tilewright.kernels.expr.nodes import COMPARISONS, SHIFTS

_PLAIN: dict[str, Callable[[Value, Value], Value]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "rint"}


def unary(op: str, value: Value) -> Value:
    if (wide := computed_in(value.dtype)) != value.dtype:
        return unary(op, value.convert(wide)).convert(value.dtype)
    if op == "-":
        return -value
    if op == "~":
        return ~value
    if op == "abs" and not is_float(value.dtype):
        return value if is_unsigned(value.dtype) else value.intrinsic("smax", -value)
    return value.intrinsic(_INTRINSICS[op]) if op in _INTRINSICS else FUNCTIONS[op](value)


def binary(op: str, left: Value, right: Value) -> Value:
    if (wide := computed_in(left.dtype)) != left.dtype:
        result = binary(op, left.convert(wide), right.convert(wide))
        return result if op in COMPARISONS else result.convert(left.dtype)
    if op in _PLAIN:
        return _PLAIN[op](left, right)
    if op in COMPARISONS:
        return left.compare(op, right)
    left, right = left.builder.align(left, right)
    if op in ("min", "max"):
        return _extreme(op, left, right)
    if op in ("**", "atan2"):
        return FUNCTIONS["pow" if op == "**" else op](left, right)
    if op == "fmod":
        return fmod(left, right)
    if op in SHIFTS:
        return _shift(op, left, right)
    quotient, remainder = _floor_divide(left, right)
    return quotient if op == "//" else remainder


def bounded(op: str, value: Value, limit: float) -> Value:
    """`min` or `max` with a constant, which x86 does in one instruction even though it must keep a NaN."""
    if value.dtype not in FORMATS or isnan(limit) or value.builder.target.architecture != "x86_64":
        return binary(op, value, value.like(limit))
    bound = value.like(limit)
    return bound.compare(">" if op == "max" else "<", value).select(bound, value)


def nearest_integer(value: Value) -> Value:
    """A float32 as int32. x86 rounds as it converts, in a third of the time that the two steps take."""
    builder = value.builder
    if builder.target.architecture != "x86_64":
        return unary("round", value).convert("int32")
    name = f"llvm.lrint.{mangled('int32', value.lanes)}.{mangled(value.dtype, value.lanes)}"
    return builder.call(name, "int32", value.lanes, value)


def nibble_level(word: Value, zero: int) -> Value:
    """`(word & 15) - zero` as float32. AVX-512 looks that up in one instruction, which reads only those four bits."""
    if not word.fills_avx512 or abs(zero) > 15:
        return ((word & 15) - zero).convert("float32")
    table = word.builder.vector([level - zero for level in range(16)], "float32")
    return word.builder.call("llvm.x86.avx512.permvar.sf.512", "float32", word.lanes, table, word)


def across_lanes(op: str, value: Value) -> Value:
    while value.lanes > 1:
        half = value.lanes // 2
        value = binary(op, value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
    return value


def prefix_totals(op: str, value: Value) -> Value:
    """Each round adds the total of a block's first half to the lanes of its second, which needs few long shuffles."""
    nothing = value.like(-0.0 if is_float(value.dtype) else 0) if op == "+" else None
    for half in (1 << level for level in range(value.lanes.bit_length() - 1)):
        picks = [n - n % half - 1 if n & half else n + value.lanes for n in range(value.lanes)]
        value = binary(op, value, value.shuffle(picks, nothing or value))
    return value


def _extreme(op: str, left: Value, right: Value) -> Value:
    if not is_float(left.dtype):
        return left.intrinsic(("u" if is_unsigned(left.dtype) else "s") + op, right)
    if left.builder.target.architecture != "x86_64":
        return left.intrinsic(op + "imum", right)
    # The instruction gives its second operand if either is NaN, which leaves the first to be looked after. That is
    # `right`, so that a reduction does not wait for the test.
    missing = right.compare("!=", right)
    if left.fills_avx512:  # two selects would be four instructions
        name = f"llvm.x86.avx512.{op}.{'ps' if left.dtype == 'float32' else 'pd'}.512"
        current_rounding = left.builder.constant(4, "int32")
        return missing.select(right, left.builder.call(name, left.dtype, left.lanes, right, left, current_rounding))
    chosen = right.compare(">" if op == "max" else "<", left).select(right, left)
    if left.lanes == 1:
        return missing.select(right, chosen)
    whole = same_width_int(left.dtype)
    return (chosen.bitcast(whole) | -missing.convert(whole)).bitcast(left.dtype)  # all ones is a NaN


def _shift(op: str, value: Value, count: Value) -> Value:
    """A count that is negative or beyond the width shifts every bit out."""
    limited = count.intrinsic("umin", DTYPES[value.dtype].bits - 1)
    if op == ">>" and not is_unsigned(value.dtype):
        return value >> limited
    return count.compare("==", limited).select(value.instruction("shl" if op == "<<" else "lshr", limited), 0)


def _floor_divide(left: Value, right: Value) -> tuple[Value, Value]:
    """Dividing by zero gives zeros, and the least integer over -1 wraps round."""
    by_zero, zero = right.compare("==", 0), left.like(0)
    if is_unsigned(left.dtype):
        divisor = by_zero.select(right.like(1), right)
        quotient, remainder = left.instruction("udiv", divisor), left.instruction("urem", divisor)
        return by_zero.select(zero, quotient), remainder
    negates = right.compare("==", -1)
    divisor = (by_zero | negates).select(right.like(1), right)
    quotient, remainder = left.instruction("sdiv", divisor), left.instruction("srem", divisor)
    rounded_up = remainder.compare("!=", 0) & (remainder ^ divisor).compare("<", 0)
    quotient = negates.select(-left, quotient - rounded_up.convert(left.dtype))
    return by_zero.select(zero, quotient), rounded_up.select(remainder + divisor, remainder)
