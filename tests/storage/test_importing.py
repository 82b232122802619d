import base64
import json
import pickle
import random

import pytest

from tests.storage import logs
from tests.storage.logs import CONV, CONV_SPEC, ansor, autotvm, metaschedule, old_autotvm, tensor
from tilewright.storage import files
from tilewright.storage.importing import logs as reader
from tilewright.storage.importing.equivalents import named_spec
from tilewright.storage.importing.logs import import_log
from tilewright.storage.importing.tir import module_spec
from tilewright.tasks.suite.resolve import resolve_jobs

MATMUL_SPEC = "matmul:m=16,n=24,k=32"


@pytest.fixture
def log(tmp_path):
    def write(*lines, name="tuning.log", encoding="utf-8", ending="\n"):
        (tmp_path / name).write_bytes("".join(line + ending for line in lines).encode(encoding))
        return tmp_path / name

    return write


def imported(store, columns):
    return [tuple(row.values()) for row in store.rows(f"SELECT {columns} FROM imported ORDER BY source, line")]


def test_each_format_is_detected_and_none_becomes_a_trial_or_winner(store, command, log, tmp_path):
    log(logs.contraction("ik,kj->ij", i=16, j=24, k=32), name="database_workload.json")
    log(metaschedule(), name="database_tuning_record.json")
    assert command("import", tmp_path, log("# a comment", autotvm(), old_autotvm(), ansor()))[0] == 0
    assert imported(store, "tuner, format_version, workload, seconds, cores, target") == [
        ("metaschedule", "", MATMUL_SPEC, 0.006, 4, "llvm -keys=cpu -num-cores=4"),
        ("autotvm", "0.2", CONV_SPEC, 0.002, None, "llvm"),
        ("autotvm", "0.1", CONV_SPEC, 0.004, None, "llvm"),
        ("ansor", "0.6", MATMUL_SPEC, 0.005, 4, "llvm -keys=cpu"),
    ]
    assert imported(store, "config ->> '$.tile_oc[1]'")[1] == ("8",)
    assert store.sql("SELECT run FROM trials UNION ALL SELECT run FROM best").num_rows == 0


def test_failures_stay_failures(store, log):
    lines = [autotvm(times=[1e9], error=4), ansor(times=[1e10], error=6), ansor(times=[1e10])]
    import_log(store, log(*lines, metaschedule(times=[1e10]), metaschedule(times=None)), print)
    errors = ["RUNTIME_DEVICE", "BUILD_TIMEOUT", *["UNKNOWN_ERROR"] * 3]
    assert imported(store, "error, seconds, run_secs") == [(error, None, []) for error in errors]


def test_importing_again_adds_only_what_is_new_across_chunks_and_files(store, log, monkeypatch):
    monkeypatch.setattr(files, "FULL_ROWS", 4)
    lines = [autotvm(when=when) for when in range(12)]
    assert import_log(store, log(*lines[:10], lines[0]), print).added == 10
    assert import_log(store, log(*reversed(lines), name="copy.log"), print).added == 2
    assert len(imported(store, "line")) == 12


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_log_saved_on_windows_reads_the_same(store, log, encoding):
    import_log(store, log(autotvm(), ansor()), print)
    summary = import_log(store, log("# café", "", f" {autotvm()} ", ansor(), encoding=encoding, ending="\r\n"), print)
    assert (summary.records, summary.added, summary.damaged) == (2, 0, 0)


def test_damaged_lines_are_reported_by_number_and_skipped(store, command, log, monkeypatch):
    monkeypatch.setattr(reader, "MAX_LINE", 200_000)
    damaged = [autotvm()[:80], "[" * 100_000, "x" * 500_000, "{}", autotvm(times=[-1]), autotvm(when=1e30)]
    status, out, err = command("import", log("Tuning log", autotvm(), *damaged, ansor()))
    assert status == 0 and "7 lines skipped" in out
    assert [f"line {number}:" in err for number in range(1, 10)] == [True, False, *[True] * 6, False]
    assert imported(store, "line") == [(2,), (9,)]


def test_pickles_and_other_files_are_refused_but_the_good_log_is_read(store, command, log, tmp_path):
    field = base64.b64encode(pickle.dumps(["conv2d", (1, 2)])).decode()
    (tmp_path / "model.pkl").write_bytes(pickle.dumps({}))
    bad = [log(f"llvm\t{field}\t{field}\t{field}", name="a.log"), tmp_path / "model.pkl", log(name="empty"), "missing"]
    status, _, err = command("import", *bad, log(autotvm()))
    assert status == 2 and ["holds pickles" in line for line in err.splitlines()[:4]] == [True, True, False, False]
    assert imported(store, "workload") == [(CONV_SPEC,)]


def test_mangled_records_are_read_or_reported_and_never_crash(store, log):
    generator = random.Random(0)
    oddities = [None, True, -1, 10**30, 10**400, 1.5, float("nan"), "", "\ud800", "float32", [], [[]], {}, {"a": 1}]

    def mangled(value):
        if isinstance(value, list | dict) and value and generator.random() < 0.85:
            key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
            value[key] = mangled(value[key])
            return value
        return generator.choice(oddities)

    oddities.append(json.loads("[" * 190 + "]" * 190))
    originals = [autotvm(), old_autotvm(), ansor(), metaschedule()]
    lines = [json.dumps(mangled(json.loads(generator.choice(originals)))) for _ in range(3000)]
    summary = import_log(store, log(*lines), [].append)
    assert summary.records + summary.damaged == 3000 and min(summary.records, summary.damaged) > 500
    assert store.sql("FROM imported").num_rows == summary.added


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("dense_pack.x86", [tensor(4, 8), tensor(6, 8), None, "float32"], "dense:m=4,n=6,k=8"),
        ("dense_pack.x86", [tensor(4, 8, dtype="int8"), tensor(6, 8, dtype="int8"), None, "int32"], None),
        ("matmul_mkl.x86", [tensor(4, 8), tensor(8, 6), None, "float32", False, False], "matmul:m=4,n=6,k=8"),
        ("batch_matmul.x86", [tensor(2, 8, 8), tensor(2, 8, 8)], None),  # its second operand is transposed
        ("batch_matmul.x86", [tensor(2, 4, 8), tensor(2, 8, 6), False, False], "batch_matmul:b=2,m=4,n=6,k=8"),
        ("tutorial/matmul", [4, 8, 6, "float64"], "matmul:m=4,n=6,k=8,dtype=float64"),
        ("tutorial/matmul", [4, 8, 6, "float16"], "matmul:m=4,n=6,k=8,dtype=float16"),
        ("tutorial/matmul", [4, 8, 6, "int4"], None),
        ("matmul_add", [4, 8, 6, "float32"], None),
        ("0f3a9c", [[4, 8], [8, 6], [4, 6]], None),
        ("conv2d_nchw.cuda", [*CONV[:2], 2, 1, 1, "float32"], CONV_SPEC),
        ("depthwise_conv2d_NCHWc.x86", [CONV[0], tensor(8, 2, 3, 3), *CONV[2:]], f"{CONV_SPEC},groups=8"),
        ("group_conv2d_nchw.x86", [CONV[0], tensor(16, 4, 3, 3), *CONV[2:5], 2, "float32"], f"{CONV_SPEC},groups=2"),
        ("conv2d_NCHWc.x86", [*CONV[:3], [0, 0, 1, 1], *CONV[4:]], None),
        ("conv2d_nhwc.x86", [tensor(1, 8, 8, 3), tensor(8, 8, 3, 3), 1, 0, 1, "float32"], None),
        ("conv2d_transpose_nchw.x86", CONV, None),
    ],
)
def test_a_spec_is_given_only_for_the_same_computation(name, arguments, expected):
    assert named_spec(name, json.dumps(arguments)) == expected


def test_ansors_tiling_settles_the_order_of_a_matmuls_arguments(store, log):
    import_log(store, log(ansor(("my_mm", 16, 24, 32)), ansor(("my_mm", 16, 32, 24))), print)
    assert imported(store, "workload") == [(MATMUL_SPEC,)] * 2


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (logs.contraction("ik,jk->ij", i=4, j=6, k=8), "dense:m=4,n=6,k=8"),
        (logs.contraction("bik,bkj->bij", b=2, i=4, j=6, k=8), "batch_matmul:b=2,m=4,n=6,k=8"),
        (logs.contraction("ijk->ij", i=4, j=6, k=8), "row_sum:rows=24,cols=8"),
        (logs.padded_convolution(), CONV_SPEC),
        (logs.contraction("ki,kj->ij", i=4, j=6, k=8), None),
        (logs.contraction("ik->i", "tir.Max", i=4, k=8), None),
        ('["1", "not base64"]', None),
    ],
    ids=lambda value: str(value)[:12],
)
def test_metaschedule_workloads_are_recognised_by_their_structure(line, expected):
    assert module_spec(line) == expected


def test_metaschedule_records_without_their_workloads_are_still_read(store, command, log):
    status, _, err = command("import", log(metaschedule(), name="database_tuning_record.json"))
    assert status == 0 and "database_workload.json" in err
    assert imported(store, "name, workload") == [("C", None)]


@pytest.mark.parametrize("name", ["suite.toml", "suite.csv"])
def test_the_suite_names_each_workload_once_as_it_was_timed_and_spares_an_edited_file(
    store, command, log, tmp_path, name
):
    words = ("import", log(autotvm(), old_autotvm(), ansor()), "--suite", tmp_path / name)
    assert command(*words)[0] == command(*words)[0] == 0
    jobs = resolve_jobs([str(tmp_path / name)])
    assert [(job.workload.name, job.workload.constants, job.threads) for job in jobs] == [
        (CONV_SPEC, (1,), None),
        (MATMUL_SPEC, (), 4),
    ]
    assert set(imported(store, "workload_key")) == {(job.workload.key,) for job in jobs}
    (tmp_path / name).write_text("mine")
    assert command(*words)[0] == 2 and (tmp_path / name).read_text() == "mine"
