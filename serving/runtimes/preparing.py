"""Preparing newly released dense weights for a model that is running, away from its requests."""

import contextlib
import dataclasses
import json
import os
import shutil
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.integrity import sha256_of
from hotrow.bundle.releases import RELEASES_FILE, read_releases, releases_folder
from hotrow.common.errors import HotrowError
from hotrow.serving.runtimes.program import Program

_POLL_SECONDS = 0.02


class Preparer(Protocol):
    def prepare(self, bundle: Bundle, /) -> None:
        """Make the bundle's weights available to the model, in place of the last ones prepared."""

    def give_up(self, weights: str, reason: str, /) -> None: ...


class WeightsWatcher:
    """A thread that hands each newly released set of weights to a preparer.

    If several are released while it is busy, it skips to the latest. It ends with its owner.
    """

    def __init__(self, bundle: Bundle, preparer: Preparer) -> None:
        self._stopping = threading.Event()
        arguments = bundle, weakref.ref(preparer), self._stopping
        self._thread = threading.Thread(None, _watch, "hotrow-weights", arguments, daemon=True)
        if bundle.draft is None:
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()


def _watch(bundle: Bundle, owner: weakref.ref[Preparer], stopping: threading.Event) -> None:
    path, seen = releases_folder(bundle.folder) / RELEASES_FILE, None
    while owner() is not None and not stopping.wait(_POLL_SECONDS):
        # The model itself reports a list that cannot be read.
        with contextlib.suppress(OSError, HotrowError):
            status = path.stat()
            if seen == (stamp := (status.st_ino, status.st_size, status.st_mtime_ns)):
                continue
            releases = read_releases(bundle.folder)
            weights = releases.latest.weights
            if releases.bundle_id == bundle.manifest.id and weights != bundle.weights:
                released = dataclasses.replace(bundle, weights=weights)
                _hand_over(released, owner())
                bundle = released
            seen = stamp


def check_released_graph(bundle: Bundle) -> None:
    if bundle.weights and sha256_of(bundle.graph_path) != bundle.weights:
        raise HotrowError(
            f"{bundle.graph_path}: the file does not match its checksum; restore it, or roll back"
        )


def _hand_over(bundle: Bundle, preparer: Preparer | None) -> None:
    if preparer is None:
        return
    try:
        check_released_graph(bundle)
        preparer.prepare(bundle)
    except Exception as error:  # Whatever the cause, the model must learn that it waits in vain.
        preparer.give_up(bundle.weights, str(error) or repr(error))


def _structure(description: dict[str, Any]) -> str:
    return json.dumps(description | {"weights_id": ""})


class ProgramPreparer:
    """Writes the weights of a program into `folder`, where the native executor looks for them.

    serving/backend/executor/weights.cpp reads the files.
    """

    def __init__(
        self,
        bundle: Bundle,
        description: dict[str, Any],
        make_program: Callable[[Bundle], Program],
        folder: Path,
    ) -> None:
        self.failure = ""
        """Why the latest weights need a reload, if they do."""
        self.changed_program: Program | None = None
        """The program that such a reload needs, if the weights have made it differ."""
        self._structure, self._make_program = _structure(description), make_program
        self.folder, self._has_folder = folder, folder.is_dir()
        weakref.finalize(self, _remove_own_folder, folder, os.getpid())
        loaded = dataclasses.replace(bundle, weights=description["weights_id"])
        self._watcher = WeightsWatcher(loaded, self)

    def close(self) -> None:
        self._watcher.stop()

    def prepare(self, bundle: Bundle) -> None:
        program = self._make_program(bundle)
        if _structure(program.description) != self._structure:
            self.changed_program = program
            raise HotrowError("its weights change a constant that is part of the compiled code")
        self._publish(bundle.weights, program.write_weights)
        self.failure, self.changed_program = "", None

    def give_up(self, weights: str, reason: str) -> None:
        self.failure = reason
        self._publish(weights, lambda draft: (draft / "failure.txt").write_text(reason, "utf-8"))

    def _publish(self, weights: str, write: Callable[[Path], object]) -> None:
        """Folders come and go by renaming, so that the executor never sees a part of one."""
        if not self._has_folder:
            self.folder.mkdir(mode=0o700)
            self._has_folder = True
        draft = self.folder / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        for earlier in self.folder.glob("weights-*"):
            shutil.rmtree(earlier.rename(draft))
        draft.mkdir()
        write(draft)
        draft.rename(self.folder / f"weights-{weights}")


def _remove_own_folder(folder: Path, process: int) -> None:
    if os.getpid() == process:  # A forked child has its parent's objects, but not its folders.
        shutil.rmtree(folder, ignore_errors=True)
