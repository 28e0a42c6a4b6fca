"""Settings files are read as they were typed."""

import io
import zipfile
from typing import Any

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.core import roofline
from workbench.core.errors import nearest
from workbench.core.host import files, yaml_text
from workbench.studies.conv_slices import sources

SHAPE = "{height: 8, width: 8, cin: 4, cout: 4, k: 3}"
WORDS = st.from_regex(r"[0-9a-zA-Z_.:+]{1,6}", fullmatch=True) | st.sampled_from(["no", "on", "0x0F", "1_1", "12.10"])


@given(st.dictionaries(WORDS.filter(lambda word: not word.endswith(":")), WORDS, min_size=1))
def test_names_and_values_stay_as_typed(pairs):
    pairs = {name: value for name, value in pairs.items() if value.lower() != "null" and not value.endswith(":")}
    text = "".join(f"{name}: {value}\n" for name, value in pairs.items())
    assert (yaml_text.load(text) or {}) == pairs


@given(WORDS.filter(lambda word: word.lower() != "null" and not word.endswith(":")))
def test_a_presets_value_is_typed_only_if_it_reads_back_the_same(word):
    assert str(yaml_text.load(f"a: {word}", parameters=True)["a"]).lower() == word.lower()


def test_what_yaml_itself_writes_reads_back():
    data = {"a": [1, 0.5, True, None, "007"], "b": {"c": "true"}}
    assert yaml_text.load(yaml.safe_dump(data), parameters=True) == data
    assert yaml_text.load("a: &x {k: 1}\nb: {<<: *x, j: 2}")["b"] == {"k": "1", "j": "2"}


NESTED = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "schema", "message"),
    [
        ("dry-run: true\ndry_run: false", dict[str, Any], "line 2: dry_run is given twice, once as dry-run"),
        ("params: {Reps: 3, reps: 9}", dict[str, dict], "reps is given twice"),
        ("name: X\nkind: cuda\ngbs: 1\ntflops: {bf16: 9, bfloat16: 1}", roofline.Card, "given twice.*bfloat16"),
        ("a: &a [*a]", dict[str, Any], "an alias refers to the value that holds it"),
        (NESTED, dict[str, Any], "over 200,000 values"),
    ],
)
def test_an_ambiguous_or_endless_file_is_refused(tmp_path, text, schema, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(wb.WorkbenchError, match=message):
        files.read_data(tmp_path / "a.yaml", schema)


def test_shapes_in_a_yml_file_beside_a_macos_file(tmp_path, monkeypatch):
    folder = tmp_path / "params/conv_shapes"
    folder.mkdir(parents=True)
    (folder / "mine.yml").write_text("".join(f"{name}: {SHAPE}\n" for name in ("1_1", "11", "on", "no")))
    (folder / "._mine.yaml").write_bytes(b"\0\5\x16\7\xff")
    monkeypatch.chdir(tmp_path)
    assert list(sources.read(None))[-4:] == ["1_1", "11", "on", "no"]


def test_an_npz_that_expands_past_the_limit_is_not_read(tmp_path, monkeypatch):
    array = io.BytesIO()
    np.save(array, np.zeros(1000))
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", array.getvalue())
    monkeypatch.setattr(files, "MAX_NPZ_BYTES", 5000)
    with pytest.raises(wb.WorkbenchError, match=r"expands to 8\.13 kB, and the limit is 5 kB"):
        files.read_npz(tmp_path / "a.npz")


def test_only_a_near_miss_is_suggested(tmp_path):
    assert "did you mean" not in nearest("target", ["budget_s", "dtype", "port"])
    assert nearest("budgte_s", ["budget_s", "dtype"]).startswith("did you mean budget_s")
    run = wb.start_run("mine", values={"out": tmp_path})
    run.add_row(median_ms=1, p95_ms=2)
    assert list(run.table("median_ms", "p90_ms", "limit")) == ["median_ms"]
    with pytest.raises(wb.WorkbenchError, match="no column medain_ms: did you mean median_ms"):
        run.table("medain_ms")


def test_a_folder_that_cannot_be_used_comes_with_its_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(wb.WorkbenchError, match="set out to a folder that you can write to"):
        wb.start_run("study", values={"out": tmp_path / "file/outputs"})
    for name in ("HOME", "WORKBENCH_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("os.getuid", lambda: 2**31 - 7)  # a container's user, who has no entry in passwd
    with pytest.raises(wb.WorkbenchError, match="set HOME, or WORKBENCH_CACHE"):
        files.cache_dir("ceilings")
