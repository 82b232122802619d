"""Writes the workloads that logs name as a suite, for `tilewright tune`."""

import csv
import io
import json
from collections.abc import Callable, Iterable
from pathlib import Path

from tilewright.kernels.errors import InputError
from tilewright.kernels.ops.specs import parse_spec


def suite_writer(path: Path) -> Callable[[Iterable[str]], None]:
    """Checks the name at once, so that a mistake does not cost a long import."""
    render = {".toml": _toml, ".csv": _csv}.get(path.suffix.lower())
    if render is None:
        raise InputError(f"a suite is a .toml or .csv file, and {path} is neither")

    def write(specs: Iterable[str]) -> None:
        text = render(specs).encode()
        if path.exists() and path.read_bytes() != text:  # people edit their suites
            raise InputError(f"{path} exists and says something else; remove it, or name another file")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)

    return write


def _toml(specs: Iterable[str]) -> str:
    return "\n".join(f"[[workloads]]\nspec = {json.dumps(spec)}\n" for spec in specs)


def _csv(specs: Iterable[str]) -> str:
    rows = [{"op": spec.operator, **spec.parameters} for spec in map(parse_spec, specs)]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
