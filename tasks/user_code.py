"""Finds the Python object that `file.py:name` or `module:name` stands for."""

import difflib
import importlib
import os
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilewright.kernels.errors import InputError


def load_object(reference: str, folder: Path = Path()) -> object:
    """Runs the file or imports the module, which may lie in `folder`, and returns the named object."""
    source, _, name = (part.strip() for part in reference.rpartition(":"))
    if not source or not name.isidentifier():
        raise InputError(f"{reference!r} does not name an object: write file.py:name or module:name")
    if source.endswith(".py"):
        path = folder / os.path.expanduser(source)
        if not os.path.isfile(path):
            raise InputError(f"there is no file {path}")
        with _importing_from(path.parent), blamed_on(source):
            names = runpy.run_path(str(path), run_name=path.stem)
    else:
        with _importing_from(folder), blamed_on(source):
            names = vars(importlib.import_module(source))
    if name not in names:
        close = difflib.get_close_matches(name, names, n=1)
        raise InputError(f"{source} defines no {name!r}" + "".join(f"; did you mean {other!r}?" for other in close))
    return names[name]


@contextmanager
def blamed_on(source: str) -> Iterator[None]:
    """Reports an error in the user's code as bad input, with the line of theirs that was running."""
    try:
        yield
    except (Exception, SystemExit) as error:
        file_name = Path(source).name if source.endswith(".py") else f"{source.rpartition('.')[2]}.py"
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(file_name)]
        place = f"{source}, line {frames[-1].lineno}" if frames else source
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{place}: {kind}{error}") from error


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Lets the user's code import its neighbours, as it could when run as a script."""
    entry = str(folder.resolve())
    sys.path.append(entry)  # last, so that a folder of theirs named like a library hides nothing
    try:
        yield
    finally:
        sys.path.remove(entry)


def anchored(reference: str, folder: Path = Path()) -> str:
    """The same reference, made independent of the working directory if it names a file."""
    source, _, name = reference.rpartition(":")
    if not source.strip().endswith(".py"):
        return reference
    return f"{(folder / os.path.expanduser(source.strip())).absolute()}:{name}"
