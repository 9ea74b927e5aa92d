import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow.common.metrics import ScoreHistogram, auc, log_loss


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 5)), min_size=1, max_size=40))
def test_auc_is_the_share_of_pairs_in_order(rows):
    pairs = [(p > n) + (p == n) / 2 for y, p in rows if y for z, n in rows if not z]
    expected = pytest.approx(sum(pairs) / len(pairs)) if pairs else None
    assert auc(*zip(*rows, strict=True)) == expected


def test_log_loss():
    assert log_loss([1, 0], [0.8, 0.4]) == pytest.approx(-(math.log(0.8) + math.log(0.6)) / 2)
    assert math.isfinite(log_loss([1], [0.0]))


def draw(rows, seed=0, shift=0):
    random = np.random.default_rng(seed)
    scores = 1 / (1 + np.exp(-random.normal(shift, 1, rows)))
    return (random.random(rows) < scores).astype(np.float32), scores


@pytest.mark.parametrize("shift", [0, -6])
def test_a_tally_in_parts_and_through_bytes_matches_the_exact_figures(shift):
    labels, scores = draw(50_000, shift=shift)
    tally = ScoreHistogram()
    tally.add(labels[:777], scores[:777])
    tally.add([np.nan], [0.5])
    tally = ScoreHistogram.from_bytes(tally.to_bytes())
    tally.add(labels[777:], scores[777:])
    assert tally.rows == 50_000
    assert tally.auc == pytest.approx(auc(labels, scores), abs=1e-5)
    assert tally.log_loss == pytest.approx(log_loss(labels, scores))
    false, true = tally.roc()
    assert np.trapezoid(true, false) == pytest.approx(tally.auc, abs=2e-3)
    np.testing.assert_allclose(*tally.calibration(), atol=0.02)


def test_the_standard_error_is_the_spread_over_fresh_samples():
    tally = ScoreHistogram()
    assert (tally.auc, tally.auc_standard_error) == (None, None)
    tally.add(*draw(1000))
    spread = np.std([auc(*draw(1000, seed)) for seed in range(300)])
    assert tally.auc_standard_error == pytest.approx(spread, rel=0.15)
