"""Gathers what `hotrow models status` shows. docs/serving.md lists the keys."""

import contextlib
import dataclasses
from collections.abc import Callable

from hotrow.client.metrics import Histogram, Series
from hotrow.client.served import ServedModel, Statistics, is_ensemble_step
from hotrow.client.session import connect
from hotrow.client.transports.base import Connection, Endpoint
from hotrow.common.errors import HotrowError, warn
from hotrow.common.triton_protocol import METRICS_PORT_PARAMETER, Json

SHOWN_PARAMETERS = ("bundle", "bundle_id", "frozen_tables", "hps_config", "runtime", "precision")
_TIMEOUT_SECONDS = 30


def _summary(histogram: Histogram) -> Json | None:
    if not (count := histogram.count):
        return None
    quantiles = {f"p{percent}": histogram.quantile(percent / 100) for percent in (1, 50, 99)}
    return {"count": count, "mean": histogram.total / count, **quantiles}


def _worst(series: Series, name: str, choose: Callable[[list[float]], float]) -> float | None:
    """Each process of the Python backend reports a gauge, and they may differ for a moment."""
    if not (values := series.values(name)):
        return None
    return int(value) if (value := choose(values)) % 1 == 0 else value


def _table(series: Series) -> Json:
    hits, misses = (series.total(f"hotrow_cache_{name}_total") or 0 for name in ("hits", "misses"))
    is_up = _worst(series, "hotrow_kafka_up", min)
    return {
        "version": _worst(series, "hotrow_table_version", min),
        "rows": _worst(series, "hotrow_table_rows", max),
        "spare_rows": _worst(series, "hotrow_spare_rows", min),
        "keys": series.total("hotrow_keys_total"),
        "absent_keys": series.total("hotrow_absent_keys_total"),
        "gpu_hit_rate": hits / (hits + misses) if hits + misses else None,
        "store_keys": series.total("hotrow_store_keys_total"),
        "store_errors": series.total("hotrow_store_errors_total"),
        "store_seconds": _summary(series.histogram("hotrow_store_seconds")),
        "kafka_up": None if is_up is None else bool(is_up),
        "kafka_lag_messages": _worst(series, "hotrow_kafka_lag_messages", max),
    }


def _metrics(series: Series) -> Json:
    stages, outputs = series.split_by("stage"), series.split_by("output")
    return {
        "served_version": _worst(series, "hotrow_served_version", min),
        "version_age_seconds": _worst(series, "hotrow_version_age_seconds", max),
        "update_lag_seconds": _worst(series, "hotrow_update_lag_seconds", max),
        "request_seconds": {
            stage: _summary(own.histogram("hotrow_request_seconds"))
            for stage, own in stages.items()
        },
        "batch_size": _summary(series.histogram("hotrow_batch_size")),
        "refused": series.total("hotrow_requests_refused_total") or 0,
        "unknown_items": series.total("hotrow_unknown_items_total"),
        "scores": {
            output: {
                "finite": _summary(own.histogram("hotrow_score")),
                "not_finite": own.total("hotrow_scores_not_finite_total"),
            }
            for output, own in outputs.items()
        },
        # A table's counters outlast the version of the model that had it, and its gauges do not.
        "tables": {
            table: _table(own)
            for table, own in series.split_by("table").items()
            if own.values("hotrow_table_version")
        },
    }


def _add_metrics(
    connection: Connection, endpoint: Endpoint, ready: list[tuple[Json, ServedModel]]
) -> None:
    """Where ports are mapped, another server may have the one that this server named.

    So each model's count of requests on that port must lie between two that this server gives.
    """

    def answered(served: ServedModel) -> int:
        versions = connection.statistics(served.scoring_model)
        return Statistics.of(v for v in versions if v["version"] == served.version).requests

    earlier, series = [answered(served) for _, served in ready], Series.scrape(endpoint)
    for (_, served), before in zip(ready, earlier, strict=True):
        own = series.where(model=served.scoring_model, version=served.version)
        count = own.total("nv_inference_request_success")
        if count is None or not before <= count <= answered(served):
            raise HotrowError(f"the metrics on port {endpoint.port} are not those of this server")
    for model, served in ready:
        names = (model["name"], served.scoring_model)  # A text model's tables are in its step.
        own = Series([sample for sample in series.samples if sample.labels.get("model") in names])
        model["metrics"] = _metrics(own)


def _facts(connection: Connection, served: ServedModel) -> Json:
    totals = served.statistics(connection)
    facts: Json = {key: served.parameters.get(key) for key in SHOWN_PARAMETERS}
    facts |= {"instances": served.instances, "requests": totals.requests, "rows": totals.rows}
    return facts | {"mean_batch": totals.mean_batch, "metrics": None}


def read_status(url: str, metrics_url: str | None = None) -> list[Json]:
    """Return an entry for each version that is ready, loading or unloading."""
    endpoint, port = Endpoint.parse(url), None
    models, ready = [], []
    with contextlib.closing(connect(endpoint, _TIMEOUT_SECONDS)) as connection:
        for entry in connection.index():
            name, state = entry["name"], entry.get("state", "UNAVAILABLE")
            # Triton still lists the versions that it has unloaded or has failed to load.
            if state == "UNAVAILABLE" or is_ensemble_step(name):
                continue
            models.append({"name": name, "version": int(entry["version"]), "state": state.lower()})
            if state == "READY":
                served = ServedModel(connection, name)
                models[-1] |= _facts(connection, served)
                ready.append((models[-1], served))
                port = served.parameters.get(METRICS_PORT_PARAMETER, port)
        if metrics_url:
            _add_metrics(connection, Endpoint.parse(metrics_url), ready)
        elif port:
            beside = dataclasses.replace(endpoint, port=int(port), prefix="", tls=None)
            try:
                _add_metrics(connection, beside, ready)
            except HotrowError as error:
                warn(f"{error}; give their address as --metrics-url")
    return models
