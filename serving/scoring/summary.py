"""Reports where a scoring run's time went, and what would shorten it."""

from hotrow.client.served import ServedModel
from hotrow.serving.scoring.job import Scored
from hotrow.serving.scoring.servers import Traffic

# Beyond this size, a larger batch saves a GPU little time for each row.
_LARGE_BATCH = 1024
# Fewer requests say nothing about how batches form.
_MIN_REQUESTS = 8
# If less than this share of the allowed requests was in flight, the servers waited for the client.
_BUSY_SHARE = 0.8


def _server_stages(traffic: Traffic) -> dict[str, float]:
    """Scale the servers' totals to this run's requests. The remaining time is the network's."""
    totals = traffic.on_servers
    ours = traffic.requests / max(1, totals.requests)
    queue, inside = totals.queue_seconds * ours, totals.server_seconds * ours
    return {"network": max(0, traffic.seconds - inside), "queue": queue, "compute": inside - queue}


def _advice(scored: Scored, traffic: Traffic, served: ServedModel) -> str | None:
    if traffic.requests < _MIN_REQUESTS or not served.is_batched:
        return None
    if served.max_batch < _LARGE_BATCH:
        return (
            f"batches are limited to {served.max_batch:,} rows; "
            f"serve with --max-batch {4 * _LARGE_BATCH}"
        )
    if traffic.on_servers.mean_batch < _LARGE_BATCH / 2:
        remedy = (
            "serve with --queue-delay-us 1000, and raise --concurrency"
            if served.has_dynamic_batching
            else 'set "dynamic_batching": true in the bundle\'s serving.json'
        )
        return f"batches are not forming; {remedy}"
    if traffic.seconds < _BUSY_SHARE * traffic.max_in_flight * scored.times.wall:
        return "reading, encoding and writing were the bottleneck; score parts of the log at once"
    stages = _server_stages(traffic)
    if stages["network"] > stages["queue"] + stages["compute"]:
        return "the network was the bottleneck; raise --concurrency, or score nearer the server"
    return "the server was the bottleneck; serve with more --instances or a larger --max-batch"


def summarise(scored: Scored, traffic: Traffic | None, served: ServedModel | None) -> list[str]:
    times = scored.times
    middle = _server_stages(traffic) if traffic else {"compute": times.predict}
    stages = {"read": times.read, "encode": times.encode, **middle, "write": times.write}
    rate = (scored.rows - scored.resumed_rows) / times.wall
    lines = [
        f"took {times.wall:.2f} s, at {rate:,.0f} rows/s",
        "seconds in each stage, summed over threads: "
        + ", ".join(f"{name} {seconds:.2f}" for name, seconds in stages.items()),
    ]
    if traffic and served:
        limit = f", of at most {served.max_batch:,}" if served.is_batched else ""
        lines.append(f"mean batch on the server: {traffic.on_servers.mean_batch:,.1f} rows{limit}")
        if advice := _advice(scored, traffic, served):
            lines.append(advice)
    return lines
