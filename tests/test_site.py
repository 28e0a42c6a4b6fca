import json
import platform

import nbformat
import pytest
from records import run, store, timed
from support import ROOT, chromium

import workbench as wb
from workbench.core import record
from workbench.report import anonymous, headline, runs, trends
from workbench.tools import cli


@pytest.fixture
def outputs(tmp_path):
    for day, ms in enumerate([10, 10.1, 15, 15], 1):
        stored = run(timed("<b>x</b>", ms), started=f"2026-01-0{day}T00:00:00+00:00", finding=f"It takes {ms} ms.")
        store(tmp_path / f"outputs/study/{day}", stored)
    store(tmp_path / "outputs/study/1/rounds/study/5", run(timed("round", 1)))
    private = run(
        timed("y", 1),
        study="other",
        started="2026-02-01T00:00:00+00:00",
        params={"checkpoint": "/home/alice/secret plans/v2", "sample": "data/hidden.npz"},
        weights="checkpoint /home/alice/secret plans/v2 (fingerprint 12)",
        warnings=["falcon is held by alice, pid 3: /opt/venv/bin/python"],
    )
    cell = nbformat.v4.new_code_cell("sample = 'data/hidden.npz'")
    cell.outputs = [nbformat.v4.new_output("stream", name="stdout", text="reading ~/notes/todo on falcon.lab")]
    nbformat.write(
        nbformat.v4.new_notebook(cells=[cell]), store(tmp_path / "outputs/other/6", private) / "notebook.ipynb"
    )
    (store(tmp_path / "outputs/study/cut", {}) / "record.json").write_text(json.dumps(run())[:50])
    store(tmp_path / "outputs/study/odd", run({"status": "ok", "median_ms": "fast"}))
    return tmp_path / "outputs"


def test_load_runs(outputs):
    with pytest.warns(UserWarning, match="skipped") as damaged:
        frame = wb.load_runs(outputs)
    assert sorted("cut" in str(warning.message) for warning in damaged) == [False, True]
    assert frame.median_ms.tolist() == [10, 10.1, 15, 15, 1]
    assert frame.groupby("study").run.count().to_dict() == {"other": 1, "study": 4}


def test_a_run_whose_process_is_gone_counts_as_crashed(tmp_path):
    store(tmp_path / "a", run(timed("x", 1), status="running", environment={"host": platform.node(), "pid": 2**22 + 1}))
    assert wb.load_runs(tmp_path).run_status.tolist() == ["crashed"]


def test_the_site_in_a_browser(outputs, tmp_path, capsys):
    from playwright.sync_api import sync_playwright

    assert cli.main(["site", str(outputs), "--out", str(tmp_path / "site")]) == 0
    assert "cut/record.json" in capsys.readouterr().err
    requests = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium()).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "site/index.html").as_uri())
        assert (page.locator("tr.run:visible").count(), page.locator("circle.regression").count()) == (5, 1)
        page.fill("#filter", "study GATE")
        assert "<b>x</b> is provisionally slower: 10.1 ms to 15 ms" in page.locator("tr.run:visible").inner_text()
        page.locator("tr.run:visible a").click()
        assert page.locator(".finding").inner_text() == "It takes 15 ms."
        page.go_back()
        assert (page.input_value("#filter"), page.locator("tr.run:visible").count()) == ("study GATE", 1)
        page.set_viewport_size({"width": 390, "height": 800})
        page.fill("#filter", "slower")
        mark = page.locator("tr.run:visible .bad").bounding_box()
        assert mark["x"] + mark["width"] <= 390
        page.locator("tr.run:visible a").click()
        page.get_by_text("All runs").click()
        assert (page.input_value("#filter"), page.locator("tr.run:visible").count()) == ("slower", 1)
        for words, listed, charts in (("falcon.lab ok", 5, 1), ("hidden.npz", 1, 0), ("nothing", 0, 0)):
            page.fill("#filter", words)
            assert (page.locator("tr.run:visible").count(), page.locator("figure:visible").count()) == (listed, charts)
            assert page.locator("#no-trend").is_visible() == (not charts)
    assert all(url.startswith(("file:", "data:")) for url in requests)


def test_an_anonymous_site_replaces_an_open_one(outputs, tmp_path):
    def text(*flags):
        assert cli.main(["site", str(outputs), "--out", str(tmp_path / "site"), *flags]) == 0
        return "".join(path.read_text() for path in (tmp_path / "site").rglob("*.html"))

    secrets = ["alice", "falcon", "plans", "hidden.npz", "/opt/venv", "notes/todo"]
    public, anonymous = text(), text("--anonymous")
    assert [word for word in secrets if word in public] == secrets
    assert [word for word in secrets if word in anonymous] == []
    assert "<b>15 ms</b>" in anonymous and "row 1 is provisionally slower" in anonymous


def planted(value):
    """With a secret in every text, and in a new field of every object."""
    if isinstance(value, dict):
        return {name: planted(item) for name, item in value.items()} | {"zyzzyva": "zyzzyva", "port_number": 8675309}
    if isinstance(value, list):
        return [planted(item) for item in value]
    return f"{value} zyzzyva" if isinstance(value, str) else "zyzzyva" if value is None else value


def test_an_anonymous_site_publishes_no_secret_from_any_field(tmp_path):
    stored = json.loads((ROOT / "tests/stored/record.json").read_text())
    stored["rows"] = [{name: value for name, value in row.items() if value is not None} for row in stored["rows"]]
    secret = planted(stored) | {"schema": stored["schema"], "error": "Traceback: /zyzzyva/a.py"}
    variants = [secret] + [stored | {name: value} for name, value in secret.items()]
    for i, variant in enumerate(variants):
        folder = store(tmp_path / f"outputs/zyzzyva/zyzzyva{i}", variant)
        (folder / "report.html").write_text("zyzzyva")
        nbformat.write(
            nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("zyzzyva")]), folder / "notebook.ipynb"
        )
    assert cli.main(["site", str(tmp_path / "outputs"), "--out", str(tmp_path / "site"), "--anonymous"]) == 0
    pages = list((tmp_path / "site").rglob("*.html"))
    published = "".join(f"{path.name} {path.read_text()}" for path in pages).lower().replace(",", "")
    assert len(pages) == len(variants) + 1
    assert "zyzzyva" not in published and "8675309" not in published
    assert f"{stored['rows'][0]['median_ms']:.0f} ms" in published


def test_the_site_never_replaces_other_files(outputs, capsys):
    assert cli.main(["site", str(outputs), "--out", str(outputs)]) == 1
    assert "holds other files" in capsys.readouterr().err


def test_init_keeps_what_is_there(tmp_path, capsys):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks/denoise.ipynb").write_text("mine")
    assert cli.main(["init", str(tmp_path)]) == 0
    assert (tmp_path / "notebooks/denoise.ipynb").read_text() == "mine"
    assert "kept your" in capsys.readouterr().out
    for name in ("notebooks/compare.ipynb", "params/policies/bf16.yaml"):
        assert (tmp_path / name).read_bytes() == (ROOT / name).read_bytes()


def test_doctor_names_clashes_broken_imports_and_lock_holders(tmp_path, monkeypatch, capsys):
    from workbench.core.host import lock
    from workbench.tools import doctor

    for name in doctor.CUDA_BUILD:
        (tmp_path / f"{name}.py").write_text("raise OSError('no libfoo')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("TT_METAL_WATCHER", "1")
    with wb.open_session("cpu"):
        assert cli.main(["doctor"]) == 0
        holder = lock.holder(lock.path_of("cpu"))
    shown = capsys.readouterr().out
    assert all(text in shown for text in (f"cpu is held by {holder}", "TT_METAL_WATCHER is set", "no libfoo"))
    both = {"numpy": "2.1", "ttnn": "1", "onnxruntime": "1", "onnxruntime-gpu": "1"}
    assert [line.split()[0] for line in doctor.clashes(both)][:2] == ["onnxruntime", "ttnn"]


def marked(*records):
    entries = [trends.Entry({"summary": {}} | stored, "") for stored in records]
    charts = [chart for group in trends.series(entries) if (chart := trends.chart(group))]
    return [i for i, entry in enumerate(entries) if entry.failures], charts


def test_a_creep_within_the_noise_of_each_step_is_marked():
    slower, (chart,) = marked(
        *(run(timed("x", 10 * 1.12**i, spread=0.2), implementation=f"port@{i}") for i in range(8))
    )
    assert slower == [4]  # the first that is beyond the quarter by which one round may differ
    assert all(point["span"][0] < point["ms"] < point["span"][1] for point in chart["lines"]["x"])
    assert marked(*(run(timed("x", 10 + i % 2, spread=0.2)) for i in range(8)))[0] == []


@pytest.mark.parametrize("rounds", [1, 3])
@pytest.mark.parametrize("ms", [5, 10, 11.2, 20])
def test_a_trend_rings_what_the_gate_fails(tmp_path, ms, rounds):
    sides = [run(timed("x", time, rounds_ms=[time] * rounds)) for time in (10, ms)]
    folders = [str(store(tmp_path / name, side)) for name, side in zip("ab", sides, strict=True)]
    assert len(marked(*sides)[0]) == cli.main(["compare", *folders, "--fail-on-regression"])


@pytest.mark.parametrize(("commit", "is_code"), [("aaa", False), ("bbb", True)])
def test_a_trend_names_both_commits_and_blames_no_unchanged_code(tmp_path, commit, is_code):
    store(tmp_path / "runs/1", run(timed("x", 10)))
    store(tmp_path / "runs/2", run(timed("x", 20), started="2026-01-02T09:30", implementation=f"port:make@{commit}"))
    assert cli.main(["site", str(tmp_path / "runs"), "--out", str(tmp_path / "site")]) == 0
    index = (tmp_path / "site/index.html").read_text()
    caption = index.split("<figcaption>")[1].split("</figcaption>")[0]
    assert all(part in caption for part in (f"2026-01-02 09:30 ({commit})", "00:00 (aaa)", "10 ms to 20 ms"))
    assert ("Regression" in index) == is_code


def test_the_workbenchs_commit_is_not_taken_for_that_of_a_users_code():
    runs = [run(timed("x", ms), implementation="port:make", environment={"commit": "aaa"}) for ms in (10, 20)]
    _, (chart,) = marked(*runs)
    assert "commit" not in chart["standing"] and "aaa" not in chart["standing"]


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 390])
def test_the_list_sorts_and_back_returns_to_the_same_place(tmp_path, width):
    from playwright.sync_api import sync_playwright

    times = [(37 * i % 40 + 1) * 50 for i in range(40)]
    for i, ms in enumerate(times):
        store(tmp_path / f"runs/{i}", run(timed("x", ms), started=f"2026-01-01T00:{i:02}"))
    assert cli.main(["site", str(tmp_path / "runs"), "--out", str(tmp_path / "site")]) == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium())
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.goto((tmp_path / "site/index.html").as_uri())
        page.get_by_role("columnheader", name="Result").click()
        assert page.locator("tr.run b").all_inner_texts() == [f"{ms:,} ms" for ms in sorted(times)]
        link = page.locator("tr.run a").nth(30)
        link.scroll_into_view_if_needed()
        place = link.bounding_box(), link.inner_text()
        for back in (page.go_back, page.get_by_text("All runs").click):
            link.click()
            page.wait_for_url("**/reports/*")
            back()
            page.wait_for_url("**/index.html#*")
            assert (link.bounding_box(), link.inner_text()) == place


def test_a_newly_wrong_run_gets_a_ring():
    wrong = run({"name": "x", "status": "wrong"}, status="failed")
    found, (chart,) = marked(run(timed("x", 10)), wrong, wrong, run(timed("x", 10)))
    assert found == [1]
    assert [(point["regressed"], point["timed"]) for point in chart["lines"]["x"]][:2] == [(False, True), (True, False)]


def test_hosts_with_other_core_counts_have_their_own_trends():
    def on(cores, ms):
        return run(timed("x", ms), device={"kind": "cpu", "name": "a CPU", "mode": "real", "facts": {"cores": cores}})

    found, charts = marked(on(16, 1), on(2, 8), on(16, 1), on(2, 8))
    assert (found, len(charts)) == ([], 2)


def test_a_profiles_total_is_charted():
    def profile(ms, model):
        op = {"name": "op", "status": "ok", "clock": "profiler", "device_us": 5}
        return run(op, summary={"headline": {"median_ms": ms}}, work={"model": model})

    found, (chart,) = marked(profile(4.77, "a"), profile(999, "b"), profile(11.7, "a"))
    assert (found, [point["ms"] for point in chart["lines"][trends.WHOLE]]) == ([2], [4.77, 11.7])


@pytest.mark.parametrize("path", sorted(ROOT.glob("outputs/reference/*/*")), ids=lambda path: path.parent.name)
def test_the_anonymous_site_has_the_ordinary_ones_figures(path):
    stored = runs.read(path)
    published = anonymous.Publisher().publish(stored)
    assert [answer.value for answer in headline.summary_cards(published)] == [
        answer.value for answer in headline.summary_cards(stored)
    ]
    for own, row in zip(stored["rows"], published["rows"], strict=True):
        assert record.time_ms(own) == record.time_ms(row)
        assert all(row[name] == own[name] for name in row.keys() & set(anonymous.FIGURES))
