"""What the three log formats have in common. A parser raises `ValueError` for a line that it cannot use."""

import hashlib
import re
from typing import Any

import pydantic_core

from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.storage.importing.equivalents import key_of
from tilewright.storage.records import Imported

_CODES = frozenset(MeasureErrorNo)
_FAKE_TIME = 1e9  # a failure is logged as taking 1e9 or 1e10 seconds
_LAST_INSTANT = 253_402_300_799  # the end of the year 9999


def to_json(value: object) -> str:
    return pydantic_core.to_json(value, inf_nan_mode="null").decode()  # several times as fast as `json`


def make_record(
    tuner: str,
    version: str,
    place: tuple[str, int],
    *,
    name: str,
    arguments: str,
    workload: str | None,
    target: str,
    cores: object = None,
    config: object,
    result: Any,
) -> Imported:
    """`result` is `[times, error code, seconds spent, Unix time]`, as AutoTVM and Ansor write it."""
    match result:
        case [list(times), int(code), _, int() | float() | None as instant]:
            error_no, run_secs = _outcome(times, code)
        case _:
            raise ValueError("its result is not [times, error code, cost, timestamp]")
    if instant is not None and not 0 <= instant <= _LAST_INSTANT:
        raise ValueError("its timestamp is not a date")
    config, target = to_json(config), target.strip()
    if cores is None and "-num-cores" in target and (given := re.search(r"-num-cores[= ](\d{1,9})", target)):
        cores = int(given[1])
    content = f"{tuner}\n{name}\n{arguments}\n{target}\n{config}\n{result}"
    return Imported(
        record_key=hashlib.blake2b(content.encode(), digest_size=12).hexdigest(),
        tuner=tuner,
        format_version=version,
        source=place[0],
        line=place[1],
        name=name,
        arguments=arguments,
        workload=workload,
        workload_key=workload and key_of(workload),
        target=target,
        cores=cores if type(cores) is int and 0 < cores < 2**31 else None,
        config=config,
        error_no=error_no,
        run_secs=run_secs,
        seconds=sum(run_secs) / len(run_secs) if run_secs else None,
        measured_at=instant,
    )


def _outcome(times: list[Any], code: int) -> tuple[int, tuple[float, ...]]:
    if code:
        return (MeasureErrorNo(code) if code in _CODES else MeasureErrorNo.UNKNOWN_ERROR), ()
    if not all(type(time) in (int, float) and time > 0 for time in times):
        raise ValueError("its times are not all positive numbers")
    if not times or max(times) >= _FAKE_TIME:
        return MeasureErrorNo.UNKNOWN_ERROR, ()
    return MeasureErrorNo.NO_ERROR, tuple(map(float, times))
