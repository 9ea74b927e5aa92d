"""Encodes a log once into a file, and splits it into training, validation and test rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.features.encoding.batches import read_batches
from hotrow.features.encoding.encoder import DENSE_INPUT, KEY_INPUT, Encoding, signed_log
from hotrow.features.encoding.sides import shared_side, split_sides
from hotrow.features.readers.bad_rows import BadRow
from hotrow.features.readers.log import Log
from hotrow.training.records import RecordRange, Records, partition_by_time, record_type

OUTPUT = "output_1"
_TEST_PERCENT, _VALIDATION_PERCENT = 20, 10
_MOST_VALIDATION_ROWS = 500_000
_FEWEST_ROWS = 50


def key_slots(encoding: Encoding) -> dict[str, slice]:
    """Map each of the model's key inputs to its range of a record's `keys`."""
    widths = {KEY_INPUT: len(encoding.id_columns)}
    widths.update((bag.input, bag.length) for bag in encoding.bag_columns)
    slots, start = {}, 0
    for name, width in widths.items():
        if width:
            slots[name] = slice(start, start + width)
        start += width
    return slots


def model_inputs(encoding: Encoding, records: Records) -> Arrays:
    """Return the inputs of the exported model, which has all its features in each row."""
    keys = records["keys"].astype(encoding.key_type)
    inputs = {name: keys[:, slots].copy() for name, slots in key_slots(encoding).items()}
    if encoding.dense_columns:
        inputs[DENSE_INPUT] = encoding.standardise(records["numbers"])
    return split_sides(encoding, inputs)


def as_requests(encoding: Encoding, records: Records, candidates: int) -> Records:
    """Give each run of `candidates` records the shared columns of its first."""
    shared, requests = shared_side(encoding).feature_names, records.copy()
    bags = (bag.name for bag in encoding.bag_columns for _ in range(bag.length))
    leaders = records[np.arange(len(records)) // candidates * candidates]
    for field, names in (
        ("keys", [*encoding.id_columns, *bags]),
        ("numbers", [column.name for column in encoding.dense_columns]),
    ):
        columns = [n for n, name in enumerate(names) if name in shared]
        requests[field][:, columns] = leaders[field][:, columns]
    return requests


@dataclass(frozen=True)
class Dataset:
    rows: RecordRange

    @property
    def known(self) -> RecordRange:
        """The training and validation rows."""
        return self.rows[: len(self.rows) - len(self.rows) * _TEST_PERCENT // 100]

    @property
    def train(self) -> RecordRange:
        held_out = min(len(self.known) * _VALIDATION_PERCENT // 100, _MOST_VALIDATION_ROWS)
        return self.known[:-held_out]

    @property
    def validation(self) -> RecordRange:
        """The latest known rows, which are the most like the traffic to come."""
        return self.known[len(self.train) :]

    @property
    def test(self) -> RecordRange:
        """The last rows. Nothing that shapes the model may look at them."""
        return self.rows[len(self.known) :]

    @cached_property
    def click_rate(self) -> float:
        """The share of positive labels in the training rows. Computing it reads them all."""
        clicks = sum(int(np.count_nonzero(records["label"])) for records in self.train.blocks())
        return clicks / len(self.train)


def encode_log(
    log: Log,
    encoding: Encoding,
    folder: Path,
    time_column: str | None = None,
    save_bad: Callable[[Sequence[BadRow]], None] | None = None,
) -> Dataset:
    """Write the encoded rows into `folder`. Without `save_bad`, a bad row is an error."""
    slots = max(slots.stop for slots in key_slots(encoding).values())
    dtype = record_type(slots, len(encoding.dense_columns))
    path, count = folder / "rows", 0
    undivided = encoding.model_copy(update={"candidate": None})  # A record has no sides.
    batches = read_batches(
        log, undivided, skip_bad_rows=bool(save_bad), need_labels=True, time_column=time_column
    )
    with progress(f"read {log.path.name}") as report, path.open("wb") as file:
        for batch in batches:
            records = np.zeros(len(batch.parsed.keys), dtype)
            for name, place in key_slots(encoding).items():
                records["keys"][:, place] = batch.inputs[name]
            records["numbers"], records["label"] = batch.parsed.numbers, batch.labels
            if time_column:
                records["time"] = batch.parsed.times
            file.write(records.view(np.uint8).data)
            count += len(records)
            if save_bad:
                save_bad(batch.bad)
            report(batch.bytes_done, log.size)
    dataset = Dataset(RecordRange(path, dtype, 0, count))
    if time_column and count >= _FEWEST_ROWS:
        with progress("split by time"):
            cuts = [len(dataset.train), len(dataset.known)]
            dataset = Dataset(partition_by_time(dataset.rows, cuts, folder / "rows-by-time"))
        path.unlink()
    return dataset


def check_learnable(dataset: Dataset, source: Path) -> None:
    if (count := len(dataset.rows)) < _FEWEST_ROWS:
        raise HotrowError(f"{source}: found {count} rows, expected at least {_FEWEST_ROWS}")
    if (rate := dataset.click_rate) in (0, 1):
        raise HotrowError(
            f"{source}: found only label {rate:.0f} in the {len(dataset.train):,} training rows, "
            "expected both 0 and 1"
        )


def fit_numbers(encoding: Encoding, rows: RecordRange) -> Encoding:
    """Fit each dense column's mean and deviation to `rows`, which must not be test rows."""
    count, mean, squares = np.zeros((3, len(encoding.dense_columns)))
    lowest = np.full(len(count), np.inf)
    for records in rows.blocks():
        values = signed_log(records["numbers"])
        # Welford's algorithm, a block at a time. It stays accurate for columns far from zero.
        count += (~np.isnan(values)).sum(axis=0)
        before = values - mean
        mean += np.nansum(before, axis=0) / count.clip(1)
        squares += np.nansum(before * (values - mean), axis=0)
        lowest = np.fmin(lowest, np.fmin.reduce(values, axis=0))
    deviation = np.sqrt(squares.clip(0) / count.clip(1))
    deviation[deviation < 1e-6] = 1
    # If a column has both missing and real values, missing is encoded below every real value, so
    # that the model can learn what it means. Otherwise it is encoded as the mean.
    learnable = (count > 0) & (count < len(rows))
    missing = np.where(learnable, ((lowest - mean) / deviation).clip(-3) - 1, 0)
    columns = [
        column.model_copy(update={"mean": m, "deviation": d, "missing": absent})
        for column, m, d, absent in zip(
            encoding.dense_columns, mean.tolist(), deviation.tolist(), missing.tolist(), strict=True
        )
    ]
    return encoding.model_copy(update={"dense_columns": columns})
