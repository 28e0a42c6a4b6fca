"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, Result, examples, needs_ttnn


def write_policy(path):
    import onnx.parser

    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[1, 48] x) => (float[1, 48] y) { y = Tanh(x) }'
    onnx.save(onnx.parser.parse_model(text), path)


@pytest.mark.parametrize("code", examples("extending"), ids=lambda code: re.search(r'start_run\("(\w+)', code)[1])
@pytest.mark.slow
def test_extending(tmp_path, code):
    if "ttnn" in code:
        needs_ttnn()
    write_policy(tmp_path / "policy.onnx")
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = Result(0, "", "", tmp_path / "outputs")
    assert result.record["status"] == "ok"
    assert result.record["finding"] in result.report
    for row in result.record["rows"]:
        assert row["median_ms"] == (None if "tt-mock" in code else pytest.approx(np.median(row["samples_ms"])))


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.stem)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
