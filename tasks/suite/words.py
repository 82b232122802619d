"""What one WORKLOAD word means, on the command line or in a suite."""

import re
from collections.abc import Sequence
from pathlib import Path

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.ops.catalog import OPERATORS
from tilewright.kernels.ops.specs import workload as workload_of_spec
from tilewright.tasks.user_code import blamed_on, load_object


def is_suite(word: str) -> bool:
    return word.lower().endswith((".toml", ".csv", ".tsv"))


def names_operator(word: str) -> bool:
    """Whether the word begins as a spec does."""
    return re.split(r"[:\s]", word.strip().lower())[0] in OPERATORS


def workload_of(word: str, folder: Path = Path(), constants: Sequence[str] = ()) -> Workload:
    """The workload of a spec, of `file.py:name` or `module:name`, or of a workload's own JSON."""
    word = word.strip()
    source, _, name = (part.strip() for part in word.rpartition(":"))
    if word.startswith("{"):
        workload = Workload.from_json(word)
    elif source and name.isidentifier() and not names_operator(word):
        workload = _workload_object(word, source, folder)
    elif word.endswith(".py"):
        raise InputError(f"say which workload of that file: {word}:NAME")
    elif "=" not in word and Path(word).suffix:
        raise InputError(
            f"{word} is not a workload: give a spec, file.py:name, module:name, a .toml or .csv suite or an .onnx model"
        )
    else:
        workload = workload_of_spec(word)
    return workload.with_constants(*constants) if constants else workload


def _workload_object(word: str, source: str, folder: Path) -> Workload:
    found = load_object(word, folder)
    if callable(found) and not isinstance(found, Workload):
        with blamed_on(source):
            found = found()
    if not isinstance(found, Workload):
        raise InputError(f"{word} must be a Workload or a function that returns one, not {type(found).__name__}")
    return found
