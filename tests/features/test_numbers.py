import math
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow.features.readers.cells import Cells
from hotrow.features.readers.numbers import decimal_mark, read_number, read_numbers
from hotrow.features.readers.times import read_time


def read(texts, mark, *how):
    values, problems = read_numbers(Cells.of([pa.array(texts)]), mark, *how)
    return values[:, 0].tolist(), problems


@pytest.mark.parametrize(
    ("text", "mark", "value"),
    [
        ("260.0", None, 260),
        ("12,5", None, 12.5),
        ("0.382", None, 0.382),
        ("1.234.567", None, 1234567),
        ("2.382", ".", 2.382),
        ("2.382", ",", 2382),
        ("12,34,567.5", ".", 1234567.5),
        ("1\u00a0234,5", ",", 1234.5),
        ("1'234", None, 1234),
        ("\u22123", None, -3),
        ("\uff11\uff12", None, 12),
        ("1.5E+03", None, 1500),
        ("True", None, 1),
        ("N/A", None, math.nan),
    ],
)
def test_spellings(text, mark, value):
    np.testing.assert_equal(read([text], mark), ([value], {}))


@pytest.mark.parametrize(
    ("text", "mark", "cause"),
    [
        ("2.382", None, "may be 2.382 or 2382; pass --decimal"),
        ("-2,382", None, "may be -2382 or -2.382"),
        ("12,5", ".", "with '.' as its decimal mark"),
        ("1e999", None, "finite"),
        ("12 kg", None, "expected a number"),
        ("1_000", None, "expected a number"),
    ],
)
def test_what_is_not_guessed(text, mark, cause):
    assert cause in read(["1", text], mark)[1][1, 0]


@given(
    st.lists(st.text("0123456789.,-+e", max_size=8) | st.floats().map(repr), min_size=40),
    st.sampled_from([None, ".", ","]),
)
def test_the_compiled_path_agrees_with_the_general_one(texts, mark):
    values, problems = read(texts, mark)
    for row, text in enumerate(texts):
        try:
            expected = read_number(text, mark)
        except ValueError:
            assert (row, 0) in problems, text
        else:
            assert values[row] == pytest.approx(expected, rel=1e-15, abs=0, nan_ok=True), text


def test_evidence_of_the_decimal_mark():
    assert decimal_mark(["2.382", "7"]) is None
    assert decimal_mark(["2.382", "0.5"]) == "."
    assert decimal_mark(["2.382", "1.234.567"]) == ","
    assert decimal_mark(["0,5", "0.5"]) is None


def test_times():
    texts = ["1709296200", "2024-03-01 12:30", "2024-03-01T18:00:00+05:30", "2024/03/01 12:30"]
    assert read(texts, None, read_time) == ([1709296200] * 4, {})
    assert "year first" in read(["01/03/2024"], None, read_time)[1][0, 0]


@pytest.mark.parametrize(
    "form",
    [
        "%d %b %Y %H:%M",
        "%B %d, %Y %I:%M %p",
        "%b. %-d %Y at %-I:%M:%S%p",
        "%d-%b-%y %H:%M",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y-%b-%d %H:%M",
        "%d/%b/%Y:%H:%M:%S +0000",
    ],
)
def test_dates_with_the_months_name(form):
    seconds = (np.random.default_rng(0).integers(40_000_000, size=300) * 60).tolist()
    texts = [datetime.fromtimestamp(each, UTC).strftime(form) for each in seconds]
    assert [read_time(text, None) for text in texts] == seconds


@pytest.mark.parametrize("text", ["31 Feb 2024", "1 Mars 2024", "1 Mar 2024 9:00 EST", "Mar 2024"])
def test_dates_that_cannot_be_read(text):
    with pytest.raises(ValueError, match="the month's name"):
        read_time(text, None)
