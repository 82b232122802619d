"""What a run tells its listener."""

from types import SimpleNamespace

from tilewright.tasks.tuning.events import Notice, Reporter


def test_a_workload_tuned_at_several_sizes_warns_of_noise_once():
    events, names = [], ["dense", "dense", "softmax", "dense"]
    reporter = Reporter(events.append, SimpleNamespace(elapsed=0), [1] * len(names))
    for task, name in enumerate(names):
        workload, champion = SimpleNamespace(name=name), SimpleNamespace(run="r")
        reporter.finished(task, SimpleNamespace(workload=workload, champion=champion, run="r", noisy=True, ending=None))

    assert [event.message.split()[0] for event in events if isinstance(event, Notice)] == ["dense", "softmax"]
