"""The parts of training that need no TensorFlow."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow import HotrowError
from hotrow.features.encoding.encoder import signed_log
from hotrow.features.encoding.roles import SchemaOverrides, assign_roles
from hotrow.features.readers.log import Log
from hotrow.training import records as record_files
from hotrow.training import vocabulary as vocabularies
from hotrow.training.checkpoint import Checkpoints, Epoch, Position
from hotrow.training.dataset import check_learnable, encode_log, fit_numbers
from hotrow.training.job import work_folder
from hotrow.training.settings import PRESETS
from hotrow.training.tables import Tables
from hotrow.training.vocabulary import ABSENT_ROW, PADDING_ROW, Group, Vocabulary, build_vocabulary
from hotrow.training.worker import Worker
from support.logs import shop_log, write_csv


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for name, size in (("_BLOCK_ROWS", 16), ("_RUN_ROWS", 4), ("_WINDOW_RUNS", 5)):
        monkeypatch.setattr(record_files, name, size)
    monkeypatch.setattr(vocabularies, "_SPILL_KEYS", 50)


def records_of(folder, keys, times=0):
    records = np.zeros(len(keys), record_files.record_type(np.shape(keys)[1], 0))
    records["keys"], records["time"] = keys, times
    records.tofile(folder / "rows")
    return record_files.RecordRange(folder / "rows", records.dtype, 0, len(records))


@given(st.lists(st.sampled_from([-1.5, 0.0, -0.0, 7.0]) | st.floats(-1e18, 1e18), min_size=3))
def test_the_split_by_time_is_that_of_a_stable_sort(tmp_path, times):
    rows, cuts = (
        records_of(tmp_path, np.arange(len(times))[:, None], times),
        [1, len(times) * 2 // 3],
    )
    found = record_files.partition_by_time(rows, cuts, tmp_path / "parted").read_all()["keys"][:, 0]
    parts = np.split(np.argsort(times, kind="stable"), cuts)
    assert found.tolist() == [row for part in parts for row in sorted(part)]


def test_a_shuffled_pass_has_each_row_once_and_can_resume(tmp_path):
    rows = records_of(tmp_path, np.arange(200)[:, None])

    def windows(seed, first=0):
        return [
            w["keys"][:, 0].tolist() for w in record_files.shuffled([rows[3:150]], [seed], first)
        ]

    assert sorted(row for window in windows(1) for row in window) == [*range(3, 150)]
    assert windows(1)[2:] == windows(1, 2) != windows(2, 2)
    assert max(map(len, windows(1))) <= 20


def test_the_vocabulary_is_counted_exactly_over_many_files(tmp_path):
    keys = np.random.default_rng(0).zipf(1.3, (300, 3)) % 1000 * -(2**40 + 1)
    keys[::7, 2] = 0
    groups = {"a": [0], "b": [1, 2]}
    vocabulary = build_vocabulary(records_of(tmp_path, keys), groups, 3, tmp_path)
    rows = vocabulary.rows_of(keys)
    assert (rows[::7, 2] == PADDING_ROW).all()
    for group, place in zip(vocabulary.groups, vocabulary.rows, strict=True):
        counts = Counter(keys[:, group.slots].ravel().tolist())
        kept = {key: count for key, count in counts.items() if key and count >= 3}
        assert dict(zip(group.keys, group.counts, strict=True)) == kept
        assert group.counts.tolist() == sorted(kept.values(), reverse=True)
        for key, row in zip(keys[:, group.slots].flat, rows[:, group.slots].flat, strict=True):
            assert group.keys[row - place.start] == key if key in kept else row <= ABSENT_ROW


def small_tables():
    group = Group("embedding", [0, 1], np.arange(1, 41), np.full(40, 200))
    return Tables.start(PRESETS["small"], Vocabulary([group]), np.arange(2))


def test_a_step_changes_only_the_rows_of_its_batch():
    tables, rows = small_tables(), np.array([[5, PADDING_ROW], [5, 9], [ABSENT_ROW, 30]])
    before = tables.values.copy()
    tables.update(rows, np.ones((3, 2, 17), np.float32), 1.0)
    assert np.flatnonzero((tables.values != before).any(axis=1)).tolist() == [5, 9, 30]
    assert tables.squares[[5, 9]].tolist() == [[4.5, 4.5], [1.5, 1.5]]
    assert tables.values[5, -1] < tables.values[9, -1] < 0


def test_a_column_that_tells_little_is_penalised_more():
    tables = small_tables()
    tables.row_spaces[2:], tables.values[2:, -1] = np.repeat([[0, 1], [0.01, 1]], 20, axis=1)
    tables.adapt_penalties(0.2)
    assert tables.penalty_factors[0] > 1 > tables.penalty_factors[1]


def encoded(tmp_path, columns):
    log = Log.open(write_csv(tmp_path / "log.csv", columns))
    encoding = assign_roles(log, SchemaOverrides(label="bought")).encoding
    return encoding, encode_log(log, encoding, tmp_path)


def test_numbers_are_standardised_over_the_values_that_are_there(tmp_path):
    columns = shop_log(100)
    encoding, dataset = encoded(tmp_path, columns | {"price": ["", *columns["price"][1:]]})
    assert [len(part) for part in (dataset.train, dataset.validation, dataset.test)] == [72, 8, 20]
    encoding, values = (
        fit_numbers(encoding, dataset.known),
        signed_log(np.array(columns["price"][1:80])),
    )
    (price,) = encoding.dense_columns
    assert (price.mean, price.deviation) == pytest.approx((values.mean(), values.std()))
    found = encoding.standardise(dataset.known.read_all()["numbers"])
    assert found[0] < found[1:].min() - 0.99


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (shop_log(10), "found 10 rows, expected at least 50"),
        (shop_log(60) | {"bought": [0] * 60}, "found only label 0"),
        (shop_log(60) | {"bought": ["", *[1] * 59]}, "line 2, column bought: .* expected a label"),
        (shop_log(60) | {"bought": [3] * 60}, "expected 0 or 1; .* --label 'rating>=4'"),
    ],
)
def test_a_log_that_cannot_be_learnt_from(tmp_path, columns, cause):
    with pytest.raises(HotrowError, match=cause):
        check_learnable(encoded(tmp_path, columns)[1], tmp_path)


@pytest.mark.parametrize(("fewest", "best"), [(1, 2), (3, 4), (9, 5)])
def test_the_best_epoch(fewest, best):
    losses = [0.6, 0.5, 0.56, 0.55, 0.549999]
    epochs = [Epoch(training_loss=0.0, validation_loss=loss, deep_share=1.0) for loss in losses]
    assert Position(run="r", fewest_epochs=fewest, epochs=epochs).best_epoch == best


def test_a_damaged_checkpoint_is_noticed(tmp_path):
    checkpoints, state = Checkpoints(tmp_path), {"values": np.arange(5000.0)}
    checkpoints.save(Position(run="r"), state)
    data = bytearray(checkpoints.latest.read_bytes())
    data[9000] ^= 1
    checkpoints.latest.write_bytes(data)
    with pytest.raises(HotrowError, match="to start afresh"):
        checkpoints.load(checkpoints.latest, state)


def test_two_runs_cannot_share_a_bundle(tmp_path):
    out, worker = tmp_path / "out", Worker.from_environment()
    with work_folder(out, worker) as folder:
        with pytest.raises(HotrowError, match="another `hotrow train`"), work_folder(out, worker):
            pass
        assert folder.is_dir()


def test_tf_config(monkeypatch):
    config = (
        '{"cluster": {"chief": ["a"], "worker": ["b"]}, "task": {"type": "worker", "index": %d}}'
    )
    monkeypatch.setenv("TF_CONFIG", config % 0)
    assert (Worker.from_environment().number, Worker.from_environment().count) == (1, 2)
    monkeypatch.setenv("TF_CONFIG", config % 1)
    with pytest.raises(HotrowError, match=r"TF_CONFIG: task\.index: found 1"):
        Worker.from_environment()
