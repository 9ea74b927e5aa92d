"""A large table whose keys count up from zero has no index, and still takes any update."""

import threading

import numpy as np
import pytest

from hotrow.plugin.lookup.bags import Bags
from hotrow.plugin.lookup.memory_plan import plan_memory
from support.tables import assert_same_bits, make_case
from support.updates import Mirror, other_processes

ROWS = 1 << 16


def direct_case(folder, storage="fp32", **settings):
    return make_case(folder, ROWS, 8, storage, np.arange(ROWS), **settings)


def test_only_keys_that_count_up_do_without_an_index(tmp_path):
    def plan(name, keys, **settings):
        (tmp_path / name).mkdir()
        case = make_case(
            tmp_path / name,
            keys=keys,
            width=8,
            gpucacheper=1.0,
            spare_rows_per_table=[100],
            **settings,
        )
        table, queries = case.open(), case.queries(3000)
        assert_same_bits(table.lookup(queries, None), case.expected(queries))
        (planned,) = plan_memory(case.config, 1 << 30)
        assert planned.host.is_direct == (table.host.index_bytes < ROWS)
        return planned

    keys = np.arange(ROWS)
    direct, swapped = plan("direct", keys), plan("swapped", keys ^ (keys >= ROWS - 2))
    assert (direct.host.is_direct, swapped.host.is_direct) == (True, False)
    assert swapped.host.bytes - direct.host.bytes > 19 * ROWS
    assert swapped.cache.total_bytes - direct.cache.total_bytes > 20 * ROWS
    assert not plan("shifted", keys + 1).host.is_direct
    assert not plan("indexed", keys, index_placement="gpu").host.is_direct


@pytest.mark.parametrize(("cached", "storage"), [(1, "fp32"), (0.05, "int8"), (0, "fp16")])
def test_updates_new_keys_and_deletions(tmp_path, device, cached, storage):
    case = direct_case(tmp_path, storage, gpucacheper=cached, spare_rows_per_table=[400])
    table, mirror, random = case.open(), Mirror(case, storage), np.random.default_rng(0)
    # These few keys are hot, so each is in turn cached, changed, deleted and added again.
    few = np.concatenate([np.arange(40), [-1, ROWS - 1, ROWS, 2**32 + 3, -(2**63)]])
    mirror.seen = {*few.tolist(), *range(0, ROWS, 97)}
    for _ in range(25):
        table.lookup(np.tile(few, 100), device)
        chosen = random.permutation(few)
        upserted, deleted = chosen[: random.integers(20)], chosen[20 : random.integers(20, 30)]
        mirror.update(np.concatenate([upserted, random.integers(50, ROWS - 1, 150)]), deleted)
        mirror.check(table, device)
        keys, rows = mirror.expected()
        bags = Bags.of(keys[:, None], "sum", None, None, None)
        np.testing.assert_allclose(table.lookup(keys[:, None], device, bags), rows, atol=1e-6)
    # Rows went home each time: ten times as many keys have changed as there are spare rows.
    assert table.host.version == 25 and not table.needs_reload()
    del table
    mirror.check(case.open(), device)


def test_a_log_of_changed_rows_leaves_the_table_direct(tmp_path, device):
    case = direct_case(tmp_path, gpucacheper=1)
    mirror = Mirror(case)
    mirror.update(np.arange(0, ROWS, 1000))
    table = case.open()
    assert table.host.index_bytes < 100 * ROWS and plan_memory(case.config, 0)[0].host.is_direct
    mirror.check(table, device)


@pytest.mark.parametrize("cached", [1, 0.01])
def test_a_lookup_sees_all_of_an_update_or_none(tmp_path, device, cached):
    case, keys = direct_case(tmp_path, gpucacheper=cached), np.arange(0, ROWS, 16)
    table, mirror, stop, answers = case.open(), Mirror(case), threading.Event(), set()
    mirror.seen = set(keys.tolist())

    def read():
        while not stop.is_set():
            answers.add(hash(table.lookup(keys, device).tobytes()))

    def version():
        return hash(np.array([mirror.rows[key] for key in keys.tolist()]).tobytes())

    versions, reader = {version()}, threading.Thread(target=read)
    reader.start()
    for _ in range(12):
        mirror.update(keys)
        versions.add(version())
    stop.set()
    reader.join()
    assert len(answers) > 1 and answers <= versions


def test_the_next_writer_takes_over_the_exceptions(tmp_path):
    case = direct_case(tmp_path, spare_rows_per_table=[50])
    mirror = Mirror(case)
    mirror.seen = set(range(100))
    with other_processes(case.config, 2) as (writer, heir):
        mirror.update([1, 2, ROWS + 7], [3, 4])
        writer.kill()
        writer.wait()
        for first in range(10, 100, 30):
            mirror.update([3, *range(first, first + 30)], [first - 1])
        keys, rows = mirror.expected()
        found = heir.ask(f"table.lookup(np.array({keys.tolist()}), None).tolist()")
        assert_same_bits(np.array(found, np.float32), rows)
