"""Prefect's settings as we want them. They must be in place before Prefect is imported, so this module does not."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

HEARTBEAT_SECONDS = 30
TAG = "tilewright"  # on our deployments, and so on their runs
NIGHT_ENDED = "tilewright.night.ended"  # an event

_DEFAULTS = {
    # Nothing leaves the machine.
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    # The terminal shows our progress; the server keeps a flow's own lines and failures, but no line per task.
    "PREFECT_LOGGING_LEVEL": "WARNING",
    "PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_LOGGERS_PREFECT_FLOW_RUNS_LEVEL": "INFO",
}


def prepare_environment(**defaults: str) -> None:
    """Sets what the user has not. A program that imported Prefect before us keeps its own configuration."""
    if "prefect" in sys.modules:
        return
    for name, value in (_DEFAULTS | defaults).items():
        os.environ.setdefault(name, value)
    if not _is_writable(home := prefect_home()):
        os.environ.setdefault("PREFECT_PROFILES_PATH", str(home / "profiles.toml"))
        os.environ["PREFECT_HOME"] = tempfile.mkdtemp(prefix="tilewright-prefect-")
        atexit.register(shutil.rmtree, os.environ["PREFECT_HOME"], ignore_errors=True)


def prefect_home() -> Path:
    return Path(os.path.expanduser(os.environ.get("PREFECT_HOME", "~/.prefect")))


def may_name_a_server() -> bool:
    """False where Prefect surely has no server configured. Asking Prefect itself takes two seconds of imports."""
    files = [os.environ.get("PREFECT_PROFILES_PATH", prefect_home() / "profiles.toml"), "prefect.toml"]
    return "prefect" in sys.modules or bool(os.environ.get("PREFECT_API_URL")) or any(map(os.path.exists, files))


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
