import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow.common.metrics import auc, log_loss


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 5)), min_size=1, max_size=40))
def test_auc_is_the_share_of_pairs_in_order(rows):
    pairs = [(p > n) + (p == n) / 2 for y, p in rows if y for z, n in rows if not z]
    expected = pytest.approx(sum(pairs) / len(pairs)) if pairs else None
    assert auc(*zip(*rows, strict=True)) == expected


def test_log_loss():
    assert log_loss([1, 0], [0.8, 0.4]) == pytest.approx(-(math.log(0.8) + math.log(0.6)) / 2)
    assert math.isfinite(log_loss([1], [0.0]))
