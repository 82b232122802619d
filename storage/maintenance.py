"""Compacting and merging stores, with no locks and no clocks.

One rule keeps it safe beside readers, writers and itself: a file is removed only by a process that has already put
all its rows into a new file, or found them in a full one, which nobody removes. Readers count a batch once.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tilewright.storage.files import UNREADABLE, Directory, fills_a_file, find_damage, is_full
from tilewright.storage.store import Store
from tilewright.storage.tables import TABLES, Table, digest


@dataclass(frozen=True)
class Compaction:
    removed: int
    written: int


def compact(store: Store, min_files: int = 2) -> Compaction:
    """Joins the small files of each table that has at least `min_files` of them. Damaged files stay as they are."""
    directory, removed, written = store.directory, 0, 0
    for table in TABLES:
        paths = directory.files(table)
        small = [path for path in paths if not is_full(path)]
        if len(small) < min_files:
            continue
        for group, rows in _groups(directory, table, small):
            if new := without_rows_of(filter(is_full, paths), table, rows):
                directory.write_joined(table, new)
                written += 1
            for path in group:
                path.unlink(missing_ok=True)
            removed += len(group)
    return Compaction(removed, written)


def merge(store: Store, source: Store) -> dict[str, int]:
    """Copies what `source` has and `store` lacks, and counts the new rows of each table. `source` is only read."""
    source.directory.require_store()
    renamed, added = _clashing_runs(store, source), {}
    for table in TABLES:
        added[table.name] = 0
        seen: set[Path] = set()
        while paths := [path for path in source.directory.files(table) if path not in seen]:  # it may be compacting
            seen.update(paths)
            for _, rows in _groups(source.directory, table, paths):
                if new := without_rows_of(store.directory.files(table), table, rows):
                    store.directory.write_joined(table, _with_runs_renamed(new, renamed))
                    added[table.name] += len(new)
    return added


def without_rows_of(paths: Iterable[Path], table: Table[Any], rows: pa.Table) -> pa.Table:
    """The rows that no sound file among `paths` holds. One column of one file is in memory at a time."""
    for path in paths:
        try:
            with path.open("rb") as file:
                held = pq.ParquetFile(file).read([table.identity])[table.identity]
        except UNREADABLE:
            continue
        known = pc.is_in(rows[table.identity], held.combine_chunks())
        if pc.any(known).as_py() and find_damage(table, path) is None:
            rows = rows.filter(pc.invert(known))
    return rows


def _groups(directory: Directory, table: Table[Any], paths: Sequence[Path]) -> Iterator[tuple[list[Path], pa.Table]]:
    """Reads the sound files among `paths`, about one full file's worth at a time, each batch once."""
    parts: dict[Path, pa.Table] = {}
    seen: set[str] = set()
    count = 0
    for path in paths:
        rows = _read(directory, table, path)
        if rows is not None:
            batches = set(pc.unique(rows[table.identity]).to_pylist())
            if repeated := batches & seen:
                rows = rows.filter(pc.invert(pc.is_in(rows[table.identity], pa.array(repeated))))
            parts[path], count = rows, count + len(rows)
            seen |= batches
        if parts and (fills_a_file(count) or path == paths[-1]):
            # Columns that a later release has added are carried along.
            yield list(parts), pa.concat_tables(parts.values(), promote_options="permissive")
            parts, seen, count = {}, set(), 0


def _read(directory: Directory, table: Table[Any], path: Path) -> pa.Table | None:
    try:
        with path.open("rb") as file:
            rows = pq.ParquetFile(file, page_checksum_verification=True).read(use_threads=False)
        rows.select([table.identity, *table.order]).validate(full=True)
    except UNREADABLE:
        directory.set_aside_if_damaged(table, path)  # or else another compaction has taken it
        return None
    return rows


def _clashing_runs(store: Store, source: Store) -> dict[str, str]:
    """New names for the source's runs that share a name, but not a starting time, with one of ours."""
    query = "SELECT run, epoch_us(started_at) AS started FROM runs"
    ours = {row["run"]: row["started"] for row in store.rows(query)}
    theirs = {row["run"]: row["started"] for row in source.rows(query)}
    return {run: f"{run}@{digest(start)[:6]}" for run, start in theirs.items() if ours.get(run, start) != start}


def _with_runs_renamed(rows: pa.Table, renamed: dict[str, str]) -> pa.Table:
    if not renamed or "run" not in rows.column_names:
        return rows
    runs = pa.array([renamed.get(run, run) for run in rows["run"].to_pylist()], pa.string())
    return rows.set_column(rows.column_names.index("run"), "run", runs)
