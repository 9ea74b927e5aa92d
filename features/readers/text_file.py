"""Reads a delimited file, compressed or not, as chunks of whole rows in UTF-8."""

import codecs
import functools
import json
from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa

from hotrow.common.errors import HotrowError
from hotrow.features.readers.cells import readonly_bytes
from hotrow.features.readers.delimited import LONGEST_CELL, count_lines, split, whole_rows
from hotrow.features.readers.layout import detect_layout
from hotrow.features.readers.names import Header
from hotrow.features.readers.rows import Chunk, TextRows

CHUNK_BYTES = 2 << 20
_LONGEST_ROW = 16 * LONGEST_CELL
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_COMPRESSIONS |= {b"BZh%d" % level: "bz2" for level in range(1, 10)}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\xfd7zXZ": "xz compression",
}
_ENCODINGS_WITH_A_BOM = ("utf-8-sig", "utf-16", "utf-32")
_SAMPLE_BYTES = 4096


def _named_by(start: bytes, signatures: dict[bytes, str]) -> str | None:
    return next((name for magic, name in signatures.items() if start.startswith(magic)), None)


class TextFile:
    def __init__(
        self, path: Path, signature: bytes, separator: str | None, encoding: str | None
    ) -> None:
        self.path, self._compression = path, _named_by(signature, _COMPRESSIONS)
        expected = "expected CSV, TSV or Parquet (text may be in gzip, zstd or bzip2)"
        if other := _named_by(signature, _OTHER_FORMATS):
            raise HotrowError(f"{path}: found {other}, {expected}")
        start, _ = next(self._bytes(_SAMPLE_BYTES), (b"", 0))
        # Despite its module, this tells UTF-8, 16 and 32 apart for any text with an ASCII start.
        self._encoding: str = json.detect_encoding(start)
        if encoding and self._encoding not in _ENCODINGS_WITH_A_BOM:
            self._encoding = codecs.lookup(encoding).name
        head, _ = next(self._text(CHUNK_BYTES), (b"", 0))
        sample = head[:_SAMPLE_BYTES]
        if sample.count(0) > len(sample) / 100:
            raise HotrowError(
                f"{path}: found binary data, {expected}; if it is UTF-16 with no byte-order mark, "
                "pass --encoding utf-16-le or utf-16-be"
            )
        if head.lstrip().startswith((b'{"', b'[{"')):
            raise HotrowError(f"{path}: found JSON, {expected}")
        whole_lines = head if len(head) < CHUNK_BYTES // 4 else head[: head.rfind(b"\n") + 1]
        self._layout = detect_layout(path, whole_lines or head, separator)
        self.header = Header(path, self._layout.names)

    def _bytes(self, size: int) -> Iterator[tuple[bytes, int]]:
        """Yield decompressed blocks, each with the number of bytes read from disk so far."""
        try:
            with pa.OSFile(str(self.path)) as file:
                stream = pa.input_stream(file, self._compression)
                while block := stream.read(size):
                    yield block, file.tell()
        except (OSError, pa.ArrowException) as error:
            raise HotrowError(f"{self.path}: cannot read: {error}") from None

    def _text(self, size: int) -> Iterator[tuple[bytes, int]]:
        """Yield the same blocks in UTF-8, with a newline at the end of each line."""
        decoder, returns_end_lines = None, False
        # UTF-8 is validated later, cell by cell, so that a stray byte spoils only its own row.
        if self._encoding not in ("utf-8", "utf-8-sig"):
            decoder = codecs.getincrementaldecoder(self._encoding)()
        try:
            for number, (block, done) in enumerate(self._bytes(size)):
                text = decoder.decode(block).encode() if decoder else block
                if number == 0:
                    text = text.removeprefix(codecs.BOM_UTF8)
                    returns_end_lines = text.count(b"\r", 0, 1 << 16) > 2 * text.count(b"\n")
                yield text.replace(b"\r", b"\n") if returns_end_lines else text, done
            if decoder:
                decoder.decode(b"", final=True)
        except UnicodeError as error:
            raise HotrowError(
                f"{self.path}: cannot read it as {self._encoding} text ({error}); "
                "if it has another encoding, name that with --encoding"
            ) from None

    def _whole_rows(self, size: int) -> Iterator[tuple[bytes, int, int]]:
        """Yield chunks of whole rows, each with its first line's number and the bytes read."""
        start, line, rest, done = self._layout.data_start, 1, b"", 0
        for text, done in self._text(size):
            if start:  # Skip the title and the header.
                line += text.count(b"\n", 0, start)
                text, start = text[start:], 0
            if b'"' in text or b'"' in rest:
                text, rest = rest + text, b""
                end = whole_rows(readonly_bytes(text), ord(self._layout.separator))
            else:
                end = text.rfind(b"\n") + 1
            if end:
                chunk, rest = b"".join((rest, memoryview(text)[:end])), text[end:]
                yield chunk, line, done
                line += count_lines(readonly_bytes(chunk))
            else:
                rest += text
                if len(rest) > _LONGEST_ROW:
                    raise HotrowError(
                        f"{self.path}: line {line}: found no line end in {len(rest):,} bytes"
                    )
        if rest:
            yield rest, line, done

    def _load(self, chunk: bytes, first_line: int) -> TextRows:
        records = split(chunk, self._layout.separator, len(self.header.names))
        return TextRows(self.header, chunk, records, first_line)

    def chunks(self, columns: Collection[int], scale: int = 1) -> Iterator[Chunk]:
        """Each chunk has every column, because text offers no cheaper way to read `columns`."""
        for chunk, line, done in self._whole_rows(CHUNK_BYTES * scale):
            yield Chunk(functools.partial(self._load, chunk, line), done)
