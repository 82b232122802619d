from tilewright.cli import main
from tilewright.kernels.target import host_target


def test_doctor_names_the_target_times_a_kernel_and_lists_what_is_missing(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))

    assert main(["doctor"]) == 0

    report = capsys.readouterr().out
    assert host_target().key in report
    assert "GFLOP/s, correct" in report
    assert "install Graphviz" in report


def test_doctor_fails_when_tuning_could_not_work(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWRIGHT_TIMING_LOCK", str(tmp_path / "file" / "lock"))

    assert main(["doctor", "--store", str(tmp_path / "file" / "store")]) == 1

    problems = capsys.readouterr().out.partition("Problems")[2]
    assert "TILEWRIGHT_STORE" in problems
    assert "TILEWRIGHT_TIMING_LOCK" in problems
