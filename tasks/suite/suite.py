"""A suite: the workloads that a team keeps tuned, and how its nightly run is set up."""

import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

from charset_normalizer import from_bytes

from tilewright.kernels.errors import InputError
from tilewright.kernels.target import resolve_target
from tilewright.tasks.suite.models import ModelWord, is_model
from tilewright.tasks.suite.ranges import jobs_of_word
from tilewright.tasks.suite.schema import Placement, SuiteRow, SuiteSettings, validated
from tilewright.tasks.suite.shapes import shape_rows
from tilewright.tasks.suite.words import is_suite, merged
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.user_code import anchored, load_object

MAX_BYTES = 4 << 20  # some 50,000 rows

Rows: TypeAlias = Iterable[tuple[str, Callable[[], SuiteRow]]]  # each row's place, for messages, and what reads it


@dataclass(frozen=True)
class Suite:
    path: Path
    settings: SuiteSettings  # its paths are absolute
    jobs: list[Job]


def read_suite(file: str | os.PathLike[str], broken: list[InputError] | None = None) -> Suite:
    """Reads and checks a TOML suite, or a CSV of shapes, which has the default settings.

    Given a list for the `broken` rows, their errors go there, and the other rows still count.
    """
    path = Path(os.path.expanduser(file))
    settings, rows = _parse(path)
    jobs = merged(_jobs(rows, settings, path.parent, broken))
    if not (jobs or broken or settings.usage):
        raise InputError(f"{path} lists no workloads")
    return Suite(path.absolute(), settings, jobs)


def read_settings(file: str | os.PathLike[str]) -> SuiteSettings:
    return _parse(Path(os.path.expanduser(file)))[0]


def _parse(path: Path) -> tuple[SuiteSettings, Rows]:
    if not is_suite(path.name):
        raise InputError(f"{path} is not a suite: expected a .toml or .csv file")
    text = _read_text(path)
    top, rows = _toml(text, path) if path.suffix.lower() == ".toml" else ({}, shape_rows(text, str(path)))
    if "name" not in map(str.lower, top):
        top["name"] = re.sub(r"[%&<>]", "-", path.stem)
    try:
        return _anchored(validated(SuiteSettings, top), path.parent), rows
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the {MAX_BYTES >> 20} MiB that a suite may have: split it")
    text = from_bytes(data, cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"], threshold=1.0).best()
    if text is None:
        raise InputError(f"{path} is not a text file: save it as UTF-8")
    return "\n".join(str(text).splitlines())


def _toml(text: str, path: Path) -> tuple[dict[str, Any], Rows]:
    try:
        top = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "; write a Windows path in 'single quotes'" if re.search("Unescaped|hex value", str(error)) else ""
        if pasted := re.search("[\u00a0“”‘’]", text):
            hint += f"; retype any pasted no-break spaces and curly quotes, such as {pasted[0]!r}"
        raise InputError(f"{path}: {error}{hint}") from None
    rows: list[Any] = []
    for key in [key for key in top if key.lower() in ("workloads", "workload")]:
        listed = top.pop(key)
        rows += listed if isinstance(listed, list) else [listed]
    tables = (row if isinstance(row, dict) else {"spec": row} for row in rows)
    return top, [
        (f"{path}, workload {number}", partial(validated, SuiteRow, table)) for number, table in enumerate(tables, 1)
    ]


def _anchored(settings: SuiteSettings, folder: Path) -> SuiteSettings:
    paths = {"store": settings.store, "report": settings.report}
    update = {key: str((folder / os.path.expanduser(path)).absolute()) for key, path in paths.items() if path}
    if "strategy" in settings.model_fields_set:
        update["strategy"] = anchored(settings.strategy, folder)
    return settings.model_copy(update=update)


def _jobs(rows: Rows, parent: SuiteSettings | SuiteRow, folder: Path, broken: list[InputError] | None) -> Iterator[Job]:
    """`parent` is the suite's settings, or the row that includes the CSV which these rows come from."""
    for place, read in rows:
        try:
            row = _inherit(read(), parent, folder)
            if not is_suite(row.spec):
                yield from _jobs_of_row(row, folder)
                continue
            path = folder / os.path.expanduser(row.spec)
            if isinstance(parent, SuiteRow) or path.suffix.lower() == ".toml":
                raise InputError(f"cannot include {row.spec}: a suite may include CSV files, and those nothing")
            if row.name:
                raise InputError(f"one name cannot stand for all of {row.spec}: give that file a `name` column")
            yield from _jobs(shape_rows(_read_text(path), str(path)), row, path.parent, broken)
        except InputError as error:
            if broken is None:
                raise InputError(f"{place}: {error}") from None
            broken.append(InputError(f"{place}: {error}"))


def _inherit(row: SuiteRow, parent: SuiteSettings | SuiteRow, folder: Path) -> SuiteRow:
    own = row.model_dump(exclude_unset=True) | ({"space": anchored(row.space, folder)} if row.space else {})
    if isinstance(parent, SuiteRow):
        return parent.model_copy(update=own | {"weight": parent.weight * row.weight})
    return row.model_copy(update=parent.model_dump(include=set(Placement.model_fields)) | own)


def _jobs_of_row(row: SuiteRow, folder: Path) -> Iterator[Job]:
    if not is_model(row.spec):
        parts = jobs_of_word(row.spec, folder, row.constants)
        if (row.name or row.space) and len({part.workload.key for part in parts}) > 1:
            raise InputError(f"name and space are for one kernel, and {row.spec} has many: leave them out")
    elif row.name or row.constants or row.space:
        raise InputError(f"name, constants and space are for one kernel, and {row.spec} has many: leave them out")
    else:
        parts = list(ModelWord.of(row.spec, folder).jobs())
    if row.target is not None:
        resolve_target(row.target)
    if row.space is not None:
        load_object(row.space, folder)
    counts: Iterable[int | None] = dict.fromkeys(row.threads) if row.threads else [None]
    for threads, part in product(counts, parts):
        own = row.model_dump(exclude={"spec", "constants", "threads", "weight"})
        yield replace(part, threads=threads, weight=row.weight * part.weight, **own)
