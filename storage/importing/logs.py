"""Streams a log into the store, one line at a time, telling the formats apart line by line."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from pydantic_core import from_json

from tilewright.kernels.errors import InputError
from tilewright.storage.files import fills_a_file
from tilewright.storage.importing.formats import parse_ansor, parse_autotvm, parse_metaschedule, workloads_file
from tilewright.storage.importing.tir import module_spec
from tilewright.storage.maintenance import without_rows_of
from tilewright.storage.records import Imported
from tilewright.storage.store import Store
from tilewright.storage.tables import IMPORTED

MAX_LINE = 2**26  # characters; a real record has a few thousand, a workload with its weights a few million
_CHUNK_TEXT = 2**25
_PATIENCE = 1000  # a file that starts with this many unusable lines is no log
_PICKLED_LINE = re.compile(r"\t(gA[I-W]|K[A-Z])[A-Za-z0-9+/=]{8,}\t")  # AutoTVM's other form: base64 between tabs
_PICKLE_REFUSAL = "holds pickles, which can run code when loaded and are never read; have AutoTVM write it as JSON"

Warn = Callable[[str], None]


@dataclass
class ImportSummary:
    tuners: set[str] = field(default_factory=set)
    records: int = 0
    added: int = 0
    failures: int = 0
    damaged: int = 0
    unmatched: int = 0  # records with no equivalent spec
    workloads: dict[tuple[str, int | None], None] = field(default_factory=dict)  # each spec and core count, in order


def import_log(store: Store, path: Path, warn: Warn) -> ImportSummary:
    """Adds the log's records that the store lacks. `warn` hears of each line that is skipped."""
    summary = ImportSummary()
    for chunk in _chunks(_records(path, summary, warn)):
        rows = without_rows_of(store.directory.files(IMPORTED), IMPORTED, IMPORTED.encode(chunk))
        if len(rows):
            store.directory.write(IMPORTED, rows)
            summary.added += len(rows)
    return summary


def _records(path: Path, summary: ImportSummary, warn: Warn) -> Iterator[Imported]:
    source, specs = str(path.resolve()), cache(partial(_workload_specs, path, warn))
    complaints: list[str] = []  # held back until a record shows that this is a log at all
    for number, line in _lines(path):
        try:
            record = _parse(line, (source, number), specs)
        except ValueError as error:
            summary.damaged += 1
            complaints.append(f"line {number}: {error}")
        else:
            summary.records += 1
            summary.failures += record.error_no != 0
            summary.tuners.add(record.tuner)
            if record.workload:
                summary.workloads[record.workload, record.cores] = None
            else:
                summary.unmatched += 1
            yield record
        if summary.records:
            for complaint in complaints:
                warn(f"{path}: skipped {complaint}")
            complaints.clear()
        elif len(complaints) >= _PATIENCE:
            break
    if not summary.records:
        cause = "".join(f"; {complaint}" for complaint in complaints[:1])
        raise InputError(f"{path} has no AutoTVM, Ansor or MetaSchedule records, which stand one to a line{cause}")


def _parse(line: str, place: tuple[str, int], specs: Callable[[], list[str | None]]) -> Imported:
    if len(line) >= MAX_LINE:
        raise ValueError(f"it is longer than {MAX_LINE:,} characters")
    try:
        value = from_json(line)
    except ValueError as error:
        if _PICKLED_LINE.search(line):
            raise ValueError(f"it {_PICKLE_REFUSAL}") from None
        raise ValueError(f"it is not one whole JSON value ({str(error).replace('line 1 ', '')})") from None
    match value:
        case {"v": str()}:
            return parse_ansor(value, place)
        case {"input": _} | {"i": _}:
            return parse_autotvm(value, place)
        case [int(), list()]:
            return parse_metaschedule(value, place, specs())
        case [str(), str()]:
            raise ValueError("it is a MetaSchedule workload; the records are in database_tuning_record.json")
    raise ValueError("it is JSON, but not a tuning record")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines that are neither empty nor comments, each cut at `MAX_LINE`."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    with file:
        start = file.peek(4)[:4]
        if start.startswith(b"\x80"):
            raise InputError(f"{path} {_PICKLE_REFUSAL}")
        text = io.TextIOWrapper(file, json.detect_encoding(start), errors="replace")
        read = partial(text.readline, MAX_LINE)
        for number, line in enumerate(iter(read, ""), 1):
            if len(line) == MAX_LINE and not line.endswith("\n"):
                while (rest := read()) and not rest.endswith("\n"):
                    pass
            elif not (line := line.strip().lstrip("\ufeff")) or line.startswith("#"):  # joined files keep their marks
                continue
            yield number, line


def _workload_specs(records: Path, warn: Warn) -> list[str | None]:
    try:
        return [module_spec(line) for _, line in _lines(workloads_file(records))]
    except InputError as error:
        warn(f"{error}; without it, these records get no equivalent workload")
        return []


def _chunks(records: Iterable[Imported]) -> Iterator[list[Imported]]:
    """A file's worth of distinct records at a time, which bounds the memory."""
    chunk: dict[str, Imported] = {}
    size = 0
    for record in records:
        chunk.setdefault(record.record_key, record)
        size += len(record.config) + len(record.arguments)
        if fills_a_file(len(chunk)) or size >= _CHUNK_TEXT:
            yield list(chunk.values())
            chunk, size = {}, 0
    if chunk:
        yield list(chunk.values())
