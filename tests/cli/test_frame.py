import os
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright
from tests.storage.write_fixture import FORMAT_1
from tilewright.cli import COMMANDS, build_parser, flags, main
from tilewright.cli.failures import reported

MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()


def python(*arguments, **options):
    return subprocess.run([sys.executable, "-P", *arguments], capture_output=True, text=True, **options)


def test_help_for_any_command_loads_no_heavy_library():
    script = """
import sys
from tilewright.cli import COMMANDS, build_parser
for command in [None, *COMMANDS]:
    build_parser(command).format_help()
print(*sorted({"numpy", "llvmlite", "pyarrow", "duckdb", "prefect", "rich", "optuna"} & set(sys.modules)))
"""
    assert python("-c", script, check=True).stdout.split() == []


def test_the_package_runs_as_a_module():
    assert python("-m", "tilewright", "--version").stdout == f"tilewright {tilewright.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_names_each_command_and_its_help_explains_every_flag(command):
    assert f"`{command}`" in MANUAL
    assert [action.dest for action in build_parser(command)._actions if not action.help] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tuen"], "did you mean 'tune'?"),
        (["show"], "required: WORKLOAD"),
        (["tune", "matmul:m=8,n=8,k=8", "--trials", "many"], "expected a whole number"),
        (["check", "suite.toml", "--tolerance", "10"], "expected a share such as 10%"),
    ],
)
def test_a_usage_mistake_gets_one_line_and_status_2(capsys, words, message):
    with pytest.raises(SystemExit) as exit:
        main(words)

    (line,) = capsys.readouterr().err.splitlines()
    assert exit.value.code == 2 and message in line


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (tilewright.InputError("bad spec"), 2, "bad spec"),
        (OSError(28, "No space left on device"), 1, "No space left on device"),
        (ModuleNotFoundError(name="jinja2.nodes"), 1, "pip install 'tilewright[report]'"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_an_expected_error_becomes_one_line_and_its_status(capsys, error, status, message):
    def command():
        raise error

    assert reported(command) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_windows_gets_one_line_that_names_the_way():
    script = """
import sys, numpy, llvmlite.binding, pyarrow, duckdb
from tilewright.cli import main
sys.platform = "win32"
sys.exit(main(["show", "matmul:m=8,n=8,k=8"]))
"""
    done = python("-c", script)

    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "WSL" in line


def test_a_bug_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        reported(lambda: 1 // 0)


def test_a_reader_that_stops_early_causes_no_complaint():
    command = [sys.executable, "-P", "-m", "tilewright", "sql", "FROM range(200000)", "--format", "csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()

        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_output_survives_an_ascii_locale():
    done = python("-m", "tilewright", "sql", "SELECT chr(181) AS unit", env=os.environ | {"PYTHONIOENCODING": "ascii"})

    assert (done.returncode, done.stdout.split()[-1]) == (0, "\\xb5")


def test_a_suite_gives_its_store_and_its_ban_on_rewrites_to_any_command(tmp_path):
    (tmp_path / "suite.toml").write_text('store = "ours"\nrewrites = false\nworkloads = ["matmul:m=8,n=8,k=8"]')
    args = build_parser("bench").parse_args([str(tmp_path / "suite.toml")])

    flags.complete(args)

    assert (args.store, args.rewrites) == (str(tmp_path / "ours"), False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune", "there is nothing to tune"),
        ("sql SELECT * FROM best", "put the query in quotes"),
        ("show matmul:m=8,n=8,k=8 row_sum:rows=2,cols=2", "this takes one kernel, and that is 2"),
        ("bench matmul:m=8,n=8,k=8 --threads 5000", "pass --threads"),
        ("report -o report.pdf", "name it report.html"),
        ("store check --store .", "is not a store"),
        ("store merge {fixture} --store file/store", "file is a file; name another store"),
        ("serve remote.toml", "a device needs a Dask scheduler"),
        ("check model.onnx --shape batch", "is not a shape"),
    ],
)
def test_a_newcomers_mistake_gets_one_line_and_status_2(capsys, tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TILEWRIGHT_SCHEDULER", raising=False)
    Path("file").touch()
    Path("remote.toml").write_text('device = "arm"\nworkloads = ["matmul:m=8,n=8,k=8"]')

    assert main([word.format(fixture=FORMAT_1) for word in line.split()]) == 2

    (complaint,) = capsys.readouterr().err.splitlines()
    assert message in complaint
