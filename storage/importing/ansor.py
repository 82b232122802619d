"""Ansor (auto_scheduler) records, formats v0.2 to v0.6."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from tilewright.storage.importing.equivalents import named_spec
from tilewright.storage.importing.fields import make_record, to_json
from tilewright.storage.records import Imported


def parse_ansor(value: dict[str, Any], place: tuple[str, int]) -> Imported:
    match value:
        case {"i": [[str(key), str(target), *more], [_, list(steps)]], "r": result, "v": str(version)}:
            name, arguments = _split_key(key)
        case _:
            raise ValueError("it lacks the task, steps or result of an Ansor record")
    return make_record(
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
        match from_json(key):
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
