import pytest

import tilewright as tw
from tilewright.cli import main

SPEC = "matmul:m=8,n=16,k=4"


def show(capsys, *flags):
    status = main(["show", SPEC, "--threads", "1", *map(str, flags)])
    return status, *capsys.readouterr()


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("loops", "in vectorized("),
        ("trace", "sch.vectorize("),
        ("llvm", "define "),
        ("asm", "tw_kernel:"),
        ("dataflow", 'digraph "Dataflow Graph"'),
        ("itervars", 'digraph "IterVar Relationship Graph"'),
        ("tree", 'digraph "Schedule Tree"'),
    ],
)
def test_an_untuned_workload_shows_its_default_and_says_so(form, expected, capsys):
    status, out, err = show(capsys, "--as", form)

    assert status == 0
    assert expected in out
    assert "default schedule" in err


def test_a_tuned_workload_shows_its_winner(tmp_path, capsys):
    def in_threes(sch):
        sch.split(sch.get_loops(sch.get_block(sch.mod.outputs[0]))[0], [None, 3])

    tw.tune(tw.workload(SPEC), space=in_threes, trials=1, threads=1, store=tmp_path, direct=True, run="threes")
    assert (
        main(["best", SPEC, "--threads", "1", "--pin", "--run", "threes", "--trial", "0", "--store", str(tmp_path)])
        == 0
    )
    capsys.readouterr()

    status, out, err = show(capsys, "--as", "trace", "--store", tmp_path)

    assert (status, err) == (0, "")
    assert out.endswith("[None, 3])\n")


def test_flags_pick_one_kernel_of_a_suite_and_a_devices_kernel_is_not_silently_the_hosts(tmp_path, capsys):
    (tmp_path / "suite.toml").write_text(f'threads = [1, 2]\ndevice = "arm"\nworkloads = ["{SPEC}"]')
    words = ["show", str(tmp_path / "suite.toml"), "--threads", "2"]

    assert main(words) == 0 and "is tuned on the device arm" in capsys.readouterr().err
    assert main([*words, "--target", "neoverse-n1"]) == 0 and "the device" not in capsys.readouterr().err


def test_code_is_shown_for_any_target(capsys):
    assert "fmla" in show(capsys, "--as", "asm", "--target", "neoverse-n1")[1]
    assert "zmm" in show(capsys, "--as", "asm", "--target", "x86-64-v4")[1]


@pytest.mark.parametrize(("name", "start"), [("a.dot", b"digraph"), ("a.svg", b"<?xml"), ("a.PNG", b"\x89PNG")])
def test_the_extension_picks_the_format(name, start, tmp_path, capsys, program):
    program("dot")

    status, out, _ = show(capsys, "--as", "tree", "-o", tmp_path / "new" / name)

    assert (status, out) == (0, "")
    assert (tmp_path / "new" / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--as", "tree", "-o", "a.jpg"], ".svg"),
        (["--as", "asm", "-o", "a.png"], "is text"),
        (["--as", "ptx", "--target", "native"], "GPU"),
    ],
)
def test_a_form_that_cannot_be_made_is_bad_input(flags, cause, capsys):
    status, _, err = show(capsys, *flags)

    assert status == 2
    assert cause in err


def test_a_missing_graphviz_leaves_an_existing_picture_alone(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (tmp_path / "a.svg").write_text("earlier")

    status, _, err = show(capsys, "--as", "tree", "-o", tmp_path / "a.svg")

    assert (status, (tmp_path / "a.svg").read_text()) == (2, "earlier")
    assert "Graphviz" in err
