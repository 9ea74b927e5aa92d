"""Writes a bundle's `training.npz`, and reads the bundle back so that `--from` can continue it."""

import dataclasses
import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import FEATURES, TRAINING
from hotrow.bundle.items import ITEM_TABLE
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import Encoding
from hotrow.plugin.updates.log import TableLog
from hotrow.plugin.updates.stored_table import StoredTable
from hotrow.training.settings import Settings
from hotrow.training.tables import Floats, Tables
from hotrow.training.vocabulary import Group, Vocabulary, linear_table, slot_groups

_VERSION = 1
_DAMAGE = (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile)


def table_parts(settings: Settings, group: str) -> dict[str, slice]:
    """Map each table that serves a group's rows to the columns of those rows that it holds."""
    parts = {group: slice(settings.width)}
    if settings.linear_term:
        parts[linear_table(group)] = slice(settings.width, None)
    return parts


def table_snapshots(bundle: Bundle) -> dict[str, str]:
    """Map each table's name to the digest of its current rows, with its updates applied."""
    return {
        table.name: TableLog(bundle.table_folder(table_id), table.width).snapshot()
        for table_id, table in enumerate(bundle.manifest.tables)
    }


def write_training_state(
    path: Path, tables: Tables, vocabulary: Vocabulary, weights: Floats, deep_share: float
) -> None:
    facts = {"settings": dataclasses.asdict(tables.settings), "deep_share": deep_share}
    arrays: dict[str, Any] = {"weights": weights, "strictness": tables.penalty_factors}
    for number, (group, rows) in enumerate(zip(vocabulary.groups, vocabulary.rows, strict=True)):
        by_row = {"keys": group.keys, "counts": group.counts, "squares": tables.squares[rows]}
        arrays |= {f"{name}_{number}": array for name, array in by_row.items()}
    np.savez(path, allow_pickle=False, format_version=_VERSION, facts=json.dumps(facts), **arrays)


def _unreadable(path: Path, error: Exception) -> HotrowError:
    return HotrowError(f"{path}: cannot read: {error}")


def dense_training_state(bundle: Bundle) -> bytes | None:
    """The part of `training.npz` that goes with the bundle's weights, for a release to keep."""
    path, kept = bundle.weights_folder / TRAINING, io.BytesIO()
    if not path.is_file():
        return None
    try:
        with np.load(path) as saved:
            np.savez(kept, **{name: saved[name] for name in ("format_version", "facts", "weights")})
    except _DAMAGE as error:
        raise _unreadable(path, error) from None
    return kept.getvalue()


@dataclass(frozen=True)
class TrainedBundle:
    """A bundle from `hotrow train`. Its rows and weights are those of its latest version."""

    bundle: Bundle
    encoding: Encoding
    settings: Settings
    weights: Floats
    deep_share: float
    snapshots: dict[str, str]

    @classmethod
    def open(cls, folder: Path) -> Self:
        bundle = Bundle.open(folder)
        if not (folder / TRAINING).is_file() or FEATURES not in bundle.manifest.checksums:
            raise HotrowError(
                f"{folder}: found no {TRAINING}, so this bundle cannot be trained further; "
                "train once without --from"
            )
        if not (path := bundle.weights_folder / TRAINING).is_file():
            raise HotrowError(
                f"{folder}: its latest weights were not released from a bundle that `hotrow train` "
                "wrote, so they cannot be trained further; roll them back, or use another bundle"
            )
        # Damaged rows would otherwise pass into the new bundle, under new and valid checksums.
        bundle.verify_checksums()
        encoding = Encoding.read(bundle.folder / FEATURES)
        try:
            with np.load(path) as saved:
                if (version := int(saved["format_version"])) > _VERSION:
                    raise ValueError(f"it is of version {version}; upgrade hotrow")
                facts, weights = json.loads(str(saved["facts"])), saved["weights"]
            settings = TypeAdapter(Settings).validate_python(facts["settings"])
            deep_share = facts["deep_share"]
        except _DAMAGE as error:
            raise _unreadable(path, error) from None
        return cls(bundle, encoding, settings, weights, deep_share, table_snapshots(bundle))

    @property
    def trained_tables(self) -> list[str]:
        frozen = {feature.table for feature in self.settings.frozen}
        return sorted({table.name for table in self.bundle.manifest.tables} - frozen - {ITEM_TABLE})

    def _table(self, name: str) -> StoredTable:
        for number, table in enumerate(self.bundle.manifest.tables):
            if table.name == name:
                return StoredTable.open(self.bundle.table_folder(number), table.width)
        raise HotrowError(f"{self.bundle.folder}: table {name}, which {TRAINING} needs, is missing")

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
        """Set the rows to those that the bundle serves, which are zeros for a new id."""
        tables.values[:] = 0
        with np.load(self.bundle.folder / TRAINING) as saved:
            tables.penalty_factors[:] = saved["strictness"]
            for number, group in enumerate(vocabulary.groups):
                trained_rows = vocabulary.find(number, saved[f"keys_{number}"])
                tables.squares[trained_rows] = saved[f"squares_{number}"]
                for name, columns in table_parts(self.settings, group.name).items():
                    for keys, values in self._table(name).chunks():
                        tables.values[vocabulary.find(number, keys), columns] = values
