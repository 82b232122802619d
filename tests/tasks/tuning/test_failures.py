import pytest

from tests.tasks.search.spaces import branching, matmul
from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.result import TuningError


def test_a_workload_that_always_fails_stops_early_and_alone(device):
    device.fault = lambda sch: MeasureErrorNo.RUN_TIMEOUT * (sch.mod.key == matmul(16).key)
    jobs = [Job(matmul(n), space=branching) for n in (16, 32)]
    run = device.tune(jobs, trials=40, run="r")
    broken, sound = run.results

    assert (run.status, broken.ending, sound.trials) == ("failed", "failed", 40)
    assert broken.trials < 30
    with pytest.raises(TuningError, match=r"run of .*: every candidate failed.*run timeout.*--run-timeout"):
        run.raise_on_failure()

    device.fault, before = lambda sch: None, len(device.timed)
    retried = device.tune(jobs, trials=40, run="r")
    assert retried.status == "completed" and len(device.timed) - before == 40 - broken.trials


def test_an_error_in_the_users_space_names_its_stage(device):
    def broken(sch):
        raise KeyError("tile")

    failed, sound = device.tune([Job(matmul(16), space=broken), Job(matmul(), space=branching)], trials=3).results
    assert failed.error.startswith("sample of ") and failed.error.endswith("KeyError: 'tile'")
    assert sound.seconds
    with pytest.raises(TuningError):
        _ = failed.kernel


def test_invalid_points_are_recorded_without_being_built(device):
    def fussy(sch):
        branching(sch)
        if sch.decisions["rows"] != 13:
            raise ValueError("only 13 will do")

    (result,) = device.tune([Job(matmul(), space=fussy)], trials=80, strategy="replay-func").results
    invalid = device.column("error_msg", "error_no = 1")
    assert set(invalid) == {"only 13 will do"} and len(invalid) + len(device.timed) == 80
    assert result.decisions["rows"] == 13 and result.speedup > 1


@pytest.mark.parametrize("name", ["plan", "sample", "build", "run", "record", "confirm"])
def test_a_stage_may_be_tried_again(device, name, monkeypatch):
    def fail_once(owner, method):
        real = getattr(owner, method)

        def failing(*arguments, **options):
            monkeypatch.setattr(owner, method, real)
            raise OSError("a passing fault")

        monkeypatch.setattr(owner, method, failing)

    def retrying(stage, work):
        stages.append(str(stage))
        try:
            return work()
        except OSError:
            retried.append(stage.name)
            return work()

    stages, retried, store = [], [], type(device.store)
    places = {
        "plan": (store, "best"),
        "sample": (store, "alike"),
        "build": (device, "build"),
        "run": (device, "run"),
    }
    fail_once(*(places | {"record": (store, "add_trials"), "confirm": (store, "add_champion")})[name])

    assert device.tune(trials=9, hooks={"stage": retrying}).status == "completed"
    assert retried == [name] and device.column("trial") == list(range(9)) and len(device.timed) == 9
    assert [stage.split()[0] for stage in stages[:6]] == ["plan", "sample", "build", "run", "record", "sample"]
