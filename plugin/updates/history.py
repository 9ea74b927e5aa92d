"""A model's versions, worked out from its releases and its tables' logs."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hotrow.bundle.releases import Release
from hotrow.plugin.updates.log import TableLog

Logs = Mapping[str, TableLog]


@dataclass(frozen=True)
class Version:
    number: int
    time: str
    source: str
    weights: str
    """The SHA-256 of the released graph, or "" for the bundle's own."""
    tables: dict[str, int]
    """The version of each table's own log."""
    changes: dict[str, tuple[int, int]]
    """For each table that it changes, how many keys it upserts and deletes."""
    has_new_weights: bool
    release: int
    """The number of the last release up to this version."""


def _changes(
    logs: Logs, old: Mapping[str, int], new: Mapping[str, int]
) -> dict[str, tuple[int, int]]:
    changes = {}
    for name, log in logs.items():
        if records := [each for each in log.records if old[name] < each.version <= new[name]]:
            changes[name] = sum(r.upserts for r in records), sum(r.deletes for r in records)
    return changes


def _of_release(logs: Logs, release: Release, earlier_weights: str) -> Version:
    tables = {name: release.version_of(name) for name in logs}
    changes = _changes(logs, _tables_before(logs, release), tables)
    is_new = release.weights != earlier_weights
    number = release.version
    return Version(
        number, release.time, release.source, release.weights, tables, changes, is_new, number
    )


def _tables_before(logs: Logs, release: Release) -> dict[str, int]:
    return {name: release.version_of(name) - release.changes(name) for name in logs}


def _after_updates(logs: Logs, start: Version, tables: dict[str, int]) -> Version:
    """The version that updates of single tables lead to. It has the note of the last of them."""
    notes = [
        log.note(record)
        for name, log in logs.items()
        for record in log.records
        if record.version == tables[name] != start.tables[name]
    ]
    note = max(notes, key=lambda each: each["time"], default={})
    return dataclasses.replace(
        start,
        number=start.number + sum(tables.values()) - sum(start.tables.values()),
        time=note.get("time", ""),
        source=note.get("source", ""),
        tables=tables,
        changes=_changes(logs, start.tables, tables),
        has_new_weights=False,
    )


def _updates_after(logs: Logs, start: Version, end: dict[str, int]) -> Iterator[Version]:
    """Newest first. Updates of several tables have no order, so only their result counts."""
    changed = [name for name in logs if end[name] != start.tables[name]]
    if len(changed) > 1:
        yield _after_updates(logs, start, end)
    elif changed:
        name, log = changed[0], logs[changed[0]]
        for record in reversed(log.records):
            if start.tables[name] < record.version <= end[name]:
                note = log.note(record)
                yield dataclasses.replace(
                    start,
                    number=start.number + record.version - start.tables[name],
                    time=note["time"],
                    source=note.get("source", ""),
                    tables=start.tables | {name: record.version},
                    changes={name: (record.upserts, record.deletes)},
                    has_new_weights=False,
                )


def latest_version(logs: Logs, releases: Sequence[Release]) -> Version:
    *earlier, last = releases
    released = _of_release(logs, last, earlier[-1].weights if earlier else "")
    now = {name: log.version for name, log in logs.items()}
    return next(_updates_after(logs, released, now), released)


def all_versions(logs: Logs, releases: Sequence[Release]) -> list[Version]:
    """Oldest first. Compaction has merged the rows of those that are left out."""
    versions = [_of_release(logs, Release(version=0), "")] if releases[0].version else []
    ends = [_tables_before(logs, release) for release in releases[1:]]
    ends.append({name: log.version for name, log in logs.items()})
    weights = releases[0].weights
    for release, end in zip(releases, ends, strict=True):
        released, weights = _of_release(logs, release, weights), release.weights
        versions += [released, *reversed(list(_updates_after(logs, released, end)))]
    kept = {name: {0, *(record.version for record in log.records)} for name, log in logs.items()}
    return [each for each in versions if all(each.tables[name] in kept[name] for name in logs)]
