"""`export --whole`: a model as one C function and a file of weights."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tests.kernels.export.test_export import STRICT, run
from tests.kernels.frontends.onnx.graphs import GraphWriter, bert
from tilewright.cli import main

SOURCE = Path(__file__).with_name("model.c")


def export(folder, model, *flags, name="encoder"):
    onnx.save(model, folder / f"{name}.onnx")
    return main(["export", str(folder / f"{name}.onnx"), "--whole", "-o", str(folder), "--untuned", *flags])


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(0, 50, (batch, length))
    return ids, (ids % 7 != 0).astype(np.int64)


def in_c(command, weights, ids, mask):
    words = [*command, weights, *map(str, ids.shape)]
    result = subprocess.run(words, input=ids.tobytes() + mask.tobytes(), capture_output=True)
    assert result.returncode in range(6), result.stderr
    return result.returncode or np.frombuffer(result.stdout, np.float32).reshape(*ids.shape, -1)


@pytest.fixture(scope="module")
def encoder():
    evaluator = ReferenceEvaluator(bert(layers=1))
    return lambda ids, mask: evaluator.run(None, {"ids": ids, "mask": mask})[0]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert export(folder, bert(layers=1), "--threads=2") == 0
    return folder


@pytest.fixture(scope="module")
def command(exported, program):
    run(exported, program("cc"), *STRICT, SOURCE, "encoder.o", "-lm", "-lpthread", "-o", "model")
    return [exported / "model"]


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (3, 7), (2, 32)])
def test_c_and_python_get_the_models_answer_at_any_size(exported, command, encoder, batch, length):
    ids, mask = tokens(batch, length)
    from_c = in_c(command, exported / "encoder.weights", ids, mask)
    assert_allclose(from_c, encoder(ids, mask), atol=2e-5)
    model, out = tw.load_library(exported)["encoder"], np.empty_like(from_c)
    assert model(mask=mask, ids=ids, out=out) is out
    assert_array_equal(out, from_c)


def test_what_the_model_cannot_do_is_an_error(exported, command):
    weights, model = exported / "encoder.weights", tw.load_library(exported).encoder
    (ids, mask), too_long = tokens(1, 4), tokens(1, 33)  # it has 32 positions
    assert in_c(command, weights, *too_long) == 4 and in_c(command, weights, ids + 50, mask) == 2
    assert "sequence <= 32" in (exported / "encoder.h").read_text()
    with pytest.raises(tw.InputError, match="sequence <= 32"):
        model(*too_long)
    with pytest.raises(IndexError):
        model(ids + 50, mask)
    with pytest.raises(tw.InputError, match="must have dtype int64"):
        model(ids.astype("int32"), mask)


@pytest.mark.parametrize("harm", ["missing", "cut short", "a bit", "two words swapped"])
def test_weights_that_are_not_the_codes_own_are_refused(exported, command, tmp_path, harm):
    shutil.copytree(exported, tmp_path, dirs_exist_ok=True)
    words = np.fromfile(file := tmp_path / "encoder.weights", np.uint64)
    file.unlink()
    if harm == "a bit":
        words[-3] ^= 1
    elif harm == "two words swapped":
        words[[8, 9]] = words[[9, 8]]
    if harm != "missing":
        words[: -8 if harm == "cut short" else None].tofile(file)
    assert in_c(command, file, *tokens(1, 2)) == 5
    with pytest.raises(tw.InputError, match="weights is missing, or is not the one"):
        tw.load_library(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cross-compiler")
@pytest.mark.usefixtures("short_sequences")
def test_weights_are_packed_here_for_another_architecture(tmp_path, program, encoder):
    compiler, emulator = program("aarch64-linux-gnu-gcc"), program("qemu-aarch64")
    assert export(tmp_path, bert(layers=1), "--target=neoverse-n1", "--shape=batch=1,sequence=2..3") == 0
    run(tmp_path, compiler, *STRICT, "-static", SOURCE, "encoder.o", "-lm", "-lpthread", "-o", "model")
    given = tokens(2, 5)
    assert_allclose(
        in_c([emulator, tmp_path / "model"], tmp_path / "encoder.weights", *given), encoder(*given), atol=2e-5
    )


def product(columns=48, rows="rows"):
    g = GraphWriter()
    weights, x = g.weights(64, columns), g.input("x */ #error", [rows, 64])
    return g.model(g.MatMul(x, weights), g.Relu(g.MatMul(g.Neg(x), weights.copy())), x), weights


def test_a_size_that_needs_other_code_gets_it_and_equal_weights_are_stored_once(tmp_path, program):
    model, weights = product()
    assert export(tmp_path, model, "--shape=rows=0..3", "--threads=1", name="m") == 0
    (described,) = json.loads((tmp_path / "m.manifest.json").read_text())["programs"]
    assert described["serves"] == ["rows >= 1", "rows = 0"]
    assert (tmp_path / "m.weights").stat().st_size < 1.5 * weights.nbytes
    for rows in (0, 2, 70):
        x = np.arange(rows * 64, dtype="float32").reshape(rows, 64) % 5
        for got, wanted in zip(
            tw.load_library(tmp_path).m(x), (x @ weights, np.maximum(-x @ weights, 0), x), strict=True
        ):
            assert got.shape == wanted.shape and np.allclose(got, wanted, atol=1e-4)
    run(tmp_path, program("c++"), *STRICT, "-fsyntax-only", "-x", "c++", "m.h")


def test_it_links_for_macos(tmp_path, program):
    linker, system = program("ld64.lld", "ld64.lld-14"), SOURCE.with_name("libSystem.tbd")
    assert export(tmp_path, product()[0], "--target=apple-m2", name="m") == 0
    run(tmp_path, linker, "-dylib", "-arch", "arm64", "-platform_version", "macos", "11.0", "11.0", "m.o", system)


def test_it_replaces_only_its_own_files_and_needs_winners_or_the_flag(tmp_path, capsys):
    (tmp_path / "m.weights").write_text("mine")
    assert export(tmp_path, product(rows=2)[0], name="m") == 2 and (tmp_path / "m.weights").read_text() == "mine"
    (tmp_path / "m.weights").unlink()
    assert export(tmp_path, product(rows=2)[0], name="m") == export(tmp_path, product(rows=2)[0], name="m") == 0
    assert "int m_run(m_model *model, const float *in_x_error, " in (tmp_path / "m.h").read_text().replace(
        "\n    ", " "
    ).replace("( ", "(")
    assert export(tmp_path, product(16, rows=2)[0], name="m") == 2
    assert main(["export", str(tmp_path / "m.onnx"), "--whole", "-o", str(tmp_path), "--name=m"]) == 2
    assert main(["export", "matmul:m=2,n=2,k=2", "--whole", "-o", str(tmp_path)]) == 2
    errors = capsys.readouterr().err
    assert all(words in errors for words in ("for another workload", "--untuned", "exports one model"))

    assert main(["export", "row_sum:rows=2,cols=3", "-o", str(tmp_path), "--name=m", "--untuned"]) == 0
    assert not (tmp_path / "m.weights").exists()
