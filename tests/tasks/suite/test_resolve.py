import re

import pytest

import tilewright as tw
from tilewright.tasks.durations import parse_duration
from tilewright.tasks.suite.resolve import absolute, resolve_jobs

KERNELS = """
import tilewright as tw
from neighbouring_sizes import LENGTH

X = tw.placeholder((LENGTH,), "float32", name="X")
double = tw.Workload([X], [tw.compute((LENGTH,), lambda i: 2 * X[i], name="Y")], name="double")


def make():
    return double


def fail():
    return 1 / 0


if __name__ == "__main__":
    raise SystemExit("run as a script")
"""


def names(*words):
    return [job.workload.name for job in resolve_jobs(words)]


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "users_kernels.py").write_text(KERNELS)
    (tmp_path / "neighbouring_sizes.py").write_text("LENGTH = 7")
    (tmp_path / "shapes.csv").write_text("op,m,n,k,threads\nmatmul,8,8,8,1 2\nmatmul,4,4,4,\n")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("word", ["users_kernels.py:double", "users_kernels.py:make", "users_kernels:make"])
def test_a_file_or_module_gives_its_workload(word):
    assert names(word) == ["double"]


def test_an_absolute_argument_means_the_same_in_another_directory(monkeypatch):
    words = [absolute(word) for word in ["users_kernels.py:make", "shapes.csv", "softmax:rows=2,cols=2"]]
    monkeypatch.chdir("/")

    assert len(names(*words)) == 5


@pytest.mark.parametrize("typed", ["matmul: m=8, n=8, k=8", "MatMul m = 8 n = 8 k = 8", "matmul:m=8 ,n=8 , k=8"])
def test_a_spec_that_the_shell_split_at_its_spaces_is_one_workload(typed):
    assert names(*typed.split(), "softmax:rows=2,cols=2") == ["matmul:m=8,n=8,k=8", "softmax:rows=2,cols=2"]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("users_kernels.py", "users_kernels.py:NAME"),
        ("users_kernels.py:duble", "did you mean 'double'?"),
        ("users_kernels.py:X", "must be a Workload or a function that returns one, not Tensor"),
        ("users_kernels.py:fail", "users_kernels.py, line 14: ZeroDivisionError"),
        ("absent.py:w", "there is no file absent.py"),
        ("absent:w", "No module named 'absent'"),
        ("matmul:m", "expected name=value"),
        ("shapes.xlsx", "give a spec, file.py:name, module:name, a .toml or .csv suite or an .onnx model"),
        ("~nobody-at-all/suite.toml", "cannot read ~nobody-at-all/suite.toml"),
    ],
)
def test_a_bad_argument_gets_its_cause(word, message):
    with pytest.raises(tw.InputError, match=re.escape(message)):
        names(word)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("1.5 Hours", 5400), ("45", 45), (0.01, 0.01), ("10ms", 0.01), (1e-5, 1e-5)],
)
def test_durations_are_read_as_people_write_them(text, seconds):
    assert parse_duration(text) == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["", "0s", "-5s", "1h30", "1:30", "1,5h", "5 nights", "inf", True])
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(tw.InputError, match="not a length of time"):
        parse_duration(text)
