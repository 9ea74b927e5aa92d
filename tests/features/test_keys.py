import datetime
import decimal
import re
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hotrow import HotrowError
from hotrow.features.encoding.keys import fold_to_int32, keys_of
from hotrow.features.readers.ids import canonical_id
from hotrow.features.readers.names import canonical_name

PIECES = [
    "0",
    "00",
    "7",
    ".",
    ",",
    "-",
    "E+",
    "05",
    "123",
    " ",
    "\x1c",
    "e",
    "\u0301",
    "NULL",
    "n/A",
    "#",
]


def fnv1a(data):
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value - (value >> 63 << 64)


def test_the_released_vectors():
    assert fnv1a(b"foobar") % 2**64 == 0x85944171F73967E8  # From FNV's own test suite.
    keys = keys_of("C1", pa.array(["68fd1e64", ""]))
    assert keys.tolist() == [-1228407635952324897, 904963051091390171]
    assert fold_to_int32(keys).tolist() == [-1654849764, -1482097214]


@given(
    st.lists(st.text() | st.lists(st.sampled_from(PIECES), max_size=5).map("".join), min_size=30)
)
@example(["TRUE", "\\N", "<NA>", "(null)", "-12.00", "5,0", "\u00a0a", "#a", "a+bcd", "1.10"])
def test_the_compiled_path_follows_the_definition(ids):
    expected = {}
    for text in ids:
        try:
            expected[text] = fnv1a(f"A\0{canonical_id(text)}".encode())
        except ValueError:
            with pytest.raises(HotrowError):
                keys_of("a", pa.array([text]))
    assert keys_of("a", pa.array(["skipped", *expected])[1:]).tolist() == [*expected.values()]


@pytest.mark.parametrize(
    ("text", "others"),
    [
        ("260", [260, 260.0, "260.0", "260,00", " 260 ", decimal.Decimal("260.000"), b"260"]),
        ("15000", ["15,000", "15\u00a0000", "15,000.00"]),
        ("-1", [-1, -1.0, "-1.0"]),
        ("2.5", [2.5]),
        ("18446744073709551615", [pa.scalar(2**64 - 1, pa.uint64())]),
        ("9" * 30, [decimal.Decimal("9" * 30)]),
        ("Am\u00e9lie", ["Ame\u0301lie"]),
        ("New York", ["New\u00a0York"]),
        ("true", [True, "True", "TRUE"]),
        ("2024-03-01", [datetime.date(2024, 3, 1)]),
        ("2024-03-01 12:30:00", [datetime.datetime(2024, 3, 1, 12, 30)]),
        ("", [None, float("nan"), "NULL", "NaN", "n/a", "\\N", "None", "#N/A"]),
    ],
)
def test_spellings_of_one_id(text, others):
    for other in others:
        assert keys_of("A", pa.array([other]))[0] == fnv1a(f"A\0{text}".encode()), other


def test_ids_that_only_look_alike_stay_apart():
    ids = [
        "7",
        "007",
        "+7",
        "7e0",
        "0x7",
        "1.1",
        "1.10",
        "a",
        "A",
        "12345e10",
        "1,000",
        "1",
        "1.234",
    ]
    assert len(set(keys_of("A", pa.array(ids)))) == len(ids)


@pytest.mark.parametrize(
    "damaged", ["2.42E+05", "1E+10", "1,5e+18", 1.0000094181510943e18, "#REF!"]
)
def test_an_id_that_lost_its_digits_has_no_key(damaged):
    with pytest.raises(HotrowError, match=r"row 1, column A: found .*spreadsheet"):
        keys_of("A", pa.array([damaged]))


def test_spellings_of_one_name():
    names = ["user_id", " User ID ", "user-id", "user_id:token", "\uff55ser__id"]
    assert set(map(canonical_name, names)) == {"USER_ID"}


def test_the_documented_vectors():
    manual = (Path(__file__).parents[2] / "docs" / "logs.md").read_text()
    vectors = re.findall(
        r"^\|(.*)\|(.*)\|(.*)\|(.*)\| (-?\d+) \| (-?\d+) \|$", manual, re.MULTILINE
    )
    assert len(vectors) >= 9
    for *cells, wide, narrow in vectors:
        column, text, name, hashed = (cell.strip(" `") for cell in cells)
        keys = keys_of(column, pa.array([text.encode().decode("unicode_escape")]))
        assert keys[0] == fnv1a(f"{name}\0{hashed}".encode()) == int(wide)
        assert fold_to_int32(keys)[0] == int(narrow)
