"""Our floors against other people's measurements."""

import csv
import io

import pandas as pd
import pytest
from support import ROOT

import workbench as wb
from workbench.core import roofline
from workbench.studies import published, published_work

FILE = ROOT / "params/published_latency.csv"


@pytest.mark.slow
def test_no_published_measurement_is_under_its_floor():
    rows = published.read()
    counters = {row.model: published_work.pi05 if row.model == "pi05" else published_work.gr00t for row in rows}
    frame = pd.concat(published.against_floors(model, counter) for model, counter in counters.items())
    known = frame[frame.kind.str.startswith("measured") & frame.card.notna() & frame.precision.notna()]
    assert len(known) == sum(row.measured and bool(row.card and row.precision) for row in rows) > 70
    assert known[~(known.x_floor >= 1)].empty
    assert known.x_floor.min() < 1.5  # and the floors are not idle ones
    assert set(frame[frame.x_floor.isna()].no_floor) == {"no data sheet", "precision not stated"}

    on_4090 = known.query("card == 'rtx4090' and scope == 'model'")
    assert list(on_4090.floor_ms) == pytest.approx([13.7, 21.0, 28.4], abs=0.1)


@pytest.mark.parametrize(
    ("driver_name", "card"),
    [
        ("NVIDIA GeForce RTX 4090", "NVIDIA GeForce RTX 4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB SXM"),
        ("NVIDIA L40", "NVIDIA L40"),
        ("NVIDIA L40S", None),
        ("Tesla T4", "NVIDIA T4"),
        ("NVIDIA T400", None),
        ("Tesla P100-PCIE-16GB", None),
        ("Intel(R) N150", None),
        ("NVIDIA GB10", "DGX Spark"),
        ("Blackhole p150a", roofline.card("p150").name),
    ],
)
def test_a_device_finds_its_own_data_sheet(driver_name, card):
    assert getattr(roofline.card_of(driver_name), "name", None) == card


@pytest.mark.parametrize(
    ("delimiter", "point", "encoding", "opening"),
    [(";", ",", "utf-8-sig", ""), ("\t", ".", "utf-16", ""), (",", ",", "utf-8", "sep=,\r\n")],
)
def test_the_file_as_a_spreadsheet_saves_it(tmp_path, delimiter, point, encoding, opening):
    heads, *rows = csv.reader(FILE.read_text().splitlines())
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow([f" {head.title()}" for head in heads] + [""])
    writer.writerows([*row[:5], row[5].replace(".", point), *row[6:], ""] for row in rows)
    writer.writerow([""] * len(heads))
    (tmp_path / "saved.csv").write_bytes((opening + text.getvalue()).encode(encoding))
    assert published.read(tmp_path / "saved.csv") == published.read(FILE)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (",ms,", ",time,", "line 1: it needs exactly one column named ms"),
        (",49,", ",fast,", "line 2: ms='fast'"),
        (",49,", ',"1,234",', "line 2: ms=1,234 may have a decimal comma"),
        (",49,", ",49,5,", "line 2: it has more cells"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, old, new, cause):
    (tmp_path / "bad.csv").write_text(FILE.read_text().replace(old, new, 1))
    with pytest.raises(wb.WorkbenchError, match=f"bad.csv {cause}"):
        published.read(tmp_path / "bad.csv")
