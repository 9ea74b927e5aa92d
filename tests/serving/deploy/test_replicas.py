"""Replicas as the Kubernetes files start them, with folders in place of their volumes."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta
from hotrow.bundle.releases import KafkaPosition, read_releases
from hotrow.client.status import read_status
from hotrow.plugin.stores.release_messages import SentRelease
from hotrow.plugin.updates.live_model import LiveModel
from hotrow.serving.deploy import replica
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.server.process import Address
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import weights
from support.releases import KEYS as STAMPED_KEYS
from support.releases import request, rows_of, stamped_bundle, stamps_in
from support.serving import IN_ROCKSDB, lookup_bundle, port_flags
from support.tables import merge_json
from support.waiting import eventually

TABLE, KEYS = weights(200, 4), np.arange(200).reshape(100, 2)
ONE_ROW = {"t": Delta.of([0], np.ones((1, 4)))}
KAFKA = {"type": "kafka", "brokers": "127.0.0.1:1"}


@pytest.fixture
def source(tmp_path):
    bundle = lookup_bundle(tmp_path / "shared", TABLE)
    merge_json(bundle / "hps.json", **IN_ROCKSDB, update_source=KAFKA)
    return bundle


def prepared(source, state, copies):
    shutil.rmtree(linked := state.with_suffix(".links"), ignore_errors=True)
    linked.mkdir()
    replica.prepare(source, linked, state, copies)
    return linked


def from_kafka(bundle, number):
    LiveModel(Bundle.open(bundle)).receive(KafkaPosition(number=number), ONE_ROW, {}, None, "test")


def version_of(linked):
    return LiveModel(Bundle.open(linked, ["links"])).latest().number


def rocksdb_of(linked):
    return Path(json.loads((linked / "hps.json").read_text())["persistent_db"]["path"])


def test_only_a_rocksdb_that_is_filled_from_files_moves(source, tmp_path):
    redis = {"type": "redis", "address": "127.0.0.1:1", "password": "open-sesame"}
    merge_json(source / "hps.json", volatile_db=redis)
    linked = prepared(source, tmp_path / "a", copies=False)
    assert rocksdb_of(linked) == tmp_path / "a" / "rocksdb"
    assert (linked / "tables").resolve() == source / "tables"
    assert "open-sesame" not in (linked / "hps.json").read_text()
    for kept in ({"read_only": True}, {"initialize_after_startup": False}):
        merge_json(source / "hps.json", persistent_db={"type": "rocks", "path": "/hps"} | kept)
        assert rocksdb_of(prepared(source, tmp_path / "a", copies=False)) == Path("/hps")


def test_a_copy_and_its_rocksdb_last_until_the_bundle_changes(source, tmp_path):
    linked = prepared(source, tmp_path / "a", copies=True)
    rocksdb_of(linked).mkdir()
    (linked / "tables" / "t" / "updates.log").write_text("from Kafka")
    assert not (source / "tables" / "t" / "updates.log").exists()
    merge_json(source / "hps.json", store_timeout_ms=777)
    prepared(source, tmp_path / "a", copies=True)
    assert (linked / "tables" / "t" / "updates.log").read_text() == "from Kafka"
    assert rocksdb_of(linked).exists() and "777" in (linked / "hps.json").read_text()

    from_kafka(source, 1)
    prepared(source, tmp_path / "a", copies=True)
    assert (linked / "tables" / "t" / "updates.log").read_text() == "from Kafka"

    LiveModel(Bundle.open(source)).release(ONE_ROW, source="test")
    prepared(source, tmp_path / "a", copies=True)
    assert version_of(linked) == 2
    assert not rocksdb_of(linked).exists()
    assert len(list((tmp_path / "a").rglob("emb_vector"))) == 1


@pytest.mark.parametrize("changes", [1, 3])
def test_a_bundle_that_changes_during_the_copy_is_copied_again(
    source, tmp_path, monkeypatch, changes
):
    copy, model = shutil.copy2, LiveModel(Bundle.open(source))

    def copy_and_change(entry, target):
        if entry.name == "manifest.json" and model.latest().number < changes:
            model.release(ONE_ROW, source="test")
        return copy(entry, target)

    monkeypatch.setattr(replica.shutil, "copy2", copy_and_change)
    if changes == 1:
        linked = prepared(source, tmp_path / "a", copies=True)
        assert version_of(linked) == 1
        return
    with pytest.raises(hotrow.HotrowError, match="keeps changing"):
        prepared(source, tmp_path / "a", copies=True)
    assert not list((tmp_path / "a").rglob("emb_vector"))


def test_releases_from_kafka_during_the_copy_do_not_start_it_again(source, tmp_path, monkeypatch):
    copy, copied = shutil.copy2, []
    from_kafka(source, 1)

    def copy_and_release(entry, target):
        copied.append(entry.name)
        if entry.name == "updates.log" and (number := copied.count(entry.name)) < 5:
            from_kafka(source, number + 1)
        return copy(entry, target)

    monkeypatch.setattr(replica.shutil, "copy2", copy_and_release)
    assert version_of(prepared(source, tmp_path / "a", copies=True)) == 5
    assert copied.count("manifest.json") == 1


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"update_source": {"type": "null"}}, "has no update_source"),
        ({"volatile_db": {"type": "redis", "address": "127.0.0.1:1"}}, "names Redis"),
    ],
)
def test_own_volumes_are_refused_where_replicas_would_differ(source, tmp_path, sections, cause):
    merge_json(source / "hps.json", **sections)
    flags = ("--own-volumes", "--trust-stores", "--out", tmp_path / "out")
    assert cause in hotrow_error("deploy", "kubernetes", source, *flags)


@contextlib.contextmanager
def pod(files, source, volume):
    """Runs the container's entry point with the environment that kubernetes.yaml gives it."""
    workload = next(yaml.safe_load_all((files / "kubernetes.yaml").read_text()))
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    folders = {"bundle": source, "state": volume}
    mounts = {m["mountPath"]: folders.get(m["name"]) for m in container["volumeMounts"]}
    values = {each["name"]: each["value"] for each in container["env"] if "value" in each}
    variables = {name: str(mounts.get(value, value)) for name, value in values.items()}
    volume.mkdir(exist_ok=True)
    variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    address = Address.unused()
    flags = [*port_flags(address), "--host=127.0.0.1", "--runtime=onnxruntime", "--drain-seconds=0"]
    with subprocess.Popen(
        [files / "entrypoint.sh", *flags],
        env=os.environ | variables | {"TMPDIR": str(volume.parent)},
        stdout=subprocess.PIPE,
    ) as process:
        try:
            assert any(line.startswith(b"ready: ") for line in process.stdout)
            with hotrow.Client(address.url) as client:
                yield client, address, process
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--own-volumes"]], ids=["shared", "own"])
def test_two_replicas_reach_the_same_rows_and_weights(source, tmp_path, flags):
    kafka = pytest.importorskip("confluent_kafka")
    ensure_triton()
    brokers = kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = brokers.list_topics("hps_et.m.t", timeout=30).brokers.values()
    merge_json(source / "hps.json", update_source=KAFKA | {"brokers": f"127.0.0.1:{broker.port}"})
    files, rows = tmp_path / "files", weights(200, 4, seed=1)
    cli("deploy", "kubernetes", source, "--trust-stores", *flags, "--out", files)
    hotrow.write_delta(tmp_path / "delta", np.arange(200), rows)
    doubling = lookup_bundle(tmp_path / "retrained", TABLE, scale=2).with_name("source.onnx")

    def await_scores(pods, expected):
        for client, *_ in pods:
            eventually(lambda c=client: np.array_equal(c.predict({"k": KEYS})["y"], expected[KEYS]))

    def versions(pods):
        return {read_status(address.url)[0]["metrics"]["served_version"] for _, address, _ in pods}

    with contextlib.ExitStack() as running:
        pods = [running.enter_context(pod(files, source, tmp_path / "a"))]
        await_scores(pods, TABLE)
        cli("update", source / "hps.json", "--delta", tmp_path / "delta", "--kafka")
        await_scores(pods, rows)
        pods.append(running.enter_context(pod(files, source, tmp_path / "b")))
        await_scores(pods, rows)
        assert (source / "tables" / "t" / "updates.log").exists() == (not flags)
        printed = cli("update", source, "--weights", doubling)
        if flags:  # This is `kubectl rollout restart`.
            running.close()
            pods = [running.enter_context(pod(files, source, tmp_path / name)) for name in "ab"]
        await_scores(pods, 2 * rows)
        if not flags:
            number = int(re.search(r"version (\d+)", printed)[1])
            eventually(lambda: versions(pods) == {number})
            cli("update", source, "--rollback", number - 1)
            await_scores(pods, rows)
            eventually(lambda: versions(pods) == {number + 1})
    databases = {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("rocksdb/CURRENT")}
    assert databases == {"a", "b"}


def family(pid):
    """A process and all that descend from it."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for each in lists for child in each.read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


@pytest.mark.slow
def test_replicas_fed_by_kafka_serve_each_release_whole_and_under_one_number(tmp_path):
    kafka = pytest.importorskip("confluent_kafka")
    ensure_triton()
    brokers, topic = (
        kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0}),
        "hotrow.releases.m",
    )
    (broker,) = brokers.list_topics(timeout=30).brokers.values()
    source, files = stamped_bundle(tmp_path / "shared"), tmp_path / "files"
    kafka_source = KAFKA | {"brokers": f"127.0.0.1:{broker.port}"}
    merge_json(source / "hps.json", **IN_ROCKSDB, update_source=kafka_source)
    cli("deploy", "kubernetes", source, "--trust-stores", "--own-volumes", "--out", files)
    first = shutil.copytree(source, tmp_path / "first")
    keys, stamps = np.arange(100 * len(STAMPED_KEYS)), [0]

    def release():
        """It takes four messages."""
        stamps.append(stamp := len(stamps))
        delta = {name: (keys, rows_of(name, stamp, keys)) for name in "ab"}
        matrix = {"w": np.eye(4) * (stamp + 6) - 1.5}
        assert hotrow.update(source, delta=delta, weights=matrix, kafka=True).version == stamp

    def served_by(client):
        reply = client.predict(request())
        assert stamps_in(reply) == dict.fromkeys("abw", stamps[reply.version])
        return reply.version

    def await_latest(*pods):
        eventually(lambda: {served_by(client) for client, *_ in pods} == {len(stamps) - 1})

    def kill(pids):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def store_of(process):
        commands = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in family(process.pid)}
        (store,) = [pid for pid, command in commands.items() if b"pipelines.store" in command]
        return store

    with contextlib.ExitStack() as running:
        a, b = (running.enter_context(pod(files, source, tmp_path / name)) for name in "ab")
        release()
        await_latest(a, b)

        # A sender dies before its last message, and so does a store that has read the others.
        lost = SentRelease(2, "dead", {"a": Delta.of(keys, rows_of("a", 99, keys))})
        after = read_releases(source).latest.kafka
        for message in list(lost.encode(Bundle.open(source).manifest.id, after)[1])[:-1]:
            brokers.produce(topic, message, partition=0)
        assert brokers.flush(30) == 0
        kill([store_of(a[2])])
        release()
        kill(family(b[2].pid))
        release()
        b = running.enter_context(pod(files, source, tmp_path / "b"))
        await_latest(a, b)

        cli("update", source, "--rollback", 1, "--kafka")
        stamps.append(1)
        await_latest(a, b)
        kill(family(b[2].pid))
        # Empty volumes start from the sender's bundle, or replay the topic from an old copy.
        for name, bundle in (("c", source), ("d", first)):
            with pod(files, bundle, tmp_path / name) as new:
                await_latest(a, new)
        tables = read_status(a[1].url)[0]["metrics"]["tables"]
        assert [table["kafka_lag_messages"] for table in tables.values()] == [0, 0]
    copies = [path.parent for path in tmp_path.glob("?/copy/*/releases")]
    assert [read_releases(copy).latest.kafka.number for copy in copies] == [4] * 4
