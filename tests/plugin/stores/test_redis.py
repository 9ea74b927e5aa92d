"""Tables in real Redis servers."""

import itertools
import shutil
import subprocess
import time

import numpy as np
import pytest

from hotrow import HotrowError
from hotrow.benchmarks.stores.redis_servers import address_of, redis_program, running_redis
from hotrow.bundle.delta import Delta
from hotrow.hps_config.stores import VolatileDb
from hotrow.plugin.stores import redis_eviction
from hotrow.plugin.stores.bookmark import Bookmark
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.stores.redis_client import RedisClient
from hotrow.plugin.stores.redis_copy import RedisCopy
from hotrow.plugin.stores.store import Store
from hotrow.plugin.stores.watch import store_problem
from support.stores import (
    SMALL_TIER,
    TAG,
    hps_pairs,
    hps_partition,
    read_directly,
    try_lookup,
    with_stores,
)
from support.tables import assert_same_bits, make_case
from support.updates import Mirror
from support.waiting import eventually, frozen

redis = pytest.importorskip("redis")
pytestmark = pytest.mark.skipif(not redis_program(), reason="needs redis-server on the PATH")
PARTITIONS = 6


@pytest.fixture
def server(tmp_path):
    with running_redis(tmp_path, 1) as (server,):
        yield server


def redis_case(folder, servers, rows=3000, model=None, top=None, **section):
    section = {
        "type": "redis",
        "address": address_of(servers),
        "num_partitions": PARTITIONS,
    } | section
    case = make_case(folder, rows, 64, **SMALL_TIER | (model or {}))
    return with_stores(case, volatile_db=section, **top or {})


def hash_of(partition, suffix="v"):
    return f"hps_et{{{TAG}/p{partition}}}{suffix}"


def put(client, keys, rows, key_type="<i8"):
    for key, pair in zip(keys, hps_pairs(keys, rows, key_type), strict=True):
        client.hset(hash_of(hps_partition(int(key), PARTITIONS)), *pair)


def client_of(servers, **section):
    section = {"address": address_of(servers), "num_partitions": PARTITIONS} | section
    return RedisClient(VolatileDb(**section), 60_000)


def fields_held(client):
    return {field for p in range(PARTITIONS) for field in client.hkeys(hash_of(p))}


def move_a_hash(nodes):
    """From the first node to the last, as resharding does."""
    source, target = nodes[0].client, nodes[-1].client
    name = source.keys("hps_et*")[0]
    slot = source.execute_command("CLUSTER", "KEYSLOT", name)
    source_id, target_id = (node.execute_command("CLUSTER", "MYID") for node in (source, target))
    target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    names = source.keys(b"*{" + name.partition(b"{")[2].partition(b"}")[0] + b"}*")
    source.migrate("127.0.0.1", nodes[-1].port, names, 0, 10_000, auth="pw")
    for node in reversed(nodes):
        node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)


def test_a_cluster_loses_a_node_in_the_middle_of_a_run(tmp_path):
    durable = ("--appendonly", "yes", "--appendfsync", "always")
    with running_redis(tmp_path, 3, *durable, "--requirepass", "pw", password="pw") as nodes:
        case = redis_case(tmp_path, nodes, password="pw", top={"store_timeout_ms": 1000})
        table, seeds = case.open(), itertools.count()
        assert all(node.client.keys("hps_et*") for node in nodes)

        def answers():
            keys = case.queries(2000, next(seeds))
            try:
                assert_same_bits(table.lookup(keys), case.expected(keys))
            except HotrowError as error:
                assert "Redis at" in str(error) or "store_timeout_ms" in str(error)
                return False
            return True

        assert all(answers() for _ in range(3))
        nodes[1].kill()
        assert not any(answers() for _ in range(3))
        nodes[1].start()
        eventually(lambda: all(answers() for _ in range(3)))
        move_a_hash(nodes)
        mirror = Mirror(case)
        mirror.check(table)
        mirror.churn(300)
        mirror.check(table)


def test_the_files_fill_redis_in_hps_layout_once(tmp_path, server):
    case = redis_case(tmp_path, [server], max_set_batch_size=100, max_get_batch_size=70)
    mirror = Mirror(case)
    mirror.check(case.open())
    for key, (field, row) in zip(case.keys[:200], hps_pairs(case.keys, case.rows), strict=False):
        assert server.client.hget(hash_of(hps_partition(int(key), PARTITIONS)), field) == row
    server.client.config_resetstat()
    table = case.open()
    assert "cmdstat_hset" not in server.client.info("commandstats")

    mirror.churn(100)
    mirror.check(table)
    expected = {np.int64(key).tobytes() for key in mirror.rows}
    eventually(lambda: fields_held(server.client) == expected)
    server.kill()
    server.start()  # Empty. The files and the log still have every row.
    mirror.check(table)
    eventually(lambda: fields_held(server.client) == expected)
    mirror.check(table)


@pytest.mark.parametrize("key_type", ["<i8", "<u4"])
def test_data_in_hps_layout_is_read_in_place_and_refreshed(tmp_path, server, key_type):
    refresh = {"refresh_interval": 0.1, "cache_refresh_percentage_per_iteration": 0.3}
    model = refresh | {"keys": [*range(30), 2**32 - 1]}
    case = redis_case(tmp_path, [server], model=model, top={"supportlonglong": key_type == "<i8"})
    shutil.rmtree(tmp_path / "table")
    with pytest.raises(HotrowError, match="none of the table's hashes"):
        case.open()
    put(server.client, case.keys, case.rows, key_type)
    table = case.open()

    def is_all_in_host_memory():
        server.client.config_resetstat()
        assert_same_bits(table.lookup(case.keys), case.rows)
        return "cmdstat_hmget" not in server.client.info("commandstats")

    eventually(is_all_in_host_memory)
    put(server.client, case.keys, -case.rows, key_type)
    eventually(lambda: np.array_equal(table.lookup(case.keys), -case.rows))
    put(server.client, [99], np.ones((1, 3), np.float32), key_type)
    with pytest.raises(HotrowError, match="row of 12 bytes, expected 256"):
        table.lookup(np.array([99]))


@pytest.mark.parametrize("policy", ["evict_random", "evict_least_used", "evict_oldest"])
def test_overflow_evicts_by_the_policy_and_loses_no_row(tmp_path, server, policy):
    settings = {"overflow_margin": 100, "overflow_policy": policy, "cache_missed_embeddings": True}
    rocks = {"persistent_db": {"type": "rocks_db", "path": "db"}}
    model = {"init_ec": False}
    case = redis_case(tmp_path, [server], 1000, model, rocks, initial_cache_rate=0.4, **settings)
    table, favourites = case.open(), {key.tobytes() for key in case.keys[:150]}
    assert fields_held(server.client) == {key.tobytes() for key in case.keys[:400]}
    if policy == "evict_oldest":
        filled_at = int(time.time())
        eventually(lambda: int(time.time()) > filled_at)  # HPS's times are in whole seconds.
    data = lambda: [server.client.hgetall(hash_of(p, "t")) for p in range(PARTITIONS)]  # noqa: E731
    before = data()
    table.lookup(case.keys[:150])
    eventually(lambda: policy == "evict_random" or all(map(dict.__ne__, data(), before)))
    assert_same_bits(table.lookup(case.keys[400:620]), case.rows[400:620])
    held = fields_held(server.client)
    assert 6 * 80 <= len(held) <= 6 * 100
    assert (favourites <= held) == (policy != "evict_random")
    assert_same_bits(table.lookup(case.keys), case.rows)


def test_hps_data_under_other_settings_is_an_error_and_not_defaults(tmp_path, server):
    case = redis_case(tmp_path, [server], 600)
    shutil.rmtree(tmp_path / "table")
    put(server.client, case.keys, case.rows)
    section = {"type": "redis", "address": address_of([server])}
    for count in (3, 5, 12):
        with_stores(case, volatile_db=section | {"num_partitions": count})
        with pytest.raises(HotrowError, match=f"num_partitions {count} looks for elsewhere"):
            Store(case.config)
    # HPS writes its files at each start, and leaves the copies of an earlier num_partitions.
    server.client.hset(hash_of(6), mapping=dict(hps_pairs(case.keys[:50], case.rows[:50])))
    Store(with_stores(case, volatile_db=section | {"num_partitions": PARTITIONS}).config)
    with pytest.raises(HotrowError, match=r"key of 8 bytes .* expected 4; set supportlonglong"):
        Store(with_stores(case, supportlonglong=False).config)


def test_counts_replace_old_times_and_a_long_hash_is_scanned(server, monkeypatch):
    monkeypatch.setattr(redis_eviction, "_MAX_LISTED_KEYS", 10)

    def write(policy, keys):
        client = client_of([server], num_partitions=1, overflow_margin=100, overflow_policy=policy)
        copy = RedisCopy(client, Layout(TAG, np.dtype("<i8"), 1), TAG, "files", 1)
        copy.create_bookmarks({0: Bookmark(content="files", partitions=1)})
        copy.write_file_rows(Delta.of(keys, np.ones((len(keys), 1))))
        redis_eviction.Eviction(client.settings, may_evict=True).after_write(copy, keys)

    write("evict_oldest", np.arange(90))
    write("evict_least_used", np.arange(70, 150))
    assert "cmdstat_hkeys" not in server.client.info("commandstats")
    assert fields_held(server.client) == {key.tobytes() for key in np.arange(70, 150)}


def test_a_user_needs_no_password_and_a_password_is_never_quoted(tmp_path):
    with running_redis(tmp_path / "a", 1, "--user", "open", "on", "nopass", "+@all") as servers:
        assert client_of(servers, user_name="open").run([("ACL", "WHOAMI")]) == [b"open"]
    with running_redis(tmp_path / "b", 1, "--rename-command", "AUTH", "") as servers:
        for nodes in (servers, servers * 2):
            with pytest.raises(HotrowError, match=r"unknown command|not enabled") as caught:
                client_of(nodes, password="hunter2").run([("PING",)])
            assert "hunter" not in str(caught.value)


def make_certificate(stem, name):
    certificate, key = f"{stem}.crt", f"{stem}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    names = ["-subj", "/CN=test", "-addext", f"subjectAltName={name}"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    return certificate, key


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make certificates")
@pytest.mark.parametrize("name", ["IP:127.0.0.1", "DNS:other.localhost"])
def test_by_default_the_certificate_must_name_the_server(tmp_path, name):
    certificate, key = make_certificate(tmp_path / "server", name)
    options = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with running_redis(tmp_path, 1, *options, ssl=True, ssl_cert_reqs="none") as servers:
        client = client_of(servers, enable_tls=True, tls_ca_certificate=certificate)
        if name.startswith("IP"):
            assert client.run([("PING",)]) == [True]
        else:
            with pytest.raises(HotrowError, match=r"not for redis\.localhost or 127\.0\.0\.1"):
                client.run([("PING",)])


def check_the_authority(servers, folder, monkeypatch):
    def ping(authority, key="own.key", **settings):
        files = {
            "tls_ca_certificate": str(folder / authority),
            "tls_client_certificate": str(folder / "own.crt"),
            "tls_client_key": str(folder / key),
        }
        return client_of(servers, enable_tls=True, **files, **settings).run([("PING",)])

    (folder / "authorities").mkdir()
    shutil.copy(folder / "own.crt", folder / "authorities")
    subprocess.run(["openssl", "rehash", folder / "authorities"], check=True)
    assert ping("authorities") == [True]
    other_name = {"tls_server_name_identification": "other.localhost"}
    with pytest.raises(HotrowError, match=r"certificate is not for other\.localhost"):
        ping("own.crt", **other_name)
    assert ping("own.crt", **other_name, tls_verify_server_name=False) == [True]
    with pytest.raises(HotrowError, match=r"tls_client_key: cannot load .*other\.key"):
        ping("own.crt", "other.key")
    with pytest.raises(HotrowError, match=r"tls_ca_certificate: cannot load .*lost\.crt"):
        ping("lost.crt")
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "own.crt"))  # The system trusts the server.
    with pytest.raises(HotrowError, match="verify failed"):
        ping("other.crt")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make certificates")
@pytest.mark.parametrize("nodes", [1, 3])
def test_tls_with_a_client_certificate_and_a_password(tmp_path, nodes, monkeypatch):
    make_certificate(tmp_path / "other", "DNS:redis.localhost")
    certificate, key = make_certificate(tmp_path / "own", "DNS:redis.localhost")
    options = [
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-ca-cert-file",
        certificate,
    ]
    options += ["--tls-cluster", "yes", "--user", "reader", "on", ">pw", "~*", "+@all"]
    client = {
        "ssl": True,
        "ssl_ca_certs": certificate,
        "ssl_certfile": certificate,
        "ssl_keyfile": key,
    }
    section = {"enable_tls": True, "user_name": "reader", "password": "pw"} | {
        "tls_ca_certificate": "own.crt",
        "tls_client_certificate": "own.crt",
        "tls_client_key": "own.key",
    }
    with running_redis(tmp_path, nodes, *options, ssl_check_hostname=False, **client) as servers:
        case = redis_case(tmp_path, servers[:1], **section)  # One node leads to the others.
        Mirror(case).check(case.open())
        if nodes == 1:
            check_the_authority(servers, tmp_path, monkeypatch)
        mistakes = {
            "password": ("wrong", "invalid username"),
            "tls_ca_certificate": ("other.crt", "verify"),
        }
        for name, (value, cause) in mistakes.items() if nodes == 1 else ():
            with pytest.raises(HotrowError, match=f"Redis at .*{cause}"):
                redis_case(tmp_path, servers, **section | {name: value}).open()


def restart(server):
    server.kill()
    server.start()


def check_until_served(mirror, table):
    """Lookups may fail for a while, but must never give a wrong row."""
    keys, expected = mirror.expected()
    (rows,) = eventually(lambda: (found := try_lookup(table, keys)) is not None and [found])
    assert_same_bits(rows, expected)


@pytest.mark.parametrize("lower_tier", ["files", "rocksdb", "none"])
def test_a_restart_from_a_snapshot_brings_no_old_row_back(tmp_path, server, lower_tier):
    top = {"persistent_db": {"type": "rocks_db", "path": "db"}} if lower_tier == "rocksdb" else {}
    case = redis_case(tmp_path, [server], 600, {"init_ec": False}, top)
    if lower_tier == "none":
        shutil.rmtree(tmp_path / "table")
        put(server.client, case.keys, case.rows)
    table, mirror = case.open(), Mirror(case)

    def redis_is_up_to_date():
        hashes = [server.client.hgetall(hash_of(p)) for p in range(PARTITIONS)]
        stored = {key: row for each in hashes for key, row in each.items()}
        return stored == dict(hps_pairs(mirror.rows, mirror.rows.values()))

    mirror.churn(50)
    eventually(redis_is_up_to_date)
    server.client.save()
    mirror.churn(100)
    eventually(redis_is_up_to_date)
    restart(server)
    check_until_served(mirror, table)
    eventually(redis_is_up_to_date)
    check_until_served(mirror, table)


def test_a_table_that_is_only_in_redis_fails_when_rows_are_lost(tmp_path, server):
    case = redis_case(tmp_path, [server], 600)
    shutil.rmtree(tmp_path / "table")
    put(server.client, case.keys, case.rows)
    table, mirror = case.open(), Mirror(case)
    for lose_rows in (lambda: server.client.delete(hash_of(2)), lambda: restart(server)):
        lose_rows()
        with pytest.raises(HotrowError, match="has lost rows"):
            table.lookup(case.keys)
        eventually(lambda: "has lost rows" in store_problem(table.config))
        put(server.client, case.keys[:300], case.rows[:300])
        with pytest.raises(HotrowError, match="has lost rows"):
            table.lookup(case.keys)
        put(server.client, case.keys, case.rows)
        eventually(lambda: store_problem(table.config) == "")
    mirror.update([], case.keys[:10])  # Rows that an update deletes are not lost.
    check_until_served(mirror, table)


def test_a_redis_that_hangs_is_reported_and_lookups_resume(tmp_path, server):
    case = redis_case(tmp_path, [server], 600, {"init_ec": False}, {"store_timeout_ms": 1000})
    table = case.open()
    with frozen(server.process.pid):
        eventually(lambda: "Timeout" in store_problem(table.config))
        with pytest.raises(HotrowError, match=r"Redis at .*Timeout"):
            table.lookup(case.keys)
    eventually(lambda: store_problem(table.config) == "")
    assert_same_bits(table.lookup(case.keys), case.rows)


def test_without_num_partitions_the_stored_data_gives_the_number(tmp_path, server):
    case = redis_case(tmp_path, [server], 600, num_partitions=None)
    shutil.rmtree(tmp_path / "table")
    put(server.client, case.keys, case.rows)
    for _ in range(2):  # The second time, the bookmarks give it.
        assert_same_bits(read_directly(Store(case.config), case.keys), case.rows)


def test_a_user_who_may_only_read_can_read_in_place(tmp_path):
    rights = ["--user", "reader", "on", "nopass", "~*", "+@read", "+@connection"]
    with running_redis(tmp_path, 1, *rights) as servers:
        case = redis_case(tmp_path, servers, 100, user_name="reader")
        shutil.rmtree(tmp_path / "table")
        put(servers[0].client, case.keys, case.rows)
        keys = case.queries(300)
        assert_same_bits(read_directly(Store(case.config), keys), case.expected(keys))
