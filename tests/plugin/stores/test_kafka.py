"""Updates over Kafka's wire protocol, through librdkafka's own broker on the loopback."""

import ctypes
import json
import os
import signal
import socket
import struct
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow import HotrowError
from hotrow.bundle.delta import Delta, DeltaBase, write_delta
from hotrow.hps_config.stores import UpdateSource
from hotrow.plugin.stores.kafka import decode_message, encode_messages
from hotrow.plugin.stores.kafka_consumer import Consumer
from hotrow.plugin.stores.kafka_producer import publish
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.updates.log import TableLog
from hotrow.plugin.updates.writer import writing
from support.cli import hotrow, hotrow_error
from support.stores import TAG, hps_pairs, hps_partition, store_processes, table_config, with_stores
from support.tables import assert_same_bits, make_case
from support.updates import Mirror
from support.waiting import eventually

kafka = pytest.importorskip("confluent_kafka")


class Cluster:
    def __init__(self):
        self._producer = kafka.Producer({"test.mock.num.brokers": 2, "log_level": 0})
        brokers = self._producer.list_topics(timeout=30).brokers.values()
        self.brokers = ";".join(f"{broker.host}:{broker.port}" for broker in brokers)
        settings = {"group.id": f"hotrow.{socket.gethostname()}"}
        self._watcher = kafka.Consumer(
            {"bootstrap.servers": self.brokers.replace(";", ",")} | settings
        )

    def send(self, message, topic=TAG):
        self._producer.produce(topic, message, partition=0)
        assert self._producer.flush(30) == 0

    def committed(self):
        return self._watcher.committed([kafka.TopicPartition(TAG, 0)], 30)[0].offset


@pytest.fixture
def cluster():
    cluster = Cluster()
    yield cluster
    cluster._watcher.close()


class FaultyCluster:
    """The same broker through its C interface, which alone can make it fail."""

    PRODUCE = 0

    def __init__(self):
        mapped = Path("/proc/self/maps").read_text().split()
        self._library = ctypes.CDLL(next(path for path in mapped if "/librdkafka" in path))
        settings, problem = self._call("conf_new"), ctypes.create_string_buffer(256)
        self._call("conf_set", settings, b"log_level", b"0", problem, ctypes.c_size_t(256))
        self._handle = self._call("new", 0, settings, problem, ctypes.c_size_t(256))
        self._cluster = self._call("mock_cluster_new", self._handle, 1)
        brokers = ctypes.string_at(self.mock("cluster_bootstraps")).decode()
        self.source = UpdateSource(brokers=brokers, poll_timeout_ms=20)

    def _call(self, name, *arguments):
        function = getattr(self._library, f"rd_kafka_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def mock(self, name, *arguments):
        return self._call(f"mock_{name}", self._cluster, *arguments)

    def send(self, *messages):
        producer = kafka.Producer({"bootstrap.servers": self.source.brokers, "log_level": 0})
        for message in messages:
            producer.produce(TAG, message, partition=0)
        assert producer.flush(30) == 0

    def close(self):
        self.mock("cluster_destroy")
        self._call("destroy", self._handle)


@pytest.fixture
def faulty():
    cluster = FaultyCluster()
    cluster.mock("topic_create", TAG.encode(), 1, 1)
    yield cluster
    cluster.close()


@contextmanager
def consuming(source, config):
    stopping = threading.Event()
    thread = threading.Thread(target=Consumer(source, [config]).run, args=[stopping])
    thread.start()
    try:
        yield
        assert thread.is_alive()
    finally:
        stopping.set()
        thread.join()


def logged_offset(config):
    return TableLog(config.folder, config.width).offsets().get("0")


def kafka_case(folder, cluster, **sections):
    source = {"type": "kafka", "brokers": cluster.brokers}
    return with_stores(make_case(folder, 3000), update_source=source, **sections)


def hps_message(delta):
    pairs = hps_pairs(delta.keys, delta.vectors)
    return b"HCTR" + struct.pack("<I", 64) + b"".join(key + row for key, row in pairs)


def some_delta(seed, count=50):
    random = np.random.default_rng(seed)
    return Delta.of(random.integers(100, size=count), random.standard_normal((count, 16)))


def is_served(mirror, table):
    keys, rows = mirror.expected()
    return np.array_equal(table.lookup(keys), rows)


@given(st.lists(st.integers(0, 2**32 - 1), max_size=40), st.sampled_from(["<i8", "<u4"]))
def test_messages_keep_every_row_and_each_keys_order(keys, key_type):
    layout = Layout(TAG, np.dtype(key_type), 16384)
    rows = np.arange(len(keys))[:, None].repeat(16384, 1)
    messages = [message for _, message in encode_messages(layout, Delta.of(keys, rows))]
    assert all(len(message) <= 256 << 10 for message in messages)
    deltas = [decode_message(layout, message) for message in messages]
    pairs = [(key, row[-1]) for d in deltas for key, row in zip(d.keys, d.vectors, strict=True)]
    assert sorted(pairs, key=lambda pair: pair[0]) == sorted((k, i) for i, k in enumerate(keys))


def test_hps_messages_and_our_own_reach_lookups_and_a_restart_resumes(tmp_path, cluster, capfd):
    case = kafka_case(tmp_path, cluster)
    table, mirror = case.open(), Mirror(case)
    for message in (
        b"HCTR\0\0\0\0",
        b"garbage",
        hps_message(some_delta(0))[:-1],
        hps_message(some_delta(1)),
    ):
        cluster.send(message)
    mirror.note(some_delta(1))
    eventually(lambda: is_served(mirror, table) and cluster.committed() == 4)
    assert capfd.readouterr().err.count("skipped") == 2

    mirror.update(some_delta(1).keys)  # A replay of the topic would undo this.
    os.kill(*store_processes(case.config), signal.SIGKILL)
    delta = Delta.of(np.arange(5000) + 1000, np.random.default_rng(0).random((5000, 16)))
    write_delta(tmp_path / "delta", delta.keys, delta.vectors)
    assert "sent 8 messages" in hotrow(
        "update", case.config, "--delta", tmp_path / "delta", "--kafka"
    )
    mirror.note(delta)
    eventually(lambda: is_served(mirror, table))
    mirror.live.log.refresh()
    offsets = mirror.live.log.offsets()
    mirror.live.compact(0)
    assert mirror.live.log.offsets() == offsets
    assert sum(offsets.values()) == 12

    write_delta(tmp_path / "delta", [], np.empty((0, 16)), [1])
    assert "only upserts" in hotrow_error(
        "update", case.config, "--delta", tmp_path / "delta", "--kafka"
    )


def test_an_offset_is_committed_only_once_the_log_has_the_rows(tmp_path, cluster, capfd):
    case = kafka_case(tmp_path, cluster, persistent_db={"type": "rocks_db", "path": "db"})
    table, mirror = case.open(), Mirror(case)
    obstacle = tmp_path / "table" / ".updates.log.draft"
    obstacle.mkdir()
    cluster.send(hps_message(some_delta(1)))
    eventually(lambda: "updates from Kafka" in capfd.readouterr().err)
    assert cluster.committed() < 0
    obstacle.rmdir()
    mirror.note(some_delta(1))
    eventually(lambda: is_served(mirror, table) and cluster.committed() == 1)


def test_update_filters_choose_the_models(tmp_path, cluster):
    case = kafka_case(tmp_path, cluster, volatile_db={"update_filters": ["n"]})
    other = make_case(tmp_path / "n", model="n")
    config = json.loads(case.config.read_text())
    config["models"] += [
        json.loads(other.config.read_text())["models"][0] | {"sparse_files": ["n/table"]}
    ]
    case.config.write_text(json.dumps(config))
    table = case.open()
    cluster.send(hps_message(some_delta(1)))
    other_log = TableLog(tmp_path / "n" / "table", 16)
    # The second round trip gives the first table's message ample time to arrive, if it were read.
    for version in (1, 2):
        cluster.send(hps_message(some_delta(version)), TAG.replace(".m.", ".n."))
        eventually(lambda version=version: other_log.refresh() or other_log.version == version)
    assert not (tmp_path / "table" / "updates.log").exists()
    assert_same_bits(table.lookup(case.keys), case.rows)


@pytest.mark.parametrize("key_type", ["<i8", "<u4"])
def test_a_key_is_in_the_group_that_hps_gives_it(key_type):
    layout, keys = Layout(TAG, np.dtype(key_type), 1), np.arange(-400, 400, 8)
    messages = list(encode_messages(layout, Delta.of(keys, np.ones((100, 1)))))
    assert len(messages) == 8
    for group, message in messages:
        assert {hps_partition(int(k), 8) for k in decode_message(layout, message).keys} == {group}


@st.composite
def damaged_messages(draw):
    """Near misses of a message with rows of two values."""
    size = draw(st.just(8) | st.integers(0, 2**32 - 1))
    body = b"".join(draw(st.lists(st.binary(min_size=4, max_size=4), max_size=24)))
    message = b"HCTR" + struct.pack("<I", size) + body
    place = draw(st.integers(0, len(message)))
    return (
        message[:place] + draw(st.binary(max_size=4)) + message[place + draw(st.integers(0, 4)) :]
    )


@given(damaged_messages() | st.binary(), st.sampled_from(["<i8", "<u4"]))
def test_any_message_is_decoded_exactly_or_refused_with_a_cause(message, key_type):
    layout = Layout(TAG, np.dtype(key_type), 2)
    has_rows = message.startswith(b"HCTR\x08\0\0\0")
    is_beacon = message.startswith(b"HCTR") and len(message) == 8
    if is_beacon or (has_rows and (len(message) - 8) % (layout.key_type.itemsize + 8) == 0):
        delta = decode_message(layout, message)
        assert (
            b"".join(map(b"".join, hps_pairs(delta.keys, delta.vectors, key_type))) == message[8:]
        )
    else:
        with pytest.raises(HotrowError, match=r"^found .{,60}, expected"):
            decode_message(layout, message)


def test_empty_and_unloadable_messages_are_skipped_with_their_causes(tmp_path, faulty, caplog):
    config = table_config(make_case(tmp_path, storage="int8"))
    unloadable = hps_message(Delta.of([7], np.full((1, 16), np.inf)))
    faulty.send(None, b"", b"HCTR\xff\xff\xff\xff.", unloadable, hps_message(some_delta(1)))
    with consuming(faulty.source.model_copy(update={"max_commit_interval": 1}), config):
        eventually(lambda: logged_offset(config) == 5)
    said = caplog.text
    for offset, cause in enumerate(["HCTR", "HCTR", "rows of 4294967295 bytes", "key 7"]):
        assert cause in said.partition(f"offset {offset}: skipped")[2].partition("\n")[0]


@pytest.mark.parametrize(("offset", "cause"), [(None, "have deleted"), (99, "a new one")])
def test_a_topic_that_does_not_go_on_from_the_log_is_reported(
    tmp_path, faulty, caplog, offset, cause
):
    config = table_config(make_case(tmp_path))
    if offset:
        with writing(TableLog(config.folder, 16)) as writer:
            writer.append(some_delta(0), {"source": "kafka", "offsets": {"0": offset}})
    # This broker retains 5 MiB of a partition.
    faulty.send(*[hps_message(some_delta(1, 12_000))] * (1 if offset else 8))
    with consuming(faulty.source, config):
        eventually(lambda: logged_offset(config) == (1 if offset else 8))
    assert f"expected {offset or 0}; the" in caplog.text
    assert cause in caplog.text


def test_sending_waits_for_a_topic_that_is_being_created(tmp_path, faulty, monkeypatch):
    config, errors = table_config(make_case(tmp_path)), kafka.KafkaError
    faulty.mock("topic_set_error", TAG.encode(), errors.TOPIC_AUTHORIZATION_FAILED)
    with pytest.raises(HotrowError, match=r"authorization failed$"):
        publish(faulty.source, config, some_delta(1), 300)
    faulty.mock("topic_set_error", TAG.encode(), errors.UNKNOWN_TOPIC_OR_PART)
    # The topic appears only once the sender has found it missing, and pauses.
    clock = Mock(wraps=time)
    clock.sleep.side_effect = lambda _: faulty.mock("topic_set_error", TAG.encode(), 0)
    monkeypatch.setattr("hotrow.plugin.stores.kafka_producer.time", clock)
    assert publish(faulty.source, config, some_delta(1), 30) == 8
    clock.sleep.assert_called()


def test_no_batch_is_longer_than_hps_sends_and_a_refusal_is_reported(tmp_path, faulty):
    config = table_config(make_case(tmp_path))
    delta = Delta.of(np.arange(24_000), np.ones((24_000, 16)))
    faulty.mock("start_request_tracking")
    messages, count = publish(faulty.source, config, delta, 30), ctypes.c_size_t()
    requests = ctypes.cast(
        faulty.mock("get_requests", ctypes.byref(count)), ctypes.POINTER(ctypes.c_void_p)
    )
    kind_of = faulty._library.rd_kafka_mock_request_api_key
    kind_of.restype, kind_of.argtypes = ctypes.c_int16, [ctypes.c_void_p]
    assert [kind_of(r) for r in requests[: count.value]].count(faulty.PRODUCE) == messages == 8

    refusal = ctypes.c_int(kafka.KafkaError.MSG_SIZE_TOO_LARGE)
    faulty.mock(
        "push_request_errors_array", faulty.PRODUCE, ctypes.c_size_t(1), ctypes.byref(refusal)
    )
    with pytest.raises(HotrowError, match=r"too large.*sending it again is harmless"):
        publish(faulty.source, config, delta, 30)


def test_an_outage_is_reported_once_and_updates_go_on_after_it(tmp_path, faulty, caplog):
    config = table_config(make_case(tmp_path))
    faulty.send(hps_message(some_delta(0)))
    with consuming(faulty.source, config):
        eventually(lambda: logged_offset(config) == 1)
        faulty.mock("broker_set_down", 1)
        eventually(lambda: "refused" in caplog.text)
        faulty.mock("broker_set_up", 1)
        faulty.send(hps_message(some_delta(1)))
        eventually(lambda: logged_offset(config) == 2)
    (line,) = [line for line in caplog.messages if "refused" in line]
    assert line.startswith(f"updates from Kafka at {faulty.source.brokers}")


def logged_keys(config):
    log = TableLog(config.folder, config.width)
    return [key for record in log.records for key in log.delta(record).keys.tolist()]


def one_row(key):
    return Delta.of([key], np.full((1, 16), key))


def test_retrained_files_get_none_of_the_old_models_updates(tmp_path, faulty):
    old, new, replica = (
        table_config(make_case(tmp_path / name, seed=seed))
        for name, seed in (("old", 0), ("new", 1), ("replica", 1))
    )
    faulty.send(hps_message(one_row(1)))
    with consuming(faulty.source, old):
        publish(faulty.source, new, one_row(2), 30)  # Before the new files are first opened.
        faulty.send(hps_message(one_row(3)))
        with consuming(faulty.source, new):
            publish(faulty.source, old, one_row(4), 30)
            faulty.send(hps_message(one_row(5)))
            eventually(lambda: logged_offset(old) == logged_offset(new) == 5)
    with consuming(faulty.source, replica):  # It starts later, on a volume of its own.
        eventually(lambda: logged_offset(replica) == 5)
    assert logged_keys(old) == [1, 3, 4, 5]
    assert logged_keys(new) == logged_keys(replica) == [2, 5]


def test_messages_wait_while_other_files_are_in_the_tables_folder(tmp_path, faulty, caplog):
    config = table_config(make_case(tmp_path))
    with consuming(faulty.source.model_copy(update={"metadata_refresh_interval_ms": 50}), config):
        make_case(tmp_path, seed=1)
        faulty.send(hps_message(one_row(1)))
        eventually(lambda: "have been replaced" in caplog.text)
        assert logged_keys(config) == []
        make_case(tmp_path)
        faulty.send(hps_message(one_row(2)))
        eventually(lambda: logged_offset(config) == 2)
    assert logged_keys(config) == [1, 2]


def test_a_trained_delta_is_sent_only_after_its_base(tmp_path, faulty):
    config = table_config(make_case(tmp_path))
    monday = TableLog(config.folder, config.width).snapshot()

    def send(key, base, result, force=False):
        trained = DeltaBase(format_version=1, base=base, result=result)
        publish(faulty.source, config, one_row(key), 30, trained, force)

    with pytest.raises(HotrowError, match=f"is at snapshot {monday}"):
        send(1, "tuesday", "wednesday")
    send(2, monday, "tuesday")
    send(3, "tuesday", "wednesday")
    with pytest.raises(HotrowError, match="is at snapshot wednesday"):
        send(4, monday, "tuesday")
    send(5, "thursday", "friday", force=True)
    with consuming(faulty.source, config):
        eventually(lambda: 5 in logged_keys(config))
    assert logged_keys(config) == [2, 3, 5]


def test_replicas_on_one_volume_log_each_message_once(tmp_path, faulty):
    config = table_config(make_case(tmp_path))
    small_batches = faulty.source.model_copy(update={"max_commit_interval": 3})
    with consuming(faulty.source, config), consuming(small_batches, config):
        for first in range(0, 40, 10):
            faulty.send(*(hps_message(one_row(key)) for key in range(first, first + 10)))
        eventually(lambda: logged_offset(config) == 40)
    assert logged_keys(config) == list(range(40))
