"""Where a scoring run's time went, and what would shorten it."""

from hotrow.client.served import ServedModel
from hotrow.serving.scoring.job import Scored
from hotrow.serving.scoring.servers import Traffic

# From here on, a larger batch saves a GPU little for each row.
_AMPLE_BATCH = 1024
# Fewer requests say nothing about how batches form.
_TELLING_REQUESTS = 8
# With fewer of the allowed requests under way than this, the servers were waiting for us.
_BUSY_SHARE = 0.8


def _server_stages(traffic: Traffic) -> dict[str, float]:
    """The servers' means, applied to our requests. What they do not explain is the network."""
    totals = traffic.on_servers
    ours = traffic.requests / max(1, totals.requests)
    queue, inside = totals.queue_seconds * ours, totals.server_seconds * ours
    return {"network": max(0, traffic.seconds - inside), "queue": queue, "compute": inside - queue}


def _advice(scored: Scored, traffic: Traffic, served: ServedModel) -> str | None:
    if traffic.requests < _TELLING_REQUESTS or not served.is_batched:
        return None
    if served.max_batch < _AMPLE_BATCH:
        return (
            f"batches are held to {served.max_batch:,} rows; "
            f"serve with --max-batch {4 * _AMPLE_BATCH}"
        )
    if traffic.on_servers.mean_batch < _AMPLE_BATCH / 2:
        remedy = (
            "serve with --queue-delay-us 1000, and raise --concurrency"
            if served.forms_batches
            else 'set "dynamic_batching": true in the bundle\'s serving.json'
        )
        return f"batches are not forming; {remedy}"
    if traffic.seconds < _BUSY_SHARE * traffic.most_at_once * scored.times.wall:
        return "reading, encoding and writing set the pace; score parts of the log side by side"
    stages = _server_stages(traffic)
    if stages["network"] > stages["queue"] + stages["compute"]:
        return "the network set the pace; raise --concurrency, or score nearer the server"
    return "the server set the pace; serve with more --instances or a larger --max-batch"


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
        lines += filter(None, [_advice(scored, traffic, served)])
    return lines
