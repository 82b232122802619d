"""Prints query results, for people or for programs."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_CELL = 100
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def print_result(result: "pa.Table", style: str) -> None:
    {"table": print_table, "csv": _print_csv, "json": _print_json}[style](result.column_names, _rows(result))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Aligned columns, a line to a row however narrow the terminal, so that `grep` and `less -S` work."""
    from rich.cells import cell_len

    values = list(rows)
    numeric = [all(isinstance(row[i], int | float | Decimal | None) for row in values) for i in range(len(columns))]
    lines = [list(map(_cell, row)) for row in (columns, *values)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (gap + cell if right else cell + gap for cell, gap, right in zip(line, gaps, numeric, strict=True))
        print("  ".join(cells).rstrip())


def _rows(result: "pa.Table") -> Iterator[tuple[Any, ...]]:
    for batch in result.to_batches(max_chunksize=4096):
        yield from zip(*map(_values, batch.columns), strict=True)


def _values(column: "pa.Array") -> list[Any]:
    try:
        return list(column.to_pylist())
    except (OverflowError, ValueError):  # a time beyond Python's range or precision
        return list(column.cast("string").to_pylist())


def _cell(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case float():
            return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
        case datetime():
            return f"{value:%Y-%m-%d %H:%M:%S}"
    text = f"[{', '.join(map(_cell, value))}]" if isinstance(value, list) else str(value)
    text = text if len(text) <= _MAX_CELL else f"{text[: _MAX_CELL - 3]}..."
    return "".join(letter if letter.isprintable() else " " for letter in text)  # a name must not steer the terminal


def _print_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    writer.writerows(map(_csv_cell, row) for row in rows)


def _csv_cell(value: object) -> object:
    if isinstance(value, str):  # a leading quote keeps a spreadsheet from running `=1+1`
        return f"'{value}" if value.startswith(_FORMULA_STARTS) and not _is_number(value) else value
    plain = _plain(value)
    return json.dumps(plain) if isinstance(plain, bool | list | dict) else plain


def _is_number(text: str) -> bool:
    return text[1:].replace(".", "", 1).isdecimal()


def _print_json(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print("[", end="")
    for number, row in enumerate(rows):
        print(",\n" if number else "", json.dumps(_plain(dict(zip(columns, row, strict=True)))), sep="", end="")
    print("]")


def _plain(value: object) -> object:
    """The value as JSON can hold it."""
    match value:
        case None | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else None
        case Decimal():
            return int(value) if value == int(value) else float(value)
        case date() | time():
            return value.isoformat()
        case dict():
            return {name: _plain(each) for name, each in value.items()}
        case list() | tuple():
            return [_plain(each) for each in value]
    return str(value)
