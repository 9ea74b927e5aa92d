"""The search on made-up servers, whose best settings are known, and then on a real one."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow import HotrowError
from hotrow.bundle.bundle import Bundle
from hotrow.serving.triton.repository.planning import Capabilities, ServeOverrides, deploy_bundle
from hotrow.serving.triton.repository.settings import ServingSettings
from hotrow.serving.tuning.load import Point
from hotrow.serving.tuning.report import cost_per_million
from hotrow.serving.tuning.search import Budget, Search, candidates
from hotrow.serving.tuning.workload import pick_skewed, workload
from support.cli import hotrow as cli
from support.graphs import weights
from support.serving import lookup_bundle


def search(fixtures, capacity, p99_ms=10):
    """A caller alone waits 1 ms, and callers beyond the server's `capacity` in rows/s queue."""

    def serve(settings):
        def measure(callers, _):
            rate = min(callers * 1000, capacity(settings))
            return Point(callers, rate, callers / rate * 1000, callers / rate * 1000)

        return measure

    first = deploy_bundle(Bundle.open(fixtures / "bundle_v1"), ServeOverrides(), Capabilities())
    budget = Budget(p99_ms, 1)
    running = Search(serve, budget, lambda _: None)
    return *running.run(first.settings, candidates(first, 1, budget)), running.trials


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))


def test_it_keeps_what_pays_and_drops_what_does_not_or_fails(fixtures):
    def capacity(settings):
        if (settings.cache_fraction or 0) > 0.5:
            raise HotrowError("out of memory")
        gains = [
            3 if settings.dynamic_batching else 1,
            min(settings.instances or 1, 4),
            1.5 if settings.queue_delay_us == 200 else 1,
            2 if settings.max_batch == 128 else 1,
            1.01 if settings.precision == "fp16" else 1,
            1.2 if settings.cache_fraction else 1,
        ]
        return 1000 * np.prod(gains)

    baseline, winner, trials = search(fixtures, capacity)
    changes = {"instances": 4, "queue_delay_us": 200, "max_batch": 128, "cache_fraction": 0.4}
    expected = ServingSettings(format_version=1, **changes)
    assert winner.settings.model_dump() == expected.model_dump()
    assert (baseline.rate, winner.rate) == (3000, pytest.approx(43_200))
    assert (trials[-1].label, trials[-1].failure) == ("cache_fraction 0.8", "out of memory")


def test_the_native_backend_is_tried_with_more_and_fewer_instances_than_its_default(fixtures):
    bundle, overrides = Bundle.open(fixtures / "bundle_v1"), ServeOverrides("onnxruntime")
    first = deploy_bundle(bundle, overrides, Capabilities(is_this_machine=True))
    tried = [values for key, values in candidates(first, 1, Budget(10, 1)) if key == "instances"]
    assert (first.instances, tried) == (4, [[8, 12, 16], [2, 1]])


@given(st.floats(0.5, 50), st.integers(1000, 200_000))
def test_the_winner_is_within_the_budget_and_no_slower(fixtures, p99_ms, most):
    baseline, winner, _ = search(fixtures, lambda s: min(most, 4000 * (s.instances or 1)), p99_ms)
    assert (winner.best is None) == (p99_ms < 1)
    assert winner.best is None or winner.best.p99_ms <= p99_ms
    assert winner.rate >= baseline.rate


@given(st.integers(1, 2**31))
def test_skewed_picks_stay_in_range(size):
    picks = pick_skewed(np.random.default_rng(0), np.full(1000, size))
    assert 0 <= picks.min() <= picks.max() < size


def test_drawn_keys_are_skewed_and_not_the_leading_rows(tmp_path):
    keys = workload(Bundle.open(lookup_bundle(tmp_path, weights(10_000, 4))), None)["k"]
    counts = np.bincount(keys.ravel())
    assert np.sort(counts)[-1000:].sum() > 0.75 * keys.size > 2 * counts[:1000].sum()


def test_the_cost_of_a_million_rows():
    assert cost_per_million(Point(1, 10_000, 1, 1), hourly_price=3.6) == pytest.approx(0.1)


def test_tune_saves_settings_a_report_and_data_for_perf_analyzer(bundle, fixtures, tmp_path):
    own = {"name": "kept", "max_batch": 32, "max_queue": 8, "max_wait_ms": 1}
    ServingSettings(format_version=1, dynamic_batching=False, **own).write(bundle / "serving.json")
    options = ("--p99-ms=500", "--seconds=0.1", "--hourly-price=3", "--runtime=onnxruntime")
    printed = cli("tune", bundle, "--data", fixtures / "rows.tsv", *options, "--out", tmp_path)
    assert re.search(
        r"rows/s at p99 .* times the default settings; \S+ for a million rows at 3 ", printed
    )
    assert "defaults: " in printed
    saved = ServingSettings.of(Bundle.open(bundle))
    assert (saved.name, saved.max_queue, saved.dynamic_batching) == ("kept", 8, True)
    assert saved.max_wait_ms == 1
    assert "overloaded" not in printed
    report = (tmp_path / "report.html").read_text()
    assert all(part in report for part in ("<svg", "cost per million", "perf_analyzer -m kept"))
    steps = json.loads((tmp_path / "perf_analyzer.json").read_text())["data"]
    keys = workload(Bundle.open(bundle), fixtures / "rows.tsv")["categorical_features"]
    assert [step["categorical_features"]["content"] for step in steps] == keys.tolist()


def test_a_cache_budget_in_bytes_is_not_raised(fixtures):
    first = deploy_bundle(Bundle.open(fixtures / "bundle_v1"), ServeOverrides(), Capabilities())
    model = first.model.model_copy(update={"gpucache_bytes_per_table": [1 << 20]})
    assert "cache_fraction" in dict(candidates(first, 1, Budget(10, 1)))
    assert "cache_fraction" not in dict(candidates(replace(first, model=model), 1, Budget(10, 1)))
