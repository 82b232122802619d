from dataclasses import replace

from tests.storage.write_fixture import MATMUL, ODD_NAME
from tilewright.storage.tables import CHAMPIONS


def test_the_page_shows_the_whole_store_in_a_browser_and_fetches_nothing(tuned, command, tmp_path, browser, program):
    program("dot")
    (row,) = tuned.rows("FROM best WHERE pinned")
    tuned.add_champion(replace(CHAMPIONS.decode(row), measured_at=row["measured_at"].timestamp() + 86400))
    path = tmp_path / "new folder" / "report.html"
    assert command("report", "-o", path, "--no-measure")[:2] == (0, f"{path}\n")

    page, fetched = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(path.as_uri())

    def text(selector):
        return page.locator(selector).inner_text()

    assert page.locator("#winners tr:has(td)").count() == 7 and ODD_NAME in text("#winners")
    pinned = text("#winners tr:has-text('pinned')")
    assert MATMUL in pinned and pinned.count("×") == 1  # its NumPy time is from no race
    assert "host another →" in text("#regressions") and "has taken 100% longer" in text(".alert")
    assert "INSTANTIATION_ERROR" in text("#failures") and "the tile is too wide" in text("#failures")
    assert [page.locator(f"#{name} img").count() for name in ("history", "curves", "schedules")] == [1, 7, 7]
    page.locator("#winners").get_by_role("link", name=MATMUL).first.click()
    assert "for " in text("details[open] pre")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("script").count() == 0
    assert [url for url in fetched if not url.startswith("data:")] == [path.as_uri()]
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_an_empty_store_gets_a_page_that_says_what_to_do(store, command, tmp_path):
    assert command("report", "-o", tmp_path / "report.html")[0] == 0

    assert "tilewright tune" in (tmp_path / "report.html").read_text() and not store.path.exists()


def test_damage_a_failed_run_and_a_lost_winner_are_named_and_the_rest_is_shown(tuned, command, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # no Graphviz
    (tuned.path / "trials" / "cut.parquet").write_bytes(b"PAR1")
    tuned.finish_run(tuned.start_run("last", {}), "failed", "build of <b>: no luck")
    (row,) = tuned.rows("FROM best WHERE pinned")
    tuned.add_champion(replace(CHAMPIONS.decode(row), trace="{"))

    status, _, err = command("report", "-o", tmp_path / "report.html", "--no-measure")

    page = (tmp_path / "report.html").read_text()
    assert status == 0 and "cut.parquet" in err
    facts = ["cut.parquet", "build of &lt;b&gt;: no luck", "cannot be rebuilt", "needs Graphviz", "softmax:"]
    assert [fact for fact in facts if fact not in page] == []


def test_a_report_replaces_only_a_report_and_keeps_its_mode(store, command, tmp_path):
    (path := tmp_path / "report.html").write_text("<title>My own page</title>")
    assert command("report", "-o", path)[0] == 2 and "My own" in path.read_text()
    path.unlink()
    command("report", "-o", path)
    path.chmod(0o600)
    assert command("report", "-o", path)[0] == 0 and path.stat().st_mode & 0o777 == 0o600
