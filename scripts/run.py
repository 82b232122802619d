#!/usr/bin/env python3
"""Runs Tilewright from a checkout, and first installs what that needs into a virtual environment.

  python3 scripts/run.py COMMAND ...    any command of `tilewright`, such as tune or sql
  python3 scripts/run.py test [...]     the tests, in parallel; further arguments go to pytest
  python3 scripts/run.py lint           the linter, the format, type and layer checks, and the manual's links
  python3 scripts/run.py docs [...]     serves the manual as a site; further arguments go to `mkdocs serve`

The environment is .venv in the checkout, or the folder that TILEWRIGHT_VENV names.
"""

# Any Python 3 must be able to parse this file, so that an old one gets the message below.
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = Path(os.environ.get("TILEWRIGHT_VENV") or ROOT / ".venv").resolve()
PYTHON = str(VENV / "bin" / "python")
OLDEST_PYTHON = (3, 11)
EXTRAS = ("all", "test", "dev")  # each includes those before it
LINTERS = ("ruff check", "ruff format --check", "mypy", "lint-imports", "mkdocs build --strict")


def install(extra):
    """Does nothing if the environment already has this extra, for this checkout and its present requirements."""
    stamp = VENV / "tilewright-installed"
    state = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    sufficient = [f"{state} {name}" for name in EXTRAS[EXTRAS.index(extra) :]]
    if os.path.exists(PYTHON) and stamp.exists() and stamp.read_text() in sufficient:
        return
    print(f"Installing Tilewright into {VENV}. The first time, this takes a few minutes.", file=sys.stderr)
    if not os.path.exists(PYTHON):
        if sys.version_info < OLDEST_PYTHON:
            sys.exit(
                "Tilewright needs Python {}.{} or later, and this is {}.{}".format(*OLDEST_PYTHON, *sys.version_info)
            )
        set_up(sys.executable, "-m", "venv", str(VENV))
    if not (VENV / "bin" / "pip").exists():  # made by uv, or cut short
        set_up(PYTHON, "-m", "ensurepip", "--default-pip")
    set_up(PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", f".[{extra}]")
    stamp.write_text(sufficient[0])


def set_up(*command):
    if subprocess.call(command, cwd=ROOT, stdout=sys.stderr):  # stdout is kept for the command's results
        sys.exit(f"The installation failed, for the reason above, at: {' '.join(command)}")


def lint():
    failed = []
    for linter in LINTERS:
        print(f"$ {linter}", flush=True)
        if subprocess.call(linter.split(), cwd=ROOT):
            failed.append(linter)
    return f"Failed: {', '.join(failed)}" if failed else 0


def main(words):
    if not words or words[0] in ("-h", "--help"):
        print(__doc__)
        return 0
    if sys.platform == "win32":
        return "Tilewright does not run on Windows itself: use it inside WSL (wsl --install)"
    install({"test": "test", "lint": "dev", "docs": "dev"}.get(words[0], "all"))
    os.environ["PATH"] = os.pathsep.join([str(VENV / "bin"), *os.get_exec_path()])
    if words[0] == "lint":
        return lint()
    if words[0] == "docs":
        os.chdir(ROOT)
        os.execv(PYTHON, [PYTHON, "-P", "-m", "mkdocs", "serve", *words[1:]])
    if words[0] == "test":
        os.chdir(ROOT)
        os.execv(PYTHON, [PYTHON, "-P", "-m", "pytest", "-n", "auto", "--dist", "loadgroup", *words[1:]])
    os.execv(PYTHON, [PYTHON, "-P", "-m", "tilewright", *words])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
