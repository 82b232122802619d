import pytest

from tilewright.cli import main
from tilewright.storage.store import Store


@pytest.fixture
def store(tmp_path):
    """On a path with everything that SQL, globs and Hive partitioning could take for syntax."""
    return Store(tmp_path / 'it\'s [a] "störe" *' / "run=1")


@pytest.fixture
def command(store, capsys):
    """Runs a command on the store, and returns its status, stdout and stderr."""

    def run(*words):
        status = main([*map(str, words), "--store", str(store.path)])
        return (status, *capsys.readouterr())

    return run
