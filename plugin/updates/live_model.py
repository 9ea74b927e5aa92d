"""Releasing a version of a bundle that servers may have loaded: any of its tables, and its weights.

plugin/core/updates/release_list.h explains why a release is whole or absent after any crash.
"""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta, DeltaBase
from hotrow.bundle.file_names import CONFIG, GRAPH, TABLES
from hotrow.bundle.integrity import sha256_of
from hotrow.bundle.releases import (
    KafkaPosition,
    Release,
    ReleasedTable,
    read_releases,
    real_folder,
)
from hotrow.bundle.table_files import LOG_FILE
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.table_configs import read_table_configs
from hotrow.plugin.updates.history import Version, all_versions, latest_version
from hotrow.plugin.updates.live import LiveTable, Note, as_logged, check_not_refused
from hotrow.plugin.updates.release_folder import ReleaseFolder
from hotrow.plugin.updates.servers import Servers
from hotrow.plugin.updates.writer import LogWriter, writing

__all__ = ["LiveModel", "Version"]

_KEEPS_ITS_WEIGHTS = (
    "a running model cannot take new weights, because it has an engine or a repository that "
    "`hotrow serve` does not run, or uses these tables with another graph; stop it first"
)
_CHANGES_IN_PARTS = (
    "an engine serves these tables with tiers, or under tensorrt_plan without the gate library, so "
    "they cannot change together. Release one table at a time, and weights alone, or use "
    "--runtime torch"
)

_Writers = dict[str, LogWriter]
_Records = dict[str, tuple[Delta, Note]]


class LiveModel:
    """`timeout` is how many seconds to wait for running servers.

    `tables` stand in for those of the bundle's hps.json, which a replica's copy does not have.
    """

    def __init__(
        self, bundle: Bundle, timeout: float = 30, tables: Sequence[_native.TableConfig] = ()
    ) -> None:
        self._bundle, self._folder = bundle, ReleaseFolder(bundle)
        self._root = real_folder(bundle.folder)
        own = tables or read_table_configs(bundle.folder / CONFIG, bundle.manifest.model)
        self.tables = {
            table.name: LiveTable(config, timeout)
            for table, config in zip(bundle.manifest.tables, own, strict=True)
        }
        self._logs = {name: table.log for name, table in self.tables.items()}
        self._servers = Servers(self._root, timeout)

    def latest(self) -> Version:
        return latest_version(self._logs, self._refresh())

    def history(self) -> list[Version]:
        """The versions that can be rolled back to, oldest first."""
        versions = all_versions(self._logs, self._refresh())
        return [each for each in versions if self._folder.has_weights(each.weights)]

    def release(
        self,
        deltas: Mapping[str, Delta],
        weights: Path | None = None,
        *,
        source: str,
        force: bool = False,
        bases: Mapping[str, DeltaBase] | None = None,
        expected: Version | None = None,
    ) -> Version:
        """Make one version of these, and return it once it would survive a power cut.

        `weights` is a folder with a graph that differs from the bundle's only in its weights, and
        with any files that go with it. If the weights are no longer those of `expected`, it fails.
        """
        logged = self.as_logged(deltas, weights is not None)
        checksum = None if weights is None else sha256_of(weights / GRAPH)
        with self._writing() as writers:
            current = self.latest()
            if expected is not None and expected.weights != current.weights:
                raise HotrowError(
                    f"{self._root}: other weights have been released since version "
                    f"{expected.number}. Nothing was changed; run the command again"
                )
            records = {
                name: (
                    delta,
                    self.tables[name].check(delta, source, force, (bases or {}).get(name)),
                )
                for name, delta in logged.items()
            }
            return self._commit(writers, current, records, checksum, source, weights)

    def receive(
        self,
        position: KafkaPosition,
        logged: Mapping[str, Delta],
        snapshots: Mapping[str, str],
        weights: Path | None,
        source: str,
    ) -> Version | None:
        """Make one version of a release from Kafka, unless another process already has.

        Other replicas take it too, so it is not refused for a lack of spare rows here.
        """
        checksum = None if weights is None else sha256_of(weights / GRAPH)
        with self._writing() as writers:
            if self._refresh()[-1].kafka.number >= position.number:
                return None
            records = {}
            for name, delta in logged.items():
                note = self.tables[name].check(delta, source, force=True)
                snapshot = {"snapshot": snapshots[name]} if name in snapshots else {}
                records[name] = delta, note | snapshot
            current = self.latest()
            changed = None if checksum == current.weights else checksum
            return self._commit(writers, current, records, changed, source, weights, position)

    def as_logged(self, deltas: Mapping[str, Delta], has_weights: bool) -> dict[str, Delta]:
        """Check the deltas of a release, and return them as the logs store them."""
        if unknown := deltas.keys() - self.tables.keys():
            raise HotrowError(
                f"{self._root} has no table {min(unknown)}, only {', '.join(self.tables)}"
            )
        if not deltas and not has_weights:
            raise HotrowError("found nothing to release, expected rows or weights")
        return {name: self._as_logged(name, delta) for name, delta in deltas.items()}

    def check_servers_take(self, tables: int, has_weights: bool) -> None:
        """Fail if a running server cannot take a release with that many tables."""
        for log in self._logs.values():
            check_not_refused(log.folder)
        if has_weights:
            check_not_refused(self._root, _KEEPS_ITS_WEIGHTS)
        if tables + has_weights > 1:
            check_not_refused(self._root / TABLES, _CHANGES_IN_PARTS)

    def way_back(self, number: int) -> tuple[Version, list[str]]:
        """An earlier version, and the tables that a rollback to it changes."""
        versions = {version.number: version for version in self.history()}
        if (wanted := versions.get(number)) is None:
            kept = ", ".join(map(str, [0, *list(versions)[1:][-12:]]))
            raise HotrowError(f"{self._root} has no version {number}; choose one of {kept}")
        current = self.latest()
        changed = [name for name in self.tables if wanted.tables[name] != current.tables[name]]
        if not changed and wanted.weights == current.weights:
            changed = list(self.tables)[:1]  # An empty delta still makes a version.
        return wanted, changed

    def roll_back(self, number: int, force: bool = False) -> Version:
        """Make a new version that is equal to an earlier one."""
        source = f"rollback to {number}"
        with self._writing() as writers:
            (wanted, changed), current = self.way_back(number), self.latest()
            records = {
                name: self.tables[name].check_rollback(wanted.tables[name], source, force)
                for name in changed
            }
            checksum = wanted.weights if wanted.weights != current.weights else None
            return self._commit(writers, current, records, checksum, source)

    def compact(self, keep: int) -> None:
        """Merge what is needed only to roll back further than the last `keep` versions."""
        with self._locking() as writers:
            kept = self.history()[-keep - 1 :]
            for name, writer in writers.items():
                writer.compact(self._logs[name].version - kept[0].tables[name])
            self._folder.remove_weights_but({version.weights for version in kept})

    def copy_logs(self, folders: Mapping[str, Path]) -> None:
        """Copy these tables' logs, all at the same version of the model, into other folders."""
        with self._locking():
            for name, folder in folders.items():
                if records := (log := self._logs[name]).records:
                    shutil.copy(log.folder / LOG_FILE, folder / LOG_FILE)
                    os.truncate(folder / LOG_FILE, records[-1].end)

    def wait_until_served(self, version: Version) -> bool:
        """Wait until every running server serves `version`, and return whether there is any."""
        try:
            self._servers.wait_for_at_least(version.release)
            for name in version.changes:
                self.tables[name].wait_for_at_least(version.tables[name])
        except HotrowError as error:
            raise HotrowError(f"version {version.number} is safe in the log, but {error}") from None
        return any(table.servers() for table in self.tables.values())

    def _as_logged(self, name: str, delta: Delta) -> Delta:
        try:
            return as_logged(self.tables[name].config, delta)
        except HotrowError as error:
            raise HotrowError(f"table {name}: {error}") from None

    def _refresh(self) -> list[Release]:
        """Read the releases, and the logs as they were before the next release."""
        releases = read_releases(self._root)
        while True:
            for log in self._logs.values():
                log.refresh()
            if releases == (releases := read_releases(self._root)):
                break
        if releases.bundle_id not in ("", self._bundle.manifest.id):
            raise HotrowError(
                f"{self._folder.path}: these releases belong to another bundle; delete the folder"
            )
        for name, table in releases.latest.tables.items():
            own = self._logs.get(name)
            if own is None or own.version < table.version or own.lineage != int(table.lineage, 16):
                raise HotrowError(
                    f"{self._root / TABLES / name}: its update log lacks the rows of version "
                    f"{releases.latest.version} of the bundle. Restore the log, or delete "
                    f"{self._folder.path} to serve its first weights with each log as it is"
                )
        return releases.releases

    @contextmanager
    def _locking(self) -> Iterator[_Writers]:
        """Holding every table's lock is the lock of the bundle. All take them in the same order."""
        with ExitStack() as locks:
            by_folder = sorted(self._logs, key=lambda name: self._logs[name].folder.resolve())
            yield {name: locks.enter_context(writing(self._logs[name])) for name in by_folder}

    @contextmanager
    def _writing(self) -> Iterator[_Writers]:
        with self._locking() as writers:
            self.check_servers_take(tables=1, has_weights=False)
            yield writers

    def _commit(
        self,
        writers: _Writers,
        current: Version,
        records: _Records,
        checksum: str | None,
        source: str,
        weights: Path | None = None,
        position: KafkaPosition | None = None,
    ) -> Version:
        """`checksum` is None if the weights stay, and `weights` is given if they are not stored."""
        releases = self._refresh()
        self.check_servers_take(len(records), checksum is not None)
        updated = {
            n for n, version in current.tables.items() if version != releases[-1].version_of(n)
        }
        has_order = len(updated | records.keys()) == 1 or not self.has_own_tables()
        if checksum is None and len(records) == 1 and has_order and position is None:
            for name, (delta, note) in records.items():
                writers[name].append(delta, note)
            return self.latest()

        if not self.has_own_tables():
            raise HotrowError(
                f"{self._root}: a release needs its tables in {TABLES}/ itself, and found a link "
                "to another place. Nothing was changed; update one table at a time, or the bundle "
                "that holds them"
            )
        for name, writer in writers.items():
            writer.seal(flushes=releases[-1].changes(name))
        headers: dict[str, bytes] = {}
        try:
            for name, (delta, note) in records.items():
                headers[name] = writers[name].stage(delta, note)
            if weights is not None and checksum is not None:
                self._folder.add_weights(checksum, weights)
            release = Release(
                version=current.number + 1,
                time=datetime.now(UTC).isoformat(timespec="milliseconds"),
                source=source,
                weights=current.weights if checksum is None else checksum,
                tables=self._released_tables(headers),
                kafka=position or releases[-1].kafka,
            )
            self._folder.commit([*releases, release])
        except BaseException:
            # The failure may have come after the commit, and then the records must stay.
            if read_releases(self._root).latest.version == releases[-1].version:
                for name in headers:
                    writers[name].discard_staged()
            raise
        for name in headers:
            self._logs[name].refresh(after_own_write=True)
        return self.latest()

    def has_own_tables(self) -> bool:
        """Readers of a table look for the releases beside its real folder."""
        folders = {name: log.folder.resolve() for name, log in self._logs.items()}
        return all(folder == self._root / TABLES / name for name, folder in folders.items())

    def _released_tables(self, headers: Mapping[str, bytes]) -> dict[str, ReleasedTable]:
        return {
            name: ReleasedTable(
                version=log.version + (name in headers),
                lineage=f"{log.lineage:016x}",
                header=headers.get(name, b"").hex(),
            )
            for name, log in self._logs.items()
            if log.version or name in headers
        }
