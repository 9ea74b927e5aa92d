"""Escapes text as CSV cells, so that a spreadsheet shows it and never runs it as a formula."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

# Spreadsheets skip leading white space, and some accept the full-width signs too.
_FORMULA = r"^([\t\r\n]|[\s\pZ]*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"
_SIGNED_NUMBER = r"^[+-]\d+(\.\d+)?([eE][+-]?\d+)?$"
# This includes semicolons and tabs, since a spreadsheet may split there and find a formula.
_NEEDS_QUOTES = r'[",;\t\r\n]'
_PLAIN = bytes(set(range(128)) - set(b'=+-@",;\t\r\n'))


def csv_cells(values: pa.Array) -> pa.Array:
    """Quote cells so that commas can join them. A possible formula gets a leading apostrophe."""
    text = values.cast(pa.string()).fill_null("")
    characters = text.buffers()[2]
    if characters is None or not characters.to_pybytes().translate(None, _PLAIN):
        return text
    formula = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _SIGNED_NUMBER)
    )
    text = pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, _NEEDS_QUOTES), quoted, text)


def csv_line(cells: Iterable[str]) -> bytes:
    return ",".join(csv_cells(pa.array(cells, pa.string())).to_pylist()).encode() + b"\n"
