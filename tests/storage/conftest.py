import shutil

import pytest

from tests.storage.write_fixture import FORMAT_1
from tilewright.cli import main
from tilewright.storage.store import Store


@pytest.fixture
def store(tmp_path):
    """On a path with everything that SQL, globs and Hive partitioning could take for syntax."""
    return Store(tmp_path / 'it\'s [a] "störe" *' / "run=1")


@pytest.fixture
def tuned(store):
    """The store, holding the real runs of the format 1 fixture."""
    shutil.copytree(FORMAT_1, store.path)
    return store


@pytest.fixture
def command(store, capsys):
    """Runs a command on the store, and returns its status, stdout and stderr."""

    def run(*words):
        status = main([*map(str, words), "--store", str(store.path)])
        return (status, *capsys.readouterr())

    return run
