import numpy as np
import pytest

from hotrow import HotrowError
from hotrow.features.criteo import DENSE_COLUMNS, ID_COLUMNS, read_rows
from hotrow.features.encoding import Encoding

HEADER = ["label", *DENSE_COLUMNS, *ID_COLUMNS]
ROWS = [
    ["1", "", "-2", *["260"] * 11, "", "00000012", *["ab"] * 24],
    ["0", *["3"] * 13, *["cd"] * 26],
]


def write(path, rows, separator="\t", end="\n"):
    path.write_bytes("".join(separator.join(row) + end for row in rows).encode())
    return path


@pytest.mark.parametrize(
    ("rows", "separator", "end"),
    [
        (ROWS, "\t", "\n"),
        ([ROWS[0], [], ["  "], ROWS[1]], "\t", "\n"),
        ([HEADER, *ROWS], ",", "\r\n"),
        ([["Id", *HEADER], *(["9", *row] for row in ROWS)], ";", "\n"),
        ([row[::-1] for row in (HEADER, *ROWS)], ",", "\n"),
        ([[cell.replace("260", "260.0") for cell in row] for row in ROWS], ",", "\n"),
    ],
)
def test_layouts(tmp_path, rows, separator, end):
    (block,) = read_rows(write(tmp_path / "log", rows, separator, end))
    assert block.labels.tolist() == [1, 0]
    np.testing.assert_equal([block.numbers[c][0] for c in ("I1", "I2", "I3")], [np.nan, -2, 260])
    assert [block.ids[c][0].as_py() for c in ("C1", "C2", "C26")] == ["", "00000012", "ab"]


def test_the_label_is_optional(tmp_path):
    (block,) = read_rows(write(tmp_path / "log", [row[1:] for row in ROWS]))
    assert block.labels is None
    assert block.numbers["I2"].tolist() == [-2, 3]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "line 1: found 0 fields"),
        ([["a", "b"]], "line 1: found 2 fields, expected Criteo's 40"),
        ([HEADER[:-1]], "found 0 columns named C26"),
        ([*ROWS, ROWS[0][:-1]], "line 3: found 39 fields, expected 40"),
        ([ROWS[0], ["2", *ROWS[1][1:]]], "row 2, column LABEL: found '2', expected 0 or 1"),
        (
            [ROWS[0], ["0", "many", *ROWS[1][2:]]],
            "row 2, column I1: found 'many', expected a number",
        ),
        ([ROWS[0], ["0", "inf", *ROWS[1][2:]]], "row 2, column I1: found 'inf'"),
    ],
)
def test_a_bad_row_is_located(tmp_path, rows, cause):
    with pytest.raises(HotrowError, match=cause):
        list(read_rows(write(tmp_path / "log", rows)))


def test_real_rows_encode_alike_in_two_spellings(real_data):
    plain, headed = (
        next(read_rows(real_data / "criteo" / name))
        for name in ("train_10k.tsv", "header_id_crlf.csv")
    )
    encoding = Encoding.fit(ID_COLUMNS, plain.numbers, "int64")
    for name, found in encoding.encode(headed).items():
        np.testing.assert_array_equal(found[:100], encoding.encode(plain)[name][:100])
