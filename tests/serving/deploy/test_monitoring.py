"""One real server's metrics, as `models status`, the dashboard and the alert rules see them.

The server has a tiered ranker that Kafka feeds, in our backend and in Triton's Python backend, and
three names for a plain model.
"""

import contextlib
import dataclasses
import json
import math
import os
import re
import shutil
import signal
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta
from hotrow.client.metrics import Series
from hotrow.client.status import read_status
from hotrow.client.transports.base import Endpoint
from hotrow.plugin.updates.log import TableLog
from hotrow.plugin.updates.writer import writing
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.repository.planning import ServeOverrides, deploy_bundle
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from support.catalogues import write_parquet
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import save_model, to_bundle, weights
from support.long_run import IS_LONG_RUN
from support.prometheus import scraping
from support.serving import IN_ROCKSDB, compile_preload, group_of, lookup_bundle, traffic
from support.stores import store_processes
from support.tables import merge_json
from support.waiting import eventually, freeze

kafka = pytest.importorskip("confluent_kafka")
pytest.importorskip("rocksdict")
needs_prometheus = pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus")

# Host memory holds ten rows. The first hundred users score 0.125, and the others 0.75 or NaN.
ROWS, ITEMS, NEGATIVE = 5000, 8, 4000
TABLE = np.repeat(np.float32([1 / 64, 9 / 16, -1]), [100, NEGATIVE - 100, ROWS - NEGATIVE])
RANKER = """(int64[N] user, int64[N] item, float[N, 1] boost) => (float[N, 1] score) {
    rows = Gather(users, user) sum = Add(rows, boost) score = Sqrt(sum) }"""
BACKENDS = ("native", "python")
THREE_DAYS = 3 * 86400


def ranker_bundle(folder, brokers):
    boosts = {"item": np.arange(ITEMS), "boost": np.zeros((ITEMS, 1), np.float32)}
    items = write_parquet(folder / "items.parquet", boosts)
    bundle, _ = to_bundle(
        save_model(folder, RANKER, users=TABLE[:, None]), items=items, item_key="item"
    )
    source = {"type": "kafka", "brokers": brokers}
    merge_json(bundle / "hps.json", **IN_ROCKSDB, update_source=source)
    return bundle


def old_bundle(folder):
    bundle = lookup_bundle(folder, weights(50, 4))
    (model,) = json.loads((bundle / "hps.json").read_text())["models"]
    merge_json(bundle / "hps.json", models=[model | {"spare_rows_per_table": [20]}])
    os.utime(bundle / "tables" / "t" / "key", (time.time() - THREE_DAYS,) * 2)
    return bundle


def in_seconds(rules):
    """The shipped rules, with their minutes cut down to what a test can wait for."""
    times = {"[5m]": "[2s]", "offset 15m": "offset 2s", "seconds) > 60": "seconds) > 1"}
    # In windows that short, the other tests' few requests would be enough traffic to judge.
    for shipped, tested in (times | {"> 3)": "> 50)", "> 10)": "> 50)"}).items():
        assert shipped in rules
        rules = rules.replace(shipped, tested)
    rules = re.sub(r"for: \w+", "for: 0s", rules)
    # The store's first connection to Kafka may time out.
    return re.sub(r"(kafka_up\) == 0\s+for:) 0s", r"\1 5s", rules)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    ensure_triton()
    folder, address = tmp_path_factory.mktemp("site"), Address.unused()
    cli("deploy", "monitoring", "--out", folder / "monitoring")
    with contextlib.ExitStack() as stack:
        site = SimpleNamespace(folder=folder, address=address)
        if shutil.which("prometheus"):  # It takes some seconds to find its target.
            rules = in_seconds((folder / "monitoring" / "prometheus-alerts.yaml").read_text())
            site.prometheus = stack.enter_context(scraping(address, rules, folder))
        site.brokers = kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
        (broker,) = site.brokers.list_topics("hps_et.m.users", timeout=30).brokers.values()
        site.ranker = ranker_bundle(folder, f"{broker.host}:{broker.port}")
        site.old, steady = old_bundle(folder / "old"), lookup_bundle(folder / "new", weights(50, 4))
        overrides = ServeOverrides("onnxruntime")
        with pytest.MonkeyPatch.context() as patch:
            caches = compile_preload("counting_cache", folder, hotrow.plugin.library_path())
            patch.setenv("LD_PRELOAD", caches)
            patch.setenv("HOTROW_TEST_COLD", str(folder / "cold"))
            server = stack.enter_context(serving([], ServeOptions(address, drain_seconds=0)))
        elsewhere = dataclasses.replace(server.capabilities, is_this_machine=False)
        for bundle, capabilities, settings in [
            (site.ranker, server.capabilities, {"name": "native"}),
            (site.ranker, elsewhere, {"name": "python"}),
            (site.old, server.capabilities, {"name": "old"}),
            (steady, server.capabilities, {"name": "steady"}),
            (
                steady,
                server.capabilities,
                {"name": "busy", "max_queue": 1, "queue_delay_us": 50000},
            ),
        ]:
            opened = Bundle.open(bundle, ["stores"])
            server.models.load(
                deploy_bundle(opened, overrides.with_settings(**settings), capabilities)
            )
        assert server.models.deployments["python"].uses_python_backend
        site.views = server.models.repository.root / "views"
        site.clients = {
            name: stack.enter_context(hotrow.Client(address.url, name, retries=0, join_calls=False))
            for name in server.models.deployments
        }
        yield site


def metrics_of(site, name):
    return next(each["metrics"] for each in read_status(site.address.url) if each["name"] == name)


def score(site, name, users, items=None):
    inputs = {"user": np.array(users), "item": np.array(items or [0] * len(users))}
    return site.clients[name].predict(inputs)["score"]


def test_each_backend_counts_exactly_what_it_was_sent(site):
    for name in BACKENDS:
        # Each request has three keys that only the store has, and one that is nowhere.
        for first in range(100, 110, 2):
            score(
                site, name, [first - 50, first, first + 1, ROWS + first], [1, 2, ITEMS, ITEMS + 1]
            )
            time.sleep(0.002)  # At most one reply in a millisecond is sampled.
        score(site, name, [NEGATIVE])
        with pytest.raises(hotrow.HotrowError):
            site.clients[name].predict({"user": np.arange(2)})

    def counts(name):
        found = metrics_of(site, name)
        users, scores = found["tables"]["users"], found["scores"].get("score")
        summaries = [
            *found["request_seconds"].values(),
            found["batch_size"],
            users["store_seconds"],
        ]
        return scores and {
            "observations": [each and each["count"] for each in summaries],
            "keys": [users[key] for key in ("keys", "absent_keys", "store_keys", "store_errors")],
            "items": found["unknown_items"],
            "scores": [scores["finite"]["count"], scores["not_finite"]],
        }

    expected = {"observations": [6] * 6, "keys": [21, 5, 21, 0], "items": 10, "scores": [20, 1]}
    for name in BACKENDS:
        eventually(lambda name=name: counts(name) == expected)
        found = metrics_of(site, name)
        assert found["scores"]["score"]["finite"]["mean"] == pytest.approx((0.125 + 1.5) / 4)
        means = {stage: times["mean"] for stage, times in found["request_seconds"].items()}
        assert means.pop("total") == pytest.approx(sum(means.values()))
        assert set(means) == {"queue", "compute", "reply"} and min(means.values()) > 0


def test_status_follows_an_update(site, tmp_path):
    before = metrics_of(site, "old")
    assert (before["served_version"], before["tables"]["t"]["spare_rows"]) == (0, 20)
    assert before["version_age_seconds"] >= THREE_DAYS
    hotrow.write_delta(tmp_path / "delta", [70, 71, 72], weights(3, 4))
    spare = metrics_of(site, "steady")["tables"]["t"]["spare_rows"]
    cli("update", site.folder / "new" / "bundle", "--delta", tmp_path / "delta")
    eventually(lambda: metrics_of(site, "steady")["tables"]["t"]["spare_rows"] == spare - 3)
    eventually(lambda: metrics_of(site, "steady")["served_version"] == 1)
    models = json.loads(cli("models", "status", "--json", "--url", site.address.grpc_url))["models"]
    (steady,) = (each["metrics"] for each in models if each["name"] == "steady")
    assert (steady["tables"]["t"]["version"], steady["update_lag_seconds"]) == (1, 0)
    for name in BACKENDS:
        eventually(lambda name=name: metrics_of(site, name)["tables"]["users"]["kafka_up"])
    text = cli("models", "status", "--url", site.address.url)
    assert "  serves: version 0, 3 days old, up to date\n" in text
    assert re.search(r"  serves: version 1, \d+ s old", text)
    assert "    Kafka: 0 messages behind\n" in text


def test_status_takes_no_other_servers_metrics(site, server):
    status = ("models", "status", "--url", site.address.url, "--metrics-url")
    other = f"127.0.0.1:{server.address.metrics_port}"
    assert "not those of this server" in hotrow_error(*status, other)
    assert "cannot read the metrics" in hotrow_error(*status, site.address.url)


def has_started(site):
    """Runs the startup probe of the Kubernetes files."""
    if not (out := site.folder / "kubernetes").exists():
        cli("deploy", "kubernetes", site.ranker, "--own-volumes", "--trust-stores", "--out", out)
    pod = next(yaml.safe_load_all((out / "kubernetes.yaml").read_text()))["spec"]["template"]
    *shell, script = pod["spec"]["containers"][0]["startupProbe"]["exec"]["command"]
    script = script.replace(":8000/", f":{site.address.http_port}/")
    script = script.replace(":8002/", f":{site.address.metrics_port}/")
    return subprocess.run([*shell, script]).returncode == 0


@needs_prometheus
def test_the_dashboard_has_data_and_each_alert_fires_for_its_fault_alone(site):
    prometheus, random = site.prometheus, np.random.default_rng(0)
    users, plain = [range(3)], {"k": np.arange(32).reshape(16, 2)}

    def call(name):
        with contextlib.suppress(hotrow.UnavailableError):
            if name in BACKENDS:
                return score(site, name, random.choice(users[-1], 32))
            return site.clients[name].predict(plain)

    def fired():
        found = prometheus.query('max_over_time(ALERTS{alertstate="firing"}[10m])')
        return {(each["alertname"], each["model"]) for each, _ in found}

    def has_baseline():
        found = prometheus.query("hotrow:score_cdf offset 2s or hotrow:hit_rate offset 2s")
        return {each["model"] for each, _ in found} >= {*BACKENDS, "steady", "cooling"}

    with contextlib.ExitStack() as stack:
        for name in (*BACKENDS, "steady"):
            stack.enter_context(traffic(lambda name=name: call(name), threads=1))
        eventually(has_baseline)
        # The first test had one score that was NaN.
        assert {each for each in fired() if "NotFinite" not in each[0]} == {
            ("HotrowModelOld", "old")
        }
        eventually(lambda: has_started(site))

        users.append(range(ROWS + 2000))
        (site.folder / "cold").touch()
        stack.enter_context(traffic(lambda: call("busy"), threads=2))
        # The old model has no room for this, and the store cannot log what Kafka brings.
        with writing(TableLog(site.old / "tables" / "t", 4)) as writer:
            writer.append(Delta.of(np.arange(100, 200), weights(100, 4)), {})
        stack.enter_context(writing(TableLog(site.ranker / "tables" / "users", 1)))
        message = b"HCTR" + np.uint32(4).tobytes() + np.int64(9).tobytes() + TABLE[9].tobytes()
        for _ in range(12):
            site.brokers.produce("hps_et.m.users", message, partition=0)
        site.brokers.flush(30)
        faults = ["HitRateFalling", "AbsentKeysRising", "ScoresShifted", "ScoresNotFinite"]
        expected = {(f"Hotrow{a}", name) for a in [*faults, "KafkaBehind"] for name in BACKENDS}
        expected |= {("HotrowModelOld", "old"), ("HotrowUpdatesStalled", "old")}
        expected |= {("HotrowOverloaded", "busy"), ("HotrowHitRateFalling", "cooling")}
        eventually(lambda: fired() >= expected)
        assert fired() == expected
        assert not has_started(site)

        dashboard = json.loads((site.folder / "monitoring" / "grafana-dashboard.json").read_text())
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                query = target["expr"].replace("$model", ".*").replace("$__rate_interval", "1m")
                found = [
                    labels for labels, value in prometheus.query(query) if math.isfinite(value)
                ]
                assert found, query
                assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(found[0])
        for rule in prometheus.rules():
            assert rule["health"] == "ok"
            texts = [
                text for each in rule.get("alerts", []) for text in each["annotations"].values()
            ]
            assert not [text for text in texts if "error" in text or "  " in text]

        if IS_LONG_RUN:  # These wait for timeouts.
            del site.brokers
            eventually(lambda: fired() >= {("HotrowKafkaDown", name) for name in BACKENDS})
            assert "    Kafka: no answer\n" in cli("models", "status", "--url", site.address.url)
            (store,) = store_processes(site.views)
            os.kill(store, signal.SIGKILL)
            eventually(lambda: fired() >= {("HotrowStoreFailing", name) for name in BACKENDS})
            alerts = {rule["name"] for rule in prometheus.rules() if rule["type"] == "alerting"}
            assert {alert for alert, _ in fired()} == alerts


@needs_prometheus
def test_status_and_prometheus_agree_on_quantiles(site):
    def agree():
        series = Series.scrape(Endpoint.parse(f"127.0.0.1:{site.address.metrics_port}"))
        for name, labels in ("hotrow_score", {}), ("hotrow_request_seconds", {"stage": "total"}):
            ours = series.where(model="steady", **labels).histogram(name)
            only = "".join(f', {key}="{value}"' for key, value in labels.items())
            for share in (0.01, 0.5, 0.99):
                query = f'histogram_quantile({share}, {name}_bucket{{model="steady"{only}}})'
                found = [value for _, value in site.prometheus.query(query)]
                if not ours.count or found != [pytest.approx(ours.quantile(share))]:
                    return False
        return True

    site.clients["steady"].predict({"k": np.arange(32).reshape(16, 2)})
    eventually(agree)
    assert metrics_of(site, "steady")["batch_size"]["mean"] == 16


@pytest.mark.slow
def test_a_process_that_is_stuck_publishing_ends_with_triton(bundle):
    with serving([], ServeOptions(Address.unused(), drain_seconds=0)) as server:
        elsewhere = dataclasses.replace(server.capabilities, is_this_machine=False)
        overrides = ServeOverrides("onnxruntime")
        server.models.load(deploy_bundle(Bundle.open(bundle), overrides, elsewhere))
        triton = server.triton.process
        freeze(triton.pid)
        time.sleep(1.5)  # The version's age is published every second.
        triton.kill()
        eventually(lambda: not group_of(triton.pid), 20)


@pytest.mark.gpu
def test_status_shows_a_gpus_hit_rate(server):
    with hotrow.Client(server.address.url, "m") as client:
        client.predict({"k": np.array([[1, 2]])})

    def metrics():
        return next(m["metrics"] for m in read_status(server.address.url) if m["name"] == "m")

    eventually(lambda: metrics()["tables"]["t"]["gpu_hit_rate"] is not None, 10)
    eventually(lambda: metrics()["request_seconds"]["compute"], 10)
