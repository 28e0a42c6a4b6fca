import numpy as np
import pytest
import scipy.stats
import torch

import workbench as wb

RNG = np.random.default_rng(0)
X = RNG.standard_normal((64, 1024), np.float32)
NOISE = RNG.standard_normal(X.shape, np.float32)


def changed(x, where, value):
    x = x.copy()
    x[where] = value
    return x


LOUD = changed(X, np.s_[:, 0], 500 * X[:, 0])
TALL = RNG.standard_normal((20_000, 16), np.float32)
TRAPS = {
    "affine": (2 * X + 5, X, "relative L2"),
    "some NaN": (changed(X, NOISE > 2.33, np.nan), X, "NaN"),
    "NaN zeroed": (changed(X, NOISE > 2.33, 0), X, "relative L2"),
    "all NaN": (X * np.nan, X * np.nan, "NaN"),
    "a lost row": (changed(X, 7, 0), X, "relative L2"),
    "a lost row among many": (changed(TALL, 7, 0), TALL, "row 7"),
    "noise beside a huge channel": (
        changed(NOISE, np.s_[:, 0], 20 * LOUD[:, 0]),
        changed(X, np.s_[:, 0], 20 * LOUD[:, 0]),
        "channel",
    ),
    "noise beside a loud channel": (changed(NOISE, np.s_[:, 0], LOUD[:, 0]), LOUD, "relative L2"),
    "a constant": (np.full(9, 2.0), np.full(9, 1.0), "relative L2"),
    "something for nothing": (X, 0 * X, "relative L2"),
    "a shape that broadcasts": (X[:1], X[0], "shape"),
    "nothing": (X[:0], X[:0], "empty"),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_fails_what_pcc_passes(trap):
    actual, reference, reason = TRAPS[trap]
    check = wb.check_close(actual, reference)
    assert not check.passed
    assert reason in check.reason


@pytest.mark.parametrize("dtype", ["bf16", "bfp8_b"])
@pytest.mark.parametrize("rows", [1, 64])
def test_passes_honest_rounding(dtype, rows):
    x, w = X[:rows], np.random.default_rng(1).standard_normal((1024, 512), np.float32)
    matmul = wb.formats.round_to(wb.formats.round_to(x, dtype) @ wb.formats.round_to(w, dtype), dtype)
    assert wb.check_close(matmul, x @ w).passed
    assert wb.check_close(np.maximum(matmul, 0), np.maximum(x @ w, 0)).passed


def test_figures_agree_with_scipy():
    y = X + 0.3 * NOISE + 0.1
    check = wb.check_close(y, X)
    assert check.pcc == pytest.approx(scipy.stats.pearsonr(y.ravel(), X.ravel())[0], abs=1e-5)
    assert check.cosine == pytest.approx(1 - scipy.spatial.distance.cosine(y.ravel(), X.ravel()), abs=1e-5)
    assert check.max_abs == pytest.approx(np.abs(y - X).max())


def test_the_pcc_of_a_constant_is_undefined():
    check = wb.check_close(np.ones(5), np.ones(5))
    assert check.passed
    assert check.pcc is None


def test_takes_torch_tensors():
    assert wb.check_close(torch.tensor(X, requires_grad=True).bfloat16(), X.tolist()).passed


def test_imaginary_parts_and_overflow_are_not_lost():
    assert not wb.check_close(X + 1j * NOISE, X - 1j * NOISE).passed
    with np.errstate(all="ignore"):
        assert not wb.check_close(np.full(4, 1e200), np.full(4, -1e200)).passed
    with pytest.raises(wb.WorkbenchError, match="not a set"):
        wb.check_close({"y": {1}}, {"y": {1}})


@pytest.mark.parametrize("fill", [-1e3, -1e4, -12345.0, -1e9, 1e9, np.finfo(np.float32).min, -np.inf, np.inf])
@pytest.mark.parametrize("added", [False, True])
def test_masked_places_are_judged_apart(fill, added):
    def masked(x, where=NOISE > 0.5):
        return np.where(where, fill + (x if added and fill != -12345 else 0), x).astype(np.float32)

    assert wb.check_close(masked(1.01 * X), masked(X)).rel_l2 == pytest.approx(0.01, rel=1e-3)
    assert wb.check_close(masked(-X), masked(X)).rel_l2 == pytest.approx(2)
    assert not wb.check_close(X, masked(X))
    assert not wb.check_close(masked(X), X)
    assert not wb.check_close(masked(X, NOISE > 0.499), masked(X))
    assert not wb.check_close(changed(masked(X), NOISE > 3, np.nan), masked(X))


def test_each_side_may_have_its_own_fill_but_large_values_are_no_mask():
    reference = changed(changed(X, NOISE > 1, -1e9), NOISE > 2, -2e9)
    for fill in (-np.inf, -65504, -9984):
        assert wb.check_close(changed(X, NOISE > 1, fill), reference)
    assert not wb.check_close(changed(X, NOISE > 1, np.inf), reference)
    assert not wb.check_close(2e4 * X, 1e4 * X)
    assert not wb.check_close(changed(X, (0, 0), np.inf), changed(X, (0, 0), 7e4))  # an overflow
    assert not wb.check_close(np.full(9, -1e4), np.full(9, -2e4))
    assert not wb.check_close(np.full(9, np.inf), np.full(9, np.inf))


def test_integers_are_compared_exactly():
    index = np.arange(1000) + 2**60
    assert wb.check_close(index, index).flipped == 0
    assert wb.check_close(changed(index, 7, index[8]), index).reason == "1 of 1,000 integers differ, the first at [7]"
    assert not wb.check_close(np.arange(1000.0) + 1, torch.arange(1000))
    assert not wb.check_close(X > 0, changed(X, (0, 0), -X[0, 0]) > 0)
    assert wb.check_close([1.001, 2], [1, 2])


def test_structures_are_compared_member_by_member():
    assert wb.check_close((1000 * X, -X), (1000 * X, X)).reason.startswith("member 1: relative L2 error 2")
    assert wb.check_close({"a": [X, None], "b": X[0]}, {"b": X[0], "a": (X, None)})
    assert "members (a) are not" in wb.check_close({"a": X}, {"a": X, "b": X}).reason
    assert not wb.check_close((X, None), (X, X))
    assert not wb.check_close({"a": None}, {"a": None})
    assert wb.check_close([X, NOISE], np.stack([X, NOISE]))


@pytest.mark.parametrize("width", [8, 32, 33, 200])
@pytest.mark.parametrize("axis", range(3))
def test_a_small_negated_channel_fails_at_any_width_and_on_any_axis(width, axis):
    wanted = np.random.default_rng(0).standard_normal((5, 10, width), np.float32)
    wanted[..., -1] *= 0.01
    found = wanted * np.float32([1] * (width - 1) + [-1])
    assert not wb.check_close(np.moveaxis(found, -1, axis), np.moveaxis(wanted, -1, axis))


def test_no_offset_and_no_round_value_hides_an_error():
    signal, noise = np.random.default_rng(0).standard_normal((2, 32, 10), np.float32)
    assert not wb.check_close(100 + noise, 100 + signal)
    assert not wb.check_close(np.float32([[-30100, 0.5, 0.2]]), np.float32([[-3010, 0.5, 0.2]]))
