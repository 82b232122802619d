"""Prints query results, for people or for programs."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from itertools import chain
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_CELL = 100
# Where a spreadsheet would see a formula: at the start, or as a whole cell once it has split the text at ; or a tab.
_FORMULA = re.compile(r"""^(?![+-]\d*\.?\d+\Z)(?=\s*[=+\-@]|[\t\r])|(?<=[;\t])(?=[=+\-@][^;\t]*[;\t"])""")
_SEPARATORS = re.compile(r'[,;|"\t\r\n]| [=+\-@]')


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
    return printable(text)


def printable(text: str) -> str:
    """A name must not steer the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _print_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in chain([columns], rows):
        print(",".join(map(_csv_cell, row)) or '""')


def _csv_cell(value: object) -> str:
    """Python's writer quotes for one separator, and a spreadsheet splits at others too."""
    plain = _FORMULA.sub("'", value) if isinstance(value, str) else _plain(value)
    text = "" if plain is None else plain if isinstance(plain, str) else json.dumps(plain)
    return '"' + text.replace('"', '""') + '"' if _SEPARATORS.search(text) else text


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
