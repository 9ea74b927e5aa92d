import csv
import io

from hypothesis import given
from hypothesis import strategies as st

from hotrow.features.readers.cells import readonly_bytes
from hotrow.features.readers.delimited import split, whole_rows

ROWS = st.lists(st.lists(st.text('a,"\n é', max_size=4), min_size=3, max_size=3), min_size=1)


def cells_of(chunk, separator=","):
    cells = split(chunk, separator, 3).cells
    rows = (cells.binary(row).to_pylist() for row in range(len(cells.starts)))
    return [[cell.decode() for cell in row] for row in rows]


@given(ROWS, st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), st.integers(0, 80))
def test_what_python_writes_is_read_back_wherever_it_is_cut(rows, quoting, cut):
    text = io.StringIO()
    csv.writer(text, quoting=quoting).writerows(rows)
    data = text.getvalue().encode()
    end = whole_rows(readonly_bytes(data[:cut]), ord(","))
    assert cells_of(data[:end]) + cells_of(data[end:]) == [r for r in rows if "".join(r).strip()]


def test_a_stray_quote_is_a_character():
    assert cells_of(b'12" pizza\t"Weird" Al\t"open\na\tb\tc\n', "\t") == [
        ['12" pizza', '"Weird" Al', '"open'],
        ["a", "b", "c"],
    ]


def test_rows_know_their_line_and_their_number_of_fields():
    records = split(b'a,"b\nb",c\n\n,,\nd\ne,f,g,h', ",", 3)
    assert (records.lines.tolist(), records.fields.tolist()) == ([0, 4, 5], [3, 1, 4])
