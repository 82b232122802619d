"""Reads a suite file's text, whatever encoding its editor chose."""

from pathlib import Path

from charset_normalizer import from_bytes

from tilewright.kernels.errors import InputError

MAX_BYTES = 4 << 20  # some 50,000 rows


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the {MAX_BYTES >> 20} MiB that a suite may have: split it")
    text = from_bytes(data, cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"], threshold=1.0).best()
    if text is None:
        raise InputError(f"{path} is not a text file: save it as UTF-8")
    return "\n".join(str(text).splitlines())
