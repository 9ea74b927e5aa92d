"""Writes the Grafana dashboard, and the alert rules for Prometheus."""

import json
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotrow.serving.deploy.files import fill, writing_deployment

DASHBOARD, ALERTS = "grafana-dashboard.json", "prometheus-alerts.yaml"
_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_CHOSEN = 'model=~"$model"'
_COLUMNS, _WIDTH, _HEIGHT = 3, 8, 8


@dataclass(frozen=True)
class _Panel:
    title: str
    unit: str
    queries: dict[str, str]
    """By their legends."""


def _rate(name: str, by: str = "model", only: str = "") -> str:
    return f"sum by ({by}) (rate({name}{{{_CHOSEN}{only}}}[$__rate_interval]))"


def _level(function: str, name: str, by: str = "model") -> str:
    return f"{function} by ({by}) ({name}{{{_CHOSEN}}})"


def _quantiles(name: str, *labels: str, only: str = "", of: str = "50 99") -> dict[str, str]:
    legend = " ".join(f"{{{{{label}}}}}" for label in ("model", *labels))
    buckets = _rate(f"{name}_bucket", ", ".join(["le", "model", *labels]), only)
    return {f"{legend} p{p}": f"histogram_quantile({int(p) / 100}, {buckets})" for p in of.split()}


def _of_tables(name: str) -> str:
    return _rate(f"hotrow_{name}_total", "model, table")


def _panels() -> list[_Panel]:
    model, table, by_table = "{{model}}", "{{model}} {{table}}", "model, table"
    hits, misses, keys = map(_of_tables, ("cache_hits", "cache_misses", "keys"))
    batches = f"{_rate('hotrow_batch_size_sum')} / {_rate('hotrow_batch_size_count')}"
    # Sizes are whole numbers, and Prometheus interpolates between the bounds of a bucket.
    sizes = {legend: f"ceil({q})" for legend, q in _quantiles("hotrow_batch_size").items()}
    seconds = "hotrow_request_seconds"
    return [
        _Panel("Latency", "s", _quantiles(seconds, only=', stage="total"')),
        _Panel("Latency by stage", "s", _quantiles(seconds, "stage", only=', stage!="total"')),
        _Panel("Batch size", "short", {f"{model} mean": batches, **sizes}),
        _Panel(
            "Requests and rows a second",
            "short",
            {
                f"{model} requests": _rate("nv_inference_request_success"),
                f"{model} rows": _rate("nv_inference_count"),
            },
        ),
        _Panel(
            "Requests waiting",
            "short",
            {
                f"{model} in Triton": _level("sum", "nv_inference_pending_request_count"),
                f"{model} in hotrow's backend": _level("sum", "hotrow_requests_waiting"),
            },
        ),
        _Panel(
            "Failed and refused requests a second",
            "short",
            {
                f"{model} failed": _rate("nv_inference_request_failure"),
                f"{model} refused": _rate("hotrow_requests_refused_total"),
            },
        ),
        _Panel(
            "Served version",
            "none",
            {"{{model}} {{instance}}": _level("min", "hotrow_served_version", "model, instance")},
        ),
        _Panel("Age of the version", "s", {model: _level("max", "hotrow_version_age_seconds")}),
        _Panel("Update lag", "s", {model: _level("max", "hotrow_update_lag_seconds")}),
        _Panel(
            "Kafka lag, in messages",
            "short",
            {table: _level("max", "hotrow_kafka_lag_messages", by_table)},
        ),
        _Panel("Spare rows", "short", {table: _level("min", "hotrow_spare_rows", by_table)}),
        _Panel(
            "Scores",
            "short",
            _quantiles("hotrow_score", "output", of="1 50 99"),
        ),
        _Panel(
            "Hit rate",
            "percentunit",
            {
                f"{table} GPU": f"{hits} / ({hits} + {misses})",
                f"{table} host memory": f"1 - {_of_tables('store_keys')} / {keys}",
            },
        ),
        _Panel("Absent keys", "percentunit", {table: f"{_of_tables('absent_keys')} / {keys}"}),
        _Panel("Unknown items a second", "short", {model: _rate("hotrow_unknown_items_total")}),
        _Panel("Store latency", "s", _quantiles("hotrow_store_seconds", "table")),
        _Panel("Store errors a second", "short", {table: _of_tables("store_errors")}),
        _Panel(
            "Rows admitted and evicted a second",
            "short",
            {
                f"{table} admitted": _of_tables("cache_admissions"),
                f"{table} evicted": _of_tables("cache_evictions"),
            },
        ),
    ]


def _describe(position: int, panel: _Panel) -> dict[str, Any]:
    row, column = divmod(position, _COLUMNS)
    queries = zip(string.ascii_uppercase, panel.queries.items(), strict=False)
    return {
        "id": position + 1,
        "type": "timeseries",
        "title": panel.title,
        "datasource": _SOURCE,
        "gridPos": {"x": column * _WIDTH, "y": row * _HEIGHT, "w": _WIDTH, "h": _HEIGHT},
        "fieldConfig": {"defaults": {"unit": panel.unit}, "overrides": []},
        "targets": [{"refId": n, "expr": q, "legendFormat": legend} for n, (legend, q) in queries],
    }


def _dashboard() -> dict[str, Any]:
    models = {
        "name": "model",
        "type": "query",
        "datasource": _SOURCE,
        "query": "label_values(nv_inference_count, model)",
        "refresh": 2,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
    }
    source = {"name": "datasource", "type": "datasource", "query": "prometheus"}
    return {
        "uid": "hotrow",
        "title": "hotrow",
        "schemaVersion": 39,
        "refresh": "10s",
        "time": {"from": "now-30m", "to": "now"},
        "templating": {"list": [source, models]},
        "panels": [_describe(*each) for each in enumerate(_panels())],
    }


def add_monitoring(folder: Path) -> None:
    (folder / DASHBOARD).write_text(json.dumps(_dashboard(), indent=2) + "\n", encoding="utf-8")
    fill(folder, [ALERTS], {})


def write_monitoring(out: Path) -> None:
    with writing_deployment(out, [DASHBOARD, ALERTS]) as draft:
        add_monitoring(draft)
