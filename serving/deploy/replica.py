"""Prepares the folder that one container serves, out of a bundle that others may share.

entrypoint.sh runs this. The folder holds links, so that the container's own engine can go beside
them. `--state` names a volume that belongs to this replica alone.
"""

import argparse
import hashlib
import shutil
import sys
from pathlib import Path

from hotrow.bundle.bundle import Bundle, Manifest
from hotrow.bundle.file_names import CONFIG, ENGINE, MANIFEST, PLAN, SERVING, TABLES
from hotrow.bundle.releases import RELEASES, RELEASES_FILE, read_releases
from hotrow.bundle.table_files import LOG_DRAFT_FILE, LOG_FILE
from hotrow.common.atomic import replacing_folder
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import HpsConfig
from hotrow.plugin.updates.live_model import LiveModel

_SETTINGS = (CONFIG, SERVING)
_COPY_ATTEMPTS, _UPDATE_ATTEMPTS = 3, 10


class _ChangedError(Exception):
    """The bundle has changed while it was copied."""


def _version_name(bundle: Path) -> str:
    """A name that changes with the bundle's rows or weights, unless Kafka brings a copy those too.

    It does not change with the bundle's settings.
    """
    opened = Bundle.open(bundle, ["links"])
    model, from_kafka = LiveModel(opened), -1
    while from_kafka != (from_kafka := read_releases(bundle).latest.kafka.number):
        other_versions = model.latest().number - from_kafka
    identity = repr([opened.manifest.id, (bundle / MANIFEST).stat().st_mtime_ns, other_versions])
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _copy_updates(bundle: Path, draft: Path) -> bool:
    """Copy the logs and releases, and return whether they stayed as they were meanwhile."""

    def stamps() -> dict[Path, tuple[int, int]]:
        paths = [
            *bundle.glob(f"{TABLES}/*/{LOG_FILE}"),
            *bundle.glob(f"{RELEASES}/{RELEASES_FILE}"),
        ]
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}

    before = stamps()
    try:
        shutil.rmtree(draft / RELEASES, ignore_errors=True)
        if (bundle / RELEASES).exists():
            shutil.copytree(bundle / RELEASES, draft / RELEASES)
        for log in bundle.glob(f"{TABLES}/*/{LOG_FILE}"):
            shutil.copy2(log, draft / log.relative_to(bundle))
    except OSError:
        if stamps() == before:
            raise
    return stamps() == before


def _copy(bundle: Path, target: Path) -> bool:
    """Return whether the copy is of one version, with that name. If not, nothing is kept."""
    try:
        with replacing_folder(target, ()) as draft:
            for entry in bundle.iterdir():
                if entry.name == TABLES:
                    logs = shutil.ignore_patterns(LOG_FILE, LOG_DRAFT_FILE)
                    shutil.copytree(entry, draft / TABLES, ignore=logs)
                elif entry.is_file() and entry.name not in (*_SETTINGS, PLAN, ENGINE):
                    shutil.copy2(entry, draft)
            # Releases may come more often than the tables' files can be copied, so these go last.
            is_whole = any(_copy_updates(bundle, draft) for _ in range(_UPDATE_ATTEMPTS))
            if not is_whole or _version_name(bundle) != target.name:
                raise _ChangedError
    except _ChangedError:
        return False
    except OSError:
        if _version_name(bundle) == target.name:
            raise
        return False
    return True


def _own_copy(bundle: Path, copies: Path) -> Path:
    """A copy outlasts restarts, with what Kafka has added to it, until `_version_name` changes."""
    for _ in range(_COPY_ATTEMPTS):
        target = copies / _version_name(bundle)
        if target.exists():
            return target
        if copies.exists():
            # The rename comes first, so that a kill cannot leave half of a copy under its name.
            shutil.rmtree(outdated := copies.with_suffix(".old"), ignore_errors=True)
            shutil.rmtree(copies.rename(outdated))
        copies.mkdir(parents=True)
        if _copy(bundle, target):
            return target
    raise HotrowError(
        f"{bundle} keeps changing while it is copied; update it less often and only with --kafka, "
        "or serve it from a shared volume"
    )


def _move_rocksdb(config_path: Path, folder: Path) -> None:
    """Only one process can write to a RocksDB, so each replica fills one from the tables' files.

    A database that is only read, or that holds rows of its own, stays where it is.
    """
    config = HpsConfig.read(config_path.resolve())
    rocks = config.persistent_db
    if rocks.type == "rocks_db" and rocks.initialize_after_startup and not rocks.read_only:
        own = rocks.model_copy(update={"path": str(folder)})
        config_path.unlink()
        config.model_copy(update={"persistent_db": own}).write(config_path)


def check_can_own_a_copy(bundle: Path) -> None:
    path = bundle / CONFIG
    config = HpsConfig.read(path)
    stores = config.stores_of(config.model_named(Manifest.read(bundle / MANIFEST).model, path))
    if "update_source" not in stores:
        raise HotrowError(
            f"{path} has no update_source, so updates would not reach replicas with volumes of "
            "their own; add Kafka to it, or use a shared volume"
        )
    if "volatile_db" in stores:
        raise HotrowError(
            f"{path} names Redis, which follows one update log, and replicas with volumes of their "
            "own have one each; use a shared volume"
        )


def prepare(bundle: Path, linked: Path, state: Path | None, copies_bundle: bool) -> None:
    Manifest.read(bundle / MANIFEST)
    entries = {entry.name: entry for entry in bundle.iterdir() if entry.name not in (PLAN, ENGINE)}
    if state and copies_bundle:
        check_can_own_a_copy(bundle)
        # The RocksDB goes in here too, because it holds the updates of this copy's logs.
        state /= "copy"
        entries.pop(RELEASES, None)
        entries |= {entry.name: entry for entry in _own_copy(bundle, state).iterdir()}
    for name, entry in entries.items():
        if not name.startswith("."):
            (linked / name).symlink_to(entry.absolute())
    if state:
        _move_rocksdb(linked / CONFIG, state.absolute() / "rocksdb")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("linked", type=Path)
    parser.add_argument("--state", type=Path)
    parser.add_argument("--copy", action="store_true", help="Serve a copy that is kept in --state.")
    given = parser.parse_args()
    try:
        prepare(given.bundle, given.linked, given.state, given.copy)
    except (HotrowError, OSError) as error:
        sys.exit(f"error: {error}")
