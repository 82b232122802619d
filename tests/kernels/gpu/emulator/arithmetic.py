"""The instructions that only compute, on arrays with an element for each thread, as the PTX manual defines them."""

import operator
from functools import partial

import numpy as np

TYPES = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}")
    for kind, code in zip("bus", "uui", strict=True)
    for bits in (8, 16, 32, 64)
}
TYPES |= {"f32": np.dtype("f4"), "f64": np.dtype("f8"), "pred": np.dtype(bool)}
U32, U64, S32, PREDICATE = TYPES["u32"], TYPES["u64"], TYPES["s32"], TYPES["pred"]

_PLAIN = {
    "mov": lambda a: a,
    "cvta": lambda a: a,  # all spaces lie in one range of addresses here
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rem": np.fmod,
    "copysign": lambda sign, size: np.copysign(size, sign),
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ROUNDINGS = {"rzi": np.trunc, "rni": np.rint, "rmi": np.floor, "rpi": np.ceil}
_UNDERSTOOD = {
    *TYPES,
    *_ROUNDINGS,
    "rn",
    "lo",
    "hi",
    "wide",
    "NaN",
    "to",
    "global",
    "shared",
    "local",
    "l",
    "r",
    "wrap",
    "clamp",
}


def semantics(name, modifiers):
    """The instruction's function, the types of its operands, and the type of its result."""
    if modifiers[-1].endswith("x2"):  # two numbers in each register
        one, operands, own = semantics(name, tuple(modifier.removesuffix("x2") for modifier in modifiers))
        pair = TYPES[f"u{16 * own.itemsize}"]
        return partial(_in_pairs, one, own, pair), [pair] * len(operands), pair
    types = [TYPES[modifier] for modifier in modifiers if modifier in TYPES]
    own = types[-1]
    if name == "setp" and len(modifiers) == 2:
        return _comparison(modifiers[0]), [own, own], PREDICATE
    if not _UNDERSTOOD.issuperset(modifiers):
        raise NotImplementedError(f"the emulator lacks {name}.{'.'.join(modifiers)}")
    if name in _PLAIN:
        return _PLAIN[name], [own, own], own
    match name:
        case "mul" | "mad" if own.kind != "f":
            result = np.dtype(f"{own.kind}{2 * own.itemsize}") if "wide" in modifiers else own
            product = _high_half if "hi" in modifiers else lambda a, b: a.astype(result) * b.astype(result)
            return product if name == "mul" else lambda a, b, c: product(a, b) + c, [own, own, result], result
        case "mul":
            return np.multiply, [own, own], own
        case "fma":
            return _fused, [own] * 3, own
        case "div":
            return np.divide if own.kind == "f" else lambda a, b: (a - np.fmod(a, b)) // b, [own, own], own
        case "min" | "max":
            return getattr(np, f"{name}imum" if "NaN" in modifiers or own.kind != "f" else f"f{name}"), [own, own], own
        case "selp":
            return lambda a, b, chosen: np.where(chosen, a, b), [own, own, PREDICATE], own
        case "shl" | "shr":  # NumPy too fills with zeros or the sign when the shift is too long
            shift = np.left_shift if name == "shl" else np.right_shift
            return lambda a, by: shift(a, np.minimum(by, 64).astype(own)), [own, U32], own
        case "shf":
            return lambda *operands: _funnel(modifiers, *operands), [U32] * 3, U32
        case "bfe":
            return _bit_field, [own, U32, U32], own
        case "prmt":
            return _permuted, [U32] * 3, U32
        case "cvt":
            return _conversion(modifiers, types[0], own), [own], types[0]
    raise NotImplementedError(f"the emulator lacks {name}")


def _in_pairs(function, own, pair, *operands):
    halves = (np.ascontiguousarray(each).view(own).reshape(-1, 2) for each in operands)
    return function(*halves).view(pair).reshape(-1)


def with_carry(name, a, b, carry):
    """`add.cc` and its kin, on unsigned operands: the result, and the new carry or borrow."""
    if name.startswith("add"):
        return a + b + carry, (a + b < a) | (a + b + carry < a + b)
    return a - b - carry, (a < b) | (a - b < carry)


def _comparison(name):
    def unordered(a, b):
        return (a != a) | (b != b)

    if name in _COMPARISONS:
        return lambda a, b: _COMPARISONS[name](a, b) & ~unordered(a, b)
    if name in ("nan", "num"):
        return lambda a, b: unordered(a, b) == (name == "nan")
    return lambda a, b: _COMPARISONS[name.removesuffix("u")](a, b) | unordered(a, b)


def _conversion(modifiers, to, source):
    rounding = next((_ROUNDINGS[modifier] for modifier in modifiers if modifier in _ROUNDINGS), lambda a: a)
    if source.kind != "f" or to.kind == "f":
        return lambda a: rounding(a).astype(to)
    least, most = np.iinfo(to).min, np.iinfo(to).max

    def saturated(a):
        whole = np.nan_to_num(rounding(a).astype(float))
        return np.where(whole >= most, to.type(most), np.maximum(whole, least).astype(to))

    return saturated


def _fused(a, b, c):
    """The product is kept exact: in a double, or as a sum of two doubles."""
    if a.dtype == np.float32:
        return (a.astype(float) * b + c).astype(np.float32)

    def halves(x):
        scaled = x * (2.0**27 + 1)
        return (high := scaled - (scaled - x)), x - high

    (a1, a2), (b1, b2), product = halves(a), halves(b), a * b
    total = product + c
    lost = (product - (total - (total - product))) + (c - (total - product))
    lost += a2 * b2 - (product - a1 * b1 - a2 * b1 - a1 * b2)
    return np.where(np.isfinite(lost) & (lost != 0), total + lost, total)


def _high_half(a, b):
    wide = np.dtype(f"{a.dtype.kind}8") if a.dtype.itemsize < 8 else object
    return (a.astype(wide) * b.astype(wide) >> 8 * a.dtype.itemsize).astype(a.dtype)


def _joined(low, high):
    return high.astype(np.uint64) << 32 | low


def _funnel(modifiers, low, high, by):
    by = by & 31 if "wrap" in modifiers else np.minimum(by, 32)
    return (_joined(low, high) << by >> 32 if "l" in modifiers else _joined(low, high) >> by).astype(U32)


def _bit_field(a, position, length):
    bits = 8 * a.dtype.itemsize
    end = np.minimum(position + length, bits)
    return a << (bits - end).astype(a.dtype) >> (bits - end + position).astype(a.dtype)


def _permuted(low, high, selectors):
    result = 0
    for place in range(4):
        selector = selectors >> 4 * place
        byte = (_joined(low, high) >> 8 * (selector & 7)).astype(U32) & 0xFF
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result
