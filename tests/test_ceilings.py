"""A device's measured ceilings, and the data sheets."""

import resource
import time

import pytest
import torch
from support import in_subprocess

import workbench as wb
from workbench.core import measured, roofline


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))


@pytest.fixture
def later(monkeypatch):
    def skip(seconds):
        now = time.time()
        monkeypatch.setattr(measured.time, "time", lambda: now + seconds)

    return skip


def reaching(session, *rates, quiet=True):
    """Let a session's probe give these read rates in turn, and return those that are left."""
    left = list(rates)
    session.probe = lambda what: left.pop(0) if what == "read" else 1.0
    session.is_quiet = lambda: quiet
    return left


def test_every_framework_has_the_rates_that_the_first_measured():
    threads, generator = torch.get_num_threads(), torch.get_rng_state()
    with wb.open_session("cpu", "torch") as session:
        first = session.ceilings(["float32", "fp8_e4m3"])
    assert first.gbs > 0 and list(first.tflops) == ["float32"]
    assert torch.get_num_threads() == threads and torch.equal(generator, torch.get_rng_state())
    for framework, options in (("onnxruntime", {"threads": 1}), ("jax", {}), ("torch", {})):
        with wb.open_session("cpu", framework, **options) as session:
            session.probe = pytest.fail
            session.is_quiet = lambda: False
            assert session.ceilings(["float32"]) == first


def test_a_format_that_one_framework_lacks_is_measured_by_another():
    for framework, rate in (("onnxruntime", None), ("torch", 2.0)):
        with wb.open_session("cpu", framework) as session:
            session.probe = {"read": 1.0, "bf16": rate}.get
            assert session.ceilings(["bf16"]).tflops.get("bf16") == rate


def test_rates_from_a_busy_device_are_measured_again_and_the_best_are_kept(later):
    with wb.open_session("cpu") as session:
        reaching(session, 5, 3, quiet=False)
        assert session.ceilings().gbs == 5
        later(700)
        assert session.ceilings().gbs == 5
        left = reaching(session, 20, 99)
        later(30)
        assert session.ceilings().gbs == 20
        later(10**8)
        assert (session.ceilings().gbs, left) == (20, [99])


@pytest.mark.parametrize(("nbytes", "gbs"), [(10**10, 200), (10**5, 10)])
def test_a_time_under_the_floor_beyond_the_cache_has_them_measured_again(nbytes, gbs):
    work = wb.Work([wb.OpCost("read", "float32", weights={"w": nbytes})])
    with wb.open_session("cpu") as session:
        reaching(session, 10, 200)
        row = wb.make_row(wb.Timing([nbytes / 100e6] * 6, device=session.device), work)
    assert row["x_floor"] == pytest.approx(gbs / 100)


def test_a_timing_is_kept_where_the_ceilings_do_not_fit_the_free_memory():
    with wb.open_session("cpu") as session:
        session.free_bytes = lambda: 1 << 20
        result = wb.measure(torch.nn.Linear(8, 8), torch.ones(1, 8), session=session, reps=6)
    assert result.timing.median_ms and result.floor is None
    assert any("of memory" in warning for warning in result.warnings if warning.kind == "no_floor")


def kilobytes_for_the_ceilings():
    with wb.open_session("cpu", "onnxruntime") as session:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert session.ceilings(["float32"]).gbs > 0
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


@pytest.mark.slow
def test_onnxruntime_measures_them_in_little_memory():
    assert in_subprocess(kilobytes_for_the_ceilings) < 600_000


def test_a_sheet_is_matched_within_its_kind():
    assert roofline.card_of("Tenstorrent p100", "cuda") is roofline.card_of("Thor", "cpu") is None
    assert roofline.card_of("n150", "tt") == roofline.card("n150")


def test_each_figure_of_a_shipped_sheet_has_its_source():
    for name, card in roofline.cards().items():
        assert set(card.source) == card.model_fields_set - {"name", "kind", "matches", "source"}, name
    assert roofline.card("n150").ceilings().on_chip_bytes == 64 * 1_499_136
