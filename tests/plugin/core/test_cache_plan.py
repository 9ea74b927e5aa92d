import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow import HotrowError, write_table
from hotrow.plugin import _native
from hotrow.plugin.lookup.memory_plan import plan_memory
from support.tables import STORAGES, model_entry, write_config

GB = 10**9


def plan(folder, rows, width=128, free=80 * GB, **settings):
    path = write_config(folder / "c.json", model_entry("t", width, **settings))
    table = _native.find_table(str(path), "m", 0)
    return _native.plan_cache(table, _native.shape_table(table, rows), free)


def test_a_share_of_the_rows_and_20_bytes_a_key(tmp_path):
    found = plan(tmp_path, 2**25, gpucacheper=0.1)
    assert (found.capacity, found.index_on_host) == (3_355_443, False)
    assert found.index_bytes / 2**25 == pytest.approx(20 * 33 / 32)


@given(
    st.integers(1, 2 * GB),
    st.integers(1, 1024),
    st.sampled_from(STORAGES),
    st.integers(10**5, 80 * GB),
)
def test_a_byte_budget_is_kept_and_used(tmp_path, rows, width, storage, budget):
    found = plan(
        tmp_path,
        rows,
        width,
        gpucache_bytes_per_table=[budget],
        embedding_storage_per_table=[storage],
    )
    assert found.total_bytes <= budget
    # One more row may bring a staging row with it.
    assert found.capacity == rows or budget - found.total_bytes < 2 * found.row_bytes + 120


def test_an_index_that_does_not_fit_stays_on_the_host(tmp_path):
    assert plan(tmp_path, 3 * GB, gpucache_bytes_per_table=[40 * GB]).index_on_host
    assert plan(tmp_path, 3 * GB, gpucacheper=0.02).index_on_host
    assert not plan(tmp_path, GB, gpucacheper=0.02).index_on_host


def test_a_budget_too_small_says_how_much_is_needed(tmp_path):
    with pytest.raises(
        HotrowError, match=r"found 1000000 in gpucache_bytes_per_table, expected at least 24\d{6} "
    ):
        plan(tmp_path, 10**6, gpucache_bytes_per_table=[10**6], index_placement="gpu")


@given(st.integers(10**5, GB), st.integers(1, 16), st.sampled_from(["replicated", "partitioned"]))
def test_the_budget_holds_for_any_number_of_processes(tmp_path, rows, processes, placement):
    budget = plan(tmp_path, rows).total_bytes
    settings = {"placement": placement, "deployed_device_list": [0, 1, 2, 3]}
    for size in ({}, {"gpucache_bytes_per_table": [budget]}):
        found = plan(tmp_path, rows, processes_per_gpu=processes, **settings, **size)
        assert 0.99 * budget < found.total_bytes * processes + found.warm_bytes <= budget


def test_partitioning_holds_more_rows_and_no_more_than_the_table(tmp_path):
    settings = {"placement": "partitioned", "deployed_device_list": [0, 1, 2, 3]}
    for share, covered in ((0.1, 0.25), (0.7, 1)):
        found = plan(tmp_path, 10**7, gpucacheper=share, **settings)
        assert (found.capacity + 4 * found.warm_rows) / 10**7 == pytest.approx(covered, abs=0.01)
    assert plan(tmp_path, 10**7, gpucacheper=1.0, **settings).warm_rows == 0
    assert plan(tmp_path, 10**7, index_placement="host", **settings).warm_rows == 0


def plan_model(folder, tables, rows=True, **settings):
    """Each table is its rows, its width and its reads for a sample."""
    counts, widths, reads = map(list, zip(*tables, strict=True))
    entry = model_entry("", 0, **settings) | {
        "sparse_files": [f"t{number}" for number in range(len(tables))],
        "embedding_vecsize_per_table": widths,
        "maxnum_catfeature_query_per_table_per_sample": reads,
    }
    return plan_memory(write_config(folder / "c.json", entry), 80 * GB, counts if rows else None)


def test_a_models_budget_caches_small_tables_whole_and_follows_the_reads(tmp_path):
    tables = [(10**7, 64, 1), (10**7, 64, 3), (5000, 64, 1), (12, 64, 1)]
    rare, common, *small = (
        each.cache.capacity for each in plan_model(tmp_path, tables, gpucacheper=0.1)
    )
    assert small == [5000, 12]
    assert common == pytest.approx(3 * rare, abs=3)
    assert rare + common == pytest.approx(2 * 10**6, rel=0.03)


@given(
    st.lists(
        st.tuples(st.integers(1, 10**8), st.integers(1, 256), st.integers(1, 100)),
        min_size=1,
        max_size=5,
    ),
    st.floats(0, 1),
    st.sampled_from(["auto", "gpu", "host"]),
)
def test_a_models_budget_is_that_of_even_shares(tmp_path, tables, share, index):
    settings = {"gpucacheper": share, "index_placement": index}
    found = plan_model(tmp_path, tables, **settings)
    even = [plan(tmp_path, rows, width, **settings) for rows, width, _ in tables]
    assert sum(each.cache.total_bytes for each in found) <= sum(each.total_bytes for each in even)


def test_equal_tables_keep_even_shares_and_byte_budgets_win(tmp_path):
    found = plan_model(tmp_path, [(10**6, 16, 2)] * 3, gpucacheper=0.25)
    assert [each.cache.capacity for each in found] == [250_000] * 3
    budgets = [10**8, 10**6]
    found = plan_model(tmp_path, [(10**6, 64, 1), (10**4, 64, 9)], gpucache_bytes_per_table=budgets)
    assert [each.cache.total_bytes for each in found] == pytest.approx(budgets, rel=0.01)
    assert found[1].cache.capacity < 10**4


def test_the_files_give_the_same_shares_as_their_row_counts(tmp_path):
    tables = [(20_000, 4, 1), (100, 4, 1)]
    for number, (rows, width, _) in enumerate(tables):
        write_table(tmp_path / f"t{number}", 3 * np.arange(rows), np.ones((rows, width)))
    given_rows, from_files = (
        [each.cache.capacity for each in plan_model(tmp_path, tables, rows, gpucacheper=0.1)]
        for rows in (True, False)
    )
    assert given_rows == from_files and from_files[1] == 100 and 1800 < from_files[0] < 2000
