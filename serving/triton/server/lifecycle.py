"""Adds, replaces and retires the models of a running Triton."""

import contextlib
import dataclasses
import re
import time
from dataclasses import dataclass
from pathlib import Path

from hotrow.bundle.bundle import CONFIG, Bundle
from hotrow.bundle.table_files import VECTOR_FILE
from hotrow.common.errors import HotrowError
from hotrow.plugin.lookup.table import open_model_tables
from hotrow.serving.triton.repository.deployment import Deployment
from hotrow.serving.triton.repository.ensemble import steps_of
from hotrow.serving.triton.repository.layout import Repository
from hotrow.serving.triton.server.process import Triton

_POLL_SECONDS = 0.05
_RETIRE_SECONDS = 60
_TRITONS_WRAPPING = re.compile(r"^load failed.*? state: Internal: (HotrowError: )?|\n\nAt:.*", re.S)


@dataclass(frozen=True)
class _Version:
    number: int
    deployment: Deployment
    contents: object
    held: contextlib.ExitStack
    """Its files, and the one host copy of its tables, to which Triton's processes attach."""


def _contents(deployment: Deployment) -> object:
    """Changes when the files that it was loaded from are overwritten."""
    if deployment.bundle:
        return Bundle.open(deployment.source, deployment.bundle.trust).manifest.id
    files = (Path(folder, VECTOR_FILE) for folder in deployment.model.sparse_files)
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


def _with_tables_of(new: Deployment, old: Deployment) -> Deployment:
    found, expected = (
        [
            f"{model.model}/{model.table_name(table_id)} of width {width}"
            for table_id, width in enumerate(model.embedding_vecsize_per_table)
        ]
        for model in (new.model, old.model)
    )
    if found != expected:
        raise HotrowError(
            f"{new.source}: found tables {found}, expected {expected} for freeze_sparse to keep"
        )
    return dataclasses.replace(new, frozen_tables=old.tables_source)


class Models:
    def __init__(self, repository: Repository, triton: Triton) -> None:
        self._repository, self._triton = repository, triton
        self._serving: dict[str, _Version] = {}
        self._replaced: dict[str, list[_Version]] = {}
        self._last_numbers: dict[str, int] = {}

    @property
    def deployments(self) -> dict[str, Deployment]:
        return {name: version.deployment for name, version in self._serving.items()}

    def place(self, deployment: Deployment) -> None:
        """For Triton to find when it starts."""
        self._serving[deployment.name] = self._prepare(deployment)

    def load(self, deployment: Deployment) -> int:
        """Returns the new version's number once it serves. If it cannot, the old one goes on."""
        deployment.check_beside(self.deployments.values())
        if not (old := self._serving.get(deployment.name)):
            return self._switch(deployment)
        _check_interchangeable(deployment, old.deployment)
        freezes = deployment.settings.freeze_sparse
        if deployment.model.freeze_sparse if freezes is None else freezes:
            deployment = _with_tables_of(deployment, old.deployment)
        number = self._switch(deployment)
        self._replaced.setdefault(deployment.name, []).append(old)
        return number

    def rollback(self, name: str) -> int:
        """Serve what the current version replaced, as a new version."""
        current = self._require(name).deployment
        if not (earlier := self._replaced.get(name)):
            raise HotrowError(f"{name}: found no earlier version to go back to")
        wanted = earlier[-1].deployment
        if _contents(wanted) != earlier[-1].contents:
            raise HotrowError(
                f"{wanted.source}: found its files overwritten, expected them as they were served; "
                "keep each version in a folder of its own"
            )
        if (frozen := wanted.frozen_tables) not in (None, current.tables_source):
            raise HotrowError(
                f"{name}: the earlier version had the tables of {frozen}, which are no longer "
                "loaded; load that, and then the earlier version with --freeze-sparse"
            )
        if wanted.bundle:
            wanted.bundle.verify_checksums()
        number = self._switch(wanted)
        earlier.pop()
        return number

    def unload(self, name: str) -> None:
        """Returns once the requests that it had accepted are answered."""
        version = self._require(name)
        self._triton.unload(name)
        del self._serving[name]
        self._replaced.pop(name, None)
        self._retire(version)
        self._repository.remove_model(name)

    def close(self) -> None:
        while self._serving:
            self._serving.popitem()[1].held.close()

    def _require(self, name: str) -> _Version:
        if name not in self._serving:
            raise HotrowError(f"found models {sorted(self._serving)}, expected {name!r}")
        return self._serving[name]

    def _prepare(self, deployment: Deployment) -> _Version:
        name = deployment.name
        number = max(self._last_numbers.get(name, 0) + 1, deployment.settings.version)
        self._last_numbers[name], view = number, self._repository.view(name, number)
        with contextlib.ExitStack() as held:
            held.callback(self._repository.remove_version, name, number)
            self._repository.add(deployment, number)
            tables = open_model_tables(view / CONFIG, deployment.model.model)
            held.callback(tables.clear)
            return _Version(number, deployment, _contents(deployment), held.pop_all())

    def _switch(self, deployment: Deployment) -> int:
        name, old = deployment.name, self._serving.get(deployment.name)
        with contextlib.ExitStack() as undo:
            if old:
                undo.callback(self._repository.point_at, old.deployment, old.number)
            else:
                undo.callback(self._repository.remove_model, name)
            new = self._prepare(deployment)
            undo.enter_context(new.held)
            try:
                self._triton.load(name)
            except HotrowError as error:
                # Not after Ctrl-C, when the next order would get the answer to this one.
                self._unload_steps(new)
                cause = _TRITONS_WRAPPING.sub("", str(error))
                raise HotrowError(f"Triton cannot load {deployment.source}: {cause}") from None
            undo.pop_all()
        self._serving[name] = new
        if old:
            self._retire(old)
        return new.number

    def _retire(self, version: _Version) -> None:
        """After the deadline, its processes still have their own hold on the tables."""
        with version.held:
            self._await_unloading(version.deployment.name, version.number)
            self._unload_steps(version)

    def _unload_steps(self, version: _Version) -> None:
        for step in steps_of(version.deployment, version.number):
            self._triton.unload(step.name)
            self._await_unloading(step.name, version.number)

    def _await_unloading(self, name: str, number: int) -> None:
        deadline = time.monotonic() + _RETIRE_SECONDS
        busy = {"name": name, "version": str(number), "state": "UNLOADING"}
        while busy in self._triton.index() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
