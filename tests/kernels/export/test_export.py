import ctypes
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.kernels.targets.workloads import winograd_schedule
from tests.storage.builders import add_winner
from tilewright.cli import main
from tilewright.kernels.backends.compile import emit_assembly
from tilewright.kernels.backends.derive import default_schedule
from tilewright.kernels.export.library import Export, write_library
from tilewright.kernels.platform.cores import usable_cores
from tilewright.kernels.reference.reference import Reference
from tilewright.kernels.schedule.variants import Variant
from tilewright.kernels.target import host_target, resolve_target

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, or tools that only Linux has")

HOST = Path(__file__).with_name("host.c")
STRICT = ["-O1", "-Wall", "-Wextra", "-Werror", "-pedantic", "-I."]
OBJECTS = ["model.o", "second.o", "-lm", "-lpthread"]
SHARED = host_target().system.shared_suffix
SPEC = "matmul:m=5,n=7,k=3"


def differences(name="differences", tensor="x"):
    n = tw.var("n")
    x = tw.placeholder((n,), "float32", name=tensor)
    return tw.Workload([x], [tw.compute((n - 1,), lambda i: x[i + 1] - x[i], name=tensor)], name, sizes={"n": 64})


def pick():
    table, rows = tw.placeholder((tw.var("n"),), "float32", name="table"), tw.placeholder((tw.var("m"),), "int64")
    picked = tw.compute(rows.shape, lambda i: table[rows[i]])
    return tw.Workload([table, rows], [picked], constants=[table], sizes={"n": 8, "m": 8})


def write(directory, library, target="native", **workloads):
    cpu = resolve_target(target)
    exports = [Export(name, [Variant(default_schedule(each, cpu, 2))], cpu, 2) for name, each in workloads.items()]
    return write_library(directory, library, exports)


def write_both(directory, target="native"):
    layer = tw.workload("dense:m=67,n=70,k=129", constants=["W", "bias"])
    write(directory, "model", target, layer=layer, differences=differences(), pick=pick())
    write(directory, "second", target, second=tw.workload("softmax:rows=2,cols=3"))
    return directory


def run(directory, *command):
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return write_both(tmp_path_factory.mktemp("an export"))


@pytest.fixture(scope="module")
def host(exported, program):
    run(exported, program("cc"), *STRICT, HOST, *OBJECTS, "-o", "host")
    return exported / "host"


def test_a_c_program_links_two_libraries_and_gets_right_answers_and_errors(exported, host):
    run(exported, host, "answers")


@linux
def test_the_host_can_cap_and_stop_the_pool_and_fork(exported, host):
    run(exported, host, "pool", str(min(2, usable_cores()) - 1))


@linux
def test_the_pool_respects_affinity(exported, host, program):
    run(exported, program("taskset"), "-c", str(min(os.sched_getaffinity(0))), host, "pool", "0")


@linux
def test_running_out_of_memory_is_an_error_that_passes(exported, host):
    run(exported, host, "memory")


def test_cpp_links_the_shared_libraries(exported, program):
    shared = ["-L.", "-lmodel", "-lsecond", f"-Wl,-rpath,{exported}", "-lpthread"]
    run(exported, program("c++"), *STRICT, "-x", "c++", HOST, *shared, "-o", "host++")
    run(exported, "./host++", "answers")


@linux
def test_an_object_defines_only_its_own_names(exported, program):
    symbols = run(exported, program("nm"), "--extern-only", "--defined-only", "--format=just-symbols", "second.o")
    assert symbols.split() == ["second", "second.entry", "second_set_threads", "second_shutdown"]


@pytest.mark.parametrize("cpu", ["qemu64", "Nehalem", "Haswell,-xsave"])
def test_an_older_cpu_gets_an_error_not_a_crash(exported, host, program, cpu):
    if "avx2" not in host_target().features:
        pytest.skip("needs an x86-64 machine with AVX2")
    run(exported, program("qemu-x86_64"), "-cpu", cpu, host, "unsupported")


@linux
def test_a_cross_export_runs_on_aarch64(tmp_path, program):
    compiler, emulator = program("aarch64-linux-gnu-gcc"), program("qemu-aarch64")
    write_both(tmp_path, "neoverse-n1")
    assert (tmp_path / "libmodel.so").exists()
    run(tmp_path, compiler, *STRICT, "-static", HOST, *OBJECTS, "-o", "host")
    run(tmp_path, emulator, "host", "answers")
    if host_target().architecture != "aarch64":
        with pytest.raises(tw.InputError, match="cannot run on this machine"):
            tw.load_library(tmp_path)


@pytest.mark.parametrize(("target", "architecture"), [("apple-m2", "arm64"), ("x86-64-v4:macos", "x86_64")])
def test_an_export_for_macos_is_mach_o_that_links_and_leaves_x18_alone(tmp_path, program, target, architecture):
    linker, objdump = program("ld64.lld", "ld64.lld-14"), program("llvm-objdump")
    image = tw.workload("conv2d:n=1,c=5,h=9,w=19,f=7,kernel=3,pad=1")  # its loops want every register
    with warnings.catch_warnings(action="ignore"):  # that only a Mac makes the .dylib
        write(tmp_path, "model", target, image=image, pick=pick())
    shutil.copy(HOST.with_name("libSystem.tbd"), tmp_path)

    platform = ["-arch", architecture, "-platform_version", "macos", "11.0", "11.0"]
    run(tmp_path, linker, "-dylib", *platform, "-fatal_warnings", "model.o", "libSystem.tbd", "-o", "linked.dylib")

    exported = run(tmp_path, objdump, "--macho", "--exports-trie", "linked.dylib").split()
    assert {"_image", "_pick_bind", "_pick_run", "_model_shutdown"} <= set(exported) and "_tw_call" not in exported
    code = run(tmp_path, objdump, "--disassemble", "--no-show-raw-insn", "linked.dylib")
    assert f"mach-o {architecture}" in code.replace("64-bit ", "").replace("x86-64", "x86_64") and "unknown" not in code
    if architecture == "arm64":
        assert not re.search(r"\b[xw]18\b", code) and re.search(r"\bfmla", code)
        on_linux = resolve_target("apple-m2:linux")
        assert re.search(r"\b[xw]18\b", emit_assembly(default_schedule(image, on_linux, 2), on_linux))
    if not resolve_target(target).runs_on(host_target()):
        with pytest.raises(tw.InputError, match="under macOS cannot run on this machine"):
            tw.load_library(tmp_path)


def test_python_calls_an_export_with_no_store_and_no_tuner(exported):
    script = """
import sys, numpy as np, tilewright as tw
assert tw.load_library(".")["differences"](np.float32([1, 4, 9])).tolist() == [3, 5]
assert not {"prefect", "optuna", "duckdb", "pyarrow", "tilewright.storage"} & set(sys.modules)
"""
    run(exported, sys.executable, "-P", "-c", script)
    library = tw.load_library(exported, threads=1)
    assert list(library) == ["layer", "differences", "pick", "second"] and library.layer.threads == 1
    x, weights, bias = (np.ones(shape, np.float32) for shape in ((67, 129), (70, 129), 70))
    assert_array_equal(pickle.loads(pickle.dumps(library.layer.bind(weights, bias)))(x), np.full((67, 70), 130))
    assert "absent" not in library and not hasattr(library, "absent")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.o", "other", "not the one that its manifest describes"),
        ("model.manifest.json", '{"format": 1, "libr', "cannot read the manifest"),
        ("model.manifest.json", '{"format": 1}', "it lacks 'kernels'"),
        ("model.manifest.json", '{"format": 2}', "has format 2"),
        pytest.param("model.manifest.json", "[" * 100_000, "cannot read the manifest", id="nested"),
    ],
)
def test_a_damaged_export_is_refused(exported, tmp_path, file, content, message):
    with pytest.raises(tw.InputError, match="holds no"):
        tw.load_library(tmp_path)
    shutil.copytree(exported, tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(content)
    with pytest.raises(tw.InputError, match=message):
        tw.load_library(tmp_path)


def test_users_names_stay_text(tmp_path, program):
    name = '*/ #error "x" /* \\\n#error ??/ 卷积 <script>'
    write(tmp_path, "start", start=differences(name, tensor=name), invoke=differences("I", tensor="I"))
    (tmp_path / "main.c").write_text('#include <complex.h>\n#include "start.h"\nint main(void) { return 0; }\n')
    run(tmp_path, program("cc"), "-std=c99", *STRICT, "main.c", "start.o", "-lm", "-lpthread")
    assert tw.load_library(tmp_path).start.workload.name == name


def test_the_command_exports_the_stored_winner_with_its_time(tmp_path, capsys, program):
    program("cc")
    workload = tw.workload(SPEC)
    add_winner(tw.Store(), workload, default_schedule(workload, host_target(), 1), seconds=2e-6)
    assert main(["export", SPEC, "-o", str(tmp_path), "--name", "product", "--threads", "1"]) == 0
    files = ["product.h", "product.o", f"libproduct{SHARED}", "product.manifest.json"]
    assert capsys.readouterr().out.split() == [str(tmp_path / name) for name in files]
    assert sorted(os.listdir(tmp_path)) == sorted(files)
    (kernel,) = json.loads((tmp_path / files[-1]).read_text())["kernels"]
    assert (kernel["workload"], kernel["target"], kernel["seconds"]) == (SPEC, host_target().key, 2e-6)
    a, b, c = (np.arange(m * n, dtype=np.float32).reshape(m, n) for m, n in ((5, 3), (3, 7), (5, 7)))
    assert ctypes.CDLL(tmp_path / files[2]).product(a.ctypes, b.ctypes, c.ctypes) == 0
    assert_array_equal(c, a @ b)


def test_a_rewritten_winner_is_exported_with_its_transformed_weights_only_when_asked_for(tmp_path, capsys):
    suite, spec = tmp_path / "layer.toml", "conv2d:n=1,c=8,h=6,w=7,f=8,kernel=3,pad=1"
    row = f'[[workloads]]\nspec = "{spec}"\nconstants = ["W"]\n'
    suite.write_text(row)
    workload, command = tw.workload(spec, constants=["W"]), ["export", str(suite), "-o", str(tmp_path), "--threads=1"]
    add_winner(tw.Store(), workload, winner := winograd_schedule(workload, host_target(), 1))

    assert main(command) == 2 and "--rewrites" in capsys.readouterr().err
    assert main([*command, "--rewrites"]) == 0

    x, weights = (reference := Reference(workload)).inputs
    bound = tw.load_library(tmp_path).layer.bind(weights)
    assert_array_equal(bound(x), tw.build(winner)(x, weights))
    assert bound.compiled.prepared and reference.check(bound(x), 1e-4) is None
    suite.write_text("rewrites = true\n" + row)
    assert (main(command), main([*command, "--no-rewrites"])) == (0, 2)


def test_a_suite_names_kernels_and_constants_and_an_untuned_one_needs_the_flag(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    Path("my net.csv").write_text("op,m,n,k,name,constants\nmatmul,5,7,3,project,B\nmatmul,2,2,2,,\n")
    assert main(["export", "my net.csv", "-o", "out"]) == 2
    assert "--untuned" in capsys.readouterr().err and not Path("out").exists()
    for _ in range(2):
        assert main(["export", "my net.csv", "-o", "out", "--untuned"]) == 0
    assert f"libmy_net{SHARED} is not made" in capsys.readouterr().err
    assert list(tw.load_library("out")) == ["project", "my_net_matmul_m2_n2_k2"]
    assert "int project_run(const project_constants *constants, const float *in_A, " in Path("out/my_net.h").read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("2fast", "must be a letter"),
        ("../up", "must be a letter"),
        ("class", "reserved"),
        ("INT64_MAX", "reserved"),
        ("llvm", "LLVM"),
        ("free", "C library"),
    ],
)
def test_a_name_that_c_cannot_take_is_refused(tmp_path, capsys, name, message):
    assert main(["export", SPEC, "-o", str(tmp_path), "--name", name, "--untuned"]) == 2
    assert message in capsys.readouterr().err


def test_clashing_names_are_refused(tmp_path):
    with pytest.raises(tw.InputError, match="define pick_run twice"):
        write(tmp_path, "model", pick=pick(), pick_run=differences())


@pytest.mark.parametrize("earlier", ["none", "ours", "another program's"])
@pytest.mark.parametrize("name", ["second.h", "second.o", f"libsecond{SHARED}", "second.manifest.json"])
def test_no_file_of_the_users_is_replaced(exported, tmp_path, name, earlier):
    if earlier == "ours":
        for file in exported.glob("*second*"):
            shutil.copy(file, tmp_path)
    elif earlier != "none":
        (tmp_path / "second.manifest.json").write_text('{"name": "my app", "kernels": []}')
    (tmp_path / name).write_text("mine, and it calls second_set_threads")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    assert main(["export", SPEC, "-o", str(tmp_path), "--name", "second", "--untuned"]) == 2

    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_another_workload_replaces_an_export_only_under_a_name_that_the_user_gave(tmp_path, capsys):
    def export(*words):
        return main(["export", *words, "-o", str(tmp_path), "--untuned", "--threads=1"])

    small, large, manifest = "row_sum:rows=2,cols=3", "row_sum:rows=2,cols=4", tmp_path / "row_sum.manifest.json"
    assert export(small) == 0
    fields = json.loads(manifest.read_text())
    del fields["files"]  # as release 0.1 wrote it
    manifest.write_text(json.dumps(fields))
    assert export(small) == 0 and export(large) == 2
    assert f"for another workload, {small}: pass --name row_sum" in capsys.readouterr().err
    assert tw.load_library(tmp_path).row_sum.workload.name == small
    assert export(large, "--name", "row_sum") == 0
    assert tw.load_library(tmp_path).row_sum.workload.name == large
