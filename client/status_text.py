"""Lays out a server's status for people to read."""

from collections.abc import Iterator

from hotrow.client.status import SHOWN_PARAMETERS
from hotrow.common.triton_protocol import Json


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def _milliseconds(summary: Json) -> str:
    p50, p99 = (float(f"{1000 * summary[key]:.2g}") for key in ("p50", "p99"))
    return f"p50 {p50:g} ms, p99 {p99:g} ms"


def _table_lines(name: str, table: Json) -> Iterator[str]:
    facts = [f"version {table['version']}"]
    if table["rows"] is not None:
        facts.append(f"{table['rows']:,} rows loaded")
    if table["spare_rows"] is not None:
        facts.append(f"{table['spare_rows']:,} spare")
    if table["keys"]:
        facts.append(f"{table['absent_keys'] / table['keys']:.1%} of keys absent")
    if table["gpu_hit_rate"] is not None:
        facts.append(f"GPU hit rate {table['gpu_hit_rate']:.1%}")
    yield f"table {name}: {', '.join(facts)}"
    if times := table["store_seconds"]:
        reads = f"{times['count']:,} reads, {table['store_errors']:,} failed"
        yield f"  store: {reads}, {_milliseconds(times)}"
    if table["kafka_lag_messages"] is not None:
        yield f"  Kafka: {table['kafka_lag_messages']:,} messages behind"
    elif table["kafka_up"] is not None:
        yield "  Kafka: no answer"


def _metrics_lines(metrics: Json) -> Iterator[str]:
    if metrics["served_version"] is not None:
        age, lag = metrics["version_age_seconds"], metrics["update_lag_seconds"]
        state = f"{_duration(lag)} behind its log" if lag >= 1 else "up to date"
        yield f"serves: version {metrics['served_version']}, {_duration(age)} old, {state}"
    stages = metrics["request_seconds"]
    if total := stages.get("total"):
        yield f"latency: {_milliseconds(total)}"
    for stage in ("queue", "compute", "reply"):
        if times := stages.get(stage):
            yield f"  {stage}: {_milliseconds(times)}"
    if metrics["refused"]:
        yield f"refused for overload: {metrics['refused']:,}"
    if metrics["unknown_items"] is not None:
        yield f"unknown items: {metrics['unknown_items']:,}"
    for output, scores in metrics["scores"].items():
        finite = scores["finite"]
        facts = [f"{key} {finite[key]:.3g}" for key in ("mean", "p1", "p50", "p99") if finite]
        if scores["not_finite"]:
            facts.append(f"{scores['not_finite']:,} not finite")
        yield f"output {output}: {', '.join(facts)}"
    for name, table in metrics["tables"].items():
        yield from _table_lines(name, table)


def _model_lines(model: Json) -> Iterator[str]:
    yield from (f"{key}: {model[key]}" for key in SHOWN_PARAMETERS if model[key] is not None)
    yield f"instances: {model['instances']}"
    traffic = f"{model['requests']:,} requests, {model['rows']:,} rows"
    yield f"traffic: {traffic}, mean batch {model['mean_batch']:,.1f}"
    if model["metrics"]:
        yield from _metrics_lines(model["metrics"])


def describe_status(models: list[Json]) -> str:
    lines = []
    for model in models:
        lines.append(f"{model['name']}: version {model['version']} {model['state']}")
        if model["state"] == "ready":
            lines += [f"  {line}" for line in _model_lines(model)]
    return "\n".join(lines) or "no models"
