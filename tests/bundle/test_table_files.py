import struct

import numpy as np
import pytest

import hotrow
from hotrow.bundle.table_files import count_rows
from support.tables import make_case


def test_the_files_are_as_hps_reads_them(tmp_path):
    hotrow.write_table(tmp_path / "t", np.array([7, -2], np.int32), np.array([[1, 3], [2.5, 4]]).T)
    assert (tmp_path / "t" / "key").read_bytes() == struct.pack("<2q", 7, -2)
    assert (tmp_path / "t" / "emb_vector").read_bytes() == struct.pack("<4f", 1, 2.5, 3, 4)


@pytest.mark.parametrize(
    ("keys", "vectors", "cause"),
    [
        ([1.5], [[1]], "keys: found float64"),
        ([], [[1]], r"keys: found shape \[0\]"),
        ([1, 2], [[1]], r"vectors: found shape \[1, 1\], expected \[2, D\]"),
        ([1], [["a"]], "expected real numbers"),
    ],
)
def test_bad_arrays_write_nothing(tmp_path, keys, vectors, cause):
    with pytest.raises(hotrow.HotrowError, match=cause):
        hotrow.write_table(tmp_path / "t", keys, vectors)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("reader", ["python", "core"])
@pytest.mark.parametrize(
    ("file", "size", "cause"),
    [
        ("key", None, "key: .*(missing|No such file)"),
        ("emb_vector", None, "emb_vector: .*(missing|No such file)"),
        ("key", 0, "key: found 0 bytes"),
        ("key", 79, "key: found 79 bytes, expected a positive multiple of 8"),
        ("emb_vector", 156, r"emb_vector: found 156 bytes, expected 160 \(10 keys x 4 float32\)"),
    ],
)
def test_a_missing_or_truncated_file_is_named(tmp_path, reader, file, size, cause):
    case, path = make_case(tmp_path, 10, 4), tmp_path / "table" / file
    path.unlink() if size is None else path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(hotrow.HotrowError, match=cause):
        count_rows(path.parent, 4) if reader == "python" else case.open()
