"""Describes the models of a running server, for `hotrow models`."""

import contextlib

from hotrow.client.served import ServedModel, is_ensemble_step
from hotrow.client.session import connect
from hotrow.client.transports.base import Connection, Endpoint

_TIMEOUT_SECONDS = 30
_SHOWN_PARAMETERS = ("bundle", "bundle_id", "frozen_tables", "hps_config", "runtime", "precision")


def _describe_ready(connection: Connection, name: str) -> list[str]:
    served = ServedModel(connection, name)
    totals = served.statistics(connection)
    facts = {key: served.parameters[key] for key in _SHOWN_PARAMETERS if key in served.parameters}
    facts["instances"] = str(served.instances)
    facts["traffic"] = (
        f"{totals.requests:,} requests, {totals.rows:,} rows, mean batch {totals.mean_batch:,.1f}"
    )
    return [f"  {key}: {value}" for key, value in facts.items()]


def describe_models(url: str) -> str:
    lines = []
    with contextlib.closing(connect(Endpoint.parse(url), _TIMEOUT_SECONDS)) as connection:
        for entry in connection.index():
            name, state = entry["name"], entry.get("state", "UNAVAILABLE")
            # Triton still lists the versions that it has unloaded or has failed to load.
            if state == "UNAVAILABLE" or is_ensemble_step(name):
                continue
            lines.append(f"{name}: version {entry['version']} {state.lower()}")
            if state == "READY":
                lines += _describe_ready(connection, name)
    return "\n".join(lines) or "no models"
