"""Adds, replaces and retires the models of a running Triton."""

import contextlib
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CONFIG
from hotrow.bundle.table_files import rows_path
from hotrow.bundle.trust import EVERYTHING
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import Table, open_model_tables
from hotrow.plugin.updates.live import refusing_updates
from hotrow.serving.runtimes.preparing import ProgramPreparer
from hotrow.serving.runtimes.trial import try_on_cpu
from hotrow.serving.triton.repository.deployment import Deployment
from hotrow.serving.triton.repository.layout import Repository
from hotrow.serving.triton.repository.programs import preparing_weights
from hotrow.serving.triton.server.engines import why_engine_is_outdated, with_latest_weights
from hotrow.serving.triton.server.live_updates import (
    DroppedUpdates,
    check_no_regression,
    dropped_updates,
    table_configs,
)
from hotrow.serving.triton.server.process import Triton

_POLL_SECONDS = 0.05
_RETIRE_SECONDS = 60
# What Triton puts before and after the message of an exception that fails a load.
_TRITONS_WRAPPING = re.compile(r"^load failed.*? state: Internal: (\w+Error: )?|\n\nAt:.*", re.S)


@dataclass(frozen=True)
class _Version:
    number: int
    deployment: Deployment
    fingerprint: object
    tables: list[Table]
    """The one host copy of each table, to which Triton's processes attach."""
    resources: contextlib.ExitStack
    """Closing it lets go of the tables and removes the version from the repository."""
    table_sources: list[_native.TableConfig]
    """Where its rows come from. For frozen tables, these are an earlier version's."""
    preparer: ProgramPreparer | None
    """In hotrow's backend, this gets newly released weights ready for the running model."""

    def updates_dropped_by(self, successor: Deployment) -> list[DroppedUpdates]:
        return dropped_updates(self.deployment, self.table_sources, successor)

    def check_unchanged(self) -> None:
        if _fingerprint(self.deployment) != self.fingerprint:
            raise HotrowError(
                f"{self.deployment.source}: its files have been overwritten since they were "
                "served; keep each version in a folder of its own"
            )


@dataclass(frozen=True)
class Loaded:
    number: int
    dropped: Sequence[DroppedUpdates] = ()


def _fingerprint(deployment: Deployment) -> object:
    """A value that changes when the deployment's files are overwritten."""
    if deployment.bundle:
        return Bundle.open(deployment.source, deployment.bundle.trust).manifest.id
    files = (rows_path(Path(folder)) for folder in deployment.model.sparse_files)
    return [file.stat().st_mtime_ns for file in files if file.exists()]


def _check_interchangeable(new: Deployment, old: Deployment) -> None:
    for side in ("inputs", "outputs"):
        found, expected = (
            sorted(f"{s.name} {s.dtype} {s.shape}" for s in getattr(each.signature, side))
            for each in (new, old)
        )
        if found != expected:
            raise HotrowError(
                f"{new.source}: found {side} {found}, expected {expected}, on which the clients of "
                f"{old.name} rely; load it under another --name, or unload {old.name} first"
            )


def _folders(tables: Sequence[_native.TableConfig]) -> set[Path]:
    return {Path(table.folder).resolve() for table in tables}


class Models:
    def __init__(self, repository: Repository, triton: Triton) -> None:
        self.repository, self._triton = repository, triton
        self._serving: dict[str, _Version] = {}
        self._replaced: dict[str, list[_Version]] = {}
        self._last_numbers: dict[str, int] = {}

    @property
    def deployments(self) -> dict[str, Deployment]:
        return {name: version.deployment for name, version in self._serving.items()}

    def tables_of(self, name: str) -> list[Table]:
        return self._current(name).tables

    def needs_reload(self, name: str) -> str:
        """Why the model cannot follow its updates without a reload, or nothing."""
        version = self._current(name)
        reasons = [
            why_engine_is_outdated(version.deployment),
            version.preparer.failure if version.preparer else "",
            *(table.needs_reload() for table in version.tables),
        ]
        return next(filter(None, reasons), "")

    def check_unchanged(self, name: str) -> None:
        """Fails unless loading the model again would serve what it serves now."""
        self._current(name).check_unchanged()

    def place(self, deployment: Deployment) -> None:
        """Put a model into the repository, for Triton to find when it starts."""
        self._serving[deployment.name] = self._prepare(deployment, None)

    def load(self, deployment: Deployment, discard_updates: bool = False) -> Loaded:
        """Returns once the new version serves. If it cannot, the old one goes on."""
        deployment.check_beside(self.deployments.values())
        if not (old := self._serving.get(deployment.name)):
            return Loaded(self._switch(deployment))
        _check_interchangeable(deployment, old.deployment)
        freezes = deployment.settings.freeze_sparse
        if deployment.model.freeze_sparse if freezes is None else freezes:
            deployment = deployment.with_tables_of(old.deployment)
        if not discard_updates:
            check_no_regression(old.updates_dropped_by(deployment), deployment)
        number = self._switch(deployment)
        self._replaced.setdefault(deployment.name, []).append(old)
        # They are looked for again, because an update may have arrived during the load.
        return Loaded(number, old.updates_dropped_by(deployment))

    def reload(self, name: str) -> int:
        """Serve the same model with new processes, and with the spare rows or engine that it needs.

        The version gets a new number, but a rollback passes over it.
        """
        current = self._current(name)
        current.check_unchanged()
        return self._switch(current.deployment)

    def rollback(self, name: str) -> Loaded:
        """Serve what the current version replaced, as a new version."""
        current = self._current(name)
        if not (earlier := self._replaced.get(name)):
            raise HotrowError(f"{name}: found no earlier version to go back to")
        earlier[-1].check_unchanged()
        wanted = earlier[-1].deployment
        if (frozen := wanted.frozen_tables) not in (None, current.deployment.tables_source):
            raise HotrowError(
                f"{name}: the earlier version had the tables of {frozen}, which are no longer "
                "loaded; load that, and then the earlier version with --freeze-sparse"
            )
        if wanted.bundle:
            wanted.bundle.verify_checksums()
        number = self._switch(wanted)
        earlier.pop()
        return Loaded(number, current.updates_dropped_by(wanted))

    def unload(self, name: str) -> None:
        """Returns once the requests that the model had accepted are answered."""
        version = self._current(name)
        self._triton.unload(name)
        del self._serving[name]
        self._replaced.pop(name, None)
        self._retire(version)
        self.repository.remove_model(name)

    def close(self) -> None:
        while self._serving:
            self._serving.popitem()[1].resources.close()

    def _current(self, name: str) -> _Version:
        if name not in self._serving:
            raise HotrowError(f"the server has no model {name!r}, only {sorted(self._serving)}")
        return self._serving[name]

    def _prepare(self, deployment: Deployment, old: _Version | None) -> _Version:
        deployment = with_latest_weights(deployment)
        name, settings = deployment.name, deployment.settings
        number = max(self._last_numbers.get(name, 0) + 1, settings.version)
        self._last_numbers[name] = number
        view, own = self.repository.view(name, number), table_configs(deployment)
        sources = old.table_sources if old and deployment.frozen_tables else own
        with contextlib.ExitStack() as resources:
            resources.callback(self.repository.remove_version, name, number)
            self.repository.add(deployment, number)
            tables = open_model_tables(view / CONFIG, deployment.model.model)
            resources.callback(tables.clear)
            for unused in _folders(own) - _folders(sources):
                reason = (
                    f"the model {name} was loaded with freeze_sparse, and serves the tables of "
                    f"{deployment.frozen_tables}; update those"
                )
                resources.enter_context(refusing_updates(unused, reason))
            # The Python backend tries its models itself.
            if deployment.bundle and not deployment.uses_python_backend:
                try_on_cpu(Bundle.open(view, EVERYTHING), deployment.executor, settings.precision)
            folder = self.repository.models / name / str(number)
            preparer = resources.enter_context(preparing_weights(deployment, folder))
            fingerprint = _fingerprint(deployment)
            return _Version(
                number, deployment, fingerprint, tables, resources.pop_all(), sources, preparer
            )

    def _switch(self, deployment: Deployment) -> int:
        name, old = deployment.name, self._serving.get(deployment.name)
        with contextlib.ExitStack() as undo:
            if old:
                undo.callback(self.repository.point_at, old.deployment, old.number)
            else:
                undo.callback(self.repository.remove_model, name)
            new = self._prepare(deployment, old)
            undo.enter_context(new.resources)
            try:
                self._triton.load(name)
            except HotrowError as error:
                # This is not left to `undo`: after Ctrl-C the load is still under way, and another
                # command would be given its answer.
                self._unload_steps(new)
                cause = _TRITONS_WRAPPING.sub("", str(error))
                raise HotrowError(f"Triton cannot load {deployment.source}: {cause}") from None
            undo.pop_all()
        self._serving[name] = new
        if old:
            self._retire(old)
        return new.number

    def _retire(self, version: _Version) -> None:
        """Letting go at the deadline is safe, since Triton's processes hold the tables too."""
        with version.resources:
            self._await_unloading(version.deployment.name, version.number)
            self._unload_steps(version)

    def _unload_steps(self, version: _Version) -> None:
        for step in version.deployment.steps(version.number):
            self._triton.unload(step.name)
            self._await_unloading(step.name, version.number)

    def _await_unloading(self, name: str, number: int) -> None:
        deadline = time.monotonic() + _RETIRE_SECONDS
        busy = {"name": name, "version": str(number), "state": "UNLOADING"}
        while busy in self._triton.index() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
