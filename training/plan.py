"""Decides what a run trains, from the user's options and the log or the bundle in `--from`."""

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from hotrow.bundle.file_names import TABLES
from hotrow.bundle.table_files import KEY_FILE, LOG_FILE, NARROW_FILE, VECTOR_FILE
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.roles import Roles, SchemaOverrides, assign_roles, keep_roles
from hotrow.features.encoding.schema import KeyType
from hotrow.features.readers.files import file_stamps
from hotrow.features.readers.log import Log
from hotrow.training.catalogue import with_sides
from hotrow.training.dataset import Dataset, fit_numbers
from hotrow.training.frozen import describe_frozen
from hotrow.training.settings import SHAPE_SETTINGS, Settings
from hotrow.training.trained_bundle import TrainedBundle

_FROZEN_FILES = (KEY_FILE, VECTOR_FILE, NARROW_FILE, LOG_FILE)


@dataclass(frozen=True)
class Plan:
    roles: Roles
    settings: Settings
    time_column: str | None = None
    frozen: dict[str, Path] = field(default_factory=dict)
    """The folder of each frozen table."""
    base: TrainedBundle | None = None
    """The bundle that `--from` continues."""
    trains_dense: bool = True
    """Otherwise only the rows are trained."""

    @classmethod
    def fresh(
        cls,
        log: Log,
        choices: SchemaOverrides,
        settings: Settings,
        key_type: KeyType,
        frozen: Mapping[str, Path],
    ) -> Self:
        """Plan a new model. `frozen` maps columns to folders of fixed vectors."""
        roles = assign_roles(log, choices, key_type)
        features = {describe_frozen(c, path, roles.encoding): path for c, path in frozen.items()}
        folders = {feature.table: path for feature, path in features.items()}
        settings = dataclasses.replace(settings, frozen=tuple(features))
        return cls(roles, settings, choices.time, folders)

    @classmethod
    def continued(
        cls,
        log: Log,
        choices: SchemaOverrides,
        asked: Mapping[str, Any],
        key_type: KeyType,
        bundle: Path,
        trains_dense: bool = False,
    ) -> Self:
        """The settings are the bundle's, except for those `asked`. Its shape cannot change."""
        base = TrainedBundle.open(bundle)
        settings = dataclasses.replace(base.settings, **asked)
        for name in SHAPE_SETTINGS:
            kept = getattr(base.settings, name)
            if getattr(settings, name) != kept:
                raise HotrowError(
                    f"--from: found {name} {kept} in that model, which cannot change to "
                    f"{asked[name]}"
                )
        if key_type not in ("int64", base.encoding.key_type):
            raise HotrowError(
                f"--from: that model has int64 keys, which cannot change to {key_type}"
            )
        folders = {feature.table: bundle / TABLES / feature.table for feature in settings.frozen}
        roles = keep_roles(log, choices, base.encoding)
        return cls(roles, settings, choices.time, folders, base, trains_dense)

    def ranking(self, log: Log, candidate: str | None) -> Self:
        """Divide the columns into sides, if there is a candidate or the continued model has one."""
        candidate = candidate or self.roles.encoding.candidate
        if candidate is None:
            return self
        encoding = with_sides(self.roles.encoding, log, candidate)
        return dataclasses.replace(self, roles=dataclasses.replace(self.roles, encoding=encoding))

    def fitted_to(self, dataset: Dataset) -> Self:
        """Fit the standardisation of the dense columns. A continued model keeps its own."""
        if self.base:
            return self
        encoding = fit_numbers(self.roles.encoding, dataset.known)
        return dataclasses.replace(self, roles=dataclasses.replace(self.roles, encoding=encoding))

    def digest(self, log: Log) -> str:
        """Two runs have the same digest if one may resume from the other's checkpoint."""
        tables = [folder / name for folder in self.frozen.values() for name in _FROZEN_FILES]
        base_id = None
        if self.base:
            base_id, folder = self.base.bundle.id_with_weights, self.base.bundle.folder
            base_id += " with dense weights" if self.trains_dense else ""
            tables += [folder / TABLES / name / LOG_FILE for name in self.base.trained_tables]
        files = (log.fingerprint(), file_stamps(filter(Path.exists, tables)))
        facts = (files, self.roles.encoding, self.settings, self.time_column, base_id)
        return hashlib.sha256(repr(facts).encode()).hexdigest()
