"""DuckDB, in memory, over a store's files. Each query gets its own connection and its own list of files."""

import glob
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pyarrow as pa

from tilewright.kernels.errors import InputError
from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.storage.files import Directory
from tilewright.storage.tables import TABLES, Table

T = TypeVar("T")
Files = Mapping[Table[Any], Sequence[Path]]

_MISTAKES = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException, duckdb.PermissionException)


def read(
    directory: Directory, names: Iterable[str], action: Callable[[duckdb.DuckDBPyConnection], T], listed: bool = False
) -> T:
    """Runs `action` with the named views in place, and again if a file was compacted away.

    DuckDB verifies no checksums, so that is done first. `listed` makes the other views too, for `SHOW TABLES`.
    """
    views = _with_dependencies(names)
    tables = [table for table in TABLES if f"stored_{table.name}" in views]
    files = {table: _sound(directory, table, directory.files(table)) for table in tables}
    unread: Files = {table: [] for table in TABLES if listed}
    views = _with_dependencies(_views()) if listed else views
    with ExitStack() as cleanup:
        while True:
            try:
                return _interruptibly(partial(_with_views, action, {**unread, **files}, views))
            except _MISTAKES:
                raise
            except duckdb.Error:
                if all(os.path.lexists(path) for paths in files.values() for path in paths):
                    raise
            # Working on copies this time, a slow query cannot lose to one compaction after another.
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tilewright-")))
            files = {table: _sound(directory, table, directory.snapshot(table, folder)) for table in tables}


def _sound(directory: Directory, table: Table[Any], paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if directory.check(table, path)]


def fetch(directory: Directory, query: str, parameters: Sequence[Any] = ()) -> list[dict[str, Any]]:
    """The rows of one of our own queries."""

    def run(connection: duckdb.DuckDBPyConnection) -> list[dict[str, Any]]:
        result = connection.execute(query, parameters)
        columns = [column[0] for column in result.description]
        return [dict(zip(columns, row, strict=True)) for row in result.fetchall()]

    return read(directory, _sources(query), run)


def fetch_read_only(directory: Directory, query: str) -> pa.Table:
    """The result of a user's query, which can read the store and do nothing else."""

    # The connection's settings would still let COPY write into the store. `query` takes only a pure SELECT.
    statement = f"FROM query({_literal(query)})"
    words = set(re.findall(r"\w+", query.lower()))
    names = _views() if words & {"query", "query_table"} else words  # those two take names that are computed
    try:
        return read(directory, names, lambda connection: connection.sql(statement).to_arrow_table(), listed=True)
    except duckdb.Error as error:
        raise InputError(_explain(error)) from None


def view_script(directory: Directory) -> str:
    """SQL that makes the same views in any DuckDB. They follow the folders that hold files by now."""
    patterns = {
        table: [f"{glob.escape(str(directory.path / table.name))}/[!.]*.parquet"] if directory.files(table) else []
        for table in TABLES
    }
    return "SET TimeZone = 'UTC';\n\n" + _definitions(patterns, _with_dependencies(_views()))


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _interruptibly(action: Callable[[duckdb.DuckDBPyConnection], T]) -> T:
    """Runs `action` on a new connection, which downloads nothing and leaves nothing in the working directory.

    It runs in another thread: in the main one, DuckDB answers Ctrl-C late, and with an error of its own.
    """
    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
    }
    with (
        tempfile.TemporaryDirectory(prefix="tilewright-") as spill,  # only its owner can read it
        duckdb.connect(config=config | {"temp_directory": spill}) as connection,
        ThreadPoolExecutor(1) as pool,
    ):
        outcome = pool.submit(action, connection)
        try:
            while not outcome.done():
                wait([outcome], 0.1)  # a signal that lands on another thread does not end a wait
        finally:
            while not outcome.done():
                connection.interrupt()
                wait([outcome], 0.1)
    return outcome.result()


def _with_views(
    action: Callable[[duckdb.DuckDBPyConnection], T],
    files: Files,
    views: set[str],
    connection: duckdb.DuckDBPyConnection,
) -> T:
    """Runs `action` once the connection has the views, and can reach no other folders."""
    folders = {str(path.parent) for paths in files.values() for path in paths}
    connection.execute("SET allowed_directories = ?", [[*folders, *map(glob.escape, folders)]])
    with suppress(duckdb.InvalidInputException):  # in a notebook without ipywidgets it is off, and cannot be set
        connection.execute("SET enable_progress_bar = false")
    connection.execute(
        "SET TimeZone = 'UTC'; SET enable_external_access = false; SET lock_configuration = true;"
        + _definitions({table: [glob.escape(str(path)) for path in paths] for table, paths in files.items()}, views)
    )
    return action(connection)


def _explain(error: duckdb.Error) -> str:
    cause = " ".join(str(error).partition("\n\nLINE")[0].split())
    if "single SELECT" in cause or isinstance(error, duckdb.PermissionException):
        return f"SQL here only reads the store: give one SELECT, DESCRIBE, SUMMARIZE or SHOW ({cause})"
    if "Table with name" in cause:
        return f"{cause.partition('!')[0]}; the views are {', '.join(_views())}"
    return cause


@cache
def _views() -> dict[str, str]:
    """Each view's definition, by name, in the order of creation."""
    codes = ", ".join(f"({code.value}, {_literal(code.name)})" for code in MeasureErrorNo)
    text = f"CREATE VIEW errors AS\nSELECT * FROM (VALUES {codes}) codes(error_no, error);\n"
    cases = " ".join(f"WHEN {code.value} THEN {_literal(code.name)}" for code in MeasureErrorNo)
    text += Path(__file__).with_name("views.sql").read_text(encoding="utf-8")
    text = text.replace("$error_name", f"CASE error_no {cases} END")
    return {match[1]: match[0] for match in re.finditer(r"^CREATE VIEW (\w+) AS.*?;$", text, re.MULTILINE | re.DOTALL)}


def _sources(query: str) -> set[str]:
    return set(re.findall(r"(?:FROM|JOIN)\s+(\w+)", query))


def _with_dependencies(names: Iterable[str]) -> set[str]:
    """Only the views that a query needs are made, so that finding a winner never lists the trials."""
    needed = set(names)
    for name, definition in reversed(_views().items()):
        if name in needed:
            needed |= _sources(definition)
    return needed


def _definitions(patterns: Mapping[Table[Any], Sequence[str]], views: set[str]) -> str:
    statements = [
        f"CREATE VIEW stored_{table.name} AS\n{_rows_once(table, paths)};" for table, paths in patterns.items()
    ]
    return "\n\n".join(statements + [definition for name, definition in _views().items() if name in views]) + "\n"


def _rows_once(table: Table[Any], patterns: Sequence[str]) -> str:
    """A query for a table's rows. During a compaction a batch stands in two files, and is read from the first."""
    columns = {name: kind.sql for name, kind in table.columns.items()}
    if not patterns:
        return f"SELECT {', '.join(f'NULL::{kind} AS {name}' for name, kind in columns.items())} WHERE false"

    def scan(columns: Mapping[str, str]) -> str:
        # With the schema given, no file is opened before it is read, and columns that an old one lacks are NULL.
        schema = ", ".join(
            f"'{n}': {{name: '{n}', type: '{kind}', default_value: NULL}}" for n, kind in columns.items()
        )
        paths = ", ".join(map(_literal, patterns))
        return f"read_parquet([{paths}], hive_partitioning = false, schema = MAP {{{schema}}})"

    return (
        f"SELECT rows.* FROM {scan(columns)} rows\n"
        f"SEMI JOIN (SELECT {table.identity} AS id, min(filename) AS file "
        f"FROM {scan({table.identity: 'VARCHAR'})} GROUP BY id) first\n"
        f"ON rows.{table.identity} = first.id AND rows.filename = first.file"
    )
