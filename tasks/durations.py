"""Time budgets as people write them."""

import re

from tilewright.kernels.errors import InputError

_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
    }.items()
    for spelling in spellings.split()
}
_TERM = re.compile(r"(\d{1,9}(?:\.\d+)?(?:e-\d+)?)\s*([a-z]+)\s*")


def parse_duration(duration: str | float) -> float:
    """The seconds in `90s`, `10 min` or `1h30m`. A bare number counts seconds."""
    text = str(duration).strip().lower()
    if re.fullmatch(r"[\d.]+(e-\d+)?", text):
        text += "s"
    terms = _TERM.findall(text)
    if not _TERM.sub("", text) and all(unit in _SECONDS for _, unit in terms):
        seconds = sum(float(count) * _SECONDS[unit] for count, unit in terms)
        if seconds > 0:
            return seconds
    raise InputError(f"{duration!r} is not a length of time: write it like 90s, 10m or 1h30m")
