import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow import HotrowError
from hotrow.bundle.delta import read_delta, write_delta


@given(st.lists(st.integers(-(2**63), 2**63 - 1), unique=True), st.integers(0, 9))
def test_a_delta_reads_back(tmp_path, keys, split):
    upserted, deleted = keys[:split], keys[split:]
    vectors = np.arange(len(upserted) * 3).reshape(-1, 3)
    write_delta(tmp_path / "d", upserted, vectors, deleted)
    delta = read_delta(tmp_path / "d", 3)
    assert (delta.keys.tolist(), delta.deleted.tolist()) == (upserted, deleted)
    np.testing.assert_array_equal(delta.vectors, vectors)


def test_a_list_of_deleted_keys_is_a_delta_by_itself(tmp_path):
    np.array([4, -5]).tofile(tmp_path / "deleted")
    delta = read_delta(tmp_path, 3)
    assert (delta.vectors.shape, delta.deleted.tolist()) == ((0, 3), [4, -5])


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("key", b"123", "key: found 3 bytes"),
        ("emb_vector", b"1234", "emb_vector: found 4 bytes, expected 8"),
        ("deleted", (7).to_bytes(8, "little"), "key 7 both upserted and deleted"),
    ],
)
def test_a_damaged_delta_is_refused(tmp_path, name, contents, cause):
    write_delta(tmp_path, [7], [[1, 2]])
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(HotrowError, match=cause):
        read_delta(tmp_path, 2)


def test_a_folder_without_a_delta_is_refused(tmp_path):
    with pytest.raises(HotrowError, match="is not a delta"):
        read_delta(tmp_path / "none", 2)
