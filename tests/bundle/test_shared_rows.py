import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow import HotrowError
from hotrow.bundle.shared_rows import predict_rows, requests_of
from hotrow.bundle.signature import Signature, TensorSpec

SIGNATURE = Signature(
    inputs=[
        TensorSpec(name="user", dtype="int64", shape=[1]),
        TensorSpec(name="age", dtype="float32", shape=[1, 2]),
        TensorSpec(name="item", dtype="int64", shape=[-1]),
    ],
    outputs=[TensorSpec(name="y", dtype="float64", shape=[-1])],
    shared=["user", "age"],
)
AGES = np.array([[0, 1], [0, 2], [np.nan, 3]], np.float32)


def model(inputs):
    return {"y": inputs["user"] * 1000 + inputs["age"][:, 1] * 100 + inputs["item"]}


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), max_size=30), st.booleans())
def test_rows_keep_their_order_in_as_few_requests_as_is_safe(users, are_independent):
    ids, ages = np.array(users, int).reshape(-1, 2).T
    rows, sent = {"user": ids, "age": AGES[ages], "item": np.arange(len(users))}, []

    def predict_many(requests):
        sent.extend(requests)
        return [model(SIGNATURE.conform(request)) for request in requests]

    found = predict_rows(SIGNATURE, rows, predict_many, are_independent=are_independent)
    np.testing.assert_array_equal(found["y"], model(rows)["y"])
    assert len(sent) == len(set(users) if are_independent else list(itertools.groupby(users)))


def test_a_shared_input_has_one_row_or_one_for_each_candidate():
    rows = {"user": np.array([4]), "age": AGES[[0, 0, 1]], "item": np.arange(3)}
    assert [r["item"].tolist() for r in requests_of(SIGNATURE, rows)] == [[0, 1], [2]]
    with pytest.raises(HotrowError, match="input age: found 2 rows, expected 3"):
        requests_of(SIGNATURE, rows | {"age": AGES[:2]})
