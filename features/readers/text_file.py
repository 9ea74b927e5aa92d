"""A delimited file, compressed or not and in any encoding, as chunks of whole rows in UTF-8."""

import codecs
import functools
from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa

from hotrow.common.errors import HotrowError
from hotrow.features.readers.cells import frozen_bytes
from hotrow.features.readers.delimited import LONGEST_CELL, count_lines, split, whole_rows
from hotrow.features.readers.layout import recognise
from hotrow.features.readers.names import Header
from hotrow.features.readers.rows import Piece, TextRows

CHUNK_BYTES = 2 << 20
_LONGEST_ROW = 16 * LONGEST_CELL
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_COMPRESSIONS |= {b"BZh%d" % level: "bz2" for level in range(1, 10)}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\xfd7zXZ": "xz compression",
}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def _named_by(start: bytes, signatures: dict[bytes, str]) -> str | None:
    return next((name for magic, name in signatures.items() if start.startswith(magic)), None)


def _unmarked_encoding(start: bytes) -> str:
    """In UTF-16, every other byte of separators and digits is zero."""
    even, odd = start[0:4096:2], start[1:4096:2]
    if 3 * odd.count(0) > len(odd) and 10 * even.count(0) < len(even):
        return "utf-16-le"
    if 3 * even.count(0) > len(even) and 10 * odd.count(0) < len(odd):
        return "utf-16-be"
    return "utf-8"


class TextFile:
    def __init__(
        self, path: Path, signature: bytes, separator: str | None, encoding: str | None
    ) -> None:
        self.path, self._encoding = path, encoding
        self._compression = _named_by(signature, _COMPRESSIONS)
        expected = "expected CSV, TSV or Parquet (text may be in gzip, zstd or bzip2)"
        if other := _named_by(signature, _OTHER_FORMATS):
            raise HotrowError(f"{path}: found {other}, {expected}")
        head, _ = next(self._text(CHUNK_BYTES), (b"", 0))
        if 100 * head[:4096].count(0) > len(head[:4096]):
            raise HotrowError(f"{path}: found binary data, {expected}")
        if head.lstrip().startswith((b'{"', b'[{"')):
            raise HotrowError(f"{path}: found JSON, {expected}")
        whole_lines = head if len(head) < CHUNK_BYTES // 4 else head[: head.rfind(b"\n") + 1]
        self._layout = recognise(path, whole_lines or head, separator)
        self.header = Header(path, self._layout.names)

    def _bytes(self, size: int) -> Iterator[tuple[bytes, int]]:
        """Each block comes with how far into the file on disk it reaches."""
        try:
            with pa.OSFile(str(self.path)) as file:
                stream = pa.input_stream(file, self._compression)
                while block := stream.read(size):
                    yield block, file.tell()
        except (OSError, pa.ArrowException) as error:
            raise HotrowError(f"{self.path}: cannot read: {error}") from None

    def _text(self, size: int) -> Iterator[tuple[bytes, int]]:
        decoder, name, returns_end_lines = None, "", False
        try:
            for number, (block, done) in enumerate(self._bytes(size)):
                if number == 0:
                    name = _named_by(block, _MARKS) or self._encoding or _unmarked_encoding(block)
                    # UTF-8 is checked cell by cell, so that a stray byte spoils only its row.
                    if codecs.lookup(name).name != "utf-8":
                        decoder = codecs.getincrementaldecoder(name)()
                text = decoder.decode(block).encode() if decoder else block
                if number == 0:
                    text = text.removeprefix(codecs.BOM_UTF8)
                    returns_end_lines = text.count(b"\r", 0, 1 << 16) > 2 * text.count(b"\n")
                yield text.replace(b"\r", b"\n") if returns_end_lines else text, done
            if decoder:
                decoder.decode(b"", final=True)
        except UnicodeError as error:
            raise HotrowError(f"{self.path}: expected {name} text: {error}") from None

    def _chunks(self, size: int) -> Iterator[tuple[bytes, int, int]]:
        """Whole rows, the line that they start on, and the bytes read so far."""
        start, line, rest, done = self._layout.data_start, 1, b"", 0
        for text, done in self._text(size):
            if start:
                line, text, start = line + text.count(b"\n", 0, start), text[start:], 0
            if b'"' in text or b'"' in rest:
                text, rest = rest + text, b""
                end = whole_rows(frozen_bytes(text), ord(self._layout.separator))
            else:
                end = text.rfind(b"\n") + 1
            if end:
                chunk, rest = b"".join((rest, memoryview(text)[:end])), text[end:]
                yield chunk, line, done
                line += count_lines(frozen_bytes(chunk))
            elif len(rest := rest + text) > _LONGEST_ROW:
                raise HotrowError(
                    f"{self.path}: line {line}: found no line end in {len(rest):,} bytes, "
                    "expected one after each row"
                )
        if rest:
            yield rest, line, done

    def _load(self, chunk: bytes, first_line: int) -> TextRows:
        records = split(chunk, self._layout.separator, len(self.header.names))
        return TextRows(self.header, chunk, records, first_line)

    def pieces(self, columns: Collection[int], scale: int = 1) -> Iterator[Piece]:
        """Every column is there, since text has no cheaper way to read only `columns`."""
        for chunk, line, done in self._chunks(CHUNK_BYTES * scale):
            yield Piece(functools.partial(self._load, chunk, line), done)
