"""`hotrow update` for one table on its own: a bare one, its own history, or as HPS's messages."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import read_delta, read_delta_base
from hotrow.bundle.file_names import CONFIG, MANIFEST
from hotrow.bundle.integrity import find_bundle_of
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import HpsConfig
from hotrow.pipelines.release import check_graph_has_no_copy
from hotrow.pipelines.release_kafka import kafka_source
from hotrow.plugin import _native
from hotrow.plugin.stores.kafka_producer import publish
from hotrow.plugin.updates.live import LiveTable, check_not_refused


def _find_table(path: Path, name: str | None) -> _native.TableConfig:
    tables = {f"{table.model}.{table.name}": table for table in _native.read_config(str(path))}
    found = [table for full_name, table in tables.items() if name in (None, table.name, full_name)]
    if len(found) == 1:
        return found[0]
    has_one_model = len({table.model for table in tables.values()}) == 1
    choices = [table.name for table in tables.values()] if has_one_model else list(tables)
    problem = "there are several tables" if name is None else f"{name} does not name one table"
    raise HotrowError(f"{problem}; pass --table with one of {', '.join(choices)}")


def _check_graph_has_no_copy(table_folder: Path) -> None:
    """The bundle is found from the table, so it does not matter which JSON led there."""
    if found := find_bundle_of(table_folder):
        check_graph_has_no_copy(Bundle.open(found[0], trust=["links"]), [found[1]])


@dataclass(frozen=True)
class UpdateTarget:
    """One table of a bundle or of an HPS configuration."""

    config_path: Path
    table: _native.TableConfig
    timeout: float

    @classmethod
    def find(cls, source: Path, table: str | None, timeout: float) -> Self:
        if (source / MANIFEST).exists():
            Bundle.open(source)  # This checks that no link leads our writes out of the bundle.
        path = source / CONFIG if source.is_dir() else source
        HpsConfig.read(path)  # The native reader checks only the keys that a lookup needs.
        return cls(path, _find_table(path, table), timeout)

    def open(self) -> LiveTable:
        return LiveTable(self.table, self.timeout)

    def log_delta(self, folder: Path, force: bool) -> LiveTable:
        """Log a delta folder. It is the last version in the returned table's log."""
        delta, base = read_delta(folder, self.table.width), read_delta_base(folder)
        live = self.open()
        _check_graph_has_no_copy(live.log.folder)
        live.update(delta, str(folder), force, base)
        return live

    def log_rollback(self, version: int, force: bool) -> LiveTable:
        """Going back to the files is always allowed, as they agree with any copy in the graph."""
        live = self.open()
        if version != 0:
            _check_graph_has_no_copy(live.log.folder)
        live.roll_back(version, force)
        return live

    def send_to_kafka(self, folder: Path, force: bool) -> tuple[int, str]:
        """Publish a delta folder, and return the number of messages and the brokers."""
        source = kafka_source(self.config_path)
        check_not_refused(Path(self.table.folder))
        _check_graph_has_no_copy(Path(self.table.folder))
        delta, base = read_delta(folder, self.table.width), read_delta_base(folder)
        return publish(source, self.table, delta, self.timeout, base, force), source.brokers
