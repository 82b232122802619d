"""Time budgets as people write them."""

from pytimeparse2 import parse

from tilewright.kernels.errors import InputError


def parse_duration(duration: str | float) -> float:
    """The seconds in `90s`, `10 min` or `1h30m`. A bare number counts seconds; `1:30` could mean two things."""
    seconds = parse(str(duration))
    if ":" in str(duration) or not isinstance(seconds, int | float) or seconds <= 0:
        raise InputError(f"{duration!r} is not a length of time: write it like 90s, 10m or 1h30m")
    return float(seconds)
