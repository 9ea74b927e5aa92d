import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow import HotrowError
from hotrow.plugin import _native
from support.tables import STORAGES, model_entry, write_config

GB = 10**9


def plan(folder, rows, width=128, free=80 * GB, **settings):
    path = write_config(folder / "c.json", model_entry("t", width, **settings))
    return _native.plan_cache(_native.find_table(str(path), "m", 0), rows, free)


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
