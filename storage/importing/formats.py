"""Records of AutoTVM (0.1 and 0.2), Ansor (v0.2 to v0.6) and MetaSchedule, whose records refer by line to workloads.

A parser raises `ValueError` for a line that it cannot use.
"""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import pydantic_core

from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.storage.importing.equivalents import key_of, named_spec
from tilewright.storage.records import Imported

_CODES = frozenset(MeasureErrorNo)
_FAKE_TIME = 1e9  # a failure is logged as taking 1e9 or 1e10 seconds
_LAST_INSTANT = 253_402_300_799  # the end of the year 9999
RECORDS, WORKLOADS = "tuning_record", "workload"  # the names of a MetaSchedule database's two files differ in this


def to_json(value: object) -> str:
    return pydantic_core.to_json(value, inf_nan_mode="null").decode()  # several times as fast as `json`


def _record(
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


def parse_autotvm(value: dict[str, Any], place: tuple[str, int]) -> Imported:
    match value:
        case {"input": [str(target), str(name), list(given), *_], "config": {"entity": list(knobs)}, "result": result}:
            version, arguments = "0.2", to_json(given)
            workload = named_spec(name, arguments)
        case {"i": [str(target), str(name), list(given), _, described, {"e": list(knobs)}], "r": result}:
            version, arguments = "0.1", to_json(given)
            workload = _old_spec(described) if described else named_spec(name, arguments)
        case _:
            raise ValueError("it lacks the input, config or result of an AutoTVM record")
    try:
        config = {str(knob): setting for knob, _, setting in knobs}
    except (TypeError, ValueError):
        raise ValueError("its knobs are not all [name, kind, value]") from None
    return _record(
        "autotvm",
        version,
        place,
        name=name,
        arguments=arguments,
        workload=workload,
        target=target,
        config=config,
        result=result,
    )


def _old_spec(described: Any) -> str | None:
    """Format 0.1 orders a template's arguments in its own way, but describes the operator in the usual one."""
    match described:
        case [str(operator), *arguments]:
            return named_spec(operator, to_json([_as_tensor(argument) for argument in arguments]))
    return None


def _as_tensor(argument: Any) -> Any:
    match argument:
        case [*shape, str(dtype)]:
            return ["TENSOR", shape, dtype]
    return argument


def parse_ansor(value: dict[str, Any], place: tuple[str, int]) -> Imported:
    match value:
        case {"i": [[str(key), str(target), *more], [_, list(steps)]], "r": result, "v": str(version)}:
            name, arguments = _split_key(key)
        case _:
            raise ValueError("it lacks the task, steps or result of an Ansor record")
    return _record(
        "ansor",
        version.removeprefix("v"),
        place,
        name=name,
        arguments=arguments,
        workload=named_spec(name, arguments, _tiled_extents(steps)),
        target=target,
        cores=more[0][0] if more and isinstance(more[0], list) and more[0] else None,
        config=steps,
        result=result,
    )


@lru_cache(maxsize=4096)
def _split_key(key: str) -> tuple[str, str]:
    """The function's name, or the hash of its graph, and its arguments as JSON."""
    with suppress(ValueError):
        match pydantic_core.from_json(key):
            case [str(name), *arguments]:
                return name, to_json(arguments)
    return key, "[]"  # users could register a task under any text


def _tiled_extents(steps: list[Any]) -> tuple[int, ...]:
    extents = []
    for step in steps:
        match step:
            case ["SP", _, _, int(extent), *_]:
                extents.append(extent)
    return tuple(extents[:3])


def records_file(path: Path) -> Path:
    """The file to read for a path that the user gave: a database may be named by its folder or by either file."""
    if path.is_dir():
        return path / f"database_{RECORDS}.json"
    sibling = path.with_name(path.name.replace(WORKLOADS, RECORDS))
    return sibling if path.exists() and sibling.exists() else path


def workloads_file(records: Path) -> Path:
    name = records.name.replace(RECORDS, WORKLOADS) if RECORDS in records.name else f"database_{WORKLOADS}.json"
    return records.with_name(name)


def parse_metaschedule(value: list[Any], place: tuple[str, int], specs: Sequence[str | None]) -> Imported:
    """`specs` holds our equivalent of each line of the workloads file."""
    match value:
        case [int(index), [[list(instructions), list()] as trace, list() | None as times, target, arguments]]:
            options = target if isinstance(target, dict) else {}
        case _:
            raise ValueError("it is not [workload, [trace, times, target, arguments]], as a MetaSchedule record is")
    return _record(
        "metaschedule",
        "",
        place,
        name=_first_block(instructions),
        arguments=to_json(arguments or []),
        workload=specs[index] if 0 <= index < len(specs) else None,
        target=_target_text(options),
        cores=options.get("num-cores"),
        config=trace,
        result=[times or [], 0, 0, None],
    )


def _first_block(instructions: list[Any]) -> str:
    for instruction in instructions:
        match instruction:
            case ["GetBlock" | "GetSBlock", _, [str(name), *_], _] if name != "root":
                return name
    return ""


def _target_text(options: dict[str, Any]) -> str:
    """A target as the other two tuners spell it, such as `llvm -keys=cpu -num-cores=8`."""
    words = [str(options.get("kind", ""))]
    for name, value in sorted(options.items()):
        if name != "kind" and value not in ("", [], None) and not isinstance(value, dict):
            words.append(f"-{name}={','.join(map(str, value)) if isinstance(value, list) else value}")
    return " ".join(words)
