"""The meters of a table, without a server. tests/serving/deploy/test_monitoring.py has one."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow.hps_config.stores import UpdateSource
from hotrow.plugin import _native
from hotrow.plugin.lookup.bags import Bags
from hotrow.plugin.stores.kafka_lag import LagReport
from support.stores import rocks_case, store_processes, try_lookup, with_stores
from support.tables import make_case
from support.waiting import eventually, frozen


def read(meter):
    """Each gauge's value, each counter's growth, and each histogram's number of new values."""
    totals = Counter()
    for each in meter.read():
        totals[each.name.removeprefix("hotrow_")] += each.times if each.bounds else each.value
    return totals


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return make_case(tmp_path_factory.mktemp("table"), keys=np.arange(50)).open()


@given(st.lists(st.lists(st.integers(-1, 70), max_size=9), min_size=1, max_size=6))
def test_keys_and_absent_keys_are_counted_and_padding_is_not(table, bags):
    meter = _native.Meter(table.config, table.host)
    keys = np.array([key for bag in bags for key in bag], np.int64)
    absent, padding = np.sum(keys >= 50), np.sum(keys == -1)
    table.lookup(keys)
    found = read(meter)
    assert (found["keys_total"], found["absent_keys_total"]) == (len(keys), absent + padding)
    offsets = np.cumsum([0, *map(len, bags)])
    table.lookup(keys, bags=Bags(len(bags), _native.Combiner.sum, offsets, None, -1))
    found = read(meter)
    assert (found["keys_total"], found["absent_keys_total"]) == (len(keys) - padding, absent)


@pytest.mark.gpu
def test_a_gpus_keys_count_in_the_same_series(table):
    meter = _native.Meter(table.config, table.cache(0))
    table.lookup(np.arange(60), device=0)
    found = read(meter)
    assert (found["keys_total"], found["absent_keys_total"]) == (60, 10)
    assert found["cache_hits_total"] + found["cache_misses_total"] == 50


def test_a_failed_read_of_the_store_is_counted_and_timed(tmp_path):
    pytest.importorskip("rocksdict")
    case = with_stores(rocks_case(tmp_path), store_timeout_ms=300)
    table = case.open()
    meter = _native.Meter(table.config, table.host)
    eventually(lambda: try_lookup(table, case.keys[-5:]) is not None)
    assert read(meter)["store_keys_total"] == 5
    (store,) = store_processes(case.config)
    with frozen(store):
        assert try_lookup(table, case.keys[-9:-5]) is None
    found = read(meter)
    assert [found[f"store_{n}"] for n in ("keys_total", "errors_total", "seconds")] == [0, 1, 1]


def test_the_lag_is_summed_over_a_topics_partitions(tmp_path):
    kafka = pytest.importorskip("confluent_kafka")
    producer = kafka.Producer({"test.mock.num.brokers": 2, "log_level": 0})
    broker, _ = producer.list_topics("a", timeout=30).brokers.values()
    for partition in (0, 0, 0, 1, 1):
        producer.produce("a", b"", partition=partition)
    producer.flush(30)
    source, reached = (
        UpdateSource(brokers=f"{broker.host}:{broker.port}"),
        {("a", 0): 1, ("a", 1): 0},
    )
    report = LagReport(str(tmp_path / "socket"), source, ["a", "unused"], lambda: reached)

    def written():
        report.write()
        return (tmp_path / "socket.lag").read_text().splitlines()[1:]

    eventually(lambda: written() == ["a 4", "unused 0"])  # The first connection may take too long.
    report.remove()
    assert not list(tmp_path.iterdir())
