"""Texts from users' files: the columns of a table, or the lines of a .txt."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from hotrow.bundle.signature import Arrays, join_batches
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.batches import Batch
from hotrow.features.encoding.parser import Parsed
from hotrow.features.readers.bad_rows import BadRow, describe_row
from hotrow.features.readers.cells import NOT_UTF8
from hotrow.features.readers.log import Log
from hotrow.features.readers.names import canonical_name
from hotrow.features.readers.rows import Rows
from hotrow.features.readers.typed import id_text
from hotrow.text.answers import strings

_NOTHING_PARSED = Parsed(np.empty((0, 0), np.int64), [], np.empty((0, 0)), None, None)


def _texts_in(rows: Rows, name: str, column: int, bad: dict[int, BadRow]) -> list[str]:
    """A null is empty. Adds to `bad` the rows that are no text."""
    texts = []
    for row, cell in enumerate(id_text(rows.array(column)).cast(pa.large_binary()).to_pylist()):
        try:
            texts.append((cell or b"").decode())
        except UnicodeDecodeError:
            texts.append("")
            bad.setdefault(row, describe_row(rows, row, name, NOT_UTF8))
    return texts


@dataclass(frozen=True)
class TextColumns:
    """How a file's rows become a text model's inputs: each is the column of its name."""

    names: list[str]

    def row_id_columns(self, log: Log) -> list[str]:
        return [name for name in log.columns if canonical_name(name) == "ID"]

    def batches(
        self, log: Log, keep: Sequence[str] = (), skip_bad_rows: bool = False, start: int = 0
    ) -> Iterator[Batch]:
        """As `read_batches` gives them."""
        position = bytes_before = 0
        for number, file in enumerate(log.files):
            part = log.part(number)
            places = {name: part.header.position(name) for name in (*self.names, *keep)}
            for piece in part.pieces(places.values()):
                if (position := position + 1) <= start or not len(rows := piece.load()):
                    continue
                bad = {row: describe_row(rows, row, "", why) for row, why in rows.ragged().items()}
                texts = {name: _texts_in(rows, name, places[name], bad) for name in self.names}
                if bad and not skip_bad_rows:
                    raise HotrowError(str(bad[min(bad)]))
                good = ~np.isin(np.arange(len(rows)), list(bad))
                yield Batch(
                    {name: strings(column)[good] for name, column in texts.items()},
                    _NOTHING_PARSED,
                    good,
                    {name: rows.strings(places[name]) for name in keep},
                    [bad[row] for row in sorted(bad)],
                    position,
                    bytes_before + piece.bytes_done,
                    0.0,
                    0.0,
                )
            bytes_before += file.stat().st_size


def read_texts(path: Path, names: Sequence[str], most: int) -> Arrays:
    """The first `most` rows, as the inputs of these names."""
    if path.suffix == ".txt" and len(names) == 1:
        data = path.read_bytes()
        try:
            lines = re.split("[\r\n]", data.decode(json.detect_encoding(data)))
        except UnicodeDecodeError as error:
            raise HotrowError(f"{path}: byte {error.start}: expected UTF-8 text") from None
        texts = list(filter(str.strip, lines))
        batches = [{names[0]: strings(texts)}] if texts else []
    else:
        batches, count = [], 0
        for batch in TextColumns(list(names)).batches(Log.open(path)):
            batches.append(batch.inputs)
            if (count := count + len(batch.good)) >= most:
                break
    if not batches:
        raise HotrowError(f"{path}: found no texts, expected some")
    return {name: array[:most] for name, array in join_batches(batches).items()}
