"""Parses cells as ids: normalises the spelling of each, and hashes it to a 64-bit key.

Stored tables depend on the keys never changing. docs/logs.md defines them, with test vectors.
serving/backend/executor/encoder/log_ids.cpp makes the same keys for the server.
"""

import functools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hotrow.common.jit import compiled
from hotrow.features.readers.cells import Bytes, Cells, Offsets, Problems, trim
from hotrow.features.readers.numbers import AMBIGUOUS_NUMBER, MISSING_WORDS, DecimalMark

_FNV_OFFSET, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_TRUTHS = ("true", "false")
_WHOLE_FLOAT = re.compile(r"(-?\d+)[.,]0+", re.ASCII)
_GROUPED = re.compile(r"(-?[1-9]\d{0,2}([, ]\d{3})+)([.,]0{1,2})?", re.ASCII)
ROUNDED_ID = re.compile(r"-?\d([.,]\d+)?[eE]\+\d{2,3}", re.ASCII)
CELL_ERRORS = ("#NAME?", "#NUM!", "#REF!", "#VALUE!", "#DIV/0!")
_NO_BREAK_SPACES = {0xA0: " ", 0x202F: " "}
_SPACE, _HASH, _PLUS, _COMMA, _POINT, _ZERO = b" #+,.0"
# Each special word is packed into one integer. Setting bit 5 of each byte makes it lower case.
_WORDS = np.array(
    [int.from_bytes(bytes(b | 32 for b in w.encode())) for w in (*sorted(MISSING_WORDS), *_TRUTHS)]
)
_LONGEST_WORD = max(map(len, (*MISSING_WORDS, *_TRUTHS)))


def _undamaged(text: str) -> str:
    """Trim an id, and refuse a damaged one. Version 1 of features.json does no more than this."""
    text = text.strip()
    if ROUNDED_ID.fullmatch(text):
        raise ValueError(
            "expected an id; a spreadsheet or a float column turned it into a rounded number, "
            "so export the log again with this column as text"
        )
    if text in CELL_ERRORS:
        raise ValueError("expected an id; this is a spreadsheet's error value")
    return text


def canonical_id(text: str, mark: DecimalMark = ".") -> str:
    """Return the spelling that is hashed, or raise ValueError if the id is damaged or ambiguous."""
    text = unicodedata.normalize("NFC", _undamaged(text)).translate(_NO_BREAK_SPACES)
    if text.isascii() and (word := text.lower()) in (*MISSING_WORDS, *_TRUTHS):
        return word if word in _TRUTHS else ""
    if grouped := _GROUPED.fullmatch(text):
        return re.sub(r"[^-0-9]", "", grouped[1])
    if not (whole := _WHOLE_FLOAT.fullmatch(text)):
        return text
    if mark != "." and AMBIGUOUS_NUMBER.fullmatch(text):
        raise ValueError(
            f"which may be the id {whole[1]} or {whole[1]}000; write it in plain digits, "
            "or pass --decimal point for the first"
        )
    return whole[1]


@compiled
def _may_be_respelled(data: Bytes, start: int, end: int) -> bool:
    """Return True for at least every trimmed ASCII id that `canonical_id` changes or refuses."""
    if data[start] == _HASH or data[start] < _SPACE or data[end - 1] < _SPACE:
        return True
    if end - start >= 5 and (data[end - 3] == _PLUS or data[end - 4] in (_PLUS, _COMMA, _SPACE)):
        return True
    at = end - 1
    while at > start and data[at] == _ZERO:
        at -= 1
    if at < end - 1 and data[at] in (_POINT, _COMMA):
        return True
    if end - start > _LONGEST_WORD:
        return False
    packed = 0
    for at in range(start, end):
        packed = packed << 8 | data[at] | 32
    return packed in _WORDS


@compiled
def _hash_cells(
    data: Bytes, starts: Offsets, ends: Offsets, seeds: NDArray[np.uint64]
) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
    """Hash each cell as it is written, and flag those that must be normalised and hashed again."""
    hashes, unusual = np.empty(starts.shape, np.uint64), np.empty(starts.shape, np.bool_)
    for row in range(starts.shape[0]):
        for column in range(starts.shape[1]):
            start, end = trim(data, starts[row, column], ends[row, column])
            value, bits = seeds[column], np.uint64(0)
            for at in range(np.uint64(start), np.uint64(end)):
                value = (value ^ data[at]) * _FNV_PRIME
                bits |= data[at]
            hashes[row, column] = value
            unusual[row, column] = bits > 127 or (
                start < end and _may_be_respelled(data, start, end)
            )
    return hashes, unusual


@functools.lru_cache(maxsize=4096)
def column_seed(space: str) -> int:
    """Return the hash's state after a column's name and a zero byte."""
    value = int(_FNV_OFFSET)
    for byte in space.encode() + b"\0":
        value = (value ^ byte) * int(_FNV_PRIME) % 2**64
    return value


def read_keys(
    cells: Cells, spaces: Sequence[str], mark: DecimalMark, *, respell: bool = True
) -> tuple[NDArray[np.int64], Problems]:
    """Hash each column's name in `spaces`, a zero byte and the id with 64-bit FNV-1a."""
    seeds = np.array([column_seed(space) for space in spaces], np.uint64)
    hashes, unusual = _hash_cells(cells.data, cells.starts, cells.ends, seeds)
    if not unusual.any():
        return hashes.view(np.int64), {}
    read = functools.partial(canonical_id, mark=mark) if respell else _undamaged
    spellings, which, problems = cells.parse_distinct(unusual, read)
    clean = Cells.of([pa.array(spellings, pa.string())])
    # The cells are hashed as one long row, so that each can have the seed of its own column.
    starts, ends = clean.starts[which].reshape(1, -1), clean.ends[which].reshape(1, -1)
    hashes[unusual] = _hash_cells(clean.data, starts, ends, seeds[unusual.nonzero()[1]])[0][0]
    return hashes.view(np.int64), problems
