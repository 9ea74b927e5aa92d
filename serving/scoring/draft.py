"""An output that is being written, and that a later run can take up after a kill.

Beside OUT lie OUT.partial, OUT.partial-bad-rows and OUT.resume. The last says how much of the other
two is complete, and is replaced only once that much is on the disk. Whatever lies beyond is cut off
and scored again, so no row is lost or doubled.
"""

import base64
import fcntl
import logging
import os
import time
from pathlib import Path
from typing import BinaryIO, ClassVar, Literal, Self

from hotrow.common.csv_text import csv_line
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError
from hotrow.common.metrics import Tally
from hotrow.features.readers.bad_rows import BAD_ROWS_HEADER, as_csv, remove_stale_bad_rows
from hotrow.serving.scoring.blocks import Block
from hotrow.serving.scoring.lines import SCORE, Lines

logger = logging.getLogger(__name__)

_CHECKPOINT_SECONDS = 1.0
_SCORES, _BAD_ROWS, _RESUME = "partial", "partial-bad-rows", "resume"


class Checkpoint(Document):
    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1]
    job: str
    """Stands for the input, the model and the options."""
    position: int
    rows: int
    bad_rows: int
    score_bytes: int
    bad_row_bytes: int
    tally: str


def _beside(out: Path, ending: str) -> Path:
    return out.with_name(f"{out.name}.{ending}")


def bad_rows_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}.bad_rows.csv")


def written_for(out: Path) -> list[Path]:
    """Every file that a run may write or remove."""
    place = out.resolve()
    return [out, bad_rows_path(place), *(_beside(place, e) for e in (_SCORES, _BAD_ROWS, _RESUME))]


def _flush(file: BinaryIO) -> int:
    file.flush()
    os.fsync(file.fileno())
    return file.tell()


class Draft:
    """With no `job`, it can never be resumed."""

    def __init__(self, out: Path, job: str | None) -> None:
        self._out, self._job = out.resolve(), job
        self._out.parent.mkdir(parents=True, exist_ok=True)
        self._checkpoint = _beside(self._out, _RESUME)
        self._scores = _beside(self._out, _SCORES).open("ab")
        try:
            fcntl.flock(self._scores, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._scores.close()
            raise HotrowError(f"{out}: another `hotrow score` is writing it") from None
        self._bad = _beside(self._out, _BAD_ROWS).open("ab")
        self.position = self.rows = self.bad_rows = 0
        self.tally = Tally()
        self._saved_at = time.monotonic()
        self._take_up(self._usable_checkpoint())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._scores, self._bad:
            if self._checkpoint.exists():
                logger.info(f"the same command will go on from {self._checkpoint}")
                return
            for file in (self._bad, self._scores):
                Path(file.name).unlink(missing_ok=True)

    def append(self, lines: Lines, block: Block | None = None) -> None:
        if self._scores.tell() == 0:
            self._scores.write(csv_line(lines.columns))
        self._scores.write(lines.text)
        self.rows += lines.rows
        if block is None:
            return
        self.position = block.batches[-1].position
        if block.bad:
            self._bad.write(BAD_ROWS_HEADER * (self.bad_rows == 0) + as_csv(block.bad))
            self.bad_rows += len(block.bad)
        self.tally.add(block.labels(), lines.scores)
        if self._job and time.monotonic() - self._saved_at >= _CHECKPOINT_SECONDS:
            self._save(self._job)

    def finish(self, kept: list[str]) -> None:
        if self._scores.tell() == 0:
            self._scores.write(csv_line([SCORE, *kept]))
        _flush(self._scores)
        if _flush(self._bad):
            Path(self._bad.name).replace(bad_rows_path(self._out))
        else:
            remove_stale_bad_rows(bad_rows_path(self._out))
        Path(self._scores.name).replace(self._out)
        self._checkpoint.unlink(missing_ok=True)

    def _usable_checkpoint(self) -> Checkpoint | None:
        if not self._checkpoint.exists():
            return None
        try:
            saved = Checkpoint.read(self._checkpoint)
        except HotrowError as error:
            why = str(error)
        else:
            if saved.job != self._job:
                why = "the input, the model or the options have changed"
            elif saved.score_bytes > self._scores.tell() or saved.bad_row_bytes > self._bad.tell():
                why = "its rows are gone"
            else:
                return saved
        logger.info(f"cannot resume the earlier run, so starting again: {why}")
        self._checkpoint.unlink()
        return None

    def _take_up(self, saved: Checkpoint | None) -> None:
        sizes = (saved.score_bytes, saved.bad_row_bytes) if saved else (0, 0)
        for file, size in zip((self._scores, self._bad), sizes, strict=True):
            file.seek(file.truncate(size))
        if saved:
            self.position, self.rows, self.bad_rows = saved.position, saved.rows, saved.bad_rows
            self.tally = Tally.from_bytes(base64.b64decode(saved.tally))
            logger.info(f"resuming after {self.rows:,} rows")

    def _save(self, job: str) -> None:
        Checkpoint(
            format_version=1,
            job=job,
            position=self.position,
            rows=self.rows,
            bad_rows=self.bad_rows,
            score_bytes=_flush(self._scores),
            bad_row_bytes=_flush(self._bad),
            tally=base64.b64encode(self.tally.to_bytes()).decode(),
        ).write(self._checkpoint)
        self._saved_at = time.monotonic()
