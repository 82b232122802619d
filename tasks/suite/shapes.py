"""Reads a CSV of shapes, as spreadsheets save it: an `op` column, and a column per parameter."""

import csv
import difflib
import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tilewright.kernels.errors import InputError
from tilewright.kernels.ops.catalog import OPERATORS
from tilewright.kernels.ops.specs import make_spec, parameters_of
from tilewright.tasks.suite.schema import SuiteRow, validated
from tilewright.tasks.suite.words import names_code

_ALIASES = {"operator": "op", "workload": "spec"}
_PARAMETERS = {name for operator in OPERATORS for name in parameters_of(operator)}
_COLUMNS = {"op", *SuiteRow.model_fields, *_PARAMETERS}
_MOST_COLUMNS = 256
_FRACTIONAL = {"eps", "weight"}
_NUMERIC = (_PARAMETERS - {"activation", "dtype"}) | {"weight", "trials"}
_BLANKS = {"", "-", "–", "—", "n/a", "na", "nan", "null"}
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")  # but not a spreadsheet's error, such as #REF!


def shape_rows(text: str, source: str) -> Iterator[tuple[str, Callable[[], SuiteRow]]]:
    """Each line's place, and what reads it. A bad line raises only then, so the lines after it can still be read."""
    lines = _table(text, source)
    number, cells = next(lines)
    header = _columns(cells, f"{source}, line {number}")
    for number, cells in lines:
        if any(cells) and not _COMMENT.match(cells[0]) and not _is_header(cells):
            yield f"{source}, line {number}", partial(_row, header, cells)


def _table(text: str, source: str) -> Iterator[tuple[int, list[str]]]:
    """The numbered lines from the header on, split at whichever separator the header uses."""
    for start, line in enumerate(text.splitlines()):
        for separator in ",;\t|":
            if _is_header([cell.strip().strip('"') for cell in line.split(separator)]):
                body = io.StringIO(text.split("\n", start)[-1])
                reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
                try:
                    yield from ((start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
                except csv.Error as error:
                    raise InputError(f"{source}, line {start + reader.line_num}: {error}; check its quotes") from None
                return
    raise InputError(f"{source} has no header line with an `op` column, such as op,m,n,k")


def _column(cell: str) -> str:
    return _ALIASES.get(cell.lower(), cell.lower())


def _is_header(cells: Sequence[str]) -> bool:
    names = set(map(_column, cells))
    return "spec" in names or ("op" in names and len(names) > 1)


def _columns(cells: Sequence[str], place: str) -> list[str]:
    """The header's names; empty for a column of the user's own, such as notes."""
    names = list(map(_column, cells))
    if (named := sum(map(bool, names))) > _MOST_COLUMNS:
        raise InputError(f"{place}: {named} columns are too many; a workload takes a line, and a parameter a column")
    for name in filter(None, names):
        if name in _COLUMNS:
            if names.count(name) > 1:
                raise InputError(f"{place}: the column {name!r} appears twice; keep one")
        elif close := _resembling(name, _COLUMNS - set(names)):
            # Skipping a misspelt `stride` would tune another kernel than the one meant.
            raise InputError(f"{place}: unknown column {name!r}; did you mean {close[0]!r}? If not, rename it")
        else:
            warnings.warn(f"{place}: ignoring the column {name!r}", stacklevel=1)
    return [name if name in _COLUMNS else "" for name in names]


def _resembling(name: str, columns: set[str]) -> list[str]:
    longer_forms = [column for column in sorted(columns) if len(column) > 2 and name.startswith(column)]
    return difflib.get_close_matches(name, columns, n=1, cutoff=0.75) or longer_forms


def _row(header: Sequence[str], line: Sequence[str]) -> SuiteRow:
    if any(line[len(header) :]):
        raise InputError(f"{len(line)} cells under {len(header)} columns; quote a cell that holds a comma")
    cells = {
        name: _plain_number(name, cell) if name in _NUMERIC else cell
        for name, cell in zip(header, line, strict=False)
        if name and cell.lower() not in _BLANKS
    }
    parameters = [(name, cell) for name, cell in cells.items() if name in _PARAMETERS]
    row = {name: cell for name, cell in cells.items() if name in SuiteRow.model_fields}
    if "spec" in row and (parameters or "op" in cells):
        raise InputError("give either a `spec`, or an `op` with its parameters")
    # Spreadsheets come from other people and programs, and nobody expects opening one to run anything.
    spec = row.get("spec", "")
    if code := spec if names_code(spec) else row.get("space"):
        raise InputError(f"{code!r} names code, and a CSV holds only specs and models: name it in a TOML suite")
    if "spec" not in row:
        if "op" not in cells:
            raise InputError("the `op` cell is empty")
        row["spec"] = str(make_spec(cells["op"], parameters))
    return validated(SuiteRow, row)


def _plain_number(column: str, cell: str) -> str:
    """Undoes a spreadsheet's thousands separators and decimal comma, unless the cell could mean two numbers."""
    cell = re.sub(r"(?<=\d)[\s'’](?=\d{3}(?!\d))", "", cell)
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
        fraction, whole = cell.replace(",", "."), re.sub(r"\D", "", cell)
        # Nobody shows an extent with three decimal commas, but a program may write it with three decimal points.
        if column in _FRACTIONAL or cell.endswith(".000"):
            small = f"{fraction}0" if column in _FRACTIONAL else f"{float(fraction):g}"
            raise InputError(f"{column}: {cell!r} could be {float(fraction):g} or {whole}; write {whole} or {small}")
        return whole
    if grouped := re.fullmatch(r"([1-9]\d{0,2}([.,])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?", cell):
        return re.sub(r"\D", "", grouped[1]) + (f".{grouped[3]}" if grouped[3] else "")
    return re.sub(r"^(\d+),(\d+(?:[eE][-+]?\d+)?)$", r"\1.\2", cell)
