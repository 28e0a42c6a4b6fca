"""Profiles from real cards, against tt-perf-report; and made-up ones, for what those lack."""

import contextlib
import csv
import functools
import gzip
import importlib.util
import io
import itertools
import random
import re
import sys
from unittest import mock

import pandas as pd
import pytest
import records
from hypothesis import given
from hypothesis import strategies as st
from support import advice_adds_up, call, needed, run_cells

import workbench as wb
from workbench import WorkbenchError
from workbench.core import record, roofline
from workbench.profiles.tt import ops_csv
from workbench.profiles.tt.parts import select
from workbench.report import compare

P100 = "bh_p100_dlv3.csv"
EIGHT = "bh_8xp150_deepseek_v3_d_p.csv"
WINDOWS = "bh20_oft_integral_image_trace.csv"
NESTED = "ops_perf_results_2025_09_18_11_39_20.csv"
RING = "RingJointSDPADeviceOperation"
HEAD = (
    "OP CODE,OP TYPE,DEVICE ID,OP TO OP LATENCY [ns],DEVICE KERNEL DURATION [ns],"
    "METAL TRACE ID,METAL TRACE REPLAY SESSION ID"
)
read = functools.cache(ops_csv.read)


@pytest.fixture
def real(shared):
    return shared / "samples/profiles"


def rows_of(path, signposts=("auto",), target=None, **choice):
    return wb.read_profile(path, signposts=signposts, target=target, **choice).op_rows()


def made_up(folder, *lines):
    path = folder / "ops.csv"
    path.write_text("\n".join([HEAD, *lines, ""]))
    return ops_csv.read(path)


def op(code, ns, device=0, trace="", replay="", gap=100):
    return f"{code},tt_dnn_device,{device},{gap},{ns},{trace},{replay}"


def oracle(path, folder, *flags, advice=False):
    needed(importlib.util.find_spec("tt_perf_report"), "tt-perf-report")
    from tt_perf_report import perf_report

    words = ["tt-perf-report", str(path), "--csv", str(folder / "theirs.csv"), "--no-summary", *flags]
    words += [] if advice else ["--no-advice"]
    with mock.patch.object(sys, "argv", words), contextlib.redirect_stdout(io.StringIO()):
        perf_report.main()
    return pd.read_csv(folder / "theirs.csv").dropna(subset="Device Time")


@pytest.mark.parametrize(
    ("name", "signposts"),
    [
        (P100, ["none"]),
        (EIGHT, ["none"]),
        (WINDOWS, ["none"]),
        (WINDOWS, ["integral_image_start", "integral_image_end"]),
        (NESTED, ["none"]),
        (NESTED, ["ResNet module started", "ResNet module finished"]),
        (NESTED, ["Head started"]),
    ],
)
def test_times_are_tt_perf_reports_op_by_op(real, tmp_path, name, signposts):
    flags = [word for pair in zip(("--start-signpost", "--end-signpost"), signposts, strict=False) for word in pair]
    theirs = oracle(real / name, tmp_path, *(["--ignore-signposts"] if signposts == ["none"] else flags))
    ours = [row["device_us"] for row in rows_of(real / name, signposts)]
    assert ours == pytest.approx(list(theirs["Device Time"]))


def test_a_matmuls_share_of_its_cores_is_tt_perf_reports(real, tmp_path):
    theirs = oracle(real / P100, tmp_path).set_index("ID")
    matmuls = [row for row in rows_of(real / P100) if row["op_class"] == "matmul"]
    assert len(matmuls) == 42
    for row in matmuls:
        assert 100 * row["matrix_share"] == pytest.approx(theirs.loc[row["line"], "FLOPs %"], rel=0.002)


@pytest.mark.parametrize(
    ("name", "target", "ms"),
    [(P100, "p100", 8.698), (EIGHT, None, 11.676), (WINDOWS, None, 0.523), (NESTED, None, 999.2)],
)
def test_the_usual_part_and_no_op_under_its_floor(real, name, target, ms):
    assert select(read(real / name)).device_ms == pytest.approx(ms, rel=1e-3)
    assert read(real / name).family == "blackhole"  # two of them say so only by their clock
    rows = rows_of(real / name, ["none"], target)
    assert [row for row in rows if row["device_us"] < (row["floor_us"] or 0)] == []


def test_convolutions_and_attention_are_counted_from_their_rows(real):
    stem = next(row for row in rows_of(real / P100) if row["op_class"] == "convolution")
    assert stem["flops"] == 2 * (256 * 512) * (3 * 3 * 3) * 64
    assert stem["floor_us"] == pytest.approx(stem["flops"] / (110 * 1350 * 4096))
    (attention,) = [row for row in rows_of(real / EIGHT) if row["op_class"] == "attention"]
    assert attention["flops"] == 2 * 32 * (3200 * 3200 // 2) * (576 + 128)


def test_an_earlier_calls_shapes_are_not_believed(real):
    rows = rows_of(real / P100, target="p100")
    assert [row["line"] for row in rows if row.get("stale_shapes")] == [80, 185, 199, 213]
    assert [warning.kind for warning in wb.read_profile(real / P100, target="p100").warnings] == ["loose_floor"]


def test_the_wrong_card_shows(real):
    with pytest.raises(WorkbenchError, match="is a blackhole card's"):
        wb.read_profile(real / WINDOWS, target="n150")
    with pytest.raises(WorkbenchError, match="not NVIDIA H100"):
        wb.read_profile(real / WINDOWS, target="h100")
    slow = roofline.card("p150").model_copy(update={"gbs": 100})
    assert [warning.kind for warning in wb.read_profile(real / EIGHT, target=slow).warnings] == ["under_floor"]


def test_the_multiple_of_the_floor_is_of_the_ops_that_have_one(real, tmp_path):
    (tmp_path / "ops.csv").write_text((real / EIGHT).read_text().replace("RingJointSDPA", "Mine"))
    profile = wb.read_profile(tmp_path / "ops.csv")
    known = profile.ops[~profile.ops.op.str.startswith("Mine")]
    assert profile.busy_ms == pytest.approx(11.676, abs=0.001)
    assert profile.summary()["headline"]["x_floor"] == pytest.approx(known.device_us.sum() / known.floor_us.sum())


@pytest.mark.parametrize("name", [P100, EIGHT, NESTED])
def test_each_matmul_gets_what_tt_perf_report_says_of_it(real, tmp_path, name):
    theirs = oracle(real / name, tmp_path, "--ignore-signposts", "--arch", "blackhole", advice=True).dropna(
        subset="Bound"
    )
    profile = wb.read_profile(real / name, signposts="none")
    matmuls = profile.ops[profile.ops.op_class == "matmul"]
    theirs = theirs[theirs["OP Code"].str.contains("Matmul")]
    assert list(matmuls.bound) == list(theirs.Bound)
    words = {"No program_config": "no program config", "input 0 in L1": "input 0 from DRAM"}
    words |= {"try in0_block_w": "inner block", "try out_subblock_h": "matmuls with a small", "Increase": "few cores"}
    for their_words, ours in words.items():
        advised = {index for one in profile._advice if ours in one.issue for index in one.ops.index}
        assert set(matmuls.index[theirs.Advice.fillna("").str.contains(their_words).to_numpy()]) <= advised


@pytest.mark.parametrize("name", [P100, EIGHT, NESTED])
def test_no_op_is_told_to_do_what_it_does(real, name):
    profile = wb.read_profile(real / name)
    advice_adds_up(profile)
    for one in profile._advice:
        assert one.of_gaps or one.gain_us <= one.ops.device_us.sum() * (1 + 1e-9)
        assert "grid" not in one.change or one.ops.cores.max() < 110
        assert "fidelity" not in one.change or "LoFi" not in set(one.ops.fidelity)
        assert "q_chunk_size" not in one.change or one.ops.op.str.contains("SDPA").all()


def test_small_blocks_are_named(real, tmp_path):
    text = (real / EIGHT).read_text()
    text = re.sub(r"(in0_block_w|out_subblock_[hw])=\d+", r"\1=1", text)
    (tmp_path / "ops.csv").write_text(text)
    changes = " ".join(wb.read_profile(tmp_path / "ops.csv").advice.change)
    assert "raise in0_block_w" in changes and "raise out_subblock_h" in changes


def edited(real, folder, name, edit):
    with (real / name).open(newline="") as file:
        header, *rows = csv.reader(file)
    with (folder / "ops.csv").open("w", newline="") as file:
        csv.writer(file).writerows(edit(header, rows))
    return folder / "ops.csv"


def total_row(header, rows):
    return [header, *rows, ["Total" if name == ops_csv.OP else "9" * (name == ops_csv.DURATION) for name in header]]


EDITS = {
    "shuffled": lambda header, rows: [header, *random.Random(0).sample(rows, len(rows))],
    "reversed columns": lambda header, rows: [row[::-1] for row in (header, *rows)],
    "a title": lambda header, rows: [["My model; 3 March"], [], header, *rows],
    "joined with itself": lambda header, rows: [header, *rows, header, *rows],
    "split and joined": lambda header, rows: [header, *rows[:9], header, *rows[9:]],
    "a total": total_row,
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", [EIGHT, WINDOWS, NESTED])
def test_an_edited_file_gives_the_clean_ones_result(real, tmp_path, name, edit):
    clean, found = (select(read(path)) for path in (real / name, edited(real, tmp_path, name, EDITS[edit])))
    assert [op.device_ns for op in found.ops] == [op.device_ns for op in clean.ops]
    assert [op.program.inputs for op in found.ops] == [op.program.inputs for op in clean.ops]
    assert (found.description, found.left_out) == (clean.description, {})


def test_sorted_replays_are_put_back_unless_signposts_stand_among_them(real, tmp_path):
    ops = pd.read_csv(real / P100, dtype=str).assign(**{ops_csv.TRACE: "0", ops_csv.REPLAY: "1"})
    signpost = pd.DataFrame({ops_csv.OP: ["start"], "OP TYPE": ["signpost"]})
    ops.sort_values(ops_csv.OP).to_csv(tmp_path / "ops.csv", index=False)
    assert list(wb.read_profile(tmp_path / "ops.csv").ops.op) == list(ops[ops_csv.OP])
    pd.concat([ops, signpost]).sort_values(ops_csv.OP).to_csv(tmp_path / "ops.csv", index=False)
    with pytest.raises(WorkbenchError, match="has been sorted"):
        wb.read_profile(tmp_path / "ops.csv")


def test_a_packed_file_and_a_cut_one(real, tmp_path):
    whole = (real / P100).read_bytes()
    (tmp_path / "ops.csv.gz").write_bytes(gzip.compress(whole, 1))
    assert wb.read_profile(tmp_path / "ops.csv.gz").busy_ms == pytest.approx(8.698, abs=0.001)
    (tmp_path / "ops.csv").write_bytes(whole[:-120])
    assert wb.read_profile(tmp_path / "ops.csv").timeline.left_out == {"corrupt": 1}


def test_two_models_in_one_file_are_refused(real, tmp_path):
    (tmp_path / "ops.csv").write_bytes((real / P100).read_bytes() + (real / WINDOWS).read_bytes())
    with pytest.raises(WorkbenchError, match="joins two files"):
        wb.read_profile(tmp_path / "ops.csv")
    with pytest.raises(WorkbenchError, match="joins two profiles"):
        wb.read_profile(edited(real, tmp_path, P100, lambda header, rows: [header, *rows, *rows[:50]]))


def recorded(real, folder, name, keep=lambda ops: ops):
    """The run of a profile whose rows `keep` has edited."""
    keep(pd.read_csv(real / name, dtype=str)).to_csv(folder / "ops.csv", index=False)
    profile = wb.read_profile(folder / "ops.csv")
    summary = record.plain(profile.summary())
    return records.run(*profile.op_rows(), summary=summary, work=profile.identity(), row_key=["op", "shapes", "nth"])


def test_the_same_ops_on_like_cards_pass_the_gate(real, tmp_path):
    """Devices 4 to 7 have twice the attention of the others."""
    runs = [recorded(real, tmp_path, EIGHT, lambda ops, k=k: ops[ops["DEVICE ID"] == str(k)]) for k in range(8)]
    for a, b in itertools.permutations(range(8), 2):
        found = {verdict.row: verdict.verdict for verdict in compare.compare(runs[a], runs[b])}
        change = "slower" if b > a else "faster"
        assert found == ({"all ops": "same"} if a // 4 == b // 4 else {"all ops": change, RING: change})


def test_the_gate_sees_one_slower_kind_and_refuses_what_it_cannot_compare(real, tmp_path):
    time = ops_csv.DURATION

    def slower_pools(ops):
        return ops.assign(**{time: (ops[time].astype(int) * (1 + ops[ops_csv.OP].eq("Pool2D") / 4)).astype(int)})

    whole = recorded(real, tmp_path, P100)
    for name, keep, cause in [
        (P100, slower_pools, "Pool2D: it is slower"),
        (P100, lambda ops: ops.assign(**{time: ops[time][:250]}), "no true time for 137 ops"),
        (P100, lambda ops: ops[:300], "ends after the first 300"),
        (WINDOWS, lambda ops: ops, "another model"),
        (EIGHT, lambda ops: ops, "another model"),
    ]:
        verdicts = compare.compare(whole, recorded(real, tmp_path, name, keep))
        assert cause in compare.failure(verdicts) and len(verdicts) <= 2
    fused = recorded(real, tmp_path, P100, lambda ops: ops[~ops[ops_csv.OP].str.startswith("Unary")])
    assert compare.failure(compare.compare(whole, fused)) is None


def test_passes_with_no_signposts_are_told_apart(tmp_path):
    profile = made_up(tmp_path, *[op(code, ns) for ns in (10, 11, 12) for code in "ABA"])
    assert (select(profile).device_ms, select(profile).passes_ms) == (33e-6, (30e-6, 33e-6, 36e-6))
    assert select(profile, ["none"]).device_ms == 99e-6


COLD = 10**8  # ns before an op that compiles


@pytest.mark.parametrize(
    "first",
    [
        [op(code, 90, gap=COLD) for code in ("Matmul", "Softmax")],
        [op(code, 90, gap=COLD) for code in ("Tilize", "Tilize", "Typecast", "Matmul", "Tilize", "Softmax")],
    ],
    ids=["compiles", "uploads too"],
)
@pytest.mark.parametrize("signposts", [[], ["start,signpost"]])
def test_the_default_pass_is_a_warm_one(tmp_path, first, signposts):
    warm = [op("Matmul", 1000), op("Softmax", 2000)]
    profile = wb.read_profile(made_up(tmp_path, *signposts, *first, *signposts, *warm).path)
    assert (profile.busy_ms, profile.span_ms) == pytest.approx((0.003, 0.0031))


def test_layers_after_one_copy_are_one_pass(tmp_path):
    profile = made_up(tmp_path, op("Tilize", 10), *[op(code, 1000) for code in ("Matmul", "Softmax") * 3])
    assert len(select(profile).ops) == 7


def test_a_first_run_and_a_guessed_card_say_so(real):
    guessed, named = wb.read_profile(real / P100), wb.read_profile(real / P100, target="p100")
    assert "p150 (a guess)" in guessed.sentence() and "guess" not in named.sentence()
    assert "a first run" in named.sentence() and named.advice.gain_ms.sum() < named.busy_ms


def test_step_names_a_signpost(real):
    between = wb.read_profile(real / NESTED, signposts=["ResNet module started", "ResNet module finished"])
    assert wb.read_profile(real / NESTED, step="resnet module").busy_ms == between.busy_ms


def test_counted_work_chooses_the_replay_and_names_its_matmuls(tmp_path):
    lines = [op("Matmul", ns, trace=1, replay=replay) for replay, ns in ((1, 9000), (2, 2000)) for _ in range(2)]
    path = made_up(tmp_path, *lines, op("Matmul", 7000, trace=0, replay=1)).path
    work = wb.Work([wb.OpCost("linear", "bf16", 10, {name: 512_000}, name=name) for name in ("up", "down")])
    ops = wb.read_profile(path, target="p150", work=work).ops
    assert ops[["module", "device_us", "floor_us"]].to_numpy().tolist() == [["up", 2, 1], ["down", 2, 1]]


@pytest.mark.parametrize(("count", "why"), [(2, "it has 42 matmuls"), (42, "has a matrix of 128 x 256")])
def test_another_models_file_keeps_its_own_floors(real, count, why):
    work = wb.Work([wb.OpCost("linear", "bf16", 10, {"w": 10**9}, dims=(64, 1536, 1536), name="w")] * count)
    profile = wb.read_profile(real / P100, target="p100", work=work)
    assert (profile.warnings[0].kind, why in profile.warnings[0]) == ("other_model", True)
    assert profile.floor_ms == wb.read_profile(real / P100, target="p100").floor_ms


@pytest.mark.slow
def test_a_dry_run_of_the_denoise_shows_a_cards_profile(tmp_path):
    matmuls = 4 * (4 * 4 + 6)  # steps, blocks, their matmuls, those around them
    path = made_up(tmp_path, *[op("Matmul", 20_000, trace=1, replay=1)] * matmuls).path
    summary = run_cells("denoise", tmp_path, size="tiny", dry_run=True, ops_csv=str(path)).ok["summary"]
    assert {row["op_class"]: row["ms"] for row in summary["breakdown"]["classes"]}["ff1"] == pytest.approx(16 * 0.02)


@pytest.mark.parametrize(
    ("encoding", "separator", "mark"), [("utf-8-sig", ",", ","), ("utf-16", "\t", "\u202f"), ("cp1252", ";", ".")]
)
def test_a_spreadsheets_copy_reads_the_same(real, tmp_path, encoding, separator, mark):
    def saved(cell):
        return f"{int(cell):,}".replace(",", mark) if cell.isdecimal() else cell

    with (real / WINDOWS).open() as source, (tmp_path / "ops.csv").open("w", encoding=encoding, newline="") as copy:
        csv.writer(copy, delimiter=separator).writerows(map(saved, row) for row in csv.reader(source))
    assert rows_of(tmp_path / "ops.csv") == rows_of(real / WINDOWS)


@given(st.lists(st.integers(1, 10**11), min_size=1, max_size=5), st.sampled_from([*".,' ", ""]))
def test_any_grouping_of_digits(tmp_path_factory, times, mark):
    lines = [op("A", '"' + f"{ns:,}".replace(",", mark) + '"') for ns in times]
    assert [found.device_ns for found in made_up(tmp_path_factory.mktemp("ops"), *lines).ops] == times


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([op("A", "12.345"), op("B", "12345.000")], "thousands separator or a fraction"),
        ([op("A", 1), '"' + op("B", 1), op("C", 1)], "line 3: a quote"),
        ([op("A", "fast")], "lines 2 are corrupt"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, lines, message):
    with pytest.raises(WorkbenchError, match=message):
        made_up(tmp_path, *lines)


def test_rows_with_no_true_time_are_named_and_left_out(tmp_path):
    jumped = op("LayerNorm", 5_104_300_400, gap=-5_100_200_300)
    lines = [
        jumped,
        op("A", 2700),
        op("B", ""),
        "add,python_fallback,,,,,",
        op("C", 5) + ",1",
        "D,tt_dnn_device,0,100,12",
    ]
    part = select(made_up(tmp_path, *lines))
    assert part.device_ms == pytest.approx(0.0027)
    assert [warning.rpartition(": ")[2] for warning in part.warnings] == [
        "line 2 (LayerNorm), line 6 (C), line 7 (D)",
        "line 4 (B)",
        "line 5 (add)",
    ]


def test_a_spreadsheets_hint_and_total_add_no_time(tmp_path):
    (tmp_path / "ops.csv").write_text("\n".join(["sep=,", HEAD, op("A", 2700), "Total,,,,2700,,", ",,,,2700,,"]))
    part = select(ops_csv.read(tmp_path / "ops.csv"))
    assert part.device_ms == pytest.approx(0.0027)
    assert "line 4 (Total), line 5" in part.warnings[0]


def test_an_unknown_op_has_no_floor_and_no_advice(tmp_path):
    profile = wb.read_profile(made_up(tmp_path, op("MyNormMatmulThing", 9)).path, target="p150")
    rows = profile.op_rows()
    assert [(row["op_class"], row["floor_us"], row["advice"]) for row in rows] == [("other", None, None)]
    assert [warning.kind for warning in profile.warnings] == ["no_floor"]


@pytest.mark.parametrize(
    ("choice", "ns"),
    [
        ({}, 20 + 200 + 3),
        ({"trace": "0"}, 220),
        ({"trace": "0", "replay": "1"}, 110),
        ({"signposts": ["none"]}, 9000 + 110 + 220 + 30 + 3),
    ],
)
def test_trace_replays(tmp_path, choice, ns):
    lines = [op("A", 9000), op("A", "", trace=0)]
    for replay, times in ((1, (10, 100)), (2, (20, 200)), (3, (30, ""))):  # the profiler's buffer fills in the third
        lines += [op(code, time, trace=0, replay=replay) for code, time in zip("AB", times, strict=True)]
    part = select(made_up(tmp_path, *lines, op("C", 3, trace=1, replay=1)), **choice)
    assert part.device_ms * 1e6 == pytest.approx(ns)
    assert "replay" in part.description


@pytest.mark.parametrize(
    ("choice", "ns"),
    [
        ({}, 300),
        ({"window": 1}, 20),
        ({"signposts": ["warm up, perf_end"]}, 21),
        ({"signposts": ["perf_start perf_end"]}, 300),
        ({"signposts": ["warm up"]}, 4321),
    ],
)
def test_signposts(tmp_path, choice, ns):
    lines = ["warm up,signpost", op("A", 1)]
    for time in (20, 300):
        lines += ["perf_start,signpost", op("A", time), "perf_end,signpost"]
    profile = made_up(tmp_path, *lines, op("A", 4000))
    assert select(profile, **choice).device_ms * 1e6 == pytest.approx(ns)
    for wrong, message in ((["perf_strat"], "did you mean perf_start"), (["perf_end", "warm up"], "start first")):
        with pytest.raises(WorkbenchError, match=message):
            select(profile, wrong)


@pytest.mark.slow
def test_the_command(real, tmp_path):
    flags = ["--ops-csv", real / WINDOWS, "--signposts", "none", "--out", tmp_path]
    result = call(["workbench", "run", "tt_profile", *flags], tmp_path)
    assert result.ok["summary"]["device_ms"] == pytest.approx(11.398, rel=1e-4)
    assert len(result.record["rows"]) == 21
    assert "Tenstorrent's profiler" in result.record["finding"]
    assert "synthetic" not in result.report
