"""Writing a bundle's `releases/`: the list of releases, and a folder for each set of weights."""

import contextlib
import re
import shutil
import stat
from collections.abc import Collection, Sequence
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import GRAPH
from hotrow.bundle.releases import RELEASES_FILE, Release, Releases, releases_folder
from hotrow.common.atomic import flush, replacing_file, set_permissions
from hotrow.plugin.updates.writer import KEPT_VERSIONS

# Servers that lag need the releases that they have yet to pass.
_LISTED_RELEASES = 32
_WEIGHTS_NAME = re.compile("[0-9a-f]{64}")


class ReleaseFolder:
    """The caller holds the lock of every table. All files get the owner and mode of the graph."""

    def __init__(self, bundle: Bundle) -> None:
        self.path, self._bundle_id = releases_folder(bundle.folder), bundle.manifest.id

    def has_weights(self, checksum: str) -> bool:
        return not checksum or (self.path / checksum / GRAPH).is_file()

    def add_weights(self, checksum: str, source: Path) -> None:
        """Nothing reads these files until a release names them."""
        self._make_folder(self.path)
        self._make_folder(self.path / checksum)
        for file in source.iterdir():
            with replacing_file(self.path / checksum / file.name) as draft:
                shutil.copyfile(file, draft)
                self._adopt(draft)

    def commit(self, releases: Sequence[Release]) -> None:
        """Rename the new list into place, and then delete the weights that are too old to keep."""
        listed = list(releases[-_LISTED_RELEASES:])
        document = Releases(format_version=1, bundle_id=self._bundle_id, releases=listed)
        self._make_folder(self.path)
        with replacing_file(self.path / RELEASES_FILE) as draft:
            draft.write_text(document.model_dump_json(exclude_defaults=True) + "\n", "utf-8")
            self._adopt(draft)
        flush(self.path)
        newest_first = list(dict.fromkeys(release.weights for release in reversed(listed)))
        self.remove_weights_but(newest_first[: KEPT_VERSIONS + 1])

    def remove_weights_but(self, kept: Collection[str]) -> None:
        for folder in self.path.glob("*"):
            if _WEIGHTS_NAME.fullmatch(folder.name) and folder.name not in kept:
                with contextlib.suppress(OSError):
                    # Without its graph, what a kill leaves of the folder is not rolled back to.
                    (folder / GRAPH).unlink(missing_ok=True)
                    shutil.rmtree(folder)

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            folder.mkdir()
            bundle = self.path.parent.stat()
            set_permissions(folder, bundle, stat.S_IMODE(bundle.st_mode) | stat.S_IRWXU)
        flush(folder.parent)

    def _adopt(self, file: Path) -> None:
        graph = (self.path.parent / GRAPH).stat()
        set_permissions(file, graph, (graph.st_mode & 0o666) | stat.S_IWUSR)
