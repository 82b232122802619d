import os
import shutil

import pytest


@pytest.fixture(autouse=True)
def private_default_store(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_STORE", str(tmp_path_factory.mktemp("default") / "store"))


@pytest.fixture(scope="session")
def program():
    """Finds an outside program. A missing one skips the test, except in CI, which installs them all."""

    def find(*names):
        path = next(filter(None, map(shutil.which, names)), None)
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
        return path

    return find
