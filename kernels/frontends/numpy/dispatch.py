"""Calls one of NumPy's functions: by NumPy itself if its operands are constant, and else by its translation."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from tilewright.kernels.frontends.numpy.arrays import (
    HOOKS,
    Symbolic,
    Traced,
    concrete,
    fresh,
    is_constant,
    leaves,
    lift,
    mapped,
)
from tilewright.kernels.frontends.numpy.broadcasting import assign, common_extents
from tilewright.kernels.frontends.numpy.trace import TraceError

_Function = TypeVar("_Function", bound=Callable[..., Any])

TRANSLATIONS: dict[Any, Callable[..., Any]] = {}
FOR_SELECTIONS: dict[Any, Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}  # those that are not NumPy's function of the same name
ATTRIBUTES: dict[str, Callable[[Any], Any]] = {}
_ALWAYS: set[Any] = set()

_SIZED_BY_DATA = "the size of its result depends on data. Write np.where(mask, a, b), or index with the mask and reduce"
_REMEDIES = dict.fromkeys(("unique", "argwhere", "flatnonzero", "compress", "extract", "delete"), _SIZED_BY_DATA)


class StandIn:
    """Takes the place of `real`. NumPy's own functions are given what `as_operand` says."""

    __slots__ = ("real",)
    real: Any

    def as_operand(self) -> Any:
        return self.real


def translates(*functions: Any, always: bool = False) -> Callable[[_Function], _Function]:
    """`always`: on constants too, since the result may be a view, or an operand be written to."""

    def register(translation: _Function) -> _Function:
        TRANSLATIONS.update(dict.fromkeys(functions, translation))
        _ALWAYS.update(functions if always else ())
        return translation

    return register


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = mapped(unwrapped, (args, kwargs))
    out, _ = kwargs.pop("out", None), kwargs.pop("like", None)
    translation, given = TRANSLATIONS.get(function), list(leaves((args, kwargs)))
    if any(is_selection(each) for each in given):
        translation = FOR_SELECTIONS.get(function, translation)
    if translation is None or (function not in _ALWAYS and all(map(is_constant, given))):
        return written_to(out, evaluated(function, *args, **kwargs))
    try:
        _signature(translation).bind(*args, **kwargs)
    except TypeError as error:
        raise TraceError(f"{name_of(function)} is not traced with these arguments ({error}): leave that out") from None
    return written_to(out, translation(*args, **kwargs))


def evaluated(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    remedy = _REMEDIES.get(getattr(function, "__name__", ""), "write it with other functions, or call it outside")
    args, kwargs = mapped(partial(concrete, refusal=f"{name_of(function)} is not traced: {remedy}"), (args, kwargs))
    result = function(*args, **kwargs)
    operands = [each for each in leaves((args, kwargs)) if isinstance(each, np.ndarray)]

    def traced(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if type(value) is not np.ndarray:
            raise TraceError(f"a {type(value).__name__} is not traced: use plain arrays")
        array = fresh(value, "array")
        array.storage.strides = value.strides
        array.writeable = not any(np.may_share_memory(value, operand) for operand in operands)
        return array

    return mapped(traced, result) if isinstance(result, np.ndarray | tuple | list) else result


def written_to(out: Any, result: Any, casting: Any = "same_kind") -> Any:
    if out is None:
        return result
    (out,), value = out if isinstance(out, tuple) else (out,), lift(result)
    if not isinstance(out, Traced) or out.kind != "array":
        raise TraceError("this writes to an array that the traced function cannot see: pass that as an argument")
    if not np.can_cast(value.dtype, out.dtype, casting):
        raise TypeError(f"Cannot cast output from {value.dtype!r} to {out.dtype!r} with casting rule {casting!r}")
    if len(common_extents([value.extents, out.extents])) > out.ndim:
        raise ValueError(f"an output of shape {out.extents} cannot take a result of shape {value.extents}")
    assign(out, value)
    return out


def method(x: Symbolic, name: str) -> Any:
    if name in ATTRIBUTES:
        return ATTRIBUTES[name](x)
    if name in METHODS:
        return lambda *args, **kwargs: METHODS[name](x, *mapped(unwrapped, args), **mapped(unwrapped, kwargs))
    if not hasattr(np.ndarray, name):
        return getattr(concrete(x), name) if getattr(x, "kind", "") != "array" else getattr(np.ndarray, name)
    if callable(getattr(np.ndarray, name)) and hasattr(np, name) and name not in ("compress", "resize"):  # which differ
        return partial(call, getattr(np, name), x)
    return getattr(concrete(x, f"the .{name} of an array is not traced: use it outside"), name)


def unwrapped(value: Any) -> Any:
    return type(value).as_operand(value) if issubclass(type(value), StandIn) else value


def is_selection(value: Any) -> bool:
    return isinstance(value, Symbolic) and hasattr(type(value), "mask")


def name_of(function: Any) -> str:
    module = (getattr(function, "__module__", None) or "").replace("numpy", "np").replace("builtins", "")
    return f"{module}.{getattr(function, '__name__', type(function).__name__)}".lstrip(".")


_signature = cache(inspect.signature)
HOOKS.call, HOOKS.method = call, method
