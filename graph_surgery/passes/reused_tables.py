"""Gives a new graph the tables of an existing bundle, for `convert --tables-from`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import onnx_graphsurgeon as gs

from hotrow.bundle.bundle import Bundle, TableRecord
from hotrow.bundle.file_names import CONFIG, TABLES
from hotrow.bundle.integrity import check_table
from hotrow.bundle.items import ITEM_TABLE, Items
from hotrow.common.errors import HotrowError, warn
from hotrow.graph_surgery.analysis.key_paths import KeyReading, is_behind_vocabulary, key_readings
from hotrow.graph_surgery.importers.hps_graph import HpsImport
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph
from hotrow.graph_surgery.passes.found_table import UNKNOWN_MARK, FoundTable
from hotrow.hps_config.config import read_config


@dataclass(frozen=True)
class ReusedTables:
    bundle: Bundle
    _readings: dict[int, KeyReading]

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        return cls(bundle, key_readings(import_graph(read_bundle_graph(bundle))))

    @property
    def ids(self) -> dict[str, int]:
        return {table.name: at for at, table in enumerate(self.bundle.manifest.tables)}

    @property
    def note(self) -> str:
        return f"shared with {self.bundle.folder}"

    def folder(self, name: str) -> Path:
        return self.bundle.table_folder(self.ids[name])

    def record(self, name: str) -> TableRecord:
        return self.bundle.manifest.tables[self.ids[name]]

    def reading(self, name: str) -> KeyReading:
        return self._readings.get(self.ids[name], KeyReading())

    def attach(self, parts: list[FoundTable], name: str) -> FoundTable:
        """`parts` are what one constant has become. The model's own rows are not read."""
        table, record, reading = parts[0], self.record(name), self.reading(name)
        subject = f"table {name} cannot come from {self.bundle.folder}"
        if table.width != record.width:
            raise HotrowError(f"{subject}: found width {table.width}, expected {record.width}")
        has_vocabulary = any(is_behind_vocabulary(use.indices) for use in table.uses)
        if reading.may_be_ids and (len(parts) > 1 or (has_vocabulary and not table.vocabulary)):
            raise HotrowError(
                f"{subject}: its keys are ids, and this model turns ids into row numbers in a way "
                "that cannot be undone; export it with the whole table"
            )
        if table.vocabulary and record.default_value not in (UNKNOWN_MARK, table.default_value):
            raise HotrowError(f"{subject}: the model has another row for unknown ids")
        if record.default_value == UNKNOWN_MARK and not table.vocabulary:
            raise HotrowError(f"{subject}: the model lacks its vocabulary's row for unknown ids")
        table.name, table.default_value = name, record.default_value
        table.folder, table.is_linked = self.folder(name), True
        table.chosen_offset = reading.negative_offset
        table.notes.append(self.note)
        return table

    def items_for(self, graph: gs.Graph) -> Items | None:
        """The bundle's catalogue, if the graph reads any of its columns."""
        if (items := self.bundle.manifest.items) is None:
            return None
        inputs, columns = {t.name for t in graph.inputs}, {c.name for c in items.columns}
        if not inputs & columns:
            return None
        if lacking := (columns | {items.key}) - inputs:
            raise HotrowError(
                f"the model lacks the input {min(lacking)} of the catalogue in "
                f"{self.bundle.folder}; give it a catalogue of its own with --items"
            )
        return items

    def check_linked(self, linked: list[str], found: list[FoundTable]) -> None:
        """Damaged rows would otherwise pass into the new bundle, under valid checksums."""
        own = ", ".join(table.name for table in found if not table.is_linked)
        remedy = f"name one that was renamed as --table NAME={self.bundle.folder / TABLES}/TABLE"
        if not linked:
            raise HotrowError(
                f"--tables-from: the model has none of the tables {', '.join(self.ids)}; {remedy}"
            )
        if own and (unused := [name for name in self.ids if name not in (*linked, ITEM_TABLE)]):
            warn(f"the model has its own rows of {own}, and no table {', '.join(unused)}; {remedy}")
        for name in linked:
            check_table(self.folder(name), self.record(name).width)

    def settings(self, tables: list[FoundTable]) -> HpsImport:
        """A server shares a table between two models only if they configure it alike."""
        path = self.bundle.folder / CONFIG
        ids = {table.weights.name: self.ids[table.name] for table in tables if table.is_linked}
        ids |= {name: at for name, at in self.ids.items() if name == ITEM_TABLE}
        return HpsImport(path, read_config(path).located(path), self.bundle.config, ids)
