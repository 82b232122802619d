"""Whole models in the cache."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import tilewright as tw
from tests.kernels.frontends.onnx.graphs import loaded, planned
from tests.kernels.runtime.test_programs import chain
from tests.storage.builders import add_winner
from tilewright.kernels.backends.derive import default_schedule
from tilewright.kernels.graph import linking
from tilewright.kernels.target import host_target

X = np.linspace(-1, 1, 5 * 32, dtype="float32").reshape(5, 32)


@pytest.fixture
def links(monkeypatch):
    """The plans that this process packs and links."""
    seen, link = [], linking.link
    monkeypatch.setattr(linking, "link", lambda plan, *rest: seen.append(plan) or link(plan, *rest))
    return seen


def saved(folder, factor=1, **options):
    """The file, and what it should make of X."""
    model, weights = chain(2, 32, "rows")
    first = model.graph.initializer[0]
    first.CopyFrom(onnx.numpy_helper.from_array(factor * weights[0], first.name))
    (folder / "data").unlink(missing_ok=True)
    onnx.save(model, folder / "m.onnx", **options)
    return folder / "m.onnx", factor * X @ weights[0] @ weights[1]


def entries():
    return list(Path(os.environ["TILEWRIGHT_CACHE"]).iterdir())


def test_a_new_process_neither_parses_nor_compiles_and_can_still_record_and_refresh(tmp_path):
    path, wanted = saved(tmp_path)
    loaded(path)
    script = f"""
import sys, warnings, numpy as np, tilewright as tw
with warnings.catch_warnings(record=True) as caught:
    model = tw.load_model({str(path)!r}, 1)
x = np.float32({X.tolist()})
np.testing.assert_allclose(model(x), {wanted.tolist()}, atol=1e-5)
assert [(each.category, each.filename) for each in caught] == [(tw.UntunedWarning, "<string>")], caught
assert not {{"onnx", "pyarrow", "tilewright.kernels.graph.plan"}} & sys.modules.keys()
with tw.record():
    model(x)
print(flush=True), input()
assert tw.refresh() == 1 and all(layer.tuned for layer in model.profile(x).layers)
np.testing.assert_allclose(model(x), {wanted.tolist()}, atol=1e-5)
"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-P", "-c", script], stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        ((workload, _),) = planned(path, {"rows": [4, 5]}).workloads()
        add_winner(tw.Store(), workload, default_schedule(workload, host_target(), 1))
        path.unlink()
        process.communicate(b"\n")
    assert process.returncode == 0
    assert tw.Store().sql("SELECT sum(calls)::INT AS n FROM usage").to_pylist() == [{"n": 2}]


@pytest.mark.parametrize("external", [False, True])
def test_other_weights_under_the_same_name_and_time_are_noticed(tmp_path, links, external):
    options = {"save_as_external_data": True, "location": "data", "size_threshold": 0} if external else {}
    for factor in (1, 2, 1):
        path, wanted = saved(tmp_path, factor, **options)
        for file in tmp_path.iterdir():
            os.utime(file, (1, 1))
        for _ in range(2):
            assert_allclose(loaded(path)(X), wanted, atol=1e-5)
    assert len(links) == 2


def test_new_winners_other_settings_and_later_plans_each_get_a_program(tmp_path, links):
    path, _ = saved(tmp_path)
    for _ in range(2):
        loaded(path, {"rows": 5})
        loaded(path, threads=2)
        assert loaded(path)(X[:0]).shape == (0, 32)
    assert len(links) == 4
    ((workload, _),) = planned(path, {"rows": 5}).workloads()
    add_winner(tw.Store(), workload, default_schedule(workload, host_target(), 1))
    assert all(loaded(path, {"rows": 5})._kept[0].executable.image.tuned)


def test_any_damaged_entry_is_rebuilt(tmp_path):
    path, wanted = saved(tmp_path)
    loaded(path)
    for entry in entries():
        content = bytearray(entry.read_bytes())
        content[-len(content) // 4] ^= 0x40
        entry.write_bytes(content)
        model = loaded(path)
        assert_allclose(model(X), wanted, atol=1e-5)
        assert model(X[:0]).shape == (0, 32)
        assert_allclose(pickle.loads(pickle.dumps(model))(X), wanted, atol=1e-5)


def test_a_model_outlives_the_cache_and_its_file(tmp_path):
    path, wanted = saved(tmp_path)
    model = [loaded(path) for _ in range(2)][-1]
    path.write_bytes(b"something else")
    for entry in entries():
        entry.unlink()
    assert model(X[:0]).shape == (0, 32)
    assert_allclose(model(X), wanted, atol=1e-5)


def test_a_model_keeps_its_weights_when_its_external_data_is_written_over(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", "off")
    path, wanted = saved(tmp_path, save_as_external_data=True, location="data", size_threshold=0)
    model = loaded(path)
    with (tmp_path / "data").open("r+b") as file:
        file.write(bytes(1000))
    assert_allclose(pickle.loads(pickle.dumps(model))(X), wanted, atol=1e-5)


def test_weights_that_come_as_bytes_stay_out_of_the_cache():
    model, weights = chain(1, 32, "rows")
    loaded(model)
    assert not any(weights[0][0, :4].tobytes() in entry.read_bytes() for entry in entries())
