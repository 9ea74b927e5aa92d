"""training.npz: what a bundle needs beside its tables for training to go on from it."""

import dataclasses
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from hotrow.bundle.bundle import TRAINING, Bundle
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import Encoding, encoding_of
from hotrow.plugin.updates.stored_table import StoredTable
from hotrow.training.settings import Settings
from hotrow.training.tables import Floats, Tables
from hotrow.training.vocabulary import Group, Vocabulary, linear_table, slot_groups

_VERSION = 1


def table_parts(settings: Settings, group: str) -> dict[str, slice]:
    """The tables that a group's rows are served from, and the columns that each holds."""
    linear = {linear_table(group): slice(settings.width, None)} if settings.linear_term else {}
    return {group: slice(settings.width)} | linear


def write_history(
    path: Path, tables: Tables, vocabulary: Vocabulary, weights: Floats, deep_share: float
) -> None:
    facts = {"settings": dataclasses.asdict(tables.settings), "deep_share": deep_share}
    arrays: dict[str, Any] = {"weights": weights, "strictness": tables.strictness}
    for number, (group, rows) in enumerate(zip(vocabulary.groups, vocabulary.rows, strict=True)):
        by_row = {"keys": group.keys, "counts": group.counts, "squares": tables.squares[rows]}
        arrays |= {f"{name}_{number}": array for name, array in by_row.items()}
    np.savez(path, allow_pickle=False, format_version=_VERSION, facts=json.dumps(facts), **arrays)


@dataclass(frozen=True)
class History:
    """A trained bundle. Its tables have the last word on rows, which updates may have changed."""

    bundle: Bundle
    encoding: Encoding
    settings: Settings
    weights: Floats
    deep_share: float

    @classmethod
    def open(cls, folder: Path) -> Self:
        bundle, path = Bundle.open(folder), folder / TRAINING
        if not path.is_file() or (encoding := encoding_of(bundle)) is None:
            raise HotrowError(
                f"{folder}: found no {TRAINING}, expected a bundle that this version of "
                "`hotrow train` wrote; train once without --from"
            )
        try:
            with np.load(path) as saved:
                if (version := int(saved["format_version"])) > _VERSION:
                    raise ValueError(f"it is of version {version}; upgrade hotrow")
                facts, weights = json.loads(str(saved["facts"])), saved["weights"]
            settings = TypeAdapter(Settings).validate_python(facts["settings"])
            return cls(bundle, encoding, settings, weights, facts["deep_share"])
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise HotrowError(f"{path}: cannot read: {error}") from None

    @property
    def trained_tables(self) -> list[str]:
        frozen = {feature.table for feature in self.settings.frozen}
        return sorted({table.name for table in self.bundle.manifest.tables} - frozen)

    def _table(self, name: str) -> StoredTable:
        for number, table in enumerate(self.bundle.manifest.tables):
            if table.name == name:
                return StoredTable.open(self.bundle.table_folder(number), table.width)
        raise HotrowError(f"{self.bundle.folder}: found no table {name}, expected it by {TRAINING}")

    def vocabulary(self) -> Vocabulary:
        groups, slots = [], slot_groups(self.encoding, self.settings.table_per_feature)
        with np.load(self.bundle.folder / TRAINING) as saved:
            for number, name in enumerate(slots):
                served = [self._table(part).keys for part in table_parts(self.settings, name)]
                keys = np.unique(np.concatenate(served))
                # A key that an update added counts as seen once.
                counts, trained = np.ones(len(keys), np.int64), saved[f"keys_{number}"]
                kept = np.isin(trained, keys)
                counts[np.searchsorted(keys, trained[kept])] = saved[f"counts_{number}"][kept]
                groups.append(Group(name, slots[name], keys, counts))
        return Vocabulary(groups)

    def fill(self, tables: Tables, vocabulary: Vocabulary) -> None:
        """Set the rows to what the bundle serves, which is zeros for an id that is new."""
        tables.values[:] = 0
        with np.load(self.bundle.folder / TRAINING) as saved:
            tables.strictness[:] = saved["strictness"]
            for number, group in enumerate(vocabulary.groups):
                tables.squares[vocabulary.find(number, saved[f"keys_{number}"])] = saved[
                    f"squares_{number}"
                ]
                for name, columns in table_parts(self.settings, group.name).items():
                    for keys, values in self._table(name).chunks():
                        tables.values[vocabulary.find(number, keys), columns] = values
