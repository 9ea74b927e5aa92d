"""`releases/releases.json`: the versions that change more than one part of a bundle at once.

Each table has its own log and its own version numbers. A release names a version of every table
and one set of dense weights. An update of one table needs no release: it adds one to the version
of the release before it. plugin/core/updates/release_list.h reads the same file.
"""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hotrow.bundle.file_names import MANIFEST
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError

RELEASES, RELEASES_FILE = "releases", "releases.json"
# A server's status has room for 34 bits of a version.
_Version = Annotated[int, Field(ge=0, lt=2**34)]


class ReleasedTable(Document):
    version: _Version
    lineage: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    """That of the log in which `version` counts."""
    header: Annotated[str, Field(pattern="^([0-9a-f]{96})?$")] = ""
    """If the release changes the table: the header of its record in the log, in hexadecimal."""


class KafkaPosition(Document):
    """The last release that came through Kafka. plugin/stores/release_topic.py explains it."""

    number: _Version = 0
    """How many have come that way."""
    digest: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] = "0" * 64
    offset: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """That of the message after its last."""


class Release(Document):
    version: _Version
    time: str = ""
    source: str = ""
    weights: Annotated[str, Field(pattern="^([0-9a-f]{64})?$")] = ""
    """The SHA-256 of the released graph, or "" for the graph that the bundle was written with."""
    tables: dict[str, ReleasedTable] = Field(default_factory=dict)
    """By the names of their folders. A table that is left out is at version 0."""
    kafka: KafkaPosition = KafkaPosition()

    def version_of(self, table: str) -> int:
        return self.tables[table].version if table in self.tables else 0

    def changes(self, table: str) -> bool:
        return table in self.tables and bool(self.tables[table].header)


class Releases(Document):
    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1]
    bundle_id: str
    releases: Annotated[list[Release], Field(min_length=1)]
    """The most recent ones, oldest first. Version 0 is among them until it is too old."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        versions = [release.version for release in self.releases]
        if versions != sorted(set(versions)):
            raise ValueError(f"releases: found the versions {versions}, expected rising ones")
        return self

    @property
    def latest(self) -> Release:
        return self.releases[-1]


def real_folder(bundle_folder: Path) -> Path:
    """A server reads a bundle through links, which may be older than the first release."""
    return (bundle_folder / MANIFEST).resolve().parent


def releases_folder(bundle_folder: Path) -> Path:
    return real_folder(bundle_folder) / RELEASES


def read_releases(bundle_folder: Path) -> Releases:
    """A bundle that has had no release is at version 0, and has no `bundle_id` here."""
    path = releases_folder(bundle_folder) / RELEASES_FILE
    if not path.exists():
        return Releases(format_version=1, bundle_id="", releases=[Release(version=0)])
    return Releases.read(path)


def weights_folder(bundle_folder: Path, weights: str) -> Path | None:
    """The folder with a released graph, or None for the bundle's own."""
    return releases_folder(bundle_folder) / weights if weights else None


def check_no_releases(bundle_folder: Path) -> None:
    if (bundle_folder / RELEASES / RELEASES_FILE).exists():
        raise HotrowError(
            f"{bundle_folder} holds {RELEASES}/, and replacing the bundle would delete them. "
            "Write to another folder, or pass --discard-updates (discard_updates=True in Python)"
        )
