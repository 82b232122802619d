"""The store on disk: a format marker, and per table a folder of Parquet files that appear whole and never change."""

import json
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tilewright.kernels.errors import InputError
from tilewright.storage.tables import Table, digest

FORMAT = 1
MARKER = "format.json"
FULL_ROWS = 50_000  # a file of this many rows is never rewritten, which bounds a compaction's time and memory
UNREADABLE = (OSError, ValueError, KeyError, pa.ArrowException)
_JOINED, _FULL = "joined-", "-full"


class StoreWarning(UserWarning):
    """The store could not give all that was asked of it."""


class Directory:
    """The files of one store. Nothing is created before the first write, so a read-only store can be read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged: set[Path] = set()
        if path.is_file():
            raise InputError(f"the store {path} is a file; name a directory")
        self._check_format()

    def files(self, table: Table[Any]) -> list[Path]:
        """The table's files, less those found damaged. Together they hold every row at least once."""
        names = self._names(table)
        # A listing that races a compaction may miss both the new file and those it replaces. The next one would show.
        while _joined(again := self._names(table)) != _joined(names):
            names = again
        return [path for name in names if (path := self.path / table.name / name) not in self.damaged]

    def snapshot(self, table: Table[Any], folder: Path) -> list[Path]:
        """Files that no compaction can take away: the full ones, and copies in `folder` of the others."""
        kept: dict[Path, Path] = {}
        while True:
            try:
                for path in self.files(table):
                    if path not in kept:
                        copy = folder / f"{table.name}-{path.name}"
                        kept[path] = path if is_full(path) else shutil.copyfile(path, copy)
                return list(kept.values())
            except FileNotFoundError:
                if os.path.lexists(path):  # otherwise its rows are in a file that the next listing shows
                    raise

    def write(self, table: Table[Any], rows: pa.Table, slot: object = None) -> None:
        """Adds a file, named for `slot` or else for its rows. If that file is already there, the first write stands."""
        content = [rows[table.identity][0].as_py(), rows[table.identity][-1].as_py(), len(rows)]
        name = digest(content if slot is None else slot)
        while (path := self._path(table, name, len(rows))).exists():
            if find_damage(table, path) is None:
                return
            name = digest(name)
        self._create(path, rows)

    def write_joined(self, table: Table[Any], rows: pa.Table) -> None:
        """Adds a file with the rows of several others, sorted so that a look-up can skip most of it."""
        ordered = rows.sort_by([(column, "ascending") for column in table.order])
        self._create(self._path(table, f"{_JOINED}{uuid.uuid4().hex}", len(rows)), ordered)

    def require_store(self) -> None:
        if not (self.path / MARKER).exists():
            raise InputError(f"{self.path} is not a store: it has no {MARKER}; check the path")

    def require_writable(self) -> None:
        nearest = next(folder for folder in (self.path, *self.path.parents) if os.path.exists(folder))
        if not nearest.is_dir():
            raise InputError(f"cannot write to the store {self.path}: {nearest} is a file; name another store")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"cannot write to the store {self.path}: make {nearest} writable, or name another store")

    def set_aside_if_damaged(self, table: Table[Any], path: Path) -> bool:
        """Checks a file, and if it is damaged warns and leaves it out from now on. The file itself stays."""
        damage = find_damage(table, path)
        if damage is not None:
            self.damaged.add(path)
            message = f"skipping the damaged file {path}: {damage}. Restore it, or remove it to end this warning"
            warnings.warn(message, StoreWarning, stacklevel=2)
        return damage is not None

    def _path(self, table: Table[Any], name: str, rows: int) -> Path:
        return self.path / table.name / f"{name}{_FULL if fills_a_file(rows) else ''}.parquet"

    def _create(self, path: Path, rows: pa.Table) -> None:
        self.require_writable()
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (self.path / MARKER).exists():
            with atomically(self.path / MARKER) as marker:
                marker.write(json.dumps({"format": FORMAT}).encode() + b"\n")
        with atomically(path) as file:
            pq.write_table(rows, file, row_group_size=4096, compression="zstd", write_page_checksum=True)

    def _names(self, table: Table[Any]) -> list[str]:
        try:
            names = os.listdir(self.path / table.name)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(name for name in names if name.endswith(".parquet") and not name.startswith("."))

    def _check_format(self) -> None:
        marker = self.path / MARKER
        try:
            found = int(json.loads(marker.read_bytes())["format"])
        except (FileNotFoundError, NotADirectoryError):
            return
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f'{marker} is damaged; for a store of this release it holds {{"format": {FORMAT}}}'
            ) from None
        if found > FORMAT:
            raise InputError(
                f"the store {self.path} has format {found}, and this release reads up to format {FORMAT}; "
                "upgrade Tilewright"
            )


def fills_a_file(rows: int) -> bool:
    return rows >= FULL_ROWS


def is_full(path: Path) -> bool:
    return path.stem.endswith(_FULL)


def find_damage(table: Table[Any], path: Path) -> str | None:
    """Reads a whole file against its checksums, and says what is wrong with it. One that has gone is not damaged."""
    try:
        with path.open("rb") as file:
            parquet = pq.ParquetFile(file, page_checksum_verification=True)
            if not {table.identity, *table.order} <= set(parquet.schema_arrow.names):
                return f"it does not hold {table.name}"
            for batch in parquet.iter_batches(batch_size=4096, use_threads=False):
                batch.validate(full=True)
    except FileNotFoundError:
        return "it is a link to nothing" if path.is_symlink() else None
    except UNREADABLE as error:
        return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
    return None


def _joined(names: list[str]) -> list[str]:
    return [name for name in names if name.startswith(_JOINED)]


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that takes its name only once it is whole and on the disk."""
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex[:12]}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    with suppress(OSError):  # Windows and some network disks cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
