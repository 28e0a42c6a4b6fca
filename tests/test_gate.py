"""What the gate cannot compare, it does not pass."""

import json

import numpy as np
import pytest
from records import run, store, timed
from support import run_cells

import workbench as wb
from workbench.core import kept
from workbench.report import compare, sides, trends
from workbench.tools import cli

X = timed("x", 10)
TAP = {"name": "x", "tap": "layer.0", "status": "ok", "rel_l2": 0.01}


def gate(tmp_path, capsys, a, b, *flags):
    code = cli.main(["compare", str(store(tmp_path / "a", a)), str(store(tmp_path / "b", b)), *flags])
    printed = capsys.readouterr()
    return code, printed.out, printed.err


@pytest.mark.parametrize(
    ("a", "b", "why"),
    [
        (run(X | {"flops": 10**6}), run(timed("x", 55, flops=24 * 10**6)), "x: it is slower"),
        (run(X), run(status="running"), "B did not finish"),
        (run(X), run(X, status="running"), "B did not finish"),
        (run(X, status="failed"), run(X, status="crashed"), "B crashed"),
        (run(X), run(), "only in A"),
        (run(), run(X), "A has no rows"),
        (run(TAP), run(), "B has no rows"),
        (run(X, timed("y", 1)), run(X, {"name": "y", "status": "rejected"}), "y: B is rejected"),
        (run(X, timed("y", 1)), run(X, {"name": "y", "status": "ok"}), "y: not timed"),
        (run(X, timed("y", 1)), run(X), "y: only in A"),
        (run(X | {"rounds_ms": [10, 10, 10]}), run(timed("x", 30, rounds_ms=[30, 31, 45])), "it is slower"),
        (run(X | {"rounds_ms": [10, 10, 10]}), run(timed("x", 20, rounds_ms=[20, 20, 60])), "every round"),
        (run(X), run(X, work={"size": "tiny"}), "another size"),
        (run(TAP), run(TAP, work={"size": "tiny"}), "another size"),
        (run(TAP), run(TAP | {"name": "y"}), "no row of A has a match"),
        (run(TAP), run(TAP | {"status": "wrong"}), "B is wrong"),
        (run(X | {"median_ms": None}), run(X), "A has no time"),
        (run(X | {"samples_ms": [10]}), run(X | {"median_ms": 5, "samples_ms": [5]}), "one sample gives no verdict"),
    ],
)
def test_the_gate_fails_and_says_why(tmp_path, capsys, a, b, why):
    code, _, complaint = gate(tmp_path, capsys, a, b, "--fail-on-regression")
    assert (code, why in complaint) == (1, True)


def test_the_gate_passes_new_rows_and_sound_taps_and_lists_no_tap(tmp_path, capsys):
    a = run(X, TAP, row_key=["name", "tap"])
    b = run(X, timed("new", 3), TAP | {"rel_l2": 0.02}, row_key=["name", "tap"])
    code, printed, _ = gate(tmp_path, capsys, a, b, "--fail-on-regression")
    assert (code, "layer.0" in printed, "only in B" in printed) == (0, False, True)


def test_a_change_in_flops_is_shown():
    (verdict,) = compare.compare(run(X | {"flops": 10**6}), run(timed("x", 55, flops=24 * 10**6)))
    assert verdict.work == "FLOPs 1 MFLOP to 24 MFLOP"


def test_rounds_of_unchanged_code_seldom_fail():
    rounds = np.exp(np.random.default_rng(0).normal(0, 0.1, (400, 2, 3))).tolist()
    verdicts = [compare.judge_row("x", X | {"rounds_ms": a}, X | {"rounds_ms": b}) for a, b in rounds]
    assert sum(bool(verdict.failure) for verdict in verdicts) <= 6


def denoise(policy, ms, emulated, **changes):
    rows = [timed("", ms, policy=policy, dtype="float32", numerics="native", flops=9)]
    for name in emulated:
        error = {"mixed_dit": 0.01, "bfp4_dit": 0.2}[name]
        rows.append({"status": "ok", "policy": name, "dtype": name, "numerics": "emulated", "rel_l2": error})
    return run(*rows, row_key=["policy", "dtype", "numerics"], params={"policy": policy}, **changes)


@pytest.mark.parametrize("both", [[], ["mixed_dit", "bfp4_dit"]])
def test_two_policies_that_ran_in_one_format_differ_only_in_accuracy(both):
    a = denoise("mixed_dit", 20, both or ["mixed_dit"])
    b = denoise("bfp4_dit", 11, both or ["bfp4_dit"])
    native, emulated = compare.compare(a, b)
    assert (native.verdict, native.ratio, emulated.accuracy) == ("same", None, "rel_l2 0.01 to 0.2")
    assert "timed work was the same" in native.reason
    assert compare.compare(b, a | {"implementation": "port:make@bbb"})[0].verdict == "slower"


def profile(**times_us):
    rows = [{"name": op, "status": "ok", "clock": "profiler", "device_us": us} for op, us in times_us.items()]
    return run(*rows, summary={"device_ms": sum(times_us.values()) / 1e3})


def test_profiles_are_compared_by_kind_and_as_a_whole():
    verdicts = compare.compare(profile(matmul=100, add=2, norm=50), profile(matmul=80, add=2.5, new=200))
    found = {verdict.row: verdict.verdict for verdict in verdicts if verdict.ratio}
    assert found == {"matmul": "faster", "all ops": "slower"}
    assert compare.failure(compare.compare(profile(matmul=100, add=20), profile(matmul=100))) is None


def kept_run(tmp_path, outputs):
    started = wb.start_run("study", values={"out": tmp_path})
    started.add_row(**X)
    if outputs is not None:
        started.keep_outputs("x", outputs)
    started._writer.save(started._stamped() | {"status": "ok"})
    started.record["status"] = "ok"
    return started.folder


LARGE = np.random.default_rng(0).standard_normal((600, 600), np.float32)
UNSAMPLED = np.setdiff1d(np.arange(LARGE.size), kept.sample_places(LARGE.size))[0]
MASKED = np.where(np.eye(9, dtype=bool), np.float32(-1e9), LARGE[:9, :9])


def spoiled(values, value):
    values = values.copy()
    values.flat[UNSAMPLED] = value
    return values


@pytest.mark.parametrize(
    ("a", "b", "code", "text"),
    [
        ({"y": LARGE}, {"y": LARGE}, 0, "identical"),
        (LARGE, LARGE * np.float32(1 + 1e-6), 0, "on a sample"),
        (LARGE, LARGE * 1.01, 1, "relative L2 error"),
        (LARGE, spoiled(LARGE, np.nan), 1, "outside the sample"),
        (LARGE, spoiled(LARGE, 30), 1, "outside the sample"),
        (LARGE.astype(int), spoiled(LARGE.astype(int), 9), 1, "outside the sample"),
        (LARGE, LARGE.reshape(300, -1), 1, "shape went from"),
        (MASKED, np.where(MASKED < -1e8, MASKED, -MASKED), 1, "changed"),
        ([LARGE, np.arange(3)], [LARGE, np.arange(3) + 1], 1, "output 1"),
        ([LARGE, LARGE], [LARGE], 1, "only one side has output 1"),
        (LARGE, None, 1, "only A kept them"),
        (None, LARGE, 1, "A kept no outputs"),
    ],
)
def test_changed_answers(tmp_path, capsys, a, b, code, text):
    folders = [str(kept_run(tmp_path, outputs)) for outputs in (a, b)]
    assert cli.main(["compare", *folders, "--fail-on-change"]) == code
    assert text in capsys.readouterr().out
    assert cli.main(["compare", *folders, "--fail-on-regression"]) == 0


@pytest.mark.parametrize(("dtype", "code"), [("float32", 1), ("bf16", 0)])
def test_a_sweeps_outputs_are_kept_and_judged_in_their_rows_format(tmp_path, dtype, code):
    folders = []
    for scale in (1, 1.004):
        made = wb.start_run("swept", values={"out": tmp_path, "device": "cpu"})
        row = wb.make_row(keep=np.float32(scale) * np.ones(8, np.float32), dtype=dtype)
        wb.sweep(lambda batch, row=row: row, batch=1, run=made, worker=True)
        assert "outputs" not in made.rows[0]
        made.finish("done")
        folders.append(str(made.folder))
    assert cli.main(["compare", *folders, "--fail-on-change"]) == code


def test_a_large_output_is_sampled_and_a_lost_file_does_not_pass(tmp_path, capsys):
    folder = kept_run(tmp_path, LARGE)
    (file,) = folder.glob("kept-*.npz")
    assert file.stat().st_size < LARGE.nbytes / 4
    file.unlink()
    assert cli.main(["compare", str(folder), str(folder), "--fail-on-change"]) == 1
    assert file.name in capsys.readouterr().err


@pytest.mark.slow
def test_the_notebook_fails_on_a_change(tmp_path):
    kept_run(tmp_path, LARGE)
    kept_run(tmp_path, -LARGE)
    result = run_cells("compare", tmp_path, fail_on_change="yes")
    assert "outputs of x" in result.error
    assert "| x | changed |" in (result.folder / "comparison.md").read_text()


def test_defaults_ids_and_reports(tmp_path):
    def stored(name, day, **changes):
        return store(tmp_path / "study" / name, run(X, started=f"2026-01-0{day}", **changes))

    first = stored("20260101T000000Z-aaaaaa", 1)
    second = stored("20260102T000000Z-bbbbbb", 2)
    other = stored("20260103T000000Z-cccccc", 3, work={"size": "tiny"})
    stored("20260104T000000Z-dddddd", 4, status="failed")
    newest = stored("20260105T000000Z-eeeeee", 5)
    stored("20260106T000000Z-ffffff", 6, study="compare")
    assert sides.choose(None, None, tmp_path) == (second, newest)
    assert sides.choose(None, second, tmp_path) == (first, second)
    assert sides.choose(tmp_path / "aaaaaa", None, tmp_path) == (first, newest)
    (first / "report.html").touch()
    assert compare.read(sides.locate(first / "report.html", tmp_path))["started"] == "2026-01-01"
    for b, cause in ((other, "no earlier run"), (tmp_path / "202601", "several runs"), (tmp_path / "x", "neither")):
        with pytest.raises(wb.WorkbenchError, match=cause):
            sides.choose(None, b, tmp_path)


def test_markdown_keeps_names_as_text(tmp_path, capsys):
    from markdown_it import MarkdownIt

    name = "a|b <img> *c* [d](e) _f_ g_h"
    _, printed, _ = gate(tmp_path, capsys, run(timed(name, 10)), run(timed(name, 20)), "--markdown")
    page = MarkdownIt("commonmark").enable("table").render(printed)
    text = "a|b &lt;img&gt; *c* [d](e) _f_ g_h"
    assert page.startswith(f"<p><strong>{text} ") and f">{text}</td>" in page


def test_legacy_numbers_as_text(tmp_path):
    result = {"version": "n16", "dry_run": "false", "stages": {"denoise": {"value": "21.5"}}}
    path = tmp_path / "old.json"
    path.write_text(json.dumps(result | {"meta": {"samples_ms": ["21.4", "21.5", "21.6"]}}))
    (verdict,) = compare.compare(compare.read(path), compare.read(path))
    assert (verdict.verdict, verdict.a_ms) == ("same", pytest.approx(21.5))
    path.write_text(json.dumps(result | {"meta": {"samples_ms": ["21,4"]}}))
    with pytest.raises(wb.WorkbenchError, match=r"samples_ms\.0='21,4'"):
        compare.read(path)


def test_trends_go_by_the_same_test():
    runs = [
        run(X | {"flops": 1}),
        run(timed("x", 30, cold=True)),
        run(timed("x", 20, flops=2), work={"size": "full", "added_later": 1}),
        run({"name": "x", "status": "rejected"}),
    ]
    (group,) = trends.series([trends.Entry(record, "") for record in runs])
    assert [len(entry.failures) for entry in group] == [0, 0, 1, 1]
    warm, cold = trends.chart(group)["lines"].values()
    assert [(point["timed"], point["regressed"]) for point in warm] == [(True, False), (True, True), (False, True)]
    assert len(cold) == 1
