"""`hotrow update`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hotrow.commands.log_options import Decimal, Join, Separator, TextEncoding, open_log
from hotrow.common.errors import HotrowError, warn

if TYPE_CHECKING:
    from hotrow.bundle.bundle import Bundle
    from hotrow.plugin.updates.live import LiveTable
    from hotrow.serving.verify.quality import Sample


_show = partial(print, flush=True)


def _print_history(table: "LiveTable") -> None:
    from hotrow.pipelines.release import describe_servers

    print("version 0: the table's files")
    for record in table.log.records:
        note = table.log.note(record)
        print(
            f"version {record.version}: {record.upserts:,} upserted, {record.deletes:,} deleted, "
            f"{note['time']}, {note['source']}"
        )
    for line in describe_servers(table):
        print(line)


def _print_until_served(name: str, table: "LiveTable") -> None:
    from hotrow.pipelines.release import show_until_served

    record = table.log.records[-1]
    _show(
        f"{name}: logged version {record.version} "
        f"({record.upserts:,} upserted, {record.deletes:,} deleted)"
    )
    show_until_served(lambda: table.wait_until_served(record.version), _show)


def _check_goes_with(options: Mapping[str, object], other: str, is_given: bool) -> None:
    for option, value in options.items():
        if value and not is_given:
            raise HotrowError(f"{option} goes with {other}")


def update(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle, or an HPS JSON.")],
    table: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="One table of several, as NAME or MODEL.NAME."),
    ] = None,
    delta: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="A delta, or a folder with one for each table, under the table's name.",
        ),
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(
            metavar="MODEL",
            help="Take the dense weights of this bundle, or of any model that `convert` takes. "
            "It must have the same graph, and its tables may be stubs.",
        ),
    ] = None,
    items: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Change or add the catalogue's items that this file has."
        ),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="First print how far the scores of these rows move."),
    ] = None,
    max_change: Annotated[
        float | None, typer.Option(help="Refuse if any score of --data moves further than this.")
    ] = None,
    max_mean_change: Annotated[
        float | None, typer.Option(help="Refuse if the scores move further than this on average.")
    ] = None,
    data_join: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Join this file to --data.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and measure the release, but do not make it.")
    ] = False,
    checkpoint: Annotated[
        Path | None, typer.Option(help="The weights of a .pt2 file, as for `convert`.")
    ] = None,
    hps_config: Annotated[
        Path | None,
        typer.Option(help="The JSON file of the model's HPS_TRT nodes, if it has moved."),
    ] = None,
    engine: Annotated[
        bool,
        typer.Option(help="If the bundle has an engine, build the new weights one here."),
    ] = True,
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
        bool,
        typer.Option("--kafka", help="Send it to every replica, through update_source's brokers."),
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
    """Release rows, dense weights and items as one version, on disk and in running servers."""
    from hotrow.bundle.delta import is_delta
    from hotrow.bundle.file_names import MANIFEST
    from hotrow.bundle.items import ITEM_TABLE
    from hotrow.pipelines import release, release_kafka
    from hotrow.pipelines.update import UpdateTarget

    has_changes = any(part is not None for part in (delta, weights, items))
    if [has_changes, rollback is not None, compact, history].count(True) != 1:
        raise HotrowError(
            "give any of --delta, --weights and --items, or exactly one of --rollback, --compact "
            "and --history"
        )
    reading = {"--join": join, "--separator": separator, "--decimal": decimal}
    _check_goes_with(reading | {"--encoding": encoding}, "--items", items is not None)
    converting = {"--checkpoint": checkpoint, "--hps-config": hps_config, "--no-engine": not engine}
    _check_goes_with(converting, "--weights", weights is not None)
    _check_goes_with({"--keep": keep}, "--compact", compact)
    _check_goes_with({"--data-join": data_join}, "--data", data is not None)
    is_bundle = (bundle / MANIFEST).exists()
    _check_goes_with({"--weights": weights, "--items": items}, "a bundle's folder", is_bundle)
    is_model_rollback = is_bundle and table is None and rollback is not None
    sendable = "--delta, --weights, --items or the --rollback of a whole bundle"
    _check_goes_with({"--kafka": kafka}, sendable, has_changes or is_model_rollback)
    is_release = is_bundle and has_changes
    is_plain_delta = delta is not None and is_delta(delta) and not (weights or items or data)
    if kafka and is_release and is_plain_delta and not dry_run:
        if obstacle := release_kafka.why_it_cannot_send(bundle):
            warn(f"{obstacle}, so the delta goes as HPS's messages, and is not one version")
        is_release = not obstacle
    measuring = {"--data": data, "--dry-run": dry_run}
    _check_goes_with(measuring, "--delta, --weights or --items for a bundle's folder", is_release)
    if is_release and not delta and table not in (None, ITEM_TABLE if items else None):
        raise HotrowError("--table goes with --delta, so leave out --table")

    def sample(opened: "Bundle") -> "Sample":
        from hotrow.pipelines.samples import read_sample
        from hotrow.serving.runtimes.calibrating import MOST_ROWS

        assert data
        return read_sample(data, opened, MOST_ROWS, data_join or [])

    def gather(opened: "Bundle") -> release.Changes:
        changes = release.Changes()
        if delta:
            changes.add_folder(opened, delta, table)
        if items:
            changes.add_items(opened, open_log(items, separator, decimal, encoding, join))
        if weights:
            changes.add_model(opened, weights, checkpoint, hps_config)
        return changes

    options = release.ReleaseOptions(
        sample if data else None, max_change, max_mean_change, engine, dry_run, force, timeout
    )
    route = release_kafka if kafka else release
    if is_release:
        route.release(bundle, gather, options, _show)
    elif is_model_rollback:
        route.roll_back(bundle, rollback, options, _show)
    elif is_bundle and table is None and not kafka:
        print("\n".join(release.history(bundle, keep if compact else None)))
    else:
        target = UpdateTarget.find(bundle, table, timeout)
        name = target.table.name
        if delta and kafka:
            messages, brokers = target.send_to_kafka(delta, force)
            print(f"{name}: sent {messages:,} messages to {brokers}")
        elif delta:
            _print_until_served(name, target.log_delta(delta, force))
        elif rollback is not None:
            _print_until_served(name, target.log_rollback(rollback, force))
        else:
            live = target.open()
            if compact:
                live.compact(keep)
            _print_history(live)
