"""MetaSchedule's JSON database: a file of records, which refer by line to a file of workloads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilewright.storage.importing.fields import make_record, to_json
from tilewright.storage.records import Imported

RECORDS, WORKLOADS = "tuning_record", "workload"  # the two files' names differ in this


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
    return make_record(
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
