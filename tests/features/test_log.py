"""Every spelling of a log gives the inputs of the clean file, or a message."""

import bz2
import csv
import gzip
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

from hotrow import HotrowError
from hotrow.features.encoding.batches import read_batches
from hotrow.features.encoding.encoder import KEY_INPUT, Encoding
from hotrow.features.encoding.keys import keys_of
from hotrow.features.encoding.schema import DenseColumn
from hotrow.features.readers import text_file
from hotrow.features.readers.bad_rows import BadRow, saving_bad_rows
from hotrow.features.readers.criteo import DENSE_COLUMNS, ID_COLUMNS
from hotrow.features.readers.files import ReadOptions
from hotrow.features.readers.log import Log
from support.logs import read_whole

HEADER = ["label", *DENSE_COLUMNS, *ID_COLUMNS]
ROWS = [
    ["1", "", "-2", "0.5", *["2600"] * 10, "", "00000012", "260", *["caf\u00e9"] * 23],
    ["0", *["3"] * 13, "cd", "cd", "7", *["cd"] * 22, ""],
    ["0", *["4"] * 13, "ef", "ef", "", *["ef"] * 23],
]
TABLE = [HEADER, *ROWS]
ENCODING = Encoding(
    format_version=2,
    key_type="int64",
    id_columns=ID_COLUMNS,
    dense_columns=[DenseColumn(name=name, missing=-5.0) for name in DENSE_COLUMNS],
)


def text(rows, separator="\t", end="\n", cell=lambda cell: cell):
    return "".join(separator.join(map(cell, row)) + end for row in rows)


def write(path, contents):
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def assert_clean(log, labelled=True):
    inputs, labels = read_whole(log, ENCODING)
    columns = list(zip(*ROWS, strict=True))
    keys = [keys_of(n, pa.array(ids)) for n, ids in zip(ID_COLUMNS, columns[14:], strict=True)]
    np.testing.assert_array_equal(inputs[KEY_INPUT].T, keys)
    expected = [-5, -np.log(3), np.log(1.5), np.log(2601)]
    np.testing.assert_allclose(inputs["numerical_features"][0, :4], expected, rtol=1e-6)
    assert labels.tolist() == [1, 0, 0] if labelled else labels is None


SPELLINGS = {
    "no header": text(ROWS),
    "no header, Id": text([[str(90 + n), *row] for n, row in enumerate(ROWS)], ","),
    "no header, title": "Clicks\n\n" + text(ROWS),
    "no header, last separator": text(ROWS, ",", ",\n"),
    "crlf": text(TABLE, ",", "\r\n"),
    "cr": text(TABLE, "|", "\r"),
    "no last line end": text(TABLE).rstrip("\n"),
    "bom": text(TABLE).encode("utf-8-sig"),
    "utf-16": text(TABLE, end="\r\n").encode("utf-16"),
    "utf-16 unmarked": text(TABLE).encode("utf-16-be"),
    "bzip2 at its quickest": bz2.compress(text(TABLE).encode(), 1),
    "gzip members": gzip.compress(text(TABLE[:2]).encode())
    + gzip.compress(text(ROWS[1:]).encode()),
    "zstd": pa.compress(text(TABLE).encode(), "zstd", asbytes=True),
    "quoted": text(TABLE, ", ", cell=lambda cell: f'"{cell}"'),
    "header case": text([[f" {name.swapcase()} " for name in HEADER], *ROWS]),
    "reordered": text([row[::-1] for row in TABLE], ","),
    "extra": text([["Id", *HEADER, "note"], *(["9", *row, "a,b"] for row in ROWS)], ";"),
    "blank rows": text([HEADER, [], ROWS[0], ["  "], [""] * 40, *ROWS[1:], []], ","),
    "title": text([["Clicks, by day"], ["Exported", "today", *[""] * 38], [], *TABLE], ";"),
    "sep line": "sep=;\n" + text(TABLE, ";"),
    "last separator": text([HEADER], ",") + text(ROWS, ",", ",\n"),
    "floats": text(TABLE, cell=lambda cell: f"{cell}.0" if cell in ("1", "260", "2600") else cell),
    "decimal comma": text(TABLE, ";").replace("0.5", "0,5").replace("2600", "2.600"),
    "thousands": text(TABLE, ",").replace("2600", '"2,600"'),
    "nfd": text(TABLE).replace("\u00e9", "e\u0301"),
    **{word: text(TABLE, cell=lambda c, w=word: c or w) for word in ("NA", "null", "\\N", "nan")},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(tmp_path, name):
    assert_clean(write(tmp_path / "log", SPELLINGS[name]))


@pytest.mark.parametrize("lead", [[], ["60000000"]])
def test_the_label_is_optional(tmp_path, lead):
    assert_clean(write(tmp_path / "log", text([[*lead, *row[1:]] for row in ROWS])), labelled=False)


def test_another_encoding_must_be_named(tmp_path):
    path = write(tmp_path / "log", text(TABLE).encode("cp1252"))
    with pytest.raises(HotrowError, match=r"line 2, column C4: .* --encoding cp1252"):
        read_whole(path, ENCODING)
    assert_clean(Log.open(path, ReadOptions(encoding="cp1252")))


def test_unmarked_utf_16_that_does_not_start_in_ascii_must_be_named(tmp_path):
    path = write(tmp_path / "log", ("\u70b9\u51fb\n" + text(TABLE)).encode("utf-16-le"))
    with pytest.raises(HotrowError, match="--encoding utf-16-le"):
        Log.open(path)
    assert_clean(Log.open(path, ReadOptions(encoding="utf-16-le")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_overrules_the_named_encoding(tmp_path, encoding):
    path = write(tmp_path / "log", text(TABLE).encode(encoding))
    assert_clean(Log.open(path, ReadOptions(encoding="cp1252")))


def test_an_ambiguous_decimal_mark_must_be_named(tmp_path):
    path = write(tmp_path / "log", text(TABLE).replace("0.5", "0.500").replace("2600", "2600.0"))
    assert_clean(path)
    write(path, text(TABLE).replace("0.5", "5e-1").replace("2600", "2.600"))
    with pytest.raises(HotrowError, match=r"line 2, column I4: found '2.600', which may be"):
        read_whole(path, ENCODING)
    assert_clean(Log.open(path, ReadOptions(decimal=",")))


def typed_table(rows):
    columns = dict(zip(HEADER, zip(*rows, strict=True), strict=True))
    table = {name: [cell or None for cell in cells] for name, cells in columns.items()}
    for name in ["label", *DENSE_COLUMNS, "C3"]:
        table[name] = [cell and float(cell) for cell in table[name]]
    return pa.table(table | {"C4": pa.array(table["C4"]).dictionary_encode()})


def test_a_folder_or_a_glob_of_mixed_files_reads_in_counting_order(tmp_path):
    write(tmp_path / "day_2.gz", gzip.compress(text(ROWS[:1]).encode()))
    parquet.write_table(typed_table(ROWS[1:2]), tmp_path / "day_10.parquet")
    write(tmp_path / "day_11.csv", text([HEADER, ROWS[2]], ","))
    for name, contents in (("_SUCCESS", "x"), ("README.md", "x"), ("day_3", "")):
        write(tmp_path / name, contents)
    assert_clean(tmp_path)
    assert_clean(tmp_path / "day_*")


def test_tables_in_memory_encode_like_the_file(tmp_path):
    expected, table = (
        read_whole(write(tmp_path / "log", text(ROWS)), ENCODING)[0],
        typed_table(ROWS),
    )
    for rows in (table, table.to_batches()[0], table.to_pydict()):
        np.testing.assert_equal(ENCODING.encode(rows), expected)
    assert ENCODING.encode(table[:0])[KEY_INPUT].shape == (0, 26)
    huge = ENCODING.encode(table.to_pydict() | {"C1": [2**70, "x", None]})[KEY_INPUT][:, 0]
    assert huge.tolist() == keys_of("C1", pa.array([str(2**70), "x", ""])).tolist()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("", "found no rows"),
        ("1,2\n3,4\n", "line 1: found 2 fields that look like data, expected a header, or Criteo"),
        (text([HEADER[:-1]]), "found 0 columns named C26, expected 1; it has .*C25"),
        (text([[*HEADER, "c1"]]), "found 2 columns named C1"),
        (text([*ROWS, ROWS[0][:-1]]), "line 4: found 39 fields, expected 40"),
        (text([ROWS[0][:-1], *ROWS]), "line 1: found 39 fields, expected 40"),
        (text([*ROWS, [], ["2", *ROWS[1][1:]]]), "line 5, column label: found '2', expected 0 or"),
        (text([HEADER, ["0", "many", *ROWS[1][2:]]]), "line 2, column I1: found 'many'"),
        (text([ROWS[0], ["0", "inf", *ROWS[1][2:]]]), "line 2, column I1: found 'inf'"),
        (gzip.compress(text(ROWS).encode())[:-20], "cannot read"),
        (b"PAR1 and no more", "cannot read as Parquet"),
        (b"PK\x03\x04", "Excel workbook"),
        (b"\x7fELF" + bytes(range(20)) * 50, "binary data"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "bytes",
)
def test_the_cause_is_named(tmp_path, contents, cause):
    with pytest.raises(HotrowError, match=cause):
        read_whole(write(tmp_path / "log", contents), ENCODING)


def test_skipped_rows_keep_their_place_across_chunks_and_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "CHUNK_BYTES", 3000)
    rows = [[f'"{n}\n"' if n % 50 == 9 else str(n), *ROWS[n % 3]] for n in range(200)]
    rows[3], rows[150][2] = ["3", "short"], "=1+1"
    log = Log.open(write(tmp_path / "log", text([["Id", *HEADER], *rows], ",")))
    options = {"keep": ENCODING.row_id_columns(log), "skip_bad_rows": True}
    batches = list(itertools.islice(read_batches(log, ENCODING, **options), 2))
    batches += read_batches(log, ENCODING, start=batches[-1].position, **options)
    assert len(batches) > 5
    assert [int(n) for batch in batches for n in batch.kept["Id"].to_pylist()] == [*range(200)]
    assert np.flatnonzero(~np.concatenate([b.good for b in batches])).tolist() == [3, 150]
    assert sum(len(batch.labels) for batch in batches) == 198
    assert batches[-1].bytes_done == log.size
    with saving_bad_rows(tmp_path / "bad.csv") as save:
        for batch in batches:
            save(batch.bad)
    with (tmp_path / "bad.csv").open() as file:
        saved = [(row["line"], row["column"], row["text"]) for row in csv.DictReader(file)]
    assert saved == [("5", "", "3,short"), ("155", "I1", ",".join(rows[150]))]


def test_version_1_hashes_ids_as_they_are_written(fixtures, tmp_path):
    path = write(tmp_path / "log", text([[*ROWS[0][:14], " ", "NULL", "2.0", *ROWS[0][17:]]]))
    old = read_whole(path, Encoding.read(fixtures / "bundle_v1" / "features.json"))[0][KEY_INPUT]
    assert old[0, :3].tolist() == [904963051091390171, 4756984681691780813, 5335120031396965239]


def test_real_rows_encode_alike_in_two_spellings(real_data):
    plain, headed = (
        read_whole(real_data / "criteo" / name, ENCODING)[0]
        for name in ("train_10k.tsv", "header_id_crlf.csv")
    )
    np.testing.assert_equal(headed, {name: array[:1999] for name, array in plain.items()})


def test_a_spreadsheets_damage_is_diagnosed(real_data):
    log = Log.open(real_data / "criteo" / "spreadsheet_damaged.csv")
    with pytest.raises(HotrowError, match=r"line 12, column c1: found '2.42E\+05'.* spreadsheet"):
        read_whole(log, ENCODING)
    bad = [row for batch in read_batches(log, ENCODING, skip_bad_rows=True) for row in batch.bad]
    assert len(bad) == 433
    assert any("dropped its leading zeros" in row.cause for row in bad)


def test_a_clean_run_removes_the_bad_rows_of_an_earlier_one(tmp_path):
    with saving_bad_rows(tmp_path / "bad.csv") as save:
        save([BadRow("log", "line", 2, "", "cause", "text")])
    assert (tmp_path / "bad.csv").exists()
    with saving_bad_rows(tmp_path / "bad.csv"):
        pass
    assert not (tmp_path / "bad.csv").exists()
