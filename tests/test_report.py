"""What a colleague sees first, at a desk and on a phone."""

import base64
import re

import mistune
import nbformat
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markupsafe import Markup
from records import run, store, timed
from support import ROOT, chromium, text_faults

import workbench as wb
from workbench.core import display, record
from workbench.report import headline
from workbench.report import page as report

ROW = timed("a", 12.0, x_floor=1.5, floor_ms=8.0, binds="memory", rel_l2=0.004)


def loaded(*rows, **changes):
    return {"summary": {}, "warnings": [], "finding": None} | run(*rows, **changes)


@pytest.mark.parametrize(
    ("stored", "values"),
    [
        (loaded(ROW), ["12 ms", "1.50×", "right"]),
        (loaded(timed("a", 12.0)), ["12 ms", "no floor", "not checked"]),
        (loaded(ROW, {"status": "wrong"}, status="failed"), ["12 ms", "1.50×", "wrong"]),
        (loaded(ROW, status="crashed"), ["12 ms", "1.50×", "unknown"]),
        (loaded({"status": "ok", "floor_ms": 8.0}), ["not timed", "8 ms", "not checked"]),
        (
            loaded(timed("a", 1.0), {"status": "ok", "numerics": "emulated", "rel_l2": 0.1}),
            ["1 ms", "no floor", "emulated only"],
        ),
        (loaded(timed("b", 1.0), summary={"headline": ROW}), ["12 ms", "1.50×", "right"]),
    ],
)
def test_the_three_answers(stored, values):
    assert [answer.value for answer in headline.summary_cards(stored)] == values


def test_the_lead_is_one_sentence():
    assert headline.lead("GR00T N1.6 takes 1.5 ms. It is right. Yes.") == (
        "GR00T N1.6 takes 1.5 ms.",
        "It is right. Yes.",
    )


@given(st.text("ab_ *`|<>[]()!\\&#~\n", min_size=1).filter(str.strip))
def test_text_stays_text_in_markdown(text):
    html = mistune.create_markdown(escape=False, plugins=["table"])(display.markdown_table([{"a": f"{text}.", "b": 1}]))
    cell = html.split("<td")[1].split(">", 1)[1].split("</td>")[0]
    assert "<" not in cell
    assert Markup(cell).unescape() == " ".join(f"{text}.".split())


def test_the_markdown_has_the_answers_and_the_main_table():
    text = report.to_markdown(loaded(ROW, finding="It is quick. It is right."))
    assert text.startswith("**It is quick.**")
    assert "| 12 ms | 1.50× | right |" in text and "| a | 12 | 1.5 | 8 | 0.004 | ok |" in text


@pytest.mark.slow
def test_a_long_report_on_a_phone_in_the_dark(tmp_path):
    from playwright.sync_api import sync_playwright

    rows = [ROW | {"name": f"row {i}", "median_ms": float(1000 * (i % 7) + i), "unfused_ms": 9.0} for i in range(12)]
    png, metadata = wb.plots.time_against_floor(wb.table(rows), by=["name"])._repr_png_()
    cells = []
    for i in range(5):
        outputs = [
            {"data": {"image/png": base64.b64encode(png).decode()}, "metadata": {"image/png": metadata}},
            {"data": {"text/html": wb.table(rows)._repr_html_() + "<script>document.title = 'ran'</script>"}},
        ]
        code = nbformat.v4.new_code_cell("x", outputs=[nbformat.v4.new_output("display_data", **o) for o in outputs])
        cells += [nbformat.v4.new_markdown_cell(f"## Part {i}"), code]
    folder = store(tmp_path / "run", run(*rows, finding="It is quick."))
    (folder / "report.html").write_text(report.render(record.load(folder), {"cells": cells}))

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium())
        page = browser.new_page(viewport={"width": 390, "height": 800}, color_scheme="dark")
        page.goto((folder / "report.html").as_uri())
        assert (page.title(), page.locator("nav a").count()) == ("study", 5)
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 20, 20)"
        picture = page.locator("img").first.bounding_box()
        assert picture["x"] + picture["width"] <= 390
        assert 9.5 / 72 * picture["width"] / 5.4 > 8.5  # pixels of text
        table = page.locator(".output table").first
        table.get_by_role("columnheader", name="median_ms").click()
        assert table.locator("td:nth-child(4)").all_inner_texts()[:4] == ["0", "7", "1,001", "1,008"]


@pytest.mark.slow
def test_a_wide_table_scrolls_and_sorts_by_its_units(tmp_path):
    from playwright.sync_api import sync_playwright

    filler = {f"a_long_column_{k}": 1234.5 for k in range(20)}
    wide = [ROW | {"name": f"row {i}"} | filler | {"flops": 2e9, "total_bytes": 1200 * 2**i} for i in range(30)]
    made = store(tmp_path / "run", run(*wide, finding="It is quick."))
    report.write(made)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium()).new_page()
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            for path in [*ROOT.glob("outputs/reference/*/*/report.html"), made / "report.html"]:
                page.goto(path.as_uri())
                assert page.evaluate("document.documentElement.scrollWidth") == width, path
            assert page.locator(".output td:visible").count() == 30 * (len(wide[0]) - 1)  # all but the samples
            last = page.get_by_role("columnheader", name="total_bytes")
            last.dblclick()
            assert last.bounding_box()["x"] < width
            assert page.locator(".output tbody tr").first.locator("td").all_inner_texts()[-2:] == ["2 GFLOP", "644 GB"]


def visible(stored, *shown):
    outputs = [nbformat.v4.new_output("display_data", {"text/html": thing._repr_html_()}) for thing in shown]
    cells = [nbformat.v4.new_markdown_cell("# A study"), nbformat.v4.new_code_cell("x", outputs=outputs)]
    return report.render(stored, {"cells": cells}).partition("<body>")[2]


def test_the_head_names_the_model_and_no_cell_repeats_it(tmp_path):
    stored = loaded(ROW | {"model": "Net<1>"}, finding="It is quick. It is right.", warnings=["a: it was noisy"])
    started = wb.start_run("s", values={"out": tmp_path})
    shown = [wb.Note("It is quick. It is small."), wb.Note(stored["finding"]), wb.Hint("Set depth."), started]
    body = visible(stored, *shown, display.Caution("Warning: it was noisy."), display.Caution("Warning: it was hot."))
    once = ["It is quick.", "It is right.", "It is small.", "it was noisy", "it was hot", headline.FLOOR]
    assert [body.count(text) for text in once] == [1] * len(once)
    assert "Set depth" not in body and started.folder.name not in body
    assert "Net&lt;1&gt;" in re.search("<h1>.*</h1>", body)[0]


def test_floors_of_two_devices_say_whose_they_are():
    rows = [ROW | {"floor_device": "a CPU"}, {"name": "b", "status": "ok", "floor_ms": 1.0, "floor_device": "Thor"}]
    assert [row["floor_device"] for row in headline.main_table(loaded(*rows))] == ["a CPU", "Thor"]


@pytest.mark.parametrize("ms", [0.0012, 12.0, 123456.0])
@pytest.mark.parametrize("name", ["bf16", "torch_bf16 plain tiny synthetic computed " + "memory " * 20, "x" * 90])
def test_long_names_and_numbers_fit_their_plots(name, ms):
    rows = [ROW | {"name": f"{name} {i}", "median_ms": ms * i, "floor_ms": ms / 2, "unfused_ms": ms} for i in (1, 2, 9)]
    taps = [{"tap": f"{name}.{i}", "status": "ok", "rel_l2": 1e-3 * i, "limit": 0.01} for i in range(1, 30)]
    for plot in (
        wb.plots.time_against_floor(wb.table(rows), by=["name"]),
        wb.plots.error_by_depth(wb.table([*taps, {"tap": name, "status": "wrong", "rel_l2": 0.5}])),
        wb.plots.samples(wb.Timing([ms * (1 + i % 7 / 50) for i in range(50)])),
    ):
        assert text_faults(plot) == []
        assert plot.axes[0].get_position().width > 0.4


def test_overlapping_and_clipped_text_is_found():
    fig, _ = wb.plots.figure()
    for x, text in ((0.5, "one"), (0.5, "two"), (0.99, "three")):
        fig.text(x, 0.5, text)
    assert text_faults(fig) == ["three", ("one", "two")]


@pytest.mark.slow
def test_the_plots_of_real_profiles_have_no_clipped_or_overlapping_text(shared):
    for path in [*shared.glob("samples/traces/*.json.gz"), *shared.glob("samples/profiles/*.csv")]:
        assert text_faults(wb.read_profile(path).plot()) == [], path.name


def test_the_markdown_of_a_study_with_figures_of_its_own_has_them():
    assert "| import | 0.04 | ok |" in report.to_markdown(loaded({"name": "import", "seconds": 0.04, "status": "ok"}))
