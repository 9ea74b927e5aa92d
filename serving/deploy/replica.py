"""Prepares the folder that one container serves, out of a bundle that others may share.

entrypoint.sh runs this. The folder holds links, so that the container's own engine can go beside
them. `--state` names a volume that belongs to this replica alone.
"""

import argparse
import hashlib
import shutil
import sys
from pathlib import Path

from hotrow.bundle.bundle import Manifest
from hotrow.bundle.file_names import CONFIG, ENGINE, MANIFEST, PLAN, SERVING, TABLES
from hotrow.bundle.releases import RELEASES, RELEASES_FILE
from hotrow.common.atomic import replacing_folder
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import HpsConfig

_SETTINGS = (CONFIG, SERVING)
_COPY_ATTEMPTS = 3


def _version_name(bundle: Path) -> str:
    """A name that changes with the bundle's rows or weights, and not with its settings."""
    changing = [*sorted(bundle.glob(f"{TABLES}/*/updates.log")), bundle / RELEASES / RELEASES_FILE]
    found = [(path.stat().st_size, path.stat().st_mtime_ns) for path in changing if path.exists()]
    identity = repr([Manifest.read(bundle / MANIFEST).id, found])
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _copy(bundle: Path, target: Path) -> bool:
    """Return whether the bundle stayed at one version meanwhile. If not, nothing is kept."""
    try:
        with replacing_folder(target, ()) as draft:
            for entry in bundle.iterdir():
                if entry.name in (TABLES, RELEASES):
                    shutil.copytree(entry, draft / entry.name)
                elif entry.is_file() and entry.name not in (*_SETTINGS, PLAN, ENGINE):
                    shutil.copy2(entry, draft)
            if _version_name(bundle) != target.name:
                raise OSError
    except OSError:
        if _version_name(bundle) == target.name:
            raise
        return False
    return True


def _own_copy(bundle: Path, copies: Path) -> Path:
    """A copy outlasts restarts, with what Kafka has added to it, until the bundle changes."""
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
        f"{bundle} keeps changing while it is copied; send frequent updates through Kafka, or "
        "serve it from a shared volume"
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
