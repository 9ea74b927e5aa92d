"""What a server is serving, in words."""

import contextlib

from hotrow.client.served import ServedModel, is_step
from hotrow.client.session import connect
from hotrow.client.transports.base import Connection, Endpoint

_ANSWER_SECONDS = 30
_SHOWN = ("bundle", "bundle_id", "frozen_tables", "hps_config", "runtime", "precision")


def _describe_ready(connection: Connection, name: str) -> list[str]:
    served = ServedModel(connection, name)
    totals = served.statistics(connection)
    facts = {key: served.parameters[key] for key in _SHOWN if key in served.parameters}
    facts["instances"] = str(served.instances)
    facts["traffic"] = (
        f"{totals.requests:,} requests, {totals.rows:,} rows, mean batch {totals.mean_batch:,.1f}"
    )
    return [f"  {key}: {value}" for key, value in facts.items()]


def describe_models(url: str) -> str:
    lines = []
    with contextlib.closing(connect(Endpoint.parse(url), _ANSWER_SECONDS)) as connection:
        for entry in connection.index():
            # Triton goes on listing the versions that it has retired or refused.
            if (state := entry.get("state", "UNAVAILABLE")) != "UNAVAILABLE" and not is_step(
                entry["name"]
            ):
                lines.append(f"{entry['name']}: version {entry['version']} {state.lower()}")
                lines += _describe_ready(connection, entry["name"]) if state == "READY" else []
    return "\n".join(lines) or "no models"
