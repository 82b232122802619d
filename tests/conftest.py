import os
import shutil

import pytest


@pytest.fixture(autouse=True)
def private_default_store(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_STORE", str(tmp_path_factory.mktemp("default") / "store"))


@pytest.fixture(scope="session", autouse=True)
def private_timing_lock(tmp_path_factory):
    """Tests assert no speeds, so they need not wait for each other, or for a tuning run on the same machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_TIMING_LOCK", str(tmp_path_factory.mktemp("lock") / "timing"))
        yield


@pytest.fixture(scope="session")
def program():
    """Finds an outside program. A missing one skips the test, except in CI, which installs them all."""

    def find(*names):
        path = next(filter(None, map(shutil.which, names)), None)
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
        return path

    return find


@pytest.fixture(scope="session", autouse=True)
def private_prefect(tmp_path_factory):
    """No test may find, or write to, the developer's own Prefect server and database."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PREFECT_")]:
            patch.delenv(name)
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect")))
        patch.setenv("DO_NOT_TRACK", "1")
        yield
