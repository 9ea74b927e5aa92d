import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from hotrow.features.keys import fold_to_int32, keys_of


def fnv1a(data):
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value - (value >> 63 << 64)


def test_the_documented_vectors():
    assert fnv1a(b"foobar") % 2**64 == 0x85944171F73967E8  # From FNV's own test suite.
    keys = keys_of("C1", pa.array(["68fd1e64", ""]))
    assert keys.tolist() == [-1228407635952324897, 904963051091390171]
    assert fold_to_int32(keys).tolist() == [-1654849764, -1482097214]


@given(st.text(min_size=1), st.lists(st.none() | st.text(), min_size=1))
def test_keys_follow_the_definition(column, ids):
    expected = [fnv1a(f"{column}\0{text or ''}".encode()) for text in ids]
    assert keys_of(column, pa.array(["skipped", *ids], pa.string())[1:]).tolist() == expected
