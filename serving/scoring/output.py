"""An output file that is being written, and that a later run can resume after a kill.

OUT.partial and OUT.partial-bad-rows hold the rows so far. The checkpoint, OUT.resume, says how much
of each is complete, and is replaced only once that much is on the disk. A resumed run truncates
both files to those sizes, so no row is lost or written twice.
"""

import base64
import fcntl
import logging
import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field

from hotrow.common.csv_text import csv_line
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError
from hotrow.common.metrics import ScoreHistogram
from hotrow.features.readers.bad_rows import BAD_ROWS_HEADER, as_csv, remove_stale_bad_rows
from hotrow.serving.scoring.blocks import Block
from hotrow.serving.scoring.lines import SCORE, Lines, as_lines
from hotrow.serving.scoring.parquet_output import is_parquet, write_parquet

logger = logging.getLogger(__name__)

_CHECKPOINT_SECONDS = 1.0
_SCORES, _BAD_ROWS, _RESUME = "partial", "partial-bad-rows", "resume"


@dataclass(frozen=True)
class Job:
    """What a checkpoint must match to be resumed."""

    digest: str
    """A hash of the input, the model and the options."""
    table_versions: str | None = None
    """The versions of the model's tables, or None if they are unknown."""
    allows_updates: bool = False
    """Whether the file may mix the scores of several versions of the tables."""


class Checkpoint(Document):
    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1]
    job: str
    table_versions: str | None = None
    position: int
    rows: int
    bad_rows: int
    score_bytes: int
    bad_row_bytes: int
    tally: str
    blank_rows: int = 0
    cut_bags: dict[str, int] = Field(default_factory=dict)


def _beside(out: Path, suffix: str) -> Path:
    return out.with_name(f"{out.name}.{suffix}")


def bad_rows_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}.bad_rows.csv")


def paths_written_for(out: Path) -> list[Path]:
    """Return every file that a run may write or remove."""
    target = out.resolve()
    temporary = [_beside(target, suffix) for suffix in (_SCORES, _BAD_ROWS, _RESUME)]
    return [out, bad_rows_path(target), *temporary]


def _sync(file: BinaryIO) -> int:
    """Write the file through to the disk, and return its size."""
    file.flush()
    os.fsync(file.fileno())
    return file.tell()


class PartialOutput:
    """Without a `job`, no checkpoint is written, so the output cannot be resumed."""

    def __init__(self, out: Path, job: Job | None) -> None:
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
        self.is_parquet = is_parquet(out)
        self.position = self.rows = self.bad_rows = self.blank_rows = 0
        self.cut_bags = Counter[str]()
        self.tally = ScoreHistogram()
        self._saved_at = time.monotonic()
        try:
            self._resume(self._usable_checkpoint())
        except BaseException:
            self._scores.close()
            self._bad.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._scores, self._bad:
            if self._checkpoint.exists():
                logger.info(f"the progress so far is saved in {self._checkpoint}")
                return
            for file in (self._bad, self._scores):
                Path(file.name).unlink(missing_ok=True)

    def append(self, lines: Lines, block: Block | None = None) -> None:
        if self._scores.tell() == 0 and not self.is_parquet:
            self._scores.write(csv_line(lines.columns))
        self._scores.write(lines.data)
        self.rows += lines.rows
        if block is None:
            return
        self.position = block.batches[-1].position
        for batch in block.batches:
            self.blank_rows += batch.blank_rows
            self.cut_bags += Counter(batch.parsed.cut_bags)
        if block.bad:
            if self.bad_rows == 0:
                self._bad.write(BAD_ROWS_HEADER)
            self._bad.write(as_csv(block.bad))
            self.bad_rows += len(block.bad)
        self.tally.add(block.labels(), lines.scores)
        if self._job and time.monotonic() - self._saved_at >= _CHECKPOINT_SECONDS:
            self._save(self._job)

    def finish(self, kept: list[str]) -> None:
        """Move the files into place. `kept` gives the header of an output that has no rows."""
        if self._scores.tell() == 0:
            scores, texts = {SCORE: np.empty(0, np.float32)}, pa.array([], pa.string())
            self.append(as_lines(scores, None, dict.fromkeys(kept, texts), parquet=self.is_parquet))
        _sync(self._scores)
        if self.is_parquet:  # This comes first, so that a run that fails here can be resumed.
            write_parquet(Path(self._scores.name), self._out)
        if _sync(self._bad) > 0:
            Path(self._bad.name).replace(bad_rows_path(self._out))
        else:
            remove_stale_bad_rows(bad_rows_path(self._out))
        if not self.is_parquet:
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
            if not (why := self._why_unusable(saved)):
                return saved
        logger.info(f"cannot resume the earlier run, so starting again: {why}")
        self._checkpoint.unlink()
        return None

    def _why_unusable(self, saved: Checkpoint) -> str:
        job = self._job
        if job is None or saved.job != job.digest:
            return "the input, the model or the options have changed"
        if saved.score_bytes > self._scores.tell() or saved.bad_row_bytes > self._bad.tell():
            return "its rows are gone"
        if job.allows_updates:
            return ""
        if job.table_versions is None or saved.table_versions is None:
            # Resuming might mix two versions, and starting again would discard the user's work.
            raise HotrowError(
                "cannot tell whether the model's tables were updated since the earlier run; pass "
                f"--allow-updates to resume anyway, or delete {self._checkpoint} to start again"
            )
        if saved.table_versions != job.table_versions:
            return "the model's tables have been updated"
        return ""

    def _resume(self, saved: Checkpoint | None) -> None:
        sizes = (saved.score_bytes, saved.bad_row_bytes) if saved else (0, 0)
        for file, size in zip((self._scores, self._bad), sizes, strict=True):
            file.truncate(size)
            file.seek(size)
        if saved:
            self.position, self.rows, self.bad_rows = saved.position, saved.rows, saved.bad_rows
            self.blank_rows, self.cut_bags = saved.blank_rows, Counter(saved.cut_bags)
            self.tally = ScoreHistogram.from_bytes(base64.b64decode(saved.tally))
            logger.info(f"resuming after {self.rows:,} rows")

    def _save(self, job: Job) -> None:
        Checkpoint(
            format_version=1,
            job=job.digest,
            table_versions=job.table_versions,
            position=self.position,
            rows=self.rows,
            bad_rows=self.bad_rows,
            score_bytes=_sync(self._scores),
            bad_row_bytes=_sync(self._bad),
            tally=base64.b64encode(self.tally.to_bytes()).decode(),
            blank_rows=self.blank_rows,
            cut_bags=dict(self.cut_bags),
        ).write(self._checkpoint)
        self._saved_at = time.monotonic()
