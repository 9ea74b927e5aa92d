"""`hotrow update`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hotrow.common.errors import HotrowError

if TYPE_CHECKING:
    from hotrow.plugin._native import TableConfig
    from hotrow.plugin.updates.live import LiveTable


def _find_table(path: Path, name: str | None) -> "TableConfig":
    from hotrow.plugin import _native

    tables = {f"{t.model}.{t.name}": t for t in _native.read_config(str(path))}
    found = [t for full_name, t in tables.items() if name in (None, t.name, full_name)]
    if len(found) != 1:
        one_model = len({table.model for table in tables.values()}) == 1
        choices = ", ".join(t.name if one_model else full for full, t in tables.items())
        raise HotrowError(f"--table: found {name or 'none'}, expected one of {choices}")
    return found[0]


def _print_history(table: "LiveTable") -> None:
    print("version 0: the table's files")
    for record in table.log.records:
        note = table.log.note(record)
        print(
            f"version {record.version}: {record.upserts:,} upserted, {record.deletes:,} deleted, "
            f"{note['time']}, {note['source']}"
        )
    for server in table.servers():
        obstacle = f" (held up: {server.obstacle})" if server.obstacle else ""
        print(f"served: version {server.version}, room for {server.room:,} keys{obstacle}")


def update(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle, or an HPS JSON.")],
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="Or MODEL.NAME. Needed if there are several.")
    ] = None,
    delta: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Upsert and delete these rows.")
    ] = None,
    rollback: Annotated[
        int | None, typer.Option(metavar="VERSION", help="Return to this version, as a new one.")
    ] = None,
    compact: Annotated[bool, typer.Option("--compact", help="Merge the older versions.")] = False,
    history: Annotated[bool, typer.Option("--history", help="List the versions.")] = False,
    keep: Annotated[int, typer.Option(min=0, help="The versions that --compact leaves.")] = 0,
    kafka: Annotated[
        bool, typer.Option("--kafka", help="Send the delta to update_source's brokers instead.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Log it even if a running server cannot take it.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(min=0, max=86400, help="Seconds to wait for servers or brokers.")
    ] = 30,
) -> None:
    """Change a table's rows, in its running servers too."""
    from hotrow.bundle.bundle import CONFIG, MANIFEST, Bundle
    from hotrow.bundle.delta import read_delta
    from hotrow.hps_config.config import HpsConfig
    from hotrow.plugin.stores.kafka import publish
    from hotrow.plugin.updates.live import LiveTable

    if [delta is not None, rollback is not None, compact, history].count(True) != 1:
        raise HotrowError("expected exactly one of --delta, --rollback, --compact and --history")
    if keep and not compact:
        raise HotrowError("--keep goes with --compact")
    path = bundle / CONFIG if bundle.is_dir() else bundle
    if (bundle / MANIFEST).exists():
        Bundle.open(bundle)  # Checks that its tables, which we will write to, are its own.
    source, config = HpsConfig.read(path).update_source, _find_table(path, table)
    if kafka:
        if delta is None or source.type != "kafka_message_queue":
            raise HotrowError(f"--kafka needs --delta, and a Kafka update_source in {path}")
        messages = publish(source, config, read_delta(delta, config.width), timeout)
        print(f"{config.name}: sent {messages:,} messages to {source.brokers}")
        return

    live = LiveTable(config, timeout)
    if delta is not None:
        version = live.update(read_delta(delta, config.width), str(delta), force)
    elif rollback is not None:
        version = live.roll_back(rollback, force)
    else:
        if compact:
            live.compact(keep)
        _print_history(live)
        return
    record, logged = live.log.records[-1], time.monotonic()
    print(
        f"{config.name}: logged version {version} "
        f"({record.upserts:,} upserted, {record.deletes:,} deleted)",
        flush=True,
    )
    if live.wait_until_served(version):
        print(f"served after {time.monotonic() - logged:.2f} s")
    else:
        print("no server on this machine has the table loaded; the next to load it will serve this")
