"""Everything that needs a Prefect server. One takes long to start, so these tests share it, and overlap their waits."""

import json
import os
import signal
import sqlite3
from contextlib import ExitStack, closing
from types import SimpleNamespace
from urllib.parse import urljoin

import pytest

from tests.flows.processes import PATIENCE, Api, eventually, finished, rows, started, tilewright, trials_of
from tilewright.cli import main
from tilewright.flows.environment import NIGHT_ENDED

pytestmark = pytest.mark.xdist_group("prefect")

MATMUL, SOFTMAX = "matmul:m=24,n=40,k=16", "softmax:rows=8,cols=48"
SUITE = f"""
name = "team"
cron = "* * * * *"
timezone = "Asia/Kolkata"
trials = 6
threads = 1
store = "store"
report = "out/report.html"

[[workloads]]
spec = "{SOFTMAX}"

[[workloads]]
spec = "{MATMUL}"
space = "tiles.py:tiles"
"""
TILES = """
from pathlib import Path


def tiles(sch):
    widths = [int(word) for word in (Path(__file__).parent / "widths.txt").read_text().split()]
    _, j, _ = sch.get_loops(sch.get_block(sch.mod.outputs[0].name))
    sch.split(j, [None, sch.choose("width", widths)])
"""
USERS_FLOW = f"""
import tilewright as tw
from prefect import flow


@flow(name="release", flow_run_name="the-release")
def release():
    return tw.tune(tw.workload("{MATMUL}"), trials=2, threads=1, run="inner").trials


print(release())
"""
NO_NETWORK = """
import pathlib, socket


def look_up(host, *arguments, really=socket.getaddrinfo, **options):
    if host not in (None, "127.0.0.1", b"127.0.0.1"):
        pathlib.Path(__file__).with_name("asked").write_text(repr(host))
        raise socket.gaierror("there is no network")
    return really(host, *arguments, **options)


socket.getaddrinfo = look_up
"""


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """On PYTHONPATH, this folder lets a process reach only loopback. A host that one asks for is noted in `asked`."""
    folder = tmp_path_factory.mktemp("offline")
    (folder / "sitecustomize.py").write_text(NO_NETWORK)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory, offline):
    """Without DO_NOT_TRACK, which the product must set for itself."""
    kept = {name: value for name, value in os.environ.items() if not name.upper().endswith(("_PROXY", "DO_NOT_TRACK"))}
    return kept | {"PREFECT_HOME": str(tmp_path_factory.mktemp("home") / "prefect"), "PYTHONPATH": str(offline)}


@pytest.fixture(scope="module")
def served(tmp_path_factory, environment):
    """`tilewright serve` on a suite that is due every minute, and whose second workload lacks a file."""
    folder = tmp_path_factory.mktemp("served")
    (folder / "suite.toml").write_text(SUITE)
    (folder / "tiles.py").write_text(TILES)
    env = environment | {"PREFECT_RUNNER_POLL_FREQUENCY": "1", "TILEWRIGHT_STORE": str(folder / "store")}
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        process = stack.enter_context(tilewright("serve", folder / "suite.toml", "--port", 0, env=env, stderr=log))
        facts = {line[:10].strip(): line[10:].strip() for line in (process.stdout.readline() for _ in range(6))}
        assert "UI" in facts, (folder / "log").read_text()
        api = Api(urljoin(facts["UI"], "/api"))
        yield SimpleNamespace(process=process, facts=facts, api=api, folder=folder, store=folder / "store", env=env)
        process.terminate()
        process.wait(PATIENCE)


@pytest.fixture(scope="module")
def lost_run(served):
    """A run from the command line, killed outright after its first round."""
    words = ["tune", "matmul:m=40,n=24,k=32", "--trials", 24, "--run", "lost"]
    with tilewright(*words, sends_itself=signal.SIGKILL, env=served.env) as process:
        finished(process, status=-signal.SIGKILL)
    return served.api.run_named("lost"), trials_of(served.store, "lost")


@pytest.fixture(scope="module")
def first_night(served):
    """The first scheduled run, once it has ended. No others follow."""
    deployment = served.api("GET", "/deployments/name/nightly/team")
    (schedule,) = deployment["schedules"]

    def nights(*states):
        return served.api.flow_runs(
            deployments={"id": {"any_": [deployment["id"]]}}, flow_runs={"state": {"type": {"any_": states}}}
        )

    def all_quiet():
        """Pausing deletes the nights to come, and is repeated for any that the scheduler was just then adding."""
        served.api("PATCH", f"/deployments/{deployment['id']}/schedules/{schedule['id']}", active=False)
        return not nights("SCHEDULED", "PENDING", "RUNNING")

    night = eventually(lambda: nights("RUNNING", "FAILED", "COMPLETED", "CRASHED"))[0]
    eventually(all_quiet)
    return served.api.outcome(night)


def test_two_runs_at_once_on_a_fresh_home_with_no_network_both_finish_as_flows(tmp_path, environment, offline):
    options = ["--trials", "5", "--threads", "1", "--strategy", "replay-trace", "--no-transfer", "--json"]
    with (
        tilewright("tune", MATMUL, *options, "--run", "one", "--store", tmp_path / "flow", env=environment) as one,
        tilewright("tune", SOFTMAX, *options, "--run", "two", "--store", tmp_path / "flow", env=environment) as two,
    ):
        (out, err), _ = finished(one), finished(two)
    main(["tune", MATMUL, *options, "--run", "one", "--store", str(tmp_path / "direct"), "--direct"])

    assert json.loads(out)["results"][0]["trials"] == 5 and not (offline / "asked").exists()
    assert all(line.startswith(("starting run", MATMUL, "tilewright: warning")) for line in err.splitlines()), err
    query = "SELECT trial, origin, fingerprint FROM trials WHERE run = 'one' ORDER BY trial"
    assert rows(tmp_path / "flow", query) == rows(tmp_path / "direct", query)
    with closing(sqlite3.connect(f"{environment['PREFECT_HOME']}/prefect.db")) as database:
        flows = dict(database.execute("SELECT name, state_type FROM flow_run WHERE name IN ('one', 'two')"))
        tasks = dict(database.execute("SELECT name, state_type FROM task_run"))
    assert flows == {"one": "COMPLETED", "two": "COMPLETED"}
    rounds = [f"{stage} {MATMUL} round 0" for stage in ("sample", "build", "run", "record")]
    assert {tasks.get(name) for name in [f"plan {MATMUL}", *rounds]} == {"COMPLETED"}


def test_serve_says_where_the_ui_is_and_when_it_will_run(served):
    deployment = served.api("GET", "/deployments/name/nightly/team")

    assert served.facts["UI"].startswith("http://127.0.0.1:")
    assert served.facts["next run"].endswith("Asia/Kolkata")
    assert deployment["schedules"][0]["schedule"]["timezone"] == "Asia/Kolkata"
    assert deployment["global_concurrency_limit"]["limit"] == 1


def test_a_run_from_the_command_line_joins_the_served_deployment(served, lost_run):
    run, trials = lost_run

    assert run["deployment_id"] == served.api("GET", "/deployments/name/tune/team")["id"]
    assert 0 < len(trials) < 24


def test_tuning_inside_the_users_flow_is_its_subflow(served, tmp_path):
    (tmp_path / "script.py").write_text(USERS_FLOW)  # with no __main__ guard

    env = served.env | {"PREFECT_API_URL": served.api.url, "DO_NOT_TRACK": "1"}
    with started(tmp_path / "script.py", env=env) as process:
        out, _ = finished(process)

    inner, outer = served.api.run_named("inner"), served.api.run_named("the-release")
    assert out == "2\n" and inner["state_type"] == "COMPLETED"
    assert served.api("GET", f"/task_runs/{inner['parent_task_run_id']}")["flow_run_id"] == outer["id"]


def test_a_night_fires_by_itself_and_one_broken_workload_does_not_stop_the_other(served, first_night):
    assert first_night["auto_scheduled"] and first_night["state_type"] == "FAILED"
    assert first_night["state"]["message"].startswith(f"sample of {MATMUL}: FileNotFoundError")
    assert rows(served.store, f"SELECT workload FROM history WHERE run = '{first_night['name']}'") == [
        {"workload": SOFTMAX}
    ]
    assert SOFTMAX in (served.folder / "out" / "report.html").read_text()
    (failed,) = eventually(lambda: [t for t in served.api.task_runs(first_night) if t["state_type"] == "FAILED"])
    assert (failed["name"], failed["run_count"]) == (f"sample {MATMUL} round 0", 3)


def test_a_night_that_ends_calls_off_the_watch_for_lost_runs(served, first_night):
    (event,) = eventually(lambda: served.api.events(first_night, NIGHT_ENDED))
    (automation,) = served.api("POST", "/automations/filter")

    trigger = automation["trigger"]
    assert event["event"] in trigger["expect"] and event["follows"] is None
    assert trigger["match_related"]["prefect.resource.id"] in [each["prefect.resource.id"] for each in event["related"]]


def page_at(browser, url):
    """Its writes are sent again while SQLite is busy, as `Api` does and the UI does not."""

    def send(route):
        route.fulfill(response=eventually(lambda: (response := route.fetch(timeout=0)).status != 503 and response))

    page = browser.new_page()
    page.set_default_timeout(PATIENCE * 1000)
    page.route("**/{set_state,create_flow_run}", send)
    page.goto(url)
    return page


def test_retry_in_the_browser_finishes_the_night_and_measures_nothing_twice(served, first_night, browser):
    before = trials_of(served.store, first_night["name"])
    (served.folder / "widths.txt").write_text("1 2 4 5 8 10 20 40")

    page = page_at(browser, f"{served.facts['UI']}/runs/flow-run/{first_night['id']}")
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name="Retry").click()
    with page.expect_response("**/set_state"):
        page.get_by_role("button", name="Retry").click()
    page.close()
    night = served.api.outcome(first_night, attempt=2)

    assert night["state_type"] == "COMPLETED", night["state"]["message"]
    after = trials_of(served.store, night["name"])
    assert [trial for trial in after if trial["workload"] == SOFTMAX] == before and len(before) == 6
    assert [trial["trial"] for trial in after if trial["workload"] == MATMUL] == list(range(6))
    assert len(rows(served.store, f"FROM history WHERE run = '{night['name']}'")) == 2
    assert rows(served.store, f"SELECT status FROM runs WHERE run = '{night['name']}'") == [{"status": "completed"}]
    eventually(lambda: f"confirm {MATMUL}" in [task["name"] for task in served.api.task_runs(night)])
    timed = [task["name"] for task in served.api.task_runs(night) if task["name"].startswith("run ")]
    assert timed and len(timed) == len(set(timed))
    artifacts = served.api.artifacts(night)
    assert artifacts["team-progress"]["data"] == 100
    assert {row["workload"] for row in json.loads(artifacts["team-winners"]["data"])} == {MATMUL, SOFTMAX}
    assert artifacts["team-curves"]["data"].startswith("data:image/svg+xml")


def test_the_form_starts_a_run_on_demand(served, browser):
    page = page_at(browser, f"{served.facts['on demand']}/run")
    form = page.get_by_role("tabpanel", name="Form")
    form.get_by_role("button", name="Add item").click()
    form.get_by_role("textbox").first.fill("row_sum:rows=4,cols=9")
    for label, text in [("Trials", "2"), ("Run", "asked"), ("Time", "1m"), ("Time", "")]:
        form.get_by_label(f"{label} (Optional)", exact=True).fill(text)
    with page.expect_response("**/create_flow_run") as submitted:
        page.get_by_role("button", name="Submit").click()
    assert submitted.value.ok, submitted.value.text()
    run = submitted.value.json()
    page.close()

    assert served.api.outcome(run)["state_type"] == "COMPLETED"
    assert [trial["workload"] for trial in trials_of(served.store, "asked")] == ["row_sum:rows=4,cols=9"] * 2


def test_a_lost_run_becomes_crashed_and_a_retry_ends_with_exactly_the_trials_asked_for(served, lost_run):
    run, before = lost_run
    assert served.api.outcome(run)["state_type"] == "CRASHED"

    served.api("POST", f"/flow_runs/{run['id']}/set_state", state={"type": "SCHEDULED", "name": "AwaitingRetry"})

    assert served.api.outcome(run, attempt=2)["state_type"] == "COMPLETED"
    after = trials_of(served.store, "lost")
    assert after[: len(before)] == before and [trial["trial"] for trial in after] == list(range(24))


def test_a_run_outlives_the_server_which_stops_in_good_order(served, offline):
    words = ["tune", "matmul:m=32,n=24,k=40", "--trials", 12, "--run", "orphan"]
    with tilewright(*words, sends_itself=signal.SIGSTOP, env=served.env) as process:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        served.process.terminate()
        assert served.process.wait(PATIENCE) == 0
        process.send_signal(signal.SIGCONT)
        assert process.stdout.readline().startswith("matmul")
        _, err = process.communicate(timeout=60)  # events that cannot be delivered must not hold it up

    assert process.returncode == 0 and "the Prefect server went away" in err and "Traceback" not in err
    assert len(trials_of(served.store, "orphan")) == 12 and not (offline / "asked").exists()
