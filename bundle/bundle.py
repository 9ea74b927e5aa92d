"""A bundle: a relocatable folder with everything needed to score. See docs/formats.md."""

import hashlib
import json
import os
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from hotrow.bundle.encoded_inputs import EncodedInput
from hotrow.bundle.file_names import (
    CALIBRATION,
    CONFIG,
    ENGINE,
    FEATURES,
    GRAPH,
    MANIFEST,
    METRICS,
    NEXT_ENGINE,
    PLAN,
    REPORT,
    SAMPLES,
    SERVING,
    TABLES,
    TEXT,
    TOKENIZER,
    TRAINING,
)
from hotrow.bundle.integrity import compute_table_digest, sha256_of
from hotrow.bundle.items import ITEM_TABLE, Items
from hotrow.bundle.releases import RELEASES, check_no_releases, read_releases, weights_folder
from hotrow.bundle.signature import Signature, TensorSpec
from hotrow.bundle.table_files import KEY_FILE, check_table_target, count_rows, rows_path
from hotrow.bundle.trust import Trust, check_links, granted, how_to_grant
from hotrow.common.atomic import check_replaceable, replacing_folder
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import ModelConfig, Name, read_config
from hotrow.hps_config.fields import Count

MAX_BATCH = 2**24
_OPTIONAL_SCORING_FILES = (FEATURES, TEXT, TOKENIZER, SAMPLES)
_OWN_NAMES = (
    *(MANIFEST, CONFIG, GRAPH, TABLES, RELEASES),
    *(FEATURES, METRICS, REPORT, TRAINING),
    *(TEXT, TOKENIZER, SAMPLES),
    *(PLAN, ENGINE, NEXT_ENGINE, CALIBRATION, SERVING),
)


class TableRecord(Document):
    name: Name
    rows: Count
    width: Count
    default_value: float
    rounded: bool = False
    """Whether its files hold narrower rows than the source model had."""
    copy_in_graph: str | None = None
    """What holds a copy of its rows from before they were rounded, if anything does."""


class Manifest(Signature):
    NEWEST_VERSION: ClassVar[int] = 3

    format_version: Literal[1, 2, 3]
    id: str
    model: Name
    tables: list[TableRecord]
    checksums: dict[str, str]
    """The SHA-256 of each file that decides the scores, by its path in the bundle."""
    table_digests: dict[str, str] | None = None
    """From version 3: each table's digest, by its name. Loading a table checks it."""
    items: Items | None = None
    """If the bundle holds its items' features, how they lie in the table `ITEM_TABLE`."""
    encoded_inputs: list[EncodedInput] = Field(default_factory=list)
    """If the graph takes keys that are made from `inputs`: all of the graph's inputs, in order."""

    @property
    def graph_inputs(self) -> Sequence[TensorSpec]:
        return self.encoded_inputs or self.inputs

    @model_validator(mode="after")
    def _check_items(self) -> Self:
        if self.items is None:
            return self
        if self.items.key not in [spec.name for spec in self.inputs]:
            raise ValueError(f"items.key: found {self.items.key!r}, expected one of the inputs")
        if (ITEM_TABLE, self.items.width) not in [(t.name, t.width) for t in self.tables]:
            raise ValueError(f"items: expected a table {ITEM_TABLE} of width {self.items.width}")
        return self


def _scoring_files(
    folder: Path, tables: list[TableRecord], present: Collection[str]
) -> dict[str, Path]:
    """The files that decide the scores. hps.json is left out, because users tune it."""
    names = [GRAPH, *(name for name in _OPTIONAL_SCORING_FILES if name in present)]
    for table in (f"{TABLES}/{each.name}" for each in tables):
        names += [f"{table}/{KEY_FILE}", f"{table}/{rows_path(folder / table).name}"]
    return {name: folder / name for name in names}


def check_bundle_target(
    folder: Path, elsewhere: Sequence[Path] = (), *, discard_updates: bool = False
) -> None:
    """Fail if writing a bundle to `folder` would lose something.

    That may be one of the paths `elsewhere`, a file that is not ours, or live updates.
    """
    for path in elsewhere:
        if path.resolve().is_relative_to(folder.resolve()):
            raise HotrowError(
                f"{path}: expected a path outside {folder}, because that will be replaced"
            )
    try:
        tables = [table.name for table in Manifest.read(folder / MANIFEST).tables]
    except HotrowError:
        # This is not a bundle, even if it has another tool's manifest.json, so it must be empty.
        check_replaceable(folder, ())
        return
    check_replaceable(folder, _OWN_NAMES)
    check_replaceable(folder / TABLES, tables)
    for table in tables:
        check_table_target(folder / TABLES / table, discard_updates)
    if not discard_updates:
        check_no_releases(folder)


def writing_bundle(
    folder: Path, elsewhere: Sequence[Path] = (), *, discard_updates: bool = False
) -> AbstractContextManager[Path]:
    """Yield an empty folder, which replaces the bundle in `folder` if the block succeeds."""

    def check() -> None:
        check_bundle_target(folder, elsewhere, discard_updates=discard_updates)

    return replacing_folder(folder, _OWN_NAMES, check)


def write_manifest(
    folder: Path,
    model: str,
    signature: Signature,
    tables: list[TableRecord],
    items: Items | None = None,
    encoded_inputs: Sequence[EncodedInput] = (),
) -> None:
    """Describe the files that are in `folder`. This is the last step of writing a bundle."""
    files = _scoring_files(folder, tables, [path.name for path in folder.iterdir()])
    with ThreadPoolExecutor() as pool:
        sums = pool.map(sha256_of, files.values())
        found = pool.map(lambda t: compute_table_digest(folder / TABLES / t.name, t.width), tables)
        checksums = dict(zip(files, sums, strict=True))
        digests = {table.name: digest for table, digest in zip(tables, found, strict=True)}
    contents = json.dumps([checksums, [table.default_value for table in tables]], sort_keys=True)
    Manifest(
        format_version=3,
        id=hashlib.sha256(contents.encode()).hexdigest()[:32],
        model=model,
        tables=tables,
        checksums=checksums,
        table_digests=digests,
        items=items,
        encoded_inputs=list(encoded_inputs),
        **{field: getattr(signature, field) for field in Signature.model_fields},
    ).write(folder / MANIFEST)


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    config: ModelConfig
    trust: frozenset[Trust] = frozenset()
    stores: Sequence[str] = ()
    """The sections of its hps.json that name Redis, RocksDB or Kafka."""
    weights: str = ""
    """The SHA-256 of the released graph that was the latest when it was opened, or "" if none."""
    draft: Path | None = None
    """If `weights` have yet to be released, the folder in which they are being prepared."""

    @classmethod
    def open(cls, folder: str | os.PathLike[str], trust: Collection[Trust] = ()) -> Self:
        """Check that the parts are there and agree in size. Tables are checked when they load."""
        path = Path(folder).absolute()
        if not (path / MANIFEST).is_file():
            raise HotrowError(
                f"{folder}: found no {MANIFEST}, so this is not a bundle; `hotrow train` and "
                "`hotrow convert` write one"
            )
        if "links" not in (trusted := granted().union(trust)):
            check_links(path)
        manifest, config = Manifest.read(path / MANIFEST), read_config(path / CONFIG)
        model = config.model_named(manifest.model, path / CONFIG)
        bundle = cls(path, manifest, model, trusted, config.stores_of(model)).with_latest_weights()
        bundle._check_parts()
        return bundle

    def with_latest_weights(self) -> Self:
        return replace(self, weights=read_releases(self.folder).latest.weights, draft=None)

    def with_draft(self, folder: Path) -> Self:
        """The bundle as it would be if the graph in `folder` were released."""
        return replace(self, weights=sha256_of(folder / GRAPH), draft=folder)

    @property
    def weights_folder(self) -> Path:
        """The folder with the graph, and with the other files that suit only its weights."""
        return self.draft or weights_folder(self.folder, self.weights) or self.folder

    @property
    def graph_path(self) -> Path:
        return self.weights_folder / GRAPH

    @property
    def graph_checksum(self) -> str:
        return self.weights or self.manifest.checksums.get(GRAPH, "")

    @property
    def id_with_weights(self) -> str:
        """Unlike the manifest's id, this changes when other weights are released."""
        return f"{self.manifest.id}+{self.weights[:16]}" if self.weights else self.manifest.id

    def check_stores_allowed(self) -> None:
        """Call this before opening the tables, because that starts the store process."""
        if self.stores and "stores" not in self.trust:
            raise HotrowError(
                f"{self.folder / CONFIG}: found an outside store in {' and '.join(self.stores)}, "
                f"which a bundle may use only when asked to; {how_to_grant('stores')}"
            )

    def _check_parts(self) -> None:
        if not self.graph_path.is_file():
            raise HotrowError(f"{self.graph_path}: the bundle's graph is missing")
        tables, config = self.manifest.tables, self.config
        if config.max_batch_size > MAX_BATCH:
            raise HotrowError(
                f"{self.folder / CONFIG}: max_batch_size: found {config.max_batch_size}, "
                f"expected at most {MAX_BATCH}"
            )
        defaults = [config.default_value(i) for i in range(len(config.sparse_files))]
        for key, found, expected in (
            ("sparse_files", config.sparse_files, [f"{TABLES}/{t.name}" for t in tables]),
            (
                "embedding_vecsize_per_table",
                config.embedding_vecsize_per_table,
                [t.width for t in tables],
            ),
            (
                "default_value_for_each_table",
                np.array(defaults, np.float32).tolist(),
                [t.default_value for t in tables],
            ),
        ):
            if found != expected:
                raise HotrowError(
                    f"{self.folder / CONFIG}: {key}: found {found}, "
                    f"expected {expected} as in {MANIFEST}"
                )
        for table_id, table in enumerate(tables):
            folder = self.table_folder(table_id)
            if (rows := count_rows(folder, table.width)) != table.rows:
                raise HotrowError(f"{folder}: found {rows} rows, expected {table.rows}")

    def table_folder(self, table_id: int) -> Path:
        return self.folder / TABLES / self.manifest.tables[table_id].name

    def verify_checksums(self) -> int:
        """Check every file that decides the scores, and return how many there are."""
        recorded = self.manifest.checksums
        files = _scoring_files(self.folder, self.manifest.tables, recorded)
        checksums = {path: recorded.get(name) for name, path in files.items()}
        checksums[self.graph_path] = self.graph_checksum
        for path, expected in checksums.items():
            found = sha256_of(path) if path.is_file() else "no file"
            if found != expected:
                raise HotrowError(
                    f"{path}: changed since the bundle was written: found checksum {found}, "
                    f"expected {expected}"
                )
        return len(checksums)
