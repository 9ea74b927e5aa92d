"""A bundle: a relocatable folder with everything needed to score. See docs/formats.md."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, Self

import numpy as np

from hotrow.common.atomic import check_replaceable, replacing_folder
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import Count, ModelConfig, Name, read_config
from hotrow.hps_config.document import Document
from hotrow.hps_config.signature import Signature
from hotrow.hps_config.table import KEY_FILE, VECTOR_FILE, count_rows

MANIFEST, CONFIG, GRAPH, TABLES = "manifest.json", "hps.json", "model.onnx", "tables"
FEATURES, METRICS, PLAN, ENGINE = "features.json", "metrics.json", "model.plan", "engine.json"
_OWN_NAMES = (MANIFEST, CONFIG, GRAPH, TABLES, FEATURES, METRICS, PLAN, ENGINE)


class TableRecord(Document):
    name: Name
    rows: Count
    width: Count
    default_value: float


class Manifest(Signature):
    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1]
    id: str
    model: Name
    tables: list[TableRecord]
    checksums: dict[str, str]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _scoring_files(folder: Path, tables: list[TableRecord], has_features: bool) -> dict[str, Path]:
    """The files that decide the scores. hps.json is left out, because users tune it."""
    names = [GRAPH, *([FEATURES] if has_features else [])]
    names += [f"{TABLES}/{t.name}/{file}" for t in tables for file in (KEY_FILE, VECTOR_FILE)]
    return {name: folder / name for name in names}


def check_bundle_target(folder: Path, elsewhere: Sequence[Path] = ()) -> None:
    """Fail if writing a bundle here would lose something, such as one of the files `elsewhere`."""
    for path in elsewhere:
        if path.resolve().is_relative_to(folder.resolve()):
            raise HotrowError(f"{path}: expected a path outside {folder}, which will be replaced")
    check_replaceable(folder, _OWN_NAMES if (folder / MANIFEST).exists() else ())


def writing_bundle(folder: Path, elsewhere: Sequence[Path] = ()) -> AbstractContextManager[Path]:
    check_bundle_target(folder, elsewhere)
    return replacing_folder(folder, _OWN_NAMES)


def write_manifest(
    folder: Path, model: str, signature: Signature, tables: list[TableRecord]
) -> None:
    files = _scoring_files(folder, tables, (folder / FEATURES).exists())
    checksums = {name: sha256_of(path) for name, path in files.items()}
    contents = json.dumps([checksums, [table.default_value for table in tables]], sort_keys=True)
    Manifest(
        format_version=1,
        id=hashlib.sha256(contents.encode()).hexdigest()[:32],
        model=model,
        inputs=signature.inputs,
        outputs=signature.outputs,
        tables=tables,
        checksums=checksums,
    ).write(folder / MANIFEST)


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    config: ModelConfig

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        """Check that the parts are there and agree in size. Reads no table."""
        path = Path(folder).absolute()
        if not (path / MANIFEST).is_file():
            raise HotrowError(
                f"{folder}: found no {MANIFEST}, expected a bundle from `hotrow train` or "
                "`hotrow convert`"
            )
        manifest = Manifest.read(path / MANIFEST)
        models = {entry.model: entry for entry in read_config(path / CONFIG).models}
        if manifest.model not in models:
            raise HotrowError(
                f"{path / CONFIG}: found models {list(models)}, expected {manifest.model!r}"
            )
        bundle = cls(path, manifest, models[manifest.model])
        bundle._check_parts()
        return bundle

    def _check_parts(self) -> None:
        if not (self.folder / GRAPH).is_file():
            raise HotrowError(f"{self.folder / GRAPH}: the bundle's graph is missing")
        tables, config = self.manifest.tables, self.config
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
        """Read every file that decides the scores. Returns how many there are."""
        recorded = self.manifest.checksums
        files = _scoring_files(self.folder, self.manifest.tables, FEATURES in recorded)
        for name, path in files.items():
            found = sha256_of(path) if path.is_file() else "no file"
            if found != recorded.get(name):
                raise HotrowError(
                    f"{path}: changed since the bundle was written: found checksum {found}, "
                    f"expected {recorded.get(name)}"
                )
        return len(files)
