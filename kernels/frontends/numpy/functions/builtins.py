"""Python's own functions, and those of `math`, on traced numbers."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright.kernels.frontends.numpy.arrays import (
    Counter,
    Kind,
    Symbolic,
    Traced,
    as_index,
    concrete,
    integer,
    lift,
    xp,
)
from tilewright.kernels.frontends.numpy.broadcasting import is_weak, promoted
from tilewright.kernels.frontends.numpy.dispatch import METHODS, TRANSLATIONS, translates
from tilewright.kernels.frontends.numpy.trace import current
from tilewright.kernels.frontends.numpy.ufuncs import apply_by_name, as_in_python, as_kind, known
from tilewright.kernels.index.affine import maximum, minimum

_OF_MATH = (
    "sqrt cbrt exp exp2 expm1 log1p log2 log10 sin cos tan sinh cosh tanh fabs hypot copysign fmod radians degrees"
)
_MATH = {name: getattr(np, name) for name in _OF_MATH.split()} | {"pow": np.power, "atan2": np.arctan2}
_MATH |= {f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
_MATH |= {"log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base)}
_MATH |= {name: partial(apply_by_name, name) for name in ("erf", "erfc")}


def _number(x: Any, dtype: Any = None) -> Traced:
    if (array := lift(x)).size != 1:
        raise TypeError("only length-1 arrays can be converted to Python scalars")
    kinds = {"b": np.bool_, "f": np.float64, "c": np.complex128}
    return as_kind(array.reshape(()), dtype or kinds.get(array.dtype.kind, np.int64), "python")


def _of_math(function: Callable[..., Any], translation: Callable[..., Any], dtype: Any, *operands: Any) -> Any:
    result = _number(translation(*(_number(x, np.float64) for x in operands)), dtype)
    return as_in_python(known(result, function, operands))


for _name, _translation in _MATH.items():
    TRANSLATIONS[getattr(math, _name)] = partial(_of_math, getattr(math, _name), _translation, np.float64)
for _name in ("floor", "ceil", "trunc", "isnan", "isinf", "isfinite"):
    _result = np.bool_ if _name.startswith("is") else np.int64
    TRANSLATIONS[getattr(math, _name)] = partial(_of_math, getattr(math, _name), getattr(np, _name), _result)


@translates(float)
def _float(x: Any) -> Any:
    return known(_number(x, np.float64), float, [x])


@translates(int)
def _int(x: Any) -> Any:
    return Counter(x.value) if isinstance(x, Counter) else as_in_python(known(_number(x, np.int64), int, [x]))


@translates(bool)
def _bool(x: Any) -> Any:
    return bool(x) if isinstance(x, Counter) or x.test else known(_number(x, np.bool_), bool, [x])


@translates(complex)
def _complex(real: Any = 0, imag: Any = 0) -> Any:
    return known(_number(real + 1j * imag, np.complex128), complex, [real, imag])


@translates(round)
def _round(x: Any, digits: Any = None) -> Any:
    if digits is None:
        return as_in_python(known(_number(np.rint(x) if lift(x).dtype.kind == "f" else x, np.int64), round, [x]))
    differs = known(_number(x, bool), lambda a, n: round(a, n) != np.round(a, n), [x, digits])
    if differs.known and is_weak(lift(x)) and differs:  # as near a tie
        return round(concrete(x), concrete(digits))
    rounded = np.round(x, digits)
    return known(as_kind(rounded, rounded.dtype, lift(x).kind), round, [x, digits])


def _item(x: Any, *index: Any) -> Any:
    picked = (
        x if not index else x.ravel()[index[0]] if len(index) == 1 and not isinstance(index[0], tuple) else x[index]
    )
    return concrete(picked).item() if lift(picked).is_constant and not is_weak(lift(picked)) else _number(picked)


METHODS["item"] = _item


def _extreme(builtin: Any, *operands: Any, **settings: Any) -> Any:
    """As Python's, a later operand wins only if it compares so, which a NaN never does."""
    if len(operands) == 1 and isinstance(x := operands[0], Traced) and x.ndim == 1 and not settings:
        first, others = x[0], (np.nanmax if builtin is max else np.nanmin)(x)
        return xp.where(first != first, first, others)[()]
    listed = list(operands[0]) if len(operands) == 1 else operands
    if settings or not any(isinstance(each, Symbolic) for each in listed) or any(map(np.ndim, listed)):
        return builtin(listed, **settings)
    numbers = list(map(lift, listed))
    if all(
        isinstance(a, Counter) or (x.dtype.kind == "i" and (x.known or x.is_constant))
        for a, x in zip(listed, numbers, strict=True)
    ) and any(isinstance(each, Counter) for each in listed):
        return integer(reduce(maximum if builtin is max else minimum, map(as_index, listed)))
    beats = operator.gt if builtin is max else operator.lt
    kind: Kind = "python" if all(map(is_weak, numbers)) else "scalar"
    result = as_kind(reduce(lambda a, b: xp.where(beats(b, a), b, a), numbers), promoted(numbers), kind)
    if (number := known(result, builtin, listed).known) and len({(x.dtype, x.kind) for x in numbers}) > 1:
        checks, winner = current().checks, lift(number.value)
        checks.refuse_if(f"type({checks.slot_of(number)}) is not {checks.hold(type(number.value))}")
        return known(as_kind(result, winner.dtype, winner.kind), builtin, listed)
    return result


def _sum(values: Any, /, start: Any = 0) -> Any:
    if not isinstance(values, Symbolic) or not values.ndim:
        return sum(values, start)
    dtype = promoted([lift(start), lift(np.zeros((), values.dtype))])
    return start + (values if values.dtype == dtype else values.astype(dtype)).sum(axis=0).astype(dtype)


def _len(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Symbolic) and x.ndim else len(x)


# These are given their operands as they are, since most are not arrays.
BUILTINS: dict[Any, Callable[..., Any]] = {
    max: partial(_extreme, max),
    min: partial(_extreme, min),
    sum: _sum,
    len: _len,
}
