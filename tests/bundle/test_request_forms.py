import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow import HotrowError
from hotrow.bundle.request_forms import named_inputs, resize_rows

SHAPES = {"f_values": [-1], "f_lengths": [-1], "f_weights": [-1], "price": [-1, 1]}
bags = st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=4), min_size=1, max_size=6)


def columns(lists):
    halves = [[0.5] * len(each) for each in lists]
    return {"f": lists, "f_weights": halves, "price": [[1.5]] * len(lists)}


@given(bags)
def test_every_form_of_lists_gives_the_same_values_and_lengths(lists):
    frame = pd.DataFrame(columns(lists)).assign(note="unused")
    arrays = frame.assign(f=[np.array(each, np.int64) for each in lists])
    sliced = pa.concat_tables([pa.table(columns([[1], *lists]))] * 2).slice(1, len(lists))
    for request in (columns(lists), frame, arrays, sliced):
        found = named_inputs(request, SHAPES)
        assert set(found) == set(SHAPES) and np.shape(found["price"]) == (len(lists), 1)
        assert found["f_values"].dtype.kind == "i"
        assert found["f_values"].tolist() == [key for each in lists for key in each]
        assert found["f_lengths"].tolist() == list(map(len, lists))
        assert len(found["f_weights"]) == len(found["f_values"])


@given(bags, st.integers(1, 20))
def test_resizing_repeats_whole_bags(lists, rows):
    found = resize_rows(named_inputs(pd.DataFrame(columns(lists)), SHAPES), rows)
    repeated = (lists * rows)[:rows]
    assert found["f_values"].tolist() == [key for each in repeated for key in each]
    assert found["f_lengths"].tolist() == list(map(len, repeated))


@pytest.mark.parametrize("cells", [[[7], None, [9]], [[7], np.nan, [9]], [7, None, 9]])
def test_a_missing_cell_is_an_empty_bag_and_a_lone_id_a_bag_of_one(cells):
    found = named_inputs(pd.DataFrame({"f": cells}), {"f_values": [-1], "f_lengths": [-1]})
    assert found["f_values"].dtype.kind == "i"
    assert (found["f_values"].tolist(), found["f_lengths"].tolist()) == ([7, 9], [1, 0, 1])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"f_weights": [[1.0], [1.0, 2.0]]}, "f_weights must have one weight for each id in f"),
        ({"f": [[1, None], [3]]}, "column f has a missing value"),
        ({"f": [[1, 2], "3"]}, "column f: cannot read it"),
        ({"price": [[1.0], [1.0, 2.0]]}, "column price has lists of 1 and of 2 values"),
        ({"f": None}, "the table has no column f, only"),
    ],
)
def test_a_bad_column_is_named(changes, cause):
    given = {name: cells for name, cells in (columns([[1, 2], [3]]) | changes).items() if cells}
    with pytest.raises(HotrowError, match=cause):
        named_inputs(pd.DataFrame(given), SHAPES)


def test_a_feature_may_not_come_in_two_forms():
    with pytest.raises(HotrowError, match="f_values is given twice"):
        named_inputs({"f": [[1]], "f_values": [1]}, SHAPES)
