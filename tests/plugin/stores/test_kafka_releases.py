"""Whole releases through librdkafka's own broker, to bundles in folders of their own."""

import contextlib
import dataclasses
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta, DeltaBase
from hotrow.bundle.releases import KafkaPosition, read_releases
from hotrow.common.errors import HotrowWarning
from hotrow.graph_surgery.new_weights import dense_weights
from hotrow.pipelines.release_kafka import kafka_source
from hotrow.pipelines.store import write_sent_weights
from hotrow.plugin.stores.release_messages import Part, SentRelease
from hotrow.plugin.stores.release_topic import ReleaseTopic
from hotrow.plugin.updates.live_model import LiveModel
from hotrow.plugin.updates.release_folder import ReleaseFolder
from hotrow.plugin.updates.writer import as_bytes
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.releases import KEYS, matrix, request, rows_of, stamps_in
from support.tables import merge_json
from support.waiting import eventually

kafka = pytest.importorskip("confluent_kafka")

TOPIC = "hotrow.releases.m"
# A delta of these takes three messages.
MANY_KEYS = np.arange(25_000)
FIXTURE = Path(__file__).parents[2] / "fixtures" / "kafka_release_v1"


def sent(version, stamp, keys=KEYS, **changes):
    deltas = {name: Delta.of(keys, rows_of(name, stamp, keys)) for name in "ab"}
    release = SentRelease(version, "test", deltas, weights={"w": as_bytes(matrix(stamp))})
    return dataclasses.replace(release, **changes)


class Site:
    def __init__(self, folder, original):
        self.folder, self._original = folder, original
        self.id = Bundle.open(original).manifest.id
        self.new_brokers()

    def new_brokers(self):
        self._producer = kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
        (broker,) = self._producer.list_topics(TOPIC, timeout=30).brokers.values()
        self._source = {"type": "kafka", "brokers": f"127.0.0.1:{broker.port}"}

    def copy(self, name):
        if not (bundle := self.folder / name).exists():
            shutil.copytree(self._original, bundle)
        merge_json(bundle / "hps.json", update_source=self._source | {"poll_timeout_ms": 5})
        return bundle

    def messages(self, release, after=None):
        return list(release.encode(self.id, after or KafkaPosition())[1])

    def produce(self, *messages):
        for message in messages:
            self._producer.produce(TOPIC, message, partition=0)
        assert self._producer.flush(30) == 0

    def reader(self, name):
        bundle = Bundle.open(self.copy(name))
        tables = [table.config for table in LiveModel(bundle).tables.values()]
        source = kafka_source(bundle.folder / "hps.json")
        return ReleaseTopic(source, bundle, tables, write_sent_weights, 30)

    def catch_up(self, name):
        with contextlib.closing(self.reader(name)) as reader:
            reader.catch_up()
        return self.state(name)

    def state(self, name):
        """The version, and the stamps of what the bundle's files hold."""
        bundle = Bundle.open(self.folder / name)
        model = LiveModel(bundle)
        rows = [table.log.replay() for table in model.tables.values()]
        stamps = [int(net.rows(np.flatnonzero(net.keys == 0)).sum() / 4) for net in rows]
        return model.latest().number, *stamps, int(dense_weights(bundle)["w"][:, 0].sum())


@pytest.fixture
def site(tmp_path, stamped_original):
    return Site(tmp_path, stamped_original)


@given(st.integers(0, 40_000), st.integers(0, 3), st.none() | st.binary(max_size=20))
def test_messages_carry_a_release_exactly(upserts, deletes, weight):
    rows = np.random.default_rng(upserts).random((upserts, 3))
    delta = Delta.of(np.arange(upserts), rows, -1 - np.arange(deletes))
    weights = None if weight is None else {"w": as_bytes(weight), "v": as_bytes(b"odd")}
    digest, messages = SentRelease(7, "x", {"t": delta}, {"t": "s"}, weights).encode(
        "id", KafkaPosition()
    )
    data = b""
    for message in messages:
        part = Part.decode(message)
        assert len(message) <= 256 << 10 and part.start == len(data)
        data += part.data
    found = SentRelease.decode(as_bytes(data), digest)
    assert (found.version, found.snapshots, len(data)) == (7, {"t": "s"}, part.total)
    np.testing.assert_equal(vars(found.deltas["t"]), vars(delta))
    np.testing.assert_equal(found.weights, weights)


def test_a_stored_message_still_opens():
    part = Part.decode((FIXTURE / "message").read_bytes())
    found = SentRelease.decode(as_bytes(part.data), part.digest)
    assert (part.bundle_id, part.number, part.previous) == ("b" * 32, 3, "a" * 64)
    delta = found.deltas["t"]
    assert (found.version, found.snapshots, delta.deleted.tolist()) == (5, {"t": "s"}, [9])
    assert (delta.keys.tolist(), delta.vectors.tolist()) == ([4], [[1, 2]])
    assert found.weights["w"].view("<f4").tolist() == [3]


def test_only_the_first_whole_and_valid_release_of_each_number_counts(site, caplog):
    nan = as_bytes(np.full((4, 4), np.nan, np.float32))
    refused = {
        "weight w holds nan": sent(1, 9, weights={"w": nan}),
        "w has 60 bytes": sent(1, 9, weights={"w": nan[4:]}),
        "the weight other": sent(1, 9, weights={"w": as_bytes(matrix(9)), "other": nan}),
        "has no table c": sent(1, 9, deltas={"c": Delta.of([1], np.ones((1, 4)))}),
        "table a: ": sent(1, 9, deltas={"a": Delta.of([1], np.full((1, 4), np.inf))}),
        "fp8.json: not valid": sent(1, 9, files={"fp8.json": as_bytes(b"{")}),
    }
    (damaged,) = site.messages(sent(1, 8))
    site.produce(b"garbage", damaged[:-1] + b"?", *sent(1, 7).encode("other", KafkaPosition())[1])
    site.produce(*(message for each in refused.values() for message in site.messages(each)))
    dead, loser, winner = (site.messages(sent(1, stamp, MANY_KEYS)) for stamp in (3, 2, 1))
    site.produce(*dead[:-1], *loser[:2], *winner[:2], winner[1])
    assert site.catch_up("a") == (0, 0, 0, 0)
    for cause in (*refused, "expected HOTROWR", "its checksum"):
        assert cause in caplog.text
    site.produce(*winner[2:], *loser[2:], *winner)
    assert site.catch_up("a") == (1, 1, 1, 1)


def test_a_training_loop_sends_one_version_of_rows_and_weights(site):
    delta = {name: (MANY_KEYS, rows_of(name, 1, MANY_KEYS)) for name in "ab"}
    report = hotrow.update(site.copy("a"), delta=delta, weights={"w": matrix(1)}, kafka=True)
    assert report.version == 1 and "sent version 1 in 5 messages" in str(report)
    assert site.catch_up("b") == site.state("a") == (1, 1, 1, 1)
    with pytest.warns(HotrowWarning, match="do not get this one"):
        hotrow.update(site.copy("a"), rollback=0)


def test_no_engine_can_be_in_a_release():
    with pytest.raises(ValueError, match=r"model\.plan"):
        sent(1, 1, files={"model.plan": as_bytes(b"code")}).encode("id", KafkaPosition())


@pytest.mark.slow
def test_a_sender_that_is_overtaken_sends_again_and_all_copies_agree(site):
    prepared = []

    def prepare():
        if not prepared:
            site.produce(*site.messages(sent(1, 1)))
        prepared.append(site.state("a")[0])
        return sent(prepared[-1] + 1, 2, weights=None)

    with contextlib.closing(site.reader("a")) as sender:
        assert (sender.send(prepare), prepared) == ((2, 1), [0, 1])
    # This copy is two versions behind when it starts to send.
    report = hotrow.update(site.copy("b"), weights={"w": matrix(3)}, kafka=True)
    assert (report.version, site.state("b")) == (3, (3, 2, 2, 3))
    assert "sent version 4" in cli("update", site.copy("a"), "--rollback", 1, "--kafka")
    assert site.state("a") == site.catch_up("c") == (4, 1, 1, 1)
    assert len({Bundle.open(site.folder / name).weights for name in "ac"}) == 1


@pytest.mark.slow
def test_a_release_that_fails_to_commit_is_applied_once_by_the_stores_of_a_volume(
    site, monkeypatch, caplog
):
    def disk_full(*_):
        raise OSError("the disk is full")

    stopping, readers = threading.Event(), [site.reader("a"), site.reader("a")]
    threads = [threading.Thread(target=reader.follow, args=[stopping]) for reader in readers]
    try:
        with monkeypatch.context() as patch:
            patch.setattr(ReleaseFolder, "commit", disk_full)
            for thread in threads:
                thread.start()
            site.produce(*site.messages(sent(1, 1)))
            eventually(lambda: caplog.text.count("the disk is full") == 2)
            assert (site.state("a"), readers[0].lag()) == ((0, 0, 0, 0), 1)
        eventually(lambda: [reader.lag() for reader in readers] == [0, 0])
    finally:
        stopping.set()
        for thread in threads:
            thread.join()
    assert site.state("a") == (1, 1, 1, 1)


@pytest.mark.slow
def test_a_copy_that_lacks_a_deleted_release_neither_goes_on_nor_sends(site):
    delta = {"a": (MANY_KEYS, rows_of("a", 1, MANY_KEYS))}
    for _ in range(11):  # This broker retains 5 MiB of a partition.
        hotrow.update(site.copy("a"), delta=delta, kafka=True)
    with contextlib.closing(site.reader("b")) as late:
        late.catch_up()
        assert (late.lag(), site.state("b")[0]) == (None, 0)
    with pytest.raises(hotrow.HotrowError, match="has 0 of the 11 releases"):
        hotrow.update(site.copy("b"), delta=delta, kafka=True)

    # A topic that is created again has other offsets.
    shutil.copytree(site.folder / "a", site.folder / "c")
    saved = read_releases(site.folder / "c").latest.kafka.offset
    site.new_brokers()
    for _ in range(2):
        hotrow.update(site.copy("a"), delta={"b": rows_of("b", 2)}, kafka=True)
        site.produce(*[b""] * saved)
    hotrow.update(site.copy("a"), weights={"w": matrix(3)}, kafka=True)
    assert site.catch_up("c") == site.state("a") == (14, 1, 2, 3)


@pytest.mark.slow
def test_trained_deltas_deletions_and_calibrations_reach_a_loaded_model(site, tmp_path):
    sender, folder = site.copy("a"), tmp_path / "delta"
    model = hotrow.load(site.copy("b"), "onnxruntime", trust_stores=True)
    first = LiveModel(Bundle.open(sender)).tables["a"].log.snapshot()
    flags = ("update", sender, "--table", "a", "--delta", folder, "--kafka")
    hotrow.write_delta(folder, KEYS[:-1], rows_of("a", 1)[:-1], deleted=KEYS[-1:])
    DeltaBase(format_version=1, base="tuesday", result="wednesday").write(folder / "base.json")
    assert f"is at snapshot {first}" in hotrow_error(*flags)
    DeltaBase(format_version=1, base=first, result="tuesday").write(folder / "base.json")
    assert "sent version 1 in 1 message to" in cli(*flags)
    calibration = {"format_version": 1, "graph_checksum": "", "rows": 1, "error": 0.0, "layers": []}
    files = {"fp8.json": as_bytes(json.dumps(calibration).encode())}
    after = read_releases(sender).latest.kafka
    site.produce(*site.messages(sent(2, 2, deltas={}, files=files), after))
    eventually(lambda: model.predict(request()).version == 2)
    assert stamps_in(model.predict(request())) == {"a": 1, "b": 0, "w": 2}
    assert not model.predict(request(KEYS[-1:]))["y"][0, 0, :4].any()
    replica = Bundle.open(site.folder / "b")
    assert LiveModel(replica).tables["a"].log.snapshot() == "tuesday"
    assert replica.weights in (replica.weights_folder / "fp8.json").read_text()


@pytest.mark.slow
def test_a_bundle_that_cannot_keep_releases_sends_only_hpss_messages(site, tmp_path):
    bundle = site.copy("a")
    hotrow.write_delta(tmp_path / "delta" / "a", KEYS, rows_of("a", 1))
    (bundle / "tables" / "b").rename(bundle / "elsewhere")
    (bundle / "tables" / "b").symlink_to("../elsewhere")
    assert "use a copy" in hotrow_error("update", bundle, "--delta", tmp_path / "delta", "--kafka")
    printed = cli("update", bundle, "--table", "a", "--delta", tmp_path / "delta" / "a", "--kafka")
    assert "a: sent 8 messages" in printed and "is not one version" in printed
    assert site.state("a")[0] == 0
