"""The manual names every column, and its recipes answer rightly."""

import re
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path

import pytest

from tests.storage import logs
from tests.storage.builders import champion, finish_run, register, start_run, task, trial, usage
from tilewright.kernels.ops.specs import workload
from tilewright.kernels.platform.machine import MachineClass
from tilewright.kernels.target import host_target
from tilewright.storage.importing.logs import import_log
from tilewright.storage.records import Baseline, Phases, Regression, Retiming
from tilewright.storage.store import Store
from tilewright.storage.tables import USAGE

COLUMNS, MANUAL = ((Path(__file__).parents[2] / "docs" / page).read_text() for page in ("columns.md", "sql.md"))
SHARED = COLUMNS.split("\n## Shared columns\n")[1].split("\n## ")[0]
SECTIONS = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^##|\Z)", COLUMNS, re.MULTILINE | re.DOTALL))
RECIPES = dict(re.findall(r"^(.+)\n\n```sql\n((?s:.*?))```", MANUAL, re.MULTILINE))


def test_every_view_has_a_section(store):
    views = {name for name in store.sql("SHOW TABLES")["name"].to_pylist() if not name.startswith("stored_")}

    assert views == set(SECTIONS)


@pytest.mark.parametrize("view", SECTIONS)
def test_a_section_names_the_columns_of_its_view_and_no_others(store, view):
    columns = set(store.sql(f"FROM {view}").column_names)
    tabled = re.findall(r"`(\w+)`", " ".join(re.findall(r"^- ([^:]*)", SECTIONS[view], re.MULTILINE)))

    assert set(tabled) <= columns <= set(re.findall(r"`(\w+)`", SHARED + SECTIONS[view]))


PRODUCT = workload("matmul:m=16,n=24,k=32")


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    """A store whose answers are known, with what could mislead a recipe: sizes, cores, inheritance, a fall back."""
    store = Store(tmp_path_factory.mktemp("recipes"))
    small, large = task("scale", sizes="8"), task("scale", sizes="800")
    for of, run, strategy, inherited, times in [
        (small, "a", "auto", 0, [4.0, 1.0, None]),
        (large, "a", "auto", 0, [400.0, 300.0, 100.0]),
        (small, "b", "tpe", 0, [2.0]),
        (small, "c", "tpe", 4, [0.5]),
    ]:
        facts = {"strategy": strategy, "inherited": inherited}
        store.add_trials(
            [
                trial(of, n, seconds, run, error_no=0 if seconds else 7, decisions={"s2.outer2.width": n}, **facts)
                for n, seconds in enumerate(times)
            ]
        )
    slow, fast = (
        replace(register(store, PRODUCT, host_target(), MachineClass(cpu, 1, 0, 0, 0), 1), flops=2e9)
        for cpu in ("slow", "fast")
    )
    store.add_champion(champion(slow, "x", 2.0, "a"))
    store.add_champion(champion(slow, "default", 4.0, "b", default_seconds=4.0, previous_seconds=5.0))
    store.add_champion(champion(fast, "x", 1.9, "a"))
    store.add_champion(won := champion(fast, "y", 1.0, "b", default_seconds=3.0, previous_seconds=2.0))
    store.add_baseline(Baseline(task=fast, fingerprint="y", seconds=4.0, numpy_seconds=6.0))
    store.add_baseline(Baseline(task=slow, fingerprint="x", seconds=1.0, numpy_seconds=6.0))
    store.add_regression(Regression.between(won, replace(won, seconds=1.5, host="another")))
    timed = {each.name: getattr(won, each.name) for each in fields(Retiming) if hasattr(won, each.name)}
    store.add_retimings(
        [Retiming(**timed | {"seconds": time}, role=role) for role, time in (("finalist", 1), ("default", 3))]
    )
    finish_run(
        store, replace(start_run(store, "a", {}), phases=Phases(build_seconds=3.0, timing_seconds=1.0)), "completed"
    )
    finish_run(store, start_run(store, "b", {}, "suite"), "completed")
    rows = [usage(fast, 1, 100, 200.0, "x"), usage(fast, 0, 50, 75.0, "y"), usage(small, 0, 5, 725.0, "")]
    store.directory.write_joined(USAGE, USAGE.encode(rows))
    (log := store.path / "log").write_text(logs.ansor() + "\n" + logs.ansor(times=[0.04]).replace("[4, 64", "[1, 64"))
    import_log(store, log, print)
    return store


ANSWERS = {
    "What did tuning gain": ("over_default over_numpy", [(3, 1.5), (1, None)]),
    "How many trials": ("run sizes trials_needed", [("a", "8", 2), ("a", "800", 3), ("b", "8", 1), ("c", "8", 1)]),
    "Which strategy": ("strategy runs seconds", [("auto", 1, 1), ("tpe", 1, 2), ("auto", 1, 100)]),
    "Which value": (
        "value trials best",
        [("0", 3, 4), ("1", 1, 2), ("0", 1, 0.005), ("1", 1, 2 / 300), ("2", 1, 0.02)],
    ),
    "One decision": ("run value", [("a", "0"), ("a", "1"), ("a", "2")] * 2 + [("b", "0"), ("c", "0")]),
    "Why do trials fail": ("error trials", [("RUN_TIMEOUT", 1)]),
    "Which winners were replaced": ("fell_back gain", [(True, 0.5), (False, 2)]),
    "How close": ("role behind", [("finalist", 1), ("default", 3)]),
    "What became slower": ("slowdown", [(1.5,)]),
    "Where did each run": ("phase share", [("build_seconds", 0.75), ("timing_seconds", 0.25)]),
    "Where does production": ("calls share tuned", [(5, 0.725, False), (150, 0.275, True)]),
    "What did last night": ("seconds_a_day expected observed", [(200, 100, 50)]),
    "Which machine": ("cpu", [("fast",)]),
    "Stored winners beside": ("threads ours cores theirs", [(1, 1, 4, 0.005), (1, 1, 1, 0.04)]),
}


@pytest.mark.parametrize("question", RECIPES, ids=lambda question: question[:24])
def test_a_recipe_gives_the_right_answer(known, question):
    ((columns, expected),) = (answer for start, answer in ANSWERS.items() if question.startswith(start))

    rows = known.sql(RECIPES[question]).select(columns.split()).to_pylist()

    assert Counter(tuple(row.values()) for row in rows) == Counter(expected)
