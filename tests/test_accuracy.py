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
    product = wb.formats.round_to(wb.formats.round_to(x, dtype) @ wb.formats.round_to(w, dtype), dtype)
    assert wb.check_close(product, x @ w).passed
    assert wb.check_close(np.maximum(product, 0), np.maximum(x @ w, 0)).passed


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
    with pytest.raises(wb.WorkbenchError, match="not a dict"):
        wb.check_close({"y": X}, {"y": X})
