"""The scoring pipeline. Reading, encoding, scoring and writing all overlap, in constant memory."""

import hashlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotrow.bundle.signature import Arrays
from hotrow.common.atomic import check_outside, check_spares
from hotrow.common.errors import warn
from hotrow.common.progress import progress
from hotrow.features.encoding.batches import read_batches
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.readers.log import Log
from hotrow.serving.scoring.blocks import Block, gather
from hotrow.serving.scoring.draft import Draft, written_for
from hotrow.serving.scoring.inputs import holds_arrays, read_arrays, require_encoding
from hotrow.serving.scoring.lines import Lines, as_lines
from hotrow.text.files import TextColumns

Predict = Callable[[Arrays], Arrays]
BLOCK_ROWS = 1 << 16
_MANY_CORES = 8


@dataclass
class Times:
    """Seconds, summed over threads. The stages overlap, so together they exceed `wall`."""

    wall: float = 0.0
    read: float = 0.0
    encode: float = 0.0
    predict: float = 0.0
    write: float = 0.0


@dataclass(frozen=True)
class Scored:
    rows: int
    """All that the output has, those of an earlier run and the bad ones included."""
    resumed_rows: int = 0
    bad_rows: int = 0
    auc: float | None = None
    log_loss: float | None = None
    times: Times = field(default_factory=Times)


def _scored_in_order(
    blocks: Iterable[Block], predict: Predict, in_flight: int, times: Times, renames: bool
) -> Iterator[tuple[Block, Lines]]:
    def score(block: Block) -> tuple[Block, Lines, float, float]:
        started = time.monotonic()
        outputs = predict(block.inputs())
        predicted = time.monotonic()
        lines = as_lines(outputs, block.good(), block.kept(), renames)
        return block, lines, predicted - started, time.monotonic() - predicted

    def oldest() -> tuple[Block, Lines]:
        block, lines, predict_seconds, format_seconds = pending.popleft().result()
        times.read += sum(batch.read_seconds for batch in block.batches)
        times.encode += sum(batch.encode_seconds for batch in block.batches)
        times.predict += predict_seconds
        times.write += format_seconds
        return block, lines

    pending: deque[Future[tuple[Block, Lines, float, float]]] = deque()
    with ThreadPoolExecutor(in_flight, "hotrow-score") as pool:
        for block in blocks:
            pending.append(pool.submit(score, block))
            while pending and (len(pending) > in_flight or pending[0].done()):
                yield oldest()
        while pending:
            yield oldest()


def _score_arrays(path: Path, out: Path, predict: Predict) -> Scored:
    check_spares("--out", written_for(out), [path])
    with Draft(out, None) as draft:
        started = time.monotonic()
        inputs = read_arrays(path)
        read = time.monotonic()
        outputs = predict(inputs)
        predicted = time.monotonic()
        draft.append(as_lines(outputs, None, {}))
        draft.finish([])
    ended = time.monotonic()
    times = Times(ended - started, read - started, 0, predicted - read, ended - predicted)
    return Scored(draft.rows, times=times)


def score_file(
    source: Path | Log,
    out: Path,
    predict: Predict,
    encoding: Encoding | TextColumns | None,
    *,
    keep: Sequence[str] | None = None,
    skip_bad_rows: bool = False,
    model_id: str | None = None,
    in_flight: int = 2,
) -> Scored:
    """`keep` is by default the log's row ids. With a `model_id`, an unfinished run can resume."""
    if isinstance(source, Path) and holds_arrays(source):
        if keep:
            warn("--keep has no effect on an .npz, which has no columns")
        return _score_arrays(source, out, predict)
    log = Log.open(source) if isinstance(source, Path) else source
    check_spares("--out", written_for(out), log.all_files)
    check_outside(out, log.path)  # A later run would read the scores as a part of the log.
    encoding = (
        encoding if isinstance(encoding, TextColumns) else require_encoding(encoding, log.files[0])
    )
    kept = list(dict.fromkeys(encoding.row_id_columns(log) if keep is None else keep))
    # Many cores contend for the GIL, which a large piece of the log needs no more than a small one.
    scale = 4 if len(os.sched_getaffinity(0)) >= _MANY_CORES else 1
    facts = repr((log.fingerprint(), model_id, kept, skip_bad_rows, scale))
    job = hashlib.sha256(facts.encode()).hexdigest() if model_id else None
    times, started = Times(), time.monotonic()
    with Draft(out, job) as draft, progress(f"score {log.files[0].name}") as report:
        resumed_rows, size = draft.rows, log.size
        options: dict[str, Any] = {
            "keep": kept,
            "skip_bad_rows": skip_bad_rows,
            "start": draft.position,
        }
        if isinstance(encoding, TextColumns):  # A text costs far more than a row of a log.
            blocks = gather(encoding.batches(log, **options), 1)
        else:
            blocks = gather(read_batches(log, encoding, **options, scale=scale), BLOCK_ROWS)
        is_a_ranker = isinstance(encoding, Encoding)
        for block, lines in _scored_in_order(blocks, predict, in_flight, times, is_a_ranker):
            writing = time.monotonic()
            draft.append(lines, block)
            times.write += time.monotonic() - writing
            report(block.batches[-1].bytes_done, size)
        draft.finish(kept)
    times.wall, tally = time.monotonic() - started, draft.tally
    log_loss = tally.log_loss if tally.rows else None
    return Scored(draft.rows, resumed_rows, draft.bad_rows, tally.auc, log_loss, times)
