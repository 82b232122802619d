"""docs/sql.md names every column, and its recipes answer."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from tilewright.storage.tables import CHAMPIONS

MANUAL = (Path(__file__).parents[2] / "docs" / "sql.md").read_text()
SHARED = MANUAL.split("\n## Shared columns\n")[1].split("\n## ")[0]
SECTIONS = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^##)", MANUAL, re.MULTILINE | re.DOTALL))
RECIPES = dict(re.findall(r"^(.+)\n\n```sql\n((?s:.*?))```", MANUAL, re.MULTILINE))


def test_every_view_has_a_section(store):
    views = {name for name in store.sql("SHOW TABLES")["name"].to_pylist() if not name.startswith("stored_")}

    assert views == set(SECTIONS)


@pytest.mark.parametrize("view", SECTIONS)
def test_a_section_names_the_columns_of_its_view_and_no_others(store, view):
    columns = set(store.sql(f"FROM {view}").column_names)
    tabled = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| ([^|]*)", SECTIONS[view], re.MULTILINE)))

    assert set(tabled) <= columns <= set(re.findall(r"`(\w+)`", SHARED + SECTIONS[view]))


@pytest.mark.parametrize("question", RECIPES)
def test_a_recipe_has_an_answer(tuned, question):
    (row,) = tuned.rows("FROM best WHERE NOT pinned LIMIT 1")
    tuned.add_champion(replace(CHAMPIONS.decode(row), fingerprint="a successor", previous_seconds=1.0))

    assert tuned.sql(RECIPES[question]).num_rows > 0
