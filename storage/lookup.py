"""Finds a workload's winners with Arrow alone. Starting DuckDB would take as long as all the rest of `tw.load`.

`winners` must agree with the view `best`, and a test holds the two together.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from tilewright.storage.files import UNREADABLE, Directory
from tilewright.storage.records import Champion, task_identity
from tilewright.storage.tables import CHAMPIONS, PINS, Table

Row = dict[str, Any]


def winners(directory: Directory, workload_key: str) -> list[tuple[Champion, bool]]:
    """The champion of each of a workload's tasks, and whether it is pinned."""
    pins = {task_identity(row): row["fingerprint"] for row in sorted(scan(directory, PINS, workload_key), key=_age)}

    def is_pinned(row: Row) -> bool:
        return bool(pins.get(task_identity(row)) == row["fingerprint"])

    rows = sorted(scan(directory, CHAMPIONS, workload_key), key=lambda row: (is_pinned(row), _age(row)))
    return [(CHAMPIONS.decode(row), is_pinned(row)) for row in {task_identity(row): row for row in rows}.values()]


def scan(directory: Directory, table: Table[Any], workload_key: str | None = None) -> list[Row]:
    """A table's rows, or those of one workload. During a compaction some may come twice."""
    rows: list[Row] = []
    seen: set[Path] = set()
    while paths := [path for path in directory.files(table) if path not in seen]:
        seen.update(paths)
        for path in paths:
            try:
                rows += list(_read(table, path, workload_key))
            except UNREADABLE:
                directory.set_aside_if_damaged(table, path)  # or else it was compacted, as the next listing shows
    return rows


def _read(table: Table[Any], path: Path, workload_key: str | None) -> Iterator[Row]:
    with path.open("rb") as file:
        parquet = pq.ParquetFile(file, page_checksum_verification=True)
        column = table.identity if workload_key is None else "workload_key"
        for group in range(parquet.num_row_groups):
            keys = parquet.read_row_group(group, [column], use_threads=False)[column].to_pylist()
            if wanted := [position for position, key in enumerate(keys) if workload_key in (None, key)]:
                rows = parquet.read_row_group(group, use_threads=False)
                span = rows.slice(wanted[0], wanted[-1] + 1 - wanted[0]).to_pylist()  # compaction has put them together
                yield from (span[position - wanted[0]] for position in wanted)


def _age(row: Row) -> tuple[int, str]:
    return row["revision"], row["batch"]
