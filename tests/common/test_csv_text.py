import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow.common.csv_text import csv_line


def read_back(cells):
    (row,) = csv.reader(io.StringIO(csv_line(cells).decode(), newline=""))
    return row


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\uff1d1"])
def test_a_formula_becomes_text(text):
    assert read_back([text, "x"]) == [f"'{text}", "x"]


def test_numbers_and_plain_ids_are_unchanged():
    assert csv_line(["-1", "+2.5e-3", "a-b", "007", "a;=1"]) == b'-1,+2.5e-3,a-b,007,"a;=1"\n'


@given(st.lists(st.text('=-@",;\r\n aé1'), min_size=2, max_size=4))
def test_cells_survive(cells):
    found = read_back(cells)
    assert [cell.removeprefix("'") for cell in found] == cells
    assert not any(cell.lstrip().startswith(("=", "@")) for cell in found)
