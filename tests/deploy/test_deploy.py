"""The files that operators copy name real flows, commands, flags and settings."""

import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from tilewright.cli import build_parser
from tilewright.tasks.suite.suite import read_suite

DEPLOY = Path(__file__).parents[2] / "deploy"
UNITS = {path.name: path.read_text().replace("\\\n", " ") for path in sorted(DEPLOY.glob("systemd/*.service"))}
POOL = yaml.safe_load((DEPLOY / "prefect.yaml").read_text())


def parse_tilewright(words):
    build_parser(words[0]).parse_args(words[1:])


def parse_dask(words):
    from distributed.cli.dask_scheduler import main

    assert words[0] == "scheduler"
    assert set(filter(re.compile("--").match, words)) <= {
        flag for option in main.params for flag in option.opts + option.secondary_opts
    }


@pytest.mark.parametrize("unit", UNITS)
def test_a_unit_starts_a_real_command_and_outlives_a_candidate_that_runs_out_of_memory(unit):
    program, *words = shlex.split(re.search("^ExecStart=(.*)", UNITS[unit], re.MULTILINE)[1])

    {"tilewright": parse_tilewright, "dask": parse_dask}[Path(program).name](
        [word for word in words if word != "$WORKER_FLAGS"]
    )
    assert program.endswith("dask") or "\nOOMPolicy=continue\n" in UNITS[unit]


@pytest.mark.parametrize("deployment", POOL["deployments"], ids=lambda deployment: deployment["entrypoint"])
def test_a_deployment_names_a_flow_and_its_parameters(deployment):
    module, _, name = deployment["entrypoint"].rpartition(".")
    flow = getattr(import_module(module), name)
    asked_in_the_form = {"workloads": []} if name == "tune" else {}

    assert set(deployment["parameters"]) <= set(flow.parameters.properties)
    flow.validate_parameters(deployment["parameters"] | asked_in_the_form)


def test_the_work_pool_keeps_the_example_suites_schedule():
    settings = read_suite(DEPLOY / "suite.toml").settings

    assert POOL["deployments"][0]["schedules"] == [{"cron": settings.cron, "timezone": settings.timezone}]


def test_prefect_knows_every_setting():
    from prefect.settings import Settings
    from prefect.settings.legacy import _get_valid_setting_names

    sources = [*DEPLOY.glob("*.yaml"), *DEPLOY.glob("systemd/*"), *DEPLOY.parent.glob("flows/*.py")]
    named = {name for path in sources for name in re.findall(r"\bPREFECT_[A-Z]\w+", path.read_text())}
    of_loggers = {name for name in named if re.match("PREFECT_LOGGING_(LOGGERS|HANDLERS)_", name)}

    assert named - of_loggers - _get_valid_setting_names(Settings) == set()
