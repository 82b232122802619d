"""The cache of machine code. It lies outside the store, belongs to one user, and may be deleted at any time."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

from platformdirs import user_cache_path

from tilewright import kernels
from tilewright.kernels.codegen.llvm import llvm_version

VARIABLE = "TILEWRIGHT_CACHE"
LIMIT = 256 << 20  # bytes; a kernel takes some tens of kilobytes
_ENTRY = re.compile(r"[0-9a-f]{64}\.code(\.\w+\.tmp)?")  # the folder may hold other files, which are never touched
_SEAL_BYTES = hashlib.sha256().digest_size


class CodeCache:
    """A file for each entry: a digest of its key and content, then the content. No failure to read or write shows."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def configured(cls) -> Self | None:
        """None if it is turned off."""
        setting = os.environ.get(VARIABLE, "").strip()
        if setting.lower() == "off":
            return None
        return cls(Path(setting).expanduser() if setting else user_cache_path("tilewright") / "code")

    def read(self, key: str) -> bytes | None:
        """Takes only a file that nobody else could have written, since its content will be run."""
        path = self._file(key)
        with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return None
            seal, content = file.read(_SEAL_BYTES), file.read()
            if content and seal == _seal(key, content):
                with suppress(OSError):  # a cache that cannot be written still serves
                    os.utime(path)
                return content
        return None

    def write(self, key: str, content: bytes) -> None:
        with suppress(OSError):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, unfinished = tempfile.mkstemp(".tmp", f"{key}.code.", self.path)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_seal(key, content) + content)
                os.replace(unfinished, self._file(key))
            finally:
                Path(unfinished).unlink(missing_ok=True)

    def entries(self) -> dict[Path, int]:
        """Each one's bytes on disk, the least recently used first."""
        found = {}
        with suppress(OSError):
            for path in (path for path in self.path.iterdir() if _ENTRY.fullmatch(path.name)):
                with suppress(FileNotFoundError):
                    found[path] = path.lstat()
        return {path: found[path].st_size for path in sorted(found, key=lambda path: found[path].st_mtime_ns)}

    def trim(self, limit: int) -> None:
        entries = self.entries()
        total = sum(entries.values())
        for path, size in entries.items():
            if total <= limit and limit:
                return
            with suppress(OSError):
                path.unlink(missing_ok=True)
                total -= size

    def _file(self, key: str) -> Path:
        return self.path / f"{key}.code"


def cache_key(*parts: str) -> str:
    """For what this very compiler makes of `parts`."""
    return _digest(part.encode(errors="surrogatepass") for part in (_compiler(), *parts)).hex()


@cache
def _compiler() -> str:
    """Its source, since a version number would miss a checkout that was changed."""
    files = sorted(path for path in Path(kernels.__file__).parent.rglob("*") if path.suffix in (".py", ".ll"))
    return f"{llvm_version()} {_digest(path.read_bytes() for path in files).hex()}"


def _seal(key: str, content: bytes) -> bytes:
    return _digest([key.encode(), content])


def _digest(parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
