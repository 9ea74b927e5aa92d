"""`hotrow update`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hotrow.commands.log_options import Decimal, Join, Separator, TextEncoding, open_log
from hotrow.common.errors import HotrowError

if TYPE_CHECKING:
    from hotrow.plugin.updates.live import LiveTable


def _print_history(table: "LiveTable") -> None:
    print("version 0: the table's files")
    for record in table.log.records:
        note = table.log.note(record)
        print(
            f"version {record.version}: {record.upserts:,} upserted, {record.deletes:,} deleted, "
            f"{note['time']}, {note['source']}"
        )
    for server in table.servers():
        obstacle = f" (stalled: {server.obstacle})" if server.obstacle else ""
        print(f"served: version {server.version}, room for {server.room:,} keys{obstacle}")


def _print_until_served(name: str, table: "LiveTable") -> None:
    record, logged_at = table.log.records[-1], time.monotonic()
    print(
        f"{name}: logged version {record.version} "
        f"({record.upserts:,} upserted, {record.deletes:,} deleted)",
        flush=True,
    )
    if table.wait_until_served(record.version):
        print(f"served after {time.monotonic() - logged_at:.2f} s")
    else:
        print("no server on this machine has the table loaded; the next to load it will serve this")


def update(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle, or an HPS JSON.")],
    table: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The table, as NAME or MODEL.NAME, if there are several."
        ),
    ] = None,
    delta: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Apply the upserts and deletions in this folder."),
    ] = None,
    items: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Change or add the catalogue's items that this file has."
        ),
    ] = None,
    join: Join = None,
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: TextEncoding = None,
    rollback: Annotated[
        int | None, typer.Option(metavar="VERSION", help="Log a new version that equals this one.")
    ] = None,
    compact: Annotated[bool, typer.Option("--compact", help="Merge the older versions.")] = False,
    history: Annotated[bool, typer.Option("--history", help="List the versions.")] = False,
    keep: Annotated[
        int, typer.Option(min=0, help="How many of the latest versions --compact leaves unmerged.")
    ] = 0,
    kafka: Annotated[
        bool, typer.Option("--kafka", help="Send the delta to update_source's brokers instead.")
    ] = False,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Log the update even if a server must reload for it, or it has another base.",
        ),
    ] = False,
    timeout: Annotated[
        float,
        typer.Option(min=0, max=86400, help="How many seconds to wait for servers or brokers."),
    ] = 30,
) -> None:
    """Change a table's rows or the items' features, on disk and in the servers that have them."""
    from hotrow.bundle.items import ITEM_TABLE
    from hotrow.pipelines.update import UpdateTarget, log_items

    actions = [delta is not None, items is not None, rollback is not None, compact, history]
    if actions.count(True) != 1:
        raise HotrowError(
            "give exactly one of --delta, --items, --rollback, --compact and --history"
        )
    if keep and not compact:
        raise HotrowError("--keep goes with --compact")
    if kafka and delta is None:
        raise HotrowError("--kafka needs --delta")
    if items is None and (join or separator or decimal or encoding):
        raise HotrowError("--join, --separator, --decimal and --encoding go with --items")
    if items is not None:
        if table not in (None, ITEM_TABLE):
            raise HotrowError(f"--items changes the table {ITEM_TABLE}, so leave out --table")
        catalogue = open_log(items, separator, decimal, encoding, join)
        _print_until_served(ITEM_TABLE, log_items(bundle, catalogue, timeout, force))
        return
    target = UpdateTarget.find(bundle, table, timeout)
    name = target.table.name
    if delta is not None and kafka:
        messages, brokers = target.send_to_kafka(delta, force)
        print(f"{name}: sent {messages:,} messages to {brokers}")
    elif delta is not None:
        _print_until_served(name, target.log_delta(delta, force))
    elif rollback is not None:
        _print_until_served(name, target.log_rollback(rollback, force))
    else:
        live = target.open()
        if compact:
            live.compact(keep)
        _print_history(live)
