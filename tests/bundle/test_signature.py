import numpy as np
import pytest

from hotrow import HotrowError
from hotrow.bundle.signature import TensorSpec


@pytest.mark.parametrize(
    ("dtype", "exact", "rounded"),
    [
        ("float32", -(2**24), 2**24 + 1),
        ("float32", 2**40, 2**63 - 1),
        ("float16", 2048, 70_000),
        ("float64", 2**53, -(2**53) - 1),
    ],
)
def test_an_integer_is_never_rounded_into_a_float_input(dtype, exact, rounded):
    spec = TensorSpec(name="ids", dtype=dtype, shape=[-1])
    assert spec.conform([exact]).tolist() == [exact]
    with pytest.raises(HotrowError, match=f"cannot hold the integer {rounded} exactly"):
        spec.conform([exact, rounded])


def test_a_float_may_be_rounded():
    spec = TensorSpec(name="dense", dtype="float32", shape=[-1])
    assert spec.conform([0.1]).tolist() == [np.float32(0.1)]
