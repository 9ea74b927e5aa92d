"""What a run will train: the user's choices, settled against the log or an earlier bundle."""

import dataclasses
import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from hotrow.bundle.bundle import TABLES
from hotrow.bundle.table_files import KEY_FILE, LOG_FILE, VECTOR_FILE
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.roles import Choices, Roles, assign_roles, keep_roles
from hotrow.features.encoding.schema import KeyType
from hotrow.features.readers.files import stamps_of
from hotrow.features.readers.log import Log
from hotrow.training.dataset import Dataset, fit_numbers
from hotrow.training.frozen import describe_frozen
from hotrow.training.history import History
from hotrow.training.settings import PRESETS, Settings

_FROZEN_FILES = (KEY_FILE, VECTOR_FILE, LOG_FILE)
_SHAPE = ("width", "linear_term", "fallback", "table_per_feature")
_OPEN_TO_EACH_RUN = ("max_epochs", "min_count", "batch_size", "regularisation", "seed")


@dataclass(frozen=True)
class Plan:
    roles: Roles
    settings: Settings
    time_column: str | None = None
    frozen: dict[str, Path] = field(default_factory=dict)
    """The folder of each frozen table."""
    earlier: History | None = None

    @classmethod
    def fresh(
        cls,
        log: Log,
        choices: Choices,
        settings: Settings,
        key_type: KeyType,
        frozen: Mapping[str, Path],
    ) -> Self:
        """`frozen` has a folder of vectors for some of the columns."""
        roles = assign_roles(log, choices, key_type)
        features = {describe_frozen(c, path, roles.encoding): path for c, path in frozen.items()}
        folders = {feature.table: path for feature, path in features.items()}
        return cls(roles, dataclasses.replace(settings, frozen=(*features,)), choices.time, folders)

    @classmethod
    def continued(
        cls,
        log: Log,
        choices: Choices,
        settings: Settings,
        named: Collection[str],
        key_type: KeyType,
        bundle: Path,
    ) -> Self:
        """A setting at its default is taken from the bundle, unless `named`. Its shape stays."""
        earlier, defaults = History.open(bundle), dataclasses.asdict(PRESETS["small"])
        asked = {
            n: v for n, v in dataclasses.asdict(settings).items() if v != defaults[n] or n in named
        }
        for name in _SHAPE:
            if asked.get(name, kept := getattr(earlier.settings, name)) != kept:
                raise HotrowError(
                    f"--from: found {name} {kept} in that model, expected {asked[name]} as asked"
                )
        if key_type not in ("int64", earlier.encoding.key_type):
            raise HotrowError(f"--from: found int64 keys in that model, expected {key_type}")
        own = {name: value for name, value in asked.items() if name in _OPEN_TO_EACH_RUN}
        settings = dataclasses.replace(earlier.settings, **own)
        folders = {feature.table: bundle / TABLES / feature.table for feature in settings.frozen}
        roles = keep_roles(log, choices, earlier.encoding)
        return cls(roles, settings, choices.time, folders, earlier)

    def fitted_to(self, dataset: Dataset) -> Self:
        """With the numbers standardised, unless an earlier model has settled how."""
        if self.earlier:
            return self
        encoding = fit_numbers(self.roles.encoding, dataset.known)
        return dataclasses.replace(self, roles=dataclasses.replace(self.roles, encoding=encoding))

    def digest(self, log: Log) -> str:
        """Equal for two runs if one may go on from the other's checkpoint."""
        origin = self.earlier and self.earlier.bundle.manifest.id
        frozen = (folder / name for folder in self.frozen.values() for name in _FROZEN_FILES)
        files = (log.fingerprint(), stamps_of(filter(Path.exists, frozen)))
        facts = (files, self.roles.encoding, self.settings, self.time_column, origin)
        return hashlib.sha256(repr(facts).encode()).hexdigest()
