"""The store on disk: a format marker, and per table a folder of Parquet files that appear whole and never change."""

import json
import os
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tilewright.kernels.errors import InputError
from tilewright.storage.tables import Table, digest

if TYPE_CHECKING:
    import pyarrow as pa

FORMAT = 1
MARKER = "format.json"
COMPACTED = "compacted-"
PARQUET_OPTIONS = {"compression": "zstd", "write_page_checksum": True}


class StoreWarning(UserWarning):
    """The store could not give all that was asked of it."""


class Directory:
    """The files of one store. Nothing is created before the first write, so a read-only store can be read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._damaged: set[Path] = set()
        if path.is_file():
            raise InputError(f"the store {path} is a file; name a directory")
        self._check_format()

    def files(self, table: Table[Any]) -> list[Path]:
        """The table's files, less those found damaged. Together they hold every row at least once."""
        names = self._names(table)
        # A listing that races a compaction may miss both the new file and those it replaces. The next one would show.
        while _compacted(again := self._names(table)) != _compacted(names):
            names = again
        return [path for name in names if (path := self.path / table.name / name) not in self._damaged]

    def write(self, table: Table[Any], rows: "pa.Table", slot: object = None) -> None:
        """Adds a file, named for `slot` or else for its rows. If that file is already there, the first write stands."""
        import pyarrow.parquet as pq

        content = [rows[table.identity][0].as_py(), rows[table.identity][-1].as_py(), len(rows)]
        path = self.path / table.name / f"{digest(content if slot is None else slot)}.parquet"
        while path.exists():
            if find_damage(table, path) is None:
                return
            path = path.with_stem(digest(path.stem))
        with self.creating(path) as file:
            pq.write_table(rows, file, **PARQUET_OPTIONS)

    @contextmanager
    def creating(self, path: Path) -> Iterator[BinaryIO]:
        """A file that takes its name only once it is whole and on the disk."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (self.path / MARKER).exists():
            with _atomically(self.path / MARKER) as marker:
                marker.write(json.dumps({"format": FORMAT}).encode() + b"\n")
        with _atomically(path) as file:
            yield file

    def set_aside_if_damaged(self, table: Table[Any], path: Path) -> bool:
        """Checks a file, and if it is damaged warns and leaves it out from now on. The file itself stays."""
        damage = find_damage(table, path)
        if damage is not None:
            self._damaged.add(path)
            message = f"skipping the damaged file {path}: {damage}. Restore it, or remove it to end this warning"
            warnings.warn(message, StoreWarning, stacklevel=2)
        return damage is not None

    def _names(self, table: Table[Any]) -> list[str]:
        try:
            names = os.listdir(self.path / table.name)
        except FileNotFoundError:
            return []
        return sorted(name for name in names if name.endswith(".parquet") and not name.startswith("."))

    def _check_format(self) -> None:
        marker = self.path / MARKER
        try:
            found = int(json.loads(marker.read_bytes())["format"])
        except FileNotFoundError:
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


def find_damage(table: Table[Any], path: Path) -> str | None:
    """Reads a whole file against its checksums, and says what is wrong with it. One that has gone is not damaged."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            parquet = pq.ParquetFile(file, page_checksum_verification=True)
            if not {table.identity, *table.order} <= set(parquet.schema_arrow.names):
                return f"it does not hold {table.name}"
            for batch in parquet.iter_batches(batch_size=4096, use_threads=False):
                batch.validate(full=True)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, pa.ArrowException) as error:
        return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
    return None


def _compacted(names: list[str]) -> list[str]:
    return [name for name in names if name.startswith(COMPACTED)]


@contextmanager
def _atomically(path: Path) -> Iterator[BinaryIO]:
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
