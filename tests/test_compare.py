import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from records import run, store, timed
from support import papermill, write_notebook

from workbench.core.host import provenance
from workbench.report import compare
from workbench.tools import cli


def verdict(a, b, **changes):
    (found,) = compare.compare(run(a), run(b, **changes))
    return found


@pytest.mark.parametrize(
    ("ms", "spread", "expected"),
    [(12, 0.005, "slower"), (8, 0.005, "faster"), (10.2, 0.005, "same"), (11, 0.5, "ambiguous")],
)
def test_one_process_a_side_is_provisional(ms, spread, expected):
    found = verdict(timed("x", 10), timed("x", ms, spread), implementation="port:make@bbb")
    assert (found.verdict, found.provisional, found.ratio) == (expected, True, pytest.approx(ms / 10))
    assert found.low < found.ratio < found.high


def test_the_spread_between_processes_decides():
    a, b = [10, 12, 9], [12, 10.5, 13, 11]
    found = verdict(timed("x", 10, rounds_ms=a), timed("x", 12, rounds_ms=b))
    assert (found.verdict, found.provisional) == ("ambiguous", False)
    assert (found.a_ms, found.b_ms, found.ratio) == pytest.approx((10, 11.5, 1.15))
    assert found.low < min(b) / max(a) and found.high > max(b) / min(a)


@given(*[st.lists(st.floats(1, 2), min_size=1, max_size=5)] * 2)
def test_swapping_the_sides_mirrors_the_verdict(a, b):
    rows = [timed("x", side[0], rounds_ms=side) for side in (a, b)]
    there, back = verdict(*rows), verdict(*rows[::-1])
    assert there.ratio * back.ratio == pytest.approx(1)
    assert back.verdict == {"faster": "slower", "slower": "faster"}.get(there.verdict, there.verdict)


@pytest.mark.parametrize(
    ("row", "changes", "reason"),
    [
        ({}, {"implementation": "builtin"}, "another implementation"),
        ({}, {"work": {"size": "tiny"}}, "another size"),
        ({}, {"weights": "checkpoint /x (fingerprint 12)"}, "another model"),
        ({}, {"device": {"kind": "cpu", "name": "another CPU", "mode": "real"}}, "another device"),
        ({"cold": True}, {}, "cold caches"),
        ({"clock": "device"}, {}, "another clock"),
        ({"observers": "TT_METAL_WATCHER"}, {}, "B was timed under TT_METAL_WATCHER"),
        ({"median_ms": None}, {}, "not timed"),
    ],
)
def test_what_is_not_comparable_says_why(row, changes, reason):
    found = verdict(timed("x", 10), timed("x", 20) | row, **changes)
    assert (found.verdict, found.regression) == ("not comparable", False)
    assert reason in found.reason


@pytest.mark.parametrize(
    ("after", "code", "text"),
    [
        (run(timed("x", 5, rel_l2=0.02)), 0, "rel_l2 0.01 to 0.02"),
        (run(timed("x", 20)), 1, "slower (provisional)"),
        (run(timed("x", 5, status="wrong")), 1, "newly wrong"),
        (run(status="failed", device={"kind": None, "mode": "none"}, work={"size": "tiny"}), 1, "B failed"),
        (run(status="crashed"), 1, "B crashed"),
    ],
)
def test_the_exit_status(tmp_path, capsys, after, code, text):
    sides = [
        str(store(tmp_path / "a", run(timed("x", 10, rel_l2=0.01)))),
        str(store(tmp_path / "b", after) / "record.json"),
    ]
    assert cli.main(["compare", *sides, "--fail-on-regression"]) == code
    assert text in capsys.readouterr().out
    assert cli.main(["compare", *sides]) == 0


def test_the_originals_json_is_a_baseline(tmp_path):
    original = {
        "bench": "bench_denoise",
        "version": "n16",
        "dry_run": False,
        "stages": {"denoise": {"metric": "ms", "value": 34.0, "p90": 34.2, "min": 33.9}},
        "meta": {"samples_ms": [33.9, 34.0, 34.2]},
    }
    (tmp_path / "old.json").write_text(json.dumps(original))
    before = compare.read(tmp_path / "old.json")
    after = run(
        timed("", 17, policy="mixed_dit", dtype="bfp8_b", numerics="native"),
        study="denoise",
        row_key=["policy", "dtype", "numerics"],
        device={"kind": "tt", "name": "Blackhole p150", "mode": "real"},
        work={"version": "n16", "size": "full"},
    )
    assert [(v.verdict, v.ratio) for v in compare.compare(before, after)] == [("faster", pytest.approx(0.5))]
    assert "version" in compare.compare(before, after | {"work": {"version": "n15"}})[0].reason
    assert "device" in compare.compare(before, after | {"device": run()["device"]})[0].reason


@pytest.mark.slow
def test_rounds_are_fresh_processes_and_feed_the_notebook(tmp_path):
    code = "import os, workbench as wb\nrun = wb.start_run('s', wb.Params, globals())\n"
    code += "run.add_row(name='x', median_ms=os.getpid())\nrun.finish('done')"
    first = papermill(write_notebook(tmp_path / "study.ipynb", "out = None", code), tmp_path / "runs", rounds=3)
    (row,) = first.record["rows"]
    assert (first.code, len(set(row["rounds_ms"]))) == (0, 3)
    assert "3 fresh processes" in first.report

    slower = first.record | {"rows": [row | {"rounds_ms": [1e9, 1.01e9, 1.02e9]}], "started": "9999"}
    store(tmp_path / "runs/study/later", slower)
    result = papermill("compare", tmp_path / "runs", fail_on_regression="yes")
    assert "it is slower" in result.error
    assert [(r["verdict"], r["provisional"]) for r in result.record["rows"]] == [("slower", False)]


@pytest.mark.parametrize(("changed", "verdicts"), [("dtype", ["faster"]), ("batch", ["not comparable"] * 2)])
def test_a_change_of_precision_is_compared(changed, verdicts):
    a, b = (run(timed("x", ms) | {changed: value}, row_key=["name", changed]) for ms, value in ((10, "a"), (5, "b")))
    assert [found.verdict for found in compare.compare(a, b)] == verdicts


def printed(tmp_path, capsys, a, b, *flags):
    cli.main(["compare", str(store(tmp_path / "a", a)), str(store(tmp_path / "b", b)), *flags])
    return capsys.readouterr().out


def with_reference(reference_ms, port):
    port = port | {"model": "Policy", "checked": True}
    return run(timed("float32", reference_ms), port, summary={"headline": port})


RIGHT = timed("bf16", 10)
WRONG = {"name": "bf16", "status": "wrong"}


@pytest.mark.parametrize(
    ("a", "b", "speed", "result"),
    [
        (RIGHT, timed("bf16", 20), "slower", "still right"),
        (WRONG, RIGHT, "not comparable", "now right"),
        (RIGHT, WRONG, "not comparable", "newly wrong"),
        (WRONG, WRONG, "not comparable", "still wrong"),
        (RIGHT, WRONG | {"status": "timeout"}, "not comparable", "newly failing"),
    ],
)
def test_the_model_under_test_leads_though_its_reference_changed_more(tmp_path, capsys, a, b, speed, result):
    sides = with_reference(80, a), with_reference(8, b)
    first, reference = json.loads(printed(tmp_path / "json", capsys, *sides, "--json"))
    assert (first["row"], first["verdict"], first["result"], reference["verdict"]) == ("bf16", speed, result, "faster")

    finding, table = printed(tmp_path, capsys, *sides, "--markdown").split("\n\n")
    lead = finding.split("**")[1]
    times = [f"{row['median_ms']} ms" for row in (a, b) if "median_ms" in row]
    assert all(part in lead for part in ("Policy", result, *times)) and "float32" not in lead
    assert result in table.splitlines()[2]


@pytest.mark.parametrize("rows", [[], [RIGHT]])
@pytest.mark.parametrize("status", ["running", "crashed", "failed"])
def test_an_unfinished_run_fails_the_gate_and_is_not_wrong(tmp_path, capsys, status, rows):
    sides = run(RIGHT), run(*rows, status=status)
    assert "wrong" not in printed(tmp_path, capsys, *sides)
    assert compare.failure(compare.compare(*sides))


@pytest.mark.slow
def test_a_comparisons_record_names_both_runs_and_the_users_code(tmp_path):
    folders = [store(tmp_path / f"study/{day}", with_reference(8, RIGHT) | {"started": day}) for day in "12"]
    stored = papermill("compare", tmp_path).ok
    assert set(map(str, folders)) < set(shlex.split(provenance.command(stored)))
    assert (stored["implementation"], stored["summary"]["model"]) == ("port:make@aaa", "Policy")


@pytest.mark.parametrize(
    ("after", "blames_the_host"),
    [({}, True), ({"implementation": "port:make@bbb"}, False), ({"params": {"policy": "fp8"}}, False)],
)
def test_a_change_in_time_at_one_commit_is_the_hosts(tmp_path, capsys, after, blames_the_host):
    sides = store(tmp_path / "a", run(timed("x", 10))), store(tmp_path / "b", run(timed("x", 20), **after))
    cli.main(["compare", *map(str, sides)])
    assert ("same commit" in capsys.readouterr().out) == blames_the_host
