"""Reads texts from files: the columns of a table, or the lines of a .txt."""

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
    """Return a column's texts, with a null as empty. Rows that are not UTF-8 are added to `bad`."""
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
    """Reads a text model's inputs, each from the column that has its name."""

    names: list[str]

    def row_id_columns(self, log: Log) -> list[str]:
        return [name for name in log.columns if canonical_name(name) == "ID"]

    def batches(
        self, log: Log, keep: Sequence[str] = (), skip_bad_rows: bool = False, start: int = 0
    ) -> Iterator[Batch]:
        """Yield batches like those of `read_batches`, skipping the first `start` pieces."""
        position = bytes_before = 0
        for number, file in enumerate(log.files):
            part = log.part(number)
            places = {name: part.header.position(name) for name in (*self.names, *keep)}
            for chunk in part.chunks(places.values()):
                position += 1
                if position <= start:
                    continue
                rows = chunk.load()
                if len(rows) == 0:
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
                    bytes_before + chunk.bytes_done,
                    0.0,
                    0.0,
                )
            bytes_before += file.stat().st_size


def read_texts(path: Path, names: Sequence[str], limit: int) -> Arrays:
    """Return the first `limit` rows, as the inputs of these names."""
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
            count += len(batch.good)
            if count >= limit:
                break
    if not batches:
        raise HotrowError(f"{path}: found no texts")
    return {name: array[:limit] for name, array in join_batches(batches).items()}
