"""Writes the workloads that logs name as a suite, for `tilewright tune`."""

import csv
import io
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tilewright.kernels.errors import InputError
from tilewright.kernels.ops.specs import parse_spec
from tilewright.storage.importing.equivalents import constants_of

_MOST_THREADS = 4096  # that a suite may ask for


def suite_writer(path: Path) -> Callable[[Iterable[tuple[str, int | None]]], None]:
    """Checks the name at once, so that a mistake does not cost a long import."""
    render = {".toml": _toml, ".csv": _csv}.get(path.suffix.lower())
    if render is None:
        raise InputError(f"a suite is a .toml or .csv file, and {path} is neither")

    def write(workloads: Iterable[tuple[str, int | None]]) -> None:
        threads: dict[str, list[int]] = {}
        for spec, cores in workloads:
            threads.setdefault(spec, []).extend([cores] if cores and cores <= _MOST_THREADS else [])
        rows = [
            {"spec": spec, "constants": constants_of(spec), "threads": sorted(counts)}
            for spec, counts in threads.items()
        ]
        text = render([{key: value for key, value in row.items() if value} for row in rows]).encode()
        if path.exists() and path.read_bytes() != text:  # people edit their suites
            raise InputError(f"{path} exists and says something else; remove it, or name another file")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)

    return write


def _toml(rows: list[dict[str, Any]]) -> str:
    tables = ("".join(f"{key} = {json.dumps(value)}\n" for key, value in row.items()) for row in rows)
    return "\n".join(f"[[workloads]]\n{table}" for table in tables)


def _csv(rows: list[dict[str, Any]]) -> str:
    for place, row in enumerate(rows):
        spec = parse_spec(row.pop("spec"))
        lists = {key: " ".join(map(str, values)) for key, values in row.items()}
        rows[place] = {"op": spec.operator, **spec.parameters, **lists}
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
