"""The stages of `hotrow update`: find the table, check that it can change, and log a version."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta, read_delta, read_delta_base
from hotrow.bundle.file_names import CONFIG, FEATURES, MANIFEST
from hotrow.bundle.integrity import find_bundle_of
from hotrow.bundle.items import ITEM_TABLE, Items
from hotrow.bundle.signature import Arrays, count_rows
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.catalogue import encode_items, read_item_ids
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.readers.log import Log
from hotrow.features.readers.tensor_columns import TensorColumns
from hotrow.hps_config.config import HpsConfig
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
    if (found := find_bundle_of(table_folder)) is None:
        return
    # Importing ONNX takes a while, and tables outside bundles do not need it.
    from hotrow.graph_surgery.analysis.table_copies import tables_copied_into_graph

    folder, table = found
    if table == ITEM_TABLE:  # Its rows never came from the graph, so a match would be by chance.
        return
    if reason := tables_copied_into_graph(Bundle.open(folder, trust=["links"])).get(table):
        raise HotrowError(
            f"table {table} cannot be updated, because the graph has a copy of its rows that would "
            f"stay as it is: {reason}. Nothing was changed. Convert the retrained model and load "
            "it, or convert this one again with --no-table-copies"
        )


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
        source = HpsConfig.read(self.config_path).update_source
        if source.type != "kafka_message_queue":
            raise HotrowError(f"--kafka needs a Kafka update_source in {self.config_path}")
        check_not_refused(Path(self.table.folder))
        _check_graph_has_no_copy(Path(self.table.folder))
        delta, base = read_delta(folder, self.table.width), read_delta_base(folder)
        return publish(source, self.table, delta, self.timeout, base, force), source.brokers


def _read_items(bundle: Bundle, items: Items, catalogue: Log) -> Iterator[Arrays]:
    """A trained model's catalogue has raw columns, and a converted model's has its inputs."""
    if FEATURES in bundle.manifest.checksums:
        yield from encode_items(catalogue, Encoding.read(bundle.folder / FEATURES))
        return
    if catalogue.joins:
        raise HotrowError("--join is for the raw columns of a bundle from `hotrow train`")
    file = TensorColumns(catalogue.path)
    key = next(spec for spec in bundle.manifest.graph_inputs if spec.name == items.key)
    ids, first = read_item_ids(file, key), 0
    for columns in file.read(items.columns):
        count = count_rows(columns)
        yield columns | {items.key: ids[first : first + count]}
        first += count


def log_items(folder: Path, catalogue: Log, timeout: float, force: bool) -> LiveTable:
    """Log the file's items as one version, which is the last in the returned table's log."""
    bundle = Bundle.open(folder)
    if (items := bundle.manifest.items) is None:
        raise HotrowError(
            f"{folder} holds no catalogue; `hotrow convert --items` and `hotrow train --candidate` "
            "make bundles that do"
        )
    keys, rows = [], []
    for columns in _read_items(bundle, items, catalogue):
        keys.append(columns[items.key])
        rows.append(items.encode(columns))
    live = UpdateTarget.find(folder, ITEM_TABLE, timeout).open()
    live.update(Delta.of(np.concatenate(keys), np.concatenate(rows)), str(catalogue.path), force)
    return live
