"""The manual's examples run, and its links lead somewhere."""

import html
import inspect
import json
import operator
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import BIN, ROOT, Result, examples

import workbench as wb
from workbench.runner import parameters

CALLS = (wb.check_port, wb.measure, wb.profile, wb.read_profile, wb.predict, wb.search_precision, wb.sweep)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "code",
    examples("measuring")[:1] + examples("records") + examples("reference"),
    ids=lambda code: re.search(r'start_run\("(\w+)', code)[1],
)
@pytest.mark.slow
def test_scripts(tmp_path, code):
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = Result(0, "", "", tmp_path / "outputs")
    assert result.record["status"] == "ok"
    assert result.record["finding"] in html.unescape(result.report)
    assert result.record["rows"]
    for row in result.record["rows"]:
        assert row["median_ms"] == pytest.approx(np.median(row["samples_ms"]))


@pytest.mark.parametrize("page", ["calls", "profiling", "predicting"])
@pytest.mark.slow
def test_the_calls_run_and_write_no_file(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    (code,) = examples(page)
    exec(code, {})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_readme_shows_what_its_example_prints(tmp_path):
    (code,) = examples("../README")
    (tmp_path / "example.py").write_text(code)
    printed = subprocess.check_output([sys.executable, "example.py"], cwd=tmp_path, text=True)
    shown = re.search(r"```text\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    ratio = re.compile(r"[\d,]+(?= times)")  # its last digits depend on the processor
    assert ratio.sub("", printed).split() == ratio.sub("", shown).split()
    ratios = [int(ratio.search(text)[0].replace(",", "")) for text in (printed, shown)]
    assert ratios[0] == pytest.approx(ratios[1], rel=0.01)


@pytest.mark.slow
def test_a_precision_policy_and_a_gate_from_the_shell(tmp_path):
    (tmp_path / "mine.py").write_text(examples("running")[0])
    section = (ROOT / "docs/running.md").read_text().partition("### A precision policy, and a gate")[2]
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    for line in re.search(r"```sh\n(.*?)```", section, re.S)[1].splitlines():
        done = subprocess.run(line, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
        promised = line.partition("# fails: ")[2]
        assert done.returncode == bool(promised), (line, done.stderr)
        assert promised in done.stdout + done.stderr, line
    searched, applied = (Result(0, "", "", tmp_path / out).record for out in ("search", "outputs"))
    assert searched["summary"]["search"]["rel_l2"] < 0.025
    assert 0.002 < applied["summary"]["rel_l2"] < 0.025


def test_every_argument_of_a_call_and_of_the_general_notebooks_is_named():
    text = "".join(page.read_text() for page in PAGES)
    spans = re.findall(r"`([^`\n]+)`", text)
    named = set(re.findall(r"\w+", " ".join(spans).replace("-", "_").replace("__", "")))
    names = {name for call in CALLS for name in inspect.signature(call).parameters}
    for study in ("your_model", "profile", "tt_profile", "compare"):
        names |= parameters.declared(json.loads((ROOT / f"notebooks/{study}.ipynb").read_text())).keys()
    assert names - named == set()


def test_the_reference_has_every_public_name_and_no_other():
    page = (ROOT / "docs/reference.md").read_text()
    assert {name for name in wb.__all__ if f"`wb.{name}" not in page} == set()
    for path in re.findall(r"`wb\.([\w.]+)", page):
        operator.attrgetter(path)(wb)


def test_every_kind_of_warning_is_listed():
    source = "".join(path.read_text() for path in ROOT.glob("workbench/**/*.py"))
    page = (ROOT / "docs/records.md").read_text()
    assert {kind for kind in re.findall(r'RunWarning\(\s*"(\w+)"', source) if f"`{kind}`" not in page} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
