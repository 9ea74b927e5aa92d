"""Updated rows that are read straight from the log."""

import tempfile
import threading
import tracemalloc
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hotrow.plugin.stores.files import FileTier
from hotrow.plugin.stores.source import TableSource
from hotrow.plugin.stores.tiered_table import LATEST, TieredTable
from support.stores import read_rows, table_config
from support.tables import assert_same_bits, make_case
from support.updates import Mirror

KEYS = st.lists(st.integers(-3, 30), max_size=12)


def open_over(case, tier_type=FileTier):
    source = TableSource.open(table_config(case))
    return TieredTable(source, [tier_type(source.files)])


@settings(max_examples=25)
@given(st.lists(st.tuples(KEYS, KEYS, st.sampled_from(["read", "read", "skip", "compact"]))))
def test_the_index_agrees_with_a_dictionary(steps):
    with tempfile.TemporaryDirectory() as folder:
        case = make_case(Path(folder), width=3, keys=np.arange(20))
        table, mirror = open_over(case), Mirror(case)
        for upserted, deleted, then in steps:
            mirror.update(upserted, sorted(set(deleted) - set(upserted)))
            if then == "compact":
                mirror.live.compact(1)
            if then != "skip":
                keys, expected = mirror.expected()
                assert_same_bits(read_rows(table, keys), expected)


def test_updates_over_a_read_only_tier_take_no_lasting_memory(tmp_path):
    case = make_case(tmp_path, 10, width=4)
    table, mirror = open_over(case), Mirror(case)
    for first in range(0, 400_000, 100_000):
        mirror.update(np.arange(first, first + 100_000))
    tracemalloc.start()
    try:
        table.log.refresh()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 400_000  # Less than a byte for each updated key.
    keys = np.arange(0, 400_000, 997)
    assert_same_bits(read_rows(table, keys), np.array([mirror.rows[key] for key in keys]))


def test_lookups_get_new_rows_while_the_database_is_still_being_written(tmp_path):
    writing, may_finish = threading.Event(), threading.Event()

    class SlowTier(FileTier):
        def accepts_updates(self, log):
            return True

        def write_updates(self, deltas, log):
            writing.set()
            may_finish.wait()

    case = make_case(tmp_path, 200)
    table, mirror = open_over(case, SlowTier), Mirror(case)
    mirror.churn(20)
    table.log.refresh()
    writer = threading.Thread(target=table.maintain)
    writer.start()
    try:
        assert writing.wait(60)
        mirror.churn(20)
        keys, expected = mirror.expected()
        assert_same_bits(read_rows(table, keys), expected)
    finally:
        may_finish.set()
        writer.join()


def test_an_update_is_not_written_to_the_database_under_an_earlier_read(tmp_path):
    written = []

    class WritableTier(FileTier):
        def accepts_updates(self, log):
            return True

        def write_updates(self, deltas, log):
            written.append(log.version)
            self.version = log.version

    case = make_case(tmp_path, 200)
    table, mirror = open_over(case, WritableTier), Mirror(case)
    with table.reading(LATEST):
        mirror.churn(20)
        table.log.refresh()
        table.write_updates_if_quick(0)
        assert written == []
    with table.reading(LATEST):
        table.write_updates_if_quick(0)
        assert written == [1]
