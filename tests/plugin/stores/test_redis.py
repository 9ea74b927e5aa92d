"""Tables in real Redis servers."""

import shutil
import subprocess
import time

import numpy as np
import pytest

from hotrow import HotrowError
from hotrow.benchmarks.redis_servers import address_of, redis_program, running_redis
from hotrow.bundle.delta import Delta
from hotrow.hps_config.stores import VolatileDb
from hotrow.plugin.stores import redis as redis_module
from hotrow.plugin.stores.redis import RedisTier
from hotrow.plugin.stores.redis_client import RedisClient
from hotrow.plugin.stores.store import Store
from hotrow.plugin.stores.tier import Layout
from support.stores import SMALL_TIER, TAG, hps_pairs, hps_partition, with_stores
from support.tables import assert_same_bits, make_case
from support.updates import Mirror
from support.waiting import eventually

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
    source.migrate("127.0.0.1", nodes[-1].port, [name], 0, 10_000, auth="pw")
    for node in reversed(nodes):
        node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)


def test_a_cluster_loses_a_node_in_the_middle_of_a_run(tmp_path):
    durable = ("--appendonly", "yes", "--appendfsync", "always")
    with running_redis(tmp_path, 3, *durable, "--requirepass", "pw", password="pw") as nodes:
        case = redis_case(tmp_path, nodes, password="pw", top={"store_timeout_ms": 1000})
        table, outcomes = case.open(), ""
        assert all(node.client.keys("hps_et*") for node in nodes)
        while not outcomes.endswith("x..."):
            if len(outcomes) == 3:
                nodes[1].kill()
            if len(outcomes) == 6:
                nodes[1].start()
            assert len(outcomes) < 300
            keys = case.queries(2000, len(outcomes))
            try:
                assert_same_bits(table.lookup(keys), case.expected(keys))
                outcomes += "."
            except HotrowError as error:
                assert "Redis at" in str(error) or "store_timeout_ms" in str(error)
                outcomes += "x"
                time.sleep(0.1)
        assert outcomes.startswith("...xxx")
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
    assert fields_held(server.client) == {np.int64(key).tobytes() for key in mirror.rows}
    server.kill()
    server.start()  # Empty. The files and the log still have every row.
    mirror.check(table)


@pytest.mark.parametrize("key_type", ["<i8", "<u4"])
def test_data_in_hps_layout_is_read_in_place_and_refreshed(tmp_path, server, key_type):
    refresh = {"refresh_interval": 0.1, "cache_refresh_percentage_per_iteration": 0.3}
    model = refresh | {"keys": [*range(30), 2**32 - 1]}
    case = redis_case(tmp_path, [server], model=model, top={"supportlonglong": key_type == "<i8"})
    shutil.rmtree(tmp_path / "table")
    with pytest.raises(HotrowError, match="expected the table there, or files"):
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
        time.sleep(1)  # HPS's times are in seconds.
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
    monkeypatch.setattr(redis_module, "_LONGEST_LISTING", 10)

    def write(policy, keys):
        client = client_of([server], num_partitions=1, overflow_margin=100, overflow_policy=policy)
        tier = RedisTier(client, Layout(TAG, np.dtype("<i8"), 1), may_evict=True)
        tier.write(Delta.of(keys, np.ones((len(keys), 1))))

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


def check_the_authority(servers, folder, monkeypatch):
    def ping(authority, key="own.key"):
        files = {
            "tls_ca_certificate": str(folder / authority),
            "tls_client_certificate": str(folder / "own.crt"),
            "tls_client_key": str(folder / key),
        }
        return client_of(servers, enable_tls=True, **files).run([("PING",)])

    (folder / "authorities").mkdir()
    shutil.copy(folder / "own.crt", folder / "authorities")
    subprocess.run(["openssl", "rehash", folder / "authorities"], check=True)
    assert ping("authorities") == [True]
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
    for name in ("own", "other"):
        subprocess.run(
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes "
            f"-subj /CN=redis.localhost -keyout {name}.key -out {name}.crt".split(),
            cwd=tmp_path,
            check=True,
            capture_output=True,
        )
    certificate, key = str(tmp_path / "own.crt"), str(tmp_path / "own.key")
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
