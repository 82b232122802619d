"""scripts/run.py, with a stand-in for the environment's Python that prints how it was called."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "scripts" / "run.py"


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    for folder in ("scripts", ".venv/bin"):
        (root / folder).mkdir(parents=True)
    shutil.copy(SCRIPT, root / "scripts")
    for name in ("pyproject.toml", ".venv/bin/pip"):
        (root / name).touch()
    (root / ".venv/bin/python").write_text('#!/bin/sh\necho "$@"\nexit "${STATUS:-0}"\n')
    (root / ".venv/bin/python").chmod(0o755)
    return root


def run(checkout, *words, **variables):
    command = [sys.executable, checkout / "scripts" / "run.py", *words]
    return subprocess.run(command, env=os.environ | {"TILEWRIGHT_VENV": ""} | variables, capture_output=True, text=True)


def test_it_installs_only_what_is_missing_and_keeps_stdout_for_the_command(checkout):
    first = run(checkout, "sql", "FROM best")
    assert ".[all]" in first.stderr and first.stdout == "-P -m tilewright sql FROM best\n"
    assert run(checkout, "best").stderr == ""
    assert ".[test]" in run(checkout, "test").stderr
    assert run(checkout, "best").stderr == ""

    (checkout / "pyproject.toml").write_text("# new requirements")
    assert ".[all]" in run(checkout, "best").stderr


def test_a_failed_installation_runs_nothing_and_is_tried_again(checkout):
    failed = run(checkout, "best", STATUS="1")

    assert (failed.returncode, failed.stdout) == (1, "") and "installation failed" in failed.stderr
    assert ".[all]" in run(checkout, "best").stderr
