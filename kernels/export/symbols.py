"""Names that are safe in C and C++, and that do not displace anything when a program is linked."""

import ctypes
import re
from collections import Counter
from collections.abc import Sequence

from tilewright.kernels.errors import InputError

_KEYWORDS = """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue decltype
    default delete do double dynamic_cast else enum errno explicit export extern false float for friend goto if inline
    int linux long main mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
    register reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast std struct
    switch template this thread_local throw true try typedef typeid typename typeof union unix unsigned using virtual
    void volatile wchar_t while xor xor_eq
"""
_RESERVED = r"u?int\w*_t|size_t|NULL|(U?INT|SIZE)\w*_(MIN|MAX|WIDTH|C)|TILEWRIGHT_\w*"  # by the header and <stdint.h>
_LONGEST = 200  # of a name that becomes a file's


def identifier(text: str) -> str:
    """`matmul:m=8,n=8` gives `matmul_m8_n8`. The result may be empty, or begin with a digit."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", re.sub(r"=(?=\d)", "", text)))[:_LONGEST]


def derived_symbol(text: str) -> str:
    """A usable name for something that the user did not name for C."""
    name = identifier(text) or "kernel"
    return f"kernel_{name}" if _objection(name) else name


def checked_symbol(name: str) -> str:
    if objection := _objection(name):
        raise InputError(f"{name!r} cannot name a C function: {objection}; try {derived_symbol(name)}")
    return name


def distinct(names: Sequence[str]) -> list[str]:
    """Numbers the repeats."""
    taken: dict[str, None] = {}
    for name in names:
        candidates = (f"{name}_{number}" if number > 1 else name for number in range(1, len(names) + 2))
        taken[next(candidate for candidate in candidates if candidate not in taken)] = None
    return list(taken)


def check_distinct(symbols: Sequence[str]) -> None:
    for symbol, uses in Counter(symbols).items():
        if uses > 1:
            raise InputError(f"the library would define {symbol} twice: give each kernel its own `name` in the suite")


def _objection(name: str) -> str | None:
    if not re.fullmatch(rf"[A-Za-z][A-Za-z0-9_]{{0,{2 * _LONGEST}}}", name, re.ASCII):
        return "it must be a letter followed by letters, digits and underscores"
    if name in _KEYWORDS.split() or re.fullmatch(_RESERVED, name):
        return "it is reserved in C or C++"
    if name == "llvm":
        return "LLVM keeps it for its own functions"
    if name.startswith("pthread_") or hasattr(ctypes.CDLL(None), name):
        return "the C library has a symbol of that name, which it would displace"
    return None
